import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.resolved import resolve
from parmod.runtime.loop.interruptions import run_job
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.workers.assistant_host import AssistantHost
from parmod.system import devices, machine
from parmod.tuning.resources import placed_resources
from parmod.utils import archive
from tests.support.jobs import metrics, small_job
from tests.support.sharded import SHARDED, NormalisedQ

pytestmark = pytest.mark.slow
USERS = SHARDED["a user's agent"]


def floats_in(folder):
    state = archive.read(next(JobFolder(folder).checkpoints.newest_first()).folder / "agent.npz")["state"]
    return {path: value for path, value in state.items() if np.asarray(value).dtype.kind == "f"}


@pytest.mark.without_xla
@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("ppo", "dqn", "td3", "crossq", "a user's agent")
        else pytest.param(name, marks=pytest.mark.long)
        for name in SHARDED
    ],
)
def test_the_summed_gradient_is_the_whole_minibatchs(name):
    """Adam's first moments are averages of the gradients. The rest of the state has any batch norm's statistics."""
    job = SHARDED[name].with_settings(steps=80, log_every=1)
    job.run("sharded"), job.run("whole", shards=1)
    sharded, whole = floats_in("sharded"), floats_in("whole")
    moments = [np.ravel(value) for path, value in whole.items() if "momentums" in path]
    largest = np.abs(np.concatenate(moments)).max()
    assert largest > 1e-4
    for path, value in whole.items():
        np.testing.assert_allclose(
            sharded[path], value, 1e-4, 1e-5 * (largest if "momentums" in path else 10), err_msg=path
        )
    assert metrics("sharded") == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in metrics("whole")]


def run_observed(job, observe, **settings):
    return run_job(job.with_settings(**{"jobdir": "job", "placement": "process"} | settings), StartOptions(), observe)


def processes_of(trainer):
    return [host._process for host in (trainer.hosts.learners["agent"], *trainer.hosts._assistants)]


@pytest.fixture(scope="module")
def inline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inline")
    return USERS.run(folder / "job")


def test_one_digest_on_processes_across_a_change_of_learners(inline):
    listening, files = set(), {path.name for path in next(Path(inline).glob("checkpoints/*")).iterdir()}

    def look(trainer):
        assert len(processes_of(trainer)) == 4
        listening.update(link.laddr.ip for one in processes_of(trainer) for link in one.net_connections())

    run_observed(USERS, look, steps=80, learners=4)
    assert {path.name for path in max(Path("job/checkpoints").iterdir()).iterdir()} == files
    assert listening == {"127.0.0.1"}
    resumed = USERS.run("job", learners=2, placement="process")
    assert (resumed.digest, resumed.exact, resumed.resumed_from) == (inline.digest, True, [80])


def test_one_digest_on_ray(inline, ray_address):
    assert USERS.run("job", learners=2, placement="ray", ray_address=ray_address).digest == inline.digest


@pytest.mark.parametrize(
    ("rank", "number", "message"),
    [
        (1, signal.SIGKILL, "goes back to its last checkpoint"),
        (1, signal.SIGSTOP, "the group of learners gave no answer within"),
        pytest.param(0, signal.SIGKILL, "goes back to its last checkpoint", marks=pytest.mark.long),
        pytest.param(0, signal.SIGSTOP, "the group of learners gave no answer within", marks=pytest.mark.long),
    ],
)
def test_a_lost_or_silent_learner_rolls_the_job_back(inline, rank, number, message):
    struck = []

    def strike(trainer):
        if trainer.progress.env_steps == 120 and not struck:
            struck.extend(processes_of(trainer))
            trainer.hosts._patience = 2  # only now, since the first round must have time to compile
            struck[rank].send_signal(number)

    summary = run_observed(USERS, strike, learners=2, checkpoint_every=80)
    assert (summary.digest, summary.exact, summary.resumed_from) == (inline.digest, True, [80])
    assert message in Path("job/job.log").read_text()
    assert not psutil.wait_procs(struck, 10)[1]


