"""Each loss against numbers worked out on paper, and each agent's update against a twin in NumPy."""

import copy
from math import exp, log
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod.agents import td3
from parmod.agents.common import critic_loss, quantile_loss
from parmod.agents.dqn import q_loss, q_target
from parmod.agents.muzero.losses import consistency_loss, prediction_loss
from parmod.agents.ppo import ppo_loss
from parmod.agents.pqn import lambda_returns, pqn_loss
from parmod.agents.sac import policy_loss, soft_target
from parmod.agents.tqc import truncated_target
from parmod.utils.nest import map_nest
from tests.support.envs import AnySpaces
from tests.support.open_agents import RAW

F = np.float32


def floats(**columns):
    return {name: F(column) for name, column in columns.items()}


def assert_close(actual, expected):
    map_nest(lambda want, got: np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6), expected, actual)


def test_ppo_clips_only_where_the_ratio_would_gain():
    """The advantages standardise to 1, 1, -1, -1. The objectives are 1.2, 0.5, -2 and -0.8."""
    batch = floats(log_prob=[0] * 4, advantage=[5, 5, 1, 1], target=[1, 0, 0, 3])
    config = SimpleNamespace(clip=0.2, value_weight=0.5, entropy_weight=0.1, kl_weight=2)
    loss, metrics = ppo_loss(np.log(F([2, 0.5, 2, 0.5])), F([1, 2, 3, 2]), F([0, 0, 1, 1]), batch, config)
    assert_close(metrics, {"policy_loss": 1.1 / 4, "value_loss": 0.75, "entropy": 2, "kl": 0.25})
    assert_close(loss, 0.275 + 0.375 - 0.2 + 0.5)


def test_the_q_target_takes_the_choosers_best_allowed_action():
    next_q, chooser = F([[10, 20, 30]] * 3), F([[3, 2, 1]] * 3)
    batch = floats(reward=[1, 1, 1], discount=[0.5, 0.5, 0])
    assert_close(q_target(next_q, chooser, batch), F([6, 6, 1]))
    batch["next_mask"] = np.array([[0, 1, 1], [0, 0, 1], [1, 1, 1]], bool)
    assert_close(q_target(next_q, chooser, batch), F([11, 16, 1]))


def test_the_q_loss_is_squared_or_hubers_and_weighted():
    q, target, batch = F([[9, 0.5], [1, 9]]), F([0, 4]), {"action": np.array([1, 0])}
    assert_close(q_loss(q, target, batch), {"loss": (0.125 + 4.5) / 2, "q": 0.75, "errors": F([0.5, -3])})
    assert_close(q_loss(q, target, batch | floats(weight=[1, 0.2]), is_huber=True)["loss"], (0.125 + 0.5) / 2)


def test_the_twin_critics_loss_is_weighted():
    values, target = [F([1, 2]), F([3, -2])], F([0, 1])
    assert_close(critic_loss(values, target, {}), {"critic_loss": 5, "q": 1.5, "errors": F([2, 2])})
    assert_close(critic_loss(values, target, floats(weight=[1, 0.5]))["critic_loss"], 3.75)


def test_soft_targets_add_entropy():
    values, log_prob = F([2, 1]), F([-2, 4])
    assert_close(soft_target(values, log_prob, 0.5, floats(reward=[1, 2], discount=[0.9, 0.5])), F([3.7, 1.5]))
    loss, metrics = policy_loss(values, log_prob, 0.5, F(log(0.5)), target_entropy=-3)
    assert_close(metrics, {"actor_loss": (-3 + 1) / 2, "entropy": -1})
    assert_close(loss, -1 + log(0.5) * 2)


def test_td3_smooths_and_follows_the_first_critic():
    values = [F([4, 1]), F([2, 6])]
    assert_close(td3.smoothed(F([0.9, 0, -0.9]), F([0.3, 0.3, -0.3])), F([1, 0.3, -1]))
    assert_close(td3.actor_loss(values, F([[1], [-3]]), 0.1), -2.5 + 0.5)


def test_the_quantile_loss_weighs_each_side_by_the_atoms_level():
    """The levels are 1/4 and 3/4. The errors are 0.5 and 3 for the first atom, and -1.5 and 1 for the second."""
    expected = (0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 1 + 0.75 * 0.5) / 4
    assert_close(quantile_loss(F([[0, 2]]), F([[0.5, 3]])), F([expected]))


