"""From what a file holds to a function that runs it. Nothing here imports Dynamo or a stage of the compiler."""

from typing import Any

import torch

from ..runtime.plan import LaunchPlan
from ..runtime.runner import Runner, make_runner
from ..storage import Contents
from .native import load_native


def runner_in(contents: Contents) -> tuple[Runner, LaunchPlan]:
    """The weights are read where they lie."""
    (plan, native), weights = load_native(contents), _weights_in(contents)
    names = contents.manifest.get("bodies", ())
    bodies: dict[str, Any] = {name: runner_in(contents.section(f"bodies/{name}"))[0] for name in names}
    return make_runner(plan, weights | bodies, native, owned=weights), plan


def _weights_in(contents: Contents) -> dict[str, torch.Tensor]:
    weights = {}
    for name, (type_name, shape, strides) in contents.manifest["weights"].items():
        stored, dtype = contents.tensors[f"weights/{name}"], getattr(torch, type_name.removeprefix("torch."))
        memory = stored.view(-1).view(dtype) if stored.numel() else torch.empty(0, dtype=dtype)
        weights[name] = memory.as_strided(shape, strides)
    return weights
