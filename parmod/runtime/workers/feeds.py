"""What a learner's module gets of each round: the job's batch, batches of its own steps, or recorded ones."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from parmod.modules.base import Batch, Episode, RoundInfo
from parmod.modules.on_policy import OnPolicyAgent
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.durations import Rows
from parmod.runtime.workers.module_view import View, annotated_alone
from parmod.runtime.workers.streams import Stream, stream_of
from parmod.utils.batcher import IS_SPLIT, Batcher
from parmod.utils.errors import UsageError

RETURN, LENGTH = ":return", ":length"  # of a waiting row's episode, up to that row
# For a module that keeps its steps, so many rows may wait in each column before episodes are cut to fill a batch.
_LEAST_PATIENCE, _MOST_PATIENCE, _SHARE_THAT_WAITS = 16, 256, 8


class Delivery(NamedTuple):
    """`late_cuts` marks the columns whose episode has been cut since the batch before."""

    batch: Batch
    info: RoundInfo
    late_cuts: np.ndarray | None = None


def feed_for(resolved: ResolvedJob, scope: str, module: Any) -> "Feed":
    if resolved.config.dataset:
        return RecordedFeed(resolved, scope, module)
    stream = stream_of(resolved, scope, resolved.spec.num_envs)
    return BatchedFeed(resolved, scope, module, stream) if stream else Feed(resolved, scope, module)


class Feed:
    """Passes the job's batch on, through any view. Its envs are the lanes, and each has a column, so nothing waits."""

    def __init__(self, resolved: ResolvedJob, scope: str, module: Any) -> None:
        self._scope, self._module, self._view = scope, module, View.of_batches(resolved, scope)

    def deliveries(self, batch: Batch, info: RoundInfo, by_scope: Mapping[str, Any]) -> list[Delivery]:
        return [Delivery(self._viewed(batch), info)]

    def recorded(self, batch: Batch, previous: Batch | None) -> Batch:
        """Steps of a dataset, as the module sees them."""
        return self._viewed(self._module._with_carry(batch, previous))

    def _viewed(self, batch: Batch) -> Batch:
        return self._view.of(batch) if self._view else batch

    def cut(self, envs: np.ndarray) -> None:
        self._module.cut_episodes(envs)

    def metrics(self) -> dict[str, float]:
        """Of the last round."""
        return {}

    def progress(self) -> dict[str, int]:
        """What travels with the module's weights."""
        return {}

    def explaining(self, batch: Batch) -> contextlib.AbstractContextManager:
        """Surrounds the module's work on a batch."""
        return contextlib.nullcontext()

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        pass


class RecordedFeed(Feed):
    """In a job with a dataset, the collector has made each module's batch."""

    def deliveries(self, batch: Batch, info: RoundInfo, by_scope: Mapping[str, Any]) -> list[Delivery]:
        batch, episodes, previous = by_scope[self._scope]
        return [Delivery(self.recorded(batch, previous), info._replace(episodes=tuple(starmap(Episode, episodes))))]

    def explaining(self, batch: Batch) -> contextlib.AbstractContextManager:
        return naming_lacking_columns(self._module, batch)


@contextlib.contextmanager
def naming_lacking_columns(module: Any, batch: Batch) -> Iterator[None]:
    """Explains the KeyError of a module that reads a column which datasets lack."""
    try:
        yield
    except KeyError as error:
        error.add_note(f"A dataset's batches have the columns {', '.join(batch)}, and none that act() adds.")
        if not type(module).__module__.startswith("parmod."):
            raise
        raise UsageError(
            f"{type(module).__name__} learns from the column {error}, which only its own acting gives, so it cannot "
            "learn from recorded data. Try bc, cql, iql or td3bc."
        ) from error


