"""From what a handler returned or raised to a request's reply."""

import errno
import logging
import re
import sys
from typing import Any

from ..errors import ServingError
from ..handlers.context import PredictionException, RequestProcessor
from ..handlers.rows import TensorRow
from ..transport.wire import Recipe, Reply, Request, error_reply
from . import bodies

log = logging.getLogger("torchkiln.serve")

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[^\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]*", re.ASCII)
_SERVERS_HEADERS = "content-length", "transfer-encoding", "connection"
# The CPU's allocator and NVIDIA's libraries raise a plain RuntimeError, as TorchScript does for any error.
_NO_MEMORY = re.compile(r"(CUDA|HIP)( driver)?( error:)? out of memory|_STATUS_ALLOC_FAILED|DefaultCPUAllocator: ")


def of_result(
    result: Any, row: Any, request: Request, processor: RequestProcessor, recipe: Recipe, is_chunk: bool
) -> Reply:
    if isinstance(result, PredictionException):
        return _refusal(result)
    headers: dict[str, str] = {}
    is_json = False
    if isinstance(row, TensorRow):
        from . import open_inference

        body, headers = open_inference.write(result, row, request, recipe)
    else:
        body = bodies.encode(result)
        is_json = not (is_chunk or bodies.has_own_form(result))
    if own_headers := processor.get_response_headers():
        headers = _checked_headers(own_headers) | headers
        is_json &= "content-type" not in headers
    if (status := processor.get_response_status_code()) != 200 or type(status) is not int:
        status = _checked_status(status or 200)
    if len(body) > (limit := recipe.max_response_size):
        return error_reply(507, f"The response has {len(body):,} bytes, and max_response_size is {limit:,}.")
    return Reply(status, body, headers, False, is_json)


def of_failure(error: BaseException, requests: int) -> Reply:
    """For each of the requests that were in the call."""
    if isinstance(error, ServingError):
        return error_reply(error.status, str(error))
    if isinstance(error, PredictionException):
        if requests == 1:
            return _refusal(error)
        # Its status would blame the other requests too, and its message may quote one of them.
        log.warning(
            "The handler refused a batch of %d: %s. To refuse one request, return the exception.", requests, error
        )
        return error_reply(503, f"The handler refused a batch of {requests} requests. Another one may be the cause.")
    log.error("The handler failed%s.", f" on a batch of {requests}" * (requests > 1), exc_info=error)
    return error_reply(507, "Out of resources") if _is_out_of_memory(error) else error_reply(503, "Prediction failed")


def _refusal(error: PredictionException) -> Reply:
    is_status = isinstance(error.error_code, int) and 200 <= error.error_code < 600
    return error_reply(int(error.error_code) if is_status else 500, str(error.message))


def _is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return (
        isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
    )


def _checked_status(code: Any) -> int:
    if not (isinstance(code, int) and 200 <= code < 600):
        raise ServingError(f"The handler set the status {code!r}, which HTTP does not have.")
    return int(code)


def _checked_headers(given: dict[Any, Any]) -> dict[str, str]:
    headers = {str(name).lower(): str(value).strip() for name, value in given.items()}
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}\n{value}"):
            raise ServingError(f"The handler set the header {name!r} with characters that HTTP does not allow.")
    return {name: value for name, value in headers.items() if name not in _SERVERS_HEADERS}
