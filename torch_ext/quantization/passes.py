"""The pass that gives each layer its recipe."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.editor import Editor
from ..graph.layers import Layer, layer_of
from ..graph.nodes import argument, family_of, first_input
from ..graph.primitives import kiln
from ..graph.tracing import Read, emit_traced
from ..graph.views import RESHAPES
from .profiles import Profile, require_known
from .recipes import Kind, Recipe, compute, compute_on_gpu, look_up, look_up_in_layer
from .regions import MONOTONE, share_ranges
from .sites import Site, fingerprints_of, names_of, obstacle, sites_of, tied_layer

aten = torch.ops.aten
MODES: dict[str, Kind] = {"int8": "int8-rows", "int8-weights": "int8-weights", "bfloat16": "bfloat16"}


@dataclass(frozen=True)
class Choice:
    """What became of one layer or table, for reports. Its nodes are those of the graph before the pass."""

    node: str
    recipe: Recipe
    on_gpu: bool


def computed(site: Site, recipe: Recipe, on_gpu: bool, read: Read) -> Tensor:
    """The site's result under a recipe, from the values of its operands."""
    if site.layer is None:
        table, ids = read(site.weight), read(argument(site.node, "indices"))
        return torch.embedding(table, ids) if recipe.kind == "float32" else look_up(table, ids)
    x, weight, bias = (read(each) if each else None for each in (site.layer.x, site.weight, site.layer.bias))
    assert x is not None and weight is not None
    if on_gpu and recipe.kind != "float32":
        return compute_on_gpu(recipe, x, weight, bias)
    return compute(site.layer, recipe, x, weight, bias)


class Quantizer:
    """`inputs` are real tensors, by their positions among the graph's."""

    def __init__(self, how: str | Profile, inputs: Mapping[int, Tensor], on_gpu: bool) -> None:
        self.how, self.inputs, self.on_gpu = how, inputs, on_gpu
        self.__name__ = "quantize"

    def __call__(self, editor: Editor) -> None:
        sites = sites_of(editor.graph, self.on_gpu)
        placeholders = editor.graph.find_nodes(op="placeholder")
        weights = {placeholders[position]: tensor for position, tensor in self.inputs.items()}
        prints = fingerprints_of(sites, weights) if isinstance(self.how, Profile) else {}
        recipes = dict(zip((site.node for site in sites), self.recipes(sites, prints, weights)))
        recipes = share_ranges(sites, recipes)
        tied = {site.node: tied_layer(site, sites) for site in sites if site.layer is None and not self.on_gpu}
        hosts = {node: recipes[x.node] for node, x in tied.items() if x and "int8" in recipes[x.node].kind}
        for site in sites:
            recipe, name = recipes[site.node], site.node.name
            rewrite = functools.partial(self.rewritten, site.sources, recipe, hosts.get(site.node), prints)
            if recipe.kind != "float32" and not editor.attempt(recipe.kind, site.node, rewrite):
                recipe = Recipe("float32", reason="a later operator depends on where its result lies")
            editor.choices.append(Choice(name, recipe, self.on_gpu))

    def recipes(self, sites: list[Site], prints: Mapping[Node, str], weights: Mapping[Node, Tensor]) -> list[Recipe]:
        if not isinstance(self.how, Profile):
            return [self.uncalibrated(site, MODES[self.how], weights) for site in sites]
        found = [*map(self.how.recipe_for, names_of(sites, prints))]
        for source in {source for site, recipe in zip(sites, found) if recipe is None for source in site.sources}:
            require_known(prints[source], self.how.weights)
        if self.on_gpu:
            found = [recipe if recipe and recipe.kind == "float32" else None for recipe in found]
        return [recipe or self.uncalibrated(site, "int8-rows", weights) for site, recipe in zip(sites, found)]

    def uncalibrated(self, site: Site, kind: Kind, weights: Mapping[Node, Tensor]) -> Recipe:
        if site.layer is None:
            return Recipe("float32", reason="a lookup gains nothing") if kind == "bfloat16" else Recipe("int8-weights")
        if self.on_gpu:
            return Recipe("bfloat16" if kind == "bfloat16" else "int8-weights")
        if reason := obstacle(site.layer, kind):
            return Recipe("float32", reason=reason)
        if kind == "int8-rows" and (gain := _gain_before(site.layer, weights)) is not None:
            # With no data to go by, a channel that a norm amplifies is taken for an outlier.
            smoothing = (gain / gain.median().clamp(min=1e-12)).clamp(min=1) ** 0.75
            return Recipe(kind, centre=torch.zeros_like(smoothing), smoothing=smoothing)
        return Recipe(kind, low=0 if _is_never_negative(site.layer.x) else -1)

    def rewritten(
        self,
        sources: list[Node],
        recipe: Recipe,
        host: Recipe | None,
        prints: Mapping[Node, str],
        editor: Editor,
        node: Node,
    ) -> Node | None:
        site = Site(node, layer_of(node, self.on_gpu), sources)  # Its operands may have been replaced by now.
        constants = host or recipe
        vectors = [_constant(editor, x) for x in (constants.centre, constants.smoothing) if x is not None]

        def traced(read: Read) -> Tensor:
            own = replace(recipe, **dict(zip(("centre", "smoothing"), map(read, vectors))))

            def vouched(operand: Node) -> Any:
                """Every use of the weight depends on the check, so the prologue cannot leave it out."""
                if operand is not site.weight or not (sources and prints):
                    return read(operand)
                ones = functools.reduce(torch.mul, (kiln.vouch(read(x), prints[x]) for x in sources))
                return (
                    (read(operand).t() * ones).t() if read(operand).ndim == 2 and site.layer else read(operand) * ones
                )

            if host:
                return look_up_in_layer(vouched(site.weight).t(), own.smoothing, read(argument(node, "indices")))
            return computed(site, own, self.on_gpu, vouched)

        return emit_traced(editor, traced, at_any_size=True)


def _constant(editor: Editor, tensor: Tensor) -> Node:
    name = f"_quantizing_{id(tensor)}"
    editor.module.register_buffer(name, tensor)
    return editor.emit_attribute(name)


def _gain_before(layer: Layer, weights: Mapping[Node, Tensor]) -> Tensor | None:
    """The size of that of the layer norm or RMS norm whose result a linear layer takes."""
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