def test_an_error_in_another_learners_shard_is_no_lost_learner():
    class Indexing(NormalisedQ):
        def train(self):
            return {"loss": self.step(np.arange(8) // 7 * 5)}

        @pm.compiled(jit=False)
        def step(self, indices):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.q(tf.gather(tf.eye(4), indices)))
            self.optimizer.minimize(tape, loss, 0.1)
            return loss

    with pytest.raises(pm.ParmodError, match=r"(?s)learner 1 raised.*5 is not in \[0, 4\)"):
        small_job("CartPole-v1", Indexing, shards=2, learners=2, placement="process", threads=1).run("job")
    assert JobFolder("job").summary().resumed_from == []


class Eager(NormalisedQ):
    def train(self):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.q(self._buffer.sample(8)["obs"]))
        self.optimizer.minimize(tape, loss, 0.1)


@pytest.mark.without_xla
@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("ppo", {"learners": 3}, "learners=3 must divide shards, which is 4"),
        (NormalisedQ, {"batch_size": 10}, "minibatches of 10 rows, which shards=4 does not divide"),
        (Eager, {}, "Eager cannot be sharded, because it steps its optimizer outside any pm.compiled method"),
        (pm.Agent, {}, "cannot be sharded: that takes an optimizer"),
    ],
)
def test_refusals(agent, settings, message):
    with pytest.raises(pm.UsageError, match=message):
        small_job("CartPole-v1", agent, shards=4, rollout_steps=8, steps=8, **settings).run("job")


@pytest.mark.without_xla
def test_another_module_that_cannot_be_sharded_learns_alone():
    small_job("CartPole-v1", NormalisedQ, {"other": Eager}, shards=4, steps=64, eval_every=0).run("job")
    assert "The first learner trains it alone" in Path("job/job.log").read_text()


def test_a_built_in_agents_batch_size_is_refused_before_anything_is_written():
    with pytest.raises(pm.UsageError, match=r"batch_size of agent, which is 64\. Change shards, or set batch_size=66"):
        small_job("CartPole-v1", "dqn", shards=3, batch_size=64).run("job")
    assert not Path("job").exists()


def test_compiling_is_not_counted_as_the_update(inline):
    assert inline.seconds["compiling"] > 0 and inline.seconds["update"] > 0
    assert USERS.run("one round", steps=1).seconds["update"] == 0


def test_a_resume_keeps_its_shards(inline):
    with pytest.raises(pm.UsageError, match="shards"):
        USERS.run(inline.jobdir, shards=2, steps=400)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "xoscar.collective.xoscar_pygloo", None)
    with pytest.raises(pm.UsageError, match=r"pip install \"\.\[learners\]\""):
        USERS.run("job", learners=2, placement="process")


def test_inline_learners_take_turns(inline, caplog):
    assert USERS.run("job", learners=4).digest == inline.digest
    assert "To run them side by side" in caplog.text


def test_each_learner_takes_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_gpus", lambda: [{"device_name": "Alpha"}] * 3)
    monkeypatch.setattr(tf.config.experimental, "enable_tensor_float_32_execution", lambda _: None)
    resolved = resolve(USERS.with_settings(learners=4, device="gpu:1"))
    with devices.OpDeterminism():
        (second := AssistantHost(resolved, 1, 1)).claim_devices(["gpu:1"])
        assert second._devices == {"cpu": "cpu", "gpu:1": "gpu:2"}
        with pytest.raises(pm.UsageError, match="Learner 2 asks for gpu:3, but TensorFlow sees 3 GPUs"):
            AssistantHost(resolved, 2, 2).claim_devices(["gpu:1"])
    assert placed_resources(resolve(USERS.with_settings(learners=4, device="gpu", placement="ray")))["gpu"] == 4


def test_learners_on_unlike_machines_are_not_exact():
    class Elsewhere(NormalisedQ):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            machine._cpu_name = lambda: "another CPU"

    job = small_job(
        "CartPole-v1", Elsewhere, shards=2, learners=2, placement="process", threads=1, steps=1, eval_every=0
    )
    name = machine._cpu_name
    try:
        assert not job.run("job").exact
    finally:
        machine._cpu_name = name
    assert "cpu is another CPU for the first" in Path("job/job.log").read_text()
