"""Refusals. Clients match on TorchServe's statuses and type names, so each error carries both."""

from collections.abc import Iterable, Mapping
from typing import Any


class ServingError(Exception):
    status = 500
    type_name = "InternalServerException"

    def __init__(self, message: str, status: int | None = None, type_name: str | None = None) -> None:
        super().__init__(message)
        self.status, self.type_name = status or self.status, type_name or self.type_name


class BadRequest(ServingError):
    status, type_name = 400, "BadRequestException"


class InvalidKey(ServingError):
    status, type_name = 400, "InvalidKeyException"


class InvalidModel(ServingError):
    status, type_name = 400, "InvalidModelException"


class DownloadFailed(ServingError):
    status, type_name = 400, "DownloadArchiveException"


class DefaultVersionInUse(ServingError):
    status, type_name = 403, "InvalidModelVersionException"


class ResourceNotFound(ServingError):
    status, type_name = 404, "ResourceNotFoundException"


class ModelNotFound(ServingError):
    status, type_name = 404, "ModelNotFoundException"


class VersionNotFound(ServingError):
    status, type_name = 404, "ModelVersionNotFoundException"


class MethodNotAllowed(ServingError):
    status, type_name = 405, "MethodNotAllowedException"


class Conflict(ServingError):
    status, type_name = 409, "ConflictStatusException"


class TooLarge(ServingError):
    status, type_name = 413, "RequestEntityTooLargeException"


class TooManyRequests(ServingError):
    status, type_name = 429, "TooManyRequestsException"


class Unavailable(ServingError):
    status, type_name = 503, "ServiceUnavailableException"


class NoRoom(Unavailable):
    """The queue is full, or there is no instance to wait for. TorchServe's words for both, to the last stray quote."""

    def __init__(self, name: str, version: str | None) -> None:
        model = f'"{name}" Version {version}"' if version else f'"{name}"'
        super().__init__(
            f"Model {model} has no worker to serve inference request. "
            "Please use scale workers API to add workers. If this is a sequence inference, please check if it is "
            "closed, or expired; or exceeds maxSequenceJobQueueSize"
        )


class SettingError(ServingError):
    """What the operator gave cannot be used."""


class NoModelLoaded(ServingError):
    def __init__(self, causes: list[str]) -> None:
        super().__init__("No model could be loaded.")
        self.causes = causes


def summarize(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's findings on one line."""
    findings = []
    for each in errors:
        place, message = ".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")
        is_short = isinstance(each["input"], str | int | float) and len(str(each["input"])) < 200
        findings.append((f"{place}: " if place else "") + message + (f" (got {each['input']!r})" if is_short else ""))
    return "; ".join(findings)
