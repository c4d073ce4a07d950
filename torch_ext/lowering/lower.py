"""Walks an ATen graph: each node becomes a function of indices, or a call left to ATen."""

import contextlib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..graph.decompositions import SEED_RANGE, is_seed
from ..graph.hazards import KEEPS_STORAGE, Hazards
from ..graph.layers import tactic_of
from ..graph.nodes import (
    base_of,
    first_input,
    is_pure,
    is_view,
    operator_name,
    source_line,
    weight_only_nodes,
    written_by,
    written_nodes,
)
from ..graph.primitives import kiln
from ..graph.values import (
    devices_of,
    fake_mode_of,
    has_overlapping_windows,
    is_plain,
    same_elements,
    value_of,
)
from ..ir.dtypes import BITS, HALVES, computed_as
from ..ir.index import Expression, ceil_divide
from ..ir.program import Binding, Call, Mutation, Name, Program
from ..ir.tensor import CHANNELS_LAST, Buffer, Origin, Shape, Tensor, dense_strides, stage_of
from ..runtime.calls import CONTROL_FLOW, call_mutable
from ..targets import Target
from ..torch_compat import HigherOrderOperator, OpOverload, is_plain_tensor
from .building import converted, keep
from .contractions import library_reason
from .convolution import with_bias
from .evaluation import EMPTY, Evaluator
from .expansion import NOT_GENERATED
from .flex_attention import FLEX_OPERATORS
from .gpu_limits import require_gpu_support
from .precision import unrounded_nodes
from .registry import Result, Unsupported, aten
from .sizes import Sizes
from .table import LOWERINGS
from .views import copy, reshape, select_

MAY_BE_ONE = "kiln_may_be_one"  # In a module's meta: the names of such symbols.
Targets: TypeAlias = Callable[[torch.device], Target | str]  # Or why the device gets no generated code.


def lower(module: GraphModule, targets: Targets, weights: Collection[int] = (), is_inference: bool = False) -> Program:
    """`weights` are positions among the inputs."""
    return _GraphLowering(module, targets, weights, is_inference).run()


