"""What the built-in agents get from their bases, a user's own agent gets too."""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod.modules.distributions import ActionDistribution
from parmod.modules.memory import MemoryConfig
from parmod.modules.networks import MLP, encoder
from parmod.modules.normalizer import Normalizer
from parmod.modules.returns import discounted_sums
from parmod.modules.torso import Makers, Network
from tests.support.envs import AnySpaces, Walk
from tests.support.jobs import assert_resumes_exactly, metrics, small_job
from tests.support.modules import Linear
from tests.support.open_agents import TINY, weights
from tests.support.trained import JOBS

SHORT = {key: value for key, value in TINY.items() if key not in ("hidden", "batch_size", "anneal_steps")}


class Dials(pm.Agent):
    """Its loss has so steady a gradient that each of Adam's steps is the learning rate."""

    @dataclass(frozen=True)
    class Config(pm.Agent.Config):
        lr: float = pm.setting(0.5, "Adam's learning rate")

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.first, self.second = tf.Variable(0.0), tf.Variable(0.0)
        self.optimizer = self.new_optimizer(self.first, self.second)

    def policy(self, obs, noise, mask):
        return {"action": tf.cast(obs[:, 0] < self.first, tf.int32)}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        return self.descend({"obs": np.zeros(2, np.float32)})

    @pm.compiled(jit=False)
    def descend(self, batch):
        step = pm.GradientStep(self, batch, self.config.lr)
        with step.minimizing(self.optimizer) as loss:
            loss.add(-self.first - self.second, batch["obs"])
        return step.terms


class ThirdDial(Dials):
    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.third = tf.Variable(0.0)

    def extra_loss(self, batch, features):
        return {"pull": self.third}


def test_an_agent_takes_a_schedule_freezing_and_an_extra_loss():
    job = small_job(agent=ThirdDial, schedules={"lr": "0:0,60:0.3"}, freeze="second", **SHORT)
    job.run("job")
    assert weights(job, "job") == pytest.approx({"first": 0.1 + 0.2 + 0.3, "second": 0, "third": -0.6}, rel=1e-4)
    assert [line["agent/pull"] for line in metrics("job")] == pytest.approx([0, -0.1, -0.3], rel=1e-4)


def test_settings_that_an_init_drops_are_refused():
    class Drops(Dials):
        def __init__(self, scope, spec):
            super().__init__(scope, spec, None)

    for given in ({"freeze": "first"}, {"schedules": {"lr": "linear:0"}}):
        with pytest.raises(pm.UsageError, match=r"must pass \(scope, spec, config\) on"):
            small_job(agent=Drops, **SHORT | given).run("job")


def test_a_setting_of_the_base_that_an_agent_never_reads_is_refused():
    class Plain(Linear):
        Config = pm.Agent.Config

        def __init__(self, scope, spec, config):
            pm.Agent.__init__(self, scope, spec, config)

        act = train = store_transitions = lambda self, *arguments: {}

    with pytest.raises(pm.UsageError, match="beta1 of agent would do nothing"):
        small_job(agent=Plain, beta1=0.5, **SHORT).run("job")


class Reinforce(pm.OnPolicyAgent):
    @dataclass(frozen=True)
    class Config(MemoryConfig, pm.OnPolicyAgent.Config):
        pass

    replica_scopes = ("actor", "distribution")

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.distribution = ActionDistribution(spec.action)
        self.actor = Network(Makers(self, self.make_actor), self.distribution.size)
        self.optimizer = self.new_optimizer(self.actor, self.distribution)

    def make_actor(self, inputs, outputs):
        return MLP(inputs, self.config.hidden, outputs)

    def policy(self, obs, noise, mask):
        return {"action": self.distribution.sample(self.actor(obs), noise, mask)[0]}

    def policy_noise(self, count, ctx):
        return self.distribution.noise(ctx.rng, count) * (not ctx.greedy)

    def learn_from_rollout(self, rollout, lr):
        discounts = self.config.gamma * ~(rollout["terminated"] | rollout["truncated"])
        return self.run_epochs(rollout, lr, returns=discounted_sums(rollout["reward"], discounts))

    def gradient_step(self, batch, step):
        with step.minimizing(self.optimizer, self.actor) as loss:
            log_prob, _ = self.distribution.log_prob_and_entropy(self.actor(batch["obs"]), batch["action"])
            loss.add(value := -tf.reduce_mean(log_prob * batch["returns"]))
        return {"loss": value}


