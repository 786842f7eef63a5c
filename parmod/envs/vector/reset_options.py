"""The options with which the sub-envs of a vector env are reset, one at a time."""

from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from parmod.utils import wrappers
from parmod.utils.archive import copy_plain
from parmod.utils.errors import UsageError

Choose = Callable[[int], Any]


def require_single_resets(env: Any, mode: AutoresetMode) -> None:
    for layer in wrappers.layers(env):
        if isinstance(layer, (NormalizeObservation, NormalizeReward)):
            raise UsageError(
                f"reset_options resets one sub-env at a time, which the vector {type(layer).__name__} cannot do. "
                "Leave it out, as the built-in agents normalise by themselves, or wrap each sub-env instead."
            )
    if mode is not AutoresetMode.DISABLED and not isinstance(wrappers.core(env), (SyncVectorEnv, AsyncVectorEnv)):
        raise UsageError(
            "This vector env resets by itself and takes no reset_mask, so reset_options cannot reach it. Build it "
            "with the autoreset mode Disabled, or set vector=false."
        )


class ResetOptions:
    """`current` has those of each episode under way. All since the last full reset are logged, for a replay."""

    def __init__(self, envs: int) -> None:
        self.current: list[Any] = [None] * envs
        self.steps = 0  # of the vector env, since that reset
        self._log: dict[tuple[int, int], Any] = {}  # by step and row

    def start(self) -> None:
        self.steps, self._log = 0, {}

    def choose(self, rows: Iterable[int], choose: Choose) -> dict[int, Any]:
        """The options of those of `rows` that get any."""
        chosen = {}
        for row in rows:
            self.current[row] = None
            if (options := choose(row)) is not None:
                chosen[row] = options
                self.current[row] = self._log[self.steps, row] = copy_plain(options, "The options for reset")
        return chosen

    def drop_log(self) -> None:
        """Those of the full reset stay, since an env that saves its state is reset before it loads one."""
        self._log = {key: options for key, options in self._log.items() if not key[0]}

    def as_chosen_in(self, state: dict[str, Any]) -> Choose:
        return lambda row: copy_plain(state["log"].get((self.steps, row)))

    def get_state(self) -> dict[str, Any]:
        return {"current": self.current, "steps": self.steps, "log": self._log}

    def set_state(self, state: dict[str, Any]) -> None:
        self.current, self.steps, self._log = list(state["current"]), state["steps"], dict(state["log"])
