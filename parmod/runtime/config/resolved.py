"""ResolvedJob: every setting decided. From it each process builds its own envs and modules."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from parmod.envs.factory import EnvMaker
from parmod.envs.stored_spaces import spec_from
from parmod.runtime.config import constraints, module_spaces, offline, policy_modules, reads
from parmod.runtime.config.code_reader import changes_as_state
from parmod.runtime.config.eval_env import EvalEnv, eval_source, inherited, probe_eval_env
from parmod.runtime.config.given_settings import Given
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.module_configs import layered, module_config
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.runtime.config.spec import NO_ENV, JobSpec, ModuleRecipe, eval_label
from parmod.runtime.config.stored_settings import Flags, Stored, completed, learning_changes, without_secrets
from parmod.runtime.config.team import Team, check_settings, team_of, with_namesakes
from parmod.stores.parameters import DataStoreParameters
from parmod.system import devices, libraries
from parmod.system.ram import require_memory
from parmod.utils import caller, findings, missing_secrets, nest, registry, secrets, settings
from parmod.utils.arithmetic import Arithmetic
from parmod.utils.context import job_context, reading
from parmod.utils.errors import UsageError
from parmod.utils.seeding import derive_seed, seed_globals
from parmod.utils.spaces import Spec
from parmod.utils.update_rate import PER_ROUND

_ENV_BYTES, _PROCESS_BYTES = 1_000, 50_000_000  # less than any env, and any worker's process, takes
_LEARNER_BYTES = 100_000_000  # likewise


@dataclass(frozen=True)
class ResolvedModule:
    name: str
    factory: Callable[..., Any]
    config: Any
    given: tuple[str, ...] = ()  # the settings that come from no default or preset
    spec: Spec | None = None  # where it is not the env's
    view: Callable[..., Any] | None = None
    is_called: bool = False  # then it learns from the steps that `ctx.call` gave it
    agents: tuple[str, ...] = ()  # those that it plays, in an env with several
    copy_of: str | None = None  # the scope of the job's module that stands for all policies
    callers: tuple[str, ...] = ()  # in such an env, the policies whose `act` may reach it
    has_own_spec: bool = False  # from `pm.module(..., spec=...)`
    reads: tuple[str, ...] = ()  # scopes

    @property
    def has_memory(self) -> bool:
        from parmod.modules.memory import has_memory  # it imports TensorFlow

        return has_memory(self.config)

    @property
    def wants_env_reward(self) -> bool:
        return self.has_memory and self.config.previous_reward

    def stored(self) -> dict[str, Any]:
        functions = ["spec"] * self.has_own_spec + ["view"] * bool(self.view)
        stored = {"name": self.name, "config": settings.to_json(self.config)}
        parts: dict[str, Any] = {"functions": functions, "delegates_to": list(module_spaces.patterns_of(self.factory))}
        parts |= {"agents": list(self.agents), "copy_of": self.copy_of}
        return stored | {name: part for name, part in parts.items() if part}


@dataclass(frozen=True)
class ResolvedJob:
    env_name: str
    make_env: EnvMaker
    modules: dict[str, ResolvedModule]
    acting_scope: str
    config: JobConfig
    spec: Spec
    jobdir: Path | None
    eval_env: EvalEnv | None = None  # where it is not the training env
    team: Team | None = None  # where the env has several agents. `acting_scope` is then one of their policies.
    eval_team: Team | None = None
    is_strict: bool = True  # false for a job that began when what does not act only brought a warning
    given: Given = dataclasses.field(default_factory=dict)  # the author's settings, by owner
    preset: tuple[str, ...] = ()  # of a new job, the settings of learning that a preset for its env has given
    flags: Flags = dataclasses.field(default_factory=Flags)
    frame: Any = dataclasses.field(default=None, compare=False, repr=False)  # a DataFrame that is the dataset

    def __getstate__(self) -> dict[str, Any]:
        """Only the driver reads the data."""
        return vars(self) | {"frame": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.note_secrets()

    def note_secrets(self) -> None:
        """Note the settings' secrets in this process, so that none of its messages shows one."""
        secrets.note([vars(self.config), *(getattr(module.config, "__dict__", {}) for module in self.modules.values())])

    @property
    def steps_per_round(self) -> int:
        return self.config.steps_per_round

    @property
    def has_env(self) -> bool:
        return self.env_name != NO_ENV

    @property
    def updates_per_round(self) -> int:
        """What a round adds to the steps of a job with a dataset."""
        actors = [module for scope, module in self.modules.items() if scope == self.acting_scope or module.is_called]
        return max(1, *(int(getattr(module.config, PER_ROUND, 1)) for module in actors))

    @property
    def has_pools(self) -> bool:
        return bool(self.team and self.config.self_play and len(self.team.sides) > 1)

    def pool_size_of(self, scope: str) -> int:
        return self.config.pool_size if self.has_pools and self.modules[scope].agents else 0

    @property
    def has_central_critic(self) -> bool:
        return any(module.spec.state is not None for module in self.modules.values() if module.spec)

    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.config.precision)

    def for_evaluation(self) -> tuple["ResolvedJob", Spec]:
        """The job with its evaluation env in the training env's place, and that env's own spaces."""
        if self.eval_env is None:
            return self, self.spec
        return dataclasses.replace(self, env_name=self.eval_env.name, make_env=self.eval_env.make), self.eval_env.spec

    def stored(self) -> Stored:
        """The settings as they are written down, without secrets."""
        modules = {scope: module.stored() for scope, module in self.modules.items()}
        job = settings.to_json(self.config)
        job |= {key: DataStoreParameters.from_url(job[key]).url for key in ("store", "policy_store") if job[key]}
        flags = {"flags": dataclasses.asdict(self.flags), "strict": self.is_strict}
        return without_secrets({"env": self.env_name, "job": job, "modules": modules} | flags)

    def stored_module_spaces(self) -> dict[str, Any]:
        return {
            scope: module_spaces.stored(module.spec)
            for scope, module in self.modules.items()
            if module.spec and module.has_own_spec
        }

    def new_layers(self) -> tuple[SettingLayers, tuple[str, ...]]:
        """Empty layers for this job's settings, and the owners that a key without a scope may have."""
        classes = {scope: type(module.config) for scope, module in self.modules.items()}
        copies = {scope: module.copy_of for scope, module in self.modules.items() if module.copy_of}
        leads = self.team.scopes if self.team else [self.acting_scope]
        return SettingLayers({JOB: JobConfig} | classes, copies), (JOB, *leads)

    def completed(self, stored: Stored) -> Stored:
        """Settings that were stored earlier, with the values that they imply for those added since."""
        return without_secrets(
            completed(stored, {scope: type(module.config) for scope, module in self.modules.items()})
        )

    def changes_since(self, stored: Stored) -> dict[str, tuple[Any, Any]]:
        return learning_changes(self.completed(stored), self.stored())

    def require_room(self) -> None:
        """Refuse a shape of round that this machine could never hold."""
        config, obs_bytes = self.config, sum(array.nbytes for array in nest.leaves(self.spec.zero_obs()))
        needed = self.steps_per_round * (2 * obs_bytes + 10) + self.spec.num_envs * _ENV_BYTES
        advice = "Lower workers, envs_per_worker or rollout_steps."
        require_memory(needed, f"A round of {self.steps_per_round:,} steps", advice)
        is_elsewhere = config.placement == "ray" and config.ray_cluster
        if not is_elsewhere and (config.placement != "inline" or config.mode == "async"):
            what = f"Running {config.all_workers:,} workers in processes of their own"
            require_memory(config.all_workers * _PROCESS_BYTES, what, "Raise envs_per_worker in their place.")
            what = f"Running {config.placed_learners:,} learners on this machine"
            require_memory(config.placed_learners * _LEARNER_BYTES, what, "Lower learners.")

    def with_all_read(self, scopes: Collection[str]) -> list[str]:
        """Those scopes and all that they read, in the order in which to build them."""
        return reads.reached_from(scopes, {scope: module.reads for scope, module in self.modules.items()})

    def build_replicas(self, scopes: Collection[str]) -> dict[str, Any]:
        """Of those modules and of all that they read. They read each other."""
        replicas: dict[str, Any] = {}
        for scope in self.with_all_read(scopes):
            replicas[scope] = self.build_module(scope, replicas=replicas)
        return replicas

    def build_module(self, scope: str, *, learns: bool = False, replicas: Mapping[str, Any] | None = None) -> Any:
        """Seeds the global RNGs first, because initializers draw from them. Call it inside a GlobalStream.

        `replicas` has those that the module reads.
        """
        from parmod.graphs import layer_names
        from parmod.modules.base import ParallelModule
        from parmod.modules.networks import refuse_scaling_twice
        from parmod.state import secret_values
        from parmod.state.live_settings import building
        from parmod.state.walker import StateTree

        recipe, seed = self.modules[scope], derive_seed(self.config.seed, "module", scope)
        missing_secrets.require(getattr(recipe.config, "__dict__", {}), "" if scope == "agent" else scope)
        seed_globals(seed)
        in_job = job_context(self.jobdir, seed, replica=not learns)
        determinism = contextlib.nullcontext() if learns else devices.OpDeterminism()  # which __init__ may turn on
        view = reads.ReadView(scope, recipe.reads, {} if replicas is None else replicas) if recipe.reads else None
        with in_job, determinism, self.arithmetic(), building(recipe.config, is_strict=self.is_strict) as note_built:
            arguments = scope, recipe.spec or self.spec, copy.copy(recipe.config)
            try:
                with layer_names.numbered_from(layer_names.BUILDING), reading(view):
                    built = recipe.factory(*_accepted(recipe.factory, arguments))
            except UsageError as error:
                error.args = (f"{scope}, the policy of {recipe.agents[0]}: {error}",) if recipe.agents else error.args
                raise
        if not isinstance(built, ParallelModule) or not hasattr(built, "_scope"):
            raise UsageError(f"{recipe.name} must build a ParallelModule whose __init__ calls super().__init__(scope).")
        if scope == self.acting_scope and self.has_env and not hasattr(built, "act"):
            raise UsageError(f"{recipe.name} cannot be the acting module: it does not subclass Agent.")
        if scope == self.acting_scope and self.config.constraints and learns:
            constraints.require_penalty(type(built))
        if recipe.is_called:
            module_spaces.ready_for_calls(built, arguments[1])
        built._is_read = any(scope in module.reads for module in self.modules.values())
        note_built(built)
        with job_context(self.jobdir, replica=not learns):
            secret_values.remember(built, tree := StateTree(built), recipe.config)
            reads.check_reader(built, tree, view)
            refuse_scaling_twice(built, list(tree.owners.values()))
            for part in [part for part in tree.owners.values() if isinstance(part, ParallelModule)]:
                part._finish_building()
        return built


