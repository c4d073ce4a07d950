"""The GEMM routine of every weight format against `packed_gemm`'s definition, on every path that can run here."""

import functools
import math
import os
import platform
import random
import shlex
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from torchkiln.torch_ext.graph.primitives import kiln
from torchkiln.torch_ext.targets import Extensions, extensions
from torchkiln.torch_ext.toolchain import ISAS, supported_isas
from torchkiln.torch_ext.toolchain.flags import INCLUDE_FOLDERS
from torchkiln.torch_ext.weights import operators  # noqa: F401  It defines `packed_gemm`.
from torchkiln.torch_ext.weights.formats import FORMATS

pytestmark = [pytest.mark.slow, pytest.mark.long]

COMPILER = shlex.split(os.environ.get("CXX", "g++"))
FLAGS = ["-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-Wno-psabi"]
FLAGS += [f"-I{folder}" for folder in INCLUDE_FOLDERS]
DOTS, EVERY = Extensions.BYTE_DOTS | Extensions.BFLOAT16_DOTS, ~Extensions(0)
CHOOSING = ["int8", "bfloat16-pairs", "int4", "int6", "int8-groups"]
MODELLED = [*COMPILER, "-DMODELLED"]
# The command that builds. Then the emulator, and each set of extensions that the driver is told of.
TARGETS = {
    isa.name: ([*COMPILER, "-Og", *isa.flags], [], {0, extensions() & DOTS, extensions()}) for isa in supported_isas()
}
TARGETS["avx512, modelled"] = ([*MODELLED, "-O0", "-DKILN_GENERIC", "-DKILN_EMULATE_AVX512"], [], {0, DOTS, EVERY})
if "avx2" in TARGETS:
    TARGETS["avx2, modelled"] = ([*MODELLED, "-O0", *ISAS["avx2"].flags], [], {EVERY})
if platform.machine() == "x86_64":
    CROSS = ["aarch64-linux-gnu-g++", "-Og", "-static"]
    TARGETS["neon, emulated"] = (CROSS, ["qemu-aarch64", "-cpu", "max"], {0, Extensions.BYTE_DOTS, EVERY})
NAMES = {
    "avx512, modelled": {"AMX", "AVX-512 VNNI", "AVX-512 BF16", "portable"},
    "avx2, modelled": {"AVX-VNNI", "portable"},
    "neon, emulated": {"i8mm", "sdot", "bfmmla", "bfdot", "portable"},
}
AGREES, LACKS_INSTRUCTIONS, DISAGREES = "012"


