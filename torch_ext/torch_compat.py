"""Every private torch API that the compiler uses, and every difference between torch versions."""

import contextlib
import functools
import itertools
import logging
import operator
import re
import sys
import traceback
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
from torch.fx import GraphModule, Node

try:
    from torch._C import (
        _current_autograd_node,
        _disabled_torch_function_impl,
        _is_any_autocast_enabled,
    )
    from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
    from torch._C._dynamo.guards import _empty_strided_cuda as empty_strided_cuda  # type: ignore[attr-defined]
    from torch._C._dynamo.guards import _reinterpret_tensor as reinterpret  # type: ignore[attr-defined]
    from torch._decomp import decomposition_table
    from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
    from torch._dynamo import config as dynamo_config
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.registry import _COMPILER_FNS, lookup_backend
    from torch._dynamo.convert_frame import graph_break_log as skipped_frame_log
    from torch._dynamo.convert_frame import input_codes
    from torch._dynamo.eval_frame import OptimizedModule, _debug_get_cache_entry_list, innermost_fn, reset_code
    from torch._dynamo.source import ConstantSource
    from torch._dynamo.symbolic_convert import graph_break_log
    from torch._dynamo.utils import counters
    from torch._export.utils import _compiling_state_context as as_if_compiling
    from torch._functorch import config as aot_config
    from torch._functorch._aot_autograd.descriptors import (
        InputMutationAOTOutput,
        IntermediateBaseAOTOutput,
        PlainAOTInput,
        PlainAOTOutput,
        SubclassGetAttrAOTInput,
        TangentAOTInput,
    )
    from torch._functorch._aot_autograd.schemas import OutputType
    from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
    from torch._ops import OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import (
        FakeTensor,
        FakeTensorMode,
        in_kernel_invocation_manager,
        unset_fake_temporarily,
    )
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only
    from torch.utils._sympy.printers import PythonPrinter

    DISABLED_TORCH_FUNCTION: Any = _disabled_torch_function_impl
    # `torch.cuda.device` and `torch.cuda.current_stream` do the same, at several times the cost of a launch.
    enter_cuda_device: Callable[[int], int] = torch.cuda._exchange_device
    leave_cuda_device: Callable[[int], int] = torch.cuda._maybe_exchange_device
    copy_each: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_
    make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass  # A tensor with no memory of its own.
    DelayedError: Any = torch._C._functions.DelayedError
    # These are read later, where their absence would be a puzzle.
    _: Any = torch.Tensor._version, torch.Tensor._is_zerotensor, OpOverload._can_decompose, forward_ad._current_level
    _ = aot_config.cse, aot_config.backward_pass_autocast, dynamo_config.recompile_limit
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"torchkiln's compiler needs a private API that torch {torch.__version__} does not have: {error}. "
        "Upgrade torchkiln, or install a torch that it has been tested on, from 2.11 to 2.16."
    ) from error

__all__ = [
    "DISABLED_TORCH_FUNCTION",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "as_if_compiling",
    "disable_current_modes",
    "empty_strided_cpu",
    "empty_strided_cuda",
    "enable_python_dispatcher",
    "reinterpret",
    "unset_fake_temporarily",
]

