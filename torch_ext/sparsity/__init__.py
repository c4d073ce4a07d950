"""Sparse matrices that take part in dense formulas, compiled or not."""

from . import rules  # noqa: F401  It registers them.
