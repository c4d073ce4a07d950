"""What a model server and an instance say to each other. An instance runs a user's code, so its words are checked."""

import mmap
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from .framing import Message

SHARED_BYTES = 256 << 20  # Address space: only the pages that a message has touched take memory.
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
URL_PATH, URL_METHOD = "url_path", "url_method"  # Headers that the front end sets.
ROUTE_METHODS = "GET", "POST", "PUT", "PATCH", "DELETE"
SEQUENCE_ID, SEQUENCE_START, SEQUENCE_END = (f"ts_request_sequence_{each}" for each in ("id", "start", "end"))
CLIENTS_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)  # An X-Request-ID that may stand in a log.

Kind = Literal["predict", "explain", "describe", "tensors"]
Part = tuple[str, str, bytes]  # Name, media type, value.
Labels = tuple[tuple[str, str], ...]
MetricUpdate = tuple[str, str, Labels, float]  # Type, name, labels, value.
_Line = Annotated[str, Meta(pattern=r"\A[^\r\n]*\Z")]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]
_Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]


class Request(Struct, array_like=True, gc=False):
    id: str
    kind: Kind  # A batch holds one kind. "tensors" came by the Open Inference Protocol.
    headers: dict[str, str]
    parts: list[Part]


class Reply(Struct, array_like=True, gc=False):
    status: Annotated[int, Meta(ge=200, lt=600)]
    body: bytes
    headers: dict[_Line, _Line]
    is_error: bool = False  # Then the body is a message, which each protocol wraps in its own way.
    is_json: bool = False  # In place of the header, which would cost the usual answer a twentieth of its time.


def error_reply(status: int, message: str) -> Reply:
    return Reply(status, message.encode(errors="replace"), {}, True)


CLIENT_LEFT = error_reply(499, "The client has left.")
STOPPED = error_reply(503, "The model was stopped before it answered.")
TOO_LATE = error_reply(504, "The request's deadline has passed.")
SEQUENCE_LOST = error_reply(410, "The sequence's worker is gone, and its state with it. Open a new sequence.")


def sequence_starts(request: Request) -> bool:
    return request.headers.get(SEQUENCE_START, "").lower() == "true"


def waited_too_long(milliseconds: int) -> Reply:
    return error_reply(503, f"The request waited past clientTimeoutInMills, {milliseconds}.")


@dataclass(frozen=True)
class Recipe:
    """What every instance of one model version is made from."""

    name: str
    version: str
    folder: str
    manifest: dict[str, Any]
    config: str  # All of model-config.yaml. YAML has types that MessagePack lacks, such as dates and sets.
    handler: str
    envelope: str | None
    batch_size: int
    compile_options: dict[str, Any] | None
    warmup: list[str]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    declared_metrics: list[tuple[str, str, str, list[str]]]  # Type, name, unit, dimensions.
    decodes_input: bool
    limits_image_pixels: bool
    max_response_size: int
    import_paths: list[str]
    pins: str | None = None  # From archives/pinning.py, for a folder that is served in place.


class Launch(Message):
    """The first message to an instance."""

    recipe: Recipe
    cpus: tuple[int, ...]
    threads: int
    gpu: int | None
    measures: bool
    is_idempotent: bool | None = None  # None leaves it to the handler.
    overlap: Literal["threads", "steps"] | None = None
    concurrency: int = 1
    has_sequences: bool = False


class Batch(Message):
    first: int  # The first request's number in the `Ledger`.
    requests: list[Request]


class Abandon(Message):
    """Wakes an instance whose requests overlap, for what the `Ledger` says already."""

    number: int


class Resize(Message):
    threads: int


class Measurement(NamedTuple):
    """What a validation run found. Without warm-up files there is nothing to time."""

    memory: _Bytes
    gpu_memory: _Bytes = 0
    cores: _Amount | None = None  # Kept busy by one request after another.
    seconds: _Amount | None = None  # Of the slowest warm-up file.


class Loading(Message):
    """A step of the start has ended."""

    metrics: list[MetricUpdate]


class Ready(Message):
    measurement: Measurement | None
    is_idempotent: bool
    not_compiled: str | None  # The reason, if the settings ask for compiling.


class LoadFailure(Message):
    traceback: str


class Chunks(Message):
    """What goes out before a batch has ended, by the requests' numbers in the `Ledger`."""

    replies: dict[int, Reply]
    are_last: bool = False  # Whole answers or the ends of streams, while other requests of the batch have yet to run.


class Results(Message):
    first: int
    replies: list[Reply]
    metrics: list[MetricUpdate]
    seconds: _Amount
    call_sizes: list[int]  # How many requests each call of the handler took.


ToInstance = Launch | Batch | Abandon | Resize
FromInstance = Loading | Ready | LoadFailure | Chunks | Results


class Ledger:
    """Which requests an instance has started, and which nobody waits for. The server numbers them from 1.

    It lies in shared memory, because a busy handler reads no messages, and those of a killed one may never arrive.
    """

    SLOT_BYTES = 16

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0, offset=SHARED_BYTES)
        # Two rings, interleaved. A slot holds the number that it speaks of, so it never needs clearing.
        self._slots = memoryview(self._memory).cast("Q")
        self._size = len(self._memory) // self.SLOT_BYTES

    def start(self, number: int) -> bool:
        """False if it is abandoned. It is noted first, so a server that abandons it and then looks cannot miss it."""
        slot = 2 * (number % self._size)
        self._slots[slot] = number
        return self._slots[slot + 1] != number

    def shares_slot(self, number: int, other: int) -> bool:
        return (number - other) % self._size == 0

    def has_started(self, number: int) -> bool:
        return self._slots[2 * (number % self._size)] == number

    def abandon(self, number: int) -> None:
        self._slots[2 * (number % self._size) + 1] = number

    def is_abandoned(self, number: int) -> bool:
        return self._slots[2 * (number % self._size) + 1] == number

    def close(self) -> None:
        self._slots.release()
        self._memory.close()
