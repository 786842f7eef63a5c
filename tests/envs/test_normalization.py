"""A policy sees another env as it saw the one of its training."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, TransformObservation, vector

import parmod as pm
from tests.support.envs import Ramp, Walk
from tests.support.jobs import small_job
from tests.support.modules import Linear

SEEN = []  # Ramp's observations have the mean 9 and the deviation 3


class Watching(Linear):
    def act(self, obs, ctx):
        SEEN.append(obs[0, 0])
        return super().act(obs, ctx)


def normalised():
    return NormalizeObservation(Ramp())


def clipped():
    return TransformObservation(normalised(), lambda obs: obs.clip(-2, 2), Ramp.observation_space)


def many(num_envs):
    return SyncVectorEnv([Ramp] * num_envs)


def many_normalised(num_envs):
    return vector.NormalizeObservation(many(num_envs))


@pytest.mark.parametrize(
    ("trained", "played", "first_two"),
    [
        (normalised, Ramp, [-3, 1 / 3]),
        (normalised, many, [-3, 1 / 3]),
        (many_normalised, normalised, [-3, 1 / 3]),
        (many_normalised, Ramp, [-3, 1 / 3]),
        (clipped, Ramp, [-2, 1 / 3]),
        (clipped, normalised, [-2, 1 / 3]),
        (Ramp, normalised, [0, 10]),
        (Ramp, many_normalised, [0, 10]),
    ],
)
def test_another_env_is_normalised_as_in_training(trained, played, first_two):
    small_job(trained, Watching, vector=trained is many_normalised, rollout_steps=450).run("job", steps=450)
    SEEN.clear()
    pm.evaluate("job", played, 1, vector=played in (many, many_normalised))
    assert SEEN[:2] == pytest.approx(first_two, abs=0.05)


def test_a_wrapper_that_needs_the_bypassed_normaliser_is_refused():
    small_job(Ramp).run("job", steps=5)
    with pytest.raises(pm.UsageError, match="TransformObservation would then get raw observations"):
        pm.evaluate("job", clipped)


def test_a_live_env_keeps_its_statistics():
    small_job(Ramp).run("job", steps=5)
    env = normalised()
    env.obs_rms.mean += 7
    pm.evaluate("job", env, 1)
    assert (env.obs_rms.mean.tolist(), env.epsilon, env.update_running_mean) == ([7, 7], 1e-8, True)


def test_a_collected_dataset_is_raw_and_its_clone_plays_on_raw_observations():
    small_job(normalised, Watching, rollout_steps=450).run("job", steps=450)
    SEEN.clear()
    pm.collect("job", "data", 2)
    assert SEEN[0] == pytest.approx(-3, abs=0.05)
    learned = []

    class Clone(Watching):
        def store_transitions(self, batch, info):
            learned.extend(batch["obs"].ravel())

        def train(self):
            pass

    SEEN.clear()
    small_job(normalised, Clone, dataset="data", holdout=0, eval_every=1, eval_episodes=1).run("clone", steps=1)
    assert set(learned) == set(SEEN) == {0, 10}


@pytest.mark.slow
def test_async_workers_resume_with_the_statistics():
    job = small_job(normalised, mode="async", rollout_steps=90)

    def count(steps):
        return pm.load(job.run("job", steps=steps), job=job)._loaded_from.env_statistics[0]["obs_rms.count"]

    assert count(900) < count(990)


def test_choices_beyond_the_space_are_refused_in_evaluation_too():
    def showing(choice):
        return TransformObservation(Walk(), lambda _: np.full(2, choice), gym.spaces.MultiDiscrete([2, 2]))

    small_job(lambda: showing(1)).run("job", steps=5)
    with pytest.raises(pm.UsageError, match="2 is not in MultiDiscrete"):
        pm.evaluate("job", lambda: showing(2))
