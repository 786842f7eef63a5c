"""Puts recorded steps in a module's replay buffers, by way of its own `store_transitions`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from parmod.buffers import ReplayBuffer
from parmod.modules.base import Batch, RoundInfo
from parmod.runtime.checkpoints.buffer_files import is_plain_replay
from parmod.state.walker import StateTree
from parmod.utils.errors import UsageError


class DatasetBuffers:
    """Those that get the whole dataset at each start, and so need not be saved."""

    def __init__(self, scope: str) -> None:
        self._scope, self._buffers = scope, list[ReplayBuffer]()

    def begin(self, module: Any, steps: int) -> bool:
        """Returns whether the module has any."""
        self._buffers = [own for own in StateTree(module).buffers.values() if is_plain_replay(own) and not len(own)]
        for buffer in self._buffers:
            buffer._begin_dataset(steps)
        return bool(self._buffers)

    def end(self) -> bool:
        """Returns whether any has taken steps."""
        if dropped := sum(buffer._end_dataset() for buffer in self._buffers):
            raise UsageError(
                f"{self._scope} stores more steps than the dataset has. Raise its buffer's size by {dropped:,}."
            )
        self._buffers = [buffer for buffer in self._buffers if buffer._holds_dataset]
        return bool(self._buffers)

    def store_again(self, module: Any, batch: Batch, info: RoundInfo) -> None:
        """Give the module a round's batch, which these buffers pass over."""
        for buffer in self._buffers:
            buffer._expects_repeats = True
        try:
            module.store_transitions(batch, info)
        finally:
            for buffer in self._buffers:
                buffer._expects_repeats = False


@contextlib.contextmanager
def naming_lacking_columns(module: Any, batch: Batch) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        error.add_note(f"A dataset's batches have the columns {', '.join(batch)}, and none that act() adds.")
        if not type(module).__module__.startswith("parmod."):
            raise
        raise UsageError(
            f"{type(module).__name__} learns from the column {error}, which only its own acting gives, so it cannot "
            "learn from recorded data. Try bc, iql or td3bc."
        ) from error
