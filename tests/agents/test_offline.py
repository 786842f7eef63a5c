"""The offline agents' updates, against numbers that NumPy works out from their weights."""

from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import scipy.stats
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod.agents import BC, CQL, IQL, TD3BC
from parmod.agents.offline.cloned_policy import take_policy
from parmod.runtime.checkpoints.migrate import FORMAT
from parmod.runtime.loop.session import Session, StartOptions
from parmod.state import module_state
from parmod.state.walker import StateTree
from tests.support.datasets import Slide, numbered, write_flat
from tests.support.envs import AnySpaces
from tests.support.jobs import metrics, small_job

pytestmark = pytest.mark.without_xla
OBS, BOX = spaces.Box(-9, 9, (2,)), spaces.Box(1, 5, (2,))
RNG = np.random.default_rng(0)
SEEN = RNG.normal([3, -1], [2, 0.1], (8, 1, 2)).astype(np.float32)
BATCH = {
    "obs": SEEN[:4, 0],
    "next_obs": SEEN[4:, 0],
    "action": RNG.uniform(1, 5, (4, 2)).astype(np.float32),
    "reward": np.float32([1, -2, 0.5, 0]),
    "discount": np.float32([0.9, 0, 0.9, 0.81]),
}

# The one value that fits these rewards is -0.5 / 1.39, and its errors are the standard rewards but for their size.
ERRORS = BATCH["reward"] + (1 - BATCH["discount"]) * 0.5 / 1.39
STANDARD = ERRORS / ERRORS.std()


def built(cls, action=BOX, **settings):
    """It has measured `SEEN`."""
    np.random.seed(0)
    agent = cls("agent", pm.Spec.from_env(AnySpaces(OBS, action)), cls.Config(hidden=(), buffer_size=9, **settings))
    flags = np.zeros((8, 1), bool)
    steps = {"obs": SEEN, "next_obs": SEEN, "action": flags, "reward": flags, "terminated": flags, "truncated": flags}
    agent.store_transitions(steps, pm.RoundInfo())
    for variable in (
        own for name in ("actor", "critic") for own in getattr(getattr(agent, f"{name}_target", 0), "variables", ())
    ):
        variable.assign(variable * 0.5)
    return agent, {path: np.float64(own) for path, own in agent.get_params()[1].items()}


def linear(params, path, obs, *more):
    inputs = np.concatenate([(obs - SEEN.mean(0)) / SEEN.std(0), *more], -1)
    return inputs @ params[f"{path}/0/kernel"] + params[f"{path}/0/bias"]


def twins(params, network, obs, *action):
    return [linear(params, f"{network}/heads/{index}", obs, *action) for index in range(2)]


def step(agent, batch):
    return {name: own[0] for name, own in agent.update({k: v[None] for k, v in batch.items()}, 1e-9).items()}


def assert_gradient(agent, optimizer, params, path, loss):
    """After one step, Adam's momentum is a tenth of the gradient."""
    expected = np.zeros(params[path].shape)
    for index in np.ndindex(expected.shape):
        nudge = np.zeros(expected.shape)
        nudge[index] = 1e-5
        expected[index] = (
            loss(params | {path: params[path] + nudge}) - loss(params | {path: params[path] - nudge})
        ) / 2e-5
    assert 10 * agent.get_global_params()[1][f"{optimizer}/momentums/{path}"] == pytest.approx(
        expected, rel=2e-3, abs=1e-5
    )


def test_bc_on_a_box_and_a_choice_with_weights():
    agent, params = built(BC, spaces.Tuple([BOX, spaces.Discrete(3)]))
    choice, weight = np.int32([0, 2, 1, 2]), np.float32([1, 0.5, 0.25, 1])
    outputs = linear(params, "actor/head", BATCH["obs"])
    shares = np.exp(outputs[:, 2:]) / np.exp(outputs[:, 2:]).sum(1, keepdims=True)
    errors = np.square(np.tanh(outputs[:, :2]) - (BATCH["action"] - 3) / 2).mean(1) - np.log(shares[range(4), choice])
    batches = {"obs": BATCH["obs"][None], "action": (BATCH["action"][None], choice[None]), "weight": weight[None]}
    assert agent.update(batches, 1e-9)["loss"][0] == pytest.approx((weight * errors).mean(), rel=1e-4)
    push, gear = agent.greedy_action(BATCH["obs"])
    assert push.numpy() == pytest.approx(3 + 2 * np.tanh(outputs[:, :2]), rel=1e-4)
    assert gear.numpy().tolist() == shares.argmax(1).tolist()


