import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

import parmod as pm
from parmod.runtime.config.resolved import resolve
from tests.support.datasets import read
from tests.support.jobs import assert_resumes_exactly, metrics

COLUMNS = {"obs": "age (years),plan,region", "action": "offer", "reward": "spent", "probability": "p"}
COLUMNS |= {"categories": "region"}
SMALL = {"hidden": [32], "batch_size": 64, "lr": 3e-3, "steps": 600, "eval_every": 200}
ROWS = pd.DataFrame({"age (years)": [25, 60, 25], "plan": ["pro", "pro", "free"], "region": [7, 30, 7], "other": 0})


def customers(seed, rows=2_000):
    """A call earns 1 from those over 40, and else costs 1. The log mostly sends mail, which earns nothing."""
    rng = np.random.default_rng(seed)
    age, offer = rng.uniform(20, 60, rows).round(5), rng.choice(["call", "mail"], rows, p=[0.3, 0.7])
    spent = (offer == "call") * np.sign(age - 40) + 0.3 * rng.standard_normal(rows)
    known = {"age (years)": age, "plan": rng.choice(["free", "pro"], rows), "region": rng.choice([7, 30], rows)}
    return pd.DataFrame(known | {"offer": offer, "spent": spent, "p": np.where(offer == "call", 0.3, 0.7)})


def table_job(agent="cql", **settings):
    return pm.Job(None, {"agent": agent}, **{"columns": COLUMNS} | SMALL | settings)


@pytest.fixture(scope="module")
def offers(tmp_path_factory):
    """The folder with log.csv, and the job that learned from it."""
    folder = tmp_path_factory.mktemp("offers")
    customers(0).to_csv(folder / "log.csv")
    table_job(dataset=folder / "log.csv", holdout=0.3).run(folder / "job")
    return folder


def test_the_policy_takes_and_returns_the_tables_names(offers):
    agent = pm.load(offers / "job")
    assert agent.predict({"age (years)": 55, "plan": "pro", "region": 30.0}) == agent.predict(ROWS.iloc[1]) == "call"
    for batch in (ROWS, ROWS.to_dict("list"), ROWS.to_dict("records")):
        assert agent.predict(batch).tolist() == ["mail", "call", "mail"]
    assert agent.spec.action_names == ["call", "mail"]
    assert agent.q_values(ROWS)[:2] == pytest.approx(np.array([[-1, 0], [1, 0]]), abs=0.35)
    for obs, message in [
        (ROWS.assign(plan="Pro"), "Unknown category in the column plan: 'Pro'. Did you mean 'pro'"),
        (ROWS.drop(columns="region"), "obs lacks region"),
        (ROWS.assign(**{"age (years)": np.nan}), "holds a NaN"),
        (ROWS.astype(str), "The column age .* must hold numbers, not '25'"),
        ([25.0, 1.0, 0.0], "obs must be a dict or a DataFrame"),
    ]:
        with pytest.raises(pm.UsageError, match=message):
            agent.predict(obs)


@pytest.mark.slow
def test_so_does_its_export(offers, cli):
    assert cli("export", offers / "job", "--out", "out")[0] == 0
    columns = json.loads(Path("out/policy.json").read_text())["columns"]
    assert columns["obs_region"] == {"column": "region", "categories": [7, 30]}
    assert columns["action"] == {"column": "offer", "categories": ["call", "mail"]}
    inputs = {"obs_age__years_": np.float32(ROWS["age (years)"]), "obs_region": np.array([7, 30, 7])}
    inputs["obs_plan"] = np.array(ROWS["plan"], object)
    session, saved = onnxruntime.InferenceSession("out/policy.onnx"), tf.saved_model.load("out/saved_model")
    assert session.run(["action"], inputs)[0].tolist() == ["mail", "call", "mail"]
    assert saved.signatures["serving_default"](**inputs)["action"].numpy().tolist() == [b"mail", b"call", b"mail"]
    inputs["obs_plan"][1] = "gold"
    for run in (lambda: session.run(["action"], inputs), lambda: saved.signatures["serving_default"](**inputs)):
        with pytest.raises(Exception, match="indices"):
            run()


def test_the_best_checkpoint_has_the_best_estimated_return(offers, cli):
    estimates = [line["heldout_return"] for line in metrics(offers / "job")]
    best = json.loads(cli("inspect", offers / "job", "--json")[1])["best"]
    assert (best["metric"], best["value"]) == ("heldout_return", max(estimates))
    assert max(estimates) == pytest.approx(0.5, abs=0.1)
    assert json.loads(cli("compare", offers / "job", "--json")[1])["metric"] == "heldout_return"

    def criterion(agent, **settings):
        config = resolve(table_job(agent, dataset=offers / "log.csv", **settings)).config
        return config.best_by, config.best_mode

    assert criterion("bc") == criterion("iql", best_by="heldout_loss") == ("heldout_loss", "min")
    assert criterion("iql") == criterion("bc", best_by="heldout_return") == ("heldout_return", "max")


