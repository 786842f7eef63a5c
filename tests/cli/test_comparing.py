import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.cli.plot import smoothed
from parmod.runtime.trained.statistics import improvement, interquartile_mean, iqm_interval
from tests.support.comparing import fake, mann_whitney, scipys_interval, trimmed
from tests.support.envs import Ledger
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear

LOSS = "--metric", "agent/loss"


@pytest.mark.parametrize("count", [2, 5, 8, 11, 30])
def test_the_statistics_agree_with_scipys(count):
    rng = np.random.default_rng(count)
    ours, theirs = rng.standard_t(3, count).round(1) + 0.5, rng.normal(size=count + 3).round(1)  # with ties
    assert interquartile_mean(ours) == pytest.approx(trimmed(ours))
    assert iqm_interval(ours) == pytest.approx(scipys_interval([ours], trimmed), abs=0.05 * ours.std())
    chance, *interval = improvement(ours, theirs)
    assert chance == pytest.approx(mann_whitney(ours, theirs))
    assert interval == pytest.approx(scipys_interval([ours, theirs], mann_whitney), abs=0.03)


def groups(cli, *argv):
    status, output, errors = cli("compare", *argv, "--json")
    assert status == 0, errors
    return json.loads(output)["groups"]


def test_a_row_for_each_group(cli):
    fake("runs/a", [1, 2, 3, 100], lr=0.1)
    fake("runs/b", [2, 4, 6, 8], lr=0.2, log_every=3)
    first, second = groups(cli, "runs")
    assert [first[key] for key in ("label", "runs", "iqm", "improvement")] == ["Linear on Ledger, lr=0.1", 4, 2.5, None]
    assert (second["iqm"], second["improvement"], second["scores"]) == (5, (1.5 + 3 * 3) / 16, [2, 4, 6, 8])
    assert (second["low"], second["high"]) == scipys_interval([np.array([2.0, 4, 6, 8])], trimmed) == (2, 8)
    assert groups(cli, "runs", "--better", "min")[1]["improvement"] == 5.5 / 16
    for name in ("lr=0.2", "runs/b", second["label"]):
        assert [own["improvement"] for own in groups(cli, "runs", "--baseline", name)] == [5.5 / 16, None]
    assert groups(cli, "runs", "--last", 2)[1]["iqm"] == 2.5 and groups(cli, "runs", "--at", 5)[1]["iqm"] == 0
    assert cli("compare", "runs")[1].splitlines()[2].split()[-9:-3] == ["4", "5", "2", "to", "8", "0.66"]


def test_what_parts_groups(cli):
    fake("runs/plain", [1, 2])
    fake("runs/edited", [3, 4])
    fake("runs/longer", [5], steps=15)
    fake("runs/other", [6], eval_env_kwargs={"pay": 2})
    assert [own["label"].partition(", ")[2] for own in groups(cli, "runs")] == [
        "steps=10, folder=edited",
        "steps=10, folder=plain",
        "steps=15",
        "steps=10, eval_env_kwargs.pay=2",
    ]
    fake("more", [7, 8], eval_episodes=3)
    assert [own["label"][-15:] for own in groups(cli, "runs/plain", "more")] == ["val_episodes=10", "eval_episodes=3"]


def test_an_unfinished_run_is_left_out_and_named(cli):
    fake("runs", [1, 2, 90])
    record = Path("runs/2/job.json")
    record.write_text(record.read_text().replace('"finished"', '"failed"'))
    status, output, errors = cli("compare", "runs", "--json")
    assert json.loads(output)["groups"][0]["scores"] == [1, 2] and "1 of 3 runs, which have not finished: 2" in errors
    assert groups(cli, "runs", "--at", 10)[0]["runs"] == 3
    for flags, message in [
        (["runs/2"], "add --at 10"),
        (["runs", "--at", "1k"], "fewer than 1,000 steps"),
        (["runs", "--metric", "eval_retrun"], "Did you mean 'eval_return'"),
        (["runs", "--baseline", "lr=9"], "Unknown baseline"),
        (["runs", "--out", "a.txt"], "must end in"),
        (["absent"], "no job in absent"),
    ]:
        status, _, errors = cli("compare", *flags)
        assert status == 2 and message in errors


