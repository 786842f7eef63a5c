"""The optimizers of `Agent.new_optimizer`: they take the variables that a subclass adds, and none may go untrained."""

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

_REPLACED = "a network was replaced after the optimizer was built. Return it from a make_ hook, or register a model."
_UNUSED = (
    "no loss depends on that. Use it in extra_loss, or, if it is meant to stay as it is, set trainable = False or name "
    "it in freeze."
)


class Optimizers:
    def __init__(self, agent: Any) -> None:
        self._agent, self._name = agent, type(agent).__name__
        self.made: list[Adam] = []
        self.followed_settings: set[str] = set()
        self.has_called_extra_loss = False
        self._adopted: list[str] = []  # attributes
        self._has_checked = False
        self._before: tuple[int, dict[str, str]] | None = None  # the steps and the variables' digests, before an update

    def add(self, kind: type[Adam], networks: tuple, settings: dict[str, Any], options: dict[str, Any]) -> Adam:
        self.made.append(kind(learnable(*networks), **settings | options))
        self.followed_settings |= settings.keys() - options.keys()
        return self.made[-1]

    @property
    def _main(self) -> Any:
        return getattr(self._agent, type(self._agent).main_optimizer, None)

    def is_made_here(self, optimizer: Any) -> bool:
        return any(optimizer is made for made in self.made)

    def are_all_in_use(self) -> bool:
        return sum(map(self.is_made_here, StateTree(self._agent).optimizers.values())) >= len(self.made)

    def adopt_added_variables(self) -> None:
        """With an `extra_loss`, the main optimizer gets the variables that have none."""
        if not self._agent._has_extra_loss:
            return
        if self._main is None:
            attribute = type(self._agent).main_optimizer
            raise UsageError(f"{self._name} has no {attribute} for extra_loss to join. Name one in main_optimizer.")
        if not isinstance(self._main, Adam):
            return
        learnable(self._agent)  # which links each variable to the networks whose `trainable` it obeys
        tree, targets = StateTree(self._agent), type(self._agent).target_networks
        loose = _unclaimed(tree, tree.optimizers.values())
        loose = {path: variable for path, variable in loose.items() if not is_under(path, targets)}
        for path, optimizer in tree.optimizers.items():
            if loose and not _held_by(optimizer):
                findings.refuse(
                    "untrained",
                    f"{self._name}'s {path} has no variables yet: so the agent's optimizer would take all that are "
                    "added. Call its build(variables) in __init__.",
                )
        for path, variable in loose.items():
            if variable.dtype != tf.float32:
                raise UsageError(f"{self._name}'s {path} is {variable.dtype.name}. To be trained it must be float32.")
        self._main._take(list(loose.values()))
        self._adopted = list(dict.fromkeys(path.partition("/")[0] for path in loose))

    def added_networks(self) -> list[Any]:
        return [getattr(self._agent, name) for name in self._adopted]

    def begin_round(self) -> None:
        if self._before is None and isinstance(self._main, Adam):
            self._before = int(self._main.iterations.numpy()), _digests(_trainable(StateTree(self._agent)))

    def end_round(self) -> None:
        """After the first update, refuses what that has left out."""
        if self._has_checked or self._before is None or self._main.iterations.numpy() <= self._before[0]:
            return
        self._has_checked = True
        if self._agent._has_extra_loss and not self.has_called_extra_loss:
            findings.refuse("hook", f"Nothing calls {self._name}.extra_loss: its update is its own.")
        self._refuse_untrained(self._before[1])

    def _refuse_untrained(self, digests_before: dict[str, str]) -> None:
        learnable(self._agent)  # for its links
        tree = StateTree(self._agent)
        # A subclass's own optimizers may start later, and Keras's name their variables only then.
        others = [optimizer for optimizer in tree.optimizers.values() if not self.is_made_here(optimizer)]
        if not all(map(_held_by, others)):
            return
        unmoved = {
            path: variable
            for path, variable in _unclaimed(tree, others).items()
            if not (freezing.is_frozen(variable) or freezing.is_moved(variable))
        }
        if idle := [path for path, digest in _digests(unmoved).items() if digest == digests_before.get(path)]:
            listed = ", ".join(idle[:4]) + (f" and {len(idle) - 4} more" if len(idle) > 4 else "")
            held, in_use = _variable_ids(tree), filter(self.is_made_here, tree.optimizers.values())
            is_replaced = any(id(target) not in held for optimizer in in_use for target in optimizer.targets)
            advice = _REPLACED if is_replaced else _UNUSED
            findings.refuse("untrained", f"No optimizer trains {self._name}'s {listed}: {advice}")

    def refuse_outside_variables(self, trained_by_terms: Collection[tf.Variable]) -> None:
        held = _variable_ids(StateTree(self._agent))
        if outside := [variable.name.removesuffix(":0") for variable in trained_by_terms if id(variable) not in held]:
            findings.refuse(
                "untrained",
                f"{self._name}.extra_loss uses variables that no attribute of the agent holds: {outside[0]} is neither "
                "trained nor saved. Build its layer in __init__, as an attribute.",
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


def _digests(variables: dict[str, tf.Variable]) -> dict[str, str]:
    return {path: archive.digest(variable.numpy()) for path, variable in variables.items()}


def _variable_ids(tree: StateTree) -> set[int]:
    return {id(leaf.value) for leaf in tree.leaves.values() if isinstance(leaf, VariableLeaf)}


def _held_by(optimizer: Any) -> list[Any]:
    return optimizer.targets if isinstance(optimizer, Adam) else optimizer._trainable_variables
