"""Envelopes: other servers' ways to wrap inputs and results. One request may hold several examples."""

import base64
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import BadRequest
from ..handlers.rows import payload
from ..transport.wire import Recipe, Request
from .bodies import parse_json


class _Format(NamedTuple):
    open: Callable[[Any], list[Any]]  # From a request's body to its examples.
    close: Callable[[list[Any], Any, Request, Recipe], Any]  # From their results, with the body.


class Envelope:
    def __init__(self, name: str, recipe: Recipe) -> None:
        if name not in _FORMATS:
            raise ValueError(f"The envelope {name!r} is unknown. Known: {', '.join(_FORMATS)}.")
        self._name, self._format, self._recipe = name, _FORMATS[name], recipe
        self.takes_any_count = name != "body"  # Of results, for a request that has run alone.

    def open(self, row: Any) -> tuple[Any, list[Any]]:
        """The request's body and its examples."""
        try:
            body = payload(row) if self._name == "body" else _document(row)
            return body, self._format.open(body)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise BadRequest(f"The request does not fit the {self._name} envelope: {error!r}") from error

    def close(self, results: list[Any], body: Any, request: Request) -> Any:
        return self._format.close(results, body, request, self._recipe)


def _document(row: Any) -> Any:
    body = getattr(row, "document", None) or payload(row)
    return parse_json(body) if isinstance(body, bytearray) else body


def _unwrap_base64(value: Any, depth: int = 2) -> Any:
    if not isinstance(value, dict) or not depth:
        return value
    if list(value) == ["b64"]:
        return base64.b64decode(value["b64"])
    return {key: _unwrap_base64(each, depth - 1) for key, each in value.items()}


def _close_kserve(results: list[Any], body: Any, request: Request, recipe: Recipe) -> Any:
    return {"explanations" if request.kind == "explain" else "predictions": results}


def _open_kserve_v2(body: Any) -> list[Any]:
    import numpy as np

    def nested(entry: dict[str, Any]) -> Any:
        if entry["datatype"] == "BYTES":
            if len(entry["data"]) != 1:
                raise ValueError("a BYTES input must have one element")
            return entry["data"][0]
        return np.asarray(entry["data"]).reshape(entry["shape"]).tolist()

    return [entry | {"data": nested(entry)} for entry in body["inputs"]]


def _close_kserve_v2(results: list[Any], body: Any, request: Request, recipe: Recipe) -> Any:
    import numpy as np

    from .tensors import DATATYPES

    arrays = [np.asarray(result).ravel() for result in results]
    names = [entry["name"] for entry in body["inputs"]]
    return {
        "id": body.get("id") or request.id,
        "model_name": recipe.manifest["model"].get("modelName"),
        "model_version": recipe.manifest["model"].get("modelVersion"),
        "outputs": [
            {
                "name": names[n],
                "datatype": DATATYPES.get(each.dtype, "BYTES"),
                "data": each.tolist(),
                "shape": [each.size],
            }
            for n, each in enumerate(arrays)
        ],
    }


_FORMATS = {
    "body": _Format(lambda body: [body], lambda results, *_: results[0]),
    "json": _Format(
        lambda body: [_unwrap_base64(each) for each in body["instances"]],
        lambda results, *_: json.dumps({"predictions": results}),
    ),
    "kserve": _Format(lambda body: list(body["instances"]), _close_kserve),
    "kservev2": _Format(_open_kserve_v2, _close_kserve_v2),
}
