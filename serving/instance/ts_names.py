"""Lets a handler import `ts.*`. An installed TorchServe is passed over: its helpers speak another protocol."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOMES = {
    "ts.context": ["handlers.context"],
    "ts.service": ["handlers.context"],
    "ts.utils.util": ["handlers.helpers"],
    "ts.handler_utils.timer": ["handlers.helpers"],
    "ts.handler_utils.utils": ["handlers.context", "handlers.helpers"],
    "ts.protocol.otf_message_handler": ["handlers.context"],
    "ts.metrics.dimension": ["handlers.metrics"],
    "ts.metrics.metric_type_enum": ["handlers.metrics"],
    "ts.torch_handler.base_handler": ["handlers.base"],
    "ts.torch_handler.text_classifier": ["handlers.text"],
    **{
        f"ts.torch_handler.{name}": ["handlers.vision"]
        for name in ("vision_handler", "image_classifier", "image_segmenter", "object_detector")
    },
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "ts":
            return None
        if name not in _HOMES and not any(known.startswith(f"{name}.") for known in _HOMES):
            raise ModuleNotFoundError(f"torchkiln does not provide {name}. It provides {', '.join(_HOMES)}.", name=name)
        return ModuleSpec(name, self, is_package=name not in _HOMES)

    def exec_module(self, module: ModuleType) -> None:
        for home in _HOMES.get(module.__name__, ()):
            names = vars(importlib.import_module(f"..{home}", __package__))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
        if module.__name__ == "ts":
            vars(module)["__version__"] = "0.12.0"


def provide() -> None:
    sys.meta_path.insert(0, _Finder())
