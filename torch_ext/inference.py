"""The passes that follow the usual ones in a graph with no backward pass."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from .autotuning import autotuner
from .graph.passes.cse import cse
from .graph.passes.eliminate_noops import eliminate_noops
from .graph.pipeline import FOR_INFERENCE, Pass
from .options import Options
from .targets import Target
from .weights.importing import Importer
from .weights.packing import packer
from .weights.quantization.passes import Quantizer
from .weights.quantization.profiles import Profile
from .weights.quantization.regions import form_regions


def choosing_passes(weights: Mapping[int, Tensor], is_quantizing: bool = True) -> list[Pass]:
    """Those that leave the layers as quantizing and calibration see them."""
    return [Importer(weights, reports=not is_quantizing), *FOR_INFERENCE]


def options_for_bodies(options: Options) -> Options:
    """Calibration does not look inside control flow, so layers there are quantized without data."""
    return replace(options, quantize=options.quantize.quantize) if isinstance(options.quantize, Profile) else options


def inference_passes(
    options: Options, weights: Mapping[int, Tensor], target: Target, are_fixed: bool = False
) -> list[Pass]:
    """`weights` are the real tensors, by their positions among the graph's inputs. Fixed ones never change."""
    quantizing: list[Pass] = []
    if options.quantize is not None:  # The next two let tied weights share their bytes, and layers their input's.
        quantizing = [Quantizer(options.quantize, weights, target), eliminate_noops, cse]
    if not target.packs_weights:
        return quantizing
    quantizing += [form_regions, cse] if quantizing else []
    tuning = [autotuner(options, target)] if options.mode == "max-autotune" else []
    # After `cse`, a weight that several layers use is packed once.
    return [
        *choosing_passes(weights, options.quantize is not None),
        *quantizing,
        *tuning,
        packer(target, weights if are_fixed else {}),
        eliminate_noops,
        cse,
    ]
