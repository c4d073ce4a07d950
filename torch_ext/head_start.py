"""Starts building the routines that Dynamo's graph will probably need, while tracing leaves the other cores idle."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from .cpp import libraries
from .options import Options
from .toolchain import SettingError, current_toolchain
from .toolchain.pool import POOL

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_ATTENTION = {"scaled_dot_product_attention"}
_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


def start_common_routines() -> None:
    """Nearly every model needs these two. A cache that has the runner has served a model before, and is left alone."""
    with contextlib.suppress(SettingError):  # The first graph raises it.
        if (toolchain := current_toolchain()) and not libraries.is_cached(toolchain, libraries.RUNNER):
            for name in libraries.RUNNER, "matmul":
                libraries.start_routine(toolchain, name, is_guess=True)


@contextlib.contextmanager
def building_likely_routines(module: GraphModule, options: Options) -> Iterator[None]:
    """A wrong guess costs only time."""
    names = dict.fromkeys(name for node in module.graph.nodes for name in _likely_routines(node, options))
    has_host_values = any(getattr(node.meta.get("example_value"), "is_cpu", False) for node in module.graph.nodes)
    if options.target != "triton" and has_host_values and (toolchain := current_toolchain()):
        for name in libraries.RUNNER, *names, *["fingerprint"] * options.freeze:
            libraries.start_routine(toolchain, name, is_guess=True)
    try:
        yield
    finally:
        POOL.drop_guesses()


def _likely_routines(node: Node, options: Options) -> Iterator[str]:
    value, called = node.meta.get("example_value"), getattr(node.target, "__name__", node.target)
    if not (node.op.startswith("call") and isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in _NAMES):
        return
    kind = _NAMES[value.dtype]
    suffix = "" if value.dtype == torch.float32 else f"_{kind}"
    if called in _ATTENTION:
        yield from ("attention", *["attention_gradient"] * value.requires_grad)
    elif called in _PRODUCTS | _CONVOLUTIONS and options.freeze:
        yield from [] if options.quantize else [f"gemm_{kind}"]
    elif called in _PRODUCTS:
        yield f"matmul{suffix}"
    elif called in _CONVOLUTIONS:
        yield from (f"convolution{suffix}", "weight_gradient" if value.requires_grad else f"gemm_{kind}")
    if called == "conv2d" and not value.requires_grad and node.args[6:] not in ((), (1,)):  # It has groups.
        yield "packed_depthwise"
