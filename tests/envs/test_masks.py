import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import parmod as pm
from parmod.testing import RandomAgent
from tests.support.envs import Masked, Walk
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.modules import Linear, recorder


class Obeying(Linear):
    def act(self, obs, ctx):
        return {"action": np.zeros(len(obs), int) if ctx.mask is None else ctx.mask.argmax(-1)}


class ByMethod(Masked):
    def action_masks(self):
        return list(self.mask)

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {}

    def step(self, action):
        return *super().step(action)[:4], {}


def vectors(env, kind=SyncVectorEnv, **options):
    return lambda num_envs: kind([env] * num_envs, **options)


@pytest.mark.parametrize(
    ("env", "is_vector"),
    [
        (lambda: gym.wrappers.TimeLimit(ByMethod(), 4), False),
        (vectors(ByMethod, AsyncVectorEnv), True),
        *((vectors(env, autoreset_mode=mode), True) for mode in AutoresetMode for env in (ByMethod, Masked)),
    ],
)
def test_each_mask_belongs_to_its_observation(env, is_vector):
    seen = []
    job = small_job(env, Obeying, {"log": recorder(seen)}, vector=is_vector, envs_per_worker=2)
    assert_resumes_exactly(job.with_settings(eval_every=100, eval_episodes=2), [50], 100)
    for batch, _ in seen:
        goes_on = ~batch["terminated"]
        assert (batch["mask"] == batch["obs"]).all() and (batch["next_mask"] == batch["next_obs"])[goes_on].all()


def test_a_mask_that_only_step_gives_is_used_and_exported(cli):
    class Late(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [0, 1]}

    seen, small = [], {"steps": 40, "rollout_steps": 20, "hidden": [2], "eval_every": 0}
    job = small_job(Late, "dqn", {"log": recorder(seen)}, jobdir="job", **small)
    assert "first actions are not masked" in cli(job=job)[2]
    batch = {name: np.concatenate([own[name][:, 0] for own, _ in seen]) for name in ("mask", "action", "terminated")}
    first = np.r_[True, batch["terminated"][:-1]]
    assert batch["mask"][first].all() and batch["action"][~first].all() and first.sum() > 2
    assert cli("export", job=job)[0] == 0
    assert json.loads(Path("job/export/policy.json").read_text())["inputs"]["mask"]["shape"] == [None, 2]


PAIR = np.int8([0, 1]), np.int8([0, 0, 1])


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(
    ("actions", "mask", "flat"),
    [
        (spaces.MultiDiscrete([2, 3]), PAIR, [0, 1, 0, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), [[0, 1], [0, 0, 1]], [0, 1, 0, 0, 1]),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])]), (None, PAIR), [1, 1, 0, 1, 0, 0, 1]),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), {"b": PAIR[1], "a": PAIR[0]}, [0, 1, 0, 0, 1]),
    ],
)
def test_masks_in_the_shapes_that_sample_takes(actions, mask, flat, is_vector):
    class Parts(Walk):
        action_space = actions

        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": mask}

        def step(self, action):
            return *super().step(0)[:4], {"action_mask": mask}

    seen, env = [], vectors(Parts) if is_vector else Parts
    pm.Job(env, {"agent": RandomAgent, "log": recorder(seen)}, vector=is_vector, steps=1, eval_every=0).run("job")
    assert (seen[0][0]["mask"] == flat).all()


def in_the_observation():
    space = spaces.Dict(action_mask=spaces.Box(0, 1, (4,)))
    return gym.wrappers.TransformObservation(Silent(), lambda obs: {"action_mask": obs}, space)


class Silent(ByMethod):
    action_masks = None


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_mask_in_the_observation_is_obeyed(mode):
    class Blind(Obeying):
        def __init__(self, scope, spec, config):
            super(Linear, self).__init__(scope, spec, config)

        store_transitions = train = lambda *_: None

    seen, env = [], vectors(in_the_observation, autoreset_mode=mode) if mode else in_the_observation
    job = small_job(env, Blind, {"log": recorder(seen)}, vector=bool(mode), envs_per_worker=2, eval_every=50)
    job.run("job", steps=50)
    for batch, _ in seen:
        assert (batch["mask"] == batch["obs"]["action_mask"]).all()
        assert (batch["next_mask"] == batch["next_obs"]["action_mask"]).all()
    assert pm.load("job", job=job).predict({"action_mask": [0, 0, 1, 1]}) == 2


def test_an_evaluation_obeys_a_mask_that_begins_late():
    class Narrowing(Walk):
        def step(self, action):
            assert action or self.left > 1
            return *super().step(action)[:4], {"action_mask": [0, 1]} if self.left == 1 else {}

    small_job(Walk, Obeying).run("job", steps=5)
    assert pm.evaluate("job", Narrowing)["mean_return"] == 1
