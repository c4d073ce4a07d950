"""A model's folder, and the manifest that says what is in it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import misnamed, read_text, read_yaml
from ..config.model import holds_settings
from ..errors import InvalidModel, SettingError

MANIFEST = "MAR-INF/MANIFEST.json"
CHECKPOINT_HANDLER = "huggingface"
HANDLER_CLASSES = {
    "base_handler": "BaseHandler",
    "image_classifier": "ImageClassifier",
    "image_segmenter": "ImageSegmenter",
    "object_detector": "ObjectDetector",
    "text_classifier": "TextClassifier",
}
BUILT_IN_HANDLERS = (*HANDLER_CLASSES, CHECKPOINT_HANDLER)
FILE_KEYS = "serializedFile", "modelFile", "requirementsFile", "configFile"
CONFIG = "model-config.yaml"
_USUAL_FILES = {CONFIG: "configFile", "model.pt": "serializedFile", "model.kiln": "serializedFile"}


@dataclass(frozen=True)
class Archive:
    folder: Path
    manifest: dict[str, Any]

    def entry(self, key: str) -> str | None:
        return self.manifest["model"].get(key)

    def config(self) -> dict[str, Any]:
        name = self.entry("configFile")
        return read_yaml(self.folder / name) if name else {}


def check_name(kind: str, name: str, owner: str = "model") -> None:
    """Names end up in routes and file names."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}", name):
        rule = "must be 1 to 128 letters, digits, or _ . + - after the first"
        raise InvalidModel(f"The {owner}'s {kind} {name!r} {rule}.")


def is_inside(name: str) -> bool:
    return not re.match(r"[/\\]|[A-Za-z]:[/\\]", name) and ".." not in re.split(r"[/\\]", name) and "\0" not in name


def outside_files(manifest: dict[str, Any]) -> dict[str, Path]:
    """Those that the command line has named beside a lone handler."""
    paths = {key: Path(manifest["model"].get(key, "")) for key in FILE_KEYS}
    return {key: path for key, path in paths.items() if path.is_absolute()}


def open_folder(folder: Path) -> Archive:
    if not (folder / MANIFEST).is_file():
        nested = list(folder.glob(f"*/{MANIFEST}"))  # A .tar.gz holds one folder, named after the model.
        if len(nested) != 1:
            raise InvalidModel(f"The archive has no {MANIFEST}.")
        folder = nested[0].parent.parent
    try:
        manifest = json.loads(read_text(folder / MANIFEST))
    except (ValueError, RecursionError, SettingError) as error:
        raise InvalidModel(f"{MANIFEST} cannot be read: {error}") from None
    if not isinstance(manifest, dict) or not isinstance(model := manifest.get("model"), dict):
        raise InvalidModel("Missing Model entry in manifest file.")
    if str(manifest.get("runtime", "python")).lower() not in ("python", "python3"):
        raise InvalidModel(f"The runtime {manifest['runtime']!r} is not supported: only Python handlers are.")
    for key in {"modelName", "modelVersion", "handler", "envelope", *FILE_KEYS} & model.keys():
        if model[key] in (None, ""):
            del model[key]
        else:
            model[key] = str(model[key]).strip()
    for key in FILE_KEYS:
        if not is_inside(model.get(key, "")):
            raise InvalidModel(f"The manifest's {key} {model[key]!r} lies outside the archive.")
    return Archive(folder, manifest)


def loose_handler(handler: str, files: dict[str, Path | None]) -> Archive:
    """A handler's own folder as an archive, with the files that lie beside it under their usual names."""
    file, _, function = handler.partition(":")
    path = Path(file).absolute()
    if handler in BUILT_IN_HANDLERS:
        folder = Path.cwd()
    elif path.is_file():
        folder, handler = path.parent, path.name + (f":{function}" if function else "")
    else:
        raise InvalidModel(f"There is no file {file}. The built-in handlers are {', '.join(BUILT_IN_HANDLERS)}.")
    model = {"modelName": re.sub(r"[^A-Za-z0-9_-]", "_", path.stem), "modelVersion": "1.0", "handler": handler}
    for usual, key in _USUAL_FILES.items():
        if (folder / usual).is_file():
            model.setdefault(key, usual)
    model |= {key: str(given.absolute()) for key, given in files.items() if given}
    for near in misnamed(folder / CONFIG) if "configFile" not in model else ():
        if holds_settings(read_yaml(near)):
            raise InvalidModel(f"{near} would not be read. Did you mean {CONFIG}? Rename it, or pass --config-file.")
    return Archive(folder, {"runtime": "python", "model": model})


def reopened(loose: Archive) -> Archive:
    """What `loose_handler` would give now, when files may have come or gone."""
    handler = loose.manifest["model"]["handler"]
    handler = handler if handler in BUILT_IN_HANDLERS else str(loose.folder / handler)
    return loose_handler(handler, {**outside_files(loose.manifest)})
