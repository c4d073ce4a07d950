"""Every private torch API that the compiler uses, and every difference between torch versions.

Dynamo, AOTAutograd and SymPy take seconds to import, and a loaded program needs none of them. So each function imports
what it needs of those.
"""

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
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch
from torch.fx import GraphModule, Node


@contextlib.contextmanager
def _private_api() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"torchkiln's compiler needs a private API that torch {torch.__version__} does not have: {error}. "
            "Upgrade torchkiln, or install a torch that it has been tested on, from 2.11 to 2.16."
        ) from error


with _private_api():
    from torch._C import _current_autograd_node, _disabled_torch_function_impl
    from torch._C import _DisableAutocast as without_autocast
    from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
    from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
    from torch._C._dynamo.guards import _empty_strided_cuda as empty_strided_cuda  # type: ignore[attr-defined]
    from torch._C._dynamo.guards import _reinterpret_tensor as reinterpret  # type: ignore[attr-defined]
    from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
    from torch._decomp import decomposition_table
    from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
    from torch._export.utils import _compiling_state_context as as_if_compiling
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import (
        FakeTensor,
        FakeTensorMode,
        in_kernel_invocation_manager,
        unset_fake_temporarily,
    )
    from torch.autograd import forward_ad
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only

    DISABLED_TORCH_FUNCTION: Any = _disabled_torch_function_impl
    # `torch.cuda.device` and `torch.cuda.current_stream` do the same, at several times the cost of a launch.
    enter_cuda_device: Callable[[int], int] = torch.cuda._exchange_device
    leave_cuda_device: Callable[[int], int] = torch.cuda._maybe_exchange_device
    spin_cuda: Callable[[int], None] = torch.cuda._sleep
    storage_users: Callable[[int], int] = torch._C._storage_Use_Count
    copy_each: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_
    make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass  # A tensor with no memory of its own.
    forget_view: Callable[..., torch.Tensor] = torch.ops.aten._unsafe_view.default
    never_traced: Callable[..., Any] = torch._disable_dynamo  # It imports Dynamo only once it is called.
    DelayedError: Any = torch._C._functions.DelayedError
    # These are read later, where their absence would be a puzzle.
    _: Any = torch.Tensor._version, torch.Tensor._is_zerotensor, OpOverload._can_decompose, forward_ad._current_level
    _ = torch.nn.Module._call_impl, torch.nn.Module._compiled_call_impl

__all__ = [
    "DISABLED_TORCH_FUNCTION",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "as_if_compiling",
    "detect_fake_mode",
    "disable_current_modes",
    "empty_strided_cpu",
    "empty_strided_cuda",
    "enable_python_dispatcher",
    "is_any_autocast_enabled",
    "reinterpret",
    "unset_fake_temporarily",
    "without_autocast",
]

_RESULT_KINDS = {"non_alias": "own", "unsafe_view_alias": "view", "is_input": "input", "alias_of_input": "input"}
raw_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
clear_cublas_workspaces: Any = getattr(torch._C, "_cuda_clearCublasWorkspaces", None)
stop_allocating_to_pool: Any = getattr(torch._C, "_cuda_endAllocateToPool", None)
storage_key: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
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


def raw_expression_of(size: torch.SymInt) -> Any:
    """Sooner than `expression_of`, since it replaces no symbol by what guards have made it equal."""
    return size.node._expr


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
    with _private_api():
        from torch._functorch import config as aot_config
        from torch._functorch.partitioners import min_cut_rematerialization_partition
    with aot_config.patch(cse=False):  # Its own CSE would take 0.0 for -0.0, and ignore `disable`.
        return min_cut_rematerialization_partition(joint, inputs, **settings)


def fused_multiply_add() -> OpOverloadPacket | None:
    """Dynamo writes `addcmul_` with it. Torch defines it late, as when the partitioner is imported."""
    with _private_api():
        import torch._functorch.partitioners
    return getattr(torch.ops.prims, "fma", None)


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


def weight_positions(graph: GraphModule, module: GraphModule, inputs: Sequence[Any]) -> list[int]:
    """Which inputs of an ATen graph are parameters and buffers. It was traced from Dynamo's `module` and `inputs`."""
    are_weights = [*map(is_weight, module.graph.find_nodes(op="placeholder"), inputs)]
    origins = map(origin_of_input, graph.graph.find_nodes(op="placeholder"))
    return [position for position, origin in enumerate(origins) if origin and are_weights[origin[0]]]


