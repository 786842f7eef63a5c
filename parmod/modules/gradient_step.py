"""One gradient step of an agent: its losses, each with its optimizer, and a subclass's `extra_loss`."""

from typing import Any

import tensorflow as tf

from parmod.graphs.adam import Adam
from parmod.modules import extra_loss
from parmod.modules.agent import Agent
from parmod.modules.base import Batch
from parmod.modules.training import TrainingPass
from parmod.utils.errors import UsageError


class GradientStep:
    """Minimises an agent's losses on one minibatch, within a `pm.compiled` method.

    ```python
    with step.minimizing(self.optimizer, self.q) as loss:
        features = self.q.features(batch["obs"])
        loss.add(td_error(self.q.from_features(features), batch), features)
    ```

    Afterwards, `terms` holds the means of what `extra_loss` returned, to be logged.
    """

    def __init__(self, agent: Agent, batch: Batch, lr: float | tf.Tensor) -> None:
        if not agent._has_finished_building:  # outside a job
            with tf.init_scope():
                agent._finish_building()
        if agent._overrides("extra_loss", Agent) and not agent._has_extra_loss:
            raise UsageError(f"For {type(agent).__name__}.extra_loss to act, build its optimizer with new_optimizer.")
        self.agent, self.batch, self.lr = agent, batch, lr
        self.terms: dict[str, tf.Tensor] = {}
        self._stepped: set[int] = set()  # the variables whose optimizer has had its block
        self._term_gradients: dict[int, tf.Tensor] = {}  # by variable, for the optimizers that step later

    def minimizing(self, optimizer: Adam, *networks: Any) -> "Loss":
        """A block under a gradient tape, at whose end `optimizer` steps its variables down the added loss.

        `networks` are those that run in training mode meanwhile, and whose regularisers join the loss.
        """
        return Loss(self, optimizer, networks)


class Loss:
    """What `GradientStep.minimizing` yields."""

    def __init__(self, step: GradientStep, optimizer: Adam, networks: tuple) -> None:
        agent = step.agent
        self._step, self._optimizer = step, optimizer
        self._is_extended = agent._has_extra_loss and optimizer is getattr(agent, type(agent).main_optimizer)
        added = agent._agent_optimizers.added_networks() if agent._agent_optimizers and self._is_extended else ()
        self._training, self._tape = TrainingPass(*networks, *added), tf.GradientTape(persistent=self._is_extended)
        self._losses: list[tf.Tensor] = []
        self._terms: dict[str, extra_loss.Term] = {}

    def add(self, loss: tf.Tensor, features: tf.Tensor | None = None) -> None:
        """The first call also runs any `extra_loss`, on these `features` of the batch's `obs` or on `features_of`."""
        shape = tf.convert_to_tensor(loss).shape  # a := would keep AutoGraph from the hook
        if shape.rank:
            raise UsageError(f"A loss must be one number, not of the shape {shape}. Take its mean.")
        if self._is_extended and not self._losses:
            self._terms = extra_loss.call(self._step.agent, self._step.batch, features)
        self._losses.append(loss)

    def __enter__(self) -> "Loss":
        self._tape.__enter__()
        self._training.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        total = self._total() if error[0] is None and self._losses else None
        self._training.__exit__(*error)
        self._tape.__exit__(*error)
        if error[0] is not None:
            return
        if total is None:
            raise UsageError("A block of step.minimizing must pass its loss to the add method of what it yields.")
        if self._terms:
            self._hand_on_terms()
        self._optimizer.minimize(self._tape, total, self._step.lr)
        self._step._stepped |= set(map(id, self._optimizer.targets))

    def _total(self) -> tf.Tensor:
        first, *others = self._losses
        total = self._training.regularised(sum([*others, *(term.mean for term in self._terms.values())], first))
        if self._is_extended:
            return total
        # An earlier block's terms may depend on this optimizer's networks too, such as the actor.
        for variable in self._optimizer.targets:
            if (gradient := self._step._term_gradients.get(id(variable))) is not None:
                total += tf.reduce_sum(variable * tf.stop_gradient(tf.convert_to_tensor(gradient)))
        return total

    def _hand_on_terms(self) -> None:
        """To the log, and their gradients to the optimizers that step later."""
        step, variables = self._step, list(self._tape.watched_variables())
        extra_loss.refuse_idle_terms(step.agent, self._terms, self._tape)
        step.terms = {name: term.mean for name, term in self._terms.items()}
        gradients = zip(variables, self._tape.gradient(list(step.terms.values()), variables), strict=True)
        step._term_gradients = {id(variable): gradient for variable, gradient in gradients if gradient is not None}
        if (step._term_gradients.keys() & step._stepped).difference(map(id, self._optimizer.targets)):
            raise UsageError(
                f"{type(step.agent).__name__}.extra_loss depends on a network whose optimizer has stepped already. Put "
                "the block of the main_optimizer first."
            )
