"""The GPUs here are stand-ins: TensorFlow takes their names, and computes on the CPU."""

import dataclasses
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.config import disable_op_determinism

import parmod as pm
from parmod.graphs.calling import DirectCall
from parmod.runtime.config.resolved import resolve
from parmod.runtime.placements.ray_actors import ray_requests
from parmod.utils import devices
from tests.support.jobs import small_job
from tests.support.modules import Linear
from tests.support.teams import mixed_job


@pytest.fixture
def gpus(monkeypatch):
    """Gives the models, which a test may change, and the calls that made TensorFlow deterministic."""
    models, calls = [{"device_name": "Alpha"}, {"device_name": "Beta"}], []
    monkeypatch.setattr(devices, "_gpus", lambda: models)
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", lambda: calls.append(True))
    return models, calls


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"other": "cpu"}),
        ({"device": "GPU"}, {"other": "cpu", "agent": "gpu:0"}),
        ({"agent": {"device": "cuda:1"}, "other.device": "auto"}, {"other": "auto", "agent": "gpu:1"}),
        ({"*.device": "/device:GPU:2"}, {"other": "gpu:2", "agent": "gpu:2"}),
    ],
)
def test_each_module_takes_the_setting(settings, expected):
    job = small_job(others={"other": pm.module(Linear, device="cpu")}).with_settings(**settings)
    assert resolve(job).config.devices == expected


def test_policies_take_it_too():
    resolved = resolve(mixed_job().with_settings(device="cpu"))
    assert resolved.config.devices == dict.fromkeys(resolved.team.scopes, "cpu")


def test_a_modules_own_setting_of_that_name_stays_its_own():
    class Own(Linear):
        Config = dataclasses.make_dataclass("Config", [("device", str, "arm")], frozen=True)

    resolved = resolve(small_job(agent=Own, device="leg"))
    assert (resolved.modules["agent"].config.device, resolved.config.devices) == ("leg", {})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("device=tpu", "agent.device must be auto, cpu, gpu"),
        ("devise=cpu", "Did you mean 'device'"),
        ("devices.agnet=cpu", "Did you mean 'agent'"),
        ("device=gpu:2", "agent asks for gpu:2, but TensorFlow sees 2 GPUs"),
    ],
)
def test_bad_input(cli, gpus, setting, message):
    status, _, errors = cli("--set", setting, job=small_job(jobdir="job"))
    assert status == 2 and message in errors and not Path("job").exists()


def test_a_gpu_that_is_not_there(gpus):
    gpus[0].clear()
    with pytest.raises(pm.UsageError, match=r"sees no GPU\. .*'gpu' extra"):
        small_job(device="gpu").run("job")
    assert small_job().run("job").status == "finished" and not gpus[1]


def test_a_study_is_refused_before_its_first_run(cli, gpus):
    status, _, errors = cli("--vary", "device=cpu,gpu:2", job=small_job(jobdir="study"))
    assert status == 2 and "asks for gpu:2" in errors and not Path("study").exists()


def test_gpus_without_ray_is_not_passed_over(caplog):
    small_job(gpus={"agent": 1}).run("job")
    assert "gpus is a request to Ray" in caplog.text


def test_a_module_learns_on_its_device_and_acts_on_the_cpu(gpus):
    seen = set()

    class Looking(Linear):
        def act(self, obs, ctx):
            seen.add(("act", context.context().device_name[-5:]))
            return super().act(obs, ctx)

        def train(self):
            seen.add((self._scope, context.context().device_name[-5:]))

    others = {"second": pm.module(Looking, device="gpu:1"), "third": pm.module(Looking, device="cpu")}
    small_job(agent=Looking, others=others, eval_every=50).run("job")
    assert seen == {("act", "CPU:0"), ("agent", "GPU:0"), ("second", "GPU:1"), ("third", "CPU:0")} and gpus[1]
    manifest = json.loads(max(Path("job/checkpoints").glob("*/manifest.json")).read_text())
    assert manifest["machine"]["gpu"] == "Alpha for agent, Beta for second"


def test_a_resume_is_exact_on_the_same_model_of_gpu_alone(gpus, caplog):
    small_job(device="gpu").run("job", steps=20)
    gpus[0].reverse()
    assert small_job(device="gpu:1").run("job", steps=40).exact
    assert not small_job(device="cpu").run("job", steps=60).exact
    assert "gpu was Alpha for agent and is none" in caplog.text


def test_a_job_without_determinism_is_not_exact(gpus, monkeypatch):
    monkeypatch.setenv("TF_DETERMINISTIC_OPS", "0")
    assert not small_job().run("gpu").exact and small_job(device="cpu").run("cpu").exact and not gpus[1]


def test_max_pooling_learns_under_determinism():
    class Pooling:
        @pm.compiled
        def gradient(self, image):
            with tf.GradientTape() as tape:
                tape.watch(image)
                highest = tf.nn.max_pool2d(image, 2, 2, "VALID")
            return tape.gradient(highest, image)

    tf.config.experimental.enable_op_determinism()
    try:
        assert Pooling().gradient(np.float32([1, 4, 2, 3]).reshape(1, 2, 2, 1)).ravel().tolist() == [0, 1, 0, 0]
    finally:
        disable_op_determinism()


@pytest.mark.parametrize(("device", "calls"), [("cpu", 3), ("gpu:0", 1)])
def test_convolutions_go_into_the_compiled_loop_on_a_gpu(monkeypatch, device, calls):
    class Convolving:
        layer = keras.layers.Conv2D(1, 1)
        layer.build((1, 2, 2, 1))

        @pm.compiled(loop=True)
        def step(self, images):
            return tf.reduce_sum(self.layer(images))

    made, call = [], DirectCall.__call__
    monkeypatch.setattr(devices, "of_function", lambda concrete: device)
    monkeypatch.setattr(DirectCall, "__call__", lambda *arguments: made.append(1) or call(*arguments))
    assert Convolving().step(np.zeros((3, 1, 2, 2, 1), np.float32)).tolist() == [0, 0, 0] and len(made) == calls


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, 0),
        ({"device": "gpu"}, 1),
        ({"device": "gpu", "gpus.agent": 0.5}, 0.5),
        ({"device": "gpu:1"}, "Ray chooses"),
        ({"device": "cpu", "gpus.agent": 1}, "but agent.device is cpu"),
    ],
)
def test_what_a_module_asks_of_ray(settings, outcome):
    resolved = resolve(small_job(**settings))
    if isinstance(outcome, str):
        with pytest.raises(pm.UsageError, match=outcome):
            ray_requests(resolved)
    else:
        assert [own["num_gpus"] for own in ray_requests(resolved).values()] == [outcome, 0]
