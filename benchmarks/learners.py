"""What several learners gain and cost. Needs an idle machine, and `links` needs root.

python -m benchmarks.learners [update] [large_update] [memory] [links] [predictions]
"""

import contextlib
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

import parmod as pm
from benchmarks.network import Network
from parmod.system.machine import usable_cores

PONG = pm.Job("ALE/Pong-v5", {"agent": "ppo"})
CARTPOLE = pm.Job("CartPole-v1", {"agent": "ppo"})
SECONDS_PER_BYTE = 5e-9  # of a gradient, on each learner: what `update` finds beyond half of one learner's time


@contextlib.contextmanager
def opened(job, **settings):
    """Its trainer, after the rounds that compile."""
    from parmod.runtime.loop.session import Session, StartOptions

    with tempfile.TemporaryDirectory() as folder:
        defaults = {"jobdir": folder, "steps": 10**9, "threads": 1, "eval_every": 0, "checkpoint_minutes": 0}
        session = Session(job.with_settings(**defaults | settings), StartOptions())
        try:
            session.open()
            for _ in range(2):
                session.trainer.advance()
            yield session.trainer
        finally:
            session.close()


def timed_round(trainer):
    """The seconds from the driver's call of the learners to their reply, and those of the whole round."""
    began, before = time.perf_counter(), trainer._stopwatch.seconds["learning"]
    trainer.advance()
    return trainer._stopwatch.seconds["learning"] - before, time.perf_counter() - began


def serve_rounds(pipe, settings):
    with opened(PONG, **settings) as trainer:
        pipe.send(None)
        while pipe.recv():
            pipe.send(timed_round(trainer))


def update(rounds=15, **shared):
    """Each job has a process, since that fixes the threads. Their rounds alternate, so all see the same machine."""
    cases = {
        "1 learner of 1 thread": {},
        "1 learner of 1 thread, 2 shards": {"shards": 2},
        "1 learner of 2 threads": {"threads": 2},
        "2 learners of 1 thread": {"shards": 2, "learners": 2, "placement": "process"},
    }
    context, pipes = multiprocessing.get_context("spawn"), []
    for settings in cases.values():
        ours, theirs = context.Pipe()
        context.Process(target=serve_rounds, args=(theirs, settings | shared)).start()
        pipes.append(ours)

    def round_of(*chosen):
        for pipe in chosen:
            pipe.send(True)
        return max(pipe.recv() for pipe in chosen)

    for pipe in pipes:
        pipe.recv()
    times = np.array([[*map(round_of, pipes), round_of(*pipes[:2])] for _ in range(rounds)])
    for pipe in pipes:
        pipe.send(False)
    *updates, side_by_side = times[..., 0].T
    for name, seconds, whole in zip(cases, updates, times[..., 1].T, strict=False):
        gain = described(seconds / updates[-1])
        print(f"{name}: update {np.median(seconds):.2f} s, round {np.median(whole):.2f} s; 2 learners are {gain}")
    print("The first two jobs at once, against in turn:", described((updates[0] + updates[1]) / side_by_side))


def large_update():
    """With a quarter of the exchanges."""
    update(7, batch_size=1024)


def described(ratios):
    return "{1:.2f}x as fast (quartiles {0:.2f} and {2:.2f})".format(*statistics.quantiles(ratios))


def peak_megabytes(host):
    with open(f"/proc/{host._process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


def memory():
    for learners in (2, 4, 8):
        with opened(PONG, shards=8, learners=learners, placement="process") as trainer:
            for _ in range(2):
                trainer.advance()
            first, others = trainer.hosts.learners["agent"], trainer.hosts._assistants
            print(
                f"{learners} learners: at its peak the first has {peak_megabytes(first):.0f} MB resident, "
                f"and the largest other {max(map(peak_megabytes, others)):.0f} MB"
            )


class Work(NamedTuple):
    """A round's update. Sizes are in bytes."""

    seconds: float  # on one learner
    steps: int
    gradient: float
    minibatch: float
    rollout: float

    def predicted(self, learners, bits_per_second, delay, cores=math.inf):
        """The manual's model."""
        others = (learners - 1) / learners
        transfers = self.steps * others * (4 * self.gradient + self.minibatch) + self.rollout + self.gradient
        per_step = 2 * (learners + 1) * delay + SECONDS_PER_BYTE * self.gradient
        return self.seconds / min(learners, cores) + 8 * transfers / bits_per_second + self.steps * per_step


def pong_work(seconds):
    return Work(seconds, 16, 6.75e6, 256 * 84 * 84 * 4, 2 * 1024 * 84 * 84 * 4)


def cartpole_work(seconds):
    return Work(seconds, 16, 36.6e3, 256 * 32, 512 * 50)


def measure_on_the_head(name, learners, address):
    """Runs on the head. For each line of input it times some rounds."""
    settings = {"shards": learners, "learners": learners, "cpus": {"agent": 2}}
    with opened(
        {"Pong": PONG, "CartPole": CARTPOLE}[name], placement="ray", ray_address=address, **settings
    ) as trainer:
        print("[]", flush=True)
        for _ in sys.stdin:
            print(json.dumps([timed_round(trainer)[0] for _ in range(5)]), flush=True)


LINKS = [
    ("Pong", PONG, pong_work, 2, [(1e9, 0.0005), (1e9, 0.005), (2.5e8, 0.0005)]),
    ("Pong", PONG, pong_work, 4, [(2.5e8, 0.0005)]),
    ("CartPole", CARTPOLE, cartpole_work, 2, [(1e9, 0.005), (1e9, 0.02)]),
    ("CartPole", CARTPOLE, cartpole_work, 4, [(1e9, 0.005), (1e9, 0.02)]),
]


def links():
    """The machines share this one's cores, which the prediction allows for."""
    for name, job, work_of, learners, conditions in LINKS:
        with opened(job) as trainer:
            work = work_of(statistics.median(timed_round(trainer)[0] for _ in range(5)))
        with Network(learners) as network:
            address = network.start_ray(cpus=3)
            code = f"import benchmarks.learners as b; b.measure_on_the_head({name!r}, {learners}, {address!r})"
            driver = network.head.start(sys.executable, "-c", code, is_piped=True)
            replies = (json.loads(line) for line in driver.stdout if line.startswith("["))
            next(replies)
            for network.bits_per_second, network.delay in conditions:
                print(file=driver.stdin, flush=True)
                link = network.bits_per_second, network.delay
                print(
                    f"{name} ({work.seconds:.3f} s alone), {learners} learners, {link[0] / 1e9:g} Gbit/s, "
                    f"{link[1] * 1000:g} ms: {statistics.median(next(replies)):.2f} s, and "
                    f"{work.predicted(learners, *link, usable_cores()):.2f} s predicted"
                )


def predictions(seconds=4.0):
    usual = pong_work(seconds)
    for name, work in (("256", usual), ("1,024", usual._replace(steps=4, minibatch=4 * usual.minibatch))):
        for gigabits, delay in ((1, 0.0002), (10, 0.0001), (100, 0.00002)):
            gains = [f"{seconds / work.predicted(count, gigabits * 1e9, delay):.1f}x" for count in (2, 8, 32)]
            print(f"batch_size {name}, {gigabits} Gbit/s, {delay * 1000:g} ms: on 2, 8 and 32 machines", *gains)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (update, large_update, memory, links, predictions)}
    for part in sys.argv[1:] or parts:
        parts[part]()
