"""Refuses a formula over sparse matrices that still needs a dense one which cannot fit."""

from collections.abc import Sequence

from torch.fx import GraphModule

from ..graph.nodes import calls_any, is_view, source_line
from ..graph.values import is_plain, value_of
from ..ir.program import Call
from ..sparsity.operators import kiln, require_room
from ..torch_compat import hint_of
from .ir import Kernel

_SPARSE = kiln.densify.default, kiln.sample.default, kiln.sampled_product.default, kiln.sparse_product.default


def check_room(module: GraphModule, steps: Sequence[Kernel | Call]) -> None:
    """At the traced sizes. What is fused into a reduction takes no room, however large it is."""
    if not calls_any(module.graph, *_SPARSE):
        return
    stored = {step.origin.node for step in steps if isinstance(step, Call)}
    stored |= {buffer.origin.node for step in steps if isinstance(step, Kernel) for buffer in step.writes}
    for node in module.graph.nodes:
        if node.name in stored and is_plain(node) and not is_view(node) and value_of(node).is_cpu:
            shape, blamed = list(map(hint_of, value_of(node).shape)), node
            # A dense copy is the fault of the operator that reads it.
            while (is_view(blamed) or blamed.target is kiln.densify.default) and (
                readers := [user for user in blamed.users if user.op != "output"]
            ):
                blamed = readers[0]
            place = f" (at {line})" if (line := source_line(blamed)) else ""
            require_room(shape, value_of(node).dtype, f"{blamed.target}{place}")