def test_unequal_steps_are_named(cli):
    small_job(Ledger, steps=20, eval_every=10).run("runs/0")
    small_job(Ledger, steps=20, eval_every=15, seed=1).run("runs/1")
    _, output, errors = cli("compare", "runs", "--at", 15, "--json")
    assert json.loads(output)["groups"][0]["env_steps"] == [10, 15] and "unequal steps, 10 to 15" in errors
    assert "unequal" not in cli("compare", "runs")[2] and len(groups(cli, "runs", "--last", 2)) == 2


def test_other_code_and_other_evaluations_are_other_groups(cli):
    def paying(pay):
        return lambda: Ledger(pay)

    for seed, (pay, episodes) in enumerate([(1, 2), (2, 2), (1, 2), (1, 3)]):
        small_job(paying(pay), steps=5, eval_every=5, eval_episodes=episodes, seed=seed).run(f"runs/{seed}")
    found = groups(cli, "runs")
    assert [[Path(folder).name for folder in group["folders"]] for group in found] == [["0", "2"], ["1"], ["3"]]
    assert len({group["label"] for group in found}) == 3 and "code=" in found[0]["label"]


def test_only_like_teachers_pool_and_also_once_they_are_gone(cli):
    job = small_job(steps=5, log_every=5)
    for seed, settings in enumerate([{}, {}, {"steps": 10}, {"lr": 0.5}]):
        job.run(f"runs/{seed}", seed=seed, init_from=job.run(f"teachers/{seed}", seed=seed, **settings).jobdir)
    expected = [["0", "1"], ["2"], ["3"]]
    Path("teachers").rename("moved")
    assert [[Path(folder).name for folder in group["folders"]] for group in groups(cli, "runs", *LOSS)] == expected
    Path("moved").rename("teachers")
    for path in Path("runs").glob("*/job.json"):  # as runs were before they noted it
        path.write_text(path.read_text().replace('"teacher"', '"unknown"'))
    assert [[Path(folder).name for folder in group["folders"]] for group in groups(cli, "runs", *LOSS)] == expected


def test_a_copy_of_a_run_counts_once(cli):
    fake("runs", [1, 2])
    shutil.copytree("runs/1", "runs/copy")
    assert [group["scores"] for group in groups(cli, "runs")] == [[1, 2]]