def _accepted(factory: Callable[..., Any], arguments: tuple) -> tuple:
    for count in range(len(arguments), -1, -1):
        try:
            inspect.signature(factory).bind(*arguments[:count])
        except TypeError:
            continue
        return arguments[:count]
    raise UsageError(f"{factory!r} needs other arguments than (scope, spec, config). Give pm.module a factory for it.")


def _able_to_act(factories: Mapping[str, Any]) -> list[str]:
    """The scopes that may be the acting module. A factory function counts only under the scope "agent"."""
    able = [scope for scope, factory in factories.items() if hasattr(factory, "act") or scope == "agent"]
    return [scope for scope in able if scope == "agent" or not module_spaces.is_delegate(scope, factories)]


def resolve(
    job: JobSpec,
    stored: Stored | None = None,
    spaces: dict[str, Any] | None = None,
    *,
    evaluates: bool = True,
    flags: Flags | None = None,
) -> ResolvedJob:
    """Defaults, then presets, then what was given. `stored` settings stand in for the presets on resume.

    With stored `spaces`, no env is built. Without `evaluates`, the evaluation env is not. `flags` replace the job's.
    """
    env_name = stored["env"] if stored and spaces else job.env_name
    recipes, copies = job.modules, dict[str, str]()
    able = _able_to_act({scope: recipe.factory for scope, recipe in recipes.items()})
    leads = ["agent"] if "agent" in able else able or list(recipes)[: job.env is None]  # without an env, none need act
    layers = layered(job, env_name, stored, recipes, leads)
    config, is_strict = layers.job_config(), stored is None or stored["strict"]
    earlier = stored or job._earlier
    flags = flags or settings.build(Flags, earlier["flags"] if earlier else {})
    secrets.note(vars(config))  # before any env is built, whose errors may repeat its arguments
    threads = config.threads or (stored["job"]["threads"] if stored else libraries.default_threads())
    config, num_envs = dataclasses.replace(config, threads=threads), config.workers * config.envs_per_worker
    config = constraints.completed(config, layers.not_implied(JOB), is_new=stored is None)
    if not spaces:
        offline.check_settings(config, layers.not_implied(JOB), has_env=job.env is not None)
        config = offline.completed(config, layers.not_implied(JOB), stored["job"]["best_by"] if stored else None)
    if spaces:
        make_env = EnvMaker(lambda **_: training_env(job, config).spare(vector=config.vector)(), {}, ())
        spec = spec_from(spaces, num_envs, make_env, flags.obs_encoding)
    elif job.env is None:
        make_env, spec = (
            training_env(job, config),
            offline.spec_without_env(config, flags.obs_encoding, job._frame, is_strict=is_strict, is_new=not earlier),
        )
    else:
        make_env = training_env(job, config)
        factories = [getattr(make_env.source, "entry_point", make_env.source), *make_env.wrappers]
        with changes_as_state(factories), libraries.threads_if_started(threads):
            spec = make_env.probe(
                num_envs, vector=config.vector, obs_encoding=flags.obs_encoding, heeds_obs_mask=is_strict
            )
        if config.dataset:
            offline.source_for(config.dataset, spec, config, job._frame)

    able = with_namesakes(spec._roster, recipes, able) if spec._roster else able
    team = spec._roster and team_of(spec._roster, config, list(recipes), able)
    if team:
        recipes, copies = policy_modules.with_copies(recipes, team, able, stored)
        leads = sorted(team.scopes, key=lambda scope: copies.get(scope, scope) not in leads[:1])
        layers = layered(job, env_name, stored, recipes, leads, copies)
    elif len(leads) != 1:
        raise UsageError(f'A job needs one acting module. Give it the scope "agent"; the scopes are {list(recipes)}.')
    elif layers.deferred:
        raise UsageError(layers.deferred[0])
    check_settings(team, config, layers.not_implied(JOB), env_name, is_strict=is_strict)
    config = dataclasses.replace(config, devices=layers.devices())
    if config.dataset and not spaces:
        is_new = not stored and not (earlier and earlier["job"]["best_by"] == config.best_by)  # as a study's others go
        config = offline.with_best_by(config, layers.not_implied(JOB), spec, recipes[leads[0]].factory, is_new=is_new)
    modules = _modules(recipes, layers, config, spec, leads, team, is_strict=is_strict)
    if not (config.dataset or spaces or job._is_stand_in):
        offline.require_data(modules.values())
    if not (spaces or job._is_stand_in):
        offline.require_table(config, modules.values())
        constraints.require_support(config, modules, leads[0])
    modules = {scope: dataclasses.replace(module, copy_of=copies.get(scope)) for scope, module in modules.items()}
    eval_env = None
    if evaluates and not spaces and (config.eval_env or config.eval_env_kwargs):
        name, make = evaluation_env(job, config)
        with libraries.threads_if_started(threads):
            eval_env = probe_eval_env(name, make, config.eval_env_kwargs, config, spec)
        config = dataclasses.replace(config, eval_env=config.eval_env and eval_env.name)
    eval_team = team and team.replayed_by("eval_policies", config.eval_policies)
    resolved = ResolvedJob(env_name, make_env, modules, leads[0], config, spec, job.folder, eval_env, team, eval_team)
    resolved.note_secrets()
    resolved = dataclasses.replace(resolved, given=layers.given_paths(), preset=layers.left_to_env_presets())
    return dataclasses.replace(resolved, is_strict=is_strict, flags=flags, frame=job._frame)


