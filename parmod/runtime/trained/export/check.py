"""Checks on random inputs that a policy's graph acts as `predict` does, and that its models agree with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parmod.envs.masks import MASK
from parmod.graphs import agreement
from parmod.graphs.agreement import USUAL, Arrays, Spread
from parmod.graphs.direct_call import DirectCall
from parmod.modules.context import Context
from parmod.runtime.trained.export.formats import ONNX, SAVED_MODEL, Model
from parmod.runtime.trained.export.policy_graph import PolicyGraph
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Space, Spec, leaves_like

_SPREADS = (USUAL, Spread(3, 0, 0), Spread(30, 0, 0), Spread(1000, 0, 0))
_STEPS_WITH_A_CARRY = 6


def require_same_actions(trained: Trained, graph: PolicyGraph, models: Sequence[Model]) -> None:
    models = [_refusing_failures(model) for model in models if model.format != SAVED_MODEL]  # which is the graph
    rng, failures = np.random.default_rng(0), []
    for spread in _SPREADS:
        if failure := _compare_rollouts(trained, graph, models, rng, spread):
            failures.append(failure)
    if len(failures) == len(_SPREADS):
        raise UsageError(f"The export cannot be checked, as predict fails on random observations: {failures[0]!r}")
    examples = [np.zeros((1, *spec.shape[1:]), spec.dtype.as_numpy_dtype) for spec in graph.inputs]
    for model in models:
        takes_any_code = model.format == ONNX or not trained.spec._table  # a table's LiteRT model takes categories
        if takes_any_code and not agreement.agrees(graph.concrete, examples, model.run, agreement.UNUSUAL):
            raise _wrong_conversion(model)


def _refusing_failures(model: Model) -> Model:
    def run(inputs: Arrays) -> Arrays:
        try:
            return model.run(inputs)
        except Exception as error:  # the runtimes' errors share no base class
            raise _wrong_conversion(model) from error

    return model._replace(run=run)


def _wrong_conversion(model: Model) -> UsageError:
    return UsageError(
        f"The policy's {model.title} form gives other results than TensorFlow, so it cannot be exported. An op in its "
        "networks converts wrongly: write that step with other ops, choose another --format, or use pm.load."
    )


def _compare_rollouts(
    trained: Trained,
    graph: PolicyGraph,
    models: Sequence[Model],
    rng: np.random.Generator,
    spread: Spread,
) -> Exception | None:
    """Compares `predict`, the graph and the models on random episodes. Returns `predict`'s error, if any."""
    agent, spec, call = trained.agent, trained.spec, DirectCall(graph.concrete)
    rows, arguments = agreement.row_count(graph.inputs), {argument.name: argument for argument in graph.inputs}
    carry = [np.repeat(start[None], rows, 0) for start in graph.initial_carry.values()]
    ctx, has_diverged = Context(np.random.default_rng(0)), np.zeros(rows, bool)
    for step in range(_STEPS_WITH_A_CARRY if carry else 1):
        obs = _random_observations(spec, graph, rng, rows, spread)
        masks = []
        if "mask" in arguments:
            masks.append(agreement.made_up(rng, (rows, arguments["mask"].shape[1]), bool, spread))
        reward = agreement.made_up(rng, (rows,), np.float32, spread) * np.float32(step > 0)
        try:
            action = agent.predict(obs, mask=masks[0] if masks else None, ctx=ctx, reward=reward)
        except Exception as error:  # a user's act need not take what its env never gives
            return error
        inputs = [*nest.leaves(obs), *masks, *carry]
        if "reward" in arguments:
            inputs.append(reward)
        outputs = call(inputs)
        for model in models:
            if agreement.differing_rows(graph.concrete, inputs, outputs, model.run(inputs)):
                raise _wrong_conversion(model)
        predicted = leaves_like(spec.action, spec._table.encoded_actions(action) if spec._table else action)
        actions, carry = outputs[: len(predicted)], outputs[len(predicted) :]
        # A built-in recurrent agent's carry also holds the critic's hidden state, so only actions can be compared.
        predicted += leaves_like(agent._exported_carry(), ctx.carry) if carry and not agent._has_memory else carry
        predicted = [_ignoring_rows(has_diverged, *pair) for pair in zip(predicted, outputs, strict=True)]
        if count := agreement.differing_rows(graph.concrete, inputs, outputs, predicted):
            name, method = type(agent).__name__, "greedy_step" if carry else "greedy_action"
            raise UsageError(
                f"{name}.{method} differs from predict on {count} of {rows} random observations, so the export would "
                "be another policy. Make it do what a greedy act does, or use pm.load and predict."
            )
        # After a near tie the two may pick different actions, and from then on their carries differ.
        for exported, expected in zip(actions, predicted, strict=False):
            has_diverged |= ~np.isclose(exported, expected, 1e-4, 1e-4).reshape(rows, -1).all(1)
    return None


def _ignoring_rows(rows: np.ndarray, predicted: Any, output: np.ndarray) -> np.ndarray:
    """`predicted` in the output's dtype, with `rows` copied from the output so that they compare equal."""
    merged = np.array(predicted, output.dtype)
    if merged.shape == output.shape:
        merged[rows] = output[rows]
    return merged


def _random_observations(
    spec: Spec, graph: PolicyGraph, rng: np.random.Generator, rows: int, spread: Spread
) -> nest.Nest:
    """Discrete parts are valid. In every other row, a Box is within its bounds or near its running mean."""

    def part(space: Space) -> np.ndarray:
        shape = rows, *space.shape
        if space.kind != "box":
            return np.asarray(rng.integers(space.sizes, size=shape) + getattr(space.source, "start", 0), space.dtype)
        values = agreement.made_up(rng, shape, space.dtype, spread)
        if graph.normalization:
            values[::2] = graph.normalization.mean + graph.normalization.deviation * values[::2]
        elif space.is_bounded_box:
            inside = rng.uniform(space.low, space.high, values[::2].shape)
            values[::2] = inside if space.source.dtype.kind == "f" else inside.round()
        return values

    def mask_part(space: Space) -> np.ndarray:
        return agreement.made_up(rng, (rows, *space.shape), bool, spread).astype(space.dtype)

    obs = nest.map_nest(part, spec.obs)
    return obs | {MASK: nest.map_nest(mask_part, spec.obs[MASK])} if spec._has_mask_in_obs else obs
