"""The variables that a subclass adds to a built-in agent: who trains them, and which nothing does."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from parmod.graphs import freezing
from parmod.graphs.adam import Adam
from parmod.modules.networks import learnable
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree, is_under
from parmod.utils import archive, findings
from parmod.utils.errors import UsageError

_TARGETS = ("q_target", "actor_target", "critic_target")
_REPLACED = "a network was replaced after the optimizer was built. Return it from a make_ hook, or register a model."
_UNUSED = (
    "no loss depends on that. Use it in extra_loss, or, if it is meant to stay as it is, set trainable = False or name "
    "it in freeze."
)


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


def _variable_ids(tree: StateTree) -> set[int]:
    return {id(leaf.value) for leaf in tree.leaves.values() if isinstance(leaf, VariableLeaf)}


def _held_by(optimizer: Any) -> list[Any]:
    return optimizer.targets if isinstance(optimizer, Adam) else optimizer._trainable_variables


def adopt(agent: Any, optimizer: Adam) -> list[str]:
    """Give `optimizer` the variables that have none. Returns the attributes that hold them."""
    learnable(agent)  # which links each variable to the networks whose `trainable` it obeys
    tree = StateTree(agent)
    loose = _unclaimed(tree, tree.optimizers.values())
    loose = {path: variable for path, variable in loose.items() if not is_under(path, _TARGETS)}
    for path in (path for path, own in tree.optimizers.items() if loose and not _held_by(own)):
        findings.refuse(
            "untrained",
            f"{type(agent).__name__}'s {path} has no variables yet: so the agent's optimizer would take all that are "
            "added. Call its build(variables) in __init__.",
        )
    for path, variable in loose.items():
        if variable.dtype != tf.float32:
            raise UsageError(
                f"{type(agent).__name__}'s {path} is {variable.dtype.name}. To be trained it must be float32."
            )
    optimizer._take(list(loose.values()))
    return list(dict.fromkeys(path.partition("/")[0] for path in loose))


class IdleWatch:
    """Made before an agent's first update, and asked after it."""

    def __init__(self, agent: Any, optimizer: Adam) -> None:
        self._agent, self._optimizer, self._iterations = agent, optimizer, int(optimizer.iterations.numpy())
        self._before = {path: archive.digest(own.numpy()) for path, own in _trainable(StateTree(agent)).items()}

    def has_seen_an_update(self) -> bool:
        return bool(self._optimizer.iterations.numpy() > self._iterations)

    def report(self, built_in_optimizers: Collection[Any]) -> None:
        learnable(self._agent)  # for its links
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
            held = _variable_ids(tree)
            ours = [own for own in tree.optimizers.values() if not any(own is other for other in others)]
            is_replaced = any(id(target) not in held for optimizer in ours for target in optimizer.targets)
            advice = _REPLACED if is_replaced else _UNUSED
            findings.refuse("untrained", f"No optimizer trains {type(self._agent).__name__}'s {listed}: {advice}")


def report_outside_variables(agent: Any, trained_by_terms: Collection[tf.Variable]) -> None:
    held = _variable_ids(StateTree(agent))
    if outside := [variable.name.removesuffix(":0") for variable in trained_by_terms if id(variable) not in held]:
        findings.refuse(
            "untrained",
            f"{type(agent).__name__}.extra_loss uses variables that no attribute of the agent holds: {outside[0]} is "
            "neither trained nor saved. Build its layer in __init__, as an attribute.",
        )
