"""Tensors as functions of their indices: the form between the ATen graph and the loops."""
