"""JobSpec: an experiment as its author wrote it."""

import copy
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from parmod.datasets.tables import DATA_FRAME, is_data_frame
from parmod.runtime.config.job_config import JOB_PREFIX, job_keys, last_given
from parmod.system import sources
from parmod.utils import registry, secrets
from parmod.utils.archive import is_plain
from parmod.utils.errors import UsageError, unknown
from parmod.utils.settings import convert, is_table, require_shallow

if TYPE_CHECKING:
    from parmod.stores.mirror import Mirror

Callback = Callable[[dict[str, Any]], bool | None]
NO_ENV = "recorded data"  # stands for the name of the env, in a job that has only a dataset


def _label(value: Any) -> str:
    """A name for a user's class or factory that stays the same whether its file is run or imported."""
    value = getattr(value, "func", value)  # a partial
    return getattr(value, "__name__", type(value).__name__).strip("<>")


def is_live_env(value: Any) -> bool:
    return hasattr(value, "step") and not hasattr(value, "__name__")  # as a class has, and what from_gymnax gives


def env_label(factory: Callable[..., Any]) -> str:
    return registry.name_of("env", factory) or _label(factory)


def eval_label(factory: Callable[..., Any]) -> str:
    """One that changes with a partial's arguments, and that is a registered name only if it means this factory."""
    from parmod.envs.factory import is_registered

    if name := registry.name_of("env", factory):
        return name
    shown = []
    for index, (name, value) in enumerate(
        sources.named_arguments(factory) if isinstance(factory, functools.partial) else ()
    ):
        text = secrets.hidden(value, name) if is_plain(value) else "..."
        shown.append(f"{text}" if index < len(factory.args) else f"{name}={text}")  # type: ignore[attr-defined]
    return f"{_label(factory)}({', '.join(shown)})" if shown or is_registered(_label(factory)) else _label(factory)


