"""The README's chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

INK, GREY, ORANGE = "#24292f", "#6e7781", "#f0814f"


@dataclass(frozen=True)
class Headline:
    """Our speed over a peer's."""

    task: str
    peer: str
    processor: str
    mean: float  # Geometric, over the workloads.
    worst: float


def draw(headlines: Sequence[Headline]) -> Figure:
    figure = Figure(figsize=(9, 0.9 + 0.27 * len(headlines)))
    axes = figure.add_axes((0.245, 0.1, 0.37, 0.79))
    rows = range(len(headlines))
    bars = axes.barh(rows, [each.mean for each in headlines], height=0.7, color=ORANGE, label="geometric mean")
    axes.bar_label(bars, fmt="{:.2f}x", padding=4, color=INK, fontweight="bold")
    axes.plot([each.worst for each in headlines], rows, "o", color=INK, markersize=4, label="worst workload")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="the peer")

    for row, each in enumerate(headlines):
        peer = f"{each.peer} ({each.processor})"
        axes.text(1.01, row, peer, transform=axes.get_yaxis_transform(), va="center", color=GREY)
    axes.set_yticks(rows, [each.task for each in headlines], color=INK)
    axes.set_ylim(len(headlines) - 0.5, -0.5)
    axes.set_xlim(0, 1.2 * max(each.mean for each in headlines))
    axes.locator_params(axis="x", integer=True)
    axes.xaxis.set_major_formatter("{x:.0f}x")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.text(0.012, 0.935, "Speed over each peer, on two cores or a GPU", color=INK, fontsize=11, fontweight="bold")
    figure.legend(loc="upper right", ncols=3, frameon=False)
    return figure


def write(headlines: Sequence[Headline], svg: Path) -> None:
    # With a fixed salt and no metadata, the same figures give the same file.
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "torchkiln"}):
        draw(headlines).savefig(svg, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
