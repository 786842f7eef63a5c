from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.agents import PPO
from parmod.testing import check, check_job
from parmod.utils import registry
from tests.support.envs import ClockWalk, Walk
from tests.support.hierarchies import cwyc_job

pytestmark = pytest.mark.without_xla


class Table(pm.Agent):
    """A sound agent: Q-learning with a linear model. Each subclass breaks it in one way."""

    @dataclass(frozen=True)
    class Config:
        gamma: float = 0.9

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.q = np.zeros((spec.obs.size, spec.discrete_actions("table")))

    def act(self, obs, ctx):
        return {"action": (obs @ self.q + (0 if ctx.greedy else ctx.rng.normal(size=(len(obs), 2)))).argmax(1)}

    def ended(self, batch):
        return batch["terminated"]

    def store_transitions(self, batch, info):
        target = batch["reward"] + self.config.gamma * ~self.ended(batch) * (batch["next_obs"] @ self.q).max(-1)
        errors = np.eye(2)[batch["action"]] * (target[..., None] - batch["obs"] @ self.q)
        self.q += np.tanh(np.einsum("teo,tea->oa", batch["obs"], errors) / 50)

    def train(self):
        return {}


class Unsaveable(Table):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.source = iter(range(3))


class Forgetful(Table):
    transient = ("rounds",)
    rounds = 0

    def train(self):
        self.rounds += 1
        self.q += self.rounds


class Restless(Table):
    def act(self, obs, ctx):
        return {"action": self.rng.integers(2, size=len(obs))}


class Retracing(Table):
    def train(self):
        self.square(float(self.q.sum()))

    @tf.function
    def square(self, x):
        return tf.square(x)


class DrawsInAPlainFunction(Table):
    def train(self):
        self.q += self.jitter(tf.constant(0.01)).numpy()

    @tf.function(autograph=False)
    def jitter(self, scale):
        return scale * np.random.rand()


class ReadsWhatKeepsChanging(Table):
    def train(self):
        self.total()

    @pm.compiled(jit=False)
    def total(self):
        return tf.reduce_sum(self.q)


class Unconvertible(Table):
    @pm.fast
    def features(self, obs):
        return tf.math.bessel_i0e(obs)

    def act(self, obs, ctx):
        return super().act(self.features(obs), ctx)


class Eager(Table):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bias = tf.Variable(0.0)


class Starved(Table):
    replica_scopes = ()


@pytest.mark.parametrize(
    ("module", "env", "kind", "words"),
    [
        (Unsaveable, Walk, "state", "Unsaveable.source"),
        (Forgetful, Walk, "state", "q came out differently. Look at the transient rounds"),
        (Restless, Walk, "act", "changes rng"),
        (Retracing, Walk, "retracing", "square was traced 8 times"),
        (DrawsInAPlainFunction, Walk, "constant", "DrawsInAPlainFunction.jitter draws from np.random"),
        (ReadsWhatKeepsChanging, Walk, "retracing", "is traced again whenever self.q changes"),
        (Unconvertible, Walk, "speed", "BesselI0e"),
        (Eager, Walk, "speed", "no method marked @pm.fast"),
        (Starved, None, "replica", "does not receive q"),
        (Table, ClockWalk, "env", "ClockWalk cannot be restored"),
    ],
)
def test_names_the_fault(module, env, kind, words):
    [finding] = check(module, env, probes=False)
    assert finding.check == kind and words in finding.message


class Careless(PPO):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dial = tf.Variable(0.0)
        self.own = pm.Adam([self.dial])

    def extra_loss(self, batch, features):
        return {"aux": self.dial * self.rng.random()}


def test_names_a_hook_that_draws_and_an_optimizer_that_never_steps():
    drawn, unstepped = check(Careless, Walk, probes=False)
    assert drawn.check == "constant" and drawn.message.startswith("Careless.extra_loss draws from self.rng")
    assert "own took no step" in unstepped.message


class StaleBonus(Table):
    replica_scopes = ("q",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bonus = np.zeros(1)

    def annotate(self, batch):
        return {"reward": batch["reward"] + self.bonus}

    def train(self):
        self.bonus += 1


def test_names_a_replica_that_annotates_with_stale_state():
    [finding] = check(StaleBonus, Walk, probes=False)
    assert "annotates unlike the learner. It does not receive bonus" in finding.message


def test_a_scripts_check_uses_the_settings_given_to_its_job(cli):
    status, _, errors = cli("check", job=pm.Job(Walk, {"agent": "ppo"}, freeze="encodr"))
    assert status == 2 and "encodr" in errors


class NeverEnds(Table):
    def ended(self, batch):
        return batch["terminated"] & (batch["next_obs"][..., -2] == 0)


class AlwaysEnds(Table):
    def ended(self, batch):
        return batch["terminated"] | batch["truncated"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "probe"),
    [(NeverEnds, "termination"), (AlwaysEnds, "truncation"), (pm.module(Table, gamma=0), "delayed reward")],
)
def test_names_the_failed_probe(module, probe):
    [finding] = check(module)
    assert finding.check == "probe" and f'"{probe}"' in finding.message


def test_the_verb(cli):
    pm.register_module("table", Table)
    pm.register_module("restless", Restless)
    assert cli("check", "table") == (0, "table passes every check.\n", "")
    status, output, _ = cli("check", "restless", "CartPole-v1", "--no-probes")
    assert status == 1 and output.startswith("restless, act:")
    assert cli("check", "tabel")[0] == cli("check", "table", "--set", "gama=1")[0] == 2


@pytest.mark.parametrize("name", ["sac", "td3", "pqn", "muzero", "bc", "cql", "iql", "forward_model"])
def test_a_module_of_each_other_family_passes(name):
    settings = pm.lookup("module", name).Config.__dataclass_fields__
    few = {"updates_per_round": 2, "epochs": 1, "simulations": 2, "unroll": 2}
    assert check(name, probes=False, **{key: value for key, value in few.items() if key in settings}) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_ppo_and_dqn_pass_and_learn_the_probes(name):
    assert check(name) == []


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in registry.names("module") if not name.startswith("cwyc_")])
def test_all_built_in_modules_pass_and_learn_the_probes(name):
    assert check(name) == []


def test_modules_are_checked_together():
    [finding] = check_job(pm.Job(Walk, {"agent": Table, "other": pm.module(Forgetful)}))
    assert finding.check == "state" and "other (q) came out differently" in finding.message


@pytest.mark.long
def test_the_modules_of_cwyc_pass_together():
    assert check_job(cwyc_job()) == []


@pytest.mark.parametrize("probes", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("agent", [pm.module("sac"), pm.module("dqn", atoms=5)], ids=["sac", "dqn with atoms"])
def test_other_forms_pass_on_discrete_actions(agent, probes):
    assert check(agent, Walk, probes=probes, **{} if probes else {"updates_per_round": 2}) == []
