"""Kills a job again and again, and compares the end with an unbroken run's."""

import json
import random
import time
from pathlib import Path

import gymnasium as gym
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.forking import exit_status, start, wait_until
from tests.support.jobs import metrics


def normalised_pendulum():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")))


def logged_steps(folder):
    path = Path(folder, "metrics.jsonl")
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return json.loads(whole_lines[-1])["env_steps"] if whole_lines else 0


def tensorboard_steps(folder):
    files = sorted(Path(folder, "tensorboard").iterdir())
    return [event.step for file in files for event in EventFileLoader(str(file)).Load() if event.HasField("summary")]


def run_chaos(job, folder, kills, interval, seed=0):
    """`interval` is the steps between checkpoints, a multiple of the round. Returns how many kills hit a save.

    The unbroken run has no cache of graphs, and the killed one starts with an empty one.
    """
    rng, broken, unbroken = random.Random(seed), Path(folder, "broken"), Path(folder, "unbroken")
    job = job.with_settings(steps=interval * (2 * kills + 4), checkpoint_every=interval, log_every=1)
    log, in_save, reached = Path(folder, "output.txt"), 0, []
    cache = Path(folder, "cache").absolute()
    Path(folder).mkdir(parents=True, exist_ok=True)
    assert exit_status(start(job, "--jobdir", unbroken, log=log, cache="off"), 3600) == 0, log.read_text()
    lines = [json.loads(line) for line in (unbroken / "metrics.jsonl").read_text().splitlines()]
    interval_s = (lines[-1]["wall_s"] - lines[len(lines) // 2]["wall_s"]) / (kills + 2)

    def is_saving():
        return any(broken.glob("checkpoints/.tmp-*"))

    for kill in range(kills):
        process = start(job, "--jobdir", broken, log=log, cache=cache)
        past = max([interval, *reached[-1:]])
        wait_until(
            lambda past=past, process=process: logged_steps(broken) > past or not process.is_alive(), pause=0.001
        )
        if kill % 2:
            wait_until(lambda process=process: is_saving() or not process.is_alive(), pause=0.0002)
        time.sleep(rng.uniform(0, 0.003 if kill % 2 else interval_s))
        process.kill()
        assert exit_status(process) == -9, log.read_text()
        in_save += is_saving()
        reached.append(logged_steps(broken))
    assert exit_status(start(job, "--jobdir", broken, log=log, cache=cache), 3600) == 0, log.read_text()

    end, expected = JobFolder(broken).summary(), JobFolder(unbroken).summary()
    assert end.digest == expected.digest and end.exact
    assert metrics(broken) == metrics(unbroken)
    assert tensorboard_steps(broken) == [line["env_steps"] for line in lines]
    # A restart from zero would match too.
    assert all(
        loaded > 0 and steps - loaded <= interval for loaded, steps in zip(end.resumed_from, reached, strict=True)
    )
    assert not list(broken.rglob(".tmp-*"))
    return in_save
