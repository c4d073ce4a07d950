"""What users are told of each weight under `quantize`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

# A weight that is left as it was gets a warning from this size, or from this share of all the weights.
LARGE, _LARGE_SHARE, _SMALL = 1 << 20, 0.1, 1 << 12
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class WeightSummary:
    name: str
    elements: int
    format: str
    reason: str  # Why it has more bits than were asked for.
    is_quantized: bool = False
    should_be_quantized: bool = True

    @classmethod
    def of(cls, name: str, weight: Tensor, reason: str, should_be_quantized: bool = True) -> Self:
        """One that is still in its own type."""
        return cls(name, weight.numel(), str(weight.dtype).removeprefix("torch."), reason, False, should_be_quantized)


def warning_about(weights: Sequence[WeightSummary]) -> str | None:
    least = min(LARGE, max(_SMALL, _LARGE_SHARE * sum(each.elements for each in weights)))
    left = [each for each in weights if each.should_be_quantized and not each.is_quantized and each.elements >= least]
    lines = [f"  {x.name}, {x.elements:,} weights in {x.format}: {x.reason}" for x in left[:_NAMES_SHOWN]]
    lines += [f"  and {len(left) - _NAMES_SHOWN} more, which explain() lists"] * (len(left) > _NAMES_SHOWN)
    return "\n".join(["torchkiln did not quantize these weights:", *lines]) if left else None
