"""The round loop: collect, learn, log, evaluate, checkpoint."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.envs.episode_info import split_episode
from parmod.envs.stored_spaces import store_spaces
from parmod.modules.base import Episode, RoundInfo
from parmod.ope.seen_episodes import Seen, merged
from parmod.runtime.checkpoints import migrate, overwritten_job
from parmod.runtime.checkpoints.backup import Backups
from parmod.runtime.checkpoints.folder import JobFolder, has_score
from parmod.runtime.checkpoints.format import JOB_FILE, WORKERS_FILE, Checkpoint, Manifest, Piece
from parmod.runtime.checkpoints.metrics import Averages, MetricsWriter
from parmod.runtime.config.spec import Callback
from parmod.runtime.config.stored_settings import without_folders, without_secrets
from parmod.runtime.loop import code_digests, job_datasets, scores
from parmod.runtime.loop.collectors import open_collector
from parmod.runtime.loop.constraints import Constraints
from parmod.runtime.loop.evaluations import Evaluations
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.loop.time_split import time_split
from parmod.runtime.placements.base import Placement
from parmod.runtime.workers.worker import Rollout
from parmod.system import machine
from parmod.utils import archive, caller
from parmod.utils.nest import leaves
from parmod.utils.stopwatch import Seconds, Stopwatch

logger = logging.getLogger(__name__)
# Changes to these start new episodes. After the first kind, normalising wrappers keep their statistics.
_COUNT_ENVS = {"workers", "envs_per_worker", "info_keys", "mode", "returns", "policies", "teams"}
_COUNT_ENVS |= {"self_play", "pool_size"}
_DEFINE_ENVS = {"vector", "env_kwargs", "preprocessors"}
_DEFINE_SCORES = {*_DEFINE_ENVS, "returns", "policies", "teams"}


@dataclass
class Progress:
    round: int = 0
    env_steps: int = 0
    wall_s: float = 0.0
    episode_return: float | None = None  # the last one logged
    best: dict[str, Any] | None = None
    ended_early_for: int | None = None  # the `steps` that the job had when a callback finished it
    former_bests: list[int] = dataclasses.field(default_factory=list)  # rounds, which are never pruned

    def reset_best(self) -> None:
        """For when the scores so far cannot be compared with those to come. The best checkpoint is kept."""
        if self.best:
            logger.info("The best is now judged anew. The checkpoint at %d steps is kept.", self.best["env_steps"])
            self.former_bests, self.best = sorted({*self.former_bests, self.best["round"]}), None

    def is_finished(self, steps: int) -> bool:
        return self.env_steps >= steps or self.ended_early_for == steps

    @classmethod
    def of(cls, checkpoint: Checkpoint, code: code_digests.Digests) -> "Progress":
        """A job goes on if the callbacks that ended it are not those in today's `code`."""
        progress = cls(**{field.name: checkpoint.manifest[field.name] for field in dataclasses.fields(cls)})
        if not has_score(progress.best):
            progress.best = None
        if not code_digests.has_same_callbacks(checkpoint.manifest["code"], code):
            progress.ended_early_for = None
        return progress


