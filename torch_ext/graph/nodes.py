"""Questions about single nodes of a functional ATen graph."""

import operator
import os
import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node

from ..runtime.calls import call_mutable
from ..torch_compat import OpOverload, path_in_model, schema_of

aten = torch.ops.aten

# These share their argument's memory although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
)
_CASTS = frozenset({"aten._to_copy.default", "kiln.as_half.default"})
# In training these update their running statistics although their schemas do not say so.
_UNDECLARED_WRITERS = frozenset(
    {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}
)
_SIZE_FUNCTIONS = frozenset(
    {torch.sym_float, torch.sym_int, torch.sym_ite, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_sum}
)
_UNINITIALIZED = frozenset(
    {aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
)
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)[^\n]*(?:\n(?!\s*File ")(?P<code>[^\n]*))?')
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


def argument(node: Node, name: str, default: Any = None) -> Any:
    """The argument that the operator's schema calls `name`, however it was passed; `default` if there is none."""
    if name in node.kwargs:
        return node.kwargs[name]
    position, default = _parameters(node.target).get(name, (len(node.args), default))
    return node.args[position] if position < len(node.args) else default


def first_input(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node), f"{node.name} does not start with a node"
    return source


def is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def is_view(node: Node) -> bool:
    """Whether the result shares the memory of the first argument. A split and each of its pieces are views."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return _returns_view(node.target)


def base_of(node: Node) -> Node:
    """The node that owns the memory which `node` shows."""
    while is_view(node):
        node = first_input(node)
    return node


def is_random(node: Node) -> bool:
    """Whether the node draws random numbers. Dropout that drops nothing, alone or in attention, does not."""
    if node.target is aten.native_dropout.default:
        return argument(node, "p") != 0 and argument(node, "train") is not False
    return _is_seeded(node.target) and argument(node, "dropout_p") != 0


def is_pure(node: Node) -> bool:
    """Whether the node is a call that depends on its arguments alone and has no effect besides its result.

    Custom and higher-order operators are not: nothing says that they keep no state.
    """
    if node.op != "call_function" or not _may_be_pure(node.target) or is_random(node):
        return False
    return not (node.target in _UNDECLARED_WRITERS and argument(node, "training"))


def family_of(node: Node) -> object:
    """The operator regardless of its overload, such as `aten.div`."""
    return node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target


def is_uninitialized(node: Node) -> bool:
    return family_of(node) in _UNINITIALIZED


def is_elementwise(node: Node) -> bool:
    """Whether the result is one tensor, each element of which depends only on the broadcast operands at its index."""
    return _is_pointwise(node.target) and is_pure(node) and isinstance(node.meta.get("val"), torch.Tensor)


def written_by(node: Node) -> list[Node]:
    """The arguments that the node writes to."""
    names = _written_parameters(node.target)
    if node.target in _UNDECLARED_WRITERS and argument(node, "training"):
        names = ("running_mean", "running_var")
    written: list[Node] = []
    if node.target is call_mutable:
        _, bases, copied, *_ = cast(Any, node.args)
        written += [base for position, base in enumerate(bases) if position not in copied]
    for name in names:
        torch.fx.map_arg(argument(node, name), written.append)
    return written


def written_nodes(nodes: Iterable[Node]) -> set[Node]:
    """The owners of all the memory that these nodes write to."""
    return {base_of(target) for node in nodes for target in written_by(node)}


def calls_any(graph: Graph, *targets: Any) -> bool:
    return any(graph.find_nodes(op="call_function", target=target, sort=False) for target in targets)


def addresses_storage(module: GraphModule) -> bool:
    """Whether a graph from Dynamo can tell where in its storage a tensor starts."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method"))
    return any("as_strided" in str(node.target) or "storage_offset" in str(node.target) for node in calls)


def leaves_in(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(arguments, leaves.append)
    return leaves


def operator_name(target: Any) -> str:
    return str(target) if hasattr(target, "overloadpacket") else getattr(target, "__name__", str(target))


def source_line(node: Node) -> str | None:
    """The innermost line that made the node, as "file:line: code", from outside torch if there is one."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    if not frames:
        return None
    frame = ([frame for frame in frames if not frame["file"].startswith(_TORCH_DIRECTORY)] or frames)[-1]
    place, code = f"{frame['file']}:{frame['line']}", (frame["code"] or "").strip()
    return f"{place}: {code}" if code else place


def module_path(node: Node) -> str | None:
    """That of the innermost module whose call made the node, such as "layers.0.mlp"."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return path_in_model(next(reversed(stack.values()))[0]) if stack else None


def weight_only_nodes(graph: Graph, weights: Collection[Node]) -> set[Node]:
    """The pure calls that depend on `weights` and constants alone. A weight that the graph writes does not count."""
    written = written_nodes(graph.nodes)
    sources = {*weights, *graph.find_nodes(op="get_attr", sort=False)} - written
    found: set[Node] = set()
    for node in graph.nodes:
        if is_pure(node) and node not in written and all(x in found or x in sources for x in node.all_input_nodes):
            found.add(node)
    return found


@cache
def _parameters(target: Any) -> dict[str, tuple[int, Any]]:
    if not isinstance(target, OpOverload):
        return {}
    return {each.name: (position, each.default_value) for position, each in enumerate(schema_of(target).arguments)}


@cache
def _written_parameters(target: Any) -> tuple[str, ...]:
    if not isinstance(target, OpOverload):
        return ()
    return tuple(each.name for each in schema_of(target).arguments if each.alias_info and each.alias_info.is_write)


@cache
def _returns_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and (bool(target.is_view) or target in _UNDECLARED_VIEWS)


@cache
def _is_seeded(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


@cache
def _is_pointwise(target: Any) -> bool:
    return isinstance(target, OpOverload) and (torch.Tag.pointwise in target.tags or str(target) in _CASTS)


@cache
def _may_be_pure(target: Any) -> bool:
    if not isinstance(target, OpOverload):
        return target in _SIZE_FUNCTIONS or getattr(target, "__module__", None) in ("_operator", "math")
    schema = schema_of(target)
    is_check = not schema.returns or any(word in schema.name for word in ("assert", "constrain", "dep_token"))
    is_known = target.namespace in ("aten", "kiln") or schema.name == "transformers::grouped_mm_fallback"
    return is_known and not schema.is_mutable and not is_check


def move_before(place: Node, *nodes: Node) -> None:
    """Moves the nodes, and their operands too. The caller knows that nothing in between writes to those."""
    for node in nodes:
        if node > place:
            move_before(place, *node.all_input_nodes)
            place.prepend(node)
