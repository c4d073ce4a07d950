"""Races the backend against eager PyTorch and Inductor: `python -m benchmarks.race --help`."""