def test_bc_leaves_forbidden_choices_out():
    agent, params = built(BC, spaces.Discrete(3))
    mask, odds = np.array([[1, 1, 0]] * 4, bool), np.exp(linear(params, "actor/head", BATCH["obs"]))
    loss = step(agent, {"obs": BATCH["obs"], "action": np.ones(4, np.int32), "mask": mask})["loss"]
    assert loss == pytest.approx(-np.log(odds[:, 1] / odds[:, :2].sum(1)).mean(), rel=1e-4)
    assert agent.probabilities(BATCH["obs"], mask=mask)[:, 1] == pytest.approx(
        odds[:, 1] / odds[:, :2].sum(1), rel=1e-4
    )


def test_td3bc():
    agent, params = built(TD3BC, policy_delay=1, target_noise=1e6, target_noise_clip=0.3, alpha=2.0)
    agent.rng = np.random.default_rng(1)
    noise, (obs, taken) = (
        0.3 * np.sign(np.random.default_rng(1).standard_normal((4, 2))),
        (BATCH["obs"], (BATCH["action"] - 3) / 2),
    )
    next_action = np.clip(np.tanh(linear(params, "actor_target/head", BATCH["next_obs"])) + noise, -1, 1)
    next_value = np.minimum(*twins(params, "critic_target", BATCH["next_obs"], next_action))[:, 0]
    target = STANDARD + BATCH["discount"] * next_value
    expected = sum(0.5 * np.square(q[:, 0] - target).mean() for q in twins(params, "critic", obs, taken))
    assert step(agent, BATCH)["critic_loss"] == pytest.approx(expected, rel=1e-4)

    def action_and_q(params):
        action = np.tanh(linear(params, "actor/head", obs))
        return action, twins(params, "critic", obs, action)[0]

    def actor_loss(nudged):
        action, q = action_and_q(nudged)
        return -2 * q.mean() / np.abs(action_and_q(params)[1]).mean() + np.square(action - taken).mean()

    assert_gradient(agent, "actor_optimizer", params, "actor/head/0/kernel", actor_loss)


def soft_maximum(values):
    return np.log(np.exp(values).sum(-1))


def test_discrete_cql_with_masks():
    agent, params = built(CQL, spaces.Discrete(3), conservatism=0.7)
    agent.q_target.head.layers[0].bias.assign([1.0, -1, 3])
    params["q_target/head/0/bias"], choice, rows = np.array([1.0, -1, 3]), np.int32([0, 1, 1, 0]), range(4)
    mask, next_mask = np.array([[1, 1, 0]] * 4, bool), np.array([[0, 1, 1]] * 4, bool)
    next_choice = 1 + linear(params, "actor/head", BATCH["next_obs"])[:, 1:].argmax(1)
    target = STANDARD + BATCH["discount"] * linear(params, "q_target/head", BATCH["next_obs"])[rows, next_choice]

    def losses(params):
        q = linear(params, "actor/head", BATCH["obs"])
        return 0.5 * np.square(q[rows, choice] - target).mean(), (soft_maximum(q[:, :2]) - q[rows, choice]).mean()

    batch = BATCH | {"action": choice, "mask": mask, "next_mask": next_mask}
    assert agent._critic_loss_on(batch | {"reward": np.float32(STANDARD)}) == pytest.approx(losses(params)[0], rel=1e-4)
    found = step(agent, batch)
    assert (found["critic_loss"], found["gap"]) == pytest.approx(losses(params), rel=1e-4)
    assert_gradient(agent, "critic_optimizer", params, "actor/head/0/kernel", lambda at: np.dot(losses(at), (1, 0.7)))
    in_env_units = -0.5 / 1.39 + ERRORS.std() * linear(params, "actor/head", BATCH["obs"])
    assert agent.q_values(BATCH["obs"]) == pytest.approx(in_env_units, rel=1e-3)


def test_cql_on_a_box():
    agent, params = built(CQL, conservatism=0.7, action_samples=3)
    agent.rng, rng = np.random.default_rng(1), np.random.default_rng(1)
    uniform, normal = 2 * rng.random((4, 3, 2), np.float32) - 1, rng.standard_normal((4, 3, 2), np.float32)
    obs, taken = BATCH["obs"], (BATCH["action"] - 3) / 2
    centre, next_action = (np.tanh(linear(params, "actor/head", seen)) for seen in (obs, BATCH["next_obs"]))
    next_value = np.minimum(*twins(params, "critic_target", BATCH["next_obs"], next_action))[:, 0]
    drawn = np.concatenate([uniform, np.clip(centre[:, None] + 0.2 * normal, -1, 1)], 1)
    density = 0.5 / 4 + 0.5 * scipy.stats.norm.pdf(drawn, centre[:, None], 0.2).prod(-1)

    def critic_loss(params):
        logged = np.array(twins(params, "critic", obs, taken))[..., 0]
        others = np.concatenate([twins(params, "critic", obs, drawn[:, draw]) for draw in range(6)], -1)
        errors, gaps = (
            logged - STANDARD - BATCH["discount"] * next_value,
            soft_maximum(others - np.log(density)) - logged,
        )
        return (0.5 * np.square(errors) + 0.7 * gaps).mean(1).sum()

    def actor_loss(params):
        return -np.minimum(*twins(params, "critic", obs, np.tanh(linear(params, "actor/head", obs)))).mean()

    step(agent, BATCH)
    assert_gradient(agent, "critic_optimizer", params, "critic/heads/1/0/kernel", critic_loss)
    assert_gradient(agent, "actor_optimizer", params, "actor/head/0/kernel", actor_loss)


