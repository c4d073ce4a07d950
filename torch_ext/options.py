"""The `options=` and `mode=` of `torch.compile`, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .graph.pipeline import PASS_NAMES

_CHOICES = {"mode": ("default", "reduce-overhead", "max-autotune"), "target": ("cpp", "triton")}
_KEYS = ("disable", "check", *_CHOICES)


@dataclass(frozen=True)
class Options:
    disable: frozenset[str] = frozenset()
    check: bool = False
    mode: str = "default"
    target: str | None = None  # By default, that of the tensors' device.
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
        _require("pass", name, PASS_NAMES)
    check = given.get("check", False)
    if not isinstance(check, bool):
        raise TypeError(f"The kiln option 'check' takes True or False, not {check!r}.")
    return Options(frozenset(names), check, given["mode"] or "default", given.get("target"), keep_graphs=check)


def _require(kind: str, value: Any, known: tuple[str, ...]) -> None:
    if value not in known:
        raise ValueError(f"Unknown kiln {kind} {value!r}. Known: {', '.join(map(repr, known))}.")
