"""A loaded program as one operator in a graph that `torch.compile` traces."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.sizes import evaluate_size
from .signature import Signature

_LIBRARY = torch.library.Library("kiln_programs", "DEF")
_LIBRARY.define("call(int handle, Tensor[] tensors) -> Tensor[]")
call = torch.ops.kiln_programs.call.default
NOT_EXPORTED = "A loaded program cannot be exported as a part of another. Export the original model."

_programs: dict[int, tuple[weakref.ref[Any], Callable[..., list[Tensor]], Signature, set[int]]] = {}
_handles = itertools.count()


def register(method: Any, signature: Signature, weights: Iterable[Tensor]) -> int:
    """The program whose `method` it is can still die. A `WeakMethod` would print an error if that came at exit."""
    handle = next(_handles)
    _programs[handle] = weakref.ref(method.__self__), method.__func__, signature, set(map(_address, weights))
    weakref.finalize(method.__self__, _programs.pop, handle).atexit = False
    return handle


@torch.library.impl("kiln_programs::call", "CompositeExplicitAutograd", lib=_LIBRARY)
def _run(handle: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Compilers may overwrite an operator's results, so those share no memory with anything that lasts."""
    program, run, _, weights = _programs[handle]
    results, taken = run(program(), tensors), weights | set(map(_address, tensors))
    for position, result in enumerate(results):
        if _address(result) in taken or result.storage_offset() or not result.is_contiguous():
            results[position] = result.clone(memory_format=torch.contiguous_format)
        taken.add(_address(result))
    return results


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@torch.library.register_fake("kiln_programs::call", lib=_LIBRARY)
def _trace(handle: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    signature = _programs[handle][2]
    sizes = signature.sizes_for(tensors)
    return [
        tensors[0].new_empty(
            [evaluate_size(size, sizes) for size in output.shape],
            dtype=getattr(torch, output.dtype.removeprefix("torch.")),
        )
        for output in signature.outputs or ()
    ]