class _GraphLowering:
    def __init__(self, module: GraphModule, targets: Targets, weights: Collection[int], is_inference: bool) -> None:
        self.module, self.targets, self.is_inference = module, functools.cache(targets), is_inference
        self.device = torch.device("cpu")  # That of the node at hand.
        self.sizes = Sizes(module.meta.get(MAY_BE_ONE, ()))
        self.program = Program(bindings=self.sizes.bindings)
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.written = written_nodes(module.graph.nodes)
        steady = {self.inputs[position] for position in weights} - self.written
        self.weight_only = steady | weight_only_nodes(module.graph, steady)
        self.mutations: list[Mutation] = []
        self.values: dict[Node, Any] = {}  # For lowerings: a tensor, a list of them, a size, or why there is none.
        self.named: set[Node] = set()  # The nodes whose values exist as Python objects when the program runs.
        self.buffers: dict[Node, Buffer] = {}
        self.scheduled: set[Buffer] = set()
        self.seeds: dict[Node, Tensor] = {}
        self.hazards = Hazards(module.graph)
        self.unrounded = unrounded_nodes(module.graph, self.hazards)
        self.fake_mode = fake_mode_of(module.graph)

    def run(self) -> Program:
        self.bind_inputs()
        self.draw_seeds()
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                constant = self.program.constants[node.name] = operator.attrgetter(node.target)(self.module)
                self.adopt(node, constant)
            elif node.op == "output":
                self.program.steps += self.mutations
                self.program.outputs = list(map_arg(node.args[0], self.handle))
            elif node.op != "placeholder":
                self.lower_node(node)
        self.program.buffers = {node.name: buffer for node, buffer in self.buffers.items()}
        return self.program

    def bind_inputs(self) -> None:
        for node in self.inputs:
            self.program.inputs.append(node.name)
            self.sizes.bind(node.meta.get("val"), Binding(node.name))
        for node in self.inputs:
            value = node.meta.get("val")
            if is_plain_tensor(value):
                for dim in range(value.dim()):
                    self.sizes.bind(value.shape[dim], Binding(node.name, "size", dim))
                    self.sizes.bind(value.stride()[dim], Binding(node.name, "stride", dim))
        for node in self.inputs:
            self.adopt(node, node.meta.get("val"))

    def origin(self, node: Node) -> Origin:
        producer = node.args[0] if node.target is operator.getitem else node
        target = getattr(producer, "target", "")
        name = operator_name(cast(Node, producer).args[0] if target is call_mutable else target)
        return Origin(node.name, name, source_line(node), node in self.weight_only)

    def adopt(self, node: Node, value: Any) -> None:
        """Records a value that comes from outside generated code."""
        self.named.add(node)
        try:
            if isinstance(value, torch.SymInt):
                self.values[node] = self.sizes.index(value)
            elif isinstance(value, int | float):
                self.values[node] = value
            else:
                shape, dtype = self.sizes.describe(value)
                strides = self.sizes.strides(value)
                buffer = Buffer(shape, dtype, strides=strides, tensor=node.name, device=value.device)
                buffer.origin = self.origin(node)
                self.buffers[node], self.values[node] = buffer, buffer.read()
                self.scheduled.add(buffer)
        except Unsupported as reason:
            self.values[node] = reason

    def operand(self, node: Node) -> Any:
        if isinstance(value := self.values[node], Unsupported):
            raise Unsupported(*value.args)
        return value

    def operands(self, arguments: Any) -> Any:
        return map_arg(arguments, self.operand)

    def lower_node(self, node: Node) -> None:
        try:
            self.generate(node)
        except Unsupported as reason:
            self.call(node, str(reason))

    def generate(self, node: Node) -> None:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            self.values[node] = self.sizes.index(value)
            return
        target = self.enter_device(node)
        if node.target is operator.getitem:
            parts, position = self.operands(node.args)
            self.define(node, parts[position])
        elif node.target is aten.as_strided.default and _changes_nothing(node):
            self.define(node, self.operand(first_input(node)))
        elif node in self.seeds:
            self.define(node, self.seeds[node])
        elif node.target is aten.copy_.default:
            self.mutate(node)
        elif node.target is kiln.pack_mask.default:
            self.pack(node)
        elif node.target is kiln.unpack_mask.default:
            self.unpack(node)
        elif tactic_of(node).routine == "library":
            raise Unsupported("auto-tuning found ATen faster")
        elif node.target is aten.convolution.default and target.has_libraries:
            self.convolve_on_gpu(node, target)
        elif isinstance(node.target, HigherOrderOperator) and node.target.name() in FLEX_OPERATORS:
            self.attend(node, FLEX_OPERATORS[node.target.name()], target)
        elif isinstance(node.target, OpOverload):
            self.compute(node, node.target, target)
        else:
            raise Unsupported(NOT_GENERATED)

    def enter_device(self, node: Node) -> Target:
        sources = [] if node.target is operator.getitem else node.all_input_nodes
        devices = [device for each in (node, *sources) for device in devices_of(each)]
        if not devices:
            raise Unsupported(NOT_GENERATED)
        self.device = devices[0]
        if isinstance(target := self.targets(self.device), str):
            raise Unsupported(target)
        if len(set(devices)) > 1:
            raise Unsupported(f"it involves tensors on {' and '.join(map(str, dict.fromkeys(devices)))}")
        self.program.targets[self.device] = target
        return target

    def compute(self, node: Node, target: OpOverload, on: Target) -> None:
        value = node.meta.get("val")
        used = None
        if isinstance(value, tuple | list):
            if any(user.target is not operator.getitem for user in node.users):
                raise Unsupported("its results are used as a list")
            used = {cast(int, user.args[1]) for user in node.users}
        if value is None or not (is_pure(node) or target in LOWERINGS):
            raise Unsupported(NOT_GENERATED)
        if target in KEEPS_STORAGE and self.hazards.is_pinned(node):
            raise Unsupported("eager copies the memory around its operand too, and a later operator looks at memory")
        if target in KEEPS_STORAGE and is_plain(node) and has_overlapping_windows(value_of(node)):
            raise Unsupported("its result keeps its operand's overlapping elements, which a write changes together")
        fakes = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
        operands = self.operands((node.args, node.kwargs))
        result = Evaluator(self.sizes, self.fake_mode, on).evaluate(target, operands, fakes, value, used)
        if on.language == "triton":
            require_gpu_support(filter(None, result if isinstance(result, list) else [result]), self.scheduled)
        if isinstance(result, list):
            self.values[node] = result
        else:
            self.define(node, result)

    def attend(self, node: Node, lowering: Callable[..., Any], on: Target) -> None:
        constants = self.program.constants
        functions: dict[Node, Any] = {
            x: each for x in node.all_input_nodes if isinstance(each := constants.get(x.name), GraphModule)
        }
        operands = map_arg(node.args, lambda source: functions[source] if source in functions else self.operand(source))
        used = {cast(int, user.args[1]) for user in node.users}
        evaluator = Evaluator(self.sizes, self.fake_mode, on)
        results = lowering(evaluator, operands, used, self.scheduled)
        if on.language == "triton":
            require_gpu_support(results, self.scheduled)
        self.values[node] = results
        for source in functions:  # They are part of the kernel now, so nothing has to be stored for them.
            if all(user in self.values and user not in self.named for user in source.users):
                del constants[source.name]

    def convolve_on_gpu(self, node: Node, on: Target) -> None:
        """Our own kernels keep the channels last, and a backward pass in cuDNN expects eager's layouts."""
        if self.is_inference:
            with contextlib.suppress(Unsupported):
                return self.compute(node, aten.convolution.default, on)
        return self.convolve_in_library(node)

    def convolve_in_library(self, node: Node) -> None:
        """cuDNN gets the layout that its tensor cores take, and the bias joins whatever follows."""
        x, weight, bias = self.operands(node.args[:3])
        shape, dtype = self.describe(node)
        if any(0 in each.shape for each in (x, weight)):
            raise Unsupported(EMPTY)
        sources = cast(list[Node], node.args[:2])
        if self.is_inference and x.rank == 4:  # In training, the backward pass expects eager's layouts.
            operands = [self.laid_out(each, CHANNELS_LAST, f"{node.name}_{i}th") for i, each in enumerate(sources)]
            names, strides = [Name(str(each.tensor)) for each in operands], dense_strides(shape, CHANNELS_LAST)
        else:
            names, strides = list(map(self.handle, sources)), self.sizes.strides(value_of(node))
            operands = [buffer for source in sources for buffer in self.buffers_behind(source)]
        name, origin = f"{node.name}_unbiased", self.origin(node)
        result = Buffer(shape, dtype, strides=strides, tensor=name, device=self.device, origin=origin)
        arguments = (*names, None, *map_arg(node.args[3:], self.handle))
        reason = library_reason("cuDNN")
        self.program.steps.append(
            Call(name, aten.convolution.default, arguments, {}, origin, reason, operands, result=result)
        )
        self.scheduled.add(result)
        self.define(node, with_bias(result.read(), bias))

    def laid_out(self, node: Node, order: Sequence[int], name: str) -> Buffer:
        """A real tensor of the node's elements. Later readers use it too, so the original may never be stored."""
        tensor = self.operand(node)
        strides, buffer = dense_strides(tensor.shape, order), tensor.whole
        if buffer and buffer.tensor and buffer.shape == tensor.shape and buffer.strides == strides:
            return buffer
        buffer = Buffer(tensor.shape, tensor.dtype, [stage_of(tensor)], strides=strides, tensor=name)
        self.schedule(buffer, self.origin(node))
        if base_of(node) not in self.written:
            self.values[node] = buffer.read()
        return buffer

    def draw_seeds(self) -> None:
        """One call at the start for each device, so that no dropout interrupts generated code."""
        by_device: dict[torch.device, list[Node]] = defaultdict(list)
        for node in filter(is_seed, self.module.graph.nodes):
            by_device[value_of(node).device].append(node)
        for device, nodes in by_device.items():
            if isinstance(self.targets(device), Target):
                name, origin = f"{nodes[0].name}_seeds", self.origin(nodes[0])
                seeds = Buffer((len(nodes),), torch.int64, strides=(1,), tensor=name, device=device, origin=origin)
                arguments = (*SEED_RANGE, [len(nodes)]), {"device": device}
                self.program.steps.append(Call(name, aten.randint.low, *arguments, origin, None, result=seeds))
                self.scheduled.add(seeds)
                self.seeds |= {node: select_(seeds.read(), 0, position) for position, node in enumerate(nodes)}

    def bits(self, packed: Node, row_shape: Any) -> Buffer:
        """The tensor of bytes that `packed` stands for, seen as bits."""
        leading, length = self.sizes.shape(packed.meta["val"].shape[:-1]), math.prod(row_shape)
        strides = dense_strides((*leading, ceil_divide(length, 8) * 8))
        return Buffer((*leading, length), BITS, strides=strides, tensor=packed.name, origin=self.origin(packed))

    def pack(self, node: Node) -> None:
        mask, row_shape = self.operands(node.args)
        buffer = self.bits(node, row_shape)
        buffer.stages.append(stage_of(reshape(mask, buffer.shape)))
        self.schedule(buffer, buffer.origin)
        self.named.add(node)

    def unpack(self, node: Node) -> None:
        buffer = self.bits(first_input(node), node.args[1])
        self.scheduled.add(buffer)
        self.define(node, reshape(Tensor(buffer.shape, torch.bool, buffer.read().at), self.describe(node).shape))

    def describe(self, node: Node) -> Result:
        return self.sizes.describe(node.meta["val"])

    def define(self, node: Node, tensor: Tensor) -> None:
        """Every node but a view owns a buffer, which can then take the layout and identity that eager gives it."""
        shape, dtype = self.describe(node)
        if not is_view(node):
            is_wide = dtype in HALVES and node in self.unrounded and self.program.targets[self.device].widens_halves
            buffer = self.buffer_for(tensor, shape, torch.float32 if is_wide and 0 not in shape else dtype)
            self.schedule(buffer, self.origin(node))
            self.buffers[node], tensor = buffer, buffer.read()
            tensor = tensor if buffer.dtype == dtype else Tensor(shape, dtype, tensor.at)
        self.values[node] = tensor

    def buffer_for(self, tensor: Tensor, shape: Shape, dtype: torch.dtype) -> Buffer:
        buffer = tensor.whole
        if 0 in shape:
            return Buffer(shape, dtype)
        if buffer and not (buffer in self.scheduled or buffer.contraction or buffer.must_store):
            if buffer.dtype in HALVES and dtype == torch.float32 and not any(each.overwrites for each in buffer.stages):
                buffer.dtype = dtype  # A concatenation's parts can then be written in place.
            if buffer.dtype == dtype:
                return buffer
        # An operand of 16 bits may not have been rounded yet, so its label is not trusted.
        source = Tensor(shape, computed_as(tensor.dtype) if self.unrounded else tensor.dtype, tensor.at)
        return Buffer(shape, dtype, [stage_of(converted(source, dtype))])

    def schedule(self, buffer: Buffer, origin: Origin) -> None:
        if buffer not in self.scheduled:
            self.scheduled.add(buffer)
            buffer.device = self.device
            sources = list(buffer.sources())
            for source in sources:
                self.schedule(source, origin)
            weights_only = origin.weights_only or all(source.origin.weights_only for source in sources)
            buffer.origin = Origin(origin.node, origin.operator, origin.line, weights_only)
            self.program.steps.append(buffer)

    def mutate(self, node: Node) -> None:
        target, source = self.operands(node.args[:2])
        if 0 in target.shape:
            raise Unsupported(EMPTY)
        destination = node.args[0]
        if destination not in self.inputs or 0 in (s for s, n in zip(target.whole.strides, target.shape) if n != 1):
            raise Unsupported("it writes through a view or to overlapping elements")
        # The new value is complete before any old element is lost. Fusion drops the copy where that is safe.
        staged = keep(copy(target, source))
        assert staged.whole is not None
        self.schedule(staged.whole, self.origin(node))
        self.mutations.append(Mutation(target.whole, stage_of(staged), self.origin(node)))
        self.values[node] = staged

    def handle(self, node: Node) -> Any:
        """The node's value as a call or the caller gets it."""
        if node not in self.named:
            if isinstance(self.values[node], int | Expression):
                return self.values[node]
            if node.target is aten.copy_.default:
                return map_arg(node.args[0], self.handle)
            if node in self.buffers:
                buffer, dtype = self.buffers[node], self.describe(node).dtype
                if buffer.dtype != dtype:  # It has stayed in float32 so far.
                    wide, buffer = buffer, Buffer(buffer.shape, dtype, [stage_of(converted(buffer.read(), dtype))])
                    self.device = wide.device
                    self.schedule(buffer, wide.origin)
                    self.buffers[node] = buffer
                buffer.tensor, buffer.strides = node.name, self.sizes.strides(node.meta["val"])
                self.named.add(node)
                if 0 in buffer.shape:  # No kernel writes it, so none has it allocated.
                    layout = list(buffer.shape), list(buffer.strides)
                    kind = {"dtype": buffer.dtype, "device": buffer.device}
                    self.program.steps.append(
                        Call(node.name, aten.empty_strided.default, layout, kind, buffer.origin, None)
                    )
            else:  # Taking the same view of the real tensor gives eager's strides and aliasing exactly.
                self.append_call(node, reason=None)
        return Name(node.name)

    def buffers_behind(self, node: Node) -> list[Buffer]:
        return [self.buffers[each] for each in _view_chain(node) if each in self.buffers]

    def append_call(self, node: Node, reason: str | None) -> Call:
        args, kwargs = map_arg((node.args, node.kwargs), self.handle)
        reads = list(dict.fromkeys(buffer for source in node.all_input_nodes for buffer in self.buffers_behind(source)))
        assert callable(node.target)
        call = Call(node.name, node.target, args, kwargs, self.origin(node), reason, reads, is_view=is_view(node))
        self.program.steps.append(call)
        self.named.add(node)
        return call

    def call(self, node: Node, reason: str) -> None:
        value = node.meta.get("val")
        is_scalar = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
        is_bookkeeping = node.target in (operator.getitem, *CONTROL_FLOW) or is_view(node) or is_scalar
        call = self.append_call(node, None if is_bookkeeping else reason)
        for target in written_by(node):
            if written := self.buffers.get(base_of(target)):
                call.writes.append(written)
                for step in self.program.steps:  # Inlined into a later step, these would see the new values.
                    if isinstance(step, Buffer) and written in step.sources():
                        step.must_store = True
        self.adopt(node, None if isinstance(value, int | float) else value)
        call.result = self.buffers.get(node)


def _view_chain(node: Node) -> Iterator[Node]:
    """The node, and all whose memory it shows."""
    yield node
    if is_view(node):
        yield from _view_chain(first_input(node))


def _changes_nothing(view: Node) -> bool:
    """Channels-last pooling restates its result's strides along dimensions of size 1."""
    return same_elements(value_of(first_input(view)), value_of(view))
