"""The OpenAPI description of the operations."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from pydantic import TypeAdapter

from ..storage.protocol import Problem
from .operations import Operation


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    types = {Problem, *(each.answer for each in operations), *(each.body for each in operations if each.body)}
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types], ref_template="#/components/schemas/{model}"
    )

    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[kind, "validation"]}}}

    def entry(operation: Operation) -> dict[str, Any]:
        query = operation.query.model_json_schema()
        return {
            "operationId": operation.function.__name__,
            "summary": operation.function.__doc__,
            "parameters": [
                {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
                for name, schema in query["properties"].items()
            ],
            **({"requestBody": {"required": True, **content(operation.body)}} if operation.body else {}),
            "responses": {
                "200": {"description": "Done.", **content(operation.answer)},
                "4XX": {"description": "The request is at fault.", **content(Problem)},
                "503": {"description": "The database cannot be reached. Try again.", **content(Problem)},
            },
        }

    return {
        "openapi": "3.1.0",
        "info": {"title": "torchkiln studies", "version": metadata.version("torchkiln")},
        "paths": {each.path: {each.method.lower(): entry(each)} for each in operations},
        "components": {"schemas": shared["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }
