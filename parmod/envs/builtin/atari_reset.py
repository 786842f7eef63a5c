"""Gives an ALE env's seeded reset the same bits without loading the ROM again, which takes most of its time."""

import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.utils import wrappers

_METHODS = ("reset", "load_game", "seed_game")
# ALE reads its settings only while it loads a ROM, and cannot list them.
_SETTINGS = (
    *("rom_file", "cpu", "system_random_seed", "fast_tia_update", "color_averaging", "paddle_min", "paddle_max"),
    *("repeat_action_probability", "frame_skip", "max_num_frames_per_episode", "truncate_on_loss_of_life"),
    *("reward_min", "reward_max"),
)
# A load also restarts these, and a cloned state does not hold them.
_OUTPUTS = ("sound_obs", "sound", "display_screen", "record_screen_dir", "record_sound_filename")


def avoid_rom_reloads(env: Any) -> None:
    """Speeds up an ALE env's `reset`, unless the env overrides how it resets, loads or seeds."""
    core, plain = wrappers.core(env), getattr(sys.modules.get("ale_py.env"), "AtariEnv", None)
    if plain is None or not isinstance(core, plain):
        return
    if all(name not in vars(core) and getattr(type(core), name) is getattr(plain, name) for name in _METHODS):
        vars(core)["reset"] = _Resetter(core).reset


def _rng_bytes(seed: int) -> bytes:
    """A newly seeded std::mt19937, as ALE's states spell it: the length of the text, the words, and the position."""
    words = np.random.RandomState(seed % 2**32).get_state(legacy=False)["state"]["key"].tolist()
    text = " ".join(map(str, [*words, len(words)])).encode()
    return struct.pack("<i", len(text)) + text


class _Resetter:
    """Restores the state after a ROM load, with a new RNG. In most games the seed only drives sticky actions."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._setup: list[Any] = []  # what `_load` last ran with
        self._loaded: Any = None  # the state after that, if that serves other seeds
        self._state_before_rng = b""
        self._start: tuple[bytes, bytes] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        env = self._env
        if seed is None or any(env.ale.getString(name) not in ("", "0", "false") for name in _OUTPUTS):
            return type(env).reset(env, seed=seed, options=options)
        if self._setup != self._read_setup():
            result = self._reset_with(self._load, seed, options)
            self._start = self._read_start()
            return result
        if self._loaded is not None:
            result = self._reset_with(self._restore, seed, options)
            if self._read_start() == self._start:
                return result
            # Either the start depends on the seed, as in Adventure's later modes, or the restore has missed something.
            self._loaded = None
        return type(env).reset(env, seed=seed, options=options)

    def _reset_with(self, load_game: Callable[[], None], seed: int, options: dict[str, Any] | None) -> Any:
        self._env.load_game = load_game
        try:
            return type(self._env).reset(self._env, seed=seed, options=options)
        finally:
            del self._env.load_game

    def _load(self) -> None:
        ale = self._env.ale
        type(self._env).load_game(self._env)
        state = ale.cloneState(include_rng=True)
        emulator = state.serialize()[28:-8]  # without the counters around it
        rng_bytes = _rng_bytes(ale.getInt("random_seed"))
        # Not found if the load has drawn from it, as Berzerk's does, or if this ALE lays out its states otherwise.
        self._loaded = state if emulator.endswith(rng_bytes) else None
        self._state_before_rng, self._setup = emulator.removesuffix(rng_bytes), self._read_setup()

    def _restore(self) -> None:
        ale = self._env.ale
        emulator = self._state_before_rng + _rng_bytes(ale.getInt("random_seed"))
        ale.restoreState(type(self._loaded)(self._loaded, emulator))

    def _read_setup(self) -> list[Any]:
        env = self._env
        return [env.ale, env._game, env._game_mode, env._game_difficulty, *map(env.ale.getString, _SETTINGS)]

    def _read_start(self) -> tuple[bytes, bytes]:
        return self._env.ale.cloneState().serialize(), self._env.ale.getScreen().tobytes()
