"""The table of weight formats. A new one is a row here, and a microkernel in cpp/routines/gemm/gemm_<name>.cpp.

A filter is stored as a run of K groups. For the CPU, 16 filters are then interleaved into a panel. That layout suits
every vector width, so an exported program's weights need no repacking on another CPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph.layers import PANEL
from . import groups

TINY = torch.finfo(torch.float32).tiny
_HEADROOM = 2.0**-10  # On bytes that meet floats, so that their sums overflow no sooner than the result does.


@dataclass(frozen=True)
class Format:
    """A weight is its decoded value times its filter's scale."""

    name: str
    storage: torch.dtype
    group: int = 1  # The weights of a filter in one K group.
    group_elements: int = 1  # The elements that hold them, with their scales.
    interleaved: int = 1  # Elements of one filter that lie side by side in a panel.
    activations: torch.dtype = torch.float32
    # From float32 [filter, depth] to the elements and the scales. With none, weights are only cast and have no scales.
    encode: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    decode: Callable[[Tensor], Tensor] = Tensor.float
    rotates: bool = False  # It holds `groups.rotated` weights, and its microkernel rotates and quantizes activations.
    option: str | None = None  # The value of `quantize` that asks for it.

    @property
    def routine(self) -> str:
        return f"gemm_{self.name.replace('-', '_')}"

    @property
    def bits(self) -> float:
        """For a weight, with its share of its group's scales."""
        return 8 * self.storage.itemsize * self.group_elements / self.group

    def padded(self, rows: Tensor) -> Tensor:
        """With zeros up to a whole K group."""
        return F.pad(rows, (0, -rows.shape[-1] % self.group)) if rows.shape[-1] % self.group else rows

    def pack(self, stored: Tensor, parts: int = 1) -> Tensor:
        """From [filter, element] to [panel, depth, filter, interleaved]. Each group or expert starts a panel."""
        filters, length = len(stored) // parts, stored.shape[1]
        if filters % PANEL:
            stored = F.pad(stored.reshape(parts, filters, length), (0, 0, 0, -filters % PANEL))
        return stored.reshape(-1, PANEL, length // self.interleaved, self.interleaved).transpose(1, 2).contiguous()

    def unpack(self, panels: Tensor, parts: int, filters: int) -> Tensor:
        """As [part, filter, element]."""
        return panels.transpose(1, 2).reshape(parts, -1, panels.shape[1] * self.interleaved)[:, :filters]

    def weights(self, stored: Tensor, scales: Tensor | None, depth: int) -> Tensor:
        """What the elements [..., element] and their scales [..., 1] stand for, in float32."""
        rows = self.decode(stored) if scales is None else self.decode(stored) * scales
        return (groups.rotated(rows) / groups.GROUP if self.rotates else rows)[..., :depth]


def _encode_bytes(rows: Tensor, unit: float = 1) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1).clamp(min=TINY) / 127
    return (rows / scales[:, None]).round().to(torch.int8), scales / unit


def _decode_affine_nibbles(stored: Tensor) -> Tensor:
    """Each group is a float for its scale, one for its offset, and 16 bytes of levels."""
    parts = stored.unflatten(-1, (-1, 24))
    header = parts[..., :8].contiguous().view(torch.float32)
    return (groups.nibbles_of(parts[..., 8:]) * header[..., :1] + header[..., 1:]).flatten(-2)


def _in_groups(name: str, bits: int, option: str | None = None) -> Format:
    encode, decode = functools.partial(groups.encode, bits=bits), functools.partial(groups.decode, bits=bits)
    return Format(name, torch.uint8, 64, 4 + 8 * bits, 4, encode=encode, decode=decode, rotates=True, option=option)


_ROWS = (
    Format("float32", torch.float32),
    Format("float16", torch.float16, 2, 2),
    Format("bfloat16", torch.bfloat16, 2, 2, 2, option="bfloat16"),
    Format("bfloat16-pairs", torch.bfloat16, 2, 2, 2, torch.bfloat16),  # For CPUs that multiply them.
    Format("int8", torch.int8, 4, 4, 4, torch.uint8, _encode_bytes, option="int8"),
    Format(
        "int8-weights",
        torch.int8,
        4,
        4,
        encode=functools.partial(_encode_bytes, unit=_HEADROOM),
        decode=lambda stored: stored.float() * _HEADROOM,
        option="int8-weights",
    ),
    _in_groups("int8-groups", 8),
    _in_groups("int6", 6),
    _in_groups("int4", 4, option="int4"),
    Format("int4-weights", torch.uint8, 32, 24, 4, decode=_decode_affine_nibbles),  # Only imported, never chosen.
)
FORMATS = {row.name: row for row in _ROWS}
OPTIONS = tuple(row.option for row in _ROWS if row.option)
