"""What the Open Inference Protocol says of the server and its models, for both transports."""

from importlib import metadata
from typing import Any

from ..master.registry import Registry
from ..routing.router import Router


def server_metadata() -> dict[str, Any]:
    return {"name": "torchkiln", "version": metadata.version("torchkiln"), "extensions": ["binary_tensor_data"]}


def model_metadata(registry: Registry, name: str, version: str | None) -> dict[str, Any]:
    recipe = registry.find(name, version).deployment.recipe
    versions = list(registry.versions[name])
    return {
        "name": name,
        "versions": versions,
        "platform": "pytorch",
        "inputs": recipe.inputs,
        "outputs": recipe.outputs,
    }


def is_model_ready(router: Router, name: str, version: str | None) -> bool:
    """Whether a request would be served now. Further workers may be loading, but none may have failed to."""
    model = router.registry.find(name, version)
    settings, (ready, trouble) = model.deployment.settings, router.readiness(model.key)
    if not settings.max_workers:
        return False
    if not ready:
        return not settings.min_workers and not trouble  # Then a request starts a worker.
    return ready >= settings.min_workers or not trouble


def is_healthy(router: Router) -> bool:
    return all(is_model_ready(router, name, None) for name in router.registry.defaults)
