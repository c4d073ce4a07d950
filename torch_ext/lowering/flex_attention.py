"""`flex_attention` and its gradients: attention that runs generated code on each tile of scores."""

import math
import operator
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..graph.nodes import is_pure
from ..ir.contraction import FlexAttention, SecondTileElement, TileElement
from ..ir.dtypes import HALVES, computed_as, name_of
from ..ir.index import Axis, Index, ceil_divide
from ..ir.rewriting import Rewriter, masked
from ..ir.scalar import Position, Read, Scalar, apply, cast, select
from ..ir.tensor import Buffer, Indices, Mode, Stage, Tensor, domain, stage_of
from ..torch_compat import OpOverload
from .attention import by_head, side_result
from .building import broadcast, converted, elementwise, filled, fold, keep, number, reduce
from .contractions import operands_of, result_of
from .evaluation import EMPTY, Evaluator
from .registry import Unsupported
from .views import permute, reshape

_WIDEST_ON_GPU, _LEAST_TILE = 256, 16
_LN_2 = math.log(2)


class _Score(NamedTuple):
    place: list[Index]  # Its batch, head, query and key.
    arguments: list[Scalar]  # Those of `score_mod`.
    modified: Scalar
    second: Scalar


Weigh: TypeAlias = Callable[[_Score], Scalar]


