"""One tiny job for each agent and variant, trained once for the whole run. The fixture `trained` hands them out."""

import fcntl
import functools
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.envs import Masked
from tests.support.jobs import assert_updates_on_both_sides, gradient_steps, metrics, small_job
from tests.support.open_agents import AGENTS, TINY, steered_walk, tiny_job

MEMORY = {"memory": "gru", "memory_size": 3, "previous_reward": True}
SEQUENCES = {"sequence_length": 5, "burn_in": 2}
_PLANNING = {"latent_size": 4, "simulations": 2, "unroll": 2, "warmup_steps": 0, "updates_per_round": 2}
_PLANNING |= {"consistency_weight": 1, "acting_every": 2, "target_every": 4}
SMALL_PLANNER = {"latent_size": 8, "bins": 11, "horizon": 2, "samples": 8, "elites": 3, "iterations": 2}

JOBS = {name: functools.partial(tiny_job, name) for name in AGENTS} | {
    "crossq": lambda: tiny_job("crossq", renorm_after=9),
    "discrete sac": lambda: tiny_job("sac", env=Masked),
    "ppo with memory": lambda: tiny_job("ppo", **MEMORY),
    "sac with memory": lambda: tiny_job("sac", **MEMORY | SEQUENCES),
    "muzero": lambda: small_job(agent="muzero", **TINY | _PLANNING),
    "tdmpc2": lambda: small_job(steered_walk, "tdmpc2", **TINY | SMALL_PLANNER, warmup_steps=0, updates_per_round=2),
    # The commands need no script for these, since their envs have names.
    "ppo on CartPole": lambda: tiny_job("ppo", env="CartPole-v1"),
    "dqn on CartPole": lambda: tiny_job("dqn", env="CartPole-v1"),
}


@dataclass(frozen=True)
class Run:
    """A finished job that has kept its checkpoints. It stands for its folder, which is only for reading."""

    job: pm.Job
    folder: Path

    def __fspath__(self):
        return str(self.folder)

    __str__ = __fspath__

    @property
    def digest(self):
        return JobFolder(self.folder).summary().digest

    def load(self, **options):
        return pm.load(self.folder, job=self.job, **options)

    def copy(self, to="job", at=math.inf):
        """Returns the job of a copy that a test may change, without the checkpoints after `at` steps."""
        shutil.copytree(self.folder, to)
        for checkpoint in list(JobFolder(to).checkpoints.newest_first()):
            if checkpoint.manifest["env_steps"] > at:
                shutil.rmtree(checkpoint.folder)
        return self.job.with_settings(jobdir=to)

    def assert_resumes_exactly(self, at=40, **settings):
        self.assert_is_matched_by(self.copy("resumed", at).run(**settings), at)

    def assert_is_matched_by(self, folder, at):
        """The job in `folder` has resumed once, at `at` steps, and ended as this one."""
        resumed = JobFolder(folder).summary()
        assert (resumed.exact, resumed.resumed_from, resumed.digest) == (True, [at], self.digest)
        assert metrics(folder) == metrics(self.folder)
        assert_updates_on_both_sides(*(gradient_steps(self.folder, steps) for steps in (at, resumed.env_steps)))


def unbroken_run(job, folder="unbroken", every=20, **options):
    """Runs the job, unless its folder exists, with a checkpoint `every` so many steps."""
    job = job.with_settings(checkpoint_every=every, keep_checkpoints=100)
    if not Path(folder).exists():
        job.run(folder, **options)
    assert JobFolder(folder).summary().status == "finished"
    return Run(job, Path(folder))


class Runs:
    """Trains each job when it is first asked for, with checkpoints at 0, 20, 40 and 60 steps.

    The workers of pytest-xdist share `root`.
    """

    def __init__(self, root):
        self._root, self._files = root, {}

    def __call__(self, name):
        with (self._root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            run = unbroken_run(JOBS[name](), self._root / name)
        self._files[run.folder] = _times(run.folder)
        return run

    def assert_unchanged(self):
        for folder, times in self._files.items():
            assert _times(folder) == times, f"{folder} is shared. Write to a copy."


def _times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
