"""What Dynamo imports when `torch.compile` first names the backend, which is long before it has a graph for us."""

from .backend import backend
from .head_start import start_common_routines

__all__ = ["backend"]

start_common_routines()
