"""The learner's side of async mode: rounds are made of whichever batches have arrived."""

import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.stored_settings import without_folders
from parmod.runtime.loop.collectors.base import Collector
from parmod.runtime.loop.collectors.seating import Item, Seating
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers import async_worker
from parmod.runtime.workers.async_worker import BATCHES, RESULTS, TASKS, AsyncWorker
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.worker import Rollout, env_attributes_in, join_rollouts, make_group
from parmod.stores import DataStore, StoreError
from parmod.stores.deadlines import Patience, attempts
from parmod.stores.shared_storage import SharedStorage
from parmod.system.temporary import scratch_prefix
from parmod.utils import archive
from parmod.utils.errors import HostLostError, ParmodError
from parmod.utils.seeding import GlobalStream

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.5  # then the loop gets to look at signals
_TASK_SECONDS = 60.0  # a task that takes longer was lost with its helper


class AsyncCollector(Collector):
    """A round is `workers` batches and one `train`, as in lockstep, which holds the ratio of updates to steps.

    Batches leave the queue only once the weights that they trained are out. Workers wait while it is full, so its
    length bounds both memory and staleness.
    """

    inexact_notice = "Async mode is not exact: its results depend on timing."

    def __init__(
        self, resolved: ResolvedJob, hosts: HostGroup, store: DataStore | None, store_seconds: Callable[[], float]
    ) -> None:
        self._resolved, self._hosts, self._config = resolved, hosts, resolved.config
        self._exits = contextlib.ExitStack()
        self._shared = SharedStorage(store or self._private_store())
        self._patience = Patience(store_seconds)  # for all requests between one round and the next
        self._published, self._is_published_as_paced = -1, False
        self._waiting: dict[str, Item] = {}  # the batches in the queue, by name
        self._target_digest = ""
        self._taken: list[str] = []
        self._unsent: list[Any] = []  # side tasks
        self._staleness: list[int] = []
        self._statistics: list | None = None
        self._env_attributes: list = []
        self._dropped = self._replaced = self._tasks_out = 0
        self._waiting_since: float | None = None
        local = self._config.all_workers - self._config.helpers
        self._roles = [False] * local + [True] * self._config.helpers  # whether each is a helper
        seats, longest_wait = self._config.workers, self._config.timeout_seconds / 2
        self._seating = Seating(seats, self._config.max_staleness, is_paced=local == seats, longest_wait=longest_wait)
        hosts.start(AsyncWorker, len(self._roles))

    def _private_store(self) -> DataStore:
        if self._config.placement == "ray":
            store = DataStore(f"actor://{secrets.token_hex(8)}")
        else:
            store = DataStore(self._exits.enter_context(tempfile.TemporaryDirectory(prefix=scratch_prefix())))
        self._exits.callback(store.undeploy)
        return store

    def next_rollout(self, weights: Weights, rounds: int, env_steps: int) -> Rollout | None:
        """None if the round's batches have not all come yet."""
        self._waiting_since = self._waiting_since or time.monotonic()
        try:
            with self._patience.for_all_requests(), self._patience.renewed_if_quick():
                if rounds != self._published or self._seating.is_paced != self._is_published_as_paced:
                    self._publish(weights, rounds, env_steps)
                chosen = self._take(rounds)
        except StoreError:
            self._patience.spend(_POLL_SECONDS)
            if self._patience.left <= 0:
                raise
            time.sleep(_POLL_SECONDS)
            self._waiting_since = None  # an outage is for store_timeout to end
            return None
        self._replace_lost_workers()
        if chosen:
            self._waiting_since = None
            self._patience.renew()
        elif time.monotonic() - self._waiting_since > self._config.timeout_seconds:
            raise ParmodError(
                f"No workers sent batches within {self._config.timeout_seconds:g} s (see timeout_seconds)."
            )
        return self._joined(chosen, rounds) if chosen else None

    def _publish(self, weights: Weights, rounds: int, env_steps: int) -> None:
        shared = self._shared
        progress = {"rounds": rounds, "env_steps": env_steps, "is_paced": self._seating.is_paced}
        shared.set_weights({"weights": weights} | progress | self._env_state())
        if self._config.helpers:
            targets = self._hosts.call_learners("target_weights")
            if (digest := archive.digest(targets)) != self._target_digest:
                shared.set_target_weights(targets)
                self._target_digest = digest
        if self._published < 0:
            for queue in (BATCHES, TASKS, RESULTS):  # what an earlier trainer left
                shared.discard(queue, shared.waiting(queue))
            shared.set_start_signal(without_folders(self._resolved.stored()))
            for index in range(len(self._roles)):
                self._set_to_work(index)
        shared.discard(BATCHES, self._taken)
        self._published, self._is_published_as_paced, self._taken = rounds, self._seating.is_paced, []

    def _set_to_work(self, index: int) -> None:
        self._hosts.workers[index].send("work", self._shared.store.parameters, self._roles[index])

    def _take(self, rounds: int) -> list[Item] | None:
        for _ in attempts(_POLL_SECONDS, longest_pause=0.02):
            known, self._waiting = self._waiting, {}
            for name in self._shared.waiting(BATCHES):
                item = known.get(name) or self._shared.peek(BATCHES, name)
                if item and 0 <= rounds - item["version"] <= self._config.max_staleness:
                    self._waiting[name] = item | {"name": name}
                else:
                    self._shared.discard(BATCHES, [name])
                    self._dropped += 1
            if chosen := self._seating.choose(list(self._waiting.values())):
                return chosen
        return None

    def _joined(self, chosen: list[Item], rounds: int) -> Rollout:
        self._taken, self._statistics = [item["name"] for item in chosen], chosen[-1]["statistics"]
        for item in chosen:
            self._env_attributes = item.get("env_attributes", self._env_attributes)
        self._staleness = [rounds - item["version"] for item in chosen]
        is_broken, goes_on = self._seating.seat(chosen)
        if is_broken.any():
            self._hosts.call_learners("cut_episodes", is_broken.repeat(self._config.envs_per_worker))
        rollout = join_rollouts(list(map(async_worker.rollout_of, chosen)))
        if not goes_on:
            truncated, terminated = rollout.batch["truncated"], rollout.batch["terminated"]
            rollout.batch["truncated"] = np.concatenate([truncated[:-1], ~terminated[-1:]])
        return rollout

    def _replace_lost_workers(self) -> None:
        hosts = self._hosts
        if not hosts.workers or self._published < 0:
            return
        for host in hosts.placement.wait(hosts.workers, 0):
            index = hosts.workers.index(host)
            try:
                host.receive()
                raise HostLostError(f"{host.name} left")
            except HostLostError as error:
                self._replaced += 1
                if self._replaced > self._config.max_restarts:
                    raise ParmodError(f"{error}, and max_restarts={self._config.max_restarts} is used up.") from None
                logger.warning("%s, so another takes its place.", error)
            self._seating.stop_pacing()
            hosts.replace_worker(index, AsyncWorker)
            self._set_to_work(index)

    def finish_round(self, averages: Averages) -> None:
        averages.add("staleness", np.array(self._staleness, float))
        averages.add("dropped_batches", self._dropped)
        self._dropped = 0
        with contextlib.suppress(StoreError), self._patience.for_all_requests():  # the next round waits for the store
            for name, value in self._shared.drain_data_worker_logs():
                averages.add(f"workers/{name}", np.asarray(value, float))
            for name, value in self._shared.drain_evaluation_logs():
                averages.add(f"evaluators/{name}", np.asarray(value, float))
            if self._config.helpers:
                self._exchange_side_work()

    def _exchange_side_work(self) -> None:
        """Hand out new tasks and collect results. It waits when the helpers fall more than `max_staleness` behind."""
        offered = [(scope, task) for scope, tasks in self._hosts.call_learners("side_tasks").items() for task in tasks]
        self._unsent += offered
        while self._unsent:
            self._shared.push(TASKS, self._unsent[0])
            del self._unsent[0]
            self._tasks_out += 1
        for _ in attempts(_TASK_SECONDS, longest_pause=0.02):
            with self._patience.renewed_if_quick():
                results = self._shared.drain(RESULTS)
            for scope, result in results:
                self._hosts.call_learner(scope, "finish_side_task", result)
                self._tasks_out -= 1
            if self._tasks_out <= len(offered) * self._config.max_staleness:
                return
            self._replace_lost_workers()
        self._shared.discard(TASKS, self._shared.waiting(TASKS))
        self._tasks_out = 0

    def env_statistics(self) -> list:
        if self._statistics is None:  # no batch has come yet
            with GlobalStream(0), contextlib.closing(make_group(self._resolved, 1, (0, "statistics"))) as envs:
                self._statistics = envs.statistics()
        return self._statistics

    def set_env_statistics(self, statistics: list) -> None:
        self._statistics = statistics

    def get_state(self) -> dict[str, Any]:
        return {"workers": [], "ahead": None} | self._env_state()

    def _env_state(self) -> dict[str, Any]:
        """What a worker that starts later goes on from."""
        return {"statistics": self._statistics, "env_attributes": self._env_attributes}

    def succeed(self, state: dict[str, Any]) -> None:
        self._env_attributes = env_attributes_in(state)[0]

    def set_state(self, state: dict[str, Any]) -> list[str]:
        self._statistics = state["statistics"]
        self.succeed(state)
        self._hosts.call_learners("cut_episodes", np.ones(self._resolved.spec.num_envs, bool))  # the workers are new
        return []

    def close(self) -> None:
        with contextlib.suppress(StoreError):
            self._exits.close()
