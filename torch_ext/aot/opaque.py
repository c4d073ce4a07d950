"""A loaded program as one operator in a graph that `torch.compile` traces."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_compat import evaluate_size
from .signature import Signature

_LIBRARY = torch.library.Library("kiln_programs", "DEF")
_LIBRARY.define("call(int handle, Tensor[] tensors) -> Tensor[]")
call = torch.ops.kiln_programs.call.default

_programs: dict[int, tuple[weakref.WeakMethod[Any], Signature]] = {}
_handles = itertools.count()


def register(method: Callable[[Sequence[Tensor]], list[Tensor]], signature: Signature) -> int:
    handle = next(_handles)
    _programs[handle] = weakref.WeakMethod(method, lambda _: _programs.pop(handle)), signature
    return handle


@torch.library.impl("kiln_programs::call", "CompositeExplicitAutograd", lib=_LIBRARY)
def _run(handle: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results may share no memory with its operands or with each other."""
    results, seen = _programs[handle][0]()(tensors), {each.untyped_storage().data_ptr() for each in tensors}  # type: ignore[misc]
    for position, result in enumerate(results):
        if (address := result.untyped_storage().data_ptr()) in seen or result.storage_offset():
            results[position] = result.clone()
        seen.add(address)
    return results


@torch.library.register_fake("kiln_programs::call", lib=_LIBRARY)
def _trace(handle: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    signature = _programs[handle][1]
    sizes = signature.sizes_for(tensors)
    return [
        tensors[0].new_empty_strided(
            *([evaluate_size(size, sizes) for size in each] for each in (output.shape, output.strides)),
            dtype=getattr(torch, output.dtype.removeprefix("torch.")),
        )
        for output in signature.outputs or ()
    ]
