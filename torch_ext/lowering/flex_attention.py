"""`flex_attention`: the attention routine, which calls back into generated code for each tile of scores."""

import math
import operator
from collections.abc import Collection, Container, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..graph.nodes import is_pure
from ..ir.contraction import FlexAttention, TileElement
from ..ir.dtypes import HALVES, computed_as, name_of
from ..ir.index import Axis, Index, ceil_divide
from ..ir.rewriting import Rewriter, masked
from ..ir.scalar import Position, Read, Scalar, apply, cast, select
from ..ir.tensor import Buffer, Indices, Mode, Stage, Tensor, domain, stage_of
from ..torch_compat import OpOverload
from .attention import by_head, side_result
from .building import broadcast, elementwise, filled, fold, number
from .contractions import leave_to_library, operands_of, result_of
from .evaluation import EMPTY, Evaluator
from .registry import Unsupported
from .views import reshape


def flex_attention(
    evaluator: Evaluator, operands: Sequence[Any], used: Collection[int], made: Container[Buffer]
) -> Any:
    """`made` holds the buffers that the graph has so far. The result is attention's, and its logsumexp in base 2."""
    query, key, value, score_mod, block_mask, scale, _, score_captures, mask_captures = operands
    leave_to_library(evaluator.target, "torch's unfused attention")
    if query.dtype not in (torch.float32, *HALVES):
        raise Unsupported(f"the tuned routine works in float32, not {name_of(query.dtype)}")
    if any(0 in each.shape for each in (query, key, value)):
        raise Unsupported(EMPTY)
    if 2 in used:
        raise Unsupported("its largest scores are asked for")
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    axes, (head, key_place, query_place) = domain((batch * heads, keys, queries))
    places = [Position(index, torch.int32) for index in (head // heads, head % heads, query_place, key_place)]
    score = TileElement(head, key_place, query_place) * number(scale, torch.float32)
    is_seen = _applied(evaluator, block_mask[-1], places, mask_captures, made)
    modified = cast(_applied(evaluator, score_mod, [score, *places], score_captures, made), torch.float32)

    tensors = {"query": query, "key": key, "value": value}
    given = operands_of(
        **{name: by_head(broadcast(x, (batch, *x.shape[1:])), batch, heads) for name, x in tensors.items()}
    )
    blocks = _seen_blocks(block_mask, (batch, heads, queries, keys))
    given["blocks"] = stage_of(by_head(blocks, batch, heads))
    sizes = batch * heads, queries, value.shape[3]
    problem = FlexAttention(*sizes, given, keys, features, False, number(1, torch.float32), *block_mask[-3:-1])
    problem.score_mod = Stage(axes, (head, key_place, query_place), select(is_seen, modified, -math.inf))
    result = result_of(problem)
    logsumexp = side_result(result, (batch, heads, queries)).read()
    in_base_2 = elementwise(lambda each: each * number(1 / math.log(2), torch.float32), logsumexp)
    return [reshape(result.read(), (batch, heads, queries, value.shape[3])), in_base_2]


def _seen_blocks(block_mask: Sequence[Any], shape: Indices) -> Tensor:
    """[batch, head, block of queries, block of keys], from the lists of the partly and the wholly seen blocks."""
    counts = [ceil_divide(size, block) for size, block in zip(shape[2:], block_mask[-3:-1])]

    def among(lengths: Tensor, listed: Tensor) -> Tensor:
        if lengths.rank != 3 or any(size not in (1, whole) for size, whole in zip(lengths.shape, shape[:2])):
            raise Unsupported("its block mask has other batches or heads than its queries")
        rows = lengths.shape[2]  # Torch has checked the mask's lengths against the operands'.

        def is_listed(at: Indices, inner: Indices) -> Scalar:
            row = [*at[:2], 0 if rows == 1 else at[2]]
            is_live = Position(inner[0], torch.int32) < cast(lengths.at(row), torch.int32)
            matches = apply("eq", cast(listed.at([*row, inner[0]]), torch.int32), Position(at[3], torch.int32))
            return cast(is_live & matches, torch.int32)

        return fold("maximum", (*lengths.shape[:2], *counts), lambda _: listed.shape[3:], is_listed)

    parts = [among(*block_mask[first : first + 2]) for first in (2, 4) if block_mask[first] is not None]
    return broadcast(elementwise(lambda *each: apply("maximum", each[0], each[-1]), *parts), (*shape[:2], *counts))


def _applied(
    evaluator: Evaluator,
    function: GraphModule,
    given: Sequence[Scalar],
    captures: Sequence[Any],
    made: Container[Buffer],
) -> Scalar:
    """One expression for a graph of scalars."""
    inputs = function.graph.find_nodes(op="placeholder")
    values: dict[Node, Any] = dict(zip(inputs[len(given) :], captures))
    for node, scalar in zip(inputs, given):
        dtype = node.meta["val"].dtype
        values[node] = _scalar_tensor(cast(scalar, computed_as(dtype)), dtype)
    for node in function.graph.nodes:
        if node.op == "get_attr" and (constant := operator.attrgetter(node.target)(function)).numel() == 1:
            values[node] = filled(constant.shape, constant.item(), constant.dtype)
        elif node.op not in ("placeholder", "output"):
            values[node] = _evaluated(evaluator, node, values)
    [result] = function.graph.output_node().all_input_nodes
    own = {axis for scalar in given for axis in scalar.axes}
    return _inlined(values[result].at([0] * values[result].rank), own, made)


def _scalar_tensor(scalar: Scalar, dtype: torch.dtype) -> Tensor:
    return Tensor((), dtype, lambda _: scalar)


def _evaluated(evaluator: Evaluator, node: Node, values: dict[Node, Any]) -> Any:
    if isinstance(fake := node.meta.get("val"), torch.SymInt):
        return evaluator.sizes.index(fake)
    if not (isinstance(node.target, OpOverload) and is_pure(node) and torch.is_tensor(fake)):
        raise Unsupported(f"its score_mod or mask_mod calls {node.target}")
    operands, fakes = (
        map_arg((node.args, node.kwargs), x) for x in (values.__getitem__, lambda each: each.meta["val"])
    )
    result = evaluator.evaluate(node.target, operands, fakes, fake)
    shape, dtype = evaluator.sizes.describe(fake)
    return Tensor(shape, dtype, lambda at: cast(result.at(at), computed_as(dtype)))


def _inlined(value: Scalar, own: Collection[Axis], made: Container[Buffer]) -> Scalar:
    """A lowering may give a value a buffer, which cannot exist where the value depends on a score or its place."""

    def varies(buffer: Buffer) -> bool:
        nodes = (node for stage in buffer.stages for node in stage.nodes())
        is_own = any(isinstance(x, TileElement) or not x.axes.isdisjoint(own) for x in nodes)
        return buffer not in made and (is_own or bool(buffer.contraction) or any(map(varies, buffer.sources())))

    def expand(node: Scalar) -> Scalar:
        if not isinstance(node, Read) or not varies(node.buffer):
            return node
        stage, *others = node.buffer.stages
        if others or stage.mode is not Mode.STORE or node.buffer.contraction:
            raise Unsupported("its score_mod or mask_mod is not elementwise")
        at: dict[Axis, Index] = {axis: x for axis, x in zip(stage.indices, node.indices) if isinstance(axis, Axis)}
        return masked(Rewriter(at, expand).scalar(stage.value), node.mask)

    return Rewriter({}, expand).scalar(value)
