"""A trained agent's greedy policy as one TensorFlow function, from the env's observations to its actions."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.masks import MASK, MaskReader
from parmod.envs.normalization import Normalization
from parmod.envs.validation import EnvReader
from parmod.graphs import tracing
from parmod.modules.agent import Agent
from parmod.runtime.trained.trained_job import Trained
from parmod.runtime.workers.worker import make_group
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Space, Spec, leaves_like


@dataclass(frozen=True)
class PolicyGraph:
    concrete: Any
    inputs: list[tf.TensorSpec]  # the observation's parts, and then any mask, carry and reward
    outputs: list[str]  # the action's parts, and then any next carry
    initial_carry: dict[str, np.ndarray]  # by the names of its inputs
    normalization: Normalization | None


def trace_policy(trained: Trained) -> PolicyGraph:
    agent = trained.agent
    _require_greedy_policy(agent)
    carry = agent._exported_carry()
    starts = {} if carry is None else {name: np.asarray(start) for name, start in _named(carry, "carry").items()}
    starts = {name: start.astype(np.float32) if start.dtype == np.float64 else start for name, start in starts.items()}
    return _trace(trained, starts, 0 if trained.spec._has_mask_in_obs else _mask_size(trained), has_reward=bool(starts))


def _trace(trained: Trained, starts: dict[str, np.ndarray], mask_size: int, *, has_reward: bool) -> PolicyGraph:
    spec, agent = trained.spec, trained.agent
    normalization = agent._trained_inputs.normalization(spec)
    inputs, outputs, structure = _named(spec.obs, "obs"), _named(spec.action, "action"), agent._exported_carry()
    specs = [tf.TensorSpec((None, *space.shape), space.dtype, name) for name, space in inputs.items()]
    specs += [tf.TensorSpec((None, mask_size), tf.bool, "mask")] if mask_size else []
    specs += [tf.TensorSpec((None, *start.shape), start.dtype, name) for name, start in starts.items()]
    specs += [tf.TensorSpec((None,), tf.float32, "reward")] if has_reward else []
    mask_order = _mask_order(spec) if spec._has_mask_in_obs else None

    def policy(*tensors: tf.Tensor) -> list[tf.Tensor]:
        given = {argument.name: tensor for argument, tensor in zip(specs, tensors, strict=True)}
        obs = nest.pack_as(spec.obs, [given[name] - _start(space) for name, space in inputs.items()])
        obs = _normalised(obs, normalization) if normalization else obs
        mask = given.get("mask") if mask_order is None else _flat_mask(obs[MASK], mask_order)
        if starts:
            carry = nest.pack_as(structure, [given[name] for name in starts])
            action, carry = _as_pair(agent, agent.greedy_step(obs, carry, mask, given.get("reward")))
            states = leaves_like(structure, carry)
            _require_same_form(agent, starts, states)
        else:
            action, states = agent.greedy_action(obs, mask), []
        actions = zip(outputs.values(), leaves_like(spec.action, action), strict=True)
        return [_for_env(space, part) for space, part in actions] + states

    method = type(agent).greedy_step if starts else type(agent).greedy_action
    concrete = tracing.trace(policy, specs, of=getattr(method, "function", method))
    if has_reward and not concrete.inputs[len(specs) - 1].consumers():
        return _trace(trained, starts, mask_size, has_reward=False)
    return PolicyGraph(concrete, specs, [*outputs, *(f"next_{name}" for name in starts)], starts, normalization)


def _named(spaces: nest.Nest, root: str) -> dict[str, Any]:
    named = {re.sub(r"\W", "_", path, flags=re.ASCII): space for path, space in nest.named_leaves(spaces, root)}
    return (
        named
        if len(named) == len(nest.leaves(spaces))
        else {f"{root}_{i}": s for i, s in enumerate(nest.leaves(spaces))}
    )


def _start(space: Space) -> Any:
    return np.asarray(getattr(space.source, "start", 0), space.dtype)


def _for_env(space: Space, action: tf.Tensor) -> tf.Tensor:
    if space.kind != "box":
        return tf.cast(action, tf.int32) + _start(space)
    is_whole = space.source.dtype.kind != "f"
    return tf.minimum(tf.maximum(tf.round(action) if is_whole else action, space.low), space.high)


def _normalised(obs: tf.Tensor, by: Normalization) -> tf.Tensor:
    mean, deviation, low, high = map(np.float32, (by.mean, by.deviation, by.low, by.high))
    return tf.minimum(tf.maximum((obs - mean) / deviation, low), high)


def _mask_order(spec: Spec) -> np.ndarray:
    """For each entry of a flat mask, its place among the entries of the observation's, or their count if it has none.

    The env's own reader lays them out. It takes only zeros and ones, so it gets the places a binary digit at a time.
    """
    spaces = spec.obs[MASK]
    ends = np.cumsum([space.size for space in nest.leaves(spaces)])
    parts = zip(np.split(np.arange(ends[-1]), ends[:-1]), nest.leaves(spaces), strict=True)
    places = nest.pack_as(spaces, [part.reshape(space.shape) for part, space in parts])
    digits = np.arange(int(ends[-1]).bit_length())
    infos = [{MASK: nest.map_nest(lambda part, digit=digit: part >> digit & 1, places)} for digit in digits]
    return np.minimum(2**digits @ MaskReader(EnvReader("The env", spec.obs), spec.action).read(infos, None), ends[-1])


def _flat_mask(mask: nest.Nest, order: np.ndarray) -> tf.Tensor:
    parts = [tf.reshape(tf.cast(part, tf.float32), (-1, part.shape[1:].num_elements())) for part in nest.leaves(mask)]
    entries = tf.concat([*parts, tf.ones_like(parts[0][:, :1])], 1)  # an action without a mask is allowed
    return tf.not_equal(tf.gather(entries, order, axis=1), 0)


def _as_pair(agent: Agent, result: Any) -> tuple:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise UsageError(f"{type(agent).__name__}.greedy_step must return the actions and the next carry.")
    return tuple(result)


def _require_same_form(agent: Agent, starts: dict[str, np.ndarray], states: list[tf.Tensor]) -> None:
    """Each next carry goes back into the export's inputs."""
    for (name, start), state in zip(starts.items(), map(tf.convert_to_tensor, states), strict=True):
        if not tf.TensorSpec((None, *start.shape), start.dtype).is_compatible_with(state):
            raise UsageError(
                f"For each env's {name}, {type(agent).__name__}.initial_carry gives {start.dtype} of the shape "
                f"{start.shape}, but greedy_step gives {state.dtype.name} of the shape {state.shape[1:]}. An export "
                "needs them alike."
            )


