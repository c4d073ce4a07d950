"""`cond`, `while_loop`, `scan` and `map` become calls of runtime/calls.py, on bodies that are compiled apart."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

from ..runtime import calls
from ..torch_compat import hint_of
from .frozen import IN_BODY, WEIGHT_NAME
from .nodes import is_pure, leaves_in, written_nodes
from .values import fake_mode_of, has_overlapping_windows, infer, is_plain, set_value, value_of, without_guards

# It takes a name, the body, and for the positions of the body's weights, those among the outer graph's inputs.
CompileBody: TypeAlias = Callable[[str, GraphModule, Mapping[int, int]], calls.Body]


def compile_bodies(module: GraphModule, weights: Collection[int], compile: CompileBody, passes_weights: bool) -> None:
    """A body takes its weights last. Unless the call `passes_weights`, its runner has to hold them."""
    graph = module.graph
    if not (nodes := [node for node in graph.nodes if getattr(node.target, "namespace", "") == "higher_order"]):
        return
    inputs, written = graph.find_nodes(op="placeholder"), written_nodes(graph.nodes)
    steady = {inputs[position]: position for position in weights if inputs[position] not in written}

    def body(node: Node, source: Node, operands: Sequence[Any]) -> tuple[Node, list[Any]]:
        part, own, its_weights = _rearranged(getattr(module, str(source.target)), operands, steady)
        first = len(part.graph.find_nodes(op="placeholder")) - len(its_weights)
        with graph.inserting_before(node):
            runner = graph.create_node("get_attr", f"{node.name}_{source.name}")
        sources = {position: steady[weight] for position, weight in enumerate(its_weights, first)}
        runner.target = runner.name
        setattr(module, runner.name, compile(runner.name, part, sources))
        return runner, own + its_weights * passes_weights

    for node in nodes:
        sources = [each for each in node.all_input_nodes if each.op == "get_attr"]
        if node.kwargs.get("mutated_arg_indices") or not _spreads_carried(module, node):
            continue
        match getattr(node.target, "__name__", ""), node.args:
            case "cond", (condition, Node() as if_true, Node() as if_false, [*operands]):
                node.args = condition, *body(node, if_true, operands), *body(node, if_false, operands)
                node.target = calls.cond
            case ("while_loop" | "while_loop_stack_output") as name, (
                Node() as test,
                Node() as step,
                start,
                [*operands],
            ):
                node.args = *body(node, test, operands), *body(node, step, operands), start, name != "while_loop"
                node.target = calls.while_loop
            case "scan", (Node() as step, start, [*sequences], [*operands]) if _has_steps(sequences):
                node.target, node.args = calls.scan, (*body(node, step, operands), start, sequences)
            case "map_impl", (Node() as step, [*sequences], [*operands]) if _has_steps(sequences):
                node.target, node.args = calls.scan, (*body(node, step, operands), [], sequences)
            case _:
                continue
        node.kwargs = {}
        for source in sources:
            if not source.users:
                graph.erase_node(source)


def _spreads_carried(module: GraphModule, loop: Node) -> bool:
    """A loop is traced at its first values. If one is expanded, its layout could not hold those of later rounds.

    So such a body is described again for dense ones. False if its views do not allow that.
    """
    bodies = {"scan": 1, "while_loop": 2, "while_loop_stack_output": 2}.get(getattr(loop.target, "__name__", ""), 0)
    arguments: Any = loop.args
    for source in arguments[:bodies]:
        graph = getattr(module, source.target).graph
        carried = [each for each in graph.find_nodes(op="placeholder")[: len(arguments[bodies])] if is_plain(each)]
        if not (
            shared := [
                x for x in carried if 0 in map(hint_of, value_of(x).stride()) or has_overlapping_windows(value_of(x))
            ]
        ):
            continue
        mode = fake_mode_of(graph)
        with mode, without_guards(mode):
            values: dict[Node, Any] = {each: value_of(each).new_empty(value_of(each).shape) for each in shared}
        for node in graph.nodes:
            if node.op == "call_function" and not values.keys().isdisjoint(node.all_input_nodes):
                if not is_pure(node):
                    return False
                try:
                    values[node] = infer(node, mode, values)
                except (RuntimeError, ValueError):
                    return False
        for node, value in values.items():
            set_value(node, value)
    return True


def _has_steps(sequences: Sequence[Any]) -> bool:
    """Only a step tells the shapes of the results. A symbolic length is at least 1, unless it depends on data."""
    length = sequences[0].meta["val"].shape[0] if sequences else 0
    return bool(hint_of(length))


def _rearranged(
    original: GraphModule, operands: Sequence[Any], steady: Collection[Node]
) -> tuple[GraphModule, list[Any], list[Node]]:
    """A copy without the operands that it does not read, then the others that it takes, and then its weights."""
    module = GraphModule(original, copy.deepcopy(original.graph))
    graph, own, weights = module.graph, list[Any](), list[Node]()
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    output.args = (tuple(leaves_in(output.args[0])),)
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for placeholder, operand in zip(inputs[len(inputs) - len(operands) :], operands):
        if not placeholder.users and isinstance(placeholder.meta.get("val"), torch.Tensor):
            graph.erase_node(placeholder)
        elif operand in steady:
            first_call.prepend(placeholder)
            placeholder.meta[WEIGHT_NAME], operand.meta[IN_BODY] = operand.meta.get(WEIGHT_NAME, operand.name), True
            weights.append(operand)
        else:
            own.append(operand)
    return module, own, weights
