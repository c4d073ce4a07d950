"""Finds a handler's entry point, initializes it, and compiles its model."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..archives.manifest import BUILT_IN_HANDLERS, CHECKPOINT_HANDLER, HANDLER_CLASSES
from ..archives.pinned import pinned_loader
from ..archives.pinning import Pins
from ..handlers.context import Context
from ..handlers.helpers import list_classes_from_module
from ..logs import NOT_COMPILED
from ..transport.wire import Recipe
from . import ts_names
from .entries import blocking, routes_of, with_routes

log = logging.getLogger("torchkiln.serve")


class Handler(NamedTuple):
    handle: Callable[[Any, Context], Any]
    batch_keys: Callable[[list[Any]], list[Hashable]] | None
    is_built_in: bool  # A subclass is not: its steps, or its model, may have side effects.
    declares_idempotent: bool
    has_routes: bool
    not_compiled: str | None  # The reason, if the recipe asks for compiling.


def load_handler(recipe: Recipe, pins: Pins | None, context: Context, is_concurrent: bool) -> Handler:
    ts_names.provide()
    sys.path[:0] = recipe.folder, *recipe.import_paths
    file, _, name = recipe.handler.partition(":")
    stem = file.replace("\\", "/").rpartition("/")[2].removesuffix(".py").removeprefix("ts.torch_handler.")
    if stem in HANDLER_CLASSES and not Path(recipe.folder, f"{stem}.py").is_file():
        module, name = importlib.import_module("..", __package__), HANDLER_CLASSES[stem]
    elif recipe.handler == CHECKPOINT_HANDLER:
        module = importlib.import_module("..handlers.hf.handler", __package__)
    else:
        module = _import(stem, recipe, pins)
    found = getattr(module, name) if name else getattr(module, "handle", None) or _handler_class(module)
    if isinstance(found, type):
        if is_concurrent and getattr(found, "handle", found).__module__ == "torchkiln.serving.handlers.base":
            raise ValueError(
                f"{found.__name__} keeps one call's context in `self`, so its calls cannot overlap. "
                "Give it a `handle` of its own, or remove kiln.concurrency and asyncCommunication."
            )
        owner = found()
        if hasattr(owner, "initialize"):
            owner.initialize(context)
        _check_has_model(owner)
        entry = blocking(owner.handle)
    else:
        owner, entry = module, blocking(found)
        entry(None, context)
    not_compiled = None if recipe.compile_options is None else _noted(_compile(owner, recipe.compile_options))
    is_built_in = type(owner).__module__.startswith("torchkiln.")
    declared = getattr(owner, "idempotent", getattr(module, "idempotent", False))
    batch_keys = getattr(owner, "batch_keys", None) or _wrapped_keys(owner)
    routes = routes_of(owner)
    return Handler(with_routes(entry, routes), batch_keys, is_built_in, declared is True, bool(routes), not_compiled)


def why_left_to_eager() -> str | None:
    """After a warm-up. Dynamo says nothing when it skips a model, as it does one with an RNN."""
    from torchkiln.torch_ext import why_not_compiled

    return _noted(why_not_compiled())


def _noted(reasons: Iterable[str]) -> str | None:
    if text := " ".join(dict.fromkeys(reasons)):
        log.warning("%s %s", NOT_COMPILED, text)
    return text or None


def _wrapped_keys(owner: Any) -> Callable[[list[Any]], list[Hashable]] | None:
    """Those of a `BaseHandler` that a function keeps in a global, as many of TorchServe's examples do."""
    base = sys.modules.get("torchkiln.serving.handlers.base")  # Importing it would load torch.
    held = getattr(owner, "__dict__", {}).values()
    wrapped = {id(each): each for each in held if base and isinstance(each, base.BaseHandler)}
    if len(wrapped) != 1:
        return None
    (handler,) = wrapped.values()
    handler._is_wrapped = True
    return handler.batch_keys


def _import(name: str, recipe: Recipe, pins: Pins | None) -> ModuleType:
    path = Path(recipe.folder, f"{name}.py")
    if not path.is_file():
        if importlib.util.find_spec(name) is None:
            known = ", ".join(BUILT_IN_HANDLERS)
            raise ModuleNotFoundError(f"There is no handler {name}. The built-in ones are {known}.")
        return importlib.import_module(name)
    # A file such as `random.py` must neither be passed over for the module that is loaded, nor replace it.
    name = f"{name}_handler" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path, loader=pinned_loader(pins, name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _handler_class(module: ModuleType) -> type:
    handlers = [each for each in list_classes_from_module(module) if hasattr(each, "handle")]
    leaves = [each for each in handlers if not any(each in other.__mro__[1:] for other in handlers)]
    if len(leaves) != 1:
        raise ValueError(
            f"{module.__name__} must define a function handle(data, context), or one class with that method. "
            f"It has {', '.join(each.__name__ for each in leaves) or 'neither'}. Choose one with file.py:name."
        )
    return leaves[0]


def _check_has_model(handler: Any) -> None:
    steps = (getattr(type(handler), step, None) for step in ("handle", "inference"))
    if all(getattr(step, "__module__", "").startswith("torchkiln.") for step in steps) and handler.model is None:
        raise ValueError(f"{type(handler).__name__} has no model. Give it a --serialized-file, or set self.model.")


def _compile(owner: Any, options: dict[str, Any]) -> Iterator[str]:
    """In place, so that every reference to the model gets the compiled code. Yields why a model is left out."""
    import torch

    from torchkiln.torch_ext import Program, check_options

    check_options(options)  # Without a warm-up, a wrong option would otherwise fail each request of a ready worker.

    def models_in(holder: Any) -> list[torch.nn.Module]:
        if isinstance(model := getattr(holder, "model", None), torch.nn.Module):
            return [model]
        return [each for each in vars(holder).values() if isinstance(each, torch.nn.Module) and list(each.parameters())]

    # A function entry point often keeps a handler object in a global.
    services = [each for each in vars(owner).values() if not isinstance(each, type) and hasattr(each, "initialize")]
    models = models_in(owner) or [model for service in services for model in models_in(service)]
    if isinstance(getattr(owner, "model", None), Program):
        yield "it is an exported program, which keeps the options of its export."
    elif not models:
        yield "the handler keeps no torch.nn.Module as `model`."
    for model in (each for each in models if not isinstance(each, Program)):
        if isinstance(model, torch.jit.ScriptModule):
            yield "it is TorchScript. Archive a state dict with --model-file."
        elif hasattr(model, "_orig_mod"):
            yield "it is compiled already, so it keeps its backend and is only warmed up."
        else:
            model.compile(backend="kiln", options=options)
