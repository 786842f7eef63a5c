"""The setting `columns`: which of a table's columns hold what."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from parmod.utils import caller
from parmod.utils.errors import UsageError, unknown

_LISTS = ("obs", "action", "categories")
_KNOWN_AFTERWARDS = ("action", "reward", "terminated", "probability")
_SHOWN = 40


@dataclass(frozen=True)
class Roles:
    obs: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    reward: str | None = None
    episode: str | None = None
    order: str | None = None
    terminated: str | None = None
    probability: str | None = None
    categories: tuple[str, ...] = ()

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Roles":
        roles, names = [field.name for field in dataclasses.fields(cls)], dict[str, Any]()
        for role, given in columns.items():
            if role not in roles:
                raise UsageError(unknown("setting", f"columns.{role}", [f"columns.{known}" for known in roles]))
            if given is None or (isinstance(given, str) and given.strip().lower() == "none"):
                continue
            is_list = not isinstance(given, str) and hasattr(given, "__iter__")
            if role in _LISTS:
                stripped = (str(name).strip() for name in (given if is_list else str(given).split(",")))
                names[role] = tuple(filter(None, stripped))
            elif is_list:
                raise UsageError(f"columns.{role} is the name of one column, not {given!r}.")
            else:
                names[role] = str(given).strip() or None
        return cls(**names)

    def stored(self) -> dict[str, Any]:
        return {role: list(names) if role in _LISTS else names for role, names in vars(self).items() if names}

    def names_of(self, *roles: str) -> list[str]:
        given = [getattr(self, role) for role in roles or vars(self)]
        return [name for names in given for name in (names if isinstance(names, tuple) else [names]) if name]

    def found_in(self, table: str, header: list[str]) -> "Roles":
        """With the patterns replaced by the columns that they match, in the table's order."""
        has = f"It has {', '.join(filter(None, header[:_SHOWN])) or 'none'}{', ...' * (len(header) > _SHOWN)}."
        if not (self.action and self.reward):
            example = caller.either(
                "--set columns.obs=A,B --set columns.action=C --set columns.reward=D",
                'columns={"obs": ["A", "B"], "action": "C", "reward": "D"}',
            )
            raise UsageError(f"Say which columns of {table} hold what, as in {example}. {has}")
        for role in ("order", "terminated"):
            if getattr(self, role) and not self.episode:
                raise UsageError(
                    f"columns.{role} needs columns.episode, without which each row is an episode of its own."
                )

        def matched(role: str, candidates: list[str]) -> tuple[str, ...]:
            found: list[str] = []
            for name in self.names_of(role):
                matches = [name] if name in header else fnmatch.filter(candidates, name) * (role in _LISTS)
                if not matches:
                    lacking = unknown(f"column for columns.{role}:", name, header, shown=0)
                    advice = f" To go without, set columns.{role}=none." * (role in ("probability", "terminated"))
                    raise UsageError(f"{table}: {lacking} {has}{advice}")
                found += matches
            return tuple(dict.fromkeys(found))

        single = [name for role in vars(self) if role not in _LISTS for name in matched(role, [])]
        action = matched("action", [name for name in header if name and name not in single])
        obs = matched("obs", [name for name in header if name and name not in (*single, *action)])
        roles = dataclasses.replace(self, obs=obs, action=action, categories=matched("categories", [*obs, *action]))
        roles._require_apart(table, header)
        return roles

    def _require_apart(self, table: str, header: list[str]) -> None:
        for role in _KNOWN_AFTERWARDS:
            if shared := set(self.names_of(role)).intersection(self.obs):
                raise UsageError(
                    f"{min(shared)} is both columns.{role} and in columns.obs, but a policy does not know it yet when "
                    "it acts. Leave it out of columns.obs."
                )
        if idle := set(self.categories).difference(self.obs, self.action):
            raise UsageError(f"columns.categories has {min(idle)}, which is neither in columns.obs nor the action.")
        if twice := [name for name in self.names_of() if header.count(name) > 1]:
            raise UsageError(f"{table} has {header.count(twice[0])} columns that are called {twice[0]}.")
