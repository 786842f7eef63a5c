"""OnPolicyAgent: learns from each round's rollout in a few epochs, and then drops it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from parmod.graphs.compiled import compiled
from parmod.graphs.scan import scan
from parmod.modules import extra_loss
from parmod.modules.agent import Agent
from parmod.modules.arrays import array_module
from parmod.modules.base import Batch, Metrics, RoundInfo
from parmod.modules.gradient_step import GradientStep
from parmod.modules.minibatches import as_rows, as_sequences, as_steps, shuffled_order, take_rows
from parmod.modules.returns import anneal_steps_setting, annealed_lr
from parmod.modules.value_scale import TargetScale
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec, leaves_like

_LEARNED_FROM = ("obs", "action", "log_prob", "mask")
_RUN_ON_ROLLOUTS = ("learn_from_rollout", "rollout_rewards", "rollout_values", "next_values", "round_lr", "run_epochs")
_BEFORE_PENALTY = "reward_before_penalty"
_ROWS_PER_NEW_OBS = 8  # with more episode ends than that, every next_obs is valued
# A trace cannot draw the order of minibatches. It gets one, for a rollout of that shape, which it uses up.
_traced_orders: ContextVar[dict[tuple, tf.Tensor] | None] = ContextVar("orders", default=None)


class OnPolicyAgent(Agent):
    """An agent with no replay buffer. A subclass writes `policy`, `learn_from_rollout` and `gradient_step`."""

    @dataclass(frozen=True)
    class Config(Agent.Config):
        lr: float = setting(3e-4, "Adam's learning rate", above=0)
        anneal_steps: int | None = anneal_steps_setting(0)
        gamma: float = setting(0.99, "discount factor", low=0, high=1)
        epochs: int = setting(4, "passes over each round's batch", low=1, high=limits.EPOCHS)
        batch_size: int = setting(256, "transitions in a minibatch", low=1)
        max_grad_norm: float = setting(0.5, "limit of the gradient's global norm; 0 is none", low=0)
        hidden: tuple[int, ...] = setting((64, 64), "layer sizes of each network", low=1, high=limits.WIDTH)
        clip_reward: bool = setting(False, "clip rewards to their sign")

    learns_from_tensors: ClassVar[bool] = False
    """Whether this very class's `learn_from_rollout` may be traced, so that a round on a TensorEnv is one call."""

    applies_penalty = True
    penalty_gain = 1.0
    transient: ClassVar[tuple[str, ...]] = ("_waiting_rollout", "_learned")  # which train uses up
    _learned: Metrics | None = None  # of an update that was compiled with the waiting rollout
    _value_scale_class = TargetScale
    _waiting_rollout: tuple[Batch, float] | None = None

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        self._require_config(OnPolicyAgent)

    def learn_from_rollout(self, rollout: Batch, lr: float) -> Metrics:
        """Compute the targets for a `[time, envs, ...]` rollout, and pass them to `run_epochs`."""
        raise NotImplementedError(f"{type(self).__name__} must define learn_from_rollout(rollout, lr).")

    def gradient_step(self, batch: Batch, step: GradientStep) -> dict[str, tf.Tensor]:
        """Learn from one minibatch, and return metrics. This is TensorFlow code, which is compiled."""
        raise NotImplementedError(f"{type(self).__name__} must define gradient_step(batch, step).")

    def state_value(self, obs: Nest, state: Nest) -> tf.Tensor:
        """The critic's values as TensorFlow code, for `rollout_values`. `state` is for a central critic, or None."""
        raise NotImplementedError(f"{type(self).__name__} must define state_value(obs, state).")

    def next_value(self, obs: Nest, mask: Any) -> tf.Tensor:
        """The value to bootstrap from as TensorFlow code, for `next_values`."""
        raise NotImplementedError(f"{type(self).__name__} must define next_value(obs, mask).")

    def round_lr(self, info: RoundInfo, new_steps: int) -> float:
        """The learning rate for a rollout of `new_steps`: the annealed one at its last step."""
        return annealed_lr(self.config, info.env_steps)

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._follow_schedules_outside_a_job(info)
        if info.penalty.multipliers:
            batch = info.penalty(batch) | {_BEFORE_PENALTY: batch["reward"]}
        self._waiting_rollout = batch, self.round_lr(info, batch["reward"].size)

    def train(self) -> Metrics:
        if self._waiting_rollout is None:
            return {}
        (rollout, lr), self._waiting_rollout = self._waiting_rollout, None
        (metrics, self._learned), is_measured = (self._learned, None), False
        if metrics is None:
            is_measured = self._measure_first_rollout(rollout)
            metrics = self.learn_from_rollout(rollout, lr)
        if self._is_normalized and not is_measured:
            self._measure_inputs(rollout)
        return extra_loss.with_terms_named(self, metrics)

    def _measure_first_rollout(self, rollout: Batch) -> bool:
        """Returns whether it was. Later ones are measured after their update, which so sees them as the actor did."""
        if not self._is_normalized:
            return False
        if is_first := self.config.normalize_obs and not self.normalizer.has_statistics:
            self._measure_inputs({"env_reward": rollout["reward"]} | rollout)
        self.value_scale.start(self.rollout_rewards(rollout), rollout["terminated"], self.config.gamma)
        return is_first

    def _obstacle_to_learning_from_tensors(self) -> str | None:
        for cls in type(self).__mro__:
            if vars(cls).get("learns_from_tensors"):
                break
            if changed := vars(cls).keys() & {"learns_from_tensors", *_RUN_ON_ROLLOUTS}:
                return f"{cls.__name__} has its own {min(changed)}"
        overridden = [name for name in ("store_transitions", "train") if self._overrides(name, OnPolicyAgent)]
        return f"{type(self).__name__} has its own {overridden[0]}" if overridden else None

    def _learn_from_tensors(self, rollout: Batch, order: tf.Tensor, lr: tf.Tensor) -> Metrics:
        """`train`'s update as TensorFlow code. `order` is from `_draw_order`."""
        env_reward = {"env_reward": rollout["reward"]} if self._wants_env_reward else {}
        token = _traced_orders.set({tuple(rollout["reward"].shape): order})
        try:
            return self.learn_from_rollout(rollout | env_reward, lr)
        finally:
            _traced_orders.reset(token)

    def _draw_order(self, time: int, envs: int) -> np.ndarray:
        """The rows of each minibatch, or with a memory its envs."""
        config = self.config
        if self._has_memory:
            return shuffled_order(envs, self.rng, config.epochs, max(config.batch_size // time, 1))
        return shuffled_order(time * envs, self.rng, config.epochs, config.batch_size)

    def rollout_rewards(self, rollout: Batch) -> np.ndarray:
        """The rollout's, or with `clip_reward` their signs. Any penalty has been taken off, and is not clipped."""
        reward = rollout["reward"]
        if self.config.clip_reward and _BEFORE_PENALTY in rollout:
            return np.sign(rollout[_BEFORE_PENALTY]) + reward - rollout[_BEFORE_PENALTY]
        return array_module(reward).sign(reward) if self.config.clip_reward else reward

    def run_epochs(self, rollout: Batch, lr: float, **targets: np.ndarray) -> dict[str, Any]:
        """Call `gradient_step` on shuffled minibatches for `epochs` passes, and return the means of its metrics.

        A minibatch has `obs`, `action`, any `log_prob`, `mask` and `state`, and the `[time, envs, ...]` targets, which
        may be other columns of the rollout. With a memory it holds whole rollouts, and its `obs` are histories.
        """
        orders, (time, envs) = _traced_orders.get(), rollout["reward"].shape
        if orders is not None and (time, envs) not in orders:
            raise ValueError("run_epochs is called twice, or on a rollout of another shape")
        names = [name for name in (*_LEARNED_FROM, *self._state_columns[:1]) if name in rollout]
        rows = as_rows(rollout, None if self._has_extra_loss else names)
        rows |= extra_loss.for_hook({name: rows[name] for name in targets if name in rows and self._has_extra_loss})
        for name, target in targets.items():
            shape = tuple(np.shape(target))
            if shape[:2] != (time, envs):
                raise UsageError(f"The target {name} must have the shape ({time}, {envs}, ...), not {shape}.")
            rows[name] = array_module(target).reshape(target, (time * envs, *shape[2:]))

        def minibatches(order: np.ndarray) -> Batch:
            memory = self._agent_memory
            return as_sequences(rows, rollout, order, memory.action_width) if memory else take_rows(rows, order)

        if orders is None:
            metrics = self._gradient_steps(minibatches(self._draw_order(time, envs)), lr)
        else:
            _, metrics = scan(
                lambda _, chosen: ((), self._gradient_steps(minibatches(chosen), lr)), (), orders.pop((time, envs))
            )
        return {name: array_module(values).mean(values) for name, values in metrics.items()}

    @compiled(loop=True)
    def _gradient_steps(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = self._agent_memory.with_histories(batch) if self._agent_memory else batch
        step = GradientStep(self, batch, lr)
        return self._with_q_in_env_units(self.gradient_step(batch, step)) | extra_loss.as_metrics(step.terms)

    def rollout_values(self, rollout: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The `state_value` of each step's `obs` and of its `next_obs`, as `[time, envs]`."""
        if not (self._has_memory or self._state_columns or tf.is_symbolic_tensor(rollout["reward"])):
            return values_with_reuse(self._values_of_each, rollout)
        names = ["obs", "next_obs", *self._state_columns]
        names += ("action", "carry") * self._has_memory + ("previous_reward", "env_reward") * self._wants_env_reward
        value, next_value = self._values_of_rows(as_rows(rollout, names))
        return as_steps(value, rollout), as_steps(next_value, rollout)

    def next_values(self, rollout: Batch) -> np.ndarray:
        """The `next_value` of each step, as `[time, envs]`. With a memory, the hidden states are computed afresh."""
        names = [name for name in ("obs", "next_obs", "next_mask") if name in rollout]
        memory = self._agent_memory
        return as_steps(
            self._next_values(memory.as_histories(rollout, names) if memory else as_rows(rollout, names[1:])), rollout
        )

    @compiled(jit=False, sharded=True)  # one forward pass does not repay XLA's compile time
    def _next_values(self, rows: Batch) -> tf.Tensor:
        rows = self._agent_memory.with_histories(rows) if self._agent_memory else rows
        return self.next_value(rows["next_obs"], rows.get("next_mask"))

    @property
    def _state_columns(self) -> tuple[str, ...]:
        return () if self.spec.state is None else ("state", "next_state")

    @compiled(jit=False, sharded=True)  # two forward passes do not repay XLA's compile time
    def _values_of_each(self, *observations: Nest) -> list[tf.Tensor]:
        return [self.state_value(obs, None) for obs in observations]

    @compiled(jit=False, sharded=True)
    def _values_of_rows(self, rows: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        obs, next_obs, memory = rows["obs"], rows["next_obs"], self._agent_memory
        if memory:
            obs = memory.history(obs, rows["carry"], rows.get("previous_reward"))
            next_obs = memory.successor(obs, next_obs, rows["action"], rows.get("env_reward"))
        return self.state_value(obs, rows.get("state")), self.state_value(next_obs, rows.get("next_state"))


def values_with_reuse(values_of: Callable[..., list[np.ndarray]], rollout: Batch) -> tuple[np.ndarray, np.ndarray]:
    """`values_of(obs, next_obs)` as `[time, envs]`. Most of `next_obs` is the next step's `obs`, and is valued once."""
    shape, rows = rollout["reward"].shape, as_rows(rollout, ("obs", "next_obs"))
    is_new = np.zeros(shape, bool)
    is_new[-1] = True
    for obs, next_obs in zip(leaves(rollout["obs"]), leaves_like(rollout["obs"], rollout["next_obs"]), strict=True):
        is_new[:-1] |= (obs[1:] != next_obs[:-1]).any(tuple(range(2, obs.ndim)))
    new, room = np.flatnonzero(is_new), is_new.size // _ROWS_PER_NEW_OBS  # of one size, so that it is traced once
    if len(new) > room:
        value, next_value = values_of(rows["obs"], rows["next_obs"])
        return value.reshape(shape), next_value.reshape(shape)
    value, of_new = values_of(rows["obs"], map_nest(lambda obs: obs.take(np.resize(new, room), 0), rows["next_obs"]))
    next_value = np.roll(value.ravel(), -shape[1])
    next_value[new] = of_new.ravel()[: len(new)]
    return value.reshape(shape), next_value.reshape(shape)
