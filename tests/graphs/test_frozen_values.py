"""A Python value that a traced method reads acts when it changes, or is refused."""

import abc
import copy
import dataclasses
import importlib
import pickle
import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.graphs.attribute_reads import settings_read
from parmod.modules.networks import MLP, learnable
from parmod.testing import check
from tests.support.envs import Walk
from tests.support.jobs import assert_resumes_exactly, metrics, small_job
from tests.support.leniency import mark_as_lenient
from tests.support.modules import Linear, recorder
from tests.support.open_agents import tiny_job

ONE = np.ones(1, np.float32)
SCALE = 1.0
traced = pm.compiled(jit=False)


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    unread: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Part(tf.Module):
    default = 1.0

    def __init__(self):
        self.scale = 1.0

    def __call__(self):
        return self.scale * self.default


class Holder(abc.ABC):  # noqa: B024 (it has a metaclass, and a base with slots)
    inherited = 1.0

    def __init__(self, read):
        self.read, self.traces = read, []
        self.number, self.array, self.tensor, self.table = 1.0, np.ones(1, np.float32), tf.ones(1), {"a": [1.0]}
        self.part, self.parts, self.space, self.slotted = Part(), [Part()], SimpleNamespace(scale=1.0), Slotted()
        self.config, self.rng, self.unread = Settings(), np.random.default_rng(0), 0

    @property
    def doubled(self):
        return 2 * self.number

    def plain(self, x):
        self.traces.append(1)
        return x * self.read(self)

    run, run_fast = traced(plain), pm.fast(plain)


def set_to(name, value):
    return lambda holder: setattr(holder, name, value)


CHANGES = {
    "number": (lambda self: self.number, set_to("number", 3.0)),
    "property": (lambda self: self.doubled / 2, set_to("number", 3.0)),
    "threshold": (lambda self: 3.0 if self.number > 5 else 1.0, set_to("number", 6.0)),
    "class default": (lambda self: self.inherited, set_to("inherited", 3.0)),
    "missing": (lambda self: getattr(self, "late", 1.0), set_to("late", 3.0)),
    "array in place": (lambda self: self.array, lambda holder: holder.array.fill(3)),
    "tensor": (lambda self: self.tensor, lambda holder: setattr(holder, "tensor", tf.fill([1], 3.0))),
    "container": (lambda self: self.table["a"][-1], lambda holder: holder.table["a"].append(3.0)),
    "part": (lambda self: self.part(), lambda holder: setattr(holder.part, "scale", 3.0)),
    "a part's default": (lambda self: self.part(), lambda holder: setattr(holder.part, "default", 3.0)),
    "listed part": (lambda self: self.parts[0](), lambda holder: setattr(holder.parts[0], "scale", 3.0)),
    "namespace": (lambda self: self.space.scale, lambda holder: setattr(holder.space, "scale", 3.0)),
    "slots": (lambda self: self.slotted.scale, lambda holder: setattr(holder.slotted, "scale", 3.0)),
    "config": (lambda self: self.config.scale, set_to("config", Settings(scale=3.0))),
    "global": (lambda self: SCALE, lambda holder: globals().update(SCALE=3.0)),
    "class": (lambda self: Holder.inherited, lambda holder: setattr(Holder, "inherited", 3.0)),
}


@pytest.mark.parametrize(("read", "change"), CHANGES.values(), ids=CHANGES)
def test_a_changed_value_acts(read, change, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0), monkeypatch.setattr(Holder, "inherited", 1.0)
    holder = Holder(read)
    assert holder.run(ONE) == holder.run(ONE) == 1
    change(holder)
    assert holder.run(ONE) == holder.run(ONE) == 3 and len(holder.traces) == 2


def test_a_fast_method_follows_a_closure():
    scale = 1.0
    holder = Holder(lambda self: scale)
    assert holder.run_fast(ONE) == 1
    scale = 3.0
    assert holder.run_fast(ONE) == 3


def test_what_was_not_read_or_is_equal_brings_no_trace():
    holder = Holder(lambda self: self.config.scale * self.array * self.part())
    for step in range(3):
        holder.part.unread = step
        holder.unread, holder.config, holder.array = step, Settings(unread=step), np.ones(1, np.float32)
        holder.run(ONE)
    assert len(holder.traces) == 1
    holder.array.fill(2)
    assert holder.run(ONE) == 2


