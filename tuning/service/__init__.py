"""Studies over HTTP, for workers on other machines, and a dashboard."""

from .app import make_app
from .server import Service

__all__ = ["Service", "make_app"]
