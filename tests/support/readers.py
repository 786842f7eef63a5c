"""Modules that read each other."""

import runpy
from pathlib import Path

import numpy as np
import tensorflow as tf

import parmod as pm
from tests.support.jobs import small_job


class Clock(pm.ParallelModule):
    """Counts its rounds, in a variable that no worker needs and in plain data."""

    replica_scopes = ()

    def __init__(self, scope):
        super().__init__(scope)
        self.ticks, self.rounds = tf.Variable(0.0, trainable=False), 0

    def store_transitions(self, batch, info):
        self.rounds += 1
        self.ticks.assign_add(1)

    def train(self):
        return {}


class Reader(Clock):
    reads = ("clock",)

    def __init__(self, scope):
        super().__init__(scope)
        self.drawn = 0.0

    @pm.compiled(jit=False)
    def tenfold(self, factor):
        return factor * self.modules["clock"].ticks

    def train(self):
        clock = self.modules["clock"]
        self.drawn += clock.rng.random()
        return {"ticks": self.tenfold(np.float32(10)), "rounds": clock.rounds, "drawn": self.drawn}


def mbpo_job(**settings):
    script = runpy.run_path(str(Path(__file__).parents[2] / "jobs/pendulum_mbpo.py"))
    model = pm.module("forward_model", hidden=[8], ensemble=2, batch_size=16, updates_per_round=2)
    return small_job("Pendulum-v1", script["MBPO"], {"model": model}, **{"horizon": 2} | settings)
