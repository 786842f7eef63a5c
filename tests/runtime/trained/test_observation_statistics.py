"""A policy gets the inputs that it learned on: through queries, params, exports, init_from and prefill."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward, TransformObservation

import parmod as pm
from parmod.runtime.checkpoints.format import JOB_FILE
from parmod.runtime.loop.session import Session, StartOptions
from parmod.utils import archive
from tests.support.jobs import small_job

TINY = {"envs_per_worker": 2, "rollout_steps": 10, "steps": 40, "eval_every": 0, "tensorboard": False}
PPO = TINY | {"hidden": [8], "epochs": 1, "batch_size": 20}
RAW = np.random.default_rng(0).normal([100, -50], [2, 10], (200, 2)).astype(np.float32)
SEEN: list = []


class Gauges(gym.Env):
    """Far from 0, so that raw and normalised observations have nothing in common."""

    observation_space, action_space = Box(-1e3, 1e3, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.normal([100, -50], [2, 10]).astype(np.float32), float(action), False, False, {}


class Bonus(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 1, *rest


class Doubling(gym.Wrapper):
    def step(self, action):
        obs, *rest = self.env.step(action)
        return 2 * obs, *rest


class Echo(pm.Agent):
    """Its `q_values` are the observations as they reach it."""

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.weight = np.ones((2, 2))

    def act(self, obs, ctx):
        return {"action": np.zeros(len(obs), np.int32)}

    def estimate(self, obs, ctx):
        return {"q_values": obs}

    def store_transitions(self, batch, info):
        SEEN.append(batch["obs"])

    def train(self):
        pass


def normalised():
    return NormalizeObservation(Gauges())


def transformed(function):
    return lambda: TransformObservation(env := normalised(), function, env.observation_space)


def statistics(folder, checkpoint=-1):
    state = archive.read(sorted(Path(folder, "checkpoints").iterdir())[checkpoint] / JOB_FILE)
    return [state["env_statistics"][-1][f"obs_rms.{name}"] for name in ("mean", "var", "count")]


def standardised(folder, epsilon=1e-8):
    mean, variance, _ = statistics(folder)
    return (RAW - mean) / np.sqrt(variance + epsilon)


def echo(env, **settings):
    job = small_job(env, Echo, **TINY | settings)
    return pm.load(job.run("job"), job=job)


@pytest.mark.parametrize(
    ("env", "epsilon", "limit"),
    [
        (lambda: NormalizeObservation(Gauges(), epsilon=5.0), 5.0, np.inf),
        (
            lambda num_envs: gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Gauges] * num_envs)),
            1e-8,
            np.inf,
        ),
        (lambda num_envs: gym.vector.SyncVectorEnv([normalised] * num_envs), 1e-8, np.inf),
        (lambda: NormalizeReward(Bonus(normalised())), 1e-8, np.inf),
        (transformed(lambda obs: np.clip(obs, -1, 1)), 1e-8, 1),
    ],
    ids=["epsilon", "vector", "inside a vector", "under reward wrappers", "clipped"],
)
def test_queries_take_raw_observations(env, epsilon, limit):
    policy = echo(env, vector=bool(env.__code__.co_argcount))
    right = np.clip(standardised("job", epsilon), -limit, limit)
    assert abs(right.mean()) < 0.5
    np.testing.assert_allclose(policy.q_values(RAW), right, atol=1e-5)
    np.testing.assert_allclose(policy.q_values(RAW[0]), right[0], atol=1e-5)


@pytest.mark.parametrize(
    ("env", "culprit"),
    [
        (transformed(np.tanh), "TransformObservation"),
        (lambda: Doubling(normalised()), "Doubling"),
        (lambda: FrameStackObservation(normalised(), 2), "FrameStackObservation"),
    ],
)
def test_a_wrapper_that_changes_the_normalised_observations_is_named(env, culprit):
    with pytest.raises(pm.UsageError, match=f"{culprit} changes what NormalizeObservation gives"):
        echo(env).predict(RAW)


def test_an_act_that_asks_its_own_agent_is_normalised_once():
    class Asking(Echo):
        def act(self, obs, ctx):
            return {"action": self.q_values(obs).argmax(-1)}

    job = small_job(normalised, Asking, **TINY)
    assert (pm.load(job.run("job"), job=job).predict(RAW) == standardised("job").argmax(-1)).all()


def test_copies_and_params_keep_the_statistics():
    policy = echo(normalised)
    policy.save_params(".")
    fresh = Echo("agent", pm.Spec.from_env(normalised()))
    fresh.load_params(".")
    for other in (fresh, copy.deepcopy(policy)):
        np.testing.assert_allclose(other.q_values(RAW), standardised("job"), atol=1e-5)

    class Loading(Echo):
        def __init__(self, scope, spec):
            super().__init__(scope, spec)
            self.load_params(".")

    with pytest.raises(pm.UsageError, match="Start from their job with init_from"):
        small_job(normalised, Loading, **TINY).run("other")


@pytest.mark.slow
@pytest.mark.without_xla
def test_the_export_and_a_fine_tuned_job_act_as_the_policy_did_in_its_env(cli):
    job = small_job(normalised, "ppo", normalize_obs=False, **PPO)
    policy = pm.load(job.run("job"), job=job)
    right = policy.act(standardised("job"), pm.Context(greedy=True))["action"]
    assert len(set(right)) > 1 and cli("export", "job", job=job)[0] == 0
    assert (onnxruntime.InferenceSession("job/export/policy.onnx").run(None, {"obs": RAW})[0] == right).all()
    job.run("tuned", init_from="job", seed=1)
    assert (pm.load("tuned", checkpoint=0, job=job).predict(RAW) == right).all()


@pytest.mark.parametrize("source", ["job", "job:agent/weight"])
def test_init_from_goes_on_with_the_wrappers_statistics(source):
    echo(normalised)
    small_job(normalised, Echo, **TINY).run("tuned", init_from=source)
    np.testing.assert_equal(statistics("tuned", 0), statistics("job"))
    assert statistics("tuned")[2] == pytest.approx(2 * statistics("job")[2], abs=1e-3)


def test_the_statistics_of_init_from_outlast_a_stop_before_the_first_round():
    echo(normalised)
    job = small_job(normalised, Echo, **TINY)
    session = Session(job.with_settings(jobdir="tuned"), StartOptions(init_from="job"))
    session.open(), session.close()
    job.run("tuned", init_from="job"), job.run("unbroken", init_from="job")
    np.testing.assert_equal(statistics("tuned"), statistics("unbroken"))


@pytest.mark.parametrize(("first", "second", "advice"), [(normalised, Gauges, "Add"), (Gauges, normalised, "Remove")])
def test_init_from_refuses_an_env_that_normalises_otherwise(first, second, advice):
    echo(first)
    with pytest.raises(pm.UsageError, match=f"NormalizeObservation .* {advice} the wrapper"):
        small_job(second, Echo, **TINY).run("tuned", init_from="job")


@pytest.mark.slow
@pytest.mark.parametrize(("standardises", "source"), [(True, "job"), (False, "job"), (True, "job:agent/actor")])
@pytest.mark.without_xla
def test_init_from_takes_normalize_obs_over_a_preset_and_refuses_to_be_overruled(standardises, source):
    agent = type("Preset", (pm.lookup("module", "ppo"),), {"presets": {"*": {"normalize_obs": not standardises}}})
    job = small_job(Gauges, agent, **PPO)
    right = pm.load(job.run("job", normalize_obs=standardises), job=job).probabilities(RAW)
    job.run("tuned", init_from=source, seed=1, steps=20)
    np.testing.assert_equal(pm.load("tuned", checkpoint=0, job=job).probabilities(RAW), right)
    assert job.run("tuned", init_from=source, seed=1).exact
    with pytest.raises(pm.UsageError, match=f"Set normalize_obs={str(standardises).lower()}"):
        job.run("other", init_from=source, normalize_obs=not standardises)


class Replaying(pm.OffPolicyAgent):
    act, store_transitions, train = Echo.act, Echo.store_transitions, Echo.train


def write_log():
    rows = np.arange(len(RAW))
    ends = {"terminals": rows < 0, "timeouts": rows >= 0}
    np.savez("log.npz", observations=RAW, next_observations=RAW, actions=rows % 3, rewards=rows / 9, **ends)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_prefill_and_the_envs_own_steps_share_one_scale(lag):
    write_log()
    SEEN.clear()
    small_job(normalised, Replaying, prefill="log.npz", lag=lag, **TINY).run("job")
    recorded = SEEN[0].swapaxes(0, 1).reshape(-1, 2)
    np.testing.assert_allclose(recorded, (RAW - RAW.mean(0)) / RAW.std(0), atol=0.01)
    assert statistics("job")[2] > len(RAW) and np.abs(SEEN[1][0]).min() > 0.02  # a new wrapper's first output is 0


def test_a_prefill_is_refused_under_normalised_rewards():
    write_log()
    with pytest.raises(pm.UsageError, match="NormalizeReward"):
        small_job(lambda: NormalizeReward(Gauges()), Replaying, prefill="log.npz", **TINY).run("job")