def test_failed_runs_are_counted_in_every_form(cli):
    fake("runs/a", [1, 2, 90], lr=0.1)
    fake("runs/b", [5], lr=0.2)
    for record in map(Path, ["runs/a/2/job.json", "runs/b/0/job.json"]):
        record.write_text(record.read_text().replace('"finished"', '"failed"'))
    result = json.loads(cli("compare", "runs", "--json")[1])
    assert [(group["runs"], group["failed"]) for group in result["groups"]] == [(2, 1)] and result["failed"] == 2
    assert result["failures"]["Linear on Ledger, lr=0.2"] == [str(Path("runs/b/0").absolute())]
    header, first, second = map(str.split, cli("compare", "runs", "--out", "a.csv")[1].splitlines())
    assert (header[1:3], first[4:6], second[3:]) == (["runs", "failed"], ["2", "1"], ["lr=0.2", "0", "1"])
    assert [row["failed"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["1", "1"]


def test_a_run_that_diverged_is_not_scored_by_its_past(cli):
    job = small_job(Ledger, eval_every=10, steps=20)
    job.run("runs/sound")
    job.run("runs/diverged", steps=10, seed=1)
    job.run("runs/diverged", seed=1, eval_env_kwargs={"pay": float("nan")})
    _, output, errors = cli("compare", "runs", "--json")
    assert json.loads(output)["failed"] == 1
    assert (
        len(json.loads(output)["groups"]) == 1 and "no finite eval_return in their last evaluation: diverged" in errors
    )


def test_other_reductions_are_other_groups(cli):
    for seed, reduction in enumerate(["sum", "last"]):
        small_job(Ledger, seed=seed, log_info={"t": reduction}).run(f"runs/{seed}")
    assert (len(groups(cli, "runs")), len(groups(cli, "runs", "--metric", "info/t"))) == (1, 2)


def test_users_text_stays_text(cli):
    name = '=cmd("a|b", *c*)\x1b<i>'
    pm.register_module(name, Linear)
    fake("runs", [-1.5, -2.5], agent=name)
    assert "\x1b" not in cli("compare", "runs", "--out", "a.csv")[1]
    [row] = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert (row["label"], row["iqm"]) == (f"'{name} on Ledger", "-2.0")
    assert cli("compare", "runs", "--out", "a.md")[0] == cli("compare", "runs", "--out", "a.json")[0] == 0
    assert Path("a.md").read_text().splitlines()[2].startswith(r'| =cmd("a\|b", \*c\*)\\x1b\<i\> on Ledger |')
    assert json.loads(Path("a.json").read_text())["groups"][0]["label"] == f"{name} on Ledger"


def test_results_has_every_line_and_the_settings_that_differ():
    job = small_job(Ledger, steps=30)
    summaries = [job.run(f"runs/{seed}-{pay}", seed=seed, env_kwargs={"pay": pay}) for seed, pay in [(0, 1), (1, 2)]]
    table = pm.results("runs")
    assert list(table.columns[:4]) == ["run", "seed", "env_kwargs.pay", "round"] and table.equals(
        pm.results(*summaries)
    )
    own = table[table["env_kwargs.pay"] == 2]
    assert own["agent/loss"].tolist() == [line["agent/loss"] for line in metrics("runs/1-2")] and len(table) == 6
    assert summaries[1].metrics["agent/loss"].tolist() == own["agent/loss"].tolist()


def test_plot_draws_each_metric_smoothed_and_as_pdf(cli):
    assert smoothed(np.array([1.0, 3, 5, 10]), 3).tolist() == [1, 2, 3, 6]
    small_job(Ledger, log_info="paid").run("job")
    flags = "--metric", "info/paid", "--metric", "agent/loss,episode_length", "--smooth", 3
    assert cli("plot", "job", *flags, "--out", "a.svg")[0] == cli("plot", "job", "--out", "a.pdf")[0] == 0
    assert all(text in Path("a.svg").read_text() for text in ("info/paid", "agent/loss", "episode length", "over 3"))
    assert Path("a.pdf").read_bytes().startswith(b"%PDF") and cli("plot", "job", "--smooth", 0.9)[0] == 2


def test_a_legend_counts_only_the_runs_that_are_drawn(cli):
    for seed, every in enumerate([5, 0]):
        small_job(steps=10, seed=seed, eval_every=every).run(f"runs/{seed}")
    for metric, words in [("eval_return", "(1 run)"), ("eval_return,agent/loss", "(1 to 2 runs)")]:
        assert cli("plot", "runs", "--metric", metric, "--out", "a.svg")[0] == 0 and words in Path("a.svg").read_text()


@pytest.mark.parametrize(("length", "count"), [(500, 1), (3000, 2)])
def test_the_old_default_limit_of_evaluations_parts_groups_only_if_it_may_have_cut_one(cli, length, count):
    fake("runs/old", [1], eval_max_steps=30_000)
    fake("runs/new", [2, 3])
    shutil.rmtree("runs/new/0")
    Path("runs/old/0/metrics.jsonl").write_text(
        json.dumps({"env_steps": 10, "eval_return": 1, "eval_length": length}) + "\n"
    )
    assert len(groups(cli, "runs")) == count


def test_results_needs_no_tensorflow():
    fake("runs", [1, 2])
    code = """
import sys, parmod
sys.modules["tensorflow"] = None
assert len(parmod.results("runs")) == 4"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
