"""With its defaults, an agent learns the same in any units."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

import parmod as pm
from parmod.agents import DQN, SAC
from parmod.modules.networks import MLP
from parmod.modules.normalizer import NormalizationConfig, Normalizer
from parmod.modules.torso import Makers, Network
from tests.support.jobs import metrics, small_job

QUIET = {"eval_every": 0, "tensorboard": False}
REPLAY = QUIET | {"steps": 1000, "warmup_steps": 200, "hidden": [32], "batch_size": 32, "gamma": 0.5, "lr": 5e-3}
ROLLOUTS = QUIET | {"steps": 4000, "envs_per_worker": 8, "rollout_steps": 16, "batch_size": 64, "gamma": 0.5}
REPLAY |= {"anneal_steps": 1000}
ROLLOUTS |= {"hidden": [32], "lr": 5e-3, "anneal_steps": 4000}
SETTINGS = dict.fromkeys(("sac", "td3"), REPLAY) | dict.fromkeys(("ppo", "pqn"), ROLLOUTS)
SETTINGS |= {"dqn": REPLAY | {"updates_per_step": 1, "explore_steps": 100}, "tqc": REPLAY | {"atoms": 5}}
SETTINGS |= {"crossq": REPLAY | {"critic_hidden": [32]}, "tdmpc2": REPLAY | {"steps": 4000, "anneal_steps": 4000}}
SETTINGS |= {"muzero": QUIET | {"steps": 6000, "gamma": 0.5, "simulations": 8, "unroll": 2, "n_step": 2}}
LEVELS = np.linspace(-1, 1, 41)


class Valve(gym.Env):
    """Match a level with one of three settings, or with any. Each step is new, and loses the distance."""

    def __init__(self, discrete=False, scale=1.0, shift=0.0, pay=1.0, wage=0.0, reach=1.0):
        self.scale, self.shift, self.pay, self.wage, self.reach = scale, shift, pay, wage, reach
        self.observation_space = Box(-np.inf, np.inf, (1,))
        self.action_space = Discrete(3) if discrete else Box(0, 2 * reach, (1,))

    def observed(self, level):
        return np.float32(self.shift + self.scale * np.asarray(level)[..., None])

    def distance(self, level, action):
        return np.abs(level - (action if isinstance(self.action_space, Discrete) else action[..., 0] / self.reach) + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-1, 1), 0
        return self.observed(self.level), {}

    def step(self, action):
        reward = self.pay * (self.wage - float(self.distance(self.level, action)))
        self.level, self.time = self.np_random.uniform(-1, 1), self.time + 1
        return self.observed(self.level), reward, False, self.time == 10, {}


def long(*names):
    return [pytest.param(name, marks=pytest.mark.long) for name in names]


def random_units(name):
    rng = np.random.default_rng(list(name.encode()))
    scale, pay, reach = 10.0 ** (rng.choice([-1, 1], 3) * rng.uniform(3, 6, 3))
    shift, wage = rng.choice([-1, 1], 2) * rng.uniform(50, 200, 2)
    return {"scale": scale, "shift": scale * shift, "pay": pay, "wage": wage, "reach": reach}


def assert_has_learned(agent, env, value_error=0.15):
    """A blind policy is 0.5 away, and the best one 0, or 0.25 with three settings."""
    best = 0.25 * isinstance(env.action_space, Discrete)
    assert env.distance(LEVELS, agent.predict(env.observed(LEVELS))).mean() < best + 0.12
    if value_error:
        values = agent.values(env.observed(LEVELS)) / env.pay - 2 * env.wage  # at a discount of 0.5
        assert values.mean() == pytest.approx(-2 * best, abs=value_error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", *long("pqn", "td3", "tqc", "crossq", "muzero", "tdmpc2")])
def test_an_agent_learns_in_random_units_and_answers_in_them(name):
    units = random_units(name) | {"discrete": name in ("dqn", "pqn", "muzero")}
    job = small_job(Valve, name, env_kwargs=units, **SETTINGS[name])
    value_error = 1.17 if name == "muzero" else 0.5  # a search averages over the actions, down to random play's -1.67
    assert_has_learned(pm.load(job.run("job", quiet=True), job=job), Valve(**units), value_error)


@pytest.mark.without_xla
@pytest.mark.parametrize("name", ["dqn", *long("td3")])
def test_units_that_float32_scales_exactly_give_the_same_weights(name):
    def network(folder, **units):
        settings = SETTINGS[name] | {"steps": 260, "updates_per_step": 0.25, "memory": "gru", "previous_reward": True}
        # The first round's hidden states come before any statistics, and have left so small a buffer.
        settings |= {"sequence_length": 2, "burn_in": 0, "buffer_size": 128}
        job = small_job(Valve, name, env_kwargs=units | {"discrete": name == "dqn"}, prioritized=True, **settings)
        return pm.load(job.run(folder, quiet=True), job=job).get_params("q" if name == "dqn" else "actor")[1]

    plain, scaled = network("plain"), network("scaled", scale=2.0**-20, pay=2.0**14, reach=2.0**10)
    for path, weights in plain.items():
        np.testing.assert_allclose(scaled[path], weights, atol=1e-5, err_msg=path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iql", *long("bc", "td3bc", "cql")])
def test_an_offline_agent_learns_in_random_units(name):
    env, rng, rows = Valve(**(units := random_units(name))), np.random.default_rng(0), np.arange(2000)
    levels = rng.uniform(-1, 1, len(rows))
    is_random = rng.random(len(rows)) < (0 if name == "bc" else 0.5)
    actions = np.float32(env.reach * (1 + np.where(is_random, rng.uniform(-1, 1, len(rows)), levels)))[:, None]
    steps = {
        "observations": env.observed(levels),
        "actions": actions,
        "terminals": rows < 0,
        "timeouts": rows % 10 == 9,
    }
    np.savez("log.npz", rewards=env.pay * (env.wage - env.distance(levels, actions)), **steps)
    settings = QUIET | {"steps": 1000, "hidden": [32, 32], "batch_size": 64, "lr": 3e-3}
    job = small_job(
        Valve, name, env_kwargs=units, dataset="log.npz", **settings, **{"gamma": 0.5} if name != "bc" else {}
    )
    assert_has_learned(pm.load(job.run("job", quiet=True), job=job), env, value_error=0.5 * (name != "bc"))


class Lottery(gym.Env):
    """One action pays 2. The other pays 20 in three of ten cases, which is 6."""

    observation_space, action_space = Box(0, 1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 20.0 * (self.np_random.random() < 0.3) if action else 2.0, True, False, {}


@pytest.mark.slow
def test_dqn_learns_the_mean_of_a_rare_large_reward():
    job = small_job(
        Lottery, "dqn", steps=3000, anneal_steps=3000, explore_steps=300, warmup_steps=500, hidden=[8], **QUIET
    )
    assert pm.load(job.run("job", quiet=True), job=job).q_values([1.0]) == pytest.approx([2, 6], abs=0.8)
    assert 2 < metrics("job")[-1]["agent/q"] < 7


@pytest.mark.slow
def test_pqn_answers_with_the_true_gap_between_actions():
    job = small_job(Lottery, "pqn", **ROLLOUTS | {"steps": 8000, "anneal_steps": 8000})
    assert pm.load(job.run("job", quiet=True), job=job).q_values([1.0]) == pytest.approx([2, 6], abs=0.8)


class Code(gym.Env):
    """Name the code in the middle of a board that is declared as bytes."""

    observation_space, action_space = Box(0, 255, (5, 5, 1), np.uint8), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((5, 5, 1), np.uint8)
        self.board[2, 2] = self.np_random.integers(4)
        return self.board, {}

    def step(self, action):
        return self.board, float(action == self.board[2, 2, 0]), True, False, {}


@pytest.mark.long
def test_ppo_learns_small_codes_on_a_board_and_keeps_them_at_a_constant_rate():
    small_job(Code, "ppo", steps=25_000, anneal_steps=0, log_every=1, **QUIET).run("job", quiet=True)
    assert min(line["episode_return"] for line in metrics("job")[14:]) > 0.85


class OneStepQ(pm.OffPolicyAgent):
    @dataclass(frozen=True)
    class Config(NormalizationConfig, pm.OffPolicyAgent.Config):
        pass

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.q = Network(Makers(self, lambda inputs, outputs: MLP(inputs, config.hidden, outputs)), 3)
        self.optimizer = self.new_optimizer(self.q)

    def policy(self, obs, noise, mask):
        return {"action": tf.argmax(self.q(obs), -1, tf.int32)}

    def gradient_step(self, batch, step):
        target = batch["reward"] + batch["discount"] * tf.reduce_max(self.q(batch["next_obs"]), -1)
        with step.minimizing(self.optimizer, self.q) as loss:
            loss.add(tf.reduce_mean(tf.square(tf.gather(self.q(batch["obs"]), batch["action"], batch_dims=1) - target)))
        return {}

    def estimates(self, obs, mask):
        return {"values": tf.reduce_max(self.q(obs), -1)}


@pytest.mark.slow
def test_a_users_agent_gets_it_from_its_config():
    units = random_units("mine") | {"discrete": True}
    job = small_job(Valve, OneStepQ, env_kwargs=units, rollout_steps=16, updates_per_step=1, **REPLAY)
    assert_has_learned(pm.load(job.run("job", quiet=True), job=job), Valve(**units))


def test_an_update_that_passes_the_value_scale_by_is_refused():
    class Raw(DQN):
        def update(self, batches, lr):
            return {"loss": lr * batches["reward"].mean()}

    job = small_job(Lottery, Raw, steps=70, warmup_steps=0, normalize_reward=True, **QUIET)
    with pytest.raises(pm.UsageError, match=r"Raw.update learns raw rewards.*self.value_scale\(batch\)"):
        job.run("job")


def test_a_subclass_that_replaces_the_normalizer_is_refused():
    class Twice(SAC):
        def __init__(self, scope, spec, config):
            super().__init__(scope, spec, config)
            self.normalizer = Normalizer(spec.obs)

    with pytest.raises(pm.UsageError, match=r"Twice has replaced parmod's self\.normalizer"):
        small_job(Valve, Twice, steps=16, **QUIET).run("job")


@pytest.mark.without_xla
def test_ramps_take_their_length_at_the_first_start(caplog):
    job = small_job(Lottery, "dqn", hidden=[2], warmup_steps=10**6, envs_per_worker=16, **QUIET)
    for folder, steps, lengths in [
        ("a", 1, (20_000, 2000)),
        ("b", 21_000, (21_000, 2100)),
        ("b", 22_000, (21_000, 2100)),
    ]:
        config = job.run(folder, steps=steps).settings["modules"]["agent"]["config"]
        assert (config["anneal_steps"], config["explore_steps"]) == lengths
    assert "is at 2% from step 21000 on" in caplog.text and "anneal_steps=22000" in caplog.text
