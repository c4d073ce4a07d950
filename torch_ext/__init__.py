"""The compiler behind `torch.compile(model, backend="kiln")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .report.explain import Report, explain

__all__ = ["Report", "explain"]
_HOMES = {"Report": ".report.explain", "explain": ".report.explain"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `torchkiln cache` starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