@dataclass
class _Call:
    """What the forward and the backward operator share. `made` holds the buffers that the graph has so far."""

    evaluator: Evaluator
    made: Container[Buffer]
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: GraphModule
    block_mask: Sequence[Any]
    scale: float
    score_captures: Sequence[Any]
    mask_captures: Sequence[Any]

    def __post_init__(self) -> None:
        if self.query.dtype not in (torch.float32, *HALVES):
            raise Unsupported(f"the tuned routine works in float32, not {name_of(self.query.dtype)}")
        if any(0 in each.shape for each in (self.query, self.key, self.value)):
            raise Unsupported(EMPTY)
        self.batch, self.heads = self.query.shape[:2]
        self.is_triton = self.evaluator.target.language == "triton"
        widths, blocks = (self.query.shape[3], self.value.shape[3]), self.block_mask[-3:-1]
        if self.is_triton and not all(isinstance(each, int) and each <= _WIDEST_ON_GPU for each in widths):
            raise Unsupported(f"its heads are of a symbolic width, or wider than {_WIDEST_ON_GPU}")
        if self.is_triton and not all(isinstance(each, int) and each % _LEAST_TILE == 0 for each in blocks):
            raise Unsupported(f"the blocks of its mask are no multiple of {_LEAST_TILE}")
        shape = self.batch, self.heads, self.query.shape[2], self.key.shape[2]
        self.blocks = _seen_blocks(self.block_mask, shape)

    def product(self, weigh: Weigh, is_transposed: bool = False, normalizes: bool = False, **tensors: Tensor) -> Buffer:
        """Where it is transposed, the operand `query` has a row for each key."""
        batches, rows, keys = self.batch * self.heads, tensors["query"].shape[2], tensors["key"].shape[2]
        axes, at = domain((batches, keys, rows))
        place = [at[0] // self.heads, at[0] % self.heads, *(at[1:] if is_transposed else at[:0:-1])]
        positions = [Position(index, torch.int32) for index in place]
        score = TileElement(at[0], at[1], at[2]) * number(self.scale, torch.float32)
        is_seen = self.applied(self.block_mask[-1], positions, self.mask_captures)
        modified = cast(self.applied(self.score_mod, [score, *positions], self.score_captures), torch.float32)
        weight = weigh(_Score(place, [score, *positions], modified, SecondTileElement(at[0], at[1], at[2])))

        whole = {name: broadcast(x, (self.batch, *x.shape[1:])) for name, x in tensors.items()}
        heads = {name: by_head(x, self.batch, self.heads) for name, x in whole.items()}
        given = {name: stage_of(x) for name, x in heads.items()} if self.is_triton else operands_of(**heads)
        blocks = permute(self.blocks, (0, 1, 3, 2)) if is_transposed else self.blocks
        given["blocks"] = stage_of(by_head(blocks, self.batch, self.heads))
        row_block, key_block = self.block_mask[-3:-1][:: -1 if is_transposed else 1]
        sizes = batches, rows, tensors["value"].shape[3], given, keys, tensors["key"].shape[3]
        problem = FlexAttention(*sizes, False, number(1, torch.float32), row_block, key_block, normalizes)
        problem.second_features = tensors["second_key"].shape[3] if "second_key" in tensors else 0
        problem.dtype = self.query.dtype if self.is_triton else torch.float32
        problem.score_mod = Stage(axes, at, select(is_seen, weight, -math.inf if normalizes else 0))
        return result_of(problem)

    def applied(self, function: GraphModule, given: Sequence[Scalar], captures: Sequence[Any]) -> Scalar:
        return _applied(self.evaluator, function, given, captures, self.made)

    def shaped_like(self, result: Buffer, like: Tensor) -> Tensor:
        """Heads and batches that share a key add up their gradients."""
        batch, heads, *matrix = like.shape
        parts = reshape(result.read(), (self.batch, heads, self.heads // heads, *matrix))
        shared = [dim for dim, is_shared in ((0, batch != self.batch), (2, heads != self.heads)) if is_shared]
        return reshape(reduce("add", parts, shared) if shared else parts, like.shape)


def _forward(evaluator: Evaluator, operands: Sequence[Any], used: Collection[int], made: Container[Buffer]) -> Any:
    """The result is attention's, and its logsumexp in base 2."""
    query, key, value, score_mod, block_mask, scale, _, *captures = operands
    if 2 in used:
        raise Unsupported("its largest scores are asked for")
    call = _Call(evaluator, made, query, key, value, score_mod, block_mask, scale, *captures)
    result = call.product(lambda score: score.modified, normalizes=True, query=query, key=key, value=value)
    logsumexp = side_result(result, query.shape[:3]).read()
    in_base_2 = elementwise(lambda each: each * number(1 / _LN_2, torch.float32), logsumexp)
    return [reshape(result.read(), (*query.shape[:3], value.shape[3])), in_base_2]


def _backward(evaluator: Evaluator, operands: Sequence[Any], used: Collection[int], made: Container[Buffer]) -> Any:
    """Each gradient computes the weights again, so that no program writes to another's rows."""
    query, key, value, out, logsumexp, gradient, of_logsumexp, score_mod, joint, block_mask, scale, _, *captures = (
        operands
    )
    of_score, *of_others = joint.graph.output_node().args[0]
    if evaluator.target.language != "triton" or 3 in used or any(of_others):
        raise Unsupported("a tensor that its score_mod captures requires gradients")
    call = _Call(evaluator, made, query, key, value, score_mod, block_mask, scale, *captures)
    gradient = gradient or filled(out.shape, 0, out.dtype)
    products = elementwise(operator.mul, *(converted(each, torch.float32) for each in (out, gradient)))
    offsets = reshape(reduce("add", products, [3]), out.shape[:3])
    if of_logsumexp:
        offsets = elementwise(lambda total, extra: total - extra * (1 / _LN_2), offsets, of_logsumexp)
    offsets = keep(offsets)

    def weight(score: _Score) -> Scalar:
        total = logsumexp.at(score.place[:3])
        return select(apply("eq", total, -math.inf), 0, apply("exp", score.modified - total * _LN_2))

    def slope(score: _Score) -> Scalar:
        if of_score is None:
            return number(0, torch.float32)
        incoming = weight(score) * (score.second - offsets.at(score.place[:3]))
        outgoing = call.applied(joint, [*score.arguments, incoming], call.score_captures)
        return cast(outgoing, torch.float32) * number(scale, torch.float32)

    results = (
        call.product(slope, query=query, key=key, value=key, second_query=gradient, second_key=value),
        call.product(slope, True, query=key, key=query, value=query, second_query=value, second_key=gradient),
        call.product(weight, True, query=key, key=query, value=gradient),
    )
    return list(map(call.shaped_like, results, (query, key, value)))


FLEX_OPERATORS = {"flex_attention": _forward, "flex_attention_backward": _backward}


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
    result = function.graph.output_node().all_input_nodes[0]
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
