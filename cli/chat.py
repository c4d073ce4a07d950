"""`torchkiln chat`"""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from .messages import errors_as_messages, fail, visible

if TYPE_CHECKING:
    from torchkiln.torch_ext import Engine


def chat(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a saved engine.")],
    quantize: Annotated[str | None, typer.Option(help="The weights' format, such as int8 or int4.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 1024,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python.")
    ] = False,
) -> None:
    """Talk to a language model. Ctrl-C ends an answer, /clear forgets the conversation, and Ctrl-D leaves."""
    with errors_as_messages(ValueError, RuntimeError, ImportError), _progress():
        engine = _open(model, quantize, trust_remote_code)
    if not engine.has_chat_template:
        typer.echo("This model has no chat template, so each line is a prompt of its own.", err=True)
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    for line in _lines():
        if line == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _answer(engine, asked if engine.has_chat_template else line, max_new_tokens, temperature)
        except (ValueError, RuntimeError) as error:
            advice = " /clear starts a new conversation." * (messages != opening)
            typer.echo(f"Error: {visible(str(error))}{advice}", err=True)
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _open(model: str, quantize: str | None, trust_remote_code: bool) -> "Engine":
    from torchkiln.torch_ext import Engine

    if not (path := Path(model).expanduser()).is_file():
        return Engine.from_pretrained(model, {"quantize": quantize}, trust_remote_code=trust_remote_code)
    if quantize:
        fail("A saved engine has its format already, so it takes no --quantize.")
    return Engine.load(path)


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    """Each stage that the engine logs: beside a clock on a terminal, and elsewhere as a line."""
    logger, console = logging.getLogger("torchkiln.engine"), Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Starting")

        def show(record: logging.LogRecord) -> bool:
            progress.update(task, description=(stage := visible(record.getMessage())))
            if not console.is_terminal:
                typer.echo(stage, err=True)
            return False

        logger.setLevel(logging.INFO)
        logger.addFilter(show)
        try:
            yield
        finally:
            logger.removeFilter(show)


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        import readline  # noqa: F401  It gives `input` editing and a history.
    while True:
        try:
            line = input("> " * is_terminal).strip()
        except EOFError:
            return
        if line:
            yield line


def _answer(engine: "Engine", prompt: Any, max_new_tokens: int, temperature: float) -> str:
    pieces, started, first = list[str](), time.perf_counter(), None
    with engine.stream(prompt, max_new_tokens, temperature) as stream, contextlib.suppress(KeyboardInterrupt):
        for piece in stream:
            first = first or time.perf_counter()
            pieces.append(piece)
            typer.echo("\t".join(map(visible, piece.split("\t"))), nl=False)
    typer.echo()
    facts = [f"{len(stream.ids)} tokens"]
    if first and len(stream.ids) > 1:
        facts += (
            f"{(len(stream.ids) - 1) / (time.perf_counter() - first):.1f} tokens/s",
            f"the first after {first - started:.2f} s",
        )
    facts += {"cancelled": ["interrupted"], "length": ["cut off at the limit"]}.get(stream.finish_reason or "", [])
    typer.secho(f"[{', '.join(facts)}]", err=True, dim=True)
    return "".join(pieces)
