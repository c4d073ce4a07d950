"""The C++ headers that generated kernels are written in, against eager PyTorch.

By default the driver is built with g++ for each instruction set that this processor runs. KILN_TEST_ALL_TARGETS=1 adds
Clang, NEON under qemu, 16 lanes through the portable code, and a build of AVX-512 where it cannot run.
"""

import itertools
import math
import os
import platform
import shutil
import struct
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
INCLUDE = HERE.parents[2] / "torch_ext" / "cpp" / "include"
FLAGS = (
    "-O2 -std=c++17 -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off "
    "-fno-exceptions -Wno-psabi"
)
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c"
X86 = platform.machine() in ("x86_64", "AMD64")
CAPABILITY = torch.backends.cpu.get_cpu_capability()


class Target(NamedTuple):
    compiler: str
    flags: str
    emulator: str = ""
    runs: bool = True


def native_targets(compiler):
    targets = {"generic": Target(compiler, "-DKILN_GENERIC")}
    if not X86:
        targets["neon"] = Target(compiler, "")
    if CAPABILITY in ("AVX2", "AVX512"):
        targets["avx2"] = Target(compiler, AVX2)
    if CAPABILITY == "AVX512":
        targets["avx512"] = Target(compiler, AVX512)
    return targets


TARGETS = native_targets("g++")
if os.environ.get("KILN_TEST_ALL_TARGETS"):
    TARGETS |= {f"clang-{name}": target for name, target in native_targets("clang++").items()}
    TARGETS["16-lanes"] = Target("g++", "-DKILN_GENERIC -DLOOP_BYTES=64")
    if X86:
        TARGETS["neon"] = Target("aarch64-linux-gnu-g++", "-static", "qemu-aarch64")
        TARGETS["clang-neon"] = Target("clang++", "--target=aarch64-linux-gnu -static", "qemu-aarch64")
        TARGETS.setdefault("avx512", Target("g++", AVX512, runs=False))
        TARGETS.setdefault("clang-avx512", Target("clang++", AVX512, runs=False))

FLOATS = {torch.float32: "float", torch.float64: "double"}
INTEGERS = {dtype: f"{str(dtype)[6:]}_t" for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)}
NUMBERS = FLOATS | INTEGERS
HALVES = {torch.float16: "Half", torch.bfloat16: "BFloat16"}
STORAGE = NUMBERS | HALVES | {torch.bool: "bool"}
FLOAT, BOOL = torch.float32, torch.bool


class Row(NamedTuple):
    expression: str
    reference: Callable[..., torch.Tensor]
    operands: tuple[torch.dtype, ...]
    result: torch.dtype
    ulps: float = 0  # Zero asks for equal bits. Otherwise the reference runs in float64.
    absolute: float = 0
    undefined: Callable[..., torch.Tensor] | None = None  # Where any result will do.


def rows(expression, reference, dtypes, arity=1, result=None, **options):
    return [Row(expression, reference, (dtype,) * arity, result or dtype, **options) for dtype in dtypes]


def without_traps(divide):
    def reference(a, b):
        result = divide(a, torch.where((b == 0) | (b.long() == -1), 1, b))
        return torch.where(b == 0, 0, torch.where(b.long() == -1, divide(torch.ones_like(a), b | 1) * a, result))

    return reference


def one_by_one(function):
    """Strided operands take torch's scalar loop. Its vector fmod gives NaN when the quotient overflows."""
    return lambda *operands: function(*(torch.stack([x, x], 1)[:, 0] for x in operands))


def outside(dtype):
    limit = 2.0 ** (63 if dtype == torch.int64 else 31)
    return lambda x: ~(x.abs() < limit)


