"""Fast methods and replicas run on the variables' own memory, so every way to change a variable must show."""

import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.graphs.weights import VariableViews, WeightVector, held_still
from parmod.modules.networks import MLP
from parmod.state.replica import ReplicaLink
from tests.support.jobs import small_job
from tests.support.modules import Linear, recorder

ONE = np.ones((1, 1), np.float32)


class Line(pm.ParallelModule):
    def __init__(self):
        super().__init__("line")
        self.slope, self.offset = tf.Variable(np.ones(16, np.float32)), tf.Variable(0.0)

    def plain(self, x):
        return x * self.slope + self.offset

    run = pm.fast(plain)

    @pm.compiled
    def double(self):
        self.slope.assign(self.slope * 2)


def with_adam(line):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(line.plain(ONE))
    pm.Adam([line.slope, line.offset]).minimize(tape, loss, 0.5)


def in_a_free_function(line):
    """It is traced at its first call, and later calls do not pass through the variable."""
    if not hasattr(line, "free"):
        line.free = tf.function(lambda: Line.double.function(line), autograph=False)
    line.free()


@pytest.mark.parametrize("is_replica", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda line: line.slope.assign_add(np.ones(16, np.float32)),
        lambda line: line.offset.assign_sub(1.0),
        lambda line: line.slope.scatter_add(tf.IndexedSlices([1.0], [3])),
        lambda line: line.slope[2].assign(line.slope[2] + 1),
        Line.double.function,
        lambda line: line.double(),
        with_adam,
        in_a_free_function,
    ],
)
def test_a_fast_method_sees_each_change(change, is_replica):
    line = Line()
    link = ReplicaLink(line, None)
    for step in range(3):
        if is_replica and step < 2:
            link.write(link.read())
        before = [line.run(ONE) for _ in range(3)][-1]  # by the third call it is bound to the memory
        change(line)
        assert not np.array_equal(line.run(ONE), before)
        np.testing.assert_allclose(line.run(ONE), line.plain(ONE), rtol=1e-6)


def test_a_fast_method_copies_no_weights_and_looks_once_while_they_are_held_still(monkeypatch):
    line, looks, views = Line(), [], VariableViews.views
    line.run(ONE)
    [(engine, _)] = line.run.traces.values()
    held = VariableViews([line.slope]).views()[0]
    assert any(np.shares_memory(held, weight) for weight in engine._weights.values())
    monkeypatch.setattr(VariableViews, "views", lambda self: looks.append(1) or views(self))
    for offset in (1.0, 2.0):
        line.offset.assign(offset)
        with held_still():
            assert [line.run(ONE)[0, 0] for _ in range(4)] == [1 + offset] * 4
    assert len(looks) == 2
    with held_still():
        line.run(ONE), line.offset.assign(5.0)
        assert line.run(ONE)[0, 0] == 6
        line.double(), line.run(ONE), line.double()
        assert line.run(ONE)[0, 0] == 9


def test_a_replicas_fast_method_does_not_look_at_its_weights_again(monkeypatch):
    learner, replica, looks = Line(), Line(), []
    source, target = ReplicaLink(learner, None), ReplicaLink(replica, None)
    target.write(source.read()), replica.run(ONE)
    [(engine, _)] = replica.run.traces.values()
    monkeypatch.setattr(engine._views, "views", lambda: looks.append(1))
    for offset in (1.0, 2.0):
        learner.offset.assign(offset)
        target.write(source.read())
        assert replica.run(ONE)[0, 0] == 1 + offset and not looks


def test_a_vector_that_was_read_stays_as_it_was():
    line = Line()
    vector = WeightVector([line.offset, line.slope]).read()
    line.double(), line.offset.assign(5.0)
    assert vector.tolist() == [0] + [1] * 16


def test_a_replicas_variables_follow_even_after_its_own_code_has_assigned_to_them():
    learner, replica = Line(), Line()
    replica.run(ONE)  # as an __init__ might
    source, target = ReplicaLink(learner, None), ReplicaLink(replica, None)
    for step in range(1, 5):
        learner.double(), learner.offset.assign(step)
        target.write(source.read())
        expected = [[2**step + step] * 16]
        assert replica.plain(ONE).numpy().tolist() == replica.run(ONE).tolist() == expected
        if step == 2:
            replica.double(), replica.offset.assign(-1.0)


def test_in_a_job_acting_sees_what_a_graph_from_init_assigns():
    class Noisy(Linear):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.noise = tf.Variable([0.0])
            self.drift = tf.function(lambda: self.noise.assign_add([1.0]), autograph=False).get_concrete_function()

        @pm.fast
        def shown(self, obs):
            return 0 * obs[:, 0] + self.noise

        def act(self, obs, ctx):
            self.drift()
            return super().act(obs, ctx) | {"noise": self.shown(obs)}

    seen = []
    small_job(agent=Noisy, others={"log": recorder(seen)}, steps=20).run("job")
    assert [batch["noise"][:, 0].tolist() for batch, _ in seen] == [[1, 2, 3, 4, 5]] * 4


class Table(tf.Module):
    def __init__(self):
        self.rows = tf.Variable(np.zeros((4, 16), np.float32))


def test_a_gather_in_a_users_network_does_not_cut_a_built_in_replica_off():
    learner, replica = pm.ParallelModule("learner"), pm.ParallelModule("replica")
    learner.table, replica.table = Table(), Table()
    source, target = ReplicaLink(learner, ("table",)), ReplicaLink(replica, ("table",))
    for step in range(1, 6):
        learner.table.rows.assign_add(np.ones((4, 16), np.float32))
        target.write(source.read())
        assert step < 3 or tf.gather(replica.table.rows, 0)[0] == step


def test_checking_a_conversion_leaves_a_built_in_replicas_variables_in_their_mirrors(monkeypatch):
    monkeypatch.setenv("PARMOD_CACHE", "off")
    monkeypatch.setattr("parmod.graphs.conversions._checked", {})
    learner, replica = pm.ParallelModule("learner"), pm.ParallelModule("replica")
    learner.net, replica.net = MLP(1, [], 2), MLP(1, [], 2)
    source, target = ReplicaLink(learner, ("net",)), ReplicaLink(replica, ("net",))
    run = pm.fast(replica.net.__call__)
    for step in range(6):
        learner.net.layers[0].bias.assign_add([1.0, 2.0])
        target.write(source.read())
        np.testing.assert_array_equal(replica.net(ONE), learner.net(ONE))
        assert step < 3 or np.allclose(run(ONE), learner.net(ONE))
