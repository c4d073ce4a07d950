"""Compiled calls on any number of threads, beside other calls, in forked children and on other systems."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from torchkiln.torch_ext.system import core_quota

from .harness import Compiled, assert_close

pytestmark = pytest.mark.slow

on_linux = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two Linux cores"
)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.layer = nn.Conv2d(3, 64, 3), nn.TransformerEncoderLayer(64, 2, 96, 0, batch_first=True)

    def forward(self, x):
        y = self.layer(self.convolution(x).flatten(2).mT)
        return y, y.sum(1)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_a_thousand_runs_give_the_same_bits(freeze, set_threads):
    model, x = Mixed().train(), torch.randn(1, 3, 10, 12)
    compiled, expected = Compiled(model, freeze=freeze), model(x)
    compiled(x)
    for threads in 1, 2, 3, 7, 64:
        set_threads(threads)
        first = compiled(x)
        assert_close(first[0], expected[0])
        assert all(all(map(torch.equal, compiled(x), first)) for _ in range(1000))


@torch.no_grad()
@pytest.mark.parametrize("threads", [2, 5])
def test_parts_that_cut_a_group_of_filters(threads, set_threads):
    set_threads(threads)
    Compiled(nn.Conv2d(768, 1536, 1, groups=3), freeze=True).check(torch.randn(1, 768, 7, 7))


@torch.no_grad()
def test_calls_that_share_the_cores_give_the_bits_of_a_lone_one(set_threads):
    set_threads(2)
    compiled, x = Compiled(Mixed().train()), torch.randn(2, 3, 20, 20)
    alone = compiled(x)[0]
    with ThreadPoolExecutor(4) as pool:
        assert all(each[0].equal(alone) for each in pool.map(torch.no_grad()(compiled), [x] * 200))


def test_all_threads_flush_denormals_if_the_caller_does(set_threads):
    set_threads(2)
    compiled, x = Compiled(lambda x: x * 1e-20), torch.full((1 << 22,), 1e-20)
    assert compiled(x).view(torch.int32).all()
    try:
        torch.set_flush_denormal(True)
        assert not any(compiled(x).view(torch.int32).any() for _ in range(10))
    finally:
        torch.set_flush_denormal(False)
    assert compiled(x).view(torch.int32).all()


PRELUDE = """
import os, signal, time, torch
def count_threads(): return len(os.listdir("/proc/self/task"))
function = lambda x: (x.sigmoid() * x + 1).relu().sigmoid()
x = torch.randn(30_000)  # ATen leaves so few to one thread.
def check(): assert (compiled(x) - function(x)).abs().max() < 1e-6
compiled = torch.compile(function, backend="kiln")
"""


def run(program, before="", **settings):
    environment = os.environ | {"OMP_NUM_THREADS": "2", **settings}
    source = textwrap.dedent(before) + PRELUDE + textwrap.dedent(program)
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@on_linux
@pytest.mark.parametrize("has_openmp", [True, False])
def test_threads_follow_the_affinity_mask_rest_when_idle_and_survive_a_fork(has_openmp, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {shutil.which("g++")} "$@"\n')
    compiler.chmod(0o755)
    program = f"""
        check()
        time.sleep(0.2)
        used = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - used < 0.03
        for cores in (2, 1) if {has_openmp} else (2,):
            if not (child := os.fork()):
                signal.alarm(60)
                os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
                time.sleep(0.2)
                check()
                os._exit(count_threads())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == cores
            check()
    """
    run(program, **{} if has_openmp else {"CXX": str(compiler)})


@on_linux
def test_a_child_may_make_the_first_call():
    program = """
        torch.ones(1 << 20).sin()
        if not (child := os.fork()):
            signal.alarm(120)
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run(program)


@on_linux
def test_surplus_threads_of_aten_are_left_alive():
    program = """
        torch.set_num_threads(2 * os.cpu_count())
        check(), torch.ones(1 << 24).sin()
        threads = set(os.listdir("/proc/self/task"))
        for _ in range(20):
            check(), torch.ones(1 << 20).sin()
        assert set(os.listdir("/proc/self/task")) <= threads
    """
    run(program, OMP_WAIT_POLICY="passive")


def test_without_what_windows_lacks():
    before = """
        import mmap, os, signal, torch, torch._dynamo, filelock, psutil
        del os.register_at_fork, os.sched_getaffinity, signal.pthread_kill
        del mmap.MAP_PRIVATE, mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED
        from torchkiln.torch_ext import Engine, targets
        import torchkiln.data, torchkiln.tuning.workers.processes
        from torchkiln.torch_ext.toolchain import current_isa, isa
        best, found = current_isa(), targets.extensions()
        targets._cpu_facts = dict
        targets.cpu_features.cache_clear(), isa.supported_isas.cache_clear()
        assert (current_isa(), targets.extensions()) == (best, found)
    """
    program = """
        check()
        layer, rows = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(3, 64)
        torch.testing.assert_close(torch.compile(layer, backend="kiln", options={"freeze": True})(rows), layer(rows))
    """
    run(program, before)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/seen/from/outside", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("4:cpu:/\n3:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota(membership, files, cores, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert core_quota(tmp_path / "membership", tmp_path) == cores
