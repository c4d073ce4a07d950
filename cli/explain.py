"""`torchkiln explain`"""

import contextlib
import inspect
import os
import runpy
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from .messages import fail

if TYPE_CHECKING:
    from torchkiln.torch_ext import Report

SETTINGS = {"allow_interspersed_args": False}  # As with `python`, what follows the script is the script's.
_FACTORY_RESULT = "(model, args) or (model, args, kwargs)"


def explain(
    target: Annotated[str, typer.Argument(metavar="SCRIPT|FILE:FUNCTION", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the report as a page.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare every kernel and pass with eager.")] = False,
    disable: Annotated[list[str] | None, typer.Option(metavar="PASS", help="Leave a pass out. Repeatable.")] = None,
) -> None:
    """Show what the compiler does with a model: its passes, kernels, fallbacks and their times.

    SCRIPT is run, and every graph that it compiles with backend="kiln" is reported.

    FILE:FUNCTION names a function that returns (model, args) or (model, args, kwargs).

    Options go before the script or function.
    """
    path, function = _split(target)
    if function and arguments:
        _misused(f"a function takes no arguments, but got {' '.join(arguments)}. Options go before {target}.")
    if html and (html.is_dir() or not html.parent.is_dir()):
        _misused(f"cannot write {html}: {'it is a folder' if html.is_dir() else f'there is no folder {html.parent}'}.")
    page = html and html.absolute()  # The script may change directory.

    # Imported late, so that the other commands start without torch.
    from torchkiln.torch_ext import CheckError, recording

    options: dict[str, Any] = {"check": True} if check else {}
    if disable:
        options["disable"] = [name for names in disable for name in names.split(",")]
    with contextlib.ExitStack() as stack:
        try:
            report = stack.enter_context(recording(options))
        except ValueError as error:
            _misused(str(error))
        stack.enter_context(_as_program(path, arguments or []))
        try:
            if function:
                report = _explain_factory(path, function, options)
            else:
                _run_script(path)
        except CheckError as error:
            typer.echo(f"Check failed. {error}", err=True)
            raise typer.Exit(1) from error
        finally:  # What was compiled before a script failed is still worth seeing.
            stack.close()  # Completes the report.
            if report.graphs:
                _show(report, page)
    if not report.graphs:
        hint = ' The script must call torch.compile(..., backend="kiln") and run the result.'
        fail(f"{report}{'' if function or report.breaks else hint}")
    if check:
        typer.echo("\nCheck passed: no kernel or pass differed from eager.")


def _split(target: str) -> tuple[Path, str | None]:
    file, colon, function = target.rpartition(":")
    is_function = colon and function.isidentifier() and not os.path.isfile(target)
    path = Path(file if is_function else target)
    if not path.is_file():
        _misused(f"there is no file {path}.")
    return path, function if is_function else None


@contextlib.contextmanager
def _as_program(path: Path, arguments: list[str]) -> Iterator[None]:
    argv, search_path = sys.argv, sys.path
    sys.argv, sys.path = [str(path), *arguments], [str(path.resolve().parent), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path = argv, search_path


def _run_script(path: Path) -> None:
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


def _explain_factory(path: Path, function: str, options: Mapping[str, Any]) -> "Report":
    from torchkiln import torch_ext

    # A real module, since Dynamo looks a function's globals up by the name of its module.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "kiln_explained"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not callable(factory := getattr(module, function, None)):
        _misused(f"{path} has no function {function}.")
    try:
        inspect.signature(factory).bind()
    except TypeError:
        _misused(f"{function} must take no arguments, and return {_FACTORY_RESULT}.")
    args: Any
    kwargs: Mapping[str, Any]
    match factory():
        case (model, args) if callable(model):
            kwargs = {}
        case (model, args, Mapping() as kwargs) if callable(model):
            pass
        case other:
            _misused(f"{function}() must return {_FACTORY_RESULT}, but returned a {type(other).__name__}.")
    if isinstance(args, Mapping):
        kwargs = {**args, **kwargs}
        args = ()
    return torch_ext.explain(
        model, *(args if isinstance(args, tuple | list) else [args]), kwargs=kwargs, options=options
    )


def _show(report: "Report", page: Path | None) -> None:
    if page:  # First, since a reader such as `head` may close the output early.
        try:
            report.save(page)
        except OSError as error:
            fail(f"cannot write {page}: {error.strerror}.")
    typer.echo(f"{report}\n\nSaved {page}" if page else report)


def _misused(message: str) -> NoReturn:
    fail(message, status=2)
