"""An engine's compiled code and weights."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from ..aot.loading import runner_in
from ..runtime.plan import CPU
from ..runtime.runner import Runner
from ..storage import Contents
from .description import Description


@dataclass(frozen=True)
class Programs:
    """building/tracing.py says what the runners take."""

    description: Description
    step: Runner
    encoder: Runner | None
    device: torch.device = CPU
    contents: Contents | None = dataclasses.field(default=None, repr=False)  # Triton's code cannot be stored.

    @classmethod
    def from_contents(cls, contents: Contents) -> Self:
        encoder = runner_in(contents.section("encoder"))[0] if "encoder" in contents.manifest else None
        return cls(
            Description(**contents.manifest["description"]),
            runner_in(contents.section("step"))[0],
            encoder,
            CPU,
            contents,
        )
