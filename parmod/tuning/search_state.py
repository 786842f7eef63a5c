"""A search's stored state: search.json says what it is, and each trial.json how far that trial has come."""

import dataclasses
import json
import secrets
from collections.abc import Callable
from typing import Any

from parmod.runtime.trained.layouts import SEARCH, TRIAL, TRIALS, is_trial_of
from parmod.tuning.space import Point, Space, values_at
from parmod.tuning.storage import SearchStorage
from parmod.tuning.trials import Trial
from parmod.utils.errors import UsageError
from parmod.utils.secrets import hidden

Definition = dict[str, Any]
_FORMAT, _KEPT_CHECKPOINTS = 2, 2  # the one before the last stays for whoever is reading it
_TUNES_FILES = ("tuner.pkl", "trainable.pkl", "experiment_state-", "basic-variant-state-", ".validate_storage_marker")


def read_json(storage: SearchStorage, name: str) -> dict[str, Any] | None:
    if (data := storage.read(name)) is None:
        return None
    try:
        return {**json.loads(data)}
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{storage.root}/{name} is damaged: it is not a JSON object.") from None


class SearchState:
    """A search that is to overwrite another waits under that one's "next", until one of its trials has trained."""

    def __init__(self, storage: SearchStorage, space: Space) -> None:
        self.storage, self._space = storage, space
        self.trials: list[Trial] = []
        self.stored = read_json(storage, SEARCH)
        if self.stored and self.stored.get("format", 1) not in range(1, _FORMAT + 1):
            raise UsageError(f"{storage.root}/{SEARCH} has format {self.stored['format']}. Upgrade parmod.")
        self.successor: Definition | None = self.stored and self.stored.pop("next", None)

    @property
    def id(self) -> str:
        """Empty for a search that Tune began."""
        return (self.successor or self.stored or {}).get("id", "")

    def begin(self, definition: Definition) -> None:
        """Start a new search, beside any that is there."""
        self.drop_successor()
        definition = definition | {"format": _FORMAT, "id": secrets.token_hex(4)}
        if self.stored:
            self.successor = definition | {"replaces": self.stored.get("id", "")}
        else:
            self.stored = definition
        self._write()

    def resume(self, definition: Definition) -> None:
        """Continue the stored search, whose definition may have been allowed to change."""
        if not self.successor and self.stored != (updated := (self.stored or {}) | definition | {"format": _FORMAT}):
            self.stored = updated
            self._write()
        self._delete_replaced()

    def drop_successor(self) -> None:
        if self.successor:
            self._delete_trials(self.id)
            self.successor = None
            self._write()

    def load(self, points: list[tuple[Point, int]], from_checkpoints: Callable[[Trial], Trial]) -> None:
        """`from_checkpoints` completes a trial that Tune ran, which has no record."""
        names = [name for name in self.storage.names_in(TRIALS) if is_trial_of(self.id, name)]
        prefix = self.id or (names[0] if names else "00000")[:5]
        self.trials = [Trial(f"{prefix}_{index:05d}", point, seed) for index, (point, seed) in enumerate(points)]
        for name in names:
            if (index := int(name.rpartition("_")[2])) < len(points):
                trial = Trial(name, *points[index])
                if record := read_json(self.storage, f"{TRIALS}/{name}/{TRIAL}"):
                    trial = self._from_record(name, record)
                elif not self.id:
                    trial = from_checkpoints(trial)
                if trial.env_steps >= self.trials[index].env_steps:  # Tune may have begun a trial under two names
                    self.trials[index] = trial

    def save(self, trial: Trial) -> None:
        record = dataclasses.asdict(trial) | {"values": hidden(values_at(self._space, trial.point))}
        self.storage.write(f"{TRIALS}/{trial.name}/{TRIAL}", json.dumps(record, indent=1, default=str).encode())
        if trial.checkpoint is not None and trial.checkpoint >= _KEPT_CHECKPOINTS:
            self.storage.delete(trial.place_of(trial.checkpoint - _KEPT_CHECKPOINTS))
        if self.successor and trial.env_steps:
            self.stored, self.successor = self.successor, None
            self._write()
            self._delete_replaced()

    def _from_record(self, name: str, record: dict[str, Any]) -> Trial:
        try:
            trial = Trial(name, *(record[field.name] for field in dataclasses.fields(Trial)[1:]))
            values_at(self._space, trial.point)
        except (LookupError, TypeError) as error:
            raise UsageError(f"{self.storage.root}/{TRIALS}/{name}/{TRIAL} is damaged: {error!r}.") from None
        return trial

    def _write(self) -> None:
        content = (self.stored or {}) | ({"next": self.successor} if self.successor else {})
        self.storage.write(SEARCH, json.dumps(content, indent=1).encode())

    def _delete_replaced(self) -> None:
        if self.stored and "replaces" in self.stored:
            self._delete_trials(self.stored["replaces"])
            del self.stored["replaces"]
            self._write()

    def _delete_trials(self, search_id: str) -> None:
        for name in self.storage.names_in(TRIALS):
            if is_trial_of(search_id, name) or (not search_id and name.startswith(_TUNES_FILES)):
                self.storage.delete(f"{TRIALS}/{name}")
