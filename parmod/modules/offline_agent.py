"""What the agents that are made for datasets share: standardised observations, and a policy to act with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch, Episode, RoundInfo
from parmod.modules.distributions import choice_probabilities
from parmod.modules.exploration import uniform_actions
from parmod.modules.minibatches import as_rows
from parmod.modules.networks import MLP, Actor, features_from
from parmod.modules.normalizer import Normalizer, RunningMoments
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.open_agent import OpenConfig, OpenReplayAgent
from parmod.modules.point_policy import PointPolicy
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Space, Spec, has_only_choices


@dataclass(frozen=True)
class OfflineConfig(OpenConfig, OffPolicyAgent.Config):
    normalize_obs: bool = setting(True, "standardise float observations by the dataset's means and deviations")
    action_noise: float = setting(0.1, "standard deviation of the noise when it explores, in radii of the box", low=0)


class OfflineAgent(OpenReplayAgent):
    """A subclass writes `update`, and gives its networks `self.normalizer(obs)`."""

    presets = {"*": {"rollout_steps": 20, "updates_per_step": 1, "warmup_steps": 0}}
    replica_scopes = ("normalizer", "actor")
    transient: ClassVar[tuple[str, ...]] = ("policy", "_unmeasured")
    _needs_recorded_data = True
    _unmeasured: dict[str, bool] | None = None

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        self.normalizer = Normalizer(spec.obs, self.config.normalize_obs)
        self.policy = PointPolicy(spec.action, squashes=getattr(self.config, "squash", True))
        self.actor = Actor(spec, self.config, self.policy.size, self._makers("make_actor"))
        self.has_measured_data = tf.Variable(0.0, trainable=False)  # a variable, so that it goes with the weights

    def _bounded_actions(self, needs: str) -> Space:
        if not (isinstance(self.spec.action, Space) and self.spec.action.is_bounded_box):
            others = "iql also takes Discrete actions, and bc any"
            raise UsageError(f"{type(self).__name__} needs {needs}, not {self.spec.action_space}. {others}.")
        return self.spec.action

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the logits, or to the action before its tanh."""
        return MLP(inputs, self.config.hidden, outputs, getattr(self.config, "activation", "relu"))

    def features_of(self, obs: Nest) -> tf.Tensor:
        return features_from(getattr(self, "critic", self.actor), self.normalizer(obs))

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        super().store_transitions(batch, info)
        if not info.round:  # the dataset or the prefill, before training
            if self._unmeasured is None:  # weights from another job go on with the statistics that came with them
                counts = [
                    own.count.numpy() for own in vars(self.normalizer).values() if isinstance(own, RunningMoments)
                ]
                self._unmeasured = {"obs": not any(counts), "episodes": not self.has_measured_data.numpy()}
                self.has_measured_data.assign(1.0)
            if self._unmeasured["obs"]:
                self.normalizer.update(batch["obs"])
            if self._unmeasured["episodes"]:
                self._measure(info.episodes)

    def _measure(self, episodes: Sequence[Episode]) -> None:
        """Some more of the data's."""

    def _to_store(self, batch: Batch) -> Batch:
        return super()._to_store(batch) | ({"mask": batch["mask"]} if "next_mask" in batch else {})

    def _to_learn_from(self, sample: Batch) -> Batch:
        return super()._to_learn_from(sample) | ({"mask": sample["mask"]} if "next_mask" in sample else {})

    def _as_transitions(self, batch: Batch) -> Batch:
        """A batch's rows as the buffer would give them, each with one reward."""
        rows = as_rows(batch, [name for name in ("obs", "action", "reward", "next_obs", "mask") if name in batch])
        rows["reward"] = np.sign(rows["reward"]) if self.config.clip_reward else rows["reward"]
        return rows | {"discount": np.float32(self.config.gamma) * ~batch["terminated"].ravel()}

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        count = len(leaves(obs)[0])
        if ctx.env_steps < self.config.warmup_steps and not ctx.greedy:
            return {"action": uniform_actions(self.spec.action, ctx.rng, count, ctx.mask)}
        noise = self.policy.noise(ctx.rng, count, self.config.action_noise)
        return {"action": self._sample(obs, noise * 0 if ctx.greedy else noise, ctx.mask)}

    @fast
    def _sample(self, obs: Nest, noise: tf.Tensor, mask: tf.Tensor | None) -> Nest:
        return self.policy.action(self.actor(self.normalizer(obs)), noise, mask)

    def greedy_action(self, obs: Nest, mask: Any = None) -> Nest:
        outputs = self.actor(self.normalizer(obs))
        return self.policy.action(outputs, tf.zeros_like(outputs), mask)

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        has_any = hasattr(self, "critic") or has_only_choices(self.spec.action)
        return self._estimate(obs, ctx.mask) if has_any else {}

    @fast
    def _estimate(self, obs: Nest, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return self._estimates_for(self.normalizer(obs), mask)

    def _estimates_for(self, obs: Nest, mask: Any) -> dict[str, tf.Tensor]:
        """`obs` is standardised."""
        if not has_only_choices(self.spec.action):
            return {}
        return {"probabilities": choice_probabilities(self.spec.action, self.actor(obs), mask)}
