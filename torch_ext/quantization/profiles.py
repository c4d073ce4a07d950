"""What calibration found: a recipe for each layer, under a name that comes from the layer's weights."""

import os
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

import torch
from torch import Tensor

from ..library import define
from ..storage import Archive, write_archive
from .recipes import Kind, Recipe

FORMAT, VERSION = "torchkiln profile", 1
AFTER = " after "  # In a name, between a layer's own weights and its place.
_VECTORS = ("centre", "smoothing")


def fingerprint(weight: Tensor) -> str:
    content = weight.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return f"{'x'.join(map(str, weight.shape))}:{zlib.crc32(content.data):08x}"


def require_known(found: str, known: Collection[str]) -> None:
    if found not in known:
        raise ValueError(
            f"This profile was made for another model: calibration did not see this one's weight of shape "
            f"{found.partition(':')[0]}. Calibrate again, as after any change of the weights."
        )


@define("(Tensor weight, str expected) -> Tensor", lambda weight, expected: weight.new_empty(()))
def vouch(weight: Tensor, expected: str) -> Tensor:
    """One. It runs in the prologue, and so also for another instance that comes to use the same graph."""
    require_known(fingerprint(weight), [expected])
    return weight.new_ones(())


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """Made by `calibrate`, for `options={"quantize": profile}`."""

    recipes: Mapping[str, Recipe]
    weights: frozenset[str]  # The fingerprints of all the model's tensors.
    error: float | None = None  # Of the output, if a tolerance was given.

    def __repr__(self) -> str:
        kinds = [recipe.kind for recipe in self.recipes.values()]
        counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in get_args(Kind) if kind in kinds)
        return f"<Profile of {counts or 'no'} layers{'' if self.error is None else f', error {self.error:.2g}'}>"

    def recipe_for(self, name: str) -> Recipe | None:
        """Where graphs break elsewhere, a layer has other neighbours. Its range may not hold, but its width does."""
        if name in self.recipes:
            return self.recipes[name]
        own, *others = (set(each.partition(AFTER)[0].split()) for each in (name, *self.recipes))
        # In only one of the graphs, it may have been merged with a norm or with layers beside it.
        uses = [recipe for other, recipe in zip(others, self.recipes.values()) if other <= own or own <= other]
        return next((recipe for kind in ("float32", "int8-weights") for recipe in uses if recipe.kind == kind), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        recipes, vectors = [], dict[str, Tensor]()
        for number, (name, recipe) in enumerate(self.recipes.items()):
            recipes.append({"name": name, **{key: x for key, x in vars(recipe).items() if key not in _VECTORS}})
            vectors |= {f"{number}/{key}": x.clone() for key in _VECTORS if (x := getattr(recipe, key)) is not None}
        manifest = {"recipes": recipes, "weights": sorted(self.weights), "error": self.error}
        write_archive(Path(path), FORMAT, VERSION, manifest, {}, vectors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        archive, recipes = Archive(path, FORMAT, VERSION), {}
        for number, fields in enumerate(archive.manifest["recipes"]):
            vectors = {key: x.clone() for key in _VECTORS if (x := archive.tensors.get(f"{number}/{key}")) is not None}
            name = fields.pop("name")
            recipes[name] = Recipe(**fields | vectors)
        return cls(recipes, frozenset(archive.manifest["weights"]), archive.manifest["error"])