def _modules(
    recipes: Mapping[str, ModuleRecipe],
    layers: SettingLayers,
    config: JobConfig,
    env: Spec,
    leads: list[str],
    team: Team | None,
    *,
    is_strict: bool,
) -> dict[str, ResolvedModule]:
    factories = {scope: recipe.factory for scope, recipe in recipes.items()}
    called, modules = module_spaces.called_scopes(factories, leads), {}
    for scope, recipe in recipes.items():
        agents = tuple(team.agents_of(scope)) if team else ()
        callers = module_spaces.callers_of(scope, factories, team.scopes) if team and scope in called else ()
        given_spec = team.spec_for(callers, env) if team and callers else None
        spec = module_spaces.spec_of(
            scope, recipe.spec, given_spec or env, is_acting=scope in leads, is_called=scope in called
        )
        spec = spec or given_spec
        columns = (spec or env).num_envs * max(len(agents), 1)
        given, prefix = layers.not_implied(scope), "" if [scope] == leads else f"{scope}."
        with findings.refusing(is_strict, given):
            its_config = module_config(layers, scope, recipe.factory, config, columns, prefix)
        if team and agents:
            spec = team.spec_of(scope, env, with_state=bool(getattr(its_config, "central_critic", False)))
        if config.dataset:
            its_config = offline.checked_config(recipe.factory, its_config, given)
        is_called = scope in called or bool(agents)
        modules[scope] = ResolvedModule(
            recipe.name,
            recipe.factory,
            its_config,
            given,
            spec,
            recipe.view,
            is_called,
            agents,
            callers=callers,
            has_own_spec=bool(recipe.spec),
            reads=reads.scopes_read(scope, recipe.factory, recipes),
        )
    return modules


