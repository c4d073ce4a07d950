"""Tables for a terminal. Nothing that a user wrote is read as markup or as an escape sequence."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .messages import visible

_UNWRAPPED = 100_000  # Columns, for a pipe or a file.


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Text:
        return Text(visible(f"{value:.6g}" if isinstance(value, float) else str(value)))

    table = Table(*(Column(cell(name), overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(cell, row))
    Console(width=None if Console().is_terminal else _UNWRAPPED).print(table)
