"""Names the weights that `quantize` never saw, since their layers ran in eager.

A backend hears only of the graphs that Dynamo captures. So a call that traces, or brings new weights to a graph, is
watched to its end. The model's weights are then compared with those that graphs have read.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from .capture.eager import NoteBreak
from .torch_compat import (
    CompiledCall,
    before_tracing_a_frame,
    compiled_calls,
    ends_in_graph_break,
    is_called_by_outermost_frame,
    is_plain_tensor,
    is_weight,
)
from .weights.summary import WeightSummary, warning_about

_REASON = "no compiled graph reads it: its layer runs in eager, or this call has no use for it"
# These outlast a call, since a library may run its encoder in one and the rest of the model in another.
_is_only_looked_up = WeakIdKeyDictionary()  # It holds each weight that a graph has read.
_named = WeakIdKeyDictionary()  # For each use of `torch.compile`, the ids of the weights that it has warned of.


class _Listing(NamedTuple):
    found: list[WeightSummary]
    forces_quantize: bool


class _Watch:
    """The rest of one compiled call."""

    def __init__(self, call: CompiledCall) -> None:
        self.models, self.compiler = _models_of(call.function, call.arguments), call.compiler
        self.graphs_are_whole: list[bool] = []  # For each graph that has run: whether it left nothing to eager.
        self._handled, self._token = sys.exception(), _watch.set(self)
        call.at_end.append(self._finish)

    def _finish(self) -> None:
        _watch.reset(self._token)
        has_failed = sys.exception() is not self._handled
        if has_failed or (self.graphs_are_whole and all(self.graphs_are_whole)):
            return
        named, weights = _named.setdefault(self.compiler, set()), dict[int, WeightSummary]()
        for name, weight, layer in (each for model in self.models for each in _matrices_of(model)):
            is_missed = weight not in _is_only_looked_up or (
                _is_only_looked_up[weight] and isinstance(layer, nn.Linear)
            )
            if id(weight) not in named and (is_missed or id(weight) not in weights):
                weights[id(weight)] = WeightSummary.of(name, weight, _REASON, should_be_quantized=is_missed)
        missed = {key: each for key, each in weights.items() if each.should_be_quantized}
        named.update(missed)
        if listing := _listing.get():
            listing.found.extend(missed.values())
        if warning := warning_about([*weights.values()]):
            warnings.warn(warning, RuntimeWarning, 3)


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)
_listing: ContextVar[_Listing | None] = ContextVar("listing", default=None)


@functools.cache
def watch_quantized_calls() -> None:
    before_tracing_a_frame(_start_watch)


@contextlib.contextmanager
def listing_uncaptured(found: list[WeightSummary], forces_quantize: bool) -> Iterator[None]:
    """Adds to `found` what calls in the block leave out. With `forces_quantize`, their own options do not matter."""
    watch_quantized_calls()
    token = _listing.set(_Listing(found, forces_quantize))
    try:
        yield
    finally:
        _listing.reset(token)


def _start_watch() -> None:
    is_forced = (listing := _listing.get()) and listing.forces_quantize
    calls = (
        each for each in compiled_calls() if each.backend == "kiln" and (is_forced or each.options.get("quantize"))
    )
    if not _watch.get() and (outermost := next(calls, None)):
        _Watch(outermost)


def noting_weights(
    module: GraphModule, inputs: Sequence[Any], compile_graph: Callable[[NoteBreak], Callable[..., Any]]
) -> Callable[..., Any]:
    """Equal layers and models share a graph, so its weights are known only as it runs."""
    only_looks_up = {
        position: all(user.target is F.embedding for user in node.users)
        for position, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs))
        if is_weight(node, value) and value.ndim > 1
    }
    last = max(only_looks_up, default=None)  # One weight stands for all, so that a call pays for one lookup.
    seen = weakref.WeakValueDictionary[int, Tensor]()
    has_break, eager_reasons = ends_in_graph_break(module), set[str]()
    compiled = compile_graph(lambda reason, line: eager_reasons.add(reason))

    def run(*values: Any) -> Any:
        results = compiled(*values)
        if last is not None and id(values[last]) not in seen:
            seen[id(values[last])] = values[last]
            _start_watch()
            for position, is_lookup in () if eager_reasons else only_looks_up.items():
                _is_only_looked_up[values[position]] = is_lookup and _is_only_looked_up.get(values[position], True)
        if watch := _watch.get():
            watch.graphs_are_whole.append(not (has_break or eager_reasons) and is_called_by_outermost_frame())
        return results

    return run


def _matrices_of(model: nn.Module) -> Iterator[tuple[str, Tensor, nn.Module]]:
    """Each with its name and its layer. One that is tied comes once for each layer."""
    for path, layer in model.named_modules():
        for name, weight in itertools.chain(layer.named_parameters(path, False), layer.named_buffers(path, False)):
            if is_plain_tensor(weight) and weight.is_floating_point() and weight.ndim > 1:
                yield name, weight, layer


def _models_of(function: Callable[..., Any], arguments: Sequence[Any]) -> list[nn.Module]:
    """The module that is called, and those that a function takes or names, or that a method's object is or holds."""
    function = inspect.unwrap(function, stop=inspect.ismethod)
    if isinstance(function, functools.partial):
        return _models_of(function.func, [*function.args, *function.keywords.values(), *arguments])
    owner = getattr(function, "__self__", function)
    found = [owner, *getattr(owner, "__dict__", {}).values(), *arguments]
    with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable that it names is still unset.
        variables = inspect.getclosurevars(function)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
    return [each for each in found if isinstance(each, nn.Module)]
