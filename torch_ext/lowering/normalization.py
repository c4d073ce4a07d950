"""Softmax and the normalization layers, with their gradients."""

import math
from collections.abc import Sequence

from ..ir.index import Index, product
from ..ir.scalar import Scalar, apply, select
from ..ir.tensor import Tensor
from .arithmetic import rsqrt
from .building import count_of, elementwise, filled, mean_of, number, reduce, reduced_dims, store, widened
from .reductions import corrected_moments, moments
from .registry import Result, Table, Unsupported, aten
from .views import reshape

lowers = Table()
Results = Sequence[Result]
_LONG_ROW = 4096  # From here on, the rounding of a mean is worth another running sum.


def _shifted(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    top = reduce("maximum", x, dims)
    return elementwise(Scalar.__sub__, x, top), top


def _exp(x: Tensor) -> Tensor:
    return elementwise(lambda value: apply("exp", value), x)


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else elementwise(Scalar.__mul__, x, widened(factor, x.dtype))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if bias is None:
        return _times(x, weight)
    if weight is None:
        return elementwise(Scalar.__add__, x, widened(bias, x.dtype))
    return elementwise(lambda *terms: apply("fma", *terms), x, widened(weight, x.dtype), widened(bias, x.dtype))


def _softmax(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    shifted, top = _shifted(x, dims)
    powers = store(_exp(shifted))
    return _times(powers, store(elementwise(lambda total: 1 / total, reduce("add", powers, dims)))), top


@lowers(aten._softmax)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(x, reduced_dims(dim, x.rank))[0]


@lowers(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, out: Result) -> Tensor:
    shares, top = _softmax(widened(x, out.dtype), reduced_dims(dim, x.rank))
    return elementwise(lambda share, largest: select(apply("eq", largest, -math.inf), 0, share), shares, top)


@lowers(aten._log_softmax)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    dims = reduced_dims(dim, x.rank)
    shifted, _ = _shifted(x, dims)
    logarithm = store(elementwise(lambda total: apply("log", total), reduce("add", _exp(shifted), dims)))
    return elementwise(Scalar.__sub__, shifted, logarithm)


@lowers(aten._softmax_backward_data)
def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: object) -> Tensor:
    total = reduce("add", _times(grad_output, output), reduced_dims(dim, output.rank))
    return _times(elementwise(Scalar.__sub__, grad_output, total), output)


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: object) -> Tensor:
    total = reduce("add", grad_output, reduced_dims(dim, output.rank))
    return elementwise(Scalar.__sub__, grad_output, _times(_exp(output), total))


