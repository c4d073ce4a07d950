"""Data echoing on Fashion-MNIST. Run `python -m benchmarks.echoing.race --help`."""
