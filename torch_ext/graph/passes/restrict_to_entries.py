"""Computes only at a sparse matrix's entries what is needed only there, or is zero everywhere else."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...sparsity.operators import kiln
from ...sparsity.rules import RULES as SPARSE_RULES
from ...torch_compat import hint_of
from ..algebra.cost import Cost, cost_of, elements, stored_bytes
from ..algebra.evaluation import Evaluator
from ..algebra.lifting import ADDED_PRODUCTS, LIFTS, PRODUCTS, Lifter
from ..algebra.plans import Planner
from ..algebra.terms import Factor, TooLarge, elementary, fresh_dim, normalize
from ..algebra.transposes import spare_transposes
from ..editor import Editor, Formula, Rule, rule
from ..fill_values import FillValues, as_sparse, is_elementwise_matrix, transposed_source
from ..nodes import argument, calls_any, first_input, is_view, source_line
from ..tracing import Read, emit_traced, laid_out_like
from ..values import is_plain, known_equal, value_of
from ..views import ALIASES

aten = torch.ops.aten
_SAMPLE = kiln.sample.default
# A dense product is so much faster for each element that it wins on a matrix this full, if that is small.
_FULLEST, _SMALL_BYTES = 0.3, 64 << 20


def restrict_to_entries(editor: Editor) -> None:
    if not calls_any(editor.graph, _SAMPLE, kiln.densify.default):
        return
    fill_values = FillValues()
    samples: dict[tuple[Any, ...], Node] = {}

    @rule(when=is_elementwise_matrix)
    def keep_zeros(editor: Editor, node: Node) -> Node | None:
        if not (found := fill_values.of(node)) or found.value != 0:
            return None
        stored = _elementwise_at(editor, node, *found.coordinates)
        shape = editor.size_arguments(value_of(node).shape[:: -1 if found.is_transposed else 1])
        if stored is None or shape is None or node.target is aten.clone.default:
            return None
        dense = editor.emit(kiln.densify.default, stored, list(found.pattern), shape)
        return editor.emit(aten.t.default, dense) if found.is_transposed else dense

    @rule(*SPARSE_RULES, when=lambda node: not is_view(node))
    def use_entries(editor: Editor, node: Node) -> Node | None:
        operands = node.args[-2:] if node.target in ADDED_PRODUCTS else node.args
        sparse = [
            each for each in operands if isinstance(each, Node) and (found := fill_values.of(each)) and not found.value
        ]
        if not sparse:
            return None

        def compute(read: Read) -> torch.Tensor:
            def operand(source: Node) -> Any:
                found = fill_values.of(source)
                return as_sparse(read, source, found) if found and source is sparse[0] else read(source)

            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
            target: Any = node.target
            if (result := SPARSE_RULES[target](*args, **kwargs)) is NotImplemented:
                raise NotImplementedError
            return laid_out_like(result, list(range(result.dim())))

        return emit_traced(editor, compute)

    @rule(_SAMPLE)
    def share_sample(editor: Editor, node: Node) -> Node | None:
        """Without this, a value with two readers would double at each step of the way back."""
        known = samples.get(node.args)
        return known if known is not None and known.users and known < node else None

    def remembering(each: Rule) -> Rule:
        def function(editor: Editor, node: Node) -> Node | None:
            if (result := each.function(editor, node)) is not None:
                samples[node.args] = result
            return result

        return replace(each, function=function)

    pushes = [sample_transpose, sample_sparse, sample_elementwise, sample_one_of_two, sample_product]
    editor.apply([keep_zeros, use_entries, share_sample, *map(remembering, pushes)])
    spare_transposes(editor)


def _operands(node: Node) -> tuple[Node, Node, Node]:
    source, rows, columns = node.args
    assert isinstance(source, Node) and isinstance(rows, Node) and isinstance(columns, Node)
    return source, rows, columns


def _is_broadcast(source: Node) -> bool:
    return any(known_equal(size, 1) for size in value_of(source).shape)


@rule(_SAMPLE)
def sample_transpose(editor: Editor, node: Node) -> Node | None:
    source, rows, columns = _operands(node)
    if source.target in (*ALIASES, aten.clone.default):
        return editor.emit(_SAMPLE, first_input(source), rows, columns)
    return (inner := transposed_source(source)) and editor.emit(_SAMPLE, inner, columns, rows)


@rule(_SAMPLE)
def sample_sparse(editor: Editor, node: Node) -> Node | None:
    source, rows, columns = _operands(node)
    if source.target is not kiln.densify.default or _is_broadcast(source):
        return None
    own = argument(source, "pattern")[:2]
    if list(own) == [rows, columns]:
        return editor.emit(aten.clone.default, first_input(source))
    return editor.emit(kiln.look_up.default, first_input(source), *own, rows, columns)


@rule(_SAMPLE)
def sample_elementwise(editor: Editor, node: Node) -> Node | None:
    source, rows, columns = _operands(node)
    if not is_elementwise_matrix(source) or _is_broadcast(source):
        return None
    return _elementwise_at(editor, source, rows, columns)


@rule(_SAMPLE)
def sample_one_of_two(editor: Editor, node: Node) -> Node | None:
    """`logsigmoid` is elementwise too, but has a second result for its gradient."""
    source, rows, columns = _operands(node)
    if source.target is not operator.getitem or first_input(source).target is not aten.log_sigmoid_forward.default:
        return None
    if _is_broadcast(source) or not (both := _elementwise_at(editor, first_input(source), rows, columns)):
        return None
    return editor.emit(operator.getitem, both, source.args[1])


def _elementwise_at(editor: Editor, node: Node, rows: Node, columns: Node) -> Node | None:
    tensors = [source for source in node.all_input_nodes if is_plain(source) and value_of(source).dim()]
    sampled = {}
    for source in tensors:
        matrix = source if value_of(source).dim() == 2 else editor.emit(aten.unsqueeze.default, source, 0)
        sampled[source] = editor.emit(_SAMPLE, matrix, rows, columns)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: sampled.get(source, source))
    return editor.emit(node.target, *args, **{key: each for key, each in kwargs.items() if key != "memory_format"})


@rule(_SAMPLE)
def sample_product(editor: Editor, node: Node) -> Node | None:
    """Lifting sees through the views that `einsum`, `linear` and batches of one put around a product."""
    source, rows, columns = _operands(node)
    chain = [source]
    while chain[-1].target in LIFTS and (is_view(chain[-1]) or chain[-1].target is aten.clone.default):
        chain.append(first_input(chain[-1]))
    if (product := chain[-1]).target not in PRODUCTS | ADDED_PRODUCTS or _is_broadcast(source):
        return None
    if elements(node) > _FULLEST * elements(source) and stored_bytes(source) <= _SMALL_BYTES:
        return None
    dims = tuple(map(fresh_dim, value_of(source).shape))
    try:
        terms = normalize(Lifter(chain, None).root(source, dims))
    except TooLarge:
        return None
    sides = [list(elementary(dim.indices)) for dim in dims]
    value = value_of(source)

    def side_of(factor: Factor) -> list[int]:
        return [side for side in (0, 1) if not set(sides[side]).isdisjoint(factor.indices)]

    main, *biases = terms
    if sorted(map(side_of, main.factors)) != [[0], [1]] or main.scale.times or any(len(x.factors) != 1 for x in biases):
        return None
    pair = sorted(main.factors, key=side_of)
    if any(set(factor.indices) != {*side, *main.summed} for factor, side in zip(pair, sides)):
        return None

    def compute(read: Read) -> torch.Tensor:
        def named(factor: Factor) -> Any:
            return Evaluator(read, value.dtype, value.device).value(Planner(value.itemsize).leaf(factor))

        left, right = (named(factor).grouped(side, main.summed).contiguous() for factor, side in zip(pair, sides))
        result = kiln.sampled_product(left, right, read(rows), read(columns))
        result = result if main.scale.number == 1 else result * main.scale.number
        for term in biases:
            used = [sides[side] if side in side_of(term.factors[0]) else [] for side in (0, 1)]
            if set(term.factors[0].indices) != {*used[0], *used[1]}:
                raise NotImplementedError
            bias = kiln.sample(named(term.factors[0]).grouped(*used), read(rows), read(columns))
            result = result.add(bias, alpha=term.scale.number)
        return result

    if not value.is_floating_point() or (result := emit_traced(editor, compute)) is None:
        return None
    products = elements(node) * max(1, hint_of(value_of(argument(product, "mat1") or first_input(product)).shape[-1]))
    before, after = cost_of([product]), Cost(products, 0, 2 * products * value.itemsize + 3 * stored_bytes(node))
    formula = f"{product.name}[i,j] = sum[k]({pair[0].node.name} * {pair[1].node.name})"
    texts = [(formula, f"{formula}, only at {elements(node):,} entries (i,j)")]
    editor.formulas.append(
        Formula(texts, (before.flops, after.flops), (before.bytes, after.bytes), source_line(product))
    )
    return result
