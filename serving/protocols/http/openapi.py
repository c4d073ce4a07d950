"""An address's routes as an OpenAPI document."""

import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from .app import Route
from .exchange import Exchange

_ERROR = {
    "type": "object",
    "required": ["code", "type", "message"],
    "properties": {"code": {"type": "integer"}, "type": {"type": "string"}, "message": {"type": "string"}},
}
_RESPONSES = {
    "2XX": {"description": "Success"},
    "default": {
        "description": "A refusal or a failure",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
    },
}


def description_routes(routes: Sequence[Route], has_tokens: bool) -> list[Route]:
    async def describe(exchange: Exchange) -> None:
        await exchange.respond_json(200, _document(routes, has_tokens))

    role = routes[0].role
    return [Route(["OPTIONS"], "", describe, role), Route(["GET", "OPTIONS"], "/api-description", describe, role)]


def _document(routes: Sequence[Route], has_tokens: bool) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        for path in dict.fromkeys([re.sub(r"\[.*]", "", route.path), re.sub(r"[][]", "", route.path)]):
            for method in map(str.lower, route.methods):
                paths.setdefault(path, {})[method] = _operation(route, path, method, has_tokens)
    return {
        "openapi": "3.1.0",
        "info": {"title": "torchkiln serve", "version": metadata.version("torchkiln")},
        "paths": paths,
        "components": {"schemas": {"Error": _ERROR}, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, path: str, method: str, has_tokens: bool) -> dict[str, Any]:
    in_path = re.findall(r"{(\w+)}", path)
    in_query = route.query.model_json_schema()["properties"] if route.query else {}
    has_body = route.role == "inference" and method in ("post", "put")
    return {
        "operationId": "_".join([method, *re.findall(r"\w+", path)]),
        "summary": route.answer.__doc__,
        "parameters": [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in in_path]
        + [{"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()],
        **({"requestBody": {"content": {"*/*": {}}}} if has_body else {}),
        "responses": _RESPONSES,
        "security": [{"key": []}] if has_tokens and route.role else [],
    }
