"""The ray placement: every worker is an actor, and the modules share a few more. No disk is assumed to be shared."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements.base import Host, Placement
from parmod.runtime.placements.ray_cluster import connected
from parmod.runtime.placements.rpc import CodeBundle, Server, build_call
from parmod.utils import libraries
from parmod.utils.errors import HostLostError, UsageError, unknown
from parmod.utils.settings import convert

_CLOSE_SECONDS = 3.0
_WORKERS = "workers"


class RayHost:
    shares_disk = False

    def __init__(self, ray: Any, name: str, build: tuple, **resources: float) -> None:
        self.name, self._ray = name, ray
        self._actor = ray.remote(Server).options(max_restarts=0, scheduling_strategy="SPREAD", **resources).remote(name)
        self.send("build", *build)

    def send(self, method: str, *arguments: Any) -> None:
        self.pending = self._actor.call.remote(method, arguments)

    def receive(self) -> Any:
        errors = self._ray.exceptions
        try:
            reply = self._ray.get(self.pending)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError, errors.NodeDiedError) as error:
            raise HostLostError(f"{self.name} was lost ({type(error).__name__})") from None
        self.pending = None
        return reply.unwrap()

    def close(self) -> None:
        if self.pending is None:  # an idle actor gets to close its envs
            self.send("close")
            self._ray.wait([self.pending], timeout=_CLOSE_SECONDS)
        self._ray.kill(self._actor)


class RayPlacement(Placement):
    def __init__(self, resolved: ResolvedJob) -> None:
        config = resolved.config
        for name in [*config.cpus, *config.gpus]:
            if name not in (*resolved.modules, _WORKERS):
                raise UsageError(unknown("scope in cpus or gpus:", name, [*resolved.modules, _WORKERS]))
        self.resolved, self._bundle = resolved, CodeBundle.pack(resolved)
        # Ray's CPUs are only an account, so a local one gets as many as the job asks for.
        self._cores = libraries.usable_cores()
        names = [*(scopes[0] for scopes in self.module_groups()), *[_WORKERS] * config.all_workers]
        cpus = sum(self._request(name)["num_cpus"] for name in names)
        self._exits = contextlib.ExitStack()
        self._ray = self._exits.enter_context(connected(config.ray_address, max(math.ceil(cpus), 1)))
        if config.ray_address is not None:
            workers = config.all_workers * self._request(_WORKERS)["num_cpus"]
            self._cores = int(self._ray.cluster_resources().get("CPU", 0) - workers)
        gpus = sum(self._request(name)["num_gpus"] for name in resolved.modules)
        if config.ray_address is None and gpus > self._ray.cluster_resources().get("GPU", 0):
            self.close()
            raise UsageError(f"The job asks for {gpus:g} GPUs, which is more than Ray found on this machine.")

    def _request(self, name: str) -> dict[str, float]:
        cpus, gpus = self.resolved.config.cpus.get(name, 1), self.resolved.config.gpus.get(name, 0)
        return {"num_cpus": convert(f"cpus.{name}", cpus, float), "num_gpus": convert(f"gpus.{name}", gpus, float)}

    def _start(self, name: str, build: Callable[..., Any], arguments: tuple, request: str) -> Host:
        call = build_call(self._bundle, self.resolved.config.threads, build, *arguments)
        return RayHost(self._ray, name, call, **self._request(request))

    def start_worker(self, name: str, build: Callable[..., Any], *arguments: Any) -> Host:
        return self._start(name, build, arguments, _WORKERS)

    def start_learners(self, name: str, build: Callable[..., Any], scopes: list[str]) -> Host:
        return self._start(name, build, (scopes,), scopes[0])

    def module_groups(self) -> list[list[str]]:
        """A module that asks for CPUs or GPUs has an actor to itself."""
        config = self.resolved.config
        alone = [scope for scope in self.resolved.modules if scope in config.cpus or scope in config.gpus]
        others = [scope for scope in self.resolved.modules if scope not in alone]
        return [[scope] for scope in alone] + self._dealt(others, self._cores - len(alone))

    def wait(self, hosts: Sequence[Any], seconds: float | None) -> list[Host]:
        ready, _ = self._ray.wait([host.pending for host in hosts], timeout=seconds)
        return [host for host in hosts if host.pending in ready]

    def close(self) -> None:
        self._exits.close()