DIVISIONS = {
    "fmod": torch.fmod,
    "remainder": torch.remainder,
    "div_floor": partial(torch.div, rounding_mode="floor"),
    "div_trunc": partial(torch.div, rounding_mode="trunc"),
}
OWN_ULPS = {"exp": 2.5, "exp2": 2.5, "expm1": 2, "log": 1, "log2": 1.5, "log10": 2, "log1p": 1.5}
OWN_ULPS |= {"erf": 2.5, "tanh": 3, "sigmoid": 3.5, "sin": 2, "cos": 2}
LIBM = ["erfc", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "lgamma"]


def table():
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        dtypes = {"ne": [FLOAT, BOOL], "lt": NUMBERS}.get(name, [FLOAT])
        yield from rows(f"{name}(a, b)", getattr(torch, name), dtypes, 2, BOOL)
    for name in ("maximum", "minimum"):  # Eager's choice between 0.0 and -0.0 depends on the position.
        yield from rows(f"{name}(a, b)", getattr(torch, name), NUMBERS, 2, undefined=lambda a, b: (a == 0) & (b == 0))
    yield from rows("maximum(a, decltype(a){})", torch.relu, FLOATS, undefined=torch.logical_not)
    yield from rows("kiln::abs(a)", torch.abs, NUMBERS)
    for name, divide in DIVISIONS.items():
        yield from rows(f"{name}(a, b)", one_by_one(divide), FLOATS, 2)
        yield from rows(f"{name}(a, b)", without_traps(divide), INTEGERS, 2)
    yield from rows("pow(a, b)", torch.pow, INTEGERS, 2)
    yield from rows("bitwise_not(a)", torch.bitwise_not, [torch.uint8, torch.int64])
    yield from rows("shift_left(a, b)", torch.bitwise_left_shift, INTEGERS, 2)
    yield from rows("shift_right(a, b)", torch.bitwise_right_shift, INTEGERS, 2)
    yield from rows("logical_not(a)", torch.logical_not, [BOOL])
    for dtype, name in STORAGE.items():
        yield Row("select(a, b, c)", torch.where, (BOOL, dtype, dtype), dtype)
        if dtype in NUMBERS:
            yield Row(f"from_bool<{name}>(a)", partial(torch.Tensor.to, dtype=dtype), (BOOL,), dtype)

    for name in ("floor", "ceil", "trunc", "round"):
        yield from rows(f"{name}(a)", getattr(torch, name), FLOATS)
    yield from rows("signbit(a)", torch.signbit, FLOATS, result=BOOL)
    for name in ("copysign", "nextafter"):
        yield from rows(f"{name}(a, b)", getattr(torch, name), FLOATS, 2)
    yield from rows("sqrt(a)", torch.sqrt, FLOATS, ulps=1)
    for name, ulps in OWN_ULPS.items():
        yield from rows(f"{name}(a)", getattr(torch, name), FLOATS, ulps=ulps)
    for name in LIBM:
        dtypes = FLOATS if name in ("tan", "lgamma") else [FLOAT]
        yield from rows(f"{name}(a)", getattr(torch, name), dtypes, ulps=8)
    for name in ("pow", "atan2", "hypot"):
        yield from rows(f"{name}(a, b)", one_by_one(getattr(torch, name)), FLOATS, 2, ulps=2)
    yield Row("normal_cdf(a)", torch.special.ndtr, (FLOAT,), FLOAT, absolute=2e-7)
    yield Row("normal_cdf(a)", torch.special.ndtr, (torch.float64,), torch.float64, absolute=1e-15)

    for source, (dtype, name) in itertools.product(NUMBERS, NUMBERS.items()):
        undefined = outside(dtype) if source in FLOATS and dtype in INTEGERS else None
        yield Row(f"cast<{name}>(a)", partial(torch.Tensor.to, dtype=dtype), (source,), dtype, undefined=undefined)
    for dtype, name in HALVES.items():
        yield Row("a", torch.Tensor.float, (dtype,), FLOAT)
        yield Row("a", partial(torch.Tensor.to, dtype=dtype), (FLOAT,), dtype)
        yield Row(f"round_to_{name.lower()}(a)", lambda x, dtype=dtype: x.to(dtype).float(), (FLOAT,), FLOAT)


