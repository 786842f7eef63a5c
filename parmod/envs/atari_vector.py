"""Clips rewards and ends episodes at a lost life outside ale-py's vector env, where the game's score can be seen."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.utils import wrappers

_HANDLE = "_parmod_games"


def vector_class() -> Any:
    """None until something has imported it."""
    return getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", None)


class Games:
    """`paid` is the score since it was last zeroed, as in a reward tap."""

    def __init__(self, env: Any, *, clips_rewards: bool, ends_at_lost_life: bool) -> None:
        self._step, self._reset = env.step, env.reset
        self._clips_rewards, self.ends_at_lost_life = clips_rewards, ends_at_lost_life
        self.paid: Any = 0.0
        self._lives = np.zeros(env.num_envs, np.int32)
        self._has_lost_life = np.zeros(env.num_envs, bool)
        vars(env).update({"step": self.step, "reset": self.reset, _HANDLE: self})

    def reset(self, **arguments: Any) -> Any:
        obs, info = self._reset(**arguments)
        self._lives[info["env_id"]] = info["lives"]
        return obs, info

    def step(self, actions: Any) -> tuple:
        obs, reward, terminated, truncated, info = self._step(actions)
        self.paid = self.paid + reward
        if self.ends_at_lost_life:
            lives = info["lives"].copy()
            self._has_lost_life |= (lives < self._lives) & (lives > 0)  # a game may linger without lives before its end
            self._lives = lives
        return obs, reward.clip(-1, 1) if self._clips_rewards else reward, terminated, truncated, info

    def take_lost_lives(self) -> np.ndarray:
        lost, self._has_lost_life = self._has_lost_life, np.zeros_like(self._has_lost_life)
        return lost


def init_with_whole_games(init: Callable[..., None], env: Any, /, *arguments: Any, **keywords: Any) -> None:
    """In the place of AtariVectorEnv.__init__. Its own episodic_life would restart the game after the first life."""
    init(env, *arguments, **keywords | {"reward_clipping": False, "episodic_life": False, "life_loss_info": False})
    ends_at_lost_life = bool(keywords.get("episodic_life") or keywords.get("life_loss_info"))
    Games(env, clips_rewards=keywords.get("reward_clipping", True), ends_at_lost_life=ends_at_lost_life)


def games_of(env: Any) -> Games | None:
    return getattr(wrappers.core(env), "__dict__", {}).get(_HANDLE)


def is_unreached(env: Any) -> bool:
    """Whether it is ale-py's, and was built in its own way."""
    return isinstance(wrappers.core(env), vector_class() or ()) and games_of(env) is None
