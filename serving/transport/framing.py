"""Typed messages as frames on a stream, in MessagePack."""

import mmap
import struct
from pathlib import Path
from typing import Any

import msgspec

SHARE_FROM_BYTES = 64 << 10  # A socket is the faster way for smaller messages.
HEADER = struct.Struct("<Q??")  # The size; whether the message lies in shared memory; whether its answer may.


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


def _to_builtin(value: Any) -> str:
    """Of what msgspec does not know, messages hold only paths and pydantic's models."""
    return str(value) if isinstance(value, Path) else value.model_dump_json(by_alias=True)


def _from_builtin(kind: Any, text: str) -> Any:
    return Path(text) if kind is Path else kind.model_validate_json(text)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_to_builtin)
pack = _ENCODER.encode


def unpack(data: bytes, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_from_builtin)


def encode(message: Message, shared: mmap.mmap | None = None) -> bytearray:
    """The frame for the socket. Pass `shared` only while it is this side's turn to use it."""
    _ENCODER.encode_into(message, frame := bytearray(HEADER.size), HEADER.size)
    size = len(frame) - HEADER.size
    if shared is not None and SHARE_FROM_BYTES <= size <= len(shared):
        shared[:size] = memoryview(frame)[HEADER.size :]
        return bytearray(HEADER.pack(size, True, True))
    HEADER.pack_into(frame, 0, size, False, shared is not None)
    return frame


class Decoder:
    def __init__(self, kinds: Any, shared: mmap.mmap | bytes = b"", max_bytes: float = float("inf")) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds, dec_hook=_from_builtin).decode
        self._shared, self._max_bytes, self._buffer = shared, max_bytes, bytearray()

    def feed(self, data: bytes | bytearray) -> list[tuple[Any, bool]]:
        """The messages that are now whole, each with whether its answer may use the shared memory.

        Raises msgspec.DecodeError on anything that is not one of `kinds`.
        """
        buffer, position, messages = self._buffer, 0, []
        buffer += data
        while len(buffer) >= (start := position + HEADER.size):
            size, is_shared, may_share = HEADER.unpack_from(buffer, position)
            if size > self._max_bytes:
                raise msgspec.DecodeError(f"It has {size:,} bytes.")
            if (end := start if is_shared else start + size) > len(buffer):
                break
            with memoryview(self._shared)[:size] if is_shared else memoryview(buffer)[start:end] as view:
                messages.append((self._decode(view), may_share))
            position = end
        del buffer[:position]
        return messages
