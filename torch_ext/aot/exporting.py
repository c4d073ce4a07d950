"""`export`: compiles a model with its weights frozen, and writes all that running it takes."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .. import progress
from ..lowering.lower import MAY_BE_ONE
from ..options import Options, parse_options
from ..storage import write_archive
from ..targets import cpu_target
from ..toolchain import Toolchain, current_toolchain, missing_compiler_message
from ..torch_compat import uncompiled
from . import FORMAT, VERSION
from .bundling import Standalone
from .tracing import Trace, export_model, trace


def export(
    model: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] | Tensor,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> None:
    """Writes `model`, as called with `args` and `kwargs`, to one file for `load`.

    `options` are those of the backend, with `freeze` always on. `dynamic_shapes` is as for `torch.export.export`.
    What that function has returned keeps its own arguments and dynamic shapes.
    """
    settings, path = replace(parse_options(options), freeze=True), Path(path)
    if settings.target == "triton" or settings.check:
        raise ValueError("An exported program runs C++ on the CPU, so it takes neither target='triton' nor check=True.")
    if (toolchain := current_toolchain()) is None:
        raise RuntimeError(f"Exporting needs a C++ compiler. {missing_compiler_message()}")
    if path.is_dir() or not path.parent.is_dir():
        raise (IsADirectoryError if path.is_dir() else FileNotFoundError)(f"Cannot write a file at {path}.")
    if isinstance(model, ExportedProgram) and dynamic_shapes is not None:
        raise ValueError("An ExportedProgram has its dynamic shapes already. Give them to torch.export.export.")
    with progress.showing("tracing"):
        if not isinstance(model, ExportedProgram):
            args = (args,) if isinstance(args, Tensor) else args
            model = export_model(uncompiled(model), args, kwargs or {}, dynamic_shapes)
        traced = trace(model)
        with torch.autocast("cpu", enabled=False):  # The trace has the caller's casts. Folding must add none.
            _write(traced, settings, toolchain, path)


def _write(traced: Trace, settings: Options, toolchain: Toolchain, path: Path) -> None:
    signature = traced.signature
    traced.module.meta[MAY_BE_ONE] = {symbol.name for symbol in signature.symbols if symbol.least == 1}
    contents = Standalone(traced.module, traced.weights, settings, cpu_target(torch.get_num_threads())).contents(
        toolchain
    )
    contents.manifest["signature"] = dataclasses.asdict(signature)
    write_archive(path, FORMAT, VERSION, contents, "block_checksums")
