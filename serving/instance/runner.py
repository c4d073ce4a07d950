"""Runs one batch through the handler."""

import functools
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..config.samples import Sample, read_sample
from ..errors import ServingError
from ..handlers.context import Context, PredictionException, RequestProcessor
from ..handlers.metrics import MetricTypes
from ..handlers.rows import TensorRow
from ..wire import Chunks, Recipe, Reply, Request, Results, error_reply
from . import bodies
from .envelopes import wrap
from .loading import load_handler, warn_if_left_to_eager

log = logging.getLogger("torchkiln.serve")

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[^\x00-\x08\x0a-\x1f\x7f]*", re.ASCII)
_SERVERS_HEADERS = "content-length", "transfer-encoding", "connection"


class Runner:
    def __init__(self, recipe: Recipe, gpu: int | None, send: Callable[[Chunks], None]) -> None:
        self._recipe, self._send = recipe, send
        self.context = Context(
            recipe.name,
            recipe.folder,
            recipe.manifest,
            recipe.batch_size,
            gpu,
            limit_max_image_pixels=recipe.limits_image_pixels,
            model_yaml_config=recipe.config,
        )
        for kind, name, unit, dimensions in recipe.declared_metrics:
            self.context.metrics.add_metric_to_cache(name, unit, dimensions, MetricTypes(kind))
        entry = load_handler(recipe, self.context)
        self._entry = wrap(entry, recipe.envelope) if recipe.envelope else entry

    def warm_up(self) -> Iterator[None]:
        """Yields after each batch. Every size runs, since a compiled graph may hold for only some of them."""
        samples, largest = self.samples(), self._recipe.batch_size
        # The second size that the compiler sees is the one that it tunes its general graph for.
        for size in dict.fromkeys([1, largest, *range(2, largest)]):
            for rehearse in samples:
                rehearse(size)
                yield
        if samples and self._recipe.compile_options is not None:
            warn_if_left_to_eager()

    def samples(self) -> list[Callable[..., None]]:
        """For each warm-up file, a function that runs it in a batch of some size."""
        paths = [Path(self._recipe.folder, file) for file in self._recipe.warmup]
        return [functools.partial(self._rehearse, path.name, read_sample(path)) for path in paths]

    def _rehearse(self, name: str, sample: Sample, size: int = 1) -> None:
        parts = [("body", sample.media_type, sample.body)]
        requests = [Request(f"warm-up-{number}", sample.kind, {}, parts) for number in range(size)]
        self.context.on_chunks = lambda results: None
        try:
            self._call([self._row(request) for request in requests], requests)
        except Exception as error:
            error.add_note(f"This was the warm-up with {name}, in a batch of {size}.")
            raise
        self.context.metrics.take_updates()

    def run(self, batch: list[Request]) -> Results:
        started = time.perf_counter()
        replies: dict[int, Reply] = {}
        rows: dict[int, Any] = {}
        for place, request in enumerate(batch):
            try:
                rows[place] = self._row(request)
            except ServingError as error:
                replies[place] = error_reply(error.status, str(error))
        places, suspects = list(rows), []

        def reply(index: int, result: Any) -> Reply:
            return self._reply(result, rows[places[index]], batch[places[index]], self.context.request_processor[index])

        self.context.on_chunks = lambda results: self._send(
            Chunks({places[index]: reply(index, result) for index, result in results.items()})
        )
        try:
            results = self._call(list(rows.values()), [batch[place] for place in places]) if rows else []
        except Exception as error:  # Whatever a handler raises is its requests' answer.
            suspects = places if len(places) > 1 else []
            replies |= dict.fromkeys(places, _failure(error, len(places)))
        else:
            for index, place in enumerate(places):
                replies[place] = reply(index, results[index])
        seconds = time.perf_counter() - started
        self.context.metrics.add_time("PredictionTime", round(seconds * 1000, 2))
        return Results([replies[n] for n in range(len(batch))], self.context.metrics.take_updates(), seconds, suspects)

    def _row(self, request: Request) -> Any:
        if request.kind == "tensors":
            from . import open_inference  # With NumPy, which a handler may have no use for.

            if (row := open_inference.read(request, self._recipe)) is not None:
                return row
        if self._recipe.decodes_input:
            return {name: bodies.decode(media_type, value) for name, media_type, value in request.parts}
        return {name: bytearray(value) for name, _, value in request.parts}

    def _call(self, rows: list[Any], requests: list[Request]) -> list[Any]:
        context, count = self.context, len(rows)
        context.request_ids = context.metrics.request_ids = {index: each.id for index, each in enumerate(requests)}
        context.request_processor = [
            RequestProcessor({**{name: {"content-type": media} for name, media, _ in each.parts}, **each.headers})
            for each in requests
        ]
        results = self._entry(rows, context)
        if not isinstance(results, list):
            log.error("The handler returned a %s. It must return a list.", type(results).__name__)
            raise PredictionException("Invalid model predict output", 503)
        if len(results) != count:
            log.error("The handler returned %d results for %d requests.", len(results), count)
            raise PredictionException("number of batch response mismatched", 503)
        return results

    def _reply(self, result: Any, row: Any, request: Request, processor: RequestProcessor) -> Reply:
        try:
            headers: dict[str, str] = {}
            if isinstance(row, TensorRow):
                from . import open_inference

                body, headers = open_inference.write(result, row, request, self._recipe)
            else:
                body = bodies.encode(result)
            if own_headers := processor.get_response_headers():
                headers = _checked_headers(own_headers) | headers
            status = _checked_status(processor.get_response_status_code() or 200)
        except ServingError as error:
            return error_reply(error.status, str(error))
        except (TypeError, ValueError, KeyError, RecursionError):
            log.exception("The handler's result cannot be sent.")
            return error_reply(503, "Unsupported model output data type.")
        if len(body) > (limit := self._recipe.max_response_size):
            return error_reply(507, f"The response has {len(body):,} bytes, and max_response_size is {limit:,}.")
        return Reply(status, body, headers)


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


def _failure(error: Exception, batch_size: int) -> Reply:
    if isinstance(error, PredictionException):
        is_status = isinstance(error.error_code, int) and 200 <= error.error_code < 600
        return error_reply(int(error.error_code) if is_status else 500, str(error.message))
    if isinstance(error, ServingError):
        return error_reply(error.status, str(error))
    log.error("The handler failed%s.", " on a batch, whose requests now run alone" * (batch_size > 1), exc_info=error)
    if isinstance(error, MemoryError) or "CUDA" in str(error):
        return error_reply(507, "Out of resources")
    return error_reply(503, "Prediction failed")
