"""MBPO (Janner et al., 2019): SAC on short rollouts in a learned model, which branch off real states."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import SAC

PENDULUM = {"warmup_steps": 100, "hidden": [64, 64], "batch_size": 64, "lr": 2e-3, "gamma": 0.98, "tau": 0.05}


class MBPO(SAC):
    """Each minibatch is imagined afresh with the current policy, so there is no second buffer."""

    @dataclass(frozen=True)
    class Config(SAC.Config):
        horizon: int = pm.setting(3, "most model steps in an imagined rollout", low=1, high=25)
        real_share: float = pm.setting(0.1, "share of each minibatch that stays real", low=0, high=1)

    presets = {"*": {"rollout_steps": 16, "updates_per_step": 20}, "Pendulum-v*": PENDULUM}
    reads = ("model",)
    applies_penalty = False  # the model predicts no costs

    def update(self, batches, lr):
        config, (updates, size) = self.config, batches["reward"].shape
        if config.prioritized or config.clip_reward or config.hindsight != "off" or config.memory != "none":
            raise pm.UsageError("MBPO takes no priorities, clipped rewards, hindsight or memory.")
        if "next_mask" in batches:
            raise pm.UsageError("The model predicts no action masks.")
        noise = self.policy_noise(updates * config.horizon * size, pm.Context(self.rng))
        draws = {"real": batches, "noise": noise.reshape(updates, config.horizon, size, -1)}
        draws["seeds"] = self.rng.integers(2**31, size=(updates, config.horizon, 2))
        lengths = self.rng.integers(1, config.horizon + 1, (updates, size))
        draws["length"] = np.where(self.rng.random((updates, size)) < config.real_share, 0, lengths)
        return super().update(self.imagine(draws), lr)

    @pm.compiled(loop=True)
    def imagine(self, draws):
        """Each row becomes the last step of a rollout of its `length`, from its observation."""
        batch, obs, is_alive = draws["real"], draws["real"]["obs"], True
        for time in range(self.config.horizon):
            action = self.policy(obs, draws["noise"][time], None)["action"]
            step = self.modules["model"].sample(obs, action, draws["seeds"][time])
            terminated = step.pop("terminated")
            step |= {"obs": obs, "action": action, "discount": tf.where(terminated, 0.0, self.config.gamma)}
            batch = batch | chosen(is_alive & (time < draws["length"]), step, {name: batch[name] for name in step})
            obs, is_alive = step["next_obs"], is_alive & ~terminated
        return batch


def chosen(rows, new, old):
    """The columns of `new` in those rows, and of `old` in the others."""
    return tf.nest.map_structure(lambda a, b: tf.where(tf.reshape(rows, [-1] + [1] * (a.ndim - 1)), a, b), new, old)


model = pm.module("forward_model", updates_per_step=8, ensemble=3, hidden=(64, 64), lr=3e-3)
job = pm.Job("Pendulum-v1", {"agent": MBPO, "model": model}, steps=3_000, eval_every=200)

if __name__ == "__main__":
    job.main()