class Trainer:
    """A job's live state. `record` is its job.json, whose `exact` and `resumed_from` go into each checkpoint."""

    def __init__(
        self,
        placement: Placement,
        folder: JobFolder,
        record: dict[str, Any],
        callbacks: Sequence[Callback],
        backups: Backups,
        code: code_digests.Digests,
    ) -> None:
        resolved = placement.resolved
        self.resolved, self.folder, self.record = resolved, folder, record
        self.progress = Progress()
        self.last_checkpoint: Checkpoint | None = None
        self.is_between_rounds = False  # and so fit for a checkpoint
        self._callbacks, self._backups = callbacks, backups
        self.env_failures: list[str] = []  # why any envs could not be restored
        self.other_flaws: list[str] = []  # what else keeps a resume from being exact
        self.code = code
        self._mask_size: int | None = None
        self._seen: list[Seen] = []  # the recorded episodes that the weights know
        self._averages, self._stopwatch = Averages(), Stopwatch()
        self._info_log = scores.InfoLog(resolved.config, resolved.env_name)
        self._log_sizes: dict[str, int] = {}
        self._writer: MetricsWriter | None = None
        self._prefills = job_datasets.Prefills(resolved)
        self.hosts = HostGroup(resolved, placement)
        try:
            self.collector = open_collector(resolved, self.hosts, backups)
        except BaseException:
            self.hosts.close()
            raise
        self._constraints = Constraints(resolved) if resolved.config.constraints else None
        self._evaluations = Evaluations(resolved, self.collector, self._constraints)

    def read_data(self, checkpoint: Checkpoint | None) -> None:
        """Read any dataset or prefill. It comes before `restore`, and writes nothing."""
        self.collector.prepare(checkpoint.manifest if checkpoint else None)
        if not (checkpoint and checkpoint.round):
            self._prefills.read()
        self.add_seen([*self.collector.seen, *self._prefills.seen()])

    def add_seen(self, datasets: Sequence[tuple]) -> None:
        self._seen = merged(self._seen, datasets)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a verified checkpoint, writing nothing."""
        manifest = checkpoint.manifest
        changes = self.resolved.changes_since(manifest["settings"]).keys()
        edited = code_digests.edited(manifest["code"], self.code)
        self.hosts.restore_learners(checkpoint, bool(changes))
        state = migrate.job_state(archive.read(checkpoint.folder / JOB_FILE))
        self.other_flaws = self._flaws(manifest, state, changes, edited)
        self.progress, self.last_checkpoint = Progress.of(checkpoint, self.code), checkpoint
        self._averages, self._log_sizes = Averages(state["averages"]), state["log_sizes"]
        self._mask_size, self._info_log.seen = state["mask_size"], set(state["info_seen"])
        self.add_seen(state["seen"] or ())
        if self._constraints:
            self._constraints.set_state(state["constraints"])
        self._forget_outdated_scores(manifest, edited)
        self._warn_of_spent_ramps(manifest["settings"]["job"]["steps"])
        self._restore_envs(checkpoint, state["env_statistics"], changes)

    def _warn_of_spent_ramps(self, earlier_steps: int) -> None:
        steps = self.resolved.config.steps
        for scope, module in self.resolved.modules.items():
            length = getattr(module.config, "anneal_steps", None)
            if length and earlier_steps <= length < steps and "lr" not in getattr(module.config, "schedules", ()):
                remedy = f"{caller.assignment(f'{scope}.anneal_steps', steps)} and {caller.switch('allow_changes')}"
                logger.warning(
                    "The lr of %s is at 2%% from step %d on. To go on at a higher rate, add %s.", scope, length, remedy
                )

    def _flaws(self, manifest: Manifest, state: dict[str, Any], changes: Set[str], edited: list[str]) -> list[str]:
        flaws = [f"{code_digests.described(name)} has been edited" for name in edited]
        if changed := changes - _DEFINE_ENVS - self.collector.restarting(_COUNT_ENVS):
            flaws.append(f"{', '.join(sorted(changed))} changed on the way")
        has_images = any(space.is_image or len(space.shape) > 2 for space in leaves(self.resolved.spec.obs))
        if upgrades := manifest["changed_since"] + manifest["changed_for_images"] * has_images:
            flaws.append(f"parmod has changed since this job began ({'; '.join(upgrades)})")
        before, now = state["module_spaces"], self.resolved.stored_module_spaces()
        for scope in self.resolved.modules:
            if archive.digest(before.get(scope)) != archive.digest(now.get(scope)):
                flaws.append(f"the spec of {scope} has changed")
        return flaws

    def _forget_outdated_scores(self, manifest: Manifest, edited: list[str]) -> None:
        before, now = without_secrets(manifest["settings"])["job"], self.resolved.stored()["job"]
        is_env_edited = any(name.endswith(self.resolved.env_name) for name in edited)
        if is_env_edited or any(before[key] != now[key] for key in _DEFINE_SCORES):  # the scores are another task's
            self.progress.reset_best()
            self.progress.episode_return, self._averages = None, Averages()
        elif scores.ranks_differently(before, now) or code_digests.has_other_eval_env(manifest["code"], self.code):
            self.progress.reset_best()
        self._averages.forget(
            scores.INFO + key for key, reduction in before["log_info"].items() if now["log_info"].get(key) != reduction
        )

    def _restore_envs(self, checkpoint: Checkpoint, statistics: list, changes: Set[str]) -> None:
        state = migrate.collector_state(archive.read(checkpoint.folder / WORKERS_FILE))
        if not self.collector.restarting((_COUNT_ENVS | _DEFINE_ENVS) & changes):
            self.env_failures = self.collector.set_state(state)
            return
        before = checkpoint.manifest["settings"]["job"]
        self.hosts.call_learners("cut_episodes", np.ones(before["workers"] * before["envs_per_worker"], bool))
        self.env_failures = ["its settings have changed"]
        if not _DEFINE_ENVS & changes:
            self.collector.set_env_statistics(statistics)
            self.collector.succeed(state)

    def begin(self) -> None:
        """Start writing: cut the logs back to the checkpoint, or write the first one."""
        steps, tensorboard = self.progress.env_steps, self.resolved.config.tensorboard
        self._writer = MetricsWriter(
            self.folder.path, self._log_sizes, steps, tensorboard=tensorboard, record=self.record
        )
        config = self.resolved.config
        if not config.eval_every and (config.best_by, config.best_mode) != ("eval_return", "max"):
            logger.warning("With eval_every=0 there are no evaluations, so best_by and best_mode pick nothing.")
        self._weights = self.hosts.first_weights()
        self._began_at = self._saved_at = time.monotonic()
        self._zero_time = self._saved_at - self.progress.wall_s
        self.is_between_rounds = True
        if self.last_checkpoint is None:
            self.checkpoint()
        else:
            self._prune()

    @property
    def is_finished(self) -> bool:
        return self.progress.is_finished(self.resolved.config.steps)

    def advance(self) -> Rollout | None:
        """One round. In async mode there is none if the workers' batches have not come yet."""
        config, progress = self.resolved.config, self.progress
        self.is_between_rounds = False
        if not progress.round:
            self._prefills.normalise_like(self.collector)
        with self._stopwatch.timing("collecting"):
            rollout = self.collector.next_rollout(self._weights, progress.round, progress.env_steps)
        if rollout is None:
            self.is_between_rounds = True
            return None
        steps_before, ended = progress.env_steps, list(map(split_episode, rollout.episodes))
        episodes = tuple(Episode._make(fields) for fields, _ in ended)
        steps = self.collector.steps_in(rollout)
        info = RoundInfo(steps_before + steps, progress.round + 1, rollout.weights_version, episodes)
        if not progress.round:
            self._prefills.store(self.hosts, self._weights, rollout.batch)
        self._mask_size = self.collector.mask_size(rollout)
        if self._constraints:
            rollout = rollout._replace(batch=self._constraints.with_costs(rollout.batch, steps_before))
            self._constraints.note_episodes(episode_info for _, episode_info in ended)
            info = info._replace(penalty=self._constraints.penalty)
        with self._stopwatch.timing("learning"):
            metrics, self._weights = self.hosts.learn(rollout.batch, info, rollout.by_scope or {})
        with self._stopwatch.timing("collecting"):
            self.collector.finish_round(self._averages)
        progress.round, progress.env_steps = info.round, info.env_steps
        self._averages.add_episodes(episodes)
        scores.add_agent_returns(self.resolved.team, rollout.episodes, self._averages)
        self._info_log.add((episode_info for _, episode_info in ended), self._averages)
        for name, value in (metrics | self._probe(info)).items():
            self._averages.add(name, value)

        def is_due(interval: int) -> bool:
            return interval > 0 and (self.is_finished or progress.env_steps // interval > steps_before // interval)

        is_best = is_due(config.eval_every) and self._evaluate()
        if is_due(config.log_every) or is_due(config.eval_every):
            self._log()
        if self.is_finished:
            for scope in self.without_a_batch():
                logger.warning("%s has learned nothing: its steps never filled a batch.", scope)
        self.is_between_rounds = True
        is_overdue = 0 < config.checkpoint_minutes * 60 <= time.monotonic() - self._saved_at
        if is_best or is_overdue or is_due(config.checkpoint_every) or self.is_finished:
            self.checkpoint()
        return rollout

    def _probe(self, info: RoundInfo) -> dict[str, float]:
        """Returns the metrics of any constraints."""
        if not self._constraints:
            return {}
        names = (f"multiplier/{key}" for key in self.resolved.config.constraints)
        metrics = dict(zip(names, info.penalty.multipliers, strict=True))
        if self._constraints.is_probe_due(info.env_steps):
            with self._stopwatch.timing("evaluation"):
                metrics |= self._constraints.probe(self._weights, info.env_steps, self.collector.env_statistics())
        return metrics

    def without_a_batch(self) -> list[str]:
        """The modules whose own steps have not yet filled one."""
        return [scope for scope, weights in self._weights.items() if weights.get("own_steps") == 0]

    def _evaluate(self) -> bool:
        """Returns whether this is the best policy so far."""
        progress, config = self.progress, self.resolved.config
        metrics, shown = self.judge()
        if "eval_return" in metrics and self._averages.reports_success:
            metrics.setdefault("eval_success", 0.0)
        self._info_log.seen |= self._evaluations.keys_seen
        for name, value in metrics.items():
            self._averages.add(name, value)
        if not metrics:
            return False
        logger.info("Evaluation at %d steps: %s", progress.env_steps, shown)
        if not math.isfinite(metrics.get("eval_return", 0)):
            name = self.resolved.for_evaluation()[0].env_name
            logger.warning("%s paid a NaN or infinite reward in evaluation, so it has no score.", name)
            return False
        progress.episode_return = self.collector.training_return(metrics, progress.episode_return)
        if best := scores.as_best(metrics, progress.best, config):
            progress.best = {"round": progress.round, "env_steps": progress.env_steps} | best
        if config.constraints and self.is_finished:
            scores.tell_outcome(progress.best, shown)
        return best is not None

    def judge(self) -> tuple[dict[str, float], str]:
        with self._stopwatch.timing("evaluation"):
            return self._evaluations.run(self._weights, self.progress.env_steps, self._info_log.seen)

    def _log(self) -> None:
        assert self._writer is not None
        progress = self.progress
        means, histograms = self._averages.take()
        wall_s = round(time.monotonic() - self._zero_time, 3)
        line = {"round": progress.round, "env_steps": progress.env_steps, "wall_s": wall_s} | means
        self._writer.write(line, histograms)
        progress.episode_return = means.get("episode_return", progress.episode_return)
        if any([_is_true(callback(dict(line))) for callback in self._callbacks]):  # noqa: C419 (all must be called)
            progress.ended_early_for = self.resolved.config.steps
        self._info_log.name_missing_keys(is_last_chance=self.is_finished)

    def checkpoint(self) -> Checkpoint:
        progress, last = self.progress, self.last_checkpoint
        if last is None or last.round != progress.round:
            self.folder.require_in_place()
            progress.wall_s = round(time.monotonic() - self._zero_time, 3)
            known = set(last.manifest["segments"]) - last.lost_segments if last else set()
            last = self.last_checkpoint = self.folder.checkpoints.commit(
                progress.round, self._pieces(known), self._describe
            )
            self._prune()
            overwritten_job.settle(self.folder)
            self._saved_at = time.monotonic()
            logger.debug("Checkpoint at %d steps", progress.env_steps)
        return last

    def _pieces(self, known_segments: set[str]) -> Iterator[Piece]:
        assert self._writer is not None
        yield from self.hosts.save_learners(known_segments, self.progress.env_steps)
        yield Piece(WORKERS_FILE, archive.to_bytes(self.collector.get_state()))
        state = {
            "averages": self._averages.get_state(),
            "log_sizes": self._writer.sync(),
            "spaces": store_spaces(self.resolved.spec),
            "mask_size": self._mask_size,
            "module_spaces": self.resolved.stored_module_spaces(),
            "own_steps": {scope: part["own_steps"] for scope, part in self._weights.items() if "own_steps" in part},
            "seen": list(map(tuple, self._seen)),
            "info_seen": sorted(self._info_log.seen),
            "env_statistics": self.collector.env_statistics(),
            "constraints": self._constraints and self._constraints.get_state(),
        }
        yield Piece(JOB_FILE, archive.to_bytes(state))

    def _describe(self) -> dict[str, Any]:
        lineage = {key: self.record[key] for key in ("id", "exact", "resumed_from", "init_from")}
        lineage |= {"settings": without_folders(self.record["settings"]), "code": self.code}
        lineage |= {"dataset": self.collector.data_facts(), "seconds": self._time_split()}
        machine = self.machine() | {"threads": str(self.resolved.config.threads)}
        return dataclasses.asdict(self.progress) | {"digest": self.hosts.saved_digest(), "machine": machine} | lineage

    def _time_split(self) -> Seconds:
        total, in_turn = time.monotonic() - self._began_at, self.resolved.config.placement == "inline"
        hosts = self.collector.seconds_spent(), self.hosts.learners_seconds()
        return time_split(total, self._stopwatch.seconds, *hosts, in_turn=in_turn)

    def machine(self) -> dict[str, str]:
        """Describes this machine, and the GPUs that the modules learn on, which may be on other nodes."""
        models = [f"{model} for {scope}" for scope, model in self.hosts.call_learners("gpu_model").items() if model]
        return machine.describe_machine() | {"gpu": ", ".join(models) or "none"}

    def _prune(self) -> None:
        self._backups.prune_and_upload(self.folder.checkpoints, self.resolved.config.keep_checkpoints, self.record)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # in reverse, and all even if one fails
            for part in (self._prefills, self.collector, self.hosts, self._writer):
                if part is not None:
                    closing.callback(part.close)


def _is_true(answer: Any) -> bool:
    """A boolean of Python, NumPy or TensorFlow. A count or a handle that a callback happens to return is none."""
    return answer is True or (getattr(getattr(answer, "dtype", None), "name", None) == "bool" and bool(answer))
