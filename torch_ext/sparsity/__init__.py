"""Sparse matrices that take part in dense formulas, compiled or not."""
