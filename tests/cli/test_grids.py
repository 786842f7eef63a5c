"""Several methods on several envs, and functions as their baselines."""

import csv
import functools
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import parmod as pm
from parmod.runtime.trained.statistics import pooled_improvement, pooled_iqm
from tests.support.comparing import fake, mann_whitney, scipys_interval, trimmed
from tests.support.envs import Ledger, Masked, Walk
from tests.support.jobs import small_job
from tests.support.modules import Linear


class Tuned(Linear):
    presets = {"*": {"rollout_steps": 5}, "Walk": {"lr": 0.5}, "Ledger": {"log_every": 7}}


def test_the_pooled_statistics_agree_with_scipys():
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal([[0], [1], [3]], 1, (3, 8)).round(1), rng.normal([[1], [0], [2]], 1, (3, 5)).round(1)

    def iqm(*tasks, axis=-1):
        return trimmed(np.concatenate(tasks, -1), -1)

    def chance(*samples, axis=-1):
        return np.mean([mann_whitney(*pair) for pair in zip(samples[:3], samples[3:], strict=True)], 0)

    assert pooled_iqm(list(ours))[0] == pytest.approx(iqm(*ours))
    assert pooled_iqm(list(ours))[1:] == pytest.approx(scipys_interval(list(ours), iqm), abs=0.02)
    found = pooled_improvement(list(zip(ours, theirs, strict=True)))
    assert found[0] == pytest.approx(chance(*ours, *theirs))
    assert found[1:] == pytest.approx(scipys_interval([*ours, *theirs], chance), abs=0.02)


def test_each_env_counts_alike_however_many_runs_it_has():
    assert pooled_iqm([np.zeros(2), np.ones(18)]) == pytest.approx((0.5, 0.5, 0.5))
    for runs in (1, 2, 5):
        assert pooled_iqm([np.full(runs, score) for score in (0, 0, 1)])[0] == pytest.approx(1 / 6)


@pytest.fixture
def study():
    fake("runs/a", [0, 10, 20], env=Walk)
    fake("runs/b", [-300, -250, -200], env=Ledger)
    fake("runs/c", [20, 30, 40], env=Walk, agent=Tuned)
    fake("runs/d", [-150, -100, -250], env=Ledger, agent=Tuned)


def result(cli, *argv):
    status, output, errors = cli("compare", "runs", "--json", *argv)
    assert status == 0, errors
    return json.loads(output)


def cells(output):
    return [re.split(r"\s{2,}", line) for line in output.partition("\n\n")[0].splitlines()]


def test_a_grid_of_methods_by_envs_with_their_pooled_scores(study, cli):
    """Linear's scores become 0, .25, .5 on both envs, and Tuned's .5, .75, 1 and .75, 1, .25."""
    grid = result(cli)["grid"]
    assert grid["ranges"] == {"Walk": [0, 40], "Ledger": [-300, -100]}
    assert [row["iqm"] for row in grid["methods"]] == pytest.approx([0.25, 0.75])
    assert [row["improvement"] for row in grid["methods"]] == [None, pytest.approx((8.5 + 7.5) / 18)]
    assert result(cli, "--baseline", "Tuned")["grid"]["methods"][0]["improvement"] == pytest.approx(2 / 18)
    assert result(cli, "--better", "min")["grid"]["methods"][0]["iqm"] == pytest.approx(0.75)
    ranged = result(cli, "--range", "-300,-200", "--range", "Wa*=0,20")["grid"]
    assert ranged["methods"][0]["iqm"] == pytest.approx(0.5)
    output = cli("compare", "runs")[1]
    header, linear, tuned = cells(output)
    assert header[:4] == ["method", "Walk", "Ledger", "pooled"]
    assert linear[:3] == ["Linear", "10 (0 to 20)", "-250 (-300 to -200)"] and linear[-1] == "baseline"
    assert tuned[1:3] == ["30 (20 to 40)†", "-166.7 (-250 to -100)"] and "† had a preset" in output


