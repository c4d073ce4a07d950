"""One operator of PyTorch's own database, in one dtype, against eager."""

import random
import traceback
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from benchmarks.operators import computing_operators

from ..harness import DEFAULTS, is_refusal_to_trace
from ..tensors import aliasing_of, duplicate, layout_of

# The database seeds each random operator in a wrapper that Dynamo cannot trace. Here whole calls are seeded instead.
database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)

OPERATORS = {op.full_name: op for op in database.op_db if not op.name.startswith("jiterator")}  # Those need CUDA.
MODES = {
    "float32": (torch.float32, False),
    "float32-backward": (torch.float32, True),
    "bfloat16": (torch.bfloat16, False),
    "int64": (torch.int64, False),
}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Their values are unspecified, or come from a random stream that may differ from eager's.
ANY_VALUES = (
    "empty",
    "new_empty",
    "nn.functional.dropout",
    "nn.functional.alpha_dropout",
    "nn.functional.feature_alpha",
)


def applies(name, mode, device="cpu"):
    op, (dtype, backward) = OPERATORS[name], MODES[mode]
    return dtype in op.supported_dtypes(device) and (not backward or dtype in op.supported_backward_dtypes(device))


def judge(name, mode, max_samples=None, device="cpu"):
    """{"verdict": "right", "wrong", "untraced" or "no samples", "samples", "generated", "aten", "why"}.

    An operator is untraced if torch raises before a graph reaches the backend. That is never a silent fault.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        case = Case(name, mode, device)
        samples = case.samples(max_samples)
        # One graph for many samples saves most of the time. Only a failure needs them apart.
        outcomes = [case.attempt(samples[i : i + 8]) for i in range(0, len(samples), 8)]
        verdict, why = "right" if samples else "no samples", None
        if together := [failure for failure, _ in outcomes if failure]:
            outcomes = [case.attempt([sample]) for sample in samples]
            failed = [(f"{each.summary()}\n", failure) for each, (failure, _) in zip(samples, outcomes) if failure]
            failed = failed or [("Only in one graph.\n", failure) for failure in together]
            label, failure = max(failed, key=lambda each: not is_refusal_to_trace(each[1]))
            verdict = "untraced" if is_refusal_to_trace(failure) else "wrong"
            why = label + "".join(traceback.format_exception(failure))
    left = sorted({operator for _, operators in outcomes for operator in operators})
    generated = verdict == "right" and not left
    return {"verdict": verdict, "samples": len(samples), "generated": generated, "aten": left, "why": why}


class Case:
    def __init__(self, name, mode, device):
        self.device = device
        self.name, self.op, (self.dtype, self.backward) = name, OPERATORS[name], MODES[mode]
        self.function = self.op.get_op()

    def samples(self, most):
        torch.manual_seed(0)
        samples = list(self.op.sample_inputs(self.device, self.dtype, requires_grad=self.backward))
        random.Random(0).shuffle(samples)
        runnable = (sample for sample in samples if self.runs_in_eager(sample))
        return [sample for sample, _ in zip(runnable, range(most or len(samples)))]

    def runs_in_eager(self, sample):
        try:
            self.observe(self.call_each, [sample])
        except Exception:
            return False
        return True

    def call_each(self, calls):
        return [self.function(*args, **kwargs) for args, kwargs in calls]

    def arguments(self, samples, widen=False):
        leaves, spec = tree_flatten([((sample.input, *sample.args), sample.kwargs) for sample in samples])
        copies = [fresh(leaf) for leaf in leaves]
        if widen:
            copies = [widened(x) if getattr(x, "dtype", None) == self.dtype else x for x in copies]
        return tree_unflatten(copies, spec)

    def observe(self, function, samples, widen=False):
        """The results, the inputs afterwards, and the gradients."""
        calls = self.arguments(samples, widen)
        torch.manual_seed(0)
        results = function(calls)
        inputs = [x for x in tree_leaves(calls) if isinstance(x, torch.Tensor)]
        if not self.backward:
            return tree_leaves(results), inputs, []
        outputs = tree_leaves([sample.output_process_fn_grad(result) for sample, result in zip(samples, results)])
        roots = [y for y in outputs if getattr(y, "requires_grad", False)]
        leaves = [x for x in inputs if x.requires_grad]
        generator = torch.Generator().manual_seed(0)
        total = sum((y.to_dense() * torch.randn(y.shape, generator=generator).to(y.device)).real.sum() for y in roots)
        return tree_leaves(results), inputs, torch.autograd.grad(total, leaves, materialize_grads=True) if roots else []

    def attempt(self, samples):
        """The exception, if it failed, and the computing that it left to ATen."""
        torch._dynamo.reset()
        compiled = torch.compile(self.call_each, backend="kiln", dynamic=False, options=DEFAULTS)
        try:
            self.compare(self.observe(compiled, samples), samples)
        except Exception as error:
            return error, {}
        if DEFAULTS or self.backward or self.dtype != torch.float32:
            return None, {}
        calls = self.arguments(samples)
        return None, computing_operators(lambda: compiled(calls))

    def is_random(self, samples):
        has_dropout = self.name == "nn.functional.multi_head_attention_forward" and any(s.args[9] for s in samples)
        return has_dropout or self.name.startswith(ANY_VALUES) or any(s.kwargs.get("dropout_p") for s in samples)

    def compare(self, observed, samples):
        (results, inputs, gradients), expected = observed, self.observe(self.call_each, samples)
        is_random = self.is_random(samples)
        pairs = zip([*results, *inputs, *gradients], tree_leaves(expected), strict=True)
        for position, (mine, theirs) in enumerate(pairs):
            if not isinstance(theirs, torch.Tensor):
                assert mine == theirs or (mine != mine and theirs != theirs), (mine, theirs)
                continue
            assert (mine.shape, mine.dtype, mine.layout) == (theirs.shape, theirs.dtype, theirs.layout)
            if position < len(results) and theirs.layout == torch.strided:
                assert layout_of(mine) == layout_of(theirs), f"strides {mine.stride()}, not {theirs.stride()}"
            try:
                if not is_random:
                    assert_near(mine, theirs, self.dtype)
            except AssertionError:
                if not self.dtype.is_floating_point:
                    raise
                # Where eager's own rounding shows, it is as good to agree with eager in more precision.
                assert_near(mine, tree_leaves(self.observe(self.call_each, samples, widen=True))[position], self.dtype)
        assert aliasing_of([*results, *inputs]) == aliasing_of([*expected[0], *expected[1]]), "aliasing differs"


def fresh(x):
    if not isinstance(x, torch.Tensor):
        return x
    is_plain = x.layout == torch.strided and not (x.is_conj() or x.is_neg())
    return duplicate(x) if is_plain else x.detach().clone().requires_grad_(x.requires_grad)


def widened(x):
    return x.detach().to(torch.float32 if x.dtype == torch.bfloat16 else torch.float64).requires_grad_(x.requires_grad)


def assert_near(mine, theirs, dtype):
    mine, theirs = mine.detach().to_dense(), theirs.detach().to_dense().to(mine.dtype)
    if mine.is_complex():
        mine, theirs = (torch.view_as_real(x.resolve_conj()) for x in (mine, theirs))
    tolerance = max(TOLERANCES.get(mine.dtype, 0), TOLERANCES.get(dtype, 0)) if mine.is_floating_point() else 0
    # Sums cancel, so errors are also allowed in proportion to a typical element.
    typical = theirs.double().nan_to_num(0, 0, 0).abs().mean().nan_to_num().item() if tolerance else 0
    torch.testing.assert_close(
        mine, theirs, rtol=tolerance, atol=tolerance * max(min(typical, 1e3), 0.5), equal_nan=True
    )
