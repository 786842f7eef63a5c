"""The ray placement: every worker is an actor, and the modules share a few more. No disk is assumed to be shared."""

import contextlib
import logging
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements.base import Host, Placement
from parmod.runtime.placements.ray_cluster import connected, is_in_an_actor
from parmod.runtime.placements.rendezvous import RayRendezvous
from parmod.runtime.placements.rpc import CodeBundle, Server, build_call
from parmod.system import devices, fast_import, machine
from parmod.system.signals import take_signals_from_ray
from parmod.utils.errors import HostLostError, UsageError, unknown
from parmod.utils.settings import convert

logger = logging.getLogger(__name__)
_CLOSE_SECONDS = 3.0
WORKERS = "workers"


def prepare_actor_process(*, sees_gpus: bool) -> None:
    """Set up the process of one of parmod's own actors, before TensorFlow loads in it."""
    take_signals_from_ray()
    fast_import.allow_lazy_modules()
    if not sees_gpus:  # Ray hides none from an actor that asks for none
        devices.hide_gpus()


class ParmodActor(Server):
    def __init__(self, name: str, *, sees_gpus: bool) -> None:
        prepare_actor_process(sees_gpus=sees_gpus)
        super().__init__(name)


class RayHost:
    shares_disk = False

    def __init__(self, ray: Any, name: str, build: tuple, *, sees_gpus: bool, **resources: float) -> None:
        self.name, self._ray = name, ray
        actor = ray.remote(ParmodActor).options(max_restarts=0, scheduling_strategy="SPREAD", **resources)
        self._actor = actor.remote(name, sees_gpus=sees_gpus)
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


def ray_requests(resolved: ResolvedJob) -> dict[str, dict[str, float]]:
    """The CPUs and GPUs of each module, and of a worker. A module whose device is a GPU gets one."""
    config, names = resolved.config, [*resolved.modules, WORKERS]
    if name := next((name for name in [*config.cpus, *config.gpus] if name not in names), None):
        raise UsageError(unknown("scope in cpus or gpus:", name, names))
    requests = {}
    for name in names:
        device = config.device_of(name)
        gpus = convert(f"gpus.{name}", config.gpus.get(name, int(devices.is_gpu(device))), float)
        if device == devices.CPU and gpus:
            raise UsageError(f"gpus.{name} asks Ray for a GPU, but {name}.device is cpu. Set gpus.{name}=0.")
        if devices.is_gpu(device) and device != "gpu:0" and gpus <= 1:
            raise UsageError(f"Ray chooses the GPU, so {name}.device cannot be {device}. Set it to gpu.")
        requests[name] = {"num_cpus": convert(f"cpus.{name}", config.cpus.get(name, 1), float), "num_gpus": gpus}
    return requests


def require_gpus(ray: Any, count: float, *, is_local: bool) -> None:
    """Refuse more GPUs than a local Ray has. For a cluster, which may grow, only warn."""
    if count > (found := ray.cluster_resources().get("GPU", 0)):
        lack = f"The job asks for {count:g} GPU{'s' * (count > 1)}, and Ray has {found:g}"
        if is_local:
            raise UsageError(f"{lack} on this machine.")
        logger.warning("%s. It waits for the cluster to grow.", lack)


class RayPlacement(Placement):
    def __init__(self, resolved: ResolvedJob) -> None:
        config, self._requests = resolved.config, ray_requests(resolved)
        self.resolved, self._bundle = resolved, CodeBundle.pack(resolved)
        # Ray's CPUs are logical resources, so a local Ray gets as many as the job asks for.
        self._cores = machine.usable_cores()
        names = [*map(self._neediest, self.module_groups())] * config.learners + [WORKERS] * config.all_workers
        cpus, gpus = (sum(self._requests[name][kind] for name in names) for kind in ("num_cpus", "num_gpus"))
        with contextlib.ExitStack() as exits:
            self._ray = exits.enter_context(connected(config.ray_cluster, max(math.ceil(cpus), 1)))
            require_gpus(self._ray, gpus, is_local=config.ray_cluster is None)
            if config.ray_cluster:
                workers = config.all_workers * self._requests[WORKERS]["num_cpus"]
                self._cores = int(self._ray.cluster_resources().get("CPU", 0) - workers)
            self._exits = exits.pop_all()

    def _start(self, name: str, build: Callable[..., Any], arguments: tuple, scope: str) -> Host:
        call, request = build_call(self._bundle, self.resolved.config.threads, build, *arguments), self._requests[scope]
        # On this machine a module sees what it would in any other placement. Others must ask.
        is_local_module = scope != WORKERS and self.resolved.config.ray_cluster is None and not is_in_an_actor()
        return RayHost(self._ray, name, call, sees_gpus=bool(request["num_gpus"] or is_local_module), **request)

    def start_worker(self, name: str, build: Callable[..., Any], *arguments: Any) -> Host:
        return self._start(name, build, arguments, WORKERS)

    def start_learners(self, name: str, build: Callable[..., Any], scopes: list[str]) -> Host:
        return self._start(name, build, (scopes,), self._neediest(scopes))

    def start_assistant(self, name: str, build: Callable[..., Any], rank: int) -> Host:
        scope = self._neediest(list(self.resolved.modules))
        sees_only_its_gpu = bool(self._requests[scope]["num_gpus"])
        return self._start(name, build, (rank, 0 if sees_only_its_gpu else rank), scope)

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[RayRendezvous]:
        is_on_one_machine = sum(node["Alive"] for node in self._ray.nodes()) == 1
        rendezvous = RayRendezvous(f"parmod/{secrets.token_hex(8)}/", is_on_one_machine)
        try:
            yield rendezvous
        finally:
            rendezvous.clear()

    def _neediest(self, scopes: list[str]) -> str:
        return max(scopes, key=lambda scope: (self._requests[scope]["num_gpus"], self._requests[scope]["num_cpus"]))

    def _spread_modules(self) -> list[list[str]]:
        """A module that asks for CPUs or GPUs has an actor to itself."""
        config = self.resolved.config
        named = {*config.cpus, *config.gpus, *(name for name, request in self._requests.items() if request["num_gpus"])}
        alone = [scope for scope in self.resolved.modules if scope in named]
        others = [scope for scope in self.resolved.modules if scope not in alone]
        return [[scope] for scope in alone] + self._round_robin(others, self._cores - len(alone))

    def wait(self, hosts: Sequence[Any], seconds: float | None) -> list[Host]:
        ready, _ = self._ray.wait([host.pending for host in hosts], timeout=seconds)
        return [host for host in hosts if host.pending in ready]

    def close(self) -> None:
        self._exits.close()
