"""What a checkpoint holds of one module, buffers aside."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parmod.graphs import freezing
from parmod.state import live_settings, parts, secret_values
from parmod.state.leaves import DataLeaf, Kind, VariableLeaf
from parmod.state.snapshot import read_leaves, write_state
from parmod.state.walker import StateTree, holds_weights, is_under
from parmod.utils import archive
from parmod.utils.errors import NonFiniteError, StateError


def constants(tree: StateTree) -> dict[str, str]:
    """Digests of whatever may just be a copy of a setting: plain data, and scalar variables such as a learning rate."""
    return {
        path: archive.digest(leaf.get())
        for path, leaf in tree.leaves.items()
        if isinstance(leaf, DataLeaf) or (isinstance(leaf, VariableLeaf) and leaf.value.shape == ())
    }


def check_finite(tree: StateTree, scope: str, env_steps: int) -> None:
    for path, leaf in tree.select(Kind.WEIGHT).items():
        if isinstance(leaf, VariableLeaf) and leaf.value.trainable and not np.isfinite(leaf.get()).all():
            raise NonFiniteError(f"{scope}: the weights {path} are NaN or infinite at step {env_steps}.")


def capture(module: Any, tree: StateTree, as_built: dict[str, str]) -> dict[str, Any]:
    custom = {
        name: getattr(module, name)()[1] for name in ("get_params", "get_global_params") if module._overrides(name)
    }
    changed = live_settings.changed(module)
    return {
        "version": module.state_version,
        "state": secret_values.concealed(module, read_leaves(tree.leaves)),
        "own": custom,
        "settings": {name: pair for name, pair in changed.items() if name not in module._set_by_schedules()},
        "as_built": [path for path, digest in constants(tree).items() if as_built.get(path) == digest],
    }


def _unchanged_since_built(saved: Mapping[str, Any], tree: StateTree) -> list[str]:
    """What training never touched came from the old settings, so the new module's value is the right one.

    Arrays are left out: they are more often random projections and tables than copies of a setting.
    """
    arrays = {path for path, leaf in tree.leaves.items() if isinstance(leaf, DataLeaf) and _has_arrays(leaf.get())}
    return [path for path in saved["as_built"] if path not in arrays]


def _has_arrays(value: Any) -> bool:
    arrays: dict[str, np.ndarray] = {}
    archive.encode(value, arrays)
    return any(array.ndim for array in arrays.values())


def live_parts(tree: StateTree) -> set[str]:
    """The paths of variables, buffers and optimizers, which a restore can fill but not create."""
    leaves = tree.select(~Kind.OPTIMIZER).items()
    return {path for path, leaf in leaves if not isinstance(leaf, DataLeaf)} | {*tree.buffers, *tree.optimizers}


def _frozen_paths(tree: StateTree) -> list[str]:
    variables = {path: leaf.value for path, leaf in tree.select(Kind.WEIGHT).items() if isinstance(leaf, VariableLeaf)}
    return [path for path, variable in variables.items() if variable.trainable and freezing.is_frozen(variable)]


def _without_slots_of_frozen(state: dict[str, Any], tree: StateTree) -> dict[str, Any]:
    """Drops the optimizer slots of variables that were trained when the state was saved, and are frozen now."""
    endings, optimizers = tuple(f"/{path}" for path in _frozen_paths(tree)), list(tree.optimizers)
    spare = {path for path in state if path.endswith(endings) and is_under(path, optimizers)} - tree.leaves.keys()
    return {path: value for path, value in state.items() if path not in spare}


def restore(module: Any, saved: Mapping[str, Any], *, settings_changed: bool = False) -> None:
    state = module._upgraded(dict(secret_values.revealed(module, saved["state"])), saved["version"], saved["format"])
    tree = StateTree(module)
    keep = _unchanged_since_built(saved, tree) if settings_changed else []
    kept = read_leaves({path: tree.leaves[path] for path in keep if path in tree.leaves})
    # The module's own setters go first, because they may create what the walker then fills.
    for getter, value in saved["own"].items():
        getattr(module, getter.replace("get_", "set_"))(archive.copy_plain(value))
    state = {path: value for path, value in state.items() if path not in keep} | kept
    live_settings.adopt(module, saved["settings"])
    module._reach_step(saved["env_steps"])
    try:
        tree = StateTree(module)
        write_state(tree, _without_slots_of_frozen(state, tree), new_attributes=True)
    except StateError as error:
        advice = "A setting that changes the networks, such as hidden or memory, needs a new job. " * settings_changed
        raise StateError(
            f"The checkpoint does not fit {type(module).__name__}. {error} {advice}If its code has changed, raise its "
            "state_version and convert the old state in upgrade_state()."
        ) from error


def take_weights(module: Any, saved: Mapping[str, Any], only: Sequence[str] = ()) -> None:
    """Take weights and statistics from another job's module, and leave optimizers, counters and RNGs fresh."""
    state = module._upgraded(dict(secret_values.revealed(module, saved["state"])), saved["version"], saved["format"])
    if only:
        parts.take(module, state, only)
        return
    tree = StateTree(module)
    keep = _unchanged_since_built(saved, tree)
    if "get_params" in saved["own"]:
        module.set_params(saved["own"]["get_params"])
        return
    grown = [path for path in tree.select(Kind.COUNTER) if holds_weights(state.get(path))]
    wanted = [*tree.select(Kind.WEIGHT), *grown]
    write_state(tree, {path: state[path] for path in wanted if path in state}, Kind.WEIGHT, keep=keep)
