"""Both ways with the real package."""

import io
import json
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import parmod as pm
from parmod.datasets import minari_folders
from parmod.testing.stand_in import RandomAgent
from parmod.utils import nest
from tests.support.datasets import Slide, assert_equal, random_episodes, read, write_minari
from tests.support.envs import AnySpaces, Masked, Walk
from tests.support.jobs import small_job
from tests.support.modules import Linear, recorder

PICTURE = spaces.Box(0, 255, (32, 36, 3), np.uint8)
OBS = spaces.Dict(
    [("z", spaces.Box(-1, 1, (2,))), ("picture", PICTURE), ("pair", spaces.Tuple([spaces.Discrete(3)] * 2))]
)
ACTION = spaces.Dict({"push": spaces.Box(-3, 1, (2,)), "gear": spaces.Discrete(4)})
SLIDE = Slide.observation_space, Slide.action_space


def as_steps(episodes):
    def of(episode):
        return {
            "obs": nest.map_nest(lambda own: own[:-1], episode["observations"]),
            "next_obs": nest.map_nest(lambda own: own[1:], episode["observations"]),
            "action": episode["actions"],
            "reward": np.float32(episode["rewards"]),
            "terminated": episode["terminations"],
            "truncated": episode["truncations"],
        }

    return nest.concatenate(list(map(of, episodes)))


def opened(folder):
    return [vars(episode) for episode in minari.MinariDataset(Path(folder, "data"))]


@pytest.mark.parametrize(("kind", "jpeg"), [("hdf5", False), ("hdf5", True), ("arrow", False), ("parquet", True)])
def test_parmod_reads_minaris(kind, jpeg, monkeypatch):
    monkeypatch.setattr(minari_folders, "_EPISODES_AT_ONCE", 2)
    episodes = random_episodes(OBS, ACTION)
    folder = write_minari("lab/a-v1", episodes, OBS, ACTION, data_format=kind, jpeg_encoding=jpeg)
    steps, digest = read(folder)
    assert_equal(steps, as_steps(opened(folder) if jpeg else episodes))
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
    assert read("lab/a-v1")[1] == read(f"{folder}/data")[1] == digest


class Logged(gym.Wrapper):
    episodes = []

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs, self.rest = [obs], []
        return obs, info

    def step(self, action):
        obs, *outcome, info = self.env.step(action)
        self.obs.append(obs)
        self.rest.append(
            dict(zip(["actions", "rewards", "terminations", "truncations"], [action, *outcome], strict=True))
        )
        if any(outcome[1:]):
            self.episodes.append({"observations": nest.stack(self.obs)} | nest.stack(self.rest))
        return obs, *outcome, info


@pytest.mark.parametrize("noise", [0, 0.5])
def test_minari_reads_what_the_env_gave_and_got(noise, monkeypatch):
    def env():
        return Logged(gym.wrappers.TimeLimit(AnySpaces(OBS, ACTION), 3))

    small_job(env, RandomAgent, steps=1, rollout_steps=1, eval_every=0).run("job")
    monkeypatch.setattr(Logged, "episodes", [])
    monkeypatch.setenv("MINARI_DATASETS_PATH", "home")
    facts = pm.collect("job", "home/lab/mine-v2", 10, noise=noise)
    with pytest.raises(pm.UsageError, match="named like plain-v0"):
        pm.collect("job", "home/plain", 1)
    dataset = minari.load_dataset("lab/mine-v2")
    assert list(minari.list_local_datasets()) == ["lab/mine-v2"]
    assert dataset.spec.dataset_name == "mine"
    assert dataset.observation_space == OBS and list(dataset.observation_space) == list(OBS)
    assert (dataset.total_episodes, dataset.total_steps) == (10, facts["steps"])
    by_start = {own["observations"]["z"][0].tobytes(): own for own in Logged.episodes}
    ours = opened("home/lab/mine-v2")
    assert_equal(as_steps(ours), as_steps([by_start.pop(own["observations"]["z"][0].tobytes()) for own in ours]))
    assert_equal(read("lab/mine-v2")[0], as_steps(ours))
    assert {own["terminations"][-1] for own in ours} == {True, False}


class Still(RandomAgent):
    def act(self, obs, ctx):
        return {"action": {"push": np.full((len(obs), 2), -1.0), "gear": np.zeros(len(obs), int)}}


def test_noise_has_the_stated_size_and_follows_the_seed():
    small_job(lambda: AnySpaces(spaces.Discrete(2, start=5), ACTION), Still, steps=1, eval_every=0).run("job")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        pm.collect("job", name, 200 if name == "a" else 20, noise=0.2, seed=seed)
    actions = read("a")[0]["action"]
    assert actions["push"].std() == pytest.approx(0.4, abs=0.03)
    assert (actions["gear"] != 0).mean() == pytest.approx(0.15, abs=0.04)
    pm.collect("job", "d", 20, noise=0.2, seed=1)
    assert read("b")[1] == read("d")[1] != read("c")[1]
    assert set(np.concatenate([own["observations"] for own in opened("a")])) == {5, 6}


def test_masks_go_both_ways():
    small_job(Masked, "dqn", steps=30, rollout_steps=30, hidden=[4], eval_every=0).run("job")
    pm.collect("job", "played", 5, noise=1)
    pm.collect("job", "replayed", replay=True)
    played, replayed = read("played")[0], read("replayed")[0]
    assert_equal([played["mask"], played["next_mask"]], [played["obs"] > 0, played["next_obs"] > 0])
    assert_equal(replayed["next_mask"], replayed["next_obs"] > 0)


