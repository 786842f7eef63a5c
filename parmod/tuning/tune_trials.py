"""Reads a search of format 1, which Tune ran. It reads only JSON, and never loads Tune's pickles."""

import contextlib
import functools
import json
import re
from typing import Any

from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.folder import METRICS, RECORD
from parmod.runtime.checkpoints.format import MANIFEST, SEGMENTS
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import Stored, flat_settings
from parmod.runtime.loop.code_digests import Digests
from parmod.runtime.trained.layouts import TRIALS, is_trial_of
from parmod.tuning.expected_code import common_to_trials
from parmod.tuning.search_state import Definition
from parmod.tuning.space import Point, SearchConfig, Space
from parmod.tuning.storage import SearchStorage
from parmod.tuning.trials import Criterion, Trial, as_score
from parmod.utils.secrets import hidden

_UNREADABLE = (LookupError, TypeError, ValueError)


def upgraded_definition(stored: Definition, wanted: Definition, storage: SearchStorage, space: Space) -> Definition:
    """The stored definition with the keys that format 1 lacks."""
    code = stored["code"] if "code" in stored else common_to_trials(_stored_code(storage), space)
    return {"scoring": wanted["scoring"], "settings": {}} | stored | {"code": code}


def _stored_code(storage: SearchStorage) -> Digests | None:
    """The digests in any of the trials' checkpoints."""
    names = [name for name in storage.names_in(TRIALS) if is_trial_of("", name)]
    for name in names:
        for file in storage.sizes(f"{TRIALS}/{name}"):
            if file.endswith(MANIFEST):
                with contextlib.suppress(*_UNREADABLE):
                    return json.loads(storage.read(f"{TRIALS}/{name}/{file}") or b"")["code"]
    return None


class TuneTrials:
    def __init__(
        self, storage: SearchStorage, job: JobSpec, search: SearchConfig, space: Space, criterion: Criterion
    ) -> None:
        self._storage, self._job, self._space, self._criterion = storage, job, space, criterion
        self._method = search.method

    def completed(self, trial: Trial) -> Trial:
        """The trial as of its last complete checkpoint, if it has one."""
        names = self._storage.names_in(f"{TRIALS}/{trial.name}")
        numbers = [int(match[1]) for name in names if (match := re.fullmatch(r"checkpoint_(\d{6})", name))]
        for number in reversed(numbers):
            with contextlib.suppress(*_UNREADABLE):  # Tune copied a checkpoint's files in any order
                return self._at(trial, number)
        return trial

    def _at(self, drawn: Trial, number: int) -> Trial:
        place = drawn.place_of(number)
        sizes = self._storage.sizes(place)
        newest = max(name for name in sizes if name.endswith(f"/{MANIFEST}"))
        record, manifest = (json.loads(self._storage.read(f"{place}/{name}") or b"") for name in (RECORD, newest))
        needed = {newest.removesuffix(MANIFEST) + name: entry for name, entry in manifest["files"].items()}
        needed |= {f"{SEGMENTS}/{name}": entry for name, entry in manifest["segments"].items()}
        if any(sizes[name] != entry["size"] for name, entry in needed.items()):
            raise ValueError(f"{place} is not whole")
        point = self._point(migrate.settings(record["settings"]), drawn.point) if self._method == "pbt" else drawn.point
        trial = Trial(drawn.name, point, drawn.seed, checkpoint=number, env_steps=manifest["env_steps"])
        has_ended, result = self._last_results.get(trial.name, (False, {}))
        if record["status"] == "finished":
            trial.status = "finished"
        elif has_ended and self._method == "asha":
            trial.status = "pruned"
        if self._criterion.needs_evaluation:
            lines = list(map(json.loads, (self._storage.read(f"{place}/{METRICS}") or b"").splitlines()))
            trial.score = self._criterion.score(lines)
        else:
            trial.score = as_score(
                (result if result.get("env_steps") == trial.env_steps else manifest)["episode_return"]
            )
        return trial

    def _point(self, stored: Stored, drawn: Point) -> Point:
        """Where PBT has moved a trial to, going by the settings that it last trained with."""
        settings, point = hidden(flat_settings(stored)), {}
        for key, dimension in self._space.items():
            options = self._options[key]
            names = [name for name in options[0] if any(option.get(name) != options[0][name] for option in options)]
            if isinstance(dimension, list):
                misses = [sum(option.get(name) != settings.get(name) for name in names) for option in options]
                point[key] = drawn[key] if misses[drawn[key]] == min(misses) else misses.index(min(misses))
            else:
                ends = dimension.low, dimension.high
                name = next((name for name in names if tuple(option[name] for option in options) == ends), "")
                point[key] = dimension.clip(settings.get(name, drawn[key]))
        return point

    @functools.cached_property
    def _options(self) -> dict[str, list[dict[str, Any]]]:
        """The job's settings with each listed value, and with the ends of each range."""
        return {
            key: [
                flat_settings(resolve(self._job.with_settings(**{key: value})).stored())
                for value in (dimension if isinstance(dimension, list) else (dimension.low, dimension.high))
            ]
            for key, dimension in self._space.items()
        }

    @functools.cached_property
    def _last_results(self) -> dict[str, tuple[bool, dict[str, Any]]]:
        """Whether each trial had ended, and its last result. Without these, one that ASHA stopped resumes."""
        results = {}
        for name in self._storage.names_in(TRIALS):  # by their dates
            if re.fullmatch(r"experiment_state-.*\.json", name):
                with contextlib.suppress(*_UNREADABLE):
                    for texts in json.loads(self._storage.read(f"{TRIALS}/{name}") or b"")["trial_data"]:
                        trial, run = map(json.loads, texts)
                        results[trial["trial_id"]] = trial["status"] == "TERMINATED", dict(run["last_result"])
        return results
