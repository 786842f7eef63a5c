"""The stored scores of a plain function, which stand beside trained runs in tables and plots."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.runtime.config.job_config import EVAL_INFO, EVAL_METRICS
from parmod.runtime.trained.layouts import read_object
from parmod.system.files import json_text, sha256_of_bytes, write_json
from parmod.utils.errors import UsageError
from parmod.utils.settings import from_stored

SUFFIX = ".baseline.json"
ENDLESS = 30_000  # no evaluation episode is cut before this with eval_max_steps=none. It was that setting's default.
_USUAL = {"eval_max_steps": (None, ENDLESS), "preprocessors": ((),), "returns": ("task",)}
# A function does not learn, so its episodes in training would be like those in evaluation.
_SCORES = EVAL_METRICS | {"episode_return": "mean_return", "episode_length": "mean_length"}
_SCORES |= {"episode_success": "success_rate"}


def played_env(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a job's flat settings that say what its evaluations play."""
    played = {"env": settings["eval_env"] or settings["env"]}
    for table in ("env_kwargs.", "eval_env_kwargs."):
        played |= {key.removeprefix("eval_"): value for key, value in settings.items() if key.startswith(table)}
    return played | {name: settings[name] for name, usual in _USUAL.items() if settings[name] not in usual}


@dataclass(frozen=True, eq=False)
class Baseline:
    name: str
    played: dict[str, Any]
    scores: dict[str, Any]  # what `evaluate` returned
    log_info: dict[str, str]
    code: dict[str, Any]  # digests of the env's

    def write(self, folder: Path) -> None:
        """It replaces only an earlier result of the same name on the same env."""
        readable = re.sub(r"[^\w.-]", "_", f"{self.name}-{self.played['env']}", flags=re.ASCII).lstrip(".")[:100]
        digest = sha256_of_bytes(json_text([self.name, sorted(self.played.items())]).encode())[:8]
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / f"{readable}-{digest}{SUFFIX}", vars(self))

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        stored = read_object(path)
        kinds = {"name": str, "played": dict, "scores": dict, "log_info": dict, "code": dict}
        if not all(isinstance(stored.get(key), kind) for key, kind in kinds.items()) or "env" not in stored["played"]:
            raise UsageError(f"{path} is damaged: it is not what pm.evaluate saves.")
        played = {key: from_stored(value) for key, value in stored["played"].items()}
        return cls(stored["name"], played, stored["scores"], stored["log_info"], stored["code"])

    def score(self, metric: str, settings: Mapping[str, Any]) -> float | None:
        """None if it has no such metric, or one that means something else than in a run with these settings."""
        kind, _, key = metric.partition("/")
        if f"{kind}/" not in (EVAL_INFO, "info/"):
            return self.scores.get(_SCORES.get(metric, ""))
        is_alike = self.log_info.get(key) == settings.get(f"log_info.{key}")
        return self.scores.get("mean_info", {}).get(key) if is_alike else None
