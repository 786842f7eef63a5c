"""Settings and columns that a user gives and that would do nothing."""

import dataclasses
from pathlib import Path

import keras
import numpy as np
import pytest

import parmod as pm
from parmod import testing
from parmod.agents import DQN, PPO
from parmod.modules import dead_code
from parmod.modules.reachable_code import ReachableCode
from parmod.runtime.config.resolved import resolve
from parmod.utils import findings, settings
from tests.support.envs import Walk
from tests.support.jobs import small_job
from tests.support.leniency import mark_as_lenient
from tests.support.modules import Linear
from tests.support.open_agents import AGENTS, steered_walk, tiny_job

SHORT = {"envs_per_worker": 2, "rollout_steps": 5, "steps": 10, "eval_every": 0, "tensorboard": False}


class Aimless(pm.OffPolicyAgent):
    def act(self, obs, ctx):
        return {"action": ctx.rng.integers(2, size=len(obs))}

    def update(self, batches, lr):
        return {"loss": 0.0}


class HasAFixedModel(Aimless):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model = np.zeros(2)

    def update(self, batches, lr):
        self.model -= lr
        return {"loss": self.model, "errors": np.zeros(3)}


class OwnHead(DQN):
    def make_q(self, inputs, outputs):
        return keras.layers.Dense(outputs)


class OwnActing(DQN):
    act = Aimless.act


class OwnUpdate(DQN):
    update = HasAFixedModel.update


def check(agent, **given):
    """Builds the module as a job does, without starting one."""
    resolved = resolve(small_job(agent=agent, **SHORT | given))
    recipe = resolved.modules["agent"]
    with findings.refusing(True, recipe.given):
        dead_code.refuse_dead_code(resolved.build_module("agent", learns=True), recipe.config, recipe.given)


