"""Warm-up files, each of which is a request's body."""

import codecs
import contextlib
import json
import mimetypes
from pathlib import Path
from typing import Literal, NamedTuple


class Sample(NamedTuple):
    kind: Literal["predict", "tensors"]
    media_type: str
    body: bytes

    def route(self, model: str) -> str:
        return f"/v2/models/{model}/infer" if self.kind == "tensors" else f"/predictions/{model}"

    @property
    def content(self) -> bytes:
        """The same for two files that differ only in how they were saved."""
        if self.media_type == "application/json":
            with contextlib.suppress(ValueError, RecursionError):
                return json.dumps(json.loads(self.body), sort_keys=True).encode()
        return b" ".join(self.body.removeprefix(codecs.BOM_UTF8).split())


def read_sample(path: Path) -> Sample:
    media_type, body = mimetypes.guess_type(path)[0] or "application/octet-stream", path.read_bytes()
    return Sample("tensors" if media_type == "application/json" and _has_tensors(body) else "predict", media_type, body)


def _has_tensors(body: bytes) -> bool:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return False
    match document:
        case {"inputs": [{"datatype": _}, *_]}:
            return True
    return False
