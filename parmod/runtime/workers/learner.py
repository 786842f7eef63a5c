"""Hosts the one training copy of a module."""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parmod.agents.offline import cloned_policy
from parmod.graphs.compiled import Compiled
from parmod.graphs.matmuls import BFLOAT16_FROM
from parmod.graphs.sharding.learners import Chief
from parmod.modules.base import Batch, Episode, RoundInfo
from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.buffer_files import BufferFiles
from parmod.runtime.checkpoints.format import Piece
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.dataset_buffers import DatasetBuffers
from parmod.runtime.workers.feeds import Delivery, feed_for, naming_lacking_columns
from parmod.runtime.workers.opponent_pool import Pool
from parmod.runtime.workers.read_modules import ReadModules
from parmod.runtime.workers.sharding_check import ShardingCheck
from parmod.state import live_settings, module_state
from parmod.state.parts import require_same_standardising
from parmod.state.replica import ReplicaLink
from parmod.state.walker import StateTree, is_under
from parmod.system import devices, files, machine
from parmod.system.temporary import scratch_prefix
from parmod.utils import archive, caller, findings, nest
from parmod.utils.arithmetic import Arithmetic
from parmod.utils.context import job_context
from parmod.utils.errors import NonFiniteError, StateError, UsageError
from parmod.utils.seeding import GlobalStream

logger = logging.getLogger(__name__)