_LITERALS = (int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
raw_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
clear_cublas_workspaces: Any = getattr(torch._C, "_cuda_clearCublasWorkspaces", None)
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
Boxed: TypeAlias = Callable[[list[Any]], Any]
GraphCompiler: TypeAlias = Callable[[GraphModule], Boxed]


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_accumulating_gradient() -> bool:
    """Whether autograd is storing a leaf's `.grad` just now."""
    running = _current_autograd_node()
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
    with aot_config.patch(cse=False):  # Its own CSE would take 0.0 for -0.0, and ignore `disable`.
        return min_cut_rematerialization_partition(joint, inputs, **settings)


def decomposition_of(operator: OpOverload) -> Callable[..., Any] | None:
    """Torch's own decomposition of an operator into simpler ones."""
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


def origin_of_input(placeholder: Node) -> tuple[int, list[str]] | None:
    """Which of the traced inputs an ATen graph's input is, and for a tensor subclass the attributes that lead to it."""
    role, attributes = placeholder.meta.get("desc"), list[str]()
    while isinstance(role, SubclassGetAttrAOTInput):
        attributes.insert(0, role.attr)
        role = role.base
    return (role.idx, attributes) if isinstance(role, PlainAOTInput) else None


def real_inputs(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The values of an ATen graph's inputs, given those that it was traced from. One that tracing added is None."""
    origins = map(origin_of_input, graph.graph.find_nodes(op="placeholder"))
    return [origin and functools.reduce(getattr, origin[1], inputs[origin[0]]) for origin in origins]


def input_names(module: GraphModule) -> list[str]:
    """Those of a Dynamo graph. A parameter's is its path in the model, such as "layers.0.weight"."""
    names = []
    for node in module.graph.find_nodes(op="placeholder"):
        source = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        steps = re.findall(r"\w+", re.sub(r"\b(_modules|_parameters|_buffers|__dict__|_orig_mod)\b", "", source))
        names.append(".".join(steps[2:] or steps[-1:]))  # The first two say which variable holds the model.
    return names


def written_positions() -> set[int]:
    """While a forward graph is being compiled: the inputs that the program writes to, in the graph or after it."""
    metadata: Any = TracingContext.get().fw_metadata
    return {n for n, each in enumerate(metadata.input_info, len(metadata.tokens)) if each.mutates_data}


def tangents_of(graph: torch.fx.Graph) -> dict[Node, Hashable]:
    """The incoming gradients of a joint or backward graph, each with a name for the output whose gradient it is."""
    roles = {node: node.meta.get("desc") for node in graph.find_nodes(op="placeholder")}
    return {node: role.output for node, role in roles.items() if isinstance(role, TangentAOTInput)}


def tensor_of_output(output: Hashable, results: Sequence[Any]) -> torch.Tensor | None:
    """Given the results of Dynamo's graph. Where several view one tensor, that one takes the gradient for them all."""
    if isinstance(output, IntermediateBaseAOTOutput):
        view = tensor_of_output(output.base_of, results)
        return None if view is None else view._base
    return results[output.idx] if isinstance(output, PlainAOTOutput) else None


def slots_of_written_inputs(joint: GraphModule) -> dict[Hashable, int]:
    """Their new values are the first outputs of the autograd node, ahead of the results."""
    outputs = joint.graph.output_node().meta.get("desc", ())
    leading = itertools.takewhile(lambda each: isinstance(each, InputMutationAOTOutput), outputs)
    return {output: slot for slot, output in enumerate(leading)}


def stand_in_for(tensor: torch.Tensor, keeps_offset: bool) -> torch.Tensor:
    """For an input of Dynamo's graph: a fake with the same symbolic sizes, in a storage of its own."""
    context: Any = TracingContext.get()
    symbols = context.tensor_to_context.get(tensor)
    source = symbols and symbols.tensor_source
    fake = context.fake_mode.from_tensor(tensor, static_shapes=False, symbolic_context=symbols, source=source)
    with context.fake_mode, context.fake_mode.shape_env.suppress_guards(), torch.no_grad():
        if keeps_offset:
            memory = fake.new_empty(fake.untyped_storage().nbytes() // fake.itemsize)
            apart = memory.as_strided(fake.shape, fake.stride(), fake.storage_offset()).detach()
        else:
            apart = fake.new_empty_strided(fake.shape, fake.stride())
    apart.requires_grad_(tensor.requires_grad)
    with torch.enable_grad():  # A leaf could not be written to.
        return apart if tensor.is_leaf else DelayedError("A stand-in has no history.", 1)(apart)


def runnable(target: Callable[..., Any]) -> Callable[..., Any]:
    """What to call for a node that is left to torch."""
    return _call_on_copies if target is auto_functionalized_v2 else target


def _call_on_copies(operator: Any, _all_bases: Sequence[Any] = (), **kwargs: Any) -> Any:
    """A custom operator that writes. Its views were traced at offset 0, but torch's copies keep the real offset."""
    copies = [x if x is None else x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in _all_bases]
    return auto_functionalized_v2_dense(operator, (), _all_bases=copies, **kwargs)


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
        with dynamo_config.patch({**limits, "automatic_dynamic_shapes": adapts_to_shapes}):
            yield torch.compile(uncompiled(model), backend=noting_frames)
    finally:
        for code in frames:
            reset_code(code)


def has_traced_a_graph() -> bool:
    return counters["stats"]["unique_graphs"] > 0


def graph_break_messages() -> list[str]:
    """Dynamo's messages about all that it has left to eager in this process."""
    return [*counters["unimplemented"], *counters["graph_break"]]


@contextlib.contextmanager
def watching_graph_breaks(note: Callable[[str, traceback.StackSummary], None]) -> Iterator[None]:
    """Calls `note` with Dynamo's message and the user's stack. Frames that Dynamo has given up on are tried again."""
    for code in filter(None, (each() for each in input_codes.seen)):
        if not 0 < len(_debug_get_cache_entry_list(code)) < dynamo_config.recompile_limit:
            reset_code(code)
    is_shown = graph_break_log.isEnabledFor(logging.DEBUG)

    def overhear(record: logging.LogRecord) -> bool:
        note(record.getMessage(), getattr(sys.exception(), "real_stack", None) or TracingContext.extract_stack())
        return is_shown

    with contextlib.ExitStack() as undo:
        for log in graph_break_log, skipped_frame_log:
            undo.callback(log.setLevel, log.level)
            undo.callback(log.removeFilter, overhear)
            log.setLevel(logging.DEBUG)
            log.addFilter(overhear)
        yield


def trace_to_aten(
    module: GraphModule,
    inputs: Sequence[Any],
    inference: GraphCompiler,
    forward: GraphCompiler,
    backward: GraphCompiler,
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Boxed:
    """Traces a Dynamo graph to functional ATen, and compiles each graph that comes of it."""
    unwrapped: list[Boxed] = []

    def boxed(compile_graph: GraphCompiler, role: str) -> Callable[[GraphModule, Sequence[Any]], Boxed]:
        def compile_boxed(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
            function = compile_graph(graph)
            function._boxed_call = True  # type: ignore[attr-defined]
            if role == "inference" and _needs_no_wrapper(module, inputs, graph):
                unwrapped.append(function)
            return function

        return compile_boxed

    # By default the backward pass is traced under the forward one's autocast, even where the program switched that off.
    is_default = aot_config.backward_pass_autocast == "same_as_forward"
    with aot_config.patch({"backward_pass_autocast": "off"} if is_default else {}):
        wrapped = aot_autograd(
            inference_compiler=boxed(inference, "inference"),
            fw_compiler=boxed(forward, "forward"),
            bw_compiler=boxed(backward, "backward"),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )(module, inputs)
    return unwrapped[0] if unwrapped else lambda args: wrapped(*args)


def _needs_no_wrapper(module: GraphModule, inputs: Sequence[Any], graph: GraphModule) -> bool:
    """Whether AOTAutograd's run-time wrappers would do nothing. They cost as much as a small model does."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata or torch.is_grad_enabled() or _is_any_autocast_enabled():
        return False
    [outputs], [results] = (each.graph.find_nodes(op="output")[0].args for each in (module, graph))
    return (
        len(graph.graph.find_nodes(op="placeholder")) == len(inputs)
        and len(results) == len(outputs) == len(metadata.output_info)
        and all(type(each) in (torch.Tensor, torch.nn.Parameter, FakeTensor) for each in inputs)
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
    original = lookup_backend(name)
    _COMPILER_FNS[name] = backend
    try:
        yield
    finally:
        _COMPILER_FNS[name] = original


@contextlib.contextmanager
def outside_compilation() -> Iterator[None]:
    """For tracing and running other graphs while one is being compiled."""
    with tracing(None), unset_fake_temporarily(), disable_current_modes(), no_python_dispatcher(), torch.no_grad():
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


class _Forgettable(Exception):
    """A call's result depends on more than its operands' types and layouts."""


def _facts_of(value: Any) -> Hashable:
    if type(value) is FakeTensor and value.constant is None and is_plain_tensor(value):
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.fake_device, *(each if type(each) is int else each.node._expr for each in sizes)
    if isinstance(value, list | tuple):
        return list, *map(_facts_of, value)
    if isinstance(value, torch.SymInt):
        return value.node._expr
    if value is None or isinstance(value, _LITERALS):
        return repr(value)
    raise _Forgettable


@functools.cache
def _follows_from_layouts(target: Any) -> bool:
    is_ours = isinstance(target, OpOverload) and target.namespace in ("aten", "kiln") and not target._schema.is_mutable
    return is_ours and not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(target.tags)


def recall_fake(known: dict[Hashable, Any], call: tuple[Any, Any, Any], compute: Callable[[], Any]) -> Any:
    """The fake result of an operator, its arguments and its keywords. Repeated layers make the same calls.

    With symbolic sizes, torch takes a millisecond to build one even from its own cache, and a copy takes a fiftieth of
    that. A copy has the right layout, but not the right storage.
    """
    target, args, kwargs = call
    try:
        key = _follows_from_layouts(target) and (target, _facts_of(args), _facts_of([*kwargs.items()]))
    except _Forgettable:
        key = False
    if key in known:
        return _copy_of_fake(known[key])
    result = compute()
    if key and type(result) is FakeTensor and result.constant is None and is_plain_tensor(result):
        known[key] = _copy_of_fake(result)
    return result


def _copy_of_fake(fake: FakeTensor) -> FakeTensor:
    with no_python_dispatcher(), in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, torch.ops.aten.detach.default(fake), fake.fake_device)


class _RecallingMode(FakeTensorMode):
    known: dict[Hashable, Any] | None = None

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = functools.partial(super().dispatch, func, types, args, kwargs or {})
        return compute() if self.known is None else recall_fake(self.known, (func, args, kwargs or {}), compute)


def capture_quickly(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
) -> GraphModule | None:
    """As `capture_fakes`, and far sooner, for those of `fake_mode_with_symbols`. None if it writes to a tensor."""
    mode: Any = detect_fake_mode(fakes)
    mode.known = {}  # Only a trace that looks at no storage can use it.
    try:
        with torch.no_grad(), enable_python_dispatcher(), mode:
            module: GraphModule = make_fx(function, dict(decompositions))(*fakes)
    finally:
        mode.known = None
    if any(isinstance(node.target, OpOverload) and node.target._schema.is_mutable for node in module.graph.nodes):
        return None
    module.graph.eliminate_dead_code()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        node.meta["desc"] = PlainAOTInput(position)
    return module


def fake_mode_with_symbols(*hints: int) -> tuple[FakeTensorMode, list[torch.SymInt]]:
    environment, symbols = ShapeEnv(duck_shape=False), list[Any]()
    for number, hint in enumerate(hints):
        source = ConstantSource(f"size{number}")
        symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        symbols.append(environment.create_symintnode(symbol, hint=hint, source=source))
    return _RecallingMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True), symbols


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
