"""What the Open Inference Protocol says of the server and its models, for both transports."""

from importlib import metadata
from typing import Any

from ..master.control import Control


def server_metadata() -> dict[str, Any]:
    return {"name": "torchkiln", "version": metadata.version("torchkiln"), "extensions": ["binary_tensor_data"]}


def model_metadata(master: Control, name: str, version: str | None) -> dict[str, Any]:
    recipe = master.registry.find(name, version).deployment.recipe
    versions = list(master.registry.versions[name])
    return {
        "name": name,
        "versions": versions,
        "platform": "pytorch",
        "inputs": recipe.inputs,
        "outputs": recipe.outputs,
    }


def is_model_ready(master: Control, name: str, version: str | None) -> bool:
    model = master.registry.find(name, version)
    return model.deployment.settings.max_workers > 0 and master.is_ready(model)