def test_tqc_drops_the_highest_of_the_pooled_atoms():
    """Both that go are the first critic's."""
    batch, atoms = floats(reward=[1, 2], discount=[0.5, 0]), [F([[9, 1, 8]] * 2), F([[4, 2, 3]] * 2)]
    assert_close(truncated_target(atoms, F([1, 1]), 1, batch), F([[2, 2.5, 3, 3.5], [2, 2, 2, 2]]))


def test_lambda_returns_stop_at_an_episodes_end_and_bootstrap_unless_it_terminated():
    """The columns run on, terminate at the second step, and are truncated there."""
    ends = np.array([[0, 0, 0], [0, 1, 2], [0, 0, 0]])
    batch = floats(reward=[[1] * 3, [2] * 3, [3] * 3]) | {"terminated": ends == 1, "truncated": ends == 2}
    last = 3 + 0.5 * 30
    second = np.array([2 + 0.5 * (0.75 * 20 + 0.25 * last), 2, 2 + 0.5 * 20])
    expected = F([1 + 0.5 * (0.75 * 10 + 0.25 * second), second, [last] * 3])
    assert_close(lambda_returns(batch, F([[10] * 3, [20] * 3, [30] * 3]), gamma=0.5, q_lambda=0.25), expected)


def test_advantage_learning_lowers_each_target_by_a_share_of_the_gap_to_the_best_allowed_action():
    """The gaps are 4, 0 and 2, so the targets become -1, 3 and 0.5."""
    outputs, mask = tf.constant([[1.0, 5, 3]] * 3), np.array([[1, 1, 1], [1, 1, 1], [1, 0, 1]], bool)
    batch = floats(target=[2, 3, 2]) | {"action": np.array([0, 1, 0]), "mask": mask}
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        metrics = pqn_loss(outputs, batch, gap_weight=0.75)
    assert_close(metrics, {"loss": (4 + 4 + 0.25) / 6, "q": (4 + 5 + 2.5) / 3})
    assert_close(tape.gradient(metrics["loss"], outputs), F([[2, 0, 0], [0, 2, 0], [0.5, 0, 0]]) / 3)


@pytest.mark.parametrize("value_prefix", [False, True])
def test_muzeros_prediction_loss(value_prefix):
    """One sequence of two steps, with weight 0.5. The bins are -1, 0 and 1, and 8 squashes past the last."""
    batch = floats(
        weight=[0.5],
        action=[[0, 1]],
        policy=[[[1, 0], [0.5, 0.5], [0, 1]]],
        acted=[[1, 1, 0]],
        value=[[8, 0, -8]],
        known=[[1, 0, 1]],
        reward=[[8, -8]],
        reward_known=[[1, 1]],
    )
    policy, bins = np.log(F([[[0.25, 0.75]] * 3])), np.log(F([[[0.1, 0.3, 0.6]] * 3]))
    config = SimpleNamespace(support=1, value_prefix=value_prefix, value_weight=0.25)
    expected = {
        "policy_loss": -0.5 * log(0.25) - 0.25 * (0.5 * log(0.25) + 0.5 * log(0.75)),
        "value_loss": -0.5 * log(0.6) - 0.25 * log(0.1),
        "reward_loss": -0.25 * log(0.6) - 0.25 * log(0.3 if value_prefix else 0.1),
    }
    loss, terms = prediction_loss(policy, bins, bins[:, 1:], batch, config)
    assert_close(terms, expected)
    assert_close(loss, expected["policy_loss"] + expected["value_loss"] / 4 + expected["reward_loss"])


def test_muzeros_consistency_loss_counts_only_steps_that_were_taken():
    batch = floats(weight=[1, 0.5], action=[[0, 0]] * 2, acted=[[1, 1, 0], [1, 0, 0]])
    imagined, seen = F([[1, 0]] * 4), F([[2, 0], [0, 3], [-1, 0], [-1, 0]])  # the distances are 0, 1, 2 and 2
    assert_close(consistency_loss(imagined, seen, batch), (0.5 * 1 + 0.25 * 2) / 2)


