"""Runs the generated Triton on CPU tensors, through Triton's interpreter. It is for testing, and it is slow.

What the interpreter lacks or gets wrong is supplied here from NumPy and torch: libdevice, bfloat16 and assertions.
"""

import threading
import types
from collections.abc import Callable
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from ...torch_compat import empty_strided_cpu
from . import prelude
from .binaries import argument_types, settings_of
from .device import Start, python_function
from .records import Function, Variant

_LOCK = threading.RLock()  # The interpreter patches Triton while it runs.
_COMBINES: dict[str, Any] = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
_COMBINES |= {"bitwise_or": np.logical_or, "bitwise_and": np.logical_and}
_NUMBERS = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}


class _Queue:
    """Kernels run at once, so there is nothing to wait for."""

    def __init__(self) -> None:
        self.handle, self.fault = self, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None: ...
    def switch(self, stream: int) -> None: ...
    def record(self) -> None: ...
    def wait(self, event: None) -> None: ...


class Interpreter:
    identity = "interpreter"
    processors = 2  # So that small tensors take the paths that large ones take on a GPU.
    max_programs: int | None = 4
    allocate = staticmethod(empty_strided_cpu)

    def queue(self) -> _Queue:
        return _Queue()

    def prepare(self, function: Function, variant: Variant) -> None: ...
    def synchronize(self) -> None: ...

    def can_time(self) -> bool:
        return False

    def seconds(self, run: Callable[[], None], mode: str) -> float:
        raise NotImplementedError("the interpreter's times say nothing about a GPU's")

    def load(self, function: Function, variant: Variant, programs: int) -> Start:
        kernel = InterpretedFunction(python_function(function, _NAMES))
        kinds, settings = argument_types(function, variant), settings_of(function, variant)

        def start(queue: _Queue, *arguments: float) -> None:
            with _LOCK, np.errstate(all="ignore"), mock.patch.multiple(interpreter_builder, **_MENDED):
                _faults.clear()
                kernel[(programs,)](*map(_argument, arguments, kinds), *settings)
                queue.fault = min(_faults, default=0)

        return start


def _argument(value: float, kind: str) -> tl.tensor:
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(np.array([value], _NUMBERS.get(kind, np.uint64)), dtype), dtype)


def _splat(block: tl.block_type, scalar: TensorHandle) -> TensorHandle:
    """The interpreter's own gives a comparison of floats the type of its operands."""
    return TensorHandle(np.full(block.shape, scalar.data.item(), scalar.data.dtype), scalar.dtype.scalar)


def _all_ones(dtype: tl.dtype) -> TensorHandle:
    """The interpreter's own fails for an unsigned type."""
    kind = np.bool_ if dtype.is_bool() else np.dtype(dtype.name)
    return TensorHandle(~np.zeros(1, kind), dtype)


_MENDED: dict[str, Any] = {"create_splat": _splat, "get_all_ones_value": _all_ones}


def _tensor(values: np.ndarray, dtype: tl.dtype, is_block: bool) -> tl.tensor:
    if is_block:
        return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))
    return tl.tensor(TensorHandle(np.reshape(values, 1), dtype), dtype)


def _range(*bounds: tl.tensor | int) -> range:
    """Triton 3.6 turns a bound into an integer in a way that recent NumPy refuses."""
    return range(*(each.handle.data.item() if isinstance(each, tl.tensor) else each for each in bounds))


def _reduce(x: tl.tensor, dim: int, combine: Callable[..., Any], keep_dims: bool) -> tl.tensor:
    values = x.handle.data
    return _tensor(_COMBINES[combine.__name__].reduce(values, dim, values.dtype, keepdims=keep_dims), x.dtype, True)


def _associative_scan(x: tl.tensor, dim: int, combine: Callable[..., Any]) -> tl.tensor:
    return _tensor(_COMBINES[combine.__name__].accumulate(x.handle.data, dim, x.handle.data.dtype), x.dtype, True)


def _largest(x: tl.tensor) -> tl.tensor:
    return _tensor(x.handle.data.max(), x.dtype, False)


_faults: list[int] = []


def _require(condition: tl.tensor, fault: int, message: str = "") -> None:
    if not condition.handle.data.all():
        _faults.append(fault)


def _from_bfloat16(x: tl.tensor) -> tl.tensor:
    return _tensor((x.handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32, x.type.is_block())


def _to_bfloat16(x: tl.tensor) -> tl.tensor:
    rounded = torch.tensor(x.handle.data).bfloat16().view(torch.uint16)
    return _tensor(rounded.numpy(), tl.bfloat16, x.type.is_block())


def _multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, precision: str = "ieee") -> tl.tensor:
    left, right = (_from_bfloat16(x) if x.dtype == tl.bfloat16 else x.to(tl.float32) for x in (left, right))
    return tl.dot(left, right, total, input_precision=precision)


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = torch.round if name == "rint" else getattr(torch, name)

        def call(*operands: tl.tensor) -> tl.tensor:
            values = function(*(torch.tensor(operand.handle.data) for operand in operands)).numpy()
            return _tensor(values, operands[0].dtype, any(operand.type.is_block() for operand in operands))

        return call


def _prelude_names() -> dict[str, Any]:
    """The prelude as plain functions, which call each other and these stand-ins."""
    names: dict[str, Any] = {"tl": tl, "__name__": __name__, "libdevice": _Libdevice()}
    for name, value in vars(prelude).items():
        if isinstance(value, prelude.jit):
            names[name] = types.FunctionType(value.fn.__code__, names, name)
    stand_ins = _range, _reduce, _associative_scan, _largest, _require, _from_bfloat16, _to_bfloat16, _multiply_add
    names.update({function.__name__[1:]: function for function in stand_ins}, require_on_cpu=_require)
    names["begin_kernel"] = names["follow_in_order"]
    return names


_NAMES = _prelude_names()
