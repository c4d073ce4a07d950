"""`mode="max-autotune"` in C++: times each layer's tactics on this CPU, the heaviest layer first, until time is up."""

import functools
import itertools
import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from . import progress
from .compiler import compile_graph
from .graph.editor import Editor
from .graph.frozen import Frozen
from .graph.history import History
from .graph.layers import LAYERS, Layer, Tactic, layer_of, set_tactic, tactic_of
from .graph.passes.winograd import SIDES
from .graph.pipeline import Pass
from .graph.tracing import laid_out_like
from .graph.values import memory_order, value_of
from .options import Options
from .runtime.arena import lasting_tensors
from .targets import Target, cpu_name
from .toolchain import current_isa
from .toolchain.choices import choose
from .torch_compat import hint_of, outside_compilation
from .weights.packing import packer

logger = logging.getLogger("torchkiln.autotune")

_ROUNDS, _ROUND_SECONDS = 9, 0.003
_MARGIN = 1.03  # What a rival must gain, so that noise changes nothing.
_LIBRARY_MARGIN = 1.15  # A call to ATen also cuts the native call in two.
_UNTUNED = "untuned"  # Among the choices of the pass.
_BEYOND_CACHES, _MAX_COPIES = 64 << 20, 64


def autotuner(options: Options, target: Target) -> Pass:
    def autotune(editor: Editor) -> None:
        with outside_compilation(), progress.hidden():
            editor.choices += [_UNTUNED] * _Tuner(editor, options, target).run()

    return autotune


def is_finished(history: History) -> bool:
    return not any(each is _UNTUNED for record in history.passes for each in record.choices)


class _OutOfTime(Exception):
    pass


