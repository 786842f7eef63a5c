"""A TensorEnv as a worker's envs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from parmod.envs.episode_info import look_up
from parmod.envs.group import DEFAULT_READING, EnvGroup, Reading
from parmod.envs.tensor.dynamics import Dynamics, draw_seeds
from parmod.envs.tensor.probes import refuse_mistakes
from parmod.envs.tensor.traced import TracedEnv
from parmod.envs.tensor_env import TensorEnv
from parmod.utils.errors import EnvError, UsageError, unknown
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.penalty import COSTS
from parmod.utils.spaces import Spec

_SUCCESS = ("is_success", "success")


def dynamics_for(env: TensorEnv, count: int, info_keys: tuple = (), reading: Reading = DEFAULT_READING) -> Dynamics:
    """Traced and checked, with the entries of the info that a job reads."""
    traced = TracedEnv(env, count)
    for key in info_keys:
        if key not in traced.info:
            raise UsageError(unknown(f"entry in {reading.name}'s step info:", key, map(str, traced.info)))
    for key in reading.log_info:
        value = look_up(traced.info, key)
        if value is not None and (isinstance(value, dict) or value.shape.num_elements() != count):
            raise EnvError(f"log_info needs one number for each env, but {reading.name}'s {key!r} has more.")
    refuse_mistakes(traced)
    return Dynamics(traced, (*info_keys, *reading.log_info, *_SUCCESS))


class TensorEnvGroup(EnvGroup):
    """Its whole state is a few arrays, so a restore is exact at any step. It takes single steps or whole rollouts."""

    def __init__(
        self, spec: Spec, dynamics: Dynamics, stream: tuple, info_keys: tuple = (), reading: Reading = DEFAULT_READING
    ) -> None:
        super().__init__(spec, [], stream, 0, info_keys, dynamics.traced.count, reading)
        self.dynamics, self._traced = dynamics, dynamics.traced
        self._state = self._traced.zero_state()
        self._starts = 0
        self._rng = self._new_rng()

    def _new_rng(self) -> np.random.Generator:
        return np.random.default_rng(self._seed(self._starts))

    def _adopt(self, attributes: list[dict[str, Any]]) -> None:
        self._rng = self._new_rng()

    def start_again(self) -> None:
        """Drop the episodes under way. The seeds of the next do not depend on how long those have taken."""
        for row in range(self.count):
            self._info_totals.take(row)
        self._starts, self.ended = self._starts + 1, np.ones(self.count, bool)
        self._rng = self._new_rng()

    def sits_out(self, *, was_cut: bool) -> bool:
        return True

    def reset_ended(self, choose_options: Callable[[int], Any]) -> None:
        if any(choose_options(row) is not None for row in np.flatnonzero(self.ended).tolist()):
            raise UsageError(f"{self.reader.name} is a TensorEnv, whose reset takes nothing from reset_options.")
        seed = self._peek_seeds()[0]
        self._state, seen = self.dynamics.restart(self._state, self.ended, seed)
        self.obs, self.mask = self._ordered(seen["obs"]), seen.get("mask")
        self.returns[self.ended] = self.lengths[self.ended] = 0

    def _peek_seeds(self) -> np.ndarray:
        """A step has two seeds, for `reset` and for `step`, whether or not an episode begins in it."""
        state = self._rng.bit_generator.state
        seeds = draw_seeds(self._rng, 2)
        self._rng.bit_generator.state = state
        return seeds

    def step(self, action: Nest) -> dict[str, Any]:
        action = map_nest(lambda _, part: np.asarray(part), self._spec.action, action)
        self.check_actions(action)
        if (rows := len(leaves(action)[0])) != self.count:
            raise UsageError(f"act() returned {rows} actions for {self.count} observations.")
        if not self._is_training:
            self.reader.check_choices(self.obs)
        seen = {"obs": self.obs} | ({} if self.mask is None else {"mask": self.mask})
        self._state, outcome = self.dynamics.step(self._state, self.lengths, action, draw_seeds(self._rng, 2)[1])
        steps = self._take(map_nest(lambda column: column[None], seen | outcome))
        return map_nest(lambda column: column[0], steps)

    def check_actions(self, actions: Nest) -> None:
        """Raises what any env's actions would, for rows of them."""
        map_nest(lambda space, rows: space.to_env(rows), self._spec.action, actions)

    def unroll(self, call: Callable[..., tuple[dict, dict]], carry: Nest, inputs: Nest, length: int) -> tuple:
        """Runs `call`, a compiled `Dynamics.unroll`. Returns the policy's columns, the envs', and the last carry."""
        seen = {"obs": self.obs}
        if self._traced.has_masks:
            seen["mask"] = self._traced.full_mask() if self.mask is None else self.mask
        start = {"state": self._state, "seen": seen, "ended": self.ended, "lengths": self.lengths, "carry": carry}
        end, steps = call(start, inputs, draw_seeds(self._rng, length, 2))
        self._state = end["state"]
        self.returns[self.ended] = self.lengths[self.ended] = 0
        return steps["policy"], self._take(steps["env"]), end["carry"]

    def _ordered(self, obs: Nest) -> Nest:
        """TensorFlow sorts a dict's keys, which a space need not."""
        return map_nest(lambda _, column: column, self._spec.obs, obs)

    def _take(self, steps: dict[str, Any]) -> dict[str, Any]:
        """Accounts for `[time, envs]` steps, and returns their columns."""
        self._traced.refuse_changed_values()
        info, ended = steps.pop("info"), steps["terminated"] | steps["truncated"]
        steps |= {name: self._ordered(steps[name]) for name in ("obs", "next_obs")}
        steps["reward"] = steps["reward"].astype(np.float64)
        self._add_to_episodes(steps["reward"], steps["terminated"], ended, info)
        self.obs, self.ended = map_nest(lambda column: column[-1], steps["next_obs"]), ended[-1].copy()
        self.mask = steps["next_mask"][-1] if "next_mask" in steps else None
        if any(key in info for key in _SUCCESS):
            self._last_infos = [_success_at(info, -1, row) for row in range(self.count)]
        if self._cost_keys:
            values = [info.get(key, np.full(ended.shape, np.nan)).reshape(ended.shape) for key in self._cost_keys]
            steps[COSTS] = np.stack(values, -1, dtype=np.float64)
        return steps | {key: info[key] for key in self.info_keys}

    def _add_to_episodes(self, reward: np.ndarray, terminated: np.ndarray, ended: np.ndarray, info: dict) -> None:
        """Sums up each run of steps that one episode has among these, in the order of their ends."""
        is_last = ended.copy()
        is_last[-1] = True
        stops = np.flatnonzero(is_last.T) + 1  # in the steps of one env after another
        starts = np.concatenate([[0], stops[:-1]])
        rows, times = np.divmod(stops - 1, len(ended))
        rewards, lengths = np.add.reduceat(reward.T.ravel(), starts), stops - starts
        logged = {key: info[key].reshape(ended.shape).T.ravel() for key in self._info_totals.reductions if key in info}
        add_info = self._info_totals.adder_of_runs(logged, starts)
        for run in np.argsort(times, kind="stable").tolist():
            row, time = int(rows[run]), times[run]
            self.returns[row] += rewards[run]
            self.lengths[row] += lengths[run]
            add_info(run, row)
            if ended[time, row]:
                self._info_totals.check_spelling(self._traced.info)
                self._finish(row, bool(terminated[time, row]), self.reader.success(_success_at(info, time, row)))
                if time < len(ended) - 1:
                    self.returns[row] = self.lengths[row] = 0

    def _options(self, row: int) -> Any:
        return None

    @property
    def first_env(self) -> Any:
        return SimpleNamespace(render=lambda: self._traced.render(self._state), metadata=self._traced.env.metadata)

    def time_limit(self) -> int:
        return self._traced.env.max_episode_steps or 0

    def statistics(self) -> list:
        return []

    def _env_states(self) -> Any:
        state = dict(zip(self._traced.layout, self._state, strict=True))
        saved = {"state": state, "constants": dict(self._traced.constants), "rng": self._rng.bit_generator.state}
        return saved | {"attributes": {}, "sub_env_attributes": []}

    def _restore_envs(self, states: Any) -> list[str | None]:
        saved = states.get("state", {}) if isinstance(states, dict) else {}
        empty = dict(zip(self._traced.layout, self._traced.zero_state(), strict=True))
        is_laid_out_alike = _layout(saved) == _layout(empty)
        if not is_laid_out_alike or states["constants"] != self._traced.constants:
            self._rng = np.random.default_rng(self._seed("changed", self._starts))
            reason = "it has other constants" if is_laid_out_alike else "its state is laid out otherwise"
            return [f"{reason} than before"] * self.count
        self._state, self._rng.bit_generator.state = list(saved.values()), states["rng"]
        return [None] * self.count


def _success_at(info: dict[str, Any], time: int, row: int) -> dict[str, Any]:
    return {key: map_nest(lambda column: column[time, row], info[key]) for key in _SUCCESS if key in info}


def _layout(state: dict[str, np.ndarray]) -> list[tuple]:
    return [(path, leaf.shape, leaf.dtype) for path, leaf in state.items()]
