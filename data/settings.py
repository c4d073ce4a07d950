"""EchoLoader's arguments, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

MAX_USES = 1000
MAX_PREFETCHED = 10_000


@dataclass(frozen=True)
class Settings:
    factor: float | Literal["auto"]
    level: str
    transform: Callable[[Any], Any] | None
    transform_per: str
    buffer: int | None
    prefetch: int
    seed: int
    keep_length: bool
    max_factor: float
    buffer_bytes: int
    batch_first: bool | None

    def __post_init__(self) -> None:
        for name in ("max_factor",) if self.is_auto else ("factor", "max_factor"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) <= MAX_USES:
                also = ", or 'auto'" if name == "factor" else ""
                raise ValueError(
                    f"{name} counts the uses of each example, the first included: "
                    f"a number from 1 to {MAX_USES}{also}, not {value!r}."
                )
        for name in "level", "transform_per":
            if getattr(self, name) not in ("example", "batch"):
                raise ValueError(f"{name} is 'example' or 'batch', not {getattr(self, name)!r}.")
        for name in ("prefetch", "seed", "buffer_bytes", *(() if self.buffer is None else ("buffer",))):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
                raise ValueError(f"{name} is a whole number, 0 or more, not {value!r}.")
        if self.prefetch > MAX_PREFETCHED:
            raise ValueError(f"prefetch is at most {MAX_PREFETCHED:,} batches, not {self.prefetch:,}.")
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform must be callable, not {self.transform!r}.")
        if not isinstance(self.batch_first, bool | None):
            raise ValueError(f"batch_first is True, False or None, not {self.batch_first!r}.")
        if self.batch_first is False and self.transforms_examples:
            raise ValueError("With batch_first=False batches stay whole, so transform_per must be 'batch'.")

    @property
    def is_auto(self) -> bool:
        return isinstance(self.factor, str) and self.factor == "auto"

    @property
    def first_factor(self) -> float:
        return 1.0 if self.is_auto else float(self.factor)

    @property
    def transforms_examples(self) -> bool:
        return self.transform is not None and self.transform_per == "example"

    def mixes(self, factor: float) -> bool:
        return self.level == "example" and factor > 1

    def shape_of_plan(self) -> dict[str, Any]:
        """What a saved state must share with the loader that resumes it."""
        factor = "auto" if self.is_auto else self.first_factor
        return {"factor": factor, "level": self.level, "seed": int(self.seed), "keep_length": bool(self.keep_length)}
