"""Tables that print row by row, since each row may take minutes."""

from collections.abc import Iterator

Rows = Iterator[list[str | float]]  # The heading comes first.


def print_markdown(rows: Rows) -> None:
    for index, row in enumerate(rows):
        print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.4g}" for cell in row), "|", flush=True)
        if index == 0:
            print("|---|" + "--:|" * (len(row) - 1))
