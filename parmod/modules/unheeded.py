"""Reports what a subclass of a built-in agent has written, and the agent will not heed."""

import difflib
import logging
from typing import Any

from parmod.graphs.adam import Adam
from parmod.modules.subclass_code import built_in_of, code_of, names_used_by, own_members
from parmod.modules.subclasses import (
    ADAM_SETTINGS,
    HOOKS,
    default_setting,
    is_overridden,
    later_setting,
    own_settings,
    takes_two_arguments,
    uses_hook,
)
from parmod.state.walker import StateTree
from parmod.utils import findings
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_OWN_UPDATES = ("train", "update", "_update", "_step", "_improve_critics", "_improve_policy")


def report_uncalled_hooks(cls: type) -> None:
    built_in = built_in_of(cls)
    if not built_in.__module__.startswith("parmod.agents"):
        return
    offered = [name for name in HOOKS if hasattr(built_in, name)]
    instead = f"its hooks are {', '.join(offered)}" if offered else "it has no such hooks"
    methods = [name for name, member in own_members(cls) if code_of(member) and not hasattr(built_in, name)]
    for name in (name for name in methods if name not in names_used_by(cls) and _looks_like_a_hook(cls, name)):
        encoder = " For an encoder, register a model." if "encoder" in name else ""
        findings.report("hook", f"{built_in.__name__} never calls {cls.__name__}.{name}: {instead}.{encoder}")


def _looks_like_a_hook(cls: type, name: str) -> bool:
    if difflib.get_close_matches(name.lower(), [*HOOKS, "make_encoder"], cutoff=0.85):
        return True
    return (name.startswith("make_") or name.endswith(("_loss", "_losses"))) and takes_two_arguments(cls, name)


def report_own_meanings(agent: Any) -> None:
    """These are no faults in a subclass that is older than the names."""
    cls, built_in = type(agent), built_in_of(type(agent))
    for name in sorted(own_settings(cls, type(agent.config))):
        logger.warning(
            "%s declares the setting %s for its own use, so %s does not apply it. To change only its default, use "
            "`presets` or pm.module(...).",
            *(cls.__name__, name, built_in.__name__),
        )
    for name in (name for name in HOOKS if hasattr(built_in, name) and is_overridden(cls, name)):
        if not uses_hook(cls, name):
            logger.warning(
                "%s calls its own %s, whose arguments are not (self, %s), so %s does not call it.",
                *(cls.__name__, name, ", ".join(HOOKS[name]), built_in.__name__),
            )


def report_replaced_optimizers(agent: Any, built_in_optimizers: list[Adam], scheduled: list[str]) -> None:
    cls, held = type(agent), StateTree(agent).optimizers
    if built_in_optimizers and all(any(own is ours for own in held.values()) for ours in built_in_optimizers):
        return
    for name in ("optimizer", "actor_optimizer", "critic_optimizer"):
        is_keras = name in held and not isinstance(held[name], Adam)
        if is_keras and hasattr(held[name], "apply") and not any(is_overridden(cls, own) for own in _OWN_UPDATES):
            raise UsageError(
                f"{cls.__name__}.{name} must be a pm.Adam. See the settings beta1, beta2 and weight_decay."
            )
    changed = [name for name in ADAM_SETTINGS if later_setting(agent, name) != default_setting(agent, name)]
    for name in sorted({*scheduled, *(name for name in changed if name not in names_used_by(cls))}):
        findings.refuse_setting(
            "schedules" if name in scheduled else name,
            f"{cls.__name__} builds an optimizer in the place of {built_in_of(cls).__name__}'s: it gets neither the "
            f"value nor a schedule of {name}. Make networks in the make_ hooks, and keep the optimizer.",
        )
