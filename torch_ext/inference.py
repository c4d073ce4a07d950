"""The passes that follow the usual ones in a graph with no backward pass."""

from collections.abc import Mapping

from torch import Tensor

from .autotuning import autotuner
from .graph.passes.cse import cse
from .graph.passes.eliminate_noops import eliminate_noops
from .graph.pipeline import FOR_INFERENCE, Pass
from .options import Options
from .quantization.passes import Quantizer
from .quantization.regions import form_regions


def inference_passes(options: Options, weights: Mapping[int, Tensor], on_gpu: bool = False) -> list[Pass]:
    """`weights` are the real tensors, by their positions among the graph's inputs."""
    quantizing: list[Pass] = []
    if options.quantize is not None:  # The next two let tied weights share their bytes, and layers their input's.
        quantizing = [Quantizer(options.quantize, weights, on_gpu), eliminate_noops, cse]
    if on_gpu:
        return quantizing
    *choosing, packing = FOR_INFERENCE
    quantizing += [form_regions, cse] if quantizing else []
    tuning = [autotuner(options)] if options.mode == "max-autotune" else []
    return [*choosing, *quantizing, *tuning, packing, cse]  # A weight that several layers use is packed once.
