"""Fills a module's replay buffers with a dataset, through the module's `store_transitions`."""

import contextlib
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

    def store(self, module: Any, batch: Batch, info: RoundInfo) -> None:
        """Gives the module a round's batch. Any of these buffers holds its steps already, and so ignores it."""
        with contextlib.ExitStack() as stack:
            for buffer in self._buffers:
                stack.enter_context(buffer._ignoring_adds())
            module.store_transitions(batch, info)
