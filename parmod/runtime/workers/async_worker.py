"""A worker of async mode, started by the job or by `parmod worker`: it collects, or helps with side tasks."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.modules.returns import running_returns
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.worker import Rollout, Worker
from parmod.state.replica import ReplicaLink
from parmod.stores import DataStore, DataStoreParameters
from parmod.stores.deadlines import attempts, through_outages
from parmod.stores.shared_storage import SharedStorage

BATCHES, TASKS, RESULTS = "batches", "tasks", "results"
_STATE_SECONDS = 0.5
_ATTRIBUTES_TIME_SHARE = 0.01


def rollout_of(item: dict[str, Any]) -> Rollout:
    return Rollout(item["batch"], item["episodes"], item["version"], item["calls"])


class AsyncWorker:
    def __init__(self, resolved: ResolvedJob, _index: int = 0) -> None:
        self._resolved = resolved
        self._worker: Worker | None = None
        self._links: dict[str, ReplicaLink] = {}
        self._id = secrets.randbits(31)  # random, so that a worker which joins or comes back repeats no other's seeds
        self._serials = itertools.count()
        self._pushed: list[str] = []  # the names of its batches in the queue
        self._version, self._has_new_weights = 0, False
        self._attributes_due = 0.0
        self._latest: dict[str, Any] = {}
        self._clipped_returns = np.zeros(resolved.config.envs_per_worker)

    def work(self, parameters: DataStoreParameters, is_helper: bool) -> str:
        """Works until the trainer is finished, stopped, failed or silent, and returns that state."""
        step, patience = self._run_side_task if is_helper else self._collect, self._resolved.config.store_timeout
        self._shared = SharedStorage(DataStore(parameters, timeout=patience))

        def work_briefly() -> str | None:
            state = self._shared.store.trainer_state()  # also retried, so an outage is not taken for a dead trainer
            if state not in ("starting", "ready"):
                return state
            _repeat(step)
            return None

        while (final_state := through_outages(work_briefly, patience)) is None:
            pass
        return final_state

    def _collect(self) -> bool:
        """Pushes one rollout, unless the queue is full. Returns whether it did."""
        shared, config = self._shared, self._resolved.config
        waiting = shared.waiting(BATCHES)
        if newer := shared.get_weights(self._version):
            (self._version, self._latest), self._has_new_weights = newer, True
        self._pushed = [name for name in waiting if name in self._pushed]
        if self._latest["is_paced"]:
            is_full = len(self._pushed) > config.max_staleness
        else:
            is_full = len(waiting) >= (config.max_staleness + 1) * config.workers
        if is_full:
            return False
        if self._worker is None:
            self._worker = Worker(self._resolved, self._id)
            self._worker.set_env_statistics(self._latest["statistics"] or [])
            self._worker.succeed(self._latest["env_attributes"])
        start = time.monotonic()
        batch, episodes, version, calls = self._worker.collect(**self._arguments())
        ended = batch["terminated"] | batch["truncated"]
        clipped, self._clipped_returns = running_returns(np.sign(batch["reward"]), ended, 1.0, self._clipped_returns)
        statistics = self._worker.env_statistics()
        item = {"batch": batch, "episodes": episodes, "version": version, "calls": calls}
        item |= {"worker": self._id, "serial": next(self._serials), "seconds": time.monotonic() - start}
        self._pushed.append(
            shared.push(BATCHES, item | {"statistics": statistics} | self._attributes_if_due(self._worker))
        )
        shared.incr_counter(batch["reward"].size)
        if episodes:
            _, returns, lengths, *_ = zip(*episodes, strict=True)
            shared.set_data_worker_logs(lengths, returns, clipped[ended])
        return True

    def _attributes_if_due(self, worker: Worker) -> dict[str, Any]:
        """The envs' attributes, now and then. An env may hold much data, so this gets a fixed share of the time."""
        if (start := time.monotonic()) < self._attributes_due:
            return {}
        attributes = worker.env_attributes()
        self._attributes_due = start + (time.monotonic() - start) / _ATTRIBUTES_TIME_SHARE
        return {"env_attributes": attributes[:2]}  # of a vector env and its first sub-env, or of two single envs

    def _arguments(self) -> dict[str, Any]:
        weights, self._has_new_weights = self._latest["weights"] if self._has_new_weights else {}, False
        return {"weights": weights, "weights_version": self._latest["rounds"], "env_steps": self._latest["env_steps"]}

    def _run_side_task(self) -> bool:
        """Runs one waiting task, if there is any. Returns whether it did."""
        claimed = self._shared.claim(TASKS)
        if claimed is None:
            return False
        if newer := self._shared.get_target_weights(self._version):
            self._version, targets = newer
            for scope, weights in targets.items():
                if weights is not None:
                    self._link(scope).write(weights)
        scope, task = claimed
        with self._resolved.arithmetic():
            result = self._link(scope).module.run_side_task(task)
        self._shared.push(RESULTS, (scope, result))
        return True

    def _link(self, scope: str) -> ReplicaLink:
        if scope not in self._links:
            module = self._resolved.build_replicas([scope])[scope]
            if view := module._read_modules:  # whose weights never reach a helper
                view.replicas, view.why_absent = {}, "A side task on a helper has only its task and target_scopes."
            self._links[scope] = ReplicaLink(module, module.target_scopes)
        return self._links[scope]

    def revised_behaviour(self) -> list[str]:
        return []  # it has built no envs yet, and async mode is never exact

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _repeat(step: Callable[[], bool]) -> None:
    """Calls `step` for `_STATE_SECONDS`, and pauses whenever it has nothing to do."""
    deadline = time.monotonic() + _STATE_SECONDS
    while time.monotonic() < deadline and any(step() for _ in attempts(_STATE_SECONDS, longest_pause=0.02)):
        pass
