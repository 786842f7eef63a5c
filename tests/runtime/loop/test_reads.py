"""`reads`: a module uses the others as they were at the end of the round before."""

import copy
import json
import random

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod import testing
from tests.support.envs import AnySpaces
from tests.support.jobs import assert_resumes_exactly, metrics, small_job
from tests.support.modules import Linear
from tests.support.open_agents import TINY, steered_walk
from tests.support.readers import Clock, Reader, mbpo_job

ROUNDS = {"rollout_steps": 5, "steps": 20, "log_every": 1, "eval_every": 0, "tensorboard": False}

SHAPES = {"obs": (3,), "next_obs": (3,), "action": (1,), "reward": (), "discount": ()}  # of a step of Pendulum


def job_of(**modules):
    return small_job(others=modules, **ROUNDS)


def logged(folder, name):
    return [line[name] for line in metrics(folder)]


@pytest.mark.parametrize("order", [("clock", "reader"), ("reader", "clock")])
def test_a_reader_sees_all_of_the_round_before_in_any_order(order):
    job_of(**{scope: {"clock": Clock, "reader": Reader}[scope] for scope in order}).run("job")
    assert logged("job", "reader/ticks") == [0, 10, 20, 30] and logged("job", "reader/rounds") == [0, 1, 2, 3]
    assert len(set(np.diff(logged("job", "reader/drawn")))) == 3


def test_a_copy_of_a_replicas_weights_stays_as_it_was():
    class Counting(pm.ParallelModule):
        def __init__(self, scope):
            super().__init__(scope)
            self.counts = tf.Variable(np.zeros(32, np.float32))

        def store_transitions(self, batch, info):
            self.counts.assign_add(np.ones(32, np.float32))

        def train(self):
            return {}

    class Keeping(Counting):
        reads = ("counting",)

        def store_transitions(self, batch, info):
            if info.round == 2:
                self.counts.assign(self.modules["counting"].counts)

        def train(self):
            return {"kept": self.counts.numpy()[0]}

    small_job(others={"counting": Counting, "keeping": Keeping}, steps=20, log_every=1).run("job")
    assert [line["keeping/kept"] for line in metrics("job")] == [0, 1, 1, 1]


def test_a_reader_resumes_exactly():
    assert_resumes_exactly(job_of(clock=Clock, reader=Reader), [5, 10], 20)


def test_all_of_a_replicas_generators_resume_exactly():
    class Noisy(Clock):
        def __init__(self, scope):
            super().__init__(scope)
            self.dropout, self.generator = keras.layers.Dropout(0.5), tf.random.Generator.from_seed(0)
            self.others = np.random.RandomState(0), random.Random(0)
            self.dropout(tf.ones(1))

    class Drawing(Reader):
        def train(self):
            noisy = self.modules["clock"]
            self.drawn += float(
                tf.reduce_sum(noisy.dropout(tf.range(99.0), training=True)) + noisy.generator.normal(())
            )
            self.drawn += sum(other.random() for other in noisy.others)

    assert_resumes_exactly(job_of(clock=Noisy, reader=Drawing), [10], 20)


def test_a_dataset_is_not_stored_by_replicas_that_have_no_weights_yet():
    class Relabelling(pm.lookup("module", "dqn")):
        reads = ("clock",)

        def store_transitions(self, batch, info):
            super().store_transitions(batch | {"reward": batch["reward"] + self.modules["clock"].rounds}, info)

    steps = {"observations": np.ones((4, 4)), "next_observations": np.ones((4, 4)), "actions": np.arange(4) % 2}
    np.savez("data.npz", **steps, rewards=np.ones(4), terminals=np.ones(4, bool), timeouts=np.zeros(4, bool))
    with pytest.raises(pm.UsageError, match="before the others have weights"):
        small_job("CartPole-v1", Relabelling, {"clock": Clock}, dataset="data.npz", hidden=[4]).run("job")


def test_modules_may_read_each_other_and_through_each_other():
    class Back(Reader):
        reads = ("rea*",)

        def train(self):
            reader = self.modules["reader"]
            return {"sum": reader.drawn + reader.modules["clock"].rounds}

    job_of(clock=Back, reader=Reader).run("job")
    assert logged("job", "clock/sum") == [0, *np.add(logged("job", "reader/drawn")[:3], [1, 2, 3])]


def test_plain_data_of_a_replica_is_not_frozen_into_a_compiled_method():
    class Baking(Reader):
        @pm.compiled(jit=False)
        def tenfold(self, factor):
            return factor * self.modules["clock"].rounds

    job_of(clock=Clock, reader=Baking).run("job", steps=10)
    assert logged("job", "reader/ticks") == [0, 10]


def test_a_replica_may_be_kept_as_an_attribute_and_stays_the_others():
    class Keeping(Reader):
        def __init__(self, scope):
            super().__init__(scope)
            self.clock = self.modules["clock"]

        def train(self):
            return {"ticks": self.clock.ticks.numpy()}

    job = job_of(clock=Clock, reader=Keeping)
    assert "clock" not in str(list(pm.load(job.run("job"), job=job, scope="reader").get_params()[1]))
    assert logged("job", "reader/ticks") == [0, 1, 2, 3]


class Training(Reader):
    def train(self):
        self.modules["clock"].ticks.assign_add(1)


class Holding(Reader):
    def __init__(self, scope):
        super().__init__(scope)
        self.borrowed = self.modules["clock"].ticks


