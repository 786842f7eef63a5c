"""Which envs a policy from a dataset can play. A file shows the values of its env, and not that env's spaces."""

from pathlib import Path

import numpy as np

from parmod.datasets.flat_files import SUFFIXES
from parmod.runtime.config.job_config import JobConfig
from parmod.utils import nest
from parmod.utils.spaces import Space, Spec


def start_of(space: Space) -> np.ndarray:
    """What the env adds to each of a module's values."""
    return np.broadcast_to(getattr(space.source, "start", 0), space.shape).ravel()


def _range(space: Space) -> tuple[np.ndarray, np.ndarray]:
    return space.low.ravel() + start_of(space), space.high.ravel() + start_of(space)


def _is_integer(space: Space) -> bool:
    return space.source.dtype.kind != "f"


def parts_for(space: Space, path: str, env_parts: dict[str, Space]) -> list[str]:
    """The parts of the env's observation that are the policy's part `path`: itself, or a Tuple saved as one array."""
    if path in env_parts:
        return [path]
    paths = [f"{path}/{index}".lstrip("/") for index in range(space.size)] if len(space.shape) == 1 else []
    beneath = [name for name in env_parts if not path or name.startswith(f"{path}/")]
    return paths if paths == beneath and all(env_parts[name].size == 1 for name in paths) else []


def _same_shape(env: Space, policy: Space, is_guessed: bool) -> bool:
    return env.shape == policy.shape or (is_guessed and {env.shape, policy.shape} == {(), (1,)})


def _has_observation(env: list[Space], policy: Space, is_guessed: bool) -> bool:
    if not env or (len(env) == 1 and not _same_shape(env[0], policy, is_guessed)):
        return False
    if not is_guessed:
        same_choices = policy.kind == "box" or np.array_equal(_range(env[0]), _range(policy))
        return len(env) == 1 and (env[0].kind, env[0].dtype) == (policy.kind, policy.dtype) and same_choices
    if policy.kind != "box":
        return _is_integer(env[0]) and bool(_range(policy)[1] <= _range(env[0])[1])
    if policy.dtype == np.uint8:
        return all(_is_integer(part) and _range(part)[0].min() >= 0 and _range(part)[1].max() <= 255 for part in env)
    return not env[0].is_image  # floats may be pixels from 0 to 1


def _has_actions(env: Space, policy: Space, is_guessed: bool) -> bool:
    is_guessed_choice = is_guessed and policy.kind != "box"
    if not (_same_shape(env, policy, is_guessed) and (env.kind == policy.kind or is_guessed_choice)):
        return False
    (env_low, env_high), (low, high) = _range(env), _range(policy)
    if is_guessed_choice:  # these count from 0, also where the data begins higher
        low = np.where(low == 0, high, low)
    return bool(np.all((env_low <= low) & (high <= env_high)))


def is_file(config: JobConfig) -> bool:
    return Path(str(config.dataset)).suffix.lower() in SUFFIXES


def can_play(env: Spec, policy: Spec, *, is_guessed: bool) -> bool:
    """`is_guessed` says that the policy's spaces came from a file's arrays. The env may always offer more actions."""
    if env._roster:
        return False
    shown = dict(nest.named_leaves(env.obs))
    offered, taken = dict(nest.named_leaves(env.action)), dict(nest.named_leaves(policy.action))
    sees = all(
        _has_observation([shown[name] for name in parts_for(space, path, shown)], space, is_guessed)
        for path, space in nest.named_leaves(policy.obs)
    )
    return (
        sees and offered.keys() == taken.keys() and all(_has_actions(offered[n], taken[n], is_guessed) for n in taken)
    )
