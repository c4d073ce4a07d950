"""Every private torch API that the compiler uses, and every difference between torch versions."""

import contextlib
import operator
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
from torch._C._dynamo.guards import _empty_strided_cuda as empty_strided_cuda  # type: ignore[attr-defined]
from torch._C._dynamo.guards import _reinterpret_tensor as reinterpret  # type: ignore[attr-defined]
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn, reset_code
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "DISABLED_TORCH_FUNCTION",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "disable_current_modes",
    "empty_strided_cpu",
    "empty_strided_cuda",
    "enable_python_dispatcher",
    "reinterpret",
    "unset_fake_temporarily",
]

DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# `torch.cuda.device` and `torch.cuda.current_stream` do the same, at several times the cost of a launch.
enter_cuda_device: Callable[[int], int] = torch.cuda._exchange_device
leave_cuda_device: Callable[[int], int] = torch.cuda._maybe_exchange_device
raw_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
clear_cublas_workspaces: Any = getattr(torch._C, "_cuda_clearCublasWorkspaces", None)
copy_each: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
Boxed: TypeAlias = Callable[[list[Any]], Any]
GraphCompiler: TypeAlias = Callable[[GraphModule], Boxed]


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def make_wrapper(cls: type, shape: Sequence[int], **options: Any) -> Any:
    """A tensor of a subclass, with no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, **options)


def is_accumulating_gradient() -> bool:
    """Whether autograd is storing a leaf's `.grad` just now."""
    running = torch._C._current_autograd_node()
    return running is not None and running.name().endswith("AccumulateGrad")


def expression_of(size: torch.SymInt) -> Any:
    """In SymPy."""
    return size.node.expr


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether strides and a data pointer say all about its elements."""
    if type(value) not in (FakeTensor, torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    is_lazy = value.is_neg() or value.is_conj() or value._is_zerotensor()
    return value.layout == torch.strided and not (is_lazy or value.is_nested or value.is_quantized)


def symbol_facts(symbol: torch.SymInt) -> tuple[int | None, int | None]:
    """A symbol's value when traced, and the least that guards allow. Either may be unknown."""
    node: Any = symbol.node
    if not isinstance(node.hint, int) or node.expr not in node.shape_env.var_to_range:  # As with a ragged size.
        return None, None
    least = node.shape_env.var_to_range[node.expr].lower
    return node.hint, int(least) if least.is_Integer else None


def hint_of(size: int | torch.SymInt) -> int:
    """Its value when traced. Asking adds no guard."""
    node: Any = getattr(size, "node", None)
    return size if isinstance(size, int) else node.hint


