"""Lays a job's sources of settings over each other: presets or stored values, the script, a file, and flags."""

import dataclasses
import fnmatch
import typing
from collections.abc import Mapping
from typing import Any

from parmod.runtime.config.foreign_names import COUNTERPARTS, foreign_hint
from parmod.runtime.config.job_config import AFFECT_LEARNING, JOB_PREFIX
from parmod.runtime.config.log_info import with_log_info
from parmod.runtime.config.stored_settings import flatten
from parmod.system import devices
from parmod.utils import findings, limits, secrets, settings
from parmod.utils.errors import UsageError, unknown
from parmod.utils.update_rate import PER_ROUND, PER_STEP

JOB = ""  # the owner of the job's own settings; a module's owner is its scope
_DEVICE, _DEVICES = "device", "devices"  # every module takes the first, and the job's table keeps them all
_WHERE_LISTED = " `parmod list job` and `parmod list AGENT` show the settings."
_FUNCTIONS = {"spec": "spec=lambda env: env.with_spaces(obs=...)", "view": "view=lambda batch: {...}"}
_OF_MEMORY = dict.fromkeys(
    ("memory", "recurrent", "rnn", "lstm", "gru"), "ppo, dqn, sac, tqc and td3 take memory=gru or memory=lstm."
) | dict.fromkeys(
    ("sequence_length", "burn_in"), "It is for dqn, sac, tqc and td3. PPO's sequences are its rollout_steps."
)
_REMOVED = {
    "kernels": "Leave it out: updates are always tuned.",
    "episode_columns": "Leave it out, and let modules pass over the columns first and carry.",
    "obs_encoding": "Leave it out: a job that had it keeps it, and init_from passes it on.",
    "action_masks": "Leave it out: a job that had it keeps it. For a new one, hide the env's masks with a wrapper.",
}


