"""A subclass's networks and extra loss, in each agent that takes them."""

import collections
from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.agents import DQN, PPO, SAC
from parmod.modules.networks import MLP, soft_update, trainable
from parmod.system.tf_internals import keras_state
from tests.support.envs import Masked, Walk
from tests.support.jobs import metrics, small_job
from tests.support.leniency import mark_as_lenient
from tests.support.open_agents import AGENTS, tiny_job, under, weights
from tests.support.trained import unbroken_run

pytestmark = pytest.mark.without_xla


class Doubler(pm.ParallelModule):
    def annotate(self, batch):
        return {"twice": 2 * batch["obs"][..., 1]}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        return {}


class OwnNetworks:
    def make_actor(self, inputs, outputs):
        return keras.Sequential([keras.layers.Dense(7), keras.layers.Dropout(0.1), keras.layers.Dense(outputs)])

    make_critic = make_q = make_actor


def own_networks(name):
    hooks = [
        hook for hook in vars(OwnNetworks) if hook.startswith("make_") and hasattr(pm.lookup("module", name), hook)
    ]
    return type("OwnNetworks", (), dict.fromkeys(hooks, OwnNetworks.make_actor))


class Extra:
    """Only `pull` reaches the dial, with a gradient so steady that each of Adam's steps is the learning rate."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dial, self.decoder = tf.Variable(0.0), MLP(self.feature_size, [], 2)
        self.decoder.layers[0].bias.assign([0, 0])

    def extra_loss(self, batch, features):
        mismatch = abs(batch["twice"] - 2 * batch["obs"][:, 1]) + abs(
            tf.cast(batch["left"], tf.float32) - batch["obs"][:, 1] + 1
        )
        mismatch += tf.reduce_sum(abs(features - self.features_of(batch["obs"])), -1)
        errors = tf.square(self.decoder(features) - batch["obs"])
        return {"pull": -self.dial, "mismatch": mismatch + 0 * self.dial, "decoding": errors}


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_the_hooks_act(name, caplog):
    unclipped = {"max_grad_norm": 0} if name in ("ppo", "pqn", "dqn") else {}
    settings = {"model": "dense", "model_kwargs": {"width": 5}, "lr": 0.01, "info_keys": ["left"]} | unclipped
    job = tiny_job(
        name, own_networks(name), Extra, others={"doubler": Doubler}, without=("hidden", "critic_hidden"), **settings
    )
    run = unbroken_run(job)
    if name in ("ppo", "dqn", "td3"):
        run.assert_resumes_exactly()
    params, lines = weights(job, "unbroken"), metrics("unbroken")
    assert params["dial"] == pytest.approx(18 * 0.01, rel=1e-3)
    assert [line["agent/pull"] for line in lines] == pytest.approx([-0.025, -0.085, -0.145], rel=1e-3)
    assert max(line["agent/mismatch"] for line in lines) < 1e-5
    assert under(params, "decoder/")["0/bias"].all() and params["decoder/0/kernel"].shape == (5, 2)
    made = {"ppo": 2, "pqn": 1, "dqn": 2, "sac": 5, "tqc": 5, "td3": 6, "crossq": 3}[name]
    assert sum(value.shape == (7,) for value in params.values()) == made
    assert "WARNING" not in caplog.text


@pytest.mark.slow
def test_the_bits_do_not_depend_on_how_many_keras_layers_the_process_has_named(monkeypatch):
    """From 9 on, the actor would be sequential_9 and the critic sequential_10, which sorts before it."""
    settings = {"model": "dense", "info_keys": ["left"], "without": ("hidden",), "others": {"doubler": Doubler}}
    job, digests = tiny_job("ppo", own_networks("ppo"), Extra, steps=20, **settings), set()
    for count in (1, 7, 9):  # the learner's networks are built before or after the replica's
        counters = collections.defaultdict(int, sequential=count)
        monkeypatch.setattr(keras_state.GLOBAL_STATE_TRACKER, "object_name_uids", counters, raising=False)
        digests.add(job.run(f"after {count}").digest)
    assert len(digests) == 1


class PushesTheActor:
    def make_actor(self, inputs, outputs):
        return keras.layers.Dense(outputs)

    def extra_loss(self, batch, features):
        return {"push": 1e4 * tf.square(self.actor(batch["obs"]) - 50)}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("sac", 18), ("td3", 9)])
def test_a_term_trains_the_actor_through_its_own_optimizer(name, steps):
    job = tiny_job(name, PushesTheActor, lr=1e-3)
    job.run("job")
    assert weights(job, "job")["actor/head/bias"] == pytest.approx(steps * 1e-3, rel=0.03)


class Idle:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.forgotten, self.meant = MLP(2, [], 2), MLP(2, [], 2)
        self.meant.trainable = False


class IdleBesideATerm(Idle):
    def extra_loss(self, batch, features):
        return {"flat": tf.square(batch["reward"]), "seen": tf.stop_gradient(batch["reward"])}


@pytest.mark.slow
@pytest.mark.parametrize(("mixin", "words"), [(Idle, "Mine's forgotten/0/"), (IdleBesideATerm, "'flat' of Mine")])
def test_what_is_not_trained_is_refused_unless_the_job_is_older_than_that(mixin, words, caplog):
    for _ in range(2):  # running it again is no way round
        with pytest.raises(pm.UsageError, match=words):
            tiny_job("ppo", mixin).run("job")
    mark_as_lenient("job")
    caplog.clear()
    assert tiny_job("ppo", mixin).run("job").status == "finished"
    assert caplog.text.count("No optimizer trains Mine's forgotten/0/") == 1 and "meant/" not in caplog.text
    assert caplog.text.count("trains nothing") == caplog.text.count("'flat' of Mine") == (mixin is IdleBesideATerm)


@pytest.mark.parametrize("name", ["make_actor", "extra_losses", "make_Q", "aux_loss", "make_policy", "make_encoder"])
def test_a_hook_that_the_agent_lacks_is_refused(name):
    members = {"make_env": lambda self: None, name: lambda self, first, second: None}
    with pytest.raises(pm.UsageError, match=f"Nothing calls Mine.{name}: its hooks are extra_loss, make_q."):
        tiny_job("dqn", type("Wrong", (), members), warmup_steps=100).run("job", steps=20)


def test_a_misspelt_method_of_any_module_is_refused():
    class Misspelt(pm.ParallelModule):
        def anotate(self, batch):
            return {}

    with pytest.raises(pm.UsageError, match=r"Nothing calls Misspelt.anotate: did you mean annotate\?"):
        small_job(others={"other": Misspelt}).run("job", steps=20)


def test_a_helper_with_a_name_like_a_hooks_passes_if_it_is_called():
    class Helped:
        def aux_loss(self, first, second):
            return first + second

        def train(self):
            return {"sum": self.aux_loss(1, 2), **super().train()}

    tiny_job("dqn", Helped, warmup_steps=100).run("job", steps=20)
    assert metrics("job")[-1]["agent/sum"] == 3


class ReplacesAHead:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.actor = MLP(2, [], 2)


class ReplacesTheOptimizer:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.optimizer = pm.Adam(trainable(self.actor, self.critic))


class UsesALooseLayer:
    transient = ("loose",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.loose = MLP(2, [], 1)

    def extra_loss(self, batch, features):
        return {"aux": self.loose(features)}


class HasAnUnbuiltOptimizer(PushesTheActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dial, self.own = tf.Variable(0.0), keras.optimizers.SGD()


class UpdatesByItself(PushesTheActor):
    def train(self):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.critic(tf.ones((1, 2))))
        self.optimizer.minimize(tape, loss, 0.1 / self.config.epochs / self.config.batch_size)


@pytest.mark.parametrize(
    ("mixin", "words"),
    [
        (ReplacesAHead, "actor/0/bias: a network was replaced"),
        (ReplacesTheOptimizer, "weight_decay of agent would do nothing: Mine has replaced the optimizer"),
        (UsesALooseLayer, "uses variables that no attribute of the agent holds"),
        (HasAnUnbuiltOptimizer, "Mine's own has no variables yet"),
        (UpdatesByItself, "Nothing calls Mine.extra_loss"),
    ],
)
def test_what_would_not_act_is_refused(mixin, words):
    with pytest.raises(pm.UsageError, match=words):
        tiny_job("ppo", mixin, weight_decay=0.1).run("job", steps=20)


class SwitchedOff:
    def extra_loss(self, batch, features):
        return {"off": 0.0, "frozen": tf.square(features)}


def test_a_term_that_is_switched_off_or_frozen_out_only_brings_a_warning(caplog):
    assert tiny_job("ppo", SwitchedOff, model="dense", freeze="encoder").run("job", steps=20).status == "finished"
    assert "'off' of Mine" in caplog.text and "'frozen' of Mine" in caplog.text


class Student:
    """It starts as a copy, and its term branches on a tensor."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.student, self.teacher = MLP(4, [], 1), MLP(4, [], 1)
        self.teacher.trainable = False
        soft_update(self.student, self.teacher)

    def extra_loss(self, batch, features):
        sign = 1.0
        if self.config.tau > 0:
            sign = -1.0
        return {"aux": sign * self.student(tf.ones((1, 4)))}


