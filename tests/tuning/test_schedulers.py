"""Draws, ASHA and PBT, on records alone."""

from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.tune.search.variant_generator import generate_variants

from parmod.tuning.schedulers import Asha, Pbt, mutated
from parmod.tuning.search_state import SearchState
from parmod.tuning.space import Range, SearchConfig, draw_points, values_at
from parmod.tuning.storage import SearchStorage
from parmod.tuning.trials import Criterion

SPACE = {"lr": Range(1e-4, 1.0, log=True), "z": [3, 4, 5], "n": Range(1, 9, whole=True), "a": ["x", "y"]}
SPACE |= {"gamma": Range(0.5, 1.0), "size": Range(8, 512, log=True, whole=True)}


@pytest.mark.parametrize("method", ["random", "asha"])
def test_the_draws_are_those_that_tune_made_for_stored_searches(method):
    listed = tune.grid_search if method == "asha" else tune.choice
    theirs = {
        "lr": tune.loguniform(1e-4, 1.0),
        "z": listed([3, 4, 5]),
        "n": tune.randint(1, 10),
        "a": listed(["x", "y"]),
    }
    theirs |= {"gamma": tune.uniform(0.5, 1.0), "size": tune.lograndint(8, 513), "seed": tune.grid_search([7, 8])}
    rng = np.random.default_rng(7)
    expected = [one for _ in range(5) for _, one in generate_variants(theirs, True, random_state=rng)]
    points = draw_points(SearchConfig(method=method, samples=5, seeds=2), SPACE, 7)
    assert [values_at(SPACE, point) | {"seed": seed} for point, seed in points] == [
        pytest.approx(one) for one in expected
    ]


def stored_state(count):
    """As a new process finds it."""
    state = SearchState(SearchStorage(".", 60), {"lr": Range(0.1, 100.0)})
    if state.stored is None:
        state.begin({})
    state.load([({"lr": index + 1.0}, 0) for index in range(count)], lambda trial: trial)
    return state


def reach(state, scheduler, index, env_steps, score):
    trial = state.trials[index]
    trial.checkpoint, trial.env_steps, trial.score = trial.next_checkpoint, env_steps, score
    state.storage.write(f"{trial.saved_at}/job.json", str(index).encode())
    goes_on = scheduler.on_rung(trial)
    state.save(trial)
    return goes_on


@pytest.mark.parametrize(("mode", "expected"), [("max", [1, 1, 0, 1, 0]), ("min", [1, 0, 1, 1, 0])])
def test_asha_keeps_the_better_half_and_remembers_its_rungs(mode, expected):
    verdicts = []
    for index, score in enumerate([5.0, 9.0, 6.0, 6.0, None]):
        state = stored_state(5)
        asha = Asha(state, Criterion("eval_return", mode), SearchConfig(method="asha"), 800)
        verdicts.append(reach(state, asha, index, 110, score))
    assert verdicts == expected and [asha.next_rung(steps) for steps in (0, 100, 399)] == [100, 200, 400]
    assert [trial.index for trial in asha.next_cohort()] == list(np.flatnonzero(expected))


@pytest.mark.parametrize(("mode", "weak", "strong"), [("max", 2, 1), ("min", 1, 2)])
def test_pbt_waits_for_all_and_exploits_once(mode, weak, strong):
    def restarted():
        state = stored_state(4)
        return state, Pbt(state, Criterion("eval_return", mode), SearchConfig(), 500, {"lr": Range(0.1, 100.0)}, 0)

    for index, score in enumerate([5.0, 9.0, 1.0, 6.0]):
        state, pbt = restarted()
        assert [trial.index for trial in pbt.next_cohort()] == list(range(index, 4))
        assert not reach(state, pbt, index, 100, score)
    for _ in range(2):
        state, pbt = restarted()
        assert len(pbt.next_cohort()) == 4
        assert [trial.checkpoint for trial in state.trials] == [int(index == weak) for index in range(4)]
    assert Path(state.trials[weak].saved_at, "job.json").read_text() == str(strong)
    assert state.trials[weak].point["lr"] not in (weak + 1, strong + 1)


def test_mutations_are_mostly_small_and_stay_in_the_space():
    rng, point = np.random.default_rng(0), {"lr": 0.9, "z": 0, "n": 5, "a": 1, "gamma": 0.5, "size": 500}
    points = [mutated(SPACE, point, rng) for _ in range(400)]
    assert 0.68 < np.mean([one["lr"] in (0.9 * 0.8, 1.0) for one in points]) < 0.82
    assert {one["z"] for one in points} == {0, 1, 2} and {one["n"] for one in points} == set(range(1, 10))
    assert all(0.5 <= one["gamma"] <= 1 and type(one["size"]) is int and one["size"] <= 512 for one in points)
