"""An output that the loss does not use sends no gradient back.

AOTAutograd gives it a gradient of zeros instead. Times an infinite derivative that is NaN, which spoils the other
outputs' gradients, and a weight that only this output reads would get zeros where eager leaves None. So the backward
graph is compiled for each set of unused outputs, without their branches.
"""

import copy
import functools
import operator
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..graph.nodes import base_of, family_of, is_aten, is_pure, is_view, leaves_in, written_by
from ..graph.values import fake_mode_of, infer, is_plain, set_value
from ..runtime.autograd import Backward, Unused
from ..runtime.runner import Runner
from ..torch_compat import slots_of_written_inputs, tangents_of, tensor_of_output

aten = torch.ops.aten
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_FILLS = (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
_PRODUCTS = (aten.mul, aten.mm, aten.bmm, aten.mv, aten.dot)
_NEVER_ZERO = (aten.ones_like, aten.new_ones, aten.full_like, aten.new_full, aten.fill)
_SUMS = (aten.add, aten.sub, aten.rsub)


class UnusedOutputs:
    """For a graph in torch's wrappers. A hook on its backward node sees missing gradients before they are zeros."""

    def __init__(self) -> None:
        self.outputs: list[Hashable] = []  # That take a gradient, if there are several.
        self.written: dict[Hashable, int] = {}
        self.current = threading.local()

    def note(self, joint: GraphModule) -> None:
        if len(tangents := tangents_of(joint.graph)) > 1:
            self.outputs, self.written = list(tangents.values()), slots_of_written_inputs(joint)

    def watching(self, forward: Runner) -> Runner:
        def run(inputs: list[Any]) -> list[Any]:
            results = forward(inputs)
            tensors = {each: x for each in self.outputs if (x := tensor_of_output(each, results)) is not None}
            if function := next((x.grad_fn for x in tensors.values() if x.grad_fn), None):
                slots = {each: x.output_nr for each, x in tensors.items() if x.grad_fn is function}
                function.register_prehook(functools.partial(self._before_backward, self.written | slots))
            return results

        return run if self.outputs else forward

    def _before_backward(self, slots: dict[Hashable, int], gradients: Sequence[Tensor | None]) -> None:
        self.current.unused = [output for output, slot in slots.items() if gradients[slot] is None]

    def backward(self, module: GraphModule, backward: Backward) -> Runner:
        numbers = {output: number for number, output in enumerate(tangents_of(module.graph).values())}

        def run(inputs: list[Any]) -> Any:
            return backward(frozenset(numbers[x] for x in vars(self.current).pop("unused", ()) if x in numbers), inputs)

        return run


def tangent_positions(backward: GraphModule) -> list[int]:
    tangents = tangents_of(backward.graph)
    return [position for position, node in enumerate(backward.graph.find_nodes(op="placeholder")) if node in tangents]


def without_unused(whole: GraphModule, positions: Sequence[int], unused: Unused) -> GraphModule:
    """`positions` are those of the tangents among the backward graph's inputs."""
    if len(positions) == 1 and not any(whole.children()):  # Compiling leaves such a graph fit for eager.
        return whole
    module = GraphModule(whole, copy.deepcopy(whole.graph))
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    absent = {inputs[positions[number]] for number in unused}
    # What reads one of these is a gradient too, whatever it is multiplied by.
    present = {inputs[position] for position in positions} - absent
    zeros = set(absent)  # The absent gradients, and the constants that are zero.
    for node in graph.nodes:
        if not present.isdisjoint(node.all_input_nodes) and not isinstance(node.meta.get("val"), torch.SymInt | int):
            present.add(node)
        elif _is_zero(node, zeros):
            zeros.add(node)
            if not absent.isdisjoint(node.all_input_nodes):
                absent.add(node)
    output = graph.output_node()
    output.args = (tuple(None if each in absent else each for each in leaves_in(output.args[0])),)
    read = {base_of(source) for node in graph.nodes if node not in absent for source in node.all_input_nodes}
    for node in [node for node in graph.nodes if node in read & absent and node.op != "placeholder" and is_plain(node)]:
        with graph.inserting_after(node):
            blank = graph.call_function(aten.zeros_like.default, (node,))
        set_value(blank, infer(blank, fake_mode_of(graph)))
        node.replace_all_uses_with(blank, functools.partial(operator.is_not, blank))
    for node in reversed(graph.nodes):
        if node in absent and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    module.recompile()
    return module


def _is_zero(node: Node, zeros: set[Node]) -> bool:
    """It errs towards no. Such a node reads real zeros, and so computes what AOTAutograd's graph would."""
    family, results = family_of(node), leaves_in(node.meta.get("val"))
    if node.op != "call_function" or written_by(node) or not any(map(_is_differentiable, results)):
        return False
    if family in _ZEROS or (family in _FILLS and node.args[-1] == 0):
        return True
    operands = [each for each in node.all_input_nodes if any(map(_is_differentiable, leaves_in(each.meta.get("val"))))]
    if zeros.isdisjoint(operands) or family in _NEVER_ZERO:
        return False
    if family in _PRODUCTS or is_view(node) or node.target in (operator.getitem, torch.ops.higher_order.cond):
        return True
    if family is aten.div or (is_aten(node) and _takes_one_gradient(node)):
        return node.args[0] in zeros
    adds_number = family in _SUMS and not isinstance(node.args[1], Node)
    return is_pure(node) and zeros.issuperset(operands) and not adds_number


def _is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _takes_one_gradient(node: Node) -> bool:
    """ATen's backward operators are linear in the gradient, which comes first. Only recurrent layers' take several."""
    name = str(node.target)
    return "backward" in name and not any(word in name for word in ("rnn", "lstm", "gru"))
