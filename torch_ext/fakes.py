"""Remembers the fake results of operators, so that repeated layers are traced and rewritten sooner."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .torch_compat import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    copy_of_fake,
    describe_as_inputs,
    detect_fake_mode,
    enable_python_dispatcher,
    is_plain_tensor,
    new_symbols,
    raw_expression_of,
    schema_of,
)

_LITERALS = (int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class UnknownFacts(Exception):
    """There is more to know of a value than its type and layout."""


def _is_ordinary_fake(value: Any) -> bool:
    return type(value) is FakeTensor and value.constant is None and is_plain_tensor(value)


def facts_of(value: Any) -> Hashable:
    if _is_ordinary_fake(value):
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return (
            value.dtype,
            value.fake_device,
            *(each if isinstance(each, int) else raw_expression_of(each) for each in sizes),
        )
    if isinstance(value, list | tuple):
        return list, *map(facts_of, value)
    if isinstance(value, torch.SymInt):
        return raw_expression_of(value)
    if value is None or isinstance(value, _LITERALS):
        return repr(value)
    raise UnknownFacts


@functools.cache
def _follows_from_layouts(target: Any) -> bool:
    is_ours = (
        isinstance(target, OpOverload) and target.namespace in ("aten", "kiln") and not schema_of(target).is_mutable
    )
    return is_ours and not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(target.tags)


def recall_fake(known: dict[Hashable, Any], call: tuple[Any, Any, Any], compute: Callable[[], Any]) -> Any:
    """The fake result of an operator, its arguments and its keywords. Repeated layers make the same calls.

    With symbolic sizes, torch takes a millisecond to build one even from its own cache, and a copy takes a fiftieth of
    that. A copy has the right layout, but not the right storage.
    """
    target, args, kwargs = call
    try:
        key = _follows_from_layouts(target) and (target, facts_of(args), facts_of([*kwargs.items()]))
    except UnknownFacts:
        key = False
    if key in known:
        return copy_of_fake(known[key])
    result = compute()
    if key and _is_ordinary_fake(result):
        known[key] = copy_of_fake(result)
    return result


class _RecallingMode(FakeTensorMode):
    known: dict[Hashable, Any] | None = None

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = functools.partial(super().dispatch, func, types, args, kwargs or {})
        return compute() if self.known is None else recall_fake(self.known, (func, args, kwargs or {}), compute)


def capture_quickly(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
) -> GraphModule | None:
    """As `capture_fakes`, and far sooner, for those of `fake_mode_with_symbols`. None if it writes to a tensor."""
    mode: Any = detect_fake_mode(fakes)
    mode.known = {}  # Only a trace that looks at no storage can use it.
    try:
        with torch.no_grad(), enable_python_dispatcher(), mode:
            module: GraphModule = make_fx(function, dict(decompositions))(*fakes)
    finally:
        mode.known = None
    if any(isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable for node in module.graph.nodes):
        return None
    module.graph.eliminate_dead_code()
    describe_as_inputs(module.graph.find_nodes(op="placeholder"))
    return module


def fake_mode_with_symbols(*hints: int) -> tuple[FakeTensorMode, list[torch.SymInt]]:
    environment, symbols = new_symbols(*hints)
    return _RecallingMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True), symbols
