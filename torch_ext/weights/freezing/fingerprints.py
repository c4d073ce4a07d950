"""Notices writes that leave no trace in a weight's version, as those through `.data` or NumPy do.

Reading every weight would cost as much as a call. So each call compares a sample that no update of a whole tensor can
miss, and spends a small share of its time on the rest, in rotation.
"""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...runtime.arena import span_of
from ...runtime.builtin import builtin

ROUTINE = "fingerprint"
TIME_SHARE = 600  # Each of the two rotations gets this fraction of a call's time.
_MAX_VECTOR = 1 << 15  # Elements. Vectors up to this long are hashed whole on every call: batch norm's statistics.
_MAX_DIAGONALS = 128  # Probes. So few are all compared on every call.
_SPREAD_PROBES, _SEARCHED, _DEVICE_SAMPLES = 4, 1 << 14, 256
_PROBE, _MAX_SMALL, _BLOCK = 32, 1 << 10, 1 << 14  # Bytes.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly and have no period, so they follow no pattern in a weight.

# It takes the weights, and the nanoseconds that it may spend beyond its fixed sample.
HasChanged: TypeAlias = Callable[[Sequence[Tensor], int], int]


class Fingerprinter(Hashable, Protocol):
    def take(self, weight: Tensor) -> Any:
        """The fingerprint keeps neither the weight nor its memory alive."""

    def matches(self, fingerprint: Any, weight: Tensor) -> bool:
        """The most thorough comparison that there is."""

    def watch(self, fingerprints: Sequence[Any]) -> HasChanged: ...


def _memory_of(weight: Tensor) -> Tensor:
    return weight.detach().as_strided([span_of(weight)], [1])


class _HostFingerprint(NamedTuple):
    """Rows of fingerprint.cpp's tables: a probe is an address and a hash, and a block also has a size."""

    blocks: np.ndarray
    sample: np.ndarray = np.empty((0, 2), np.int64)  # A small weight has no probes. All its blocks are compared.
    diagonal: np.ndarray = np.empty((0, 2), np.int64)


def _sample(memory: Tensor) -> np.ndarray:
    """Byte offsets. Scaling or clipping changes the largest element, and pruning or a tiny step the smallest."""
    step = len(memory) // _SEARCHED | 1
    if not memory[::step].bool().any():
        step = 1
    searched = memory[::step]
    sizes = (searched if searched.is_complex() else searched.float()).abs()
    extremes = [int(sizes.argmax()) * step, int(sizes.where(sizes > 0, torch.inf).argmin()) * step]
    parts = np.arange(_SPREAD_PROBES)  # One probe lies near the middle of each.
    spread = ((parts + 0.4 + (parts + 1) * _GOLDEN % 1 / 5) * len(memory) / _SPREAD_PROBES).astype(np.int64)
    return np.array([*spread, *extremes]) * memory.itemsize // _PROBE * _PROBE


def _diagonal(weight: Tensor) -> np.ndarray:
    """Byte offsets that meet every row and every column."""
    stride, rows = max((stride, size) for stride, size in zip(weight.stride(), weight.shape) if size > 1)
    row_bytes = stride * weight.itemsize
    across = -(-row_bytes // _PROBE)
    steps = np.arange(max(rows, across))
    return steps * rows // len(steps) * row_bytes + steps % across * _PROBE


class _Address(int):
    tables: tuple[np.ndarray, ...]  # What it leads to, which must live as long.


class HostFingerprinter:
    def __init__(self, library: ctypes.CDLL) -> None:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._hash_blocks, self._hash_probes = (prototype((f"kiln_hash_{x}", library)) for x in ("blocks", "probes"))
        self._library = library

    def _probes(self, memory: Tensor, offsets: np.ndarray) -> np.ndarray:
        probes = np.stack([offsets.clip(max=memory.nbytes - _PROBE) + memory.data_ptr(), offsets], 1)
        self._hash_probes(probes.ctypes.data, len(probes))
        return probes

    def _blocks(self, weight: Tensor) -> np.ndarray:
        size = span_of(weight) * weight.itemsize
        starts = np.arange(0, size, _BLOCK)
        blocks = np.stack([starts + weight.data_ptr(), (size - starts).clip(max=_BLOCK), starts], 1)
        self._hash_blocks(blocks.ctypes.data, len(blocks))
        return blocks

    def take(self, weight: Tensor) -> _HostFingerprint:
        memory, blocks = _memory_of(weight), self._blocks(weight)
        if memory.nbytes <= _MAX_SMALL or (weight.ndim == 1 and len(memory) <= _MAX_VECTOR):
            return _HostFingerprint(blocks)
        return _HostFingerprint(blocks, self._probes(memory, _sample(memory)), self._probes(memory, _diagonal(weight)))

    def matches(self, fingerprint: _HostFingerprint, weight: Tensor) -> bool:
        return np.array_equal(fingerprint.blocks, self._blocks(weight))

    def watch(self, fingerprints: Sequence[_HostFingerprint]) -> HasChanged:
        samples, diagonals = [each.sample for each in fingerprints], [each.diagonal for each in fingerprints]
        probes = np.concatenate(samples + diagonals)
        blocks = np.concatenate([each.blocks for each in sorted(fingerprints, key=lambda each: len(each.sample))])
        always = len(probes) if sum(map(len, diagonals)) <= _MAX_DIAGONALS else sum(map(len, samples))
        small = sum(len(each.blocks) for each in fingerprints if not len(each.sample))
        rotas = [[probes.ctypes.data, len(probes), always, 0, 0], [blocks.ctypes.data, len(blocks), small, 0, 0]]
        watch = np.array(rotas, np.int64)
        address = _Address(watch.ctypes.data)
        address.tables = watch, probes, blocks
        return builtin(self._library, "kiln_has_changed", address)  # It holds the GIL, which guards the rotations.


class DeviceFingerprinter:
    """Evenly spaced elements, gathered by one kernel for each type. The comparison waits for the device."""

    def take(self, weight: Tensor) -> Tensor:
        return _gathered([weight])

    def matches(self, fingerprint: Tensor, weight: Tensor) -> bool:
        return _same_bytes(fingerprint, _gathered([weight]))

    def watch(self, fingerprints: Sequence[Tensor]) -> HasChanged:
        kinds: dict[Any, list[int]] = {}
        for place, each in enumerate(fingerprints):
            kinds.setdefault((each.device, each.dtype), []).append(place)
        groups = [(places, torch.cat([fingerprints[n] for n in places])) for places in kinds.values()]
        on_cuda = any(each.is_cuda for each in fingerprints)

        def has_changed(weights: Sequence[Tensor], nanoseconds: int) -> bool:
            if on_cuda and torch.cuda.is_current_stream_capturing():  # A capture cannot wait for the device.
                return False
            return not all(
                _same_bytes(expected, _gathered([weights[n] for n in places])) for places, expected in groups
            )

        return has_changed


def _gathered(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([_memory_of(each)[:: span_of(each) // _DEVICE_SAMPLES | 1] for each in weights]).contiguous()


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    """NaN would equal nothing."""
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@functools.cache
def fingerprinter_for(library: ctypes.CDLL | None) -> Fingerprinter:
    """`library` holds the routine. With none, the fingerprinter is that of a GPU."""
    return HostFingerprinter(library) if library else DeviceFingerprinter()
