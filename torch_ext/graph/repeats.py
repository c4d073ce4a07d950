"""Finds a run of equal blocks, such as a model's layers, and makes the same graph with only a few of them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..fakes import UnknownFacts, facts_of
from .layers import tactic_of

KEPT = 4  # The first and the last block may fuse with their neighbours. The two between them show what repeats.
_FEWEST_BLOCKS, _FEWEST_NODES = 8, 4
_PERIODS_TRIED = 3


@dataclass(frozen=True)
class Repeats:
    module: GraphModule  # With the first `KEPT` blocks, and all of the inputs.
    left_out: int
    chains: list[list[str]]  # For each node of a block and each input of its own: its names in block after block.
    output_shifts: list[int]  # By how many blocks each real output follows the one that stands for it.

    @property
    def copies(self) -> dict[str, int]:
        """How many each node of the kept blocks stands for."""
        return {name: 1 + self.left_out * (block == 1) for chain in self.chains for block, name in enumerate(chain)}


def find_repeats(module: GraphModule, weights: Collection[int]) -> Repeats | None:
    """`weights` are positions among the inputs."""
    inputs = module.graph.find_nodes(op="placeholder")
    finder = _Finder(module, {inputs[position] for position in weights})
    runs = (finder.longest_run(period) for period in finder.likely_periods())
    return next(filter(None, (finder.shorten(*run) for run in runs)), None)


class _Finder:
    def __init__(self, module: GraphModule, weights: Collection[Node]) -> None:
        self.module, self.calls = module, [node for node in module.graph.nodes if node.op == "call_function"]
        self.places = {node: place for place, node in enumerate(self.calls)}
        numbers: dict[Hashable, int] = {}
        self.kinds = {x: numbers.setdefault(_kind_of(x, x in weights), len(numbers)) for x in module.graph.nodes}

    def likely_periods(self) -> list[int]:
        """Distances at which one kind of call keeps coming back, by how much of the graph they would cover."""
        places: dict[int, list[int]] = defaultdict(list)
        for node, place in self.places.items():
            places[self.kinds[node]].append(place)
        covered: Counter[int] = Counter()
        for some in places.values():
            for period, count in Counter(b - a for a, b in itertools.pairwise(some)).items():
                if count + 1 >= _FEWEST_BLOCKS and period >= _FEWEST_NODES:
                    covered[period] = max(covered[period], period * count)
        # Two kinds of layer may take turns, and differ only in what they share.
        return [period * factor for period, _ in covered.most_common(_PERIODS_TRIED) for factor in (1, 2)]

    def operand_pairs(self, place: int, period: int) -> Iterator[tuple[Node, Node]]:
        return zip(_operands(self.calls[place]), _operands(self.calls[place + period]))

    def longest_run(self, period: int) -> tuple[int, int, int]:
        """Its start, its period and its blocks. They read shared values, their own inputs and the block before."""
        best, start = (0, period, 0), 0
        for place in range(len(self.calls) - period):
            is_alike = self.kinds[self.calls[place]] == self.kinds[self.calls[place + period]]
            for a, b in self.operand_pairs(place, period) if is_alike else ():
                if a is b:
                    start = max(start, self.places.get(a, -1) + 1)
                elif a in self.places:
                    is_alike &= self.places.get(b) == self.places[a] + period and place - self.places[a] <= period
                else:
                    is_alike &= self.kinds[a] == self.kinds[b]
            start = start if is_alike else place + 1
            best = max(best, (start, period, (place + 1 - start) // period + 1), key=lambda run: run[2])
        return best

    def own_inputs(self, start: int, period: int, blocks: int) -> list[list[Node]] | None:
        """As chains. None unless each belongs to one place in one chain, and only the run reads it."""
        end, following = start + period * blocks, dict[Node, Node]()
        for a, b in (pair for place in range(start, end - period) for pair in self.operand_pairs(place, period)):
            if a not in self.places and following.setdefault(a, b) is not b:
                return None
        following = {a: b for a, b in following.items() if a is not b}
        later = set(following.values())
        chains = [[first] for first in following if first not in later]
        for chain in chains:
            while chain[-1] in following and len(chain) <= blocks:
                chain.append(following[chain[-1]])
        members = [node for chain in chains for node in chain]
        readers = (user for node in members for user in node.users if user.op != "output")
        is_inside = all(start <= self.places.get(user, -1) < end for user in readers)
        is_whole = len(set(members)) == len(members) == len(later | following.keys())
        return chains if is_inside and is_whole else None

    def shorten(self, start: int, period: int, blocks: int) -> Repeats | None:
        if blocks < _FEWEST_BLOCKS or (inputs := self.own_inputs(start, period, blocks)) is None:
            return None
        end, left_out, output = start + period * blocks, blocks - KEPT, self.module.graph.output_node()
        early = self.calls[start : end - 2 * period]
        if any(self.places.get(user, -1) >= end for node in early for user in node.users):
            return None

        def shift_of(node: Node) -> int:
            """The last two blocks become the last two that are kept, and all but the first the second."""
            block = (self.places[node] - start) // period if start <= self.places.get(node, -1) < end else 0
            return left_out if block >= blocks - 2 else max(block - 1, 0)

        graph, copies = Graph(), dict[Node, Node]()

        def stand_in(node: Node) -> Node:
            return copies[self.calls[self.places[node] - shift_of(node) * period] if shift_of(node) else node]

        for node in self.module.graph.nodes:
            if node is output or self.places.get(node, -1) >= end:
                copies[node] = graph.node_copy(node, stand_in)
            elif self.places.get(node, -1) < start + KEPT * period:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in copies:
                copies[node].name = node.name
        short = GraphModule(self.module, graph)
        short.meta.update(self.module.meta)
        chains = [*inputs, *(self.calls[place:end:period] for place in range(start, start + period))]
        shifts = [shift_of(each) if isinstance(each, Node) else 0 for each in output.args[0]]  # type: ignore[union-attr]
        return Repeats(short, left_out, [[node.name for node in chain] for chain in chains], shifts)


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _kind_of(node: Node, is_weight: bool) -> Hashable:
    """All that lowering learns from a node, but which nodes it reads."""
    try:
        if node.op != "call_function":
            return (node.op, is_weight, facts_of(node.meta["val"])) if "val" in node.meta else node
        literals = repr(map_arg((node.args, node.kwargs), lambda _: slice(None)))
        return node.target, literals, tactic_of(node), facts_of(node.meta.get("val"))
    except UnknownFacts:
        return node
