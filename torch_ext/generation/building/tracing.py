"""Traces a model's own code into the graph of a step, and into that of its encoder.

A step takes the new tokens of all sequences as one row. Only attention and positions tell the sequences apart.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers.modeling_outputs import BaseModelOutput

from ...fakes import capture_quickly, fake_mode_with_symbols
from ...graph import sampling  # noqa: F401  It defines its operator.
from ...graph.decompositions import DECOMPOSITIONS
from ...graph.paging import PAGE
from ...library import kiln
from ...lowering.lower import MAY_BE_ONE
from ...torch_compat import (
    as_if_compiling,
    capture_fakes,
    guard_texts,
    is_plain_tensor,
    real_inputs,
)
from ...weights.quantization.census import name_inputs
from .attention import CURRENT, Pass, Unservable
from .positions import count_from

# The sizes that the compiler plans for. A step of a few tokens is the usual one.
_ROWS, _SAMPLED, _TABLE, _PAGES, _PAGE_ELEMENTS, _SOURCE = 7, 5, 1009, 1013, PAGE * 1019, 61
_STAND_IN_LENGTH = 3  # Of the side of an encoder-decoder model whose results a graph drops.


@dataclass(frozen=True)
class Traced:
    """The graph takes its sizes, its own inputs, the table, the cache, and then the weights."""

    module: GraphModule
    weights: list[Tensor]
    run: Pass
    conditions: list[str]  # What tracing assumed, in Python.
    length: str  # Their name for the number of tokens.


class _Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def _decode(model: Any, ids: Tensor, positions: Tensor, encoded: Tensor | None) -> Tensor:
    prefix, given = "" if encoded is None else "decoder_", dict[str, Any](use_cache=False, return_dict=True)
    # With no mask, transformers would take a jump in the positions for the start of a packed sequence.
    given |= {f"{prefix}input_ids": ids[None], f"{prefix}attention_mask": torch.ones_like(ids)[None]}
    if encoded is not None:
        given["encoder_outputs"] = BaseModelOutput(encoded)
    if f"{prefix}position_ids" in inspect.signature(model.forward).parameters:
        given[f"{prefix}position_ids"] = positions[None]
    logits: Tensor = model(**given).logits[0]
    return logits


def trace_step(model: Any, cache_dtype: torch.dtype, source_width: int | None) -> Traced:
    """From ids, positions and the rows to sample, to what the sampler gives and those rows' logits.

    The sampler reads its requests on the host, so on a GPU it is left out.
    """

    def step(run: Pass, ids: Tensor, positions: Tensor, rows: Tensor) -> list[Tensor]:
        encoded = None
        if source_width:
            encoded = torch.zeros(1, _STAND_IN_LENGTH, source_width, dtype=model.dtype, device=ids.device)
        run.rows, run.source_length = ids.shape[0], _STAND_IN_LENGTH if source_width else None
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: args[0].index_select(-2, rows)):
            logits = _decode(model, ids, positions, encoded).float()
        if str(logits.shape[0]) != str(rows.shape[0]):
            raise Unservable("its logits do not come from its output embeddings")
        return [kiln.sample_tokens(logits, run.table), logits] if logits.is_cpu else [logits]

    def inputs(tokens: Any, sampled: Any) -> list[Tensor]:
        return [torch.empty(size, dtype=torch.int64, device=model.device) for size in (tokens, tokens, sampled)]

    traced = _trace(model, step, inputs, [_ROWS, _SAMPLED], cache_dtype)
    inputs_of_graph = traced.module.graph.find_nodes(op="placeholder")
    _, positions, *_ = (each for each in inputs_of_graph if torch.is_tensor(each.meta["val"]))
    count_from(positions)
    return traced


def trace_encoder(model: Any, cache_dtype: torch.dtype, audio_shape: Sequence[int] | None) -> tuple[Traced, Any]:
    """It stores the keys and values of every cross-attention. Also gives the shape of the encoder's result."""
    shapes = []

    def encode(run: Pass, source: Tensor) -> list[Tensor]:
        run.in_encoder = True
        encoded = model.get_encoder()(source[None].to(model.dtype) if audio_shape else source[None])[0]
        shapes.append(encoded.shape)
        run.in_encoder, run.stores_source, run.rows, run.source_length = False, True, 2, encoded.shape[1]
        ids = torch.zeros(run.rows, dtype=torch.int64, device=source.device)
        _decode(model, ids, ids, encoded)
        return run.stores

    def inputs(*length: Any) -> list[Tensor]:
        return [
            torch.empty(audio_shape or length, dtype=torch.float32 if audio_shape else torch.int64, device=model.device)
        ]

    return _trace(model, encode, inputs, [] if audio_shape else [_SOURCE], cache_dtype), shapes[-1]


def _trace(
    model: Any,
    body: Callable[..., list[Tensor]],
    make_inputs: Callable[..., list[Tensor]],
    hints: Sequence[int],
    cache_dtype: torch.dtype,
) -> Traced:
    holder, runs = _Holder(model), []
    weights = dict(itertools.chain(holder.named_parameters(), holder.named_buffers()))
    # Only tracing finds out how large a page is, so that is a symbol too.
    mode, sizes = fake_mode_with_symbols(*hints, _TABLE, _PAGES, _PAGE_ELEMENTS)
    with mode:
        table = torch.empty(sizes[-3], dtype=torch.int32, device=model.device)
        given = [*make_inputs(*sizes[:-3]), table, torch.empty(sizes[-2:], dtype=cache_dtype, device=model.device)]
    count = len(sizes) + len(given)

    def function(*values: Any) -> Any:
        *inputs, table, cache = values[len(sizes) : count]
        runs.append(run := Pass(cache, table, None))
        token = CURRENT.set(run)
        try:
            return torch.func.functional_call(holder, dict(zip(weights, values[count:])), (body, run, *inputs))
        finally:
            CURRENT.reset(token)

    real = [each.detach() for each in weights.values()]
    fakes, names = [*sizes, *given, *map(mode.from_tensor, real)], [name.removeprefix("model.") for name in weights]
    symbols = list(map(str, sizes))
    with as_if_compiling():
        module = capture_quickly(function, fakes, DECOMPOSITIONS) if all(map(is_plain_tensor, real)) else None
        module = module or capture_fakes(function, fakes, DECOMPOSITIONS)
    name_inputs(module, [*[""] * count, *names])
    real = real_inputs(module, [*[None] * count, *real])[count:]
    if list(map(str, sizes)) != symbols:
        raise Unservable("its code works for one number of tokens only")
    module.meta[MAY_BE_ONE] = set(symbols)
    return Traced(module, real, runs[-1], guard_texts(sizes[:1]), symbols[0])
