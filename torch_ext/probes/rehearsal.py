"""What it takes to run a graph more than once without the caller being able to tell."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph

from ..graph.nodes import written_nodes
from ..torch_compat import is_plain_tensor


def written_inputs(graph: Graph) -> list[int]:
    written = written_nodes(graph.nodes)
    return [position for position, node in enumerate(graph.find_nodes(op="placeholder")) if node in written]


def can_rehearse(graph: Graph) -> bool:
    """Not if it prints, has other declared effects, or talks to processes that would not rehearse along."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    # The check after a factorization counts as an effect, but only raises.
    names = (str(node.target) for node in calls if torch.ops.aten._linalg_check_errors.default not in node.args[1:2])
    return not any("c10d" in name or name.startswith(("with_effects", "aten._print")) for name in names)


def map_memory(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """An elementwise change that keeps the strides and the offset, which later views may rely on."""
    if not is_plain_tensor(tensor):
        return change(tensor)
    memory = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    return change(memory).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def spare_inputs(inputs: Sequence[Any], written: Collection[int]) -> list[Any]:
    """The inputs, with copies in place of those that the graph writes."""
    return [map_memory(each, torch.clone) if position in written else each for position, each in enumerate(inputs)]


@contextlib.contextmanager
def rehearsing(inputs: Sequence[Any]) -> Iterator[None]:
    """Leaves the random generators as they were."""
    devices = {each.device for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda}
    with torch.random.fork_rng(devices=list(devices)), torch.no_grad():
        yield
