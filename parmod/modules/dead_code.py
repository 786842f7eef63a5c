"""Refuses what a user wrote and nothing would ever read: a setting that cannot act, or a misspelt hook."""

import dataclasses
import difflib
import dis
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from parmod.modules.agent import Agent
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.reachable_code import ReachableCode, function_of, is_parmods, with_nested
from parmod.utils import findings, settings
from parmod.utils.update_rate import PER_STEP

_READ_BY_THE_JOB = ("prefill", PER_STEP)
_APPLIED_BY_AGENT = ("schedules", "schedule_steps", "freeze")
_MAKE_THE_LR_ARGUMENT = ("lr", "anneal_steps")
_OFF = (False, "off", "none")
_HOOKS = ("extra_loss", "make_actor", "make_critic", "make_q", "make_encoder")
_OPTIONAL_METHODS = ["annotate", "reset_options", "initial_carry", "side_tasks", "held_out_losses", "cut_episodes"]
_OPTIONAL_METHODS += ["upgrade_state", "policy_noise", "draw_from_replay", "gradient_step"]
_NEAR = 0.85  # difflib's ratio: a letter or two apart
Code = Callable[[], ReachableCode]  # following it takes time, so that waits until there is a suspect


def refuse_dead_code(module: Any, config: Any, given: Collection[str]) -> None:
    """`config` is the one that the job built `module` with, and `given` names the settings that the user gave."""
    code = functools.cache(lambda: ReachableCode(module))
    _refuse_uncalled_hooks(module, code)
    defaults, scheduled = settings.defaults_of(type(config)), getattr(module, "_parsed_schedules", ())
    if built_from := module._config_as_built.read_by_init.keys() & scheduled:
        findings.refuse(
            "constant",
            f"{type(module).__name__}.__init__ reads {min(built_from)}, and what it builds from that would not follow "
            "a schedule. Read it from self.config where it is used.",
        )
    for name, field in _inherited_settings(type(config)).items():
        is_changed = name in given and getattr(config, name) != defaults.get(name)
        if not (is_changed or name in scheduled) or name in _READ_BY_THE_JOB:
            continue
        if (reason := _why_unused(module, config, field, given, code)) and not code().user_may_read(name):
            blamed = name if is_changed else "schedules"
            findings.refuse_setting(blamed, f"The setting {name} of {module._scope} would do nothing: {reason}")


def _inherited_settings(config_class: type) -> dict[str, dataclasses.Field]:
    """The fields that one of parmod's Configs declares, also where a subclass gives them another default."""
    bases = [cls for cls in config_class.__mro__ if is_parmods(cls) and dataclasses.is_dataclass(cls)]
    return {name: field for cls in reversed(bases) for name, field in settings.fields_of(cls).items()}


def _why_unused(module: Any, config: Any, field: dataclasses.Field, given: Collection[str], code: Code) -> str | None:
    name, label, switch = field.name, type(module).__name__, field.metadata.get("needs")
    read_by_init = module._config_as_built.read_by_init
    if switch and getattr(config, switch) in _OFF:
        # A switch that is given as off is meant, as in a study that varies it alone.
        return None if switch in given else f"it needs {switch}, which is off. Set that too, or leave {name} out."
    if name in vars(type(module)).get("ignored_settings", ()):
        return f"{label} has no use for it. Leave it out."
    if name in _APPLIED_BY_AGENT and isinstance(module, Agent) and isinstance(config, Agent.Config):
        is_applied = getattr(getattr(module, "config", None), name, None) == getattr(config, name)
        is_applied &= name == "freeze" or "schedules" in read_by_init
        return None if is_applied else f"{label}.__init__ must pass (scope, spec, config) on to super().__init__."
    if (optimizers := getattr(module, "_agent_optimizers", None)) and name in optimizers.followed_settings:
        advice = "Make networks in the make_ hooks, and keep the optimizer."
        return None if optimizers.are_all_in_use() else f"{label} has replaced the optimizer that got it. {advice}"
    if name in _MAKE_THE_LR_ARGUMENT and _ignores_lr_argument(module):
        return f"{label}.update does not use its argument lr. Give that to the optimizer."
    is_for_building = name in settings.fields_of(Agent.Config)  # parmod reads those in __init__ or never
    if name in read_by_init or (not is_for_building and code().parmod_may_read(name)):
        return None
    return f"{label} inherits it and never reads it. Use config.{name}, or leave it out."


def _ignores_lr_argument(module: Any) -> bool:
    function = function_of(type(module).update) if isinstance(module, OffPolicyAgent) else None
    if function is None or function.__code__.co_argcount < 3:
        return False
    argument = function.__code__.co_varnames[2]
    steps = (step for code in with_nested(function.__code__) for step in dis.get_instructions(code))
    loaded = [step.argval for step in steps if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"]
    return not any(argument in (value if isinstance(value, tuple) else (value,)) for value in loaded)


def _refuse_uncalled_hooks(module: Any, code: Code) -> None:
    cls, takes_hooks = type(module), getattr(module, "_agent_optimizers", None) is not None
    written = {name: member for base in cls.__mro__ if not is_parmods(base) for name, member in vars(base).items()}
    inherited = {name for base in cls.__mro__ if is_parmods(base) for name in vars(base)}
    unwritten = [name for name in _OPTIONAL_METHODS if name in inherited and name not in written]
    for name, member in written.items():
        if name in inherited or not (method := function_of(member)):
            continue
        near = difflib.get_close_matches(name.lower(), unwritten, 1, _NEAR)
        if not (near or (takes_hooks and _looks_like_a_hook(name, method))) or code().may_call(name):
            continue
        hooks = [hook for hook in _HOOKS if hook in inherited or (hook in written and code().may_call(hook))]
        advice = f"did you mean {near[0]}?" if near else f"its hooks are {', '.join(hooks)}."
        advice += " For an encoder, register a model." * ("encoder" in name)
        findings.refuse("hook", f"Nothing calls {cls.__name__}.{name}: {advice}")


def _looks_like_a_hook(name: str, method: Callable[..., Any]) -> bool:
    if difflib.get_close_matches(name.lower(), _HOOKS, cutoff=_NEAR):
        return True
    takes_two_arguments = len(inspect.signature(method).parameters) == 3
    return takes_two_arguments and (name.startswith("make_") or name.endswith(("_loss", "_losses")))
