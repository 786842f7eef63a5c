import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import parmod as pm
from parmod.ope.fqe import Values, fitted_values
from parmod.ope.importance import WeightedSums, cumulative_weights
from parmod.ope.log import Choices, Log
from parmod.ope.propensities import estimated_probabilities
from parmod.ope.verdict import Interval, _disagreement, estimated_return, judge
from parmod.utils.spaces import Spec
from tests.support.datasets import write_flat
from tests.support.envs import AnySpaces
from tests.support.tabular import machine, offers

LINE = spaces.Box(-np.inf, np.inf, (1,))


def log_of(lengths, obs, action, reward, probability=None, actions=None):
    spec = Spec.from_env(AnySpaces(LINE, actions or spaces.Discrete(2)))
    obs = np.float32(obs).reshape(-1, 1)
    return Log(spec, np.array(lengths), obs, np.array(action), np.float32(reward), probability)


def test_the_weighted_estimators_on_paper():
    """The ratios are 2, 0.5 | 1 | 0, 4. So the weights are 2, 1 | 1, and 1 after its end | 0, 0."""
    log = log_of([2, 1, 2], np.zeros(5), [0] * 5, [1, 10, 3, 5, 7])
    weights = cumulative_weights(log, np.array([1, 0.25, 0.5, 0, 1]), np.array([0.5, 0.5, 0.5, 0.5, 0.25]))
    assert weights == pytest.approx([2, 1, 1, 0, 0])
    sums = WeightedSums(log, weights, Values(np.array([6.0, 8, 1, 0, 0]), np.array([5.0, 9, 2, 2, 0]), 0, 0, 0))
    # The TD errors that have weight are 1 + 9 - 6, 10 - 8 and 3 - 1.
    dr = (5 + 2 + 2) / 3 + (2 * 4 + 2) / 3 + 2 / 2
    assert sums.estimates() == pytest.approx({"logged": 26 / 3, "is": 15 / 3, "wis": 5 / 3 + 10 / 2, "dr": dr})
    assert sums.estimates(steps=1)["dr"] == pytest.approx(dr - 1)
    assert sums.effective_episodes() == pytest.approx([9 / 5, 4 / 2])


def test_the_sums_agree_with_padded_episodes_also_in_groups(monkeypatch):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 7, 40)
    reward, q, v, ratios = rng.random((4, lengths.sum()))
    log, is_real = log_of(lengths, reward, [0] * len(q), reward), np.arange(6) < lengths[:, None]

    def padded(values, filler):
        table = np.full(is_real.shape, float(filler))
        table[is_real] = values
        return table

    weights = padded(2 * ratios, 1).cumprod(1)
    now = weights / weights.sum(0)
    before = np.hstack([np.full((40, 1), 1 / 40), now[:, :-1]])
    dr = (now * padded(log.reward - q, 0) + before * padded(v, 0)).sum()
    monkeypatch.setattr("parmod.ope.importance._MOST_GROUPS", 7)
    found = WeightedSums(log, cumulative_weights(log, ratios, np.full(len(q), 0.5)), Values(q, v, 0, 0, 0)).estimates()
    assert (found["wis"], found["dr"]) == pytest.approx(((now * padded(log.reward, 0)).sum(), dr))


def drift(episodes=100, horizon=60):
    """x' = x / 2 + a, and the reward is x. Under a = 1 and from x = 0, the return is 2 * horizon - 4."""
    action, obs = np.random.default_rng(0).uniform(-2, 2, (episodes, horizon)), np.zeros((episodes, horizon))
    for time in range(1, horizon):
        obs[:, time] = obs[:, time - 1] / 2 + action[:, time - 1]
    return log_of(
        [horizon] * episodes, obs, np.float32(action.reshape(-1, 1)), obs.ravel(), actions=spaces.Box(-9, 9, (1,))
    )


@pytest.mark.parametrize(("episodes", "horizon"), [(100, 60), (6, 1_500)])
def test_fqe_finds_an_undiscounted_return_over_many_steps(episodes, horizon):
    report = judge(log := drift(episodes, horizon), np.ones_like(log.action))
    assert report["estimates"]["fqe"]["value"] == pytest.approx(2 * horizon - 4, rel=0.02)
    assert report["verdict"] == "unknown" and "continuous" in report["cause"] and report["shift"] < 100
    assert report["estimates"]["dr"] == {"value": None, "low": None, "high": None}


