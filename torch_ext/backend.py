"""`torch.compile(model, backend="kiln")`. A graph that the plan cache holds imports none of the compiler's stages."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch.fx import GraphModule

from .caching.plans import PlanCache
from .capture.eager import NoteBreak
from .head_start import building_likely_routines
from .linking import Built
from .options import Options, parse_options
from .system import without_collection
from .uncaptured import noting_weights


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = parse_options(options, mode)
    compile_graph = functools.partial(_compile, module, inputs, settings)
    if settings.quantize:
        return noting_weights(module, inputs, compile_graph)
    return compile_graph(lambda reason, line: None)


def _compile(module: GraphModule, inputs: Sequence[Any], options: Options, note_break: NoteBreak) -> Callable[..., Any]:
    # Tracing makes many objects and little garbage. What is made of real weights must not pile up, though.
    with nullcontext() if options.quantize or options.mode == "max-autotune" else without_collection():
        plans = PlanCache(module, inputs, options)
        if (recalled := plans.recall_capture(functools.partial(_build_backward, plans), note_break)) is not None:
            return recalled
        with building_likely_routines(module, options):
            from .driver import compile_dynamo_graph

            return compile_dynamo_graph(module, inputs, options, note_break=note_break, plans=plans)


def _build_backward(plans: PlanCache, graph: GraphModule) -> Built:
    from .driver import GraphBuilder

    return GraphBuilder(plans.options, plans.places).build("backward", graph)
