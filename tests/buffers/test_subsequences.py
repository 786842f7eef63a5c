import numpy as np
import pytest

from parmod.buffers import ReplayBuffer

TIME, ENVS = 50, 3


def filled(capacity=120, **options):
    """An observation is 100 times its env plus its time. Every seventh step of an env ends an episode."""
    buffer, obs = ReplayBuffer(capacity, seed=0, **options), np.arange(TIME)[:, None] + 100.0 * np.arange(ENVS)
    ended = obs % 7 == 6
    batch = {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": obs, "terminated": ended}
    buffer.add(batch | {"truncated": np.zeros_like(ended)})
    return buffer, batch | {"truncated": ended}


def test_runs_follow_one_env_across_episodes_and_stay_inside_the_buffer():
    sample, runs = filled(n_step=3, gamma=1)[0]._sample_subsequences(4, 5, 200, 2, 0.5)
    rows, every = sample["obs"].reshape(200, 5, 4), runs.read("obs")
    assert (np.diff(every[:, :7], axis=1) == 1).all() and (every[:, 2:7] == rows).all()
    assert (every % 100).min() == 10 and (rows % 100).min() == 12 and (every % 100).max() == (rows % 100).max() == 49
    assert (runs.restart[:, 1:7] == (every[:, 1:7] % 7 == 0)).all()
    assert (runs.outside_obs() == every[:, [0, 1, 7, 8]]).all()
    last = np.minimum(sample["obs"] + np.minimum(2, 6 - sample["obs"] % 7), sample["obs"] // 100 * 100 + 49)
    assert (sample["next_obs"] == last + 1).all() and (runs.read_last("action") == last).all()
    assert (np.take_along_axis(every[:, 2:].reshape(200, -1), runs.last, 1) == last).all()


def test_an_episodes_first_steps_are_learned_from_as_often_as_its_last():
    obs = filled(150)[0]._sample_subsequences(50, 4, 400, 3, 0.5)[0]["obs"].astype(int)
    counts = np.unique(obs[(obs % 100 >= 10) & (obs % 100 < 42)], return_counts=True)[1]
    assert len(counts) == 32 * ENVS and counts == pytest.approx(obs.size / 150, rel=0.15)


def test_a_run_is_drawn_and_weighted_by_the_sum_of_its_priorities():
    buffer = filled(150, alpha=1.0)[0]
    buffer.update_priorities(np.array([20 * ENVS]), np.array([37.0]))
    sample = buffer._sample_subsequences(50, 4, 400, 0, 0.5)[0]
    rows, weight = (sample[name].reshape(400, 4, 50) for name in ("obs", "weight"))
    has_it = (rows == 20).any(1)
    assert has_it.mean() == pytest.approx(40 / 186, rel=0.05)  # four runs of 37 + 3, each drawn through four steps
    np.testing.assert_allclose(weight, np.where(has_it, 0.1**0.5, 1)[:, None].repeat(4, 1), rtol=1e-6)


def test_a_buffer_saved_without_the_episode_columns_takes_whole_batches(caplog):
    buffer, batch = filled()
    buffer.save("old")
    restored = ReplayBuffer(120)
    restored.restore("old")
    restored.add(batch | {"first": batch["terminated"], "carry": batch["obs"], "obs": batch["obs"] + 1000})
    assert restored.sample(9)["obs"].min() >= 1000 and "first" not in restored.sample(1)
    assert "has no column carry or first" in caplog.text
