"""Whether a variable is frozen. Keras keeps `trainable` apart from the TensorFlow variable, so each is linked back."""

from typing import Any

import keras

from parmod.graphs import frozen_values

_OWNERS = "_parmod_owners"
FROZEN = "_parmod_frozen"
_MOVED = "_parmod_moved"


def link(variable: Any, owner: Any) -> None:
    """`owner` is the variable's Keras wrapper, or a tf.Module that holds it."""
    vars(variable).setdefault(_OWNERS, {})[id(owner)] = owner


def unwrap(variable: Any) -> Any:
    """The TensorFlow variable in a Keras variable. Anything else stays as it is."""
    if not isinstance(variable, keras.Variable):
        return variable
    link(variable.value, variable)
    return variable.value


def _owners(variable: Any) -> Any:
    return vars(variable).get(_OWNERS, {}).values()


def freeze(part: Any) -> None:
    """Freezes a variable or a tf.Module. Unlike `trainable = False`, this adds nothing to a checkpoint."""
    vars(part)[FROZEN] = True


def is_marked_frozen(part: Any) -> bool:
    return getattr(part, FROZEN, False)


def is_frozen(variable: Any) -> bool:
    return FROZEN in vars(variable) or any(getattr(owner, "trainable", True) is False for owner in _owners(variable))


def note_in_trace(variable: Any) -> None:
    """The trace under way depends on whether the variable is frozen."""
    frozen_values.note(variable, FROZEN)
    for owner in _owners(variable):
        frozen_values.note(owner, "trainable")


def note_moved(variable: Any) -> None:
    """Records that a gradient reaches the variable, or that it is a target that follows another."""
    vars(variable)[_MOVED] = True


def is_moved(variable: Any) -> bool:
    return getattr(variable, _MOVED, False)


def constraint_of(variable: Any) -> Any:
    """Returns the variable's constraint, such as a Keras layer's kernel_constraint, or None."""
    wrappers = [owner for owner in _owners(variable) if isinstance(owner, keras.Variable)]
    return wrappers[0].constraint if wrappers else variable.constraint
