"""The graph passes in order, and the driver that verifies and records them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from ..torch_compat import disable_current_modes, unset_fake_temporarily
from .editor import Editor, Formula
from .passes.adopt_grouped_products import adopt_grouped_products
from .passes.assign_layouts import assign_layouts
from .passes.cancel_slices import cancel_slices
from .passes.cse import cse
from .passes.dce import dce
from .passes.eliminate_noops import eliminate_noops
from .passes.fold_constants import fold_constants
from .passes.fold_scales import fold_scales
from .passes.follow_columns import follow_columns
from .passes.fuse_decoding import fuse_decoding
from .passes.merge_siblings import merge_siblings
from .passes.pool_bags import pool_bags
from .passes.reduce_strength import reduce_strength
from .passes.restrict_to_entries import restrict_to_entries
from .passes.scalarize import scalarize
from .passes.shrink_saved import shrink_saved
from .passes.simplify_algebra import simplify_algebra
from .passes.sink import sink
from .passes.stream_rows import stream_rows
from .passes.sum_product import sum_product
from .passes.unroll_lstms import unroll_lstms
from .passes.untranspose import untranspose
from .passes.upload_scalars import upload_scalars
from .passes.winograd import winograd
from .verify import Verifier

Pass = Callable[[Editor], None]

PASSES: list[Pass] = [
    eliminate_noops,  # No-ops would hide the patterns of every later pass.
    adopt_grouped_products,
    shrink_saved,  # Before later passes rewrite the backward of ReLU.
    simplify_algebra,  # Before folding, so that `arange(n) + 0` stays an arange and does not become a table.
    fold_constants,
    scalarize,  # Folding leaves rank-0 constants as fills.
    reduce_strength,  # Needs the divisors as scalars.
    simplify_algebra,  # Again, for the ones, zeros and masks that folding found.
    upload_scalars,  # After `scalarize`, which leaves only those that change.
    cancel_slices,  # Before sinking, which would take the slices away from their concatenations.
    sink,
    eliminate_noops,  # Again, for the transposes that sinking brought together.
    cse,  # Late, when equal values are written alike.
    dce,
    # These weigh who else needs a value, so they follow `cse`.
    fuse_decoding,  # Before `sum_product`, which would take scales and zero points out of the sums, in float64.
    restrict_to_entries,  # First: a product that is needed only at some entries no longer counts as needed.
    sum_product,
    restrict_to_entries,  # Again, for the products that were found.
    follow_columns,
    stream_rows,
]
# Most graphs give the last five nothing to do, and are spared these.
AFTER_ALGEBRA: list[Pass] = [eliminate_noops, cse]
_ALGEBRA = {run.__name__ for run in (restrict_to_entries, sum_product, follow_columns, stream_rows)}
# For inference in C++. They choose each layer's tactic, which auto-tuning may overrule before weights are packed.
FOR_INFERENCE: list[Pass] = [
    pool_bags,
    unroll_lstms,
    untranspose,
    fold_scales,
    merge_siblings,
    assign_layouts,
    winograd,
]
PASS_NAMES: tuple[str, ...] = tuple(dict.fromkeys(run.__name__ for run in (*PASSES, *FOR_INFERENCE)))


@dataclass(frozen=True)
class PassRecord:
    """What one run of a pass did. `rewrites` counts how often each of its rules fired."""

    name: str
    nodes_before: int
    nodes_after: int
    rewrites: Mapping[str, int]
    formulas: Sequence[Formula] = ()
    choices: Sequence[Any] = ()


def optimize(
    module: GraphModule,
    disabled: Collection[str] = (),
    changed_by: Callable[[str], None] = lambda name: None,
    later: Sequence[Pass] = (),
) -> list[PassRecord]:
    """Run the passes on `module.graph` in place. Call `module.recompile()` before running the module itself."""
    records: list[PassRecord] = []

    def passes() -> Iterator[Pass]:
        yield from PASSES
        if any(record.rewrites and record.name in _ALGEBRA for record in records):
            yield from AFTER_ALGEBRA
        yield from later

    # Folding computes on real tensors, whatever mode the caller traces in.
    with unset_fake_temporarily(), disable_current_modes():
        verifier = Verifier(module)
        for run in passes():
            if run.__name__ in disabled:
                continue
            editor, nodes_before = Editor(module), len(module.graph.nodes)
            run(editor)
            if editor.rewrites:
                verifier.check(after=run.__name__)
                changed_by(run.__name__)
            sizes = nodes_before, len(module.graph.nodes)
            records.append(PassRecord(run.__name__, *sizes, dict(editor.rewrites), editor.formulas, editor.choices))
    return records