def test_a_scheduled_setting_enters_as_a_tensor_also_through_a_parts_config():
    holder = Holder(lambda self: self.config.scale * self.part.config.scale)
    holder._parsed_schedules, holder.part.config = {"scale": None}, holder.config
    for scale in (2.0, 3.0):
        holder.config = Settings(scale)
        assert holder.run(ONE) == scale**2
    assert len(holder.traces) == 1


def test_what_a_method_assigns_before_it_reads_brings_no_trace():
    class Moded(Holder):
        @traced
        def scaled(self, x, mode):
            self.mode = mode
            return self.plain(x)

    holder = Moded(lambda self: len(self.mode))
    assert [holder.scaled(ONE, mode).item() for mode in ["a", "bb"] * 3] == [1, 2] * 3 and len(holder.traces) == 2


def test_frequent_tracing_is_reported_once(caplog):
    holder = Holder(lambda self: self.part())
    for holder.part.scale in range(6):
        assert holder.run(ONE) == holder.part.scale
    assert caplog.text.count("Holder.plain is traced again whenever self.part.scale changes") == 1


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda self: np.random.rand(), "draws from np.random"),
        (lambda self: random.random(), "draws from random"),
        (lambda self: self.rng.random(), "draws from self.rng"),
        (lambda self: RNG.random(), "draws from RNG"),
        (lambda self: setattr(self, "number", self.number + 1) or 1.0, "changes self.number while it is traced"),
    ],
)
def test_what_would_happen_only_once_is_refused_at_each_call(read, message):
    holder = Holder(read)
    for _ in range(2):
        with pytest.raises(pm.UsageError, match=message):
            holder.run(ONE)


RNG = np.random.default_rng(0)


class Learning(pm.ParallelModule):
    def __init__(self, net):
        super().__init__("learning")
        self.net = net
        net(ONE[None])
        self.adam = pm.Adam(learnable(net))

    @traced
    def step(self):
        with tf.GradientTape() as tape:
            output = tf.reduce_sum(self.net(tf.ones((1, 1))))
        self.adam.minimize(tape, output, 0.5)
        return output


def test_trainable_of_a_tf_module_acts():
    module, outputs = Learning(MLP(1, [], 1)), []
    for module.net.trainable in (True, False, True, True):
        outputs.append(module.step())
    assert np.sign(np.diff(outputs)).tolist() == [-1, 0, -1]


@pytest.mark.parametrize(("index", "name", "value"), [(0, "trainable", False), (1, "negative_slope", 0.5)])
def test_a_change_to_a_keras_layer_is_refused_since_no_checkpoint_holds_it(index, name, value):
    module = Learning(keras.Sequential([keras.layers.Dense(1), keras.layers.LeakyReLU()]))
    module.step(), module.net(ONE[None], training=True), module.step()
    setattr(module.net.layers[index], name, value)
    with pytest.raises(pm.UsageError, match=rf"{name}.* was changed after Learning\.step had been traced"):
        module.step()


def test_classes_stay_as_they_are():
    subclasses = []

    class Registered(Holder):
        def __init_subclass__(cls):
            subclasses.append(cls)

    def read(self):
        assert self.__class__ is Registered and dict(vars(Registered)) == members
        assert type(self.part) is Part and pickle.loads(pickle.dumps(self.space)).scale == 1
        assert self.config == Settings() == pickle.loads(pickle.dumps(self.config))
        raise KeyError("mine")

    holder, members = Registered(read), dict(vars(Registered))
    with pytest.raises(KeyError, match=r"^'mine'$"):
        holder.run(ONE)
    assert not subclasses and (type(holder), type(holder.config)) == (Registered, Settings)
    assert {type(name) for name in vars(holder.part)} == {str}


def test_settings_are_recorded_on_a_config_and_its_copies_alone():
    config = Settings(2.0, 3.0)
    with settings_read(config) as read:
        duplicate = copy.copy(config)
        assert duplicate.scale + Settings().unread + object.__getattribute__(config, "unread") == 6
    assert read == {"scale": 2.0} and type(duplicate) is Settings


def test_a_branch_on_a_tensor_gets_autograph():
    @traced
    def magnitude(x):
        return x if x > 0 else -x

    assert [magnitude(x) for x in (-2.0, 3.0)] == [2, 3]


