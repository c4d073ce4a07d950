"""`torchkiln archive`"""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from torchkiln.serving.errors import ServingError

from .messages import errors_as_messages


def archive(
    model_name: Annotated[str, Option(help="The archive is named after it.")],
    handler: Annotated[str, Option(help="A handler's file, `file.py:function`, or a built-in handler.")],
    version: Annotated[str, Option("--version", "-v")] = "1.0",
    serialized_file: Annotated[Path | None, Option(help="A state dict, or a .pt, .pt2 or .onnx model.")] = None,
    model_file: Annotated[Path | None, Option(help="The model's class, for a state dict.")] = None,
    extra_files: Annotated[str, Option(help="Files, folders and patterns, between commas.")] = "",
    requirements_file: Annotated[Path | None, Option("--requirements-file", "-r")] = None,
    config_file: Annotated[Path | None, Option("--config-file", "-c", help="A model-config.yaml.")] = None,
    export_path: Annotated[Path, Option(help="The folder to write to.")] = Path(),
    archive_format: Literal["default", "zip-store", "tgz", "no-archive"] = "default",
    runtime: Literal["python", "python3"] = "python",
    force: Annotated[bool, Option("--force", "-f", help="Replace an archive of that name.")] = False,
) -> None:
    """Pack a model and its handler, as torch-model-archiver does."""
    from torchkiln.serving.archives.packing import Format, pack

    files = {
        "serializedFile": serialized_file,
        "modelFile": model_file,
        "requirementsFile": requirements_file,
        "configFile": config_file,
    }
    given = {key: path for key, path in files.items() if path}
    extras = [each.strip() for each in extra_files.split(",") if each.strip()]
    with errors_as_messages(ServingError):
        path = pack(model_name, version, handler, given, extras, export_path, Format(archive_format), force)
    typer.echo(f"Wrote {path}")
