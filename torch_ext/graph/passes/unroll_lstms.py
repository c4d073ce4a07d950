"""Rewrite an LSTM layer as one linear layer for all its inputs, and then its steps.

ATen packs the weights anew on each call. A short frozen layer is unrolled, so that its steps are packed or quantized.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...torch_compat import hint_of
from ..editor import Editor
from ..frozen import Frozen
from ..layers import PACKED_TYPES
from ..nodes import argument
from ..primitives import kiln, lstm
from ..tracing import Read, emit_traced
from ..values import value_of

aten = torch.ops.aten
_LSTM = 2  # Among oneDNN's modes.
_MAX_STEPS = 128  # Each takes time to compile.


class _Unrolled:
    def __init__(self, layer: Node, frozen: Frozen) -> None:
        self.layer = layer
        self.steps, self.is_reversed = value_of(argument(layer, "input")).shape[0], argument(layer, "reverse")
        is_short = isinstance(self.steps, int) and self.steps <= _MAX_STEPS
        self.recur = lstm if is_short and argument(layer, "weight1") in frozen else kiln.lstm
        self.whole: Node | None = None

    def states(self, read: Read) -> Tensor:
        operands: Any = self.layer.args[:7]
        x, from_input, from_hidden, *biases, hidden, cell = map(read, operands)
        inputs = x.flatten(0, 1) @ from_input.T
        inputs = inputs + (biases[0] + biases[1]) if argument(self.layer, "has_biases") else inputs
        hidden, cell = hidden.view(x.shape[1], -1), cell.view(x.shape[1], -1)
        return self.recur(inputs.view(*x.shape[:2], -1), from_hidden, hidden, cell, self.is_reversed)

    def part(self, editor: Editor, node: Node) -> Node | None:
        self.whole = self.whole or emit_traced(editor, self.states, at_any_size=True)
        if (whole := self.whole) is None:
            return None
        places: dict[object, Any] = {0: slice(-1), 1: 0 if self.is_reversed else -2, 2: -1}
        place = places[node.args[1]]
        return emit_traced(editor, lambda read: read(whole)[place].view(value_of(node).shape).clone(), at_any_size=True)


def _suits(layer: Node) -> bool:
    x = value_of(argument(layer, "input"))
    return (
        argument(layer, "mode") == _LSTM
        and not any(argument(layer, name) for name in ("batch_sizes", "batch_first"))
        and x.dtype in PACKED_TYPES
        and all(map(hint_of, x.shape))
        and all(user.target is operator.getitem and user.args[1] in (0, 1, 2) for user in layer.users)
    )


def unroll_lstms(editor: Editor) -> None:
    for layer in editor.graph.find_nodes(op="call_function", target=aten.mkldnn_rnn_layer.default):
        if _suits(layer):
            unrolled = _Unrolled(layer, Frozen(editor.graph))
            for result in sorted(layer.users):
                if not editor.attempt("unroll_lstm", result, unrolled.part):
                    break
