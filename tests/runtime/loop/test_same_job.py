"""A folder is the job that was asked for: other code, data, settings or first weights are refused."""

import json
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import parmod as pm
from parmod.runtime.loop.code_digests import digests_of
from tests.support.envs import Ledger, Walk
from tests.support.jobs import contents, metrics, small_job
from tests.support.modules import Linear

SCRIPT = """
import time
from dataclasses import dataclass
SCALE, calls, LOG, CACHE = 2, 0, [], {}
NAME, PRICES, TABLE = "north", [1.5, 2.5], {"a": (1, 2)}
ARRAY, FRAME, KINDS = np.arange(3), pd.DataFrame({"x": [7], "y": ["z"]}), {"u", "v"}
FLAGS = Namespace(cost=1, steps=100)
API_KEY, START, LOG_NAME, transient = "first", time.time(), "monday", ("LOG_NAME",)
CONFIG, ARGUMENTS = {"toll": 5, "epochs": 10}, {"size": 31}
@dataclass
class Plan:
    gravity: float = 9.8
    rounds: int = 300
PLAN = Plan()
def shaped(x, sign="+"):
    global calls
    calls += 1
    LOG.append(x)
    CACHE[x] = NAME, TABLE, FRAME, KINDS, API_KEY, START, LOG_NAME, CONFIG["toll"]
    ARGUMENTS.setdefault("colour", "red")
    Namespace().gravity = PLAN.gravity
    return x * SCALE + PRICES[0] + ARRAY[0] + FLAGS.cost
WAYS = {"usual": lambda: 11}
class Mine(Linear):
    bonus = 1
    presets = Linear.presets | {"Other": {"lr": 0.3}}
    def train(self):
        return {"a": shaped(self.bonus), "b": dict(key=3)["key"], "c": WAYS["usual"]()}
class Own(Walk):
    def reward(self, action):
        return 4.0
"""


def defined(source=SCRIPT):
    names = {"__name__": "__main__", "Linear": Linear, "Walk": Walk, "np": np, "pd": pd, "Namespace": Namespace}
    exec(source, names)
    return names


def digest(value):
    return digests_of({"": [value]})["parts"]


def script_job(old="", new="", **settings):
    names = defined(SCRIPT.replace(old, new))
    return small_job(names["Own"], names["Mine"], **settings)


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("2, 0", "3, 0", True),
        ("x * SCALE", "x + SCALE", True),
        ("bonus = 1", "bonus = 2", True),
        ("key=3", "kay=3", True),
        ("north", "south", True),
        ("2.5", "2.6", True),
        ("(1, 2)", "(1, 3)", True),
        ("arange(3)", "arange(4)", True),
        ("[7]", "[8]", True),
        ('["z"]', '["w"]', True),
        ('"v"', '"w"', True),
        ("cost=1", "cost=2", True),
        ('"+"', '"-"', True),
        ("lambda: 11", "lambda: 12", True),
        ("Mine(Linear)", "Mine(Linear, int)", True),
        ('"toll": 5', '"toll": 6', True),
        ("31", "32", True),
        ("9.8", "1.6", True),
        ("Plan()", "Plan(1.6)", True),
        ("Plan()", "Plan(rounds=400)", False),
        ('"epochs": 10', '"epochs": 20', False),
        ("monday", "tuesday", False),
        ("2, 0", "2, 5", False),
        ("[], {}", "[1], {2: 3}", False),
        ("steps=100", "steps=200", False),
        ("first", "rotated", False),
        ("0.3", "0.4", False),
        ("(self):\n", '(self):\n\n        """Words."""  # and more\n', False),
    ],
)
def test_what_counts_as_an_edit(old, new, differs):
    assert old in SCRIPT
    assert (digest(defined()["Mine"]) != digest(defined(SCRIPT.replace(old, new))["Mine"])) == differs


def test_a_path_beside_the_script_moves_with_it():
    def factory(folder, name):
        names = {"__name__": "script", "DATA": Path(folder, "data", name)}
        exec(compile("make = lambda: open(DATA)", f"{folder}/job.py", "exec"), names)
        return digest(names["make"])

    assert factory("/a/b", "x.csv") == factory("/c/d/e", "x.csv") != factory("/a/b", "y.csv")


class Maker:
    def __init__(self, pay):
        self.pay, self.made = pay, 0

    def __call__(self):
        self.made += 1
        return Ledger(self.pay)

    def make(self):
        return self()