class Twin:
    """An agent with random weights in all of its networks, a batch for it, and those networks in NumPy."""

    def __init__(self, name, actions, **settings):
        cls, rng = pm.lookup("module", name), np.random.default_rng(0)
        spec = pm.Spec.from_env(AnySpaces(spaces.Box(-1, 1, (3,)), actions))
        plain = dict.fromkeys({"layer_norm", *RAW} & vars(cls.Config()).keys(), False)
        self.agent = cls("agent", spec, cls.Config(hidden=(5,), **plain | settings))
        self.params = self.agent.get_params()[1]
        self.params |= {
            k: F(rng.normal(0, 0.6, v.shape)) for k, v in self.params.items() if k.endswith(("kernel", "bias"))
        }
        self.agent.set_params(self.params)
        self.agent.set_seed(0)
        self.rng = copy.deepcopy(self.agent.rng)
        action = rng.integers(3, size=32, dtype=np.int32) if actions.shape == () else F(rng.uniform(0, 4, (32, 2)))
        self.batch = floats(obs=rng.normal(size=(32, 3)), next_obs=rng.normal(size=(32, 3)), reward=rng.normal(size=32))
        self.batch |= floats(discount=rng.choice([0, 0.9], 32), weight=rng.random(32)) | {"action": action}

    def net(self, path, *inputs, activation=lambda x: np.maximum(x, 0)):
        hidden = activation(
            np.concatenate(inputs, -1) @ self.params[f"{path}/0/kernel"] + self.params[f"{path}/0/bias"]
        )
        return hidden @ self.params[f"{path}/1/kernel"] + self.params[f"{path}/1/bias"]

    def critics(self, path, *inputs):
        return np.array([self.net(f"{path}/heads/{index}", *inputs)[:, 0] for index in range(2)])

    def update(self):
        """The rate is so small that what is computed after a step still sees the first weights."""
        metrics = self.agent.update(map_nest(lambda column: column[None], self.batch), 1e-12)
        return {name: values[0] for name, values in metrics.items()}

    def critic_loss(self, values, next_value):
        errors = values - self.batch["reward"] - self.batch["discount"] * next_value
        return 0.5 * np.mean(self.batch["weight"] * (errors**2).sum(0))

    def squashed(self, obs, noise):
        mean, log_std = np.split(np.float64(self.net("actor/head", obs)), 2, -1)
        std = np.exp(log_std.clip(-20, 2))
        raw = mean + std * noise
        density = np.exp(-(noise**2) / 2) / (std * np.sqrt(2 * np.pi)) * np.cosh(raw) ** 2
        return np.tanh(raw), np.log(density).sum(-1)


BOX = spaces.Box(0, 4, (2,))


def normalised(x):
    return np.maximum((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5), 0)


@pytest.mark.parametrize(("double", "layer_norm"), [(True, False), (False, True)])
def test_dqns_update(double, layer_norm):
    twin = Twin("dqn", spaces.Discrete(3), double=double, layer_norm=layer_norm, huber=double)
    batch, rows = twin.batch, np.arange(32)
    batch["next_mask"] = np.arange(3) != rows[:, None] % 4

    def q(path, obs):
        outputs = (
            twin.net(f"{path}/head/linear", obs, activation=normalised) if layer_norm else twin.net(f"{path}/head", obs)
        )
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdims=True)

    best = np.where(batch["next_mask"], q("q" if double else "q_target", batch["next_obs"]), -np.inf).argmax(1)
    target = batch["reward"] + batch["discount"] * q("q_target", batch["next_obs"])[rows, best]
    errors = q("q", batch["obs"])[rows, batch["action"]] - target
    losses = [error**2 / 2 if abs(error) < 1 or not double else abs(error) - 0.5 for error in errors]
    assert_close(twin.update(), {"errors": errors, "loss": np.mean(batch["weight"] * losses)})


def test_dqn_refuses_layer_norm_without_a_layer():
    dqn, spec = pm.lookup("module", "dqn"), pm.Spec.from_env(AnySpaces(BOX, spaces.Discrete(3)))
    dqn("agent", spec, dqn.Config(layer_norm=True, hidden=(4,)))
    with pytest.raises(pm.UsageError, match="layer_norm does nothing"):
        dqn("agent", spec, dqn.Config(layer_norm=True, hidden=()))


def test_sacs_update():
    twin = Twin("sac", BOX, temperature=0.3)
    batch, (noise, next_noise) = twin.batch, twin.rng.standard_normal((2, 32, 2), np.float32)
    next_action, next_log_prob = twin.squashed(batch["next_obs"], next_noise)
    next_value = twin.critics("critic_target", batch["next_obs"], next_action).min(0) - 0.3 * next_log_prob
    action, log_prob = twin.squashed(batch["obs"], noise)
    expected = {
        "critic_loss": twin.critic_loss(twin.critics("critic", batch["obs"], batch["action"] / 2 - 1), next_value),
        "actor_loss": np.mean(0.3 * log_prob - twin.critics("critic", batch["obs"], action).min(0)),
        "entropy": -log_prob.mean(),
    }
    assert_close(twin.update(), expected)


def pinball(atoms, targets):
    """One row's quantile loss, pair by pair."""
    total = 0
    for index, atom in enumerate(atoms):
        for error in targets - atom:
            huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
            total += abs((2 * index + 1) / (2 * len(atoms)) - (error < 0)) * huber
    return total / len(atoms) / len(targets)


