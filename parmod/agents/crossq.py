"""CrossQ (Bhatt et al., 2024): soft actor-critic without target networks, on batch-renormalised critics."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import TwinCritic, critic_loss
from parmod.agents.sac import SAC, GaussianActions, SoftConfig, soft_target
from parmod.graphs import freezing
from parmod.modules.networks import MLP
from parmod.modules.torso import Makers
from parmod.modules.training import encode
from parmod.utils import limits
from parmod.utils.nest import map_nest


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


class NormalisedCritic(TwinCritic):
    """Twin critics, with a `BatchRenorm` before each dense layer of an MLP, or before a head of another kind."""

    def __init__(self, makers: Makers, action_size: int) -> None:
        super().__init__(makers, action_size)
        later_inputs = [[layer.kernel.shape[0] for layer in _layers(head)[1:]] for head in self.heads]
        self.norms = [[BatchRenorm(size) for size in (self.size + action_size, *sizes)] for sizes in later_inputs]

    def q_values(self, features: tf.Tensor, action: tf.Tensor, renormalise: Any = None) -> list[tf.Tensor]:
        inputs, values = tf.concat([features, action], -1), []
        for head, norms in zip(self.heads, self.norms, strict=True):
            hidden = inputs
            for layer, norm in zip(_layers(head), norms, strict=True):
                hidden = encode(layer, norm(hidden, renormalise))
            values.append(hidden[:, 0])
        return values


def _layers(head: Any) -> list[Any]:
    return head.layers if head.__class__ is MLP else [head]


class CrossQ(SAC):
    """SAC with normalised critics, no target networks, a delayed policy and less momentum."""

    @dataclass(frozen=True)
    class Config(SoftConfig):
        lr: float = pm.setting(2e-3, "Adam's learning rate", above=0)
        hidden: tuple[int, ...] = pm.setting((128, 128), "layer sizes of the actor", low=1, high=limits.WIDTH)
        critic_hidden: tuple[int, ...] = pm.setting((128, 128), "layer sizes of each critic", low=1, high=limits.WIDTH)
        policy_delay: int = pm.setting(3, "critic updates for each actor update", low=1)
        renorm_after: int = pm.setting(100_000, "gradient steps of plain batch norm before renormalisation", low=0)
        beta1: float = pm.setting(0.5, "Adam's decay of the mean gradient", low=0, high=0.99999)

    presets = presets.CROSSQ

    def _new_distribution(self) -> GaussianActions:
        return self._new_gaussian()

    def _build_critics(self, makers: Makers) -> None:
        self.critic = NormalisedCritic(makers, self.spec.action.size)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        return MLP(inputs, self.config.critic_hidden, outputs)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        config, updates, temperature = self.config, self.critic_optimizer.iterations, tf.exp(self.log_temperature)
        next_action, next_log_prob = self._sample_next_action(batch)
        # One pass over both, so that the batch statistics cover the policy's actions as well as the buffer's.
        pairs = (batch["obs"], self.distribution.for_critic(batch["action"])), (batch["next_obs"], next_action)
        obs, action = map_nest(lambda *halves: tf.concat(halves, 0), *pairs)
        with step.minimizing(self.critic_optimizer, self.critic) as loss:
            features = self.critic.features(obs)
            joint_q = self.critic.q_values(features, action, updates >= config.renorm_after)
            q_values, next_q_values = zip(*[tf.split(q, 2) for q in joint_q], strict=True)
            target = tf.stop_gradient(soft_target(tf.minimum(*next_q_values), next_log_prob, temperature, batch))
            metrics = critic_loss(list(q_values), target, batch)
            loss.add(metrics["critic_loss"], features[: target.shape[0]])

        def update_actor() -> None:
            self._update_actor(batch, step, temperature)

        tf.cond(tf.equal(updates % config.policy_delay, 0), update_actor, lambda: None)
        return metrics | {"entropy": -tf.reduce_mean(next_log_prob), "temperature": temperature}


class LeanCrossQ(CrossQ):
    """CrossQ tuned to reach a good policy soon on a CPU, and not the best one in the end."""

    presets = presets.LEAN_CROSSQ
