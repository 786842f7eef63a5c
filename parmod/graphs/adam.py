"""Adam on TensorFlow's fused op, which traces and compiles in about half the time of Keras's."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from parmod.graphs import baked, freezing

Number = float | Callable[[], Any]
_NO_LIMIT = 1e30


class Adam:
    """Its slots exist from the start, and the learning rate is an argument, so it is never stale after a restore.

    It leaves frozen variables alone, and applies constraints. `weight_decay` is AdamW's, for the variables of two or
    more axes that the loss depends on. A number may be given as a function, which is called when a step is traced.
    """

    def __init__(
        self,
        variables: Sequence[Any],
        *,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        epsilon: float = 1e-8,
        weight_decay: Number = 0.0,
        max_grad_norm: Number = 0.0,
    ) -> None:
        self.beta1, self.beta2 = beta1, beta2
        self.epsilon = epsilon
        self.weight_decay = weight_decay
        self.max_grad_norm = max_grad_norm
        self.iterations = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.targets: list[tf.Variable] = []
        self.momentums: list[tf.Variable] = []
        self.velocities: list[tf.Variable] = []
        self._take(variables)

    def _take(self, variables: Sequence[Any]) -> None:
        added = list(map(freezing.unwrap, variables))
        self.targets += added
        for slots in (self.momentums, self.velocities):
            slots.extend(tf.Variable(tf.zeros(target.shape), trainable=False) for target in added)

    def minimize(self, tape: tf.GradientTape, loss: tf.Tensor, lr: float | tf.Tensor) -> None:
        """One step down the gradient of `loss`, which `tape` recorded."""
        baked.note(id(self), "The list of variables with trainable=False", self._frozen)
        slots = zip(self.targets, self.momentums, self.velocities, strict=True)
        moving = [slot for slot in slots if not freezing.is_frozen(slot[0])]
        targets = [target for target, _, _ in moving]
        found = list(zip(targets, tape.gradient(loss, targets), strict=True))
        gradients = [tf.zeros(target.shape) if own is None else tf.convert_to_tensor(own) for target, own in found]
        if self.max_grad_norm and gradients:
            limit = _now(self.max_grad_norm)
            limit = tf.where(limit > 0, limit, _NO_LIMIT) if callable(self.max_grad_norm) else limit
            gradients, _ = tf.clip_by_global_norm(gradients, limit)
        step = tf.cast(self.iterations.assign_add(1), tf.float32)
        beta1, beta2 = _now(self.beta1), _now(self.beta2)
        rates = {"lr": lr, "beta1": beta1, "beta2": beta2, "beta1_power": beta1**step, "beta2_power": beta2**step}
        constants = {name: tf.cast(value, tf.float32) for name, value in (rates | {"epsilon": self.epsilon}).items()}
        for target in [target for target, own in found if own is not None]:
            freezing.note_moved(target)
            if self.weight_decay and target.shape.rank > 1:
                target.assign_sub(constants["lr"] * _now(self.weight_decay) * target, read_value=False)
        for (target, m, v), gradient in zip(moving, gradients, strict=True):
            tf.raw_ops.ResourceApplyAdam(var=target.handle, m=m.handle, v=v.handle, grad=gradient, **constants)
            constraint = freezing.constraint_of(target)
            if constraint:
                target.assign(constraint(target), read_value=False)

    def _frozen(self) -> list[int]:
        return [index for index, target in enumerate(self.targets) if freezing.is_frozen(target)]


def _now(number: Number) -> Any:
    return number() if callable(number) else number
