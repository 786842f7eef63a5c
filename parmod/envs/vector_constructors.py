"""Builds a vector env so that parmod can see inside it. A factory calls the constructors, so those are intercepted."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from parmod.envs import atari_vector
from parmod.envs.sub_envs import init_with_handles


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
    atari = atari_vector.vector_class() if needs_scores else None
    whole_games = _intercepted(atari, atari_vector.init_with_whole_games) if atari else nullcontext()
    with _intercepted(AsyncVectorEnv, init_with_handles), whole_games:
        env = make()
    if needs_scores and not atari and atari_vector.is_unreached(env):  # `make` was the first to import ale-py
        env.close()
        return build_in_reach(make, needs_scores=True)
    return env
