"""TensorFlow ops that ONNX lacks, written in those that it has."""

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


def _handler(formula: Callable[[_Builder, str], str]) -> tuple[Callable[..., None], list]:
    def rewrite(graph: Any, node: Any, _name: str, _arguments: list) -> None:
        result = formula(_Builder(graph, graph.get_dtype(node.input[0])), node.input[0])
        node.type = "Identity"
        graph.replace_inputs(node, [result])

    return rewrite, []


_FORMULAS = {"Erfc": _erfc, "Log1p": _log1p, "Expm1": _expm1, "Lgamma": _lgamma}
HANDLERS = {op: _handler(formula) for op, formula in _FORMULAS.items()}
