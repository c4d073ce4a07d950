"""One operator of PyTorch's database on extreme and special values, forward and backward, against eager."""

import functools
import itertools
import math
import re
import warnings

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..harness import DEFAULTS
from .cases import Case, applies

MAGNITUDES = (math.inf, 0.0, 1e-42, 1e-30, 1e-8, 0.5, 1.0, 2.0, 3.0, 20.5, 89.0, 130.0, 1e4, 1e10, 1e25, 3e38)
FLOATS = torch.tensor([math.nan, *MAGNITUDES, *(-each for each in MAGNITUDES)])
INTEGERS = torch.tensor([0, 1, -1, 2, -3, 7, 31, 64, 127, -127, 130, -160, 1100, -1100, 2**31 - 1, 2**40, -(2**62)])
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3}
# By operator: the inputs on which docs/reference/contract.md leaves the result open, with the reason.
LEFT_OPEN = {
    r".*conv.*|.*linear.*": r"(NaN|.*infinity) in the others",  # Such a weight may or may not meet the padding.
    r".*grid_sample.*": r"(NaN|.*infinity|huge) in the others",  # A position that no integer holds.
    r".*(multi|multilabel)_margin_loss": "NaN",  # Eager's comparison drops it, and here it survives.
    r".*(layer|group)_norm": "huge",  # Once the squares overflow, eager gives the bias or NaN, by the size.
    r".*attention.*": r"NaN|.*infinity",  # Scores that are all NaN, or hidden from a query.
    r".*(soft_margin_loss|polygamma|zeta).*|prod": ".*",  # Eager's own intermediates overflow to NaN.
}


def sprinkled(value):
    def change(x, generator):
        chosen = torch.rand(x.shape, generator=generator) < 0.1
        return x.masked_fill(chosen.to(x.device), value)

    return change


CHANGES = {
    "NaN": sprinkled(math.nan),
    "infinity": sprinkled(math.inf),
    "minus infinity": sprinkled(-math.inf),
    "zero": sprinkled(0.0),
    "huge": lambda x, generator: x * 1e20,
    "tiny": lambda x, generator: x * 1e-25,
}


def judge(name, max_samples=2, device="cpu"):
    """As `cases.judge`. An elementwise operator gets every pair of special values, and another its changed samples."""
    with warnings.catch_warnings(action="ignore"):
        case = Case(name, "float32-backward" if applies(name, "float32-backward") else "float32", device)
        is_elementwise = isinstance(case.op, UnaryUfuncInfo | BinaryUfuncInfo)
        samples = _on_grids(case) if is_elementwise else _largest(case, max_samples)
        torch._dynamo.reset()
        compiled = torch.compile(case.call_each, backend="kiln", dynamic=False, options=DEFAULTS)
        variants = [("grid", samples)] if is_elementwise else _variants(samples)
        variants = [(label, each) for label, each in variants if each and all(map(case.runs_in_eager, each))]
        found = [line for each in variants for line in _differences(case, compiled, *each, is_elementwise)]
    verdict = "wrong" if found else "right" if variants else "no samples"
    return {"verdict": verdict, "samples": len(variants), "generated": False, "why": "\n".join(found)}


