"""Calls a subclass's `extra_loss`, and refuses terms that could not act."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from parmod.graphs import freezing, frozen_values
from parmod.modules.base import Batch
from parmod.modules.histories import History, observation_of
from parmod.utils import findings
from parmod.utils.errors import UsageError

_FOR_HOOK = ":own"  # ends the name of a column that only the hook reads, so that it clashes with none of the agent's
_TERM = "extra_loss/"


class Term(NamedTuple):
    mean: tf.Tensor
    is_only_logged: bool
    is_number: bool


def for_hook(columns: Batch) -> Batch:
    return {name + _FOR_HOOK: column for name, column in columns.items()}


def is_for_hook(name: str) -> bool:
    return name.endswith(_FOR_HOOK)


def require_parameters(label: str, hook: Callable[..., Any], *names: str) -> None:
    try:
        inspect.signature(hook).bind(*names)
    except TypeError:
        raise UsageError(f"{label} must take (self, {', '.join(names)}).") from None


def call(agent: Any, batch: Batch, features: tf.Tensor | None) -> dict[str, Term]:
    label, memory = f"{type(agent).__name__}.extra_loss", agent._agent_memory
    require_parameters(label, agent.extra_loss, "batch", "features")
    agent._agent_optimizers.has_called_extra_loss = True
    columns = {name: observation_of(column) for name, column in batch.items() if not is_for_hook(name)}
    columns |= {name.removesuffix(_FOR_HOOK): column for name, column in batch.items() if is_for_hook(name)}
    features = agent.features_of(batch["obs"]) if features is None else features
    histories = [column for column in batch.values() if isinstance(column, History)]

    def refuse_variable(*_creator: Any, **_options: Any) -> None:
        raise UsageError(f"{label} creates a variable. Build its layers in __init__, and call each once there.")

    lending = memory.lending(*histories) if memory else contextlib.nullcontext()
    try:
        with frozen_values.UsersCode(label), tf.variable_creator_scope(refuse_variable), lending:
            terms = agent.extra_loss(columns, features)
    except KeyError as error:
        error.add_note(
            f"The batch has the columns {', '.join(columns)}. A key of the env's info needs the setting info_keys."
        )
        raise
    if not (isinstance(terms, Mapping) and all(isinstance(name, str) for name in terms)):
        raise UsageError(f'{label} must return its terms by name, as in {{"aux": loss}}, not {terms!r}.')
    return {name: _term(f"The term {name!r} of {label}", value) for name, value in terms.items()}


def _term(label: str, value: Any) -> Term:
    if not (tf.is_tensor(value) or isinstance(value, (int, float))):
        raise UsageError(f"{label} must be a tensor, not {value!r}.")
    is_only_logged = tf.is_symbolic_tensor(value) and value.op.type == "StopGradient"
    return Term(tf.reduce_mean(tf.cast(value, tf.float32)), is_only_logged, not tf.is_tensor(value))


def refuse_idle_terms(agent: Any, terms: Mapping[str, Term], tape: tf.GradientTape) -> None:
    variables = list(tape.watched_variables())
    for name, term in terms.items():
        gradients = zip(variables, tape.gradient(term.mean, variables), strict=True)
        reached = [variable for variable, gradient in gradients if gradient is not None]
        trained = [variable for variable in reached if not freezing.is_frozen(variable)]
        agent._agent_optimizers.refuse_outside_variables(trained)
        if not trained and not term.is_only_logged:
            # Freezing is asked for, and a setting may switch a term off by making it a plain number.
            (findings.report if reached or term.is_number else findings.refuse)(
                "untrained",
                f"The term {name!r} of {type(agent).__name__}.extra_loss trains nothing: no gradient leads from it to "
                "a variable that is not frozen. To only log it, return it through tf.stop_gradient.",
            )


def as_metrics(terms: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Under names that clash with none of the agent's, until `with_terms_named`."""
    return {_TERM + name: term for name, term in terms.items()}


def with_terms_named(agent: Any, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A round's metrics, with each term under the name that the hook gave it."""
    terms = {name.removeprefix(_TERM): value for name, value in metrics.items() if name.startswith(_TERM)}
    if clashes := terms.keys() & {*metrics, *agent._parsed_schedules}:
        raise UsageError(
            f"{type(agent).__name__}.extra_loss returns {min(clashes)!r}, which is logged already. Rename the term."
        )
    return {name: value for name, value in metrics.items() if not name.startswith(_TERM)} | terms
