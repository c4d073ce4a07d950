"""Text for a terminal, in which nothing that a user wrote is read as an escape sequence."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import typer


def visible(text: str) -> str:
    """With control characters other than line feeds spelt out."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"Error: {visible(message)}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def errors_as_messages(*kinds: type[Exception]) -> Iterator[None]:
    """These kinds, and the system's errors, end the command without a traceback."""
    kinds += (OSError,)
    try:
        yield
    except kinds as error:
        fail(str(error))
