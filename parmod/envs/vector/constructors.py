"""Builds a vector env that parmod can see inside. A user's factory calls the constructors, so they are intercepted."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from parmod.envs.builtin import atari_vector
from parmod.envs.vector.sub_envs import init_with_handles


@contextmanager
def _intercepted(cls: Any, replacement: Callable[..., None]) -> Iterator[None]:
    init = cls.__init__

    @functools.wraps(init)
    def intercept(env: Any, /, *arguments: Any, **keywords: Any) -> None:
        replacement(init, env, *arguments, **keywords)

    cls.__init__ = intercept
    try:
        yield
    finally:
        cls.__init__ = init


def build_in_reach(make: Callable[[], Any], *, needs_scores: bool) -> Any:
    """Calls `make`. An AsyncVectorEnv gets its handles, and with `needs_scores` ALE's vector env its score tap."""
    atari = atari_vector.vector_class() if needs_scores else None
    tapping_scores = _intercepted(atari, atari_vector.init_with_score_tap) if atari else nullcontext()
    with _intercepted(AsyncVectorEnv, init_with_handles), tapping_scores:
        env = make()
    if needs_scores and not atari and atari_vector.lacks_score_tap(env):  # `make` was the first to import ale-py
        env.close()
        return build_in_reach(make, needs_scores=True)
    return env
