"""What a user puts in a network or changes in a module acts, or is refused."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import parmod as pm
from parmod.agents.ppo import PPO
from parmod.modules.networks import MLP, Encoder, trainable
from parmod.modules.normalizer import Normalizer
from parmod.modules.training import TrainingPass, encode
from parmod.utils.spaces import convert_space
from tests.support.envs import AnySpaces
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, recorder
from tests.support.open_agents import tiny_job
from tests.support.trained import unbroken_run

pytestmark = pytest.mark.without_xla
TINY = {"envs_per_worker": 2, "rollout_steps": 10, "steps": 60, "hidden": [8], "batch_size": 8, "eval_every": 0}
REPLAY = TINY | {"warmup_steps": 0, "updates_per_round": 6}
AGENTS = {
    "ppo": ("CartPole-v1", TINY),
    "dqn": ("CartPole-v1", REPLAY),
    "sac": ("Pendulum-v1", REPLAY),
    "td3": ("Pendulum-v1", REPLAY),
    "crossq": ("Pendulum-v1", REPLAY | {"critic_hidden": [8]}),
    "muzero": ("CartPole-v1", REPLAY | {"unroll": 1, "simulations": 2}),
}


class Everything(tf.Module):
    """Keras layers inside a class that knows nothing of a training flag."""

    def __init__(self, obs):
        super().__init__()
        ones = {"kernel_initializer": "ones", "use_bias": False}
        self.frozen, self.norm = layers.Dense(4, trainable=False, **ones), layers.BatchNormalization()
        self.dropout = layers.Dropout(0.5, seed=0)
        self.bounded = layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.1))
        self.decayed = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(), **ones)
        self.quiet = layers.Dense(1, activity_regularizer=keras.regularizers.L2(), **ones)

    def __call__(self, obs):
        unused = 0 * (self.decayed(obs) + self.quiet(obs))  # so that only their regularisers can move them
        return self.bounded(self.dropout(self.norm(self.frozen(obs)))) + unused


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_batch_norm_dropout_regularisers_constraints_and_freezing_act(agent):
    pm.register("model", "everything", Everything)
    env, settings = AGENTS[agent]
    run = unbroken_run(small_job(env, agent, model="everything", **settings))
    if agent == "dqn":
        run.assert_resumes_exactly()
    params = run.load().get_global_params()[1]
    trained = {"ppo": [""], "dqn": ["q/"], "muzero": ["online/"]}.get(agent, ["actor/", "critic/"])
    for path in trained:
        own = {key.removeprefix(f"{path}encoder/"): value for key, value in params.items()}
        assert (own["frozen/kernel"] == 1).all() and own["norm/moving_mean"].all()
        assert own["dropout/seed_generator/state"][1] > 0
        assert (own["decayed/kernel"] < 1).all() and (own["quiet/kernel"] != 1).all()
        assert np.linalg.norm(own["bounded/kernel"], axis=0).max() < 0.1001


def test_a_training_pass_adds_each_penalty_once_and_ends():
    dense = layers.Dense(1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))
    net = keras.Sequential([dense, layers.ActivityRegularization(l1=0.1), layers.Dropout(1 - 1e-9)])
    inputs = tf.constant([[1.0, 2.0]])
    assert net(inputs) == 3
    with TrainingPass(net, dense) as training:
        assert net(inputs) == 0
    assert float(training.regularised(tf.constant(10.0))) == pytest.approx(10 + 0.5 * 2 + 0.1 * 3)
    assert net(inputs) == 3


def test_a_plain_network_gets_the_flag_if_it_takes_one():
    def net(obs, training):
        return obs + training

    with TrainingPass():
        assert encode(net, 1.0) == 2
    assert encode(net, 1.0) == 1


def test_trainable_leaves_out_what_is_frozen_in_either_library():
    ours, theirs = MLP(1, [1], 1), layers.Dense(1, trainable=False)
    theirs.build((None, 1))
    assert len(trainable(ours, theirs)) == 4
    ours.layers[0].trainable, theirs.trainable = False, True
    assert [variable.shape.rank for variable in trainable(ours, theirs)] == [2, 1, 2, 1]
    assert trainable(ours, theirs)[0] is ours.layers[1].kernel


def changing(change):
    class Changing(PPO):
        def train(self):
            metrics = super().train()
            change(self)
            return metrics

    return small_job("CartPole-v1", Changing, log_every=1, **TINY)


def setting(**values):
    return lambda agent: setattr(agent, "config", dataclasses.replace(agent.config, **values))


def test_a_change_to_what_init_used_is_refused():
    with pytest.raises(pm.UsageError, match="changed the setting max_grad_norm after __init__"):
        changing(setting(max_grad_norm=9.0)).run("refused")
    changing(setting(lr=0.5)).run("job")
    assert [line["agent/lr"] for line in metrics("job")][1:] == pytest.approx([0.5, 0.5], rel=0.01)


def test_a_changed_setting_reaches_replicas_and_checkpoints():
    class Halving(Linear):
        Config = dataclasses.make_dataclass("Config", [("rate", float, 8.0)], bases=(Linear.Config,), frozen=True)

        def act(self, obs, ctx):
            return super().act(obs, ctx) | {"rate": np.full(len(obs), self.config.rate)}

        def train(self):
            self.config = dataclasses.replace(self.config, rate=self.config.rate / 2)

    seen = []
    job = small_job(agent=Halving, others={"log": recorder(seen)})
    job.run("job", steps=10), job.run("job", steps=20)
    assert [batch["rate"][0, 0] for batch, _ in seen] == [8, 4, 2, 1]


@pytest.mark.parametrize(
    ("box", "values", "bounds", "bytes"),
    [
        (spaces.Box(0, 1, (2,), np.uint8), [0, 1], [0, 1], [0, 1 / 255]),
        (spaces.Box(np.array([2, 5]), np.array([6, 5]), dtype=np.uint8), [3, 5], [0.25, 0], [3 / 255, 5 / 255]),
        (spaces.Box(-10, 30, (2,), np.int64), [0, 30], [0.25, 1], [0, 30]),
        (spaces.Box(np.array([0, 0]), np.array([8, np.inf]), dtype=np.int32), [2, 70], [0.25, 70], [2, 70]),
        (spaces.Box(0, 2**31 - 1, (2,), np.int64), [2, 70], [2, 70], [2, 70]),
        (spaces.Box(0, 8, (2,), np.float32), [2, 7], [2, 7], [2, 7]),
    ],
)
def test_boxes_of_whole_numbers_scale_by_their_bounds(box, values, bounds, bytes):
    for encoding, expected in {"bounds": bounds, "bytes": bytes}.items():
        space = convert_space(box, encoding=encoding)
        np.testing.assert_allclose(Encoder(space)(space.from_env([values]))[0], expected, rtol=1e-6)


def test_what_is_standardised_is_not_scaled_again():
    space = convert_space(spaces.Box(0, 1000, (1,), np.int64))
    normalizer = Normalizer(space)
    normalizer.update(np.float32([[2], [6]]))
    assert float(Encoder(normalizer.output_spaces())(normalizer(np.float32([[8]])))[0, 0]) == pytest.approx(2)


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_stack_of_colour_frames_is_one_image_with_all_their_channels(channels_first):
    frames = np.random.default_rng(0).integers(0, 6, (1, 2, 8, 7, 3), np.uint8)
    joined = np.concatenate([frames[:, 0], frames[:, 1]], -1) / np.float32(5)
    frames = frames.transpose(0, 1, 4, 2, 3) if channels_first else frames
    encoder = Encoder(convert_space(spaces.Box(0, 5, frames.shape[1:], np.uint8)))
    np.testing.assert_allclose(encoder(frames), encoder.images["0"].net(joined), atol=1e-5)


@pytest.mark.parametrize("agent", ["ppo", "dqn", "muzero"])
def test_greedy_action_takes_a_mask_by_name(agent):
    cls, spec = pm.lookup("module", agent), pm.Spec.from_env(AnySpaces(spaces.Box(0, 1, (2,)), spaces.Discrete(3)))
    built = cls("agent", spec, cls.Config(eval_search=False) if agent == "muzero" else cls.Config())
    for dtype in (bool, np.int8):
        assert np.array(built.greedy_action(np.ones((3, 2), np.float32), mask=np.eye(3, dtype=dtype))).tolist() == [
            0,
            1,
            2,
        ]
    with pytest.raises(pm.UsageError, match="mask has 2 entries"):
        built.greedy_action(np.ones((3, 2), np.float32), mask=np.ones((3, 2), bool))


def test_an_encoder_may_branch_on_a_tensor_wherever_a_recurrent_agent_runs_it(cli):
    class Branching(tf.Module):
        def __call__(self, obs):
            if tf.size(obs) < 0:
                obs = -obs
            return obs

    pm.register("model", "branching", lambda obs: Branching())
    job = tiny_job("ppo", model="branching", memory="gru", memory_size=3)
    assert job.run("job", steps=20).status == "finished" and cli("export", "job", job=job)[0] == 0
