"""Adam on TensorFlow's fused op, which traces and compiles in about half the time of Keras's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import freezing, frozen_values

Number = float | Callable[[], Any]
Move = tuple[tf.Variable, Any, Any, tf.Tensor]  # a variable, its two slots and its gradient
_NO_LIMIT = 1e30
_SMALL = 8192  # numbers; for more, the copying costs more than it saves


class Adam:
    """The Adam optimizer, with the learning rate as an argument of each step.

    Its slots exist from the start, so a restore can fill them. It leaves frozen variables alone, and applies
    constraints. `weight_decay` is AdamW's, for the variables of two or more axes that the loss depends on. A number may
    be given as a function, which is called when a step is traced.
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
        self.momentums += self._new_slots(added)
        self.velocities += self._new_slots(added)

    def _new_slots(self, targets: list[tf.Variable]) -> list[Any]:
        return [_zeros(target.shape) for target in targets]

    def minimize(self, tape: tf.GradientTape, loss: tf.Tensor, lr: float | tf.Tensor) -> None:
        """One step down the gradient of `loss`, which `tape` recorded."""
        for target in self.targets:
            freezing.note_in_trace(target)
        slots = zip(self.targets, self.momentums, self.velocities, strict=True)
        moving = [slot for slot in slots if not freezing.is_frozen(slot[0])]
        targets = [target for target, _, _ in moving]
        found = list(zip(targets, tape.gradient(loss, targets), strict=True))
        gradients = [tf.zeros(target.shape) if grad is None else tf.convert_to_tensor(grad) for target, grad in found]
        gradients = list(map(_shaped_like, targets, gradients))
        limit, weight_decay = _evaluated(self.max_grad_norm), _evaluated(self.weight_decay)
        if gradients and _may_be_nonzero(limit):
            limit = tf.where(limit > 0, limit, _NO_LIMIT) if tf.is_tensor(limit) else limit
            gradients = self._clipped(gradients, limit)
        step = tf.cast(self.iterations.assign_add(1), tf.float32)
        beta1, beta2 = _evaluated(self.beta1), _evaluated(self.beta2)
        rates = {"lr": lr, "beta1": beta1, "beta2": beta2, "beta1_power": beta1**step, "beta2_power": beta2**step}
        constants = {name: tf.cast(value, tf.float32) for name, value in (rates | {"epsilon": self.epsilon}).items()}
        for target, gradient in found:
            if gradient is None:
                continue
            freezing.note_moved(target)
            if _may_be_nonzero(weight_decay) and target.shape.rank > 1:
                target.assign_sub(constants["lr"] * weight_decay * target, read_value=False)
        self._move([(*slot, gradient) for slot, gradient in zip(moving, gradients, strict=True)], constants)

    def _clipped(self, gradients: list[tf.Tensor], limit: Any) -> list[tf.Tensor]:
        return tf.clip_by_global_norm(gradients, limit)[0]

    def _move(self, moves: list[Move], constants: dict[str, tf.Tensor]) -> None:
        for target, m, v, gradient in moves:
            tf.raw_ops.ResourceApplyAdam(var=target.handle, m=m.handle, v=v.handle, grad=gradient, **constants)
            _constrain(target)


class Slot(frozen_values.Constant):
    """A variable's share of a flat one. Checkpoints and params read and assign it like a variable."""

    dtype = tf.float32

    def __init__(self, flat: tf.Variable, start: int, shape: tf.TensorShape) -> None:
        self.flat, self.span, self.shape = flat, slice(start, start + shape.num_elements()), shape

    def numpy(self) -> np.ndarray:
        return self.flat.numpy()[self.span].reshape(self.shape)

    def assign(self, value: Any) -> None:
        self.flat[self.span].assign(tf.reshape(value, [-1]))


tf.register_tensor_conversion_function(Slot, lambda slot, **_: tf.reshape(slot.flat[slot.span], slot.shape))