def test_the_verdict_on_its_own_log_is_from_the_held_out_episodes(offers, cli):
    status, output, _ = cli("eval", offers / "job", "--dataset", offers / "log.csv", "--out", "verdict.png")
    assert status == 0 and "From 600 episodes" in output and "The 1,400 that the job trained on are left out" in output
    assert "Verdict: better" in output and Path("verdict.png").read_bytes().startswith(b"\x89PNG")
    last = json.loads(cli("eval", offers / "job", "--dataset", offers / "log.csv", "--json")[1])
    assert last["estimates"]["dr"]["value"] == pytest.approx(metrics(offers / "job")[-1]["heldout_return"])
    picked = pm.evaluate(offers / "job", dataset=offers / "log.csv", checkpoint=600)
    assert pm.evaluate(pm.load(offers / "job").predict, dataset=offers / "log.csv") == last
    assert picked["estimates"] == last["estimates"] and picked["difference"]["low"] < last["difference"]["low"]


def test_training_episodes_are_found_in_any_log(offers, caplog):
    def counts(log, **settings):
        report = pm.evaluate(offers / "job", dataset=log, **settings)
        return report["episodes"], report["left_out"]

    assert counts(customers(1, 300)) == (300, 0)
    assert counts(pd.concat([customers(1, 300), customers(0)]).sample(frac=1, random_state=0)) == (900, 1_400)
    assert counts(customers(0).round(1)) == (600, 1_400)
    renamed = customers(0).rename(columns={"plan": "tariff", "spent": "paid"})
    assert counts(renamed, columns={"obs": "age*,tariff,region", "reward": "paid"}) == (600, 1_400)
    assert 300 < counts(customers(0)[:1_500])[0] < 600 and not caplog.text


def test_another_log_may_have_more_actions_but_no_more_categories(offers):
    log = customers(1, 600)
    wider = pd.concat([log, log[:300].assign(offer="bribe", spent=9.0)]).assign(p=lambda rows: rows["p"] * 2 / 3)
    expected, found = (pm.evaluate(offers / "job", dataset=one)["estimates"]["is"]["value"] for one in (log, wider))
    assert found == pytest.approx(expected)
    with pytest.raises(pm.UsageError, match=r"row 0 \(index 0\): the column plan has 'gold', which the policy's own"):
        pm.evaluate(offers / "job", dataset=log.assign(plan="gold"))
    for flags, message in [({"episodes": 3}, "plays nothing"), ({"seed": 1}, "seed has no say")]:
        with pytest.raises(pm.UsageError, match=message):
            pm.evaluate(offers / "job", dataset=log, **flags)


@pytest.mark.slow
@pytest.mark.without_xla
def test_weights_remember_what_they_were_trained_on():
    job = table_job("bc", dataset=(log := customers(0, 200)), steps=20)
    job.run("first", holdout=0)
    job.run("started from it", holdout=0.5, init_from="first")
    job.run("first", holdout=0.5, steps=40, allow_changes=True)
    for folder in ("first", "started from it"):
        with pytest.raises(pm.UsageError, match="learned from all episodes"):
            pm.evaluate(folder, dataset=log.assign(spent=10 * log["spent"]))
    assert pm.evaluate("first", dataset=pd.concat([log, customers(1, 100)]))["left_out"] == 200


@pytest.mark.slow
def test_a_job_on_a_data_frame_resumes_exactly(cli):
    log = customers(0, 300)
    assert_resumes_exactly(job := table_job(dataset=log, eval_every=40), [40], 80)
    assert "DataFrame, which is not stored" in cli("resume", "unbroken", "--steps", 100)[2]
    for changed, message in [
        (log.replace("pro", "profi"), "is not the data"),
        (log.assign(p=0.5), "other probabilities"),
    ]:
        with pytest.raises(pm.UsageError, match=message):
            job.run("unbroken", dataset=changed, steps=100)
    log.to_csv("log.csv", sep=";", decimal=",")
    assert cli("resume", "unbroken", "--steps", 100, "--dataset", "log.csv")[0] == 0
    with pytest.raises(pm.UsageError, match="plan has other categories"):
        job.run("other", dataset=log.replace("pro", "basic"), init_from="unbroken")


