"""The element types that generated code stores, and the types that it computes in."""

import torch

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SUPPORTED = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)
BITS = torch.bits1x8  # Booleans, eight to a byte. Strides and offsets count bits, and each row starts on a byte.


def computed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else torch.bool if dtype == BITS else dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lowest(dtype: torch.dtype) -> float:
    return False if dtype == torch.bool else -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return True if dtype == torch.bool else torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max
