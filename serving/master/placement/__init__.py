"""Decides where instances run. It does no input or output, so any cluster can be described to it."""