@dataclass(frozen=True)
class ModuleRecipe:
    source: str | Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    spec: Callable[..., Any] | None = None
    view: Callable[..., Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # over the presets, but not the user's doing

    @property
    def name(self) -> str:
        if not isinstance(self.source, str):
            return registry.name_of("module", self.source) or _label(self.source)
        known = registry.canonical_name("module", self.source)
        if known is None:
            raise UsageError(unknown("agent or module", self.source, registry.names("module")))
        return known

    def is_named(self, name: str) -> bool:
        """A class that is not registered goes by its own name, in any case that no registered one has."""
        registered = registry.canonical_name("module", name)
        return self.name in (name, registered) or (registered is None and self.name.lower() == name.lower())

    @property
    def factory(self) -> Any:
        return registry.lookup("module", self.name) if isinstance(self.source, str) else self.source


def module(source: str | Callable[..., Any], /, **settings: Any) -> ModuleRecipe:
    """A recipe for a module: a registered name, a class or a factory, with values for its `Config`.

    A class or factory is called with as many of `(scope, spec, config)` as it takes.

    Two keywords take functions. `spec` gets the env's `Spec` and returns the module's own. `view` gets each batch and
    returns the columns that this module is to see in other form.
    """
    if not (isinstance(source, str) or callable(source)):
        raise UsageError(f"A module is given by name, class or factory, so that each process can build it: {source!r}")
    # A setting cannot be a function, so a module may still have settings of these names.
    functions = {name: settings.pop(name) for name in ("spec", "view") if callable(settings.get(name))}
    return ModuleRecipe(source, settings, **functions)


def _recipes(modules: Mapping[str, Any]) -> dict[str, ModuleRecipe]:
    for scope in modules:
        if not re.fullmatch(r"[A-Za-z][\w-]*", str(scope)):
            raise UsageError(f"The scope {scope!r} must be a letter followed by letters, digits, _ or -.")
    return {scope: given if isinstance(given, ModuleRecipe) else module(given) for scope, given in modules.items()}


def as_given(stored_modules: Mapping[str, Any]) -> dict[str, Any]:
    """By the scopes that the job's author wrote: the copies of one module for several policies are one again."""
    return {module.get("copy_of", scope): module for scope, module in stored_modules.items()}


class JobSpec:
    """All of a `Job` but the means to run it, so that the layers which run jobs can take and make one."""

    _eval_factory: Callable[..., Any] | None = None
    _frame: Any = None  # a DataFrame that was given as the dataset
    _is_from_folder = False  # then it was made for stored settings, and one that it does not give was not taken out
    _author: "JobSpec | None" = None  # the script's job in that case, which has the secrets that were not stored
    _is_stand_in = False  # a checker's, in which even an agent that is made for datasets plays an env

    def __init__(
        self,
        env: str | Callable[..., Any] | None,
        modules: Mapping[str, ModuleRecipe | str | Callable[..., Any]],
        *,
        jobdir: str | os.PathLike | None = None,
        callbacks: Sequence[Callback] = (),
        mirror: "Mirror | None" = None,
        **settings: Any,
    ) -> None:
        if not (env is None or isinstance(env, str) or callable(env)):
            raise UsageError(f"env is a name or a function that builds the env, so that each worker can: {env!r}")
        if not (isinstance(modules, Mapping) and modules):
            raise UsageError('modules maps scopes to modules, as in {"agent": pm.module("ppo")}.')
        sources.pin_main_script()
        self.env = env
        self.modules = _recipes(modules)
        self.jobdir = jobdir
        self.callbacks = tuple(callbacks)
        self.mirror = mirror  # never stored, because what a job folder holds must not make parmod run commands
        self._layers: list[Mapping[str, Any]] = [self._with_names(settings)]
        self._earlier: dict[str, Any] | None = None  # stored learning settings that go over the presets

    def with_settings(self, **settings: Any) -> Self:
        """A copy in which these settings win over the job's own."""
        job = copy.copy(self)
        job.jobdir = settings.pop("jobdir", self.jobdir)
        job._layers = [*self._layers, job._with_names(settings)]
        return job

    def _with_modules(self, added: Mapping[str, Any]) -> Self:
        if taken := [scope for scope in added if scope in self.modules]:
            raise UsageError(f"The job has a module {taken[0]} already. Give the new one another scope.")
        job = copy.copy(self)
        job.modules = self.modules | _recipes(added)
        return job

    def _with_others(self, *, agent: str | None = None, env: str | None = None) -> Self:
        """A copy with that agent or env. The name of its own keeps it, with its class and its settings."""
        job = copy.copy(self)
        if env is not None and not (callable(self.env) and env == self.env_name):
            job.env = env
        if agent is not None and "agent" not in self.modules:
            raise UsageError(f'To vary the agent, give it the scope "agent". The scopes are {", ".join(self.modules)}.')
        if agent is not None and not self.modules["agent"].is_named(agent):
            job.modules = self.modules | {"agent": module(agent)}
        return job

    def _with_job_settings(self, **settings: Any) -> Self:
        """`with_settings` for parmod's own callers, which cannot know what settings the modules have."""
        return self.with_settings(jobdir=settings.pop("jobdir", self.jobdir), **job_keys(settings))

    def _with_names(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Like `env`, `eval_env` may be a factory, and `dataset` a DataFrame. Their names are what is stored."""
        require_shallow(settings)
        secrets.note(settings)
        named: dict[str, Any] = {}
        for key, value in settings.items():
            is_job_table = f"{key}." == JOB_PREFIX and is_table(value)
            named |= job_keys(value) if is_job_table else {key: value}
        for key, value in named.items():
            if key.rpartition(".")[2] in ("dataset", "prefill") and isinstance(value, os.PathLike):
                named[key] = os.fspath(value)
            elif key.removeprefix(JOB_PREFIX) == "dataset" and is_data_frame(value):
                self._frame, named[key] = value, DATA_FRAME
            elif key.rpartition(".")[2] == "prefill" and is_data_frame(value):
                raise UsageError("prefill is a path. Save the DataFrame with to_parquet or to_csv.")
            elif key.removeprefix(JOB_PREFIX) == "eval_env" and is_live_env(value):
                raise UsageError(
                    f"eval_env is a name or a function that builds the env, since each evaluation does: {value}"
                )
            elif key.removeprefix(JOB_PREFIX) == "eval_env" and callable(value):
                self._eval_factory, named[key] = value, eval_label(value)
        return named

    @property
    def env_name(self) -> str:
        from parmod.envs.factory import canonical_env_name

        if self.env is None:
            return NO_ENV
        if isinstance(self.env, str):
            return canonical_env_name(self.env)
        return env_label(self.env)

    @property
    def identity(self) -> str:
        """What a folder must match to be this job's, such as "ppo, model=Dynamics on CartPole-v1"."""
        modules = {scope: {"name": recipe.name} for scope, recipe in self.modules.items()}
        return self.identity_of({"env": self.env_name, "modules": modules})

    @staticmethod
    def identity_of(stored: Mapping[str, Any]) -> str:
        given = as_given(stored["modules"]).items()
        modules = [("" if scope == "agent" else f"{scope}=") + module["name"] for scope, module in given]
        return f"{', '.join(modules)} on {stored['env']}"

    @property
    def folder(self) -> Path:
        if self.jobdir is not None:
            return Path(self.jobdir).expanduser().absolute()
        return Path(f"{self.study_folder}-seed{self.given('seed', int, 0)}")

    @property
    def study_folder(self) -> Path:
        """Where its runs go if there are several."""
        if self.jobdir is not None:
            return self.folder
        agent = self.modules.get("agent") or next(iter(self.modules.values()))
        source = Path(dataset).name if (dataset := self.given_dataset) else self.env_name
        return Path("runs", re.sub(r"[^\w.-]", "_", f"{agent.name}-{source}")).absolute()

    @property
    def given_dataset(self) -> str | None:
        if is_table(last_given("dataset", self._layers).get("dataset")):
            raise UsageError("dataset is a path or a DataFrame. Save the arrays with np.savez.")
        return self.given("dataset", str | None, None)

    def given(self, name: str, kind: Any, default: Any) -> Any:
        """A job setting as it was given, for the few that are needed before all are resolved."""
        return convert(name, last_given(name, self._layers).get(name, default), kind)
