"""`torchkiln serve`. The server's modules are imported late, so that the other commands start quickly."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from torchkiln.serving.errors import ServingError, SettingError

from .messages import errors_as_messages

_ONE, _STORE, _SPEED, _IGNORED = "One handler", "A model store", "Cores", "TorchServe's flags that have no effect"
_CLUSTER, _HF = "Several model servers", "OpenAI's API"
_TRUTH_VALUES = {"true", "false", "yes", "no", "on", "off", "0", "1"}


def _flag(help: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


def serve(
    handler: Annotated[
        list[str] | None,
        typer.Argument(help="A handler's file, a built-in handler, or an archive.", metavar="[HANDLER]"),
    ] = None,
    name: Annotated[str | None, _flag("The model's name. Default: the file's.", panel=_ONE)] = None,
    workers: Annotated[int | None, _flag("Default: 1.", panel=_ONE, min=1)] = None,
    serialized_file: Annotated[Path | None, _flag("Default: model.pt or model.kiln.", panel=_ONE, exists=True)] = None,
    model_file: Annotated[Path | None, _flag("The class for a state dict.", panel=_ONE, exists=True)] = None,
    config_file: Annotated[Path | None, _flag("Default: model-config.yaml beside it.", panel=_ONE, exists=True)] = None,
    reload: Annotated[bool, _flag("Load it again when its files change.", "--reload", panel=_ONE)] = False,
    hf: Annotated[
        list[str] | None, _flag("A model of transformers. It may be repeated.", panel=_HF, metavar="NAME_OR_FOLDER")
    ] = None,
    quantize: Annotated[str | None, _flag("Their weights' format, such as int8 or int4.", panel=_HF)] = None,
    model_store: Annotated[Path | None, _flag("The folder of archives.", panel=_STORE)] = None,
    models: Annotated[list[str] | None, _flag("`all`, or any number of `name=file.mar`.", panel=_STORE)] = None,
    workflow_store: Annotated[Path | None, _flag("The folder of workflows' archives.", panel=_STORE)] = None,
    enable_model_api: Annotated[
        bool, _flag("Let clients register and delete.", "--enable-model-api", panel=_STORE)
    ] = False,
    ncs: Annotated[bool, _flag("Neither save nor restore.", "--no-config-snapshots", "--ncs", panel=_STORE)] = False,
    ts_config: Annotated[Path | None, _flag("A config.properties file.", envvar="TS_CONFIG_FILE")] = None,
    properties: Annotated[list[str] | None, _flag("One of its settings.", "--set", metavar="KEY=VALUE")] = None,
    port: Annotated[int | None, _flag("The first of five in a row, or 0 for free ones.", min=0, max=65531)] = None,
    disable_token_auth: Annotated[bool, _flag("Ask for no key.", "--disable-token-auth", "--dt")] = False,
    inference_keys_file: Annotated[
        str | None, _flag("Lasting keys, one a line. Or set KILN_INFERENCE_KEYS.", metavar="FILE")
    ] = None,
    management_keys_file: Annotated[str | None, _flag("Likewise. Or set KILN_MANAGEMENT_KEYS.", metavar="FILE")] = None,
    access_log: Annotated[bool, _flag("Print a line of JSON for each request.", "--access-log")] = False,
    start: Annotated[bool, _flag("Run in the background, unless --foreground.", "--start")] = False,
    foreground: Annotated[bool, _flag("With --start, stay in the foreground.", "--foreground")] = False,
    stop: Annotated[bool, _flag("Drain and stop what --start started.", "--stop")] = False,
    task_affinity_isolation: Annotated[
        str | None, _flag("Keep communication off the computing cores.", panel=_SPEED, metavar="sequential|interleaved")
    ] = None,
    batch_op_scheduling: Annotated[
        bool, _flag("One single-threaded worker a core.", "--batch-op-scheduling", panel=_SPEED)
    ] = False,
    servers: Annotated[
        str | None, _flag("On this machine. `auto`: one a GPU or NUMA node.", panel=_CLUSTER, metavar="N|auto")
    ] = None,
    ray: Annotated[str | None, _flag("One on each node of a Ray cluster.", panel=_CLUSTER, metavar="ADDRESS")] = None,
    join: Annotated[
        str | None, _flag("Be one more router for a cluster's master.", panel=_CLUSTER, metavar="HOST:PORT")
    ] = None,
    log_config: Annotated[str | None, _flag("", panel=_IGNORED)] = None,
    cpp_log_config: Annotated[str | None, _flag("", panel=_IGNORED)] = None,
    plugins_path: Annotated[str | None, _flag("", "--plugins-path", "--ppath", panel=_IGNORED)] = None,
) -> None:
    """Serve one handler or a Hugging Face model, or take TorchServe's place."""
    from torchkiln.serving.launch import background

    if stop:
        typer.echo("The server has stopped." if background.stop() else "No server is running.")
        return
    with errors_as_messages(ServingError):
        report_ready = background.detach() if start and not foreground else lambda: None

    from torchkiln.serving.archives.manifest import loose_handler
    from torchkiln.serving.config.server import properties_file, server_settings
    from torchkiln.serving.launch.server import serve
    from torchkiln.serving.logs import log_to_stderr
    from torchkiln.serving.master.startup import LoneHandler

    log_to_stderr()
    targets, lone = handler or [], None
    files = {"serializedFile": serialized_file, "modelFile": model_file, "configFile": config_file}
    with errors_as_messages(ServingError), background.registered() if start else contextlib.nullcontext():
        if stray := [each for each in targets if each.lower() in _TRUTH_VALUES and not os.path.exists(each)]:
            raise SettingError(
                f"A flag such as --disable-token-auth takes no {stray[0]!r}. To turn it off, leave it out."
            )
        if not models and len(targets) == 1 and is_lone_handler(targets[0]):
            lone = LoneHandler(loose_handler(targets.pop(), files), name, workers)
        elif name or any(files.values()):
            raise SettingError("--name, --serialized-file, --model-file and --config-file go with one handler's file.")
        flags = {
            "model_store": model_store,
            "load_models": ",".join([*(models or []), *targets]),  # `--models a b` leaves b among the arguments.
            "hf_models": hf,
            "quantize": quantize,
            "reload": reload,
            "default_workers_per_model": workers,
            "enable_model_api": enable_model_api,
            "no_config_snapshots": ncs,
            "disable_token_authorization": disable_token_auth,
            "access_log": access_log,
            "task_affinity_isolation": task_affinity_isolation,
            "batch_op_scheduling": batch_op_scheduling,
            "servers": servers,
            "ray_address": ray,
            "join": join,
            "log_config": log_config,
            "cpp_log_config": cpp_log_config,
            "workflow_store": workflow_store,
            "plugins_path": plugins_path,
        }
        keys = {"inference_keys_file": inference_keys_file, "management_keys_file": management_keys_file}
        flags = {key: value for key, value in flags.items() if value}
        flags |= {key: value for key, value in keys.items() if value is not None}  # An empty one is refused.
        flags |= _pairs(properties or [])
        settings = server_settings(properties_file(ts_config), flags, os.environ, port)
        if settings.reload and not lone:
            raise SettingError("--reload goes with one handler's file, as in `torchkiln serve handler.py --reload`.")
        if settings.join and (handler or models or hf):
            raise SettingError("A router that joins serves the cluster's models, so it takes none of its own.")
        if not (lone or settings.model_store or settings.load_models or settings.hf_models or settings.join):
            raise SettingError("There is nothing to serve. Name a handler's file, or pass --hf or --model-store.")

        def announce(banner: str) -> None:
            typer.echo(banner)
            report_ready()

        serve(settings, lone, announce)


def is_lone_handler(target: str) -> bool:
    from torchkiln.serving.archives.manifest import BUILT_IN_HANDLERS

    return target.partition(":")[0].endswith(".py") or target in BUILT_IN_HANDLERS


def _pairs(items: list[str]) -> dict[str, Any]:
    if bad := [item for item in items if "=" not in item]:
        raise SettingError(f"--set takes KEY=VALUE, not {bad[0]!r}.")
    return {key.strip().lower(): value.strip() for key, _, value in (item.partition("=") for item in items)}
