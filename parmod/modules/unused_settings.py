"""Refuses a setting that the user gave to a module, and that cannot act."""

import dataclasses
import dis
import functools
from collections.abc import Collection
from typing import Any

from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.reachable_code import ReachableCode
from parmod.modules.subclass_code import function_of, is_built_in, with_nested
from parmod.utils import findings, settings
from parmod.utils.update_rate import PER_STEP

_READ_BY_THE_JOB = ("prefill", PER_STEP)
_MAKE_THE_LR_ARGUMENT = ("lr", "anneal_steps")
_OFF = (False, "off", "none")


def refuse_unused(module: Any, config: Any, given: Collection[str]) -> None:
    """`config` is the one that the job built `module` with. Only settings that parmod declares are judged."""
    cls, defaults = type(module), settings.defaults_of(type(config))
    code = functools.cache(lambda: ReachableCode(module))
    for name, field in _inherited(type(config)).items():
        if name not in given or getattr(config, name) == defaults.get(name) or name in _READ_BY_THE_JOB:
            continue
        switch = field.metadata.get("needs")
        # A switch that is given as off is meant, as in a study that varies it alone.
        if switch and getattr(config, switch) in _OFF:
            reason = None if switch in given else f"it needs {switch}, which is off. Set that too, or leave {name} out."
        elif is_built_in(cls):
            reason = None
        elif name in _MAKE_THE_LR_ARGUMENT and _ignores_lr_argument(module):
            reason = f"{cls.__name__}.update does not use its argument lr. Give that to the optimizer."
        elif name in module._config_as_built.read_by_init or code().parmod_may_read(name):
            reason = None
        else:
            reason = f"{cls.__name__} inherits it and never reads it. Use config.{name}, or leave it out."
        if reason and not code().user_may_read(name):
            findings.refuse_setting(name, f"The setting {name} of {module._scope} would do nothing: {reason}")


def _inherited(config_class: type) -> dict[str, dataclasses.Field]:
    """The fields that one of parmod's Configs declares, also where a subclass gives them another default."""
    ours = [cls for cls in config_class.__mro__ if is_built_in(cls) and dataclasses.is_dataclass(cls)]
    return {name: field for cls in reversed(ours) for name, field in settings.fields_of(cls).items()}


def _ignores_lr_argument(module: Any) -> bool:
    function = function_of(type(module).update) if isinstance(module, OffPolicyAgent) else None
    if function is None or is_built_in(function) or function.__code__.co_argcount < 3:
        return False
    argument = function.__code__.co_varnames[2]
    steps = (step for code in with_nested(function.__code__) for step in dis.get_instructions(code))
    loaded = [step.argval for step in steps if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"]
    return not any(argument in (value if isinstance(value, tuple) else (value,)) for value in loaded)
