"""A report as one HTML page. Whatever came from the user's program passes through the template's escaping."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from ..probes.wording import counted, short_line, short_operators
from ..weights.summary import WeightSummary
from .drawing import BOX_HEIGHT, BOX_WIDTH, Drawing, Owner, draw
from .summary import Fallback, GraphSummary, KernelSummary, Launches, as_patterns, by_format, by_time
from .text import NO_GRAPH, arena_size, breaks_headline, duration, savings, uncaptured_headline

_GOLDEN_ANGLE = 137.5
_MODULES_SHOWN = 3
_FIRST_HUE, _HUES = 60, 270  # Reds and oranges are left to ATen.


@dataclass(frozen=True)
class _Card:
    id: str
    launches: Launches
    hue: int | None
    lines: list[str]

    @property
    def title(self) -> str:
        """The modules that it is a part of, or else its operators."""
        work, modules = self.launches.first, self.launches.modules
        shown = modules[:_MODULES_SHOWN] + [f"{len(modules) - _MODULES_SHOWN} more"] * (len(modules) > _MODULES_SHOWN)
        return ", ".join(shown) or short_operators([work.operator] if isinstance(work, Fallback) else work.operators)


@dataclass(frozen=True)
class _Section:
    id: str
    graph: GraphSummary
    kernels: list[_Card]
    fallbacks: list[_Card]
    before: Drawing
    after: Drawing


def render_page(graphs: Sequence[GraphSummary], breaks: Sequence[str], uncaptured: Sequence[WeightSummary]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "duration": lambda seconds: duration(seconds).replace("us", "µs"),
        "by_format": by_format,
        "counted": counted,
        "short_line": short_line,
        "short_operators": short_operators,
        "arena_size": arena_size,
    }
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        sections=[_section(f"g{number}", graph) for number, graph in enumerate(graphs, 1)],
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        box_width=BOX_WIDTH,
        box_height=BOX_HEIGHT,
        no_graph=NO_GRAPH,
        breaks=breaks,
        breaks_headline=breaks_headline(breaks),
        uncaptured=as_patterns(each.name for each in uncaptured),
        uncaptured_headline=uncaptured_headline(uncaptured),
        savings=savings,
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _section(name: str, graph: GraphSummary) -> _Section:
    kernels = [_kernel_card(name, rank, each) for rank, each in enumerate(by_time(graph.kernels, graph))]
    fallbacks = [_fallback_card(name, rank, each) for rank, each in enumerate(by_time(graph.fallbacks, graph))]
    launches = {
        id(work): (card, number) for card in (*kernels, *fallbacks) for number, work in enumerate(card.launches.all, 1)
    }
    owners: dict[str, Owner] = {}
    in_order: list[KernelSummary | Fallback] = [*graph.kernels, *graph.fallbacks]
    for work in in_order:  # A node that several kernels compute goes to the first.
        card, number = launches[id(work)]
        took = "" if work.seconds is None else f", {duration(work.seconds).replace('us', 'µs')}"
        owner = Owner(card.id, f"{number} of {len(card.launches.all)}{took}", card.hue)
        for node in work.nodes if isinstance(work, KernelSummary) else [work.node]:
            owners.setdefault(node, owner)
    before, after = draw(graph.before, graph.after, {}), draw(graph.after, graph.before, owners)
    return _Section(name, graph, kernels, fallbacks, before, after)


def _kernel_card(section: str, rank: int, launches: Launches[KernelSummary]) -> _Card:
    lines = dict.fromkeys(line for kernel in launches.all for line in kernel.lines)
    hue = _FIRST_HUE + round((_HUES / 2 + rank * _GOLDEN_ANGLE * _HUES / 360) % _HUES)
    return _Card(f"{section}-k{rank}", launches, hue, list(lines))


def _fallback_card(section: str, rank: int, launches: Launches[Fallback]) -> _Card:
    line = launches.first.line
    return _Card(f"{section}-f{rank}", launches, None, [line] if line else [])
