"""A loaded program. A small model takes microseconds, so a call with known layouts does next to nothing in Python."""

import itertools
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling

from ..runtime.faults import conform
from ..runtime.overlap import bytes_spanned, writes_overlap
from ..runtime.plan import PythonCall
from ..runtime.sizes import evaluate_size
from ..storage import Contents, read_archive
from ..torch_compat import FakeTensor, never_traced
from . import FORMAT, VERSION, opaque
from .loading import runner_in
from .signature import Signature
from .structure import builder, leaves_of, paths_in

_MAX_LAYOUTS = 4096
_facts_of = operator.attrgetter("__class__", "shape", "dtype", "is_cpu", "requires_grad")
_strides_of, _is_negated = torch.Tensor.stride, torch.Tensor.is_neg


class _Accepted(NamedTuple):
    sizes: list[int]
    adapt: dict[int, tuple[int, ...]]  # The strides that some inputs must first be given, by position.


@torch.inference_mode(False)
def load(path: str | os.PathLike[str]) -> "Program":
    """Opens what `export` wrote. The file holds code that this process will run: load only what you trust."""
    return Program(read_archive(path, FORMAT, VERSION)[0])


class Program(nn.Module):
    """Call it as the model was called at export. It keeps no gradients, and several threads may call it at once."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.training, self._contents = False, contents
        signature = self._signature = Signature.from_json(contents.manifest["signature"])
        self._run, plan = runner_in(contents)
        calls = (step.target for step in plan.steps if isinstance(step, PythonCall))
        calls_aten = not all(getattr(target, "is_view", False) for target in calls)
        graph = self.graph = contents.part("graph").decode()  # The optimized one, as text.
        self._addresses_storage = "as_strided" in graph
        self._build = builder(signature.results)
        self._required = [name for name, each in signature.parameters.items() if any(paths_in(each, name))]
        leading = list(itertools.takewhile(lambda each: "leaf" in each, signature.parameters.values()))
        self._flat_count = len(leading) if len(self._required) == len(leading) <= signature.positional else -1
        self._written = [position for position, tensor in enumerate(signature.tensors) if tensor.is_written]
        self._complex = [position for position, tensor in enumerate(signature.tensors) if "complex" in tensor.dtype]
        self._needs_care = bool(calls_aten or self._written or self._complex)
        self._accepted: dict[tuple[Any, ...], _Accepted] = {}
        is_pure = signature.outputs is not None and not contents.manifest["written"] and not self._written
        self._handle = opaque.register(self._run_flat, signature, contents.tensors.values()) if is_pure else None

    def __reduce__(self) -> tuple[Any, ...]:
        """With its weights, and the present values of the buffers that it writes to."""
        tensors = {name: each.clone() for name, each in self._contents.tensors.items()}  # Each views the whole file.
        contents = Contents(self._contents.manifest, tensors, self._contents.path)
        return Program, (contents,), {name: vars(self)[name] for name in vars(nn.Module())}

    def __repr__(self) -> str:
        tensors = ", ".join(f"{each.dtype.removeprefix('torch.')}{each.shape}" for each in self._signature.tensors)
        return f"<Program of ({', '.join(self._signature.parameters)}): {tensors}>"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = args if len(args) == self._flat_count and not kwargs else self._bind(args, kwargs)
        if not is_compiling():
            return self._build(self._run_flat(tensors))
        if self._handle is None:
            return self._build(never_traced(Program._run_apart)(self, tensors))
        return self._build(opaque.call(self._handle, [each.detach() for each in tensors]))

    def _run_apart(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        if any(isinstance(each, FakeTensor) for each in tensors):
            raise ValueError(opaque.NOT_EXPORTED)
        return self._run_flat(tensors)

    def _run_flat(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        try:
            key = (*map(_facts_of, tensors), *map(_strides_of, tensors), *map(_is_negated, tensors))
        except (AttributeError, TypeError, RuntimeError):  # It is no dense tensor, which the full check explains.
            self._signature.sizes_for(tensors)
            raise
        sizes, adapt = self._accepted.get(key) or self._accept(key, tensors)
        if adapt or self._needs_care:
            return self._run_with_care(tensors, sizes, adapt)
        return self._run([*sizes, *tensors])

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The tensors, in order. An argument that holds none was fixed at export, and may be left out."""
        parameters = self._signature.parameters
        given = {**dict(zip(parameters, args)), **kwargs}
        is_known = all(name in parameters for name in given) and all(name in given for name in self._required)
        if len(args) > self._signature.positional or len(given) < len(args) + len(kwargs) or not is_known:
            raise TypeError(
                f"The program takes the arguments {list(parameters)}, the first {self._signature.positional} by "
                f"position or name. It was given {len(args)} by position, and {list(kwargs)} by name."
            )
        named = [name for name in parameters if name in given]
        return [leaf for name in named for leaf in leaves_of(parameters[name], given[name], name)]

    def _accept(self, key: tuple[Any, ...], given: Sequence[torch.Tensor]) -> _Accepted:
        sizes = self._signature.sizes_for(given)
        accepted = _Accepted(list(sizes.values()), {})
        for position, (tensor, wanted) in enumerate(zip(given, self._signature.tensors)):
            strides = tuple(evaluate_size(stride, sizes) for stride in wanted.strides)
            is_alike = all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides))
            if not is_alike or tensor.is_neg() or tensor.requires_grad:
                accepted.adapt[position] = strides
        if len(self._accepted) < _MAX_LAYOUTS:
            self._accepted[key] = accepted
        return accepted

    def _run_with_care(
        self, tensors: Sequence[torch.Tensor], sizes: list[int], adapt: dict[int, tuple[int, ...]]
    ) -> list[Any]:
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self._run_with_care(tensors, sizes, adapt)
        if self._written and writes_overlap(tensors, list(map(bytes_spanned, tensors)), self._written):
            raise ValueError("The program writes to a tensor that shares memory with another.")
        given = list(tensors)
        for position in self._written if self._addresses_storage else ():
            if given[position].storage_offset():  # It was traced at offset 0.
                given[position] = given[position].detach().clone()
        for position in self._complex:
            given[position] = given[position].resolve_conj()
        for position, strides in adapt.items():
            tensor = given[position].detach()
            given[position] = conform(tensor, tensor.shape, strides, tensor.dtype, tensor.device)
        results = self._run([*sizes, *given])
        for position in self._written:
            if given[position].data_ptr() != tensors[position].data_ptr():
                tensors[position].detach().copy_(given[position])
            torch.autograd.graph.increment_version(tensors[position])
        return results
