"""Records, graphs' arguments and constants as JSON, which keeps every difference that could change a result."""

import base64
import dataclasses
import enum
import hashlib
import importlib
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..runtime import calls, serialization
from ..runtime.arena import span_of
from ..runtime.serialization import Unstorable
from ..torch_compat import HigherOrderOperator, is_plain_tensor, outside_compilation

_PACKAGE = __name__.rsplit(".", 2)[0]
_LITERALS = (type(None), bool, int, float, str)
_TRUSTED = ("torch", "_operator", "math", "builtins")  # Their versions are part of the key. Other code may change.
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN_CALLS = tuple(calls.BY_NAME.values())


def encode(value: Any, other: Callable[[Any], Any] = lambda value: None) -> Any:
    """`other` is asked first about all but literals and containers, and may decline with None."""
    if type(value) in _LITERALS:
        return value
    if isinstance(value, list):
        return [encode(each, other) for each in value]
    if type(value) in (tuple, torch.Size):
        return {"@tuple": encode(list(value), other)}
    if isinstance(value, Mapping):
        return {"@dict": [[encode(key, other), encode(each, other)] for key, each in value.items()]}
    if (found := other(value)) is not None:
        return found
    if type(value).__module__.startswith(_PACKAGE):
        return _record(value, other)
    match value:
        case frozenset():
            return {"@set": encode(sorted(value), other)}
        case slice():
            return {"@slice": encode([value.start, value.stop, value.step], other)}
        case types.EllipsisType():
            return {"@name": "builtins:Ellipsis"}
        case Tensor():
            layout = encode([value.dtype, value.device, [*value.shape], [*value.stride()]])
            return {"@tensor": [*layout, base64.b64encode(memory_of(value)).decode()]}
        case HigherOrderOperator():
            return {"@operator": f"higher_order.{value.name()}"}
        case types.FunctionType() | types.BuiltinFunctionType() if value not in _OWN_CALLS:
            return {"@name": _name_of(value)}
    return serialization.encode(value)


def _record(value: Any, other: Callable[[Any], Any]) -> Any:
    name = f"{type(value).__module__.removeprefix(_PACKAGE)}:{type(value).__name__}"
    if isinstance(value, enum.Enum):
        return {"@class": name, "fields": [value.value]}
    if dataclasses.is_dataclass(value):
        return {"@class": name, "fields": [encode(each, other) for each in vars(value).values()]}
    if isinstance(value, tuple):
        return {"@class": name, "fields": encode(list(value), other)}
    raise Unstorable(f"It holds a {name}.")


def _name_of(function: Any) -> str:
    module, name = function.__module__ or "", function.__name__
    is_wrapper = isinstance(function, types.FunctionType) and not function.__code__.co_filename.startswith(_TORCH)
    if (
        is_wrapper
        or module.partition(".")[0] not in _TRUSTED
        or getattr(sys.modules.get(module), name, None) is not function
    ):
        raise Unstorable(f"It calls {module}.{name}, whose code could change unnoticed.")
    return f"{module}:{name}"


def memory_of(tensor: Tensor) -> memoryview:
    """From its first element to its last."""
    if not is_plain_tensor(tensor) or tensor.is_meta or hasattr(tensor, "fake_mode"):
        raise Unstorable("It holds a tensor that is not plain and dense.")
    with outside_compilation():
        return tensor.detach().as_strided([span_of(tensor)], [1]).cpu().view(torch.uint8).numpy().data


def digest_of(value: Any) -> Any:
    """For `encode`, where a tensor only has to be told from others."""
    if isinstance(value, Tensor):
        return [
            hashlib.sha256(memory_of(value)).hexdigest(),
            repr((value.dtype, value.device, value.shape, value.stride())),
        ]
    return None


def decode(fields: dict[str, Any]) -> Any:
    """The hook for `json.loads`."""
    match fields:
        case {"@class": name, "fields": values}:
            module, _, kind = name.partition(":")
            return getattr(sys.modules.get(_PACKAGE + module) or importlib.import_module(_PACKAGE + module), kind)(
                *values
            )
        case {"@tuple": items}:
            return tuple(items)
        case {"@dict": pairs}:
            return dict(pairs)
        case {"@set": items}:
            return frozenset(items)
        case {"@slice": parts}:
            return slice(*parts)
        case {"@tensor": [dtype, device, shape, strides, content]}:
            with outside_compilation():
                memory = torch.empty(0, dtype=torch.uint8, device="cpu")
                memory = (
                    torch.frombuffer(bytearray(base64.b64decode(content)), dtype=torch.uint8) if content else memory
                )
                return memory.to(device, copy=True).view(dtype).as_strided(shape, strides)
    return serialization.decode(fields)
