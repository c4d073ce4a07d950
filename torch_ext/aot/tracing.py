"""From a model and example arguments to the functional graph that `torch.compile` would give the backend."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from ..capture.eager import NeedsEager
from ..capture.interpolation import substitute_interpolation
from ..capture.refusals import require_accepted
from ..fakes import fake_mode_with_symbols
from ..graph.decompositions import DECOMPOSITIONS
from ..graph.nodes import calls_any, leaves_in, written_nodes
from ..graph.values import is_plain, is_static, value_of
from ..torch_compat import (
    capture_fakes,
    expression_of,
    guard_texts,
    hint_of,
    is_plain_tensor,
    python_text,
    real_inputs,
    symbolic_size,
    tree_map_tensors,
)
from ..weights.quantization.census import name_inputs
from . import opaque
from .signature import Signature, SymbolSource, TensorType
from .structure import Leaf, describe

_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Trace:
    module: GraphModule  # It takes the symbols, then the signature's tensors, then the weights.
    weights: list[Tensor]
    signature: Signature


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def export_model(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    model = model if isinstance(model, nn.Module) else _Function(model)
    args, kwargs = tree_map_tensors(_example, (tuple(args), dict(kwargs)))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")  # Of torch's own recurrent layers.
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)


class _Replay(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The signature fixes every type, and each check of one would be a call to ATen."""
        return None if target is torch.ops.aten._assert_tensor_metadata.default else target(*args, **kwargs)


