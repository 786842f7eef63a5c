"""MBPO (Janner et al., 2019): SAC that learns mostly from short rollouts in a learned model, branched from real states.

python jobs/pendulum_mbpo.py --seeds 0-2
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import SAC


class MBPO(SAC):
    """Each round imagines fresh steps with the current policy, so there is no second buffer."""

    @dataclass(frozen=True)
    class Config(SAC.Config):
        horizon: int = pm.setting(1, "model steps in an imagined rollout", low=1, high=25)
        real_share: float = pm.setting(0.1, "share of each minibatch that stays real", low=0, high=1)

    reads = ("model",)
    applies_penalty = False  # the model predicts no costs

    def update(self, batches: pm.Batch, lr: float) -> dict[str, Any]:
        if self.config.prioritized or self.config.hindsight != "off" or "next_mask" in batches:
            raise pm.UsageError("MBPO takes no priorities, hindsight or action masks.")
        updates, size = batches["reward"].shape
        explore = pm.Context(self.rng)
        noise = np.stack([self.policy_noise(size, explore) for _ in range(updates * self.config.horizon)])
        draws = {
            "noise": noise.reshape(updates, self.config.horizon, *noise.shape[1:]),
            "seeds": self.rng.integers(2**31, size=(updates, self.config.horizon, 2)),
            # How many model steps lie before each row. With -1, it stays real.
            "depth": np.where(
                self.rng.random((updates, size)) < self.config.real_share,
                -1,
                self.rng.integers(self.config.horizon, size=(updates, size)),
            ),
        }
        return super().update(self.imagine(draws | {"real": batches}), lr)

    @pm.compiled(loop=True)
    def imagine(self, draws: dict[str, Any]) -> pm.Batch:
        """A minibatch in which each row has become a step of a rollout from its observation."""
        batch, obs, is_alive = draws["real"], draws["real"]["obs"], True
        for depth in range(self.config.horizon):
            action = self.policy(obs, draws["noise"][depth], None)["action"]
            step = self.modules["model"].sample(obs, action, draws["seeds"][depth])
            discount = tf.where(step["terminated"], 0.0, self.config.gamma)
            imagined = {"obs": obs, "action": action, "discount": discount}
            imagined |= {"reward": step["reward"], "next_obs": step["next_obs"]}
            batch = batch | replace_rows(is_alive & (depth <= draws["depth"]), batch, imagined)
            obs, is_alive = step["next_obs"], is_alive & ~step["terminated"]
        return batch


def replace_rows(rows: tf.Tensor, batch: pm.Batch, new: pm.Batch) -> pm.Batch:
    def merged(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(rows, [-1] + [1] * (old.shape.rank - 1)), tf.cast(new, old.dtype), old)

    return {name: tf.nest.map_structure(merged, batch[name], column) for name, column in new.items()}


job = pm.Job(
    env="Pendulum-v1",
    modules={
        "agent": pm.module(MBPO, updates_per_step=20, warmup_steps=200),
        "model": pm.module("forward_model", updates_per_step=4, ensemble=3, hidden=(64, 64), lr=3e-3),
    },
    steps=4_000,
    eval_every=200,
)

if __name__ == "__main__":
    job.main()
