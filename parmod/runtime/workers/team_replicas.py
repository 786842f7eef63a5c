"""Acts in a multi-agent env: each policy for its agents, and frozen opponents or random actions for the others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.multi_agent.team_group import BONUS, LIVE, TeamGroup, entries, side_by_side
from parmod.modules.base import Batch
from parmod.modules.calls import Calls, Steps
from parmod.modules.context import Context
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.team import Team
from parmod.runtime.workers.clone_replicas import CloneReplicas
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.state.replica import ReplicaLink
from parmod.utils import nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import leaves_like


class TeamCalls:
    """Replaces a context's `Calls`. It keeps one for each policy and version, with a row for each env and agent."""

    def __init__(self, team: Team, called: tuple[str, ...]) -> None:
        self._team, self._called = team, called
        self.by_policy: dict[tuple[str, int], Calls] = {}

    def of(self, scope: str, version: int) -> Calls:
        if (scope, version) not in self.by_policy:
            self.by_policy[scope, version] = Calls((scope, *self._called))
        return self.by_policy[scope, version]

    def start_recording(self) -> None:
        for scope in self._team.scopes:
            self.of(scope, LIVE).start_recording()

    def take_recorded(self) -> dict[str, Steps]:
        recorded = {}
        for policy in self._team.scopes:
            for scope, steps in self.of(policy, LIVE).take_recorded().items():
                env, agent = np.divmod(steps["env"], len(self._team.agents_of(policy)))
                recorded[policy if scope == policy else f"{policy}/{scope}"] = steps | {"env": env, "agent": agent}
        return recorded

    def get_state(self) -> list[tuple]:
        return [(*key, calls.get_state()) for key, calls in self.by_policy.items()]

    def set_state(self, state: list[tuple]) -> None:
        for scope, version, calls_state in state:
            self.of(scope, version).set_state(calls_state)


class _FrozenOpponent:
    def __init__(self, module: Any) -> None:
        self.module, self._link = module, ReplicaLink(module, module._replicated())
        self.env_steps = self.own_steps = -1

    def load(self, version: dict[str, Any]) -> None:
        if version["env_steps"] != self.env_steps:
            self._link.write(version)
            self.env_steps, self.own_steps = version["env_steps"], version["own_steps"]


