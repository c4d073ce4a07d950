"""The default policy as a sampler for Optuna's studies. This package needs `optuna`."""

from .sampler import KilnSampler

__all__ = ["KilnSampler"]
