import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import parmod as pm
from parmod.datasets import flat_files
from parmod.datasets.dataset import Dataset
from parmod.datasets.lanes import Lanes
from parmod.datasets.sources import open_source
from tests.support.datasets import Slide, assert_equal, numbered, read, write_flat


@pytest.mark.parametrize("name", ["é, a.npz", "a.hdf5", "A.H5"])
def test_the_columns_come_through(name):
    columns = numbered()
    names = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
    names |= {"terminated": "terminals", "truncated": "timeouts"}
    assert_equal(read(write_flat(name, columns), Slide())[0], {ours: columns[own] for ours, own in names.items()})


def test_a_file_as_others_save_it_is_the_same_data():
    clean = numbered()
    other = {name: own.astype(">f8").reshape(9, -1) for name, own in clean.items()} | {"infos/qpos": np.zeros(9)}
    other["actions"] = other["actions"].ravel()
    assert read(write_flat("a.npz", clean), Slide())[1] == read(write_flat("b.h5", other), Slide())[1]
    clean["rewards"][4] += 1e-3
    assert read(write_flat("a.npz", clean), Slide())[1] != read("b.h5", Slide())[1]


def test_without_next_observations_a_timeouts_row_only_ends_the_step_before():
    columns = numbered((3, 2, 1, 3)) | {"next_observations": None}
    columns["timeouts"][-1] = False  # the log was cut
    steps, _ = read(write_flat("a.npz", columns), Slide())
    assert steps["obs"].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [3, 0], [3, 1]]
    assert steps["next_obs"].tolist() == [[0, 1], [0, 2], [1, 1], [1, 1], [3, 1], [3, 2]]
    assert steps["terminated"].tolist() == [0, 0, 0, 1, 0, 0] and steps["truncated"].tolist() == [0, 1, 0, 0, 0, 1]


def test_a_time_limit_is_never_a_termination(caplog):
    columns = numbered((3, 3, 3), terminal=())
    columns["terminals"] = columns["timeouts"].copy()  # as `done` was logged
    steps, _ = read(write_flat("a.npz", columns), Slide())
    assert not steps["terminated"].any() and steps["truncated"].sum() == 3 and not caplog.text
    read(write_flat("a.npz", columns | {"timeouts": np.zeros(9)}), Slide())
    assert "3 episodes end in terminals at 3 steps" in caplog.text
    no_flags = columns | {"timeouts": np.zeros(9), "terminals": np.zeros(9)}
    assert_equal(read(write_flat("a.npz", no_flags), Slide())[0], steps)  # by the jumps of the observations


@pytest.mark.parametrize("has_next", [True, False])
def test_a_termination_on_the_last_allowed_step_stays_one(has_next):
    columns = (
        numbered((9, 9)) | {"timeouts": np.arange(18) % 9 == 8} | ({} if has_next else {"next_observations": None})
    )
    steps, _ = read(write_flat("a.npz", columns), Slide())
    assert steps["reward"][steps["terminated"]].tolist() == [17]
    assert steps["reward"][steps["truncated"]].tolist() == [8 if has_next else 7]


@pytest.mark.parametrize("has_next", [True, False])
def test_blocks_of_any_size_read_alike(has_next, monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 6, 30)
    write_flat("a.h5", numbered(lengths, range(0, 30, 3)) | ({} if has_next else {"next_observations": None}))
    whole = read("a.h5", Slide())
    for size in (1, 50, 200):
        monkeypatch.setattr(flat_files, "_BLOCK_BYTES", size)
        assert_equal(read("a.h5", Slide()), whole)


def changed(column, row, value):
    array = numbered()[column].astype(np.float64)
    array[row] = value
    return {column: array}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": None}, r"a.npz has no column rewards. It has observations, .* and needs"),
        ({"timeouts": None}, r"no column timeouts. Without it, a time limit could pass"),
        ({"actions": np.zeros((8, 1))}, r"a.npz: the column actions has 8 rows, and rewards has 9"),
        (changed("observations", 6, np.nan), r"a.npz, episode 2, row 6: the column observations has nan"),
        (changed("next_observations", 4, 1e300), r"episode 1, row 4: the column next_observations has 1e\+300"),
        (changed("rewards", 3, -np.inf), r"episode 1, row 3: the column rewards has -inf"),
        (changed("actions", 2, 2.01), r"episode 0, row 2: the column actions has 2.01, which is outside Box"),
        (changed("terminals", 5, 0.5), r"episode 2, row 5: the column terminals has 0.5, which is neither"),
        ({"observations": np.zeros((9, 3))}, r"observations has rows of the shape \(3,\), and needs \(2,\)"),
        ({"actions": np.array(["left"] * 9)}, r"actions must hold numbers"),
        ({"rewards": np.float32(1)}, r"rewards must have a row for each step"),
        ({name: own[:0] for name, own in numbered().items()}, r"a.npz has no steps"),
    ],
)
def test_bad_data_is_named(change, message):
    with pytest.raises(pm.UsageError, match=message):
        read(write_flat("a.npz", numbered() | change), Slide())