class SettingLayers:
    """Settings by owner, filled layer by layer from keys such as `lr`, `job.steps`, `model.lr` and `env_kwargs.g`."""

    def __init__(self, classes: dict[str, Any], copies: Mapping[str, str] | None = None) -> None:
        """The scope of a template that is gone reaches all of its `copies`."""
        self._classes, self._copies = classes, copies or {}
        self.defers = False  # then a key that may be for a policy to come is no error yet
        self.deferred: list[str] = []  # the errors for those keys
        self._fields = {owner: settings.fields_of(cls) for owner, cls in classes.items()}
        self._values: dict[str, dict[str, Any]] = {owner: {} for owner in classes}
        self._layer = 0
        self.stored_layers = 0  # how many of the first ones hold a job's stored settings
        self.implied_layers = 0  # and how many hold those or presets
        self._set_in: dict[tuple[str, str], int] = {}
        self._entries_set: list[tuple[int, str, str, Any]] = []  # layer, owner, dotted path and value
        self.env_preset_layers: set[int] = set()  # those of presets that hold only for some envs

    def add(self, layer: Mapping[str, Any], owners: tuple[str, ...], *, skip_unknown: bool = False) -> list[str]:
        """Returns the keys that were skipped."""
        self._layer += 1
        skipped = []
        entries = list(self._entries(layer, owners))
        if len(owners) > 2:  # what is said of one policy wins over what is said of all, in whichever order
            entries.sort(key=lambda entry: len(entry[1]) == 1)
        for key, candidates, parts, value in entries:
            name = parts[0].replace("-", "_")
            takers = [owner for owner in candidates if self._takes(owner, name, skip_unknown)]
            if JOB in takers and len(takers) > 1:
                raise UsageError(
                    f"{name} is a setting of both the job and {takers[1]}. Write {JOB_PREFIX}{name} for the job's, or "
                    f"{takers[1]}.{name} for the module's."
                )
            if not takers and skip_unknown:
                skipped.append(key)
            elif not takers and self.defers and JOB in candidates and self._may_name_a_policy(parts, value, owners):
                self.deferred.append(self._unknown(key, name, value, owners))
            elif not takers:
                raise UsageError(self._unknown(key, name, value, owners))
            for owner in takers:
                self._set(owner, name, parts[1:], value)
        return skipped

    def _may_name_a_policy(self, parts: list[str], value: Any, owners: tuple[str, ...]) -> bool:
        inner = parts[1:2] or (list(value) if settings.is_table(value) else [])
        names = {str(key).partition(".")[0].replace("-", "_") for key in inner}
        is_of_another = any(parts[0].replace("-", "_") in fields for fields in self._fields.values())
        return is_of_another or bool(names & {*self._fields[owners[-1]], _DEVICE})

    def _set(self, owner: str, name: str, inner: list[str], value: Any) -> None:
        if not inner and self._adds_nothing(owner, name, value):
            return
        if name == _DEVICE and name not in self._fields[owner]:
            return self._set(JOB, _DEVICES, [owner, *inner], value)
        values = self._values[owner]
        if (owner, name) == (JOB, "log_info"):
            # A script's whole table replaces the stored one, or a key could not be taken out of it.
            is_stored = self._set_in.get((owner, name), 0) <= self.stored_layers
            values[name] = with_log_info({} if is_stored and not inner else values.get(name, {}), inner, value)
        else:
            _merge(values, [name, *inner], value)
        self._set_in[owner, name] = self._layer
        self._entries_set.append((self._layer, owner, ".".join([name, *inner]), value))

    def _entries(self, layer: Mapping[str, Any], owners: tuple[str, ...]) -> Any:
        for key, value in layer.items():
            first, *rest = parts = key.strip().split(".")
            if JOB in owners and key.strip().startswith(JOB_PREFIX):
                yield key, (JOB, first) if first in self._fields else (JOB,), rest, value
                continue
            if JOB in owners and "*" in first and (scopes := fnmatch.filter(filter(None, self._fields), first)):
                yield from self._entries({".".join([scope, *rest]): value for scope in scopes}, owners)
                continue
            copies = [scope for scope, template in self._copies.items() if template == first]
            scopes = [first] if first != JOB and first in self._fields else copies
            if not (JOB in owners and scopes and (rest or value is None or settings.is_table(value))):
                yield key, owners, parts, value
                continue
            if f"{first}s" in scopes and (rest or value):  # the template's name is also that of some agents
                raise UsageError(
                    f"Write {first}s.NAME for the policy of those agents, or just NAME for all, not {key!r}."
                )
            for inner, item in ({".".join(rest): value} if rest else value or {}).items():
                yield f"{first}.{inner}", tuple(scopes), inner.strip().split("."), item

    def _takes(self, owner: str, name: str, is_preset: bool) -> bool:
        """A module that counts its updates by the round may borrow the presets of one that counts them by the step."""
        if name == _DEVICE and owner != JOB:
            return True
        return name in self._fields[owner] or (is_preset and name == PER_STEP and PER_ROUND in self._fields[owner])

    def _adds_nothing(self, owner: str, name: str, value: Any) -> bool:
        if not (value is None or isinstance(value, settings.EmptyTable)):
            return False
        kind = typing.get_type_hints(self._classes[owner]).get(name)
        return (typing.get_origin(kind) or kind) is dict

    def _unknown(self, key: str, name: str, value: Any, owners: tuple[str, ...]) -> str:
        others = [owner for owner in self._fields if JOB in owners and owner not in owners]
        keys = [known for owner in owners for known in self._fields[owner]]
        keys += [_DEVICE] + [f"{owner}.{known}" for owner in others for known in self._fields[owner]]
        keys += [f"{owner}.{known}" for owner in owners[1:] if len(owners) > 2 for known in self._fields[owner]]
        if key.startswith(".") and key[1:].partition(".")[0] in self._fields[JOB]:
            return f"Unknown setting {key!r}. For the job's, write {JOB_PREFIX}{key[1:]}."
        if name in _REMOVED and not any(known.endswith(f".{name}") for known in keys):
            return f"{name} is no longer a setting. {_REMOVED[name]}"
        if hint := foreign_hint(name):
            return f"Unknown setting {key!r}. {hint}"
        if name in _FUNCTIONS:
            return f"{key!r} is no setting here. In a script, pm.module takes it as a function: {_FUNCTIONS[name]}."
        if "*" in name:
            return f"The pattern in {key!r} matches no scope. The scopes are {', '.join(filter(None, self._fields))}."
        if name in _OF_MEMORY and not any(known.endswith(f".{name}") for known in keys):
            return f"Unknown setting {key!r}. {_OF_MEMORY[name]}"
        if takers := [owner for owner in others if name in self._fields[owner]]:
            return f"Unknown setting {key!r}. It is a setting of {', '.join(takers)}: write {takers[0]}.{name}."
        if name in self._fields[JOB]:
            return f"Unknown setting {key!r}. {name!r} is a setting of the job, and not of a module."
        if settings.is_table(value) and value.keys() & COUNTERPARTS:
            hints = ", ".join(
                f"{entry} is {COUNTERPARTS[entry].name!r}" for entry in value if COUNTERPARTS.get(entry, [0])[0]
            )
            return (
                f"Unknown setting {key!r}. A file of the Zoo has a table for each env; parmod's holds one job. {hints}"
            )
        return unknown("setting", key, keys, shown=0) + _WHERE_LISTED

    def given(self, owner: str) -> dict[str, Any]:
        """What the layers so far have set, not yet converted or checked."""
        return dict(self._values[owner])

    def not_implied(self, owner: str) -> tuple[str, ...]:
        return tuple(name for name in self._fields[owner] if self._set_in.get((owner, name), 0) > self.implied_layers)

    def given_paths(self) -> dict[str, list[str]]:
        """By owner. Secrets are left out, since they may come another way next time."""
        paths: dict[str, set[str]] = {}
        for layer, owner, key, value in self._entries_set:
            if layer <= self.implied_layers:
                continue
            for path, leaf in flatten({key: value}):
                if not any(secrets.lacking(secrets.hidden(leaf, path), path)):
                    paths.setdefault(owner, set()).add(path)
        return {owner: sorted(found) for owner, found in paths.items()}

    def left_to_env_presets(self) -> tuple[str, ...]:
        """The settings of learning that such a preset has given, and the author has not."""
        entries = (entry for entry in self._entries_set if entry[0] in self.env_preset_layers)
        names = {(owner, path.partition(".")[0]) for _, owner, path, _ in entries}
        names = {(owner, name) for owner, name in names if self._set_in[owner, name] <= self.implied_layers}
        return tuple(sorted({name for owner, name in names if owner != JOB or name in AFFECT_LEARNING}))

    def job_config(self) -> Any:
        return settings.build(self._classes[JOB], self._values[JOB])

    def devices(self) -> dict[str, str]:
        """The modules' devices by scope, in canonical form."""
        given = self._values[JOB].get(_DEVICES, {})
        if scope := next((scope for scope in given if scope not in self._fields), None):
            raise UsageError(unknown("scope in devices:", scope, filter(None, self._fields)))
        return {scope: devices.canonical(f"{scope}.{_DEVICE}", device) for scope, device in given.items()}

    def module_config(self, scope: str, prefix: str, steps_per_round: int) -> Any:
        """With updates_per_round worked out from updates_per_step, unless it was set later."""
        cls, values, fields = self._classes[scope], dict(self._values[scope]), self._fields[scope]
        per_step, per_round = (self._set_in.get((scope, name), 0) for name in (PER_STEP, PER_ROUND))
        if PER_ROUND not in fields or not per_step:
            return settings.build(cls, values, prefix)
        config = settings.build(cls, {name: value for name, value in values.items() if name in fields}, prefix)
        if (rate := settings.convert(prefix + PER_STEP, values.pop(PER_STEP), float | None)) is None:
            return config
        updates = max(round(rate * steps_per_round), 1)
        is_conflict = per_round == per_step > self.stored_layers and updates != getattr(config, PER_ROUND)
        if is_conflict:
            findings.refuse_setting(PER_STEP, f"{prefix}{PER_STEP} is given beside {PER_ROUND}, so it is not used.")
        if is_conflict or per_round > per_step:
            return settings.build(cls, values, prefix)
        if updates > limits.UPDATES:
            raise UsageError(f"A round may have {limits.UPDATES:,} updates, and {PER_STEP} gives {updates:,}.")
        planned = {PER_ROUND: updates} | ({PER_STEP: rate} if PER_STEP in fields else {})
        return dataclasses.replace(config, **planned)

    @property
    def count(self) -> int:
        return self._layer


def laid_over(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(table)
    for key, value in changes.items():
        _merge(merged, [key], value, splits_keys=False)
    return merged


def _merge(table: dict[str, Any], parts: list[str], value: Any, *, splits_keys: bool = True) -> None:
    """Dots in a setting's own keys address deeper tables. Further in, a key is the user's data."""
    name, *rest = parts
    if not (rest or (settings.is_table(value) and value)):
        table[name] = value
        return
    table[name] = dict(table[name]) if settings.is_table(table.get(name)) else {}
    if rest:
        _merge(table[name], rest, value, splits_keys=False)
        return
    for key, item in value.items():
        _merge(table[name], key.split(".") if splits_keys else [key], item, splits_keys=False)
