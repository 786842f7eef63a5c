"""The built-in TensorEnvs against Gymnasium's, and Gymnax's envs against themselves under JAX."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.runtime.config.resolved import resolve
from tests.support.jobs import assert_resumes_exactly, small_job

NAMES = ["CartPole", "Pendulum", "Acrobot"]
SEED = np.int32([1, 2])


@pytest.mark.parametrize("name", NAMES)
def test_a_built_in_env_follows_gymnasiums_step_by_step(name):
    ours, theirs = pm.lookup("env", f"parmod/Tensor{name}")(), gym.make(f"{name}-v1")
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    theirs.action_space.seed(0)
    obs, _ = theirs.reset(seed=0)
    steps = []
    for time in range(3000):
        state, action = np.array(theirs.unwrapped.state), theirs.action_space.sample()
        if name != "CartPole" and time % 5:  # pumps energy in, to reach the speed limits and the goal
            action = 2 * np.sign(obs[-1:]) if name == "Pendulum" else 2 * int(obs[-1] > 0)
        obs, reward, terminated, truncated, _ = theirs.step(action)
        steps.append((state, action, obs, reward, terminated))
        if terminated or truncated:
            obs, _ = theirs.reset()
    state, action, obs, reward, terminated = map(np.array, zip(*steps, strict=True))
    action = tf.cast(action, tf.float32 if name == "Pendulum" else tf.int32)
    state, our_reward, has_terminated, _ = ours.step(tf.cast(state, tf.float32), action, SEED)
    np.testing.assert_allclose(ours.observe(state), obs, atol=2e-5, rtol=1e-5)
    np.testing.assert_allclose(our_reward, reward, atol=2e-5, rtol=1e-5)
    assert has_terminated.numpy().tolist() == terminated.tolist()
    assert np.abs(obs[:, -1]).max() == 8 if name == "Pendulum" else terminated.sum() > 10


@pytest.mark.parametrize("name", NAMES)
def test_it_starts_and_looks_like_gymnasiums(name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    ours, theirs = pm.lookup("env", f"parmod/Tensor{name}")(), gym.make(f"{name}-v1", render_mode="rgb_array").unwrapped
    starts = np.array([(theirs.reset(seed=seed), theirs.state)[1] for seed in range(2000)])
    quantiles = [np.quantile(rows, [0, 0.25, 0.75, 1], 0) for rows in (ours.reset(2000, SEED), starts)]
    assert (np.abs(np.subtract(*quantiles)) < 0.05 * np.ptp(starts, 0)).all()
    assert np.array_equal(ours.render(starts[-1]), theirs.render())


def test_it_takes_the_presets_of_gymnasiums():
    ours, theirs = (resolve(small_job(env, "ppo")).stored() for env in ("parmod/TensorCartPole", "CartPole-v1"))
    assert ours == theirs | {"env": "parmod/TensorCartPole"}


@pytest.mark.slow
def test_a_gymnax_env_gives_jaxs_numbers_and_its_time_limit_only_truncates():
    import gymnax
    import jax

    ours = pm.TensorEnv.from_gymnax("CartPole-v1", force_mag=20.0, max_steps_in_episode=7)
    theirs, params = gymnax.make("CartPole-v1")
    params, keys = params.replace(force_mag=20.0), jax.random.split(np.uint32(SEED), 16)
    obs, their_state = jax.vmap(theirs.reset_env, (0, None))(keys, params)
    state, step = ours.reset(16, tf.constant(SEED)), tf.function(ours.step, jit_compile=True, autograph=False)
    their_step = jax.jit(jax.vmap(theirs.step_env, (0, 0, 0, None)))
    for time in range(7):
        np.testing.assert_allclose(ours.observe(state), obs, atol=1e-6)
        action = np.int32([1] * 8 + [time % 2] * 8)
        state, reward, terminated, _ = step(state, action, SEED)
        obs, their_state, their_reward, has_fallen, _ = their_step(keys, their_state, action, params)
        assert (reward.numpy().tolist(), terminated.numpy().tolist()) == (their_reward.tolist(), has_fallen.tolist())
    assert terminated.numpy()[:8].any() and not terminated.numpy()[8:].any()
    assert ours.max_episode_steps == 7


@pytest.mark.slow
def test_a_gymnax_job_resumes_and_is_evaluated_by_its_name():
    env = pm.TensorEnv.from_gymnax("Catch-bsuite")
    job = small_job(env, "pqn", envs_per_worker=2, rollout_steps=5, hidden=[8], eval_every=0)
    assert_resumes_exactly(job, [20], 40)
    assert pm.evaluate(pm.load("resumed"), episodes=2)["lengths"] == [9, 9]


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [("gymnax/CartPol", {}, "Did you mean 'CartPole-v1'"), ("gymnax/CartPole-v1", {"gravty": 1}, "mean 'gravity'")],
)
def test_an_unknown_gymnax_name_is_refused(env, kwargs, message):
    with pytest.raises(pm.UsageError, match=message):
        resolve(small_job(env, "ppo", env_kwargs=kwargs))
