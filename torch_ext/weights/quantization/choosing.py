"""Chooses each site's recipe where calibration has not."""

import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...graph.frozen import Frozen
from ...graph.layers import PANEL, Layer, tactic_of
from ...graph.nodes import argument, family_of, first_input, is_elementwise, is_view
from ...graph.ties import is_tied
from ...graph.values import value_of
from ...graph.views import RESHAPES
from ...targets import Target
from ..formats import FORMATS
from ..operators import MAX_INTEGER_DEPTH
from .recipes import UNCHANGED, Recipe
from .regions import MONOTONE
from .sites import Site

aten = torch.ops.aten

_MIN_VOCABULARY = 1 << 14
# In the time of one multiply-add on a panel's row.
_RESCALING, _QUANTIZING, _LAUNCH = 4, 4, 500


class Chooser:
    """`option` is a value of `quantize`, and `weights` are the graph's real tensors."""

    def __init__(
        self, option: str, graph: Graph, sites: Sequence[Site], weights: Mapping[Node, Tensor], target: Target
    ) -> None:
        self.option, self.weights, self.target = option, weights, target
        self.tables = {site.weight for site in sites if site.layer is None}
        self.has_experts = any(site.layer and site.layer.ends for site in sites)
        frozen = Frozen(graph)
        # Language models have outlier channels, which take most of the levels of a range for a whole row.
        self.has_rms_norm = any(_is_rms_norm(node) and node not in frozen for node in graph.nodes)
        self.last = sites[-1].layer if sites else None
        self.has_outliers = self.has_rms_norm or any(
            site.layer and site.layer.filters >= _MIN_VOCABULARY and self.predicts_tokens(site.layer) for site in sites
        )

    def predicts_tokens(self, layer: Layer) -> bool:
        """The table may be in another graph, or not used at all."""
        is_last_and_wide = layer == self.last and layer.filters >= _MIN_VOCABULARY and not layer.ends
        return is_last_and_wide or any(value_of(table).shape == (layer.filters, layer.depth) for table in self.tables)

    def routes(self, layer: Layer) -> bool:
        return self.has_experts and _is_ranked(layer.node)

    def recipe(self, site: Site) -> Recipe:
        if site.layer is None:
            return self.for_table(site)
        layer, kind, reason = site.layer, self.option, ""
        if not self.target.packs_weights and not layer.is_linear:
            return Recipe(UNCHANGED, reason="on a GPU, only linear layers and tables are quantized")
        if self.routes(layer):
            return Recipe(UNCHANGED, reason="it routes tokens, where a small error picks another expert")
        if FORMATS[kind].rotates and (layer.is_convolution or layer.depth < FORMATS[kind].group):
            kind, reason = "int8", "only linear layers of at least 64 inputs take groups"
        elif FORMATS[kind].rotates and FORMATS[kind].bits < FORMATS["int6"].bits and self.predicts_tokens(layer):
            kind, reason = "int6", "the output layer of a language model is too sensitive"
        if kind == "int8":
            has_groups = not layer.is_convolution and (self.has_outliers or layer.ends)
            kind = "int8-groups" if has_groups else "int8-rows" if self.target.packs_weights else "int8-weights"
        if self.target.packs_weights and (why := obstacle(layer, kind)):
            return Recipe(UNCHANGED, reason=why)
        if kind == "int8-rows" and (gain := _gain_before(layer, self.weights)) is not None:
            # With no data to go by, a channel that a norm amplifies is taken for an outlier.
            return Recipe(kind, smoothing=(gain / gain.median().clamp(min=1e-12)).clamp(min=1) ** 0.75, reason=reason)
        return Recipe(kind, low=0 if _is_never_negative(layer.x) else -1, reason=reason)

    def for_table(self, site: Site) -> Recipe:
        """A table that is tied to a quantized layer takes that layer's recipe instead."""
        if self.option == "bfloat16":
            return Recipe(UNCHANGED, reason="a lookup gains nothing")
        if site.is_short_table:
            return Recipe(UNCHANGED, reason="the table is short")
        if FORMATS[self.option].rotates and value_of(site.weight).shape[1] >= FORMATS[self.option].group:
            return Recipe(self.option)
        return Recipe("int8-groups" if self.has_outliers else "int8-weights")

    def equalizes(self, site: Site, recipe: Recipe) -> bool:
        """Whether the weight is smoothed by `equalizer`. A tied one is not, since its columns are no layer's alone."""
        is_grouped = recipe.kind in FORMATS and FORMATS[recipe.kind].rotates
        return site.layer is not None and is_grouped and recipe.smoothing is None and not is_tied(site.layer)


def obstacle(layer: Layer, kind: str) -> str | None:
    """Why the layer is better left as it is, if it is."""
    if layer.is_depthwise:
        return "a depthwise convolution is bound by memory, and would be slower"
    if layer.groups > 1 and layer.channels // layer.groups % 4:
        return "its groups are not a multiple of four channels"
    if layer.depth > MAX_INTEGER_DEPTH and kind in ("int8", "int8-rows"):
        return "its sums could overflow 32 bits"
    if kind in ("int8-weights", "bfloat16") and tactic_of(layer.node).winograd:
        return "Winograd's method in float is faster"
    panels, taps = layer.groups * math.ceil(layer.filters / layer.groups / PANEL), math.prod(layer.kernel)
    words = taps * math.ceil(layer.channels / layer.groups / 4)
    quantizing = _QUANTIZING * (3 if kind == "int8-rows" else 1) * layer.channels / PANEL
    quantized = layer.pixels * (panels * (words + _RESCALING) + quantizing) + _LAUNCH
    return "it is so small that it would be slower" if quantized >= layer.pixels * panels * layer.depth else None


def _is_rms_norm(node: Node) -> bool:
    """As libraries write it. Torch's own layer norm is one operator, and has no `rsqrt` of its own."""
    return family_of(node) is aten.rsqrt or "rms_norm" in str(node.target)


def _is_ranked(node: Node, steps: int = 6) -> bool:
    """Whether a `topk` takes the node's result, as it is or as probabilities."""
    passing = (x for x in node.users if is_view(x) or is_elementwise(x) or family_of(x) is aten._softmax)
    return any(family_of(x) is aten.topk for x in node.users) or (
        steps > 0 and any(_is_ranked(x, steps - 1) for x in passing)
    )


def _gain_before(layer: Layer, weights: Mapping[Node, Tensor]) -> Tensor | None:
    """The size of the gain of the layer norm or RMS norm whose result a linear layer takes."""
    node = layer.x
    while node.target in RESHAPES or node.target is operator.getitem:
        node = first_input(node)
    if layer.is_convolution or node.target not in (aten.native_layer_norm.default, aten.mul.Tensor):
        return None
    gain = next((weights[each] for each in node.all_input_nodes if each in weights), None)
    has_gain = node.target is aten.mul.Tensor or argument(node, "weight") in weights
    if not has_gain or gain is None or gain.shape != (layer.channels,):
        return None
    # A channel with no gain still carries its bias. Were most so, the others would pass for outliers and drown it.
    bias = None if node.target is aten.mul.Tensor else weights.get(argument(node, "bias"))
    return gain.detach().float().abs().clamp(min=0 if bias is None else float(bias.detach().abs().mean()))


def _is_never_negative(node: Node) -> bool:
    if family_of(node) in MONOTONE:
        return all(map(_is_never_negative, node.all_input_nodes))
    return node.target is aten.relu.default or (node.target is aten.hardtanh.default and argument(node, "min_val") >= 0)