@pytest.mark.slow
def test_an_on_policy_agent_gets_a_memory_and_an_export_without_code_for_either(cli):
    job = small_job(Walk, Reinforce, memory="gru", memory_size=3, **TINY)
    assert_resumes_exactly(job, [20], 60)
    assert np.abs(weights(job, "unbroken")["actor/memory/bias"][3:]).min() > 0
    assert cli("export", "unbroken", job=job)[0] == 0  # which holds the export to predict


@pytest.mark.slow
def test_muzero_takes_a_schedule_freezing_and_an_extra_loss():
    class Mine(pm.lookup("module", "muzero")):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.dial = tf.Variable(tf.zeros(self.feature_size))

        def extra_loss(self, batch, features):
            return {"pull": self.dial + 0 * features}

    job = JOBS["muzero"]().with_settings(schedules={"lr": "0:0,60:0.03"}, freeze="dynamics")
    job.modules["agent"] = pm.module(Mine)
    job.run("start", steps=20), job.run("job")
    start, end = weights(job, "start"), weights(job, "job")
    assert end["dial"] == pytest.approx([-2 * (0.01 + 0.02 + 0.03)] * 4, rel=1e-3)
    assert np.array_equal(start["online/dynamics/0/kernel"], end["online/dynamics/0/kernel"])
    assert not np.array_equal(start["online/prediction/0/kernel"], end["online/prediction/0/kernel"])


def counts():
    return AnySpaces(spaces.Box(0, 1000, (2,), np.int64), spaces.Discrete(2))


def test_standardised_whole_numbers_are_not_scaled_again_by_their_bounds():
    spec = pm.Spec.from_env(counts())
    normalizer = Normalizer(spec.obs)
    normalizer.update(np.float32([[100, 0], [300, 20]]))
    network, _ = encoder(spec, normalizer=normalizer)
    np.testing.assert_allclose(network(normalizer(np.float32([[400, 0]]))), [[2, -1]], rtol=1e-6)
    np.testing.assert_allclose(encoder(spec)[0](np.float32([[400, 0]])), [[0.4, 0]], rtol=1e-6)


def test_an_encoder_that_would_scale_them_again_is_refused():
    class Twice(Dials):
        def __init__(self, scope, spec, config):
            super().__init__(scope, spec, config)
            self.normalizer, (self.encoder, _) = Normalizer(spec.obs), encoder(spec)

    with pytest.raises(pm.UsageError, match=r"encoder\(spec, normalizer=self.normalizer\)"):
        small_job(counts, Twice, **SHORT).run("job")


def test_a_schedule_of_what_init_has_used_is_refused():
    class Keeps(Dials):
        def __init__(self, scope, spec, config):
            super().__init__(scope, spec, config)
            self.lr = config.lr

    with pytest.raises(pm.UsageError, match="reads lr, and what it builds from that would not follow a schedule"):
        small_job(agent=Keeps, schedules={"lr": "linear:0"}, **SHORT).run("job")


class TwoOptimizers(Dials):
    def __init__(self):
        pm.Agent.__init__(self, "agent", pm.Spec.from_env(Walk()))
        self.first, self.second = tf.Variable(0.0), tf.Variable(0.0)
        self.optimizer, self.other = (self.new_optimizer(dial, kind=pm.Adam) for dial in (self.first, self.second))

    def extra_loss(self, batch, features):
        return {"term": self.first + 3 * self.second}

    def take_blocks(self, *optimizers, loss=0.0):
        step = pm.GradientStep(self, {}, 0.1)
        for name in optimizers:
            with step.minimizing(getattr(self, name)) as block:
                block.add(loss + 0 * (self.first + self.second), tf.zeros(1))


