from types import SimpleNamespace

import pytest

from parmod.runtime.loop.collectors.seating import Seating


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr("parmod.runtime.loop.collectors.seating.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def play(seating, waiting):
    """`waiting` is such as "a0 b0 a1". Returns the round's batches, the seats that break off, and if it goes on."""
    items = [{"worker": name[0], "serial": int(name[1:]), "seconds": 1.0, "name": name} for name in waiting.split()]
    if (chosen := seating.choose(items)) is None:
        return None
    is_broken, goes_on = seating.seat(chosen)
    return " ".join(item["name"] for item in chosen), is_broken.nonzero()[0].tolist(), goes_on


def test_each_worker_keeps_its_seat_whichever_comes_first(clock):
    seating = Seating(2, 1, is_paced=True)
    assert play(seating, "a0 a1") is None
    assert play(seating, "a0 a1 b0") == ("a0 b0", [], True)
    assert play(seating, "b1 b2") is None
    assert play(seating, "b1 b2 a1") == ("a1 b1", [], True)
    assert play(seating, "b2 a3") == ("a3 b2", [0], True)  # a2 was dropped


def test_a_worker_that_has_gone_is_waited_for_only_so_long(clock):
    seating = Seating(2, 1, is_paced=True)
    play(seating, "a0 b0")
    assert play(seating, "a1 a2") is None
    clock.now += 9
    assert play(seating, "a1 a2") == ("a1 a2", [1], False) and not seating.is_paced


def test_a_further_worker_is_let_in_after_a_cut(clock):
    seating = Seating(2, 1, is_paced=True)
    play(seating, "a0 b0")
    assert play(seating, "c0 a1 b1") == ("a1 b1", [], False)
    assert play(seating, "c0 a2 b2") == ("c0 a2", [], False)


def test_workers_that_join_are_paced_until_their_earlier_batches_are_gone(clock):
    seating = Seating(2, 1, is_paced=False)
    assert [play(seating, f"a{serial} b{serial}")[2] for serial in range(4)] == [False, False, True, True]


def test_waiting_for_a_slow_worker_takes_about_a_tenth_of_the_time(clock):
    seating, waited = Seating(2, 1, is_paced=True), 0
    for serial in range(0, 600, 2):
        clock.now += 0.1
        if play(seating, f"a{serial} a{serial + 1}") is None:
            clock.now, waited = clock.now + 0.5, waited + 0.5
            play(seating, f"a{serial} b{serial}")
        elif serial % 10 == 0:
            play(seating, f"a{serial} b{serial}")
    assert 1 < waited <= 1.5 + 0.1 * clock.now


def test_a_worker_that_has_gone_is_not_awaited_until_the_job_times_out(clock):
    seating = Seating(2, 1, is_paced=True, longest_wait=3)
    play(seating, "a0 b0")
    assert play(seating, "a1 a2") is None
    clock.now += 3.5
    assert play(seating, "a1 a2") is not None
