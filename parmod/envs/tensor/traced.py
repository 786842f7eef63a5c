"""A TensorEnv's methods, traced once for a number of envs."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.masks import MASK, MASK_METHOD, has_mask_in_obs
from parmod.envs.tensor.contract import Contract, named_parts, to_env
from parmod.envs.tensor_env import TensorEnv
from parmod.graphs import tracing
from parmod.graphs.frozen_values import Constant, FrozenValues, Recording
from parmod.utils.errors import EnvError, ParmodError
from parmod.utils.nest import Nest, leaves, map_nest, pack_as
from parmod.utils.spaces import Spec, leaves_like

State = list[Any]
"""The leaves of an env's state. float64 travels as int64, since a compiled call would round it to float32."""
_SEED = tf.TensorSpec((2,), tf.int32)
_without_autograph = tf.autograph.experimental.do_not_convert  # which an env may need, but which is slow


class TracedEnv(Constant):
    """`reset`, `observe`, `step` and `restart` are TensorFlow code, on values as modules have them."""

    def __init__(self, env: TensorEnv, count: int) -> None:
        self.env, self.count, self.spec = env, count, Spec.from_env(env)
        self.layout: dict[str, tf.TensorSpec] = {}  # of the env's own state, by path
        self.constants: dict[str, str] = {}  # a digest of each method's
        self._frozen: dict[str, FrozenValues] = {}
        self._structure: Nest = None
        self._reset = self._trace("reset", lambda seed: env.reset(count, seed), self._checked_reset, [_SEED])
        state = [tf.TensorSpec.from_tensor(leaf) for leaf in self._reset.structured_outputs]
        actions = [tf.TensorSpec((count, *space.shape), space.dtype) for space in leaves(self.spec.action)]
        self._observe = self._trace("observe", self._call_observe, self._checked_observe, state)
        self._step = self._trace("step", self._call_step, self._checked_step, [_SEED, *state, *actions])
        self.has_masks = "mask" in self._observe.structured_outputs
        self.info: dict[str, Any] = self._step.structured_outputs["info"]

    def reset(self, seed: tf.Tensor) -> State:
        return list(self._reset(seed))

    def observe(self, state: State) -> dict[str, Any]:
        """`obs`, and any `mask`."""
        return dict(self._observe(*state))

    def restart(self, state: State, ended: tf.Tensor, seed: tf.Tensor) -> tuple[State, dict[str, Any]]:
        """The state with new episodes where the last have `ended`, and what is observed of it."""
        pairs = zip(self.reset(seed), state, strict=True)
        state = [tf.where(broadcastable(ended, new), new, old) for new, old in pairs]
        return state, self.observe(state)

    def step(self, state: State, action: Nest, seed: tf.Tensor) -> tuple[State, dict[str, Any], dict[str, Any]]:
        """The next state, what is observed of it, and the `reward`, `terminated` and `info`."""
        pairs = zip(leaves(self.spec.action), leaves_like(self.spec.action, action), strict=True)
        outcome = dict(self._step(seed, *state, *[tf.cast(part, space.dtype) for space, part in pairs]))
        state = list(outcome.pop("state"))
        return state, self.observe(state), outcome

    def zero_state(self) -> State:
        return [np.zeros(leaf.shape, leaf.dtype.as_numpy_dtype) for leaf in self._reset.structured_outputs]

    def full_mask(self) -> np.ndarray:
        return np.ones(self._observe.structured_outputs["mask"].shape, bool)

    def render(self, state: State) -> np.ndarray:
        """The first env."""
        pairs = zip(state, self.layout.values(), strict=True)
        parts = [leaf.view(spec.dtype.as_numpy_dtype)[0] for leaf, spec in pairs]
        return self.env.render(tf.nest.pack_sequence_as(self._structure, parts))

    def operations(self) -> set[str]:
        return {op for concrete in (self._reset, self._observe, self._step) for op in tracing.operations(concrete)}

    def refuse_changed_values(self) -> None:
        """Tracing again would be no cure, since no checkpoint and no other process would have the change."""
        for method, values in self._frozen.items():
            if change := values.change():
                self.contract(method).refuse(
                    f"reads {change.label}, which has changed since it was compiled. Keep all that changes in the "
                    "state, or resume with other env_kwargs."
                )

    def contract(self, method: str | None) -> Contract:
        name = getattr(self.env, "__name__", type(self.env).__name__)
        return Contract(f"{name}.{method}" if method else name, self.count)

    def _trace(self, method: str, run: Callable[..., Any], check: Callable[..., Nest], specs: list[Any]) -> Any:
        contract, recordings, check = self.contract(method), list[Recording](), _without_autograph(check)

        def call(*tensors: tf.Tensor) -> Nest:
            with Recording(getattr(self.env, method), contract.label, {}, into=recordings):
                return check(contract, run(*tensors))

        try:
            concrete = tracing.trace(call, specs)
        except NotImplementedError as error:
            if "must define" not in str(error):
                raise _named(error, contract.label) from None
            raise EnvError(str(error)) from None
        except ParmodError:
            raise
        except Exception as error:
            raise _named(error, contract.label) from None
        if faults := recordings[-1].faults:
            advice = "Draw with `seed` and a tf.random.stateless_* op, and keep all that changes in the state."
            raise EnvError(f"{faults[0].partition('. ')[0]}. {advice}")
        contract.require_pure(concrete, self.env)
        self._frozen[method], self.constants[method] = FrozenValues(recordings[-1]), _digest_of_constants(concrete)
        return concrete

    def _checked_reset(self, contract: Contract, state: Nest) -> State:
        tensors = {path: contract.tensor(part, path) for path, part in named_parts(state, "state")}
        self._structure = tf.nest.pack_sequence_as(state, [0] * len(tensors))
        self.layout = {path: tf.TensorSpec.from_tensor(tensor) for path, tensor in tensors.items()}
        return list(map(_packed, tensors.values()))

    @_without_autograph
    def _unpacked(self, state: Any) -> Nest:
        pairs = zip(state, self.layout.values(), strict=True)
        parts = [leaf if leaf.dtype == spec.dtype else tf.bitcast(leaf, spec.dtype) for leaf, spec in pairs]
        return tf.nest.pack_sequence_as(self._structure, parts)

    def _call_observe(self, *state: tf.Tensor) -> tuple[Any, Any]:
        masks_of = getattr(self.env, MASK_METHOD, lambda _: None)
        return self.env.observe(self._unpacked(state)), masks_of(self._unpacked(state))

    def _checked_observe(self, contract: Contract, result: tuple[Any, Any]) -> dict[str, Any]:
        obs, mask = result
        if _is_obs_and_info(obs, self.spec.obs):
            obs, info = obs
            if info.keys() - {MASK}:
                contract.refuse(f"may give only {MASK} beside the observations, not {list(info)}. Use step's info.")
            mask = info.get(MASK, mask)
        seen = {"obs": contract.observations(self.spec.obs, obs)}
        if mask is None and has_mask_in_obs(self.spec):
            mask = seen["obs"][MASK]
        return seen if mask is None else seen | {"mask": contract.mask(self.spec.action, mask)}

    def _call_step(self, seed: tf.Tensor, *tensors: tf.Tensor) -> Any:
        state, actions = tensors[: len(self.layout)], tensors[len(self.layout) :]
        return self.env.step(self._unpacked(state), self._env_actions(actions), seed)

    @_without_autograph
    def _env_actions(self, actions: Any) -> Nest:
        return map_nest(to_env, self.spec.action, pack_as(self.spec.action, actions))

    def _checked_step(self, contract: Contract, result: Any) -> dict[str, Any]:
        if not (isinstance(result, (tuple, list)) and len(result) == 4 and isinstance(result[3], Mapping)):
            contract.refuse(
                "must return (state, reward, terminated, info), with a dict as info. max_episode_steps truncates."
            )
        next_state, reward, terminated, info = result
        if MASK in info:
            contract.refuse(f"has {MASK} in its info, which an episode's first step would lack. Give it in observe.")
        reward = contract.tensor(reward, "reward", ())
        return {
            "state": list(map(_packed, contract.next_state(next_state, self.layout))),
            "reward": reward if reward.dtype == tf.float64 else tf.cast(reward, tf.float32),
            "terminated": tf.cast(contract.tensor(terminated, "terminated", ()), tf.bool),
            "info": _checked_info(contract, info, "info"),
        }


