"""CrossQ (Bhatt et al., 2024): soft actor-critic without target networks, on batch-renormalised critics."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from parmod.agents.presets import CONTINUOUS, PENDULUM, PROBE, Presets
from parmod.agents.sac import SAC, SoftConfig, critic_loss, soft_target
from parmod.graphs import freezing
from parmod.graphs.compiled import compiled
from parmod.modules.base import Batch
from parmod.modules.extra_loss import MainPass
from parmod.modules.networks import MLP, Makers
from parmod.modules.open_agent import beta1_setting
from parmod.modules.training import encode
from parmod.utils import limits
from parmod.utils.nest import Nest, map_nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

PRESETS: Presets = CONTINUOUS | {
    "Pendulum-v*": PENDULUM | {"critic_hidden": [64, 64]},
    "ProbeEnv": PROBE | {"critic_hidden": [32, 32]},
}


class BatchRenorm(tf.Module):
    """Batch renormalisation (Ioffe, 2017). `renormalise` is None outside training, and False for plain batch norm."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scale, self.offset = tf.Variable(tf.ones(size)), tf.Variable(tf.zeros(size))
        self.mean = tf.Variable(tf.zeros(size), trainable=False)
        self.variance = tf.Variable(tf.ones(size), trainable=False)

    def __call__(self, features: tf.Tensor, renormalise: Any) -> tf.Tensor:
        running_inverse = tf.math.rsqrt(self.variance + 1e-3)
        if renormalise is None or freezing.is_marked_frozen(self):
            return (features - self.mean) * (running_inverse * self.scale) + self.offset
        mean, variance = tf.nn.moments(features, [0])
        inverse = tf.math.rsqrt(variance + 1e-3)
        ratio = tf.where(renormalise, tf.clip_by_value(running_inverse / inverse, 1 / 3, 3), 1)
        shift = tf.where(renormalise, tf.clip_by_value((mean - self.mean) * running_inverse, -5, 5), 0)
        self.mean.assign_add(0.01 * (mean - self.mean))
        self.variance.assign_add(0.01 * (variance - self.variance))
        gain, bias = inverse * tf.stop_gradient(ratio) * self.scale, tf.stop_gradient(shift) * self.scale + self.offset
        return (features - mean) * gain + bias


class NormalisedCritic(tf.Module):
    """Twin critics, with a `BatchRenorm` before each dense layer of an MLP, or before a head of another kind."""

    def __init__(self, spec: Spec, config: Any, makers: Makers | None = None) -> None:
        super().__init__()
        makers = makers or Makers.plain(spec, config.model, config.critic_hidden)
        self.encoder, features = makers.encoder()
        inputs = features + spec.action.size
        self.heads = [makers.head(inputs, 1) for _ in range(2)]
        sizes = [[inputs, *(layer.kernel.shape[0] for layer in _layers(head)[1:])] for head in self.heads]
        self.norms = [[BatchRenorm(size) for size in own] for own in sizes]

    def __call__(self, obs: Nest, action: tf.Tensor, renormalise: Any = None) -> list[tf.Tensor]:
        inputs, values = tf.concat([encode(self.encoder, obs), action], -1), []
        for head, norms in zip(self.heads, self.norms, strict=True):
            features = inputs
            for layer, norm in zip(_layers(head), norms, strict=True):
                features = encode(layer, norm(features, renormalise))
            values.append(features[:, 0])
        return values


def _layers(head: Any) -> list[Any]:
    return head.layers if type(head) is MLP else [head]


class CrossQ(SAC):
    """SAC with normalised critics, no target networks, a delayed policy and less momentum."""

    @dataclass(frozen=True)
    class Config(SoftConfig):
        lr: float = setting(1e-3, "Adam's learning rate", above=0)
        hidden: tuple[int, ...] = setting((256, 256), "layer sizes of the actor", low=1, high=limits.WIDTH)
        critic_hidden: tuple[int, ...] = setting((256, 256), "layer sizes of each critic", low=1, high=limits.WIDTH)
        policy_delay: int = setting(3, "critic updates for each actor update", low=1)
        renorm_after: int = setting(100_000, "gradient steps of plain batch norm before renormalisation", low=0)
        beta1: float = beta1_setting(0.5)

    presets = PRESETS
    _takes_discrete = False

    def make_critic(self, inputs: int, outputs: int) -> Any:
        return MLP(inputs, self.config.critic_hidden, outputs)

    def _build_critics(self, beta1: float) -> None:
        self.critic = NormalisedCritic(self.spec, self.config, self._makers("make_critic"))
        self.critic_optimizer = self._new_adam(self.critic, beta1=beta1)

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        config, updates, temperature = self.config, self.critic_optimizer.iterations, tf.exp(self.log_temperature)
        next_action, next_log_prob = self._policy(batch["next_obs"], batch["next_noise"])
        # One pass over both, so that the batch statistics cover the policy's actions as well as the buffer's.
        pairs = (batch["obs"], self.scale.to_unit(batch["action"])), (batch["next_obs"], next_action)
        obs, action = map_nest(lambda *halves: tf.concat(halves, 0), *pairs)
        with MainPass(self, self.critic) as main:
            halves = [tf.split(value, 2) for value in self.critic(obs, action, updates >= config.renorm_after)]
            values, next_values = zip(*halves, strict=True)
            target = tf.stop_gradient(soft_target(next_values, next_log_prob, temperature, batch))
            metrics = critic_loss(list(values), target, batch)
            loss = main.total(metrics["critic_loss"], batch, rows=target.shape[0])
        main.leave_for_actor(batch, self.actor, self.log_temperature)
        self.critic_optimizer.minimize(main.tape, loss, lr)

        def update_actor() -> None:
            self._improve_policy(batch, temperature, lr)

        tf.cond(tf.equal(updates % config.policy_delay, 0), update_actor, lambda: None)
        return metrics | main.terms | {"entropy": -tf.reduce_mean(next_log_prob), "temperature": temperature}
