"""From a request's bytes to a row, and from a result to bytes, as TorchServe does it."""

import codecs
import io
import json
import sys
from typing import Any

from pydantic_core import from_json

from ..errors import BadRequest

DEEPEST = 200  # The parser's own limit.
_FLAT = json.JSONEncoder(separators=(",\n  ", ": "))
_NUMBERS = {float, int}
_SCALARS = {*_NUMBERS, str, bool, type(None)}


def parse_json(text: bytes | bytearray) -> Any:
    """Raises ValueError if it is malformed."""
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise BadRequest(f"The JSON is nested more than {DEEPEST} deep.") from None
        raise


def decode(media_type: str, value: bytes) -> Any:
    try:
        if media_type == "application/json":
            return parse_json(value)
        if media_type.startswith("text"):
            return value.decode("utf-8-sig")
    except ValueError:
        pass  # Handlers expect what is malformed as it came.
    return bytearray(value)


def is_tensor(value: Any) -> bool:
    """Without importing torch into a handler that does not use it."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def has_own_form(result: Any) -> bool:
    """Any other result is sent as JSON."""
    return type(result) is not list and (isinstance(result, bytes | bytearray | str) or is_tensor(result))


def _as_list(value: Any) -> Any:
    """NumPy's arrays and numbers, and tensors inside a result."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no {type(value).__name__}.")
    return value.tolist()


def encode(result: Any) -> bytes:
    """Raises TypeError, ValueError or RecursionError if it has no such form."""
    if type(result) is list and result and (kinds := set(map(type, result))) <= _SCALARS:
        # The same text as json's, whose indent would rule out its encoder in C. Numbers need no encoder at all.
        items = ",\n  ".join(map(repr, result)) if kinds <= _NUMBERS else None
        if not items or "n" in items:  # JSON spells nan and inf otherwise.
            items = _FLAT.encode(result)[1:-1]
        return f"[\n  {items}\n]".encode()
    if isinstance(result, bytes | bytearray):
        return bytes(result)
    if isinstance(result, str):
        return result.encode()
    if is_tensor(result):
        # A view would take its whole storage along, and with it the results of the other requests in the batch.
        sys.modules["torch"].save(result.clone(), file := io.BytesIO())
        return file.getvalue()
    return json.dumps(result, indent=2, default=_as_list).encode()