def problem(format, x, stored, kernel=1, stride=1, padding=0, dilation=1, groups=1, zero=0, ends=()):
    """What the driver reads, and the right sums. `x` has channels last."""
    experts, ends = max(len(ends), 1), torch.tensor(ends, dtype=torch.int32)
    panels, filters = format.pack(stored, groups * experts), len(stored) // experts
    window = ([each] * 2 for each in (kernel, stride, padding, dilation))
    sums = kiln.packed_gemm(
        x, panels, format.name, filters, *window, groups, zero, [0] * 3, ends if len(ends) else None
    )
    windows = [n for dim in (1, 2) for n in (x.shape[dim], sums.shape[dim], kernel, stride, padding, dilation)]
    sizes = len(x), groups, x.shape[3] * x.itemsize // 4, filters, *windows
    strides = (step * x.itemsize // 4 for step in x.stride()[:3])
    routine, rows = list(FORMATS).index(format.name), math.prod(sums.shape[:3])
    head = routine, random.choice((1, 2, 3)), x.nbytes, panels.nbytes, rows
    words = *head, *sizes, 0, *strides, 0, 0, random.choice((0, 2, 3)), 0, zero * 0x01010101, 0, len(ends), *[0] * 6
    data = (each.flatten().view(torch.uint8).numpy().tobytes() for each in (x, panels, ends))
    return struct.pack(f"{len(words)}q", *words) + b"".join(data), sums.flatten(), format.name


def size(largest):
    return round(largest ** random.random())


def activations(format, *shape):
    return (
        torch.randint(256, shape).byte()
        if format.activations == torch.uint8
        else torch.randn(shape).to(format.activations)
    )


def elements(format, filters, depth):
    rows = format.padded(torch.randn(filters, depth))
    if format.encode:
        return format.encode(rows)[0]
    if format.storage.is_floating_point:
        return rows.to(format.storage)
    header = torch.randn(filters, rows.shape[1] // 32, 2).view(torch.uint8)
    return torch.cat([header, torch.randint(256, (*header.shape[:2], 16)).byte()], 2).flatten(1)


def random_convolution(format):
    groups, channels, kernel = random.choice((1, 1, 2)), 4 * size(12), random.choice((1, 1, 3))
    x = activations(format, size(2), 4 + size(4), 4 + size(9), groups * channels)
    window = kernel, random.choice((1, 2)), random.randrange(3), random.choice((1, 2))
    zero = random.randrange(256) * (format.activations == torch.uint8)
    return problem(format, x, elements(format, groups * size(90), kernel**2 * channels), *window, groups, zero)


def product(format, rows, depth, columns, ends=()):
    stored = elements(format, max(len(ends), 1) * columns, depth)
    return problem(format, activations(format, 1, 1, rows, depth), stored, ends=ends)


def extremes():
    """Each pair of extreme bytes in every place of a word, and the deepest sum that fits."""
    patterns = torch.cartesian_prod(*[torch.arange(2)] * 4)
    for depth in 4, 65_792:
        rows = torch.cat([patterns * 255, patterns + 127]) if depth == 4 else patterns[[0, 5, 15]] * 255
        x, weight = rows.repeat(1, depth // 4).byte(), (patterns * 255 - 128).repeat(1, depth // 4).char()
        yield problem(FORMATS["int8"], x[None, None], weight)
    for name in "int4", "int6", "int8-groups":  # A lone activation is rotated into 32 of the greatest size.
        x = torch.eye(64)[[0, 31, 32]] * torch.tensor([[1], [-1], [1]])
        yield problem(FORMATS[name], x[None, None], torch.full((16, FORMATS[name].group_elements), 255).byte())


@functools.cache
def problems():
    found = list(extremes())
    for format in FORMATS.values():
        found += [product(format, rows, 4 * size(80), size(100)) for rows in range(1, 14)]
        found += [product(format, *sizes) for sizes in ((1, 2560, 70), (1, 640, 1150), (100, 1152, 40), (230, 64, 300))]
        found += [product(format, rows, 200, 40) for rows in (16, 17, 33, 47)]
        found += [product(format, 30, 128, 40, ends=[0, 9, 9, 10, 28])]
        found += [random_convolution(format) for _ in range(0 if format.rotates else 12)]
    return found


def source(folder):
    routines = [format.routine for format in FORMATS.values()]
    lines = [f'#include "{name}.cpp"' for name in routines]
    lines += [f"#define ROUTINES {', '.join(f'kiln_{name}' for name in routines)}"]
    lines += [f"#define JUDGES {', '.join(f'kiln_judge_{FORMATS[name].routine}' for name in CHOOSING)}"]
    (folder / "formats.h").write_text("\n".join(lines))
    return [f"-I{folder}", Path(__file__).with_name("microkernels_driver.cpp")]


def verdicts(command, choice):
    lines = subprocess.check_output([*command, str(int(choice)), "list"], text=True).splitlines()
    return {tuple(line.split(",")) for line in lines}


def check_sums(command, choice, formats):
    given, expected, names = zip(*(each for each in problems() if each[2] in formats))
    printed = subprocess.check_output([*command, str(int(choice))], input=b"".join(given))
    results = torch.frombuffer(bytearray(printed), dtype=torch.int32).split([len(each) for each in expected])
    for sums, wanted, name in zip(results, expected, names):
        tolerance = 1e-5 * wanted.abs().max().item() if wanted.is_floating_point() else 0
        torch.testing.assert_close(sums.view(wanted.dtype), wanted, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_the_definitions(target, tmp_path, monkeypatch):
    build, emulator, choices = TARGETS[target]
    if missing := [program for program in (build[0], *emulator[:1]) if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    subprocess.run([*build, *FLAGS, *source(tmp_path), "-o", tmp_path / "driver"], check=True)
    command = [*emulator, tmp_path / "driver"]
    # One that failed its own check would be passed over below.
    found = verdicts(command, max(choices))
    assert DISAGREES not in {verdict for _, verdict in found}
    assert target not in NAMES or found == {(name, AGREES) for name in NAMES[target]}
    for choice in choices:
        check_sums(command, choice, CHOOSING if choice else FORMATS)
    if target == "avx2, modelled":
        monkeypatch.setenv("BROKEN_INSTRUCTIONS", "1")
        assert ("AVX-VNNI", DISAGREES) in verdicts(command, EVERY)
        check_sums(command, EVERY, ["int8"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="not x86")
@pytest.mark.parametrize(
    ("isa", "name", "instructions"),
    [
        ("avx2", "int8", ["{vex} vpdpbusd"]),
        ("avx512", "int8", ["vpdpbusd", "ldtilecfg", "tileloadd", "tdpbusd %tmm7,%tmm5,%tmm3", "tilestored"]),
        ("avx512", "bfloat16-pairs", ["vdpbf16ps", "tdpbf16ps %tmm6,%tmm4,%tmm0", "tilezero", "tilerelease"]),
    ],
)
def test_x86_instructions_assemble(isa, name, instructions, tmp_path):
    [path] = (path for folder in INCLUDE_FOLDERS for path in folder.glob(f"{FORMATS[name].routine}.cpp"))
    subprocess.run([*COMPILER, "-O0", *ISAS[isa].flags, *FLAGS, "-c", path, "-o", tmp_path / "o"], check=True)
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "o"], text=True)
    assert [each for each in instructions if each not in listing] == []