ROWS = {f"{row.expression}:{STORAGE[row.operands[-1]]}->{STORAGE[row.result]}": row for row in table()}
FUSED = {dtype: Row("fma(a, b, c)", torch.addcmul, (dtype,) * 3, dtype) for dtype in FLOATS}

NATIVE, HALVED = "LOOP_BYTES / 4", "LOOP_BYTES / 8"
CHECKS = [
    *(f"check_memory<{name}, {HALVED}>" for name in ("float", "double", "int64_t", "uint8_t", "Half")),
    *(f"check_memory<{name}, {NATIVE}>" for name in ("float", "int32_t", "int16_t", "bool", "BFloat16")),
    *(f"check_reductions<{name}, {HALVED}>" for name in ("float", "double", "int64_t")),
    *(f"check_reductions<{name}, {NATIVE}>" for name in ("float", "int32_t", "int8_t")),
    *(f"check_masks<{lanes}>" for lanes in (HALVED, NATIVE)),
    *(f"check_transpose<{lanes}>" for lanes in (4, 8, 16)),
]


def case_source(row):
    types = ", ".join(STORAGE[dtype] for dtype in (row.result, *row.operands, torch.uint8, torch.uint8)[:4])
    function = f"[](auto a, auto b, auto c) {{ return {row.expression}; }}"
    return f"[](const char* operands, int64_t count) {{ elementwise<{types}>(operands, count, {function}); }}"


CASES = [*map(case_source, [*ROWS.values(), *FUSED.values()]), *CHECKS, "draws"]


class Driver:
    def __init__(self, command):
        self.command, self.process = command, None

    def call(self, case, operands=(), answer_bytes=0):
        if self.process is None:
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        payload = b"".join(x.contiguous().view(torch.uint8).numpy().tobytes() for x in operands)
        count = len(operands[0]) if operands else 0
        self.process.stdin.write(struct.pack("3q", CASES.index(case), count, len(payload)) + payload)
        self.process.stdin.flush()
        answer = self.process.stdout.read(answer_bytes + 1)
        if len(answer) <= answer_bytes:
            pytest.fail(f"the driver ended with status {self.close()}")
        return bytearray(answer[:-1])

    def evaluate(self, row, *operands):
        """The results from scalars, once those from vectors are known to be the same."""
        count = len(operands[0])
        padded = [torch.cat([x, x.new_zeros(-count % 16)]) for x in operands]
        answer = self.call(case_source(row), padded, 3 * len(padded[0]) * row.result.itemsize)
        scalars, *vectors = torch.frombuffer(answer, dtype=row.result).view(3, -1)[:, :count]
        ignored = row.undefined(*operands) if row.undefined else False
        for results in vectors:
            assert_everywhere(identical(results, scalars) | ignored, operands, results, scalars)
        return scalars

    def close(self):
        process, self.process = self.process, None
        if process:
            process.communicate()
            return process.returncode


@pytest.fixture(scope="module", params=TARGETS)
def driver(request, tmp_path_factory):
    target = TARGETS[request.param]
    for tool in filter(None, (target.compiler, target.emulator)):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    folder = tmp_path_factory.getbasetemp()
    program = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / f"headers-{request.param}"
    with FileLock(f"{program}.lock"):
        if not program.exists():
            cases = ",\n".join(CASES)
            source = f'#include "headers_driver.h"\nCase cases[] = {{\n{cases}}};\nint main() {{ serve(cases); }}\n'
            flags = [*FLAGS.split(), *target.flags.split(), f"-I{INCLUDE}", f"-I{HERE}"]
            subprocess.run([target.compiler, *flags, "-xc++", "-", "-o", program], input=source.encode(), check=True)
    if not target.runs:
        pytest.skip("built, but this processor cannot run it")
    driver = Driver([*filter(None, [target.emulator]), program])
    yield driver
    driver.close()


