"""The setting memory: each agent's targets and losses against a twin that takes one step of one env at a time."""

import copy
from dataclasses import dataclass

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy.special import log_softmax

import parmod as pm
from parmod.agents import DQN, PPO
from parmod.agents.dqn import QNetwork
from parmod.modules.torso import Makers
from parmod.runtime.config.resolved import resolve
from parmod.utils import nest
from tests.support import memory_twin as twin
from tests.support.envs import EVERY_KIND, AnySpaces, Walk
from tests.support.jobs import metrics
from tests.support.open_agents import AGENTS, RAW, tiny_job, weights

pytestmark = pytest.mark.without_xla
MEMORY = {"memory": "gru", "memory_size": 3, "previous_reward": True}
SEQUENCES = {"sequence_length": 5, "burn_in": 2}


class Bonus(pm.ParallelModule):
    """A memory must go on seeing the env's own reward."""

    def annotate(self, batch):
        return {"reward": batch["reward"] + 2}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


def cut_walk(make=Walk):
    return gym.wrappers.TransformReward(gym.wrappers.TimeLimit(make(), 6), lambda reward: 3 * reward - 1)


def spied_on(name, **settings):
    """For each call of the update: the params before it, all batches so far, its minibatches and its result."""
    calls, batches = [], []

    class Spy:
        def store_transitions(self, batch, info):
            batches.append(batch)
            super().store_transitions(batch, info)

        def _gradient_steps(self, minibatches, lr):
            params = self.get_params()[1]
            result = super()._gradient_steps(minibatches, lr)
            calls.append((params, nest.concatenate(batches), minibatches, dict(result)))
            return result

    tiny_job(name, Spy, env=lambda: cut_walk(AGENTS[name][0]), others={"bonus": Bonus}, **RAW | settings).run("job")
    return calls


def recall_through(params, path, batch, env, times, state, seen):
    """What the head gets at each of `times`, and for the `next_obs` of each. `seen` turns an action into inputs."""
    now, following = [], []
    for time in times:
        if batch["first"][time, env]:
            state, action, reward = 0 * state, 0 * seen(batch["action"][time, env]), 0
        else:
            action, reward = seen(batch["action"][time - 1, env]), batch["reward"][time - 1, env] - 2
        features, state = twin.recall(params, path, batch["obs"][time, env], action, reward, state)
        step = batch["next_obs"][time, env], seen(batch["action"][time, env]), batch["reward"][time, env] - 2
        now.append(features)
        following.append(twin.recall(params, path, *step, state)[0])
    return np.array(now), np.array(following)


def one_hot(action):
    return np.eye(2)[action]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_ppo_learns_on_what_its_actor_did_and_bootstraps_after_the_step(kind):
    plain = {"normalize_obs": False, "normalize_reward": False, "gae_lambda": 0, "gamma": 0.9, "lr": 0.05}
    params, batch, minibatches, result = spied_on("ppo", **MEMORY | plain | {"memory": kind})[-1]
    assert batch["truncated"][-10:-1].any() and batch["terminated"][-10:-1].any() and not batch["first"][-10].all()
    [env] = [env for env in range(2) if (minibatches["obs"][0] == batch["obs"][-10:, env]).all()]
    states = np.split(batch["carry"][-10, env, 2:], 2)
    (acting, _), (judged, following) = (
        recall_through(params, f"{part}_memory", batch, env, range(20, 30), state, one_hot)
        for part, state in zip(("actor", "critic"), states, strict=True)
    )
    own = nest.map_nest(lambda column: column[-10:, env], batch)
    log_policy = log_softmax(twin.head(params, "actor", acting, np.tanh), -1)
    np.testing.assert_allclose(own["log_prob"], log_policy[range(10), own["action"]], atol=1e-5)
    value, next_value = (twin.head(params, "critic", features, np.tanh)[:, 0] for features in (judged, following))
    target = own["reward"] + 0.9 * ~own["terminated"] * next_value
    np.testing.assert_allclose(minibatches["target"][0], target, atol=1e-5)
    assert result["value_loss"][0] == pytest.approx(0.5 * np.mean((value - target) ** 2), rel=1e-4)
    assert result["entropy"][0] == pytest.approx(-(np.exp(log_policy) * log_policy).sum(-1).mean(), abs=1e-5)
    assert abs(result["kl"][0]) < 1e-6 < 1e-4 < result["kl"][1:].max()


