"""Finds what froze when a module's functions were traced, by tracing them again and comparing the numbers."""

import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

import parmod
from parmod.graphs.frozen_values import WHAT_VARIES, label_of
from parmod.state.walker import StateTree
from parmod.utils.findings import Finding

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(parmod.__file__).parent))


def tf_functions(module: Any) -> dict[str, Any]:
    """Its methods and attributes that are a plain tf.function."""
    names = sorted({*vars(module), *(name for cls in type(module).__mro__ for name in vars(cls))})
    declared = {name: vars(module).get(name, getattr(type(module), name, None)) for name in names}
    return {name: getattr(module, name) for name in names if hasattr(declared[name], "experimental_get_tracing_count")}


def _graphs(module: Any) -> Iterator[tuple[str, Any, Callable[[], Any]]]:
    """Each function's label, its first graph, and what traces it anew."""
    for traced in StateTree(module).traced:
        yield from ((label_of(traced.function), *source) for source in traced.sources[:1])
    for name, function in tf_functions(module).items():
        for concrete in function._list_all_concrete_functions()[:1]:
            arguments, keywords = concrete.structured_input_signature
            again = partial(tf.function(function.python_function).get_concrete_function, *arguments, **keywords)
            yield f"{type(module).__name__}.{name}", concrete, again


def _number_in(node: Any) -> bytes | None:
    is_number = node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum
    return node.attr["value"].SerializeToString() if is_number else None


def _numbers(concrete: Any) -> Counter[bytes]:
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    captured = [own.numpy().tobytes() for own in concrete.captured_inputs if own.dtype.is_numeric]
    return Counter([*filter(None, map(_number_in, nodes)), *captured])


def _users_line(concrete: Any, numbers: Counter[bytes]) -> str:
    for op in concrete.graph.get_operations():
        frames = list(op.traceback) if _number_in(op.node_def) in numbers else []
        for frame in reversed(frames):
            if frame.filename.endswith("tracing.py") and frame.filename.startswith(_LIBRARIES):
                break  # what lies further out only called the checker
            if not frame.filename.startswith(_LIBRARIES):
                return f", at line {frame.lineno} of {Path(frame.filename).name}"
    return ""


def frozen_values(module: Any) -> Iterator[Finding]:
    module._reach_step(10**15)  # to the end of its schedules
    for label, concrete, again in _graphs(module):
        anew = again()
        before, now = _numbers(concrete), _numbers(anew)
        if before != now:
            yield Finding(
                "constant",
                f"{label} uses a Python or NumPy value that has changed since it was traced"
                f"{_users_line(anew, now - before)}: it became a constant then, and keeps its old value. {WHAT_VARIES}",
            )
