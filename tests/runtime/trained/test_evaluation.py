"""The evaluation env, the best checkpoint, and evaluating afterwards."""

import csv
import functools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import parmod as pm
from parmod.runtime.trained import evaluation
from tests.support.envs import Ledger, Masked, Walk
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, Replaying


class Dial(Ledger):
    """Pays `pay` a step, and reports the action of its last step."""

    action_space = gym.spaces.Box(-1e3, 1e3, (1,))

    def __init__(self, pay=1.0, more=None):
        super().__init__(pay + sum((more or {}).values()))

    def step(self, action):
        *outcome, info = super().step(0)
        return *outcome, info | {"dial": action[0]}


class Scripted(Linear):
    """Acts 3, 1, 4, 1, 5, 2 after as many rounds."""

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.rounds = 0

    def act(self, obs, ctx):
        return {"action": np.full((len(obs), 1), [0, 3, 1, 4, 1, 5, 2, 9][self.rounds], np.float32)}

    def train(self):
        self.rounds += 1


def pay_of(scores):
    [pay] = {total / length for total, length in zip(scores["returns"], scores["lengths"], strict=True)}
    return pay


@pytest.mark.parametrize(("mode", "steps", "value"), [("max", 25, 5), ("min", 20, 1)])
def test_best_by_picks_and_keeps_that_checkpoint(mode, steps, value):
    job = small_job(Dial, Scripted, log_info="dial", best_by="eval_info/dial", best_mode=mode, eval_every=5)
    job.run("job", steps=15, keep_checkpoints=1)
    summary = job.run("job", steps=30)
    assert [line["eval_info/dial"] for line in metrics("job")] == [3, 1, 4, 1, 5, 2]
    assert (summary.best["env_steps"], summary.best["value"], summary.checkpoints) == (steps, value, [steps, 30])
    assert pm.evaluate(summary, best=True)["mean_info"] == {"dial": value}
    assert job.run("job", steps=35, best_by="eval_length", best_mode="max").best["env_steps"] == 35


def test_a_metric_that_never_comes_picks_nothing(caplog):
    assert small_job(best_by="eval_success", eval_every=50).run("job").best is None
    assert "has no eval_success" in caplog.text


@pytest.mark.parametrize(
    ("settings", "pay"),
    [
        ({}, 2 + 10 + 100),
        ({"eval_env_kwargs": {"more": {"a": 20}}}, 2 + 20 + 100),
        ({"eval_env": "dial", "eval_env_kwargs": {"pay": 3}}, 3 + 10 + 100),
        ({"eval_env": lambda: Dial(7)}, 7),
        ({"eval_env": functools.partial(Dial, pay=5)}, 5 + 10 + 100),
    ],
)
def test_the_evaluation_env_during_and_after_training(cli, settings, pay):
    pm.register_env("Dial", Dial)
    job = small_job(lambda **kwargs: Dial(**kwargs), jobdir="job", env_kwargs={"pay": 2, "more": {"a": 10, "b": 100}})
    job = job.with_settings(eval_every=50, log_every=50, **settings)
    job.run(steps=50)
    assert cli("resume", "--steps", 100, job=job)[0] == 0
    for line in metrics("job"):
        assert line["episode_return"] == pytest.approx(112 * line["episode_length"])
        assert line["eval_return"] == pytest.approx(pay * line["eval_length"])
    assert pay_of(json.loads(cli("eval", "--json", job=job)[1])) == pay


def test_what_is_set_now_wins_over_both_stored_tables(cli):
    job = small_job(Ledger, jobdir="job", env_kwargs={"pay": 2}, eval_env_kwargs={"pay": 3})
    job.run()
    assert pay_of(json.loads(cli("eval", "--json", "--set", "env_kwargs.pay=4", job=job)[1])) == 4
    assert pay_of(pm.evaluate("job", eval_env_kwargs={"pay": 5})) == 5
    assert pay_of(pm.evaluate("job", Ledger)) == pay_of(pm.evaluate("job", "Ledger")) == 2
    assert pay_of(pm.evaluate("job", lambda: Ledger(6))) == 6
    assert max(pm.evaluate("job", eval_max_steps=2)["lengths"]) == 2
    usual, again, other = (pm.evaluate("job", **own)["lengths"] for own in ({}, {"seed": 0}, {"seed": 1}))
    assert usual == again != other


def test_a_live_env_plays_in_turn_and_stays_open():
    class Watched(Ledger):
        resets = closes = 0

        def reset(self, **arguments):
            self.resets += 1
            return super().reset(**arguments)

        def close(self):
            self.closes += 1

    env = Watched(8)
    assert pay_of(pm.evaluate(small_job(Ledger).run("job"), env, 4)) == 8 and (env.resets, env.closes) == (4, 0)
    assert pm.evaluate("job", env, 23)["returns"] == pm.evaluate("job", lambda: Ledger(8), 23)["returns"]