def test_a_table_has_presets_of_its_own():
    def config_of(env):
        log = pd.DataFrame({"side": [0], "noise_0": 0.5, "noise_1": 0.5, "action": 5, "reward": 1})
        columns = {"obs": "side,noise*", "action": "action", "reward": "reward"}
        return resolve(pm.Job(env, {"agent": "iql"}, dataset=log, columns=columns)).modules["agent"].config

    assert (config_of(None).hidden, config_of(None).anneal_steps, config_of(Door).hidden) == (
        (64, 64),
        100_000,
        (256, 256),
    )


def test_columns_need_a_table_and_an_observation():
    with pytest.raises(pm.UsageError, match="columns is for a dataset that is a table"):
        resolve(pm.Job("CartPole-v1", {"agent": "dqn"}, columns=COLUMNS))
    with pytest.raises(pm.UsageError, match="No column is an observation unless"):
        resolve(table_job(dataset=customers(0, 9), columns={"action": "offer", "reward": "spent"}))


class Door(gym.Env):
    """It pays for the action 5 + 2 * side, in each of three steps."""

    observation_space = gym.spaces.Dict(side=gym.spaces.Discrete(2), noise=gym.spaces.Box(-9, 9, (2,)))
    action_space = gym.spaces.Discrete(4, start=5)

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return {"side": self.side, "noise": self.np_random.random(2, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time, reward = self.time + 1, float(action == 5 + 2 * self.side)
        return self.observe(), reward, self.time == 3, False, {}


class Opener(pm.Agent):
    def act(self, obs, ctx):
        return {"action": 2 * obs["side"]}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


@pytest.fixture
def opener():
    return pm.Job(Door, {"agent": Opener}, steps=1, rollout_steps=3, eval_every=0).run("opener")


@pytest.mark.parametrize("name", ["log.csv", "log.tsv.gz", "log.parquet"])
def test_collect_writes_the_same_steps_and_probabilities_in_any_format(opener, name):
    columns = pm.collect(opener, name, 60, noise=0.4)["columns"]
    table = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, sep="\t" if "tsv" in name else ",")
    assert list(table)[2:6] == ["obs_side", "obs_noise_0", "obs_noise_1", "action"]
    assert table["probability"].tolist() == pytest.approx(np.where(table["reward"], 0.7, 0.1).tolist())
    pm.collect(opener, "log-v0", 60, noise=0.4)
    assert (read("log-v0", Door())[0]["action"] + 5).tolist() == table["action"].tolist()
    report = pm.evaluate(opener, dataset=name, columns=columns)
    assert report == pm.evaluate(opener, dataset="log-v0") and report["estimates"]["wis"]["value"] == pytest.approx(3)
    with pytest.raises(pm.UsageError, match="exists already"):
        pm.collect(opener, name, 1)


@pytest.mark.slow
@pytest.mark.without_xla
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_a_policy_from_a_table_plays_its_env(opener, memory):
    columns = pm.collect(opener, "log.csv", 40)["columns"] | {"obs": "obs_side", "categories": "obs_side"}
    shutil.rmtree("opener")
    sizes = {"memory_size": 4, "sequence_length": 2, "burn_in": 0} if memory == "gru" else {}
    clone = table_job("bc", dataset="log.csv", columns=columns, steps=120, lr=0.03, memory=memory, **sizes).run("clone")
    assert pm.load(clone).spec.action_names == [5, 7] and pm.evaluate(clone, Door, 5)["mean_return"] == 3
    assert pm.evaluate(clone, dataset="log.csv")["estimates"]["is"]["value"] == 3
    with pytest.raises(pm.UsageError, match=r"CartPole-v1 does not fit the table .* has 1 columns"):
        pm.evaluate(clone, "CartPole-v1")


@pytest.mark.slow
@pytest.mark.without_xla
def test_continuous_actions_in_several_columns(cli):
    log = pd.DataFrame(np.random.default_rng(0).random((60, 4)), columns=["x", "heat", "fan", "r"])
    columns = {"obs": "x", "action": "heat,fan", "reward": "r"}
    agent = pm.load(table_job(dataset=log, columns=columns, steps=20).run("job"))
    action = agent.predict({"x": 0.5})
    assert list(action) == ["heat", "fan"] and action == agent.predict(np.array([0.5])) and cli("export", "job")[0] == 0
    session = onnxruntime.InferenceSession("job/export/policy.onnx")
    exported = session.run(["action_heat", "action_fan"], {"obs_x": np.float32([0.5])})
    assert np.ravel(exported) == pytest.approx(list(action.values()), abs=1e-5)
    same = pm.evaluate(lambda row: agent.predict(row), dataset=log + 1e-3, columns=columns)["estimates"]["fqe"]["value"]
    assert same == pytest.approx(pm.evaluate(agent, dataset=log + 1e-3)["estimates"]["fqe"]["value"], abs=1e-3)
