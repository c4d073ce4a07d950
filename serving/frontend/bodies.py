"""What both transports do to bodies."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from ..errors import BadRequest, summarize

Parameters = TypeVar("Parameters", bound=BaseModel)


def pretty_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def lenient_json(body: bytes) -> Any:
    """Its text, if it is not JSON."""
    try:
        return from_json(body)
    except ValueError:
        return body.decode(errors="replace")


def validated(kind: type[Parameters], given: Mapping[str, Any]) -> Parameters:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise BadRequest(summarize(error.errors())) from None
