"""The functions that generated Triton calls, with torch's semantics where Triton's own differ.

They use only Triton's built-in operations, so that interpreter.py can run them as they are.
"""

import triton.language as tl
from triton.language import associative_scan as associative_scan
from triton.language import reduce as reduce
from triton.language.extra import cuda, libdevice
from triton.runtime import JITFunction as jit  # Unlike `triton.jit`, it does not look at TRITON_INTERPRET.

_EXACT = tl.constexpr("tf32x3")  # As in torch's fused attention.


@jit
def await_predecessor() -> None:
    """`begin_kernel` is this or the next. No kernel lets its successor in early: that one's programs would crowd."""
    cuda.gdc_wait()


@jit
def follow_in_order() -> None:
    pass


@jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@jit
def bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@jit
def bitwise_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN wins, and equal operands give `a`."""
    return tl.where((b > a) | (b != b), b, a)


@jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((b < a) | (b != b), b, a)


@jit
def largest(x: tl.tensor) -> tl.tensor:
    return tl.reduce(x, None, maximum)


@jit
def only_element(x: tl.tensor) -> tl.tensor:
    return largest(x)


@jit
def require(condition: tl.tensor, fault: tl.constexpr, message: tl.constexpr) -> None:
    """As in eager, the device stops, and the next wait for it raises."""
    tl.device_assert(condition, message)


@jit
def require_on_cpu(condition: tl.tensor, fault: tl.constexpr) -> None:
    """For what eager refuses on a CPU, and lets pass on a GPU."""


@jit
def from_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16)


@jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, precision: tl.constexpr = _EXACT) -> tl.tensor:
    """`precision` is that of float32 operands."""
    return tl.dot(left, right, total, input_precision=precision)


@jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@jit
def split(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Three bfloat16 of one sign that add up to a float32, exactly if it is 1e-33 or more in size.

    Infinity and NaN end up in the last alone. That meets only the other operand's first, which is zero only for zero.
    """
    finite = tl.clamp(x, -3.4028234663852886e38, 3.4028234663852886e38)
    high = _leading_bits(finite)
    middle = _leading_bits(finite - high)
    return to_bfloat16(high), to_bfloat16(middle), to_bfloat16(x - high - middle)


