"""An env's mistake is named with the env and the field, and shows no traceback."""

import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tests.support.envs import Walk
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear


class Still(Linear):
    def __init__(self, scope, spec, config):
        super(Linear, self).__init__(scope, spec, config)

    def act(self, obs, ctx):
        return {"action": np.ones(len(ctx.first), int)}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


def faulty(**members):
    return type("Faulty", (Walk,), members)


def stepping(change):
    return faulty(step=lambda self, action: change(*Walk.step(self, action)))


def observing(space, value):
    return faulty(observation_space=space, observe=lambda self: value)


def limited(env):
    return type("Faulty", (), {"__new__": lambda _: gym.wrappers.TimeLimit(env(), 99)})


OLD_STEP = stepping(lambda obs, reward, over, cut, info: (obs, reward, over, info))
PARTS = spaces.Dict(place=spaces.Box(0, 9), speed=spaces.Box(0, 9))
ERRORS = {
    "old step": (OLD_STEP, "Faulty's step() must return (obs, reward, terminated, truncated, info), not 4 values"),
    "old step, wrapped": (limited(OLD_STEP), "old Gym API"),
    "old reset": (faulty(reset=lambda self: np.zeros(2)), "Faulty's reset() must take seed and options"),
    "bare obs": (faulty(reset=lambda self, **_: np.zeros(2)), "reset() must return (obs, info), not an array"),
    "no return": (stepping(lambda *_: None), "not None"),
    "info": (stepping(lambda *step: (*step[:4], None)), "Faulty's step() must return a dict as info, not None"),
    "no reward": (stepping(lambda obs, _, *rest: (obs, None, *rest)), "Faulty returned None as reward"),
    "two rewards": (stepping(lambda obs, _, *rest: (obs, np.ones(2), *rest)), "shape (2,) as reward"),
    "no flag": (stepping(lambda *step: (*step[:3], None, {})), "Faulty returned None as truncated"),
    "no obs": (stepping(lambda _, *rest: (None, *rest)), "Faulty returned None as obs"),
    "shape": (observing(spaces.Box(0, 1, (2,)), np.zeros((2, 1))), "shape (2, 1) as obs, which must be a value of Box"),
    "ragged": (observing(spaces.Box(0, 1, (2,)), [0, [1, 1]]), "Faulty returned [0, [1, 1]] as obs"),
    "key": (observing(PARTS, {"place": [0]}), "Faulty returned no obs/speed"),
    "array for dict": (observing(PARTS, np.zeros(2)), "Faulty returned no obs/place"),
    "no space": (faulty(action_space=None), "Faulty has no action_space"),
    "mask": (stepping(lambda *step: (*step[:4], {"action_mask": [1, 1, 1]})), "mask of 3 entries, for 2 choices"),
    "discrete": (observing(spaces.Discrete(3, start=5), 8), "obs outside its space: 8 is not in Discrete"),
    "multi-discrete": (observing(spaces.MultiDiscrete([2, 2]), [0, -1]), "-1 is not in MultiDiscrete"),
    "fraction": (observing(spaces.Box(0, 255, (1,), np.uint8), [0.5]), "does not fit uint8: 0.5 reads as 0"),
    "fraction of a choice": (observing(spaces.Discrete(2), 0.5), "does not fit int64: 0.5 reads as 0"),
    "overflow": (observing(spaces.Box(0, 255, (1,), np.uint8), [300]), "does not fit uint8: 300 reads as 44"),
    "late mask": (
        stepping(lambda *step: (*step[:4], {"action_mask": [0, 1]} if step[4]["left"] == 1 else {})),
        "Give one from the first reset on",
    ),
    "undeclared mask": (observing(PARTS, {"place": 0, "speed": 0, "action_mask": [0, 1]}), "see ['action_mask']"),
    "mask of logits": (faulty(action_masks=lambda self: [0, -np.inf]), "1 allows, and 0 forbids"),
    "empty mask": (faulty(action_masks=lambda self: [0, 0]), "an action mask that allows nothing"),
    "success": (stepping(lambda *step: (*step[:4], {"success": 0.3})), "gave 0.3 as success"),
    "exit in step": (stepping(lambda *_: sys.exit()), "Faulty called sys.exit(None) in step()"),
    "exit in reset": (faulty(reset=lambda self, **_: sys.exit(3)), "Faulty called sys.exit(3) in reset()"),
    "exit in init": (faulty(__init__=lambda self: sys.exit(0)), "Faulty called sys.exit(0) while it was being built"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_what_cannot_be_read_is_one_line(cli, name):
    env, message = ERRORS[name]
    status, _, errors = cli("--quiet", "--envs-per-worker", 2, job=small_job(env, Still))
    assert status == 2 and message in errors and "Faulty" in errors and len(errors.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--placement", "process"],
        ["--mode", "async"],
        pytest.param(["--placement", "ray"], marks=pytest.mark.xdist_group("ray")),
    ],
)
def test_a_mistake_elsewhere_is_one_line_too(cli, request, flags):
    if "ray" in flags:
        request.getfixturevalue("local_ray")
    env, message = ERRORS["exit in step"]
    status, _, errors = cli("--quiet", *flags, job=small_job(env, Still))
    assert status == 2 and message in errors and "Traceback" not in errors


@pytest.mark.parametrize("name", ["old step", "exit in step"])
def test_a_mistake_in_a_vector_env_is_one_line_too(cli, name):
    job = small_job(lambda num_envs: SyncVectorEnv([ERRORS[name][0]] * num_envs), Still, vector=True)
    status, _, errors = cli("--quiet", job=job)
    assert status == 2 and "step()" in errors and len(errors.splitlines()) == 1


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_fraction_that_a_vector_env_cannot_hold_is_refused(cli, kind):
    env = observing(spaces.Box(0, 9, (1,), np.int64), np.array([0.5]))
    status, _, errors = cli(job=small_job(lambda num_envs: kind([env] * num_envs), Still, vector=True))
    assert status == 2 and "obs that does not fit" in errors


WARNINGS = {
    "box": (observing(PARTS, {"place": [0], "speed": [-2]}), "Faulty returned obs/speed outside its space: -2"),
    "extra key": (observing(PARTS, {"place": 0, "speed": 0, "fuel": 0}), "no module will see ['fuel']"),
    "disobeyed mask": (faulty(action_masks=lambda self: [True, False]), "Faulty got an action that its mask forbids"),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_what_can_be_read_is_one_warning(cli, name):
    env, message = WARNINGS[name]
    status, _, errors = cli("--workers", 2, "--eval-every", 50, job=small_job(env, Still))
    assert status == 0 and message in errors and errors.count("warning") == 1


def test_one_element_arrays_count_as_their_element(cli):
    def step(self, action):
        obs, reward, over, cut, info = Walk.step(self, action)
        wrap = np.atleast_1d if self.np_random.random() < 0.5 else float
        return obs, wrap(reward), wrap(over), [cut], info

    env = faulty(observation_space=spaces.Discrete(13), observe=lambda self: [self.left], step=step)
    job = small_job(env, Still, jobdir="job", envs_per_worker=3, log_every=300)
    for steps in (150, 300):
        status, _, errors = cli("--steps", steps, job=job)
        assert status == 0 and "warning" not in errors
    assert 3 <= metrics("job")[-1]["episode_return"] == metrics("job")[-1]["episode_length"]


@pytest.mark.parametrize(
    ("flags", "status"), [([], 0), (["--envs-per-worker", 2], 2), (["--workers", 2], 2), (["--eval-every", 50], 2)]
)
def test_one_live_env_serves_one_use_only(cli, tmp_path, flags, status):
    env = Walk()
    got, _, errors = cli(*flags, job=small_job(lambda: gym.wrappers.TimeLimit(env, 9), Still, jobdir="job"))
    assert (got, "the same live env twice" in errors, (tmp_path / "job").exists()) == (status, bool(status), not status)


def test_an_exit_in_a_module_is_a_failure(cli):
    status, _, errors = cli(
        "--quiet", job=small_job(agent=type("Quits", (Still,), {"train": lambda self: sys.exit(0)}))
    )
    assert (status, errors) == (1, "error: module agent called sys.exit(0).\n")


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_an_env_cannot_swallow_the_timeout(cli, caught):
    def step(self, action):
        try:
            time.sleep(30)
        except caught:
            self.left = 1
        return Walk.step(self, action)

    status, _, errors = cli(job=small_job(faulty(step=step), Still, timeout_seconds=0.1, max_restarts=0))
    assert status == 1 and "worker 0 gave no answer within 0.1 s" in errors
