"""The GPUs here are stand-ins: TensorFlow takes their names, and computes on the CPU."""

import dataclasses
import json
import logging
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled

import parmod as pm
from parmod.graphs.direct_call import DirectCall
from parmod.runtime.config.resolved import resolve
from parmod.runtime.placements import open_placement
from parmod.runtime.placements.base import Placement
from parmod.runtime.placements.ray_actors import ray_requests
from parmod.system import devices
from tests.support.forking import forked_python
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear
from tests.support.teams import mixed_job


@pytest.fixture
def gpus(monkeypatch):
    """Gives the models, which a test may change."""
    models = [{"device_name": "Alpha"}, {"device_name": "Beta"}]
    context.ensure_initialized()
    monkeypatch.setattr(devices, "_gpus", lambda: models)
    yield models
    tf.config.experimental.enable_tensor_float_32_execution(True)


class Reporting(Linear):
    def train(self):
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        return {"deterministic": is_op_determinism_enabled(), "tf32": tf32}


class Insisting(Reporting):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        tf.config.experimental.enable_op_determinism()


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
    gpus.clear()
    with pytest.raises(pm.UsageError, match=r"sees no GPU\. .*'gpu' extra"):
        small_job(device="gpu").run("job")
    assert small_job().run("job").status == "finished"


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
    assert seen == {("act", "CPU:0"), ("agent", "GPU:0"), ("second", "GPU:1"), ("third", "CPU:0")}
    manifest = json.loads(max(Path("job/checkpoints").glob("*/manifest.json")).read_text())
    assert manifest["machine"]["gpu"] == "Alpha for agent, Beta for second"


def test_a_resume_is_exact_on_the_same_model_of_gpu_alone(gpus, caplog):
    small_job(device="gpu").run("job", steps=20)
    gpus.reverse()
    assert small_job(device="gpu:1").run("job", steps=40).exact
    assert not small_job(device="cpu").run("job", steps=60).exact
    assert "gpu was Alpha for agent and is none" in caplog.text


def test_a_job_without_determinism_is_not_exact(gpus, monkeypatch):
    monkeypatch.setenv("TF_DETERMINISTIC_OPS", "0")
    assert not small_job(agent=Reporting).run("gpu").exact and small_job(device="cpu").run("cpu").exact
    assert not metrics("gpu")[-1]["agent/deterministic"]


def test_a_gpu_computes_in_whole_float32(gpus):
    small_job(agent=Reporting).run("job", steps=20)
    assert not metrics("job")[-1]["agent/tf32"]


def test_op_determinism_stays_with_the_module_that_has_it(gpus):
    others = {"second": pm.module(Insisting, device="cpu"), "third": pm.module(Reporting, device="cpu")}
    small_job(agent=Reporting, others=others).run("job", steps=20)
    assert [metrics("job")[-1][f"{scope}/deterministic"] for scope in ("agent", *others)] == [1, 1, 0]
    assert not is_op_determinism_enabled()


@pytest.mark.slow
def test_a_scripts_op_determinism_reaches_other_processes():
    with devices.OpDeterminism():
        tf.config.experimental.enable_op_determinism()
        small_job(others={"other": Reporting}, placement="process").run("job", steps=20)
    assert metrics("job")[-1]["other/deterministic"] == 1


def test_the_device_that_auto_chose_is_logged(gpus, caplog):
    caplog.set_level(logging.INFO, "parmod")
    small_job(others={"other": pm.module(Linear, device="cpu")}).run("gpu", steps=20)
    gpus.clear()
    small_job().run("cpu", steps=20)
    assert "device=auto chose gpu:0 for agent (Alpha)." in Path("gpu/job.log").read_text()
    assert "device=auto chose cpu for agent (TensorFlow sees no GPU)." in Path("cpu/job.log").read_text()


# The list of devices gains a GPU. TensorFlow's options say whether it would be started.
_WITH_A_GPU = """
import sys
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
pywrap_tfe.TF_ListPhysicalDevices = lambda: [b"/physical_device:CPU:0", b"/physical_device:GPU:0"]
pywrap_tfe.TF_GetDeviceDetails = lambda index: {"device_name": "Alpha"}
from parmod.cli.main import run
from tests.support.jobs import small_job
assert context.context().config.device_count["GPU"] == 1
assert run(sys.argv[1:], small_job(jobdir="job", steps=20)) == 0
assert context.context()._initialized and context.context().config.device_count["GPU"] == 0
"""


@pytest.mark.slow
def test_a_job_on_the_cpu_and_its_evaluation_start_no_gpu():
    for argv in (["--set", "device=cpu"], ["eval"]):
        ended = forked_python("-c", _WITH_A_GPU, *argv)
        assert ended.returncode == 0, ended.stderr


def test_a_later_job_that_may_use_a_withheld_gpu_learns_in_a_child(monkeypatch):
    monkeypatch.setattr(devices, "_withheld", [{"device_name": "Alpha"}])
    assert type(open_placement(resolve(small_job(device="cpu")))) is Placement
    assert not open_placement(resolve(small_job(device="gpu")))._learns_in_driver


# A second CPU stands for the GPU, whose int32 variables TensorFlow puts on the first.
_ON_TWO_DEVICES = """
import numpy as np, parmod as pm, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
count = tf.Variable(0)
with tf.device("CPU:1"):
    total = tf.Variable(0.0)
step = pm.compiled(loop=True)(lambda x: total.assign_add(x * tf.cast(count.assign_add(1), tf.float32)) + 0)
assert step(np.float32([1, 10, 100])).tolist() == [1, 21, 321] and count.numpy() == 3
"""


@pytest.mark.slow
def test_an_update_reaches_a_variable_on_another_device():
    Path("two.py").write_text(_ON_TWO_DEVICES)
    ended = forked_python("two.py")
    assert ended.returncode == 0, ended.stderr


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
