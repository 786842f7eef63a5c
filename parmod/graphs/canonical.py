"""Names traced functions by their contents, so that a process compiles or converts each only once.

TensorFlow numbers every trace, which makes a second copy of a module look new. Variables are a function's inputs, so
copies can share one function.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from parmod.system.tf_internals import FunctionDef, eager_context

SHAPES = "_output_shapes"


def definitions(concrete: Any, edit: Callable[[Any], None] = lambda function: None) -> tuple[str, dict[str, Any]]:
    """The function's new name, and by name the definitions of all that it calls and then of itself."""
    graph = concrete.graph.as_graph_def(add_shapes=True)
    library = {function.signature.name: function for function in graph.library.function}
    renamed: dict[str, Any] = {}

    def rename(original: Any) -> str:
        function = _with_numbered_arguments(original)
        edit(function)
        for node in function.node_def:
            if node.op in library:
                node.op = rename(library[node.op])
            for _, value in sorted(node.attr.items()):
                for callee in [value.func] if value.HasField("func") else value.list.func:
                    callee.name = rename(library[callee.name]) if callee.name in library else callee.name
        function.signature.name = ""
        name = "parmod_" + hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:32]
        function.signature.name = name
        renamed[name] = function
        return name

    return rename(_with_shapes(concrete.function_def, graph)), renamed


def _with_shapes(original: Any, graph: Any) -> Any:
    """Returns the function with its nodes' output shapes, as the functions in the graph's library have them."""
    function, nodes = copy.deepcopy(original), {node.name: node for node in graph.node}
    for node in function.node_def:
        if node.name in nodes and SHAPES in nodes[node.name].attr:
            node.attr[SHAPES].CopyFrom(nodes[node.name].attr[SHAPES])
    return function


def register(concrete: Any, edit: Callable[[Any], None]) -> str:
    """Make the function callable under its new name, which lasts as long as the process. `edit` gets each part."""
    name, functions = definitions(concrete, edit)
    add_definitions(functions.values())
    return name


def add_definitions(functions: Iterable[Any]) -> None:
    """Adds those FunctionDefs that this process lacks. Callees must come first."""
    context = eager_context()
    for function in functions:
        if not context.has_function(function.signature.name):
            context.add_function_def(function)


def _with_numbered_arguments(original: Any) -> Any:
    """Renames the inputs and outputs. The nodes keep their names: XLA orders by them, which can change the bits."""
    function = FunctionDef()
    function.CopyFrom(original)
    inputs = {argument.name: f"input__{index}" for index, argument in enumerate(function.signature.input_arg)}
    for argument in function.signature.input_arg:
        argument.name = inputs[argument.name]
    for attributes in function.arg_attr.values():
        attributes.attr.pop("_user_specified_name", None)
    for node in function.node_def:
        data = [inputs.get(name, name) for name in node.input if not name.startswith("^")]
        controls = ["^" + inputs.get(name[1:], name[1:]) for name in node.input if name.startswith("^")]
        node.input[:] = data + sorted(controls)
        node.ClearField("experimental_debug_info")
    sources = [function.ret[result.name] for result in function.signature.output_arg]
    function.ret.clear()
    for index, (result, source) in enumerate(zip(function.signature.output_arg, sources, strict=True)):
        result.name = f"output__{index}"
        function.ret[result.name] = inputs.get(source, source)
    function.signature.control_output.sort()
    return function