@pytest.mark.slow
def test_a_copy_is_trained_and_a_hook_may_branch_on_a_tensor(caplog, capfd):
    job = tiny_job("sac", Student, env=Masked, lr=0.01, schedules={"tau": "linear:1"})
    job.run("job")
    params = weights(job, "job")
    assert params["student/0/bias"] - params["teacher/0/bias"] == pytest.approx(0.18, rel=1e-3)
    assert "WARNING" not in caplog.text and "AutoGraph" not in capfd.readouterr().err


class Annotates:
    def annotate(self, batch):
        return {}


class Narrows:
    replica_scopes = ("actor", "critic")


@pytest.mark.parametrize(
    ("mixins", "memory", "paths"),
    [
        ((PushesTheActor,), "none", {"actor"}),
        ((PushesTheActor,), "gru", {"actor", "actor/encoder", "actor/memory", "critic/encoder", "critic/memory"}),
        ((Annotates,), "none", None),
        ((Narrows, Annotates), "none", {"actor", "critic"}),
        ((Annotates, Narrows), "none", None),
    ],
)
def test_replicas_get_everything_once_a_subclass_changes_what_they_run(mixins, memory, paths):
    agent = type("Mine", (*mixins, SAC), {})("agent", pm.Spec.from_env(Walk()), SAC.Config(hidden=(2,), memory=memory))
    assert (agent._replicated() and set(agent._replicated())) == (paths and paths | {"normalizer"})