def origin_of_input(placeholder: Node) -> tuple[int, list[str]] | None:
    """Which of the traced inputs an ATen graph's input is, and for a tensor subclass the attributes that lead to it."""
    with _private_api():
        from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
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
    inputs = module.graph.find_nodes(op="placeholder")
    return [path_in_model(getattr(getattr(node, "_dynamo_source", None), "name", node.name)) for node in inputs]


def path_in_model(source: str) -> str:
    """From Dynamo's expression for a weight or module."""
    steps = re.findall(r"\w+", re.sub(r"\b(_modules|_parameters|_buffers|__dict__|_orig_mod|getattr)\b", "", source))
    return ".".join(steps[2:] or steps[-1:])  # The first two say which variable holds the model.


def written_positions() -> set[int]:
    """While a forward graph is being compiled: the inputs that the program writes to, in the graph or after it."""
    metadata: Any = TracingContext.get().fw_metadata
    return {n for n, each in enumerate(metadata.input_info, len(metadata.tokens)) if each.mutates_data}


def tangents_of(graph: torch.fx.Graph) -> dict[Node, Hashable]:
    """The incoming gradients of a joint or backward graph, each with a name for the output whose gradient it is."""
    with _private_api():
        from torch._functorch._aot_autograd.descriptors import TangentAOTInput
    roles = {node: node.meta.get("desc") for node in graph.find_nodes(op="placeholder")}
    return {node: role.output for node, role in roles.items() if isinstance(role, TangentAOTInput)}


def tensor_of_output(output: Hashable, results: Sequence[Any]) -> torch.Tensor | None:
    """Given the results of Dynamo's graph. Where several view one tensor, that one takes the gradient for them all."""
    with _private_api():
        from torch._functorch._aot_autograd.descriptors import IntermediateBaseAOTOutput, PlainAOTOutput
    if isinstance(output, IntermediateBaseAOTOutput):
        view = tensor_of_output(output.base_of, results)
        return None if view is None else view._base
    return results[output.idx] if isinstance(output, PlainAOTOutput) else None


def slots_of_written_inputs(joint: GraphModule) -> dict[Hashable, int]:
    """Their new values are the first outputs of the autograd node, ahead of the results."""
    with _private_api():
        from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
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


class MutableCall(NamedTuple):
    """A custom operator that writes, as tracing records it: a pure call that also returns each base's new value."""

    operator: OpOverload
    bases: list[Node]
    views: dict[str, Any]  # For each argument that is written, a view as runtime/calls.py takes it, or a list of them.
    others: dict[str, Any]


def mutable_call(node: Node) -> MutableCall | None:
    if node.target is not auto_functionalized_v2 or not isinstance(target := node.args[0], OpOverload):
        return None
    given: dict[str, Any] = dict(node.kwargs)

    def view(prefix: str) -> Any:
        if f"{prefix}_length" in given:
            length = given[f"{prefix}_length"]
            return None if length is None else [view(f"{prefix}_{n}") for n in range(length)]
        if (base := given[f"{prefix}_base_index"]) is None:
            return None
        parts = "size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end"
        return {"base": base, **{part: given[key] for part in parts if (key := f"{prefix}_{part}") in given}}

    arguments = target._schema.arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if any(f"_{name}_dtype" in given for name in written):  # An out= variant, whose results torch allocates.
        return None
    others = {each.name: given[each.name] for each in arguments if each.name in given}
    return MutableCall(target, list(given["_all_bases"]), {name: view(f"_{name}") for name in written}, others)


@contextlib.contextmanager
def private_compilation(
    model: Callable[..., Any], backend: Callable[..., Any], adapts_to_shapes: bool = False
) -> Iterator[Callable[..., Any]]:
    """`model` compiled afresh. Afterwards nothing of it counts towards Dynamo's limit on recompiling a function."""
    with _private_api():
        from torch._dynamo import config as dynamo_config
        from torch._dynamo.eval_frame import reset_code
    frames: list[types.CodeType] = []

    def noting_frames(module: GraphModule, inputs: Sequence[Any]) -> Any:
        frames.extend(TracingContext.get().traced_code[:1])
        return backend(module, inputs)

    noting_frames.__name__ = "kiln"  # It stands for that backend, in Dynamo's errors and in `compiled_calls`.
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    try:
        with dynamo_config.patch({**limits, "automatic_dynamic_shapes": adapts_to_shapes}):
            yield torch.compile(uncompiled(model), backend=noting_frames)
    finally:
        for code in frames:
            reset_code(code)


