"""The learners that share one host."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

from parmod.graphs.sharding.learners import Chief
from parmod.modules.base import Batch, RoundInfo
from parmod.modules.dead_code import refuse_dead_code
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.learner import Learner
from parmod.runtime.workers.worker import Worker
from parmod.system import devices, machine
from parmod.system.collectives import Collective, Rendezvous
from parmod.utils import findings
from parmod.utils.errors import blaming
from parmod.utils.stopwatch import Seconds

logger = logging.getLogger(__name__)


class LearnerGroup:
    """Random streams and op determinism are kept for each learner, so sharing a host changes no result."""

    def __init__(self, resolved: ResolvedJob, scopes: Sequence[str]) -> None:
        self.learners: dict[str, Learner] = {}
        self.worker: Worker | None = None
        self._resolved, self._seconds = resolved, {"update": 0.0, "compiling": 0.0}
        self._chief = Chief(resolved.config.shards) if resolved.config.shards > 1 else None
        self._determinism = {scope: devices.OpDeterminism() for scope in scopes}
        if all(resolved.config.device_of(scope) == devices.CPU for scope in scopes):
            devices.withhold_gpus()
        for scope in scopes:
            with self._working_for(scope):
                self.learners[scope] = Learner(resolved, scope, self._chief)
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
        began, traces = self._working_clock(), self._traces()
        replies = {scope: self.call_one(scope, "learn", batch, info, by_scope) for scope in self.learners}
        self._seconds["update" if self._traces() == traces else "compiling"] += self._working_clock() - began
        return replies

    def _working_clock(self) -> float:
        """It stands still during exchanges with other learners."""
        return time.perf_counter() - (self._chief.seconds_waited if self._chief else 0.0)

    def _traces(self) -> int:
        return sum(learner.traces for learner in self.learners.values())

    def seconds_spent(self) -> Seconds:
        return dict(self._seconds)

    def has_optimizer(self) -> bool:
        return any(learner.has_optimizer for learner in self.learners.values())

    def claimed_devices(self) -> list[str]:
        return sorted({learner.device for learner in self.learners.values()})

    def connect(self, rendezvous: Rendezvous) -> dict[str, str]:
        """Links up with the other learners. Returns what its rounding depends on."""
        assert self._chief
        self._chief.connect(Collective(0, self._resolved.config.learners, rendezvous))
        return machine.describe_machine() | {"gpu": devices.models_of(self.claimed_devices())}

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