class BatchedFeed(Feed):
    """Queues the rows of a policy or a called module, which so gets any number of batches in a round."""

    def __init__(self, resolved: ResolvedJob, scope: str, module: Any, stream: Stream) -> None:
        super().__init__(resolved, scope, module)
        recipe = resolved.modules[scope]
        self._stream, self._envs, self._is_policy = stream, resolved.spec.num_envs, bool(recipe.agents)
        self._length, self._width = resolved.config.rollout_steps, (recipe.spec or resolved.spec).num_envs
        self._resolved, self._batcher = resolved, Batcher(self._width)
        self._totals = np.zeros((2, stream.lanes))  # the return and the length of each lane's episode so far
        self._own_steps, self._was_cut_late = 0, False
        self._unflagged: list[tuple] = []  # the episodes that were cut with no row left to mark their end
        self._metrics: dict[str, float] = {}

    def deliveries(self, batch: Batch, info: RoundInfo, by_scope: Mapping[str, Any]) -> list[Delivery]:
        self._enqueue(self._stream.rows(batch, by_scope))
        if (has_ended := batch["terminated"][-1] | batch["truncated"][-1]).any():
            self._enqueue(self._stream.cut(has_ended))  # in async mode, another worker's episode may follow
        if isinstance(self._module, OnPolicyAgent):  # it wants fresh steps, and nothing that it learns spans batches
            patience, looks_ahead = self._length // 2, False
        else:
            patience = np.clip(self._own_steps // self._width // _SHARE_THAT_WAITS, _LEAST_PATIENCE, _MOST_PATIENCE)
            patience, looks_ahead = max(patience, self._length), self._was_cut_late or not self._stream.is_steady
        batches = self._batcher.batches(self._length, patience, looks_ahead=looks_ahead)
        deliveries = [self._delivery(whole, info) for whole in batches]
        calls = sum(len(steps["env"]) for key, steps in by_scope.items() if key.rpartition("/")[2] == self._scope)
        returns = [episode.total_reward for _, its_info, _ in deliveries for episode in its_info.episodes]
        self._metrics = {"stretch_return": float(np.mean(returns))} if returns else {}
        self._metrics["step_share"] = calls / max(len(batch["reward"]) * self._stream.lanes, 1)
        return deliveries

    def _enqueue(self, rows: Rows) -> None:
        for lane in np.setdiff1d(rows.cuts, self._batcher.cut(rows.cuts)).astype(int).tolist():
            if length := int(self._totals[1, lane]):
                self._unflagged.append((lane % self._width, float(self._totals[0, lane]), length, False))
        self._totals[:, rows.cuts] = 0
        if len(rows.lanes):
            returns, lengths = self._running_totals(rows)
            totals = {RETURN: returns, LENGTH: lengths, IS_SPLIT: np.zeros(len(rows.lanes), bool)}
            self._batcher.add(rows.lanes, rows.columns | totals)

    def _running_totals(self, rows: Rows) -> np.ndarray:
        lanes, count, has_ended = rows.lanes, len(rows.lanes), rows.columns["terminated"] | rows.columns["truncated"]
        is_head, is_tail = np.diff(lanes, prepend=-1) != 0, np.diff(lanes, append=-1) != 0
        gains = np.stack([rows.columns["reward"].astype(np.float64), np.ones(count)])
        gains[:, is_head] += self._totals[:, lanes[is_head]]
        sums = gains.cumsum(1)
        starts = np.maximum.accumulate((is_head | np.roll(has_ended, 1)) * np.arange(count))
        totals = sums - (sums - gains)[:, starts]
        self._totals[:, lanes[is_tail]] = (totals * ~has_ended)[:, is_tail]
        return totals

    def _delivery(self, batch: Batch, info: RoundInfo) -> Delivery:
        returns, lengths, is_split = (batch.pop(name) for name in (RETURN, LENGTH, IS_SPLIT))
        times, columns = np.nonzero((batch["terminated"] | batch["truncated"]) & ~is_split)
        fields = (
            columns,
            returns[times, columns],
            lengths[times, columns].astype(int),
            batch["terminated"][times, columns],
        )
        episodes = (*starmap(Episode, self._unflagged), *map(Episode, *(field.tolist() for field in fields)))
        self._unflagged = []
        late_cuts = self._batcher.take_late_cuts()
        self._own_steps += batch["reward"].size
        self._was_cut_late |= bool(late_cuts.any())
        batch = self._viewed(annotated_alone(self._resolved, self._scope, self._module, batch))
        return Delivery(batch, info._replace(env_steps=self._own_steps, episodes=episodes), late_cuts)

    def cut(self, envs: np.ndarray) -> None:
        if len(envs) == self._envs:
            self._enqueue(self._stream.cut(envs))

    def metrics(self) -> dict[str, float]:
        return {} if self._is_policy else self._metrics

    def progress(self) -> dict[str, int]:
        return {"own_steps": self._own_steps}

    def get_state(self) -> dict[str, Any]:
        counts = {"own_steps": self._own_steps, "totals": self._totals, "was_cut_late": self._was_cut_late}
        counts["unflagged"] = self._unflagged
        return {"feed": counts | {"stream": self._stream.get_state(), "batcher": self._batcher.get_state()}}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if (saved := state.get("feed")) is None:
            return
        self._own_steps, self._was_cut_late = saved["own_steps"], saved["was_cut_late"]
        self._unflagged = [(column % self._width, *fields) for column, *fields in saved["unflagged"]]
        self._stream.set_state(saved["stream"])
        self._batcher.set_state(saved["batcher"])
        if saved["totals"].shape == self._totals.shape:
            self._totals = saved["totals"].copy()
        else:  # all lanes are new
            self._batcher.cut(np.arange(saved["totals"].shape[1]))
