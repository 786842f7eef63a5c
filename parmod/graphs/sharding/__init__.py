"""Data-parallel updates, with the same bits for any number of learners.

An update is traced once, on the whole minibatch. `partition` then finds which of its ops can run on each shard apart,
and where the shards' results must meet. So batch norm, or any other statistic of the minibatch, keeps its meaning in
anyone's code. `stages` cuts the graph at those points into functions that do not depend on the number of learners, and
`execution` runs them, adding the shards' terms in one fixed order.
"""
