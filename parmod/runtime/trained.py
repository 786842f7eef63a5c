"""Opens a trained job's modules, without reading their buffers."""

import logging
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parmod.runtime.checkpoints import JOB_FILE, Checkpoint, read_checkpoint
from parmod.runtime.envs.making import is_registered
from parmod.runtime.job import Job
from parmod.runtime.jobdir import JobFolder
from parmod.runtime.plan import Plan, Stored, make_plan
from parmod.stores.parameters import is_url
from parmod.utils import archive, libraries, nest, registry
from parmod.utils.errors import ParmodError, UsageError, unknown
from parmod.utils.seeding import GlobalStream

if TYPE_CHECKING:
    from parmod.runtime.team import Team

logger = logging.getLogger(__name__)


def job_for(stored: Stored, folder: Path | str, known: Job | None = None, *, needs_env: bool = True) -> Job:
    """The job that `stored` describes, from `known` or from registered names. Nothing stored is ever imported."""
    if known is not None:
        if known.identity != Job.identity_of(stored):
            raise UsageError(f"{folder} belongs to another job: {Job.identity_of(stored)}, not {known.identity}.")
        modules = {scope: recipe.source for scope, recipe in known.modules.items()}
        return Job(known.env, modules, jobdir=folder, callbacks=known.callbacks, mirror=known.mirror)
    names = {scope: module["name"] for scope, module in stored["modules"].items()}
    missing = [name for name in names.values() if registry.canonical_name("module", name) is None]
    env = stored["env"]
    if not is_registered(env) and needs_env:
        missing.append(env)
    if missing:
        raise UsageError(
            f"The job in {folder} uses {', '.join(map(repr, missing))}, which is not registered. Open it "
            "through its job script, or add --import MODULE for the module that registers or defines the job."
        )
    return Job(env if is_registered(env) else _unknown_env(env), names, jobdir=folder)


def _unknown_env(name: str) -> Any:
    def refuse(**_arguments: Any) -> None:
        raise UsageError(f"The env {name!r} is needed here, but is not registered. Pass job= to pm.load.")

    return refuse


def read_whole(folder: JobFolder, *, best: bool) -> tuple[Checkpoint, dict[str, bytes]]:
    """The newest or the best checkpoint, and its files but the buffers'. The job may be running."""
    folder.require_record()
    candidates, latest = folder.checkpoints.newest_first(), -1
    while newest := next(candidates, None):
        checkpoint, latest = newest, max(latest, newest.round)
        if best and newest.manifest:
            if not (newest.manifest["best"] and math.isfinite(newest.manifest["best"]["mean_return"])):
                raise UsageError(f"The job in {folder.path} has no best checkpoint, because it was never evaluated.")
            checkpoint = read_checkpoint(folder.checkpoints.folder(newest.manifest["best"]["round"]))
        states = folder.checkpoints.read_states(checkpoint)
        if not checkpoint.problems:
            return checkpoint, states
        if checkpoint.was_pruned and next(folder.checkpoints.newest_first(), newest).round > latest:
            candidates = folder.checkpoints.newest_first()
        else:
            logger.warning("Passing over a damaged checkpoint: %s.", checkpoint.problems[0])
    raise ParmodError(f"{folder.path} has no whole checkpoint.")


def whole_checkpoint(folder: JobFolder, *, best: bool) -> Checkpoint:
    return read_whole(folder, best=best)[0]


@dataclass(frozen=True)
class Trained:
    plan: Plan
    checkpoint: Checkpoint
    modules: dict[str, Any]
    job_state: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(
        cls, jobdir: str | os.PathLike, *, best: bool = False, job: Job | None = None, needs_env: bool = True
    ) -> "Trained":
        """Without `needs_env`, the spaces come from the checkpoint if it has them."""
        folder = JobFolder.to_read(jobdir)
        checkpoint, states = read_whole(folder, best=best)
        stored, job_state = checkpoint.manifest["settings"], archive.from_bytes(states[JOB_FILE])
        spaces = None if needs_env else job_state.get("spaces")
        plan = make_plan(job_for(stored, folder.path, job, needs_env=spaces is None), stored, spaces)

        from parmod.runtime import module_state

        libraries.start_for_loading()
        with GlobalStream(0):
            modules = {scope: plan.build_module(scope) for scope in plan.modules}
            for scope, module in modules.items():
                module_state.restore(module, archive.from_bytes(states[f"{scope}.npz"]))
        return cls(plan, checkpoint, modules, job_state)

    @property
    def agent(self) -> Any:
        return self.modules[self.plan.acting_scope]

    @property
    def env_statistics(self) -> list:
        return self.job_state["env_statistics"]

    def evaluate(self, episodes: int, watch: Any = None, **env_kwargs: Any) -> dict[str, Any]:
        """Plays other starts than the evaluations that chose the best checkpoint, which would flatter it."""
        from parmod.runtime.evaluation import Evaluator
        from parmod.utils.state.replica import ReplicaLink

        weights = {scope: ReplicaLink(module, module.replica_scopes).read() for scope, module in self.modules.items()}
        env_steps = self.checkpoint.manifest["env_steps"]
        evaluator = Evaluator(self.plan, episodes, "held-out evaluation", **env_kwargs)
        return evaluator.play(weights, env_steps, self.env_statistics, watch) | {"env_steps": env_steps}


def load(jobdir: str | os.PathLike, *, best: bool = False, job: Job | None = None) -> Any:
    """The acting module of a job's newest or best checkpoint. Pass `job` if it uses classes that are not registered."""
    return Trained.open(jobdir, best=best, job=job, needs_env=False).agent


def initialise_from(team: "Team", source: str) -> dict[str, Any]:
    """`source` is DIR, for every scope that both jobs have, or DIR:scope for one. Returns what was taken."""
    path, scope = source, ""
    if ":" in source and not (Path(source).exists() or is_url(source)):
        path, _, scope = source.rpartition(":")
    checkpoint, states = read_whole(JobFolder.to_read(path), best=False)
    manifest, plan = checkpoint.manifest, team.placement.plan
    theirs = list(manifest["settings"]["modules"])
    shared = [name for name in theirs if name in team.learners]
    if not shared or (scope and scope not in shared):
        raise UsageError(unknown("scope for --init-from:", scope or theirs[0], shared or team.learners))
    encoding = manifest["settings"]["job"].get("obs_encoding", "bytes")
    spaces = [replace(space, encoding="bounds") for space in nest.leaves(plan.spec.obs)]
    if encoding != plan.config.obs_encoding and any(space.is_read_by_bounds for space in spaces):
        logger.warning(
            "%s saw other inputs than this job will. To keep them, add --set obs_encoding=%s.", path, encoding
        )
    scopes = [scope] if scope else shared
    for name in scopes:
        team.call([team.learners[name]], "init_from", archive.from_bytes(states[f"{name}.npz"]))
    return {"source": source, "scopes": scopes} | {key: manifest[key] for key in ("id", "env_steps", "digest")}