def test_the_update_of_dqn_with_atoms():
    twin = Twin("dqn", spaces.Discrete(3), atoms=4)
    batch, rows = twin.batch, np.arange(32)
    batch["next_mask"] = np.arange(3) != rows[:, None] % 4

    def atoms(path, obs):
        outputs = twin.net(f"{path}/head", obs).reshape(32, 4, 4)
        return outputs[..., :1] + outputs[..., 1:] - outputs[..., 1:].mean(2, keepdims=True)

    best = np.where(batch["next_mask"], atoms("q", batch["next_obs"]).mean(1), -np.inf).argmax(1)
    target = batch["reward"][:, None] + batch["discount"][:, None] * atoms("q_target", batch["next_obs"])[rows, :, best]
    errors = F(list(map(pinball, atoms("q", batch["obs"])[rows, :, batch["action"]], target)))
    assert_close(twin.agent.q_values(batch["obs"]), atoms("q", batch["obs"]).mean(1))
    assert_close(twin.update(), {"errors": errors, "loss": np.mean(batch["weight"] * errors)})


def test_tqcs_update():
    twin = Twin("tqc", BOX, temperature=0.3, atoms=4, dropped_atoms=1)
    batch, (noise, next_noise) = twin.batch, twin.rng.standard_normal((2, 32, 2), np.float32)

    def atoms(path, *inputs):
        return [twin.net(f"{path}/heads/{index}", *inputs) for index in range(2)]

    next_action, next_log_prob = twin.squashed(batch["next_obs"], next_noise)
    kept = np.sort(np.hstack(atoms("critic_target", batch["next_obs"], next_action)))[:, :6]
    target = batch["reward"][:, None] + batch["discount"][:, None] * (kept - 0.3 * next_log_prob[:, None])
    errors = [list(map(pinball, own, target)) for own in atoms("critic", batch["obs"], batch["action"] / 2 - 1)]
    action, log_prob = twin.squashed(batch["obs"], noise)
    actor_loss = 0.3 * log_prob.mean() - np.mean(atoms("critic", batch["obs"], action))
    assert_close(twin.update(), {"critic_loss": np.mean(batch["weight"] * errors), "actor_loss": actor_loss})


@pytest.mark.parametrize(("share", "direction"), [(0.1, -1), (1.0, 1)])
def test_discrete_sacs_update(share, direction):
    twin = Twin("sac", spaces.Discrete(3), temperature=0.3, entropy_share=share)
    batch, rows = twin.batch, np.arange(32)
    batch["mask"], batch["next_mask"] = np.arange(3) != rows[:, None] % 5, np.arange(3) != rows[:, None] % 4

    def values(path, obs):
        return np.array([twin.net(f"{path}/heads/{index}", obs) for index in range(2)])

    def soft_value_and_entropy(path, obs, mask):
        policy = np.exp(twin.net("actor/head", obs)) * mask
        policy /= policy.sum(1, keepdims=True)
        entropy = -(policy * np.log(np.where(mask, policy, 1))).sum(1)
        return (policy * values(path, obs).min(0)).sum(1) + 0.3 * entropy, entropy

    next_value, _ = soft_value_and_entropy("critic_target", batch["next_obs"], batch["next_mask"])
    value, entropy = soft_value_and_entropy("critic", batch["obs"], batch["mask"])
    loss = twin.critic_loss(values("critic", batch["obs"])[:, rows, batch["action"]], next_value)
    assert_close(twin.update(), {"critic_loss": loss, "actor_loss": -value.mean(), "entropy": entropy.mean()})
    # Adam's first momentum is a tenth of the gradient.
    gradient = 10 * twin.agent.get_global_params()[1]["actor_optimizer/momentums/log_temperature"]
    assert_close(gradient, entropy.mean() - share * np.log(batch["mask"].sum(1)).mean())
    assert np.sign(-gradient) == direction


def test_pqns_round():
    """With λ at 0, each target is one step's."""
    twin = Twin("pqn", spaces.Discrete(3), q_lambda=0, gap_weight=0, gamma=0.9, epochs=1, lr=1e-12)
    rows = np.arange(32)
    batch = twin.batch | {"terminated": twin.batch["discount"] == 0, "truncated": rows % 5 == 0}
    batch["next_mask"] = np.arange(3) != rows[:, None] % 4

    def q(obs):
        return twin.net("q/head/linear", obs, activation=normalised)

    target = batch["reward"] + batch["discount"] * np.where(batch["next_mask"], q(batch["next_obs"]), -np.inf).max(1)
    taken = q(batch["obs"])[rows, batch["action"]]
    in_time = map_nest(lambda column: column.reshape(8, 4, *column.shape[1:]), batch)
    twin.agent.store_transitions(in_time, pm.RoundInfo(32, 1, 0, ()))
    assert_close(twin.agent.train(), {"loss": np.mean((taken - target) ** 2) / 2, "q": taken.mean()})


