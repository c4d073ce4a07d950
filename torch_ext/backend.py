"""`torch.compile(model, backend="kiln")`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from .compiler import Compilation, compile_graph, find_toolchain
from .cpp import libraries
from .graph.decompositions import DECOMPOSITIONS
from .launch.runner import Runner
from .options import Options, parse_options
from .partition import partition
from .torch_compat import GraphCompiler, capture, weight_positions


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    return compile_module(module, inputs, parse_options(options, mode))


def compile_module(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    observe: Callable[[Compilation], None] = lambda compilation: None,
) -> Callable[..., Any]:
    """Compiles a Dynamo graph. `observe` sees each ATen graph's compilation: a backward one when it is first run."""
    if toolchain := find_toolchain():  # Nearly every model needs these, and capture leaves the other cores idle.
        for name in ("matmul", libraries.RUNNER):
            libraries.start_routine(toolchain, name)
    else:  # In ATen, our own operators are slower than those that they stand for.
        options = dataclasses.replace(options, disable=options.disable | {"shrink_saved"})

    def compiler(role: str) -> GraphCompiler:
        def compile_role(graph: GraphModule) -> Runner:
            compilation = compile_graph(graph, options, role, () if role == "backward" else weight_positions())
            observe(compilation)
            return compilation.run

        return compile_role

    split = functools.partial(partition, disabled=options.disable)
    compilers = compiler("inference"), compiler("forward"), compiler("backward")
    return capture(module, inputs, *compilers, split, DECOMPOSITIONS if toolchain else {})
