"""A job's learners and workers, addressed as one."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from parmod.modules.base import Batch, RoundInfo
from parmod.runtime.checkpoints.format import Checkpoint, Piece
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements.base import Host, Placement
from parmod.runtime.workers.assistant_host import AssistantHost
from parmod.runtime.workers.learner_group import LearnerGroup
from parmod.runtime.workers.replicas import Weights
from parmod.system import files
from parmod.utils import archive
from parmod.utils.errors import UsageError
from parmod.utils.stopwatch import Seconds

_START_SECONDS = 600.0
_CONNECT_SECONDS = 60.0


class _GuestWorker:
    """The worker that lives in the host of a LearnerGroup, through which its replies come."""

    def __init__(self, host: Host) -> None:
        self.host, self.name, self.shares_disk = host, host.name, host.shares_disk

    def send(self, method: str, *arguments: Any) -> None:
        self.host.send("call_worker", method, *arguments)

    def receive(self) -> Any:
        return self.host.receive()

    def close(self) -> None:
        pass  # its group closes it


class HostGroup:
    def __init__(self, resolved: ResolvedJob, placement: Placement) -> None:
        self._resolved, self.placement = resolved, placement
        self._patience = resolved.config.timeout_seconds
        self.learners: dict[str, Host] = {}  # by scope, so a host may be there several times
        self._groups: dict[Host, list[str]] = {}
        self._wanted: dict[Host, set[str]] = {}  # the keys of a rollout's `by_scope` that its modules read
        self._read_on: dict[Host, list[str]] = {}  # the scopes of which its modules have replicas
        self.workers: list[Host] = []
        self._assistants: list[Host] = []  # which reply only when they fail
        self._differences: list[str] = []  # between the learners' machines

    def start(self, worker_class: Any, worker_count: int) -> None:
        """Remote workers start first, so that their imports overlap with building the learners."""
        for index in range(worker_count):
            self.workers.append(self.placement.start_worker(f"worker {index}", worker_class, index))
        for rank in range(1, self._resolved.config.placed_learners):
            self._assistants.append(self.placement.start_assistant(f"learner {rank}", AssistantHost, rank))
        for scopes in self.placement.module_groups():
            name = f"module {scopes[0]}" if len(scopes) == 1 else f"the process of the modules {', '.join(scopes)}"
            name = "the group of learners" if self._assistants else name
            self._groups[self.placement.start_learners(name, LearnerGroup, scopes)] = scopes
        for host, scopes in self._groups.items():
            pairs = [(caller, scope) for scope in scopes for caller in self._resolved.modules[scope].callers]
            self._wanted[host] = {*scopes, *(caller for caller, _ in pairs), *map("/".join, pairs)}
            if read := [read for scope in scopes for read in self._resolved.modules[scope].reads]:
                self._read_on[host] = self._resolved.with_all_read(read)
        self.learners = self._by_scope([dict.fromkeys(scopes, host) for host, scopes in self._groups.items()])
        self.placement.gather([*self._groups, *self._assistants, *self.workers], max(self._patience, _START_SECONDS))
        if self._assistants:
            self._connect_learners()
        if self._resolved.config.shards > 1 and not any(self.call(list(self._groups), "has_optimizer")):
            names = " and ".join(module.name for module in self._resolved.modules.values())
            raise UsageError(f"{names} cannot be sharded: that takes an optimizer, such as pm.Adam. Set shards=1.")

    def _connect_learners(self) -> None:
        def call(hosts: list[Host], method: str, *arguments: Any) -> list[Any]:
            for host in hosts:
                host.send(method, *arguments)
            return self.placement.gather(hosts, max(self._patience, _CONNECT_SECONDS))

        [chief] = self._groups
        call(self._assistants, "claim_devices", *call([chief], "claimed_devices"))
        with self.placement.rendezvous() as rendezvous:
            first, *others = call([chief, *self._assistants], "connect", rendezvous)
        self._differences = [
            f"{key} is {first[key]} for the first and {other[key]} for another"
            for other in others
            for key in first
            if other.get(key, first[key]) != first[key]
        ]
        for assistant in self._assistants:
            assistant.send("assist")

    def start_with_guest_worker(self) -> None:
        """The one worker lives with the acting module's learner."""
        self.start(None, 0)
        host = self.learners[self._resolved.acting_scope]
        self.call([host], "start_worker")
        self.workers.append(_GuestWorker(host))

    def replace_worker(self, index: int, worker_class: Any) -> None:
        self.workers[index].close()
        self.workers[index] = self.placement.start_worker(f"worker {index}", worker_class, index)
        self.placement.gather([self.workers[index]], _START_SECONDS)

    def call(self, hosts: Sequence[Host], method: str, *arguments: Any) -> list[Any]:
        for host in hosts:
            host.send(method, *arguments)
        if hosts and hosts[0] in self.workers:
            return self.worker_replies(hosts)
        return self._learner_replies(hosts)

    def worker_replies(self, workers: Sequence[Host] = ()) -> list[Any]:
        return self.placement.gather([getattr(host, "host", host) for host in workers or self.workers], self._patience)

    def _learner_replies(self, hosts: Sequence[Host], at_least: float = 0.0) -> list[Any]:
        """One learner may take its time. Of several, any may be waiting for one that has fallen silent."""
        return self.placement.gather(
            hosts, max(at_least, self._patience) if self._assistants else None, self._assistants
        )

    def call_learners(self, method: str, *arguments: Any) -> dict[str, Any]:
        return self._by_scope(self.call(list(self._groups), "call_each", method, *arguments))

    def call_learner(self, scope: str, method: str, *arguments: Any) -> Any:
        return self.call([self.learners[scope]], "call_one", scope, method, *arguments)[0]

    def _by_scope(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        """In the job's order, however the modules are spread."""
        joined = {scope: reply for part in parts for scope, reply in part.items()}
        return {scope: joined[scope] for scope in self._resolved.modules}

    def learn(
        self, batch: Batch, info: RoundInfo, by_scope: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], Weights]:
        for host in self._groups:
            host.send("learn", batch, info, {key: by_scope[key] for key in self._wanted[host] if key in by_scope})
        replies = self._by_scope(self._learner_replies(list(self._groups)))
        metrics = {name: value for of_module, _ in replies.values() for name, value in of_module.items()}
        return metrics, self._passed_to_readers({scope: weights for scope, (_, weights) in replies.items()})

    def first_weights(self) -> Weights:
        """Those with which this start's first round begins."""
        return self._passed_to_readers(self.call_learners("weights"))

    def _passed_to_readers(self, weights: Weights) -> Weights:
        for host, scopes in self._read_on.items():
            host.send("call_each", "read_weights", {scope: weights[scope] for scope in scopes})
        if self._read_on:
            self._learner_replies(list(self._read_on))
        return weights

    def save_learners(self, known_segments: set[str], env_steps: int) -> Iterator[Piece]:
        self.call_learners("begin_save", known_segments, env_steps)
        for scope in self.learners:
            while piece := self.call_learner(scope, "next_piece"):
                yield piece

    def learners_seconds(self) -> list[Seconds]:
        return self.call(list(self._groups), "seconds_spent")

    def inexact_notice(self) -> str | None:
        if self._differences:
            return f"The learners' machines differ, so the job is not exact: {self._differences[0]}."
        if all(self.call_learners("is_deterministic").values()):
            return None
        return "With TF_DETERMINISTIC_OPS=0, a job on a GPU is not exact."

    def saved_digest(self) -> str:
        return archive.digest(self.call_learners("saved_digest"))

    def restore_learners(self, checkpoint: Checkpoint, settings_changed: bool) -> None:
        jobdir = checkpoint.folder.parent.parent
        for scope, learner in self.learners.items():
            source = jobdir
            if not learner.shares_disk:
                for name in _files_of(checkpoint, scope):
                    for chunk in files.read_chunks(files.inside(jobdir, name)):
                        source = self.call_learner(scope, "receive", name, chunk)
            arguments = source, checkpoint.name, checkpoint.lost_segments, settings_changed
            learner.send("call_one", scope, "restore", *arguments)
            self._learner_replies([learner], _START_SECONDS)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # closes all, even if one fails
            for host in [*self.workers, *self._groups, *self._assistants]:
                closing.callback(host.close)


def _files_of(checkpoint: Checkpoint, scope: str) -> list[str]:
    names = [f"{checkpoint.name}/{name}" for name in checkpoint.manifest["files"] if name.startswith(f"{scope}.")]
    index = checkpoint.folder / f"{scope}.buffers.npz"
    buffers = archive.read(index).values() if index.exists() else ()
    segments = {receipt["file"] for buffer in buffers for receipt in buffer.get("segments", {}).values()}
    return names + [f"segments/{name}" for name in sorted(segments - checkpoint.lost_segments)]