class TeamReplicas(Replicas):
    def __init__(self, resolved: ResolvedJob, stream: GlobalStream, *, for_training: bool) -> None:
        super().__init__(resolved, stream)
        assert resolved.team
        self._team, self._roster = resolved.team, resolved.team.roster
        self._self_play_rate = resolved.config.self_play if for_training and resolved.has_pools else 0.0
        size = resolved.config.pool_size if self._self_play_rate else 0
        with tf.device("/CPU:0"), stream:
            self._pools = {
                scope: [_FrozenOpponent(resolved.build_module(scope, replicas=self.modules)) for _ in range(size)]
                for scope in self._team.scopes
            }
        self._pool_fill = 0  # how many versions each pool holds
        self._agents = {scope: self._team.agents_of(scope) for scope in self._team.scopes}
        self._agent_indices = {scope: self._indices_of(agents) for scope, agents in self._agents.items()}
        self._random_agents = self._team.agents_of(None)

    def _indices_of(self, agents: list[str]) -> list[int]:
        return [self._roster.agents.index(agent) for agent in agents]

    def generators(self) -> dict[str, np.random.Generator]:
        frozen = {
            f"{scope}/{slot}": opponent.module.rng
            for scope, pool in self._pools.items()
            for slot, opponent in enumerate(pool)
        }
        return super().generators() | frozen

    def load(self, weights: Weights) -> None:
        super().load(weights)
        if not self._self_play_rate:
            return
        for scope in self._pools.keys() & weights.keys():
            self._pool_fill = len(weights[scope]["pool"])
            for frozen, version in zip(self._pools[scope], weights[scope]["pool"], strict=False):
                frozen.load(version)

    def new_context(self, rng: np.random.Generator, *, greedy: bool) -> Context:
        calls: Any = TeamCalls(self._team, tuple(scope for scope in self._called if scope not in self._team.scopes))
        return Context(rng, greedy, modules=self.modules, _calls=calls)

    def step(self, envs: TeamGroup, ctx: Context) -> dict[str, Any]:
        first = ctx.first = envs.ended
        if first.any():
            self._reset_ended(envs, ctx)
            if self._self_play_rate:
                self._pick_opponents(envs.versions, first, ctx.rng)
        action = nest.map_nest(lambda space: np.zeros((envs.count, *space.shape), space.dtype), self._roster.action)
        for scope, agents in self._agents.items():
            for columns, chosen in self._moves(scope, envs, ctx):
                env_rows, movers = np.divmod(columns, len(agents))
                for index, agent in enumerate(agents):
                    is_mover = movers == index
                    for joint, part in zip(nest.leaves(action[agent]), leaves_like(action[agent], chosen), strict=True):
                        joint[env_rows[is_mover]] = part[is_mover]
        for agent in self._random_agents:
            action[agent] = envs.random_actions_of(agent, ctx.rng)
        outcome = self._step_envs(envs, action)
        ctx.reward = outcome["reward"].copy()
        return outcome | {"action": action, "first": first}

    def annotate(self, batch: Batch) -> Batch:
        annotated = super().annotate(batch)
        return annotated | {BONUS: annotated["reward"] - batch["reward"]} if self.annotators else batch

    def _pick_opponents(self, versions: np.ndarray, first: np.ndarray, rng: np.random.Generator) -> None:
        """For each new episode of self-play, one side plays the live policy and each other side a frozen version."""
        sides = self._team.sides
        for row in np.flatnonzero(first):
            versions[row] = LIVE
            if self._pool_fill and rng.random() < self._self_play_rate:
                learning = sides[rng.integers(len(sides))]
                for side in sides:
                    if side is not learning:
                        versions[row, self._indices_of(side)] = rng.integers(self._pool_fill)

    def _moves(self, scope: str, envs: TeamGroup, ctx: Context) -> Iterator[tuple[np.ndarray, nest.Nest]]:
        """For each version of the policy: the columns in which it is to move, and its actions there."""
        joint_obs, agents, indices = envs.obs, self._agents[scope], self._agent_indices[scope]
        obs = side_by_side(joint_obs["agents"], agents, 0)
        is_to_move = entries(joint_obs["acts"], indices) != 0
        has_left = entries(joint_obs["terminated"] | joint_obs["truncated"], indices) != 0
        policy_ctx = Context(ctx.rng, ctx.greedy, ctx.env_steps, np.repeat(ctx.first, len(agents)) | has_left)
        policy_ctx.mask = side_by_side(joint_obs["masks"], agents, 0) != 0 if agents[0] in envs.roster.masked else None
        policy_ctx.reward = entries(joint_obs["reward"], indices).astype(np.float64)
        versions = entries(envs.versions, indices)
        team_calls: Any = ctx._calls
        for version in range(LIVE, self._pool_fill):
            calls = team_calls.of(scope, version)
            frozen = None if version == LIVE else self._pools[scope][version]
            policy_ctx.modules = self.modules | {scope: frozen.module} if frozen else self.modules
            calls.own_steps = self._own_steps | {scope: frozen.own_steps} if frozen else self._own_steps
            calls.begin_step(policy_ctx)
            if len(columns := np.flatnonzero(is_to_move & (versions == version))):
                yield columns, calls.call(policy_ctx, scope, obs, columns, None, hold=False)["action"]
            calls.end_step(waits=~is_to_move & envs.roster.takes_turns)


def replicas_for(resolved: ResolvedJob, stream: GlobalStream, *, for_training: bool) -> Replicas:
    if resolved.team:
        return TeamReplicas(resolved, stream, for_training=for_training)
    if resolved.config.dataset and resolved.eval_env:
        return CloneReplicas(resolved, stream)
    return Replicas(resolved, stream, records_episodes=for_training)
