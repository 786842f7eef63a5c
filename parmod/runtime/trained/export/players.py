"""Agents that take a trained one's place in an evaluation: its export, a random one, and one that keeps samples."""

from typing import Any, NamedTuple

import numpy as np

from parmod.envs.random_actions import uniform_actions
from parmod.graphs.agreement import Arrays
from parmod.graphs.direct_call import DirectCall
from parmod.modules.agent import Agent
from parmod.modules.context import Context
from parmod.runtime.trained.export.formats import Run
from parmod.runtime.trained.export.policy_graph import PolicyGraph, start_of_choices
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import leaves_like

_MOST_ROWS, _MOST_BYTES = 20_000, 64 << 20


class Sample(NamedTuple):
    """Real inputs of a policy's graph, and the parts of `predict`'s actions for them."""

    inputs: Arrays
    actions: Arrays

    @property
    def rows(self) -> int:
        return len(self.actions[0])


class RandomPlayer(Agent):
    def __init__(self, trained: Trained) -> None:
        super().__init__(trained.resolved.acting_scope)
        self.spec = trained.spec

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return {"action": uniform_actions(self.spec.action, ctx.rng, len(ctx.first), ctx.mask)}


class ExportPlayer(Agent):
    """Gives an export what a user would: the env's own observations, and the hidden state that it last returned."""

    def __init__(self, trained: Trained, graph: PolicyGraph, run: Run) -> None:
        super().__init__(trained.resolved.acting_scope)
        self.spec, self._graph, self._run = trained.spec, graph, run
        self._takes_mask = any(spec.name == "mask" for spec in graph.inputs)

    def initial_carry(self) -> Nest:
        return {"export": self._graph.initial_carry} if self._graph.initial_carry else None

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return self._as_columns(self._step(self._inputs(obs, ctx), ctx))

    def _as_columns(self, env_actions: Arrays) -> dict[str, Any]:
        parts = zip(nest.leaves(self.spec.action), env_actions, strict=True)
        return {"action": nest.pack_as(self.spec.action, [part - start_of_choices(space) for space, part in parts])}

    def _step(self, inputs: Arrays, ctx: Context) -> Arrays:
        outputs, count = self._run(inputs), len(nest.leaves(self.spec.action))
        if self._graph.initial_carry:
            ctx.carry = ctx.carry | {"export": dict(zip(self._graph.initial_carry, outputs[count:], strict=True))}
        return outputs[:count]

    def _inputs(self, obs: Nest, ctx: Context) -> Arrays:
        graph, spaces = self._graph, self.spec.obs
        if ctx.mask is not None and not (self._takes_mask or self.spec._has_mask_in_obs or ctx.mask.all()):
            raise UsageError("It gives action masks, and the policy was trained without them.")
        raw = obs * graph.normalization.deviation + graph.normalization.mean if graph.normalization else obs
        pairs = zip(nest.leaves(spaces), leaves_like(spaces, raw), strict=True)
        arrays = [part + start_of_choices(space) for space, part in pairs]
        others = {"mask": True if ctx.mask is None else ctx.mask, "reward": ctx.reward}
        others |= ctx.carry["export"] if graph.initial_carry else {}
        arrays += [others[spec.name] for spec in graph.inputs[len(arrays) :]]
        return [
            np.array(np.broadcast_to(array, (len(ctx.first), *spec.shape[1:])), spec.dtype.as_numpy_dtype, order="C")
            for spec, array in zip(graph.inputs, arrays, strict=True)
        ]


class Sampler(ExportPlayer):
    """Acts by `predict`, and keeps evenly spaced steps. The graph runs beside it, for its hidden states."""

    def __init__(self, trained: Trained, graph: PolicyGraph) -> None:
        super().__init__(trained, graph, DirectCall(graph.concrete))
        self.rng = np.random.default_rng(0)
        self._agent, self._kept = trained.agent, list[Sample]()
        self._calls, self._stride, self._rows = 0, 1, 0

    def initial_carry(self) -> Nest:
        return (of_export := super().initial_carry()) and of_export | {"agent": self._agent._carry_at_start()}

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        inputs = self._inputs(obs, ctx)
        named = {spec.name: array for spec, array in zip(self._graph.inputs, inputs, strict=True)}
        # With an RNG of its own, or its draws would change what a random opponent does.
        predicting = Context(self.rng, first=ctx.first, carry=ctx.carry and ctx.carry["agent"])
        raw = nest.pack_as(self.spec.obs, inputs[: len(nest.leaves(self.spec.obs))])
        action = self._agent.predict(raw, mask=named.get("mask"), ctx=predicting, reward=ctx.reward)
        table = self.spec._table
        parts = list(map(np.array, leaves_like(self.spec.action, table.encoded_actions(action) if table else action)))
        if ctx.carry:
            self._step(inputs, ctx)
            ctx.carry["agent"] = predicting.carry
        if self._calls % self._stride == 0:
            self._keep(Sample(inputs, parts))
        self._calls += 1
        return self._as_columns(parts)

    def _keep(self, step: Sample) -> None:
        self._kept.append(step)
        self._rows += step.rows
        if self._rows > min(_MOST_ROWS, _MOST_BYTES * step.rows / sum(array.nbytes for array in step.inputs)):
            self._kept, self._stride = self._kept[::2], 2 * self._stride
            self._rows = sum(kept.rows for kept in self._kept)

    def sample(self) -> Sample | None:
        if not self._kept:
            return None
        inputs, actions = (
            [np.concatenate(part) for part in zip(*steps, strict=True)] for steps in zip(*self._kept, strict=True)
        )
        return Sample(inputs, actions)
