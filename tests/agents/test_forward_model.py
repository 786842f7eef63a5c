"""The forward model's ensemble, on dynamics that are known."""

from math import log

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod.agents import ForwardModel
from parmod.agents.common.dynamics_ensemble import CategoricalHead, GaussianHead
from parmod.modules.networks import MLP
from parmod.utils.seeding import seed_globals
from tests.support.envs import AnySpaces
from tests.support.jobs import small_job

F = np.float32
OBS = spaces.Dict(level=spaces.Box(-np.inf, np.inf, (1,)), mode=spaces.Discrete(3), stock=spaces.Box(0, 50, (1,), int))


def test_the_squared_error_trains_the_mean_and_the_likelihood_the_deviation():
    """The targets 5 and 1 are 1 and -1 in standard units. The mean is 0.5, and the deviation 1."""
    head, hidden = GaussianHead(1, 1, 1), tf.zeros((1, 2, 1))
    head.moments.update(target := F([[5], [1]]))
    head.centre.bias.assign([[[0.5]]])
    head.ceiling.assign([[[20.0]]])
    with tf.GradientTape() as tape:
        loss = head.loss(hidden, target)
    np.testing.assert_allclose(loss, [[0.25, 2.25]], rtol=1e-3)
    gradients = tape.gradient(loss, [head.centre.bias, head.spread.bias, head.ceiling])
    np.testing.assert_allclose(np.ravel(gradients), [2, 2 - 2.5, 2 * 0.01], rtol=1e-3)
    assert head.mean(hidden)[0, 0, 0] == 4


def test_far_from_the_data_the_deviation_stays_under_its_ceiling():
    head = GaussianHead(1, 1, 1)
    head.spread.kernel.assign([[[1.0]]])
    head.ceiling.assign([[[log(0.5)]]])
    assert np.std(head.sample(tf.fill((1, 4000, 1), 100.0), (0, 0))) == pytest.approx(0.5, rel=0.05)


def test_choices_are_learned_by_cross_entropy_among_those_that_exist():
    head = CategoricalHead(1, 1, [3, 2])
    head.scores.bias.assign(np.log(F([[[1, 2, 5, 1, 3, 99]]])))
    loss = head.loss(tf.zeros((1, 2, 1)), [[2, 0], [0, 1]])
    np.testing.assert_allclose(loss, [[-log(5 / 8) - log(1 / 4), -log(1 / 8) - log(3 / 4)]], rtol=1e-5)


def steps(rng, count):
    """In large units. The level has noise of deviation 20, the mode moves on by a chance of 0.8, and mode 2 may end."""
    obs = {"level": F(rng.normal(5e3, 1e3, (count, 1))), "mode": rng.integers(3, size=count, dtype=np.int32)}
    obs["stock"], action = F(rng.integers(5, 40, (count, 1))), F(rng.uniform(0, 100, (count, 1)))
    next_obs = {"level": F(obs["level"] + 3 * action + rng.normal(0, 20, (count, 1)))}
    next_obs |= {
        "mode": np.int32((obs["mode"] + (rng.random(count) < 0.8)) % 3),
        "stock": obs["stock"] - obs["mode"][:, None],
    }
    ends = {"terminated": (obs["mode"] == 2) & (rng.random(count) < 0.3), "truncated": np.zeros(count, bool)}
    return {
        "obs": obs,
        "action": action,
        "next_obs": tf.nest.map_structure(lambda a, b: a.astype(b.dtype), next_obs, obs),
        "reward": -obs["level"][:, 0] / 10,
    } | ends


@pytest.fixture(scope="module")
def model():
    seed_globals(0)
    spec = pm.Spec.from_env(AnySpaces(OBS, spaces.Box(0, 100, (1,))))
    model = ForwardModel("model", spec, ForwardModel.Config(hidden=(32,), ensemble=3, updates_per_round=500, lr=1e-2))
    model.store_transitions(tf.nest.map_structure(lambda x: x[:, None], steps(model.rng, 20_000)), pm.RoundInfo())
    for lr in (1e-2, 1e-2, 1e-2, 1e-3):
        model.config = ForwardModel.Config(**vars(model.config) | {"lr": lr})
        model.train()
    return model


@pytest.mark.slow
def test_it_predicts_in_the_envs_units_and_its_members_disagree_far_from_the_data(model):
    new = steps(np.random.default_rng(1), 200)
    obs, found = new["obs"], model.predict(new["obs"], new["action"])
    np.testing.assert_allclose(found["next_obs"]["level"], obs["level"] + 3 * new["action"], atol=10)
    assert (found["next_obs"]["mode"] == (obs["mode"] + 1) % 3).all()
    assert (found["next_obs"]["stock"] == new["next_obs"]["stock"]).all()
    np.testing.assert_allclose(found["reward"], new["reward"], atol=10)
    np.testing.assert_allclose(found["termination"], 0.3 * (obs["mode"] == 2), atol=0.15)
    far = model.predict(obs | {"level": obs["level"] + 8e3}, new["action"] + 200)
    assert far["disagreement"].mean() > 10 * found["disagreement"].mean()


