import json
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.envs import LEDGER_KEYS, LEDGER_VALUES, Ledger, Walk, ledger_means
from tests.support.jobs import Lengths, assert_logs_the_ledger, metrics, small_job


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"workers": 2, "lag": 1, "stops": (30, 70)},
        pytest.param({"workers": 2, "placement": "process", "stops": (30,)}, marks=pytest.mark.slow),
        pytest.param({"mode": "async"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_logged_values_are_those_worked_out_by_hand(settings):
    assert_logs_the_ledger(**settings)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_also_in_a_vector_env_and_across_resumes(mode):
    def ledgers(num_envs):
        return SyncVectorEnv([Ledger] * num_envs, autoreset_mode=mode)

    assert_logs_the_ledger(ledgers, (30, 70), vector=True, envs_per_worker=2)
    scores = pm.evaluate("ledger", episodes=13)
    assert scores["info"] == {key: list(map(value, scores["lengths"])) for key, value in LEDGER_VALUES.items()}


def test_a_vector_wrappers_nested_info_is_read():
    def recorded(num_envs):
        return gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Ledger] * num_envs))

    small_job(recorded, vector=True, envs_per_worker=2, log_info="episode.l", log_every=100).run("job")
    [line] = metrics("job")
    assert line["info/episode.l"] == line["episode_length"]


def test_logging_and_evaluation_change_no_digest():
    job = small_job(Ledger, others={"n": Lengths})
    settings = {
        "log_info": LEDGER_KEYS,
        "eval_every": 20,
        "eval_env": Walk,
        "best_by": "eval_length",
        "best_mode": "min",
    }
    job.run("changed", steps=30, eval_every=10, eval_env_kwargs={"pay": 2})
    changed = job.run("changed", **settings, steps=100, eval_env_kwargs={})
    assert changed.exact and changed.digest == job.run("plain").digest


def test_a_key_that_is_added_in_mid_episode_waits_for_the_next():
    job = small_job(Ledger, others={"n": Lengths}, log_every=1, rollout_steps=1)
    job.run("job", steps=2, log_info={"t": "max"})
    job.run("job", steps=40, log_info={"t": "sum", "low": "sum"})
    first, *later = [line for line in metrics("job") if "episodes" in line]
    assert "info/t" not in first and "info/low" not in first and later
    assert all(line["info/t"] == -line["info/low"] == LEDGER_VALUES["t"](line["episode_length"]) for line in later)


def test_evaluation_gives_each_episodes_values(cli):
    job = small_job(Ledger, jobdir="job", log_info=["paid"])
    job.run()
    flags = [f"--set=log_info.{key}={reduction}" for key, reduction in LEDGER_KEYS.items() if key != "paid"]
    scores = json.loads(cli("eval", "--episodes", 25, "--json", *flags, job=job)[1])
    assert len(set(scores["lengths"])) > 4 and scores["returns"] == scores["lengths"] and len(scores["returns"]) == 25
    assert scores["info"] == {key: list(map(value, scores["lengths"])) for key, value in LEDGER_VALUES.items()}
    assert scores["mean_info"] == pytest.approx(ledger_means(scores["lengths"]))
    assert pm.evaluate("job", episodes=25, log_info=LEDGER_KEYS) == scores


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("log_info: [t, {low: MIN}]", [], {"t": "last", "low": "min"}),
        ("log_info: t, low", ["log_info.t=sum"], {"t": "sum", "low": "last"}),
        ("log_info:\n  t:\n  deep: {t: mean}", ["log_info.low=min"], {"t": "last", "deep.t": "mean", "low": "min"}),
        ("log_info: {t: sum}", ["log_info=low", "log_info=high"], {"low": "last", "high": "last"}),
        ("log_info: {t: sum}", ['log_info={"low": "max"}'], {"t": "sum", "low": "max"}),
        ("log_info: {t: sum}", ["log_info="], {}),
        ("log_info: [t, low]", ["log_info.t="], {"low": "last"}),
        ("log_info:", [], {}),
    ],
)
def test_every_way_to_write_it(cli, text, flags, expected):
    Path("job.yaml").write_text(text)
    job = small_job(Ledger, jobdir="job", steps=5)
    assert cli("--config", "job.yaml", *(f"--set={flag}" for flag in flags), job=job)[0] == 0
    assert cli("resume", "--steps", 10, job=job)[0] == 0
    assert JobFolder("job").summary().settings["job"]["log_info"] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log_info": {"t": "total"}}, "Unknown value for log_info.t: 'total'"),
        ({"log_info": "t:sum"}, "set log_info.t=sum"),
        ({"log_info": True}, "must be keys of the env's info"),
        ({"log_info": "deep"}, "Ledger's 'deep' is {'t': 1}. Name one of its entries, as in deep.t"),
        ({"log_info": "paid", "best_by": "paid"}, "Choices: eval_cut, eval_info/paid, eval_length"),
        ({"best_by": "eval_info/paid"}, "name it in log_info"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(pm.UsageError, match=message):
        small_job(Ledger, **settings).run("job")


def test_a_key_that_leaves_the_script_leaves_the_job():
    with pytest.raises(pm.UsageError, match="needs one number"):
        small_job(Ledger, log_info={"t": "sum", "deep": "last"}).run("job")
    summary = small_job(Ledger, log_info={"t": "sum"}).run("job", **{"log_info.low": "min"})
    assert summary.settings["job"]["log_info"] == {"t": "sum", "low": "min"}
    assert list(pm.evaluate(summary, log_info={"paid": "last"})["info"]) == ["t", "low", "paid"]


def test_a_key_that_never_comes_is_named_and_a_rare_one_is_not(caplog):
    small_job(Ledger, log_info={"paiid": "last", "nothing": "sum", "late": "max"}).run("job")
    said = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert said[0] == "Ledger gave no 'paiid' for log_info in a whole episode: did you mean 'paid'?"
    assert len(said) == 3 and "'nothing', but no step of Ledger" in said[1]
