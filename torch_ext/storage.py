"""The container of programs, engines and profiles: a safetensors file, with byte tensors for all that is no tensor."""

import json
import os
import secrets
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import safetensors
import torch
from torch import Tensor

_MANIFEST = "manifest"
_ALIGNMENT, _BLOCK = 64, 4096
_TYPE_NAMES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


def _crc(tensor: Tensor) -> int:
    return zlib.crc32(_bytes_of(tensor).numpy().data)


def _crc_of_block_sums(tensor: Tensor) -> int:
    """As fast as memory. It misses only damage that leaves the sum of a block's 64-bit words as it was."""
    content = _bytes_of(tensor)
    whole = len(content) // _BLOCK * _BLOCK if len(content) % _ALIGNMENT == 0 else 0  # Others may not be aligned.
    sums = content[:whole].view(torch.int64).view(-1, _BLOCK // 8).sum(1) if whole else content[:0]
    return zlib.crc32(content[whole:].numpy().data, _crc(sums))


_CHECKSUMS: dict[str, Callable[[Tensor], int]] = {"checksums": _crc, "block_checksums": _crc_of_block_sums}


@dataclass
class Contents:
    """What a file holds, or is going to."""

    manifest: dict[str, Any]
    tensors: dict[str, Tensor]
    path: str = ""

    @classmethod
    def of(cls, manifest: Mapping[str, Any], parts: Mapping[str, bytes], weights: Mapping[str, Tensor]) -> Self:
        return cls(dict(manifest), {**{name: _compressed(content) for name, content in parts.items()}, **weights})

    def part(self, name: str) -> bytes:
        return zlib.decompress(self.tensors[name].numpy().data)

    def add_section(self, name: str, section: "Contents") -> None:
        """A tensor that is already here is not stored again, unless a program writes to it."""
        places, written = {}, self.manifest.get("written", ())
        earlier = {place: each for place, each in self.tensors.items() if place not in written}
        for key, tensor in section.tensors.items():
            same = (place for place, each in earlier.items() if each.dtype == tensor.dtype and _is_same(each, tensor))
            places[key] = next(same, f"{name}/{key}")
            self.tensors.setdefault(places[key], tensor)
        self.manifest[name] = {"manifest": section.manifest, "tensors": places}

    def section(self, name: str) -> "Contents":
        tensors = {key: self.tensors[place] for key, place in self.manifest[name]["tensors"].items()}
        return Contents(self.manifest[name]["manifest"], tensors, self.path)


def _is_same(a: Tensor, b: Tensor) -> bool:
    """To the bit, since -0.0 equals 0.0."""
    return a.shape == b.shape and _bytes_of(a).equal(_bytes_of(b))


def _compressed(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(zlib.compress(content)), dtype=torch.uint8)


def write_archive(path: Path, kind: str, version: int, contents: Contents, checksums: str = "checksums") -> None:
    """The file appears whole or not at all."""
    sums = {name: _CHECKSUMS[checksums](tensor) for name, tensor in contents.tensors.items()}
    manifest = _compressed(json.dumps({**contents.manifest, checksums: sums}).encode())
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with partial.open("xb") as file:
            _write_aligned(file, contents.tensors | {_MANIFEST: manifest}, {"format": kind, "version": str(version)})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_aligned(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Safetensors' own writer would start tensors inside cache lines, and kernels read a mapped file where it lies."""
    names = sorted(tensors, key=lambda name: (tensors[name].nbytes % _ALIGNMENT != 0, -tensors[name].itemsize))
    header, end = dict[str, Any](__metadata__=metadata), 0
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        type_name = _TYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))  # Any other is stored as its bytes.
        header[name] = {
            "dtype": type_name or "U8",
            "shape": tensor.shape if type_name else [end - start],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(_bytes_of(tensors[name]).numpy().data)


def read_archive(path: str | os.PathLike[str], kind: str, newest: int) -> tuple[Contents, int]:
    """The contents, which are mapped, and their format version. Every byte is checked."""
    path = os.fspath(path)
    open(path, "rb").close()  # For the usual errors, which name the path.
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = _known_version(path, file.metadata() or {}, kind, newest)
            contents = Contents({}, {name: file.get_tensor(name) for name in file.keys()}, path)  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short, or is no {kind}: {error}") from None
    try:
        contents.manifest = json.loads(contents.part(_MANIFEST))
    except (KeyError, TypeError, zlib.error):
        raise ValueError(f"{path} is damaged: its manifest cannot be read.") from None
    del contents.tensors[_MANIFEST]
    for key, checksum_of in _CHECKSUMS.items():
        for name, checksum in contents.manifest.pop(key, {}).items():
            if name not in contents.tensors or checksum_of(contents.tensors[name]) != checksum:
                raise ValueError(f"{path} is damaged: the checksum of {name} does not match.")
    for name, tensor in contents.tensors.items():  # Version 1 of programs started weights inside cache lines.
        if tensor.nbytes % _ALIGNMENT == 0 and tensor.data_ptr() % _ALIGNMENT:
            contents.tensors[name] = tensor.clone()
    return contents, version


def _known_version(path: str, metadata: Mapping[str, str], kind: str, newest: int) -> int:
    if metadata.get("format") != kind:
        raise ValueError(f"{path} is a safetensors file, but no {kind}, or is damaged.")
    if (version := metadata.get("version", "")) not in map(str, range(1, newest + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this release reads version {newest}. It needs a newer torchkiln."
        )
    return int(version)
