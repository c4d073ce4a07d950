"""Launch plans to and from JSON. A plan holds source and names functions: trust it as you would a program."""

import dataclasses
import functools
import json
import operator
import pkgutil
from typing import Any

import torch

from ..torch_compat import OpOverload, OpOverloadPacket
from . import calls
from . import plan as records
from .gpu import records as gpu_records
from .plan import LaunchPlan

VERSION = 1
# Each record by the name that files give it.
_RECORDS = {
    name: kind for each in (records, gpu_records) for name, kind in vars(each).items() if isinstance(kind, type)
}
_RECORDS["Stretch"] = _RECORDS.pop("Segment")
_NAMES = {kind: name for name, kind in _RECORDS.items()}
_named = functools.cache(pkgutil.resolve_name)  # Each call would try an import.


class Unstorable(TypeError):
    pass


def to_json(plan: LaunchPlan) -> str:
    return json.dumps({"version": VERSION, "plan": plan}, default=encode)


def from_json(text: str) -> LaunchPlan:
    if (version := json.loads(text).get("version")) != VERSION:
        raise ValueError(f"This launch plan has format version {version}; this release reads version {VERSION}.")
    plan: LaunchPlan = json.loads(text, object_hook=decode)["plan"]
    return plan


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {"@record": _NAMES[type(value)], **vars(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"@name": str(value)}
    if isinstance(value, OpOverload | OpOverloadPacket):
        return {"@operator": str(value)}
    if isinstance(value, torch.device):
        return {"@device": str(value)}
    if isinstance(value, complex):
        return {"@complex": [value.real, value.imag]}
    if any(value is each for each in calls.BY_NAME.values()):
        return {"@call": value.__name__}
    if callable(value) and getattr(value, "__module__", None) in ("_operator", "math", "torch"):
        return {"@name": f"{value.__module__}.{value.__name__}"}
    raise Unstorable(f"A launch plan cannot be saved with {value!r:.200} among its calls.")


def decode(fields: dict[str, Any]) -> Any:
    match fields:
        case {"@record": kind, **rest}:
            return _RECORDS[kind](**rest)
        case {"@name": name}:
            return _named(name)
        case {"@operator": name}:
            try:
                return operator.attrgetter(name)(torch.ops)
            except AttributeError:
                raise ValueError(f"The program calls the operator {name}. Import what defines it first.") from None
        case {"@call": name}:
            return calls.BY_NAME[name]
        case {"@device": name}:
            return torch.device(name)
        case {"@complex": parts}:
            return complex(*parts)
    return fields
