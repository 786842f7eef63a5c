import math

import gymnasium as gym
import numpy as np
import pytest

import parmod as pm
from parmod.agents.muzero.agent import MuZero
from parmod.agents.muzero.model import expectation, two_hot
from parmod.agents.muzero.search import Node, gumbel_search, halving_phases, softmax
from parmod.agents.muzero.targets import horizons
from tests.support.envs import Masked, images
from tests.support.jobs import metrics, small_job
from tests.support.modules import recorder

GAMMA, Q_SCALE = 0.9, 0.1


def made_up_model(actions):
    def model(states, chosen):
        states = np.sin(states * 7 + chosen[:, None] + 1)
        return (
            states,
            np.cos(states * 5 * np.arange(1, actions + 1)),
            np.sin(states[:, 0] * 3),
            np.cos(states[:, 0] * 11),
        )

    return model


class PlainNode:
    def __init__(self, state, logits, value, reward):
        self.state, self.logits, self.value, self.reward = state, logits, value, reward
        self.children, self.returns = {}, [[] for _ in logits]

    def improved(self, seen):
        counts, prior = [len(returns) for returns in self.returns], softmax(self.logits)
        q = {action: np.mean(self.returns[action]) for action in self.children}
        weighted = sum(prior[a] * q[a] for a in q) / sum(prior[a] for a in q) if q else 0
        mixed = (self.value + sum(counts) * weighted) / (1 + sum(counts))
        normalised = [(q.get(a, mixed) - min(seen)) / max(max(seen) - min(seen), 0.01) for a in range(len(counts))]
        return self.logits + (50 + max(counts)) * Q_SCALE * np.array(normalised)

    def visit(self, action, model, seen):
        if action in self.children:
            child = self.children[action]
            counts = np.array([len(returns) for returns in child.returns])
            ahead = child.visit(np.argmax(softmax(child.improved(seen)) - counts / (1 + counts.sum())), model, seen)
        else:
            child = self.children[action] = PlainNode(*(x[0] for x in model(self.state[None], np.array([action]))))
            ahead = child.value
        self.returns[action].append(child.reward + GAMMA * ahead)
        seen.append(np.mean(self.returns[action]))
        return self.returns[action][-1]


def plain_search(fields, model, gumbel, mask, simulations, considered):
    root = PlainNode(fields[0], np.where(mask, fields[1], -math.inf), *fields[2:])
    seen, candidates = [root.value], list(np.flatnonzero(mask))

    def ranked():
        return sorted(candidates, key=lambda action: -(gumbel + root.improved(seen))[action])

    for size, budget in halving_phases(min(considered, len(mask), simulations), simulations):
        candidates = ranked()[:size]
        for turn in range(budget):
            root.visit(candidates[turn % len(candidates)], model, seen)
    value = np.mean([root.value, *(value for returns in root.returns for value in returns)])
    return ranked()[0], softmax(root.improved(seen)), value, [len(returns) for returns in root.returns]


@pytest.mark.parametrize(("actions", "simulations", "considered"), [(2, 8, 8), (6, 16, 4), (9, 13, 16), (3, 1, 2)])
def test_the_batched_search_matches_one_tree_at_a_time(actions, simulations, considered):
    rng, model = np.random.default_rng(actions), made_up_model(actions)
    root = Node(*model(rng.normal(size=(20, 1)), np.zeros(20)))
    gumbel, mask = rng.gumbel(size=(20, actions)), rng.random((20, actions)) < 0.7
    mask[np.arange(20), rng.integers(actions, size=20)] = True
    got = gumbel_search(
        root, model, gumbel, mask, simulations=simulations, considered=considered, gamma=GAMMA, q_scale=Q_SCALE
    )
    for tree in range(20):
        expected = plain_search([x[tree] for x in root], model, gumbel[tree], mask[tree], simulations, considered)
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours[tree], theirs, atol=1e-5)
    assert not got.visits[~mask].any() and not got.policy[~mask].any()


def test_halving_spends_exactly_its_budget():
    assert halving_phases(16, 200) == [(16, 48), (8, 48), (4, 48), (2, 56)]
    assert halving_phases(4, 8) == [(4, 4), (2, 4)] and halving_phases(1, 5) == [(1, 5)]


def test_finds_a_reward_three_moves_deep_behind_a_tempting_move():
    def puzzle(states, actions):
        """A state is the moves so far, as binary digits after a 1. Move 0 pays 1 and ends it; 1, 0, 1 pays 10."""
        states = states * 2 + actions[:, None]
        reward = np.select([states[:, 0] == 0b10, states[:, 0] == 0b1101], [1.0, 10.0])
        return states, np.zeros((len(states), 2)), np.zeros(len(states)), reward

    root = Node(np.ones((1, 1), np.int64), np.array([[0.5, 0.0]]), np.zeros(1), np.zeros(1))
    options = {"considered": 2, "gamma": GAMMA, "q_scale": Q_SCALE}
    picks = [gumbel_search(root, puzzle, np.zeros((1, 2)), None, simulations=n, **options).action[0] for n in (2, 16)]
    assert picks == [0, 1]


