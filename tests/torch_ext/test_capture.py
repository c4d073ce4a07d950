"""Where tracing alone would silently depart from eager, the result is eager's or the call raises."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config as aot_config
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torchkiln.torch_ext import export, load

from .harness import Compiled, assert_close, check, trainable
from .tensors import INF, finite

ADDRESSES = []


@torch.library.custom_op("capture_test::raise_by_one", mutates_args=("part",))
def raise_by_one(part: torch.Tensor) -> None:
    ADDRESSES.append(part.data_ptr())
    part.add_(1)


@torch.library.custom_op("capture_test::raise_and_copy", mutates_args=("part", "copy"))
def raise_and_copy(part: torch.Tensor, source: torch.Tensor, copy: torch.Tensor) -> None:
    part.add_(1)
    copy.copy_(source)


def calls_on_views(function, *choices, **settings):
    """Calls one compiled function on each choice of views in turn. Returns whether each call ran in eager."""
    compiled, in_eager = Compiled(function, **settings), []
    for views in choices:
        mine, theirs = torch.arange(64.0), torch.arange(64.0)
        compiled.breaks.clear()
        torch.testing.assert_close(compiled(*views(mine)), function(*views(theirs)))
        torch.testing.assert_close(mine, theirs)
        in_eager.append(bool(compiled.breaks))
    return in_eager


def at(offset):
    return lambda memory: [memory[offset : offset + 12].view(3, 4)]


def pair(first, second):
    return lambda memory: [memory[first : first + 16].view(4, 4), memory[second : second + 16].view(4, 4)]


def separate(memory):
    return [each.clone() for each in pair(0, 20)(memory)]


class TestWhereInputsLie:
    @pytest.mark.parametrize("dynamic", [False, True])
    @pytest.mark.parametrize("first", [separate, pair(0, 20), pair(0, 4)], ids=["separate", "apart", "overlapping"])
    def test_only_a_call_whose_inputs_overlap_runs_in_eager(self, first, dynamic):
        def function(written, read):
            written.copy_(read @ read)
            return read + 1, read[1:]

        def through_numpy(memory):
            return [torch.from_numpy(each.numpy()) for each in pair(3, 0)(memory)]

        later = pair(5, 5), pair(16, 0), pair(15, 0), separate, through_numpy
        assert calls_on_views(function, first, *later, dynamic=dynamic)[1:] == [True, False, True, False, True]

    def test_interleaved_views_stay_compiled(self):
        def columns(first, second):
            return lambda memory: [memory.view(8, 8)[:, first : first + 2], memory.view(8, 8)[:, second : second + 2]]

        in_eager = calls_on_views(lambda a, b: a.mul_(2) + b, columns(0, 2), columns(6, 1), columns(0, 1))
        assert in_eager == [False, False, True]

    def test_a_dynamic_size_that_tracing_pins(self):
        Compiled(lambda x, w: F.layer_norm(x @ w, (4,)), dynamic=True).check(trainable(3, 4), trainable(4, 4))

    def test_logical_operators_are_no_writes(self):
        def function(x):
            mask = x % 3 == 0
            return mask[0].expand(3, 4) & mask, mask[1:] | mask[:-1]

        assert calls_on_views(function, at(0)) == [False]

    def test_overlapping_inputs_keep_their_gradients(self):
        def function(a, b):
            return (a.mul_(2) + b).sum()

        def gradient(call, second):
            leaf = torch.arange(64.0, requires_grad=True)
            call(*pair(0, second)(leaf * 3)).backward()
            return leaf.grad

        compiled = Compiled(function)
        for second in 4, 20, 8:
            assert torch.equal(gradient(compiled, second), gradient(function, second))

    @pytest.mark.parametrize("dynamic", [False, True])
    @pytest.mark.parametrize("offsets", [(0, 8), (5, 0, 8)])
    def test_a_custom_operator_writes_its_view_at_any_offset(self, offsets, dynamic):
        def function(x):
            x[2].mul_(2)
            for part in x[0], x[1:], x[:, 1:3], x:
                raise_by_one(part)
            return x + 0

        assert not any(calls_on_views(function, *map(at, offsets), dynamic=dynamic))

    def test_a_custom_operator_writes_in_place_unless_the_old_value_is_needed(self, tmp_path):
        def twice(x):
            before = x * 2
            raise_by_one(x[1])
            between = x + before
            raise_by_one(x[:, 2:])
            raise_by_one(after := x.clone())
            return between, after

        def keeps_old_values(x):
            raise_by_one(y := (old := x.exp()).clone())
            raise_by_one(x)
            return old * y, x.clone()

        for function in twice, keeps_old_values:
            assert calls_on_views(function, at(0), at(8)) == [False, False]
        export(twice, (finite(3, 4),), tmp_path / "program.kiln")
        for call in Compiled(twice), load(tmp_path / "program.kiln"):
            x, ADDRESSES[:] = torch.zeros(3, 4), []
            call(x)
            assert ADDRESSES[:2] == [x[1].data_ptr(), x[:, 2:].data_ptr()] and x.sum() == 10

    def test_a_custom_operator_sees_its_own_write_through_another_argument(self):
        def function(x):
            raise_and_copy(x[0], x[0], seen := torch.zeros(4))
            return seen

        assert calls_on_views(function, at(0)) == [True]

    @pytest.mark.parametrize("offsets", [(0, 8), (8, 0, 3)])
    def test_operators_that_address_storage(self, offsets):
        calls_on_views(lambda x: x.fill_diagonal_(7) + 0, *map(at, offsets))
        calls_on_views(lambda x: x.as_strided((2,), (3,), 1) * 2, *map(at, offsets))
        calls_on_views(lambda x: x.as_strided((2,), (3,)).add_(1) * 2, *map(at, offsets))

    def test_a_loaded_program_checks_addresses_and_offsets(self, tmp_path):
        def function(x, y):
            return x.fill_diagonal_(7) + y

        export(function, (finite(4, 4), finite(4, 4)), tmp_path / "program.kiln")
        program, mine, theirs = load(tmp_path / "program.kiln"), torch.arange(64.0), torch.arange(64.0)
        assert torch.equal(program(*pair(20, 0)(mine)), function(*pair(20, 0)(theirs)))
        assert torch.equal(mine, theirs)
        memory = np.zeros(20, np.float32)
        with pytest.raises(ValueError, match="shares memory"):
            program(*(torch.from_numpy(each).view(4, 4) for each in (memory[:16], memory[4:])))


def gradient_and_result(function, budget):
    x, buffer = torch.ones(8, 64, requires_grad=True), torch.full((64,), 2.0)
    with aot_config.patch(activation_memory_budget=budget):
        result = function(x, buffer)
        result.sum().backward()
    return x.grad, result.detach(), buffer


class TestTheBackwardPass:
    @pytest.mark.parametrize("budget", [0.0, 0.2])
    def test_it_sees_the_draws_of_the_forward_pass(self, budget):
        def function(x, buffer):
            x = F.dropout(x * torch.rand_like(x), 0.5) @ torch.eye(64)
            x = checkpoint(lambda t: F.dropout(t, 0.5), x * torch.randint_like(x, 1, 4), use_reentrant=False)
            return -F.rrelu(-x, training=True)

        gradient, result, _ = gradient_and_result(Compiled(function), budget)
        assert result.any()
        assert_close(gradient, result)  # The function is linear and elementwise, and its input is all ones.

    @pytest.mark.parametrize("budget", [0.0, 1.0])
    def test_it_sees_a_buffer_as_it_was_before_the_graph_wrote_it(self, budget):
        def function(x, buffer):
            before = x * buffer.clone()[None] + x * (buffer[:1] + 1)
            return before + (x * buffer.add_(1)).sin()

        torch.testing.assert_close(*(gradient_and_result(each, budget) for each in (Compiled(function), function)))

    @pytest.mark.slow
    @pytest.mark.parametrize("dynamic", [False, True])
    def test_an_unused_output_sends_no_gradient(self, dynamic):
        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.first, self.second = nn.Linear(6, 8), nn.Linear(4, 3), nn.Linear(4, 3)

            def forward(self, x):
                left, right = self.body(x).relu().chunk(2, 1)  # With zeros, where the root's slope is infinite.
                return self.first(left), self.second(right.sqrt()).tanh(), (left * left).sum(1).sqrt()

        model, x = Heads(), finite(5, 6)
        twin, compiled = copy.deepcopy(model), Compiled(model, dynamic=dynamic)
        for used in [0], [0, 1, 2], [1], [0]:
            for module, call in (model, compiled), (twin, twin):
                module.zero_grad()
                results = call(x)
                sum(results[place].sum() for place in used).backward()
            torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)), equal_nan=True)
        assert [each.role for each in compiled.compilations] == ["forward", *["backward"] * 3]

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: (x * torch.zeros_like(x).masked_fill(x > 0, 3), x.sqrt()),
            lambda x: ((y := x * 2)[0], y[1], x.sqrt()),
            lambda x: (x * 2, (y := x.sqrt())[0], y[1]),
            lambda x: (x * 2, torch.cond(x.sum() > 0, lambda t: t.sqrt(), lambda t: t.log(), (x,))),
        ],
        ids=["a factor that began as zeros", "used views", "unused views", "an unused branch"],
    )
    def test_the_used_output_sends_its_whole_gradient(self, function):
        x = torch.tensor([0.0, 1.0, 4.0], requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x)[0].sum(), x) for f in (Compiled(function), function)))

    @pytest.mark.parametrize("used", [0, 1, 2])
    def test_a_written_input_sends_a_gradient_only_if_it_is_used(self, used):
        def function(x, first, second):
            first.copy_(x[0].sqrt())
            second.copy_(x[1].sqrt())
            return x[2].sqrt()

        def gradient(call):
            x, caches = torch.eye(3)[used].requires_grad_(), [torch.zeros(()), torch.zeros(())]
            return torch.autograd.grad([*caches, call(x, *caches)][used], x)

        torch.testing.assert_close(gradient(Compiled(function)), gradient(function))

    def test_a_gradient_that_ignores_the_incoming_one_survives_an_unused_output(self):
        class Precomputed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x * 2)
                return x.square().sum()

            @staticmethod
            def backward(ctx, grad):
                return ctx.saved_tensors[0]

        x = torch.tensor([0.0, 1.0, 4.0], requires_grad=True)
        Compiled(lambda x: (Precomputed.apply(x), x.sqrt()))(x)[0].backward()
        assert x.grad.tolist() == [0, 2, 8]

    def test_a_region_without_autocast_keeps_its_precision(self):
        def function(x):
            with torch.autocast("cpu", enabled=False):
                return x @ x

        def gradient(call):
            x = finite(8, 8).requires_grad_()
            with torch.autocast("cpu"):
                result = call(x)
            return torch.autograd.grad(result.sum(), x)[0]

        assert_close(gradient(Compiled(function)), gradient(function))

    def test_what_is_left_to_aten_gets_no_casts_from_autocast(self):
        def function(a, w):
            with torch.autocast("cpu", enabled=False):
                return torch.cdist(a, a, compute_mode="use_mm_for_euclid_dist"), F.bilinear(a, a, w)

        with torch.no_grad(), torch.autocast("cpu"):
            Compiled(function).check(torch.eye(4) / 3, finite(2, 4, 4))

    def test_a_returned_view_of_an_input_takes_part_in_autograd(self):
        view, _ = Compiled(lambda x: (x[1:], x + 1))(torch.zeros(4))
        view += (weight := trainable(3))
        assert torch.autograd.grad(view.sum(), weight)[0].tolist() == [1] * 3

    def test_a_sparse_or_missing_gradient(self):
        class Silent(torch.autograd.Function):
            forward, backward = staticmethod(lambda ctx, x: x.sum()), staticmethod(lambda ctx, gradient: None)

        compiled, table = Compiled(lambda w: w * 2), trainable(3, 2)
        assert torch.autograd.grad(Silent.apply(compiled(table)), table, allow_unused=True) == (None,)
        F.embedding(torch.tensor([1]), compiled(table), sparse=True).sum().backward()
        assert table.grad.tolist() == [[0, 0], [2, 2], [0, 0]]

    def test_batched_gradients(self):
        def function(x):
            return (x.t() @ x).relu().flatten(), x.sqrt()

        def jacobians(call):
            y = call(x)[0]
            by_vmap = torch.func.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(torch.eye(9))
            return by_vmap, torch.autograd.grad(y, x, torch.eye(9), is_grads_batched=True)

        x = trainable(70, 3)
        torch.testing.assert_close(jacobians(Compiled(function)), jacobians(function))

    def test_a_second_derivative_raises(self):
        x = trainable(3)
        [gradient] = torch.autograd.grad(Compiled(lambda x: x.exp().sum())(x), x, create_graph=True)
        assert_close(gradient.detach(), x.detach().exp())
        with pytest.raises(RuntimeError, match="double backward"):
            gradient.sum().backward()

    def test_forward_mode_on_a_later_call(self):
        compiled, x = Compiled(lambda x: x.sin()), finite(5)
        compiled(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, torch.ones(5)))).tangent
        assert_close(tangent, x.cos())


REFUSED = {
    "a negative beta": lambda x, i: F.smooth_l1_loss(x, x * 2, beta=-0.5),
    "a negative delta": lambda x, i: F.huber_loss(x, x * 2, delta=-1.0),
    "gelu of integers": lambda x, i: F.gelu(i),
    "softmax of integers": lambda x, i: i.softmax(0),
    "interpolation of integers": lambda x, i: F.interpolate(i[None, None], scale_factor=2),
    "a wider weight": lambda x, i: F.layer_norm(x, (40,), x[0].double()),
    "wider statistics": lambda x, i: F.batch_norm(x, x[0].double(), x[1].double().abs()),
    "a wider factor": lambda x, i: x @ x.double(),
    "wider values": lambda x, i: x.index_put((i,), x.double()),
    "a refused no-op": lambda x, i: (x > 0).relu(),
    "a shifted write": lambda x, i: x[1:].add_(x[:-1]),
    "a shifted assignment": lambda x, i: x.__setitem__(slice(1, None), x[:-1]),
    "a write to an expanded tensor": lambda x, i: x[0].expand(3, 40).mul_(2),
    "an activation in place on one": lambda x, i: F.relu(x[0].expand(3, 40), inplace=True),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_raises(name):
    x, indices = finite(40, 40), torch.arange(40)
    with pytest.raises(RuntimeError):
        REFUSED[name](x, indices)
    with pytest.raises(RuntimeError):
        Compiled(REFUSED[name], fullgraph=False)(x, indices)


def test_the_refusal_is_eagers_own_in_training_and_export(tmp_path):
    function = REFUSED["a negative beta"]
    with pytest.raises(RuntimeError, match=r"^smooth_l1_loss does not support negative"):
        Compiled(function)(trainable(4, 4), None)
    with pytest.raises(RuntimeError, match="does not support negative"):
        export(function, (finite(4, 4), torch.arange(4)), tmp_path / "program.kiln")


class TestInterpolation:
    MODES = ("nearest", "nearest-exact", "bilinear", "bicubic")

    @pytest.mark.slow
    @pytest.mark.parametrize("dynamic", [False, True])
    def test_a_scale_that_keeps_or_doubles_a_side(self, dynamic):
        def function(x):
            cases = itertools.product(self.MODES[:: 1 + dynamic], (1.1, 2.1))
            return [F.interpolate(x, scale_factor=factor, mode=mode) for mode, factor in cases]

        Compiled(function, dynamic=dynamic).check(trainable(1, 2, 7, 9)).check(trainable(1, 2, 12, 23))

    def test_bytes_and_doubles(self):
        def function(image, doubles):
            blended = [F.interpolate(image, (11, 17), mode=mode) for mode in self.MODES]
            return blended, F.interpolate(doubles, (47, 122), mode="nearest-exact")

        image = torch.randint(256, (1, 3, 23, 9), dtype=torch.uint8)
        Compiled(function).check(image, finite(1, 4, 16, 3).double(), exact=True)

    @pytest.mark.slow
    def test_the_usual_cases_are_generated_and_keep_infinity(self):
        def function(x, last):
            sized = [F.interpolate(each, (9, 14), mode="bilinear", align_corners=True) for each in (x, last)]
            lines = F.interpolate(x[0], scale_factor=0.7, mode="linear")
            return sized, lines, [F.interpolate(x, scale_factor=2, mode=mode) for mode in self.MODES[:3]]

        last = finite(2, 3, 5, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
        check(function, trainable(2, 3, 5, 6), last)
        masks = torch.full((1, 1, 4, 4), -INF)
        resized = Compiled(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"))(masks)
        assert (resized[..., 1:, 1:] == -INF).all()

    def test_export(self, tmp_path):
        model, x = nn.Upsample(scale_factor=2.1), finite(1, 1, 7, 9)
        export(model, x, tmp_path / "program.kiln")
        assert torch.equal(load(tmp_path / "program.kiln")(x), model(x))