def trace(exported: ExportedProgram) -> Trace:
    """It leaves `exported` as it is."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    stored = {**exported.state_dict, **exported.constants}
    specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    weights = {node: stored[spec.target] for node, spec in specs.items() if spec.kind is not InputKind.USER_INPUT}
    given = {node: node.meta.get("val") for node in placeholders if node not in weights}
    tensors = {node: value for node, value in given.items() if isinstance(value, Tensor)}
    for node, value in (weights | tensors).items():
        is_wrapper = node in weights and hasattr(value, "__tensor_flatten__")  # Tracing takes it apart.
        if not (is_plain_tensor(value) or is_wrapper) or not value.is_cpu:
            raise ValueError(f"Only dense tensors on the CPU can be exported, and {node.name} is not one.")
    if any(isinstance(value, torch.SymInt) for value in given.values()):
        raise ValueError("Only the dimensions of tensors can be dynamic in an exported program, not integer arguments.")
    _require_separate_state(exported, weights)

    symbols = _symbol_sources(exported, list(tensors.values()))
    sizes = [symbolic_size(tensors.values(), each.name) for each in symbols]
    order = [*tensors, *weights]

    def run(*values: Any) -> list[Any]:
        known = given | dict(zip(order, values[len(sizes) :]))
        results = _Replay(source).run(*(known[node] for node in placeholders))
        for spec, result in zip(outputs, results):  # After `run_decompositions`, new values of inputs come first.
            if spec.kind is not OutputKind.USER_OUTPUT:
                known[by_target[spec.target]].copy_(result)
        return [each for each in results[writes:] if isinstance(each, _TRACED)]

    outputs = exported.graph_signature.output_specs
    writes = sum(spec.kind is not OutputKind.USER_OUTPUT for spec in outputs)
    by_target = {spec.target or node.name: node for node, spec in specs.items()}
    substitute_interpolation(source := _copied(exported.graph_module))
    module = capture_fakes(run, [*sizes, *(node.meta["val"] for node in order)], DECOMPOSITIONS)
    parts = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    if any(calls_any(graph, opaque.call) for graph in parts):  # Its handle means something only in this process.
        raise ValueError(opaque.NOT_EXPORTED)
    try:
        require_accepted(module.graph)
    except NeedsEager as refusal:
        raise RuntimeError(f"{refusal}, at {refusal.line}" if refusal.line else str(refusal)) from None
    written = written_nodes(module.graph.nodes)
    inputs = module.graph.find_nodes(op="placeholder")[len(sizes) :]
    described = [_tensor_type(fake, node in written) for fake, node in zip(tensors.values(), inputs)]
    positional, named = _nested(exported.call_spec.in_spec, given.values())
    names = [*_names_by_position(exported, len(positional)), *named]
    parameters = dict(zip(names, map(describe, (*positional, *named.values()))))
    results = describe(_nested(exported.call_spec.out_spec, _results_of(exported.graph)[writes:]))
    finals = leaves_in(module.graph.output_node().args[0])
    are_plain = tensors and all(isinstance(each, Node) and is_plain(each) for each in finals)
    types = [_tensor_type(value_of(each), False) for each in finals] if are_plain else None
    conditions = guard_texts(sizes)
    count = len(sizes) + len(tensors)
    name_inputs(module, [*[""] * count, *(str(specs[node].target) for node in weights)])
    real = real_inputs(module, [*[None] * count, *weights.values()])[count:]
    return Trace(module, real, Signature(parameters, len(positional), described, symbols, conditions, results, types))


def _results_of(graph: Graph) -> list[Any]:
    return [each.meta["val"] if isinstance(each, Node) else each for each in leaves_in(graph.output_node().args[0])]


def _copied(module: GraphModule) -> GraphModule:
    """With its subgraphs, and without copying a tensor."""
    copied = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in copied.named_children():
        if isinstance(child, GraphModule):
            setattr(copied, name, _copied(child))
    return copied


def _require_separate_state(exported: ExportedProgram, weights: Mapping[Node, Tensor]) -> None:
    """The file gives each weight memory of its own, so a write to one would not show in another."""
    written = written_nodes(exported.graph.nodes)
    for node in filter(written.__contains__, weights):
        for other, weight in weights.items():
            if other is not node and other.users and weight.untyped_storage() is weights[node].untyped_storage():
                raise ValueError(
                    f"The model writes to {node.name}, which shares memory with {other.name}. That cannot be exported: "
                    "keep one tensor, and take the view of it in `forward`."
                )


def _example(tensor: Tensor) -> Tensor:
    """Dense and of its own, so that nothing about the example but its shape and order of dimensions is assumed."""
    if tensor.layout != torch.strided:
        return tensor
    is_channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_channels_last and not tensor.is_contiguous() else torch.contiguous_format
    return tensor.detach().clone(memory_format=layout)


def _nested(spec: Any, values: Iterable[Any]) -> Any:
    leaves: list[Any] = []
    for value in values:
        is_traced = isinstance(value, _TRACED)
        leaves.append(Leaf(sum(isinstance(each, Leaf) for each in leaves)) if is_traced else value)
    return spec.unflatten(leaves)


def _names_by_position(exported: ExportedProgram, count: int) -> list[str]:
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    return [*names, *(f"args[{number}]" for number in range(len(names), count))][:count]


def _tensor_type(fake: Tensor, is_written: bool) -> TensorType:
    return TensorType(str(fake.dtype), [*map(python_text, fake.shape)], [*map(python_text, fake.stride())], is_written)


def _symbol_sources(exported: ExportedProgram, tensors: Sequence[Tensor]) -> list[SymbolSource]:
    found: dict[sympy.Symbol, tuple[int, int, int, int]] = {}
    hints: dict[sympy.Symbol, int] = {}
    for number, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape):
            expression = expression_of(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)
            offset, rest = expression.as_coeff_Add()
            scale, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol and symbol not in found:
                found[symbol] = number, dim, int(scale), int(offset)
                hints[symbol] = (hint_of(size) - int(offset)) // int(scale)
    lowest = {symbol: int(exported.range_constraints[symbol].lower) for symbol in found}
    ones = [symbol for symbol in found if lowest[symbol] <= 2 and _holds_at(exported, hints | {symbol: 1})]
    if len(ones) > 1 and not _holds_at(exported, hints | dict.fromkeys(ones, 1)):
        ones = ones[:1]
    sources = []
    for symbol, place in found.items():
        least, most = 1 if symbol in ones else max(lowest[symbol], 2), exported.range_constraints[symbol].upper
        sources.append(SymbolSource(symbol.name, *place, least, int(most) if most.is_Integer else None))
    return sources


def _holds_at(exported: ExportedProgram, sizes: Mapping[sympy.Symbol, int]) -> bool:
    """Tracing takes every symbol for 2 or more. Is each traced shape right at these sizes too, and none newly empty?"""

    def shape_of(fake: Tensor) -> list[Any]:
        return [size if isinstance(size, int) else expression_of(size).subs(sizes) for size in fake.shape]

    def made(fake: Any) -> Any:
        return torch.empty([*map(int, shape_of(fake))], dtype=fake.dtype) if isinstance(fake, Tensor) else fake

    interpreter = Interpreter(exported.graph_module, garbage_collect_values=False)
    with fake_mode_with_symbols()[0], torch.no_grad():
        try:
            interpreter.run(*(made(node.meta.get("val")) for node in exported.graph.find_nodes(op="placeholder")))
        except (RuntimeError, IndexError, ValueError, AssertionError):  # As eager would refuse.
            return False
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.select.int):
        x, dim, index = map_arg(node.args, interpreter.env.__getitem__)  # The fakes of torch 2.11 check no bounds.
        if isinstance(index, int) and isinstance(x.shape[dim], int) and not -x.shape[dim] <= index < x.shape[dim]:
            return False
    pairs = ((node.meta["val"], value) for node, value in interpreter.env.items() if isinstance(value, Tensor))
    return all(
        is_static(value.shape) and shape_of(fake) == [*value.shape] and (value.numel() or 0 in map(hint_of, fake.shape))
        for fake, value in pairs
    )
