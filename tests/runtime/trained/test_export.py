"""An export is the policy that `predict` gives or is refused, and appears whole or not at all."""

import resource
import signal
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import TransformObservation

import parmod as pm
from parmod.system import folder_swap
from tests.support.envs import AnySpaces, Walk
from tests.support.forking import forked_parmod, forked_python
from tests.support.jobs import contents, small_job
from tests.support.teams import Hands

TINY = {"envs_per_worker": 1, "rollout_steps": 4, "steps": 4, "eval_every": 0, "tensorboard": False}
OBS = np.random.default_rng(0).normal(size=(100, 2)).astype(np.float32)


class Sign(pm.Agent):
    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.rounds = tf.Variable(0.0)

    def act(self, obs, ctx):
        return {"action": np.int32(obs[:, 0] > 0)}

    def greedy_action(self, obs, mask=None):
        return tf.cast(obs[:, 0] + 0 * self.rounds > 0, tf.int32)

    def store_transitions(self, batch, info):
        self.rounds.assign_add(1)

    def train(self):
        pass


class RarelyShielded(Sign):
    def act(self, obs, ctx):
        return {"action": np.where(obs[:, 1] == 0.123, 0, super().act(obs, ctx)["action"])}


class WrongFarOut(Sign):
    def greedy_action(self, obs, mask=None):
        return tf.cast((obs[:, 0] > 0) | (obs[:, 0] < -200), tf.int32)


class Counting(Sign):
    def initial_carry(self):
        return np.float32(0)


class Forgetting(Counting):
    def act(self, obs, ctx):
        ctx.carry = ctx.carry + 1
        return super().act(obs, ctx)

    def greedy_step(self, obs, carry, mask=None, reward=None):
        return self.greedy_action(obs), tf.minimum(carry + 1, 3)


class Unconvertible(Sign):
    def greedy_action(self, obs, mask=None):
        return tf.cast(tf.math.bessel_i1e(obs[:, 0]) > 0, tf.int32)


class Striped(Sign):
    def act(self, obs, ctx):
        return {"action": np.int32(np.floor(obs[:, 0]) % 2)}

    def greedy_action(self, obs, mask=None):
        return tf.cast(tf.floor(obs[:, 0]), tf.int32) % 2


def exported(folder, **inputs):
    return onnxruntime.InferenceSession(f"{folder}/policy.onnx").run(None, inputs)


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (RarelyShielded, "RarelyShielded has its own act"),
        (WrongFarOut, "greedy_action differs from predict"),
        (Counting, "needs greedy_step"),
        (Forgetting, "greedy_step differs from predict on 128 of 128"),
        (Unconvertible, "has no ONNX form"),
    ],
)
def test_what_would_be_another_policy_is_refused(cli, agent, cause):
    job = small_job(Walk, agent, **TINY)
    status, _, errors = cli("export", job.run("job").jobdir, job=job)
    assert status == 2 and cause in errors and not Path("job/export").exists()


def test_a_wrong_conversion_is_refused(cli, monkeypatch):
    job = small_job(Walk, Striped, **TINY)
    assert cli("export", job.run("job").jobdir, job=job)[0] == 0
    assert exported("job/export", obs=np.float32([[-0.5, 0], [-1.5, 0], [1.5, 0]]))[0].tolist() == [1, 0, 1]
    monkeypatch.setattr("parmod.graphs.onnx_ops.HANDLERS", {})  # which leaves tf2onnx's own remainder
    assert "ONNX form gives other results" in cli("export", "job", job=job)[2]


@pytest.mark.slow
def test_muzero_is_exported_only_when_asked_for_without_its_search(cli):
    job = small_job(Walk, "muzero", hidden=[4], latent_size=4, simulations=2, **TINY)
    policy = pm.load(job.run("job"), job=job)
    assert "--set eval_search=false" in cli("export", "job", job=job)[2]
    assert "lr has no say" in cli("export", "job", "--set", "eval_search=false", "--set", "lr=1", job=job)[2]
    assert cli("export", "job", "--set", "eval_search=false", job=job)[0] == 0
    assert (exported("job/export", obs=OBS)[0] == policy.acting.root(OBS)[1].argmax(-1)).all()


def test_predict_and_the_export_leave_out_the_random_actions_of_evaluation(cli):
    job = small_job(Walk, "dqn", hidden=[4], eval_epsilon=0.5, **TINY)
    policy = pm.load(job.run("job"), job=job)
    assert cli("export", "job", job=job)[0] == 0
    right = policy.q_values(OBS).argmax(-1)
    assert (exported("job/export", obs=OBS)[0] == right).all() and (policy.predict(OBS) == right).all()


class FirstAllowed(Sign):
    """For two actions of three choices each."""

    def act(self, obs, ctx):
        return {"action": self._as_action(ctx.mask.reshape(-1, 2, 3).argmax(-1))}

    def greedy_action(self, obs, mask=None):
        return self._as_action(tf.argmax(tf.cast(tf.reshape(mask, (-1, 2, 3)), tf.float32), -1))

    def _as_action(self, choices):
        return {"z": choices[:, 0], "a": choices[:, 1]} if isinstance(self.spec.action, dict) else choices


