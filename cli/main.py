"""The top of the command tree."""

from importlib import metadata
from typing import Annotated

import typer

from . import archive, cache, chat, doctor, explain, serve, serve_tune, status, studies

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(cache.app, name="cache")
app.add_typer(studies.app, name="studies")
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(serve_tune.serve_tune)
app.command()(status.status)
app.command()(status.drain)
app.command()(archive.archive)
app.command()(doctor.doctor)
app.command(context_settings=explain.SETTINGS)(explain.explain)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"torchkiln {metadata.version('torchkiln')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Tools for the torchkiln compiler, tuner and server."""
