"""`torch.compile(model, backend="kiln")`. A graph that the plan cache holds imports none of the compiler's stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from .caching.plans import PlanCache
from .linking import Built
from .options import parse_options


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    settings = parse_options(options, mode)
    plans = PlanCache(module, inputs, settings)

    def build_backward(graph: GraphModule) -> Built:
        from .driver import GraphBuilder

        return GraphBuilder(settings, plans.places).build("backward", graph)

    if (recalled := plans.recall_capture(build_backward)) is not None:
        return recalled
    from .driver import compile_dynamo_graph

    return compile_dynamo_graph(module, inputs, settings, plans=plans)
