"""The parts of an env's state that can be read directly: what its `get_state` gives, and Gymnasium's wrappers'."""

import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from gymnasium import wrappers

from parmod.envs.normalization import placement
from parmod.envs.restore.redaction import is_concealed, revealed
from parmod.envs.rewards import RewardTap
from parmod.utils.archive import copy_plain
from parmod.utils.wrappers import layers

_MOMENTS = ("mean", "var", "count")
# State that outlives an episode, which no replay can rebuild.
_STATISTICS = {
    wrappers.NormalizeObservation: [f"obs_rms.{name}" for name in _MOMENTS],
    wrappers.NormalizeReward: ["discounted_reward", *(f"return_rms.{name}" for name in _MOMENTS)],
}
_VECTOR_STATISTICS = {
    wrappers.vector.NormalizeObservation: [f"obs_rms.{name}" for name in _MOMENTS],
    wrappers.vector.NormalizeReward: [f"return_rms.{name}" for name in _MOMENTS],
}
# These and _STATISTICS are all the wrappers whose state is known.
_PER_EPISODE: dict[type, list[str]] = {
    wrappers.TimeLimit: ["_elapsed_steps"],
    wrappers.RecordEpisodeStatistics: ["episode_returns", "episode_lengths"],
    wrappers.FrameStackObservation: ["obs_queue"],
    wrappers.OrderEnforcing: [],
    wrappers.PassiveEnvChecker: [],
    wrappers.ClipAction: [],
    wrappers.RescaleAction: [],
    wrappers.ClipReward: [],
    wrappers.FlattenObservation: [],
    wrappers.RescaleObservation: [],
    RewardTap: [],
}


def _layers_to_saver(env: Any) -> Iterator[Any]:
    """From the outermost wrapper in, down to the first layer that has `get_state`, which covers those inside."""
    while not saves_itself(env) and hasattr(env, "env") and env is not env.unwrapped:
        yield env
        env = env.env
    yield env


def saves_itself(layer: Any) -> bool:
    """Whether it has `get_state()` and `set_state(state)`. MuJoCo's `set_state(qpos, qvel)` means something else."""
    return _accepts(layer, "get_state") and _accepts(layer, "set_state", None)


def _accepts(layer: Any, method: str, *arguments: Any) -> bool:
    try:
        return hasattr(type(layer), method) and bool(inspect.signature(getattr(layer, method)).bind(*arguments))
    except TypeError:
        return False
    except ValueError:  # native code, with no signature
        return True


def load_state(env: Any, state: Any) -> bool:
    """Calls `set_state`, with the secrets that the env has now. Returns False, and loads nothing, if it lacks one."""
    state = copy_plain(state)
    if is_concealed(state) and is_concealed(state := revealed(state, copy_plain(env.get_state()))):
        return False
    env.set_state(state)
    return True


def _read(layer: Any, names: list[str]) -> dict[str, Any]:
    return {name: copy_plain(attrgetter(name)(layer)) for name in names}


def _write(layer: Any, values: dict[str, Any], names: list[str]) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(attrgetter(owner)(layer) if owner else layer, attribute, copy_plain(values[name]))


class Statistics:
    """The running statistics of the normalising wrappers among some layers, the outermost first."""

    def __init__(self, env_layers: Any) -> None:
        kinds, env_layers = (_STATISTICS | _VECTOR_STATISTICS).items(), list(env_layers)
        self._normalizers: list[tuple[Any, list[str], dict[str, Any]]] = [
            (layer, names, placement(layer, env_layers[:index]))
            for index, layer in enumerate(env_layers)
            for kind, names in kinds
            if isinstance(layer, kind)
        ]
        self._before_freezing: list[tuple[Any, dict[str, Any]]] = []

    def statistics(self) -> list[dict[str, Any]]:
        return [_read(layer, names) | details for layer, names, details in self._normalizers]

    def set_statistics(self, statistics: list[dict[str, Any]], freeze: bool = False) -> list[dict[str, Any]]:
        """Gives each wrapper the next entry of its kind, as an evaluation env may have others. Returns the rest."""
        left = list(statistics)
        for layer, names, _ in self._normalizers:
            if (index := next((index for index, entry in enumerate(left) if names[-1] in entry), None)) is None:
                continue
            values = left.pop(index)
            if freeze:
                values, names = values | {"update_running_mean": False}, [*names, "epsilon", "update_running_mean"]
                self._before_freezing.append((layer, _read(layer, names)))
            _write(layer, values, [name for name in names if name in values])
        return left

    def thaw(self) -> None:
        """Undo the freezing, since a live env goes back to its caller."""
        while self._before_freezing:
            layer, values = self._before_freezing.pop()
            _write(layer, values, list(values))


class EnvSnapshots(Statistics):
    """`is_complete` says that the env and all its wrappers can be saved directly, so a restore needs no replay."""

    def __init__(self, env: Any) -> None:
        *self._wrappers, self._core = _layers_to_saver(env)
        super().__init__([*self._wrappers, *layers(self._core)])
        self._state_names = _STATISTICS | _PER_EPISODE
        self.saves_itself = saves_itself(self._core)
        self.is_complete = self.saves_itself and all(type(layer) in self._state_names for layer in self._wrappers)

    def core_state(self) -> Any:
        state = copy_plain(self._core.get_state(), "The env's get_state()")
        return {"state": state, "rng": self._core.np_random.bit_generator.state}

    def set_core_state(self, saved: Any) -> bool:
        self._core.np_random.bit_generator.state = saved["rng"]
        return load_state(self._core, saved["state"])

    def complete(self) -> dict[str, Any]:
        return {"own": self.core_state(), "wrappers": [_read(layer, names) for layer, names in self._stateful()]}

    def set_complete(self, state: dict[str, Any]) -> bool:
        if not self.set_core_state(state["own"]):
            return False
        for (layer, names), values in zip(self._stateful(), filter(None, state["wrappers"]), strict=True):
            _write(layer, values, names)
        return True

    def _stateful(self) -> list[tuple[Any, list[str]]]:
        """The wrappers that have state, with its names. The others may come and go between versions."""
        return [(layer, names) for layer in self._wrappers if (names := self._state_names[type(layer)])]
