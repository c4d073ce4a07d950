"""Compiles a model into the programs of an engine."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ...aot.bundling import Standalone
from ...cpp import libraries
from ...devices import Devices
from ...linking import replaying
from ...options import Options
from ...probes.precision import summarize_weights
from ...runtime.sizes import evaluate_size
from ...storage import Contents
from ...targets import Target
from ...toolchain import current_toolchain, missing_compiler_message
from ...torch_compat import uncompiled
from ...weights.summary import warning_about
from ..description import Description
from ..programs import Programs
from . import models
from .attention import Unservable
from .checking import require_separate_sequences
from .tracing import Traced, trace_encoder, trace_step

logger = logging.getLogger("torchkiln.engine")
MAX_ROWS, _MIN_ROWS = 256, 16
_tracing = threading.Lock()  # Torch's tracers have global state.


def build(model: Any, options: Options, cache_dtype: torch.dtype | None) -> Programs:
    model = uncompiled(model)
    if not (callable(getattr(model, "can_generate", None)) and model.can_generate()):
        raise TypeError(f"Engine takes a transformers model that can generate, not a {type(model).__name__}.")
    if options.check:
        raise ValueError("Engine does not take check=True, since a step cannot be run twice.")
    if cache_dtype not in (None, torch.float16, torch.float32):
        raise ValueError(f"cache_dtype is torch.float16 or torch.float32, not {cache_dtype!r}.")
    is_exact = model.dtype.itemsize >= 4 and options.quantize is None
    cache_dtype = cache_dtype or (torch.float32 if is_exact else torch.float16)
    with refusing(type(model)):
        models.require_servable(type(model), model.config)
        with (
            _tracing,
            _rare_collections(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
        ):
            programs = _compile(model, dataclasses.replace(options, freeze=True), cache_dtype)
        require_separate_sequences(programs)
    return programs


@contextlib.contextmanager
def refusing(kind: type) -> Iterator[None]:
    try:
        yield
    except Unservable as reason:
        raise ValueError(f"Engine cannot serve {kind.__name__}: {reason}.") from reason.__cause__


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Compiling makes millions of objects and little garbage, and each full collection walks all of transformers."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _compile(model: Any, options: Options, cache_dtype: torch.dtype) -> Programs:
    target, toolchain = Devices(options).target(model.device), current_toolchain()
    if not isinstance(target, Target):
        raise RuntimeError(
            f"Engine cannot compile for {model.device}: {target}. {missing_compiler_message() * (not toolchain)}"
        )
    if toolchain and target.language == "cpp":  # They build while the model is traced.
        for name in libraries.RUNNER, "paged_attention", "sampling":
            libraries.start_routine(toolchain, name)
    logger.info("Tracing %s", type(model).__name__)
    description, graphs = _trace(model, cache_dtype)
    logger.info("Compiling, and packing the weights")
    compiled = {name: Standalone(each.module, each.weights, options, target) for name, each in graphs.items()}
    own = {each.untyped_storage().data_ptr() for graph in graphs.values() for each in graph.weights}
    for weights in (each.weights for each in compiled.values()):  # The model stays its owner's to change.
        weights |= {name: each.clone() for name, each in weights.items() if each.untyped_storage().data_ptr() in own}
    if toolchain and target.language == "cpp":
        warning = warning_about([x for each in compiled.values() for x in summarize_weights(each.compilation)])
        contents = Contents({"description": dataclasses.asdict(description), "warning": warning}, {})
        for name, each in compiled.items():
            contents.add_section(name, each.contents(toolchain))
        return Programs.from_contents(contents)
    devices = Devices(options)
    devices.target(model.device)
    # The cache is the last input. It counts as a weight, so that a CUDA graph never writes to a copy of it.
    runners = {
        name: replaying(each.runner(), each.compilation.capturing, [len(each.plan.inputs) - 1], devices)
        for name, each in compiled.items()
    }
    return Programs(description, runners["step"], runners.get("encoder"), model.device)


def _trace(model: Any, cache_dtype: torch.dtype) -> tuple[Description, dict[str, Traced]]:
    fields, graphs, width = models.token_rules(model), {}, None
    audio_shape, copied = models.audio_shape_of(model), models.traceable_copy(model)
    try:
        if model.config.is_encoder_decoder:
            graphs["encoder"], (_, length, width) = trace_encoder(copied, cache_dtype, audio_shape)
            most = length if audio_shape else _longest(graphs["encoder"], models.source_limit_of(model))
            fields |= {"max_source": most, "audio_shape": audio_shape}
        step = graphs["step"] = trace_step(copied, cache_dtype, width)
    except Unservable:
        raise
    except Exception as error:  # The model's code may raise anything. It stays in the chain.
        raise Unservable(
            f"tracing it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error
    if not step.run.own_elements:
        raise Unservable("its attention does not go through transformers' AttentionInterface")
    context = models.context_of(model)
    if (rows := _longest(step, MAX_ROWS)) < min(_MIN_ROWS, context):
        raise Unservable(f"its code takes another path for {rows + 1} tokens ({', '.join(step.conditions)})")
    vocabulary = step.module.graph.output_node().args[0][-1].meta["val"].shape[1]  # type: ignore[index,union-attr]
    fields |= {"page_elements": max(step.run.own_elements, step.run.source_elements), "max_rows": rows}
    return Description(type(model).__name__, vocabulary, context, cache_dtype=str(cache_dtype), **fields), graphs


def _longest(traced: Traced, limit: int) -> int:
    """The number of tokens up to which all that tracing assumed holds."""

    def holds(length: int) -> bool:
        return all(evaluate_size(condition, {traced.length: length}) for condition in traced.conditions)

    return max(itertools.takewhile(holds, range(2, limit + 1)), default=1)
