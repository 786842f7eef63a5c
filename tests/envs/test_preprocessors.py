import logging
import sys

import gymnasium as gym
import numpy as np
import pytest

import parmod as pm
from parmod.envs.builtin.preprocessors import minatar
from parmod.envs.factory import EnvMaker, canonical_env_name
from parmod.utils.errors import UsageError
from tests.support.jobs import assert_resumes_exactly, metrics

BREAKOUT, LEFT, RIGHT = "MinAtar/Breakout-v1", 1, 2


@pytest.fixture
def unregistered(monkeypatch):
    for name in [name for name in gym.registry if name.startswith("MinAtar/")]:
        monkeypatch.delitem(gym.registry, name)


def test_its_ids_need_no_import(unregistered):
    assert canonical_env_name("minatar/breakout") == BREAKOUT
    with pytest.raises(UsageError, match="Did you mean 'MinAtar/Breakout-v1'"):
        canonical_env_name("MinAtar/Brekout-v1")


def test_a_missing_package_names_the_extra(unregistered, monkeypatch):
    monkeypatch.setitem(sys.modules, "minatar.gym", None)
    with pytest.raises(UsageError, match="needs the 'minatar' extra"):
        canonical_env_name(BREAKOUT)


def test_an_env_of_the_users_own_under_such_a_name_needs_no_package(unregistered, monkeypatch):
    monkeypatch.setitem(sys.modules, "minatar.gym", None)
    pm.register_env("MinAtar/Mine", lambda: None)
    assert canonical_env_name("MinAtar/Mine") == "MinAtar/Mine"


@pytest.mark.parametrize(("wrappers", "paddle"), [((), 3), ((minatar,), 4)])
def test_the_preprocessor_ends_a_sticky_action_with_its_episode(wrappers, paddle):
    env = EnvMaker.create(canonical_env_name(BREAKOUT), {"sticky_action_prob": 0}, wrappers)()
    env.reset(seed=0)
    env.step(LEFT)
    env.unwrapped.game.sticky_action_prob = 1
    env.reset(seed=0)  # with the paddle in column 4
    assert np.argmax(env.step(RIGHT)[0][9, :, 0]) == paddle


def test_the_preprocessor_leaves_another_env_alone_with_one_warning(caplog):
    env = gym.make("CartPole-v1")
    assert minatar(env) is minatar(env) is env
    assert caplog.text.count("CartPoleEnv is no MinAtar env") == 1


@pytest.mark.slow
@pytest.mark.without_xla
def test_a_preset_resumes_exactly_and_exports_in_silence(cli, monkeypatch):
    job = pm.Job(BREAKOUT, {"agent": "pqn"}, env_kwargs={"sticky_action_prob": 0.5}, rollout_steps=16, eval_every=512)
    assert_resumes_exactly(job, [512], 1024)
    assert metrics("resumed")[-1]["eval_return"] == metrics("unbroken")[-1]["eval_return"]
    monkeypatch.setattr(logging.root, "handlers", [])
    status, _, errors = cli("export", "resumed")
    assert (status, errors, logging.root.handlers) == (0, "", [])
