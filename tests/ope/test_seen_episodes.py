import numpy as np
import pytest

from parmod.ope.seen_episodes import Seen, fingerprints, overlap
from parmod.utils import nest


def keys_of(obs, length=1):
    steps = {"obs": np.float32(obs).reshape(-1, 1), "action": np.zeros(np.size(obs), np.int32)}
    starts = np.arange(0, np.size(obs), length)
    return fingerprints(starts, np.full(len(starts), length), lambda rows: nest.rows_at(steps, rows))


@pytest.mark.parametrize("states", [4, 300, 3_000, 10**6])
def test_old_episodes_are_found_and_new_ones_are_not(states):
    rng = np.random.default_rng(0)
    old, new, is_trained_on = (
        rng.integers(states, size=1_200),
        rng.integers(states, size=3_000),
        rng.random(1_200) < 0.7,
    )

    def found_in(*parts):
        return overlap(keys_of(np.concatenate(parts)), [Seen(keys_of(old), is_trained_on)])

    for size in (100, 1_200, 3_000):
        assert (found := found_in(new[:size])).is_certain and found.trained_on.mean() < 0.04
    found = found_in(new[:500], old[10:1_000], new[500:600])
    assert found.is_certain and (found.trained_on[500:1_490] == is_trained_on[10:1_000]).mean() > 0.99
    assert found.held_out[500:1_490].sum() == pytest.approx((~is_trained_on[10:1_000]).sum(), abs=5)
    shuffled = found_in(old[order := rng.permutation(1_200)[:900]])
    is_resolved = (shuffled.trained_on == is_trained_on[order]).mean() > 0.99
    assert is_resolved if states == 10**6 else states == 4 or not shuffled.is_certain


def test_an_episode_that_has_gone_on_is_the_same_one():
    obs = np.random.default_rng(0).random((50, 4))
    assert overlap(keys_of(obs, 4), [Seen(keys_of(obs[:, :3], 3), np.ones(50, bool))]).trained_on.all()
