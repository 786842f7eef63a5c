"""Which module plays each agent of an env that has several, and which agents are on one side."""

import dataclasses
import difflib
import fnmatch
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from parmod.envs.multi_agent.roster import Roster, has_own_mask
from parmod.envs.stored_spaces import store_spaces
from parmod.runtime.config.job_config import EVAL_INFO, TEAM_SETTINGS, JobConfig, unknown_best_by
from parmod.utils import archive, caller, registry, settings
from parmod.utils.errors import UsageError, unknown
from parmod.utils.spaces import Spec

logger = logging.getLogger(__name__)
RANDOM, OWN, TEAMS = "random", "own", "teams/"
_SEPARATE_POLICIES = "Give them a policy each, or pad their spaces with a wrapper."


@dataclass(frozen=True)
class Team:
    """All of an env's agents. `policies` has each one's scope, or None if it plays at random."""

    roster: Roster
    policies: dict[str, str | None]
    teams: dict[str, str]
    sides: list[list[str]]  # in self-play, one of these learns against the frozen others

    @property
    def scopes(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.policies.values())))

    def agents_of(self, scope: str | None) -> list[str]:
        return [agent for agent, policy in self.policies.items() if policy == scope]

    def spec_of(self, scope: str, env: Spec, *, with_state: bool) -> Spec:
        agents, roster = self.agents_of(scope), self.roster
        obs, action = roster.obs[agents[0]], roster.action[agents[0]]
        if with_state and roster.hides_state:
            raise UsageError("The env's state() is no array, so central_critic needs the env to have a state_space.")
        state = (roster.obs if roster.state is None else roster.state) if with_state else None
        columns = env.num_envs * len(agents)
        return Spec(obs, action, columns, env.make_env, state=state, _has_mask_in_obs=has_own_mask(obs))

    def spec_for(self, callers: tuple[str, ...], env: Spec) -> Spec:
        """Of a module that these policies call: the first one's spaces, and a column for each of their agents."""
        columns = env.num_envs * sum(len(self.agents_of(scope)) for scope in callers)
        return dataclasses.replace(self.spec_of(callers[0], env, with_state=False), num_envs=columns)

    def spec_shared_by(self, agents: list[str], what: str) -> Spec:
        _require_alike(self.roster, what, agents, advice="Record the whole env with parmod collect.")
        obs = self.roster.obs[agents[0]]
        return Spec(obs, self.roster.action[agents[0]], _has_mask_in_obs=has_own_mask(obs))

    def returns(self, of_agents: Mapping[str, tuple[float, bool]]) -> dict[str, float]:
        """An episode's mean return for each policy's scope and for each teams/NAME, without frozen agents."""
        groups: dict[str, list[float]] = {name: [] for name in self.scored}
        for agent, (total, is_frozen) in of_agents.items():
            if not is_frozen:
                for name in (self.policies[agent], TEAMS + self.teams[agent]):
                    groups.get(name or "", []).append(total)
        return {name: sum(totals) / len(totals) for name, totals in groups.items() if totals}

    @property
    def scored(self) -> list[str]:
        names = dict.fromkeys(self.teams.values())
        return [*self.scopes, *(TEAMS + name for name in names if len(names) > 1)]

    def described(self) -> str:
        players = [
            f"{scope or RANDOM} plays {', '.join(self.agents_of(scope))}"
            for scope in dict.fromkeys(self.policies.values())
        ]
        return f"Policies: {'; '.join(players)}."

    def scope_named(self, name: str) -> str:
        """For a policy's scope, or the name of one of its agents."""
        if scope := name if name in self.scopes else self.policies.get(name):
            return scope
        if name in self.policies:
            raise UsageError(f"{name} plays at random in this job. The policies are {', '.join(self.scopes)}.")
        raise UsageError(unknown("policy", name, self.scopes))

    def replayed_by(self, setting: str, table: Mapping[str, Any]) -> "Team":
        """For an evaluation, in which `table` gives some agents another of the policies, or random play."""
        changes = matched(setting, table, self.roster.agents, needs_all=False)
        if names := set(changes.values()) - {RANDOM, *self.scopes}:
            raise UsageError(unknown("policy", min(names), [*self.scopes, RANDOM]))
        changed = {agent: scope if scope in self.scopes else None for agent, scope in changes.items()}
        for agent, scope in changed.items():
            if scope:
                _require_alike(self.roster, f"the policy {scope}", [self.agents_of(scope)[0], agent])
        return dataclasses.replace(self, policies=self.policies | changed)