def _inverse_deviation(x: Tensor, squares: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    floor = number(eps, squares.dtype)
    return store(elementwise(lambda total: rsqrt(total / count_of(x, dims) + floor), squares))


def _standardized(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return _times(elementwise(Scalar.__sub__, x, widened(mean, x.dtype)), scale)


def _standardized_backward(grad: Tensor, standardized: Tensor, scale: Tensor, dims: Sequence[int]) -> Tensor:
    level, slope = mean_of(grad, dims), mean_of(_times(grad, standardized), dims)
    return _times(elementwise(lambda g, z, a, b: g - a - z * b, grad, standardized, level, slope), scale)


@lowers(aten.native_layer_norm)
def layer_norm(
    x: Tensor, normalized_shape: Sequence[Index], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    dims = range(x.rank - len(normalized_shape), x.rank)
    if isinstance(length := product(normalized_shape), int) and length < _LONG_ROW:
        mean, squares = moments(x, dims)
    else:
        centre, error, squares = corrected_moments(x, dims)
        mean = store(elementwise(Scalar.__add__, centre, error))
    scale = _inverse_deviation(x, squares, dims, eps)
    return [_affine(_standardized(x, mean, scale), weight, bias), mean, scale]


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    normalized_shape: Sequence[Index],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: object,
    output_mask: object,
) -> list[Tensor]:
    first = x.rank - len(normalized_shape)
    standardized = _standardized(x, mean, rstd)
    totals = (reduce("add", terms, range(first)) for terms in (_times(grad_out, standardized), grad_out))
    grad_input = _standardized_backward(_times(grad_out, weight), standardized, rstd, range(first, x.rank))
    return [grad_input, *(reshape(total, normalized_shape) for total in totals)]


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return reshape(widened(vector, like.dtype), (like.shape[1], *[1] * (like.rank - 2)))


def _optional_by_channel(vector: Tensor | None, like: Tensor) -> Tensor | None:
    return None if vector is None else _by_channel(vector, like)


@lowers(aten.native_group_norm)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, N: Index, C: Index, HxW: Index, group: int, eps: float
) -> list[Tensor]:
    grouped = reshape(x, (N, group, C // group, HxW))

    def total(terms: Tensor) -> Tensor:
        """Channel by channel first, which suits channels-last inputs too."""
        return reduce("add", reduce("add", terms, [3]), [2])

    mean = store(elementwise(lambda value: value / count_of(grouped, [2, 3]), total(grouped)))
    squares = total(elementwise(lambda value, centre: (value - centre) * (value - centre), grouped, mean))
    scale = _inverse_deviation(grouped, squares, [2, 3], eps)
    standardized = reshape(_standardized(grouped, mean, scale), x.shape)
    result = _affine(standardized, _optional_by_channel(weight, x), _optional_by_channel(bias, x))
    return [result, reshape(mean, (N, group)), reshape(scale, (N, group))]


def _normalize_channels(x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """One multiply-add for each element, as in eager."""
    factor = store(_times(scale, _optional_by_channel(weight, x)))
    offset = filled((), 0, factor.dtype) if bias is None else _by_channel(bias, x)
    return _affine(x, factor, store(elementwise(Scalar.__sub__, offset, _times(mean, factor))))


@lowers(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    out: Results,
) -> list[Tensor]:
    floor = number(eps, x.dtype)
    scale = elementwise(lambda variance: rsqrt(variance + floor), _by_channel(running_var, x))
    mean = _by_channel(running_mean, x)
    statistics = (  # A GPU returns them. On a CPU they are empty.
        filled(result.shape, 0, result.dtype) if 0 in result.shape else reshape(each, result.shape)
        for each, result in zip((mean, scale), out[1:])
    )
    return [_normalize_channels(x, mean, scale, weight, bias), *statistics]


@lowers(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit.no_stats)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    out: Results,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> list[Tensor]:
    dims = [0, *range(2, x.rank)]
    if not training and running_mean is not None and running_var is not None:
        return [
            *frozen_batch_norm(x, weight, bias, running_mean, running_var, momentum, eps, out[:3]),
            running_mean,
            running_var,
        ]
    if not training or product(x.shape[dim] for dim in dims) == 1:
        raise Unsupported("it takes no statistics from the batch")
    mean, squares = moments(x, dims)
    scale = _inverse_deviation(x, squares, dims, eps)
    statistics = [mean, scale]
    if running_mean is not None and running_var is not None:
        rate = number(momentum, mean.dtype)
        variance = elementwise(lambda total: total / (count_of(x, dims) - 1), squares)
        for new, old in ((mean, running_mean), (variance, running_var)):
            statistics.append(elementwise(lambda a, b: rate * a + (1 - rate) * b, new, _by_channel(old, x)))
    return [_normalize_channels(x, mean, scale, weight, bias), *(reshape(part, x.shape[1:2]) for part in statistics)]


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    save_mean: Tensor,
    save_invstd: Tensor,
    train: bool,
    eps: float,
    output_mask: object,
) -> list[Tensor]:
    dims = [0, *range(2, x.rank)]
    if train:
        mean, scale = _by_channel(save_mean, x), _by_channel(save_invstd, x)
    else:
        floor = number(eps, x.dtype)
        mean = _by_channel(running_mean, x)
        scale = store(elementwise(lambda variance: rsqrt(variance + floor), _by_channel(running_var, x)))
    standardized = _standardized(x, mean, scale)
    grad_weight, grad_bias = reduce("add", _times(grad_out, standardized), dims), reduce("add", grad_out, dims)
    grad = grad_out
    if train:
        level, slope = (store(elementwise(lambda t: t / count_of(x, dims), part)) for part in (grad_bias, grad_weight))
        grad = elementwise(lambda g, z, a, b: g - a - z * b, grad_out, standardized, level, slope)
    grad_input = _times(grad, store(_times(scale, _optional_by_channel(weight, x))))
    return [grad_input, reshape(grad_weight, x.shape[1:2]), reshape(grad_bias, x.shape[1:2])]
