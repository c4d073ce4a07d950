"""One address's FastAPI app: its keys, its description, and refusals as TorchServe's error bodies."""

import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ...errors import (
    BadRequest,
    InvalidKey,
    MethodNotAllowed,
    ModelNotFound,
    ResourceNotFound,
    ServingError,
    TooManyRequests,
    summarize,
)
from ..bodies import pretty_json
from ..tokens import Role, Tokens

NOT_ALLOWED = "Requested method is not allowed, please refer to API document."
_NOT_FOUND = "Requested resource is not found, please refer to API document."
OPENAI_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions"
_OPENAI_PATH = re.compile(r"/v1/(?!.*[:/](predict|explain)$).*")  # All but KServe's and TorchServe's.
_OPENAI_CODES = {
    InvalidKey: "invalid_api_key",
    ModelNotFound: "model_not_found",
    TooManyRequests: "rate_limit_exceeded",
}


class PrettyJson(JSONResponse):
    def render(self, content: Any) -> bytes:
        return pretty_json(content).encode(errors="replace")


class Error(BaseModel):
    code: int
    type: str
    message: str


async def _version_in_path(request: Request) -> str | None:
    return request.path_params.get("version")


async def _declare_version(version: str) -> None:
    """For the description, which lists the parameters of dependencies too."""


async def _refuse_method() -> None:
    raise HTTPException(405)


Version = Annotated[str | None, Depends(_version_in_path)]


class Routes(APIRouter):
    """Those that one key opens."""

    def __init__(self, tokens: Tokens | None, role: Role) -> None:
        async def check_key(request: Request) -> None:
            assert tokens
            tokens.check(role, request.headers.get("authorization"))

        guards = [Depends(HTTPBearer(auto_error=False)), Depends(check_key)] if tokens else []
        super().__init__(dependencies=guards, default_response_class=PrettyJson)

    def add(self, methods: str, path: str, answer: Callable[..., Any], **options: Any) -> None:
        """A part of the path in brackets may be left out."""
        for variant in dict.fromkeys([re.sub(r"\[.*]", "", path), re.sub(r"[][]", "", path)]):
            options["dependencies"] = [Depends(_declare_version)] * ("{version}" in variant)
            for method in methods.split():  # One route each, or they would share an operation's id.
                self.add_api_route(variant, answer, methods=[method], response_model=None, **options)
            if "GET" in methods and "HEAD" not in methods:  # FastAPI would run GET for it, and some of those act.
                self.add_api_route(variant, _refuse_method, methods=["HEAD"], include_in_schema=False)


def make_app(groups: Sequence[APIRouter], own: Routes) -> FastAPI:
    """`own` takes the routes of the description."""
    app = FastAPI(
        title="torchkiln serve",
        version=metadata.version("torchkiln"),
        openapi_url=None,
        redirect_slashes=False,
        responses={"default": {"model": Error, "description": "A refusal or a failure"}},
        exception_handlers=dict.fromkeys((ServingError, HTTPException, RequestValidationError), _on_error),
    )

    async def describe_routes() -> Any:
        return app.openapi()

    own.add("OPTIONS", "/", describe_routes, include_in_schema=False)
    own.add("GET OPTIONS", "/api-description", describe_routes, include_in_schema=False)
    for group in *groups, own:
        app.include_router(group)
    return app


def openai_error(error: ServingError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": _OPENAI_CODES.get(type(error))}}


def error_response(error: ServingError, path: str, has_openai: bool = True) -> PrettyJson:
    if has_openai and _OPENAI_PATH.fullmatch(path):
        status = 401 if isinstance(error, InvalidKey) else error.status
        return PrettyJson(openai_error(error), status, {"retry-after": "1"} if status == 429 else None)
    content = {"code": error.status, "type": error.type_name, "message": str(error)}
    is_open_inference = path == "/v2" or path.startswith("/v2/")  # Its clients read `error`.
    return PrettyJson(content | ({"error": str(error)} if is_open_inference else {}), error.status)


async def _on_error(request: Request, error: Any) -> PrettyJson:
    if isinstance(error, HTTPException):
        error = MethodNotAllowed(NOT_ALLOWED) if error.status_code == 405 else ResourceNotFound(_NOT_FOUND)
    elif isinstance(error, RequestValidationError):
        error = BadRequest(summarize([each | {"loc": each["loc"][1:]} for each in error.errors()]))
    route = getattr(request.scope.get("route"), "name", "")
    return error_response(error, request.scope["path"], has_openai=route != "describe_for_kserve")
