"""The graph passes in order, and the driver that verifies and records them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from torch.fx import GraphModule

from ..torch_compat import disable_current_modes, unset_fake_temporarily
from .editor import Editor
from .passes.cancel_slices import cancel_slices
from .passes.cse import cse
from .passes.dce import dce
from .passes.eliminate_noops import eliminate_noops
from .passes.fold_constants import fold_constants
from .passes.reduce_strength import reduce_strength
from .passes.scalarize import scalarize
from .passes.shrink_saved import shrink_saved
from .passes.simplify_algebra import simplify_algebra
from .passes.sink import sink
from .verify import Verifier

PASSES: list[Callable[[Editor], None]] = [
    eliminate_noops,  # No-ops would hide the patterns of every later pass.
    shrink_saved,  # Before later passes respell the backward of ReLU.
    simplify_algebra,  # Before folding, so that `arange(n) + 0` stays an arange and does not become a table.
    fold_constants,
    scalarize,  # Folding leaves rank-0 constants as fills.
    reduce_strength,  # Needs the divisors as scalars.
    simplify_algebra,  # Again, for the ones, zeros and masks that folding found.
    cancel_slices,  # Before sinking, which would take the slices away from their concatenations.
    sink,
    eliminate_noops,  # Again, for the transposes that sinking brought together.
    cse,  # Late, when equal values are spelled alike.
    dce,
]
PASS_NAMES: tuple[str, ...] = tuple(dict.fromkeys(run.__name__ for run in PASSES))


@dataclass(frozen=True)
class PassRecord:
    """What one run of a pass did. `rewrites` counts how often each of its rules fired."""

    name: str
    nodes_before: int
    nodes_after: int
    rewrites: Mapping[str, int]


def optimize(
    module: GraphModule, disabled: Collection[str] = (), changed_by: Callable[[str], None] = lambda name: None
) -> list[PassRecord]:
    """Run the passes on `module.graph` in place. Call `module.recompile()` before running the module itself."""
    records = []
    # Folding computes on real tensors, whatever mode the caller traces in.
    with unset_fake_temporarily(), disable_current_modes():
        verifier = Verifier(module)
        for run in PASSES:
            if run.__name__ in disabled:
                continue
            editor, nodes_before = Editor(module), len(module.graph.nodes)
            run(editor)
            if editor.rewrites:
                verifier.check(after=run.__name__)
                changed_by(run.__name__)
            records.append(PassRecord(run.__name__, nodes_before, len(module.graph.nodes), dict(editor.rewrites)))
    return records
