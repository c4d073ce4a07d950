"""A checkpoint of transformers as an archive, for `--hf`."""

import re
from pathlib import Path

import yaml

from ..errors import InvalidModel
from .manifest import CHECKPOINT_HANDLER, CONFIG, Archive

_STARTUP_SECONDS = 3600  # The first start may have to download it.


def checkpoint_archive(source: str, quantize: str | None, folder: Path) -> Archive:
    """Fills `folder`. The model's name is made fit for routes, and its alias is `source` as it was typed."""
    section = {"model": source, "name": source, "quantize": quantize}
    if (path := Path(source).expanduser()).is_dir():
        if not (path / "config.json").is_file():
            raise InvalidModel(f"{source} has no config.json, so it is no checkpoint of transformers.")
        (folder / "checkpoint").symlink_to(path.absolute())  # So it travels to Ray's nodes with the archive.
        section["model"] = "./checkpoint"
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII) or path.exists():
        raise InvalidModel(f"{source} is neither a folder nor the name of a model on the Hugging Face Hub.")
    (folder / CONFIG).write_text(yaml.safe_dump({"startupTimeout": _STARTUP_SECONDS, "handler": section}))
    name = re.sub(r"[^\w.+-]+", "_", source, flags=re.ASCII)[-128:].strip("_.+-") or "model"
    model = {"modelName": name, "modelVersion": "1.0", "handler": CHECKPOINT_HANDLER, "configFile": CONFIG}
    return Archive(folder, {"runtime": "python", "model": model | {"alias": source}})
