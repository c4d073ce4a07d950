"""`torchkiln doctor`"""

import textwrap

import typer

from torchkiln.torch_ext.diagnosis import Verdict, diagnose

_COLOURS = {Verdict.OK: "green", Verdict.WARNING: "yellow", Verdict.FAILED: "red"}
_MARGIN = " " * 22


def doctor() -> None:
    """Check that kernels can be built and run here, and say what to fix if not."""
    failed = False
    for topic, verdict, detail, advice in diagnose():
        text = textwrap.indent(f"{detail}\n{advice}", _MARGIN).strip()
        typer.echo(f"{typer.style(verdict.value.ljust(9), fg=_COLOURS[verdict])}{topic:13}{text}")
        failed |= verdict is Verdict.FAILED
    typer.echo("\nKernels cannot be built until the failures above are fixed." if failed else "\nReady to compile.")
    raise typer.Exit(1 if failed else 0)