class CompiledCall(NamedTuple):
    """A call, still running, of what `torch.compile` has returned."""

    function: Callable[..., Any]
    arguments: list[Any]
    compiler: object  # Each use of `torch.compile` has its own.
    backend: str | None
    options: Mapping[str, Any]
    at_end: list[Callable[[], object]]  # Torch calls these as it leaves, also after an exception.


def _stack() -> list[types.FrameType]:
    """From the outermost frame in."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]


def _is_compiled_call(frame: types.FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"


def compiled_calls() -> Iterator[CompiledCall]:
    """Those of this thread, from the outermost in. Torch tells a backend nothing of them."""
    with _private_api():
        from torch._dynamo.eval_frame import innermost_backend
    for frame in filter(_is_compiled_call, _stack()):
        if "cleanups" in (own := frame.f_locals):
            compiler, arguments = innermost_backend(own["callback"]), [*own["args"], *own["kwargs"].values()]
            name, options = getattr(compiler, "compiler_name", None), getattr(compiler, "kwargs", {}).get("options", {})
            yield CompiledCall(own["fn"], arguments, compiler, name, options, own["cleanups"])


def ends_in_graph_break(module: GraphModule) -> bool:
    with _private_api():
        return module.compile_subgraph_reason.graph_break  # type: ignore[union-attr,return-value]


def is_called_by_outermost_frame() -> bool:
    """For the function that a backend has returned to ask: whether no code of the model runs in eager around it."""
    inside = itertools.dropwhile(lambda frame: not _is_compiled_call(frame), _stack()[:-2])
    plumbing = "torch._dynamo.eval_frame", torch.nn.Module.__module__
    return sum(frame.f_globals.get("__name__") not in plumbing for frame in inside) == 1


def before_tracing_a_frame(hook: Callable[[], object]) -> None:
    """Also one that gives no graph. `on_compile_start` would do, but `torch.compiler.reset` forgets those hooks."""
    with _private_api():
        from torch._dynamo import register_hook_for_recompile_user_context

    def call_hook() -> str:
        hook()
        return ""  # Nothing for Dynamo's log.

    register_hook_for_recompile_user_context(call_hook)


def has_traced_a_graph() -> bool:
    with _private_api():
        from torch._dynamo.utils import counters
    return counters["stats"]["unique_graphs"] > 0


def graph_break_messages() -> list[str]:
    """Dynamo's messages about all that it has left to eager in this process."""
    with _private_api():
        from torch._dynamo.utils import counters
    return [*counters["unimplemented"], *counters["graph_break"]]


