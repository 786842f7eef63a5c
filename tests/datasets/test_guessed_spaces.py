"""A policy from a file plays the env that wrote the file, whose spaces the file does not state."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import parmod as pm
from parmod.datasets.sources import open_source
from parmod.utils import nest
from tests.support.datasets import assert_equal, numbered, random_episodes, read, write_flat, write_minari
from tests.support.envs import AnySpaces
from tests.support.jobs import small_job
from tests.support.modules import recorder

POINT = Box(-9, 9, (2,))


def log(observations, actions, **more):
    return write_flat(
        "a.npz", numbered((3, 3)) | {"next_observations": None, "observations": observations, "actions": actions} | more
    )


def played(obs_space, action_space, shown, answer, info=None, trained_in=None):
    """What the policy saw when the env showed `shown`, its mask, and what the env got when it gave `answer`."""
    got = {}

    class Env(gym.Env):
        def __init__(self):
            self.observation_space, self.action_space = obs_space, action_space

        def reset(self, *, seed=None, options=None):
            return shown, info or {}

        def step(self, action):
            got["action"] = action
            return shown, 0.0, True, False, info or {}

    class Fixed(pm.Agent):
        def act(self, obs, ctx):
            got.update(obs=nest.map_nest(lambda part: part[0], obs), mask=ctx.mask)
            return {"action": nest.map_nest(lambda part: np.array([part]), answer)}

        def store_transitions(self, batch, info):
            pass

        def train(self):
            return {}

    small_job(trained_in, Fixed, dataset="a.npz", steps=1, eval_every=0).run("job", overwrite=True)
    pm.evaluate("job", Env, episodes=1)
    assert action_space.contains(got["action"])
    return got


@pytest.mark.parametrize(
    ("column", "space", "shown", "seen"),
    [
        (np.arange(6) % 3 + 5, Discrete(9, start=5), 6, 6),
        (np.arange(6) % 3, Discrete(9), 7, 3),  # beyond the one-hot code
        (np.arange(6) % 3 - 1, Discrete(9, start=-4), -1, 0),
        (np.arange(6) % 3 - 1, Discrete(9, start=-4), -3, 3),
        (np.ones((6, 2), int), MultiDiscrete([4, 4], start=[1, -1]), np.array([3, -1]), [3, -1]),
        (np.ones((6, 2), int), Tuple([Discrete(4, start=1), Discrete(2)]), (4, 1), [4, 1]),
        (np.ones((6, 2), bool), MultiBinary(2), np.int8([0, 1]), [0, 1]),
        (np.arange(6.0), Box(0, 9, ()), np.float32(2.5), [2.5]),
        ({"a": np.arange(6.0)}, Dict(a=Box(0, 9, (1,)), b=POINT), {"a": [4], "b": [0, 0]}, {"a": np.array([4])}),
    ],
)
def test_the_policy_sees_the_values_that_the_file_would_hold(column, space, shown, seen):
    log(column, np.arange(6) % 2)
    got = played(space, Discrete(2), shown, 0)["obs"]
    assert_equal(got, seen if isinstance(seen, dict) else np.array(seen))


@pytest.mark.parametrize(
    ("column", "space", "answer", "taken", "mask"),
    [
        (np.arange(6) % 2 + 1, Discrete(3, start=1), 2, 2, [[0, 1, 1]]),
        (np.arange(6) % 2 - 1, Discrete(5, start=-2), 0, -1, None),
        (np.eye(6, 2, dtype=bool), MultiBinary(2), np.array([1, 0]), np.array([1, 0]), None),
        (np.ones((6, 2), int), Box(0, 5, (2,), np.int64), np.array([0, 1]), np.array([0, 1]), None),
        (
            {"arm": np.linspace(-1, 1, 6), "grip": np.arange(6) % 2},
            Dict([("grip", Discrete(3)), ("arm", Box(-2, 2, (1,)))]),
            {"arm": np.array([0.5]), "grip": 1},
            {"arm": np.array([0.5]), "grip": 1},
            None,
        ),
    ],
)
def test_the_env_gets_the_values_that_the_file_held(column, space, answer, taken, mask):
    log(np.ones((6, 2)), column)
    got = played(POINT, space, np.zeros(2), answer)
    assert_equal(got["action"], taken)
    np.testing.assert_equal(got["mask"], mask)


def test_the_envs_mask_is_laid_out_for_the_policy():
    log(np.ones((6, 2)), {"a": np.arange(6) % 2, "b": np.arange(6) % 2 + 1})
    space, answer = Dict([("b", Discrete(3, start=1)), ("a", Discrete(3))]), {"a": 1, "b": 1}
    info = {"action_mask": {"a": [0, 1, 1], "b": [1, 0, 1]}}
    assert played(POINT, space, np.zeros(2), answer, info)["mask"].tolist() == [[0, 1, 0, 1, 0]]
    with pytest.raises(pm.UsageError, match="allows only actions that the dataset never showed"):
        played(POINT, space, np.zeros(2), answer, {"action_mask": {"a": [0, 0, 1]}})


@pytest.mark.parametrize(
    ("observations", "actions", "spaces", "trained_in"),
    [
        (np.arange(6), np.arange(6), (Discrete(6), Discrete(5)), None),
        (np.arange(6), np.arange(6), (Discrete(5), Discrete(6)), None),
        (np.arange(6), np.arange(6.0), (Discrete(6), Discrete(6)), None),
        (np.ones((6, 4, 4)), np.arange(6), (Box(0, 255, (4, 4), np.uint8), Discrete(6)), None),
        (np.arange(6), np.arange(6), (Discrete(9), Discrete(6)), lambda: AnySpaces(Discrete(6), Discrete(6))),
    ],
)
def test_an_env_that_did_not_write_the_file_is_refused(observations, actions, spaces, trained_in):
    log(observations, actions)
    with pytest.raises(pm.UsageError, match="but the policy is made for"):
        played(*spaces, spaces[0].sample(), 0, trained_in=trained_in)


@pytest.mark.parametrize(
    ("following", "space"),
    [
        (np.arange(6) + 1, Discrete(7)),
        (np.arange(6) - 1.0, Discrete(7, start=-1)),
        (np.arange(6) + 0.5, Box(-np.inf, np.inf, (1,))),
    ],
)
def test_next_observations_count_towards_the_space(following, space):
    assert open_source(log(np.arange(6), np.arange(6), next_observations=following)).spaces()[0] == space
    assert np.ravel(read("a.npz")[0]["next_obs"] + getattr(space, "start", 0)).tolist() == following.tolist()


@pytest.mark.parametrize(
    ("actions", "width", "space"),
    [
        (np.arange(6) % 2, 5, Discrete(5)),
        (np.arange(6) % 3 + 1, 3, Discrete(3, start=1)),
        (np.eye(6, 2, dtype=bool) & [True, False], 4, MultiDiscrete([2, 2])),
    ],
)
def test_masks_show_the_actions_that_were_never_taken(actions, width, space):
    assert open_source(log(np.arange(6), actions, infos={"action_mask": np.ones((6, width))})).spaces()[1] == space
    assert read("a.npz")[0]["mask"].shape[1] == width


@pytest.mark.without_xla
def test_a_mask_in_the_observations_is_learned_with_and_obeyed():
    masks = np.int8([[1, 0, 1], [0, 1, 1]] * 3)
    log({"action_mask": masks}, np.arange(6) % 2, terminals=np.arange(6) == 5, timeouts=np.zeros(6))
    seen = []
    small_job(None, "bc", {"seen": recorder(seen)}, dataset="a.npz", steps=1, hidden=[2], rollout_steps=6).run("job")
    assert seen[-1][0]["mask"][:, 0].tolist() == masks.tolist()
    assert pm.load("job").predict({"action_mask": np.eye(3)}).tolist() == [0, 1, 2]
    log({"action_mask": masks}, np.ones(6, int))
    with pytest.raises(pm.UsageError, match="an action that the same row of observations/action_mask forbids"):
        small_job(None, "bc", dataset="a.npz").run("other")


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
def test_a_text_is_named_unless_the_env_leaves_it_out(kind):
    episodes, whole = random_episodes(Dict(view=POINT), Discrete(2)), Dict(view=POINT, mission=Text(8))
    for episode in episodes:
        episode["observations"]["mission"] = ["fetch"] * len(episode["observations"]["view"])
    folder = write_minari("a-v0", episodes, whole, Discrete(2), data_format=kind)
    with pytest.raises(pm.UsageError, match=r"observations/mission is text.*FilterObservation"):
        small_job(None, dataset=folder).run("alone")
    seen = []

    class Keeper(pm.Agent):
        def act(self, obs, ctx):
            return {"action": np.zeros(len(obs["view"]), int)}

        def store_transitions(self, batch, info):
            seen.extend(batch["obs"]["view"][:, 0].tolist())

        def train(self):
            return {}

    settings = {"dataset": folder, "steps": 1, "rollout_steps": 8, "eval_every": 0}
    small_job(lambda: AnySpaces(Dict(view=POINT), Discrete(2)), Keeper, **settings).run("job")
    assert sorted(seen) == sorted(row for one in episodes for row in one["observations"]["view"][:-1].tolist())
