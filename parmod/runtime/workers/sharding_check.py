"""Finds a module whose updates `shards` cannot reach."""

import logging
from typing import Any

from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.on_policy import OnPolicyAgent
from parmod.state.walker import StateTree
from parmod.utils.arithmetic import Arithmetic
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)


def _require_equal_shards(agent: Any, shards: int) -> None:
    """Before the job has begun, where the update itself could only tell after any warm-up."""
    if (rows := agent.config.batch_size) % shards:
        raise UsageError(
            f"shards={shards} must divide the batch_size of {agent._scope}, which is {rows}. Change shards, or set "
            f"batch_size={rows + -rows % shards}."
        )


class ShardingCheck:
    """A policy is refused. Another module only learns as it would without shards."""

    def __init__(self, module: Any, arithmetic: Arithmetic, *, must_shard: bool) -> None:
        self._name, self._optimizers = type(module).__name__, list(StateTree(module).optimizers.values())
        self._arithmetic, self._must_shard = arithmetic, must_shard
        self._steps_before = 0
        if isinstance(module, (OnPolicyAgent, OffPolicyAgent)) and not module._has_memory:  # which rounds its batch
            _require_equal_shards(module, arithmetic.chief.shards)

    def _steps(self) -> int:
        return sum(int(optimizer.iterations.numpy()) for optimizer in self._optimizers)

    def before_round(self) -> None:
        self._steps_before = self._steps()

    def is_settled(self) -> bool:
        """After a round. It is once the module has stepped an optimizer."""
        if self._arithmetic.has_compiled_update or not self._optimizers:
            return True
        if self._steps() == self._steps_before:
            return False
        cause = f"{self._name} cannot be sharded, because it steps its optimizer outside any pm.compiled method."
        if self._must_shard:
            raise UsageError(f"{cause} Move the gradient step into one that takes the minibatch, or set shards=1.")
        logger.info("%s The first learner trains it alone.", cause)
        return True
