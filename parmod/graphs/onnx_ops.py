"""TensorFlow ops that ONNX lacks or that tf2onnx gets wrong, written in ONNX's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


class _Builder:
    """Adds nodes that work in one dtype. Python numbers among their inputs become constants."""

    def __init__(self, graph: Any, dtype: int) -> None:
        self._graph, self.dtype = graph, dtype

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        from tf2onnx import utils

        def name_of(value: Any) -> str:
            if isinstance(value, str):
                return value
            array = np.array(value, utils.map_onnx_to_numpy_type(self.dtype))
            return self._graph.make_const(utils.make_name("number"), array).output[0]

        return self._graph.make_node(op, list(map(name_of, inputs)), attr=attributes).output[0]

    @property
    def is_float(self) -> bool:
        from tf2onnx import utils

        return np.dtype(utils.map_onnx_to_numpy_type(self.dtype)).kind == "f"

    def in_dtype(self, dtype: int) -> "_Builder":
        return _Builder(self._graph, dtype)


def _erfc(make: _Builder, x: str) -> str:
    """Keras's gelu uses it."""
    return make("Sub", 1, make("Erf", x))


def _log1p(make: _Builder, x: str) -> str:
    """Near 0, 1 + x rounds x's digits away, so a series takes over."""
    series = make("Mul", x, _polynomial(make, x, [(-1) ** n / (n + 1) for n in range(8)]))
    return make("Where", make("Less", make("Abs", x), 0.1), series, make("Log", make("Add", 1, x)))


def _expm1(make: _Builder, x: str) -> str:
    series = make("Mul", x, _polynomial(make, x, [1 / math.factorial(n + 1) for n in range(6)]))
    return make("Where", make("Less", make("Abs", x), 0.1), series, make("Sub", make("Exp", x), 1))


def _polynomial(make: _Builder, x: str, coefficients: list[float]) -> Any:
    """The lowest power comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = make("Add", make("Mul", total, x), coefficient)
    return total


def _lgamma(make: _Builder, x: str) -> str:
    """Stirling's series at x + 6, in doubles because the terms cancel. Negative numbers are reflected."""
    from onnx import TensorProto

    wide = make.in_dtype(TensorProto.DOUBLE)
    exact = wide("Cast", x, to=wide.dtype)
    is_negative = wide("Less", exact, 0)
    positive = wide("Add", wide("Abs", exact), wide("Cast", is_negative, to=wide.dtype))  # x, or else 1 - x
    product = positive
    for shift in range(1, 6):
        product = wide("Mul", product, wide("Add", positive, shift))
    z = wide("Add", positive, 6)
    inverse = wide("Div", 1, z)
    tail = wide(
        "Mul", inverse, _polynomial(wide, wide("Mul", inverse, inverse), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680])
    )
    leading = wide("Sub", wide("Mul", wide("Sub", z, 0.5), wide("Log", z)), z)
    direct = wide("Sub", wide("Add", wide("Add", leading, tail), 0.5 * math.log(2 * math.pi)), wide("Log", product))
    sine = make("Abs", make("Sin", make("Mul", math.pi, make("Sub", x, make("Round", x)))))
    narrow = make("Cast", direct, to=make.dtype)
    return make("Where", is_negative, make("Sub", make("Sub", math.log(math.pi), make("Log", sine)), narrow), narrow)


def _floor_mod(make: _Builder, x: str, y: str) -> str:
    """ONNX's Mod of whole numbers has the divisor's sign, as TensorFlow's does."""
    return make("Sub", x, make("Mul", _floor_div(make, x, y), y)) if make.is_float else make("Mod", x, y)


def _floor_div(make: _Builder, x: str, y: str) -> str:
    """ONNX's Div of whole numbers rounds towards 0, so it gets a multiple of the divisor."""
    return make("Floor", make("Div", x, y)) if make.is_float else make("Div", make("Sub", x, _floor_mod(make, x, y)), y)


def _handler(formula: Callable[..., str]) -> tuple[Callable[..., None], list]:
    def rewrite(graph: Any, node: Any, _name: str, _arguments: list) -> None:
        result = formula(_Builder(graph, graph.get_dtype(node.input[0])), *node.input)
        node.type = "Identity"
        graph.replace_inputs(node, [result])

    return rewrite, []


def _one_hot(graph: Any, node: Any, _name: str, _arguments: list) -> None:
    """ONNX counts a negative index from the end, where TensorFlow sets nothing. Both set nothing for one too large."""
    from onnx import TensorProto
    from tf2onnx.onnx_opset.tensor import OneHot

    make = _Builder(graph, TensorProto.INT64)
    index, depth = (make("Cast", name, to=make.dtype) for name in node.input[:2])
    moved = make("Where", make("Less", index, 0), depth, index)
    graph.copy_shape(node.input[0], moved)
    graph.replace_inputs(node, [moved, depth, *node.input[2:]])
    OneHot.version_13(graph, node)


_FORMULAS: dict[str, Callable[..., str]] = {"Erfc": _erfc, "Log1p": _log1p, "Expm1": _expm1, "Lgamma": _lgamma}
_FORMULAS |= {"FloorMod": _floor_mod, "FloorDiv": _floor_div}
HANDLERS = {op: _handler(formula) for op, formula in _FORMULAS.items()}
HANDLERS["OneHot"] = _one_hot, []
