"""Seeded resets of ALE envs, against Gymnasium's own, which load the ROM each time."""

import subprocess
import sys

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from ale_py.env import AtariEnv

from parmod.envs.builtin.preprocessors import atari
from parmod.envs.factory import EnvMaker
from parmod.envs.restore.attributes import Attributes
from parmod.utils.archive import digest


@pytest.fixture
def loads(monkeypatch):
    """The emulators that have loaded a ROM, once for each load."""
    seen, load_game = [], AtariEnv.load_game
    monkeypatch.setattr(AtariEnv, "load_game", lambda env: (seen.append(env.ale), load_game(env))[1])
    return seen


def made(source, *wrappers, **kwargs):
    return EnvMaker.create(source, kwargs, wrappers)()


def episode(env, seed, steps=25):
    results = [env.reset(seed=seed)]
    results += [env.step(action) for action in np.random.default_rng(0).integers(env.action_space.n, size=steps)]
    frame = env.render() if env.render_mode else None
    return digest([results, frame, env.unwrapped.clone_state(include_rng=True).serialize()])


@pytest.mark.parametrize(
    ("name", "wrappers", "kwargs", "reloads"),
    [
        ("ALE/Breakout-v5", [], {"mode": 8, "difficulty": 1, "render_mode": "rgb_array"}, 0),
        ("ALE/Pong-v5", [atari], {"frameskip": 1}, 0),
        ("Seaquest-v4", [], {}, 0),
        ("ALE/DoubleDunk-v5", [], {}, 1),
        ("ALE/Adventure-v5", [], {"mode": 2}, 1),
        ("ALE/Pong-v5", [], {"sound_obs": True}, 1),
    ],
    ids=["sticky actions", "no-op starts", "random frame skip", "a load that draws", "a random start", "sound"],
)
def test_an_episode_has_the_bits_of_a_reload(loads, name, wrappers, kwargs, reloads):
    env, twin = made(name, *wrappers, **kwargs), gym.make(name, **kwargs)
    for wrapper in wrappers:
        twin = wrapper(twin)
    episode(env, 1)
    loads.clear()
    assert episode(env, 2) == episode(twin, 2)  # ALE's seed for this one is negative
    assert loads.count(env.unwrapped.ale) == reloads
    assert episode(env, None) == episode(twin, None)


def test_a_change_between_episodes_acts():
    env, twin = made("ALE/Pong-v5"), gym.make("ALE/Pong-v5")
    episode(env, 1)
    for change in (
        lambda core: core.ale.setFloat("repeat_action_probability", 0.9),
        lambda core: setattr(core, "_game_difficulty", 1),
    ):
        change(env.unwrapped)
        change(twin.unwrapped)
        assert episode(env, 2) == episode(twin, 2)


def test_a_restore_that_gives_another_start_is_followed_by_a_reload(monkeypatch):
    env = made("ALE/Pong-v5")
    first = episode(env, 1)
    monkeypatch.setattr(ale_py.ALEInterface, "restoreState", lambda ale, state: None)
    assert episode(env, 1) == first


def test_a_factorys_subclass_skips_the_reload_and_has_no_more_to_save(loads):
    class Own(AtariEnv):
        pass

    env = made(lambda: gym.wrappers.TimeLimit(Own("pong"), 100))
    attributes = Attributes(env)
    env.reset(seed=1)
    loads.clear()
    env.reset(seed=2)
    assert not loads
    assert list(attributes.get_state()["latest"]) == ["TimeLimit._elapsed_steps", "Own._np_random"]


@pytest.mark.parametrize("method", ["reset", "load_game", "seed_game"])
def test_a_subclass_with_its_own_way_is_left_alone(method):
    own = type("Own", (AtariEnv,), {method: lambda env: None, "__init__": lambda env: None})
    assert not vars(made(own))


def test_other_envs_do_not_import_ale():
    code = (
        "import sys; from parmod.envs.factory import EnvMaker; "
        "EnvMaker.create('CartPole-v1', {}, ())(); sys.exit('ale_py' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
