"""How one layer or table is computed in low precision, as torch code. The passes trace it, and calibration runs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...graph.layers import Layer
from ...graph.primitives import in_type, kiln
from ...targets import Target
from .. import groups
from ..formats import FORMATS, TINY, Format
from ..operators import LEVELS
from ..packing import as_pixels, as_result, cast_rows, filter_rows, float_format, gemm, rows_of_panels

UNCHANGED = "float32"  # The kind of a layer that keeps its own type, whatever that is. Profiles store this name.
TENSORS = ("centre", "smoothing", "stored", "scales")
_WIDENED_FILTERS = 2048


@dataclass(frozen=True, eq=False)
class Recipe:
    """`kind` names a format. "int8" has a calibrated range. "int8-rows" finds each row's or image's at run time.

    A linear layer's input may first be moved by `centre` and divided by `smoothing`, channel by channel.
    """

    kind: str
    low: float = -1  # Of the input, after those. For "int8-rows", only whether it is negative counts.
    high: float = 1
    centre: Tensor | None = None
    smoothing: Tensor | None = None
    reason: str = ""  # Why it has more bits than were asked for.
    stored: Tensor | None = None  # The elements and their scales, where calibration has chosen them.
    scales: Tensor | None = None

    @property
    def levels(self) -> tuple[float, int]:
        """The step between two levels, and the level of zero, which padding needs to be exact."""
        low, high = min(self.low, 0), max(self.high, 0)
        scale = max((high - low) / LEVELS, TINY)
        return scale, round(-low / scale)

    def format_on(self, target: Target) -> Format:
        if self.kind == "bfloat16":
            return float_format(torch.bfloat16, target)
        return FORMATS["int8" if self.kind == "int8-rows" else self.kind]


def _encoded(
    recipe: Recipe, format: Format, layer: Layer | None, weight: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As `kiln.encode_weight`. With no layer, the weight is a table."""
    if recipe.stored is not None:
        return recipe.stored, recipe.scales, None
    rows = filter_rows(layer, weight, format) if layer else weight
    if format.encode is None:
        return cast_rows(rows, format), None, None
    return kiln.encode_weight(rows, format.name, recipe.smoothing)


def compute(
    layer: Layer,
    recipe: Recipe,
    target: Target,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ends: Tensor | None = None,
) -> Tensor:
    if recipe.kind == UNCHANGED:
        return _in_float32(layer, x, weight, bias, ends)
    format, given = recipe.format_on(target), x
    if recipe.centre is not None:
        x, shift = x.float() - recipe.centre, (recipe.centre.to(weight.dtype) @ weight).float()
        bias = shift if bias is None else bias + shift
    if recipe.smoothing is not None:
        x = x.float() * (1 / recipe.smoothing)
    stored, scales, totals = _encoded(recipe, format, layer, weight)
    if not target.packs_weights:
        y = _decoding_linear(format, x.to(given.dtype), stored, scales)
        return y if bias is None else y + bias.to(y.dtype)
    if scales is not None and ends is not None:
        experts = (ends <= torch.arange(x.shape[0])[:, None]).sum(1).clamp(max=layer.experts - 1)
        scales = scales.view(layer.experts, -1)[experts]
    if format.activations != torch.uint8:
        y = gemm(layer, format, as_pixels(x.float() if x.dtype == torch.float64 else x), stored, ends)
        return as_result(layer, y if scales is None else y * scales, bias, given)
    assert scales is not None and totals is not None
    if recipe.kind == "int8":
        scale, zero = recipe.levels
        y = gemm(layer, format, as_pixels(kiln.quantize(x, scale, zero)), stored, zero=zero).float() * (scales * scale)
        offsets = totals * -(zero * scale)
        return as_result(layer, y, offsets if bias is None else bias + offsets, given)
    pixels, low, radius, zero = _quantized_by_row(layer, recipe, as_pixels(x.float()))
    # The row's scale comes last: it may be as large or as small as float32 allows.
    y = gemm(layer, format, pixels, stored, zero=zero).float() * (scales / _half_range(layer, zero)) * radius
    return as_result(layer, y + low * totals, bias, given)


def _in_float32(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """ATen may be very slow in 16 bits. A large weight, such as a language model's last, is widened in pieces."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if not layer.is_linear or x.dtype == wide:
        return layer.applied(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide), ends).to(x.dtype)
    y, x = x.new_empty(len(x), weight.shape[1]), x.to(wide)
    for first in range(0, weight.shape[1], _WIDENED_FILTERS):
        some = slice(first, first + _WIDENED_FILTERS)
        y[:, some] = layer.applied(x, weight[:, some].to(wide), None if bias is None else bias[..., some].to(wide))
    return y


def _half_range(layer: Layer, zero: int) -> float:
    """The steps in the radius that `_quantized_by_row` gives."""
    return LEVELS - zero if layer.is_convolution else LEVELS / 2


def _quantized_by_row(layer: Layer, recipe: Recipe, x: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The levels, what level 0 stands for, the radius of the values, and the level of a convolution's padding."""
    if layer.is_convolution:
        zero = 128 if recipe.low < 0 else 0
        radius = x.abs().amax((2, 3), keepdim=True).amax(1, keepdim=True).clamp(min=TINY)
        unit = _unit_for(radius)
        levels = x * unit * (_half_range(layer, zero) / (radius * unit)) + (zero + 0.5)
        return levels.to(torch.uint8), radius * (-zero / _half_range(layer, zero)), radius, zero
    low = x.amin(3, keepdim=True)
    radius = (x.amax(3, keepdim=True) * 0.5 - low * 0.5).clamp(min=TINY)
    unit = _unit_for(radius)
    return ((x * unit - low * unit) * (_half_range(layer, 0) / (radius * unit)) + 0.5).to(torch.uint8), low, radius, 0


def _unit_for(radius: Tensor) -> Tensor:
    """A power of two, times which neither a range nor its reciprocal overflows."""
    return torch.where(radius < 1e-30, 2.0**16, 0.5)


def _decoding_linear(format: Format, x: Tensor, stored: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return (format.padded(x.to(stored.dtype)) @ stored.T).to(x.dtype)
    x = format.padded(x)
    if format.rotates:
        x = (groups.rotated(x.float()) / groups.GROUP).to(x.dtype)
    return kiln.decoding_linear(x, stored, scales, format.name)


def look_up(
    recipe: Recipe, target: Target, table: Tensor, ids: Tensor, dtype: torch.dtype, host: Layer | None
) -> Tensor:
    """With a `host`, the table is that layer's weight too, and `recipe` is the layer's. They then share one copy."""
    if recipe.kind == UNCHANGED:
        return torch.embedding(table, ids)
    format = recipe.format_on(target)
    stored, scales, _ = _encoded(recipe, format, host, table.t() if host else table)
    found = rows_of_panels(format, stored, ids) if host and target.packs_weights else torch.embedding(stored, ids)
    rows = format.weights(found, None if scales is None else torch.embedding(scales[:, None], ids), table.shape[1])
    return in_type(rows.clone() if recipe.smoothing is None else rows * (1 / recipe.smoothing), dtype)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference, over the norm of what was expected."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=TINY))
