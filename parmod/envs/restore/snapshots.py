"""The parts of an env's state that can be read directly: its own `get_state`, and Gymnasium's wrappers' counters."""

import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from gymnasium import wrappers

from parmod.envs.normalization import placement
from parmod.envs.restore.plain_values import is_concealed, revealed
from parmod.envs.rewards import RewardTap
from parmod.utils.archive import copy_plain
from parmod.utils.wrappers import layers

_MOMENTS = ("mean", "var", "count")
# State that outlives an episode, which no replay can rebuild.
_LASTING = {
    wrappers.NormalizeObservation: [f"obs_rms.{name}" for name in _MOMENTS],
    wrappers.NormalizeReward: ["discounted_reward", *(f"return_rms.{name}" for name in _MOMENTS)],
}
_LASTING_IN_VECTORS = {
    wrappers.vector.NormalizeObservation: [f"obs_rms.{name}" for name in _MOMENTS],
    wrappers.vector.NormalizeReward: [f"return_rms.{name}" for name in _MOMENTS],
}
# With the first of those, all the wrappers whose state is known.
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


def _layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper in, down to the first layer that saves itself and answers for those inside."""
    while not saves_itself(env) and hasattr(env, "env") and env is not env.unwrapped:
        yield env
        env = env.env
    yield env


def saves_itself(layer: Any) -> bool:
    """Not where the names mean something else, as MuJoCo's set_state(qpos, qvel) does."""
    return _takes(layer, "get_state") and _takes(layer, "set_state", None)


def _takes(layer: Any, method: str, *arguments: Any) -> bool:
    try:
        return hasattr(type(layer), method) and bool(inspect.signature(getattr(layer, method)).bind(*arguments))
    except TypeError:
        return False
    except ValueError:  # native code, with no signature
        return True


def load_state(env: Any, state: Any) -> bool:
    """Secrets are not stored, so the env keeps those that it has. Returns False, loading nothing, if it lacks one."""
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
    """Those of the normalising wrappers among some layers, the outermost first."""

    def __init__(self, among: Any) -> None:
        kinds, among = (_LASTING | _LASTING_IN_VECTORS).items(), list(among)
        self._lasting: list[tuple[Any, list[str], dict[str, Any]]] = [
            (layer, names, placement(layer, among[:index]))
            for index, layer in enumerate(among)
            for kind, names in kinds
            if isinstance(layer, kind)
        ]
        self._before_freezing: list[tuple[Any, dict[str, Any]]] = []

    def statistics(self) -> list[dict[str, Any]]:
        return [_read(layer, names) | place for layer, names, place in self._lasting]

    def set_statistics(self, statistics: list[dict[str, Any]], freeze: bool = False) -> list[dict[str, Any]]:
        """Each wrapper takes the next of its kind, as an evaluation env may have others. Returns what is left."""
        left = list(statistics)
        for layer, names, _ in self._lasting:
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
    def __init__(self, env: Any) -> None:
        *self._wrappers, self._core = _layers(env)
        super().__init__([*self._wrappers, *layers(self._core)])
        self._known = _LASTING | _PER_EPISODE
        self.has_own_state = saves_itself(self._core)
        self.is_complete = self.has_own_state and all(type(layer) in self._known for layer in self._wrappers)

    def own_state(self) -> Any:
        state = copy_plain(self._core.get_state(), "The env's get_state()")
        return {"state": state, "rng": self._core.np_random.bit_generator.state}

    def set_own_state(self, own: Any) -> bool:
        self._core.np_random.bit_generator.state = own["rng"]
        return load_state(self._core, own["state"])

    def complete(self) -> dict[str, Any]:
        return {"own": self.own_state(), "wrappers": [_read(layer, names) for layer, names in self._stateful()]}

    def set_complete(self, state: dict[str, Any]) -> bool:
        if not self.set_own_state(state["own"]):
            return False
        for (layer, names), values in zip(self._stateful(), filter(None, state["wrappers"]), strict=True):
            _write(layer, values, names)
        return True

    def _stateful(self) -> list[tuple[Any, list[str]]]:
        """The other wrappers may come and go between versions."""
        return [(layer, names) for layer in self._wrappers if (names := self._known[type(layer)])]
