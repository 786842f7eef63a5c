"""Things that users' modules, envs and settings do, all of which must survive a resume."""

import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.modules.networks import MLP
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.checkpoints.format import FORMAT
from parmod.runtime.trained.trained_job import Trained
from tests.support.envs import Walk
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.modules import Linear, ListBuffer, Replaying, recorder


class OddDefaults(Linear):
    @dataclass(frozen=True)
    class Config:
        lr: float = 0.1
        limit: float = float("inf")
        clip: float = None


class KeepsThings(Linear):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.losses, self.episodes = [], []

    def store_transitions(self, batch, info):
        self.info = info
        self.episodes += info.episodes
        self.losses.append(tf.constant(batch["reward"].sum()))
        self.weights += sum(loss.numpy() for loss in self.losses) + sum(episode.length for episode in self.episodes)


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.adam = MLP(1, (), 1), keras.optimizers.Adam(0.1)


class NestedInKeras(Linear):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.net = Net()

    def train(self):
        kernel = self.net.head.layers[0].kernel
        self.net.adam.apply([kernel**3], [kernel])
        self.weights += kernel.numpy()


class DrawsAnywhere(Linear):
    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.space = spec.action_space

    def act(self, obs, ctx):
        return {"action": [self.space.sample() ^ self.spec.action_space.sample() for _ in obs]}

    def annotate(self, batch):
        return {"reward": batch["reward"] + self.rng.random()}


class CountingBuffer(ReplayBuffer):
    count = 0

    def save(self, stem):
        super().save(stem)
        np.save(stem, self.count)

    def restore(self, stem):
        super().restore(stem)
        self.count = int(np.load(stem + ".npy"))


class OwnBuffers(Linear):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._buffer, self.other = CountingBuffer(20, seed=0), ListBuffer()
        self.other.segments = []

    def store_transitions(self, batch, info):
        self._buffer.add(batch)
        self._buffer.count += 1
        self.weights += self._buffer.count


@pytest.mark.parametrize("agent", [OddDefaults, KeepsThings, NestedInKeras, DrawsAnywhere, OwnBuffers])
def test_resumes_exactly(agent):
    assert_resumes_exactly(small_job(agent=agent, workers=2), [30], 60)


def test_env_kwargs_keep_their_types():
    given, seen = {"goal": (4, (1, 2)), "map": np.eye(2, dtype=np.int8), "pays": {0: 1.0}, "deep": {"a": [(1,)]}}, []
    job = small_job(lambda **kwargs: seen.append(kwargs) or Walk(), env_kwargs=given)
    job.run("job", steps=5), job.run("job", steps=10), pm.load("job", job=job)
    assert {repr(kwargs) for kwargs in seen} == {repr(given)}


def test_a_buffer_made_after_init_is_refused_at_once():
    class Late(Linear):
        def train(self):
            self._buffer = ListBuffer()

    with pytest.raises(pm.UsageError, match="created _buffer after __init__"):
        small_job(agent=Late, steps=10**9).run("job")


def test_unseeded_keras_randomness_is_refused():
    keras.random.normal(())
    with pytest.raises(pm.UsageError, match=r"keras\.random without a seed"):
        pm.compiled(lambda x: x + keras.random.normal(()))(1.0)


def test_init_from_takes_fixed_random_features():
    class Projecting(Linear):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.fixed = [tf.constant(self.rng.random(2)), {"b": self.rng.random(2)}]

    job = small_job(agent=Projecting, steps=5)
    job.run("donor"), job.run("job", seed=1, init_from="donor")
    assert repr(pm.load("job", job=job).fixed) == repr(pm.load("donor", job=job).fixed)


def test_a_file_of_params_may_hold_a_number_that_training_added(tmp_path):
    trained, fresh = pm.ParallelModule("m"), pm.ParallelModule("m")
    trained.last_loss = 0.25
    trained.save_params(tmp_path)
    fresh.load_params(tmp_path)
    assert fresh.last_loss == 0.25 and type(fresh.last_loss) is float


def test_more_workers_keep_the_wrappers_statistics():
    seen = []
    job = small_job(lambda: gym.wrappers.NormalizeObservation(Walk()), Replaying, {"log": recorder(seen)})
    job.run("job", steps=100), job.run("job", steps=110, workers=2, allow_changes=True)
    assert np.abs(seen[-1][0]["obs"][0]).max() > 0.1  # fresh statistics would map a first observation to 0


def test_a_small_machine_can_open_a_job_with_a_large_buffer(monkeypatch):
    small_job("CartPole-v1", "dqn", steps=1, eval_every=0).run("job")
    monkeypatch.setattr("parmod.system.ram.memory_limit", lambda: 1000)
    assert Trained.open("job").agent.config.buffer_size == 200_000


def test_a_slow_last_save_outlasts_the_grace_time():
    class SlowBuffer(ListBuffer):
        def save(self, stem):
            time.sleep(1 if self.items else 0)
            super().save(stem)

    class Saving(Linear):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._buffer = SlowBuffer()

        def train(self):
            self._buffer.items = [1.0]

    summary = small_job(agent=Saving, steps=10**9, grace_seconds=0.5).run("job", max_minutes=0.03)
    assert summary.status == "stopped" and summary.env_steps > 0


def test_a_damaged_format_number_is_damage():
    job = small_job(checkpoint_every=20)
    job.run("job", steps=40)
    path = Path("job/checkpoints/000000000008/manifest.json")
    path.write_text(path.read_text().replace(f'"format": {FORMAT}', f'"format": {FORMAT + 1}'))
    assert job.run("job", steps=60).resumed_from == [20] and JobFolder("job").summary().exact


def test_an_env_that_hangs_in_evaluation_hits_the_time_out():
    class Sleepy(Linear):
        def act(self, obs, ctx):
            time.sleep(60 * ctx.greedy)
            return super().act(obs, ctx)

    with pytest.raises(pm.ParmodError, match="an evaluation step gave no answer within 1 s"):
        small_job(agent=Sleepy, eval_every=10, timeout_seconds=1, max_restarts=0).run("job")


@pytest.mark.parametrize("argv", [["plot"], ["eval"], ["export"], ["--init-from"]])
def test_a_url_where_a_folder_belongs_shows_no_password(cli, argv):
    status, _, errors = cli(*argv, "redis://:hidden@127.0.0.1:1/run", job=small_job(jobdir="job"))
    assert status == 2 and "needs a local folder" in errors and "hidden" not in errors
