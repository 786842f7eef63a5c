"""Which of a job's modules read which others, and the mapping through which they do."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from parmod.runtime.config.module_spaces import patterns_of
from parmod.utils import caller
from parmod.utils.errors import UsageError, unknown

if TYPE_CHECKING:  # it imports TensorFlow
    from parmod.state.walker import StateTree


def scopes_read(reader: str, factory: Any, scopes: Collection[str]) -> tuple[str, ...]:
    others, found = [scope for scope in scopes if scope != reader], list[str]()
    for pattern in patterns_of(factory, "reads"):
        if not (matches := [scope for scope in others if fnmatch.fnmatchcase(scope, pattern)]):
            way = caller.either(f"--module {pattern}=NAME", f"modules={{..., {pattern!r}: pm.module(NAME)}}")
            known = f" Its others are {', '.join(others)}." if others else ""
            raise UsageError(f"{reader} reads {pattern!r}, and the job has no such module.{known} Add it with {way}.")
        found += matches
    return tuple(dict.fromkeys(found))


def reached_from(scopes: Collection[str], reads: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Those scopes and all that they read, also through others. Where there is no cycle, readers come last."""
    ordered, seen = list[str](), set[str]()

    def visit(scope: str) -> None:
        if scope not in seen:
            seen.add(scope)
            for read in reads[scope]:
                visit(read)
            ordered.append(scope)

    for scope in scopes:
        visit(scope)
    return ordered


class ReadView(Mapping[str, Any]):
    """A module's `self.modules`: those of the `replicas` that it reads. `why_absent` explains one that is not there."""

    def __init__(self, reader: str, scopes: tuple[str, ...], replicas: Mapping[str, Any]) -> None:
        self._reader, self._scopes, self.replicas = reader, scopes, replicas
        self.why_absent = "Modules that read each other cannot do so in __init__."

    def __getitem__(self, scope: str) -> Any:
        if scope not in self._scopes:
            raise _UnreadError(unknown(f"scope in the reads of {self._reader}:", scope, self._scopes))
        if scope not in self.replicas:
            raise UsageError(f"{self._reader} cannot read {scope} here. {self.why_absent}")
        return self.replicas[scope]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scopes)

    def __len__(self) -> int:
        return len(self._scopes)


class _UnreadError(UsageError, KeyError):
    __str__ = UsageError.__str__


def check_reader(module: Any, tree: "StateTree", view: ReadView | None) -> None:
    """`tree` is that of the module, which has just been built."""
    from parmod.state.walker import StateTree

    label = type(module).__name__
    if view is None:
        if getattr(type(module), "reads", ()):
            raise UsageError(f"{label} has `reads`, which a job must know before it builds. Give pm.module the class.")
        return
    held = {id(leaf.value): path for path, leaf in reversed(tree.leaves.items()) if hasattr(leaf.value, "assign")}
    for scope in filter(view.replicas.__contains__, view):
        shared = (held.get(id(leaf.value)) for leaf in StateTree(view[scope]).leaves.values())
        if path := next(filter(None, shared), None):
            name = path.partition("/")[0]
            raise UsageError(
                f"{label}.{name} holds weights of {scope}, which would be saved and sent as its own. Look them up in "
                f"self.modules where they are used, or add transient = ({name!r},)."
            )