def split_at_min_cut(joint: GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[GraphModule, GraphModule]:
    with torch._functorch.config.patch(cse=False):  # Its own CSE would take 0.0 for -0.0, and ignore `disable`.
        return min_cut_rematerialization_partition(joint, inputs, **settings)


def decomposition_of(operator: OpOverload) -> Callable[..., Any] | None:
    """Torch's own spelling of an operator in simpler ones."""
    if operator in decomposition_table:
        return decomposition_table[operator]
    return operator.decompose if operator._can_decompose() else None


@contextlib.contextmanager
def refusing_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Raises where a branch on a symbolic size would need a new guard. A backward graph is too late for one."""

    def refuse(condition: object, value: object) -> None:
        raise NotImplementedError(f"it depends on whether {condition}")

    overrides = vars(mode.shape_env) if mode.shape_env else {}
    overrides["_check_frozen"] = refuse
    try:
        yield
    finally:
        del overrides["_check_frozen"]


def weight_positions() -> list[int]:
    """While a forward graph is being compiled: which of its inputs are parameters and buffers."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    return list(metadata.static_input_indices) if metadata and not metadata.tokens else []


@contextlib.contextmanager
def private_compilation(
    model: Callable[..., Any], backend: Callable[..., Any], adapts_to_shapes: bool = False
) -> Iterator[Callable[..., Any]]:
    """`model` compiled afresh. Afterwards nothing of it counts towards Dynamo's limit on recompiling a function."""
    frames: list[types.CodeType] = []

    def noting_frames(module: GraphModule, inputs: Sequence[Any]) -> Any:
        frames.extend(TracingContext.get().traced_code[:1])
        return backend(module, inputs)

    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    try:
        with torch._dynamo.config.patch({**limits, "automatic_dynamic_shapes": adapts_to_shapes}):
            yield torch.compile(uncompiled(model), backend=noting_frames)
    finally:
        for code in frames:
            reset_code(code)


def has_traced_a_graph() -> bool:
    return counters["stats"]["unique_graphs"] > 0


def graph_breaks() -> Counter[str]:
    """Why Dynamo has left code to eager in this process, and how often: each explanation, with its first hint."""
    reasons = Counter[str]()
    for message, count in (counters["unimplemented"] + counters["graph_break"]).items():
        lines = [line.strip().partition(": ") for line in message.splitlines()]
        parts = (next((text for label, _, text in lines if label == wanted), "") for wanted in ("Explanation", "Hint"))
        reasons[" ".join(parts).strip() or message.partition("\n")[0]] += count
    return reasons


def capture(
    module: GraphModule,
    inputs: Sequence[Any],
    inference: GraphCompiler,
    forward: GraphCompiler,
    backward: GraphCompiler,
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Traces a Dynamo graph to functional ATen, and compiles each graph that comes of it."""
    unwrapped: list[Boxed] = []

    def boxed(compile_graph: GraphCompiler) -> Callable[[GraphModule, Sequence[Any]], Boxed]:
        def compile_boxed(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
            function = compile_graph(graph)
            function._boxed_call = True  # type: ignore[attr-defined]
            if compile_graph is inference and _needs_no_wrapper(module, inputs, graph):
                unwrapped.append(function)
            return function

        return compile_boxed

    wrapped = aot_autograd(
        inference_compiler=boxed(inference),
        fw_compiler=boxed(forward),
        bw_compiler=boxed(backward),
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )(module, inputs)
    if not unwrapped:
        return wrapped
    [function] = unwrapped
    return lambda *args: function([*args])


def _needs_no_wrapper(module: GraphModule, inputs: Sequence[Any], graph: GraphModule) -> bool:
    """Whether AOTAutograd's run-time wrappers would do nothing. They cost as much as a small model does."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        return False
    [outputs], [results] = (each.graph.find_nodes(op="output")[0].args for each in (module, graph))
    return (
        len(graph.graph.find_nodes(op="placeholder")) == len(inputs)
        and len(results) == len(outputs) == len(metadata.output_info)
        and all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in inputs)
        and not any(each.mutates_data or each.mutates_metadata for each in metadata.input_info)
        and all(each.output_type is OutputType.non_alias and not each.dynamic_dims for each in metadata.output_info)
        and all(is_plain_tensor(node.meta.get("example_value")) for node in outputs)
        and not any(each.requires_grad for each in metadata.output_info)
        and metadata.grad_enabled_mutation is None
    )


def sizes_given(sizes: Sequence[Any], symbols: Sequence[tuple[Any, int]]) -> list[int] | None:
    """What symbolic sizes come to at these values of their symbols, if those are all that they depend on."""
    values = {symbol.node.expr: value for symbol, value in symbols}
    results = [size if isinstance(size, int) else size.node.expr.subs(values) for size in sizes]
    return list(map(int, results)) if all(getattr(result, "is_Integer", True) for result in results) else None


@contextlib.contextmanager
def replacing_backend(name: str, backend: Callable[..., Any]) -> Iterator[None]:
    registry = torch._dynamo.backends.registry
    original = registry.lookup_backend(name)
    registry._COMPILER_FNS[name] = backend
    try:
        yield
    finally:
        registry._COMPILER_FNS[name] = original


@contextlib.contextmanager
def outside_compilation() -> Iterator[None]:
    """For tracing and running other graphs while one is being compiled."""
    with tracing(None), unset_fake_temporarily(), disable_current_modes(), torch.no_grad():
        yield


def capture_fakes(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
) -> GraphModule:
    """The functional ATen graph of an inference function, with an input for each of `fakes`."""
    graph, captured = torch.fx.Graph(), []
    results = graph.call_function(function, tuple(graph.placeholder(f"arg{n}") for n in range(len(fakes))))
    graph.output(results)

    def keep(module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        captured.append(module)
        return make_boxed_func(module)

    mode = detect_fake_mode(fakes)
    with torch.no_grad(), tracing(TracingContext(mode) if mode else None), torch.fx.traceback.preserve_node_meta():
        settings = {"decompositions": dict(decompositions), "keep_inference_input_mutations": True}
        aot_module_simplified(GraphModule({}, graph), fakes, keep, **settings)  # type: ignore[arg-type]
    [module] = captured
    return module


def symbolic_size(tensors: Iterable[Any], name: str) -> torch.SymInt:
    """The symbol of this name, on which some size of these fake tensors depends linearly."""
    sizes: list[Any] = [size for tensor in tensors for size in tensor.shape if not isinstance(size, int)]
    for size in sizes:
        offset, rest = size.node.expr.as_coeff_Add()
        scale, symbol = rest.as_coeff_Mul()
        if getattr(symbol, "name", None) == name:
            return size.node.shape_env.create_symintnode(symbol, hint=(size.node.hint - int(offset)) // int(scale))
    raise KeyError(name)


def python_text(size: int | torch.SymInt) -> int | str:
    return size if isinstance(size, int) else PythonPrinter().doprint(size.node.expr)


def guard_texts(symbols: Sequence[Any]) -> list[str]:
    """In Python: what tracing has assumed of these symbols so far, beside their ranges."""
    if not symbols:
        return []
    environment, known = symbols[0].node.shape_env, {each.node.expr for each in symbols}
    deferred = (each for asserts in environment.deferred_runtime_asserts.values() for each in asserts)
    conditions = [environment.replace(each.expr) for each in (*environment.guards, *deferred)]
    wanted = (each for each in conditions if each.free_symbols and each.free_symbols <= known)
    return list(dict.fromkeys(map(PythonPrinter().doprint, wanted)))


def tree_map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    return model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)
