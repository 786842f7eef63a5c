"""A native vector env as a worker's envs, under any autoreset mode."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from parmod.envs import shared_instances
from parmod.envs.builtin import atari_vector
from parmod.envs.group import DEFAULT_READING, EnvGroup, Reading, with_rows
from parmod.envs.masks import MASK, MASK_METHOD
from parmod.envs.restore.attributes import Attributes, Doubt
from parmod.envs.restore.redaction import concealed
from parmod.envs.restore.snapshots import Statistics, load_state, saves_itself
from parmod.envs.restore.tracked_env import extend_checksums
from parmod.envs.rewards import TaskRewards
from parmod.envs.validation import EnvReader
from parmod.envs.vector.infos import row_of
from parmod.envs.vector.reset_options import Choose, ResetOptions, require_single_resets
from parmod.envs.vector.sub_envs import SubEnvs
from parmod.envs.vector.surplus_steps import IS_REAL, Surplus, is_episode, unreported_end
from parmod.utils import nest, wrappers
from parmod.utils.archive import copy_plain, digest
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec

_INFO_KEYS = (MASK, "is_success", "success")
_MAX_LEAD = 1_000


def _autoreset_mode(env: Any, reader: EnvReader) -> AutoresetMode:
    """Prefers the env's attribute, since its metadata may be the class's, which every new env overwrites."""
    core = wrappers.core(env)
    declared = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
    mode = getattr(core, "autoreset_mode", declared) if env.metadata is core.metadata or not declared else declared
    if mode is None:
        reader.refuse(
            "does not say when it resets its envs",
            'give it metadata = {"autoreset_mode": MODE}, with "NextStep", "SameStep" or "Disabled".',
        )
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        raise EnvError(f"{reader.name} has the autoreset_mode {mode!r}, which is no AutoresetMode.") from None


class VectorEnvGroup(EnvGroup):
    """Sub-envs cannot be seeded one by one, so a restore replays every step since the first reset.

    `rebuild` builds the env again from a seed, if its factory takes one: EnvPool takes a seed nowhere else.
    """

    def __init__(
        self,
        spec: Spec,
        env: Any,
        stream: tuple,
        max_log: int = 0,
        info_keys: tuple = (),
        reading: Reading = DEFAULT_READING,
        rebuild: Callable[[int], Any] | None = None,
    ) -> None:
        super().__init__(spec, [], stream, max_log, info_keys, env.num_envs, reading)
        self._reading, self._rebuild = reading, rebuild
        self._attach(env)
        self._built_for = 0, 0  # the `_restart` and `_starts` that its seed came from
        self._start_statistics: tuple[list, list] = [], []
        self._surplus, self._reset_options = Surplus(self.count), ResetOptions(self.count)
        self._filler_info: dict[str, Any] = {}
        self._max_log = 0 if self._saves_itself else max_log
        self._starts = 0  # full resets so far
        self._is_running = False
        self._resetting = np.zeros(env.num_envs, bool)  # next-step mode: their next step only resets them
        self._lost_life = np.zeros(env.num_envs, bool)  # their episode has ended for the modules, but the game goes on
        self._actions: list[Nest] | None = None  # in pieces, each `[steps, envs, ...]`
        self._logged = 0
        self._checksums: list[int] = []

    def _attach(self, env: Any) -> None:
        self.env = env
        self.autoreset_mode = _autoreset_mode(env, self.reader)
        self._saves_itself = saves_itself(env)
        self._statistics = Statistics(wrappers.layers(env))
        self._attributes = Attributes(env, self._layers_of(env))
        self._sub_envs = SubEnvs(env)
        self._mask_methods = [wrappers.own_method(env, MASK_METHOD) or wrappers.method_of_each(env, MASK_METHOD)]
        self._calls_mask_method = self._takes_any_mask and any(self._mask_methods)
        self._sub_envs.watch_observations(self.reader.name, self._spec.obs)
        score_tap = atari_vector.score_tap_of(env)
        self._life_counter = score_tap if score_tap and score_tap.ends_at_lost_life and self._is_training else None
        if self._reading.returns == "task":
            self._task_rewards = TaskRewards(wrappers.sub_envs(env), env, score_tap)
            self._sub_envs.tap_remote_rewards()
            if atari_vector.lacks_score_tap(env):
                self.reader.warn(
                    "is read as ale-py gives it",
                    "its reward_clipping and episodic_life also apply to this job's returns.",
                )
        if self._sub_envs.is_opaque and re.search("Reward|Normalize", wrappers.core(env).call("__str__")[0]):
            advice = "returns and evaluation cannot see past them. A new job can, if its factory builds it."
            self.reader.refuse("has reward or normalising wrappers inside an AsyncVectorEnv", advice)

    def _build_for(self, start: int) -> None:
        if self._rebuild and self._built_for != (self._restart, start):
            self._built_for = self._restart, start
            shared_instances.release(self)
            self.env.close()
            self._attach(self._rebuild(self._seed("building", start)))

    def _adopt(self, attributes: list[dict[str, Any]]) -> None:
        self._build_for(0)
        outer, *inner = attributes
        by_sub_env = [inner[row % len(inner)] if inner else {} for row in range(self.count)]
        state = {"attributes": outer, "sub_env_attributes": by_sub_env}
        self._set_attributes(state, needs_reset=any(entry["latest"] for entry in inner))
        self._restore_attributes()

    def attributes(self) -> list[dict[str, Any]]:
        """The vector env's attributes, and then those of each sub-env."""
        return [self._attributes.get_state(), *self._sub_envs.call_each("get_attributes")]

    def start_again(self) -> None:
        """Drop the episodes under way. The next step begins new ones in all envs."""
        for row in range(self.count):
            self._info_totals.take(row)
        self._is_running, self.ended = False, np.ones(self.count, bool)

    def sits_out(self, *, was_cut: bool) -> bool:
        return was_cut  # a single sub-env cannot be reset

    @property
    def first_env(self) -> Any:
        return _FirstFrame(self.env)

    def reset_ended(self, choose_options: Choose) -> None:
        begins = self.ended & ~self._lost_life if self._life_counter and self._is_running else self.ended
        if self._is_running:
            is_due = self._resetting if self.autoreset_mode is AutoresetMode.NEXT_STEP else begins
            chosen = self._reset_options.choose(is_due.nonzero()[0].tolist(), choose_options)
            for row, options in chosen.items():
                self._reset_rows([row], options)
            if self.autoreset_mode is AutoresetMode.DISABLED:
                self._reset_rows(np.setdiff1d(self.ended.nonzero()[0], list(chosen)), None)
        else:
            self._attributes.note_start()
            self._sub_envs.call_each("note_start")
            self._start(choose_options)
        self.returns[begins] = self.lengths[begins] = 0

    def _reset_rows(self, rows: Any, options: dict[str, Any] | None) -> None:
        if options is not None:
            require_single_resets(self.env, self.autoreset_mode)
        if len(rows):
            is_reset = np.isin(np.arange(self.count), rows)
            obs, info = self._call("reset", options=(options or {}) | {"reset_mask": is_reset.copy()})
            self._observe(obs, info, is_reset)
            self._resetting = self._resetting & ~is_reset

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = getattr(self.env, method)(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            self.reader.blame(error, method)
        self.reader.check_fields([result], method)
        return result

    def _start(self, choose_options: Choose) -> None:
        """The first reset must be of all envs, so they all get the first one's options, and then each its own."""
        self._start_statistics = self._all_statistics()
        self._reset_options.start()
        if chosen := self._reset_options.choose(range(self.count), choose_options):
            require_single_resets(self.env, self.autoreset_mode)
        options = {"options": chosen[0]} if 0 in chosen else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")  # it got its seed when it was built
            obs, info = self._call("reset", seed=self._seed(self._starts), **options)
        self._starts, self._is_running, self._logged, self._checksums = self._starts + 1, True, 0, []
        self._actions, self._resetting = [] if self._max_log else None, np.zeros(self.count, bool)
        self._lost_life = np.zeros(self.count, bool)
        self._observe(obs, info, np.ones(self.count, bool))
        for row in range(1, self.count if chosen else 0):
            self._reset_rows([row], chosen.get(row))

    def _observe(self, obs: Any, info: dict[str, Any], rows: np.ndarray) -> None:
        first_obs = self.reader.batch_of_observations(obs)
        self.obs = nest.map_nest(lambda old, new: with_rows(old, rows, new[rows]), self.obs, first_obs)
        infos = self._with_masks(self._split(info))
        self._start_masks(rows, [infos[row] for row in np.flatnonzero(rows)])

    def step(self, action: Nest) -> dict[str, Any]:
        """Also returns the column IS_REAL, which is False where the step only reset its env."""
        sent = nest.map_nest(lambda space, rows: space.to_env(rows), self._spec.action, action)
        if not self._is_training:
            self.reader.check_choices(self.obs, ~self._resetting)
        self._task_rewards.before_step()
        obs, *outcomes, info = self._call("step", sent)
        self._reset_options.steps += 1
        is_real, next_obs = ~self._resetting, self.reader.batch_of_observations(obs)
        reward, terminated, truncated = self.reader.outcomes(*outcomes, count=self.count)
        terminated, truncated = terminated & is_real, truncated & is_real
        infos = self._with_masks(self._split(info))
        ended = terminated | truncated
        has_autoreset = self.autoreset_mode is AutoresetMode.SAME_STEP and ended.any()
        if "final_obs" in info and self.autoreset_mode is not AutoresetMode.SAME_STEP:
            detail = f"its autoreset_mode is {self.autoreset_mode.value}, but only SameStep has one."
            self.reader.refuse('gave a "final_obs"', detail)
        if has_autoreset:
            if "final_obs" not in info:
                raise EnvError(f'{self.reader.name} resets in the same step, but its info has no "final_obs".')
            final_obs = self.reader.observations([info["final_obs"][row] for row in np.flatnonzero(ended)])
            next_obs = nest.map_nest(lambda old, new: with_rows(old, ended, new), next_obs, final_obs)
            if "final_info" in info:
                final_infos = self._split(info["final_info"])
                infos = [final_infos[row] if ended[row] else infos[row] for row in range(self.count)]
        task_reward = self._sub_envs.unwrapped(self._task_rewards.unwrapped(reward))
        reward, task_reward = np.where(is_real, (reward, task_reward), 0)
        if self._life_counter:
            self._lost_life = self._life_counter.take_lost_lives() & is_real & ~ended
            terminated = terminated | self._lost_life
        if self._info_totals.reductions:
            self._info_totals.add(env_info if real else {} for env_info, real in zip(infos, is_real, strict=True))
            if ended.any():
                final_keys = info.get("final_info", ()) if has_autoreset else ()
                self._info_totals.check_spelling([*info, *final_keys])
        step = self._advance(next_obs, reward, task_reward, terminated, truncated, self._with_filler(infos, is_real))
        if has_autoreset:
            self._observe(obs, info, ended)
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            # The observation after a reset step is an episode's first, too.
            self._resetting, self.ended = ended, self.ended | ~is_real
        return step | {IS_REAL: is_real}

    def _finish(self, row: int, terminated: bool, success: bool | None) -> None:
        if self._lost_life[row]:
            self._finished.append(unreported_end(row))
        else:
            super()._finish(row, terminated, success)

    def take_finished(self) -> list[tuple]:
        return list(filter(is_episode, super().take_finished()))

    def time_limit(self) -> int:
        declared = getattr(wrappers.core(self.env), "max_episode_steps", None)  # as Gymnasium's native ones have it
        return max([declared if isinstance(declared, int) else 0, *self._sub_envs.call_each("time_limit")])

    def _split(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        keys = [key for key in (*_INFO_KEYS, *self.info_keys, *self._info_totals.outer_keys) if key in info]
        return [row_of(info, keys, row) for row in range(self.count)] if keys else [{}] * self.count

    def _with_filler(self, infos: list[dict[str, Any]], is_real: np.ndarray) -> list[dict[str, Any]]:
        """A reset's info lacks the info_keys. Its row will be dropped, so it borrows a real step's values."""
        if not self.info_keys:
            return infos
        if is_real.any():
            self._filler_info = {key: value for key, value in infos[is_real.argmax()].items() if key in self.info_keys}
        return [info if real else info | self._filler_info for info, real in zip(infos, is_real, strict=True)]

    def _with_masks(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        [method] = self._mask_methods
        if method is None or not self._calls_mask_method:
            return infos
        return [{MASK: mask} | info for mask, info in zip(method(), infos, strict=True)]

    def roll_out(
        self, step: Callable[[int], dict[str, Any]], length: int, steps: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """Steps until every env has `length` real steps. One that gets more keeps the rest for its next rollout."""
        counts = self._surplus.batcher.counts()
        while (time := int(counts.min())) < length:
            steps.append(step(time))
            counts += steps[-1][IS_REAL]
        batch = self._stacked(steps)
        self._log_steps(batch)
        is_real = batch[IS_REAL]
        self.times_in_batch = np.where(is_real, counts - is_real[::-1].cumsum(0)[::-1], -1)
        if counts.max() - length > _MAX_LEAD:
            advice = "their steps reach the modules late, and take RAM. Use same-step autoreset, or vector=false."
            self.reader.warn(f"has envs that are over {_MAX_LEAD:,} steps ahead of those that reset more often", advice)
        batch, self._finished = self._surplus.exchange(batch, self._finished, length)
        return batch

    def _log_steps(self, batch: dict[str, Any]) -> None:
        self._logged += len(batch["reward"])
        if self._logged > self._max_log:
            self._actions = None
            self._reset_options.drop_log()
        if self._actions is not None:
            self._actions.append(batch["action"])
            self._checksums = extend_checksums(self._checksums, [batch["next_obs"], batch["reward"]])

    def check(self, batch: dict[str, Any]) -> None:
        super().check(batch)
        if mistake := self._sub_envs.first_mistake():
            raise EnvError(mistake)

    def _options(self, row: int) -> Any:
        return self._reset_options.current[row]

    def statistics(self) -> list:
        """The vector env's statistics, and then those of its first sub-env, which stand for all of them."""
        outer, inner = self._all_statistics()
        return outer + (inner[0] if inner else [])

    def set_statistics(self, statistics: list, *, freeze: bool = False) -> None:
        left = self._statistics.set_statistics(statistics, freeze)
        self._sub_envs.set_statistics([left] * self.count, freeze=freeze)

    def _all_statistics(self) -> tuple[list, list]:
        return self._statistics.statistics(), self._sub_envs.statistics()

    def _set_all_statistics(self, statistics: list, by_sub_env: list | None) -> None:
        self.set_statistics(statistics)
        self._sub_envs.set_statistics(by_sub_env or [])

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"surplus": self._surplus.get_state(), "filler": self._filler_info}

    def set_state(self, state: dict[str, Any]) -> tuple[np.ndarray, list[str]]:
        cut, failures = super().set_state(state)
        self._surplus.set_state(state["surplus"])
        self._filler_info = state["filler"]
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
            "own": self._saved_state() if self._saves_itself and self._is_running else None,
            "attributes": self._attributes.get_state(),
            "sub_env_attributes": self._sub_envs.call_each("get_attributes"),
            "statistics": (self._start_statistics[0], self.statistics()),
            "sub_env_statistics": (self._start_statistics[1], self._sub_envs.statistics()),
            "built_for": self._built_for[1],
            "options": self._reset_options.get_state(),
        }

    def _saved_state(self) -> Any:
        return concealed(copy_plain(self.env.get_state()))

    def _restore_envs(self, state: Any) -> list[str | None]:
        start = state["built_for"]
        self._build_for(start)
        at_start, latest = zip(state["statistics"], state["sub_env_statistics"], strict=True)
        self._starts = state["starts"] - state["is_running"]
        self._set_attributes(state, needs_reset=self._starts > 0)
        self._set_all_statistics(*at_start)
        failure = self._resume_episodes(state) if state["is_running"] else None
        self._starts, self._resetting = state["starts"], state["resetting"].copy()
        self._reset_options.set_state(state["options"])
        self._is_running = state["is_running"] and failure is None
        if not self._is_running:
            self._build_for(self._starts)
            self._set_attributes(state, needs_reset=self._starts > 0)
            self._set_all_statistics(*latest)
        missed = self._restore_attributes()
        if self._is_running and state["own"] is not None and self._saves_itself and not missed:
            is_same = digest(self._saved_state()) == digest(concealed(state["own"]))
            missed = [] if is_same else ["what its get_state() returns"]
        doubt = Doubt(", ".join(dict.fromkeys(missed))) if missed else None
        return [failure or doubt] * self.count

    def _set_attributes(self, state: Any, *, needs_reset: bool) -> None:
        self._attributes.set_state(state["attributes"])
        self._sub_envs.call_each("set_attributes", state["sub_env_attributes"], needs_reset)

    def _restore_attributes(self) -> list[str]:
        return self._attributes.restore() + [name for names in self._sub_envs.call_each("restore") for name in names]

    def _resume_episodes(self, state: Any) -> str | None:
        """Loads the env's saved state, or replays its steps. Returns why that failed, if it did."""
        has_saved_state = state["own"] is not None and self._saves_itself
        if not has_saved_state and not (self._max_log and state["actions"] is not None):
            return "its actions were not kept (see replay_envs and max_replay_steps)"
        self._attributes.rewind()
        self._sub_envs.call_each("rewind")
        self._start(as_before := self._reset_options.as_chosen_in(state["options"]))
        if has_saved_state:
            return None if load_state(self.env, state["own"]) else "its get_state() held a secret that it now lacks"
        is_same = self._replay(state["actions"], as_before) == state["checksums"]
        return None if is_same else "repeating its steps gave other results"

    def _replay(self, actions: Nest, choose_options: Choose) -> list[int]:
        for time in range(len(nest.leaves(actions)[0])):
            if time and self.ended.any():
                self.reset_ended(choose_options)
            action = nest.map_nest(lambda column, time=time: column[time], actions)
            self._log_steps(self._stacked([self.step(action) | {"action": action}]))
        return self._checksums

    def close(self) -> None:
        super().close()
        self.env.close()


class _FirstFrame:
    """Renders a vector env's first sub-env."""

    def __init__(self, env: Any) -> None:
        self._env, self.metadata = env, env.metadata

    def render(self) -> Any:
        frames = self._env.render()
        return frames[0] if isinstance(frames, (tuple, list)) or np.ndim(frames) == 4 else frames
