"""The variables that a subclass adds to a built-in agent: who trains them, and which nothing does."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from parmod.graphs import freezing
from parmod.graphs.adam import Adam
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree
from parmod.utils import archive, findings
from parmod.utils.errors import UsageError


def _unclaimed(tree: StateTree, optimizers: Collection[Any]) -> dict[str, tf.Variable]:
    """By path, the trainable variables that none of `optimizers` holds."""
    claimed = {id(freezing.unwrap(variable)) for optimizer in optimizers for variable in _held_by(optimizer)}
    found: dict[int, tuple[str, tf.Variable]] = {}
    for path, variable in _trainable(tree).items():
        if id(variable) not in claimed:
            found.setdefault(id(variable), (path, variable))
    return dict(found.values())


def _trainable(tree: StateTree) -> dict[str, tf.Variable]:
    variables = {path: leaf.value for path, leaf in tree.select(Kind.WEIGHT).items() if isinstance(leaf, VariableLeaf)}
    return {path: variable for path, variable in variables.items() if variable.trainable and variable.dtype.is_floating}


def _held_by(optimizer: Any) -> list[Any]:
    return optimizer.targets if isinstance(optimizer, Adam) else optimizer._trainable_variables


def adopt(agent: Any, optimizer: Adam) -> list[str]:
    """Give `optimizer` the variables that have none. Returns the attributes that hold them."""
    tree = StateTree(agent)
    loose = _unclaimed(tree, tree.optimizers.values())
    loose = {path: variable for path, variable in loose.items() if not freezing.is_moved(variable)}
    for path, variable in loose.items():
        if variable.dtype != tf.float32:
            raise UsageError(
                f"{type(agent).__name__}'s {path} is {variable.dtype.name}. To be trained it must be float32."
            )
    optimizer._take(list(loose.values()))
    return list(dict.fromkeys(path.partition("/")[0] for path in loose))


class IdleWatch:
    """Made before an agent's first update, and asked after it."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._before = {path: archive.digest(own.numpy()) for path, own in _trainable(StateTree(agent)).items()}

    def report(self, built_in_optimizers: Collection[Any]) -> None:
        tree = StateTree(self._agent)
        # The subclass's own optimizers may start later, and Keras's name their variables only then.
        others = [own for own in tree.optimizers.values() if not any(own is ours for ours in built_in_optimizers)]
        if not all(map(_held_by, others)):
            return
        idle = [
            path
            for path, variable in _unclaimed(tree, others).items()
            if not (freezing.is_frozen(variable) or freezing.is_moved(variable))
            and self._before.get(path) == archive.digest(variable.numpy())
        ]
        if idle:
            listed = ", ".join(idle[:4]) + (f" and {len(idle) - 4} more" if len(idle) > 4 else "")
            findings.report(
                "untrained",
                f"No optimizer trains {type(self._agent).__name__}'s {listed}: no loss depends on that. Use it in "
                "extra_loss, or, if it is meant to stay as it is, set trainable = False or name it in freeze.",
            )
