"""The routines on bytes and bfloat16 against integer arithmetic, exactly, on every path that can run here."""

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
import torch.nn.functional as F

from torchkiln.torch_ext.graph.narrow import pack_words
from torchkiln.torch_ext.toolchain import ISAS, supported_isas
from torchkiln.torch_ext.toolchain.flags import INCLUDE_FOLDERS

COMPILER = shlex.split(os.environ.get("CXX", "g++"))
# The command that builds, and those that run the result.
TARGETS = {isa.name: ([*COMPILER, *isa.flags], [[]]) for isa in supported_isas()}
for name in TARGETS.keys() & {"avx512", "neon"}:
    TARGETS[f"{name} without dot products"] = ([*COMPILER, *ISAS[name].flags, "-DKILN_NO_DOT_PRODUCTS"], [[]])
if platform.machine() == "x86_64":  # The second processor has no dot products.
    emulators = [["qemu-aarch64", "-cpu", cpu] for cpu in ("max", "cortex-a53")]
    TARGETS["neon, emulated"] = (["aarch64-linux-gnu-g++", "-static"], emulators)
TYPES = [(torch.uint8, torch.int8), (torch.float32, torch.int8), (torch.bfloat16, torch.bfloat16)]


def problem(routine, x, weight, stride=1, padding=0, dilation=1, groups=1, zero=0):
    """What the driver reads, and the right sums. `x` and `weight` are integers, with channels last."""
    padded = F.pad(x.permute(0, 3, 1, 2), [padding] * 4, value=zero)
    expected = F.conv2d(padded, weight.permute(0, 3, 1, 2), None, stride, 0, dilation, groups).permute(0, 2, 3, 1)
    x, packed = x.to(TYPES[routine][0]), pack_words(weight.to(TYPES[routine][1]), groups)
    windows = [
        n for dim in (1, 2) for n in (x.shape[dim], expected.shape[dim], weight.shape[dim], stride, padding, dilation)
    ]
    sizes = len(x), groups, x.shape[3] * x.itemsize // 4, len(weight), *windows
    strides = (step * x.itemsize // 4 for step in x.stride()[:3])
    head = routine, random.choice((1, 2, 3)), x.nbytes, packed.nbytes, math.prod(expected.shape[:3])
    words = *head, *sizes, 0, *strides, 0, 0, random.choice((0, 2, 3)), 0, zero * 0x01010101, *[0] * 6
    data = (each.contiguous().view(torch.uint8).numpy().tobytes() for each in (x, packed))
    return struct.pack(f"{len(words)}q", *words) + b"".join(data), expected.flatten(), routine


def random_problem(routine):
    def size(largest):
        return round(largest ** random.random())

    groups, channels, kernel = random.choice((1, 1, 2)), 4 * size(12), random.choice((1, 1, 3))
    most = 256 if routine == 0 else 16  # Floats then hold every sum exactly.
    x = torch.randint(most, (size(2), 4 + size(4), 4 + size(9), groups * channels))
    weight = torch.randint(-128, 128, (groups * size(90), kernel, kernel, channels))
    window = random.choice((1, 2)), random.randrange(3), random.choice((1, 2))
    return problem(routine, x, weight, *window, groups, zero=random.randrange(256) * (routine == 0))


def extremes():
    """Each pair of extreme bytes in every place of a word, and the deepest sum that fits."""
    patterns = torch.cartesian_prod(*[torch.arange(2)] * 4)
    for depth in 4, 65_792:
        rows = torch.cat([patterns * 255, patterns + 127]) if depth == 4 else patterns[[0, 5, 15]] * 255
        yield problem(
            0, rows.repeat(1, depth // 4)[None, None], (patterns * 255 - 128).repeat(1, depth // 4)[:, None, None]
        )


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_exact(target, tmp_path):
    build, runners = TARGETS[target]
    if missing := [program for program in (build[0], *runners[0][:1]) if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    flags = ["-O1", "-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-Wno-psabi", *(f"-I{x}" for x in INCLUDE_FOLDERS)]
    subprocess.run(
        [*build, *flags, Path(__file__).with_name("narrow_driver.cpp"), "-o", tmp_path / "driver"], check=True
    )
    problems = [*extremes(), *(random_problem(routine) for routine in [0] * 40 + [1, 2] * 15)]
    for runner in runners:
        printed = subprocess.check_output([*runner, tmp_path / "driver"], input=b"".join(each[0] for each in problems))
        results = torch.frombuffer(bytearray(printed), dtype=torch.int32).split([len(each[1]) for each in problems])
        for sums, (_, expected, routine) in zip(results, problems):
            assert torch.equal((sums.view(torch.float32) if routine else sums).long(), expected)
