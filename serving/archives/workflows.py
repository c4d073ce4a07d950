"""From a workflow's URL to its specification and its handler, as `torch-workflow-archiver` packs them."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..config.files import read_text, read_yaml
from ..config.server import ServerSettings
from ..config.workflow import InvalidWorkflow, Specification, WorkflowNotFound, specification
from ..errors import InvalidModel, SettingError
from .manifest import Archive, check_name, is_inside
from .store import Store

MANIFEST = "WAR-INF/MANIFEST.json"


class WorkflowArchive(NamedTuple):
    folder: Path
    name: str
    handler: str
    spec: Specification

    def function(self, name: str) -> Archive:
        """One function of the handler as a model."""
        model = {"modelName": name, "modelVersion": "1.0", "handler": f"{self.handler}:{name}"}
        return Archive(self.folder, {"runtime": "python", "model": model})


class WorkflowStore(Store):
    kind, not_found = "Workflow", WorkflowNotFound

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, settings.workflow_store or settings.model_store)

    def open(self, url: str, scratch: Path, name: str | None, is_saved: bool) -> WorkflowArchive:
        """`name` stands in for the manifest's. A download is kept under it, as a model's is under its version."""
        try:
            return _open_folder(self.folder_of(url, scratch, False, name if is_saved else None), name)
        except (InvalidModel, SettingError) as error:
            raise InvalidWorkflow(str(error)) from None


def _open_folder(folder: Path, name: str | None) -> WorkflowArchive:
    if not (folder / MANIFEST).is_file():
        raise InvalidWorkflow(f"The archive has no {MANIFEST}. Pack it with torch-workflow-archiver.")
    try:
        manifest = json.loads(read_text(folder / MANIFEST))
    except (ValueError, RecursionError) as error:
        raise InvalidWorkflow(f"{MANIFEST} cannot be read: {error}") from None
    if not (isinstance(manifest, dict) and isinstance(workflow := manifest.get("workflow"), dict)):
        raise InvalidWorkflow("Missing Workflow entry in manifest file.")
    check_name("name", name := name or str(workflow.get("workflowName") or ""), "workflow")
    spec = specification(read_yaml(folder / _member(workflow, "specFile")))
    for node in spec.nodes:
        check_name("name", node, "node")
    handler = _member(workflow, "handler")
    if functions := [node for node, each in spec.nodes.items() if not each.url]:
        _check_mentioned(functions, folder / handler)
    return WorkflowArchive(folder, name, handler, spec)


def _member(workflow: dict[str, object], key: str) -> str:
    if not (isinstance(name := workflow.get(key), str) and name and is_inside(name)):
        raise InvalidWorkflow(f"The manifest's {key} must name a file of the archive.")
    return name


def _check_mentioned(functions: list[str], handler: Path) -> None:
    """Finds a misspelt node before any worker starts. Only a worker may run the file, so only it can be sure."""
    try:
        source = handler.read_text(errors="replace")
    except OSError as error:
        raise InvalidWorkflow(f"The handler {handler.name} cannot be read: {error.strerror}.") from None
    for name in [] if re.search(r"import\s*\*", source) else functions:
        if not re.search(rf"\b{re.escape(name)}\b", source):
            raise InvalidWorkflow(f"The node {name} is neither under `models` nor a function of {handler.name}.")
