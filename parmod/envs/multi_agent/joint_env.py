"""A PettingZoo env of either API as one env, whose observation has each agent's observation, reward and mask."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from parmod.envs.episode_info import look_up
from parmod.envs.masks import MASK, MASK_METHOD, MaskReader
from parmod.envs.multi_agent import team_wrappers
from parmod.envs.multi_agent.roster import FLAGS, Roster, has_own_mask
from parmod.envs.restore.snapshots import saves_itself
from parmod.envs.validation import EnvReader, as_numbers
from parmod.utils.errors import EnvError, UsageError, unknown
from parmod.utils.nest import Nest, leaves, map_nest

_SUCCESS = ("is_success", "success")
_PARTS = ("observations", "rewards", "terminations", "truncations", "infos")
_EVERYONE = "__all__"  # RLlib's key among the terminations and truncations


def _placeholder(spaces: Nest) -> Nest:
    """The observation of an agent that is absent. No policy learns from it."""
    return map_nest(lambda space: np.clip(0, space.low, space.high) + getattr(space.source, "start", 0), spaces)


def _separate_agents(env: Any) -> None:
    """Unaliases `agents` and `possible_agents`, or an agent that leaves would be missing from later episodes."""
    attributes = getattr(env, "__dict__", {})
    if isinstance(agents := attributes.get("agents"), list) and agents is env.possible_agents:
        attributes["possible_agents" if "possible_agents" in attributes else "agents"] = list(agents)


class JointEnv:
    """One step is a step of a parallel env, or one agent's move with all that follows until the next one is due."""

    def __init__(
        self,
        env: Any,
        roster: Roster,
        reader: EnvReader,
        info_keys: Iterable[str],
        with_state: bool,
        columns: tuple = (),
    ) -> None:
        """`info_keys` are averaged over the agents. Each agent's `columns` of a step's info go to `info_columns`."""
        self._columns, self.info_columns = columns, dict[str, np.ndarray]()
        self.inner, self._roster, self._reader = env, roster, reader
        self.layers = team_wrappers.layers(env)
        self._mask_method = team_wrappers.method_by_agent(env, MASK_METHOD)
        self.saver: Any = next(filter(saves_itself, self.layers), None)  # its state covers the layers inside
        self._indices = {agent: index for index, agent in enumerate(env.possible_agents)}
        self._names = roster.agents
        if list(map(str, self._indices)) != self._names:
            raise EnvError(f"{reader.name} has the agents {list(self._indices)} now, and had {self._names} at first.")
        self._info_keys, self._with_state = (*info_keys, *_SUCCESS), with_state and roster.state is not None
        if self._mask_method and not roster.masked:
            reader.warn("has action_masks(), which is not used", "its actions are Boxes, or the job began without it.")
        self._state_reader = EnvReader(reader.name, roster.state if self._with_state else {})
        self._placeholders = {name: _placeholder(spaces) for name, spaces in roster.obs.items()}
        self._mask_readers = {name: MaskReader(reader, roster.action[name]) for name in roster.masked}
        self._all_allowed = {name: np.ones(roster.mask_size(name), np.uint8) for name in roster.masked}
        self._latest_obs: dict[str, Any] = {}  # the latest observation of each agent that is present
        self._pending_rewards: dict[str, Any] = {}  # in a turn-based env, the sum of its `rewards` since its last turn
        self._acting: list[int] = []

    @property
    def metadata(self) -> Mapping[str, Any]:
        return getattr(self.inner, "metadata", {})

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def reset(self, *, seed: int, options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._latest_obs, self._pending_rewards = {}, {}
        self._begin_step()
        result = self.inner.reset(seed=seed, options=options)
        _separate_agents(self.layers[-1])
        if self._roster.takes_turns:
            self._go_to_next_turn()
        else:
            self._reader.check_fields([result], "reset")
            self._read_parallel(result[0], {}, {}, {}, result[1])
        if not self._acting:
            raise EnvError(f"{self._reader.name} has no agents after reset(). It must fill its list `agents`.")
        return self._observation(), {}

    def step(self, actions: Mapping[str, Any]) -> tuple:
        ids = list(self._indices)
        given = {ids[index]: actions[self._names[index]] for index in self._acting}
        self._begin_step()
        present = list(self._latest_obs)
        if self._roster.takes_turns:
            self._move(*given.values())
            self._go_to_next_turn()
        else:
            result = self.inner.step(given)
            self._reader.check_fields([result], "step")
            self._read_parallel(*result)
        self.info_columns = {key: self._of_each_agent(key, present) for key in self._columns}
        obs, is_over = self._observation(), not self._acting
        was_cut = is_over and bool(obs["truncated"].any())
        return obs, float(obs["reward"].mean()), is_over and not was_cut, was_cut, self._info(is_over)

    def _of_each_agent(self, key: str, present: list[str]) -> np.ndarray:
        """`[agents, ...]`, with zeros for those that learn of no move's outcome in this step."""
        shared = self._infos[-1] if not self._roster.takes_turns else {}
        infos = {name: {**shared, **info} for name, info in self._agent_infos.items()}
        others = self.inner.infos.values() if self._roster.takes_turns else ()
        example = next((info[key] for info in (*infos.values(), *others) if key in info), None)
        lacking = [name for name in present if key not in infos.get(name, (key,))]
        if lacking or example is None:
            name = (lacking or [*infos, *present])[0]
            raise UsageError(
                unknown(f"entry in {self._reader.name}'s step info for {name}:", key, map(str, infos.get(name, ())))
            )
        return np.array([infos.get(name, {}).get(key, np.zeros_like(example)) for name in self._names])

    def _begin_step(self) -> None:
        count = len(self._names)
        self._outcome: dict[str, Any] = {name: np.zeros(count, np.uint8) for name in FLAGS}
        self._outcome["reward"] = np.zeros(count, np.float32)
        self._final_obs: dict[str, Any] = {}  # of those that leave in this step
        self._masks, self._infos, self._acting = dict(self._all_allowed), list[Any](), []
        self._agent_infos: dict[str, Any] = {}

    def _index_of(self, agent: Any) -> int:
        if agent not in self._indices:
            text = unknown(f"agent of {self._reader.name}:", agent, self._names)
            raise EnvError(f"{text} It must be in possible_agents from the start.")
        return self._indices[agent]

    def _read_parallel(self, *parts: Any) -> None:
        for name, part in zip(_PARTS, parts, strict=True):
            if not isinstance(part, Mapping):
                raise EnvError(f"{self._reader.name} must return its {name} as a dict by agent, not {part!r}.")
        observations, rewards, terminations, truncations, infos = parts
        for agent, reward in rewards.items():
            self._add_reward(agent, reward)
        live = self.inner.agents
        for_all = terminations.get(_EVERYONE, False), truncations.get(_EVERYONE, False)
        present = [agent for agent in self._indices if str(agent) in self._latest_obs]
        for agent in dict.fromkeys([*present, *live]):
            ends = terminations.get(agent, False), truncations.get(agent, False)
            if not any(ends):
                ends = for_all
            if agent in live or any(ends):
                self._read_agent(agent, observations.get(agent), *ends, infos.get(agent))
        self._terminate_vanished(live)
        self._refuse_unknown_ends(terminations, truncations)
        if self._acting and not self._final_obs.keys().isdisjoint(map(str, live)):
            self._reader.warn("keeps an agent in `agents` whose episode has ended", "it gets no next action.")
        self._infos.append({key: value for key, value in infos.items() if key not in self._indices})

    def _go_to_next_turn(self) -> None:
        env = self.inner
        while env.agents and not self._acting:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            self._add_reward(agent, reward)
            self._compare_with_rewards(agent, reward)
            self._read_agent(
                agent, copy.deepcopy(obs), terminated, truncated, copy.copy(info)
            )  # they outlast other moves
            if terminated or truncated:
                self._move(None)
                if agent in env.agents:
                    raise EnvError(
                        f"{self._reader.name} keeps {agent!r} in `agents` after its last step. Begin step() with: if "
                        "the selected agent is terminated or truncated, return self._was_dead_step(action)."
                    )
        self._terminate_vanished(env.agents)
        self._refuse_unknown_ends(env.terminations, env.truncations)

    def _refuse_unknown_ends(self, *tables: Mapping[Any, Any]) -> None:
        for ends in tables:
            keys = [key for key in ends if key not in self._indices and np.any(ends[key])]
            if keys and self._acting:
                detail = f"flag each agent that ends by its name in possible_agents, {list(self._indices)}."
                self._reader.refuse(f"flags an end under {keys[0]!r}, which is no agent", detail)

    def _move(self, action: Any) -> None:
        env = self.inner
        present = [agent for agent in env.agents if action is not None or agent != env.agent_selection]
        env.step(action)
        for agent, reward in env.rewards.items():
            if str(agent) in self._pending_rewards:
                self._pending_rewards[str(agent)] += reward
        live = env.agents
        for agent in present:
            if agent not in live:
                self._read_removed(agent, is_in_a_move=action is not None)

    def _read_removed(self, agent: Any, *, is_in_a_move: bool) -> None:
        """Reads the outcome of an agent that has left `agents` without the last turn in which last() gives it."""
        env = self.inner
        if is_in_a_move and agent not in env.rewards:
            self._reader.refuse(
                "removes an agent and its reward in the move that ends it",
                f"so the last reward of {agent!r} is unknown. Only flag its end there, and begin step() with: if the "
                "selected agent is terminated or truncated, return self._was_dead_step(action).",
            )
        before_any_turn = env._cumulative_rewards.get(agent) or env.rewards.get(agent, 0.0)
        self._add_reward(agent, self._pending_rewards.pop(str(agent), before_any_turn))
        terminated, truncated = env.terminations.get(agent, False), env.truncations.get(agent, False)
        if terminated or truncated:
            obs = self._latest_obs.get(str(agent)) if terminated else copy.deepcopy(env.observe(agent))
            self._read_agent(agent, obs, terminated, truncated, env.infos.get(agent))

    def _compare_with_rewards(self, agent: Any, reported: Any) -> None:
        pending, self._pending_rewards[str(agent)] = self._pending_rewards.get(str(agent), reported), 0.0
        if pending != reported and not np.allclose(pending, reported, atol=1e-5):
            self._reader.refuse(
                "reports another reward in last() than its `rewards` add up to",
                f"{agent} gets {reported}, and not {pending}. In step(), set the mover's _cumulative_rewards to 0 "
                "first, and call _accumulate_rewards() last.",
            )

    def _add_reward(self, agent: Any, reward: Any) -> None:
        if not isinstance(reward, (float, int, np.number)):
            if (numbers := as_numbers(reward)) is None or numbers.size != 1:
                raise EnvError(f"{self._reader.name} paid {agent!r} the reward {reward!r}, which must be one number.")
            reward = numbers.item()
        self._outcome["reward"][self._index_of(agent)] += reward

    def _read_agent(self, agent: Any, obs: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """Records one agent's observation and mask, and whether it acts next or has ended."""
        index = self._index_of(agent)
        name, info = self._names[index], info or {}
        self._infos.append(info)
        self._agent_infos[name] = info
        if obs is None and not terminated and (name in self._latest_obs or not truncated):
            raise EnvError(
                f"{self._reader.name} gave no observation for {agent!r}, which needs one unless it has terminated."
            )
        if terminated or truncated:
            if self._latest_obs.pop(name, None) is None:
                return  # it left before, or never had a move
            self._outcome["terminated" if terminated else "truncated"][index] = 1
            self._final_obs[name] = self._placeholders[name] if obs is None else obs
        else:
            self._latest_obs[name], self._outcome["acts"][index] = obs, 1
            self._acting.append(index)
        if not terminated:
            self._read_mask(agent, obs, info, is_last=bool(truncated))

    def _given_mask(self, agent: Any, obs: Any, info: Mapping[str, Any], *, is_last: bool) -> Any:
        is_in_obs = has_own_mask(self._roster.obs[str(agent)]) and isinstance(obs, Mapping)
        mask = obs.get(MASK) if is_in_obs else info.get(MASK)
        if mask is None and self._mask_method and str(agent) in self._masks:
            with contextlib.suppress(Exception) if is_last else contextlib.nullcontext():  # it may have left already
                return self._mask_method(agent)
        return mask

    def _read_mask(self, agent: Any, obs: Any, info: Mapping[str, Any], *, is_last: bool) -> None:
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
        allowed = self._mask_readers[name].read([{MASK: mask}], self._all_allowed[name][None])[0]
        if allowed.any():
            self._masks[name] = allowed.view(np.uint8)
        elif not is_last:  # games blank the mask of whoever is not to move
            raise EnvError(
                f"{self._reader.name} gave {name!r} an action mask that allows nothing. If it is not that "
                "agent's turn, give parmod the turn-based env."
            )

    def _terminate_vanished(self, live: Iterable[Any]) -> None:
        for name in sorted(self._latest_obs.keys() - set(map(str, live))):
            self._reader.warn("dropped an agent that was neither terminated nor truncated", "it counts as terminated.")
            self._final_obs[name], self._outcome["terminated"][self._names.index(name)] = self._latest_obs.pop(name), 1

    def _observation(self) -> dict[str, Any]:
        obs = self._outcome | {"agents": self._placeholders | self._final_obs | self._latest_obs}
        if self._masks:
            obs["masks"] = self._masks
        if self._with_state:
            obs["state"] = self._state(obs)
        return obs

    def _state(self, flags: Mapping[str, Any]) -> Any:
        """The global state. Many envs build it from their agents, so it fails or shrinks once one has left."""
        if self._acting and len(self.inner.agents) == len(self._names):
            return self.inner.state()
        try:
            self._state_reader.observations([state := self.inner.state()])  # which checks its shapes
        except Exception as error:
            if self._acting or flags["truncated"].any():  # nothing is learned from the state after a termination
                detail = f"the critic gets zeros in its place, beside its agent's observation. {error!r}"
                self._reader.warn("has a state() that fails once an agent has left", detail)
            return _placeholder(self._roster.state)
        return state

    def _info(self, is_over: bool) -> dict[str, Any]:
        """Each wanted key's mean over the agents that gave it. At the end also the others' names, for suggestions."""
        infos = [info for info in self._infos if info]
        joined: dict[str, Any] = {key: None for info in infos for key in info if key != MASK} if is_over else {}
        if not infos:
            return joined
        for key in self._info_keys:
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
        rng = getattr(self.layers[-1], "np_random", None)
        return rng if isinstance(rng, np.random.Generator) else np.random.default_rng(0)

    def get_state(self) -> dict[str, Any]:
        return {
            "env": self.saver.get_state(),
            "seen": self._latest_obs,
            "owed": self._pending_rewards,
            "acting": self._acting,
            **({"info_columns": self.info_columns} if self._columns else {}),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.saver.set_state(state["env"])
        self._latest_obs, self._pending_rewards, self._acting = state["seen"], state["owed"], list(state["acting"])
        self.info_columns = state.get("info_columns", {})


def joint_class(env: Any) -> type[JointEnv]:
    return SavingJointEnv if any(map(saves_itself, team_wrappers.layers(env))) else JointEnv
