"""A round that is one compiled call, against the same agent with its update apart."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.agents.ppo import PPO
from parmod.agents.pqn import PQN
from parmod.graphs.direct_call import DirectCall
from parmod.modules.arrays import array_module
from parmod.testing import trial
from tests.support.jobs import assert_resumes_exactly, metrics, small_job
from tests.support.tensor_envs import Corridor, Homing

SHAPE = {"envs_per_worker": 4, "rollout_steps": 10, "batch_size": 20, "epochs": 2, "hidden": [8], "eval_every": 0}
FAILS = "learn_from_rollout fails on tensors"
FUSED = "is compiled with the agent: each round is one call."


class Predicting(PPO):
    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.predictor = keras.layers.Dense(1)
        self.predictor.build((None, self.feature_size))

    def extra_loss(self, batch, features):
        error = self.predictor(features)[:, 0] - batch["reward"] - tf.cast(batch["place"], tf.float32)
        return {"prediction": tf.square(error)}


def log_of(folder):
    return Path(folder, "job.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "agent", "settings"),
    [
        (Homing, PPO, {"schedules": {"gae_lambda": "80:0.3"}}),
        (Corridor, Predicting, {"memory": "gru", "memory_size": 4, "info_keys": ["place"], "clip_reward": True}),
        (Corridor, PQN, {"explore_steps": 100}),
    ],
)
def test_it_learns_what_the_update_apart_does(env, agent, settings):
    settings = SHAPE | settings | {"normalize_obs": False, "steps": 120, "log_every": 1}
    learned = {}
    for folder, cls in {"fused": agent, "apart": type("Apart", (agent,), {"learns_from_tensors": False})}.items():
        (job := small_job(env, cls, **settings)).run(folder)
        learned[folder] = pm.load(folder, job=job).get_params()[1]
    assert FUSED in log_of("fused") and "as Apart has its own learns_from_tensors" in log_of("apart")
    for path, weights in learned["fused"].items():
        np.testing.assert_allclose(weights, learned["apart"][path], atol=2e-5, rtol=1e-4, err_msg=path)
    for line, twin in zip(metrics("fused"), metrics("apart"), strict=True):
        assert line == pytest.approx(twin, abs=1e-4, rel=1e-3)


@pytest.mark.without_xla
def test_a_round_is_one_call_and_the_first_has_statistics(monkeypatch):
    class Kelvin(Homing):
        def observe(self, state):
            return state + 300

    class Watching(PPO):
        def gradient_step(self, batch, step):
            return super().gradient_step(batch, step) | {"seen": tf.reduce_mean(self.normalizer(batch["obs"]))}

    calls, run = [], DirectCall._run
    with trial.running(small_job(Kelvin, Watching, log_every=1, **SHAPE), Path("run")) as trainer:
        trainer.advance()
        monkeypatch.setattr(DirectCall, "_run", lambda *arguments: calls.append(1) or run(*arguments))
        trial.advance(trainer, 3)
        assert trial.learner_of(trainer, "agent").optimizer.iterations.numpy() == 4 * 2 * 2
    assert len(calls) == 3
    assert abs(metrics("run")[0]["agent/seen"]) < 0.1


class InNumPy(PPO):
    def learn_from_rollout(self, rollout, lr):
        return super().learn_from_rollout(rollout | {"reward": rollout["reward"].clip(-1, 0)}, lr)


class Mistaken(InNumPy):
    learns_from_tensors = True


class Asserting(PPO):
    learns_from_tensors = True

    def learn_from_rollout(self, rollout, lr):
        if not isinstance(rollout["reward"], np.ndarray):
            raise TypeError
        return super().learn_from_rollout(rollout, lr)


class Doubling(PPO):
    learns_from_tensors = True

    def learn_from_rollout(self, rollout, lr):
        xp = array_module(rollout["reward"])
        return super().learn_from_rollout({name: xp.concatenate([x, x], 1) for name, x in rollout.items()}, lr)


class Unscaled(PPO):
    """Its value scale never gets a target."""

    learns_from_tensors = True

    def learn_from_rollout(self, rollout, lr):
        return self.run_epochs(rollout, lr, advantage=rollout["reward"], target=rollout["reward"])


class Counting(PPO):
    def train(self):
        return super().train() | {"rounds": 1}


class Convolving(PPO):
    def make_critic(self, inputs, outputs):
        layers = keras.layers.Reshape((1, 1, inputs)), keras.layers.Conv2D(outputs, 1), keras.layers.Flatten()
        return keras.Sequential(layers)


@pytest.mark.without_xla
@pytest.mark.parametrize(
    ("agent", "settings", "reason"),
    [
        (InNumPy, {}, "InNumPy has its own learn_from_rollout"),
        (Counting, {}, "Counting has its own train"),
        (Mistaken, {}, f"{FAILS} (AttributeError: SymbolicTensor object has no attribute 'clip')."),
        (Asserting, {}, f"{FAILS} (TypeError)."),
        (Doubling, {}, f"{FAILS} (ValueError: run_epochs is called twice, or on a rollout of another shape)."),
        (Convolving, {}, "XLA is slow at convolutions in a loop"),
        (pm.module("ppo", view=lambda batch: {}), {}, "a view or annotate changes the batch"),
        ("ppo", {"workers": 2}, "the job has several workers"),
    ],
)
def test_what_cannot_be_fused_learns_apart_and_says_why(agent, settings, reason):
    small_job(Homing, agent, steps=80, **SHAPE | settings).run("run")
    assert f"each rollout is one call. The update is apart, as {reason}" in log_of("run")
    assert metrics("run")[-1]["agent/kl"] > 0


@pytest.mark.without_xla
@pytest.mark.parametrize("agent", [PQN, Mistaken, Unscaled])
def test_a_resume_is_exact_whichever_way_it_runs(agent):
    assert_resumes_exactly(small_job(Corridor if agent is PQN else Homing, agent, **SHAPE), [40], 120)
