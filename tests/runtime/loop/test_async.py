import itertools
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import parmod as pm
from parmod.runtime.loop.collectors import seating
from parmod.stores import DataStore, StoreError
from parmod.stores.backends import MemoryBackend
from parmod.stores.lease import Watcher
from parmod.utils import nest
from tests.support.chaos import logged_steps
from tests.support.forking import exit_status, launch, start, wait_until
from tests.support.hierarchies import Idle
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, MortalEnv
from tests.support.servers import Redis

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("staleness", [0, 2])
def test_workers_that_outrun_the_learner_are_held_back(staleness):
    seen, queued = [], []

    def full_queue():
        waiting = len(DataStore("weights").backend.names("batches"))
        return waiting if waiting >= 2 * (staleness + 1) else 0

    class Slow(Linear):
        def store_transitions(self, batch, info):
            seen.append((batch, info))
            queued.append(wait_until(full_queue))

    job = small_job(agent=Slow, mode="async", workers=2, max_staleness=staleness, steps=300)
    summary = job.run("job", store="artifacts", policy_store="weights")
    assert (summary.round, summary.exact) == (30, False)
    assert max(info.round - 1 - info.weights_version for _, info in seen) == staleness
    assert max(queued) <= 2 * (staleness + 1) + 1
    for (before, _), (batch, _) in itertools.pairwise(seen):
        assert (
            (before["terminated"] | before["truncated"])[-1] | (before["next_obs"][-1] == batch["obs"][0]).all(-1)
        ).all()
    lines = metrics("job")
    assert max(line["staleness"] for line in lines) <= staleness and any("workers/raw_return" in line for line in lines)
    assert [DataStore(url).get_info()["policy_version"] for url in ("artifacts", "weights")] == [0, 30]


@pytest.mark.parametrize(("workers", "local_workers"), [(1, 1), (2, 2), (2, 1)])
def test_episodes_go_on_across_rounds_unless_a_worker_changes_columns(workers, local_workers, monkeypatch):
    for patience in ("_FREE_WAIT_SECONDS", "_LEAST_PATIENCE_SECONDS"):  # or a busy machine could end the pacing
        monkeypatch.setattr(seating, patience, 100)
    seen = []

    class Spy(Idle):
        def store_transitions(self, batch, info):
            seen.append(batch)

    shape = {"workers": workers, "local_workers": local_workers, "rollout_steps": 3, "steps": 60, "eval_every": 0}
    pm.Job("MountainCar-v0", {"agent": Spy}, mode="async", **shape).run("job")
    steps = nest.concatenate(seen)
    if workers == local_workers:
        assert not steps["truncated"].any() and (steps["next_obs"][:-1] == steps["obs"][1:]).all()
    else:
        assert steps["truncated"].all(1).tolist() == [False, False, True] * 10


def test_a_lost_local_worker_is_replaced_without_a_rollback():
    job = small_job(MortalEnv, mode="async", callbacks=[lambda line: Path("kill-worker").touch()])
    summary = job.run("job")
    assert Path("killed").exists() and (summary.status, summary.resumed_from) == ("finished", [])


@pytest.mark.parametrize(("ending", "status"), [("terminate", 0), ("kill", 1)])
def test_workers_join_at_any_time_and_leave_by_themselves(redis, ending, status):
    job, url = small_job(mode="async", local_workers=0, lease_seconds=2), redis.url()
    first = launch(job, "worker", url)
    trainer = start(job, "--jobdir", "job", "--store", url, "--steps", "1e9")
    wait_until(lambda: logged_steps("job"))
    first.kill()
    second, steps = launch(job, "worker", url), logged_steps("job")
    wait_until(lambda: logged_steps("job") > steps + 100)
    getattr(trainer, ending)()
    exit_status(trainer)
    assert exit_status(second) == status
    assert ("has stopped" if status == 0 else "gone silent") in Path("output.txt").read_text()


class Squaring(pm.ParallelModule):
    target_scopes = ("offset",)

    def __init__(self, scope):
        super().__init__(scope)
        self.offset, self.results = 0.0, []

    def store_transitions(self, batch, info):
        self.offset = 0.5

    def side_tasks(self):
        return [np.array(3.0)]

    def run_side_task(self, task):
        return task**2 + self.offset

    def finish_side_task(self, result):
        self.results.append(float(result))

    def train(self):
        return {"results": len(self.results), "best": max(self.results, default=0)}


@pytest.mark.parametrize(("settings", "results"), [({}, 20), ({"mode": "async", "helpers": 1, "max_staleness": 0}, 19)])
def test_side_tasks_run_in_place_or_on_helpers(settings, results):
    small_job(others={"side": Squaring}, log_every=5, **settings).run("job")
    assert (metrics("job")[-1]["side/results"], metrics("job")[-1]["side/best"]) == (results, 9.5)


def test_an_outage_longer_than_the_lease_is_no_silence_of_the_trainer(monkeypatch):
    clock, backend = SimpleNamespace(now=0), DataStore("memory://outage").backend
    monkeypatch.setattr("parmod.stores.lease.time", SimpleNamespace(monotonic=lambda: clock.now))
    backend.put("lock/000000001", b'{"seconds": 4}')
    watcher = Watcher(backend)
    assert watcher.state() == "starting"
    clock.now = 100
    with monkeypatch.context() as outage, pytest.raises(StoreError):
        outage.setattr(MemoryBackend, "get", lambda *_: 1 / 0)
        watcher.state()
    clock.now = 103
    assert watcher.state() == "starting"
    clock.now = 105
    assert watcher.state() == "silent"


def test_a_worker_sits_out_an_outage(tmp_path):
    server = Redis(tmp_path)
    job, url = small_job(mode="async", local_workers=0, lease_seconds=600), server.url()
    worker, trainer = launch(job, "worker", url), start(job, "--jobdir", "job", "--store", url, "--steps", "1e9")
    try:
        wait_until(lambda: logged_steps("job"))
        server.stop()
        with socket.create_server(("127.0.0.1", server.port)) as broken:
            broken.settimeout(120)
            for _ in range(40):  # requests that fail, however long they take to come
                broken.accept()[0].close()
        server.start()
        steps = logged_steps("job")
        wait_until(lambda: logged_steps("job") > steps + 1000 or not worker.is_alive())
        trainer.terminate()
        assert (exit_status(trainer), exit_status(worker)) == (75, 0)
    finally:
        trainer.kill(), worker.kill(), server.stop()
