"""Opens a trained job's modules, without reading their buffers."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parmod.envs.factory import canonical_env_name, is_registered
from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.folder import JobFolder, read_at, read_whole
from parmod.runtime.checkpoints.format import JOB_FILE, Checkpoint
from parmod.runtime.config import module_spaces
from parmod.runtime.config.eval_env import how_to_open
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import NO_ENV, JobSpec, as_given
from parmod.runtime.config.stored_settings import Stored
from parmod.runtime.loop import code_digests
from parmod.system import devices, libraries
from parmod.utils import archive, caller, registry
from parmod.utils.errors import UsageError, unknown
from parmod.utils.seeding import GlobalStream
from parmod.utils.settings import convert
from parmod.utils.spaces import Spec

HELD_OUT = "held-out evaluation"  # the stream of the episodes' seeds


class Missing:
    """Stands in for an env or a helper module that is not registered, until something needs it."""

    def __init__(self, kind: str, name: str, delegates_to: Sequence[str] = (), *, is_policy: bool = False) -> None:
        self._kind, self.__name__, self.delegates_to = kind, name, delegates_to
        if is_policy:
            self.act = self

    def __call__(self, **_arguments: Any) -> None:
        if self._kind == "env" and ":" in (name := self.__name__):
            advice = caller.either(f"add --import {name}", f"pass env={name!r} or job=")
            raise UsageError(
                f"The job's env is {name!r}, and a stored name may not run code. If it is yours, {advice}."
            )
        raise UsageError(f"The {self._kind} {self.__name__!r} is needed here, but is not registered. {how_to_open()}")


def job_for(
    stored: Stored,
    folder: Path | str,
    known: JobSpec | None = None,
    *,
    needs_env: bool = True,
    needs_helpers: bool = True,
    needs_agent: bool = True,
) -> JobSpec:
    """The job that `stored` describes, from `known` or from registered names. Nothing stored is ever imported."""
    if known is not None:
        return _without_settings(known, stored, folder)
    given = as_given(stored["modules"])
    names = {scope: module["name"] for scope, module in given.items()}
    lacking = {scope: name for scope, name in names.items() if registry.canonical_name("module", name) != name}
    stand_ins = {
        scope: Missing("module", name, given[scope].get("delegates_to", ()), is_policy="agents" in given[scope])
        for scope, name in lacking.items()
    }
    missing = list(lacking.values()) if needs_helpers or (needs_agent and not _has_agent(names, stand_ins)) else []
    env = stored["env"]
    if env == NO_ENV:
        env = None
    elif not is_registered(env) and needs_env:
        missing.append(env)
    if env and missing == [env] and ":" in env:
        Missing("env", env)()  # which says how to name it
    if missing:
        shown = ", ".join(map(repr, dict.fromkeys(missing)))
        raise UsageError(f"The job in {folder} uses {shown}, which is not registered. {how_to_open()}")
    for scope, module in stored["modules"].items():
        if needs_helpers and (functions := module.get("functions")):
            raise UsageError(
                f"The job in {folder} gives {scope} a {' and a '.join(functions)}, and code is never stored. "
                "Go on through its job script."
            )
    modules: dict[str, Any] = names | stand_ins
    job = JobSpec(env if env is None or is_registered(env) else Missing("env", env), modules, jobdir=folder)
    job._is_from_folder = True
    return job


def _has_agent(names: Mapping[str, str], lacking: Mapping[str, Missing]) -> bool:
    if "agent" in names:
        return "agent" not in lacking
    factories = {scope: lacking.get(scope) or registry.lookup("module", name) for scope, name in names.items()}
    return any(
        hasattr(factory, "act") and not module_spaces.is_delegate(scope, factories)
        for scope, factory in factories.items()
    )


def as_in_folder(known: JobSpec, stored: Stored, folder: Path | str) -> JobSpec:
    """A script's job, with what --module added for the folder's, and with the env or agent that a study varied."""
    names = {scope: module["name"] for scope, module in as_given(stored["modules"]).items()}
    names = {scope: name for scope, name in names.items() if registry.canonical_name("module", name) == name}
    varied = set(re.findall(r"(?:^|,)(agent|env)=", Path(folder).absolute().name)) & {"env", *known.modules}
    env = stored["env"] if "env" in varied and is_registered(stored["env"]) else None
    job = known._with_others(agent=names.get("agent") if "agent" in varied else None, env=env)
    return job._with_modules({scope: name for scope, name in names.items() if scope not in job.modules})


def _without_settings(known: JobSpec, stored: Stored, folder: Path | str) -> JobSpec:
    if (known := as_in_folder(known, stored, folder)).identity != JobSpec.identity_of(stored):
        raise UsageError(f"{folder} belongs to another job: {JobSpec.identity_of(stored)}, not {known.identity}.")
    modules = {scope: dataclasses.replace(recipe, settings={}) for scope, recipe in known.modules.items()}
    job = JobSpec(known.env, modules, jobdir=folder, callbacks=known.callbacks, mirror=known.mirror)
    job._eval_factory, job._is_from_folder, job._author = known._eval_factory, True, known._author or known
    job._frame = known._frame
    if stored["job"]["eval_env"] and ":" in (name := known.given("eval_env", str | None, None) or ""):
        canonical_env_name(name)  # which imports the package that registers it
    return job


def require_as_trained(checkpoint: Checkpoint, code: code_digests.Digests) -> None:
    if edited := code_digests.explained(checkpoint.manifest["code"], code):
        way = caller.either("Open it through the script that trained it", "Pass the job that trained it as job=")
        raise UsageError(
            f"This differs from what the job in {checkpoint.folder.parent.parent} was trained with: "
            f"{', '.join(edited)}. {way}, or add {caller.switch('allow_changes')}."
        )


class LazyModules(Mapping[str, Any]):
    """By scope. Each is built when it is first asked for."""

    def __init__(self, scopes: list[str], build: Callable[[str], Any]) -> None:
        self._scopes, self._build = scopes, build
        self.built: dict[str, Any] = {}

    def __getitem__(self, scope: str) -> Any:
        if scope not in self._scopes:
            raise KeyError(scope)
        if scope not in self.built:
            self.built[scope] = self._build(scope)
        return self.built[scope]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scopes)

    def __len__(self) -> int:
        return len(self._scopes)


@dataclass(frozen=True)
class Trained:
    resolved: ResolvedJob
    checkpoint: Checkpoint
    modules: LazyModules
    job_state: dict[str, Any] = field(default_factory=dict)
    job: Any = None
    states: dict[str, bytes] = field(default_factory=dict, repr=False)
    allow_changes: bool = False
    was_picked: bool = False  # among the job's checkpoints, as the best or by its steps

    @classmethod
    def open(
        cls,
        jobdir: str | os.PathLike,
        *,
        best: bool = False,
        checkpoint: int | str | None = None,
        job: JobSpec | None = None,
        needs_env: bool = True,
        needs_agent: bool = True,
        allow_changes: bool = False,
    ) -> "Trained":
        """Without `needs_env`, the spaces come from the checkpoint if it has them."""
        folder, steps = JobFolder.to_read(jobdir), convert(caller.option("checkpoint"), checkpoint, int | None)
        if best and steps is not None:
            raise UsageError(f"Give {caller.switch('best')} or {caller.option('checkpoint')}, not both.")
        found, states = read_whole(folder, best=best) if steps is None else read_at(folder, steps)
        trained = cls._of(found, states, job, needs_env=needs_env, needs_agent=needs_agent, allow_changes=allow_changes)
        trained = dataclasses.replace(trained, was_picked=best or steps is not None)
        if needs_agent and not trained.resolved.team:
            trained.agent._loaded_from = trained
        return trained

    def policies(self, name: str | None = None) -> list["Trained"]:
        """The job from the view of each policy, or of the one with this scope or agent, which is then its `agent`."""
        if (team := self.resolved.team) is None:
            if name not in (None, self.resolved.acting_scope):
                raise UsageError(
                    f"{caller.option('policy')} is for an env with several agents, and this job's has one."
                )
            return [self]
        scopes = team.scopes if name is None else [team.scope_named(str(name))]
        policies = [
            dataclasses.replace(self, resolved=dataclasses.replace(self.resolved, acting_scope=scope))
            for scope in scopes
        ]
        for policy in policies:
            policy.agent._loaded_from = policy
        return policies

    def module_named(self, scope: str) -> Any:
        if scope not in self.resolved.modules:
            raise UsageError(unknown("scope", scope, self.resolved.modules))
        is_policy = scope == self.resolved.acting_scope or self.resolved.modules[scope].agents
        if is_policy and self.resolved.team:
            return self.policies(scope)[0].agent
        if is_policy:
            self.agent._loaded_from = self
        return self.modules[scope]

    @classmethod
    def _of(
        cls,
        checkpoint: Checkpoint,
        states: dict[str, bytes],
        known: JobSpec | None,
        *,
        needs_env: bool,
        needs_agent: bool = True,
        allow_changes: bool,
    ) -> "Trained":
        stored, job_state = checkpoint.manifest["settings"], migrate.job_state(archive.from_bytes(states[JOB_FILE]))
        spaces = None if needs_env else job_state["spaces"]
        needs = {"needs_env": spaces is None, "needs_helpers": False, "needs_agent": needs_agent}
        job = job_for(stored, checkpoint.folder.parent.parent, known, **needs)
        for scope, its_spaces in job_state["module_spaces"].items():
            job.modules[scope] = dataclasses.replace(job.modules[scope], spec=module_spaces.from_stored(its_spaces))
        resolved = resolve(job, stored, spaces, evaluates=needs_env)

        from parmod.state import module_state

        def build(scope: str) -> Any:
            for each in resolved.with_all_read([scope]):
                if each not in modules.built and (each == scope or not is_missing(each)):
                    modules.built[each] = restored(each)
            return modules.built[scope]

        def is_missing(scope: str) -> bool:
            return isinstance(resolved.modules[scope].factory, Missing)

        def restored(scope: str) -> Any:
            if not (allow_changes or is_missing(scope)):
                require_as_trained(checkpoint, code_digests.digests_of(code_digests.module_parts(resolved, scope)))
            with GlobalStream(0), devices.on(devices.CPU):
                module = resolved.build_module(scope, replicas=modules.built)
                module_state.restore(module, migrate.module_state(archive.from_bytes(states[f"{scope}.npz"])))
            if view := module._read_modules:
                view.why_absent = f"Its class is not registered. {how_to_open()}"
            return module

        libraries.start_for_loading()
        modules = LazyModules(list(resolved.modules), build)
        return cls(resolved, checkpoint, modules, job_state, job, states, allow_changes)

    def __reduce__(self) -> tuple:
        """A pickled or copied agent leaves its job behind."""
        return type(None), ()

    def through(self, job: JobSpec) -> "Trained":
        """The same agent, with the env and the helper modules of `job`."""
        other = self._of(self.checkpoint, self.states, job, needs_env=False, allow_changes=self.allow_changes)
        other.modules.built[self.resolved.acting_scope] = self.agent
        return dataclasses.replace(other, was_picked=self.was_picked)

    @property
    def agent(self) -> Any:
        return self.modules[self.resolved.acting_scope]

    @property
    def spec(self) -> Spec:
        """The agent's."""
        return self.resolved.modules[self.resolved.acting_scope].spec or self.resolved.spec

    @property
    def mask_size(self) -> int | None:
        """None if the checkpoint does not say."""
        if team := self.resolved.team:
            return team.roster.mask_size(team.agents_of(self.resolved.acting_scope)[0])
        return self.job_state["mask_size"]

    @property
    def helpers(self) -> Mapping[str, Any]:
        return LazyModules([scope for scope in self.modules if scope != self.resolved.acting_scope], self.modules.get)

    @property
    def lacks_parts(self) -> bool:
        parts = [self.job.env, *(module.factory for module in self.resolved.modules.values())]
        lacks_eval_env = bool(self.resolved.config.eval_env) and self.job._eval_factory is None
        return lacks_eval_env or any(isinstance(part, Missing) for part in parts)

    @property
    def env_steps(self) -> int:
        return self.checkpoint.manifest["env_steps"]

    @property
    def own_steps(self) -> dict[str, int]:
        """Of each module that the agent calls."""
        return self.job_state["own_steps"]

    @property
    def env_statistics(self) -> list:
        return self.job_state["env_statistics"]

    def require_modules(self) -> None:
        for module in self.resolved.modules.values():
            if isinstance(module.factory, Missing):  # it may set the task, or the agent may read it
                module.factory()  # which says that it is needed

    def evaluator(self, resolved: ResolvedJob, episodes: int, stream: str = HELD_OUT, /, **env_kwargs: Any) -> Any:
        """It plays other starts than the evaluations that chose the best checkpoint, which would flatter it."""
        from parmod.runtime.workers.evaluation import Evaluator

        self.require_modules()
        return Evaluator(resolved, episodes, stream, **env_kwargs)

    def weights_for(self, evaluator: Any) -> dict[str, Any]:
        from parmod.state.replica import ReplicaLink

        modules = {scope: self.modules[scope] for scope in evaluator.modules}
        weights = {scope: ReplicaLink(module, module._replicated()).read() for scope, module in modules.items()}
        return weights | {scope: weights[scope] | {"own_steps": steps} for scope, steps in self.own_steps.items()}

    def play(self, evaluator: Any, watch: Any = None, **options: Any) -> dict[str, Any]:
        scores = evaluator.play(self.weights_for(evaluator), self.env_steps, self.env_statistics, watch, **options)
        return scores | {"env_steps": self.env_steps}

    def evaluate(self, episodes: int, watch: Any = None, **env_kwargs: Any) -> dict[str, Any]:
        """Only the scores that are single numbers."""
        scores = self.play(self.evaluator(self.resolved, episodes, **env_kwargs), watch)
        return {name: value for name, value in scores.items() if not isinstance(value, (list, dict))}


def load(
    jobdir: str | os.PathLike,
    *,
    best: bool = False,
    checkpoint: int | None = None,
    job: JobSpec | None = None,
    policy: str | None = None,
    scope: str | None = None,
    allow_changes: bool = False,
) -> Any:
    """The acting module of a job's newest checkpoint, its `best`, or the one at `checkpoint` steps.

    It needs neither the env nor the job's other modules. Pass `job` if the agent's class is not registered. `scope`
    names another module to load in its place. Where an env's agents have several policies, `policy` names one by its
    scope or by one of its agents. Code that differs from what was trained is refused, unless you `allow_changes`.
    """
    if scope is not None and policy is not None:
        raise UsageError("Give scope or policy, not both.")
    options: dict[str, Any] = {"best": best, "checkpoint": checkpoint, "job": job, "allow_changes": allow_changes}
    trained = Trained.open(jobdir, needs_env=False, needs_agent=scope is None, **options)
    if scope is not None:
        return trained.module_named(scope)
    if policy is None and (team := trained.resolved.team) and len(team.scopes) > 1:
        raise UsageError(
            f"This job has the policies {', '.join(team.scopes)}. Pass policy={team.scopes[0]!r}, or another."
        )
    return trained.policies(policy)[0].agent
