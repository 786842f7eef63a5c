"""Applies a module's `view` to a batch, and checks that what comes out fits the module's spaces."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parmod.envs.group import COLUMNS
from parmod.modules.base import Batch
from parmod.runtime.config.resolved import ResolvedJob
from parmod.utils import findings, nest
from parmod.utils.errors import NonFiniteError, UsageError
from parmod.utils.spaces import Spec

_SPELLINGS = {name: name for name in COLUMNS} | {"done": "terminated", "next_observation": "next_obs"}
_TYPES = {"reward": np.float32, "terminated": bool, "truncated": bool, "first": bool}


class View:
    def __init__(self, scope: str, function: Callable[[Batch], Any] | None, spec: Spec) -> None:
        self.scope, self._function = scope, function
        self._spaces = {"obs": spec.obs, "next_obs": spec.obs, "action": spec.action}
        self._known_names = set(COLUMNS)
        self._has_own_actions = spec._has_own_actions

    @classmethod
    def of_batches(cls, resolved: ResolvedJob, scope: str) -> "View | None":
        """None if the module takes its batches as they are. A called module's view has come before they were made."""
        recipe = resolved.modules[scope]
        has_any = recipe.view and recipe.agents if recipe.is_called else recipe.view or recipe.spec
        return cls(scope, recipe.view, recipe.spec or resolved.spec) if has_any else None

    def of(self, batch: Batch, changes: Batch | None = None) -> Batch:
        """The whole batch as the module sees it."""
        changes = self.changes(batch) if changes is None else changes
        viewed = self.inherited(batch) | changes
        self.require_fit(viewed, [name for name in self._spaces if name not in changes])
        return viewed | episode_ends(viewed, batch)

    def annotations(self, module: Any, batch: Batch) -> Batch:
        """The columns that the module adds to the job's batch, having seen it through the view."""
        with findings.refusing(is_strict=False):  # the module's learner applies the same view, and reports its faults
            changes = self.changes(batch)
        columns = _new_columns(module.annotate, self.of(batch, changes))
        if clashes := columns.keys() & changes.keys():
            raise UsageError(
                f"{self.scope} annotates {min(clashes)!r}, which its view replaces too, so its private version would "
                "reach every module. Change that column in only one of the two."
            )
        return columns

    def inherited(self, batch: Batch) -> Batch:
        """The batch, without the env's action masks if the module has another action space."""
        masks = ("mask", "next_mask") if self._has_own_actions else ()
        return {name: column for name, column in batch.items() if name not in masks}

    def changes(self, batch: Batch) -> Batch:
        """The columns that the view replaces or adds."""
        if self._function is None:
            return {}
        columns = _new_columns(self._call_view, batch)
        for name in sorted(columns.keys() - batch.keys() - self._known_names):
            self._known_names.add(name)
            for near in difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.85):
                if (meant := _SPELLINGS[near]) not in columns:
                    findings.refuse(
                        "hook",
                        f"The view of {self.scope} adds the column {name!r}, and leaves {meant!r} as it is. Return "
                        f"{meant!r} if you mean that, or else choose a name that is less like it.",
                    )
        return {name: self._converted(name, column, batch["reward"].shape) for name, column in columns.items()}

    def _call_view(self, batch: Batch) -> Any:
        assert self._function
        try:
            columns = self._function(batch)
        except Exception as error:
            error.add_note(f"Raised in the view of {self.scope}. The batch has the columns {', '.join(batch)}.")
            raise
        if not isinstance(columns, Mapping):
            raise UsageError(f"The view of {self.scope} must return a dict of columns, not {columns!r}.")
        return columns

    def require_fit(self, batch: Batch, names: list[str]) -> None:
        """Checks that columns which the view has left unchanged fit the module's spaces."""
        for name in names:
            try:
                self._converted(name, batch[name], batch["reward"].shape)
            except UsageError:
                raise UsageError(
                    f"{self.scope} has spaces of its own, which the job's {name!r} does not fit. Give it a view that "
                    f"returns that column: pm.module(..., view=lambda batch: {{{name!r}: ...}})."
                ) from None

    def _converted(self, name: str, column: Any, shape: tuple[int, ...]) -> Any:
        def convert(values: Any, dtype: Any, item_shape: tuple[int, ...] | None) -> np.ndarray:
            array = np.ascontiguousarray(values, dtype)
            if array.shape[:2] != shape or array.dtype.hasobject or item_shape not in (None, array.shape[2:]):
                wanted = f"{shape} and any further axes" if item_shape is None else (*shape, *item_shape)
                raise UsageError(f"The view of {self.scope} gave {name!r} the shape {array.shape}, not {wanted}.")
            if item_shape is not None and array.dtype.kind == "f" and not np.isfinite(array).all():
                raise NonFiniteError(f"The view of {self.scope} gave a NaN or infinite {name!r}.")
            return array

        try:
            if name in self._spaces:
                return nest.map_nest(
                    lambda space, part: convert(part, space.dtype, space.shape), self._spaces[name], column
                )
            if name in _TYPES:
                return convert(column, _TYPES[name], ())
            return nest.map_nest(lambda part: convert(part, None, None), column)
        except UsageError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UsageError(f"The view of {self.scope} gave a {name!r} unlike its space: {error!r}.") from None


def annotated(module: Any, view: View | None, batch: Batch) -> Batch:
    if view:
        columns = batch | view.annotations(module, batch)
    else:
        given = nest.read_only(batch)
        returned = module.annotate(given)  # it may also have assigned to `given`
        columns = given | (returned or {})
    return nest.map_nest(np.ascontiguousarray, columns)  # layout changes how sums round


def annotated_alone(resolved: ResolvedJob, scope: str, module: Any, batch: Batch) -> Batch:
    """A policy or a called module annotates its own batches, which no other module gets."""
    return annotated(module, View.of_batches(resolved, scope), batch) if module._overrides("annotate") else batch


def _new_columns(function: Callable[[Batch], Any], batch: Batch) -> Batch:
    """The new columns that `function` returns, or assigns to the batch that it gets."""
    given = nest.read_only(batch)
    before = nest.map_nest(lambda column: column, given)
    returned = function(given)

    def identity(column: Any) -> list[tuple[str, int]]:
        return [(path, id(part)) for path, part in nest.named_leaves(column)]

    after = given | dict(returned or {})
    return {name: column for name, column in after.items() if identity(column) != identity(before.get(name))}


def episode_ends(viewed: Batch, batch: Batch) -> Batch:
    """The view's `terminated` and `truncated`. The end of the env's episode truncates, whatever the view says."""
    is_over = batch["terminated"] | batch["truncated"] | viewed["truncated"]
    return {"terminated": viewed["terminated"], "truncated": is_over & ~viewed["terminated"]}
