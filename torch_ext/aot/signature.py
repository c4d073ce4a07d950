"""What an exported program accepts. Nothing else guards it, so a call is checked against all that tracing assumed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.sizes import evaluate_size
from ..torch_compat import FakeTensor
from .structure import Structure, paths_in

Size = int | str  # A string is Python over the symbols.


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: list[Size]
    strides: list[Size]
    is_written: bool


@dataclass(frozen=True)
class SymbolSource:
    """A dimension of one input is `scale * symbol + offset`."""

    name: str
    tensor: int
    dim: int
    scale: int
    offset: int
    least: int
    most: int | None

    def worded(self, path: str) -> str:
        text = f"{path}.shape[{self.dim}]"
        text = f"({text} - {self.offset})" if self.offset else text
        return text if self.scale == 1 else f"({text} // {self.scale})"


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, Structure]  # Those given by position come first.
    positional: int
    tensors: list[TensorType]
    symbols: list[SymbolSource]
    conditions: list[str]
    results: Structure
    outputs: list[TensorType] | None = None  # Its leaves, if they are all tensors whose sizes follow from the inputs'.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Signature":
        records: dict[str, Any] = {"tensors": TensorType, "symbols": SymbolSource, "outputs": TensorType}
        nested: dict[str, Any] = {
            name: [kind(**each) for each in fields[name]] for name, kind in records.items() if fields.get(name)
        }
        return cls(**fields | nested)

    def sizes_for(self, tensors: Sequence[Any]) -> dict[str, int]:
        """The symbols' values, if these tensors are acceptable."""
        paths = [path for name, structure in self.parameters.items() for path in paths_in(structure, name)]
        given = list(zip(paths, tensors))
        for (path, tensor), wanted in zip(given, self.tensors):
            _require_kind(path, tensor, wanted)
        sizes = {}
        for symbol in self.symbols:
            path, tensor = given[symbol.tensor]
            size = sizes[symbol.name] = (tensor.shape[symbol.dim] - symbol.offset) // symbol.scale
            if size < symbol.least or (symbol.most is not None and size > symbol.most):
                least, most = (n and symbol.scale * n + symbol.offset for n in (symbol.least, symbol.most))
                limits = f"at least {least}" if most is None else f"from {least} to {most}"
                raise ValueError(
                    f"{path} has shape {list(tensor.shape)}, but its dimension {symbol.dim} must be {limits}."
                )
        for (path, tensor), wanted in zip(given, self.tensors):
            if list(tensor.shape) != (shape := [evaluate_size(size, sizes) for size in wanted.shape]):
                rule = ", ".join(self._worded(size, paths) for size in wanted.shape)
                why = f"it was exported as [{rule}]" if self.symbols else "no dimension was exported as dynamic"
                raise ValueError(f"{path} has shape {list(tensor.shape)}, but must have {shape} ({why}).")
        for condition in self.conditions:
            if not evaluate_size(condition, sizes):
                raise ValueError(f"These shapes break the condition {self._worded(condition, paths)} of the export.")
        return sizes

    def _worded(self, size: Size, paths: Sequence[str]) -> str:
        """In terms of the caller's shapes, since the symbols' names mean nothing to them."""
        words = {each.name: each.worded(paths[each.tensor]) for each in self.symbols}
        return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), str(size))


def _require_kind(path: str, tensor: Any, wanted: TensorType) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{path} must be a tensor, not {type(tensor).__name__}.")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and type(tensor) is not FakeTensor:
        raise TypeError(f"{path} must be a plain tensor, not a {type(tensor).__name__}.")
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise TypeError(f"{path} must be a dense tensor on the CPU, not a {tensor.layout} one on {tensor.device}.")
    if str(tensor.dtype) != wanted.dtype:
        raise TypeError(f"{path} has dtype {tensor.dtype}, but must have {wanted.dtype}.")
    if tensor.ndim != len(wanted.shape):
        raise ValueError(f"{path} has shape {list(tensor.shape)}, but must have {len(wanted.shape)} dimensions.")
