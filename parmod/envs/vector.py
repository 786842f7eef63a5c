"""A native vector env as a worker's envs, under any autoreset mode."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from parmod.envs.attributes import Attributes, Doubt
from parmod.envs.group import USUAL, EnvGroup, Reading, with_rows
from parmod.envs.masks import MASK, MASK_METHOD
from parmod.envs.rewards import TaskRewards
from parmod.envs.snapshots import VectorStatistics, saves_itself
from parmod.envs.surplus import IS_REAL, Surplus
from parmod.envs.tracked import extend_checksums
from parmod.utils import nest, wrappers
from parmod.utils.archive import copy_plain, digest
from parmod.utils.errors import EnvError, UsageError
from parmod.utils.nest import Nest
from parmod.utils.seeding import derive_seed
from parmod.utils.spaces import Spec

_INFO_KEYS = (MASK, "is_success", "success")
_LONG_QUEUE = 1_000


class VectorEnvGroup(EnvGroup):
    """Its envs cannot be seeded one by one, so a restore repeats every step since the first reset."""

    def __init__(
        self, spec: Spec, env: Any, stream: tuple, max_log: int = 0, info_keys: tuple = (), reading: Reading = USUAL
    ) -> None:
        super().__init__(spec, [], stream, max_log, info_keys, env.num_envs, reading)
        self.env = env
        self.autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._saves_itself = saves_itself(env)
        self._statistics = VectorStatistics(env)
        self._start_statistics: list = []
        self._attributes = Attributes(env)
        self._surplus = Surplus()
        self._filler: dict[str, Any] = {}
        self._mask_methods = [wrappers.own_method(env, MASK_METHOD) or wrappers.method_of_each(env, MASK_METHOD)]
        self._asks_for_masks = self._takes_any_mask and any(self._mask_methods)
        if reading.returns == "task":
            self._task_rewards = TaskRewards(wrappers.sub_envs(env), env)
        inner = wrappers.core(env)
        if isinstance(inner, AsyncVectorEnv) and re.search("Reward|Normalize", inner.call("__str__")[0]):
            advice = "returns and evaluation cannot see past them. Put the vector wrappers around it instead."
            self.reader.warn("has reward or normalising wrappers inside an AsyncVectorEnv", advice)
        self._max_log = 0 if self._saves_itself else max_log
        self._starts = 0
        self._is_running = False
        self._resetting = np.zeros(env.num_envs, bool)  # next-step mode: their next step only resets them
        self._actions: list[Nest] | None = None  # in pieces, each `[steps, envs, ...]`
        self._logged = 0
        self._checksums: list[int] = []

    def reset_ended(self, choose_options: Callable[[int], Any]) -> None:
        if not self._is_running:
            if choose_options(0) is not None:
                raise UsageError("A vector env resets by itself, so reset_options cannot reach it. Set vector=false.")
            self._start()
        elif self.autoreset_mode is AutoresetMode.DISABLED:
            obs, info = self._call("reset", options={"reset_mask": self.ended.copy()})
            self._observe(obs, info, self.ended)
        self.returns[self.ended] = self.lengths[self.ended] = 0

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = getattr(self.env, method)(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            self.reader.blame(error, method)
        self.reader.check_fields([result], method)
        return result

    def _start(self) -> None:
        self._start_statistics = self.statistics()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")  # it got its seed when it was built
            obs, info = self._call("reset", seed=derive_seed(*self._stream, self._starts))
        self._starts, self._is_running, self._logged, self._checksums = self._starts + 1, True, 0, []
        self._actions, self._resetting = [] if self._max_log else None, np.zeros(self.count, bool)
        self._observe(obs, info, np.ones(self.count, bool))

    def _observe(self, obs: Any, info: dict[str, Any], rows: np.ndarray) -> None:
        first_obs = self.reader.batch_of_observations(obs)
        self.obs = nest.map_nest(lambda old, new: with_rows(old, rows, new[rows]), self.obs, first_obs)
        infos = self._with_masks(self._split(info))
        self._start_masks(rows, [infos[row] for row in np.flatnonzero(rows)])

    def step(self, action: Nest) -> dict[str, Any]:
        """An extra column is False where the step only reset its env."""
        sent = nest.map_nest(lambda space, rows: space.to_env(rows), self._spec.action, action)
        self._task_rewards.before_step()
        obs, *outcomes, info = self._call("step", sent)
        is_real, next_obs = ~self._resetting, self.reader.batch_of_observations(obs)
        reward, terminated, truncated = self.reader.outcomes(*outcomes, count=self.count)
        terminated, truncated, infos = terminated & is_real, truncated & is_real, self._with_masks(self._split(info))
        ended = terminated | truncated
        has_restarted = self.autoreset_mode is AutoresetMode.SAME_STEP and ended.any()
        if has_restarted:
            if "final_obs" not in info:
                raise EnvError(f'{self.reader.name} resets in the same step, but its info has no "final_obs".')
            finals = self.reader.observations([info["final_obs"][row] for row in np.flatnonzero(ended)])
            next_obs = nest.map_nest(lambda old, new: with_rows(old, ended, new), next_obs, finals)
            last_infos = self._split(info["final_info"]) if "final_info" in info else infos
            infos = [last if is_over else own for own, last, is_over in zip(infos, last_infos, ended, strict=True)]
        reward, task_reward = np.where(is_real, (reward, self._task_rewards.beneath(reward)), 0)
        if self._info_totals.reductions:
            self._info_totals.add(own if real else {} for own, real in zip(infos, is_real, strict=True))
            if ended.any():
                self._info_totals.check_spelling(
                    [*info, *(info["final_info"] if has_restarted and "final_info" in info else ())]
                )
        step = self._advance(next_obs, reward, task_reward, terminated, truncated, self._filled(infos, is_real))
        if has_restarted:
            self._observe(obs, info, ended)
        if (
            self.autoreset_mode is AutoresetMode.NEXT_STEP
        ):  # the observation after a reset step is an episode's first, too
            self._resetting, self.ended = ended, ended | ~is_real
        return step | {IS_REAL: is_real}

    def _split(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        keys = [key for key in (*_INFO_KEYS, *self.info_keys, *self._info_totals.outer_keys) if key in info]
        return [_row_of(info, keys, row) for row in range(self.count)] if keys else [{}] * self.count

    def _filled(self, infos: list[dict[str, Any]], is_real: np.ndarray) -> list[dict[str, Any]]:
        """A reset's info lacks the info_keys. Its row will be dropped, so it may borrow any real step's values."""
        if not self.info_keys:
            return infos
        if is_real.any():
            self._filler = {key: value for key, value in infos[is_real.argmax()].items() if key in self.info_keys}
        return [info if real else info | self._filler for info, real in zip(infos, is_real, strict=True)]

    def _with_masks(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        [method] = self._mask_methods
        if method is None or not self._asks_for_masks:
            return infos
        return [{MASK: mask} | info for mask, info in zip(method(), infos, strict=True)]

    def roll_out(
        self, step: Callable[[int], dict[str, Any]], length: int, steps: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """Steps until every env has `length` real steps. One that gets more keeps the rest for its next rollout."""
        counts = self._surplus.counts(self.count)
        while (time := int(counts.min())) < length:
            steps.append(step(time))
            counts += steps[-1][IS_REAL]
        batch = self._stacked(steps)
        self._record_all(batch)
        if counts.max() - length > _LONG_QUEUE:
            advice = "their steps reach the modules late, and take memory. Use same-step autoreset, or vector=false."
            self.reader.warn(
                f"has envs that are over {_LONG_QUEUE:,} steps ahead of those that reset more often", advice
            )
        batch, self._finished = self._surplus.exchange(batch, self._finished, length)
        return batch

    def _record_all(self, batch: dict[str, Any]) -> None:
        self._logged += len(batch["reward"])
        if self._logged > self._max_log:
            self._actions = None
        if self._actions is not None:
            self._actions.append(batch["action"])
            self._checksums = extend_checksums(self._checksums, [batch["next_obs"], batch["reward"]])

    def _options(self, row: int) -> Any:
        return None

    def statistics(self) -> list:
        return self._statistics.statistics()

    def set_statistics(self, statistics: list, *, freeze: bool = False) -> None:
        self._statistics.set_statistics(statistics, freeze=freeze)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"surplus": self._surplus.get_state(), "filler": self._filler}

    def set_state(self, state: dict[str, Any]) -> tuple[np.ndarray, list[str]]:
        cut, failures = super().set_state(state)
        self._surplus, self._filler = Surplus(**state.get("surplus", {})), state.get("filler", self._filler)
        cut, self._finished = self._surplus.cut(cut, self._finished)
        return cut, failures

    def _env_states(self) -> Any:
        if self._actions:
            self._actions = [nest.concatenate(self._actions)]
        return {
            "starts": self._starts,
            "is_running": self._is_running,
            "resetting": self._resetting,
            "actions": self._actions[0] if self._actions else None,
            "checksums": self._checksums,
            "own": copy_plain(self.env.get_state()) if self._saves_itself and self._is_running else None,
            "attributes": self._attributes.checksums() if self._saves_itself else {},
            "statistics": (self._start_statistics, self.statistics()),
        }

    def _restore_envs(self, state: Any) -> list[str | None]:
        failure, doubt, self._starts = None, None, state["starts"] - state["is_running"]
        at_start, latest = state.get("statistics", ([], []))
        self.set_statistics(at_start)
        if state["is_running"] and state["own"] is not None and self._saves_itself:
            self._start()
            self.env.set_state(copy_plain(state["own"]))
            missed = self._attributes.differing(state.get("attributes", {}))
            if missed or digest(copy_plain(self.env.get_state())) != digest(state["own"]):
                doubt = Doubt(", ".join(missed) or "what its get_state() returns")
        elif state["is_running"] and not (self._max_log and state["actions"] is not None):
            failure = "its actions were not kept (see replay_envs and max_replay_steps)"
        elif state["is_running"] and self._replay(state["actions"]) != state["checksums"]:
            failure = "repeating its steps gave other results"
        self._starts, self._resetting = state["starts"], state["resetting"].copy()
        self._is_running = state["is_running"] and failure is None
        if not self._is_running:
            self.set_statistics(latest)
        return [failure or doubt] * self.count

    def _replay(self, actions: Nest) -> list[int]:
        for time in range(len(nest.leaves(actions)[0])):
            if self.ended.any():
                self.reset_ended(lambda _: None)
            action = nest.map_nest(lambda column, time=time: column[time], actions)
            self._record_all(self._stacked([self.step(action) | {"action": action}]))
        return self._checksums

    def close(self) -> None:
        super().close()
        self.env.close()


def _row_of(info: dict[str, Any], keys: Any, row: int) -> dict[str, Any]:
    """Gymnasium marks the envs that gave KEY under _KEY, and nests dicts."""
    given = [key for key in keys if f"_{key}" not in info or info[f"_{key}"][row]]
    return {key: _entry_of(info[key], row) for key in given}


def _entry_of(column: Any, row: int) -> Any:
    if isinstance(column, dict):
        marks = {f"_{key}" for key in column}
        return _row_of(column, [key for key in column if key not in marks], row)
    return column if column is None or np.isscalar(column) else column[row]
