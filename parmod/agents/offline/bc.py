"""Behaviour cloning (Pomerleau, 1988): supervised learning of the recorded actions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from parmod.graphs.compiled import compiled
from parmod.modules.base import Batch
from parmod.modules.extra_loss import MainPass
from parmod.modules.offline_agent import OfflineAgent, OfflineConfig
from parmod.utils import findings
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


class BC(OfflineAgent):
    """Behaviour cloning, for any action space: squared error for a Box, and cross-entropy for choices."""

    @dataclass(frozen=True)
    class Config(OfflineConfig):
        activation: Literal["tanh", "relu", "gelu", "silu"] = setting("relu", "activation of the hidden layers")
        squash: bool = setting(True, "pass a bounded Box's actions through a tanh, as SAC and TD3 do and PPO does not")

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.optimizer = self._new_adam(self.actor)

    @classmethod
    def _report_unused_settings(cls, config: Any, given: Collection[str], rollout_steps: int) -> None:
        for name in ("gamma", "n_step", "clip_reward"):
            if cls is BC and name in given and getattr(config, name) != getattr(cls.Config, name):
                findings.refuse_setting(name, f"bc looks at no rewards, so {name} would do nothing. Leave it out.")

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        return self._step(batches, lr)

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        with MainPass(self, self.actor) as main:
            errors = self.policy.error(self.actor(self.normalizer(batch["obs"])), batch["action"], batch.get("mask"))
            loss = tf.reduce_mean(batch.get("weight", 1.0) * errors)
            total = main.total(loss, batch)
        self.optimizer.minimize(main.tape, total, lr)
        return {"loss": loss, "errors": errors} | main.terms
