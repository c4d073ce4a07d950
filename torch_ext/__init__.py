"""The compiler behind `torch.compile(model, backend="kiln")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .calibration import calibrate
    from .freezing.snapshots import refresh
    from .hosting import check_options, why_not_compiled
    from .offline.exporting import export
    from .offline.loading import load
    from .offline.program import Program
    from .probes.comparison import CheckError
    from .quantization.profiles import Profile
    from .report.explain import Report, explain, recording
    from .sparsity.conversion import sparse

__all__ = [
    "CheckError",
    "Profile",
    "Program",
    "Report",
    "calibrate",
    "check_options",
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
    "Profile": ".quantization.profiles",
    "refresh": ".freezing.snapshots",
    "export": ".offline.exporting",
    "load": ".offline.loading",
    "Program": ".offline.program",
    "CheckError": ".probes.comparison",
    **dict.fromkeys(("check_options", "why_not_compiled"), ".hosting"),
    **dict.fromkeys(("Report", "explain", "recording"), ".report.explain"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `torchkiln cache` starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
