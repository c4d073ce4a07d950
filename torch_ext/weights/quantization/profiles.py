"""What calibration found: a recipe for each layer, under a name that comes from the layer's weights."""

import os
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from ...library import define
from ...storage import Contents, read_archive, write_archive
from .recipes import TENSORS, UNCHANGED, Recipe

FORMAT, VERSION = "torchkiln profile", 2
AFTER = " after "  # In a name, between a layer's own weights and its place.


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
    quantize: str = "int8"  # What a layer gets that has no recipe.

    def __repr__(self) -> str:
        kinds = Counter(recipe.kind for recipe in self.recipes.values())
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        return f"<Profile of {counts or 'no'} layers{'' if self.error is None else f', error {self.error:.2g}'}>"

    def recipe_for(self, name: str) -> Recipe | None:
        """Where graphs break elsewhere, a layer has other neighbours. Its range may not hold, but its width does."""
        if name in self.recipes:
            return self.recipes[name]
        own, *others = (set(each.partition(AFTER)[0].split()) for each in (name, *self.recipes))
        # In only one of the graphs, it may have been merged with a norm or with layers beside it.
        uses = [recipe for other, recipe in zip(others, self.recipes.values()) if other <= own or own <= other]
        return next((recipe for kind in (UNCHANGED, "int8-weights") for recipe in uses if recipe.kind == kind), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        recipes, tensors, first_uses = list[dict[str, object]](), dict[str, Tensor](), dict[Recipe, str]()
        for number, (name, recipe) in enumerate(self.recipes.items()):
            if first_uses.setdefault(recipe, name) != name:
                recipes.append({"name": name, "same_as": first_uses[recipe]})
                continue
            recipes.append({"name": name, **{key: x for key, x in vars(recipe).items() if key not in TENSORS}})
            tensors |= {f"{number}/{key}": x.clone() for key in TENSORS if (x := getattr(recipe, key)) is not None}
        manifest = {"recipes": recipes, "weights": sorted(self.weights), "error": self.error, "quantize": self.quantize}
        write_archive(Path(path), FORMAT, VERSION, Contents(manifest, tensors))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        (archive, version), recipes = read_archive(path, FORMAT, VERSION), dict[str, Recipe]()
        for number, fields in enumerate(archive.manifest["recipes"]):
            tensors = {key: x.clone() for key in TENSORS if (x := archive.tensors.get(f"{number}/{key}")) is not None}
            name = fields.pop("name")
            recipes[name] = recipes[fields["same_as"]] if "same_as" in fields else Recipe(**fields | tensors)
        quantize = archive.manifest["quantize"] if version > 1 else "int8"
        return cls(recipes, frozenset(archive.manifest["weights"]), archive.manifest["error"], quantize)
