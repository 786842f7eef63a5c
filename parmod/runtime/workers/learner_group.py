"""The learners that share one host."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from parmod.modules.base import Batch, RoundInfo
from parmod.modules.dead_code import refuse_dead_code
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.learner import Learner
from parmod.runtime.workers.worker import Worker
from parmod.system import devices
from parmod.utils import findings
from parmod.utils.errors import blaming

logger = logging.getLogger(__name__)


class LearnerGroup:
    """Random streams and op determinism are kept for each learner, so sharing a host changes no result."""

    def __init__(self, resolved: ResolvedJob, scopes: Sequence[str]) -> None:
        self.learners: dict[str, Learner] = {}
        self.worker: Worker | None = None
        self._resolved = resolved
        self._determinism = {scope: devices.OpDeterminism() for scope in scopes}
        if all(resolved.config.device_of(scope) == devices.CPU for scope in scopes):
            devices.withhold_gpus()
        for scope in scopes:
            with self._working_for(scope):
                self.learners[scope] = Learner(resolved, scope)
                recipe = resolved.modules[scope]
                refuse_dead_code(self.learners[scope].module, recipe.config, recipe.given)
        if chosen := [scope for scope in scopes if resolved.config.device_of(scope) == devices.AUTO]:
            first = self.learners[chosen[0]]
            model = first.gpu_model() or "TensorFlow sees no GPU"
            names = ", ".join(chosen[:3]) + (f" and {len(chosen) - 3} more" if len(chosen) > 3 else "")
            logger.info("device=auto chose %s for %s (%s).", first.device, names, model)

    @contextlib.contextmanager
    def _working_for(self, scope: str) -> Iterator[None]:
        refusing = findings.refusing(self._resolved.is_strict, self._resolved.modules[scope].given)
        with blaming(f"module {scope}"), self._determinism[scope], refusing:
            yield

    def call_one(self, scope: str, method: str, *arguments: Any) -> Any:
        with self._working_for(scope), devices.on(self.learners[scope].device):
            return getattr(self.learners[scope], method)(*arguments)

    def call_each(self, method: str, *arguments: Any) -> dict[str, Any]:
        return {scope: self.call_one(scope, method, *arguments) for scope in self.learners}

    def learn(self, batch: Batch, info: RoundInfo, by_scope: dict[str, Any]) -> dict[str, Any]:
        return {scope: self.call_one(scope, "learn", batch, info, by_scope) for scope in self.learners}

    def start_worker(self) -> None:
        with devices.on(devices.CPU):
            self.worker = Worker(self._resolved, 0, self)

    def call_worker(self, method: str, *arguments: Any) -> Any:
        with devices.on(devices.CPU):
            return getattr(self.worker, method)(*arguments)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # closes all, even if one fails
            for part in filter(None, [*self.learners.values(), self.worker]):
                closing.callback(part.close)
