"""What a handler knows of its model and its requests, and how it answers other than by returning."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..transport.wire import SEQUENCE_END, SEQUENCE_ID, SEQUENCE_START
from .metrics import Metrics


class PredictionException(Exception):
    """Answers with this status and message. Returned in place of a result, it refuses just that request."""

    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(message)
        self.message, self.error_code = message, error_code

    def __str__(self) -> str:
        return f"{self.message} : {self.error_code}"


class ClientLeft(BaseException):
    """Ends a call that nobody waits for. As with KeyboardInterrupt, `except Exception` lets it pass."""


class RequestProcessor:
    """One request's headers, and the status and headers of its answer."""

    def __init__(self, request_header: dict[str, Any]) -> None:
        self._request_header = request_header
        self._response_header: dict[str, str] = {}
        self._status_code = 200
        self._reason_phrase: str | None = None

    def get_request_property(self, key: str) -> Any:
        if key in self._request_header:
            return self._request_header[key]
        key = key.lower()  # Proxies and HTTP/2 change the case.
        for name, value in self._request_header.items():
            if name.lower() == key:
                return value
        return None

    def get_request_properties(self) -> dict[str, Any]:
        return self._request_header

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self._status_code, self._reason_phrase = code, reason_phrase

    def get_response_status_code(self) -> int:
        return self._status_code

    def get_response_status_phrase(self) -> str | None:
        return self._reason_phrase

    def add_response_property(self, key: str, value: str) -> None:
        self._response_header[key] = value

    def get_response_header(self, key: str) -> str | None:
        return self._response_header.get(key)

    def get_response_headers(self) -> dict[str, str]:
        return self._response_header


class Context:
    """It takes TorchServe's arguments, since handlers' own tests make one."""

    header_key_sequence_id = SEQUENCE_ID
    header_key_sequence_start = SEQUENCE_START
    header_key_sequence_end = SEQUENCE_END

    def __init__(
        self,
        model_name: str,
        model_dir: str,
        manifest: dict[str, Any],
        batch_size: int = 1,
        gpu: int | None = None,
        mms_version: str = "0.12.0",
        limit_max_image_pixels: bool = True,
        metrics: Metrics | None = None,
        model_yaml_config: dict[str, Any] | None = None,
    ) -> None:
        self.model_name, self.manifest = model_name, manifest
        self.model_yaml_config = model_yaml_config or {}
        self.metrics = metrics or Metrics(model_name)
        self.system_properties: dict[str, Any] = {
            "model_dir": model_dir,
            "gpu_id": gpu,
            "batch_size": batch_size,
            "server_name": "MMS",
            "server_version": mms_version,
            "limit_max_image_pixels": limit_max_image_pixels,
        }
        self.request_ids: dict[int, str] | None = None
        self.request_processor: list[RequestProcessor] = []
        self.stopping_criteria: Any = None  # Under continuousBatching, a function for each request of the call.
        self.on_progress: Callable[[], None] = lambda: None
        # Under kiln.concurrency, it takes a function that another thread calls once nobody waits any more.
        self.on_abandoned: Callable[[Callable[[], Any]], None] = lambda callback: None
        self.on_chunks: Callable[[dict[int, Any]], None] = lambda results: None
        self.is_abandoned: Callable[[int], bool] = lambda idx: False  # Its client has left, or its deadline has passed.

    def stop_if_abandoned(self) -> None:
        """Ends the call if nobody waits for any of its requests."""
        if self.is_abandoned(0) and all(map(self.is_abandoned, self.request_ids or ())):
            raise ClientLeft("Nobody waits for the answers any more.")

    def keep_alive(self) -> None:
        """For a long call that makes progress: responseTimeout counts from here. It ends a call that is abandoned."""
        self.stop_if_abandoned()
        self.on_progress()

    def get_request_id(self, idx: int = 0) -> str | None:
        return (self.request_ids or {}).get(idx)

    def get_request_header(self, idx: int, key: str) -> Any:
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, Any]:
        return self.request_processor[idx].get_request_properties()

    def get_sequence_id(self, idx: int) -> str | None:
        return self.get_request_header(idx, self.header_key_sequence_id)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        processor = self.request_processor[idx]
        return processor.get_response_status_code(), processor.get_response_status_phrase()

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self.request_processor:
            self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for processor in self.request_processor:
            processor.report_status(code, phrase)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self.request_processor[idx].get_response_headers()

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self.request_processor[idx].add_response_property(key, value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self.get_response_headers(idx).get("content-type")

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)


def send_intermediate_predict_response(
    ret: Sequence[Any], req_id_map: Mapping[int, str], message: str, code: int, context: Context
) -> None:
    """Sends each `ret[i]` at once to the request with the id `req_id_map[i]`. What the handler returns comes last."""
    if code != 200:
        raise PredictionException(message, code)
    chunks = {index: ret[index] for index in req_id_map}
    if context.request_ids and req_id_map != context.request_ids:
        places = {request_id: place for place, request_id in context.request_ids.items()}
        if not places.keys() >= set(req_id_map.values()):  # From a thread that has outlived its call.
            raise ClientLeft("These are not the requests that are running.")
        chunks = {places[req_id_map[index]]: chunk for index, chunk in chunks.items()}
    context.on_chunks(chunks)
    context.stop_if_abandoned()