def test_each_block_gets_a_terms_gradient_once():
    """Adam's first momentum takes in a tenth of each gradient."""
    agent = TwoOptimizers()
    agent.take_blocks("optimizer", "optimizer", "other")
    assert agent.optimizer.momentums[0].numpy() == pytest.approx(0.9 * 0.1 + 0.1)
    assert agent.other.momentums[0].numpy() == pytest.approx(0.3)


def test_a_term_that_comes_too_late_for_an_optimizer_is_refused():
    with pytest.raises(pm.UsageError, match="whose optimizer has stepped already"):
        TwoOptimizers().take_blocks("other", "optimizer")


def test_a_loss_for_each_row_is_refused():
    with pytest.raises(pm.UsageError, match=r"one number, not of the shape \(4,\)"):
        TwoOptimizers().take_blocks("optimizer", loss=tf.zeros(4))


@pytest.mark.without_xla
def test_a_target_may_have_further_axes_and_stays_with_its_row():
    class Echo(Reinforce):
        def learn_from_rollout(self, rollout, lr):
            return self.run_epochs(rollout, lr, echo=rollout["obs"] if lr < 1 else rollout["obs"][0])

        def gradient_step(self, batch, step):
            return {"gap": tf.reduce_max(tf.abs(batch["echo"] - batch["obs"])), "size": tf.reduce_max(batch["echo"])}

    small_job(Walk, Echo, **TINY).run("job", steps=20)
    assert metrics("job")[-1]["agent/gap"] == 0 < metrics("job")[-1]["agent/size"]
    with pytest.raises(pm.UsageError, match=r"echo must have the shape \(10, 2, ...\), not \(2, 2\)"):
        small_job(Walk, Echo, lr=1, **TINY).run("other", steps=20)


class WithCritic(Reinforce):
    """Its critic is built first, or from the actor's Makers."""

    def __init__(self, shares_makers):
        pm.OnPolicyAgent.__init__(self, "agent", pm.Spec.from_env(Walk()), self.Config(memory="gru", memory_size=3))
        self.distribution, makers = ActionDistribution(self.spec.action), Makers(self, self.make_actor)
        self.critic = Network(makers, 1)
        self.actor = Network(makers if shares_makers else Makers(self, self.make_actor), 2)
        self.optimizer = self.new_optimizer(self.actor, self.critic)


def test_two_trained_networks_may_not_share_a_hidden_state():
    with pytest.raises(pm.UsageError, match="trains two networks of one Makers"):
        WithCritic(shares_makers=True)._finish_building()


def test_a_policy_whose_rnn_is_not_the_first_steps_as_it_acts_and_is_refused_an_export():
    agent, obs, ctx = WithCritic(shares_makers=False), np.float32([[1, 2]]), pm.Context()
    agent.predict(obs, ctx=ctx)
    np.testing.assert_allclose(agent.greedy_step(obs, agent.initial_carry()[None])[1], ctx.carry, atol=1e-6)
    with pytest.raises(pm.UsageError, match="Build the policy's network before others"):
        agent.greedy_step(obs, agent._exported_carry()[None])


def test_a_warm_up_on_a_box_without_bounds_is_refused():
    spec = pm.Spec.from_env(AnySpaces(spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))))
    with pytest.raises(pm.UsageError, match="no uniform actions"):
        pm.OffPolicyAgent("agent", spec).act(np.zeros(1, np.int32), pm.Context())


def test_ppo_acts_with_what_it_trains_whatever_features_of_gives():
    class Other(pm.lookup("module", "ppo")):
        def features_of(self, obs):
            raise AssertionError("only extra_loss may ask")

    assert Other("agent", pm.Spec.from_env(Walk())).predict([0, 1]) in (0, 1)
