"""Data echoing (Choi et al. 2019): each loaded example is used several times, so that training need not wait."""

from .loader import EchoLoader
from .rebatching import CannotRebatch
from .stats import Stats

__all__ = ["CannotRebatch", "EchoLoader", "Stats"]
