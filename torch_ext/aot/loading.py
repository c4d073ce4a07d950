"""`load`: from the file to a program that is ready to call."""

import os

import torch

from ..graph import paging, primitives, resampling, sampling  # noqa: F401  They define operators that a plan may call.
from ..runtime.arena import lasting_tensors, span_of
from ..runtime.plan import PythonCall
from ..runtime.runner import make_runner
from ..storage import Contents, read_archive
from ..weights import operators  # noqa: F401
from . import FORMAT, VERSION
from .native import load_native
from .program import Program
from .signature import Signature


def load(path: str | os.PathLike[str]) -> Program:
    """Opens what `export` wrote. The file holds code that this process will run: load only what you trust."""
    contents, _ = read_archive(path, FORMAT, VERSION)
    plan, native = load_native(contents)
    weights = _copied(weights_in(contents))
    calls = (step.target for step in plan.steps if isinstance(step, PythonCall))
    calls_aten = not all(getattr(target, "is_view", False) for target in calls)
    run, graph = make_runner(plan, weights, native, owned=weights), contents.part("graph").decode()
    return Program(Signature.from_json(contents.manifest["signature"]), run, calls_aten, graph)


def weights_in(contents: Contents) -> dict[str, torch.Tensor]:
    """Views of what is stored."""
    weights = {}
    for name, (type_name, shape, strides) in contents.manifest["weights"].items():
        stored, dtype = contents.tensors[f"weights/{name}"], getattr(torch, type_name.removeprefix("torch."))
        memory = stored.view(-1).view(dtype) if stored.numel() else torch.empty(0, dtype=dtype)
        weights[name] = memory.as_strided(shape, strides)
    return weights


@torch.inference_mode(False)
def _copied(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    copies = dict(zip(weights, lasting_tensors(list(weights.values()))))
    for name, copy in copies.items():
        copy.as_strided([span_of(copy)], [1]).copy_(weights[name].as_strided([span_of(copy)], [1]))
    return copies