@contextlib.contextmanager
def watching_graph_breaks(note: Callable[[str, traceback.StackSummary], None]) -> Iterator[None]:
    """Calls `note` with Dynamo's message and the user's stack. Frames that Dynamo has given up on are tried again."""
    with _private_api():
        from torch._dynamo import config as dynamo_config
        from torch._dynamo.convert_frame import graph_break_log as skipped_frame_log
        from torch._dynamo.convert_frame import input_codes
        from torch._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
        from torch._dynamo.symbolic_convert import graph_break_log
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
    """Traces a Dynamo graph to functional ATen, and compiles each graph that comes of it, inside torch's wrappers."""
    with _private_api():
        from torch._dynamo.utils import counters, flatten_graph_inputs
        from torch._functorch import config as aot_config
        from torch._functorch.aot_autograd import aot_module_simplified

        is_default = aot_config.backward_pass_autocast == "same_as_forward"

    def boxed(compile_graph: GraphCompiler) -> Callable[[GraphModule, Sequence[Any]], Boxed]:
        def compile_boxed(graph: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
            function = compile_graph(graph)
            function._boxed_call = True  # type: ignore[attr-defined]
            return function

        return compile_boxed

    def trace(flat: GraphModule, leaves: Sequence[Any]) -> Any:
        """Dynamo's own `aot_autograd` does the same, and imports Inductor's debugging tools for it."""
        untraced: Any = torch.compiler.disable
        compilers: dict[str, Any] = {
            "inference_compiler": boxed(inference),
            "fw_compiler": boxed(forward),
            "bw_compiler": lambda *args: untraced(untraced(boxed(backward))(*args)),
            "partition_fn": partition,
            "decompositions": dict(decompositions),
        }
        return untraced(aot_module_simplified(flat, leaves, **compilers, keep_inference_input_mutations=True))

    has_lists = any(isinstance(each, list | tuple | dict) for each in inputs)  # Compiled autograd passes those.
    # By default the backward pass is traced under the forward one's autocast, even where the program switched that off.
    with aot_config.patch({"backward_pass_autocast": "off"} if is_default else {}):
        wrapped = flatten_graph_inputs(module, inputs, trace) if has_lists else trace(module, inputs)
    counters["aot_autograd"]["total"] += 1  # By this, DistributedDataParallel knows to make a first call on fakes.
    return lambda args: wrapped(*args)


class TracedResult(NamedTuple):
    kind: str  # "own", "view" of memory that no other result shows, or "input" or a view of one.
    requires_grad: bool
    dynamic_dims: list[int]


class TracedCall(NamedTuple):
    written: list[int]  # The inputs whose writes autograd has to see.
    results: list[TracedResult]
    tangents: list[int]  # For each of the backward graph's, the result whose gradient it is.


def traced_call(graph: GraphModule, backward: GraphModule | None, inputs: int) -> TracedCall | None:
    """While a forward graph is being compiled. None if a call takes more than this tells, and so torch's wrappers."""
    with _private_api():
        from torch._functorch import config as aot_config
        from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
    metadata: Any = TracingContext.get().fw_metadata
    origins = [*map(origin_of_input, graph.graph.find_nodes(op="placeholder"))]
    outputs = list(tangents_of(backward.graph).values()) if backward else []
    if (
        origins != [(position, []) for position in range(inputs)]
        or metadata.num_mutated_inp_runtime_indices
        or metadata.num_intermediate_bases
        or metadata.num_graphsafe_rng_states
        or metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        or metadata.grad_enabled_mutation is not None
        or any(each.mutates_metadata or each.mutation_inductor_storage_resize for each in metadata.input_info)
        or any(node.meta.get("saved_tensor_with_no_vc_check") for node in graph.graph.nodes)
        or not all(isinstance(each, PlainAOTOutput) for each in outputs)
        or aot_config.functionalize_rng_ops
        or (backward and compiles_autograd())
    ):
        return None
    results = []
    for result in metadata.output_info:
        kind = _RESULT_KINDS.get(result.output_type.name)
        base = metadata.input_info[result.base_idx] if kind == "input" else None
        if kind is None or (base and (base.mutates_data or base.requires_grad or backward)):
            return None
        results.append(TracedResult(kind, result.requires_grad, sorted(result.dynamic_dims or ())))
    written = list(metadata.mutated_graph_handled_indices_seen_by_autograd)
    return TracedCall(written, results, [each.idx for each in outputs])  # type: ignore[attr-defined]


def is_first_called_on_fakes() -> bool:
    """As under DistributedDataParallel, once AOTAutograd has run. Torch's wrappers answer that call by themselves."""
    context = TracingContext.try_get()
    return bool(context and context.fakify_first_call)


def compiles_autograd() -> bool:
    """Compiled autograd looks inside torch's own autograd function."""
    with _private_api():
        from torch._dynamo import compiled_autograd, config

        return config.compiled_autograd or compiled_autograd.compiled_autograd_enabled


@functools.cache
def dynamic_marker() -> Callable[[torch.Tensor, set[int]], None]:
    """What tells Dynamo that these dimensions of a result vary, so that the next graph is compiled once."""
    with _private_api():
        from torch._functorch._aot_autograd import runtime_wrappers

        newer = "mark_dynamo_propagated_dynamic_indices"
        return getattr(runtime_wrappers, newer if hasattr(runtime_wrappers, newer) else "maybe_mark_dynamic_helper")


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether `vmap` has made it, as it does for `is_grads_batched`."""
    return is_legacy_batchedtensor(tensor) or is_batchedtensor(tensor)


def is_tensor_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_weight(placeholder: Node, value: Any) -> bool:
    """Whether an input of Dynamo's graph is a parameter or buffer."""
    is_static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value, torch.nn.Parameter) or bool(is_static)


