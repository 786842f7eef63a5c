"""The learners that share one host."""

import contextlib
from collections.abc import Sequence
from typing import Any

from parmod.modules.base import Batch, RoundInfo
from parmod.modules.calls import Steps
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.learner import Learner
from parmod.utils import devices
from parmod.utils.errors import blaming


class LearnerGroup:
    """Each learner has its own random streams, so which of them share a host changes no result."""

    def __init__(self, resolved: ResolvedJob, scopes: Sequence[str]) -> None:
        self.learners: dict[str, Learner] = {}
        for scope in scopes:
            with blaming(f"module {scope}"):
                self.learners[scope] = Learner(resolved, scope)

    def call_one(self, scope: str, method: str, *arguments: Any) -> Any:
        with blaming(f"module {scope}"), devices.on(self.learners[scope].device):
            return getattr(self.learners[scope], method)(*arguments)

    def call_each(self, method: str, *arguments: Any) -> dict[str, Any]:
        return {scope: self.call_one(scope, method, *arguments) for scope in self.learners}

    def learn(self, batch: Batch, info: RoundInfo, calls: dict[str, Steps]) -> dict[str, Any]:
        return {scope: self.call_one(scope, "learn", batch, info, calls.get(scope)) for scope in self.learners}

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # closes all, even if one fails
            for learner in self.learners.values():
                closing.callback(learner.close)