def test_a_loop_over_a_tensor_gets_autograph_and_other_code_does_not():
    statuses = []

    @traced
    def power(x, n):
        statuses.append(tf.__internal__.autograph.control_status_ctx().status.name)
        for _ in range(3 if n is None else n):
            x *= 2
        return x

    assert power(ONE, None) == 8 and statuses == ["DISABLED"]
    assert power(ONE, 4) == 16


class Fading(Linear):
    """Its weight drops once, and a fast method, a compiled one and a plain tf.function each show it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weight, self.rounds = 2.0, 0
        self.plain(tf.ones(()))

    @pm.fast
    def acting(self, obs):
        return 0 * obs[:, 0] + self.weight

    @tf.function
    def plain(self, x):
        if x > 0:
            x *= self.weight
        return x

    @traced
    def nested(self):
        return self.plain(tf.ones(()))

    def act(self, obs, ctx):
        return super().act(obs, ctx) | {"weight": self.acting(obs)}

    def train(self):
        shown = {"plain": float(self.plain(tf.ones(()))), "nested": self.nested()}
        self.rounds += 1
        self.weights += shown["plain"] + shown["nested"]
        self.weight = 2.0 if self.rounds < 2 else 0.5
        return shown


def test_in_a_job_a_changed_value_acts_on_learner_and_replica_and_resumes_exactly():
    seen = []
    assert_resumes_exactly(small_job(agent=Fading, others={"log": recorder(seen)}, log_every=1), [10], 20)
    assert [batch["weight"][0, 0] for batch, _ in seen] == [2, 2, 0.5, 0.5] * 2
    for name in ("agent/plain", "agent/nested"):
        assert [line[name] for line in metrics("unbroken")] == [2, 2, 0.5, 0.5]


class Noisy(Linear):
    @pm.fast
    def jitter(self, obs):
        return obs + np.random.rand()

    def act(self, obs, ctx):
        return super().act(self.jitter(obs) if ctx.env_steps >= 10 else obs, ctx)


def test_a_replicas_draw_is_refused_unless_the_job_began_when_it_only_brought_a_warning(caplog):
    job = small_job(agent=Noisy, eval_every=0)
    job.run("job", steps=10)
    with pytest.raises(pm.UsageError, match=r"Noisy\.jitter draws from np\.random"):
        job.run("job", steps=20)
    mark_as_lenient("job")
    assert job.run("job", steps=20).env_steps == 20 and "Noisy.jitter draws from np.random" in caplog.text
    [finding] = check(Noisy, Walk, probes=False)
    assert finding.check == "constant"


def test_a_scheduled_setting_in_a_plain_tf_function_is_refused():
    class Reader(pm.lookup("module", "ppo")):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.clipped = tf.function(lambda: tf.constant(1 - self.config.clip))

        def train(self):
            return {"clipped": self.clipped()}

    with pytest.raises(pm.UsageError, match="reads the setting clip, which has a schedule"):
        small_job(agent=Reader, schedules={"clip": "linear:0.1"}, steps=10).run("job")


@pytest.mark.without_xla
def test_a_job_that_freezes_a_network_and_changes_a_setting_midway_resumes_exactly():
    class Changing:
        def train(self):
            metrics = super().train()
            if not hasattr(self.critic, "trainable"):  # once, so a resumed job has it from the checkpoint
                self.critic.trainable, self.config = False, dataclasses.replace(self.config, value_weight=0.0)
            return metrics | {"critic": self.critic.layers[0].kernel.numpy().sum()}

    assert_resumes_exactly(tiny_job("ppo", Changing, log_every=1), [20], 60)
    assert len({line["agent/critic"] for line in metrics("unbroken")}) == 1


@pytest.mark.parametrize("form", ["from {0} import scaled", "import {0}\nscaled = lambda x: {0}.scaled(x)"])
def test_a_global_of_a_helper_in_another_file_acts(form, tmp_path, monkeypatch):
    helper, caller = f"helper_{len(form)}", f"caller_{len(form)}"
    (tmp_path / f"{helper}.py").write_text("SCALE = 2.0\ndef scaled(x):\n    return SCALE * x\n")
    (tmp_path / f"{caller}.py").write_text(form.format(helper) + "\ndef call(x):\n    return scaled(x)\n")
    monkeypatch.syspath_prepend(tmp_path)
    call = traced(importlib.import_module(caller).call)
    assert call(ONE) == 2
    importlib.import_module(helper).SCALE = 3.0
    assert call(ONE) == 3
