"""The compiler behind `torch.compile(model, backend="kiln")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .aot.exporting import export
    from .aot.program import Program, load
    from .calibration import calibrate
    from .generation.engine import Engine
    from .generation.streams import Completion, Stream, Token
    from .hosting import check_options, why_not_compiled
    from .modules import compile_module
    from .probes.comparison import CheckError
    from .report.explain import Report, explain, recording
    from .sparsity.conversion import sparse
    from .weights.freezing.snapshots import refresh
    from .weights.quantization.profiles import Profile

__all__ = [
    "CheckError",
    "Completion",
    "Engine",
    "Profile",
    "Program",
    "Report",
    "Stream",
    "Token",
    "calibrate",
    "check_options",
    "compile_module",
    "explain",
    "export",
    "load",
    "recording",
    "refresh",
    "sparse",
    "why_not_compiled",
]
_HOMES = {
    "sparse": ".sparsity.conversion",
    "calibrate": ".calibration",
    "Profile": ".weights.quantization.profiles",
    "refresh": ".weights.freezing.snapshots",
    "export": ".aot.exporting",
    **dict.fromkeys(("load", "Program"), ".aot.program"),
    "compile_module": ".modules",
    "Engine": ".generation.engine",
    **dict.fromkeys(("Completion", "Stream", "Token"), ".generation.streams"),
    "CheckError": ".probes.comparison",
    **dict.fromkeys(("check_options", "why_not_compiled"), ".hosting"),
    **dict.fromkeys(("Report", "explain", "recording"), ".report.explain"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `torchkiln cache` starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