class Learner:
    def __init__(self, resolved: ResolvedJob, scope: str, chief: Chief | None) -> None:
        self._scope, self._jobdir = scope, resolved.jobdir
        self._arithmetic = Arithmetic(resolved.config.precision, chief)
        self._stream = GlobalStream(0)  # build_module seeds it
        self.device = devices.claim(resolved.config.device_of(scope), scope)
        with self._stream, devices.on(self.device):
            self._read = ReadModules(resolved, scope)
            self.module = resolved.build_module(scope, learns=True, replicas=self._read.modules)
        self._read.withhold_from(self.module)
        tree = StateTree(self.module)
        if tree.unbuilt:
            raise StateError(
                f"{type(self.module).__name__}.{tree.unbuilt[0]} has not created its variables yet, so neither "
                "replicas nor checkpoints could hold them. Call it once in __init__, for example on spec.zero_obs()."
            )
        if (inputs := getattr(self.module, "_trained_inputs", None)) and inputs.statistics:
            raise UsageError(
                f"{scope} loads params that were trained under NormalizeObservation, whose statistics this job's envs "
                f"would lack. Start from their job with {caller.option('init_from')}."
            )
        self._as_built = module_state.constants(tree)
        self._live_parts = module_state.live_parts(tree)
        self._has_trained = False
        self.has_optimizer = bool(tree.optimizers)
        has_updates = self.has_optimizer or scope == resolved.acting_scope
        self._must_check_bfloat16 = has_updates and resolved.config.precision == "bfloat16"
        is_policy = scope == resolved.acting_scope or bool(resolved.modules[scope].agents)
        self._sharding_check = ShardingCheck(self.module, self._arithmetic, must_shard=is_policy) if chief else None
        self._link = ReplicaLink(self.module, self.module._replicated())
        self._target_link = ReplicaLink(self.module, self.module.target_scopes)
        self._has_helpers = resolved.config.mode == "async" and resolved.config.helpers > 0
        self._pieces: Iterator[Piece] = iter(())
        self._digest = ""
        self._inbox: Path | None = None
        self._seen_config: Any = None
        self._outdated: set[str] = set()
        self._feed, self._dataset_buffers = feed_for(resolved, scope, self.module), DatasetBuffers(scope)
        self._pool = Pool(resolved.pool_size_of(scope), resolved.config.pool_every)

    def weights(self) -> dict[str, Any]:
        return self._current_weights() | self._pool.get_state()

    def _current_weights(self) -> dict[str, Any]:
        return self._link.read() | self._feed.progress()

    def read_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes the weights of the modules that this one reads."""
        self._read.load(weights)

    def learn(
        self, batch: Batch, info: RoundInfo, by_scope: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """One round. Returns the metrics by their names in the job, and the new weights for the replicas."""
        self._pool.add_if_due(info.env_steps - batch["reward"].size, self._current_weights)
        self._read.begin_round(info.env_steps)
        if self._sharding_check:
            self._sharding_check.before_round()
        with self._stream, job_context(self._jobdir), self._arithmetic:
            self.module._begin_round(info.env_steps)  # also without a batch, as its replicas go on acting
            deliveries = self._feed.deliveries(batch, info, by_scope)
            reports = [self._train_on(delivery, info.env_steps) for delivery in deliveries]
        self._read.require_unchanged()
        if reports:
            self._check_after_training(any(reports))
            reports.append(self.module._round_report())
        metrics, bare = _merged(reports) | self._feed.metrics(), type(self.module).unscoped_metrics
        return {
            name if name in bare else f"{self._scope}/{name}": value for name, value in metrics.items()
        }, self.weights()

    def within_round(self, job_steps: int, work: Callable[[], Any]) -> Any:
        """For an update that comes before `learn`, as part of the rollout's call."""
        self._read.begin_round(job_steps)
        with job_context(self._jobdir), self._arithmetic:  # a trace may not draw from the global stream
            self.module._begin_round(job_steps)
            return work()

    def _train_on(self, delivery: Delivery, job_steps: int) -> dict[str, Any]:
        batch, info, late_cuts = delivery
        if late_cuts is not None and late_cuts.any():
            self.module.cut_episodes(late_cuts)
        with self._feed.explaining(batch):
            self._dataset_buffers.store(self.module, nest.read_only(batch), info)
            if not self._has_helpers:
                for task in self.module.side_tasks():
                    self.module.finish_side_task(self.module.run_side_task(task))
            return self._checked(self.module.train(), job_steps)

    def _check_after_training(self, has_metrics: bool) -> None:
        if not self._has_trained:  # so that a module which cannot be saved fails now, and not minutes later
            self._has_trained = True
            self._saveable_tree()
        self._report_outdated_settings()
        if self._sharding_check and self._sharding_check.is_settled():
            self._sharding_check = None
        if self._must_check_bfloat16 and (
            self._arithmetic.has_compiled or (has_metrics and not _compiles(self.module))
        ):
            self._report_unused_precision()

    def _report_unused_precision(self) -> None:
        self._must_check_bfloat16 = False
        if not machine.has_bfloat16(self.device):
            logger.warning("This machine has no bfloat16 instructions, so precision=bfloat16 can only slow it down.")
        elif not self._arithmetic.has_used_bfloat16:
            logger.warning(
                "precision=bfloat16 has changed nothing in the first update of %s. It acts in pm.compiled methods, on "
                "products of matrices that have at least %d rows and columns.",
                self._scope,
                BFLOAT16_FROM,
            )

    def _report_outdated_settings(self) -> None:
        config = getattr(self.module, "config", None)
        if config is self._seen_config and not live_settings.changed(self.module):
            return
        self._seen_config = config
        for name in sorted(set(live_settings.outdated(self.module)) - self._outdated):
            self._outdated.add(name)
            findings.refuse(
                "constant",
                f"{type(self.module).__name__} changed the setting {name} after __init__ had read it: what was built "
                "from it keeps the old value. Change it before that, or change the part that was built.",
            )

    @property
    def traces(self) -> int:
        """How often it has traced a compiled method."""
        return self._arithmetic.traces

    def gpu_model(self) -> str | None:
        return devices.model_of(self.device)

    def is_deterministic(self) -> bool:
        return not devices.is_gpu(self.device) or devices.wants_determinism()

    def _checked(self, metrics: Any, env_steps: int) -> dict[str, np.ndarray]:
        try:
            arrays = {str(name): np.array(value, np.float64) for name, value in (metrics or {}).items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self._scope}.train() must return numbers or arrays by name, not {metrics!r}."
            ) from error
        for name, array in arrays.items():
            if "loss" in name.lower() and not (np.isfinite(array).all() if array.ndim else math.isfinite(array)):
                raise NonFiniteError(f"{self._scope}: {name} is NaN or infinite at step {env_steps}.")
        return arrays

    def acts(self) -> bool:
        return hasattr(self.module, "act")

    def annotates(self) -> bool:
        return self.module._overrides("annotate")

    def begin_dataset(self, steps: int) -> bool:
        return self._dataset_buffers.begin(self.module, steps)

    def take_recorded(self, batch: Batch, episodes: list[tuple], previous: Batch | None) -> None:
        info = RoundInfo(episodes=tuple(Episode(*fields) for fields in episodes))
        with self._stream, job_context(self._jobdir), self._arithmetic, naming_lacking_columns(self.module, batch):
            self.module.store_transitions(nest.read_only(self._feed.recorded(batch, previous)), info)

    def end_dataset(self) -> bool:
        return self._dataset_buffers.end()

    def held_out_losses(self, batch: Batch, previous: Batch | None) -> dict[str, float]:
        """Draws of random numbers are undone, so that how often a job evaluates changes nothing."""
        if not self.module._overrides("held_out_losses"):
            return {}
        states = self._stream.get_state(), self.module.rng.bit_generator.state
        with self._stream, job_context(self._jobdir), self._arithmetic:
            losses = self.module.held_out_losses(nest.read_only(self._feed.recorded(batch, previous)))
        self._stream.set_state(states[0])
        self.module.rng.bit_generator.state = states[1]
        if not isinstance(losses, Mapping | None):
            raise UsageError(f'{self._scope}.held_out_losses must return losses by name, as in {{"loss": 0.5}}.')
        return {str(name): float(np.mean(value)) for name, value in (losses or {}).items()}

    def target_weights(self) -> dict[str, Any] | None:
        return self._target_link.read() if self.module._overrides("side_tasks") else None

    def side_tasks(self) -> list[Any]:
        with self._stream, job_context(self._jobdir), self._arithmetic:
            return self.module.side_tasks()

    def finish_side_task(self, result: Any) -> None:
        with self._stream, job_context(self._jobdir), self._arithmetic:
            self.module.finish_side_task(result)

    def cut_episodes(self, envs: np.ndarray) -> None:
        with self._arithmetic:
            self._feed.cut(envs)

    def begin_save(self, known_segments: set[str], env_steps: int) -> None:
        """Start a save, whose files the driver then pulls with `next_piece`, since no disk may be shared."""
        self._pieces = self._save(known_segments, env_steps)

    def next_piece(self) -> Piece | None:
        return next(self._pieces, None)

    def saved_digest(self) -> str:
        return self._digest

    def _saveable_tree(self) -> StateTree:
        tree = StateTree(self.module)
        late = module_state.live_parts(tree) - self._live_parts
        if late and not self.module._has_own_format:
            raise StateError(
                f"{type(self.module).__name__} created {min(late)} after __init__, so a resumed job would have "
                "nothing to restore it into. Create it in __init__, or keep its contents as arrays."
            )
        return tree

    def _save(self, known_segments: set[str], env_steps: int) -> Iterator[Piece]:
        tree = self._saveable_tree()
        module_state.check_finite(tree, self._scope, env_steps)
        with self._arithmetic:
            saved = module_state.capture(self.module, tree, self._as_built)
        waiting = self._feed.get_state() | self._pool.get_state()
        context = {"globals": self._stream.get_state(), "env_steps": env_steps, "format": migrate.FORMAT}
        data = archive.to_bytes(saved | waiting | context)
        for start in range(0, len(data), files.CHUNK_BYTES):
            yield Piece(f"{self._scope}.npz", data[start : start + files.CHUNK_BYTES])
        buffers = BufferFiles(self._scope, tree.buffers)
        yield from buffers.save(known_segments)
        self._digest = archive.digest(
            [sorted(saved["state"].items()), saved["own"], buffers.digests, *waiting.values()]
        )

    def receive(self, name: str, data: bytes) -> Path:
        """Append to a file in a private stand-in for the job folder, and return that folder."""
        self._inbox = self._inbox or Path(tempfile.mkdtemp(prefix=scratch_prefix()))
        path = files.inside(self._inbox, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.naming_failures(path), path.open("ab") as file:
            file.write(data)
        return self._inbox

    def restore(self, jobdir: Path, checkpoint: str, lost_segments: set[str], settings_changed: bool) -> None:
        saved = migrate.module_state(archive.read(jobdir / checkpoint / f"{self._scope}.npz"))
        with self._stream, job_context(self._jobdir), self._arithmetic:
            module_state.restore(self.module, saved, settings_changed=settings_changed)
            BufferFiles(self._scope, StateTree(self.module).buffers).restore(jobdir, checkpoint, lost_segments)
        self._stream.set_state(saved["globals"])
        self._feed.set_state(saved)
        self._pool.restore(self._upgraded_pool(saved))
        self._empty_inbox()

    def _upgraded_pool(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        versions = saved.get("pool", [])
        if saved["format"] == migrate.FORMAT or not (versions and self._pool.get_state()):
            return versions
        declared = self.module._declared_for_replicas()
        parts, others = self._link.vector_parts(), self._link.read()["others"]
        always = [path for path in parts if is_under(path, declared)]
        return [migrate.pool_version(version, parts, saved["state"], always, others) for version in versions]

    def init_from(self, saved: Mapping[str, Any], parts: Sequence[str], source_settings: Mapping[str, Any]) -> None:
        with self._stream, job_context(self._jobdir), self._arithmetic:
            if cloned_policy.MARK in saved["state"] and not parts:
                cloned_policy.take_policy(self.module, saved, source_settings)
                return
            if not (parts or saved["own"] or saved["version"] != self.module.state_version):  # or paths may differ
                require_same_standardising(self.module, saved["state"])
            module_state.take_weights(self.module, saved, parts)

    def close(self) -> None:
        self._empty_inbox()
        self.module._close()

    def _empty_inbox(self) -> None:
        if self._inbox:
            shutil.rmtree(self._inbox, ignore_errors=True)
            self._inbox = None


def _merged(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each number, and all values of each histogram."""
    by_name: dict[str, list] = {}
    for report in reports:
        for name, value in report.items():
            by_name.setdefault(name, []).append(value)
    return {
        name: values[0] if len(values) == 1 else np.concatenate(values, None) if np.ndim(values[0]) else np.mean(values)
        for name, values in by_name.items()
    }


def _compiles(module: Any) -> bool:
    members = [member for cls in type(module).__mro__ for member in vars(cls).values()]
    return any(isinstance(member, Compiled) and member.options["jit"] for member in members)
