"""What the modules expect of an env's observation, and the inputs that they make of it."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

from parmod.modules.base import Batch
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Space, Spec

_NAMED = ("positions", "task", "goal")


def shape_of(spec: Spec) -> tuple[int, ...]:
    """The number of tasks, and of coordinates in each."""
    obs = spec.obs if isinstance(spec.obs, dict) else {}
    kinds = {name: part.kind if isinstance(part, Space) else None for name, part in obs.items()}
    if kinds == dict.fromkeys([*obs, *_NAMED], "box") | {"task": "discrete"}:
        shape = obs["positions"].shape
        if shape == (obs["task"].sizes, *obs["goal"].shape) and len(shape) == 2:
            return shape
    raise UsageError(
        "Control What You Can needs a Dict observation with 'positions' (a Box of [tasks, coordinates]), 'task' "
        f"(Discrete(tasks)), 'goal' (a Box of [coordinates]) and any further Boxes. "
        f"This env has {spec.observation_space}."
    )


def state_of(obs: dict[str, Any]) -> dict[str, Any]:
    """All that does not depend on the task, with the positions first."""
    return {key: obs[key] for key in ["positions", *sorted(obs.keys() - _NAMED)]}


def own_position(obs: dict[str, np.ndarray], task: np.ndarray) -> np.ndarray:
    return np.take_along_axis(obs["positions"], task[..., None, None], -2)[..., 0, :]


def policy_input(obs: dict[str, np.ndarray], task: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """The way from the task's own thing to its goal, and the state."""
    state = [part.reshape(*task.shape, -1) for part in state_of(obs).values()]
    return np.concatenate([goal - own_position(obs, task), *state], -1, dtype=np.float32)


def policy_spec(env: Spec) -> Spec:
    """A task policy's spaces. Its batches are narrow, so that all policies get some in a round and train at once."""
    (tasks, _), obs = shape_of(env), env.zero_obs()
    inputs = Box(-np.inf, np.inf, policy_input(obs, obs["task"], obs["goal"]).shape[1:])
    return env.with_spaces(inputs, num_envs=max(env.num_envs // (2 * tasks), 1))


def policy_view(batch: Batch) -> Batch:
    """A task policy is paid for the goal that the coordinator gave it, and reaching that ends its sub-episode."""
    next_obs = policy_input(batch["next_obs"], batch["subtask"], batch["subgoal"])
    return {"next_obs": next_obs, "reward": batch["subreward"], "terminated": batch["achieved"]}


def model_spec(env: Spec) -> Spec:
    """The forward model's spaces: the env's, without the task and the goal."""
    shape_of(env)
    return env.with_spaces(Dict([(key, part.source) for key, part in state_of(env.obs).items()]))


def model_view(batch: Batch) -> Batch:
    """The forward model sees neither the task nor the goal."""
    return {"obs": state_of(batch["obs"]), "next_obs": state_of(batch["next_obs"])}