def test_a_checkpoint_by_its_steps_and_the_table_of_episodes(cli):
    job = small_job(Dial, Scripted, jobdir="job", steps=15, checkpoint_every=5, log_info="dial")
    job.run()
    status, output, _ = cli("eval", "--checkpoint", 10, "--episodes", 2, "--out", "a.csv", job=job)
    header, *rows = csv.reader(Path("a.csv").read_text().splitlines())
    assert status == 0 and header == ["episode", "return", "length", "info/dial"] == output.splitlines()[1].split()
    assert [(row[0], float(row[1]) - int(row[2]), row[3]) for row in rows] == [("1", 0, "1.0"), ("2", 0, "1.0")]
    assert pm.load("job", checkpoint=5, job=job).predict([0, 0]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoint 7", "no checkpoint at 7 steps, only at 0, 100"),
        ("--checkpoint 0 --best", "--best or --checkpoint, not both"),
        ("--set lr=1", "lr has no say"),
        ("--set steps=1", "steps has no say"),
        ("--set eval_episodes=1", "Use --episodes"),
        ("--set env_kwarg.pay=1", "Did you mean 'env_kwargs'"),
        ("--set env_kwargs.pai=1", "does not take the evaluation's arguments {'pai': 1}"),
        ("--env CartPole-v1", "but the policy is made for Box(-inf, inf, (2,), float32)"),
        ("--out a.xlsx", "must end in .csv"),
    ],
)
def test_bad_input(cli, flags, message):
    job = small_job(Ledger, jobdir="job")
    job.run()
    status, _, errors = cli("eval", *flags.split(), job=job)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_env": Masked}, "Masked has the observation_space"),
        ({"eval_env": Dial}, "Dial has the action_space"),
        ({"eval_env": "Lok"}, "Did you mean 'Lock'"),
        ({"eval_env": Walk()}, "a name or a function"),
        ({"eval_env_kwargs": {"pai": 1}}, "does not take"),
    ],
)
def test_a_bad_evaluation_env_is_refused_before_anything_is_written(settings, message):
    with pytest.raises(pm.UsageError, match=message):
        small_job(Ledger, **settings).run("job")
    assert not Path("job").exists()


def test_a_partial_is_not_taken_for_its_registered_class(cli):
    pm.register_env("Ledger", Ledger)
    pm.register_module("linear", Linear)
    job = small_job("Ledger", eval_every=10)
    job.run("job", steps=10, eval_env=functools.partial(Ledger, pay=100))
    assert "'Ledger(pay=100)', which is not registered" in cli("eval", "job")[2]
    assert job.run("job", steps=20, eval_env=functools.partial(Ledger, pay=1)).best["env_steps"] == 20


def test_a_stored_evaluation_env_causes_no_import(cli):
    job = small_job(jobdir="job", steps=5)
    job.run()
    record = json.loads(Path("job/job.json").read_text())
    record["settings"]["job"]["eval_env"] = "this:Walk"
    Path("job/job.json").write_text(json.dumps(record))
    status, output, errors = cli("resume", job=job)
    assert (status, output) == (2, "") and "add --import this:Walk" in errors


def test_the_evaluation_env_takes_the_statistics_of_its_own_kind_of_wrapper(caplog):
    def plain():
        return gym.wrappers.NormalizeObservation(Walk())

    job = small_job(lambda: gym.wrappers.NormalizeReward(plain()), eval_every=100)
    assert job.run("other", eval_env=plain).best == job.run("same").best and "warning" not in caplog.text.lower()
    assert pm.evaluate("same", Walk)["returns"] == pm.evaluate("same")["returns"]


def test_a_policy_needs_neither_its_env_nor_its_helpers(monkeypatch):
    pm.register_module("linear", Linear)
    small_job(lambda: Ledger(2), others={"helper": Replaying}).run("job")
    policy = pm.load("job")
    assert policy.predict(np.zeros(2)) in (0, 1) and pay_of(pm.evaluate(policy)) == 2
    monkeypatch.setattr(evaluation, "_run_here", {})  # as in a later process
    with pytest.raises(pm.UsageError, match=r"'Replaying' is needed here.*job="):
        pm.evaluate(policy, Ledger)
    pm.register_module("Replaying", Replaying)
    policy = pm.load("job")
    assert pay_of(pm.evaluate(policy, Ledger)) == 1
    with pytest.raises(pm.UsageError, match=r"'lambda' is needed here.*job="):
        pm.evaluate(policy)


def test_an_agent_that_reads_a_helper_gets_it():
    class Reading(Linear):
        def act(self, obs, ctx):
            return {"action": np.full((len(obs), 1), ctx.modules["helper"].rounds, np.float32)}

    job = small_job(Dial, Reading, {"helper": Scripted}, steps=15)
    assert pm.load(job.run("job"), job=job).predict([0, 0]) == 3
