"""What lets a subclass or a job change a built-in agent: network makers, an extra loss, schedules and freezing."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import tensorflow as tf

from parmod.graphs.adam import Adam, PackedAdam
from parmod.modules import added_variables, unheeded
from parmod.modules.agent import Agent
from parmod.modules.base import Batch, Metrics, RoundInfo
from parmod.modules.extra_loss import for_hook, is_for_hook, with_terms_named
from parmod.modules.networks import Makers, encoder, learnable, model_kwargs_setting
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.subclass_code import built_in_of, names_used_by, state_read_by
from parmod.modules.subclasses import ADAM_SETTINGS, is_overridden, later_setting, own_settings, uses_hook
from parmod.modules.training import encode
from parmod.state import parts
from parmod.utils import arithmetic, context, findings, schedules
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

_ADAM = (*ADAM_SETTINGS, "max_grad_norm")
_ONLY_FOR_BUILDING = ("log_std", "temperature", "priority_alpha", "hindsight_share")


def beta1_setting(default: float) -> float:
    return setting(default, "Adam's decay of the mean gradient", low=0, high=0.99999, was=default)


@dataclass(frozen=True)
class OpenConfig:
    model_kwargs: dict[str, Any] = model_kwargs_setting()
    schedules: dict[str, Any] = setting({}, "for each setting, linear:END, cosine:END or STEP:VALUE,...", was={})
    schedule_steps: int = setting(
        0, "env steps that linear and cosine take; 0 is the job's steps at its first start", low=0, was=0
    )
    freeze: tuple[str, ...] = setting((), "attribute paths that keep their weights, as in freeze=encoder", was=())
    beta1: float = beta1_setting(0.9)
    beta2: float = setting(0.999, "Adam's decay of the squared gradient", low=0, high=0.99999, was=0.999)
    weight_decay: float = setting(
        0.0, "AdamW's decay of kernels, which a step shrinks by lr times this", low=0, was=0.0
    )


def takes_schedules(factory: Any, config: Any) -> bool:
    """A module may have settings of its own under those names."""
    is_subclass = isinstance(factory, type) and issubclass(factory, OpenAgent)
    own = own_settings(factory, type(config)) if is_subclass else frozenset()
    return isinstance(config, OpenConfig) and not own & {"schedules", "schedule_steps"}


class _FeatureSize:
    """A property that a subclass may assign over."""

    def __get__(self, agent: Any, _owner: type | None = None) -> Any:
        return self if agent is None else agent._encoded_size


class OpenAgent(Agent):
    """The base of the agents that have hooks. Each calls `_begin_round`, and learns in a `MainPass`."""

    transient: ClassVar[tuple[str, ...]] = ("_parsed_schedules", "_has_extra_loss", "_encoded_size", "_adopted")
    transient += ("_built_in_optimizers", "_heads_made", "_idle_watch", "_has_called_extra_loss", "_counts_own_steps")
    _main_optimizer: ClassVar[str] = "optimizer"
    feature_size = _FeatureSize()
    """The number of features that `extra_loss` gets for each row."""

    # A subclass may skip this class's __init__.
    _parsed_schedules: dict[str, schedules.Schedule] = {}
    _has_extra_loss = _has_called_extra_loss = _counts_own_steps = False
    _encoded_size = 0
    _adopted: list[str] | None = None  # until the subclass's __init__ is over
    _idle_watch: added_variables.IdleWatch | bool = True  # True until it is made, False once it has spoken

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        self._prepare_hooks()

    def _prepare_hooks(self) -> None:
        table, length = later_setting(self, "schedules"), later_setting(self, "schedule_steps")
        self._parsed_schedules = schedules.parse_all(table, self.config, length, _ONLY_FOR_BUILDING)
        self._has_extra_loss = uses_hook(type(self), "extra_loss")
        self._built_in_optimizers: list[Adam] = []
        self._heads_made: dict[str, set[int]] = {}

    def extra_loss(self, batch: Batch, features: tf.Tensor) -> dict[str, tf.Tensor]:
        """Terms by name, whose means join the loss and are logged. This is TensorFlow code, which is traced once.

        `batch` is a minibatch with every column, and `features` is the encoder's output for its `obs`.
        """
        return {}

    def features_of(self, obs: Nest) -> tf.Tensor:
        """The features of other observations, from the same encoder."""
        raise NotImplementedError

    def _new_encoder(self) -> tuple[Any, int]:
        network, self._encoded_size = encoder(self.spec, self.config.model, later_setting(self, "model_kwargs"))
        return network, self._encoded_size

    def _new_head(self, hook: str, inputs: int, outputs: int) -> Any:
        if not uses_hook(type(self), hook):
            return getattr(built_in_of(type(self)), hook)(self, inputs, outputs)
        head, label = getattr(self, hook)(inputs, outputs), f"{type(self).__name__}.{hook}"
        if not callable(head) or isinstance(head, type):
            raise UsageError(f"{label} must return a Keras layer or a tf.Module, not {head!r}.")
        if (shape := tuple(encode(head, tf.zeros((2, inputs))).shape)) != (2, outputs):
            raise UsageError(f"{label}'s network must turn the shape (2, {inputs}) into (2, {outputs}), not {shape}.")
        variables, made = set(map(id, learnable(head))), self._heads_made.setdefault(hook, set())
        if not variables:
            raise UsageError(
                f"{label}'s network has no variables. Return a Keras layer or a tf.Module that holds them."
            )
        if variables & made:
            raise UsageError(f"{label} must build new layers at each call, because twins and targets share none.")
        made |= variables
        return head

    def _makers(self, hook: str) -> Makers:
        return Makers(self._new_encoder, partial(self._new_head, hook))

    def _new_adam(self, *networks: Any, **options: Any) -> Adam:
        options = {name: later_setting(self, name) for name in ADAM_SETTINGS} | options
        scheduled = [name for name in _ADAM if name in options and name in self._parsed_schedules]
        options |= {name: partial(later_setting, self, name) for name in scheduled}
        uses_slots = names_used_by(type(self)) & {"momentums", "velocities"}  # which must then be variables
        kind = PackedAdam if arithmetic.in_force().kernels == "tuned" and not uses_slots else Adam
        optimizer = kind(learnable(*networks), **options)
        self._built_in_optimizers.append(optimizer)
        return optimizer

    def _finish_building(self) -> None:
        if self._adopted is not None:
            return
        if "_built_in_optimizers" not in vars(self):
            self._prepare_hooks()
        self._adopted, self._heads_made = [], {}
        if type(self) is not built_in_of(type(self)) and not context.is_replica():
            unheeded.report_own_meanings(self)
            scheduled = [name for name in _ADAM if name in self._parsed_schedules]
            unheeded.report_replaced_optimizers(self, self._built_in_optimizers, scheduled)
        optimizer = getattr(self, self._main_optimizer, None)
        if self._has_extra_loss and isinstance(optimizer, Adam):
            self._adopted = added_variables.adopt(self, optimizer)
        if frozen := later_setting(self, "freeze"):
            parts.freeze(self, [frozen] if isinstance(frozen, str) else frozen)
        if as_built := getattr(self, "_config_as_built", None):
            followed = {"gamma", *_ADAM} - names_used_by(type(self), "__init__")  # by what the built-in made of them
            for name in self._parsed_schedules.keys() & followed:
                as_built.read_by_init.pop(name, None)
        self._reach_step(0)

    def _added_networks(self) -> list[Any]:
        if self._adopted is None:  # an update has been called by hand, outside a job
            with tf.init_scope():
                self._finish_building()
        return [getattr(self, name) for name in self._adopted or ()]

    def _replicated(self) -> tuple[str, ...] | None:
        """What a subclass runs on replicas may read more than the built-in's acting does."""
        if self.replica_scopes is None or is_overridden(type(self), "replica_scopes") or "replica_scopes" in vars(self):
            return self.replica_scopes
        read = state_read_by(type(self), ("act", "annotate", "reset_options")) - {"config", "spec", "rng"}
        return (*self.replica_scopes, *sorted(read.difference(self.replica_scopes)))

    def _reach_step(self, env_steps: int) -> None:
        if self._parsed_schedules:
            self.config = copy.copy(self.config)
            values = {name: schedule.at(env_steps) for name, schedule in self._parsed_schedules.items()}
            for name in self._set_by_schedules():
                object.__setattr__(self.config, name, values.get(name, 0))

    def _reach_step_between_batches(self, env_steps: int) -> None:
        self._counts_own_steps = True
        self._reach_step(env_steps)

    def _set_by_schedules(self) -> Collection[str]:
        """The scheduled settings, and the lengths of the ramps that they replace, which become 0."""
        lengths = [schedules.RAMPS[name][0] for name in self._parsed_schedules if name in schedules.RAMPS]
        return [*self._parsed_schedules, *(name for name in lengths if hasattr(self.config, name))]

    def _begin_round(self, info: RoundInfo) -> None:
        self._finish_building()
        if not self._counts_own_steps:  # schedules go by the job's
            self._reach_step(info.env_steps)
        if self._idle_watch is True:
            is_plain = type(self) is built_in_of(type(self)) and self.config.model == "auto"
            optimizer = getattr(self, self._main_optimizer, None)
            self._idle_watch = (
                not is_plain and isinstance(optimizer, Adam) and added_variables.IdleWatch(self, optimizer)
            )

    def _round_report(self) -> dict[str, float]:
        watch = self._idle_watch
        if not isinstance(watch, bool) and watch.has_seen_an_update():
            self._idle_watch = False
            if self._has_extra_loss and not self._has_called_extra_loss:
                findings.refuse("hook", f"Nothing calls {type(self).__name__}.extra_loss: its update is its own.")
            watch.report(self._built_in_optimizers)
        return {name: schedules.InForce(getattr(self.config, name)) for name in self._parsed_schedules}


class OpenReplayAgent(OpenAgent, OffPolicyAgent):
    """Its buffer keeps the columns that only `extra_loss` reads, if there is such a hook."""

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._begin_round(info)
        super().store_transitions(batch, info)

    def _to_store(self, batch: Batch) -> Batch:
        stored = super()._to_store(batch)
        if self._has_extra_loss:
            stored |= for_hook({name: column for name, column in batch.items() if name not in stored})
        return stored

    def _to_learn_from(self, sample: Batch) -> Batch:
        used = super()._to_learn_from(sample)
        if self._has_extra_loss:
            used |= {name: sample[name] for name in sample if is_for_hook(name) or name in ("terminated", "truncated")}
        return used

    def _reach_step(self, env_steps: int) -> None:
        super()._reach_step(env_steps)
        if "gamma" in self._parsed_schedules:
            self._buffer.gamma = self.config.gamma

    def train(self) -> Metrics:
        return with_terms_named(self, super().train())