def stem(agent: str) -> str:
    """The KIND of an agent, which PettingZoo names KIND_NUMBER."""
    return re.sub(r"[_\- ]?\d+$", "", agent) or "agent"


def matched(setting: str, table: Mapping[str, Any], agents: list[str], *, needs_all: bool = True) -> dict[str, str]:
    """Each agent's value. Its own name wins over patterns, and a longer pattern over a shorter one."""
    values = {str(key): value for key, value in table.items()}
    for key, value in values.items():
        if not isinstance(value, (str, int)) or not str(value).strip():
            raise UsageError(f"{setting}.{key} must be a name, not {value!r}. Write {setting}.AGENT=NAME.")
        if key not in agents and not any(fnmatch.fnmatchcase(agent, key) for agent in agents):
            hint = f" For all of that kind, write {key}*." if key in map(stem, agents) else ""
            raise UsageError(unknown(f"agent or pattern in {setting}:", key, agents) + hint)
    found = {}
    for agent in agents:
        keys = [agent] if agent in values else [key for key in values if fnmatch.fnmatchcase(agent, key)]
        best = [key for key in keys if len(key) == max(map(len, keys))]
        if len({values[key] for key in best}) > 1:
            raise UsageError(f"In {setting}, {best[0]!r} and {best[1]!r} both match {agent}. Name it there.")
        if best:
            found[agent] = str(values[best[0]]).strip()
        elif needs_all:
            what = "policy" if setting == "policies" else "team"
            raise UsageError(
                f"The agent {agent} has no {what}. Add its name to {setting}, or the pattern * for all the rest."
            )
    return found


def _spaces_digest(roster: Roster, agent: str) -> str:
    return archive.digest(store_spaces(Spec(roster.obs[agent], roster.action[agent])))


def _require_alike(roster: Roster, what: str, agents: list[str], advice: str = _SEPARATE_POLICIES) -> None:
    for other in agents[1:]:
        if _spaces_digest(roster, other) == _spaces_digest(roster, agents[0]):
            continue
        first, second = (Spec(roster.obs[agent], roster.action[agent]) for agent in (agents[0], other))
        kind = "observation_space" if first.action_space == second.action_space else "action_space"
        raise UsageError(
            f"{agents[0]} and {other} cannot share {what}: the {kind} of one is {getattr(first, kind)}, "
            f"and of the other {getattr(second, kind)}. {advice}"
        )


def _as_scope(name: str, taken: Collection[str]) -> str:
    scope = re.sub(r"^(?![A-Za-z])", "agent_", re.sub(r"[^\w-]", "_", name))
    while scope in (*taken, RANDOM, OWN):
        scope += "s"
    return scope


def _by_spaces(roster: Roster, template: str, scopes: Collection[str]) -> dict[str, str]:
    groups: dict[str, list[str]] = {}
    for agent in roster.agents:
        groups.setdefault(_spaces_digest(roster, agent), []).append(agent)
    names: dict[str, str] = {}
    for group in groups.values():
        is_whole_kind = group == [agent for agent in roster.agents if stem(agent) == stem(group[0])]
        scope = _as_scope(stem(group[0]) if is_whole_kind else group[0], [*scopes, *names.values()])
        names |= dict.fromkeys(group, scope if len(groups) > 1 else template)
    return {agent: names[agent] for agent in roster.agents}


def with_namesakes(roster: Roster, scopes: Collection[str], able: list[str]) -> list[str]:
    """`able`, and the scopes that are named after agents, which is how a factory function shows that it acts."""
    names = {*able, *roster.agents, *map(stem, roster.agents)}
    return [scope for scope in scopes if scope in names]


def template_of(roster: Roster, able: list[str]) -> str | None:
    """A job's only acting module stands for all of its policies, unless it is named after some of the agents."""
    names = {*roster.agents, *map(stem, roster.agents)} - {"agent"}
    return able[0] if len(able) == 1 and able[0] not in names else None


