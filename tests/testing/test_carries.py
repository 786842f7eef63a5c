import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.testing import check
from tests.support.envs import Walk


class Tracing(pm.Agent):
    """A sound agent, whose carry is a fading sum of its observations. Each subclass breaks it in one way."""

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.total = tf.Variable(0.0)

    @pm.fast
    def advance(self, obs, carry):
        return 0.9 * carry + obs

    def initial_carry(self):
        return np.zeros(2, np.float32)

    def act(self, obs, ctx):
        ctx.carry = self.advance(obs, np.zeros_like(obs) if ctx.carry is None else ctx.carry)
        return {"action": ctx.rng.integers(2, size=len(obs)), "trace": ctx.carry}

    def replay(self, obs, first, carry):
        return np.array([carry := 0.9 * carry * ~new[:, None] + own for own, new in zip(obs, first, strict=True)])

    def recompute_columns(self, batch):
        return {"trace": self.replay(batch["obs"], batch["first"], batch["carry"][0])}

    def store_transitions(self, batch, info):
        self.total.assign_add(self.recompute_columns(batch)["trace"].mean())

    def train(self):
        pass


class NeverRestarts(Tracing):
    initial_carry, recompute_columns = pm.Agent.initial_carry, pm.Agent.recompute_columns

    def store_transitions(self, batch, info):
        pass


class RestartsByHand(NeverRestarts):
    def act(self, obs, ctx):
        ctx.carry = ctx.carry if ctx.carry is None else ctx.carry * ~ctx.first[:, None]
        return super().act(obs, ctx)


class RestartsOnlyAll(NeverRestarts):
    def act(self, obs, ctx):
        ctx.carry = None if ctx.first.all() else ctx.carry
        return super().act(obs, ctx)


class LeaksInTheLearner(Tracing):
    def replay(self, obs, first, carry):
        return super().replay(obs, first & False, carry)


class OpensWithZeros(Tracing):
    def replay(self, obs, first, carry):
        return super().replay(obs, first, 0 * carry)


class ScalesOtherwise(Tracing):
    def replay(self, obs, first, carry):
        return super().replay(obs * 1.01, first, carry)


class TrainsOtherwise(Tracing):
    def store_transitions(self, batch, info):
        super().store_transitions(batch | {"first": np.roll(batch["terminated"], 1, 0)}, info)


class Unsaid:
    """It learns as the class after it does, and has no recompute_columns."""

    recompute_columns = pm.Agent.recompute_columns

    def store_transitions(self, batch, info):
        self.total.assign_add(Tracing.recompute_columns(self, batch)["trace"].mean())


class StepByStep(Unsaid, Tracing):
    def store_transitions(self, batch, info):
        self.total.assign_add(batch["carry"].mean())


class DrawsByItsPast(Tracing):
    def act(self, obs, ctx):
        ctx.rng.random(int(100 * np.abs(ctx.carry).sum()))
        return super().act(obs, ctx)


class NeverAdvances(Tracing):
    def act(self, obs, ctx):
        return {"action": np.zeros(len(obs), int), "trace": self.advance(obs, ctx.carry)}


class Exported(Tracing):
    def act(self, obs, ctx):
        return super().act(obs, ctx) | {"action": np.argmax(ctx.carry, -1)}

    def greedy_step(self, obs, carry, mask, reward):
        return tf.argmax(self.advance(obs, carry), -1), self.advance(obs, carry)


class ExportsItsOldCarry(Exported):
    def greedy_step(self, obs, carry, mask, reward):
        return super().greedy_step(obs, carry, mask, reward)[0], carry


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (NeverRestarts, "Write initial_carry()"),
        (RestartsOnlyAll, "depends on the one before"),
        (LeaksInTheLearner, "so its carry leaks"),
        (OpensWithZeros, "until the first episode begins"),
        (ScalesOtherwise, "in all parts of a rollout"),
        (TrainsOtherwise, "Training ignores batch['first']"),
        (type("UnsaidLeak", (Unsaid, LeaksInTheLearner), {}), "Training ignores batch['first']"),
        (type("UnsaidZeros", (Unsaid, OpensWithZeros), {}), "Training ignores batch['carry']"),
        (NeverAdvances, "never changes the carry"),
        (ExportsItsOldCarry, "differ in their carry"),
    ],
)
def test_each_fault_of_a_carry_is_named(agent, message):
    [finding] = check(agent, Walk, probes=False)
    assert finding.check == "carry" and message in finding.message


@pytest.mark.parametrize("agent", [Tracing, RestartsByHand, StepByStep, DrawsByItsPast, Exported])
def test_a_sound_carry_passes(agent):
    assert check(agent, Walk, probes=False) == []


def test_steps_that_wait_in_a_vector_env_are_not_held_against_the_learner():
    class Drifting(Tracing):
        def act(self, obs, ctx):
            return super().act(obs + self.shift(obs), ctx)

        @pm.fast
        def shift(self, obs):
            return 0 * obs + tf.sin(self.total)

        def replay(self, obs, first, carry):
            return super().replay(obs + self.shift(obs[0]), first, carry)

    assert (
        check(Drifting, lambda num_envs: gym.vector.SyncVectorEnv([Walk] * num_envs), probes=False, vector=True) == []
    )


def test_a_missing_initial_carry_is_named():
    class Expecting(NeverRestarts):
        def act(self, obs, ctx):
            return ctx.carry[0]

    with pytest.raises(TypeError, match="Expecting has no initial_carry"):
        check(Expecting, Walk, probes=False)


def test_a_learner_that_cannot_be_compared_is_mentioned(caplog):
    class Silent(NeverRestarts):
        initial_carry = Tracing.initial_carry

    assert check(Silent, Walk, probes=False) == [] and "write recompute_columns" in caplog.text


@pytest.mark.without_xla
def test_the_manuals_recurrent_agent_is_sound(cli):
    job = runpy.run_path(str(Path(__file__).parents[2] / "jobs/recurrent_agent.py"))["job"]
    assert cli("check", "--no-probes", job=job)[:2] == (0, "RecurrentActorCritic passes every check.\n")
