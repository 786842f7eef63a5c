"""A real MLflow store and W&B in offline mode."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import sqlite3
import struct
import time
from pathlib import Path

import pytest

import parmod as pm
from parmod.runtime.loop.follower import _Tail
from tests.support.envs import Ledger
from tests.support.forking import exit_status, start, wait_until
from tests.support.jobs import metrics, small_job


def wandb_records(path):
    """The file is in LevelDB's log format: after its header, pieces of records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record = path.read_bytes(), 7, b""
    while place < len(data):
        if (room := -place % 32_768) < 7:
            place += room
        _, size, kind = struct.unpack_from("<IHB", data, place)
        place += 7 + size
        record += data[place - size : place]
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


def die_at_70(line):
    if line["env_steps"] == 70 and not Path("died").exists():
        Path("died").touch()
        os.killpg(0, signal.SIGKILL)


class Odd(Ledger):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"rate (%)": 2.5}


@pytest.mark.slow
def test_one_run_has_every_step_once_across_a_kill(cli):
    import mlflow

    job = small_job(Odd, jobdir="job", checkpoint_every=40, log_info=["rate (%)"], callbacks=[die_at_70])
    job = job.with_settings(tracker_timeout=120)
    assert exit_status(start(job, "--tracker", "mlflow", "--tracker", "wandb")) == -signal.SIGKILL
    wait_until(lambda: list(Path("job/trackers").glob("wandb-*.steps")) and Path("mlflow.db").exists())
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    [run] = wait_until(lambda: client.search_runs(["0"], "attributes.status = 'KILLED'"), pause=0.1)
    assert run.data.metrics["env_steps"] == 70

    status, _, errors = cli("--steps", 120, job=job)
    summary, job_id = job.run("alone", steps=120), json.loads(Path("job/job.json").read_text())["id"]
    assert (status, "warning" in errors) == (0, False)
    assert json.loads(cli("inspect", "--json", job=job)[1])["digest"] == summary.digest
    expected = [(line["env_steps"], line["agent/loss"]) for line in metrics("alone")]
    [run] = client.search_runs(["0"])
    assert [(own.step, own.value) for own in client.get_metric_history(run.info.run_id, "agent/loss")] == expected
    assert (run.info.status, run.data.tags["parmod.id"], run.data.metrics["info/rate ___"]) == ("FINISHED", job_id, 2.5)
    assert (run.data.params["lr"], run.data.params["steps"], run.data.tags["now.steps"]) == ("0.1", "100", "120")
    assert run.data.tags["parmod.checkpoint_steps"] == "120"

    files = sorted(Path("job/trackers").glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    records = [record for path in files for record in wandb_records(path)]
    assert len(files) == 2 and {record.run.run_id for record in records if record.HasField("run")} == {job_id}
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in own} for own in histories]
    assert [(row["env_steps"], row["agent/loss"]) for row in rows] == expected
    assert all(row["_step"] == row["env_steps"] for row in rows)


@pytest.mark.slow
def test_a_tracker_that_is_down_or_hangs_fails_no_job_and_catches_up_later(monkeypatch, caplog):
    import mlflow

    job = small_job(jobdir="job", tracker="mlflow")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{ours.getsockname()[1]}")
        assert job.run(steps=20).status == "finished" and "The tracker mlflow failed" in caplog.text
        assert "hunter2" not in caplog.text + Path("job/trackers/mlflow.log").read_text()
        ours.listen()  # and never answers
        caplog.clear()
        began = time.monotonic()
        assert job.run(steps=40, tracker_timeout=0.5).status == "finished" and time.monotonic() - began < 9
        assert "may lack some metrics" in caplog.text
    with Path("job/trackers/mlflow.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # its process has gone
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{Path('my runs/a.db').absolute()}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    job.run(steps=40, tracker_timeout=60)
    client = mlflow.MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert [own.step for own in client.get_metric_history(run.info.run_id, "round")] == [10, 20, 30, 40]


def test_the_tail_waits_for_whole_lines_and_notices_a_rollback():
    path = Path("metrics.jsonl")
    tail = _Tail(path)
    for text, expected in [("1\n2\n3", [1, 2]), ("1\n2\n34\n", [34]), ("1\n2\n34\n", []), ("1\n222\n5\n", [1, 222, 5])]:
        path.write_text(text)
        assert list(tail.new_lines()) == expected


def test_bad_input(monkeypatch, cli):
    assert "Did you mean 'wandb'" in cli("--tracker", "wand", job=small_job())[2]
    Path("search.toml").write_text("[space]\nlr = [1, 2]")
    assert "cannot have a tracker" in cli("tune", "search.toml", job=small_job(tracker="wandb"))[2]
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(pm.UsageError, match="needs the 'mlflow' extra"):
        small_job(tracker="mlflow").run("job")
    assert not Path("job").exists()


@pytest.mark.slow
def test_mlflow_keeps_its_store_in_a_folder_of_any_name(cli, monkeypatch):
    folder = Path("café@lab 100% a%20b?#").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    status, _, errors = cli("--tracker", "mlflow", job=small_job(jobdir="job", steps=20, log_every=10))
    assert status == 0 and "warning" not in errors and list(folder.parent.iterdir()) == [folder]
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        assert store.execute("select step from metrics where key = 'round' order by step").fetchall() == [(10,), (20,)]
