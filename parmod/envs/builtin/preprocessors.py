"""Built-in preprocessors: functions that wrap an env."""

import functools
import logging
from typing import Any

import gymnasium as gym

from parmod.envs.normalization import KeepsObservations
from parmod.utils.errors import UsageError, import_extra

logger = logging.getLogger(__name__)


def atari(env: gym.Env) -> gym.Env:
    """Up to 30 no-ops at the start, every 4th frame max-pooled, 84x84 grey, and the last 4 frames stacked."""
    import_extra("cv2", "atari", "The atari preprocessor")
    if getattr(env.unwrapped, "_frameskip", None) != 1:
        raise UsageError(
            "The atari preprocessor skips frames itself. Use an ALE env with env_kwargs.frameskip=1. "
            "ALE's vector env needs no preprocessors: empty them, and set env_kwargs.frameskip=4."
        )
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def minatar(env: gym.Env) -> gym.Env:
    """Clears MinAtar's sticky action at a reset. Otherwise it outlives its episode, which then cannot be replayed."""
    if hasattr(getattr(env.unwrapped, "game", None), "last_action"):
        return _WithoutLastAction(env)
    _warn_of_other_env(type(env.unwrapped).__name__)  # no error, since a user's port may have the presets' name
    return env


@functools.cache
def _warn_of_other_env(name: str) -> None:
    logger.warning("The minatar preprocessor does nothing, since %s is no MinAtar env.", name)


class _WithoutLastAction(KeepsObservations, gym.Wrapper):
    def reset(self, **arguments: Any) -> Any:
        self.env.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**arguments)