def test_an_act_that_adds_an_attribute_is_refused_with_the_cause():
    class Remembers:
        def act(self, obs, ctx):
            self.last = obs.copy()
            return super().act(obs, ctx)

    with pytest.raises(pm.ParmodError, match=r"replica of Mine has last, which its learner lacks\. act\(\) and"):
        tiny_job("dqn", Remembers, warmup_steps=100).run("job")


def test_errors_in_a_hook_get_a_hint():
    def raised(term, **settings):
        members = {"extra_loss": lambda self, batch, features: {"aux": term(self, batch)}}
        with pytest.raises((KeyError, NotImplementedError, pm.UsageError)) as caught:
            tiny_job("ppo", type("Wrong", (), members), **settings).run("job", overwrite=True)
        return str(caught.value) + str(caught.value.__notes__)

    assert "needs the setting info_keys" in raised(lambda self, batch: batch["left"])
    assert "Build its layers in __init__" in raised(lambda self, batch: keras.layers.Dense(1)(batch["obs"]))
    scheduled = raised(lambda self, batch: np.sqrt(self.config.clip), schedules={"clip": "linear:1"})
    assert "schedule is a tensor here, for tf's functions: clip" in scheduled


def the_same_each_time(self, inputs, outputs):
    return vars(self).setdefault("shared", MLP(inputs, [], outputs))


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("ppo", {"extra_loss": lambda self, batch, features: tf.reduce_sum(features)}, "its terms by name"),
        ("ppo", {"extra_loss": lambda self, batch, features: {"aux": None}}, "'aux' of Mine.extra_loss must be a"),
        ("ppo", {"extra_loss": lambda self, batch, features: {"kl": 1.0}}, "'kl', which is logged already"),
        ("ppo", {"extra_loss": lambda self, batch: {}}, r"must take \(self, batch, features\)"),
        ("ppo", {"make_actor": lambda self, inputs, outputs: None}, "must return a Keras layer"),
        ("dqn", {"make_q": lambda self, inputs, outputs: MLP(inputs, [], 9)}, r"into \(2, 3\), not \(2, 9\)"),
        ("sac", {"make_critic": the_same_each_time}, "new layers at each call"),
    ],
)
def test_a_wrong_hook_is_refused(name, members, message):
    with pytest.raises(pm.UsageError, match=message):
        tiny_job(name, type("Wrong", (), members)).run("job")


@pytest.mark.parametrize(("model", "message"), [("dense", "'widht'.*Did you mean 'width'"), ("auto", "'widht'")])
def test_an_unknown_model_argument_is_refused(model, message):
    with pytest.raises(pm.UsageError, match=message):
        tiny_job("ppo", model=model, model_kwargs={"widht": 3}).run("job")


@pytest.mark.slow
def test_flags_reach_the_model_and_adam(cli):
    flags = ["model_kwargs.width=6", "beta1=0.3", "beta2=0.4", "weight_decay=0.5"]
    job = tiny_job("sac", model="dense", warmup_steps=100, jobdir="job", steps=20)
    assert cli(*(part for flag in flags for part in ("--set", flag)), job=job)[0] == 0
    agent = pm.load("job")
    assert agent.get_params()[1]["critic/encoder/0/kernel"].shape == (2, 6)
    for adam in (agent.actor_optimizer, agent.critic_optimizer):
        assert (adam.beta1, adam.beta2, adam.weight_decay) == (0.3, 0.4, 0.5)


def test_another_meaning_of_a_shared_setting_is_refused():
    class Mine(PPO):
        @dataclass(frozen=True)
        class Config(PPO.Config):
            freeze: bool = True

    with pytest.raises(pm.UsageError, match="gives freeze another meaning"):
        Mine("agent", pm.Spec.from_env(Walk()))


def test_a_config_that_inherits_nothing_is_refused():
    class Mine(PPO):
        @dataclass(frozen=True)
        class Config:
            lr: float = 0.1

    with pytest.raises(pm.UsageError, match="must inherit the Config of its base class"):
        Mine("agent", pm.Spec.from_env(Walk()))


class ChangesADefault(DQN):
    @dataclass(frozen=True)
    class Config(DQN.Config):
        atoms: int = 5

    def make_q(self, size, outputs):
        return keras.Sequential([keras.layers.Dense(self.config.atoms), keras.layers.Dense(outputs)])


def test_a_subclass_with_a_hook_may_declare_and_read_a_shared_setting():
    agent = ChangesADefault("agent", pm.Spec.from_env(Walk()), ChangesADefault.Config())
    assert agent.q.outputs(np.zeros((1, 2), np.float32)).shape == (1, 5, 2)