class Mistyping(Reader):
    def train(self):
        return self.modules["clok"]


class Eager(Reader):
    reads = ("reader",)

    def __init__(self, scope):
        super().__init__(scope)
        self.start = self.modules["reader"].rounds


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ({"reader": Reader}, "reader reads 'clock', and the job has no such module"),
        ({"clock": Clock, "reader": type("Text", (Reader,), {"reads": "clock"})}, r"write \('clock',\)"),
        ({"clock": Clock, "reader": lambda scope: Reader(scope)}, "Give pm.module the class"),
        ({"clock": Clock, "reader": Training}, "has changed the weights of self.modules"),
        ({"clock": Clock, "reader": Holding}, "borrowed holds weights of clock"),
        ({"clock": Clock, "reader": Mistyping}, "Did you mean 'clock'"),
        ({"clock": Eager, "reader": Reader}, "cannot do so in __init__"),
    ],
)
def test_mistakes_are_named(modules, cause):
    with pytest.raises(pm.UsageError, match=cause):
        job_of(**modules).run("job")


def test_a_module_that_reads_nothing_may_have_modules_of_its_own():
    module = Clock("clock")
    assert not hasattr(module, "modules")
    module.modules = [tf.Variable(2.0)]
    assert module.get_params("modules")[1] == {"modules/0": 2}


class Following(pm.Agent):
    """Its action is a tenth of the clock's ticks."""

    reads = ("clock",)
    store_transitions = train = lambda *_: None

    def policy(self, obs, noise, mask):
        return {"action": 0 * obs[:, :1] + self.modules["clock"].ticks / 10}


@pytest.mark.slow
def test_a_policy_that_reads_acts_loads_and_exports_with_the_others_weights(cli):
    pm.register_module("clock", Clock)
    pm.register_module("following", Following)
    pm.register_env("Any", lambda: AnySpaces(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))))
    sizes = "--rollout-steps", 5, "--steps", 20, "--eval-every", 0
    assert cli("train", "following", "Any", "--module", "clock=clock", "--jobdir", "job", *sizes)[0] == 0
    agent, obs = pm.load("job"), np.zeros((1, 2), np.float32)
    assert copy.deepcopy(agent).predict(obs) == pytest.approx(0.4) == agent.predict(obs)
    assert cli("export", "job", "--format", "onnx", "--episodes", 0)[0] == 0
    assert onnxruntime.InferenceSession("job/export/policy.onnx").run(None, {"obs": obs})[0] == pytest.approx(0.4)
    assert cli("resume", "job", "--steps", 25)[0] == 0 and pm.load("job", scope="clock").rounds == 5
    with pytest.raises(pm.UsageError, match="Did you mean 'clock'"):
        pm.load("job", scope="clok")


def test_a_module_loads_without_the_agents_class():
    pm.register_module("clock", Clock)
    job_of(clock="clock").run("job")
    assert pm.load("job", scope="clock").rounds == 4


def test_a_script_opens_the_job_to_which_a_flag_added_a_module(cli):
    pm.register_module("clock", Clock)
    job = job_of(reader=Reader)
    status, _, errors = cli("train", "--jobdir", "job", job=job)
    assert status == 2 and "Add it with --module clock=NAME" in errors
    assert cli("train", "--jobdir", "job", "--module", "clock=clock", job=job)[0] == 0
    assert json.loads(cli("eval", "job", "--json", "--episodes", 1, job=job)[1])["env_steps"] == 20
    for flag, cause in [("reader=clock", "has a module reader already"), ("clock", "takes KEY=VALUE")]:
        assert cause in cli("train", "--module", flag, job=job)[2]


class Marking(Clock):
    def annotate(self, batch):
        return {"mark": batch["reward"] * 0}


class NeedingMarks(Linear):
    def store_transitions(self, batch, info):
        super().store_transitions(batch | {"reward": batch["reward"] + batch["mark"]}, info)


@pytest.mark.slow
def test_check_runs_a_jobs_modules_together(cli):
    status, output, _ = cli("check", job=small_job(agent=NeedingMarks, others={"clock": Marking, "reader": Reader}))
    assert status == 0 and "The 3 modules pass" in output and "KeyError('mark')" in output, output
    assert testing.check(Reader, steered_walk, beside={"clock": Clock}) == []


@pytest.mark.slow
@pytest.mark.without_xla
def test_mbpo_replaces_rows_with_steps_of_the_model_and_resumes_exactly():
    job = mbpo_job(**TINY, warmup_steps=0, updates_per_round=2, horizon=1, real_share=0.25)
    assert_resumes_exactly(job, [20], 60)
    agent = pm.load("unbroken", job=job)
    real = {name: np.full((1, 8, *shape), 0.5, np.float32) for name, shape in SHAPES.items()}
    draws = {
        "noise": np.zeros((1, 1, 8, 1), np.float32),
        "seeds": np.array([[[1, 2]]]),
        "length": np.arange(8)[None] % 2,
    }
    mixed = agent.imagine(draws | {"real": real})
    action = agent.predict(real["obs"][0])
    step = pm.load("unbroken", job=job, scope="model").sample(real["obs"][0], action, (1, 2))
    for name, column in {"action": action, "next_obs": step["next_obs"], "reward": step["reward"]}.items():
        np.testing.assert_allclose(mixed[name][0, 1::2], column[1::2], rtol=1e-4, atol=1e-5)
        assert (mixed[name][0, ::2] == 0.5).all()
