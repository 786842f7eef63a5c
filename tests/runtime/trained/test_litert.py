"""Exports to LiteRT, and what every export measures."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from gymnasium.spaces import Box, Dict, Discrete

import parmod as pm
from parmod.graphs.quantization import Grid, quantized_weights
from parmod.runtime.trained.export.quality import agreement_of
from parmod.utils.spaces import convert_space
from tests.support.envs import EVERY_KIND, AnySpaces, Masked, Walk, images
from tests.support.jobs import small_job
from tests.support.teams import TICTACTOE

pytestmark = pytest.mark.without_xla
TINY = {"envs_per_worker": 2, "rollout_steps": 4, "steps": 8, "eval_every": 0, "tensorboard": False}
MEMORY = {"memory": "lstm", "memory_size": 4, "previous_reward": True}


class Gauge(gym.Env):
    """Pays for telling whether the first reading is over 300. The second has other units, and no meaning."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.read(), {}

    def read(self):
        self.obs = np.float32(self.np_random.normal([300, 0], [0.5, 1e4]))
        return self.obs

    def step(self, action):
        self.time += 1
        is_right = (self.obs[0] > 300) == (action == 6)
        return self.read(), float(is_right), False, self.time == 20, {}


class Reading(pm.Agent):
    """A network that solves Gauge, on standardised inputs."""

    offset, scale = np.float32([300, 0]), np.float32([0.5, 1e4])

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.first = tf.Variable(np.float32(np.resize([[-1, 1], [0, 0]], (2, 1, 2)).repeat(8, 1).reshape(2, 16)))
        self.last = tf.Variable(np.tile(np.eye(2, dtype=np.float32), (8, 1)))

    def hidden(self, obs):
        return tf.maximum(tf.minimum((obs - self.offset) / self.scale, 10), -10) @ self.first

    def policy(self, obs, noise, mask):
        return {"action": tf.argmax(tf.nn.relu(self.hidden(obs)) @ self.last, -1, tf.int32)}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


class RawReading(Reading):
    """The same on raw ones, whose second feature takes all of int8's range."""

    def hidden(self, obs):
        return obs @ self.first - 300 * self.first[0]


class Unfaithful(Reading):
    def act(self, obs, ctx):
        return {"action": np.int32(super().act(obs, ctx)["action"] & (np.abs(obs[:, 0] - 300.3) > 0.1))}

    def greedy_action(self, obs, mask=None):
        return super().greedy_action(obs, mask)


def described(folder="job/export"):
    return json.loads(Path(folder, "policy.json").read_text())


def runner(folder="job/export"):
    return Interpreter(f"{folder}/policy.tflite").get_signature_runner()


def trained_on_gauge(agent=Reading):
    job = small_job(Gauge, agent, **TINY)
    job.run("job")
    return job


def test_agreement_by_hand():
    spaces = [convert_space(Box(0, 10, (2,))), convert_space(Discrete(3))]
    expected = [np.float32([[1, 1], [1, 1], [1, 1], [1, 1]]), np.array([0, 1, 2, 2])]
    actual = [np.float32([[1.09, 1], [1, 1.11], [1, 1], [1, 1]]), np.array([0, 1, 2, 1])]
    assert agreement_of(spaces, expected, actual) == 0.5


def test_int8_grids_and_weights_by_hand():
    assert Grid.covering(-1, 4.1) == pytest.approx((0.02, -78)) and Grid.covering(2, 5.1) == pytest.approx((0.02, -128))
    weights, bias, scales = quantized_weights(np.array([[1.27, -0.5], [0, 0]]), np.array([0.3, 2**29]), 0, 0.5)
    assert (weights.tolist(), bias.tolist()) == ([[127, -50], [0, 0]], [60, 2**30])
    assert scales == pytest.approx([0.01, 1])