def has_checkpoint_policy(module: GraphModule) -> bool:
    """Such a policy is the user's Python, which runs while AOTAutograd traces."""
    return "_checkpoint_context_fn" in module.meta


def tracing_settings() -> str:
    """The private settings that change what AOTAutograd makes of a graph."""
    with _private_api():
        from torch._functorch import config as aot_config
        from torch.fx.experimental import _config as shapes_config

        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
        settings = [config.get_config_copy() for config in (aot_config, shapes_config)]
    inlined = [each.code for each in hooks if isinstance(each, GraphModule)]
    return repr([settings, inlined, compiles_autograd()])


def shape_env_of_frame() -> Any:
    """That of the frame which Dynamo is compiling, or None."""
    context = TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env


def call_uncompiled(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """With its hooks."""
    return module._call_impl(*args, **kwargs)


def route_calls(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Where `Module.compile` puts its result. A copy or pickle of the module leaves it behind."""
    module._compiled_call_impl = call


def forward_hooks_of(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_hooks


def never_start_tracing_at(function: Callable[..., Any]) -> None:
    """Dynamo still traces through it, and into what it calls."""
    with _private_api():
        from torch._dynamo.eval_frame import skip_code
    skip_code(function.__code__)


def dynamo_settings(**settings: Any) -> Callable[[], Callable[[], None]]:
    """What applies them in a microsecond, and returns what takes them back."""
    with _private_api():
        from torch._dynamo import config as dynamo_config

        return dynamo_config._make_closure_patcher(**settings)


def sizes_given(sizes: Sequence[Any], symbols: Sequence[tuple[Any, int]]) -> list[int] | None:
    """What symbolic sizes come to at these values of their symbols, if those are all that they depend on."""
    values = {symbol.node.expr: value for symbol, value in symbols}
    results = [size if isinstance(size, int) else size.node.expr.subs(values) for size in sizes]
    return list(map(int, results)) if all(getattr(result, "is_Integer", True) for result in results) else None


@contextlib.contextmanager
def replacing_backend(name: str, backend: Callable[..., Any]) -> Iterator[None]:
    with _private_api():
        from torch._dynamo.backends.registry import _COMPILER_FNS, lookup_backend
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
    with _private_api():
        from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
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


def copy_of_fake(fake: FakeTensor) -> FakeTensor:
    """It has the same layout, and is made without the dispatcher's Python."""
    with no_python_dispatcher(), in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, torch.ops.aten.detach.default(fake), fake.fake_device)


def describe_as_inputs(placeholders: Iterable[Node]) -> None:
    """As AOTAutograd does, for `origin_of_input`."""
    with _private_api():
        from torch._functorch._aot_autograd.descriptors import PlainAOTInput
    for position, node in enumerate(placeholders):
        node.meta["desc"] = PlainAOTInput(position)


def new_symbols(*hints: int) -> tuple[Any, list[torch.SymInt]]:
    """With their shape environment."""
    with _private_api():
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    environment, symbols = ShapeEnv(duck_shape=False), list[Any]()
    for number, hint in enumerate(hints):
        source = ConstantSource(f"size{number}")
        symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        symbols.append(environment.create_symintnode(symbol, hint=hint, source=source))
    return environment, symbols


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
    return size if isinstance(size, int) else _printed(size.node.expr)


@functools.lru_cache(4096)
def _printed(expression: Any) -> str:
    with _private_api():
        from torch.utils._sympy.printers import PythonPrinter
    return PythonPrinter().doprint(expression)


def guard_texts(symbols: Sequence[Any]) -> list[str]:
    """In Python: what tracing has assumed of these symbols so far, beside their ranges."""
    if not symbols:
        return []
    environment, known = symbols[0].node.shape_env, {each.node.expr for each in symbols}
    deferred = (each for asserts in environment.deferred_runtime_asserts.values() for each in asserts)
    conditions = [environment.replace(each.expr) for each in (*environment.guards, *deferred)]
    wanted = (each for each in conditions if each.free_symbols and each.free_symbols <= known)
    return list(dict.fromkeys(map(_printed, wanted)))


def tree_map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    with _private_api():
        from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
    return model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
