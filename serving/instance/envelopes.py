"""Envelopes: other servers' ways to wrap inputs and results. One request may hold several examples."""

import base64
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ..handlers.context import Context, PredictionException
from ..handlers.rows import payload
from .bodies import parse_json
from .loading import Entry


class _Envelope(NamedTuple):
    open: Callable[[Any], list[Any]]  # From a request's body to its examples.
    close: Callable[[list[Any], Any, Context, int], Any]  # From their results, with the body and the request's index.


def wrap(entry: Entry, name: str) -> Entry:
    if name not in _ENVELOPES:
        raise ValueError(f"The envelope {name!r} is unknown. Known: {', '.join(_ENVELOPES)}.")
    envelope = _ENVELOPES[name]

    def handle(rows: list[Any], context: Context) -> Any:
        if context.get_request_header(0, "describe") == "True":
            return entry(rows, context)
        try:
            bodies = [payload(row) if name == "body" else _document(row) for row in rows]
            groups = [envelope.open(body) for body in bodies]
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise PredictionException(f"The request does not fit the {name} envelope: {error!r}", 400) from error
        examples = [example for group in groups for example in group]
        results = entry(examples, context)
        if not isinstance(results, list):
            return results
        if len(rows) == 1 and name != "body":  # Alone, a request may have any number of results.
            return [envelope.close(results, bodies[0], context, 0)]
        if len(results) != len(examples):
            return []
        each = iter(results)
        return [
            envelope.close(list(itertools.islice(each, len(group))), body, context, index)
            for index, (group, body) in enumerate(zip(groups, bodies))
        ]

    return handle


def _document(row: Any) -> Any:
    body = getattr(row, "document", None) or payload(row)
    return parse_json(body) if isinstance(body, bytearray) else body


def _unwrap_base64(value: Any, depth: int = 2) -> Any:
    if not isinstance(value, dict) or not depth:
        return value
    if list(value) == ["b64"]:
        return base64.b64decode(value["b64"])
    return {key: _unwrap_base64(each, depth - 1) for key, each in value.items()}


def _close_kserve(results: list[Any], body: Any, context: Context, index: int) -> Any:
    return {"explanations" if context.get_request_header(index, "explain") == "True" else "predictions": results}


def _open_kserve_v2(body: Any) -> list[Any]:
    import numpy as np

    def nested(entry: dict[str, Any]) -> Any:
        if entry["datatype"] == "BYTES":
            return entry["data"][0]
        return np.asarray(entry["data"]).reshape(entry["shape"]).tolist()

    return [entry | {"data": nested(entry)} for entry in body["inputs"]]


def _close_kserve_v2(results: list[Any], body: Any, context: Context, index: int) -> Any:
    import numpy as np

    from .tensors import DATATYPES

    arrays = [np.asarray(result).ravel() for result in results]
    names = [entry["name"] for entry in body["inputs"]]
    return {
        "id": body.get("id") or context.get_request_id(index),
        "model_name": context.manifest["model"].get("modelName"),
        "model_version": context.manifest["model"].get("modelVersion"),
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


_ENVELOPES = {
    "body": _Envelope(lambda body: [body], lambda results, *_: results[0]),
    "json": _Envelope(
        lambda body: [_unwrap_base64(each) for each in body["instances"]],
        lambda results, *_: json.dumps({"predictions": results}),
    ),
    "kserve": _Envelope(lambda body: list(body["instances"]), _close_kserve),
    "kservev2": _Envelope(_open_kserve_v2, _close_kserve_v2),
}