class _Tuner:
    def __init__(self, editor: Editor, options: Options, target: Target) -> None:
        self.options, self.target, self.frozen = options, target, Frozen(editor.graph)
        self.deadline = time.monotonic() + options.tuning_seconds
        layers = [layer for node in editor.graph.nodes if node not in self.frozen and (layer := layer_of(node))]
        layers = [layer for layer in layers if not layer.ends]  # What experts cost depends on the data.
        self.weight_bytes = sum(layer.dtype.itemsize * layer.filters * layer.depth for layer in layers)
        self.alike: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            self.alike[self.describe(layer)].append(layer)

    def describe(self, layer: Layer) -> str:
        x, weight = ([*map(hint_of, value_of(each).shape)] for each in (layer.x, layer.weight))
        window = f", {layer.stride} {layer.padding} {layer.dilation} {layer.groups}" * layer.is_convolution
        state = (
            "frozen" if layer.weight in self.frozen else f"strides {[*map(hint_of, value_of(layer.weight).stride())]}"
        )
        return f"{x} by {weight}{window}, {layer.dtype}, {state}, {tactic_of(layer.node).routine}"

    def run(self) -> int:
        """Returns how many kinds of layers it had no time for."""
        from rich.console import Console
        from rich.progress import track

        work = {name: sum(x.pixels * x.filters * x.depth for x in layers) for name, layers in self.alike.items()}
        heaviest_first, untuned = sorted(work, key=work.__getitem__, reverse=True), 0
        console = Console(stderr=True)  # No thread redraws the bar, since that would disturb the timing.
        for name in track(heaviest_first, "Auto-tuning layers", auto_refresh=False, console=console, disable=not work):
            try:
                self.tune(name)
            except _OutOfTime:
                untuned += 1
        if untuned:
            logger.warning("Auto-tuning ran out of time for %d of %d layers. Another run goes on.", untuned, len(work))
        return untuned

    def tune(self, name: str) -> None:
        """One choice after another: the algorithm, the microkernel, and the division between threads."""
        layer, threads = self.alike[name][0], torch.get_num_threads()
        is_cold = self.weight_bytes > _BEYOND_CACHES // 2
        problem = f"{cpu_name()}, {current_isa().name}, {threads} threads: {name}{', from memory' * is_cold}"
        best, prepare = tactic_of(layer.node), functools.cache(functools.partial(self.prepare, layer))
        for rivals in self.algorithms, _tiles, _splits:
            tactics = list(dict.fromkeys([best, *rivals(layer, best)]))
            race = functools.cache(functools.partial(self.race, tactics, prepare))
            best = choose(problem, {str(each): each for each in tactics}, lambda each, race=race: race()[each])  # type: ignore[misc]
            for each in self.alike[name]:
                set_tactic(each.node, best)

    def algorithms(self, layer: Layer, best: Tactic) -> Iterator[Tactic]:
        yield from (Tactic("plain"), Tactic("library"))
        if "pack_weights" not in self.options.disable and (layer.is_convolution or layer.weight in self.frozen):
            may_transform = (
                layer.suits_winograd and layer.weight in self.frozen and "winograd" not in self.options.disable
            )
            yield from (Tactic("packed", side) for side in (SIDES if may_transform else [0]))

    def race(self, tactics: Sequence[Tactic], prepare: Callable[[Tactic], Callable[[], object]]) -> dict[Tactic, float]:
        """In turns, since speed drifts. Each time is a median ratio to the first, which has a head start."""
        if time.monotonic() >= self.deadline:
            raise _OutOfTime
        steps = list(map(prepare, tactics))
        rounds = [[_seconds_a_call(step) for step in steps] for _ in range(_ROUNDS)]
        margins = [1, *(_LIBRARY_MARGIN if each.routine == "library" else _MARGIN for each in tactics[1:])]
        first = statistics.median(times[0] for times in rounds)
        ratios = zip(*([each / times[0] for each in times] for times in rounds))
        return {tactic: first * statistics.median(each) * m for tactic, each, m in zip(tactics, ratios, margins)}

    def prepare(self, layer: Layer, tactic: Tactic) -> Callable[[], object]:
        """The layer alone, in the layout that surrounds it, with weights as far from the caches as they really are."""
        traced, weight = _sample(layer.x), _sample(layer.weight)
        is_last = layer.is_convolution and tactic_of(layer.node).routine == "packed"
        x = traced.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else traced
        orders = list(traced.dim_order()), list(x.dim_order())

        def alone(x: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
            """ATen gets eager's layout, whatever surrounds it, and cannot fuse the activation."""
            y = layer.applied(laid_out_like(x, orders[0]) if tactic.routine == "library" else x, weight, None).relu()
            return [laid_out_like(y, orders[1]) if is_last else y]

        module = make_fx(alone, tracing_mode="fake")(x, weight)
        for node in filter(lambda node: node.target in LAYERS, module.graph.nodes):
            set_tactic(node, tactic)
        options = Options(frozenset({"sum_product", "stream_rows"}), freeze=layer.weight in self.frozen)
        compilation = compile_graph(module, options, "inference", [1], later=[packer(self.target, {})])
        prologue = compilation.prologue
        made = list(prologue.compute([weight], prologue.results).values()) if prologue else [weight]
        read = max(made, key=torch.numel)  # Any other holds its scales.
        count = min(math.ceil(min(self.weight_bytes, _BEYOND_CACHES) / read.nbytes), _MAX_COPIES)
        copies = itertools.cycle([copy.copy_(read) for copy in lasting_tensors([read] * count)])
        given = [x, weight] if prologue else [x]
        return lambda: compilation.run([*given, *(next(copies) if each is read else each for each in made)])


def _tiles(layer: Layer, best: Tactic) -> Iterator[Tactic]:
    if best.routine == "packed" and not layer.is_depthwise and current_isa().name in ("avx512", "neon"):
        yield from (replace(best, vectors=vectors) for vectors in (3, 2))


def _splits(layer: Layer, best: Tactic) -> Iterator[Tactic]:
    threads = torch.get_num_threads()
    if best.routine == "packed" and not layer.is_depthwise and threads > 1:
        yield from (replace(best, row_parts=parts) for parts in range(1, threads + 1) if threads % parts == 0)


def _sample(node: Node) -> Any:
    """Of the node's traced shape and order of dimensions. It leaves the global generator alone."""
    value = value_of(node)
    order = memory_order(value)
    empty = torch.empty_permuted([*map(hint_of, value.shape)], order, dtype=value.dtype, device=value.device)
    return empty.uniform_(-1, 1, generator=torch.Generator())


def _seconds_a_call(step: Callable[[], object]) -> float:
    step()
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _ROUND_SECONDS or not calls:
        step()
        calls += 1
    return seconds / calls
