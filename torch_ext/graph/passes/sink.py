"""Reorder views and elementwise work so that the work is small, transposes meet, and values are short-lived."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch.fx import Node

from ..editor import Editor, checkpoint_of, rule
from ..literals import FILLS, FLOATS, RANGES
from ..nodes import argument, family_of, first_input, is_elementwise, is_pure, is_view, written_by
from ..values import all_equal, has_plain_operands, is_plain, known_equal, value_of
from ..views import PERMUTES, dim_of, permutation_of

aten = torch.ops.aten

# On integers these raise for some elements, so every element must still be computed.
_MAY_RAISE = frozenset({aten.div, aten.floor_divide, aten.fmod, aten.remainder})
# The first argument of these sets the shape or the dtype, whatever the others are.
_ONE_SIDED = frozenset({aten.masked_fill, aten.fill})


def _reads_any(targets: Collection[object]) -> Callable[[Node], bool]:
    return lambda node: is_elementwise(node) and any(source.target in targets for source in node.all_input_nodes)


def _operands(node: Node) -> list[Node]:
    """The tensors that an elementwise node reads, or none if views may not move past it."""
    if not is_elementwise(node) or node.target is aten.clone.default or node.kwargs.get("memory_format"):
        return []
    if not has_plain_operands(node):
        return []
    return [source for source in node.all_input_nodes if is_plain(source)]


def _promotes_alike(node: Node, replacements: Mapping[Node, int]) -> bool:
    """Whether operands may take these ranks. Those of rank 0 have less say in the dtype than the others."""
    if all((rank == 0) == (value_of(x).ndim == 0) for x, rank in replacements.items()):
        return True
    operands = _operands(node)[node.target is aten.where.self :]
    return len({value_of(x).dtype for x in operands}) <= 1


def _behind_permutes(node: Node) -> tuple[Node, list[int]]:
    """The source of a chain of permutes, and their product. Sinking them one by one would take quadratic time."""
    order = list(range(value_of(node).ndim))
    while node.target in PERMUTES:
        inner = permutation_of(node)
        node, order = first_input(node), [inner[dim] for dim in order]
    return node, order


@rule(when=_reads_any({aten.expand.default}))
def sink_expand(editor: Editor, node: Node) -> Node | None:
    """f(expand(x)) is expand(f(x))."""
    sources = {x: first_input(x) for x in _operands(node) if x.target is aten.expand.default}
    if not sources or family_of(node) in _ONE_SIDED:
        return None
    if not _promotes_alike(node, {x: value_of(source).ndim for x, source in sources.items()}):
        return None
    if any(known_equal(size, 0) for size in value_of(node).shape):
        return None
    return editor.broadcast(editor.emit_again(node, sources), node)


@rule(when=_reads_any(PERMUTES))
def sink_permute(editor: Editor, node: Node) -> Node | None:
    """f(permute(x), permute(y)) is permute(f(x, y))."""
    operands = [x for x in _operands(node) if value_of(x).ndim]
    if not operands or not all(x.target in PERMUTES and len(x.users) == 1 for x in operands):
        return None
    sources, orders = zip(*map(_behind_permutes, operands))
    if any(order != orders[0] for order in orders):
        return None
    result = editor.emit_again(node, dict(zip(operands, sources)))
    return result if orders[0] == sorted(orders[0]) else editor.emit(aten.permute.default, result, orders[0])


@rule(aten.slice.Tensor, aten.select.int)
def hoist_slice(editor: Editor, node: Node) -> Node | None:
    """f(x)[i] is f(x[i]), and less work if nothing else reads f(x)."""
    producer = first_input(node)
    operands = _operands(producer) if len(producer.users) == 1 else []
    whole = value_of(producer)
    if not operands or all_equal(whole.shape, value_of(node).shape):
        return None
    if family_of(producer) in _MAY_RAISE and whole.dtype not in FLOATS:
        return None
    selects, from_back = node.target is aten.select.int, dim_of(node) - whole.ndim
    cut = [x for x in operands if value_of(x).ndim >= -from_back]
    if not _promotes_alike(producer, {x: value_of(x).ndim - selects for x in cut}):
        return None
    bounds = [argument(node, name) for name in (("index",) if selects else ("start", "end", "step"))]
    pieces = {}
    for x in cut:
        size, dim = value_of(x).shape[from_back], value_of(x).ndim + from_back
        if known_equal(size, whole.shape[from_back]):
            pieces[x] = editor.emit(node.target, x, dim, *bounds)
        elif not known_equal(size, 1):
            return None
        elif selects:
            pieces[x] = editor.emit(aten.select.int, x, dim, 0)
    return editor.emit_again(producer, pieces)


def _is_cheap(node: Node) -> bool:
    """Views and fills can wait for their reader at no cost: they keep nothing alive that it would not."""
    if not is_pure(node):
        return False
    is_factory = node.target in FILLS or node.target in RANGES
    return is_view(node) or (is_factory and not any(map(is_plain, node.all_input_nodes)))


def _take_needed(node: Node, waiting: dict[Node, tuple[int, int]]) -> dict[Node, tuple[int, int]]:
    """Remove from `waiting` what `node` reads, directly or not."""
    needed, pending = {}, [node]
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in waiting:
                needed[source] = waiting.pop(source)
                pending.append(source)
    return needed


def _delay_cheap_nodes(editor: Editor) -> None:
    """Move views and fills to just before their first reader, but never past a write or into another region."""
    waiting: dict[Node, tuple[int, int]] = {}  # Each with its place, and how many other nodes came before it.
    passed, region = 0, None
    for place, node in enumerate(list(editor.graph.nodes)):
        previous, region = region, (node.meta.get("partitioner_tag"), checkpoint_of(node))
        if node.op == "output" or region != previous or written_by(node):
            due, waiting = waiting, {}
        else:
            due = {} if _is_cheap(node) else _take_needed(node, waiting)
        if moved := sum(then < passed for _, then in due.values()):
            editor.rewrites["delay_cheap_node"] += moved
            for source in sorted(due, key=due.__getitem__):
                node.prepend(source)
        if _is_cheap(node):
            waiting[node] = place, passed
        else:
            passed += 1


RULES = (sink_expand, sink_permute, hoist_slice)


def sink(editor: Editor) -> None:
    editor.apply(RULES)
    _delay_cheap_nodes(editor)
