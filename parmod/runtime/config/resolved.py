"""ResolvedJob: every setting decided. From it each process builds its own envs and modules."""

import copy
import dataclasses
import fnmatch
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.envs.making import EnvMaker, is_atari
from parmod.envs.stored_spaces import spec_from
from parmod.runtime.config import own_spaces
from parmod.runtime.config.eval_env import EvalEnv, eval_source, inherited, probe_eval_env
from parmod.runtime.config.job_config import AFFECT_LEARNING, JobConfig
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.runtime.config.spec import JobSpec, eval_label
from parmod.stores.parameters import DataStoreParameters
from parmod.utils import libraries, nest, registry, schedules, settings
from parmod.utils.arithmetic import Arithmetic
from parmod.utils.context import job_context
from parmod.utils.errors import UsageError
from parmod.utils.memory import require_memory
from parmod.utils.seeding import derive_seed, seed_globals
from parmod.utils.sources import is_users
from parmod.utils.spaces import Spec

Stored = dict[str, Any]  # {"env": name, "job": {...}, "modules": {scope: {"name": name, "config": {...}}}}
logger = logging.getLogger(__name__)
_ENV_BYTES, _PROCESS_BYTES = 1_000, 50_000_000  # less than any env, and any worker's process, takes


@dataclass(frozen=True)
class ResolvedModule:
    name: str
    factory: Callable[..., Any]
    config: Any
    given: tuple[str, ...] = ()  # the settings that come from no default or preset
    spec: Spec | None = None  # where it is not the env's
    view: Callable[..., Any] | None = None
    is_called: bool = False  # then it learns from the steps that `ctx.call` gave it

    def stored(self) -> dict[str, Any]:
        functions = [name for name in ("spec", "view") if getattr(self, name)]
        own = {"name": self.name, "config": settings.to_json(self.config)}
        parts = {"functions": functions, "delegates_to": list(own_spaces.patterns_of(self.factory))}
        return own | {name: part for name, part in parts.items() if part}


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

    @property
    def steps_per_round(self) -> int:
        return self.config.steps_per_round

    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.config.precision, self.config.kernels)

    def for_evaluation(self) -> tuple["ResolvedJob", Spec]:
        """The job with its evaluation env in the training env's place, and that env's own spaces."""
        if self.eval_env is None:
            return self, self.spec
        return dataclasses.replace(self, env_name=self.eval_env.name, make_env=self.eval_env.make), self.eval_env.spec

    def stored(self) -> Stored:
        """The settings as they are written down, without passwords."""
        modules = {scope: module.stored() for scope, module in self.modules.items()}
        own = settings.to_json(self.config)
        own |= {key: DataStoreParameters.from_url(own[key]).url for key in ("store", "policy_store") if own[key]}
        return {"env": self.env_name, "job": own, "modules": modules}

    def stored_module_spaces(self) -> dict[str, Any]:
        return {scope: own_spaces.stored(own.spec) for scope, own in self.modules.items() if own.spec}

    def completed(self, stored: Stored) -> Stored:
        """Settings that were stored earlier, with the values that they imply for those added since."""
        return _completed(stored, {scope: type(module.config) for scope, module in self.modules.items()})

    def changes_since(self, stored: Stored) -> dict[str, tuple[Any, Any]]:
        return learning_changes(self.completed(stored), self.stored())

    def require_room(self) -> None:
        """Refuse a shape of round that this machine could never hold."""
        config, obs_bytes = self.config, sum(array.nbytes for array in nest.leaves(self.spec.zero_obs()))
        needed = self.steps_per_round * (2 * obs_bytes + 10) + self.spec.num_envs * _ENV_BYTES
        advice = "Lower workers, envs_per_worker or rollout_steps."
        require_memory(needed, f"A round of {self.steps_per_round:,} steps", advice)
        if config.ray_address is None and (config.placement != "inline" or config.mode == "async"):
            what = f"Running {config.all_workers:,} workers in processes of their own"
            require_memory(config.all_workers * _PROCESS_BYTES, what, "Raise envs_per_worker in their place.")

    def build_module(self, scope: str, *, learns: bool = False) -> Any:
        """Seeds the global RNGs first, because initializers draw from them. Call it inside a GlobalStream."""
        from parmod.modules.base import ParallelModule
        from parmod.modules.unheeded import report_uncalled_hooks
        from parmod.state.live_settings import building
        from parmod.state.walker import StateTree

        recipe, seed = self.modules[scope], derive_seed(self.config.seed, "module", scope)
        seed_globals(seed)
        in_job = job_context(self.jobdir, seed, replica=not learns)
        with in_job, self.arithmetic(), building(recipe.config) as note_built:
            arguments = scope, recipe.spec or self.spec, copy.copy(recipe.config)
            built = recipe.factory(*_accepted(recipe.factory, arguments))
        if not isinstance(built, ParallelModule) or not hasattr(built, "_scope"):
            raise UsageError(f"{recipe.name} must build a ParallelModule whose __init__ calls super().__init__(scope).")
        if scope == self.acting_scope and not hasattr(built, "act"):
            raise UsageError(f"{recipe.name} cannot be the acting module: it does not subclass Agent.")
        if recipe.is_called:
            own_spaces.ready_for_calls(built, arguments[1])
        note_built(built)
        report_uncalled_hooks(type(built))
        with job_context(self.jobdir, replica=not learns):
            for part in [part for part in StateTree(built).owners.values() if isinstance(part, ParallelModule)]:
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