def from_table(pay):
    table = {"pay": pay}
    return lambda: Ledger(**table)


@pytest.mark.parametrize(
    "factory", [lambda pay: partial(Ledger, pay=pay), from_table, Maker, lambda pay: Maker(pay).make]
)
def test_a_factory_with_other_values_is_a_change(factory):
    first = small_job(factory(10.0), eval_every=20, eval_episodes=1)
    first.run("job", steps=20)
    assert first.run("job", steps=40).exact
    before = contents("job")
    with pytest.raises(pm.UsageError, match=r"code or data .* allow_changes=True"):
        small_job(factory(1.0), eval_every=20, eval_episodes=1).run("job", steps=60)
    assert contents("job") == before
    summary = small_job(factory(1.0), eval_every=20, eval_episodes=1).run("job", steps=60, allow_changes=True)
    assert not summary.exact and summary.best["mean_return"] == metrics("job")[-1]["eval_length"]


class Logging(Walk):
    def __init__(self, log):
        self.sink = log

    def reward(self, action):
        self.sink.append(action)
        return 1.0


def test_a_list_that_the_env_fills_is_no_edit():
    job = small_job(partial(Logging, []))
    job.run("job", steps=20)
    assert job.run("job", steps=40).env_steps == 40
    assert small_job(partial(Logging, [])).run("job", steps=60).env_steps == 60


def test_a_class_that_the_factory_finds_by_name_counts():
    job = small_job(lambda: pm.lookup("env", "inner")())
    pm.register_env("inner", defined()["Own"])
    job.run("job", steps=10)
    pm.register_env("inner", defined(SCRIPT.replace("4.0", "5.0"))["Own"])
    with pytest.raises(pm.UsageError, match="the class Own"):
        job.run("job", steps=20)


def test_a_refusal_names_the_variable():
    script_job().run("job", steps=10)
    with pytest.raises(pm.UsageError, match=r"Mine \(the value of NAME\)"):
        script_job("north", "south").run("job", steps=20)


def test_a_large_graph_of_cells_is_read_once():
    cells = [{"next": []} for _ in range(5000)]
    for index, cell in enumerate(cells):
        cell["next"] += cells[index - 1], cells[index - 50]
    before = digest(partial(Walk, cells))
    cells[7]["next"].pop()
    assert digest(partial(Walk, cells)) != before


class Priced(Walk):
    def __init__(self):
        self.prices, self.noise = np.loadtxt("prices.csv"), np.random.default_rng().normal(size=20)

    def reward(self, action):
        return self.prices[0]


def test_a_table_that_the_env_reads_from_a_file_counts():
    np.savetxt("prices.csv", np.arange(12))
    small_job(Priced).run("job", steps=20)
    assert pm.evaluate("job", episodes=1)["mean_return"] == 0 and small_job(Priced).run("job", steps=20).exact
    np.savetxt("prices.csv", np.arange(12) + 1)
    for use in (lambda: small_job(Priced).run("job", steps=40), lambda: pm.evaluate("job")):
        with pytest.raises(pm.UsageError, match="the table prices of Priced"):
            use()


@pytest.mark.parametrize(("old", "new", "name"), [("x * SCALE", "x", "Mine"), ("4.0", "5.0", "Own")])
def test_edited_code_neither_passes_for_a_finished_job_nor_opens_it(cli, old, new, name):
    script_job().run("job", steps=20)
    edited = script_job(old, new, jobdir="job", steps=20)
    for words in (["train"], ["train", "--allow-changes"], ["resume"], ["eval"]):
        status, _, errors = cli(*words, job=edited)
        assert status == 2 and f"the code or data of {name}" in errors
    assert cli("eval", "--allow-changes", job=edited)[0] == cli("eval", job=script_job(jobdir="job"))[0] == 0
    assert (name == "Own") == (cli("eval", "--env", "Lock", job=edited)[2].count("trained with") == 0)


