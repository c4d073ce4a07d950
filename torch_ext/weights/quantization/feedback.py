"""Calibrated int4, with error feedback after Frantar et al. 2022 (GPTQ).

The weights are rounded one input channel at a time. Each rounding error is then made up for by the channels that are
still to come, as far as the inputs' correlations allow.
"""

import math
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.layers import Layer
from .. import groups
from ..formats import FORMATS
from ..groups import GROUP, Ranges
from ..operators import evening
from .observers import require_finite
from .recipes import Recipe

_FORMAT, _BITS = FORMATS["int4"], 4
_DAMPING = 0.1  # Of the mean input's power. A few thousand rows show the correlations only roughly.
_HEADROOM = 1.2  # Feedback makes some groups wider than any was at first.
_BLOCK = 4 * GROUP  # Errors reach later blocks in one product.


class FeedbackObserver:
    """Sums the products of a linear layer's input channels. They are symmetric, so strips of one triangle are kept.

    Those of all layers are as large as the model, so between batches they wait in a temporary file.
    """

    def __init__(self, layer: Layer, weight: Tensor) -> None:
        self.rows, self.starts = weight.t(), range(0, layer.depth, _BLOCK)
        self.shapes = [(min(_BLOCK, layer.depth - start), layer.depth - start) for start in self.starts]
        folder = tempfile.TemporaryDirectory(prefix="kiln-calibration-")
        self.path = Path(folder.name, "products")
        weakref.finalize(self, folder.cleanup)
        np.zeros(sum(map(math.prod, self.shapes)), np.float32).tofile(self.path)

    def _read(self) -> tuple[np.ndarray, list[Tensor]]:
        """All the sums, and the strips that are views of them."""
        sums = np.fromfile(self.path, np.float32)
        parts = torch.from_numpy(sums).split([*map(math.prod, self.shapes)])
        return sums, [part.view(shape) for part, shape in zip(parts, self.shapes)]

    def observe(self, x: Tensor) -> None:
        x, (sums, strips) = require_finite(x.float()), self._read()
        for start, strip in zip(self.starts, strips):
            strip.addmm_(x[:, start : start + _BLOCK].T, x[:, start:])
        with self.path.open("r+b") as file:
            file.write(sums.data)

    def recipe(self, method: str) -> Recipe:
        """`method` is for ranges of activations, which int4 finds at run time."""
        upper = torch.cat([F.pad(strip, (start, 0)) for start, strip in zip(self.starts, self._read()[1])]).triu_()
        products, powers = upper + upper.triu(1).T, upper.diagonal()
        if not 0 < powers.mean() < torch.inf:
            return Recipe("int4", reason="calibration saw only zeros")
        loudness = (powers / powers.mean()).clamp(min=1e-2).sqrt()
        smoothing = (loudness * evening(self.rows)).sqrt()
        products = _FORMAT.padded(_FORMAT.padded(products / smoothing / smoothing[:, None]).T)
        products = groups.rotated(groups.rotated(products / products.diagonal().mean()).T)
        stored, scales = _round_with_feedback(groups.rotated(_FORMAT.padded(self.rows.float() * smoothing)), products)
        return Recipe("int4", smoothing=smoothing, stored=stored, scales=scales)


def _round_with_feedback(rows: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    products.diagonal().add_(_DAMPING * products.diagonal().mean())
    # Row i of this upper factor of the inverse says how the later channels make up for an error in channel i.
    lower = torch.linalg.cholesky(products.flip(0, 1))
    shares = torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False).flip(0, 1)
    shares = shares / shares.diagonal()[:, None]
    widest = groups.best_ranges(rows.unflatten(1, (-1, GROUP)), _BITS).scales.amax(1, keepdim=True)
    units = widest * (_HEADROOM / 255)
    channels, found = rows.T.contiguous(), []  # Each channel is replaced by its levels.
    for block in range(0, len(channels), _BLOCK):
        end = min(block + _BLOCK, len(channels))
        errors = torch.empty(end - block, len(rows))
        for channel in range(block, end):
            if channel % GROUP == 0:
                group = channels[channel : channel + GROUP].T.contiguous()[:, None]
                found.append(groups.in_bytes(groups.best_ranges(group, _BITS), units, _BITS))
                ranges = Ranges(*(each.flatten() for each in found[-1]))
            levels = ranges.levels(channels[channel], _BITS)
            error = torch.addcmul(channels[channel], ranges.zeros - levels, ranges.scales, out=errors[channel - block])
            channels[channel + 1 : end].addr_(shares[channel, channel + 1 : end], error, alpha=-1)
            channels[channel] = levels
        channels[end:].addmm_(shares[block:end, end:].T, errors, alpha=-1)
    ranges = Ranges(*(torch.cat(each, 1) for each in zip(*found)))
    return groups.joined(channels.T.unflatten(1, (-1, GROUP)), ranges, units, _BITS)
