"""Does ALE's reward clipping and episodic life outside its vector env, so that the game's true score can be seen."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.utils import wrappers

# The user's factory builds the env and returns nothing else, so the env carries its tap.
_HANDLE = "_parmod_games"


def vector_class() -> Any:
    """ALE's vector env class, or None until something has imported it."""
    return getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", None)


class ScoreTap:
    """Takes over the env's `step` and `reset`. `paid` is the unclipped score since it was last zeroed."""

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


def init_with_score_tap(init: Callable[..., None], env: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Replaces AtariVectorEnv.__init__. ALE's episodic_life would restart the game after the first life."""
    init(env, *arguments, **keywords | {"reward_clipping": False, "episodic_life": False, "life_loss_info": False})
    ends_at_lost_life = bool(keywords.get("episodic_life") or keywords.get("life_loss_info"))
    ScoreTap(env, clips_rewards=keywords.get("reward_clipping", True), ends_at_lost_life=ends_at_lost_life)


def score_tap_of(env: Any) -> ScoreTap | None:
    return getattr(wrappers.core(env), "__dict__", {}).get(_HANDLE)


def lacks_score_tap(env: Any) -> bool:
    """Whether it is ALE's vector env, and was built without `init_with_score_tap`."""
    return isinstance(wrappers.core(env), vector_class() or ()) and score_tap_of(env) is None