def test_a_finished_job_refuses_what_would_not_act():
    small_job(eval_every=50).run("job")
    for change in ({"lr": 0.5}, {"best_mode": "min"}, {"eval_max_steps": 3}):
        with pytest.raises(pm.UsageError, match=f"has finished.*{next(iter(change))} from"):
            small_job(eval_every=50).run("job", allow_changes=True, **change)
    assert small_job(eval_every=50).run("job", log_every=20).settings["job"]["log_every"] == 10


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env_kwargs": {"pay": 5.0}}, "env_kwargs from"),
        ({"lr": 0.5}, "agent.lr from 0.5 to 0.1"),
        ({"rollout_steps": 10}, "rollout_steps from 10 to 5"),
        ({"seed": 3}, "seed 3, not 0"),
    ],
)
def test_a_setting_that_is_taken_out_is_a_change(cli, given, message):
    small_job(Ledger, **given).run("job", steps=20)
    assert cli("resume", "job", "--steps", 40, job=small_job(Ledger))[0] == 0
    with pytest.raises(pm.UsageError, match=message):
        small_job(Ledger).run("job", steps=60)


def test_a_setting_that_is_taken_out_gets_its_default_once_that_is_allowed():
    small_job(Ledger, env_kwargs={"pay": 5.0}, lr=0.1, keep_checkpoints=7).run("job", steps=20)
    summary = small_job(Ledger).run("job", steps=60, allow_changes=True)
    line = metrics("job")[-1]
    assert line["episode_return"] == line["episode_length"] and summary.settings["job"]["keep_checkpoints"] == 7
    assert small_job(Ledger).run("job", steps=80).env_steps == 80


def test_another_init_from_is_a_change_and_acts_once_it_is_allowed(cli):
    donor, job = small_job().run("donor"), small_job(seed=1)
    job.run("tuned", steps=10, init_from=Path("donor"))
    Path("donor").rename("moved")
    assert job.run("tuned", steps=20, init_from="moved").exact
    with pytest.raises(pm.UsageError, match="init_from, which is no longer given"):
        job.run("tuned", steps=30)
    small_job(seed=5).run("donor")
    with pytest.raises(pm.UsageError, match="init_from donor"):
        job.run("tuned", steps=20, init_from="donor")
    Path("tuned/job.json").unlink()
    origin = json.loads(cli("inspect", "tuned", "--json")[1])["init_from"]
    assert (origin["source"], origin["digest"], origin["env_steps"]) == ("donor", donor.digest, 100)

    small_job(seed=1, lr=1e-9).run("plain", steps=10)
    with pytest.raises(pm.UsageError, match="init_from moved"):
        small_job(seed=1, lr=1e-9).run("plain", steps=20, init_from="moved")
    summary = small_job(seed=1, lr=1e-9).run("plain", steps=20, init_from="moved", allow_changes=True)
    assert not summary.exact and summary.init_from["digest"] == donor.digest
    np.testing.assert_allclose(pm.load("plain", job=job).weights, pm.load("moved", job=job).weights, atol=1e-6)


def test_a_name_that_now_means_other_code_does_not_load():
    pm.register_module("linear", Linear), pm.register_env("Ledger", Ledger)
    small_job(partial(Ledger, pay=5.0), "linear").run("job", steps=10)
    shutil.copytree("job", "copy")
    with pytest.raises(pm.UsageError, match="code or data of Ledger"):
        pm.evaluate("copy")
    assert pm.load("copy").weights.shape == (2, 1)
    pm.register_module("linear", defined()["Mine"])
    with pytest.raises(pm.UsageError, match="code or data of linear"):
        pm.load("copy")
    assert type(pm.load("copy", allow_changes=True)).__name__ == "Mine"


def test_a_users_network_is_not_replaced_by_the_built_in_of_its_name():
    from parmod.modules.networks import Encoder
    from parmod.utils import registry

    pm.register("model", "auto", lambda obs: Encoder(obs))
    small_job(agent="ppo", steps=8, envs_per_worker=1, rollout_steps=8, eval_every=0, hidden=[4]).run("job")
    registry._registered["model"].clear()
    with pytest.raises(pm.UsageError, match="the model auto"):
        pm.load("job")


@pytest.mark.parametrize("change", [{"best_mode": "min"}, {"eval_max_steps": 99}, {"env_kwargs": {"pay": 2.0}}])
def test_a_former_best_checkpoint_is_kept(change):
    job = small_job(Ledger, eval_every=10, eval_episodes=1, keep_checkpoints=1)
    best = job.run("job", steps=20).best["env_steps"]
    for steps in (60, 100):
        summary = job.run("job", steps=steps, allow_changes=True, **change)
    assert summary.checkpoints == [best, 100] and summary.best["env_steps"] == 100
