"""The matmul, convolution and attention routines against torch, called as generated code calls them."""

import ctypes
import math
import mmap
import os
import platform
import random
import shlex
import subprocess
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from torchkiln.torch_ext.graph.layers import is_depthwise
from torchkiln.torch_ext.toolchain.flags import INCLUDE_FOLDERS
from torchkiln.torch_ext.weights.formats import FORMATS
from torchkiln.torch_ext.weights.winograd import winograd_filters

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# test_microkernels.py has the other formats of packed weights.
NAMES = {"matmul", "convolution", "weight_gradient", "gemm_float32", "packed_depthwise", "winograd"}
NAMES |= {"attention", "attention_gradient"}
FLAGS = shlex.split(
    "-std=c++17 -fPIC -shared -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off"
    " -fno-exceptions -fvisibility=hidden -Wno-psabi -pthread"
)
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
NATIVE = {"AVX512": ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", *AVX2], "AVX2": AVX2}
BUILDS = {
    "native": ["-O2", *(NATIVE.get(torch.backends.cpu.get_cpu_capability(), []) * (platform.machine() == "x86_64"))],
    "generic": ["-Og", "-DKILN_GENERIC"],
    "wide": ["-O0", "-DKILN_GENERIC", "-DKILN_EMULATE_AVX512"],
}
TEAMS = (1, 2, 3, 7)
NAN, INF = math.nan, math.inf


def structure(*fields):
    """A C struct from its types alone, with a count standing for that many 64-bit integers."""
    types = [each for field in fields for each in ([c_int64] * field if isinstance(field, int) else [field])]
    return type("Struct", (ctypes.Structure,), {"_fields_": [(f"field{i}", each) for i, each in enumerate(types)]})


Matrices = structure(c_void_p, 2)
Window = structure(6)
Matmul = structure(4, Matrices, Matrices, 4)
Convolution = structure(4, Window, Window, c_void_p, 2, c_void_p, 1)
PackedGemm = structure(4, Window, Window, c_void_p, 3, c_void_p, 4, 2, 6)
Attention = structure(5, Matrices, Matrices, Matrices, Matrices, 1, c_float, c_void_p, 2, Matrices, 2)
WeightGradient = structure(Convolution, c_void_p, 3)
AttentionGradient = structure(Attention, Matrices, Matrices, Matrices, 1, c_void_p, c_void_p)
Call = structure(c_void_p * 7, c_void_p, c_void_p, 3)


class Routines:
    def __init__(self, folder, flags):
        sources = {path.stem: path for each in INCLUDE_FOLDERS for path in each.glob("*.cpp") if path.stem in NAMES}
        sources["harness"] = HERE / "routines_harness.cpp"
        command = [*shlex.split(os.environ.get("CXX", "g++")), *FLAGS, *flags, *(f"-I{x}" for x in INCLUDE_FOLDERS)]
        command += shlex.split(os.environ.get("KILN_CXXFLAGS", ""))
        builds = [subprocess.Popen([*command, source, "-o", folder / name]) for name, source in sources.items()]
        assert not any([build.wait() for build in builds])  # noqa: C419 (waits for them all)
        self.libraries = {name: ctypes.CDLL(str(folder / name)) for name in sources}
        self.harness = self.libraries["harness"]
        self.harness.locator.restype = c_void_p
        self.out_of_memory = False

    def matrices(self, operand, tensor):
        return Matrices() if tensor is None else Matrices(self.harness.locator(operand), *tensor.stride()[1:])

    def run(self, name, problem, operands, shape, threads):
        result, deliveries = torch.zeros(shape), torch.zeros(shape, dtype=torch.int32)
        addresses = [torch.tensor([] if each is None else [matrix.data_ptr() for matrix in each]) for each in operands]
        tables = (c_void_p * 7)(*(table.data_ptr() for table in addresses))
        call = Call(tables, result.data_ptr(), deliveries.data_ptr(), *shape[1:], self.out_of_memory)
        self.harness.run(self.libraries[name][f"kiln_{name}"], ctypes.byref(problem), ctypes.byref(call), threads)
        assert (deliveries == (0 if self.out_of_memory else 1)).all()
        return result

    def matmul(self, left, right, threads):
        shape = (*left.shape[:2], right.shape[2])
        problem = Matmul(*shape, left.shape[2], self.matrices(0, left), self.matrices(1, right))
        return self.run("matmul", problem, (left, right), shape, threads)

    def describe(self, image, weight, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
        windows, outputs = [], []
        for size, kernel, step, pad, gap in zip(image.shape[2:], weight.shape[2:], stride, padding, dilation):
            outputs.append((size + 2 * pad - gap * (kernel - 1) - 1) // step + 1)
            windows.append(Window(size, outputs[-1], kernel, step, pad, gap))
        sizes = (len(image), groups, image.shape[1], len(weight))
        operands = (image.data_ptr(), *image.stride()[:2], weight.data_ptr(), not weight.is_contiguous())
        return Convolution(*sizes, *windows, *operands), outputs

    def convolution(self, image, weight, threads, **options):
        problem, outputs = self.describe(image, weight, **options)
        shape = (len(image), len(weight), math.prod(outputs))
        return self.run("convolution", problem, (), shape, threads).unflatten(2, outputs)

    def packed(self, image, weight, threads, side=0, tiling=(0, 0), **options):
        plain, outputs = self.describe(image, weight, **options)
        groups = options["groups"]
        depthwise = is_depthwise(image.shape[1], len(weight), groups)
        rows = winograd_filters(weight, side) if side else weight.movedim(1, -1).flatten(1)
        packed = FORMATS["float32"].pack(rows, 1 if depthwise else groups)
        packed = guarded(packed.shape, packed.stride()).copy_(packed)
        shared = (getattr(plain, name) for name, _ in plain._fields_[:7])
        problem = PackedGemm(*shared, image.stride(0), *image.stride()[2:], packed.data_ptr(), side, *tiling)
        name = "packed_depthwise" if depthwise else "gemm_float32"
        result = self.run(
            "winograd" if side else name, problem, (), (1, len(image) * math.prod(outputs), len(weight)), threads
        )
        return result.view(len(image), *outputs, -1).permute(0, 3, 1, 2)

    def weight_gradient(self, image, gradient, like, parts, threads, **options):
        convolution, _ = self.describe(image, torch.empty(like.shape), **options)
        problem = WeightGradient(convolution, gradient.data_ptr(), *gradient.stride()[:2], parts)
        return (
            self.run("weight_gradient", problem, (), (parts, len(like), like[0].numel()), threads)
            .sum(0)
            .view(like.shape)
        )

    def attention(self, query, key, value, mask, causal, scale, threads):
        operands, logsumexp = (query, key, value, mask), torch.empty(query.shape[:2])
        sizes = (*query.shape[:2], *key.shape[1:], value.shape[2])
        matrices = [self.matrices(*each) for each in enumerate(operands)]
        problem = Attention(*sizes, *matrices, causal, scale, logsumexp.data_ptr())
        return self.run("attention", problem, operands, (*query.shape[:2], value.shape[2]), threads), logsumexp

    def attention_gradient(self, operands, causal, scale, threads):
        """Operands: query, key, value, mask, output, its gradient and the logsumexp. All batches are heads."""
        query, key, *_ = operands
        matrices = [self.matrices(*each) for each in enumerate(operands)]
        attention = Attention(*query.shape[:2], *key.shape[1:], key.shape[2], *matrices[:4], causal, scale)
        sides = [guarded(key.shape, (key.shape[2], len(key) * key.shape[2], 1)) for _ in range(2)]
        problem = AttentionGradient(attention, *matrices[4:], len(key), *(side.data_ptr() for side in sides))
        return self.run("attention_gradient", problem, operands, query.shape, threads), *sides


@pytest.fixture(scope="module", params=BUILDS)
def routines(request, tmp_path_factory):
    return Routines(tmp_path_factory.mktemp(request.param), BUILDS[request.param])


def guarded(shape, strides):
    """Random values with NaN in the gaps between them, and an unreadable page just before or just after."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    page = mmap.PAGESIZE
    span = -(-4 * count // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, span + 2 * page), dtype=torch.float32)
    for guard in (0, page + span):
        assert ctypes.CDLL(None).mprotect(c_void_p(memory.data_ptr() + guard), ctypes.c_size_t(page), 0) == 0
    inside = memory[page // 4 : (page + span) // 4].fill_(NAN)
    tensor = inside[random.choice((0, len(inside) - count)) :].as_strided(shape, strides)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    distinct.copy_(torch.randn(distinct.shape))
    return tensor


def random_matrices(batches, rows, columns, layouts=("rows", "columns") * 4 + ("spread", "same rows", "same columns")):
    gap = random.choice((0, 0, 1, 40))
    strides = {
        "rows": (columns + gap, 1),
        "columns": (1, rows + gap),
        "spread": (2 * columns + gap, 2),
        "same rows": (0, 1),
        "same columns": (1, 0),
    }[random.choice(layouts)]
    batch_stride = random.choice((0, 1, 1)) * (rows * strides[0] + columns * strides[1])
    return guarded((batches, rows, columns), (batch_stride, *strides))


def random_size(largest):
    return round(largest ** random.random())


def assert_close(actual, expected, tolerance=2e-6):
    """Errors are measured against the largest finite value, and NaN and infinities must match."""
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * (scale + 4), equal_nan=True)


def test_matmul_of_random_sizes_and_strides(routines):
    for _ in range(400):
        batches, rows, depth, columns = random_size(4), random_size(150), random_size(200), random_size(150)
        left, right = random_matrices(batches, rows, depth), random_matrices(batches, depth, columns)
        assert_close(routines.matmul(left, right, random.choice(TEAMS)), left.double() @ right.double(), 1e-5)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (50, 1100, 290),
        (16, 1500, 200),
        (7, 20, 2100),
        (1, 5000, 300),
        (3, 1030, 2100),
        (2100, 1030, 2),
        (6500, 600, 97),
    ],
)
@pytest.mark.parametrize("left_layout", ["rows", "columns"])
@pytest.mark.parametrize("right_layout", ["rows", "columns"])
def test_matmul_of_several_blocks(routines, rows, depth, columns, left_layout, right_layout):
    left, right = random_matrices(1, rows, depth, [left_layout]), random_matrices(1, depth, columns, [right_layout])
    assert_close(routines.matmul(left, right, 1 + (rows < 100)), left.double() @ right.double())


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_matmul_of_great_depth_is_accurate(routines, rows, layout):
    left, right = (random_matrices(1, *shape, [layout]).abs_() for shape in ((rows, 200_000), (200_000, 9)))
    assert_close(routines.matmul(left, right, 2), left.double() @ right.double())


def test_matmul_spreads_nan_and_infinity_no_further_than_torch(routines):
    for _ in range(60):
        rows, depth, columns = random_size(40), random_size(100), random_size(70)
        left, right = random_matrices(1, rows, depth), random_matrices(1, depth, columns)
        left[0, -1, -1], right[0, 0, -1] = random.choice((NAN, INF)), -INF
        expected = (left.double()[..., None] * right.double()[:, None]).sum(2)
        assert_close(routines.matmul(left, right, 2), expected, 1e-5)


def random_images(images, channels, height, width):
    plane = height * width + random.choice((0, 0, 3))
    return guarded((images, channels, height, width), (channels * plane + 5, plane, width, 1))


def check_convolution(routines, images, groups, inputs, outputs, size, kernel, **options):
    image = random_images(images, groups * inputs, *size)
    layout = random.choice((torch.contiguous_format, torch.channels_last))
    weight = torch.empty(groups * outputs, inputs, *kernel, memory_format=layout)
    weight = guarded(weight.shape, weight.stride())
    if random.random() < 0.2:
        image[-1, -1, -1, -1] = NAN
    # Padding by hand, since it may be negative.
    padded = F.pad(image.double(), [pad for pad in options["padding"][::-1] for _ in range(2)])
    precise = weight.double().requires_grad_()
    expected = F.conv2d(padded, precise, groups=groups, **options | {"padding": 0})
    assert_close(routines.convolution(image, weight, random.choice(TEAMS), groups=groups, **options), expected)

    gradient = random_images(*expected.shape)
    parts, threads = random.choice((1, 2, 16)), random.choice(TEAMS)
    actual = routines.weight_gradient(image, gradient, weight, parts, threads, groups=groups, **options)
    assert_close(actual, *torch.autograd.grad(expected, precise, gradient.double()), 1e-5)


def random_window(largest):
    kernel, dilation, padding = (
        random.choice((1, 1, 2, 3, 3, 5, 7)),
        random.choice((1, 1, 1, 2, 3)),
        random.randrange(4),
    )
    stride = random.choice((1, 1, 1, 2, 2, 3))
    padding -= stride == 1 and random.random() < 0.3
    size = max(random_size(largest), dilation * (kernel - 1) + 1 - 2 * padding)
    return size, kernel, stride, padding, dilation


@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution_of_random_windows(routines, depthwise):
    for _ in range(250):
        size, kernel, stride, padding, dilation = zip(random_window(30), random_window(70))
        channels = (
            (random_size(20), 1, random_size(3)) if depthwise else (random_size(3), random_size(9), random_size(20))
        )
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        check_convolution(routines, random_size(3), *channels, size, kernel, **options)


@pytest.mark.parametrize(
    ("images", "groups", "inputs", "outputs", "size", "kernel", "stride"),
    [
        (1, 1, 130, 20, (14, 14), 3, 1),  # Blocks of depth that end inside a channel.
        (3, 1, 1100, 14, (7, 7), 1, 1),
        (1, 1, 70, 26, (7, 7), 3, 1),
        (1, 1, 200, 50, (1, 1), 1, 1),
        (7, 1, 5, 270, (7, 7), 1, 1),
        (9, 2, 40, 9, (1, 1), 1, 1),
        (2, 1, 16, 8, (40, 40), 1, 1),
        (1, 1, 3, 8, (61, 64), 7, 2),
        (1, 1, 24, 8, (28, 28), 1, 2),
        (1, 3, 1, 1, (112, 112), 3, 1),
        (2, 3, 1, 1, (90, 75), 5, 2),
        (1, 90, 1, 1, (7, 7), 7, 1),
        (1, 2, 1, 1, (1, 100_000), 3, 1),  # Too wide to stage.
    ],
)
def test_convolution_of_common_layers(routines, images, groups, inputs, outputs, size, kernel, stride):
    options = {"stride": (stride, stride), "padding": (kernel // 2, kernel // 2)}
    for _ in range(3):
        check_convolution(routines, images, groups, inputs, outputs, size, (kernel, kernel), **options)
        check_packed(routines, images, groups, inputs, outputs, size, (kernel, kernel), **options)


def check_packed(routines, images, groups, inputs, outputs, size, kernel, side=0, **options):
    pixel = groups * inputs + random.choice((0, 0, 0, 5))
    row = size[1] * pixel + random.choice((0, 0, 3))
    image = guarded((images, groups * inputs, *size), (size[0] * row + random.choice((0, 0, 7)), 1, row, pixel))
    weight = torch.randn(groups * outputs, inputs, *kernel)
    if not side and random.random() < 0.2:
        image[-1, -1, -1, -1] = NAN
    expected = F.conv2d(image.double(), weight.double(), groups=groups, **options)
    tiling = random.choice((0, 0, 2, 3)), random.choice((0, 0, 1, 2))
    actual = routines.packed(image, weight, random.choice(TEAMS), side, tiling, groups=groups, **options)
    assert_close(actual, expected, 1e-5 if side == 4 else 2e-6)


@pytest.mark.parametrize("depthwise", [False, True])
def test_packed_convolution_of_random_windows(routines, depthwise):
    for _ in range(200):
        size, kernel, stride, padding, dilation = zip(random_window(20), random_window(50))
        channels = (random_size(300), 1, 1) if depthwise else (random_size(3), random_size(20), random_size(90))
        options = {"stride": stride, "padding": tuple(map(abs, padding)), "dilation": dilation}
        check_packed(routines, random_size(3), *channels, size, kernel, **options)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1300, 333), (17, 600, 700), (500, 1100, 70), (230, 9, 600)])
def test_packed_product_of_several_blocks(routines, rows, depth, columns):
    check_packed(routines, 1, 1, depth, columns, (1, rows), (1, 1), stride=(1, 1), padding=(0, 0))


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_stays_within_its_error_bound(routines, side):
    sizes = [(random_size(3), random_size(40), random_size(90), random_size(30), random_size(45)) for _ in range(40)]
    for images, inputs, outputs, height, width in [*sizes, (1, 530, 20, 5, 5)]:
        padding = tuple(random.randrange(3) if size > 2 else 1 for size in (height, width))
        check_packed(
            routines, images, 1, inputs, outputs, (height, width), (3, 3), side, stride=(1, 1), padding=padding
        )


def check_attention(routines, query, key, value, mask=None, causal=False, scale=0.2):
    expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(each[None].contiguous() for each in (query, key, value)),
        is_causal=causal,
        attn_mask=None if mask is None else mask[None].contiguous(),
        scale=scale,
    )
    for actual, wanted in zip(
        routines.attention(query, key, value, mask, causal, scale, random.choice(TEAMS)), expected
    ):
        torch.testing.assert_close(actual, wanted[0], rtol=2e-5, atol=2e-5, equal_nan=True)


def check_attention_gradient(routines, query, key, value, mask, causal):
    operands = [each[None].contiguous() for each in (query, key, value)]
    settings = {"attn_mask": None if mask is None else mask[None].contiguous(), "scale": 0.2}
    saved = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, **settings)
    gradient = random_matrices(*query.shape, ["rows"])
    expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient[None].contiguous(), *operands, *saved, 0.0, causal, **settings
    )
    output = guarded(query.shape, (query[0].numel(), query.shape[2], 1)).copy_(saved[0][0])
    operands = (query, key, value, mask, output, gradient, saved[1][0, :, :, None])
    for actual, wanted in zip(routines.attention_gradient(operands, causal, 0.2, random.choice(TEAMS)), expected):
        assert_close(actual, wanted[0], 1e-5)


def random_heads(batches, queries, keys, depth):
    return [random_matrices(batches, positions, depth, ["rows"]) for positions in (queries, keys, keys)]


def test_attention_of_random_sizes(routines):
    for _ in range(150):
        batches, queries, keys = random_size(4), random_size(300), random_size(600)
        mask = random_matrices(batches, queries, keys, ["rows", "same rows", "same columns"])
        heads = random_heads(batches, queries, keys, random_size(70))
        check_attention(routines, *heads, random.choice((mask, None)), causal=random.random() < 0.4)


def test_attention_gradient_of_random_sizes(routines):
    for _ in range(100):
        batches, queries, keys = random_size(4), random_size(200), random_size(300)
        mask = random_matrices(batches, queries, keys, ["rows", "same rows", "same columns"])
        heads = random_heads(batches, queries, keys, random_size(70))
        check_attention_gradient(routines, *heads, random.choice((mask, None)), causal=random.random() < 0.5)


def test_attention_with_values_of_another_depth(routines):
    for queries in (1, 50):
        query, key, _ = random_heads(2, queries, 70, 24)
        value = random_matrices(2, 70, 41, ["rows"])
        expected = (0.2 * query.double() @ key.double().mT).softmax(-1) @ value.double()
        assert_close(routines.attention(query, key, value, None, False, 0.2, 2)[0], expected)


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("hidden", [-INF, torch.finfo(torch.float32).min])
def test_attention_with_masked_keys_and_rows(routines, queries, hidden):
    mask = torch.zeros(3, queries, 300)
    mask[0, -1], mask[1, :, :280], mask[2, :, 20:] = hidden, hidden, hidden
    check_attention(routines, *random_heads(3, queries, 300, 16), mask)
    check_attention_gradient(routines, *random_heads(3, queries, 300, 16), mask, causal=False)


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("scale", [1e30, -1e30, 0.0])
def test_attention_stays_finite_at_extreme_scales(routines, queries, scale):
    query, key, value = random_heads(2, queries, 300, 16)
    check_attention(routines, (8 * query).round(), (8 * key).round(), value, scale=scale)


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("operand", range(4))
def test_attention_passes_nan_on(routines, queries, operand):
    operands = [each.contiguous() for each in random_heads(2, queries, 300, 16)] + [torch.zeros(2, queries, 300)]
    operands[operand][0, 0, 3] = NAN
    check_attention(routines, *operands)


def test_routines_deliver_nothing_without_scratch(routines, monkeypatch):
    monkeypatch.setattr(routines, "out_of_memory", True)
    for rows in (1, 20):
        routines.matmul(torch.ones(1, rows, 9), torch.ones(1, 9, 20), 2)
        routines.attention(*random_heads(2, rows, 9, 8), None, False, 1.0, 2)
    routines.attention_gradient([torch.ones(2, 9, 9)] * 7, False, 1.0, 2)
    for groups in (1, 8):
        image, weight = torch.ones(1, 8, 9, 9), torch.ones(8, 8 // groups, 3, 3)
        routines.convolution(image, weight, 2, groups=groups)
        routines.weight_gradient(image, torch.ones(1, 8, 7, 7), weight, 1, 2, groups=groups)
        routines.packed(image.contiguous(memory_format=torch.channels_last), weight, 2, groups=groups)