@pytest.mark.parametrize(
    ("terminated", "values_last_state", "expected"),
    [
        (True, True, [1 + 1 + 0.25 * 30, 2 + 2, 4, 0, 0]),
        (False, True, [1 + 1 + 0.25 * 30, 2 + 2 + 0.25 * 40, 4 + 0.5 * 40, 40]),
        (False, False, [1 + 1 + 0.25 * 30, 2 + 0.5 * 30, 30]),
    ],
)
def test_value_targets_where_a_run_ends(terminated, values_last_state, expected):
    """Three steps that pay 1, 2 and 4, between states worth 10, 20, 30 and 40."""
    reward, valid = np.array([[1.0, 2, 4, 4, 4, 4, 4]]), np.arange(7)[None] < 3
    flags = (np.arange(7)[None] >= 2) & terminated
    got = horizons(reward, flags, valid, unroll=4, n_step=2, gamma=0.5, values_last_state=values_last_state)
    assert (got.rewards + got.discounts * (got.ends + 1) * 10)[got.known].tolist() == expected


def test_two_hot_round_trips():
    values = np.float32([-300, -1, 0, 0.3, 3, 100])
    assert two_hot(values, 20).numpy()[4, 21] == pytest.approx(0.997)  # 3 squashes to 1.003
    np.testing.assert_allclose(expectation(np.log(two_hot(values, 20) + 1e-30)), values, rtol=1e-3, atol=1e-4)


def test_a_value_prefix_turns_into_rewards_and_is_cleared_after_an_unroll():
    config = MuZero.Config(value_prefix=True, unroll=2, latent_size=4)
    model = MuZero("agent", pm.Spec.from_env(gym.make("CartPole-v1")), config).online
    getattr(model.prefix, "1").bias.assign(np.log(two_hot(np.float32(3), 20) + 1e-30))  # every prefix is 3
    state, rewards = model.root(np.ones((1, 4)))[0], []
    for _ in range(4):
        state, _, _, reward = model.child(state, np.zeros(1, np.int32))
        rewards.append(reward[0])
    np.testing.assert_allclose(rewards, [3, 0, 3, 0], atol=0.01)
    assert not model.child.fallback_reasons and not model.root.fallback_reasons


SMALL = {"envs_per_worker": 2, "rollout_steps": 10, "steps": 60, "warmup_steps": 30, "batch_size": 4, "unroll": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [(Masked, {}), (images, {"consistency_weight": 1, "value_prefix": True, "reanalyse": False, "prioritized": False})],
)
@pytest.mark.without_xla
def test_the_first_update_reports_the_losses_of_a_model_that_knows_nothing(env, settings):
    """Its predictions are uniform, so each cross-entropy is the log of the choices, times the weight that counts."""
    batches, acted = [], []

    class Watched(MuZero):
        def finish_side_task(self, result):
            batches.append(result)
            super().finish_side_task(result)

    job = small_job(env, Watched, {"log": recorder(acted)}, updates_per_round=1, eval_episodes=2, **SMALL | settings)
    job.run("job", steps=40)
    [line], [batch], actions = metrics("job"), batches, env().action_space.n
    weights = batch["weight"][0, :, None] * [1, 0.5, 0.5] / 4
    assert line["agent/policy_loss"] == pytest.approx(math.log(actions) * (weights * batch["acted"]).sum(), rel=0.02)
    assert line["agent/value_loss"] == pytest.approx(math.log(41) * (weights * batch["known"]).sum(), rel=0.02)
    counted = (weights[:, 1:] * batch["reward_known"]).sum()
    assert line["agent/reward_loss"] == pytest.approx(math.log(41) * counted, rel=0.1)
    assert line["agent/visit_entropy"] == pytest.approx(np.mean([own["visit_entropy"] for own, _ in acted]))
    assert (batch["weight"] == 1).all() == (not settings.get("prioritized", True))
    assert ("agent/consistency_loss" in line) == bool(settings) and line["agent/temperature"] == 1


def test_first_priorities_are_the_errors_of_the_search_values_above_a_floor():
    config = MuZero.Config(gamma=0.5, n_step=1, priority_alpha=1, priority_floor=0.25, buffer_size=4)
    agent = MuZero("agent", pm.Spec.from_env(Masked()), config)
    obs, zeros, ends = np.zeros((2, 1, 4), np.float32), np.zeros((2, 1), np.int32), np.array([[False], [True]])
    batch = {"obs": obs, "next_obs": obs, "action": zeros, "terminated": ends, "truncated": ends & False}
    batch |= {"reward": np.float32([[1], [2]]), "value": np.float32([[4], [3]]), "visit_entropy": zeros}
    agent.store_transitions(batch, pm.RoundInfo(2))
    # The one value 2 fits both steps, so both standard rewards are 0, and the errors are 1.5 - 4 and -3.
    assert agent._buffer.header()["priorities"]["leaves"][:2].tolist() == [2.5 + 0.25, 3 + 0.25]
