"""Plays greedy episodes on separate envs, so that evaluation does not affect training."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from parmod.envs.episode_info import EpisodeInfo, agent_returns, split_episode, with_empty_sums
from parmod.envs.group import EnvGroup
from parmod.envs.normalization import Normalization
from parmod.modules.base import Batch, Episode
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.team import TEAMS, Team
from parmod.runtime.workers.episode_recorder import RecordedEnvs
from parmod.runtime.workers.normalized_envs import NormalizedEnvs, freeze_or_bypass
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.team_replicas import replicas_for
from parmod.runtime.workers.worker import make_group
from parmod.system.signals import alarm
from parmod.utils.seeding import GlobalStream, derive_seed

MAX_ENVS = 10
_ENDLESS = 200_000  # steps after which an episode without a longer TimeLimit is taken never to end


class Evaluator:
    """Every call with one `stream` uses the same episode seeds, so that scores differ only by the policy."""

    def __init__(self, resolved: ResolvedJob, episodes: int, stream: str, **env_kwargs: Any) -> None:
        resolved = dataclasses.replace(resolved, team=resolved.eval_team)
        self._trained_spec = resolved.spec
        playing, eval_spec = resolved.for_evaluation()
        self._resolved, self.episodes = dataclasses.replace(playing, spec=eval_spec), episodes
        self.keys_seen: set[str] = set()  # of log_info, in the last call
        self.steps_taken = 0  # in it, also by envs that had played their episodes
        self.row_in_turn = 0  # of the batch that is being acted on: the env whose episodes count, with `in_turn`
        self._cut_episodes = 0
        self._stream = stream
        self._globals = GlobalStream(0)
        self._replicas = replicas_for(resolved, self._globals, for_training=False)
        self._env_kwargs = env_kwargs
        self._dynamics: dict[int, Any] = {}  # by the number of envs

    @property
    def modules(self) -> dict[str, Any]:
        return self._replicas.modules

    def substitute(self, scope: str, agent: Any) -> None:
        """From now on, `agent` acts in that module's place."""
        if self._replicas.agent is self.modules[scope]:
            self._replicas.agent = agent
        self.modules[scope] = agent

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
        """Returns the scores. `statistics` are those of a training env's normalising wrappers.

        `watch` sees the first env at each step. `seed` replaces the job's. With `in_turn`, one env plays at a time.
        """
        played = list(self._episodes_played(weights, env_steps, statistics, seed, in_turn, watch))
        episodes = [(Episode._make(fields), info) for fields, info in map(split_episode, played)]
        self.keys_seen = {key for _, info in episodes for key, value in info.items() if value is not None}
        scores = _summarise([episode for episode, _ in episodes])
        scores |= _by_episode(episodes, self._resolved.config.log_info)
        scores |= {"cut_episodes": self._cut_episodes} if self._cut_episodes else {}
        return scores | (_by_agent(played, self._resolved.team) if self._resolved.team else {})

    def record(
        self, weights: Weights, env_steps: int, statistics: list, noise: float, *, seed: int, in_turn: bool
    ) -> Iterator[Batch]:
        """Yields each episode's `[steps, ...]` columns. Until it is closed, it holds envs and the global RNGs."""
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
        ctx.env_steps, self._cut_episodes, self.steps_taken = env_steps, 0, 0
        use = "evaluation" if noise is None else "recording"
        # Each env plays a fixed quota: taking the first episodes to end would favour short ones.
        quotas = [len(quota) for quota in np.array_split(range(self.episodes), min(self.episodes, MAX_ENVS))]
        self._globals.seed(derive_seed(*stream, "globals"))
        self._replicas.seed(*stream, "replica")
        for first_row, remaining in self._turns(quotas) if in_turn else [(0, quotas)]:
            self.row_in_turn = int(np.flatnonzero(remaining)[0])
            with self._globals, closing(self._new_group(len(remaining), stream, use)) as group:
                group.first_row = first_row
                normalize, spec = None, self._trained_spec
                if freeze_or_bypass(group, statistics, needs_raw=noise is not None):
                    normalize = Normalization.of(statistics, spec.obs, spec.make_env)
                self._replicas.load(weights)
                acting = dataclasses.replace(ctx)
                while any(remaining):
                    envs = group if noise is None else RecordedEnvs(group, self._resolved.spec.action, noise, ctx.rng)
                    yield from self._play_quotas(group, envs, normalize, remaining, acting, watch)

    def _turns(self, quotas: list[int]) -> list[tuple[int, list[int]]]:
        """Each turn's first row, and the quotas of its envs. Envs that are seeded as one batch cannot play apart."""
        if self._resolved.config.vector or self._resolved.spec._is_tensor_env:
            return [(0, turn) for turn in np.diag(quotas).tolist()]
        return [(row, [quota]) for row, quota in enumerate(quotas)]

    def _new_group(self, count: int, stream: tuple, use: str) -> EnvGroup:
        """New envs each time, so that no evaluation depends on which came before. A TensorEnv's traces hold nothing."""
        group = make_group(self._resolved, count, stream, 0, use, self._dynamics.get(count), **self._env_kwargs)
        self._dynamics[count] = getattr(group, "dynamics", None)
        return group

    def _play_quotas(
        self, group: EnvGroup, envs: Any, normalize: Normalization | None, remaining: list[int], ctx: Any, watch: Any
    ) -> Iterator[Any]:
        """Plays `remaining[row]` episodes in each env, or until it must sit out, and yields each as it ends."""
        config = self._resolved.config
        max_steps = config.eval_max_steps or max(_ENDLESS, group.time_limit())
        acting_envs = NormalizedEnvs(envs, normalize) if normalize else envs
        playing = set(np.flatnonzero(remaining).tolist())
        while playing:
            ended: list[Any] = []
            # No alarm is held across a yield, where it would time the caller, and outlive one that fails.
            with alarm("an evaluation step", config.timeout_seconds) as restart_alarm:
                while playing and not ended:
                    self._replicas.step(acting_envs, ctx)
                    self.steps_taken += group.count
                    restart_alarm()
                    if watch and 0 in playing:
                        watch(group.first_env)
                    cut = playing.intersection(group.cut(group.lengths >= max_steps))
                    for fields in group.take_finished():
                        row = fields[0]
                        episode = envs.take_episode(row) if isinstance(envs, RecordedEnvs) else fields
                        if row in playing:
                            ended.append(episode)
                            remaining[row] -= 1
                            if not remaining[row] or group.sits_out(was_cut=row in cut):
                                playing.remove(row)
                    self._cut_episodes += len(cut)
                    if cut and not config.eval_max_steps:
                        advice = "its return so far counts. Give the env a TimeLimit, or set eval_max_steps."
                        group.reader.warn(f"had an episode cut after {max_steps:,} steps", advice)
            yield from ended
        group.start_again()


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
    totals = {name: [returns[name] for returns in grouped if name in returns] for name in team.scored}
    means = {name: float(np.mean(returns)) for name, returns in totals.items() if returns}
    return {
        "policy_returns": {name: mean for name, mean in means.items() if not name.startswith(TEAMS)},
        "team_returns": {name.removeprefix(TEAMS): mean for name, mean in means.items() if name.startswith(TEAMS)},
        "agent_returns": {
            agent: [episode.get(agent, [None])[0] for episode in episodes] for agent in team.roster.agents
        },
    }


def _by_episode(played: list[tuple[Episode, EpisodeInfo]], reductions: Mapping[str, str]) -> dict[str, Any]:
    """Lists with a value for each episode, ordered by env and not by end, so that two policies' lists pair up."""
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
