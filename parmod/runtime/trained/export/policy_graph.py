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
    initial_carry: dict[str, np.ndarray]  # the initial hidden state, by input name
    normalization: Normalization | None


def trace_policy(trained: Trained) -> PolicyGraph:
    agent = trained.agent
    _require_greedy_policy(agent)
    carry = agent._exported_carry()
    initial_carry = {}
    if carry is not None:
        for name, part in tensor_names(carry, "carry").items():
            array = np.asarray(part)
            initial_carry[name] = array.astype(np.float32) if array.dtype == np.float64 else array
    mask_size = 0 if trained.spec._has_mask_in_obs else _mask_size(trained)
    return _trace(trained, initial_carry, mask_size, has_reward=bool(initial_carry))


def _trace(trained: Trained, initial_carry: dict[str, np.ndarray], mask_size: int, *, has_reward: bool) -> PolicyGraph:
    spec, agent = trained.spec, trained.agent
    normalization = agent._trained_inputs.normalization(spec)
    inputs, outputs = tensor_names(spec.obs, "obs"), tensor_names(spec.action, "action")
    carry_structure = agent._exported_carry()
    specs = [tf.TensorSpec((None, *space.shape), space.dtype, name) for name, space in inputs.items()]
    if mask_size:
        specs.append(tf.TensorSpec((None, mask_size), tf.bool, "mask"))
    specs += [tf.TensorSpec((None, *part.shape), part.dtype, name) for name, part in initial_carry.items()]
    if has_reward:
        specs.append(tf.TensorSpec((None,), tf.float32, "reward"))
    mask_order = _mask_order(spec) if spec._has_mask_in_obs else None

    def policy(*tensors: tf.Tensor) -> list[tf.Tensor]:
        given = {argument.name: tensor for argument, tensor in zip(specs, tensors, strict=True)}
        obs = nest.pack_as(spec.obs, [given[name] - start_of_choices(space) for name, space in inputs.items()])
        obs = _normalised(obs, normalization) if normalization else obs
        mask = given.get("mask") if mask_order is None else _flat_mask(obs[MASK], mask_order)
        if initial_carry:
            carry = nest.pack_as(carry_structure, [given[name] for name in initial_carry])
            action, carry = _as_pair(agent, agent.greedy_step(obs, carry, mask, given.get("reward")))
            next_carry = leaves_like(carry_structure, carry)
            _require_same_shapes(agent, initial_carry, next_carry)
        else:
            action, next_carry = agent.greedy_action(obs, mask), []
        actions = zip(outputs.values(), leaves_like(spec.action, action), strict=True)
        return [to_env_action(space, part) for space, part in actions] + next_carry

    concrete = tracing.trace(policy, specs)
    if has_reward and not concrete.inputs[len(specs) - 1].consumers():  # the policy ignores the reward
        return _trace(trained, initial_carry, mask_size, has_reward=False)
    output_names = [*outputs, *(f"next_{name}" for name in initial_carry)]
    return PolicyGraph(concrete, specs, output_names, initial_carry, normalization)


def tensor_names(spaces: nest.Nest, root: str) -> dict[str, Any]:
    """The leaves by names that ONNX accepts: their paths, or their indices if two paths would get one name."""
    named = {re.sub(r"\W", "_", path, flags=re.ASCII): space for path, space in nest.named_leaves(spaces, root)}
    if len(named) == len(nest.leaves(spaces)):
        return named
    return {f"{root}_{index}": space for index, space in enumerate(nest.leaves(spaces))}


def start_of_choices(space: Space) -> Any:
    """The `start` of a Gymnasium space. Agents count choices from 0."""
    return np.asarray(getattr(space.source, "start", 0), space.dtype)


def to_env_action(space: Space, action: tf.Tensor) -> tf.Tensor:
    if space.kind != "box":
        return tf.cast(action, tf.int32) + start_of_choices(space)
    is_integer = space.source.dtype.kind != "f"
    return tf.minimum(tf.maximum(tf.round(action) if is_integer else action, space.low), space.high)


