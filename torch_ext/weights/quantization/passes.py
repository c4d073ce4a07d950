"""The pass that rewrites each layer and table by its recipe."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph.editor import Editor
from ...graph.layers import Layer, layer_of
from ...graph.nodes import argument
from ...graph.primitives import kiln
from ...graph.ties import origin_of, tied_layer
from ...graph.tracing import Read, emit_traced
from ...graph.values import value_of
from ...targets import Target
from .census import take_census
from .choosing import Chooser
from .profiles import Profile, require_known
from .recipes import TENSORS, UNCHANGED, Recipe, compute, look_up
from .regions import share_ranges
from .sites import Site, fingerprints_of, names_of, sites_of


@dataclass(frozen=True)
class Choice:
    """What became of one layer or table, for reports. `node` is of the graph before the pass."""

    node: str
    recipe: Recipe
    target: Target
    is_equalized: bool = False


def computed(site: Site, choice: Choice, read: Read, host: Layer | None = None) -> Tensor:
    """The site's result under a recipe, from the values of its operands."""
    recipe, layer = choice.recipe, site.layer
    if layer is None:
        ids, dtype = read(argument(site.node, "indices")), value_of(site.node).dtype
        return look_up(recipe, choice.target, read(site.weight), ids, dtype, host)
    x, weight, bias, ends = layer.operands(read)
    if choice.is_equalized:
        recipe = replace(recipe, smoothing=kiln.equalizer(weight.mT.flatten(0, -2)))
    return compute(layer, recipe, choice.target, x, weight, bias, ends)


class Quantizer:
    """`how` is a value of the option. `inputs` are real tensors, by their positions among the graph's."""

    def __init__(self, how: str | Profile, inputs: Mapping[int, Tensor], target: Target) -> None:
        self.how, self.inputs, self.target = how, inputs, target
        self.__name__ = "quantize"

    def __call__(self, editor: Editor) -> None:
        sites, placeholders = sites_of(editor.graph), editor.graph.find_nodes(op="placeholder")
        weights = {placeholders[position]: tensor for position, tensor in self.inputs.items()}
        option = self.how.quantize if isinstance(self.how, Profile) else self.how
        chooser = Chooser(option, editor.graph, sites, weights, self.target)
        prints = fingerprints_of(sites, weights) if isinstance(self.how, Profile) else {}
        found = zip(sites, self.calibrated(sites, prints))
        recipes = share_ranges(sites, {site.node: recipe or chooser.recipe(site) for site, recipe in found})
        hosts = {site.node: tied_layer(site.weight) for site in sites if site.layer is None}
        hosts = {node: x for node, x in hosts.items() if x and x.node in recipes and recipes[x.node].kind != UNCHANGED}
        recipes |= {node: recipes[host.node] for node, host in hosts.items() if host}
        choices = [
            Choice(x.node.name, recipes[x.node], self.target, chooser.equalizes(x, recipes[x.node])) for x in sites
        ]
        census = take_census(editor.graph)
        for site, choice in zip(sites, choices):
            rewrite = functools.partial(_rewritten, site.sources, choice, hosts.get(site.node), prints)
            if choice.recipe.kind != UNCHANGED and not editor.attempt(choice.recipe.kind, site.node, rewrite):
                recipe = Recipe(UNCHANGED, reason="a later operator depends on where its result lies")
                choice = Choice(choice.node, recipe, self.target)
            census.note(site.sources, choice.recipe)
            editor.choices.append(choice)
        editor.choices += census.finish()

    def calibrated(self, sites: list[Site], prints: Mapping[Node, str]) -> list[Recipe | None]:
        if not isinstance(self.how, Profile):
            return [None] * len(sites)
        found = [*map(self.how.recipe_for, names_of(sites, prints))]
        for source in {source for site, recipe in zip(sites, found) if recipe is None for source in site.sources}:
            require_known(prints[source], self.how.weights)
        if self.target.packs_weights:
            return found
        return [
            None if recipe and (recipe.kind in ("int8", "int8-rows") or (layer and not layer.is_linear)) else recipe
            for layer, recipe in zip((site.layer for site in sites), found)
        ]


def _rewritten(
    sources: list[Node], choice: Choice, host: Layer | None, prints: Mapping[Node, str], editor: Editor, node: Node
) -> Node | None:
    site = Site(node, layer_of(node, anywhere=True), sources)  # Its operands may have been replaced by now.
    device = site.weight.meta["val"].device
    tensors = {name: x for name in TENSORS if (x := getattr(choice.recipe, name)) is not None}
    constants = {name: _constant(editor, tensor, device) for name, tensor in tensors.items()}

    def traced(read: Read) -> Tensor:
        """Every use of the weight depends on the profile's check, so the prologue cannot leave that out."""
        checks = [kiln.vouch(read(x), prints[x]) for x in sources if prints]
        one = functools.reduce(torch.mul, checks) if checks else None
        own = {name: read(constant) for name, constant in constants.items()}
        if one is not None and "stored" in own:
            own["stored"] = own["stored"] * one.to(own["stored"].dtype)

        def vouched(operand: Node) -> Any:
            """The weight is read before any cast, so that `cse` finds a table and its tied layer encoded alike."""
            if operand is not site.weight:
                return read(operand)
            origin, is_transposed = origin_of(operand)
            weight = read(origin) if one is None or "stored" in own else read(origin) * one
            return weight.t() if is_transposed else weight

        return computed(site, replace(choice, recipe=replace(choice.recipe, **own)), vouched, host)

    return emit_traced(editor, traced, at_any_size=True)


def _constant(editor: Editor, tensor: Tensor, device: torch.device) -> Node:
    name = f"_quantizing_{id(tensor)}"
    editor.module.register_buffer(name, tensor.to(device))
    return editor.emit_attribute(name)
