"""A model server for TorchServe's handlers, archives and clients. These names are for writing handlers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .handlers.base import BaseHandler
    from .handlers.context import Context, PredictionException, send_intermediate_predict_response
    from .handlers.metrics import Dimension, MetricTypes
    from .handlers.routes import route
    from .handlers.text import TextClassifier
    from .handlers.vision import ImageClassifier, ImageSegmenter, ObjectDetector, VisionHandler

__all__ = [
    "BaseHandler",
    "Context",
    "Dimension",
    "ImageClassifier",
    "ImageSegmenter",
    "MetricTypes",
    "ObjectDetector",
    "PredictionException",
    "TextClassifier",
    "VisionHandler",
    "route",
    "send_intermediate_predict_response",
]
_HOMES = {
    "BaseHandler": "base",
    "TextClassifier": "text",
    "route": "routes",
    **dict.fromkeys(("Context", "PredictionException", "send_intermediate_predict_response"), "context"),
    **dict.fromkeys(("Dimension", "MetricTypes"), "metrics"),
    **dict.fromkeys(("ImageClassifier", "ImageSegmenter", "ObjectDetector", "VisionHandler"), "vision"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the front end starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".handlers.{_HOMES[name]}", __name__), name)
