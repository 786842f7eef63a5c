"""A PettingZoo env of either API as one env, whose observation says what each agent sees, was paid and may do."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from parmod.envs.episode_info import look_up
from parmod.envs.masks import MASK, MASK_METHOD, MaskReader
from parmod.envs.multi_agent.roster import FLAGS, Roster, has_own_mask
from parmod.envs.restore.snapshots import saves_itself
from parmod.envs.validation import EnvReader, as_numbers
from parmod.utils import team_wrappers
from parmod.utils.errors import EnvError, unknown
from parmod.utils.nest import Nest, leaves, map_nest

_SUCCESS = ("is_success", "success")
_PARTS = ("observations", "rewards", "terminations", "truncations", "infos")
_EVERYONE = "__all__"  # RLlib's key among the terminations and truncations


def _blank(spaces: Nest) -> Nest:
    """Stands for the observation of an agent that is not there. No policy learns from it."""
    return map_nest(lambda own: np.clip(0, own.low, own.high) + getattr(own.source, "start", 0), spaces)


def _separate_agents(env: Any) -> None:
    """After `agents = possible_agents`, an agent that leaves would be missing from all later episodes."""
    attributes = getattr(env, "__dict__", {})
    if isinstance(agents := attributes.get("agents"), list) and agents is env.possible_agents:
        attributes["possible_agents" if "possible_agents" in attributes else "agents"] = list(agents)


class JointEnv:
    """One step is a step of a parallel env, or one agent's move with all that follows until the next one is due."""

    def __init__(self, env: Any, roster: Roster, reader: EnvReader, info_keys: Iterable[str], with_state: bool) -> None:
        self.inner, self._roster, self._reader = env, roster, reader
        self._joined_layers = team_wrappers.layers(env)
        self._asked_mask = team_wrappers.method_by_agent(env, MASK_METHOD)
        self.saver: Any = next(filter(saves_itself, self._joined_layers), None)  # it answers for the layers inside
        self._places = {agent: index for index, agent in enumerate(env.possible_agents)}
        self._names = roster.agents
        if list(map(str, self._places)) != self._names:
            raise EnvError(f"{reader.name} has the agents {list(self._places)} now, and had {self._names} at first.")
        self._info_keys, self._with_state = (*info_keys, *_SUCCESS), with_state and roster.state is not None
        if self._asked_mask and not roster.masked:
            reader.warn("has action_masks(), which is not used", "its actions are Boxes, or the job began without it.")
        self._state_reader = EnvReader(reader.name, roster.state if self._with_state else {})
        self._blanks = {name: _blank(own) for name, own in roster.obs.items()}
        self._mask_readers = {name: MaskReader(reader, roster.action[name]) for name in roster.masked}
        self._free = {name: np.ones(roster.mask_size(name), np.uint8) for name in roster.masked}
        self._seen: dict[str, Any] = {}  # the latest observation of each agent that is present
        self._owed: dict[str, Any] = {}  # in a turn-based env, the sum of its `rewards` since its last turn
        self._acting: list[int] = []

    @property
    def metadata(self) -> Mapping[str, Any]:
        return getattr(self.inner, "metadata", {})

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def reset(self, *, seed: int, options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._seen, self._owed = {}, {}
        self._begin()
        result = self.inner.reset(seed=seed, options=options)
        _separate_agents(self._joined_layers[-1])
        if self._roster.takes_turns:
            self._go_to_next_turn()
        else:
            self._reader.check_fields([result], "reset")
            self._take_parallel(result[0], {}, {}, {}, result[1])
        if not self._acting:
            raise EnvError(f"{self._reader.name} has no agents after reset(). It must fill its list `agents`.")
        return self._observation(), {}

    def step(self, actions: Mapping[str, Any]) -> tuple:
        ids = list(self._places)
        given = {ids[place]: actions[self._names[place]] for place in self._acting}
        self._begin()
        if self._roster.takes_turns:
            self._move(*given.values())
            self._go_to_next_turn()
        else:
            result = self.inner.step(given)
            self._reader.check_fields([result], "step")
            self._take_parallel(*result)
        obs, is_over = self._observation(), not self._acting
        was_cut = is_over and bool(obs["truncated"].any())
        return obs, float(obs["reward"].mean()), is_over and not was_cut, was_cut, self._info(is_over)

    def _begin(self) -> None:
        count = len(self._names)
        self._now: dict[str, Any] = {name: np.zeros(count, np.uint8) for name in FLAGS}
        self._now["reward"] = np.zeros(count, np.float32)
        self._last_seen: dict[str, Any] = {}  # of those that leave in this step
        self._masks, self._infos, self._acting = dict(self._free), list[Any](), []

    def _place(self, agent: Any) -> int:
        if agent not in self._places:
            text = unknown(f"agent of {self._reader.name}:", agent, self._names)
            raise EnvError(f"{text} It must be in possible_agents from the start.")
        return self._places[agent]

    def _take_parallel(self, *parts: Any) -> None:
        for name, part in zip(_PARTS, parts, strict=True):
            if not isinstance(part, Mapping):
                raise EnvError(f"{self._reader.name} must return its {name} as a dict by agent, not {part!r}.")
        observations, rewards, terminations, truncations, infos = parts
        for agent, reward in rewards.items():
            self._pay(agent, reward)
        live, for_all = self.inner.agents, (terminations.get(_EVERYONE, False), truncations.get(_EVERYONE, False))
        for agent in dict.fromkeys([*(own for own in self._places if str(own) in self._seen), *live]):
            ends = terminations.get(agent, False), truncations.get(agent, False)
            if not any(ends):
                ends = for_all
            if agent in live or any(ends):
                self._take(agent, observations.get(agent), *ends, infos.get(agent))
        self._end_the_vanished(live)
        self._refuse_ends_of_nobody(terminations, truncations)
        if self._acting and not self._last_seen.keys().isdisjoint(map(str, live)):
            self._reader.warn("keeps an agent in `agents` whose episode has ended", "it gets no next action.")
        self._infos.append({key: own for key, own in infos.items() if key not in self._places})

    def _go_to_next_turn(self) -> None:
        env = self.inner
        while env.agents and not self._acting:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            self._pay(agent, reward)
            self._compare_with_rewards(agent, reward)
            self._take(agent, copy.deepcopy(obs), terminated, truncated, copy.copy(info))  # they outlast other moves
            if terminated or truncated:
                self._move(None)
                if agent in env.agents:
                    raise EnvError(
                        f"{self._reader.name} keeps {agent!r} in `agents` after its last step. Begin step() with: if "
                        "the selected agent is terminated or truncated, return self._was_dead_step(action)."
                    )
        self._end_the_vanished(env.agents)
        self._refuse_ends_of_nobody(env.terminations, env.truncations)

    def _refuse_ends_of_nobody(self, *tables: Mapping[Any, Any]) -> None:
        for ends in tables:
            keys = [key for key in ends if key not in self._places and np.any(ends[key])]
            if keys and self._acting:
                detail = f"flag each agent that ends by its name in possible_agents, {list(self._places)}."
                self._reader.refuse(f"flags an end under {keys[0]!r}, which is no agent", detail)

    def _move(self, action: Any) -> None:
        env = self.inner
        present = [agent for agent in env.agents if action is not None or agent != env.agent_selection]
        env.step(action)
        for agent, reward in env.rewards.items():
            if str(agent) in self._owed:
                self._owed[str(agent)] += reward
        live = env.agents
        for agent in present:
            if agent not in live:
                self._take_removed(agent, is_in_a_move=action is not None)

    def _take_removed(self, agent: Any, *, is_in_a_move: bool) -> None:
        """An agent that has left `agents` without the last turn in which last() would have told its outcome."""
        env = self.inner
        if is_in_a_move and agent not in env.rewards:
            self._reader.refuse(
                "removes an agent and its reward in the move that ends it",
                f"so the last reward of {agent!r} is unknown. Only flag its end there, and begin step() with: if the "
                "selected agent is terminated or truncated, return self._was_dead_step(action).",
            )
        before_any_turn = env._cumulative_rewards.get(agent) or env.rewards.get(agent, 0.0)
        self._pay(agent, self._owed.pop(str(agent), before_any_turn))
        terminated, truncated = env.terminations.get(agent, False), env.truncations.get(agent, False)
        if terminated or truncated:
            obs = self._seen.get(str(agent)) if terminated else copy.deepcopy(env.observe(agent))
            self._take(agent, obs, terminated, truncated, env.infos.get(agent))

    def _compare_with_rewards(self, agent: Any, reported: Any) -> None:
        owed, self._owed[str(agent)] = self._owed.get(str(agent), reported), 0.0
        if owed != reported and not np.allclose(owed, reported, atol=1e-5):
            self._reader.refuse(
                "reports another reward in last() than its `rewards` add up to",
                f"{agent} gets {reported}, and not {owed}. In step(), set the mover's _cumulative_rewards to 0 first, "
                "and call _accumulate_rewards() last.",
            )

    def _pay(self, agent: Any, reward: Any) -> None:
        if not isinstance(reward, (float, int, np.number)):
            if (numbers := as_numbers(reward)) is None or numbers.size != 1:
                raise EnvError(f"{self._reader.name} paid {agent!r} the reward {reward!r}, which must be one number.")
            reward = numbers.item()
        self._now["reward"][self._place(agent)] += reward

    def _take(self, agent: Any, obs: Any, terminated: Any, truncated: Any, info: Any) -> None:
        place = self._place(agent)
        name, info = self._names[place], info or {}
        self._infos.append(info)
        if obs is None and not terminated and (name in self._seen or not truncated):
            raise EnvError(
                f"{self._reader.name} gave no observation for {agent!r}, which needs one unless it has terminated."
            )
        if terminated or truncated:
            if self._seen.pop(name, None) is None:
                return  # it left before, or never had a move
            self._now["terminated" if terminated else "truncated"][place] = 1
            self._last_seen[name] = self._blanks[name] if obs is None else obs
        else:
            self._seen[name], self._now["acts"][place] = obs, 1
            self._acting.append(place)
        if not terminated:
            self._take_mask(agent, obs, info, is_last=bool(truncated))

    def _given_mask(self, agent: Any, obs: Any, info: Mapping[str, Any], *, is_last: bool) -> Any:
        is_in_obs = has_own_mask(self._roster.obs[str(agent)]) and isinstance(obs, Mapping)
        mask = obs.get(MASK) if is_in_obs else info.get(MASK)
        if mask is None and self._asked_mask and str(agent) in self._masks:
            with contextlib.suppress(Exception) if is_last else contextlib.nullcontext():  # it may have left already
                return self._asked_mask(agent)
        return mask

    def _take_mask(self, agent: Any, obs: Any, info: Mapping[str, Any], *, is_last: bool) -> None:
        if (mask := self._given_mask(agent, obs, info, is_last=is_last)) is None:
            return
        if (name := str(agent)) not in self._masks:
            if all(space.kind == "box" for space in leaves(self._roster.action[name])):
                self._reader.warn("gives an action mask, but has Box actions", "built-in agents cannot obey it.")
            elif not is_last:
                self._reader.refuse(
                    "gives an action mask that its first reset did not",
                    "it cannot be obeyed. Give one from the reset on, of ones where every action is allowed.",
                )
            return
        allowed = self._mask_readers[name].read([{MASK: mask}], self._free[name][None])[0]
        if allowed.any():
            self._masks[name] = allowed.view(np.uint8)
        elif not is_last:  # games blank the mask of whoever is not to move
            raise EnvError(
                f"{self._reader.name} gave {name!r} an action mask that allows nothing. If it is not that "
                "agent's turn, give parmod the turn-based env."
            )

    def _end_the_vanished(self, live: Iterable[Any]) -> None:
        for name in sorted(self._seen.keys() - set(map(str, live))):
            self._reader.warn("dropped an agent that was neither terminated nor truncated", "it counts as terminated.")
            self._last_seen[name], self._now["terminated"][self._names.index(name)] = self._seen.pop(name), 1

    def _observation(self) -> dict[str, Any]:
        obs = self._now | {"agents": self._blanks | self._last_seen | self._seen}
        if self._masks:
            obs["masks"] = self._masks
        if self._with_state:
            obs["state"] = self._state(obs)
        return obs

    def _state(self, flags: Mapping[str, Any]) -> Any:
        """Many envs build it from their agents, so it fails or shrinks once one has left, as Multiwalker's does."""
        if self._acting and len(self.inner.agents) == len(self._names):
            return self.inner.state()
        try:
            self._state_reader.observations([state := self.inner.state()])  # which checks its shapes
        except Exception as error:
            if self._acting or flags["truncated"].any():  # nothing is learned from the state after a termination
                detail = f"the critic gets zeros in its place, beside its agent's observation. {error!r}"
                self._reader.warn("has a state() that fails once an agent has left", detail)
            return _blank(self._roster.state)
        return state

    def _info(self, is_over: bool) -> dict[str, Any]:
        """Each wanted key's mean over the agents that gave it. At the end also the others' names, for suggestions."""
        infos = [info for info in self._infos if info]
        joined: dict[str, Any] = {key: None for info in infos for key in info if key != MASK} if is_over else {}
        for key in self._info_keys if infos else ():
            if values := [value for info in infos if (value := look_up(info, key)) is not None]:
                numbers = as_numbers(values)
                is_plain = numbers is not None and numbers.size == len(values)
                joined[key] = (np.min if key in _SUCCESS else np.mean)(values) if is_plain else values[0]
        if joined.get("is_success", 0) is None:
            del joined["is_success"]  # or it would hide `success`
        return joined


class SavingJointEnv(JointEnv):
    """For an env that has get_state and set_state."""

    @property
    def np_random(self) -> np.random.Generator:
        own = getattr(self._joined_layers[-1], "np_random", None)
        return own if isinstance(own, np.random.Generator) else np.random.default_rng(0)

    def get_state(self) -> dict[str, Any]:
        return {"env": self.saver.get_state(), "seen": self._seen, "owed": self._owed, "acting": self._acting}

    def set_state(self, state: dict[str, Any]) -> None:
        self.saver.set_state(state["env"])
        self._seen, self._owed, self._acting = state["seen"], state["owed"], list(state["acting"])


def joint_class(env: Any) -> type[JointEnv]:
    return SavingJointEnv if any(map(saves_itself, team_wrappers.layers(env))) else JointEnv
