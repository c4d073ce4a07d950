"""The tuner beside Optuna. Run `python -m benchmarks.tuning.race --help`."""