def test_td3s_update():
    twin = Twin("td3", BOX, target_noise=0.4)
    batch, noise = twin.batch, (0.4 * twin.rng.standard_normal((32, 2))).clip(-0.5, 0.5)
    next_action = (np.tanh(twin.net("actor_target/head", batch["next_obs"])) + noise).clip(-1, 1)
    next_value = twin.critics("critic_target", batch["next_obs"], next_action).min(0)
    values = twin.critics("critic", batch["obs"], batch["action"] / 2 - 1)
    assert_close(twin.update(), {"critic_loss": twin.critic_loss(values, next_value)})


def test_td3s_update_with_layer_norm_and_standard_rewards():
    twin = Twin("td3", BOX, target_noise=0, layer_norm=True, normalize_reward=True)
    batch = twin.batch

    def critics(path, *inputs):
        heads = [f"{path}/heads/{index}/linear" for index in range(2)]
        return np.array([twin.net(head, *inputs, activation=normalised)[:, 0] for head in heads])

    next_value = critics("critic_target", batch["next_obs"], np.tanh(twin.net("actor_target/head", batch["next_obs"])))
    values, found = critics("critic", batch["obs"], batch["action"] / 2 - 1), twin.update()
    offset = batch["reward"].sum() / (1 - batch["discount"]).sum()
    errors = batch["reward"] - (1 - batch["discount"]) * offset
    batch["reward"] = errors / errors.std()
    expected = {
        "critic_loss": twin.critic_loss(values, next_value.min(0)),
        "q": offset + errors.std() * values[0].mean(),
    }
    assert_close(found, expected)


def test_crossqs_update_normalises_both_steps_as_one_batch():
    twin = Twin("crossq", BOX, temperature=0.3, critic_hidden=(5,))
    batch, (_, next_noise) = twin.batch, twin.rng.standard_normal((2, 32, 2), np.float32)
    next_action, next_log_prob = twin.squashed(batch["next_obs"], next_noise)
    inputs = np.block([[batch["obs"], batch["action"] / 2 - 1], [batch["next_obs"], next_action]])

    def normalised(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3)

    options = {"activation": lambda x: normalised(np.maximum(x, 0))}
    both = np.array([twin.net(f"critic/heads/{index}", normalised(inputs), **options)[:, 0] for index in range(2)])
    expected = twin.critic_loss(both[:, :32], both[:, 32:].min(0) - 0.3 * next_log_prob)
    assert_close(twin.update(), {"critic_loss": expected})


def test_ppos_update():
    twin = Twin("ppo", spaces.Discrete(3), normalize_obs=False, clip=0.1)
    batch = twin.batch | floats(log_prob=np.full(32, -1.1), advantage=twin.batch["reward"], target=twin.batch["weight"])
    policy = np.exp(twin.net("actor", batch["obs"], activation=np.tanh))
    policy /= policy.sum(1, keepdims=True)
    ratios = policy[np.arange(32), batch["action"]] / exp(-1.1)
    advantages = (batch["advantage"] - batch["advantage"].mean()) / batch["advantage"].std()
    gains = [a * (min(r, 1.1) if a > 0 else max(r, 0.9)) for r, a in zip(ratios, advantages, strict=True)]
    errors = twin.net("critic", batch["obs"], activation=np.tanh)[:, 0] - batch["target"]
    entropy = -(policy * np.log(policy)).sum(1).mean()
    metrics = twin.agent._gradient_steps(map_nest(lambda column: column[None], batch), 1e-12)
    assert_close(metrics, {"policy_loss": -np.mean(gains), "value_loss": np.mean(errors**2) / 2, "entropy": entropy})


def test_the_loss_of_random_features_is_the_squared_error_of_their_change():
    twin = Twin("forward_model", BOX, random_features=True)
    obs, action, next_obs = [twin.batch[name] for name in ("obs", "action", "next_obs")]
    expected = ((obs + twin.net("net", obs, action) - next_obs) ** 2).sum(1).mean()
    assert_close(twin.agent._step(map_nest(lambda column: column[None], twin.batch), 1e-12)["loss"], expected)
