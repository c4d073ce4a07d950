"""The public API, a fact to a line. After adding to it: python -m tests.public_api > tests/public-api.txt"""

import importlib
import inspect
import pkgutil
from unittest.mock import MagicMock

import typer

from torchkiln.cli.main import app
from torchkiln.serving.archives.manifest import BUILT_IN_HANDLERS
from torchkiln.serving.config import model, server
from torchkiln.serving.frontend.grpc import descriptors, open_inference, torchserve
from torchkiln.serving.frontend.http import inference, management, openai, workflows
from torchkiln.serving.frontend.http.app import Routes, make_app
from torchkiln.torch_ext import options
from torchkiln.torch_ext.weights import formats
from torchkiln.tuning import service
from torchkiln.tuning.policies import POLICIES
from torchkiln.tuning.storage import open_store

MODULES = "torch_ext", "tuning", "tuning.policies", "tuning.stopping", "tuning.importance", "data", "serving"
ADAPTERS = "optuna.KilnSampler", "lightning.ReportCallback", "transformers.ReportCallback"


def signature(function):
    """Without annotations, whose spelling differs between Python's versions."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("torchkiln")


def members(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing) if inspect.isfunction(thing) else ''}"
        return
    yield f"{name}{signature(thing) if is_ours(thing.__init__) else ''}"
    for base in filter(is_ours, thing.__mro__):
        for member in {*vars(base), *inspect.get_annotations(base)}:
            if not member.startswith("_"):
                value = getattr(thing, member, None)
                yield f"{name}.{member}{signature(value) if inspect.isroutine(value) and is_ours(value) else ''}"


def python_names():
    for name in MODULES:
        module = importlib.import_module(f"torchkiln.{name}")
        for each in module.__all__:
            yield from members(f"{module.__name__}.{each}", getattr(module, each))
    for name in (f"torchkiln.tuning.{each}" for each in ADAPTERS):
        yield f"{name}{signature(pkgutil.resolve_name(name))}"


def flags(name, command):
    yield name
    for parameter in command.params:
        for spelling in parameter.opts + parameter.secondary_opts:
            yield f"{name} {spelling if spelling.startswith('-') else spelling.upper()}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def routes():
    any_ = MagicMock()
    groups = inference.InferenceRoutes(any_, any_, 0), management.ManagementRoutes(any_, any_, True)
    groups += management.token_routes(any_, any_), management.metrics_routes(any_, True)
    groups += inference.probe_routes(any_), openai.OpenAiRoutes(any_, any_)
    groups += tuple(workflows.workflow_routes(any_, any_, any_, ["inference", "management"]))
    apps = {"serve": make_app(groups, Routes(None, "API")), "studies": service.make_app(open_store("sqlite://"))}
    for command, served in apps.items():
        for path, operations in served.openapi()["paths"].items():
            for method, operation in operations.items():
                query = [f"?{each['name']}" for each in operation.get("parameters", ()) if each["in"] == "query"]
                yield from (f"{command}: {method.upper()} {path}{each}" for each in ["", *query])
    yield from (f"serve: {each}" for each in ("OPTIONS /", "OPTIONS /api-description", "GET /api-description"))
    for kind in torchserve.InferenceService, torchserve.ManagementService, open_inference.OpenInferenceService:
        methods = descriptors.POOL.FindServiceByName(kind.names[0]).methods
        yield from (f"serve: gRPC {name}/{method.name}" for name in kind.names for method in methods)


def settings():
    yield from (f"option: {key}" for key in options._KEYS)
    choices = options._CHOICES | {"quantize": formats.OPTIONS, "disable": options.pass_names()}
    yield from (f"option: {key}={value}" for key, values in choices.items() for value in values)
    yield from (f"policy: {name}" for name in POLICIES)
    yield from (f"handler: {name}" for name in BUILT_IN_HANDLERS)
    yield from (f"config.properties: {key}" for key in server.ServerSettings.model_fields)
    for prefix, kind in (
        ("", model.ModelSettings),
        ("kiln.", model.KilnSettings),
        ("kiln.backup.", model.BackupSettings),
    ):
        yield from (f"model-config.yaml: {prefix}{field.alias}" for field in kind.model_fields.values())


def facts():
    return sorted({*python_names(), *flags("torchkiln", typer.main.get_command(app)), *routes(), *settings()})


if __name__ == "__main__":
    print(*facts(), sep="\n")
