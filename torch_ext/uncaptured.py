"""Names the weights that `quantize` never saw, since their layers ran in eager.

A backend hears only of the graphs that Dynamo captures. So a call in which Dynamo traces is watched to its end, and
the model's weights are then compared with those that its graphs have read.
"""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from .capture.eager import NoteBreak
from .torch_compat import before_tracing_a_frame, compiled_calls, is_plain_tensor, is_whole_call, uncompiled
from .weights.summary import WeightSummary, warning_about

_REASON = "no compiled graph reads it: its layer runs in eager, or this call has no use for it"
# Of all calls, since a library may run the encoder in one and the rest of the model in another.
_captured = WeakIdKeyDictionary()


class _Watch:
    """One call of `function`, from now to `finish`."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.models = _models_of(function, arguments)
        self.eager_frames = 0  # Each that Dynamo tries counts, until it turns out to be one graph.
        self._token = _watch.set(self)

    def finish(self, warns: bool = True) -> list[WeightSummary]:
        """The matrices that no graph has read."""
        _watch.reset(self._token)
        named = (each for model in self.models for each in model.named_parameters()) if self.eager_frames else ()
        weights = [
            WeightSummary.of(name, weight, _REASON, should_be_quantized=weight not in _captured)
            for weight, name in {weight: name for name, weight in named}.items()
            if is_plain_tensor(weight) and weight.is_floating_point() and weight.ndim > 1
        ]
        if warns and (warning := warning_about(weights)):
            warnings.warn(warning, RuntimeWarning, 2)
        return [each for each in weights if each.should_be_quantized]


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextlib.contextmanager
def watching(function: Callable[..., Any], arguments: Sequence[Any], found: list[WeightSummary]) -> Iterator[None]:
    """For a call under another backend's name. It adds to `found` the matrices that no graph has read."""
    watch_quantized_calls()
    watch = _Watch(function, arguments)
    try:
        yield
    except BaseException:
        watch.finish(warns=False)
        raise
    found += watch.finish()


@functools.cache
def watch_quantized_calls() -> None:
    before_tracing_a_frame(_note_frame)


def _note_frame() -> None:
    if watch := _watch.get() or _watch_this_call():
        watch.eager_frames += 1


def _watch_this_call() -> _Watch | None:
    call = next((each for each in compiled_calls() if each.backend == "kiln" and each.options.get("quantize")), None)
    if call is None:
        return None
    watch, handled = _Watch(call.function, call.arguments), sys.exception()
    call.at_end.append(lambda: watch.finish(warns=sys.exception() is handled))  # A call that fails stops short.
    return watch


def noting_weights(module: GraphModule, compile_graph: Callable[[NoteBreak], Callable[..., Any]]) -> Callable[..., Any]:
    """Equal layers share a graph, so its weights are known only as it runs."""
    is_eager = False

    def note_break(reason: str, line: str | None) -> None:
        nonlocal is_eager
        is_eager = True
        if watch := _watch.get():
            watch.eager_frames += 1

    def run(*inputs: Any) -> Any:
        results = compiled(*inputs)
        if _watch.get() and not is_eager:
            _captured.update((each, True) for each in inputs if isinstance(each, nn.Parameter))
        return results

    compiled = compile_graph(note_break)
    if (watch := _watch.get()) and is_whole_call(module):
        watch.eager_frames -= 1
    return run


def _models_of(function: Callable[..., Any], arguments: Sequence[Any]) -> list[nn.Module]:
    """The module that is called or whose method is, and those that a function takes or names."""
    function = inspect.unwrap(uncompiled(function), stop=inspect.ismethod)
    found = [getattr(function, "__self__", function), *arguments]
    with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable that it names is still unset.
        variables = inspect.getclosurevars(function)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
    return [each for each in found if isinstance(each, nn.Module)]