def _normalised(obs: tf.Tensor, stats: Normalization) -> tf.Tensor:
    mean, deviation, low, high = map(np.float32, (stats.mean, stats.deviation, stats.low, stats.high))
    return tf.minimum(tf.maximum((obs - mean) / deviation, low), high)


def _mask_order(spec: Spec) -> np.ndarray:
    """For each entry of the flat action mask, its index in the observation's mask, or that mask's size if it has none.

    `MaskReader` defines the layout. It takes only zeros and ones, so the indices go through it one bit at a time.
    """
    spaces = spec.obs[MASK]
    ends = np.cumsum([space.size for space in nest.leaves(spaces)])
    parts = zip(np.split(np.arange(ends[-1]), ends[:-1]), nest.leaves(spaces), strict=True)
    indices = nest.pack_as(spaces, [part.reshape(space.shape) for part, space in parts])
    bits = np.arange(int(ends[-1]).bit_length())
    infos = [{MASK: nest.map_nest(lambda part, bit=bit: part >> bit & 1, indices)} for bit in bits]
    bit_planes = MaskReader(EnvReader("The env", spec.obs), spec.action).read(infos, None)
    return np.minimum(2**bits @ bit_planes, ends[-1])


def _flat_mask(mask: nest.Nest, order: np.ndarray) -> tf.Tensor:
    parts = [tf.reshape(tf.cast(part, tf.float32), (-1, part.shape[1:].num_elements())) for part in nest.leaves(mask)]
    entries = tf.concat([*parts, tf.ones_like(parts[0][:, :1])], 1)  # an action without a mask is allowed
    return tf.not_equal(tf.gather(entries, order, axis=1), 0)


def _as_pair(agent: Agent, result: Any) -> tuple:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise UsageError(f"{type(agent).__name__}.greedy_step must return the actions and the next carry.")
    return tuple(result)


def _require_same_shapes(agent: Agent, initial_carry: dict[str, np.ndarray], next_carry: list[tf.Tensor]) -> None:
    """The export's next carry is fed back as its input, so both need the same shapes and dtypes."""
    for (name, initial), following in zip(initial_carry.items(), map(tf.convert_to_tensor, next_carry), strict=True):
        if not tf.TensorSpec((None, *initial.shape), initial.dtype).is_compatible_with(following):
            raise UsageError(
                f"For each env's {name}, {type(agent).__name__}.initial_carry gives {initial.dtype} of the shape "
                f"{initial.shape}, but greedy_step gives {following.dtype.name} of the shape {following.shape[1:]}. "
                "An export needs them alike."
            )


def _require_greedy_policy(agent: Agent) -> None:
    name, has_carry = type(agent).__name__, agent._carry_at_start() is not None
    if agent.delegates_to:
        raise UsageError(f"{name} calls other modules from Python, so it cannot be exported. Use pm.load and predict.")
    if agent._exported_carry() is None and has_carry:
        raise UsageError(f"{name} has a carry, so to be exported it needs greedy_step(obs, carry, mask, reward).")
    if not (has_carry or agent._overrides("greedy_action", Agent) or agent._overrides("policy", Agent)):
        raise UsageError(f"To be exported, {name} needs greedy_action(obs, mask) in TensorFlow.")
    # Comparing on random observations would miss an override that only matters in rare states.
    for cls in type(agent).__mro__:
        if vars(cls).keys() & {"greedy_action", "greedy_step"}:
            return
        if changed := vars(cls).keys() & {"act", "predict"}:
            method = "greedy_step" if has_carry and not agent._has_memory else "greedy_action"
            raise UsageError(
                f"{cls.__name__} has its own {min(changed)}, which an export would leave out. Give it a {method} that "
                "does the same in TensorFlow, or that calls super()'s if the greedy actions are unchanged."
            )
        if "policy" in vars(cls):
            return


def _mask_size(trained: Trained) -> int:
    if (size := trained.mask_size) is not None:
        return size
    with contextlib.closing(make_group(trained.resolved, 1, (0, "export"))) as envs:
        envs.reset_ended(lambda _: None)
    return 0 if envs.mask is None else envs.mask.shape[1]
