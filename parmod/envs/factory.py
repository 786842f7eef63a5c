"""Finds envs by name and builds them."""

import contextlib
import importlib
import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym

from parmod.envs import entry_points, shared_instances
from parmod.envs.builtin import deepmind_control
from parmod.envs.builtin.atari_reset import avoid_rom_reloads
from parmod.envs.masks import has_mask_in_obs
from parmod.envs.multi_agent.joint_vector_env import SubEnv, is_batched
from parmod.envs.multi_agent.roster import Roster, has_agents
from parmod.envs.tensor_env import GYMNAX, TensorEnv
from parmod.utils import missing_secrets, registry, secrets
from parmod.utils.errors import EnvError, UsageError, import_extra, missing_extra, unknown
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Encoding, Spec

_ATARI_NAME = re.compile(r"(?i)^ALE/|NoFrameskip-v\d$")
_MINATAR_NAME = re.compile(r"(?i)^MinAtar/")
_DMC_NAME = re.compile(r"(?i)^dmc/")
_GYMNAX_NAME = re.compile(GYMNAX + r"([\w-]+)")
_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "ale_py": "atari", "pettingzoo": "multiagent"}


def is_registered(name: str) -> bool:
    """Whether a stored name finds an env. Such a name must never cause an import of its choosing."""
    if ":" in name:
        return entry_points.is_trusted(name)
    if any(family.search(name) for family in (_ATARI_NAME, _MINATAR_NAME, _DMC_NAME)) or _GYMNAX_NAME.fullmatch(name):
        return True
    with contextlib.suppress(UsageError):
        return canonical_env_name(name) == name
    return False


def is_atari(env: Any) -> bool:
    """Whether a name, or a Gymnasium EnvSpec, is that of an ALE env."""
    spec = gym.registry.get(env) if isinstance(env, str) else env
    return "ale_py" in str(getattr(spec, "entry_point", ""))


def canonical_env_name(name: str) -> str:
    """The name as parmod's registry or Gymnasium's spells it. Gymnasium's "package:Env-v0" imports the package.

    A "module:factory" stays as it is.
    """
    if _GYMNAX_NAME.fullmatch(name.strip()):
        return name.strip()
    package, _, name = name.strip().rpartition(":")
    module = entry_points.load_module(package, name) if package else None
    if _ATARI_NAME.search(name):
        import_extra("ale_py", "atari", name)
    elif _MINATAR_NAME.search(name) and not any(map(_MINATAR_NAME.search, [*registry.names("env"), *gym.registry])):
        import_extra("minatar.gym", "minatar", name).register_envs()  # importing it registers nothing
    elif _DMC_NAME.search(name):
        deepmind_control.register_tasks()
    elif re.fullmatch(r"[A-Z]\w+-v[04]", name) and name not in gym.registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # it may be a classic id, such as Pong-v4
    names = [*registry.names("env"), *gym.registry]
    known = _closest_spelling(name, names)
    # A user's own `Taxi` wins over Gymnasium's.
    shadows_built_in = known and callable(getattr(module, name, None)) and _is_built_in(known, package)
    if module and name.isidentifier() and (shadows_built_in or not known):
        return entry_points.checked(module, package, name)
    if known is None:
        raise UsageError(unknown("env", name, names) + " `parmod list env` shows them all.")
    return known


def _closest_spelling(name: str, names: list[str]) -> str | None:
    """The name itself, the same in another case, or its newest version."""
    if name in names:
        return name
    if same := [known for known in names if known.lower() == name.lower()]:
        return same[0]
    versions = [known for known in names if re.fullmatch(re.escape(name) + r"-v\d+", known, re.I)]
    return max(versions, key=lambda known: int(known.rpartition("-v")[2]), default=None)


def _is_built_in(name: str, package: str) -> bool:
    """Whether the name comes with Gymnasium or parmod, and `package` is neither."""
    if package.partition(".")[0] in ("gymnasium", "parmod") or name in registry.user_entries()["env"]:
        return False
    return name in registry.names("env") or str(gym.registry[name].entry_point).startswith("gymnasium.")


