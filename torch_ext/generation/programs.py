"""An engine's compiled code and weights."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from ..aot.loading import weights_in
from ..aot.native import load_native
from ..runtime.plan import CPU
from ..runtime.runner import Runner, make_runner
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
        """The weights are read where they lie."""

        def runner(name: str) -> Runner:
            section = contents.section(name)
            (plan, native), weights = load_native(section), weights_in(section)
            return make_runner(plan, weights, native, owned=weights)

        encoder = runner("encoder") if "encoder" in contents.manifest else None
        return cls(Description(**contents.manifest["description"]), runner("step"), encoder, CPU, contents)