def _digest_of_constants(concrete: Any) -> str:
    """Of their values alone, so that it outlasts a change to the code around them."""
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    values = {node.attr["value"].tensor.SerializeToString() for node in nodes if node.op == "Const"}
    captured = [*concrete.variables, *(tensor for tensor in concrete.captured_inputs if tensor.dtype != tf.resource)]
    values |= {tf.io.serialize_tensor(tensor).numpy() for tensor in captured}
    return hashlib.sha256(b"".join(sorted(values))).hexdigest()


def _checked_info(contract: Contract, info: Any, path: str) -> Any:
    if isinstance(info, Mapping):
        return {key: _checked_info(contract, value, f"{path}/{key}") for key, value in info.items()}
    return contract.tensor(info, path)


def _is_obs_and_info(result: Any, spaces: Nest) -> bool:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return False
    is_such_a_pair = isinstance(spaces, tuple) and len(spaces) == 2 and isinstance(spaces[1], dict)
    return not (is_such_a_pair and result[1].keys() == spaces[1].keys())


def _packed(leaf: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(leaf, tf.int64) if leaf.dtype == tf.float64 else leaf


def broadcastable(rows: Any, like: Any) -> Any:
    """`[envs]`, with as many axes as `like`."""
    return rows[(slice(None), *[None] * (len(like.shape) - 1))]


def _named(error: Exception, label: str) -> Exception:
    error.add_note(
        f"Raised while {label} was traced. It gets tensors for all envs at once, so use TensorFlow's ops, and tf.where "
        "in place of `if`."
    )
    return error
