"""Collects a round's batch from all workers at once, which is what makes a job exact."""

import itertools
from typing import Any

import numpy as np

from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.collectors.base import Collector
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.fused_round import may_fuse
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.worker import Rollout, Worker, env_attributes_in, join_rollouts
from parmod.utils.stopwatch import Seconds


class LockstepCollector(Collector):
    """With lag 1 the workers run one round ahead, and the batch not yet trained on is part of the state."""

    def __init__(self, resolved: ResolvedJob, hosts: HostGroup) -> None:
        self._resolved, self._hosts = resolved, hosts
        self._ahead: Rollout | None = None
        if may_fuse(resolved):
            hosts.start_with_guest_worker()
        else:
            hosts.start(Worker, resolved.config.workers)

    def next_rollout(self, weights: Weights, rounds: int, env_steps: int) -> Rollout | None:
        rollout, self._ahead = self._ahead, None
        if rollout is None:
            self._request(weights, rounds, env_steps)
            rollout = join_rollouts(self._hosts.worker_replies())
        if self._resolved.config.lag:
            self._request(weights, rounds, env_steps + rollout.batch["reward"].size)
        return rollout

    def finish_round(self, averages: Averages) -> None:
        if self._resolved.config.lag:
            self._ahead = join_rollouts(self._hosts.worker_replies())

    def _request(self, weights: Weights, rounds: int, env_steps: int) -> None:
        for worker in self._hosts.workers:
            worker.send("collect", weights, rounds, env_steps)

    def seconds_spent(self) -> list[Seconds]:
        return self._hosts.call(self._hosts.workers, "seconds_spent")

    def env_statistics(self) -> list:
        return self._hosts.call(self._hosts.workers[:1], "env_statistics")[0]

    def set_env_statistics(self, statistics: list) -> None:
        self._hosts.call(self._hosts.workers, "set_env_statistics", statistics)

    def succeed(self, state: dict[str, Any]) -> None:
        for worker, attributes in zip(self._hosts.workers, itertools.cycle(env_attributes_in(state))):
            worker.send("succeed", attributes)
        self._hosts.worker_replies()

    def get_state(self) -> dict[str, Any]:
        return {
            "workers": self._hosts.call(self._hosts.workers, "get_state"),
            "ahead": self._ahead and tuple(self._ahead),
        }

    def set_state(self, state: dict[str, Any]) -> list[str]:
        self._ahead = state["ahead"] and Rollout(*state["ahead"])
        for worker, worker_state in zip(self._hosts.workers, state["workers"], strict=True):
            worker.send("set_state", worker_state)
        cuts, failures = zip(*self._hosts.worker_replies(), strict=True)
        cut = np.concatenate(cuts)
        if cut.any() and self._ahead:
            self._ahead.batch["truncated"][-1] |= cut
        elif cut.any():
            self._hosts.call_learners("cut_episodes", cut)
        return [failure for of_worker in failures for failure in of_worker]
