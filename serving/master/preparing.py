"""From an archive and the settings that bear on it to what a model server runs."""

from pathlib import Path

import yaml

from ..archives.manifest import CHECKPOINT_HANDLER, Archive, check_name
from ..archives.pinning import pin
from ..archives.store import install_requirements
from ..config.model import model_settings, warn_of_unsupported
from ..config.server import ServerSettings
from ..errors import InvalidModel, SettingError
from ..transport.framing import pack, unpack
from ..transport.records import Deployment, Entry
from ..transport.wire import Recipe

_CHECKPOINT_CONCURRENCY = 64  # As many as an engine runs at once.


def prepare(archive: Archive, entry: Entry, server: ServerSettings, default_workers: int, scratch: Path) -> Deployment:
    name = entry.name or archive.entry("modelName")
    version = archive.entry("modelVersion")
    handler = entry.handler or archive.entry("handler") or server.default_service_handler
    if not (name and version and handler):
        raise InvalidModel(f"Model {'name' if not name else 'version' if not version else 'handler'} is not defined.")
    check_name("name", name)
    check_name("version", version)
    try:
        config = archive.config()
        own = {"kiln": {"concurrency": _CHECKPOINT_CONCURRENCY}} if handler == CHECKPOINT_HANDLER else {}
        layers = own, *server.layers_for(name, version), config, entry.settings
        settings = model_settings(*layers, default_workers=default_workers)
    except SettingError as error:
        raise InvalidModel(f"The settings of {name} {version}: {error}") from None
    if settings.kiln.max_latency_ms and not settings.kiln.warmup:
        raise InvalidModel(f"The settings of {name} {version}: kiln.maxLatencyMs needs kiln.warmup files to time.")
    warn_of_unsupported(config, f"{name} {version}")
    server_wide = {
        "memory": settings.kiln.memory or server.instance_memory_limit,
        "python": settings.kiln.python or server.python,
        "launcher": server.instance_launcher or settings.kiln.launcher,  # An archive must not undo a sandbox.
    }
    kiln = settings.kiln.model_copy(update=server_wide)

    import_paths = []
    if server.install_py_dep_per_model and (requirements := archive.entry("requirementsFile")):
        install_requirements(archive, requirements, scratch / "packages", server.blacklist_env_vars)
        import_paths.append(str(scratch / "packages"))
    # What is unpacked here, or shipped to Ray's nodes, is a copy that nobody edits.
    is_in_place = not (archive.folder.is_relative_to(scratch) or server.ray_address)
    recipe = Recipe(
        name=name,
        version=version,
        folder=str(archive.folder),
        manifest=archive.manifest,
        config=yaml.safe_dump(config, sort_keys=False),
        handler=handler,
        envelope=archive.entry("envelope") or server.service_envelope,
        batch_size=settings.batch_size,
        compile_options=kiln.compile_options,
        warmup=kiln.warmup,
        inputs=[spec.model_dump() for spec in kiln.inputs],
        outputs=[spec.model_dump() for spec in kiln.outputs],
        declared_metrics=[
            (kind, each.name, each.unit, each.dimensions)
            for kind, metrics in (server.metrics_config.model_metrics or {}).items()
            for each in metrics or ()
        ],
        decodes_input=server.decode_input_request,
        limits_image_pixels=server.limit_max_image_pixels,
        max_response_size=int(server.max_response_size),
        import_paths=import_paths,
        pins=pin(archive, handler, scratch, server.reload).to_json() if is_in_place else None,
    )
    hidden = server.blacklist_env_vars.pattern if server.blacklist_env_vars else None
    is_compiled = kiln.compile_options is not None or "pt2" in config or handler == CHECKPOINT_HANDLER
    deployment = Deployment(recipe, settings.model_copy(update={"kiln": kiln}), recipe.folder, hidden, is_compiled)
    try:  # Now, while the fault can still be this model's alone.
        unpack(pack(deployment), Deployment)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidModel(f"The manifest or the settings of {name} {version} cannot be passed on: {error}") from None
    return deployment