@pytest.mark.slow
def test_int8_keeps_the_return_in_any_units_and_says_so(cli):
    job = trained_on_gauge()
    status, output, errors = cli("export", "job", "--int8", "--format", "onnx,litert", "--episodes", 50, job=job)
    assert (status, errors) == (0, "") and "LiteRT in int8" in output
    predict, formats = described()["predict"], described()["formats"]
    assert predict == {"observations": 1000, "source": "env", "episodes": 50, "mean_return": 20}
    assert formats["onnx"] == {"file": "policy.onnx", "int8": False, "agreement": 1, "mean_return": 20}
    litert = formats["litert"]
    assert litert["int8"] and 0.97 < litert["agreement"] < 1 and f"{litert['agreement']:.2%}" in output
    assert litert["mean_return"] == pytest.approx(20 * litert["agreement"])
    assert litert["return_kept"] == pytest.approx(2 * litert["agreement"] - 1, abs=0.003)
    assert runner()(obs=np.float32([[299.8, 2e4], [300.2, -2e4]]))["action"].tolist() == [5, 6]
    types = [tensor["dtype"] for tensor in Interpreter("job/export/policy.tflite").get_tensor_details()]
    assert types.count(np.int8) == 3  # the first layer's inputs, weights and outputs


@pytest.mark.slow
def test_an_int8_policy_that_has_lost_its_return_is_refused(cli):
    job = trained_on_gauge(RawReading)
    status, _, errors = cli("export", "job", "--int8", "--episodes", 20, job=job)
    assert status == 2 and "must keep 95%. Export without --int8" in errors and not Path("job/export").exists()
    assert (
        "needs 200 real observations to calibrate on, not 1"
        in cli("export", "job", "--int8", "--episodes", 0, job=job)[2]
    )


def test_a_policy_that_differs_only_on_real_observations_is_refused(cli):
    status, _, errors = cli("export", "job", "--format", "onnx", "--episodes", 20, job=trained_on_gauge(Unfaithful))
    assert status == 2 and "of real observations, so it is another policy" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "agent", "settings"),
    [
        (Masked, "dqn", MEMORY | {"atoms": 3}),
        (
            lambda: AnySpaces(Dict(EVERY_KIND), Dict(EVERY_KIND)),
            "ppo",
            {"memory": "gru", "memory_size": 4, "epochs": 1},
        ),
        (images, "pqn", {"epochs": 1}),
    ],
)
def test_masks_memories_and_all_spaces_in_float_and_int8(cli, monkeypatch, env, agent, settings):
    monkeypatch.setattr("parmod.runtime.trained.export.quality._LEAST_AGREEMENT_IN_INT8", 0.8)  # these have not learned
    job = small_job(env, agent, hidden=[8], **TINY | settings)
    job.run("job")
    assert cli("export", "job", "--format", "litert", "--episodes", 10, job=job)[0] == 0
    assert described()["formats"]["litert"]["agreement"] == 1
    status, _, errors = cli("export", "job", "--int8", "--episodes", 60, job=job)  # the envs refuse wrong actions
    assert status == 0, errors
    interpreter = Interpreter("job/export/policy.tflite")
    [signature] = interpreter.get_signature_list().values()
    assert signature == {name: sorted(described()[name]) for name in ("inputs", "outputs")}
    assert not [op for op in interpreter._get_ops_details() if op["op_name"].startswith("Flex")]


@pytest.mark.slow
def test_a_policy_from_a_table_takes_its_columns_and_is_measured_on_them(cli):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {"plan": rng.choice(["free", "prémium"], 600), "zone": rng.choice([7, 30], 600), "age": rng.random(600)}
    )
    log = log.assign(offer=np.where(log["plan"] == "free", "mail", "call"), spent=0.0)
    log.to_csv("log.csv")
    columns = {"obs": "plan,zone,age", "action": "offer", "reward": "spent", "categories": "zone"}
    pm.Job(None, {"agent": "bc"}, dataset="log.csv", columns=columns, hidden=[8], steps=100, lr=0.02).run("job")
    for flags in (["--format", "litert"], ["--int8"]):
        status, _, errors = cli("export", "job", *flags)
        assert status == 0, errors
        assert described()["predict"] == {"observations": 300, "source": "dataset"}
        inputs = {"obs_plan": np.array([b"free", "prémium".encode()], object), "obs_zone": np.array([7, 30])}
        inputs["obs_age"] = np.float32([0.5, 0.5])
        assert runner()(**inputs)["action"].tolist() == [b"mail", b"call"]
    with pytest.raises(RuntimeError):
        runner()(**inputs | {"obs_zone": np.array([7, 8])})


