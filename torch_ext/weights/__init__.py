"""Weights: their formats, how they are packed and quantized, and how frozen copies are kept current."""


def define_operators() -> None:
    """All of ours that a stored plan or prologue may call. Most plans call none, and are spared these imports."""
    from ..graph import paging, primitives, resampling, sampling  # noqa: F401
    from ..sparsity import operators as sparse_operators  # noqa: F401
    from . import importing, operators  # noqa: F401
    from .quantization import profiles  # noqa: F401