@pytest.mark.slow
def test_its_samples_have_the_envs_distribution_and_follow_from_their_seed(model):
    obs = {"level": F([[5e3]] * 4000), "mode": np.full(4000, 2, np.int32), "stock": F([[20]] * 4000)}
    action = F([[50]] * 4000)
    drawn = model.sample(obs, action, np.array([1, 2]))
    level = drawn["next_obs"]["level"]
    assert level.mean() == pytest.approx(5150, abs=5) and level.std() == pytest.approx(20, rel=0.15)
    assert np.bincount(drawn["next_obs"]["mode"], minlength=3) / 4000 == pytest.approx([0.8, 0, 0.2], abs=0.05)
    assert drawn["terminated"].mean() == pytest.approx(0.3, abs=0.05)
    assert (model.sample(obs, action, (1, 2))["next_obs"]["level"] == level).all()
    assert (model.sample(obs, action, np.array([1, 3]))["next_obs"]["level"] != level).mean() > 0.99
    one = {"level": [[5e3]], "mode": [2], "stock": [[20]]}
    assert model.predict(one, [[50]])["next_obs"]["stock"] == 18
    for arguments, cause in [
        ((one, [50], (1, 2)), r"action must be a batch, shaped \[rows, 1\]"),
        ((one, action, (1, 2)), "as many rows, not 1 and 4000"),
        ((one | {"mode": [3]}, [[50]], (1, 2)), "choices count from 0 to 2"),
        ((one, [[50]], 0), "two whole numbers"),
    ]:
        with pytest.raises(pm.UsageError, match=cause):
            model.sample(*arguments)


@pytest.mark.without_xla
@pytest.mark.parametrize("random_features", [False, True])
def test_its_encoder_is_trained_unless_its_features_are_the_target(random_features):
    pm.register("model", "dense", lambda obs: MLP(obs.size, [], 3))
    spec = pm.Spec.from_env(AnySpaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(2)))
    model = ForwardModel(
        "model", spec, ForwardModel.Config(model="dense", hidden=(4,), random_features=random_features)
    )
    obs, flags = F(np.random.default_rng(0).normal(size=(8, 1, 2))), np.zeros((8, 1), bool)
    batch = {"obs": obs, "action": np.int32(flags), "next_obs": -obs, "reward": obs[..., 0]}
    model.store_transitions(batch | {"terminated": flags, "truncated": flags}, pm.RoundInfo())
    before = model.get_params("encoder")[1]["encoder/0/kernel"]
    model.train()
    assert np.array_equal(model.get_params("encoder")[1]["encoder/0/kernel"], before) == random_features


@pytest.mark.slow
@pytest.mark.without_xla
def test_on_images_it_predicts_all_but_the_pixels():
    spec = pm.Spec.from_env(AnySpaces(spaces.Box(0, 255, (8, 8, 1), np.uint8), spaces.Discrete(2)))
    model = ForwardModel("model", spec, ForwardModel.Config(hidden=(4,), ensemble=2, batch_size=4, updates_per_round=2))
    obs, flags = np.random.default_rng(0).integers(256, size=(4, 1, 8, 8, 1), dtype=np.uint8), np.zeros((4, 1), bool)
    batch = {"obs": obs, "action": np.int32(flags), "next_obs": obs[::-1], "reward": F(flags) + 7}
    model.store_transitions(batch | {"terminated": flags, "truncated": flags}, pm.RoundInfo())
    before = model.get_params()[1]
    model.train()
    moved = {
        path.split("/")[0]
        for path, new in model.get_params()[1].items()
        if not np.array_equal(new, before[path]) and "images" in path
    }
    found = model.predict(obs[:, 0], batch["action"][:, 0])
    assert moved == {"encoder"} and "next_obs" not in found and (found["reward"] == 7).all()
    with pytest.raises(pm.UsageError, match="no pixels"):
        model.sample(obs[:, 0], batch["action"][:, 0], (0, 0))


@pytest.mark.without_xla
def test_init_from_brings_the_kind_of_model():
    job = small_job(others={"model": "forward_model"}, steps=4, rollout_steps=4, eval_every=0)
    job.run("source", model={"random_features": True, "hidden": [4], "updates_per_round": 1})
    job.run("job", init_from="source:model", model={"lr": 1e-12, "updates_per_round": 1})
    old, new = (pm.load(folder, scope="model").get_params()[1]["net/0/kernel"] for folder in ("source", "job"))
    np.testing.assert_allclose(new, old)