@pytest.mark.slow
def test_a_policy_of_a_team_is_measured_among_the_others(cli):
    job = small_job(TICTACTOE, "ppo", hidden=[4], eval_policies={"player_2": "random"}, **TINY)
    job.run("job")
    assert cli("export", "job", "--format", "litert", "--episodes", 21, job=job)[0] == 0
    assert described()["formats"]["litert"]["mean_return"] == described()["predict"]["mean_return"] != 0
    assert described()["formats"]["litert"]["agreement"] == 1


def test_an_env_that_fails_here_does_not_stop_the_export_of_a_class_with_its_own_predict(cli, monkeypatch):
    class Contrary(Reading):
        def predict(self, obs, **options):
            return 11 - super().predict(obs, **options)

        def greedy_action(self, obs, mask=None):
            return 1 - super().greedy_action(obs, mask)

    job = trained_on_gauge(Contrary)
    monkeypatch.setattr(gym.Env, "reset", lambda *_, **__: int("no simulator"))
    status, _, errors = cli("export", "job", "--format", "onnx", job=job)
    assert status == 0 and "cannot be played here" in errors and "no simulator" in errors
    assert described()["predict"] == {"observations": 1, "source": "checkpoint"}
    assert described()["formats"]["onnx"]["agreement"] == 1


@pytest.mark.slow
def test_without_its_env_an_export_is_measured_on_the_buffer(cli):
    small_job(Walk, "dqn", hidden=[4], **TINY | MEMORY | {"steps": 80}).run("job")
    status, _, errors = cli("export", "job", "--format", "onnx")
    assert status == 0 and "return is not measured" in errors and "'Walk'" in errors
    assert described()["predict"]["source"] == "buffer" and described()["formats"]["onnx"]["agreement"] == 1


@pytest.mark.slow
def test_an_export_replaces_the_earlier_ones_formats_but_no_file_of_the_users(cli):
    def files_after(*flags):
        assert cli("export", "job", "--episodes", 0, *flags, job=job)[0] == 0
        return sorted(path.name for path in Path("job/export").iterdir())

    job = trained_on_gauge()
    assert files_after("--format", "litert") == ["policy.json", "policy.tflite"]
    assert files_after("--format", "ONNX") == ["policy.json", "policy.onnx"]
    Path("job/export/policy.tflite").write_text("mine")
    assert files_after("--format", "saved_model") == ["policy.json", "policy.tflite", "saved_model"]
    assert "is not from an export" in cli("export", "job", "--format", "litert", job=job)[2]
    job.run("job", overwrite=True)
    assert Path("job/export/policy.tflite").read_text() == "mine"
    Path("site/saved_model").mkdir(parents=True), Path("site/policy.json").write_text("{}")
    assert "holds other files" in cli("export", "job", "--format", "litert", "--out", "site", job=job)[2]


@pytest.mark.slow
def test_what_litert_cannot_do_is_refused(cli, monkeypatch):
    class Bessel(Reading):
        def hidden(self, obs):
            return tf.math.bessel_i1e(super().hidden(obs))

    job = trained_on_gauge(Bessel)
    for flags, message in [
        (["--format", "litert"], "has no LiteRT form, so it cannot be exported: it has no built-in op for BesselI1e"),
        (["--format", "tflite"], "A .tflite file is litert"),
        (["--format", "onnx", "--int8"], "--int8 is for LiteRT"),
        (["--episodes", "-1"], "--episodes must be 0, or from 2"),
    ]:
        status, _, errors = cli("export", "job", *flags, job=job)
        assert status == 2 and message in errors
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    assert "[litert]" in cli("export", "job", "--int8", job=job)[2]