def identical(a, b):
    return (a == b) & (a.signbit() == b.signbit()) | a.isnan() & b.isnan()


def assert_everywhere(good, operands, actual, expected):
    shown = [x[~good][:5].tolist() for x in (*operands, actual, expected)]
    assert good.all(), f"{int((~good).sum())} differ; operands, result and expected: {list(zip(*shown))}"


def edge_values(dtype):
    if dtype == BOOL:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        info = torch.iinfo(dtype)
        small = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100, info.max, info.max - 1]
        return torch.tensor([*small, *(-x for x in small), info.min]).to(dtype)
    info = torch.finfo(dtype)
    values = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 10, 127.5, 128, 149.5, 300, 88.72, 88.73, 103.9, 104, math.pi, 1e5, 1e9]
    values += [65504, 65519.9, 65520, 2**-24, 2**-25, 3 * 2**-25, 1 + 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]  # Half ties.
    values += [0.5 / info.eps + 0.5, 1 / info.eps + 1, info.tiny, info.tiny * info.eps, info.max, math.inf, math.nan]
    values = torch.tensor(values, dtype=torch.float64).to(dtype)
    return torch.cat([values, -values])


def random_values(dtype, count):
    if dtype == BOOL:
        return torch.rand(count) < 0.5
    any_bits = torch.randint(256, (count // 2 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    moderate = torch.randn(count // 2, dtype=torch.float64) * 2 ** (torch.rand(count // 2) * 12 - 5)
    return torch.cat([any_bits, (moderate if dtype.is_floating_point else moderate.long()).to(dtype)])


def operands_for(row):
    if len(row.operands) == 1 and row.operands[0].itemsize == 2:
        return [torch.arange(2**16).to(torch.int16).view(row.operands[0])]
    edges = [edge_values(dtype) for dtype in row.operands]
    choices = torch.meshgrid(*(torch.arange(len(edge)) for edge in edges), indexing="ij")
    count = 30000 if row.operands == (FLOAT,) else 2000
    return [torch.cat([edge[i.flatten()], random_values(edge.dtype, count)]) for edge, i in zip(edges, choices)]


def last_place(exact, dtype):
    info = torch.finfo(dtype)
    return 2.0 ** (exact.abs().clamp(info.tiny, info.max).frexp().exponent - 1).double() * info.eps


@pytest.mark.parametrize("name", ROWS)
def test_operator_matches_eager(driver, name):
    row = ROWS[name]
    operands = operands_for(row)
    actual = driver.evaluate(row, *operands)
    if row.ulps or row.absolute:
        expected = row.reference(*(x.double() for x in operands))
        close = (actual - expected).abs() <= row.ulps * last_place(expected, row.result) + row.absolute
        if row.ulps and row.result == FLOAT:  # A zero is exact, and has the right sign.
            close &= (expected != 0) & (actual.signbit() == expected.signbit())
        good = close | identical(actual, expected.to(row.result))
    else:
        expected = row.reference(*operands)
        good = identical(actual, expected)
    assert_everywhere(good | (row.undefined(*operands) if row.undefined else False), operands, actual, expected)


@pytest.mark.parametrize(
    ("name", "points", "expected"),
    [
        ("exp", [0, -math.inf, -1e4, -104.5], [1, 0, 0, 0]),
        ("exp2", range(-149, 128), [2.0**n for n in range(-149, 128)]),
        ("log2", [2.0**n for n in range(-149, 128)], range(-149, 128)),
        ("log10", [10.0**n for n in range(11)], range(11)),
        ("cos", [0, 1e-5], [1, 1]),
        ("tanh", [-math.inf, -9.5, 9.5, 1e30], [-1, -1, 1, 1]),
        ("erf", [-math.inf, -4, 4, 1e30], [-1, -1, 1, 1]),
        ("sigmoid", [-math.inf, -105, 0, 18, math.inf], [0, 0, 0.5, 1, 1]),
        ("normal_cdf", [-math.inf, -1e30, -5.7, 0, 5.7, math.inf], [0, 0, 0, 0.5, 1, 1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_exact_points(driver, name, points, expected):
    actual = driver.evaluate(ROWS[f"{name}(a):float->float"], torch.tensor(points, dtype=FLOAT))
    assert actual.tolist() == list(expected)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sinusoids_stay_accurate_beside_their_zeros(driver, name):
    angles = (torch.arange(1, 100_000, dtype=torch.float64) * (math.pi / 2)).float()
    actual, expected = driver.evaluate(ROWS[f"{name}(a):float->float"], angles), getattr(torch, name)(angles.double())
    assert_everywhere((actual - expected).abs() <= 2 * last_place(expected, FLOAT), [angles], actual, expected)


def test_relu_keeps_negative_zero(driver, request):
    if "neon" in request.node.callspec.params["driver"]:
        pytest.skip("Clang turns this into Arm's fmax, which gives 0.0")
    row = ROWS["maximum(a, decltype(a){}):float->float"]._replace(undefined=None)
    assert driver.evaluate(row, torch.tensor([-0.0, 0.0])).signbit().tolist() == [True, False]


@pytest.mark.parametrize("dtype", FLOATS, ids=FLOATS.get)
def test_fma_rounds_once_where_the_instruction_exists(driver, request, dtype):
    eps, steps = torch.finfo(dtype).eps, torch.arange(1, 17, dtype=dtype)
    actual = driver.evaluate(FUSED[dtype], 1 + steps * eps, 1 - steps * eps, -torch.ones_like(steps))
    generic = "KILN_GENERIC" in TARGETS[request.node.callspec.params["driver"]].flags
    assert torch.equal(actual, 0 * steps if generic else -((steps * eps) ** 2))


@pytest.mark.parametrize("check", CHECKS)
def test_lanes_and_memory(driver, check):
    driver.call(check)


def threefry(seed, counter):
    word = 2**32 - 1
    keys = [seed & word, seed >> 32 & word]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low, high = (counter + keys[0]) & word, ((counter >> 32) + keys[1]) & word
    for done, rotation in zip(range(1, 14), itertools.cycle([13, 15, 26, 6, 17, 29, 16, 24])):
        low = (low + high) & word
        high = ((high << rotation | high >> 32 - rotation) & word) ^ low
        if done % 4 == 0:
            low, high = (low + keys[done // 4 % 3]) & word, (high + keys[(done // 4 + 1) % 3] + done // 4) & word
    return low


def draw(driver, seeds, counters):
    answer = driver.call("draws", [seeds, counters], 2 * len(seeds) * 16 * 4)
    scalars, vectors = torch.frombuffer(answer, dtype=FLOAT).view(2, -1, 16)
    assert torch.equal(scalars, vectors)
    return scalars


def test_uniform_is_threefry(driver):
    assert threefry(0, 0) == 0x9D1C5EC6  # Random123's known answer for 13 rounds.
    starts = list(itertools.product([0, -1, 0x123456789ABCDEF], [0, 2**31 - 3, 2**32 - 3, 2**40 - 9]))
    expected = [[(threefry(seed, counter + lane) >> 8) / 2**24 for lane in range(16)] for seed, counter in starts]
    assert draw(driver, *torch.tensor(starts).T).tolist() == expected


def test_uniform_is_even_and_uncorrelated(driver):
    counters = torch.arange(0, 2**16, 16)
    first, second = (draw(driver, torch.full_like(counters, seed), counters).flatten() for seed in (1, 2))
    assert (first.sort().values - torch.linspace(0, 1, len(first))).abs().max() < 0.008
    assert (torch.corrcoef(torch.stack([first, first.roll(1), second])) - torch.eye(3)).abs().max() < 0.016