def test_a_policy_outside_the_data_does_not_rank_first():
    log = drift()
    inside, outside = np.ones_like(log.action), np.full_like(log.action, 5)
    assert fitted_values(log, outside, None).estimate > 2 * estimated_return(log, inside) > 200
    assert estimated_return(log, outside) < estimated_return(log, inside)


def test_fqe_takes_a_shorter_episode_as_terminated():
    """Action 1 pays 1 and ends the episode with a chance of a half. Action 0 pays nothing, and goes on."""
    rng, rows, lengths = np.random.default_rng(0), [], []
    for _ in range(1_500):
        actions = rng.integers(2, size=4)
        lengths.append(np.append(actions * rng.integers(2, size=4), 1).argmax().clip(max=3) + 1)
        rows += actions[: lengths[-1]].tolist()
    log, target = log_of(lengths, np.zeros(len(rows)), rows, rows), np.ones(len(rows), int)
    assert fitted_values(log, target, Choices.of(log, target)).estimate == pytest.approx(1.875, abs=0.06)


def test_estimated_probabilities_follow_the_observation():
    rng = np.random.default_rng(0)
    obs = rng.standard_normal(6_000)
    chance = 0.1 + 0.8 / (1 + np.exp(4 - 4 * obs**2))
    action = (rng.random(6_000) < chance).astype(int)
    log = log_of([1] * 6_000, obs, action, obs)
    errors = estimated_probabilities(log, Choices.of(log, action)) - np.where(action, chance, 1 - chance)
    assert np.abs(errors).mean() < 0.03


@pytest.mark.parametrize("task", [offers(), machine()], ids=["offers", "machine"])
@pytest.mark.parametrize("probability", ["p", None])
def test_verdicts_on_tasks_with_exact_values(task, probability):
    log, columns = task.log(0)
    for sign, verdict in ((1, "better"), (-4, "worse")):
        policy = task.tilted(sign * task.temperature)
        report = pm.evaluate(task.as_function(policy), dataset=log, columns=columns | {"probability": probability})
        assert report["verdict"] == verdict and report["probabilities"] == ("logged" if probability else "estimated")
        deciding = report["estimates"]["dr"]
        assert deciding["value"] == pytest.approx(task.value(policy), abs=deciding["high"] - deciding["low"])
        assert deciding["high"] - deciding["low"] < 0.35 * task.value(policy)
    assert report["logged"] == pytest.approx(log.groupby("id")["reward"].sum().mean())


def bandit(rows=2_000):
    """On the left it takes a or b, and on the right always a. b pays 1 more."""
    rng = np.random.default_rng(0)
    side = rng.choice(["left", "right"], rows)
    action = np.where((side == "left") & (rng.random(rows) < 0.5), "b", "a")
    reward, chance = (action == "b") + rng.standard_normal(rows), np.where(side == "left", 0.5, 1)
    return pd.DataFrame({"side": side, "x": 0.1, "action": action, "reward": reward, "p": chance})


def judged(policy, log=None, **changes):
    columns = {"obs": "side,x", "action": "action", "reward": "reward", "probability": "p"}
    return pm.evaluate(policy, dataset=bandit() if log is None else log, columns=columns | changes)


def covered(row):
    return "b" if row == {"side": "left", "x": 0.1} else "a"


@pytest.mark.parametrize(
    ("policy", "log", "cause"),
    [
        (lambda _: "b", None, "the mean weight is 0.[45].*where the logging policy never did"),
        (
            lambda row: "c" if row["side"] == "right" else "b",
            None,
            "in [45].% of the episodes .* that the log never has. Unknown action 'c'. Choices: a, b",
        ),
        (covered, bandit(30), "There are 30 episodes"),
        (covered, bandit().assign(p=lambda log: np.where(log.index == 1, 1e-4, log["p"])), "count as 1.[0-9] once"),
        (covered, bandit().assign(p=0.5), "the mean weight is 1.[45].* so the logged probabilities are wrong"),
        (covered, bandit().assign(reward=np.arange(2_000) % 2), "may be anything from"),
    ],
)
def test_unknown_comes_with_its_cause(policy, log, cause):
    report = judged(policy, log)
    assert report["verdict"] == "unknown"
    assert pd.Series(report["cause"]).str.contains(cause).all(), report["cause"]


