"""`torchkiln studies`. Each command imports the tuner for itself, so that the others start quickly."""

import contextlib
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .messages import errors_as_messages, fail, visible

if TYPE_CHECKING:
    from torchkiln.tuning import Study

app = typer.Typer(no_args_is_help=True, help="Look at, export, delete or serve the tuner's studies.")

Name = Annotated[str, typer.Argument(help="The study's name.")]
Storage = Annotated[
    str | None, typer.Option(metavar="URL", help="A database or a service. By default, kiln-studies.db in this folder.")
]


class Format(StrEnum):
    CSV = "csv"
    JSON = "json"


@app.command("list")
def list_studies(storage: Storage = None) -> None:
    """List the studies."""
    from torchkiln.tuning.storage import DEFAULT_STORAGE, open_store

    from .study_tables import print_studies

    with _store_errors_as_messages():
        rows = open_store(storage or DEFAULT_STORAGE, create=False).studies()
    print_studies(rows)


@app.command()
def show(
    name: Name,
    storage: Storage = None,
    limit: Annotated[int, typer.Option(min=1, help="The most trials to list.")] = 20,
    trial: Annotated[
        int | None, typer.Option(min=0, help="Show this trial alone, with its curve, metrics and note.")
    ] = None,
) -> None:
    """Show a study's space and its trials, best first."""
    from .study_tables import print_study, print_trial

    study = _load(name, storage)
    records = study.mirror.records
    if trial is None:
        print_study(name, study.spec, records, study.mirror.silent(), limit)
    elif trial < len(records):
        print_trial(records[trial], study.mirror.silent())
    else:
        raise typer.BadParameter(f"The study has no trial {trial}.", param_hint="--trial")


@app.command()
def export(
    name: Name,
    storage: Storage = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")] = None,
    format: Annotated[Format | None, typer.Option(help="By default, json for a .json file and otherwise csv.")] = None,
) -> None:
    """Write a study's trials as CSV or JSON."""
    from torchkiln.tuning.export import to_csv, to_json

    study = _load(name, storage)
    is_json = format is Format.JSON if format else output is not None and output.suffix.lower() == ".json"
    text = to_json(name, study.spec, study.mirror.records) if is_json else to_csv(study.spec, study.mirror.records)
    if output is None and sys.stdout.isatty():
        text = visible(text.removeprefix("\ufeff").replace("\r\n", "\n"))
    content = text.encode(errors="backslashreplace")
    if output is None:
        typer.echo(content, nl=False)
    else:
        with _store_errors_as_messages():
            output.write_bytes(content)


@app.command()
def delete(
    name: Name,
    storage: Storage = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. Needed where there is no terminal.")] = False,
) -> None:
    """Delete a study and its trials for good. The trials' files stay."""
    from .study_tables import count_states

    study = _load(name, storage)
    described = f"the study {name!r} ({count_states(study.mirror.records, study.mirror.silent())})"
    if not yes:
        if not sys.stdin.isatty():
            fail(f"Pass --yes to delete {described}.")
        typer.confirm(visible(f"Delete {described}?"), abort=True)
    with _store_errors_as_messages():
        study.delete()
    typer.echo(visible(f"Deleted {described}."))


@app.command()
def serve(
    storage: Storage = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8470,
    token: Annotated[
        str | None, typer.Option(envvar="KILN_STUDIES_TOKEN", help="Clients and the dashboard must give it.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(exists=True, help="A PEM file with a certificate and its key. Default: the token's.")
    ] = None,
    plain_http: Annotated[bool, typer.Option("--plain-http", help="No TLS, for a proxy that has its own.")] = False,
) -> None:
    """Serve the studies to workers on other machines, with a dashboard."""
    from torchkiln.tuning.service import Service
    from torchkiln.tuning.storage import DEFAULT_STORAGE

    with _store_errors_as_messages():
        service = Service(storage or DEFAULT_STORAGE, host, port, token, certificate, plain_http)
    typer.echo(f"Serving the studies and their dashboard at {service.url}")
    with contextlib.suppress(KeyboardInterrupt):
        service.run()


def _load(name: str, storage: str | None) -> "Study":
    from torchkiln.tuning import Study

    with _store_errors_as_messages():
        return Study.load(name, storage, policy="random")  # It suggests nothing, and this one imports least.


def _store_errors_as_messages() -> contextlib.AbstractContextManager[None]:
    from torchkiln.tuning.storage.engine import StorageError
    from torchkiln.tuning.storage.store import UnknownStudy

    return errors_as_messages(StorageError, UnknownStudy, ValueError)
