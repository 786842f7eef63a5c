"""Greedy episodes on envs of their own, which leave training as it was."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from parmod.envs.episode_info import EpisodeInfo, agent_returns, split_episode, with_empty_sums
from parmod.envs.snapshots import normalises_observations
from parmod.modules.base import Batch, Episode
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.team import TEAMS, Team
from parmod.runtime.workers.recording import RecordedEnvs
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.team_replicas import replicas_for
from parmod.runtime.workers.worker import make_group
from parmod.utils.seeding import GlobalStream, derive_seed
from parmod.utils.signals import alarm

_MAX_ENVS = 10


class Evaluator:
    """Every call with one `stream` plays the same starts, so that scores differ only by the policy."""

    def __init__(self, resolved: ResolvedJob, episodes: int, stream: str, **env_kwargs: Any) -> None:
        resolved = dataclasses.replace(resolved, team=resolved.eval_team)
        playing, own_spec = resolved.for_evaluation()
        self._resolved, self._episodes = dataclasses.replace(playing, spec=own_spec), episodes
        self.keys_seen: set[str] = set()  # of log_info
        self._stream = stream
        self._globals = GlobalStream(0)
        self._replicas = replicas_for(resolved, self._globals, for_training=False)
        self._env_kwargs = env_kwargs

    @property
    def modules(self) -> dict[str, Any]:
        return self._replicas.modules

    def play(
        self,
        weights: Weights,
        env_steps: int,
        statistics: list,
        watch: Callable[[Any], None] | None = None,
        *,
        seed: int | None = None,
        in_turn: bool = False,
    ) -> dict[str, Any]:
        """`statistics` are those of a training env's normalising wrappers. `watch` sees the first env each step.

        `seed` picks other starts than the job's. With `in_turn`, one env at a time plays them.
        """
        played = list(self._episodes_played(weights, env_steps, statistics, seed, in_turn, watch))
        episodes = [(Episode._make(fields), info) for fields, info in map(split_episode, played)]
        self.keys_seen |= {key for _, info in episodes for key, value in info.items() if value is not None}
        scores = _summarise([episode for episode, _ in episodes]) | _each(episodes, self._resolved.config.log_info)
        return scores | (_by_agent(played, self._resolved.team) if self._resolved.team else {})

    def record(
        self, weights: Weights, env_steps: int, statistics: list, noise: float, *, seed: int, in_turn: bool
    ) -> Iterator[Batch]:
        """Each episode's `[steps, ...]` columns, as it ends."""
        return self._episodes_played(weights, env_steps, statistics, seed, in_turn, noise=noise)

    def _episodes_played(
        self,
        weights: Weights,
        env_steps: int,
        statistics: list,
        seed: int | None,
        in_turn: bool,
        watch: Any = None,
        noise: float | None = None,
    ) -> Iterator[Any]:
        stream = self._resolved.config.seed if seed is None else seed, self._stream
        ctx = self._replicas.new_context(np.random.default_rng(derive_seed(*stream, "acting")), greedy=True)
        ctx.env_steps = env_steps
        # Each env owes a fixed share: taking the first episodes to end would favour short ones.
        shares = [len(share) for share in np.array_split(range(self._episodes), min(self._episodes, _MAX_ENVS))]
        self._globals.seed(derive_seed(*stream, "globals"))
        self._replicas.seed(*stream, "replica")
        for first_row, owed in enumerate([[share] for share in shares] if in_turn else [shares]):
            # New envs each time, so that no evaluation depends on which ones came before it.
            with self._globals, closing(make_group(self._resolved, len(owed), stream, **self._env_kwargs)) as group:
                group.first_row = first_row
                group.set_statistics(statistics, freeze=True)
                if statistics and normalises_observations(statistics) != normalises_observations(group.statistics()):
                    group.reader.warn(
                        "differs from the training env in NormalizeObservation", "the policy sees other inputs."
                    )
                if self._resolved.config.dataset and normalises_observations(group.statistics()):
                    group.reader.warn("has NormalizeObservation", "a job with a dataset has no statistics for it.")
                self._replicas.load(weights)
                envs = group if noise is None else RecordedEnvs(group, self._resolved.spec.action, noise, ctx.rng)
                yield from self._play_shares(envs, owed, dataclasses.replace(ctx), watch)

    def _play_shares(self, group: Any, owed: list[int], ctx: Any, watch: Any) -> Iterator[Any]:
        with alarm("an evaluation step", self._resolved.config.timeout_seconds) as wind_up:
            while any(owed):
                self._replicas.step(group, ctx)
                wind_up()
                if watch and owed[0]:
                    watch(group.envs[0].env)
                group.cut(group.lengths >= self._resolved.config.eval_max_steps)
                for fields in group.take_finished():
                    episode = group.take_episode(fields[0]) if isinstance(group, RecordedEnvs) else fields
                    if owed[fields[0]]:
                        owed[fields[0]] -= 1
                        yield episode


def _summarise(episodes: list[Episode]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in episodes]
    summary = {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "mean_length": float(np.mean([episode.length for episode in episodes])),
        "episodes": len(episodes),
    }
    successes = [episode.success for episode in episodes if episode.success is not None]
    return summary | ({"success_rate": sum(successes) / len(episodes)} if successes else {})


def _by_agent(played: list[tuple], team: Team) -> dict[str, Any]:
    episodes = [agent_returns(fields) for fields in sorted(played, key=lambda fields: fields[0])]
    grouped = list(map(team.returns, episodes))
    totals = {name: [own[name] for own in grouped if name in own] for name in team.scored}
    means = {name: float(np.mean(own)) for name, own in totals.items() if own}
    return {
        "policy_returns": {name: mean for name, mean in means.items() if not name.startswith(TEAMS)},
        "team_returns": {name.removeprefix(TEAMS): mean for name, mean in means.items() if name.startswith(TEAMS)},
        "agent_returns": {agent: [own.get(agent, [None])[0] for own in episodes] for agent in team.roster.agents},
    }


def _each(played: list[tuple[Episode, EpisodeInfo]], reductions: Mapping[str, str]) -> dict[str, Any]:
    """In the order of their starts, and not of their ends, so that two policies' lists pair up."""
    episodes, infos = zip(*sorted(played, key=lambda pair: pair[0].env), strict=True)
    filled = [with_empty_sums(info, reductions) for info in infos]
    columns = {key: [info[key] for info in filled] for key in reductions}
    given = {key: [value for value in values if value is not None] for key, values in columns.items()}
    return {
        "mean_info": {key: float(np.mean(values)) for key, values in given.items() if values},
        "returns": [episode.total_reward for episode in episodes],
        "lengths": [episode.length for episode in episodes],
        "info": columns,
    }