def test_without_weight_there_is_no_interval():
    report = judged(lambda _: "c", bandit(100))
    assert report["effective_episodes"] == 0 and (report["difference"]["low"], report["estimates"]["dr"]["high"]) == (
        -np.inf,
        np.inf,
    )


def test_estimators_that_disagree_give_no_verdict():
    def cause(**others):
        estimates = {"dr": Interval(2, 1, 3)} | others
        return _disagreement(estimates, estimates)

    assert cause(wis=Interval(5, 4, 6)) == "The estimators disagree: weighted IS gives 5, and doubly robust 2."
    assert "FQE gives -2" in cause(fqe=Interval(-2, -3, -1))
    assert not cause(fqe=Interval(0, -0.5, 0.5), wis=Interval(0, -2, 2))


def test_rare_rewards_get_a_wide_interval():
    """None of the policy's 100 rows happens to have the reward that 1% of all rows have. That shows nothing."""
    log = pd.DataFrame({"action": np.where(np.arange(3_000) < 100, "b", "a"), "reward": np.arange(3_000) >= 2_970})
    report = judged(lambda _: "b", log.assign(p=np.where(log["action"] == "b", 1 / 30, 29 / 30)), obs=None)
    assert report["verdict"] == "unknown" and report["estimates"]["wis"]["high"] == pytest.approx(0.0195, abs=0.001)


def test_a_function_may_answer_in_several_forms():
    forms = (
        lambda row: {covered(row): 1.0},
        lambda row: np.eye(2)["ab".index(covered(row))],
        lambda row: pd.Series({covered(row): 1}),
    )
    report = judged(covered, bandit(300))
    assert report["verdict"] == "better" and report["effective_episodes"] > 150
    for form in forms:
        assert judged(form, bandit(300))["estimates"]["dr"] == pytest.approx(report["estimates"]["dr"], rel=1e-4)
    for answer in ([1.0], [0.6, 0.6], {"a": -1, "b": 2}, [np.nan, 1], None):
        with pytest.raises(pm.UsageError, match="It must return an action"):
            judged(lambda _, answer=answer: answer, bandit(9))


def test_a_function_gets_the_tables_own_numbers():
    log, seen = bandit(3).assign(x=[100_000_001, 2**40 + 1, 3]), []
    judged(lambda row: seen.append(row["x"]) or "a", log)
    assert seen == log["x"].tolist()


def test_a_file_of_arrays_counts_the_rows_of_its_timeouts():
    columns = {"observations": np.zeros((4, 2)), "actions": np.array([0, 1, 1, 1]), "rewards": np.array([1, 2, 4, 8])}
    columns |= {"terminals": np.zeros(4, bool), "timeouts": np.array([0, 1, 0, 1])}
    columns["infos/action_probability"] = np.full(4, 0.5)
    report = pm.evaluate(lambda obs: int(obs.shape == (2,)), dataset=write_flat("log.npz", columns))
    assert (report["logged"], report["estimates"]["is"]["value"]) == pytest.approx((7.5, (2 * 4 + 4 * 8) / 2))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_probabilities_are_estimated_from_collinear_columns():
    rng = np.random.default_rng(0)
    state, chances = rng.integers(30, size=9_000), 0.98 * np.eye(3)[rng.integers(3, size=30)] + 0.02 / 3
    action = (rng.random((9_000, 1)) > chances[state].cumsum(1)[:, :2]).sum(1)
    obs = np.float32(rng.standard_normal((30, 2)) @ rng.standard_normal((2, 300)))[state]
    spec = Spec.from_env(AnySpaces(spaces.Box(-np.inf, np.inf, (300,)), spaces.Discrete(3)))
    log = Log(spec, np.ones(9_000, int), obs, action, np.zeros(9_000, np.float32))
    assert np.abs(estimated_probabilities(log, Choices.of(log, action)) - chances[state, action]).mean() < 0.1
