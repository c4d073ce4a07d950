"""Sizes as plain data."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

SizeText: TypeAlias = int | str  # A number, or Python source over the names of a plan's symbols.


def evaluate_size(size: SizeText, symbols: Mapping[str, Any]) -> Any:
    return size if isinstance(size, int) else eval(size, {"math": math, "torch": torch, **symbols})