def _acting_scope(factories: Mapping[str, Any]) -> str:
    agents = [scope for scope, factory in factories.items() if hasattr(factory, "act")]
    agents = [scope for scope in agents if not own_spaces.is_delegate(scope, factories)]
    if "agent" not in factories and len(agents) != 1:
        raise UsageError(f'A job needs one acting module. Give it the scope "agent"; the scopes are {list(factories)}.')
    return "agent" if "agent" in factories else agents[0]


def config_class(factory: Any) -> Any:
    declared = getattr(factory, "Config", None) or dataclasses.make_dataclass("Config", [], frozen=True)
    if not dataclasses.is_dataclass(declared):
        raise UsageError(f"{factory.__name__}.Config must be a dataclass: add @dataclass(frozen=True).")
    return declared


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if settings.is_table(value) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flat_settings(stored: Stored) -> dict[str, Any]:
    """All of a job's settings, by the keys that --set takes, and its `env` and its modules' names by scope."""
    own = settings.completed(JobConfig, stored["job"])
    flat = {"env": stored["env"]} | {scope: module["name"] for scope, module in stored["modules"].items()}
    flat |= flatten(own)
    for scope, module in stored["modules"].items():
        for key, value in flatten(module["config"]):
            is_bare = scope == "agent" and key.partition(".")[0] not in {*own, *stored["modules"], "env"}
            flat[key if is_bare else f"{scope}.{key}"] = value
    return {key: settings.from_stored(value) for key, value in flat.items() if value != {}}


def _completed(stored: Stored, classes: Mapping[str, Any]) -> Stored:
    modules = {
        scope: own | {"config": settings.completed(classes[scope], own["config"])}
        for scope, own in stored["modules"].items()
    }
    return stored | {"job": settings.completed(JobConfig, stored["job"]), "modules": modules}


def add_presets(layers: SettingLayers, factory: Any, env_name: str, owners: tuple[str, ...]) -> None:
    names = [env_name, f"ALE/{env_name}"] if is_atari(env_name) else [env_name]  # for Atari's classic ids
    built_in = next(
        (cls for cls in getattr(factory, "__mro__", ()) if not is_users(cls) and "presets" in vars(cls)), None
    )
    built_in_keys = {key for own in getattr(built_in, "presets", {}).values() for key in own}
    for pattern, preset in getattr(factory, "presets", {}).items():
        if any(fnmatch.fnmatchcase(name, pattern) for name in names):
            skipped = layers.add(preset, owners, skip_unknown=True)  # a subclass may have a Config of its own
            if unused := [
                key for key in skipped if key not in built_in_keys and key not in settings.fields_of(JobConfig)
            ]:
                logger.warning(
                    "The preset %r of %s names %s, which it has no setting for.", pattern, owners[-1], unused
                )


