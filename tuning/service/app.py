"""The routes, and what each error becomes."""

import functools
import secrets
from collections.abc import Callable, Coroutine
from importlib import metadata
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from ..storage.protocol import Problem
from ..storage.store import Store, StoreUnreachable, UnknownStudy
from .guards import BoundedRequest, admit
from .operations import Api

_ASSETS = Path(__file__).with_name("assets")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_VERSIONED = {"Cache-Control": "max-age=31536000, immutable"}  # A vendored file has its version in its name.
_BAD_BODY = (400, 413, 415)
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is at fault."},
    503: {"model": Problem, "description": "The database cannot be reached. Try again."},
}


def make_app(store: Store, token: str | None = None) -> FastAPI:
    """Only the dashboard's own files, which hold no data, are served without the token."""
    errors = HTTPException, RequestValidationError, UnknownStudy, StoreUnreachable, ValueError
    app = FastAPI(
        title="torchkiln studies",
        version=metadata.version("torchkiln"),
        openapi_url=None,
        separate_input_output_schemas=False,
        exception_handlers=dict.fromkeys(errors, _problem),
    )
    app.add_middleware(GZipMiddleware, minimum_size=20_000, compresslevel=1)
    # It tells the dashboard of a restart, after which the database may be a copy with the same studies' uids.
    run = {"Kiln-Service-Run": secrets.token_hex(8)}

    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                admit(request, token)  # Before FastAPI reads a body.
                if unknown := request.query_params.keys() - {each.name for each in self.dependant.query_params}:
                    raise ValueError(f"There is no parameter {min(unknown)}.")
                return await handle(BoundedRequest(request.scope, request.receive))

            return guarded

    def as_endpoint(operation: Callable[..., Any]) -> Callable[..., Response]:
        """Its answer is encoded in its own thread, since a large one would hold up the other workers."""
        return functools.wraps(operation)(lambda **arguments: _json(operation(**arguments), headers=run))

    api, routes = Api(store), APIRouter(route_class=GuardedRoute, dependencies=[Depends(HTTPBearer(auto_error=False))])
    methods: dict[str, list[Callable[..., Any]]] = {
        "GET": [api.studies, api.changes, api.analysis],
        "POST": [api.define, api.claim, api.update, api.enqueue, api.delete],
    }
    for method, operations in methods.items():
        for each in operations:
            name, endpoint = each.__name__, as_endpoint(each)
            routes.add_api_route(f"/api/{name}", endpoint, methods=[method], operation_id=name, responses=_PROBLEMS)
    routes.add_api_route("/openapi.json", lambda: _json(app.openapi()), include_in_schema=False)
    app.include_router(routes)
    for path in _ASSETS.rglob("*"):
        if path.suffix in _MEDIA_TYPES:
            route = "/" + path.relative_to(_ASSETS).as_posix().removesuffix("index.html")
            app.add_route(route, functools.partial(_asset, path))
    return app


def _asset(path: Path, request: Request) -> Response:
    headers = _HEADERS | _VERSIONED if path.parent.name == "vendor" else _HEADERS
    return Response(path.read_bytes(), headers=headers, media_type=_MEDIA_TYPES[path.suffix])


def _json(answer: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(answer), status, _HEADERS | dict(headers or {}), "application/json")


async def _problem(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=status, detail=detail, headers=headers):
            return _json(Problem(kind="invalid" if status in _BAD_BODY else "refused", message=detail), status, headers)
        case UnknownStudy():
            return _json(Problem(kind="unknown_study", message=str(error)), 404)
        case StoreUnreachable():
            return _json(Problem(kind="unreachable", message=str(error)), 503)
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, each['loc'][1:])) or 'body'}: {each['msg']}" for each in error.errors()[:5])
            return _json(Problem(kind="invalid", message="; ".join(faults)), 422)
    return _json(Problem(kind="invalid", message=str(error)), 422)
