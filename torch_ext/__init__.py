"""The compiler behind `torch.compile(model, backend="kiln")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .probes.comparison import CheckError
    from .report.explain import Report, explain, recording
    from .sparsity.conversion import sparse

__all__ = ["CheckError", "Report", "explain", "recording", "sparse"]
_HOMES = {
    "sparse": ".sparsity.conversion",
    "CheckError": ".probes.comparison",
    **dict.fromkeys(("Report", "explain", "recording"), ".report.explain"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `torchkiln cache` starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
