import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import parmod as pm
from parmod.envs.builtin.boxes import TASKS, Boxes

CHAINS = [[], [1], [1, 2], [3], [4]]


def play(env, seed, task, fetched):
    """Walk to each of the `fetched` objects, and then to the goal."""
    obs, _ = env.reset(seed=seed, options={"task": task})
    fetched = list(fetched)
    while True:
        fetched = [index for index in fetched if not obs["touched"][index - 1]]
        way = (obs["positions"][fetched[0]] if fetched else obs["goal"]) - obs["positions"][0]
        obs, reward, terminated, truncated, info = env.step(2 * way)
        assert env.observation_space.contains(obs)
        if terminated or truncated:
            assert info == {"is_success": terminated, TASKS[task]: terminated}
            assert reward == pytest.approx(10 * terminated - 0.1 * np.linalg.norm(obs["positions"][task] - obs["goal"]))
            return terminated


def test_a_scripted_player_reaches_the_ceiling():
    env = Boxes(max_steps=50)
    rates = [np.mean([play(env, seed, task, chain) for seed in range(60)]) for task, chain in enumerate(CHAINS)]
    assert rates[:3] == [1, 1, 1] and 0.35 < rates[3] < 0.65 and rates[4] == 0


def test_the_heavy_object_needs_the_tool():
    env = Boxes()
    env.reset(seed=0)
    for has_tool in (False, True):
        positions = np.array([[0, 0], [0, 0] if has_tool else [5, 5], [1.2, 0], [-5, 5], [-5, -5]], np.float32)
        held = np.array([True, has_tool, False, False, False])
        env.set_state(env.get_state() | {"positions": positions, "held": held, "touched": held})
        assert env.step(np.array([1.0, 0.0]))[0]["positions"][2, 0] == pytest.approx(0.5 if has_tool else 1.2)


def test_its_state_carries_over_to_another_env():
    one, other = Boxes(), Boxes()
    one.reset(seed=3)
    other.set_state(one.get_state())
    for action in np.random.default_rng(0).uniform(-1, 1, (30, 2)):
        np.testing.assert_equal(one.step(action), other.step(action))


def test_it_keeps_to_the_api_and_draws_things_where_they_are():
    env = Boxes(render_mode="rgb_array")
    check_env(env, skip_render_check=True)
    x, y = (env.reset(seed=0)[0]["positions"][1] + 6) / 12 * 255
    assert env.render()[255 - round(y), round(x)].tolist() == [255, 127, 14]
    with pytest.raises(pm.UsageError, match="tasks 0 to 4"):
        env.reset(options={"task": 5})
