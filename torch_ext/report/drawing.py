"""The boxes and curves of a drawn graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..probes.wording import short_operator
from .layout import place
from .nodes import NodeSummary

BOX_WIDTH, BOX_HEIGHT = 136, 34
_COLUMN, _ROW, _MARGIN = 148, 54, 36
_LABEL_LENGTH, _TYPE_LENGTH = 18, 22
_FAR = 12  # Rows. Longer edges would bury the drawing, so they are faint until selected.


class Owner(NamedTuple):
    """The launch or fallback that computes a node."""

    card: str  # The id of its entry on the page.
    launch: str
    hue: int | None  # None for ATen.


@dataclass(frozen=True)
class Box:
    node: NodeSummary
    x: int
    y: int
    label: str
    type: str
    owner: Owner | None
    is_changed: bool  # The other drawing has no node of this name.


@dataclass(frozen=True)
class Edge:
    source: str
    user: str
    path: str
    hue: int | None  # Set inside a kernel.
    is_far: bool


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    edges: list[Edge]
    width: int
    height: int


def draw(nodes: Sequence[NodeSummary], others: Sequence[NodeSummary], owners: Mapping[str, Owner]) -> Drawing:
    places, names = place({node.name: node.operands for node in nodes}), {node.name for node in others}
    # An operator with several results is computed where they are.
    owned = {node.operands[0]: owners[node.name] for node in nodes if node.kind == "part" and node.name in owners}
    owned |= owners
    boxes = {}
    for node in nodes:
        column, row = places[node.name]
        x, y = round(_MARGIN + column * _COLUMN), _MARGIN // 2 + row * _ROW
        label = _clipped(short_operator(node.operator).lstrip("_"), _LABEL_LENGTH)
        kind = _clipped(node.type.replace("float", "f").replace("int", "i").replace(", ", ","), _TYPE_LENGTH)
        owner = None if node.kind == "input" else owned.get(node.name)
        boxes[node.name] = Box(node, x, y, label, kind, owner, node.name not in names)
    edges = [_edge(boxes[source], box) for box in boxes.values() for source in box.node.operands]
    width = max((box.x for box in boxes.values()), default=0) + BOX_WIDTH + _MARGIN
    height = max((box.y for box in boxes.values()), default=0) + BOX_HEIGHT + _MARGIN
    return Drawing(list(boxes.values()), edges, width, height)


def _edge(source: Box, user: Box) -> Edge:
    x1, y1, x2, y2 = source.x + BOX_WIDTH // 2, source.y + BOX_HEIGHT, user.x + BOX_WIDTH // 2, user.y
    rows = (user.y - source.y) // _ROW
    # An edge that skips rows swings out, or it would hide behind the nodes in between.
    swing = 0 if rows == 1 or abs(x1 - x2) > _COLUMN else (BOX_WIDTH if x1 >= x2 else -BOX_WIDTH)
    lead = min((y2 - y1) // 2, _ROW)
    path = f"M{x1} {y1}C{x1 + swing} {y1 + lead} {x2 + swing} {y2 - lead} {x2} {y2}"
    hue = user.owner.hue if user.owner and user.owner == source.owner else None
    return Edge(source.node.name, user.node.name, path, hue, rows > _FAR)


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
