"""The names in a table or a figure, which --label OLD=NEW changes."""

from collections.abc import Callable, Collection, Iterable

from parmod.utils.errors import UsageError, unknown

_JOINT = ", "


def runs_in_words(counts: Collection[int]) -> str:
    fewest, most = min(counts), max(counts)
    return f"{fewest} to " * (fewest < most) + f"{most} run{'s' * (most > 1)}"


def renamer(texts: list[str], names: Iterable[str]) -> Callable[[str], str]:
    """OLD is one of the `names`, or one of a name's parts between commas. Both sides may hold a = themselves."""
    known = dict.fromkeys(part for name in names for part in (name, *name.split(_JOINT)))
    new_names = {}
    for text in texts:
        if not (fitting := [old for old in known if text.startswith(f"{old}=")]):
            raise UsageError(unknown("method or env in --label OLD=NEW:", text.partition("=")[0], known))
        old = max(fitting, key=len)
        new_names[old] = text.removeprefix(f"{old}=")

    def rename(name: str) -> str:
        parts = (new_names.get(part, part) for part in name.split(_JOINT))
        return new_names[name] if name in new_names else _JOINT.join(filter(None, parts))

    return rename
