"""What Dynamo imports when `torch.compile` first names the backend, which is long before it has a graph for us."""

from .backend import backend
from .head_start import start_common_routines
from .uncaptured import watch_quantized_calls

__all__ = ["backend"]

start_common_routines()
watch_quantized_calls()
