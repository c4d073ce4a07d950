"""The rows that a handler is given."""

from typing import Any


class TensorRow(dict[str, Any]):
    """An Open Inference request: each input under its name and, as in TorchServe, the whole request as `body`."""

    def __init__(self, document: dict[str, Any], inputs: dict[str, Any]) -> None:
        super().__init__({"body": document, **inputs})
        self.document, self.inputs = document, inputs


def payload(row: Any) -> Any:
    """What the client sent, whichever way it came. Behind an envelope that is the row itself."""
    if not isinstance(row, dict):
        return row
    for key in "data", "body":
        if row.get(key) is not None:
            return row[key]
    return next(iter(row.values())) if len(row) == 1 else row