ROWS = np.eye(3, dtype=np.int8)
NAMED = Dict([("z", Discrete(3)), ("a", Discrete(3))])


@pytest.mark.parametrize(
    ("actions", "mask", "right"),
    [
        (NAMED, {"a": ROWS[[1, 0]], "z": ROWS[[2, 1]]}, [[2, 1], [1, 0]]),
        (NAMED, {"a": ROWS[[1, 2]]}, [[0, 0], [1, 2]]),
        (MultiDiscrete([3, 3]), (ROWS[[2, 1]], ROWS[[0, 0]]), [[[2, 0], [1, 0]]]),
    ],
    ids=["another order", "one part", "tuple"],
)
def test_masks_of_several_parts_are_obeyed_in_batches(cli, actions, mask, right):
    parts = dict(mask if isinstance(mask, dict) else enumerate(mask))
    masks = Dict([(key, MultiBinary(3)) for key in mask]) if isinstance(mask, dict) else Tuple([MultiBinary(3)] * 2)
    first = {key: part[0] for key, part in parts.items()} if isinstance(mask, dict) else (mask[0][0], mask[1][0])

    def env():
        inner = AnySpaces(Box(-1, 1, (2,)), actions)
        return TransformObservation(
            inner, lambda obs: {"action_mask": first, "x": obs}, Dict(action_mask=masks, x=Box(-1, 1, (2,)))
        )

    job = small_job(env, FirstAllowed, **TINY)
    policy, obs = pm.load(job.run("job"), job=job), {"action_mask": mask, "x": OBS[:2]}
    for action in (policy.predict(obs), policy.predict(obs, mask=mask)):
        assert np.array(list(action.values()) if isinstance(action, dict) else [action]).tolist() == right
    assert cli("export", "job", job=job)[0] == 0
    inputs = {f"obs_action_mask_{key}": np.int32(part) for key, part in parts.items()}
    assert np.array(exported("job/export", obs_x=OBS[:2], **inputs)).tolist() == right


@pytest.fixture
def team(cli):
    """Two policies, with an export that is older than their last checkpoint, and a file of the user's in it."""
    job = pm.Job(Hands, {"agent": Sign}, policies={"*": "own"}, **TINY)
    assert cli("export", job.run("job").jobdir, job=job)[0] == 0
    Path("job/export/player_0/serve.py").write_text("mine")
    job.run("job", steps=8)
    return job


@pytest.mark.slow
@pytest.mark.parametrize("place", [".", "job/export"], ids=["swapped", "as the working folder"])
def test_a_failure_in_the_last_policy_leaves_the_earlier_export(cli, team, monkeypatch, place):
    folder, save = Path("job").resolve(), tf.saved_model.save
    before = contents(folder)
    monkeypatch.chdir(place)

    def full_disk(model, path, *signatures):
        save(model, path, *signatures)
        if "player_1" in path:
            raise tf.errors.ResourceExhaustedError(None, None, f"{path}; No space left on device")

    with monkeypatch.context() as failing:
        failing.setattr(tf.saved_model, "save", full_disk)
        status, _, errors = cli("export", folder, job=team)
    assert status == 1 and errors.endswith("export: No space left on device\n") and contents(folder) == before
    assert cli("export", folder, job=team)[0] == 0
    after = contents(folder)
    assert after.keys() == before.keys() and after[folder / "export/player_0/serve.py"] == b"mine"
    assert all(b'"env_steps": 8' in after[folder / f"export/player_{n}/policy.json"] for n in (0, 1))


def test_moves_that_fail_half_way_are_undone(monkeypatch):
    for name in "ab":
        Path(name).write_text("old")
    before, rename = contents("."), Path.rename

    def failing(source, target):
        if source.name == "b" and source.read_text() == "new":
            raise OSError("failed")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="failed"), folder_swap.replacing(Path(), [Path("a"), Path("b")]) as staging:
        (staging / "a").write_text("new"), (staging / "b").write_text("new")
    assert contents(".") == before


KILLED = """
import os, signal, sys, tensorflow as tf
from parmod.cli.main import run
save = tf.saved_model.save
tf.saved_model.save = lambda *arguments: (save(*arguments), os.kill(os.getpid(), signal.SIGKILL))
run(sys.argv[1:], None)
"""


@pytest.mark.slow
def test_a_killed_export_and_one_that_cannot_write_leave_the_earlier_one(cli, trained):
    job = trained("dqn on CartPole").copy(at=40)
    assert cli("export", "job", job=small_job())[0] == 0  # as any script may
    before = contents("job/export")
    job.run()
    assert forked_python("-c", KILLED, "export", "job").returncode == -signal.SIGKILL
    assert contents("job/export") == before

    def small_files():
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    failed = forked_parmod("export", "job", preexec_fn=small_files)
    assert failed.returncode == 1 and failed.stderr.endswith("export: File too large\n")
    assert contents("job/export") == before and not list(Path("job").glob(".tmp-*"))
