"""What a model server is told to run."""

import functools
from dataclasses import dataclass

from ..config.model import ModelSettings
from ..wire import Recipe

Key = tuple[str, str]  # A model's name and version.


@dataclass(frozen=True)
class Deployment:
    recipe: Recipe
    settings: ModelSettings
    working_folder: str
    environment: dict[str, str]

    @functools.cached_property
    def key(self) -> Key:
        return self.recipe.name, self.recipe.version

    @property
    def is_compiled(self) -> bool:
        return self.recipe.compile_options is not None or "pt2" in self.recipe.config
