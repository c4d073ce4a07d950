"""From a function's source to a cubin. It needs no GPU, and Triton keeps what it builds in a cache of its own."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend

from ...system import usable_cores
from . import prelude
from .device import python_function
from .records import Function, Variant

_TYPES = {
    torch.bool: "i8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_OPTIONS = {
    "enable_fp_fusion": False,  # A contracted `x * scale - top` is not zero at the top, and overflows a softmax.
    "enable_reflect_ftz": False,  # Eager keeps denormals.
    "debug": True,  # Or assertions are left out.
    "sanitize_overflow": False,  # Integers wrap.
}
# ptxas 12.8 and 12.9 can lose the constant of an addition of two packed 16-bit integers. So they get one at a time.
_PACKED_INTEGERS = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+(\S+), (\S+), (\S+);")
_IN_HALVES = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \4; mov.b32 {b0, b1}, \5; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)
triton.knobs.compilation.store_binary_only = False  # Or there would be no PTX to look at.
# Triton parses Python, which older interpreters cannot do in two threads at once (CPython's issue 106905).
_CAN_BUILD_IN_THREADS = sys.version_info >= (3, 11, 8)


def argument_types(function: Function, variant: Variant) -> list[str]:
    sizes = ["i64" if variant.is_wide else "i32"] * len(function.hints)
    return [*(f"*{_TYPES[dtype]}" for dtype in function.pointers), *sizes, *["fp64"] * function.floats]


def settings_of(function: Function, variant: Variant) -> Sequence[Any]:
    """The arguments that are fixed when it is compiled."""
    precision = ["tf32" if variant.allows_tf32 else "tf32x3"] if function.shapes else []
    return (*variant.shape.blocks, tl.int64 if variant.is_wide else tl.int32, *precision)


def starts_early(capability: int) -> bool:
    """From Hopper on, a kernel can be set up while the one before it runs: programmatic dependent launch."""
    return capability >= 90


def build(function: Function, variant: Variant, capability: int) -> CompiledKernel:
    """`capability` is 80 for sm_80."""
    begin = prelude.await_predecessor if starts_early(capability) else prelude.follow_in_order
    jitted = prelude.jit(python_function(function, vars(prelude) | {"begin_kernel": begin}))
    types, settings = argument_types(function, variant), settings_of(function, variant)
    source = ASTSource(
        jitted,
        signature=dict(zip(jitted.arg_names, [*types, *["constexpr"] * len(settings)], strict=True)),
        constexprs=dict(zip(jitted.arg_names[len(types) :], settings)),
        attrs={(number,): [["tt.divisibility", 16]] for number, holds in enumerate(variant.multiples) if holds},
    )
    options = {**_OPTIONS, "num_warps": variant.shape.warps, "num_stages": variant.shape.stages}
    target = GPUTarget("cuda", capability, 32)
    kernel = triton.compile(source, target=target, options=options)
    ptx, count = _PACKED_INTEGERS.subn(_IN_HALVES, kernel.asm["ptx"])
    if count:
        backend = make_backend(target)
        kernel.asm.update(ptx=ptx, cubin=backend.make_cubin(ptx, {}, backend.parse_options(options), capability))
    return kernel


class Builder:
    """Builds each variant once, in the background where Python allows it."""

    def __init__(self, capability: int) -> None:
        self._capability = capability
        self._pool = ThreadPoolExecutor(usable_cores(), thread_name_prefix="kiln-triton")
        self._builds: dict[tuple[str, Variant], Callable[[], CompiledKernel]] = {}

    def start(self, function: Function, variant: Variant) -> Callable[[], CompiledKernel]:
        """What waits for the kernel."""
        key = function.name, variant
        if key not in self._builds:
            job = functools.partial(build, function, variant, self._capability)
            self._builds[key] = self._pool.submit(job).result if _CAN_BUILD_IN_THREADS else functools.cache(job)
        return self._builds[key]