@pytest.mark.parametrize("action", [0, 4, 1.5])
def test_a_choice_must_be_in_its_space(action):
    env = Slide.observation_space, spaces.Discrete(3, start=1)
    actions = np.array([1.0, 2, 3] * 3)
    assert read(write_flat("a.npz", numbered() | {"actions": actions}), env)[0]["action"].tolist() == [0, 1, 2] * 3
    actions[4] = action
    with pytest.raises(pm.UsageError, match=r"episode 1, row 4: the column actions has .* outside Discrete"):
        read(write_flat("a.npz", numbered() | {"actions": actions}), env)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_nothing_is_unpickled_and_other_files_are_refused():
    write_flat("a.npz", numbered() | {"actions": np.array([Trap()] * 9)})
    for name in ("b.npz", "b.h5", "b.pkl"):
        Path(name).write_bytes(pickle.dumps(Trap()))
    Path("empty").mkdir()
    causes = {"a.npz": "actions must be a plain array", "b.npz": "Cannot read", "b.h5": "Cannot read"}
    for name, cause in (
        causes | {"b.pkl": "ends in .csv, .* .npz", "empty": "no Minari", "c.npz": "no dataset"}
    ).items():
        with pytest.raises(pm.UsageError, match=cause):
            read(name)
    assert not Path("sprung").exists()


def test_spaces_come_from_the_arrays_and_unused_columns_are_named(caplog):
    obs = {"image": np.zeros((9, 8, 8), np.uint8), "room": np.arange(9) % 4, "heat": np.arange(9.0)}
    columns = numbered() | {"observations": obs, "next_observations": None, "next_obs": np.zeros(9)}
    source = open_source(write_flat("a.h5", columns | {"actions": np.arange(18.0).reshape(9, 2)}))
    expected = {"image": spaces.Box(0, 255, (8, 8), np.uint8), "room": spaces.Discrete(4)}
    expected["heat"] = spaces.Box(-np.inf, np.inf, (1,))
    assert source.spaces() == (spaces.Dict(expected), spaces.Box(np.float32([0, 1]), np.float32([16, 17])))
    assert read("a.h5")[0]["obs"]["room"].tolist() == [0, 1, 3, 0, 1, 2, 3]
    assert "Unknown column 'next_obs'. Did you mean 'next_observations'?" in caplog.text
    for actions, space in ((np.arange(9), spaces.Discrete(9)), (np.ones((9, 2), int), spaces.MultiDiscrete([2, 2]))):
        assert open_source(write_flat("a.h5", columns | {"actions": actions})).spaces()[1] == space


def test_a_tuples_parts_are_numbered():
    columns = numbered() | {"observations": tuple(np.full(9, index) for index in range(11)), "next_observations": None}
    assert open_source(write_flat("a.npz", columns)).spaces()[0] == spaces.Tuple(map(spaces.Discrete, range(1, 12)))


@pytest.mark.parametrize("has_next", [True, False])
def test_masks_belong_to_their_rows(has_next):
    masks = np.array([[1, 0], [1, 1], [0, 1], [1, 0], [0, 1]])
    columns = numbered((3, 2)) | {"actions": np.array([0, 0, 1, 0, 1]), "infos/action_mask": masks}
    steps, _ = read(write_flat("a.npz", columns | ({} if has_next else {"next_observations": None})))
    assert steps["mask"].tolist() == (masks if has_next else masks[[0, 1, 3, 4]]).tolist()
    assert steps["next_mask"].tolist() == (
        [[1, 1], [0, 1], [1, 1], [0, 1], [1, 1]] if has_next else masks[[1, 2, 4, 4]].tolist()
    )
    with pytest.raises(pm.UsageError, match="episode 1, row 3: the column actions has an action that the same row"):
        read(write_flat("a.npz", columns | {"actions": np.array([0, 0, 1, 1, 1])}))


def test_lost_rewards_jumps_and_scaled_pixels_are_named(caplog):
    columns = numbered()
    with pytest.raises(pm.UsageError, match=r"100% of the reward in .* mark those rows in terminals"):
        read(write_flat("a.npz", columns | {"rewards": columns["timeouts"], "next_observations": None}))
    read(write_flat("a.npz", columns | {"rewards": np.ones(9), "next_observations": None}))
    read(write_flat("b.npz", columns | {"next_observations": columns["next_observations"] + 1e-3}))
    assert "22% of the reward in" in caplog.text and "In 6 rows of" in caplog.text
    write_flat("c.npz", columns | {"observations": np.ones((9, 4, 4)), "next_observations": None})
    with pytest.raises(pm.UsageError, match="observations has pixels from 0 to 1"):
        read("c.npz", (spaces.Box(0, 255, (4, 4), np.uint8), Slide.action_space))


def test_lanes_lay_episodes_end_to_end():
    dataset = Dataset(open_source(write_flat("a.npz", numbered())), pm.Spec.from_env(Slide()))
    batch, ended, _ = Lanes(dataset, np.array([2, 1, 0]), 2).batch(0, 99)
    dataset.close()
    assert batch["reward"].T.tolist() == [[5, 6, 7, 8, 3], [4, 0, 1, 2, 5]]
    assert batch["first"].T.tolist() == [[1, 0, 0, 0, 1], [1, 1, 0, 0, 1]]
    assert batch["terminated"].T.tolist() == [[0, 0, 0, 0, 0], [1, 0, 0, 0, 0]]
    assert batch["truncated"].T.tolist() == [[0, 0, 0, 1, 1], [0, 0, 0, 1, 1]]
    assert (batch["next_obs"] == batch["obs"] + [0, 1]).all()
    assert ended == [(1, 7, 2, True), (0, 26, 4, False), (1, 3, 3, False)]


@pytest.mark.parametrize("change", [{}, {"next_observations": None}])
def test_rows_of_alternating_agents_need_their_env(change):
    with pytest.raises(pm.UsageError, match="the column agents changes within an episode"):
        read(write_flat("a.npz", numbered() | {"agents": np.arange(9) % 2} | change))