class PackedAdam(Adam):
    """Small variables share their slots, since XLA spends more on handling each variable than on its numbers.

    With plain `Adam`, a gradient step of two 64-wide layers takes 1.13 times as long at a batch of 32, and 1.0 to 1.07
    times at 256 (CPU time on one thread of an AMD EPYC).
    """

    def _new_slots(self, targets: list[tf.Variable]) -> list[Any]:
        sizes = [target.shape.num_elements() for target in targets]
        sizes = [size if size <= _SMALL else 0 for size in sizes]
        flat, starts = _zeros(sum(sizes)), itertools.accumulate(sizes, initial=0)
        parts = zip(targets, sizes, starts, strict=False)
        return [Slot(flat, start, target.shape) if size else _zeros(target.shape) for target, size, start in parts]

    def _clipped(self, gradients: list[tf.Tensor], limit: Any) -> list[tf.Tensor]:
        sizes = [grad.shape.num_elements() for grad in gradients]
        small = [tf.reshape(grad, [-1]) for grad, size in zip(gradients, sizes, strict=True) if size <= _SMALL]
        if not small:
            return super()._clipped(gradients, limit)
        large = [grad for grad, size in zip(gradients, sizes, strict=True) if size > _SMALL]
        flat, *large = super()._clipped([tf.concat(small, 0), *large], limit)
        small = tf.split(flat, [size for size in sizes if size <= _SMALL])
        pairs = zip(gradients, sizes, strict=True)
        return [tf.reshape(small.pop(0), grad.shape) if size <= _SMALL else large.pop(0) for grad, size in pairs]

    def _move(self, moves: list[Move], constants: dict[str, tf.Tensor]) -> None:
        super()._move([move for move in moves if not isinstance(move[1], Slot)], constants)
        packed = [move for move in moves if isinstance(move[1], Slot)]
        for _, together in itertools.groupby(packed, lambda move: id(move[1].flat)):
            _move_together(list(together), constants)


def _move_together(moves: list[Move], constants: dict[str, tf.Tensor]) -> None:
    """Frozen variables are missing from `moves`, and their shares of the slots stay."""
    momentums, velocities = moves[0][1].flat, moves[0][2].flat
    pieces, is_moving, end = [], np.zeros(momentums.shape, bool), 0
    for _, slot, _, gradient in moves:
        pieces += [np.zeros(slot.span.start - end, np.float32), tf.reshape(gradient, [-1])]
        is_moving[slot.span], end = True, slot.span.stop
    pieces.append(np.zeros(len(is_moving) - end, np.float32))
    gradient = tf.concat([piece for piece in pieces if piece.shape[0]], 0)
    m = momentums + (gradient - momentums) * (1 - constants["beta1"])
    v = velocities + (gradient * gradient - velocities) * (1 - constants["beta2"])
    rate = constants["lr"] * tf.sqrt(1 - constants["beta2_power"]) / (1 - constants["beta1_power"])
    change = m * rate / (tf.sqrt(v) + constants["epsilon"])
    for slots, new in ((momentums, m), (velocities, v)):
        slots.assign(new if is_moving.all() else tf.where(is_moving, new, slots), read_value=False)
    for target, slot, _, _ in moves:
        share = tf.slice(change, [slot.span.start], [slot.shape.num_elements()])
        target.assign_sub(tf.reshape(share, slot.shape), read_value=False)
        _constrain(target)


def _shaped_like(target: tf.Variable, gradient: tf.Tensor) -> tf.Tensor:
    return gradient if gradient.shape.is_fully_defined() else tf.ensure_shape(gradient, target.shape)


def _zeros(shape: Any) -> tf.Variable:
    return tf.Variable(tf.zeros(shape), trainable=False)


def _constrain(target: tf.Variable) -> None:
    constraint = freezing.constraint_of(target)
    if constraint:
        target.assign(constraint(target), read_value=False)


def _evaluated(number: Number) -> Any:
    return number() if callable(number) else number


def _may_be_nonzero(number: Any) -> bool:
    return tf.is_tensor(number) or bool(number)
