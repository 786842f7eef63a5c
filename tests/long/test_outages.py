"""Every command, through a proxy before Redis or MinIO that goes mute, resets or slows. With -s it prints the times."""

import contextlib
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.placements import pickling
from parmod.stores import DataStore
from tests.support.chaos import logged_steps
from tests.support.forking import exit_status, launch, wait_until
from tests.support.jobs import small_job
from tests.support.modules import Replaying
from tests.support.proxy import Proxy

TIMEOUT = 5
pytestmark = [pytest.mark.long, pytest.mark.parametrize("fault", ["mute", "reset", "slow"])]


@pytest.fixture(params=["redis", "s3"])
def places(request):
    """The proxy, and one run's URLs through it and past it."""
    server, run = request.getfixturevalue(request.param), f"run-{secrets.token_hex(4)}"
    proxy = Proxy(server)
    yield proxy, proxy.url(run), server.url(run)
    proxy.close()


class Command(subprocess.Popen):
    """In an interpreter of its own, since libraries may also hang as that exits."""

    def __init__(self, job, *argv):
        Path(file := f"{argv[0]}.pickle").write_bytes(pickling.dumps(job))
        code = f"import parmod.runtime.placements.pickling as p; p.loads(open({file!r}, 'rb').read()).main()"
        with Path("output.txt").open("a") as log:
            super().__init__([sys.executable, "-c", code, *map(str, argv)], stdout=log, stderr=log)

    def join(self, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        self.exitcode = self.returncode


def paced_job(tmp_path, **settings):
    def note(line):
        time.sleep(0.01)
        (tmp_path / "stepped").touch()

    own = {"checkpoint_every": 100, "lease_seconds": 1, "store_timeout": TIMEOUT, "threads": 1, "log_every": 1}
    return small_job(agent=Replaying, callbacks=[note], **own | settings)


def committed_steps(url):
    about = DataStore(url).about_files()
    return about["manifests"][0]["env_steps"] if about else 0


def ends(process, status, name, since=None, limit=2 * TIMEOUT):
    assert exit_status(process) == status, Path("output.txt").read_text()
    seconds = time.time() - (since or Path("stepped").stat().st_mtime)
    print(f"{name}: status {status} after {seconds:.1f} s")
    assert seconds < limit, Path("output.txt").read_text()
    assert "Traceback" not in Path("output.txt").read_text()


def test_train(places, fault, tmp_path):
    (proxy, url, direct), job = places, paced_job(tmp_path, steps=1500)
    process = Command(job, "train", "--jobdir", "job", "--store", url)
    committed = wait_until(lambda: committed_steps(direct), pause=0.05)
    proxy.fault = fault
    ends(process, 1, f"train, {fault}")
    assert "only on this disk" in Path("output.txt").read_text()
    proxy.fault = None  # so what it has held back arrives now
    unbroken, elsewhere = job.run("unbroken"), job.run("elsewhere", store=direct)
    assert elsewhere.digest == unbroken.digest == JobFolder("job").summary().digest
    assert not elsewhere.resumed_from or elsewhere.resumed_from[0] >= committed


@pytest.mark.parametrize("mode", ["lockstep", "async"])
def test_sigterm_in_an_outage(places, fault, mode, tmp_path):
    (proxy, url, direct), job = places, paced_job(tmp_path, steps=10**9, store_timeout=300, grace_seconds=5, mode=mode)
    process = Command(job, "train", "--jobdir", "job", "--store", url, "--set", "checkpoint_every=70")
    wait_until(lambda: committed_steps(direct), pause=0.05)
    proxy.fault, _ = fault, time.sleep(1)
    process.terminate()
    ends(process, 75, f"SIGTERM, {mode}, {fault}", since=time.time(), limit=5)
    assert "only on this disk" in Path("output.txt").read_text()
    assert JobFolder("job").summary().env_steps == logged_steps("job")


def test_async_train_and_a_worker(places, fault, tmp_path):
    (proxy, url, direct), job = places, paced_job(tmp_path, steps=10**9, mode="async", local_workers=0)
    job = job.with_settings(lease_seconds=5, checkpoint_every=70)
    worker, trainer = Command(job, "worker", url), Command(job, "train", "--jobdir", "job", "--store", url)
    committed = wait_until(lambda: committed_steps(direct), pause=0.05)
    proxy.fault = fault
    ends(trainer, 1, f"async train, {fault}")
    ends(worker, 1, f"worker, {fault}")
    assert JobFolder("job").summary().env_steps == logged_steps("job")
    proxy.fault = None
    steps = committed_steps(direct)
    assert job.run("elsewhere", store=direct, local_workers=1, steps=steps + 50).resumed_from[-1] >= committed


@pytest.mark.parametrize("verb", ["train", "resume", "inspect", "worker"])
def test_a_store_that_is_faulty_from_the_start(places, fault, verb, tmp_path):
    (proxy, url, direct), job = places, paced_job(tmp_path)
    first = job.run("job", store=direct)
    proxy.fault = fault
    argv = {"train": ["--store", url], "resume": [url, "--set", f"store_timeout={TIMEOUT}"], "inspect": [url]}
    process = launch(job, verb, *argv.get(verb, [url, "--wait", 1]))
    began = time.time()
    process.join(120)
    # inspect and worker know of no settings yet, so their first contact has 10 s.
    limit = 2 * (TIMEOUT if verb in ("train", "resume") else 10)
    ends(process, process.exitcode, f"{verb} at the start, {fault}", since=began, limit=limit)
    assert process.exitcode in ((0, 1, 2) if fault == "slow" else (2,))
    assert job.run("elsewhere", store=direct).digest == first.digest


def test_tune(s3, fault, tmp_path):
    proxy, run, job = Proxy(s3), secrets.token_hex(4), paced_job(tmp_path, steps=2000)
    job.callbacks += (lambda line: (tmp_path / f"at-{line['env_steps']}").touch(),)
    Path("s.toml").write_text("report_every = 500\n[space]\nlr = [0.1]")
    process = Command(job, "tune", "s.toml", "--store", proxy.url(run))
    wait_until(Path("at-1200").exists)
    proxy.fault = fault
    ends(process, 1, f"tune, {fault}")
    proxy.close()
    assert exit_status(launch(job, "tune", "s.toml", "--store", s3.url(run))) == 0, Path("output.txt").read_text()
    best = JobFolder("runs/s/best").summary()
    assert best.resumed_from[0] >= 500 and best.digest == job.run("unbroken", lr=0.1).digest