@pytest.mark.slow
def test_the_learners_log_probabilities_are_the_actors_for_every_kind_of_space():
    compared = []

    class Comparing(PPO):
        def store_transitions(self, batch, info):
            compared.append((batch, self.recompute_columns(batch)))
            super().store_transitions(batch, info)

    def env():
        obs = spaces.Dict(EVERY_KIND | {"image": spaces.Box(0, 255, (6, 6), np.uint8)})
        return AnySpaces(copy.deepcopy(obs), spaces.Dict(EVERY_KIND))

    shape = {"envs_per_worker": 3, "rollout_steps": 8, "steps": 72, "epochs": 1, "eval_every": 0, "lr": 0.02}
    job = pm.Job(env, {"agent": Comparing}, **MEMORY | shape | {"memory": "lstm"})
    policy = pm.load(job.run("job"), job=job)
    for batch, again in compared:
        assert batch["first"][1:].any() and not np.allclose(batch["log_prob"], batch["log_prob"][0])
        np.testing.assert_allclose(again["log_prob"], batch["log_prob"], atol=2e-5)
        np.testing.assert_allclose(again["carry"], batch["carry"], atol=2e-5)
    policy.predict(env().reset()[0], ctx=pm.Context())
    assert (
        len(compared) == 3
        and policy._policy_columns_and_carry.traces
        and not policy._policy_columns_and_carry.fallback_reasons
    )


def replayed(params, batch, minibatch, paths, seen, n_step):
    """For each row of the first minibatch: its place, its window's end, and what each memory gives for it and next."""
    for row, obs in enumerate(minibatch["next_obs"][0]):
        first_row = minibatch[":steps"]["carry"][0, 2, row % 2], minibatch["obs"][0, row % 2]
        is_it = (batch["carry"] == first_row[0]).all(-1) & (batch["obs"] == first_row[1]).all(-1)
        # Episodes may begin alike, so it takes the row's own next_obs to tell them apart.
        for start, env in np.argwhere(is_it):
            time = last = start + row // 2
            ended = (batch["terminated"] | batch["truncated"])[:, env]
            while last < min(time + n_step, len(ended)) - 1 and not ended[last]:
                last += 1
            if last < len(ended) and (batch["next_obs"][last, env] == obs).all():
                break
        stored = batch["carry"][start - 2, env, 2:].reshape(-1, 3)
        recalled = {
            path: recall_through(params, f"{path}/memory", batch, env, range(start - 2, last + 1), stored[place], seen)
            for path, place in paths.items()
        }
        reward = sum(0.9**ahead * own for ahead, own in enumerate(batch["reward"][time : last + 1, env]))
        discount = 0.9 ** (last + 1 - time) * (not batch["terminated"][last, env])
        now = {path: own[0][time - start + 2] for path, own in recalled.items()}
        yield batch["action"][time, env], reward, discount, now, {path: own[1][-1] for path, own in recalled.items()}


REPLAY = MEMORY | SEQUENCES | {"gamma": 0.9, "lr": 0.03, "steps": 100, "layer_norm": False}


@pytest.mark.slow
def test_dqn_replays_from_the_stored_carry_with_n_step_returns_and_priorities():
    settings = {"n_step": 3, "prioritized": True, "dueling": False, "target_every": 1000}
    for params, batch, minibatch, result in spied_on("dqn", **REPLAY | settings)[1:]:
        errors = []
        for action, reward, discount, now, after in replayed(
            params, batch, minibatch, {"q": 0, "q_target": 0}, one_hot, 3
        ):
            best = twin.head(params, "q/head", after["q"]).argmax()
            target = reward + discount * twin.head(params, "q_target/head", after["q_target"])[best]
            errors.append(twin.head(params, "q/head", now["q"])[action] - target)
        np.testing.assert_allclose(result["errors"][0], errors, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_actor_and_the_critics_each_replay_their_own_carry(name):
    chooser = "actor" if name == "sac" else "actor_target"
    paths = {chooser: 0, "critic": 1, "critic_target": 1}
    for params, batch, minibatch, result in spied_on(name, **REPLAY, warmup_steps=30)[1:]:
        errors = []
        for row, (action, reward, discount, now, after) in enumerate(
            replayed(params, batch, minibatch, paths, np.array, 1)
        ):

            def values(path, features, action, params=params):
                inputs = np.concatenate([features[path], action])
                return np.array([twin.head(params, f"{path}/heads/{index}", inputs)[0] for index in range(2)])

            output, bonus = twin.head(params, f"{chooser}/head", after[chooser]), 0
            if name == "sac":
                noise, log_std = minibatch["next_noise"][0, row].astype(float), output[1].clip(-20, 2)
                chosen = np.tanh(output[0] + np.exp(log_std) * noise)
                log_prob = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) - np.log(1 - chosen**2)
                bonus = -np.exp(params["log_temperature"]) * log_prob[0]
            else:
                chosen = (np.tanh(output) + minibatch["noise"][0, row]).clip(-1, 1)
            target = reward + discount * (values("critic_target", after, chosen).min() + bonus)
            errors.append(np.abs(values("critic", now, action) - target).mean())
        np.testing.assert_allclose(result["errors"][0], errors, atol=1e-3)
    assert all(np.abs(params[f"{part}/memory/bias"][3:]).min() > 0 for part in paths), "a memory is not trained"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_extra_loss_gets_the_memorys_features(name):
    class Foreseeing:
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.scale = tf.Variable(tf.ones(self.feature_size))

        def extra_loss(self, batch, features):
            assert features.shape == (10, 5) and batch["carry"].shape[0] == batch["first"].shape[0] == 10
            same = tf.stop_gradient(tf.abs(self.features_of(batch["obs"]) - features))
            return {"gap": same, "change": tf.square(self.features_of(batch["next_obs"]) - self.scale * features)}

    job = tiny_job(name, Foreseeing, **MEMORY | (SEQUENCES if name == "dqn" else {}))
    job.run("job")
    assert metrics("job")[-1]["agent/gap"] < 1e-6 < metrics("job")[-1]["agent/change"]
    assert (weights(job, "job")["scale"] != 1).all()


