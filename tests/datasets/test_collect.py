"""What `collect` writes is what the env gave, and none of its secrets."""

import gymnasium as gym
import minari
import numpy as np
import pytest

import parmod as pm
from tests.support.datasets import Slide, read
from tests.support.jobs import contents, small_job
from tests.support.modules import Linear


def assert_is_slides(folder):
    steps = read(folder)[0]
    assert steps["obs"][:, 1].tolist() == [0, 1, 2, 3, 4] * (len(steps["reward"]) // 5)
    assert (steps["next_obs"] == steps["obs"] + [0, 1]).all()
    assert steps["reward"] == pytest.approx(-np.abs(steps["action"][:, 0] - 1))


def normalised():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Slide()))


def slides(num_envs):
    return gym.vector.SyncVectorEnv([Slide] * num_envs)


def normalised_slides(num_envs):
    return gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.NormalizeObservation(slides(num_envs)))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (normalised, {}),
        (normalised, {"returns": "wrapped"}),
        (slides, {"vector": True}),
        (normalised_slides, {"vector": True}),
    ],
)
def test_new_episodes_hold_the_envs_own_steps(env, settings):
    small_job(env, steps=20, eval_every=0, **settings).run("job")
    assert pm.collect("job", "out", 25, noise=0.3)["steps"] == 125
    assert_is_slides("out")


class Bonus(Linear):
    def annotate(self, batch):
        return {"reward": batch["reward"] + 1}


@pytest.mark.parametrize(
    ("env", "agent", "cause"),
    [
        (normalised, "td3", "normalising wrapper"),
        (Slide, pm.module("td3", clip_reward=True), "clip_reward"),
        (Slide, pm.module("td3", view=lambda batch: {"reward": batch["reward"] + 1}), "a view"),
        (Slide, type("Curious", (pm.lookup("module", "td3"),), {"annotate": Bonus.annotate}), "annotate"),
    ],
)
def test_a_buffer_that_holds_other_numbers_is_refused(env, agent, cause):
    small_job(env, agent, steps=5, rollout_steps=5, hidden=[2], eval_every=0).run("job")
    with pytest.raises(pm.UsageError, match=f"{cause}.* other numbers than the env gave"):
        pm.collect("job", "out", replay=True)


@pytest.mark.without_xla
def test_a_helper_that_only_adds_columns_is_no_obstacle():
    helper = {"model": pm.module("forward_model", hidden=[2], bonus=0)}
    small_job(Slide, "td3", helper, steps=10, rollout_steps=5, hidden=[2], eval_every=0).run("job")
    pm.collect("job", "out", replay=True)
    assert_is_slides("out")


class Remote(Slide):
    def __init__(self, api_key, database, level):
        self.level = level


def test_no_secret_reaches_the_dataset(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Remote-v0", f"{__name__}:Remote", kwargs={"api_key": "hunter2"})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    arguments = {"database": "postgresql://me:hunter2@localhost/prices", "level": 3}
    small_job("Remote-v0", steps=1, eval_every=0, env_kwargs=arguments).run("job")
    pm.collect("job", "out", 1, env_kwargs=arguments)
    assert not [name for name, content in contents("out").items() if b"hunter2" in content]
    assert minari.MinariDataset("out/data").recover_environment().unwrapped.level == 3