def _policies(
    roster: Roster, table: Mapping[str, Any], scopes: Collection[str], template: str | None
) -> dict[str, Any]:
    if not table and template:
        return _by_spaces(roster, template, scopes)
    if not table:
        named = {agent: agent if agent in scopes else stem(agent) for agent in roster.agents}
        if agent := next((agent for agent, scope in named.items() if scope not in scopes), None):
            raise UsageError(
                f"The agent {agent} has no policy. Give a module the scope {stem(agent)!r}, or map the agents "
                f"({', '.join(roster.agents)}) to the scopes ({', '.join(scopes)}) with the setting policies."
            )
        return named
    policies: dict[str, Any] = matched("policies", table, roster.agents)
    for agent, scope in policies.items():
        if scope in scopes or scope == RANDOM:
            policies[agent] = scope if scope in scopes else None
        elif template is None or (scope != OWN and difflib.get_close_matches(scope.lower(), (RANDOM, OWN), 1, 0.82)):
            raise UsageError(unknown("scope in policies:", scope, [*scopes, RANDOM, *[OWN] * bool(template)]))
        elif registry.canonical_name("module", scope) and scope != stem(agent):
            raise UsageError(
                f"policies takes scopes, so {scope!r} would be another copy of the job's one module. For other "
                f'algorithms, write a job script: pm.Job(ENV, {{"{stem(agent)}": "{scope}", ...}}).'
            )
        elif scope == OWN:
            policies[agent] = _as_scope(agent, [*scopes, *policies.values()])
        elif scope != _as_scope(scope, ()):
            raise UsageError(f"The scope {scope!r} in policies must be a letter followed by letters, digits, _ or -.")
    return policies


def team_of(roster: Roster, config: JobConfig, scopes: Collection[str], able: list[str]) -> Team:
    """`able` are those of the job's `scopes` that can act. A policy outside them is a copy of the template."""
    template = template_of(roster, able)
    policies = _policies(roster, config.policies, scopes, template)
    teams = (
        matched("teams", config.teams, roster.agents)
        if config.teams
        else {agent: stem(agent) for agent in roster.agents}
    )
    sides = [[agent for agent in teams if teams[agent] == name] for name in dict.fromkeys(teams.values())]
    if len(sides) == 1 and not config.teams:
        sides = [[agent] for agent in roster.agents]
    team = Team(roster, policies, teams, [side for side in sides if any(policies[agent] for agent in side)])
    if not team.scopes:
        raise UsageError("With policies, every agent plays at random, so there is nothing to train.")
    for scope in team.scopes:
        _require_alike(roster, f"the policy {scope}", team.agents_of(scope))
    if idle := next((scope for scope in able if scope not in team.scopes and scope != template), None):
        raise UsageError(f"The module {idle} plays no agent. Give it some in policies: {', '.join(roster.agents)}.")
    return team


def check_settings(
    team: Team | None, config: JobConfig, given: Collection[str], env_name: str, *, is_strict: bool = True
) -> None:
    """`given` are the job's settings that come from no preset."""
    defaults = settings.defaults_of(JobConfig)
    changed = [name for name in defaults if getattr(config, name) != defaults[name]]
    returns = [f"{name}/eval_return" for name in (team.scored if team else ())]
    returns += [config.best_by] if config.dataset and "/heldout_" in config.best_by else []
    if "/" in config.best_by and not config.best_by.startswith(EVAL_INFO) and config.best_by not in returns:
        raise UsageError(unknown_best_by(config, returns))
    if team is None:
        if unused := [name for name in (*TEAM_SETTINGS, "eval_policies") if name in changed]:
            raise UsageError(f"{unused[0]} is for an env with several agents, and {env_name} is no PettingZoo env.")
        return
    if config.self_play and "self_play" in given and len(team.sides) < 2:
        text = "Only one side has a policy, so self_play has no opponent to freeze. Leave it out, or name other teams."
        if is_strict:
            raise UsageError(text)
        logger.warning("%s", text)
    for name in ("pool_size", "pool_every"):
        if name in given and not config.self_play:
            logger.warning("There is no pool, so %s is not used. Add %s.", name, caller.assignment("self_play", 0.5))
