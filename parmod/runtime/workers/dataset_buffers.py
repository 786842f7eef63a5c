"""Fills a module's replay buffers with a dataset, through the module's `store_transitions`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from parmod.buffers import ReplayBuffer
from parmod.modules.base import Batch, RoundInfo
from parmod.runtime.checkpoints.buffer_files import is_plain_replay
from parmod.state.walker import StateTree
from parmod.utils.errors import UsageError


class DatasetBuffers:
    """The buffers that get the whole dataset at each start, and so need not be saved."""

    def __init__(self, scope: str) -> None:
        self._scope, self._buffers = scope, list[ReplayBuffer]()

    def begin(self, module: Any, steps: int) -> bool:
        """Prepares the module's empty buffers for so many steps. Returns whether it has any."""
        buffers = StateTree(module).buffers.values()
        self._buffers = [buffer for buffer in buffers if is_plain_replay(buffer) and not len(buffer)]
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
        """Gives the module a round's batch. These buffers hold its steps already, so they ignore it."""
        with contextlib.ExitStack() as stack:
            for buffer in self._buffers:
                stack.enter_context(buffer._ignoring_adds())
            module.store_transitions(batch, info)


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
            "learn from recorded data. Try bc, iql or td3bc."
        ) from error