class OwnCarry:
    def initial_carry(self):
        return np.zeros(2)


class OwnNetwork:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.q = QNetwork(Makers(self, self.make_q), 2, self.config)
        self.q.memory = lambda obs, features: features


class OwnActing:
    def act(self, obs, ctx):
        return {"action": np.argmax(self.q(obs), -1)}


@pytest.mark.parametrize(
    ("mixins", "settings", "message"),
    [
        ((), {"buffer_size": 39}, "40 in all"),
        ((), {"memory": "rnn"}, "Unknown value for memory"),
        ((OwnCarry,), {}, "has a carry of its own"),
        ((OwnNetwork,), {}, "has replaced a network that held a memory"),
        ((OwnActing,), {}, "needs the history of its observations"),
    ],
)
def test_what_cannot_work_with_a_memory_is_refused(mixins, settings, message):
    with pytest.raises(pm.UsageError, match=message):
        tiny_job("dqn", *mixins, **{"memory": "gru"} | settings).run("job")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ppo", {"memory": "gru", "batch_size": 4}, "(rollout_steps=10), so batch_size acts as 10"),
        ("dqn", {"memory": "gru", "sequence_length": 80}, "(sequence_length=80), so batch_size acts as 80"),
        ("sac", {"memory": "gru", "batch_size": 40}, "(sequence_length=16), so batch_size acts as 32"),
    ],
)
def test_a_minibatch_that_is_rounded_to_whole_sequences_gets_a_warning(name, settings, message, caplog):
    resolve(tiny_job(name, **settings))
    assert [message in record.getMessage() for record in caplog.records] == [True]


def test_another_meaning_of_memory_is_refused():
    class Mine(DQN):
        @dataclass(frozen=True)
        class Config(DQN.Config):
            memory: int = 500

    with pytest.raises(pm.UsageError, match="not 500"):
        Mine("agent", pm.Spec.from_env(Walk()))


def test_the_carry_holds_the_action_that_a_subclass_made_of_the_built_ins():
    batches = []

    class Contrary:
        def act(self, obs, ctx):
            return {"action": 1 - super().act(obs, ctx)["action"]}

        def store_transitions(self, batch, info):
            batches.append(batch)

    tiny_job("dqn", Contrary, steps=20, **MEMORY).run("job")
    [batch] = batches
    goes_on = ~batch["first"][1:]
    assert (batch["carry"][1:, :, 1] == batch["action"][:-1] * goes_on).all()
    assert (batch["previous_reward"][1:] == batch["reward"][:-1] * goes_on).all()


@pytest.mark.slow
def test_ppos_actor_is_frozen_and_taken_with_its_memory():
    source, job = tiny_job("ppo", **MEMORY), tiny_job("ppo", seed=1, freeze="actor", **MEMORY)
    source.run("source"), job.run("job", init_from="source:agent/actor")
    theirs, ours = weights(source, "source"), weights(job, "job")
    assert {path.split("/")[0] for path in ours if np.array_equal(ours[path], theirs[path]) and "kernel" in path} == {
        "actor",
        "actor_memory",
    }
    with pytest.raises(pm.ParmodError, match="such as hidden or memory, needs a new job"):
        source.run("source", steps=100, memory="lstm", allow_changes=True)


@pytest.mark.slow
def test_burn_in_leaves_an_encoders_statistics_alone():
    class Counting(keras.layers.Layer):
        def build(self, shape):
            self.rows = self.add_weight(shape=(), initializer="zeros", trainable=False, name="rows")

        def call(self, obs, training=False):
            if training:
                self.rows.assign_add(float(obs.shape[0]))
            return obs

    pm.register("model", "counting", lambda obs: Counting())
    job = tiny_job("dqn", model="counting", **MEMORY | SEQUENCES)
    job.run("job")
    assert weights(job, "job")["q/encoder/rows"] == 3 * 6 * 10
