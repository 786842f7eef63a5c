import json
from pathlib import Path

import pytest

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.resolved import resolve
from parmod.utils import archive
from parmod.utils.schedules import ramp_lengths
from tests.support.envs import LEDGER_KEYS, Ledger, Walk, ledger_means
from tests.support.modules import Linear


def small_job(env=Walk, agent=Linear, others=None, **settings):
    return pm.Job(env, {"agent": agent} | (others or {}), **settings)


def metrics(folder):
    """The lines of metrics.jsonl, without their times."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "wall_s"} for line in lines]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def gradient_steps(folder, env_steps):
    """Each optimizer's count of steps, in the checkpoint at `env_steps`."""
    [checkpoint] = [
        one for one in JobFolder(folder).checkpoints.newest_first() if one.manifest["env_steps"] == env_steps
    ]
    states = {
        path.stem: archive.read(path)["state"] for path in checkpoint.folder.glob("[!_]*.npz") if "." not in path.stem
    }
    return {
        f"{scope}/{path}": int(value)
        for scope, state in states.items()
        for path, value in state.items()
        if path.endswith(("/iterations", "/iteration"))
    }


def assert_updates_on_both_sides(before, after):
    """Or a resume that lost an optimizer's state, or a buffer, would still end with the right digest."""
    assert not after or any(0 < before[path] < after[path] for path in before), f"No update: {before}, then {after}"


def with_ramps_of(job, steps):
    """The job with the ramps that it would have in so many steps, whatever `steps` it is run with."""
    modules = resolve(job.with_settings(steps=steps)).modules
    ramps = [(scope, name) for scope in modules for name in ramp_lengths() if hasattr(modules[scope].config, name)]
    return job.with_settings(**{f"{scope}.{name}": getattr(modules[scope].config, name) for scope, name in ramps})


def assert_resumes_exactly(job, stops, steps):
    job = with_ramps_of(job, steps)
    unbroken = job.run("unbroken", steps=steps)
    for stop in stops:
        job.run("resumed", steps=stop)
    before = gradient_steps("resumed", stops[-1])
    resumed = job.run("resumed", steps=steps)
    assert resumed.exact
    assert resumed.resumed_from == list(stops)
    assert resumed.digest == unbroken.digest
    assert resumed.env_steps > stops[-1]
    assert_updates_on_both_sides(before, gradient_steps("resumed", resumed.env_steps))


class Lengths(pm.ParallelModule):
    """Reports how many episodes of each length have ended in the round."""

    def store_transitions(self, batch, info):
        self.episodes = info.episodes  # so they are in the digest

    def train(self):
        return {str(n): sum(episode.length == n for episode in self.episodes) for n in range(3, 13)}


def ledger_job(env=Ledger, **settings):
    job = small_job(env, others={"n": Lengths}, log_info=LEDGER_KEYS, log_every=1, steps=200, **settings)
    return job.with_settings(eval_every=200, eval_episodes=1)


def assert_logs_the_ledger(env=Ledger, stops=(), **settings):
    for steps in [*stops, 200]:
        ledger_job(env, **settings).run("ledger", steps=steps)
    assert_holds_the_ledger("ledger")


def assert_holds_the_ledger(folder):
    """Each round's line must hold the values that follow from the lengths of its episodes."""
    lines = metrics(folder)
    for line in lines:
        lengths = [n for n in range(3, 13) for _ in range(int(line[f"n/{n}"]))]
        assert {key: line[key] for key in line if key.startswith("info/")} == pytest.approx(
            ledger_means(lengths, "info/")
        )
    assert any("info/late" in line for line in lines) and any(
        "info/t" in line and "info/late" not in line for line in lines
    )
    evaluated = {key: value for key, value in lines[-1].items() if key.startswith("eval_info/")}
    assert evaluated == ledger_means([int(lines[-1]["eval_length"])], "eval_info/")