@jit
def multiply_pieces(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """The three products left out are below float32's rounding. Tensor cores truncate, so they start from zero."""
    part = multiply_add(left[2], right[0], tl.full(total.shape, 0, tl.float32))
    part = multiply_add(left[0], right[2], part)
    part = multiply_add(left[1], right[1], part)
    part = multiply_add(left[1], right[0], part)
    part = multiply_add(left[0], right[1], part)
    return total + multiply_add(left[0], right[0], part)


@jit
def span_of(row: tl.tensor, spans: tl.tensor, count: tl.tensor, words: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The address of the span that holds a row, and the span's rows before it. A span starts with its rows."""
    number, first, passed = count * 0, count * 0, count * 0
    for start in range(0, count, 128):
        lanes = start + tl.arange(0, 128)
        ends = passed + associative_scan(tl.load(spans + words * lanes, lanes < count, other=0), 0, add)
        number = tl.maximum(number, largest(tl.where(ends <= row, lanes + 1, 0)))
        first, passed = tl.maximum(first, largest(tl.where(ends <= row, ends, 0))), largest(ends)
    return spans + words * number, row - first


@jit
def softmax_step(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, ...]:
    """A block of keys' weights, and what is known of each row once it has been brought to their scale."""
    higher = maximum(peak, reduce(scores, 1, maximum, keep_dims=True))
    shift = tl.where(higher == float("-inf"), 0.0, higher)
    weights, factor = tl.exp(scores - shift), tl.exp(peak - shift)
    return weights, higher, total * factor + reduce(weights, 1, add, keep_dims=True), sums * factor


@jit
def tile_of(
    program: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The batch, first row and first column. Programs go down bands of 8 tiles, so neighbours share their operands."""
    down, across = (rows + height - 1) // height, (columns + width - 1) // width
    tile = program % (down * across)
    band = tile // (8 * across) * 8
    tall = tl.minimum(down - band, 8)
    within = tile - band * across
    return program // (down * across), (band + within % tall) * height, within // tall * width


@jit
def floor_quotient(a: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Triton takes neighbouring lanes to share a quotient, which is false below zero. So no dividend is negative."""
    quotient = tl.where(a < 0, ~a, a) // divisor
    return tl.where(a < 0, ~quotient, quotient)


@jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division and root of float32 are approximate."""
    if a.dtype == tl.float32:
        return tl.math.div_rn(a, b)
    else:
        return a / b


@jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.math.sqrt_rn(x)
    else:
        return tl.math.sqrt(x)


@jit
def signbit(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return x.to(tl.int32, bitcast=True) < 0
    else:
        return x.to(tl.int64, bitcast=True) < 0


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(tl.full([], 1, x.dtype), 1 + libdevice.exp(x * -1.0))


@jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1 + libdevice.erf(x * 0.7071067811865476))


@jit
def is_rounded_up(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Whether division that truncates, leaving `rest`, ends above division that floors."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@jit
def float_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = libdevice.fmod(a, b)
    return tl.where(is_rounded_up(rest, b), rest + b, rest)


@jit
def float_div_floor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's way: floor(a / b) is one too high when the quotient rounds up to a whole number."""
    rest, plain = libdevice.fmod(a, b), divide(a, b)
    quotient = divide(a - rest, b)
    quotient = tl.where(is_rounded_up(rest, b), quotient - 1, quotient)
    whole = libdevice.floor(quotient)
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    return tl.where(b == 0, plain, tl.where(quotient == 0, libdevice.copysign(quotient, plain), whole))


@jit
def integer_div_trunc(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A zero divisor gives 0, and the lowest value over -1 wraps: multiplying gives the answer for both."""
    is_trap = (b == 0) | (b.to(tl.int64) == -1)
    divisor = tl.where(is_trap, tl.full([], 1, b.dtype), b)
    dividend = tl.where(a < 0, ~a, a)  # As in `floor_quotient`. For a negative `a` it is one short of the magnitude.
    quotient = dividend // divisor
    carry = (dividend - quotient * divisor + 1 == tl.abs(divisor)).to(a.dtype)
    return tl.where(is_trap, a * b, tl.where(a < 0, tl.where(b < 0, carry, 0 - carry) - quotient, quotient))


@jit
def integer_fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(b == 0, b, a - integer_div_trunc(a, b) * b)


@jit
def integer_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = integer_fmod(a, b)
    return tl.where(is_rounded_up(rest, b), rest + b, rest)


@jit
def integer_div_floor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return integer_div_trunc(a, b) - is_rounded_up(integer_fmod(a, b), b).to(a.dtype)


@jit
def integer_pow(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    factor, count = tl.broadcast(base, exponent)
    product = factor * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        product = tl.where(count & 1 != 0, product * factor, product)
        factor, count = factor * factor, count >> 1
    is_fraction = (exponent < 0) & (tl.abs(base) != 1)
    return tl.where(is_fraction, product * 0, product)


@jit
def shift_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A count that is negative or too large shifts every bit out."""
    within = count & (x.dtype.primitive_bitwidth - 1)
    return tl.where(within == count, x << within, x * 0)


@jit
def shift_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    within = count & (x.dtype.primitive_bitwidth - 1)
    return tl.where(within == count, x >> within, x * 0 - (x < 0).to(x.dtype))


@jit
def _mix(low: tl.tensor, high: tl.tensor, rotation: tl.constexpr) -> tuple[tl.tensor, ...]:
    low += high
    return low, (high << rotation | high >> (32 - rotation)) ^ low


@jit
def _four_rounds(
    low: tl.tensor,
    high: tl.tensor,
    first: tl.constexpr,
    second: tl.constexpr,
    third: tl.constexpr,
    fourth: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    low, high = _mix(low, high, first)
    low, high = _mix(low, high, second)
    low, high = _mix(low, high, third)
    return _mix(low, high, fourth)


@jit
def uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The stream of cpp/include/random.h, so a seed gives the same draws on every target."""
    first, second = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    third = first ^ second ^ 0x1BD11BDA
    low, high = position.to(tl.uint32), (position.to(tl.int64) >> 32).to(tl.uint32)
    low, high = _four_rounds(low + first, high + second, 13, 15, 26, 6)
    low, high = _four_rounds(low + second, high + third + 1, 17, 29, 16, 24)
    low, high = _four_rounds(low + third, high + first + 2, 13, 15, 26, 6)
    return ((low + first + high + second + 3) >> 8).to(tl.float32) * 5.9604644775390625e-08