def _require_greedy_policy(agent: Agent) -> None:
    name, has_carry = type(agent).__name__, agent._carry_at_start() is not None
    if agent.delegates_to:
        raise UsageError(f"{name} calls other modules from Python, so it cannot be exported. Use pm.load and predict.")
    if agent._exported_carry() is None and has_carry:
        raise UsageError(f"{name} has a carry, so to be exported it needs greedy_step(obs, carry, mask, reward).")
    if not has_carry and type(agent).greedy_action is Agent.greedy_action:
        raise UsageError(f"To be exported, {name} needs greedy_action(obs, mask) in TensorFlow.")
    # No check on made-up rows would find a rule that acts only in rare states.
    for cls in type(agent).__mro__:
        if vars(cls).keys() & {"greedy_action", "greedy_step"}:
            return
        if (changed := vars(cls).keys() & {"act", "predict"}) and not cls.__module__.startswith("parmod."):
            method = "greedy_step" if has_carry and not agent._has_memory else "greedy_action"
            raise UsageError(
                f"{cls.__name__} has its own {min(changed)}, which an export would leave out. Give it a {method} that "
                "does the same in TensorFlow, or that calls super()'s if the greedy actions are unchanged."
            )


def _mask_size(trained: Trained) -> int:
    if (size := trained.mask_size) is not None:
        return size
    with contextlib.closing(make_group(trained.resolved, 1, (0, "export"))) as envs:
        envs.reset_ended(lambda _: None)
    return 0 if envs.mask is None else envs.mask.shape[1]
