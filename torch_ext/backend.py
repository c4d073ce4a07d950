"""`torch.compile(model, backend="kiln")`. A graph that the plan cache holds imports none of the compiler's stages."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch.fx import GraphModule

from .caching.plans import PlanCache
from .head_start import building_likely_routines
from .linking import Built
from .options import parse_options
from .system import without_collection


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = parse_options(options, mode)
    # Tracing makes many objects and little garbage. What is made of real weights must not pile up, though.
    with nullcontext() if settings.quantize or settings.mode == "max-autotune" else without_collection():
        plans = PlanCache(module, inputs, settings)
        if (recalled := plans.recall_capture(functools.partial(_build_backward, plans))) is not None:
            return recalled
        with building_likely_routines(module, settings):
            from .driver import compile_dynamo_graph

            return compile_dynamo_graph(module, inputs, settings, plans=plans)


def _build_backward(plans: PlanCache, graph: GraphModule) -> Built:
    from .driver import GraphBuilder

    return GraphBuilder(plans.options, plans.places).build("backward", graph)
