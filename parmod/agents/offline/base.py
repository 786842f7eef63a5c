"""What the agents that are made for datasets share: standardised observations, and a policy to act with."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.offline.point_policy import PointPolicy
from parmod.modules.distributions import choice_probabilities
from parmod.modules.memory import ReplayMemoryConfig
from parmod.modules.minibatches import as_rows
from parmod.modules.networks import MLP
from parmod.modules.normalizer import NormalizationConfig
from parmod.modules.torso import Makers, Network
from parmod.utils.spaces import has_only_choices


class OfflineAgent(pm.OffPolicyAgent):
    """A subclass writes `gradient_step`."""

    @dataclass(frozen=True)
    class Config(ReplayMemoryConfig, NormalizationConfig, pm.OffPolicyAgent.Config):
        normalize_obs: bool = pm.setting(True, "standardise Box observations by the dataset's means and deviations")
        action_noise: float = pm.setting(
            0.1, "standard deviation of the exploration noise, in half action ranges", low=0
        )

    presets = presets.OFFLINE
    replica_scopes = ("actor",)
    replays_mask = needs_dataset = True
    transient: ClassVar[tuple[str, ...]] = ("distribution", "_actor_makers", "_measures_data")
    _measures_data: bool | None = None

    def __init__(self, scope: str, spec: pm.Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        self.distribution = PointPolicy(spec.action, squashes=getattr(self.config, "squash", True))
        self._actor_makers = Makers(self, self.make_actor)
        self.actor = Network(self._actor_makers, self.distribution.size)
        self.has_measured_data = tf.Variable(0.0, trainable=False)  # a variable, so that it goes with the weights

    def _bounded_actions(self, needs: str) -> pm.Space:
        if not (isinstance(self.spec.action, pm.Space) and self.spec.action.is_bounded_box):
            others = "iql and cql also take Discrete actions, and bc any"
            raise pm.UsageError(f"{type(self).__name__} needs {needs}, not {self.spec.action_space}. {others}.")
        return self.spec.action

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the logits, or to the action before its tanh."""
        return MLP(inputs, self.config.hidden, outputs, getattr(self.config, "activation", "relu"))

    def policy(self, obs: pm.Nest, noise: Any, mask: Any) -> dict[str, Any]:
        outputs = self.actor(obs)
        return {"action": self.distribution.action(outputs, tf.zeros_like(outputs) if noise is None else noise, mask)}

    def policy_noise(self, count: int, ctx: pm.Context) -> np.ndarray:
        noise = self.distribution.noise(ctx.rng, count, self.config.action_noise)
        return noise * 0 if ctx.greedy else noise

    @property
    def _measures_previous_reward(self) -> bool:
        """Whatever `normalize_reward` is, so that its RNN fits an online agent with the defaults."""
        return self._wants_env_reward

    def _takes_statistics(self, info: pm.RoundInfo) -> bool:
        """Of the dataset or the prefill alone. Weights from another job keep the statistics that came with them."""
        if info.round:
            return False
        if self._measures_data is None:
            self._measures_data = not self.normalizer.has_statistics
            self.has_measured_data.assign(1.0)
        return self._measures_data

    def _as_transitions(self, batch: pm.Batch) -> pm.Batch:
        """A batch's rows as `gradient_step` would get them, each with one reward."""
        names = [name for name in ("obs", "action", "reward", "next_obs", "mask", "next_mask") if name in batch]
        rows = self._agent_memory.as_histories(batch, names) if self._agent_memory else as_rows(batch, names)
        rows["reward"] = np.sign(rows["reward"]) if self.config.clip_reward else rows["reward"]
        discount = np.float32(self.config.gamma) * ~batch["terminated"].ravel()
        return rows | {
            "reward": np.asarray(self.value_scale.standard_reward(rows["reward"], discount)),
            "discount": discount,
        }

    def _with_histories(self, transitions: pm.Batch) -> pm.Batch:
        return self._agent_memory.with_histories(transitions) if self._agent_memory else transitions

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        if not has_only_choices(self.spec.action):
            return {}
        return {"probabilities": choice_probabilities(self.spec.action, self.actor(obs), mask)}

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return vars(self).get("critic", self.actor).features(obs)
