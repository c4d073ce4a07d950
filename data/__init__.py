"""Data echoing (Choi et al. 2019): each loaded example is used several times, so that training need not wait."""

from .fields import CannotRebatch
from .loader import EchoLoader
from .stats import Stats

__all__ = ["CannotRebatch", "EchoLoader", "Stats"]
