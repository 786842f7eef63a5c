"""Stops, resumes and records a small suite, in about a minute."""

import json
import os
import signal
import threading
import time

import pandas as pd
import pytest

import parmod as pm
from benchmarks.results import page, records, training
from benchmarks.results.__main__ import publish
from benchmarks.results.suite import TRAINING, Case, Method
from parmod.cli.main import run

pytestmark = pytest.mark.long
SMALL = Method("small", 51_200, seeds=2, metric=TRAINING, evaluations=2, episodes=3)
PPO, PQN = Case(SMALL, "ppo", "CartPole-v1", 100, 10), Case(SMALL, "pqn", "CartPole-v1", 501, 0)


def stop_once_training(folder):
    while not ((folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size):
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_stopped_suite_goes_on_and_records_what_its_runs_logged(tmp_path, monkeypatch):
    out, data, first = tmp_path / "runs é", tmp_path / "results", tmp_path / "runs é" / PPO.name / "seed=0"
    monkeypatch.setattr(page, "SUITE", [PPO, PQN])
    (tmp_path / "results.md").write_text("Before\n\n<!-- scores of small -->\n<!-- end -->\n\nAfter\n")
    threading.Thread(target=stop_once_training, args=[first], daemon=True).start()
    assert training.train([PPO, PQN], out, 1) == 75
    assert publish([PPO, PQN], out, tmp_path) and not data.exists() and not (out / PQN.name).exists()

    assert training.train([PPO, PQN], out, 2) == 0
    assert json.loads((first / "job.json").read_text())["resumed_from"]
    assert publish([PPO], out, tmp_path) and not publish([PQN], out, tmp_path)  # no return is over 500
    assert publish([PPO], out, tmp_path)
    scores, curves = records.read(data / "scores.csv"), pd.read_csv(data / "curves.csv")
    assert list(zip(scores.agent, scores.seed, strict=True)) == [("ppo", 0), ("ppo", 1), ("pqn", 0), ("pqn", 1)]
    logged, row = pm.results(first), scores.iloc[0]
    assert row.episode_return == pytest.approx(logged.episode_return.dropna().tail(5).mean(), abs=0.051)
    assert row.eval_return == pytest.approx(logged.eval_return.iloc[-1], abs=0.051)
    own = curves.query("agent == 'ppo' and seed == 0")["return"]
    assert own.tolist() == pytest.approx(logged.episode_return.dropna().tolist(), abs=0.051)
    assert (tmp_path / "results.md").read_text().count("| CartPole-v1 |") == 2 and (data / "small.png").exists()

    settings = [f"--set={setting}" for setting in row.settings.split()]
    assert run(["train", "ppo", "CartPole-v1", *settings, "--jobdir", str(tmp_path / "again"), "--quiet"]) == 0
    assert pm.results(tmp_path / "again").episode_return.equals(logged.episode_return)
