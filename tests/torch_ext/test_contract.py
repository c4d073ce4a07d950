"""Each promise of docs/reference/contract.md, in its order."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from torchkiln.torch_ext.lowering.registry import Table
from torchkiln.torch_ext.lowering.table import LOWERINGS

from .harness import Compiled, check, trainable
from .tensors import INF, NAN, assert_same, finite, floats

HALVES = [torch.float16, torch.bfloat16]
SPECIAL = torch.tensor([0.0, -0.0, 1.0, -2.5, INF, -INF, NAN, 3e38, -3e38, 1e-45, -1e-39])


def pairs(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def limits(dtype):
    info = torch.iinfo(dtype)
    return torch.tensor([info.min, info.min + 1, info.max, 1, 2, 7, 100, *[-1, -2, -7] * dtype.is_signed], dtype=dtype)


class TestFloats:
    def test_nan_infinity_and_the_sign_of_zero_survive(self):
        def function(x, y):
            identities = x * 0, x * 0.0, x + 0, x + 0.0, x - 0.0, 0 - x, x - x, x / x, x * 1, torch.neg(-x), x == x
            tempting = -(x - y), (x + y) - y, x * y / y, ~(x < y), x + torch.zeros_like(x), x * torch.zeros(())
            return identities, tempting, (x * x).sqrt().isinf(), x.abs(), x.relu(), 1 / x, x * y + y

        check(function, *pairs(SPECIAL), exact=True)

    def test_nan_wins_in_extremes(self):
        x = finite(37, 37).fill_diagonal_(NAN)  # Once in each lane and in the tail.
        x[5], x[9, 30] = 1.0, NAN

        def function(x, y):
            reduced = [(x.amax(d), x.amin(d), *x.max(d), *x.min(d), x.argmax(d), x.argmin(d)) for d in (0, 1)]
            paired = torch.maximum(x, y), torch.minimum(y, x), x.clamp(-1, 1), y.clamp(min=x)
            return reduced, paired, x.max(), x.argmin(), F.max_pool2d(x[None], 3, 2, return_indices=True)

        check(function, x, finite(37), exact=True)

    def test_division_becomes_a_product_only_where_exact(self):
        divisors = (3, 0.1, 7.0, 4, 0.125, 2.0**127, 2.0**-127, 2.0**-149, 0.0, -0.0, INF)
        check(lambda x: [x / c for c in divisors], torch.cat([SPECIAL, finite(500)]), exact=True)

    def test_softmax_stays_finite_at_huge_scales(self):
        def function(x, q):
            attended = F.scaled_dot_product_attention(q * 1e15, q, q)
            return (
                (x * 1e30).softmax(1),
                (x * 1e30).softmax(0),
                (x * 1e4).log_softmax(1),
                x.mul(1e30).logsumexp(1),
                attended,
            )

        arguments = finite(9, 45), finite(1, 2, 9, 16)
        assert all(y.isfinite().all() for y in check(function, *arguments)(*arguments))

    @pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
    def test_long_reductions_are_as_accurate_as_eager(self, dtype):
        def function(x, far):
            columns, rows = x.view(-1, 4), far.view(4, -1)
            totals = x.mean(), (x / 64).sum(), columns.mean(0), (x / 64).cumsum(0)[-1], torch.linalg.vector_norm(x)
            return *totals, x.var(), far.var(), rows.std(1), rows.t().var(0), F.layer_norm(rows, rows.shape[1:])

        x = torch.rand(2**21, dtype=torch.float64) + 0.1
        x, far = x.to(dtype), (x + 0.02 / torch.finfo(dtype).eps).to(dtype)  # The spread is a few dozen roundings.
        for mine, eager, true in zip(Compiled(function)(x, far), function(x, far), function(x.double(), far.double())):
            error, allowed = ((y - true).abs().max() for y in (mine, eager))
            assert error <= 2 * allowed + 2 * torch.finfo(dtype).eps * true.abs().max()

    def test_spare_lanes_never_leak(self):
        """The memory beside each row holds NaN or zero, and a spare zero would turn into something else."""

        def function(padded, divisors):
            results = []
            for n in (5, 19, 67):
                x, d = padded[n % 3, :n], divisors[n % 3, :n]
                results += [
                    x.exp().sum(),
                    (1 / x).amax(),
                    x.prod(),
                    (-x).max(),
                    x.argmin(),
                    (x > 0).all(),
                    x.softmax(0),
                ]
                results += [x.log().var(), (100 // d).sum()]
            return results

        padded, divisors = torch.full((3, 128), NAN), torch.zeros(3, 128, dtype=torch.int32)
        for n in (5, 19, 67):
            padded[n % 3, :n], divisors[n % 3, :n] = torch.rand(n) + 0.5, 7
        check(function, padded, divisors)


class TestIntegersAndTypes:
    @pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
    def test_integers_wrap_at_each_step_and_divide_by_torchs_rules(self, dtype):
        def function(x, y, divisor):
            wrapped = (x + y) // 2, (x * y).double(), x + 1 > x, (x * 2) // 2, -x >> 1, x.abs().long(), (x - y).sum()
            return wrapped, x // divisor, x % divisor, x // 7, x % 7, x**3, x << 7

        x, y = pairs(limits(dtype))
        check(function, x, y, y.where(y != 0, 3), exact=True)

    def test_the_lowest_integer_over_minus_one_does_not_trap(self):
        def function(x, y):
            return [(x // d, x.div(d, rounding_mode="trunc"), x % d, x.fmod(d)) for d in (y, y[0], -1)]

        for dtype in (torch.int32, torch.int64):  # Eager itself traps on some of these.
            lowest = torch.full((19,), torch.iinfo(dtype).min, dtype=dtype)
            for results in Compiled(function)(lowest, torch.full_like(lowest, -1)):
                torch.testing.assert_close(results, (lowest, lowest, lowest * 0, lowest * 0))

    def test_remainders_follow_torchs_signs(self):
        def function(*arguments):
            return [(x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x % -3, x // -4) for x, y in arguments]

        whole = torch.tensor([-7, -6, -1, 1, 2, 3, 7])
        Compiled(lambda a, b, x, y: function((a, b), (x, y))).check(*pairs(whole), *pairs(whole / 2), exact=True)

    def test_indices_are_right_past_two_to_the_31(self):
        def function(table, rows, flags):
            corner = table[:, -40:]
            tail = torch.arange(table.numel())[-3:] + rows
            return corner + 1, corner.sum(0), table[rows, -1], table.view(-1)[5 :: 2**29] * 2, tail, flags.sum()

        table = torch.empty(5, 2**29 + 64, dtype=torch.uint8)  # Only the pages that are touched take memory.
        table[:, -40:], table.view(-1)[5 :: 2**29] = torch.arange(200).view(5, 40), torch.arange(6)
        rows, flags = torch.tensor([4, 0, 3], dtype=torch.int32), torch.ones(2**16, dtype=torch.bool)
        compiled = Compiled(function)
        *results, tail, count = compiled(table, rows, flags.expand(2**15 + 1, -1))
        corner = table[:, -40:]
        torch.testing.assert_close(results, [corner + 1, corner.sum(0), table[rows, -1], torch.arange(6).byte() * 2])
        assert tail.tolist() == [table.numel() + 1, table.numel() - 2, table.numel() + 2]
        assert count == 2**31 + 2**16
        assert not compiled.fallbacks

    def test_casts_round(self):
        def function(x, wide, whole):
            narrowed = [x.to(dtype).float() - x for dtype in (*HALVES, torch.int32, torch.bool)]
            return narrowed, wide.float().double(), whole.float().long(), whole.to(torch.int8).long(), x.half() == x

        whole = torch.arange(70) * 7 + 2**24
        check(function, finite(70) * 300, finite(70).double() / 3, whole, exact=True)

    def test_scalars_are_promoted_as_in_eager(self):
        def function(flags, small, whole, half, x, double):
            mixed = flags + 1, flags * 1.0, flags + True, small + 100, small * 2.5, whole / 2, whole + 0.0, whole * True
            compared = whole == 2.0**24, whole > 16777216.5, half == 0.1, x == 0.1, small > 1000, small == 356
            ranked = x * double, half * double, half / double, small + whole[1], whole * double, x[0] * double
            return mixed, compared, ranked, half * 1e5, half * 0.1, half / 1e5, half + 0.1, x + (2**24 + 1)

        x = torch.tensor([0.1, -0.003, 0.25, 7.0] * 9)
        arguments = x > 0, (x * 1000).int().to(torch.int8), torch.arange(36) + 2**24, x.half(), x
        Compiled(function).check(*arguments, torch.tensor(1e5 + 0.1, dtype=torch.float64), exact=True)


class TestMemory:
    def test_outputs_have_eagers_dtype_strides_and_aliasing(self):
        def function(x, images):
            y = x.t() * 2
            views = x[1:, ::2], x.t(), y, y[2], y.t().view(-1), x[:1].expand(4, -1), x.reshape(-1), x.t().reshape(-1)
            return views, images.relu(), images.half(), images.sum(0), torch.cat([images, images], 1), x[:, ::2] + 1

        check(function, finite(5, 7), finite(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))

    def test_the_tracers_strides_win(self):
        x, y = finite(5, 7), finite(7, 5).t()
        with torch._subclasses.FakeTensorMode() as mode, torch._dispatch.python.enable_python_dispatcher():
            traced = torch.copysign(mode.from_tensor(x), mode.from_tensor(y))
        result = Compiled(lambda x, y: torch.copysign(x, y))(x, y)
        assert result.stride() == traced.stride() and torch.equal(result, torch.copysign(x, y))

    def test_no_ops_and_duplicates_return_tensors_of_their_own(self):
        def function(x, whole):
            no_ops = x * 1, x / 1, x.clone(), x - 0.0, whole + 0, torch.cat([x]), F.pad(x, (0, 0)), x.repeat(1, 1)
            constants = torch.ones(3), torch.ones(3), torch.arange(3) * 2, torch.tensor([1, 2])
            return *no_ops, *constants, x.double().float(), torch.neg(-x), x + 2, x + 2, (x + 2).t(), x.flip(0).flip(0)

        arguments = floats(5, 7), torch.arange(9)
        compiled = check(function, *arguments, exact=True)
        for result in compiled(*arguments):
            result.zero_()
        compiled.check(*arguments, exact=True)

    def test_writes_to_inputs_happen_and_spoil_no_read(self, two_threads):
        def function(square, shifted, a, b, centred):
            before = square * 2
            square.copy_(square.t().clone())
            shifted[1:] = shifted[:-1] + 1
            kept = a.clone()
            a.copy_(b)
            b.copy_(kept)
            centred.sub_(centred.amax(0))
            return before, kept, square + 1, shifted.flip(0)

        check(function, finite(300, 300), finite(100_001), finite(70), finite(71)[1:], finite(300, 301), exact=True)

    def test_a_write_shows_through_other_views_and_to_autograd(self):
        def function(left, right):
            left.mul_(2)
            return right + 1

        mine, theirs = finite(40), finite(40)
        assert_same(Compiled(function)(mine[:30], mine[10:]), function(theirs[:30], theirs[10:]))
        assert_same(mine, theirs)
        loss = (trainable(40) * mine).sum()
        with torch.no_grad():
            Compiled(lambda x: x.add_(1))(mine)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_later_call_leaves_earlier_outputs_alone(self):
        def function(x):
            product = x @ x
            return (product @ x).softmax(0), product[1:], x.sum(0).expand(3, -1)

        compiled, x = Compiled(function), finite(20, 20)
        first = compiled(x)
        kept = [y.clone() for y in first]
        compiled(x + 1)
        torch.testing.assert_close(first, kept, rtol=0, atol=0)


class TestMergingAndOrder:
    def test_equal_looking_literals_stay_apart(self):
        def function(x, whole):
            fills = [1 / torch.full_like(x, zero) for zero in (0.0, -0.0)]
            return (
                fills,
                x * 0.0,
                x * -0.0,
                x + 0.0,
                x + -0.0,
                whole + 1,
                whole + 1.0,
                (whole > 3) + True,
                (whole > 3) + 1,
            )

        check(function, SPECIAL, torch.arange(9), exact=True)

    def test_random_draws_stay_apart_and_follow_the_seed(self):
        compiled = Compiled(lambda x: [F.dropout(x, 0.5), F.dropout(x, 0.5), torch.rand_like(x), torch.rand_like(x)])

        def draws(seed):
            torch.manual_seed(seed)
            return compiled(torch.ones(999)) + compiled(torch.ones(999))

        first, other, again = draws(1), draws(2), draws(1)
        assert not any(torch.equal(a, b) for a, b in itertools.combinations(first + other, 2))
        assert all(map(torch.equal, first, again))

    def test_ties_go_to_the_first_in_logical_order(self, two_threads):
        def function(x, long):
            forms = x.t(), x.flip(0), long, long.view(3, -1).t()
            return [(y.argmax(), y.argmin(0), y.max(-1).indices) for y in forms], F.max_pool2d(
                x.t()[None], 3, return_indices=True
            )

        check(function, torch.randint(3, (35, 21)).float(), torch.randint(3, (90_000,)).float(), exact=True)


REFUSED = {
    "gather": (lambda x, i: x.gather(0, i[:, None]), 50),
    "index": (lambda x, i: x[i].sum(), -51),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "scatter": (lambda x, i: x.index_add(0, i, x[:1].expand(len(i), -1)), 2**40),
    "loss": (lambda x, i: F.cross_entropy(x[:1, :1].expand(len(i), 50), i), 50),
    "division": (lambda x, i: (7 // i)[:3], 0),
    "remainder": (lambda x, i: (7 % i).sum(), 0),
}


class TestErrors:
    @pytest.mark.parametrize("name", REFUSED)
    def test_what_eager_refuses_raises_from_any_thread(self, name, two_threads):
        function, bad = REFUSED[name]
        x, indices = finite(50, 3).round(), torch.randint(1, 50, (200_003,))
        compiled = check(function, x, indices)
        for position in (0, 150_000, -1):
            spoiled = indices.clone()
            spoiled[position] = bad
            with pytest.raises((IndexError, RuntimeError)) as refusal:
                function(x, spoiled)
            with pytest.raises(refusal.type, match=r"test_contract\.py"):
                compiled(x, spoiled)
        compiled.check(x, indices)

    @pytest.mark.parametrize("size", [9, 200_003])
    def test_no_input_gets_the_result_of_a_refused_operator(self, size, two_threads):
        def function(table, indices, divisors, looked_up, cache, quotients):
            looked_up.copy_(table[indices])
            cache.index_copy_(0, indices[-2:], table[:2])
            quotients.floor_divide_(divisors)

        steps = torch.arange(size)
        arguments = finite(50), steps % 49, steps + 1, finite(size), finite(50) + 1, steps * 9
        compiled = check(function, *arguments)
        for spoiled, bad, spared in (1, 50, slice(3, 5)), (2, 0, slice(5, 6)):
            copies = [x.clone() for x in arguments]
            copies[spoiled][-1] = bad
            with pytest.raises(RuntimeError):
                compiled(*copies)
            assert all(map(torch.equal, copies[spared], arguments[spared]))

    def test_empty_and_rank_0_tensors_work(self):
        def function(empty, one, x):
            nothing = (
                empty + one,
                empty.softmax(1),
                empty.amax(1),
                empty.cumsum(0),
                x[empty[:, 0].long()],
                empty @ x.t(),
            )
            identities = (
                empty.sum(0),
                empty.prod(),
                empty.mean(),
                (empty > 0).all(),
                empty.t() @ empty,
                torch.cat([empty, x]),
            )
            single = (
                one.sum(0),
                one.softmax(0),
                one.argmax(),
                one.cumsum(0),
                one.flip(0),
                x * one,
                one[None].expand(3) + 1,
            )
            return nothing, identities, single, empty.add_(1), one.mul_(2)

        Compiled(function).check(torch.empty(0, 5), torch.tensor(1.5), finite(3, 5))


class TestFallbacks:
    def test_a_fallback_is_explained(self):
        compiled = check(lambda x: torch.linalg.det(x + 1) * 2, finite(3, 3), fallbacks=["_linalg_det"])
        [fallback] = compiled.report.fallbacks
        assert fallback.reason and fallback.reason in str(compiled.report)

    @pytest.mark.parametrize("fault", [KeyError, NotImplementedError, RuntimeError])
    @pytest.mark.parametrize(
        "function", [lambda x: x.exp(), lambda x: torch.logaddexp(x, x * 2)], ids=["lowered", "expanded"]
    )
    def test_a_fault_of_ours_is_not_hidden(self, function, fault, monkeypatch):
        def broken(x):
            raise fault("a broken lowering")

        table = Table()
        table(torch.ops.aten.exp.default, torch.ops.prims.exp.default)(broken)
        for operator in table:
            monkeypatch.setitem(LOWERINGS, operator, table[operator])
        with pytest.raises(Exception, match="a broken lowering"):
            Compiled(function)(finite(9))