@dataclass(frozen=True)
class EnvMaker:
    """Builds one env in any process. It holds an id's Gymnasium EnvSpec, since the id may be unknown there."""

    source: gym.envs.registration.EnvSpec | Callable[..., Any]
    kwargs: dict[str, Any]
    wrappers: tuple[Callable[..., Any], ...]
    label: str = ""  # where the source's own name would say little

    @classmethod
    def create(cls, env: str | Callable[..., Any], kwargs: dict[str, Any], wrappers: tuple) -> "EnvMaker":
        if isinstance(env, str) and ":" in env and env not in registry.names("env"):
            return cls(entry_points.factory(env), kwargs, wrappers, env)
        if isinstance(env, str) and _GYMNAX_NAME.fullmatch(env) and env not in registry.names("env"):
            return cls(TensorEnv.from_gymnax(env.removeprefix(GYMNAX)), kwargs, wrappers)
        if isinstance(env, str):
            return cls(registry.lookup("env", env) if env in registry.names("env") else gym.spec(env), kwargs, wrappers)
        return cls(env, kwargs, wrappers)

    def __call__(self, **more: Any) -> Any:
        if isinstance(self.source, gym.envs.registration.EnvSpec):
            spec = replace(self.source, order_enforce=False)  # a worker always resets first
            return self._build(gym.make, spec, **{"disable_env_checker": True} | self.kwargs | more)
        if self._builds(TensorEnv):  # which always renders to arrays
            more.pop("render_mode", None)
        return self._build(self.source, **self.kwargs | more)

    def _builds(self, kind: type) -> bool:
        """As far as the source shows before it is called."""
        source = getattr(self.source, "func", self.source)
        return issubclass(source if isinstance(source, type) else type(source), kind)

    def implied_settings(self) -> dict[str, Any]:
        """The job's settings that follow from the kind of env. They go over presets, which may be a twin's."""
        if self._builds(gym.vector.VectorEnv):
            return {"job.vector": True}
        return {"job.preprocessors": []} if self._builds(TensorEnv) else {}

    def vector(self, count: int, seed: int, **more: Any) -> Any:
        """A factory also gets `seed` if it names that argument, because EnvPool takes its seed nowhere else."""
        if self._builds(TensorEnv):
            raise UsageError(
                f"{self._name} is a TensorEnv, which steps all of a worker's envs anyway. Set vector=false."
            )
        if isinstance(self.source, gym.envs.registration.EnvSpec):
            if self.source.vector_entry_point is None:
                raise UsageError(f"{self.source.id} has no vector entry point. Give a factory, or set vector=false.")
            return self._build(gym.make_vec, self.source, count, "vector_entry_point", **self.kwargs | more)
        seeding = {"seed": seed} if self.takes_seed else {}
        try:
            return self._build(self.source, num_envs=count, **self.kwargs | seeding | more)
        except TypeError as error:
            if not str(error).endswith(("unexpected keyword argument 'num_envs'", "takes no arguments")):
                raise
        if has_agents(env := self(**more)):  # PettingZoo has no vector envs of its own, so parmod steps its copies
            return env
        env.close()
        raise UsageError(f"With vector=true, {self._name} must take num_envs and build a vector env.")

    @property
    def takes_seed(self) -> bool:
        return callable(self.source) and "seed" in inspect.signature(self.source).parameters

    def _build(self, make: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        missing_secrets.require(self.kwargs, "env_kwargs")
        if is_atari(self.source):
            ale = importlib.import_module("ale_py")
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*is out of date")
                env = make(*arguments, **keywords)
        except SystemExit as error:
            raise EnvError(f"{self._name} called sys.exit({error.code!r}) while it was being built.") from None
        env = env.as_gymnasium() if isinstance(env, TensorEnv) else env
        for wrapper in self.wrappers:
            if has_agents(env) and str(getattr(wrapper, "__module__", "")).startswith(("gymnasium.", "parmod.")):
                raise UsageError(f"{self._name} has several agents, so its preprocessors must be PettingZoo wrappers.")
            env = wrapper(env)
        avoid_rom_reloads(env)
        return env

    @property
    def _name(self) -> str:
        source = getattr(self.source, "func", self.source)  # a partial's repr would show its arguments
        return self.label or getattr(source, "id", None) or getattr(source, "__name__", None) or type(source).__name__

    def spare(self, *, vector: bool) -> Callable[[], Any]:
        """The function with which a Spec builds another env."""
        return (lambda: self.vector(1, 0)) if vector else self

    def probe(
        self,
        num_envs: int,
        *,
        vector: bool,
        obs_encoding: Encoding = "bounds",
        heeds_obs_mask: bool = True,
        of_evaluation: bool = False,
    ) -> Spec:
        """Build one env to learn its spaces, and to report a missing extra before anything is written."""
        name = self._name
        try:
            with GlobalStream(0):
                env = self.vector(1, 0) if vector else self()
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            clues = f"{getattr(self.source, 'entry_point', '')} {error}".lower()
            extra = next((extra for package, extra in _EXTRAS.items() if package in clues), None)
            if extra and "have been moved" not in clues:  # no extra brings back a retired env
                raise missing_extra(name, extra) from error
            raise UsageError(f"{name}: {error}") from error
        except TypeError as error:
            if "inherit from the gymnasium.Env" in str(error):
                raise EnvError(f"{name} is no Gymnasium env; it may be the old Gym's. {error}") from None
            if not (self.kwargs and "argument" in str(error)):
                raise
            given = "the evaluation's arguments " if of_evaluation else "env_kwargs="
            cause = str(error).split(" was raised")[0]  # Gymnasium goes on to repeat the arguments
            raise UsageError(f"{name} does not take {given}{secrets.hidden(self.kwargs)}: {cause}") from None
        if not hasattr(env, "step"):
            raise UsageError(f"{name} must return a Gymnasium env, a PettingZoo env or a TensorEnv, not {env!r}.")
        if has_agents(env):
            return self._probe_agents(env, num_envs, vector, obs_encoding, heeds_obs_mask)
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise EnvError(f"{name} has no {space}. Set it in __init__.")
        if isinstance(env, gym.vector.VectorEnv) != vector:
            raise UsageError(f"{name} builds a {type(env).__name__}, so set vector={str(not vector).lower()}.")
        shared_instances.note_probed(env)
        try:
            spec = Spec.from_env(env, num_envs, self.spare(vector=vector), obs_encoding)
            spec = replace(spec, _is_tensor_env=isinstance(getattr(env, "tensor_env", None), TensorEnv))
            return replace(spec, _has_mask_in_obs=heeds_obs_mask and has_mask_in_obs(spec))
        finally:
            env.close()

    def _probe_agents(
        self, env: Any, num_envs: int, vector: bool, obs_encoding: Encoding, asks_for_masks: bool
    ) -> Spec:
        if is_batched(env) and not vector:
            raise UsageError(f"{self._name} builds a batch of envs, as its num_envs says, so set vector=true.")
        shared_instances.note_probed(env)
        with contextlib.closing(env), GlobalStream(0):
            single = SubEnv.first_of(env) if is_batched(env) else env
            roster = Roster.of(single, self._name, obs_encoding, asks_for_masks=asks_for_masks)
            return roster.spec(num_envs, self.spare(vector=vector))