def _env_maker(source: str | Callable[..., Any], kwargs: dict[str, Any], config: JobConfig) -> EnvMaker:
    return EnvMaker.create(
        source, kwargs, tuple(registry.lookup("preprocessor", name) for name in config.preprocessors)
    )


def _no_env(**_arguments: Any) -> NoReturn:
    raise UsageError(
        f"This job learned from a dataset alone, so it has no env. Name one with {caller.option('env')}, or "
        f"judge it on a log with {caller.option('dataset')}."
    )


def training_env(job: JobSpec, config: JobConfig) -> EnvMaker:
    if job.env is None:
        return EnvMaker(_no_env, {}, ())
    return _env_maker(job.env_name if isinstance(job.env, str) else job.env, config.env_kwargs, config)


def evaluation_env(job: JobSpec, config: JobConfig) -> tuple[str, EnvMaker]:
    """Its name and its maker, which has yet to get eval_env_kwargs."""
    if not config.eval_env:
        return job.env_name, training_env(job, config)
    return other_env(eval_source(job, config), config)


def other_env(source: str | Callable[..., Any], config: JobConfig) -> tuple[str, EnvMaker]:
    """Its name, and its maker with the preprocessors and arguments that it inherits from the training env."""
    make = _env_maker(source, {}, config)
    name = source if isinstance(source, str) else eval_label(source)
    return name, dataclasses.replace(make, kwargs=inherited(config.env_kwargs, make))
