"""A trial's `attrs` and `metrics`: dictionaries whose changes go to the storage at once."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

MAX_ENTRIES, MAX_CHARACTERS = 1000, 100_000


class Annotations(MutableMapping[str, Any]):
    def __init__(self, read: Callable[[], Mapping[str, Any]], write: Callable[[dict[str, Any]], object]) -> None:
        """`write` takes the entries to change. None removes one."""
        self._read, self._write = read, write

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._write({name: value})

    def __delitem__(self, name: str) -> None:
        if name not in self._read():
            raise KeyError(name)
        self._write({name: None})

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return repr(dict(self._read()))


def as_attrs(given: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist") and not hasattr(value, "__fspath__"):
            raise TypeError(f"a {type(value).__name__} is not JSON")
        return value.tolist() if hasattr(value, "tolist") else value.__fspath__()

    try:
        return dict(json.loads(json.dumps(_named(given), default=plain, allow_nan=False, ensure_ascii=False).encode()))
    except (TypeError, ValueError) as error:
        raise TypeError(f"An attribute holds JSON, arrays or paths: {error}.") from None


def as_metrics(given: Mapping[str, Any]) -> dict[str, float | None]:
    """One that is NaN or infinite counts as not reported, so it meets no constraint."""
    numbers = {name: each if each is None else as_number(each, f"The metric {name!r}") for name, each in given.items()}
    return {name: each if each is not None and math.isfinite(each) else None for name, each in _named(numbers).items()}


def is_number(value: Any) -> bool:
    """Tensors and arrays of one element are."""
    return not isinstance(value, str) and hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1


def as_number(value: Any, what: str) -> float:
    if is_number(value):
        return float(value.item() if hasattr(value, "item") else value)
    if shape := tuple(getattr(value, "shape", ())):
        raise TypeError(f"{what} must be one number, not an array of shape {shape}.")
    raise TypeError(f"{what} must be a number, not {value!r}.")


def merged(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = {name: value for name, value in {**stored, **changes}.items() if value is not None}
    if len(result) > MAX_ENTRIES or len(json.dumps(result)) > MAX_CHARACTERS:
        raise ValueError(
            f"A trial has at most {MAX_ENTRIES:,} attributes or metrics, in {MAX_CHARACTERS:,} characters of JSON. "
            "Put more in trial.directory."
        )
    return result


def _named(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if bad := [name for name in given if not (isinstance(name, str) and name.isprintable() and name)]:
        raise TypeError(f"A name is printable text, not {bad[0]!r}.")
    return given
