"""reset_options and videos with vector envs."""

import gymnasium as gym
import imageio.v2 as imageio
import pytest

import parmod as pm
from parmod.utils import nest
from tests.support.hierarchies import Clock, Keeper
from tests.support.jobs import assert_resumes_exactly
from tests.support.streams import SHAPE, Obeys, RelayTeams, episodes_in, relays


class Named(Clock):
    """Its name, which comes from the options, sets the length of its episode."""

    def reset(self, *, seed=None, options=None):
        self.episode = -1
        return super().reset(seed=seed, options=options)


def named(num_envs, mode, kind="Sync"):
    return getattr(gym.vector, f"{kind}VectorEnv")([Named] * num_envs, autoreset_mode=mode)


class Names(Keeper):
    def reset_options(self, ctx):
        return {"name": 10 * ctx.env + int(ctx.rng.integers(9))}


@pytest.mark.parametrize(
    "kwargs", [{"mode": "NextStep"}, {"mode": "SameStep"}, {"mode": "Disabled"}, {"mode": "NextStep", "kind": "Async"}]
)
def test_each_sub_env_begins_each_episode_with_its_own_options(kwargs):
    job = pm.Job(named, {"agent": Names}, vector=True, env_kwargs=kwargs, **SHAPE | {"envs_per_worker": 3})
    assert_resumes_exactly(job, [12, 96], 240)
    agent = pm.load("resumed", job=job)
    names = nest.concatenate(agent.batches)["obs"][..., 0]
    assert (names // 10 == [0, 1, 2]).all() and len(set(names[:, 1])) > 3
    played = [(episode[0]["obs"][0], len(episode)) for episode in episodes_in(agent.batches)]
    reported = [(episode.options["name"], episode.length) for info in agent.infos for episode in info.episodes]
    assert sorted(played) == sorted(reported) and all(length == 4 + name % 9 for name, length in played)


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_options_are_refused_under_a_wrapper_that_resets_all_sub_envs(wrapper):
    def make(num_envs):
        return getattr(gym.wrappers.vector, wrapper)(named(num_envs, "NextStep"))

    with pytest.raises(pm.UsageError, match=f"which the vector {wrapper} cannot do"):
        pm.Job(make, {"agent": Names}, vector=True, steps=8, **SHAPE).run("job")


@pytest.mark.parametrize("env", [relays, RelayTeams])
def test_a_video_shows_the_first_sub_env(env, cli):
    job = pm.Job(env, {"agent": Obeys}, vector=True, steps=1, **SHAPE)
    job.run("job")
    assert cli("eval", "job", "--episodes", 2, "--video", "a.gif", job=job)[0] == 0
    assert [frame[0, 0, 0] for frame in imageio.mimread("a.gif")][:3] == [40, 80, 120]