def test_a_replay_buffer_is_written_whole_after_it_has_wrapped(cli):
    seen, settings = [], {"envs_per_worker": 2, "rollout_steps": 10, "buffer_size": 50, "hidden": [4]}
    small_job(Walk, "dqn", {"seen": recorder(seen)}, steps=80, eval_every=0, **settings).run("job")
    assert "50 steps" in cli("collect", "job", "--replay", "--out", "a")[1]
    steps, batch = read("a")[0], nest.concatenate([batch for batch, _ in seen])
    batch["truncated"] = batch["truncated"] | (np.arange(40)[:, None] == 39) & ~batch["terminated"]
    expected = {name: batch[name][-25:].reshape(50, *own.shape[1:]) for name, own in steps.items()}
    assert_equal(
        *({name: own[side["next_obs"][:, 0].argsort()] for name, own in side.items()} for side in (steps, expected))
    )


def test_a_registered_env_can_be_recovered_and_mistakes_are_refused(cli):
    pm.register_module("linear", Linear)
    small_job("Pendulum-v1", "linear", steps=5, env_kwargs={"g": 3.0}).run("job")
    assert cli("collect", "job", "--episodes", 2, "--set", "eval_max_steps=7", "--out", "my data")[0] == 0
    dataset = minari.MinariDataset("my data/data")
    assert dataset.recover_environment().unwrapped.g == 3 and dataset.spec.dataset_id == "my-data-v0"
    assert [(len(own), own.truncations[-1], own.terminations.any()) for own in dataset] == [(7, True, False)] * 2
    for flags, cause in [
        ("--episodes 1 --out job", "exists already"),
        ("--episodes 1 --out a.npz", "is a folder"),
        ("--out a", "either --episodes"),
        ("--episodes 1 --noise -1 --out a", "--noise must be at least 0"),
        ("--episodes 1 --set lr=1 --set eval_max_steps=2 --out a", "lr has no say"),
        ("--replay --noise 1 --out a", "written as it is"),
        ("--replay --out a", "must have one ReplayBuffer"),
    ]:
        status, _, errors = cli("collect", "job", *flags.split())
        assert status == 2 and cause in errors
    assert sorted(path.name for path in Path().iterdir()) == ["job", "my data"]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("rewards", None, r"a-v0, episode 2: .*'rewards' doesn't exist"),
        ("observations/z", None, r"a-v0, episode 2: the column observations/z is missing"),
        ("observations/z", np.zeros((4, 2)), r"episode 2: the column observations/z has 4 rows, and 4 rewards need 5"),
        ("truncations", np.zeros(3), r"episode 2: the column truncations has 3 rows"),
        ("rewards", [0, 0, np.nan, 0], r"episode 2, step 2: the column rewards has nan"),
        ("actions/gear", [0, 4, 0, 0], r"episode 2, step 1: the column actions/gear has 4, which is outside"),
        ("actions/push", np.full((4, 2), 1.5), r"episode 2, step 0: the column actions/push has 1.5"),
    ],
)
def test_bad_data_is_named(column, value, message):
    folder = write_minari("a-v0", random_episodes(OBS, ACTION), OBS, ACTION)
    with h5py.File(f"{folder}/data/main_data.hdf5", "a") as file:
        del file[f"episode_2/{column}"]
        if value is not None:
            file[f"episode_2/{column}"] = value
    with pytest.raises(pm.UsageError, match=message):
        read(folder)


def test_an_image_must_be_a_jpeg():
    """Pillow would run Ghostscript on another of the formats that it knows."""
    folder, png = write_minari("a-v0", random_episodes(OBS, ACTION), OBS, ACTION), io.BytesIO()
    Image.fromarray(PICTURE.sample()).save(png, "PNG")
    with h5py.File(f"{folder}/data/main_data.hdf5", "a") as file:
        del file["episode_1/observations/picture"]
        file["episode_1/observations/picture"] = [np.frombuffer(png.getvalue(), np.uint8)] * 2
    with pytest.raises(pm.UsageError, match="episode 1: cannot identify image"):
        read(folder)


def test_an_end_without_a_flag_is_a_truncation_and_infos_are_columns():
    episodes = random_episodes(*SLIDE, lengths=[2])
    episodes[0] |= {"truncations": np.zeros(2, bool), "infos": {"cost": np.array([9.0, 1, 2])}}
    steps, _ = read(write_minari("a-v0", episodes, *SLIDE), info_keys=["cost"])
    assert steps["truncated"].tolist() == [0, 1] and not steps["terminated"].any() and steps["cost"].tolist() == [1, 2]


@pytest.mark.parametrize("has_spaces", [True, False])
def test_an_env_spec_runs_no_code(has_spaces, monkeypatch):
    path = Path(write_minari("a-v0", random_episodes(*SLIDE), *SLIDE), "data/metadata.json")
    Path("trap.py").write_text("open('sprung', 'w').close()")
    monkeypatch.syspath_prepend(".")
    about = json.loads(path.read_text())
    about["env_spec"] = about["eval_env_spec"] = gym.envs.registration.EnvSpec("Trap-v0", "trap:Env").to_json()
    path.write_text(json.dumps({key: own for key, own in about.items() if has_spaces or "space" not in key}))
    small_job(Slide, dataset="minari/a-v0", steps=2, eval_every=1).run("with env")
    if has_spaces:
        small_job(None, dataset="minari/a-v0", steps=2, eval_every=1).run("alone")
    else:
        with pytest.raises(pm.UsageError, match="does not state its spaces"):
            small_job(None, dataset="minari/a-v0").run("alone")
    assert not Path("sprung").exists() and "trap" not in sys.modules
