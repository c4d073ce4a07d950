"""Nested arguments and results as JSON. A leaf is {"leaf": its number}, or {"value": a constant}."""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Structure: TypeAlias = dict[str, Any]
_CONSTANTS = (type(None), bool, int, float, str)


class Leaf:
    """Stands for a tensor while its container is described."""

    def __init__(self, number: int) -> None:
        self.number = number


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def describe(value: Any) -> Structure:
    """A dataclass, such as a Hugging Face `ModelOutput`, and a named tuple are described with their class."""
    if isinstance(value, Leaf):
        return {"leaf": value.number}
    if isinstance(value, _CONSTANTS):
        return {"value": value}
    if (fields := _fields(value)) is not None and all(isinstance(key, _CONSTANTS) for key in fields):
        described = {"keys": list(fields), "items": list(map(describe, fields.values()))}
        names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else None
        return described | ({"class": _name_of(value), "fields": names} if names else {})
    if not isinstance(value, list | tuple):
        raise TypeError(f"An exported program cannot take or return a {type(value).__name__}.")
    names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)  # The latter: torch.return_types.
    kind = [type(value).__name__, *names] if names else "list" if isinstance(value, list) else "tuple"
    return {"sequence": kind, "items": list(map(describe, value)), **({"class": _name_of(value)} if names else {})}


def _name_of(value: Any) -> list[str]:
    return [type(value).__module__, *type(value).__qualname__.split(".")]


def _class_named(name: Sequence[str], fields: Sequence[str]) -> Any:
    """None unless the process has imported it, with these fields. Importing it here could take seconds."""
    found: Any = sys.modules.get(name[0])
    for part in name[1:]:
        found = getattr(found, part, None)
    known = getattr(found, "__dataclass_fields__", None) or getattr(found, "__match_args__", ())
    return found if all(field in known for field in fields) else None


class Output(dict[str, Any]):
    """Stands in for a dataclass whose module is not imported. It reads as a `ModelOutput` does."""

    fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self.fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored_output, (type(self).__name__, self.fields, dict(self))

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


@functools.cache
def _output_class(name: str, fields: tuple[str, ...]) -> type[Output]:
    return type(name, (Output,), {"fields": fields})


def _restored_output(name: str, fields: tuple[str, ...], values: dict[str, Any]) -> Output:
    return _output_class(name, fields)(values)


def builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """What makes the nested value from its leaves."""
    parts = list(map(builder, structure.get("items", ())))
    match structure:
        case {"leaf": number}:
            return lambda leaves: leaves[number]
        case {"value": value}:
            return lambda leaves: value
        case {"keys": keys, "class": name, "fields": fields}:
            stand_in = _output_class(name[-1], tuple(fields))
            return lambda leaves: (_class_named(name, keys) or stand_in)(
                **{x: part(leaves) for x, part in zip(keys, parts)}
            )
        case {"keys": keys}:
            return lambda leaves: {key: part(leaves) for key, part in zip(keys, parts)}
        case {"sequence": "list" | "tuple" as kind}:
            make = list if kind == "list" else tuple
            return lambda leaves: make([part(leaves) for part in parts])
    (_, *names), like = structure["sequence"], _named_tuple(*structure["sequence"])

    def named(leaves: Sequence[Any]) -> Any:
        found = ("class" in structure and _class_named(structure["class"], names)) or like
        values = [part(leaves) for part in parts]
        return found(*values) if hasattr(found, "_make") else found(values)  # The latter: torch.return_types.

    return named


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields)


def paths_in(structure: Structure, path: str) -> Iterator[str]:
    """Those of the leaves, as the caller would write them."""
    if "leaf" in structure:
        yield path
    for key, item in zip(structure.get("keys") or itertools.count(), structure.get("items", ())):
        yield from paths_in(item, f"{path}[{key!r}]")


def leaves_of(structure: Structure, value: Any, path: str) -> list[Any]:
    """In the order of their numbers. Raises where `value` is nested in another way."""
    if "leaf" in structure:
        return [value]
    if "value" in structure:
        if repr(value) != repr(fixed := structure["value"]):
            raise ValueError(f"{path} was {fixed!r} when the program was exported, and cannot be {value!r}.")
        return []
    items, keys = structure["items"], structure.get("keys")
    if keys is not None:
        if (fields := _fields(value)) is None or set(fields) != set(keys):
            given = type(value).__name__ if fields is None else f"one of {list(fields)}"
            raise TypeError(f"{path} must be a mapping of {keys}, not {given}.")
        value = fields
    elif not isinstance(value, list | tuple) or len(value) != len(items):
        given = f"one of {len(value)}" if isinstance(value, list | tuple) else type(value).__name__
        raise TypeError(f"{path} must be a sequence of {len(items)} items, not {given}.")
    pairs = zip(keys or range(len(items)), items)
    return [leaf for key, item in pairs for leaf in leaves_of(item, value[key], f"{path}[{key!r}]")]
