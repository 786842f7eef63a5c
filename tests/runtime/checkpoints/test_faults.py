import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.checkpoints.format import sealed
from parmod.system import machine
from tests.support.envs import Walk
from tests.support.jobs import contents, metrics, small_job
from tests.support.modules import Linear, Messy, Replaying

NEWEST = Path("job/checkpoints/000000000008")


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "flipped": flip_byte,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "agent.npz", "agent.buffers.npz", "_workers.npz", "segment"])
def test_a_damaged_checkpoint_is_set_aside(cli, name, damage):
    job = small_job(agent=Replaying, jobdir="job", checkpoint_every=20, steps=60)
    job.run(steps=40)
    segment = next(iter(json.loads((NEWEST / "manifest.json").read_text())["segments"]))
    path = Path("job/segments", segment) if name == "segment" else NEWEST / name
    DAMAGE[damage](path)
    status, output, _ = cli("inspect", "job", "--verify")
    assert status == 1 and path.name in output
    status, _, errors = cli(job=job)
    assert status == 0 and "warning: A damaged checkpoint" in errors and path.name in errors
    assert Path("job/damaged/000000000008-1/_job.npz").exists()
    resumed = JobFolder("job").summary()
    assert resumed.resumed_from == [20] and resumed.digest == job.run("unbroken").digest
    assert metrics("job") == metrics("unbroken") and cli("inspect", "job", "--verify")[0] == 0


@pytest.mark.parametrize("damage", [flip_byte, lambda path: shutil.rmtree(path.parent)])
def test_with_no_whole_checkpoint_nothing_is_touched(cli, damage):
    job = small_job(jobdir="job", steps=40)
    job.run()
    for path in list(Path("job").glob("checkpoints/*/agent.npz")):
        damage(path)
    before = contents("job")
    status, _, errors = cli("--steps", 80, job=job)
    assert status == 1 and "No checkpoint" in errors and contents("job") == before


def test_resuming_without_a_lost_segment(cli, monkeypatch):
    monkeypatch.setattr("parmod.buffers.table._MIN_SEGMENT_BYTES", 80)
    job = small_job(agent=Replaying, jobdir="job", keep_checkpoints=1)
    job.run(steps=40)
    Path("job/segments", list(json.loads((NEWEST / "manifest.json").read_text())["segments"])[-2]).unlink()
    status, _, errors = cli("--steps", 45, job=job)
    assert status == 1 and "--skip-lost-segments" in errors
    assert cli("--steps", 45, "--skip-lost-segments", job=job)[0] == 0
    assert not JobFolder("job").summary().exact and 25 < metrics("job")[-1]["agent/stored"] < 45
    assert cli("inspect", "job", "--verify")[0] == 0


@pytest.mark.slow
def test_a_failure_at_each_file_operation_of_a_save(monkeypatch):
    job = small_job(agent=Replaying, keep_checkpoints=2, checkpoint_every=10, steps=30)
    digest = job.run("unbroken").digest
    job.run("start", steps=20)
    countdown = [0]

    def failing(original):
        def call(*arguments, **options):
            if countdown[0] > 0 and not (original.__name__ == "open" and "r" in str(arguments[1:2] or "r")):
                countdown[0] -= 1
                if not countdown[0]:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*arguments, **options)

        return call

    for owner, name in [(os, "fsync"), (Path, "open"), (Path, "mkdir"), (Path, "rename"), (Path, "replace")]:
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    for operation in itertools.count(1):
        folder = shutil.copytree("start", f"job{operation}")
        job.callbacks = (lambda line, at=operation: countdown.__setitem__(0, at),)  # called just before the save
        try:
            job.run(folder)
            break
        except pm.ParmodError as error:
            assert folder in str(error) and "No space left" in str(error)
        job.callbacks = ()
        saved = JobFolder(folder).checkpoints
        assert not any(saved.verify(one).problems for one in saved.newest_first())
        assert JobFolder(folder).summary().env_steps >= 20 and job.run(folder).digest == digest
        assert metrics(folder) == metrics("unbroken")
    assert operation > 25 and countdown[0] > 0


def test_keeps_the_newest_and_the_best():
    class Fading(Linear):
        def act(self, obs, ctx):
            return {"action": np.full(len(obs), int(ctx.env_steps == 20))}

    summary = small_job(agent=Fading, eval_every=10, checkpoint_every=10, keep_checkpoints=2).run("job")
    assert summary.checkpoints == [20, 90, 100] and summary.best["env_steps"] == 20


def test_checkpoints_by_minutes():
    assert small_job(checkpoint_minutes=1e-9, steps=20).run("job").checkpoints == [10, 15, 20]


def test_a_moved_folder_without_its_record_resumes():
    job = small_job(agent=Replaying)
    job.run("here", steps=50)
    Path("here").rename("over there é")
    Path("over there é/job.json").write_text("{")
    assert job.run("over there é", steps=100).digest == job.run("unbroken").digest


