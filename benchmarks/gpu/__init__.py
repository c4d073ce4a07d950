"""The GPU's tests and benchmark in one command: `python -m benchmarks.gpu --help`."""