@pytest.mark.parametrize(
    ("agent", "name", "value", "cause"),
    [
        (Aimless, "hidden", [8], "Aimless inherits it and never reads it"),
        (Aimless, "lr", 0.1, "Aimless.update does not use its argument lr"),
        (Aimless, "anneal_steps", 9, "Aimless.update does not use its argument lr"),
        (HasAFixedModel, "model", "grid", "HasAFixedModel inherits it"),
        (OwnHead, "hidden", [8], "OwnHead inherits it"),
        (OwnHead, "layer_norm", False, "OwnHead inherits it"),
        (OwnActing, "final_epsilon", 0.5, "OwnActing inherits it"),
        (OwnUpdate, "double", False, "OwnUpdate inherits it"),
        ("dqn", "priority_alpha", 0.9, "it needs prioritized"),
        ("dqn", "hindsight_share", 0.5, "it needs hindsight"),
        ("dqn", "burn_in", 3, "it needs memory"),
        ("ppo", "memory_size", 8, "it needs memory"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(agent, name, value, cause):
    with pytest.raises(pm.UsageError, match=f"The setting {name} of agent would do nothing: {cause}"):
        check(agent, **{name: value})


def first_layer(config):
    return config.hidden[0]


class Helper:
    def __init__(self, config):
        self.config = config

    def width(self):
        return self.config.hidden[0]


class ReadsLate(Aimless):
    def act(self, obs, ctx):
        return {"action": np.full(len(obs), first_layer(self.config) % 2 if ctx.greedy else 0)}


class ReadsThroughAHelper(Aimless):
    transient = ("helper",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.helper = Helper(self.config)


class ReadsAll(Aimless):
    def train(self):
        return {"fields": len(dataclasses.asdict(self.config))}


class Extends(DQN):
    def act(self, obs, ctx):
        return super().act(obs, ctx)

    def update(self, batches, lr):
        return DQN.update(self, batches, lr)


class Wraps(Linear):
    Config = PPO.Config

    def __init__(self, scope, spec, config):
        pm.Agent.__init__(self, scope, spec, config)
        self.inner = PPO("inner", spec, config)


class HasAPreset(Aimless):
    presets = {"*": {"hidden": [8], "priority_alpha": 0.9}}


@pytest.mark.parametrize(
    ("agent", "given"),
    [
        (ReadsLate, {"hidden": [8]}),
        (ReadsThroughAHelper, {"hidden": [8]}),
        (ReadsAll, {"hidden": [8]}),
        (Extends, {"hidden": [8], "eval_epsilon": 0.1, "double": False, "lr": 0.1}),
        (Wraps, {"clip": 0.1}),
        (HasAFixedModel, {"lr": 0.1, "gamma": 0.5, "batch_size": 3, "updates_per_step": 2}),
        (HasAPreset, {}),
        (Aimless, {"model": "auto"}),
        ("dqn", {"memory": "none", "memory_size": 8}),
    ],
)
def test_one_that_may_act_or_is_not_the_users_doing_passes(agent, given, caplog):
    check(agent, **given)
    assert "would do nothing" not in caplog.text


@pytest.mark.parametrize(
    "name", ["ppo", "pqn", "dqn", "sac", "tqc", "td3", "crossq", "muzero", "bc", "td3bc", "iql", "cql"]
)
def test_a_plain_subclass_reads_every_setting(name):
    cls = type("Mine", (pm.lookup("module", name),), {})
    env = AGENTS[name][0] if name in AGENTS else Walk if name == "muzero" else steered_walk
    module = resolve(testing.stand_in_job(cls, env)).build_module("agent", learns=True)
    code, fields = ReachableCode(module), settings.fields_of(cls.Config)
    read = {*module._config_as_built.read_by_init, *filter(code.parmod_may_read, fields)}
    assert {name for name in fields.keys() - read if not fields[name].metadata["needs"]} <= {"prefill"}


def test_the_refusal_is_one_line_and_leaves_no_job(cli):
    status, _, errors = cli("--set", "model=grid", job=small_job(agent=Aimless, jobdir="job"))
    assert status == 2 and errors.count("\n") == 1 and "The setting model" in errors and not Path("job").exists()


def test_a_job_that_was_stored_with_such_a_setting_goes_on(caplog):
    job = small_job(agent=Aimless, hidden=[8], **SHORT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dead_code, "_READ_BY_THE_JOB", ["hidden"])
        job.run("job")
    mark_as_lenient("job")
    assert [job.run("job", steps=steps).env_steps for steps in (20, 30)] == [20, 30]
    assert caplog.text.count("hidden of agent would do nothing") == 2


def test_the_checkers_small_sizes_are_not_the_users(caplog):
    assert testing.stand_in_job(Aimless, Walk).run("job", steps=128).status == "finished"
    assert "would do nothing" not in caplog.text


@pytest.mark.parametrize(("agent", "found"), [(Aimless, "none"), (HasAFixedModel, r"the shape \(3,\)")])
def test_priorities_need_each_transitions_error(agent, found):
    with pytest.raises(pm.UsageError, match=rf"`errors`, in the shape \(1, 4\), and it returns {found}"):
        small_job(agent=agent, prioritized=True, batch_size=4, warmup_steps=0, **SHORT).run("job")


def test_bc_takes_no_discount():
    with pytest.raises(pm.UsageError, match="gamma of agent would do nothing: BC has no use for it"):
        testing.stand_in_job("bc", Walk, gamma=0.5).run("job")


def test_a_preset_that_cannot_act_only_brings_a_warning(caplog):
    class Gridded(DQN):
        presets = {"*": {"model": "grid"}}

    check(Gridded)
    assert "has no filters" in caplog.text
    with pytest.raises(pm.UsageError, match="has no filters"):
        tiny_job("dqn", model="grid").run("job")


class Delegating(Linear):
    delegates_to = ("skill",)

    def act(self, obs, ctx):
        return {"action": ctx.call("skill", obs)["action"]}


def test_a_called_module_whose_columns_come_and_go_is_refused():
    class Fickle(Linear):
        def act(self, obs, ctx):
            return super().act(obs, ctx) | ({"late": np.zeros(len(obs))} if ctx.env_steps >= 10 else {})

    with pytest.raises(pm.UsageError, match="The steps of skill have gained or lost the column 'late'"):
        small_job(agent=Delegating, others={"skill": Fickle}, **SHORT).run("job", steps=40)
