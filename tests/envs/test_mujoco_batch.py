"""The vector env on mujoco.batch."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest

import parmod as pm
from parmod.envs.mujoco_batch import MujocoBatchEnv
from parmod.runtime.config.resolved import resolve
from tests.support.jobs import assert_resumes_exactly, small_job

SLIDER = """
<mujoco><option timestep="0.01" gravity="0 0 0"/>
  <worldbody><body name="puck"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body></worldbody>
  <actuator><motor joint="x" ctrlrange="-2 2"/></actuator>
</mujoco>"""


class Puck(MujocoBatchEnv):
    """Each episode has its own mass and target. It is paid for getting nearer."""

    frame_skip, max_episode_steps = 10, 7

    def __init__(self, num_envs):
        self.targets = np.zeros(num_envs)
        super().__init__(mujoco.MjModel.from_xml_string(SLIDER), num_envs)
        self.masses = self.batch.expand("body_mass")

    def start(self, rows):
        self.masses[rows, 1], self.targets[rows] = self.np_random.uniform(1, 3, (2, len(rows)))

    def observe(self):
        return {"speed": self.batch.qvel, "gap": (self.targets - self.batch.xpos[:, 1, 0])[:, None]}

    def advance(self, action):
        before = np.abs(self.observe()["gap"][:, 0])
        self.simulate(action)
        return before - np.abs(self.observe()["gap"][:, 0]), self.batch.qpos[:, 0] < -0.05, {"mass": self.masses[:, 1]}


@pytest.mark.parametrize("name", ["HalfCheetah", "Hopper", "Walker2d"])
def test_a_runner_follows_gymnasiums_step_by_step(name):
    ours, theirs = pm.lookup("env", f"parmod/Batch{name}")(3), gym.make_vec(f"{name}-v5", 3, "sync")
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.max_episode_steps == theirs.envs[0].spec.max_episode_steps
    ours.action_space.seed(0)
    ours.reset(seed=0)
    ended, ends = np.ones(3, bool), 0
    for _ in range(300):
        for row in np.flatnonzero(ended):
            theirs.envs[row].reset(seed=0)
            theirs.envs[row].unwrapped.set_state(ours.batch.qpos[row], ours.batch.qvel[row])
        action = ours.action_space.sample()
        obs, reward, ended, _, info = ours.step(action)
        for row, env in enumerate(theirs.envs):
            their_obs, their_reward, has_terminated, _, their_info = env.step(action[row])
            np.testing.assert_allclose(obs[row], their_obs, atol=1e-9)
            assert (reward[row], ended[row]) == (pytest.approx(their_reward, abs=1e-6), has_terminated)
            assert {key: info[key][row] for key in info} == pytest.approx({key: their_info[key] for key in info})
        ours.reset(options={"reset_mask": ended})
        ends += ended.sum()
    assert ends > 10 or name == "HalfCheetah"


@pytest.mark.parametrize("name", ["HalfCheetah", "Hopper", "Walker2d"])
def test_it_starts_like_gymnasiums_and_takes_its_presets(name):
    theirs = gym.make(f"{name}-v5")
    starts = pm.lookup("env", f"parmod/Batch{name}")(1000).reset(seed=0)[0]
    their_starts = np.array([theirs.reset(seed=seed)[0] for seed in range(1000)])
    quartiles = [np.quantile(rows, [0.05, 0.5, 0.95], 0) for rows in (starts, their_starts)]
    assert (np.abs(np.subtract(*quartiles)) < 0.3 * their_starts.std(0)).all()
    ours, twins = (resolve(small_job(env, "sac")).stored() for env in (f"parmod/Batch{name}", f"{name}-v5"))
    assert (ours["modules"], ours["job"]) == (twins["modules"], twins["job"] | {"vector": True})


def test_each_env_has_its_own_model_values_and_current_derived_fields():
    env = Puck(4)
    assert env.single_action_space == gym.spaces.Box(-2, 2) and list(env.single_observation_space) == ["speed", "gap"]
    env.reset(seed=0)
    obs, *_, info = env.step(np.full((4, 1), 2.0))
    assert len(set(info["mass"])) == 4
    np.testing.assert_allclose(obs["speed"][:, 0], 2 / info["mass"] * 0.1)
    np.testing.assert_allclose(obs["gap"][:, 0], env.targets - env.batch.qpos[:, 0])


@pytest.mark.parametrize("name", ["puck", "hopper"])
def test_a_state_goes_on_to_the_same_bits_on_any_threads(name, monkeypatch):
    def play(env, steps):
        results = []
        for action in np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape)):
            _, reward, terminated, truncated, _ = env.step(action)
            env.reset(options={"reset_mask": terminated | truncated})
            results.append(reward.tolist())
        return results

    make = Puck if name == "puck" else pm.lookup("env", "parmod/BatchHopper")
    env = make(4)
    monkeypatch.setattr("parmod.system.libraries.default_threads", lambda: 3)
    other = make(4)
    assert (env.batch.nthread, other.batch.nthread) == (1, 3)
    env.reset(seed=0)
    play(env, 17)
    other.set_state(env.get_state())
    other.targets = np.copy(getattr(env, "targets", 0))  # a job restores such attributes
    assert play(other, 60) == play(env, 60)


@pytest.mark.without_xla
def test_a_job_resumes_exactly_within_episodes():
    assert_resumes_exactly(
        small_job(Puck, "ppo", hidden=[8], envs_per_worker=3, rollout_steps=5, eval_every=30), [15, 30], 60
    )


def test_an_unstable_simulation_is_an_error():
    env = Puck(2)
    env.reset(seed=0)
    env.batch.qvel[1] = 1e20
    with pytest.raises(pm.ParmodError, match="Puck has become unstable"):
        env.step(np.zeros((2, 1)))


def test_a_field_that_steps_do_not_compute_is_refused():
    with pytest.raises(pm.UsageError, match="need not compute cfrc_ext"):
        Puck(2).batch.body("puck").cfrc_ext  # noqa: B018