def test_iqls_q_values_are_the_lower_of_its_critics():
    agent, params = built(IQL, spaces.Discrete(3), normalize_reward=False)
    assert agent.q_values(BATCH["obs"]) == pytest.approx(np.minimum(*twins(params, "critic", BATCH["obs"])), rel=1e-4)


@pytest.mark.parametrize(("is_discrete", "scale_rewards"), [(False, True), (True, True), (True, False)])
def test_iql(is_discrete, scale_rewards):
    settings = {"expectile": 0.8, "sharpness": 4.0, "max_weight": 2.0, "scale_rewards": scale_rewards}
    agent, params = built(IQL, spaces.Discrete(3) if is_discrete else BOX, **settings)
    agent.value.head.layers[0].bias.assign([-0.2 * is_discrete])
    params["value/head/0/bias"] = np.array([-0.2 * is_discrete])
    obs, choice, taken = BATCH["obs"], np.int32([0, 2, 1, 2]), (BATCH["action"] - 3) / 2

    def values(network):
        if is_discrete:
            return [q[range(4), choice] for q in twins(params, network, obs)]
        return [q[:, 0] for q in twins(params, network, obs, taken)]

    def advantage(params):
        return np.minimum(*values("critic_target")) - linear(params, "value/head", obs)[:, 0]

    def value_loss(params):
        return (np.abs(0.8 - (advantage(params) < 0)) * np.square(advantage(params))).mean()

    unit = np.sqrt(np.mean(advantage(params) ** 2)) if scale_rewards else 1 / ERRORS.std()
    outputs, weights = linear(params, "actor/head", obs), np.exp(4 * advantage(params) / unit)
    assert (weights > 2).any() and (weights < 1).any(), weights
    errors = (
        np.log(np.exp(outputs).sum(1)) - outputs[range(4), choice]
        if is_discrete
        else np.square(np.tanh(outputs) - taken).mean(1)
    )
    target = STANDARD + BATCH["discount"] * linear(params, "value/head", BATCH["next_obs"])[:, 0]
    expected = {
        "critic_loss": sum(0.5 * np.square(q - target).mean() for q in values("critic")),
        "value_loss": value_loss(params),
        "actor_loss": (np.minimum(weights, 2) * errors).mean(),
    }
    batch = BATCH | ({"action": choice} if is_discrete else {})
    got = step(agent, batch)
    assert agent._losses_on(batch | {"reward": STANDARD}) == pytest.approx(expected, rel=0.05)  # the targets have moved
    assert {name: got[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert_gradient(agent, "actor_optimizer", params, "value/head/0/kernel", value_loss)
    moved = agent.get_params()[1]["critic_target/heads/1/0/bias"]
    assert moved == pytest.approx(params["critic/heads/1/0/bias"] * (0.5 + 0.005 * 0.5), rel=1e-5)
    in_env_units = -0.5 / 1.39 + ERRORS.std() * linear(params, "value/head", obs)[:, 0]
    assert agent.values(obs) == pytest.approx(in_env_units, rel=1e-3)


class WithHooks(IQL):
    def make_actor(self, inputs, outputs):
        self.made = inputs, outputs
        return super().make_actor(inputs, outputs)

    def extra_loss(self, batch, features):
        return {"cost": tf.stop_gradient(tf.reduce_max(batch["cost"])), "calm": self.actor(features) ** 2}


@pytest.mark.slow
def test_hooks_metrics_and_export(cli, caplog):
    write_flat("a.npz", numbered([4] * 5) | {"infos/cost": np.full(20, 7.0)})
    job = small_job(None, WithHooks, dataset="a.npz", info_keys=["cost"], hidden=[4], batch_size=8, steps=20)
    job.run("job", schedules={"sharpness": "linear:1"})
    own = {name.removeprefix("agent/"): value for name, value in metrics("job")[-1].items() if "/" in name}
    assert (own.pop("cost"), own.pop("sharpness")) == (7, 1) and own.pop("calm") > 0 and "WARNING" not in caplog.text
    page = (Path(__file__).parents[2] / "docs/agents/offline.md").read_text()
    assert len(own) == 7 and all(f"`{name}`" in page for name in own)
    assert cli("export", "job", job=job)[0] == 0
    agent, session = pm.load("job", job=job), onnxruntime.InferenceSession("job/export/policy.onnx")
    assert agent.made == (2, 1)
    assert session.run(None, {"obs": BATCH["obs"]})[0] == pytest.approx(agent.predict(BATCH["obs"]), abs=1e-5)


MIXED = spaces.Dict(
    {"heat": spaces.Box(90, 110, (2,)), "room": spaces.Discrete(3), "stock": spaces.Box(5, 50, (1,), int)}
)


def mixed_env():
    return AnySpaces(MIXED, Slide.action_space)


@pytest.fixture(scope="module")
def clones(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("clones"), np.random.default_rng(0)
    obs = {"heat": rng.uniform(90, 110, (9, 2)), "room": np.arange(9) % 3, "stock": rng.integers(5, 50, (9, 1))}
    write_flat(folder / "a.npz", numbered() | {"observations": obs, "next_observations": None})
    job = small_job(mixed_env, "bc", dataset=folder / "a.npz", hidden=[8], steps=1, updates_per_round=1, eval_every=0)
    job.run(folder / "usual")
    job.run(folder / "for ppo", activation="tanh", squash=False)
    return folder, obs


def started_from(source, agent, **settings):
    """It is stopped before its first round."""
    job = small_job(mixed_env, agent, **{"hidden": [8]} | settings)
    session = Session(job.with_settings(jobdir="job"), StartOptions(init_from=str(source)))
    try:
        session.open()
    finally:
        session.close()
    return pm.load("job", job=job)


@pytest.mark.parametrize("name", ["td3", "sac", "ppo", "td3bc", "cql"])
def test_another_agent_begins_with_the_cloned_policy(name, clones):
    folder, obs = clones
    source = folder / ("for ppo" if name == "ppo" else "usual")
    agent = started_from(source, name, **({"dataset": folder / "a.npz"} if name in ("td3bc", "cql") else {}))
    expected = pm.load(source).predict(obs)
    assert agent.predict(obs) == pytest.approx(expected, abs=1e-4) and expected.std() > 0.01
    assert agent.config.normalize_reward  # a clone has no critic whose units it could pass on
    params = agent.get_params()[1]
    assert all((params[path.replace("_target", "")] == own).all() for path, own in params.items() if "_target" in path)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("ppo", {"activation": "tanh"}, "Clone it by bc with activation=tanh and squash=false"),
        ("td3", {"normalize_obs": False}, "learned on standardised observations"),
        ("td3", {"hidden": [9]}, "the cloned one, which has hidden=8"),
        ("td3", {"memory": "gru"}, "Clone it by bc with memory=gru"),
    ],
)
def test_a_policy_that_would_change_on_the_way_is_refused(name, settings, cause, clones):
    with pytest.raises(pm.UsageError, match=cause):
        started_from(clones[0] / "usual", name, **settings)


class WithDropout(IQL):
    def make_actor(self, inputs, outputs):
        return keras.Sequential([keras.layers.Dropout(0.1), keras.layers.Dense(outputs)])


def test_statistics_and_critics_go_with_the_weights_that_they_belong_to():
    def started(cls, source):
        agent = cls("agent", source.spec, cls.Config(hidden=(), buffer_size=9))
        take_policy(agent, module_state.capture(source, StateTree(source), {}) | {"format": FORMAT}, {})
        flags = np.zeros((8, 1), bool)
        steps = dict.fromkeys(("action", "reward", "terminated", "truncated"), flags) | {"obs": -SEEN, "next_obs": SEEN}
        agent.store_transitions(steps, pm.RoundInfo())
        return agent.get_params()[1]

    source, params = built(WithDropout)
    assert all((own == params[path]).all() for path, own in started(WithDropout, source).items())
    cloned = started(IQL, built(BC)[0])
    assert (cloned["normalizer/0/mean"] == params["normalizer/0/mean"]).all()


def test_bounds_that_were_guessed_are_refused_for_fine_tuning():
    small_job(None, "bc", dataset=write_flat("a.npz", numbered()), hidden=[], steps=1, updates_per_round=1).run("bc")
    with pytest.raises(pm.UsageError, match=r"bc has the action_space .* Name the env"):
        small_job(Slide, "td3", hidden=[]).run("job", init_from="bc")


def test_a_wild_action_in_a_file_without_an_env_is_named():
    rows = np.arange(100)
    steps = {"observations": np.float32(rows), "rewards": rows, "terminals": rows < 0, "timeouts": rows == 99}
    np.savez("log.npz", actions=np.where(rows == 7, 9000, np.sin(rows)), **steps)
    with pytest.raises(pm.UsageError, match=r"the column actions has 9000 in row 7, where .* from -0?\.?[19]"):
        pm.Job(None, {"agent": "bc"}, dataset="log.npz").run("job")