@pytest.mark.slow
@pytest.mark.without_xla
def test_changed_settings_are_refused_or_take_effect(cli):
    job = small_job(agent=Messy, jobdir="job")
    job.run(steps=20)
    before = contents("job")
    change = ["--steps", 60, "--set", "lr=0.25", "--workers", 2]
    status, _, errors = cli(*change, job=job)
    assert status == 2 and "agent.lr from 0.1 to 0.25" in errors and "workers from 1 to 2" in errors
    assert contents("job") == before
    assert cli(*change, "--allow-changes", job=job)[0] == 0
    assert (metrics("job")[-1]["agent/lr"], metrics("job")[-1]["agent/updates"]) == (0.25, 8)
    assert cli("resume", "--steps", 80, "--set", "log_every=1", "--eval-every", 10, job=job)[0] == 0
    assert metrics("job")[-1]["agent/lr"] == 0.25 == pm.load("job", job=job).lr


@pytest.mark.parametrize("source", ["donor", "donor:agent"])
@pytest.mark.without_xla
def test_init_from_takes_the_weights_alone(source):
    class Frozen(Messy):
        def store_transitions(self, batch, info):
            pass

        def train(self):
            pass

    donor, job = small_job(agent=Messy, steps=20), small_job(agent=Frozen, steps=5, seed=1, lr=0.5)
    donor.run("donor")
    job.run("job", init_from=source)
    old, new = pm.load("donor", job=donor), pm.load("job", job=job)
    np.testing.assert_equal([new.net.get_weights(), new.weights], [old.net.get_weights(), old.weights])
    assert (new.updates, new.lr, new.optimizer.built) == (0, 0.5, False)
    with pytest.raises(pm.UsageError, match="Did you mean 'agent'"):
        job.run("other", init_from="donor:agnt")


def test_a_newer_format_is_refused(cli):
    small_job().run("job", steps=40)
    manifest = json.loads((NEWEST / "manifest.json").read_text())
    (NEWEST / "manifest.json").write_bytes(sealed(manifest | {"format": 99}))
    before = contents("job")
    status, _, errors = cli("--jobdir", "job", job=small_job())
    assert status == 2 and "format 99" in errors and contents("job") == before


@pytest.mark.parametrize("difference", [{"numpy": "1.0"}, {"cpu": "abacus"}])
def test_another_machine_resumes_with_a_notice(cli, monkeypatch, difference):
    small_job().run("job", steps=40)
    here = machine.describe_machine()
    monkeypatch.setattr(machine, "describe_machine", lambda: here | difference)
    status, _, errors = cli("--jobdir", "job", job=small_job(steps=50))
    assert status == 0 and f"and is {next(iter(difference.values()))}" in errors
    assert not JobFolder("job").summary().exact


class Spoiling(Walk):
    def __init__(self, what):
        self.what, self.steps = what, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 33 and self.what == "error":
            raise RuntimeError("the robot fell over")
        spoiled = self.what if self.steps == 33 else None
        return obs + (np.nan if spoiled == "obs" else 0), np.inf if spoiled == "reward" else reward, *rest


class NanLoss(Linear):
    steps = 0

    def store_transitions(self, batch, info):
        self.steps = info.env_steps

    def train(self):
        return {"value_loss": np.nan if self.steps > 30 else 0.0}


class NanWeights(NanLoss):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bias = tf.Variable(0.0)

    def train(self):
        self.bias.assign(super().train()["value_loss"])


@pytest.mark.parametrize(
    ("what", "agent", "message"),
    [
        ("obs", Linear, "Spoiling (worker 0, env 0) returned a NaN or infinite observation at step 32"),
        ("reward", Linear, "Spoiling (worker 0, env 0) returned a NaN or infinite reward at step 32"),
        ("", NanLoss, "agent: value_loss is NaN or infinite at step 35"),
        ("", NanWeights, "agent: the weights bias are NaN or infinite at step 40"),
        ("error", Linear, 'raise RuntimeError("the robot fell over")'),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_failure_is_named_and_replaces_no_checkpoint(cli, what, agent, message):
    status, _, errors = cli(
        job=small_job(Spoiling, agent, jobdir="job", checkpoint_every=10, env_kwargs={"what": what})
    )
    summary = JobFolder("job").summary()
    assert status == 1 and message in errors and message in Path("job/job.log").read_text()
    assert (summary.status, summary.checkpoints) == ("failed", [10, 20, 30])


def test_a_job_killed_while_tidying_up_is_finished_by_the_same_command():
    small_job().run("job")
    Path("job/checkpoints/.tmp-pruned").mkdir()
    Path("job/job.json").write_text(Path("job/job.json").read_text().replace('"finished"', '"running"'))
    assert small_job().run("job").status == "finished" and not list(Path("job").rglob(".tmp-*"))
