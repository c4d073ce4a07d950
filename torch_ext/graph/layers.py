"""One view of the nodes that multiply by a weight (linear layers, experts and convolutions), and each one's tactic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node

from ..torch_compat import hint_of
from .nodes import argument
from .primitives import kiln
from .values import is_contiguous, is_plain, is_static, value_of

aten = torch.ops.aten
LAYERS = (aten.mm.default, aten.addmm.default, aten.convolution.default, kiln.grouped_mm.default)
PACKED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
PANEL = 16  # The filters that packed weights interleave.


def is_depthwise(channels: object, filters: object, groups: object) -> bool:
    return channels == filters == groups != 1


@dataclass(frozen=True)
class Tactic:
    """A "plain" routine reads weights and channels-first images where they lie. "library" is ATen."""

    routine: Literal["plain", "packed", "library"] = "plain"
    winograd: int = 0  # The side of an output tile.
    vectors: int = 0  # The microkernel's width. Here and in the next, 0 leaves it to the routine.
    row_parts: int = 0  # The threads that divide the rows.


def tactic_of(node: Node) -> Tactic:
    tactic: Tactic = node.meta.get("tactic", Tactic()) if node.target in LAYERS else Tactic()
    return tactic


def set_tactic(node: Node, tactic: Tactic) -> None:
    node.meta["tactic"] = tactic


@dataclass(frozen=True)
class Layer:
    """A linear layer's weight is [depth, filter], with experts in front. Dimension 1 of the result is the filter."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    ends: Node | None = None  # Of each expert's rows.

    @property
    def is_convolution(self) -> bool:
        return bool(self.stride)

    @property
    def is_linear(self) -> bool:
        return not (self.is_convolution or self.ends)

    @property
    def filters(self) -> int:
        return value_of(self.weight).shape[0 if self.is_convolution else -1]

    @property
    def experts(self) -> int:
        return len(value_of(self.weight)) if self.ends else 1

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.weight).dtype

    @property
    def depth(self) -> int:
        return value_of(self.weight).numel() // self.filters // self.experts

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(value_of(self.weight).shape[2:]) if self.is_convolution else ()

    @property
    def window(self) -> list[list[int]]:
        """The kernel, stride, padding and dilation, as those of a 2-D convolution."""
        settings = (self.kernel, 1), (self.stride, 1), (self.padding, 0), (self.dilation, 1)
        return [[neutral, neutral, *sizes][-2:] for sizes, neutral in settings]

    @property
    def channels(self) -> int:
        return self.depth // math.prod(self.kernel) * self.groups

    @property
    def pixels(self) -> int:
        """Of all images, or a product's rows, at the traced sizes."""
        return math.prod(map(hint_of, value_of(self.node).shape)) // self.filters

    @property
    def is_depthwise(self) -> bool:
        return is_depthwise(self.channels, self.filters, self.groups)

    @property
    def has_channels_last(self) -> bool:
        """Whether eager's result has. With one pixel or one channel, only a stride that addresses nothing tells."""
        result = value_of(self.node)
        return result.ndim == 4 and (not is_contiguous(result) or hint_of(result.stride()[3]) > 1)

    @property
    def suits_winograd(self) -> bool:
        fills_groups = self.dtype == torch.float32 or self.channels % 2 == 0  # A K group of float16 is two channels.
        return fills_groups and (self.kernel, self.stride, self.dilation, self.groups) == ((3, 3), (1, 1), (1, 1), 1)

    def operands(self, read: Callable[[Node], Any]) -> list[Any]:
        """The values of the input, the weight, the bias and the ends."""
        return [each and read(each) for each in (self.x, self.weight, self.bias, self.ends)]

    def applied(self, x: Any, weight: torch.Tensor, bias: torch.Tensor | None, ends: Any = None) -> torch.Tensor:
        if self.ends:
            return kiln.grouped_mm(x, weight, ends)
        if not self.is_convolution:
            return x @ weight if bias is None else torch.addmm(bias, x, weight)
        settings = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        return aten.convolution(x, weight, bias, *settings)


def layer_of(node: Node, anywhere: bool = False) -> Layer | None:
    """Its weight has a static shape, and a bias is one number a filter. Unless `anywhere`, it can be packed."""
    if node.target not in LAYERS or node.kwargs:
        return None
    operands: Any = node.args
    floats = operands[:2] if node.target is kiln.grouped_mm.default else node.all_input_nodes
    if not all(_suits(x, anywhere) and value_of(x).dtype == value_of(node).dtype for x in (node, *floats)):
        return None
    if node.target is kiln.grouped_mm.default:
        layer = Layer(node, operands[0], operands[1], None, ends=operands[2])
    elif node.target is aten.convolution.default:
        rank = value_of(node).ndim - 2
        stride, padding, dilation = (tuple(each * rank)[:rank] for each in operands[3:6])
        if argument(node, "transposed") or rank > 2:
            return None
        layer = Layer(node, operands[0], operands[1], operands[2], stride, padding, dilation, operands[8])
    else:
        layer = Layer(node, operands[-2], operands[-1], operands[0] if len(operands) == 3 else None)
    if not is_static(value_of(layer.weight).shape):
        return None
    if layer.bias and [*map(hint_of, value_of(layer.bias).shape)] != [layer.filters]:
        return None
    return layer


def _suits(node: Node, anywhere: bool) -> bool:
    if not is_plain(node) or not all(map(hint_of, (value := value_of(node)).shape)):
        return False
    return value.is_floating_point() if anywhere else value.is_cpu and value.dtype in PACKED_TYPES