def _differences(case, compiled, label, samples, is_elementwise):
    """Where eager's own rounding or overflow shows, it is as good to agree with it in float64, or unvectorized."""
    forms = [samples, *(_converted(samples, change) for change in (_in_float64, _with_gaps))]
    references = [_values(case, case.call_each, form) for form in forms if all(map(case.runs_in_eager, form))]
    is_open = any(re.fullmatch(name, case.name) and re.match(inputs, label) for name, inputs in LEFT_OPEN.items())
    for position, actual in enumerate(_values(case, compiled, samples)):
        alike = [each[position] for each in references if len(each) == len(references[0])]
        alike = [each for each in alike if each.shape == actual.shape]
        wrong = ~functools.reduce(torch.logical_or, (_agrees(actual, each, is_elementwise) for each in alike))
        if is_open:
            wrong &= actual.isfinite() & alike[0].isfinite() & ("grid_sample" not in case.name)
        if wrong.any():
            places = wrong.flatten().nonzero()[:: -(-int(wrong.sum()) // 6), 0]
            got, wanted = (each.flatten()[places].tolist() for each in (actual, alike[0]))
            yield f"{label}, result {position} of {actual.dtype}, at {places.tolist()}: got {got}, not {wanted}"


def _agrees(actual, expected, is_elementwise):
    if not actual.is_floating_point():
        return actual == expected
    expected, tolerance = expected.to(actual.dtype).double(), TOLERANCES.get(actual.dtype, 1e-3)
    if is_elementwise:
        return actual.double().isclose(expected, tolerance, tolerance * 1e-3, equal_nan=True)
    typical = expected.nan_to_num(0, 0, 0).abs().mean().nan_to_num().item()  # Sums cancel.
    both_overflow = ~actual.isfinite() & ~expected.isfinite()  # To infinity or to NaN, by the order of a sum.
    return both_overflow | actual.double().isclose(expected, tolerance, max(tolerance * typical, 1e-37))


def _on_grids(case):
    count = 2 if isinstance(case.op, BinaryUfuncInfo) else 1
    kinds = [[FLOATS.to(dtype)] * count for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)]
    kinds += [[INTEGERS.to(dtype)] * count for dtype in (torch.int64, torch.int8)] + [[FLOATS, INTEGERS]] * (count - 1)
    if "polynomial" in case.name:  # Eager takes a step for each degree.
        kinds = [[FLOATS, INTEGERS[:10].float()]]
    if "bessel" in case.name:  # Far out, float32 keeps nothing of their phase.
        kinds = [[x[~(x.abs() > 1e4) | x.isinf()]] for [x] in kinds]
    samples = []
    for sample, values in itertools.product(case.samples(1), kinds):
        x, *rest = (each.flatten().to(case.device).clone() for each in _pairs(*values))
        for each in x, *rest:
            each.requires_grad_(case.backward and each.dtype == torch.float32)
        samples.append(SampleInput(x, args=(*rest, *sample.args[count - 1 :]), kwargs=sample.kwargs))
    casts_to_integers = case.name in ("byte", "char", "short", "int", "long")  # Left open where they do not fit.
    return [
        each
        for each in samples
        if case.runs_in_eager(each) and not (casts_to_integers and each.input.dtype.is_floating_point)
    ]


def _pairs(first, second=None):
    return [first] if second is None else [first.repeat_interleave(len(second)), second.repeat(len(first))]


def _largest(case, count):
    def size(sample):
        return min(sum(x.numel() for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x)), 64)

    return sorted((each for each in case.samples(12) if not case.is_random([each])), key=size, reverse=True)[:count]


def _variants(samples):
    generator = torch.Generator().manual_seed(0)
    for (label, change), only_first in itertools.product(CHANGES.items(), (True, False)):
        changed = [_changed(sample, change, only_first, generator) for sample in samples]
        yield f"{label} in {'the first operand' if only_first else 'the others'}", changed


def _changed(sample, change, only_first, generator):
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    for position, x in enumerate(leaves):
        is_dense_float = torch.is_tensor(x) and x.dtype == torch.float32 and x.layout == torch.strided
        if is_dense_float and (position == 0) == only_first:
            leaves[position] = torch.empty_like(x).copy_(change(x.detach(), generator)).requires_grad_(x.requires_grad)
    return _like(sample, *tree_unflatten(leaves, spec))


def _like(sample, x, args, kwargs):
    return SampleInput(x, args=args, kwargs=kwargs, output_process_fn_grad=sample.output_process_fn_grad)


def _converted(samples, change):
    def convert(x):
        is_dense_float = x.is_floating_point() and x.layout == torch.strided
        return change(x.detach()).requires_grad_(x.requires_grad) if is_dense_float else x

    return [
        _like(each, *tree_map_only(torch.Tensor, convert, (each.input, each.args, each.kwargs))) for each in samples
    ]


def _in_float64(x):
    return x.double()


def _with_gaps(x):
    return torch.stack([x, x], -1)[..., 0]


def _values(case, function, samples):
    results, _, gradients = case.observe(function, samples)
    tensors = (torch.as_tensor(x).detach().to_dense() for x in (*results, *gradients) if x is not None)
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
