"""What a model server is told to run."""

import functools
import os
import re
import secrets
from dataclasses import dataclass, field

from ..config.model import ModelSettings
from ..wire import Recipe

Key = tuple[str, str]  # A model's name and version.


@dataclass(frozen=True)
class Deployment:
    recipe: Recipe
    settings: ModelSettings
    working_folder: str
    hidden_variables: re.Pattern[str] | None = None
    revision: str = field(default_factory=lambda: secrets.token_hex(8))  # A version may be registered anew.
    # A cluster's master sets these for each server.
    seats: tuple[int | None, ...] | None = None  # The GPU of each instance.
    is_on_trial: bool = False  # Its instances make a validation run.
    attempt: int = 0  # A new one lets workers that could not load try again at once.

    @functools.cached_property
    def key(self) -> Key:
        return self.recipe.name, self.recipe.version

    @property
    def is_compiled(self) -> bool:
        return self.recipe.compile_options is not None or "pt2" in self.recipe.config

    def environment(self) -> dict[str, str]:
        hidden = self.hidden_variables
        variables = {key: value for key, value in os.environ.items() if not (hidden and hidden.fullmatch(key))}
        if paths := variables.get("PYTHONPATH"):  # An instance starts in another folder.
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        return variables
