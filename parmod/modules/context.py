"""Context: what acting may depend on besides the observations and the module's state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parmod.modules.calls import Calls
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest


@dataclass(slots=True)
class Context:
    """What acting may depend on besides the observations and the module's state."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    """For exploration. The worker saves it."""
    greedy: bool = False
    """True in evaluation."""
    env_steps: int = 0
    """Of the whole job."""
    first: Any = None
    """Booleans `[envs]`: which observations begin an episode."""
    mask: Any = None
    """Booleans `[envs, actions]`, where the env has action masks."""
    modules: Mapping[str, Any] = field(default_factory=dict)
    """The other replicas by scope. Only read them."""
    carry: Nest = None
    """Each env's hidden state, `[envs, ...]`. `act` assigns the next step's."""
    reward: Any = None
    """Floats `[envs]`: what the step before paid, or 0 where an episode begins."""
    env: int | None = None
    """In `reset_options`: the env that begins an episode, as its column in the job's batches."""
    row: int | None = None
    """In `reset_options`: that env's row in `carry` and `reward`, which still hold its last episode's."""
    predicting: bool = False
    """True in `predict`, as opposed to a job's training and evaluation."""
    _calls: Calls | None = field(default=None, repr=False)
    _envs: Any = field(default=None, repr=False)  # in a called module, its rows' places in `_calls`

    def call(self, scope: str, obs: Nest, rows: Any = None, *, first: Any = None, hold: bool = False) -> dict[str, Any]:
        """Let the module `scope` act for some envs, and learn from those steps. Returns its columns for `rows` alone.

        `obs` is in that module's space and has a row for every env. `rows` are booleans or indices; None is all.
        `first` marks envs in which a new sub-episode begins, though the module was acting there already. With `hold`
        the action is temporally extended: it lasts until the module's next call in that env or the episode's end, and
        is paid the sum of the rewards.
        """
        if self.first is None or self.row is not None:
            raise UsageError("ctx.call works only in act, as a job or predict calls it.")
        if self._calls is None:
            self._calls = Calls()
            self._calls.begin_step(self)
        return self._calls.call(self, scope, obs, rows, first, hold)
