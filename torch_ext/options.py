"""The `options=` and `mode=` of `torch.compile`, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .weights.quantization.profiles import Profile

_CHOICES = {"mode": ("default", "reduce-overhead", "max-autotune"), "target": ("cpp", "triton")}
_KEYS = ("disable", "check", "freeze", "quantize", "tuning_seconds", *_CHOICES)


@dataclass(frozen=True)
class Options:
    disable: frozenset[str] = frozenset()
    check: bool = False
    freeze: bool = False
    mode: str = "default"
    target: str | None = None  # By default, that of the tensors' device.
    tuning_seconds: float = 60  # What `max-autotune` may spend on one graph in C++.
    quantize: "str | Profile | None" = None
    keep_graphs: bool = False  # Copies of the graph between the passes, which reports and checks need.


def parse_options(options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    given = {"mode": mode, **(options or {})}
    for key, value in given.items():
        _require("option", key, _KEYS)
        if key in _CHOICES and value is not None:
            _require(key, value, _CHOICES[key])
    disable = given.get("disable") or ()
    if not isinstance(disable, Iterable):
        raise TypeError(f"The kiln option 'disable' takes a list of pass names, not {disable!r}.")
    names = [disable] if isinstance(disable, str) else list(disable)
    for name in names:
        _require("pass", name, pass_names())
    check, freeze = (_flag(given, name) for name in ("check", "freeze"))
    seconds = given.get("tuning_seconds", Options.tuning_seconds)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise TypeError(f"The kiln option 'tuning_seconds' takes a number from 0 up, not {seconds!r}.")
    mode, target = given["mode"] or "default", given.get("target")
    if (quantize := given.get("quantize")) is not None:
        _require_format(quantize)
    freeze |= quantize is not None
    return Options(frozenset(names), check, freeze, mode, target, seconds, quantize, keep_graphs=check)


def pass_names() -> tuple[str, ...]:
    from .graph.pipeline import PASS_NAMES  # Here and below, so that a start from the plan cache stays quick.

    return *PASS_NAMES, "import_weights", "pack_weights"


def _require_format(quantize: Any) -> None:
    from .weights.formats import OPTIONS
    from .weights.quantization.profiles import Profile

    if not isinstance(quantize, Profile):
        _require("quantize", quantize, OPTIONS, ", or a profile from calibrate()")


def _flag(given: Mapping[str, Any], name: str) -> bool:
    if not isinstance(value := given.get(name, False), bool):
        raise TypeError(f"The kiln option {name!r} takes True or False, not {value!r}.")
    return value


def _require(kind: str, value: Any, known: tuple[str, ...], others: str = "") -> None:
    if value not in known:
        raise ValueError(f"Unknown kiln {kind} {value!r}. Known: {', '.join(map(repr, known))}{others}.")
