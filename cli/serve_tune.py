"""`torchkiln serve-tune`."""

import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchkiln.serving.errors import ServingError, SettingError

from .messages import errors_as_messages, visible
from .serve import is_lone_handler

_MODEL, _SEARCH = "The model", "The search"


def _seconds(text: str) -> float:
    from torchkiln.serving.config.model import parse_seconds

    if not (seconds := parse_seconds(text)):
        raise typer.BadParameter(f"write a time with its unit, such as 50ms or 1.5s, not {text!r}")
    return seconds


def serve_tune(
    handler: Annotated[str, Argument(help="A handler's file, or a built-in handler.")],
    samples: Annotated[
        list[Path], Argument(help="Requests' bodies. A suffix gives the content type.", exists=True, dir_okay=False)
    ],
    p99: Annotated[float, Option("--p99", help="The latency target, such as 50ms.", parser=_seconds, metavar="TIME")],
    output: Annotated[Path | None, Option(help="Default: the configuration that was read.", dir_okay=False)] = None,
    serialized_file: Annotated[
        Path | None, Option(help="Default: model.pt or model.kiln.", exists=True, rich_help_panel=_MODEL)
    ] = None,
    model_file: Annotated[
        Path | None, Option(help="The class for a state dict.", exists=True, rich_help_panel=_MODEL)
    ] = None,
    config_file: Annotated[
        Path | None, Option(help="Default: model-config.yaml beside it.", exists=True, rich_help_panel=_MODEL)
    ] = None,
    ts_config: Annotated[
        Path | None, Option(help="A config.properties file.", envvar="TS_CONFIG_FILE", rich_help_panel=_MODEL)
    ] = None,
    trials: Annotated[int, Option(help="Settings to measure.", min=1, max=1000, rich_help_panel=_SEARCH)] = 16,
    seconds: Annotated[float, Option(help="Of load at each rate.", min=0.05, max=600, rich_help_panel=_SEARCH)] = 2,
    tolerance: Annotated[
        float, Option(help="The relative error that answers may have.", min=0, rich_help_panel=_SEARCH)
    ] = 0.01,
    precision: Annotated[
        list[str] | None,
        Option(help="eager, float32, bfloat16, int8-weights or int8. Default: all.", rich_help_panel=_SEARCH),
    ] = None,
    max_batch_size: Annotated[int, Option(min=1, max=1024, rich_help_panel=_SEARCH)] = 32,
    max_workers: Annotated[int | None, Option(help="Default: one a core.", min=1, rich_help_panel=_SEARCH)] = None,
) -> None:
    """Find the settings that answer the most requests within a latency target, and write model-config.yaml."""
    import uvloop

    from torchkiln.serving.archives.manifest import loose_handler
    from torchkiln.serving.config.model import MAX_WORKERS
    from torchkiln.serving.config.server import properties_file, server_settings
    from torchkiln.serving.model_server.hardware.shares import divide
    from torchkiln.serving.model_server.hardware.topology import cpu_name, read_topology
    from torchkiln.serving.tuner.candidates import PRECISIONS, Bounds, write_config
    from torchkiln.serving.tuner.search import Search, describe

    with errors_as_messages(ServingError):
        if not is_lone_handler(handler):
            is_swapped = any(is_lone_handler(str(each)) for each in samples)
            advice = "The handler comes before the samples." if is_swapped else "Unpack an archive first."
            raise SettingError(f"{handler} is neither a .py file nor a built-in handler. {advice}")
        precisions = [word.strip().lower() for words in precision or PRECISIONS for word in words.split(",")]
        if unknown := [word for word in precisions if word not in PRECISIONS]:
            raise SettingError(f"Unknown precision {unknown[0]!r}. Known: {', '.join(PRECISIONS)}.")
        files = {"serializedFile": serialized_file, "modelFile": model_file, "configFile": config_file}
        archive, settings = loose_handler(handler, files), server_settings(properties_file(ts_config), {}, os.environ)
        named = {"--serialized-file": serialized_file, "--model-file": model_file, "--ts-config": ts_config}
        named["--config-file"] = output or config_file
        output = output or archive.folder / (archive.entry("configFile") or "model-config.yaml")
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise SettingError(f"{output} cannot be written. Choose another place with --output.")
        cores = divide(read_topology(), settings.task_affinity_isolation).max_threads
        bounds = Bounds(cores, min(max_workers or cores, MAX_WORKERS), max_batch_size)

        search = Search(archive, samples, p99, tolerance, seconds, settings, lambda line: typer.echo(visible(line)))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the trial's server and folder go too.
        try:
            candidate, run = uvloop.run(search.best(bounds, list(dict.fromkeys(precisions)), trials))
        except KeyboardInterrupt:
            best = max(search.results, key=lambda each: each.run.rate, default=None)
            so_far = f" Best so far: {describe(best.candidate)}." if best else ""
            typer.echo(f"\nStopped, and nothing was written.{so_far}", err=True)
            raise
        finding = f"{run.rate:,.0f} requests/s at a p99 of {run.p99 * 1000:.1f} ms, on {cores} cores of {cpu_name()}"
        source = archive.folder / name if (name := archive.entry("configFile")) else None
        backup = write_config(output, search.config(candidate), f"From `torchkiln serve-tune`: {finding}.", source)
    typer.echo(f"\nBest: {describe(candidate)}. {finding}.")
    typer.echo(f"Wrote {output}." + (f" The earlier file is now {backup.name}." if backup else ""))
    flags = (word for flag, path in named.items() if path for word in (flag, str(path)))
    typer.echo(visible(f"Serve it with: {shlex.join(['torchkiln', 'serve', handler, *flags])}"))