def test_a_preset_that_was_overridden_is_not_marked_and_settings_by_env_are_named(cli):
    fake("runs/a", [1], env=Walk, agent=Tuned, lr=0.1)
    fake("runs/b", [2], env=Ledger, agent=Tuned, lr=0.2)
    output = cli("compare", "runs")[1]
    assert "†" not in output and "Tuned was given other values by env: lr." in output


def test_a_method_that_lacks_an_env_is_not_pooled_and_env_arguments_make_columns(study, cli):
    fake("runs/e", [1, 2], env=Ledger, env_kwargs={"pay": 2})
    found = result(cli)["grid"]
    assert list(found["ranges"]) == ["Walk", "Ledger", "Ledger, env_kwargs.pay=2"]
    assert [row["iqm"] is None for row in found["methods"]] == [False, True]


def test_the_grid_as_csv_markdown_and_latex_keeps_text_as_text(study, cli):
    labels = "--label", "Tuned==5% & $x_1$ \\input{a}", "--label", "Walk=Walk|run"
    for suffix in ("csv", "md", "tex"):
        assert cli("compare", "runs", *labels, "--out", f"table.{suffix}")[0] == 0
    tuned = list(csv.DictReader(Path("table.csv").read_text().splitlines()))[1]
    assert tuned["method"].startswith("'=5%") and tuned["Walk|run preset"] == "True"
    assert [float(tuned[key]) for key in ("Walk|run iqm", "Ledger high", "pooled iqm")] == pytest.approx(
        [30, -100, 0.75]
    )
    assert "Walk\\|run |" in Path("table.md").read_text()
    latex = Path("table.tex").read_text()
    assert r"=5\% \& \$x\_1\$ \textbackslash{}input\{a\} & " in latex and r"(20 to 40)$^\dagger$" in latex
    assert "$-$250 ($-$300 to $-$200)" in latex and latex.count("toprule") == 1


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["compare", "--range", "Wlk=0,1"], "Did you mean 'Walk'"),
        (["compare", "--range", "5,1"], "the worse score and then the better"),
        (["compare", "--range", "5"], "takes two scores"),
        (["compare", "--label", "Tund=x"], "Choices: Ledger, Linear, Tuned, Walk"),
        (["plot", "--size", "600x400"], "in inches"),
    ],
)
def test_bad_flags_are_named(study, cli, argv, cause):
    status, _, errors = cli(*argv, "runs")
    assert status == 2 and cause in errors


@pytest.fixture
def figures(monkeypatch):
    from matplotlib.figure import Figure

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def test_the_plot_ends_at_the_tables_scores_with_a_panel_for_each_env(study, cli, figures):
    flags = "--size", "6x2.5", "--ylabel", "return", "--title", "", "--label", "Tuned=Ours"
    assert cli("plot", "runs", *flags)[0] == 0
    [figure] = figures
    assert [(axes.get_title(), axes.get_ylabel()) for axes in figure.axes] == [("Walk", "return"), ("Ledger", "")]
    ends = [[line.get_ydata()[-1] for line in axes.lines] for axes in figure.axes]
    assert ends == [[10, 30], [-250, pytest.approx(-500 / 3)]]
    first, second = ([line.get_color() for line in axes.lines] for axes in figure.axes)
    assert first == second and len(set(first)) == 2
    assert [text.get_text() for text in figure.legends[0].texts] == ["Linear (3 runs)", "Ours (3 runs)"]
    assert figure.get_size_inches().tolist() == [6, 2.5] and not figure.get_suptitle()


def push(obs):
    return [np.clip(-obs[2], -2, 2)]


@pytest.mark.parametrize("env", ["CartPole-v1", pytest.param("parmod/TensorCartPole", marks=pytest.mark.slow)])
def test_a_function_plays_the_episodes_that_a_job_is_judged_on(env):
    job = small_job(env, "ppo", hidden=[4], steps=8, envs_per_worker=1, rollout_steps=8, batch_size=8, epochs=1)
    agent = pm.load(job.run("job", eval_every=0))
    played, of_job = pm.evaluate(lambda obs: agent.predict(obs), env, 12), pm.evaluate("job", episodes=12)
    assert played["returns"] == of_job["returns"] and len(set(played["returns"])) > 1


