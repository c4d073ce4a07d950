"""Runs graph nodes in ATen: as eager would, or with rounding errors of our own to see how far they carry."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..graph.nodes import is_elementwise, is_random, is_uninitialized, is_view, written_by, written_nodes
from ..ir.dtypes import HALVES
from ..torch_compat import is_plain_tensor
from .rehearsal import map_memory

# Relative to the value. A half-precision operator rounds once; a wider one may add up many roundings.
_NOISE = {torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7, torch.float32: 2.0**-17, torch.float64: 2.0**-46}


def evaluate(nodes: Sequence[Node], given: Mapping[Node, Any], trial: int | None = None) -> dict[Node, Any]:
    """The values of `nodes`, and of the `given` ones after them. The given tensors themselves are not written.

    Trial 0 keeps half precision in float32. Later ones also disturb every value, each even one against the one before.
    """
    written = written_nodes(nodes)
    values = {node: map_memory(value, torch.clone) if node in written else value for node, value in given.items()}
    if trial is not None:
        values = {node: _widened(value) for node, value in values.items()}
    noise = _Noise(trial) if trial else None
    for node in nodes:
        operands = {source: values[source] for source in node.all_input_nodes}
        rounds = not (is_view(node) or written_by(node))
        if noise and rounds and not is_elementwise(node) and _gives_only_floats(node):
            # A sum's error follows its terms, however small the total is.
            operands = {source: noise.disturb(value, source.meta.get("val")) for source, value in operands.items()}
        result = _call(node, operands, widen=trial is not None)
        values[node] = noise.disturb(result, node.meta.get("val")) if noise and rounds else result
    return values


def _call(node: Node, operands: Mapping[Node, Any], widen: bool) -> Any:
    is_bit_cast = node.target is torch.ops.aten.view.dtype

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return operands[leaf].to(leaf.meta["val"].dtype) if is_bit_cast else operands[leaf]
        is_half = isinstance(leaf, torch.dtype) and leaf in HALVES
        return torch.float32 if widen and is_half and not is_bit_cast else leaf

    args, kwargs = map_aggregate((node.args, node.kwargs), argument)
    if is_random(node):  # A draw is then the same in every version of the graph, whatever draws precede it.
        torch.default_generator.manual_seed(zlib.crc32(node.name.encode()))
    assert callable(node.target)
    result = node.target(*args, **kwargs)
    if is_uninitialized(node):
        result = map_memory(result, torch.zeros_like)
    return _widened(result) if widen else result


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return map_memory(value, torch.Tensor.float) if is_plain_tensor(value) and value.dtype in HALVES else value


def _gives_only_floats(node: Node) -> bool:
    """Not so an arg reduction, whose ties between equal operands must resolve exactly as in eager."""
    value = node.meta.get("val")
    parts = value if isinstance(value, list | tuple) else [value]
    return all(part.is_floating_point() for part in parts if isinstance(part, torch.Tensor))


class _Noise:
    def __init__(self, trial: int) -> None:
        self.generator = torch.Generator().manual_seed((trial + 1) // 2)
        self.sign = (-1) ** trial

    def disturb(self, value: Any, declared: Any) -> Any:
        if not is_plain_tensor(value) or (size := _NOISE.get(getattr(declared, "dtype", torch.bool))) is None:
            return value  # The tensors of a tuple have their turn when they are taken out of it.

        def disturbed(memory: torch.Tensor) -> torch.Tensor:
            shares = torch.empty_like(memory, device="cpu").uniform_(-size, size, generator=self.generator)
            return memory * (1 + self.sign * shares.to(memory.device))

        return map_memory(value, disturbed)
