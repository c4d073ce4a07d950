"""The fake tensors in `node.meta["val"]`: comparing and computing them without adding a guard."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..fakes import recall_fake
from ..torch_compat import FakeTensor, FakeTensorMode, enable_python_dispatcher, expression_of, hint_of

Size = int | torch.SymInt
_INFERRED = "kiln_inferred"  # An attribute of a graph, so that what `infer` has found dies with it.


def value_of(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_plain(node: Node) -> bool:
    """Whether the node is an ordinary dense tensor whose sizes do not depend on data."""
    value: Any = node.meta.get("val")
    if not is_strided(value) or value.is_quantized or value.is_conj() or value.is_neg():
        return False
    sizes = (*value.shape, *value.stride(), value.storage_offset())
    return all(type(size) is int or _is_backed(expression_of(size)) for size in sizes)


@functools.lru_cache(4096)
def _is_backed(size: Any) -> bool:
    return not free_unbacked_symbols(size)


def has_plain_operands(node: Node) -> bool:
    return all(
        is_plain(x) or isinstance(x.meta.get("val"), torch.SymInt | torch.SymFloat) for x in node.all_input_nodes
    )


def is_static(sizes: Sequence[object]) -> bool:
    return all(type(size) is int for size in sizes)


def known_equal(a: Size, b: Size) -> bool:
    return a == b if type(a) is int and type(b) is int else statically_known_true(a == b)


def all_equal(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(known_equal, a, b))


def same_type(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether shape, dtype and device agree."""
    return a.dtype == b.dtype and all_equal(a.shape, b.shape) and a.device == b.device


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape agree in the strides that address anything."""
    if any(known_equal(size, 0) for size in a.shape):
        return True
    return all(known_equal(size, 1) or known_equal(x, y) for size, x, y in zip(a.shape, a.stride(), b.stride()))


def same_offset(a: torch.Tensor, b: torch.Tensor) -> bool:
    return known_equal(a.storage_offset(), b.storage_offset())


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two views of one memory would show the same elements at the same indices."""
    return same_type(a, b) and same_strides(a, b) and same_offset(a, b)


def identical_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape agree in their offset and all strides, those of unit dimensions too."""
    return all_equal(a.stride(), b.stride()) and same_offset(a, b)


def is_contiguous(value: torch.Tensor) -> bool:
    expected: Any = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride())):
        if not known_equal(size, 1) and not known_equal(stride, expected):
            return False
        expected = expected * size
    return True


def memory_order(value: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in, at the traced sizes."""
    return sorted(range(value.ndim), key=lambda dim: -hint_of(value.stride()[dim]))


def has_overlapping_windows(value: torch.Tensor) -> bool:
    """Whether, at the traced sizes, elements may share memory in another way than by being expanded."""
    dims = sorted((hint_of(stride), hint_of(size)) for size, stride in zip(value.shape, value.stride()))
    reach = 0
    for stride, size in dims:
        if size > 1 and stride <= reach:
            return stride > 0
        reach += stride * max(size - 1, 0)
    return False


def set_value(node: Node, value: torch.Tensor | torch.SymInt) -> None:
    node.meta["val"] = value
    # The partitioner reads this older description too.
    if (summary := node.meta.pop("tensor_meta", None)) is not None and isinstance(value, torch.Tensor):
        fields = {"shape": value.shape, "dtype": value.dtype, "stride": value.stride(), "memory_format": None}
        node.meta["tensor_meta"] = summary._replace(**fields)


def fake_mode_of(graph: Graph) -> FakeTensorMode:
    for node in graph.nodes:
        if node.op != "get_attr" and isinstance(value := node.meta.get("val"), FakeTensor):
            return value.fake_mode
    return FakeTensorMode()


def without_guards(mode: FakeTensorMode) -> AbstractContextManager[Any]:
    return mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()


def infer(node: Node, mode: FakeTensorMode, overrides: Mapping[Node, Any] | None = None) -> Any:
    """Run a call on the fake values of its arguments, or on those in `overrides`.

    Guards are suppressed, so the caller must know that the call is valid at every size.
    """

    def given(source: Node) -> Any:
        return overrides[source] if overrides and source in overrides else source.meta["val"]

    def lookup(source: Node) -> Any:
        value = given(source)
        if isinstance(value, torch.Tensor) and getattr(value, "fake_mode", None) is not mode:
            # Tracing describes constants in a mode of their own, and modes do not mix.
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return value

    def compute() -> Any:
        assert callable(node.target)
        with mode, without_guards(mode), enable_python_dispatcher(), torch.no_grad():
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lookup)
            return node.target(*args, **kwargs)

    known = vars(node.graph).setdefault(_INFERRED, {})
    return recall_fake(known, (node.target, *torch.fx.map_arg((node.args, node.kwargs), given)), compute)


def infer_static_view(node: Node) -> torch.Tensor | None:
    """A meta tensor laid out as a view's result, if all is static. This is a hundred times cheaper than `infer`."""
    inputs = node.all_input_nodes
    source = value_of(inputs[0])
    shape, strides, offset = source.shape, source.stride(), source.storage_offset()
    if len(inputs) > 1 or not is_static((*shape, *strides, offset)):
        return None
    assert callable(node.target)
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    stand_in = torch.empty(extent, dtype=source.dtype, device="meta").as_strided(shape, strides, offset)
    return node.target(stand_in, *node.args[1:], **node.kwargs)


def devices_of(node: Node) -> list[torch.device]:
    """Of each tensor in the node's value."""
    value = node.meta.get("val")
    parts = value if isinstance(value, tuple | list) else [value]
    return [part.device for part in parts if isinstance(part, torch.Tensor)]