def test_a_function_gets_one_episode_after_the_other_in_the_envs_own_terms():
    seen = []

    def policy(obs, mask):
        seen.append(obs)
        return int(np.argmax(mask))

    found = pm.evaluate(policy, Masked, episodes=2)
    assert len(seen) == sum(found["lengths"]) and all(Masked().observation_space.contains(obs) for obs in seen)
    live = gym.make("Pendulum-v1")
    assert pm.evaluate(push, live, 2)["returns"] == pm.evaluate(push, "Pendulum-v1", 2)["returns"]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ([push], {}, "Name one"),
        ([lambda obs: 0, Walk], {"save_to": "runs"}, "need a name"),
        ([lambda obs: 0.5, Walk], {}, "no whole number"),
        ([lambda obs: 2, Walk], {}, r"returned 2, which is not in Discrete\(2\)"),
        ([lambda obs: [2.1], "Pendulum-v1"], {}, "not in Box"),
        ([push, "Pendulum-v1"], {"steps": 5}, "steps has no say"),
        (["job"], {"save_to": "runs"}, "for a function"),
    ],
)
def test_mistakes_with_a_function_are_named(arguments, options, cause):
    with pytest.raises(pm.UsageError, match=cause):
        pm.evaluate(*arguments, **options)


def test_a_saved_function_is_the_baseline_of_tables_and_plots(study, cli, figures):
    scores = [pm.evaluate(lambda obs: 0, env, 3, save_to="runs", name="idle")["mean_return"] for env in (Walk, Ledger)]
    pm.evaluate(lambda obs: 0, Ledger, 3, env_kwargs={"pay": 5}, save_to="runs", name="idle")
    found = result(cli)
    assert [(row["method"], row["iqm"]) for row in found["groups"] if not row["runs"]] in (
        [("idle", score) for score in order] for order in (scores, scores[::-1])
    )
    assert found["grid"]["baseline"] == "idle"
    assert found["groups"][0]["improvement"] == mann_whitney(np.array([0, 10, 20]), np.array(scores[:1]))
    assert "it played env=Ledger, env_kwargs.pay=5, and they env=Ledger." in cli("plot", "runs")[2]
    assert [axes.lines[-1].get_ydata()[0] for axes in figures[0].axes] == scores
    assert len(pm.results("runs")) == 24


def test_a_function_on_one_env_leaves_the_others_their_baseline(study, cli):
    pm.evaluate(lambda obs: 0, Walk, 1, save_to="runs", name="idle")
    assert result(cli)["grid"]["baseline"] == "Linear" and "nor a baseline: idle." in cli("compare", "runs")[1]


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (functools.partial(Ledger, pay=100), {}, "partial's arguments"),
        (Ledger, {"returns": "wrapped"}, "returns=wrapped"),
    ],
)
def test_a_function_that_was_paid_otherwise_is_left_out(cli, env, settings, cause):
    fake("runs", [1, 2])
    pm.evaluate(lambda obs: 0, env, 1, save_to="runs", name="idle", **settings)
    _, output, errors = cli("compare", "runs")
    assert "idle" not in output and cause in errors


@pytest.mark.slow
def test_a_script_varies_its_env_and_agent_and_opens_each_run(cli):
    pm.register_module("tuned", Tuned)
    job = small_job(Walk, pm.module(Linear, lr=0.25), steps=10, eval_episodes=1, jobdir="runs")
    status, _, errors = cli("train", "--vary", "agent=Linear,tuned", "--vary", "env=Walk,CartPole-v1", job=job)
    assert status == 0, errors
    table = pm.results("runs").drop_duplicates("run")
    assert sorted(zip(table["agent"], table["env"], table["lr"], strict=True)) == [
        ("Linear", "CartPole-v1", 0.25),
        ("Linear", "Walk", 0.25),
        ("tuned", "CartPole-v1", Linear.Config.lr),
        ("tuned", "Walk", 0.5),
    ]
    assert all(cli("eval", folder, "--episodes", 1, job=job)[0] == 0 for folder in table["run"])
