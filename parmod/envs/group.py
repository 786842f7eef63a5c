"""A worker's envs, stepped as one batch."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parmod.envs import shared_instances
from parmod.envs.episode_info import InfoTotals
from parmod.envs.masks import LATE_MASK, LATE_MASK_ADVICE, MASK, MASK_METHOD, MaskReader, with_obs_masks
from parmod.envs.random_actions import uniform_actions
from parmod.envs.restore.attributes import Doubt, for_another_env
from parmod.envs.restore.tracked_env import TrackedEnv
from parmod.envs.rewards import TaskRewards
from parmod.envs.validation import EnvReader
from parmod.utils import wrappers
from parmod.utils.errors import UsageError, unknown
from parmod.utils.nest import Nest, concatenate, map_nest, stack
from parmod.utils.penalty import COSTS
from parmod.utils.seeding import derive_seed
from parmod.utils.spaces import Spec, action_splitter

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "mask", "next_mask")
_MASK_IGNORED = "this job began without obeying it. A new one does."
_ONE = np.ones((), np.int64)
_SAVED = ("obs", "mask", "ended", "returns", "lengths")


class Reading(NamedTuple):
    """The env's name for messages, the job's settings that say how to read it, and what its steps are for."""

    name: str = "The env"
    action_masks: str = "auto"
    returns: str = "task"
    log_info: Mapping[str, str] = {}
    is_strict: bool = True
    use: str = "training"  # or "evaluation", or "recording"
    cost_keys: tuple[str, ...] = ()  # those of log_info whose values at each step make a column


DEFAULT_READING = Reading()


def with_rows(array: np.ndarray, rows: Any, values: np.ndarray) -> np.ndarray:
    array = array.copy()  # the original is already part of a step
    array[rows] = values
    return array


def attributes_in(state: dict[str, Any]) -> list[dict[str, Any]]:
    """What `attributes()` gave when a group of any kind had this state."""
    envs = state["envs"]
    if isinstance(envs, dict):
        return [envs["attributes"], *envs["sub_env_attributes"]]
    return [env["attributes"] for env in envs]


class EnvGroup:
    """An env is reset at the start of its next step. So at a checkpoint each has an episode that a replay can check."""

    # Where steps do not go straight into the batch: for each of the last rollout's, its row there, or -1 for none.
    # One beyond the batch's end is in a later batch.
    times_in_batch: np.ndarray | None = None

    def __init__(
        self,
        spec: Spec,
        envs: list[Any],
        stream: tuple,
        max_log: int = 0,
        info_keys: tuple = (),
        count: int = 0,
        reading: Reading = DEFAULT_READING,
    ) -> None:
        self.count = count or len(envs)
        self._spec = spec
        self._stream = stream
        self._restart = 0  # the job's steps when its envs were last replaced, so that new ones get new seeds
        self.first_row = 0  # offsets the seeds, where this group plays one part of a larger one
        self.info_keys, self._cost_keys = info_keys, reading.cost_keys
        self.reader = EnvReader(reading.name, spec.obs, is_strict=reading.is_strict)
        self._masks = MaskReader(self.reader, spec.action)
        self._info_totals = InfoTotals(reading.log_info, self.count, self.reader)
        self._takes_any_mask = reading.action_masks == "auto"
        self._mask_methods = [wrappers.own_method(env, MASK_METHOD) for env in envs]
        self._calls_mask_method = self._takes_any_mask and any(self._mask_methods)
        self._has_stepped = False
        self._is_training = reading.use == "training"
        self._may_mask_late = reading.use == "evaluation" and reading.is_strict and self._takes_any_mask
        self._last_infos: Any = [{}] * self.count
        self._task_rewards = TaskRewards(envs if reading.returns == "task" else [])
        self.envs = [TrackedEnv(env, spec, max_log, self.reader, self._layers_of(env)) for env in envs]
        self._split_actions = action_splitter(spec.action)
        self._steppers = [env.step for env in envs]
        self.obs: Nest = spec.zero_obs(self.count)
        self.mask: Any = None
        self.ended = np.ones(self.count, bool)
        self.returns = np.zeros(self.count)
        self.lengths = np.zeros(self.count, np.int64)
        self._finished: list[tuple] = []

    def _layers_of(self, env: Any) -> list[Any]:
        return list(wrappers.layers(env))

    def begin_anew(self, env_steps: int, attributes: list[dict[str, Any]]) -> None:
        """Makes these envs the successors of a job's earlier ones, whose `attributes` they take over in turn."""
        statistics, self._restart = self.statistics(), env_steps
        self._adopt(list(map(for_another_env, attributes)) or [for_another_env({})])
        self.set_statistics(statistics)

    def _adopt(self, attributes: list[dict[str, Any]]) -> None:
        for tracked, state in zip(self.envs, itertools.cycle(attributes)):
            tracked.adopt(state)

    def attributes(self) -> list[dict[str, Any]]:
        return [tracked.attributes.get_state() for tracked in self.envs]

    def _seed(self, *path: int | str) -> int:
        return derive_seed(*self._stream, *(("anew", self._restart) if self._restart else ()), *path)

    def reset_ended(self, choose_options: Callable[[int], Any]) -> None:
        rows = np.flatnonzero(self.ended).tolist()
        seeds = [self._seed(self.first_row + row, self.envs[row].episodes) for row in rows]
        starts = [self.envs[row].reset(seed, choose_options(row)) for row, seed in zip(rows, seeds, strict=True)]
        first_obs = concatenate([obs for obs, _ in starts])
        self.obs = map_nest(lambda old, new: with_rows(old, rows, new), self.obs, first_obs)
        infos = [info for _, info in starts]
        self._start_masks(rows, list(map(self._with_method_mask, rows, infos)) if self._calls_mask_method else infos)
        self.returns[rows] = self.lengths[rows] = 0

    def _with_method_mask(self, row: int, info: Any) -> Any:
        """The info, with the result of the env's action_masks() unless it has a mask already."""
        method = self._mask_methods[row]
        return info if method is None or info.get(MASK) is not None else {**info, MASK: method()}

    def _start_masks(self, rows: Any, infos: Any) -> None:
        if self._spec._has_mask_in_obs:
            infos = with_obs_masks(infos, map_nest(lambda masks: masks[rows], self.obs[MASK]))
        if self._uses_masks(infos):
            masks = self._masks.read(infos, self.mask)
            known = np.ones((self.count, masks.shape[1]), bool) if self.mask is None else self.mask
            self.mask = with_rows(known, rows, masks)

    def _uses_masks(self, infos: Any, *, may_begin: bool = True) -> bool:
        """Whether steps have mask columns. A batch cannot gain a column, so in training the first step decides."""
        if self.mask is not None:
            return True
        for info in filter(None, infos):
            if MASK in info and info[MASK] is not None:
                if self._may_mask_late or (may_begin and not self._has_stepped):
                    return True
                if not self._takes_any_mask:
                    self.reader.warn("gives an action mask that is not used", _MASK_IGNORED)
                elif not self._masks.read([info], None).all():
                    self.reader.refuse(LATE_MASK, LATE_MASK_ADVICE)
        return False

    def step(self, action: Nest) -> dict[str, Any]:
        """Returns this step's columns, each `[envs, ...]`."""
        actions = self._split_actions(action)
        if len(actions) != self.count:
            raise UsageError(f"act() returned {len(actions)} actions for {self.count} observations.")
        if not self._is_training:
            self.reader.check_choices(self.obs)
        self._task_rewards.before_step()
        try:
            results = [step(env_action) for step, env_action in zip(self._steppers, actions)]  # noqa: B905
        except (Exception, SystemExit) as error:
            self.reader.blame(error, "step")
        next_obs, reward, terminated, truncated, infos = self.reader.steps(results)
        if self._calls_mask_method:
            infos = tuple(map(self._with_method_mask_after_step, range(self.count), infos, terminated, truncated))
        if self._info_totals.reductions:
            self._info_totals.add(infos)
        return self._advance(next_obs, reward, self._task_rewards.unwrapped(reward), terminated, truncated, infos)

    def _with_method_mask_after_step(self, row: int, info: Any, terminated: bool, truncated: bool) -> Any:
        if not (terminated or truncated):
            return self._with_method_mask(row, info)
        with contextlib.suppress(Exception):  # sb3-contrib never asks after an episode's end, so it may not work there
            return info if terminated else self._with_method_mask(row, info)
        return info

    def _advance(
        self, next_obs: Nest, reward: np.ndarray, task_reward: np.ndarray, terminated: Any, truncated: Any, infos: Any
    ) -> dict[str, Any]:
        """Moves the group's state on by one step, and returns that step's columns."""
        step = {
            "obs": self.obs,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        has_ended = 1 in terminated.tobytes() or 1 in truncated.tobytes()  # many times faster than any()
        self.obs = next_obs
        self.ended = terminated | truncated if has_ended else terminated.copy()
        self.returns = self.returns + task_reward  # for a few envs, faster than in place
        self.lengths = self.lengths + _ONE
        self._last_infos = infos
        if self._spec._has_mask_in_obs:
            infos = with_obs_masks(infos, next_obs[MASK])
        if self._uses_masks(infos, may_begin=self._takes_any_mask):
            masks = self._masks.read(infos, self.mask)
            if self.mask is None and not self._has_stepped:
                self.reader.warn("gives an action mask in step() but not in reset()", "first actions are not masked.")
            step["mask"] = np.ones_like(masks) if self.mask is None else self.mask
            step["next_mask"] = self.mask = masks
        self._has_stepped = True
        for key in self.info_keys:
            if lacking := [info for info in infos if key not in info]:
                raise UsageError(unknown(f"entry in {self.reader.name}'s step info:", key, map(str, lacking[0])))
            step[key] = np.array([info[key] for info in infos])
        if self._cost_keys:
            step[COSTS] = self._info_totals.values(infos, self._cost_keys)
        if has_ended:
            for row in self.ended.nonzero()[0].tolist():
                self._info_totals.check_spelling(infos[row])
                self._finish(row, bool(terminated[row]), self.reader.success(infos[row]))
        return step

    def _finish(self, row: int, terminated: bool, success: bool | None) -> None:
        totals = float(self.returns[row]), int(self.lengths[row])
        self._finished.append((row, *totals, terminated, success, self._options(row), self._info_totals.take(row)))

    def _options(self, row: int) -> Any:
        return self.envs[row].options

    def cut(self, rows: np.ndarray) -> list[int]:
        """End the episodes of the envs marked True, and report them as truncated. Returns those that were under way."""
        running = np.flatnonzero(rows & ~self.ended).tolist()
        for row in running:
            self._finish(row, False, self.reader.success(self._last_infos[row]))
        self.ended = self.ended | rows
        return running

    def random_actions(self, rng: np.random.Generator) -> Nest:
        return uniform_actions(self._spec.action, rng, self.count, self.mask)

    def sits_out(self, *, was_cut: bool) -> bool:
        """Whether, in an evaluation, an env whose episode has ended must wait for `start_again`."""
        return False

    def start_again(self) -> None:
        """In an evaluation, lets the envs that sit out begin new episodes."""

    @property
    def first_env(self) -> Any:
        """What a video shows."""
        return self.envs[0].env

    def time_limit(self) -> int:
        """The longest of its envs' TimeLimits, or 0."""
        return max(wrappers.time_limit(tracked.env) for tracked in self.envs)

    def take_finished(self) -> list[tuple]:
        """The episodes that ended since the last call, as tuples for `split_episode`."""
        finished, self._finished = self._finished, []
        return finished

    def roll_out(
        self, step: Callable[[int], dict[str, Any]], length: int, steps: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """Call `step(time)` for a rollout, and return its batch. `steps` shows a caller how far a failed one got."""
        for time in range(length):
            steps.append(step(time))
        batch = self._stacked(steps)
        for row, env in enumerate(self.envs):
            env.record(batch, row, int(self.lengths[row]))
        return batch

    def _stacked(self, steps: list[dict[str, Any]]) -> dict[str, Any]:
        batch = stack(steps)
        return batch | {"reward": batch["reward"].astype(np.float32)}

    def check(self, batch: dict[str, Any]) -> None:
        """Runs once a rollout the checks that would be too slow at each step."""
        self.reader.check_bounds(batch)
        if "mask" in batch:
            self._masks.check_obeyed(batch)
        elif any(self._mask_methods):
            self.reader.warn("has action_masks(), which is not used", _MASK_IGNORED)
        elif isinstance(batch["obs"], dict) and MASK in batch["obs"] and not self.reader.is_strict:
            self.reader.warn("has an action_mask in its observation", _MASK_IGNORED)

    def statistics(self) -> list:
        return self.envs[0].snapshots.statistics()

    def set_statistics(self, statistics: list, *, freeze: bool = False) -> None:
        for tracked in self.envs:
            tracked.snapshots.set_statistics(statistics, freeze)

    def get_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED} | {"restart": self._restart}
        return state | {"finished": self._finished, "envs": self._env_states(), "info": self._info_totals.get_state()}

    def _env_states(self) -> Any:
        return [env.get_state() for env in self.envs]

    def set_state(self, state: dict[str, Any]) -> tuple[np.ndarray, list[str]]:
        """Returns which episodes had to be cut, and the reasons that any envs could not be restored."""
        self._restart = state["restart"]
        failures = self._restore_envs(state["envs"])
        for name in _SAVED:
            setattr(self, name, map_nest(lambda array: None if array is None else array.copy(), state[name]))
        self._finished = list(state["finished"])
        self._info_totals.set_state(state["info"], self.ended)
        self._has_stepped = bool(self.lengths.any()) or not self.ended.all()
        cut = np.array([not (failure is None or isinstance(failure, Doubt)) for failure in failures]) & ~self.ended
        for row in np.flatnonzero(cut).tolist():
            self._info_totals.take(row)  # a cut episode is not reported
        self.ended = self.ended | cut
        return cut, [failure for failure in failures if failure]

    def _restore_envs(self, states: Any) -> list[str | None]:
        return [env.set_state(state) for env, state in zip(self.envs, states, strict=True)]

    def close(self) -> None:
        shared_instances.release(self)
        for tracked in self.envs:
            tracked.snapshots.thaw()
            tracked.env.close()