def resolve(
    job: JobSpec, stored: Stored | None = None, spaces: dict[str, Any] | None = None, *, evaluates: bool = True
) -> ResolvedJob:
    """Defaults, then presets, then what was given. `stored` settings stand in for the presets on resume.

    With stored `spaces`, no env is built. Without `evaluates`, the evaluation env is not.
    """
    env_name = stored["env"] if stored and spaces else job.env_name
    names = {scope: recipe.name for scope, recipe in job.modules.items()}
    factories = {scope: recipe.factory for scope, recipe in job.modules.items()}
    acting = _acting_scope(factories)
    classes = {scope: config_class(factory) for scope, factory in factories.items()}
    layers = SettingLayers({JOB: JobConfig} | classes)
    for scope, factory in factories.items() if stored is None else ():
        add_presets(layers, factory, env_name, (JOB, scope) if scope == acting else (scope,))
    if earlier := stored or job._earlier:
        earlier = _completed(earlier, classes)
        for scope in factories:
            layers.add(earlier["modules"][scope]["config"], (scope,), skip_unknown=True)
        own = {key: value for key, value in earlier["job"].items() if stored or key in AFFECT_LEARNING}
        layers.add(own, (JOB,), skip_unknown=True)
    layers.stored_layers = layers.count if earlier else 0
    layers.implied_layers = layers.count
    for scope, recipe in job.modules.items():
        layers.add(recipe.settings, (scope,))
    for layer in job._layers:
        layers.add(layer, (JOB, acting))

    config = layers.job_config()
    threads = config.threads or (stored["job"]["threads"] if stored else libraries.default_threads())
    config, num_envs = dataclasses.replace(config, threads=threads), config.workers * config.envs_per_worker

    def configured(scope: str, steps_per_round: int) -> Any:
        own_config = layers.module_config(scope, "" if scope == acting else f"{scope}.", steps_per_round)
        return _with_schedule_length(factories[scope], own_config, config.steps, layers.not_implied(scope))

    modules = {}
    for scope, factory in factories.items():
        own_config, given = configured(scope, config.steps_per_round), layers.not_implied(scope)
        if hasattr(factory, "_report_unused_settings"):
            factory._report_unused_settings(own_config, given, config.rollout_steps)
        modules[scope] = ResolvedModule(names[scope], factory, own_config, given)

    if spaces:
        make_env = EnvMaker(lambda **_: training_env(job, config).spare(vector=config.vector)(), {}, ())
        spec = spec_from(spaces, num_envs, make_env, config.obs_encoding)
    else:
        make_env = training_env(job, config)
        spec = make_env.probe(num_envs, vector=config.vector, obs_encoding=config.obs_encoding)
    called = own_spaces.called_scopes(factories, acting, vector=config.vector)
    for scope, recipe in job.modules.items():
        own_spec = own_spaces.spec_of(scope, recipe.spec, spec, is_acting=scope == acting, is_called=scope in called)
        modules[scope] = dataclasses.replace(modules[scope], spec=own_spec, view=recipe.view, is_called=scope in called)
        if own_spec and own_spec.num_envs != num_envs:  # its rounds have another size
            own_config = configured(scope, own_spec.num_envs * config.rollout_steps)
            modules[scope] = dataclasses.replace(modules[scope], config=own_config)
    eval_env = None
    if evaluates and not spaces and (config.eval_env or config.eval_env_kwargs):
        eval_env = probe_eval_env(*evaluation_env(job, config), config.eval_env_kwargs, config, spec)
        config = dataclasses.replace(config, eval_env=config.eval_env and eval_env.name)
    return ResolvedJob(env_name, make_env, modules, acting, config, spec, job.folder, eval_env)


def _with_schedule_length(factory: Any, config: Any, steps: int, given: tuple[str, ...]) -> Any:
    """It is stored with the job, so that more steps later do not stretch a schedule."""
    if not isinstance(getattr(config, "schedules", None), dict):
        return config
    from parmod.modules.open_agent import takes_schedules

    if not takes_schedules(factory, config):
        return config
    scheduled = schedules.given(config.schedules)
    for name, text in scheduled.items():
        for ramp in (own for own in schedules.RAMPS.get(name, ()) if own in given and getattr(config, own)):
            logger.warning("%s has a schedule, so %s is not used.", name, ramp)
        if name in given and schedules.first_value(text) not in (None, getattr(config, name)):
            logger.warning("The schedule of %s has a point at step 0, so its own value is not used.", name)
    if not scheduled and "schedule_steps" in given and config.schedule_steps:
        logger.warning("There are no schedules, so schedule_steps is not used.")
    return dataclasses.replace(config, schedule_steps=config.schedule_steps or steps) if scheduled else config


def _env_maker(source: str | Callable[..., Any], kwargs: dict[str, Any], config: JobConfig) -> EnvMaker:
    return EnvMaker.create(source, kwargs, tuple(registry.lookup("preprocessor", own) for own in config.preprocessors))


def training_env(job: JobSpec, config: JobConfig) -> EnvMaker:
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


def learning_settings(stored: Stored) -> dict[str, Any]:
    own = {key: value for key, value in stored["job"].items() if key in AFFECT_LEARNING}
    modules = stored["modules"].items()
    return own | {f"{scope}.{key}": value for scope, module in modules for key, value in module["config"].items()}


def learning_changes(old: Stored, new: Stored) -> dict[str, tuple[Any, Any]]:
    """The old and new values of each setting that differs and affects learning."""
    before, after = learning_settings(old), learning_settings(new)
    return {key: (before[key], value) for key, value in after.items() if before.get(key, value) != value}
