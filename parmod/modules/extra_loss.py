"""The pass that computes an agent's main loss, which a subclass's `extra_loss` joins."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from parmod.graphs import freezing, frozen_values
from parmod.modules.added_variables import report_outside_variables
from parmod.modules.base import Batch
from parmod.modules.networks import trainable
from parmod.modules.training import TrainingPass
from parmod.utils import findings
from parmod.utils.errors import UsageError

_OWN = ":own"  # ends the name of a column that only the hook reads, so that it can clash with none of the agent's
_TERM = "extra_loss/"
_ACTOR_GRADIENTS = "actor gradients"


def hook_name(name: str) -> str:
    return name + _OWN


def for_hook(columns: Batch) -> Batch:
    return {hook_name(name): column for name, column in columns.items()}


def with_all_columns(agent: Any, learned_from: Batch, rows: Batch) -> Batch:
    """For an agent without a buffer: what its update needs, and every column of `rows` if it has the hook."""
    if not agent._has_extra_loss:
        return learned_from
    return learned_from | for_hook({name: own for name, own in rows.items() if learned_from.get(name) is not own})


def is_for_hook(name: str) -> bool:
    return name.endswith(_OWN)


class MainPass(TrainingPass):
    """A training pass with its `tape`. After `total`, `terms` holds the hook's terms, to return among the metrics."""

    def __init__(self, agent: Any, *networks: Any) -> None:
        self._agent = agent
        super().__init__(*networks, *agent._added_networks())
        self.tape = tf.GradientTape(persistent=agent._has_extra_loss)
        self.terms: dict[str, tf.Tensor] = {}
        self._only_logged: set[str] = set()
        self._numbers: set[str] = set()

    def __enter__(self) -> "MainPass":
        self.tape.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.tape.__exit__(*error)
        if self.terms and error[0] is None:
            self._report_idle_terms()

    def total(self, loss: tf.Tensor, batch: Batch, *, rows: int | None = None) -> tf.Tensor:
        """`loss` with the hook's terms and the regularisers. `rows` is for a pass over more than the batch."""
        if self._agent._has_extra_loss:
            results = self._encoded[self._agent._has_memory :]  # a memory's comes after its encoder's
            features = results[0] if results else self._agent.features_of(batch["obs"])
            columns = {name: column for name, column in batch.items() if not is_for_hook(name)}
            columns |= {name.removesuffix(_OWN): column for name, column in batch.items() if is_for_hook(name)}
            self.terms = self._checked(self._call_hook(columns, features if rows is None else features[:rows]))
        return self.regularised(sum(self.terms.values(), loss))

    def _call_hook(self, columns: Batch, features: tf.Tensor) -> Any:
        self._agent._has_called_extra_loss = True
        try:
            with frozen_values.UsersCode(self._label), tf.variable_creator_scope(self._refuse_variable):
                return self._agent.extra_loss(columns, features)
        except KeyError as error:
            names = ", ".join(columns)
            error.add_note(f"The batch has the columns {names}. A key of the env's info needs the setting info_keys.")
            raise

    def _refuse_variable(self, *_creator: Any, **_options: Any) -> None:
        raise UsageError(f"{self._label} creates a variable. Build its layers in __init__, and call each once there.")

    @property
    def _label(self) -> str:
        return f"{type(self._agent).__name__}.extra_loss"

    def _checked(self, terms: Any) -> dict[str, tf.Tensor]:
        if not (isinstance(terms, Mapping) and all(isinstance(name, str) for name in terms)):
            raise UsageError(f'{self._label} must return its terms by name, as in {{"aux": loss}}, not {terms!r}.')
        checked = {}
        for name, term in terms.items():
            if not (tf.is_tensor(term) or isinstance(term, (int, float))):
                raise UsageError(f"The term {name!r} of {self._label} must be a tensor, not {term!r}.")
            if tf.is_symbolic_tensor(term) and term.op.type == "StopGradient":
                self._only_logged.add(_TERM + name)
            if not tf.is_tensor(term):
                self._numbers.add(_TERM + name)
            checked[_TERM + name] = tf.reduce_mean(tf.cast(term, tf.float32))
        return checked

    def _report_idle_terms(self) -> None:
        variables = list(self.tape.watched_variables())
        for name, term in self.terms.items():
            gradients = zip(variables, self.tape.gradient(term, variables), strict=True)
            reached = [variable for variable, gradient in gradients if gradient is not None]
            trained = [variable for variable in reached if not freezing.is_frozen(variable)]
            report_outside_variables(self._agent, trained)
            if not trained and name not in self._only_logged:
                # Freezing is asked for, and a setting may switch a term off by making it a plain number.
                is_meant = reached or name in self._numbers
                (findings.report if is_meant else findings.refuse)(
                    "untrained",
                    f"The term {name.removeprefix(_TERM)!r} of {self._label} trains nothing: no gradient leads from "
                    "it to a variable that is not frozen. To only log it, return it through tf.stop_gradient.",
                )

    def leave_for_actor(self, batch: Batch, *networks: Any) -> None:
        """Where the actor has a loss of its own, the terms' gradient on it waits in `batch` for `with_extra_terms`."""
        if self.terms:
            variables = trainable(*networks)
            pairs = zip(variables, self.tape.gradient(list(self.terms.values()), variables), strict=True)
            batch[_ACTOR_GRADIENTS] = [
                (variable, tf.convert_to_tensor(own)) for variable, own in pairs if own is not None
            ]


def with_extra_terms(actor_loss: tf.Tensor, batch: Batch) -> tf.Tensor:
    """A loss whose gradient is the actor's own plus that of the hook's terms."""
    for variable, gradient in batch.get(_ACTOR_GRADIENTS, ()):
        actor_loss += tf.reduce_sum(variable * tf.stop_gradient(gradient))
    return actor_loss


def with_terms_named(agent: Any, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A round's metrics, with each term under the name that the hook gave it."""
    terms = {name.removeprefix(_TERM): value for name, value in metrics.items() if name.startswith(_TERM)}
    for name in terms.keys() & {*metrics, *agent._parsed_schedules}:
        raise UsageError(
            f"{type(agent).__name__}.extra_loss returns {name!r}, which is logged already. Rename the term."
        )
    return {name: value for name, value in metrics.items() if not name.startswith(_TERM)} | terms
