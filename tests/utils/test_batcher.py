import numpy as np
import pytest

from parmod.utils import archive
from parmod.utils.batcher import IS_SPLIT, Batcher
from tests.support.streams import episodes_in


class Source:
    """Lanes that give rows at their own rates. A row's `reward` is 10,000 times its lane plus its number there."""

    def __init__(self, rates, end_rate, seed=0):
        self.rates, self.end_rate, self.rng = np.array(rates), end_rate, np.random.default_rng(seed)
        self.counts, self.has_ended, self.ends = np.zeros(len(rates), int), np.ones(len(rates), bool), set()

    def rows(self, length):
        lanes, rows = np.arange(len(self.rates)).repeat(self.rng.binomial(length, self.rates)), []
        for lane in lanes:
            number, ends = 10_000 * lane + self.counts[lane], self.rng.random() < self.end_rate
            rows.append((number, self.has_ended[lane], ends, False, False))
            self.counts[lane], self.has_ended[lane] = self.counts[lane] + 1, ends
            self.ends |= {number} if ends else set()
        names = "reward", "first", "terminated", "truncated", IS_SPLIT
        return lanes, dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=False))


def batches_of(source, width, length, patience, rounds=150, *, resumes=False):
    batcher, batches = Batcher(width), []
    for _ in range(rounds):
        batcher.add(*source.rows(length))
        batches += batcher.batches(length, patience, looks_ahead=True)
        assert not batcher.take_late_cuts().any()
        state = archive.from_bytes(archive.to_bytes(batcher.get_state()))
        assert sum(size for *_, size in state["queues"]) < width * (length + 1 + patience)
        if resumes:
            (batcher := Batcher(width)).set_state(state)
    return batches, state["rows"]


@pytest.mark.parametrize("seed", range(25))
def test_every_row_comes_once_and_follows_the_one_before_unless_that_is_flagged(seed):
    rng = np.random.default_rng(seed)
    rates, end_rate = rng.random(rng.integers(1, 7)) ** 2 * 0.9 + 0.1, rng.choice([0, 0.02, 0.3])
    shape = rng.integers(1, 6), rng.integers(2, 7), rng.choice([0, 3, 9])
    batches, waiting = batches_of(source := Source(rates, end_rate, seed), *shape, rounds=80)
    numbers = np.concatenate([*(batch["reward"].ravel() for batch in batches), waiting["reward"] if waiting else []])
    assert sorted(numbers) == [10_000 * lane + row for lane, count in enumerate(source.counts) for row in range(count)]
    for episode in episodes_in(batches):
        assert set(np.diff([row["reward"] for row in episode])) <= {1}
        assert [row["first"] for row in episode] == [True] + [False] * (len(episode) - 1)
        assert episode[-1]["truncated"] == episode[-1][IS_SPLIT] == (episode[-1]["reward"] not in source.ends)
    resumed, _ = batches_of(Source(rates, end_rate, seed), *shape, rounds=80, resumes=True)
    assert archive.digest(resumed) == archive.digest(batches)


@pytest.mark.parametrize(
    ("rates", "end_rate", "width"),
    [([1, 1, 1], 0, 3), ([1, 0, 0], 0.3, 3), ([1, 0.5, 0.1], 0.3, 3), ([0.5] * 6, 0.3, 2)],
)
def test_nothing_is_cut_while_lanes_keep_pace_or_whole_episodes_fill_the_columns(rates, end_rate, width):
    batches, _ = batches_of(Source(rates, end_rate), width, 4, 128)
    assert len(batches) > 35 and not any(batch["truncated"].any() for batch in batches)


def test_one_endless_episode_is_cut_into_long_pieces():
    batches, _ = batches_of(Source([1], 0), 3, 4, 20)
    assert len(batches) > 40 and min(map(len, episodes_in(batches))) >= 20


def test_a_cut_after_the_last_row_has_gone_is_reported_once():
    batcher = Batcher(2)
    batcher.add(*Source([1, 1], 0).rows(3))
    assert len(list(batcher.batches(3, 9, looks_ahead=False))) == 1
    assert batcher.cut(np.array([1])) == []
    assert [batcher.take_late_cuts().tolist() for _ in range(2)] == [[False, True], [False, False]]


def test_waiting_rows_survive_another_width():
    source, narrow, wide = Source([1, 1], 0), Batcher(2), Batcher(3)
    narrow.add(*source.rows(3))
    wide.set_state(narrow.get_state())
    [batch] = wide.batches(2, 0, looks_ahead=False)
    assert batch["reward"].T.tolist() == [[0, 1], [10_000, 10_001], [2, 10_002]]
    assert batch["truncated"].T.tolist() == [[False, True], [False, True], [True, False]]
