"""Turns episodes and evaluations into metrics, and decides which evaluation is the best."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

from parmod.envs.episode_info import EpisodeInfo, agent_returns, warn_of_missing_key, with_empty_sums
from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.config.job_config import (
    AFFECT_SCORES,
    EVAL_COST,
    EVAL_INFO,
    EVAL_METRICS,
    HELD_OUT_LOSS,
    HELD_OUT_RETURN,
    KEEPS_LIMITS,
    JobConfig,
)
from parmod.runtime.config.team import TEAMS, Team
from parmod.utils import caller
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
INFO = "info/"
_PATIENCE = 100  # episodes without a key of log_info, before it is taken for a mistake


def evaluation_metrics(scores: Mapping[str, Any]) -> dict[str, float]:
    metrics = {name: scores[key] for name, key in EVAL_METRICS.items() if key in scores}
    metrics |= {f"{scope}/eval_return": value for scope, value in scores.get("policy_returns", {}).items()}
    metrics |= {f"{TEAMS}{name}/eval_return": value for name, value in scores.get("team_returns", {}).items()}
    return metrics | {EVAL_INFO + key: value for key, value in scores["mean_info"].items()}


def add_agent_returns(team: Team | None, episodes: Iterable[tuple], averages: Averages) -> None:
    if team is None:
        return
    for of_agents in map(agent_returns, episodes):
        is_against_pool = any(is_frozen for _, is_frozen in of_agents.values())
        for name, value in team.returns(of_agents).items():
            averages.add(f"{name}/episode_return", value)
            if is_against_pool and name in team.scopes:
                averages.add(f"{name}/pool_return", value)


def ranked_returns(team: Team | None, config: JobConfig, episodes: Iterable[tuple]) -> list[float]:
    """The returns of the policy or team that `best_by` names, or else of the whole episodes."""
    if team and (name := config.best_by.removesuffix("/eval_return")) in team.scored:
        return [returns[name] for returns in map(team.returns, map(agent_returns, episodes)) if name in returns]
    return [episode[1] for episode in episodes]


def in_place_of_a_return(metrics: Mapping[str, float], config: JobConfig) -> float | None:
    """The score that ranks a job with a dataset, which has no training return."""
    if config.best_by == HELD_OUT_RETURN:
        return metrics.get(HELD_OUT_RETURN)
    return metrics.get("eval_return", -metrics[HELD_OUT_LOSS] if HELD_OUT_LOSS in metrics else None)


def as_best(metrics: Mapping[str, float], best: Mapping[str, Any] | None, config: JobConfig) -> dict[str, Any] | None:
    """The scores to record if these match or beat the `best` so far, and keep any limits."""
    if not metrics.get(KEEPS_LIMITS, True):
        return None
    value = metrics.get(config.best_by, math.nan)
    if not math.isfinite(value):
        logger.warning("This evaluation has no %s, so best_by passes it over.", config.best_by)
        return None
    sign = 1 if config.best_mode == "max" else -1
    if best and sign * value < sign * best.get("value", best["mean_return"]):
        return None
    criterion = {} if config.best_by == "eval_return" else {"metric": config.best_by, "value": value}
    costs = {key: metrics[EVAL_COST + key] for key in config.constraints}
    return {"mean_return": metrics.get("eval_return")} | criterion | ({"costs": costs} if costs else {})


def tell_outcome(best: Mapping[str, Any] | None, last_evaluation: str) -> None:
    """At the end of a job with constraints."""
    if best:
        steps, option = f"{best['env_steps']:,}", caller.switch("best")
        logger.info("The best checkpoint that keeps the constraints is at %s steps. Use it with %s.", steps, option)
    else:
        logger.warning(
            "No checkpoint has kept the constraints, so none is the best. The last evaluation gave %s. Train for more "
            "steps, or raise a limit that cannot be kept.",
            last_evaluation,
        )


def ranks_differently(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether evaluations under two sets of stored settings cannot be compared, though they trained alike."""
    key = now["best_by"].removeprefix(EVAL_INFO)
    names = AFFECT_SCORES - {"log_info"}
    return any(before[name] != now[name] for name in names) or before["log_info"].get(key) != now["log_info"].get(key)


class InfoLog:
    """Adds training episodes' info to the averages, and names the keys that never come."""

    def __init__(self, config: JobConfig, env_name: str) -> None:
        self._reductions, self._env_name, self._constrained = config.log_info, env_name, config.constraints.keys()
        self.seen: set[str] = set()
        self._named: set[str] = set()
        self._episodes = 0

    def add(self, infos: Iterable[EpisodeInfo], averages: Averages) -> None:
        for info in filter(None, infos):
            self._episodes += 1
            self.seen.update(key for key, value in info.items() if value is not None)
            for key, value in with_empty_sums(info, self._reductions).items():
                if value is not None:
                    averages.add(INFO + key, value)

    def name_missing_keys(self, *, is_last_chance: bool) -> None:
        if self._episodes >= (1 if is_last_chance else _PATIENCE):
            for key in sorted(self._reductions.keys() - self.seen - self._named):
                if key in self._constrained:
                    raise UsageError(
                        f"constraints names {key!r}, but no step of {self._env_name} has had it in its info, in "
                        f"{self._episodes} episodes. Check its spelling, and give it as 0 in steps that cost nothing."
                    )
                self._named.add(key)
                warn_of_missing_key(key, self._env_name, self._episodes)
