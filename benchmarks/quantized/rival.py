"""ONNX Runtime's own int8, as its manual advises: dynamic for transformers, and static for convolutional networks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..frozen.peers import Args, session_for


def quantized_file(source: Path, batches: Sequence[Args] | None) -> Path:
    """Static if there are batches to calibrate on."""
    import onnx
    from onnxruntime import quantization

    # Without this, an output layer that is tied to a table would stay in float32, and be transposed on each call.
    folded, target = source.with_suffix(".folded.onnx"), source.with_suffix(".int8.onnx")
    quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
    model = onnx.load(folded)
    del model.graph.value_info[:]  # The quantizer transposes weights, and then trips over their recorded shapes.
    if batches is None:
        quantization.quantize_dynamic(model, target, per_channel=True, weight_type=quantization.QuantType.QInt8)
        return target
    feeds = ({each.name: x.numpy() for each, x in zip(model.graph.input, batch)} for batch in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(model, target, Reader(), per_channel=True, **types)
    return target


def as_function(path: Path) -> Callable[..., Tensor]:
    session = session_for(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *args: torch.from_numpy(session.run(None, {name: x.numpy() for name, x in zip(names, args)})[0])
