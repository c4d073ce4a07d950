"""Choices by timing, with a clock that the test sets."""

import pytest
import torch

from torchkiln.torch_ext import devices
from torchkiln.torch_ext.runtime.gpu.interpreter import Interpreter

from ..harness import check


class Timed(Interpreter):
    """The candidate at position `fastest` wins."""

    max_programs = None

    def __init__(self, identity, fastest):
        self.identity, self.fastest, self.timed, self.started = identity, fastest, 0, []

    def can_time(self):
        return True

    def seconds(self, run, mode):
        run()
        self.timed += 1
        return 1.0 if self.timed - 1 == self.fastest else 2.0

    def load(self, function, variant, programs):
        start = super().load(function, variant, programs)
        return lambda *arguments: self.started.append((function.name, variant.shape)) or start(*arguments)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))

    def run(device, function, *args, mode="max-autotune"):
        torch._dynamo.reset()
        monkeypatch.setattr(devices, "device_for", lambda _: device)
        check(function, *args, mode=mode)
        return device

    return run


def test_the_winner_runs_and_is_remembered_for_its_device(tuned):
    arguments = (lambda x: x.softmax(1)), torch.randn(64, 100)
    first = tuned(Timed("one", fastest=1), *arguments)
    assert first.timed > 2 and first.started[-1] == first.started[1] != first.started[0]
    again = tuned(Timed("one", fastest=0), *arguments)
    assert again.timed == 0 and again.started == first.started[-1:]
    other = tuned(Timed("another", fastest=0), *arguments)
    assert other.timed == first.timed and other.started[-1] == first.started[0]


@pytest.mark.parametrize("winner", ["finish", "matmul"])
def test_the_fused_product_competes_with_the_library(winner, tuned):
    device = Timed("one", None)
    device.seconds = lambda run, mode: run() or (1.0 if device.started[-1][0].startswith(winner) else 2.0)
    tuned(device, lambda x, w: (x @ w).relu(), torch.randn(40, 30), torch.randn(30, 50), mode="default")
    assert {name.split("_")[0] for name, _ in device.started} == {"finish", "matmul"}
    assert device.started[-1][0].startswith(winner)


def test_a_kernel_that_changes_its_input_runs_once(tuned):
    device = tuned(Timed("one", 0), lambda x: x.mul_(2), torch.randn(64, 100))
    assert (device.timed, len(device.started)) == (0, 1)


def test_deterministic_algorithms_leave_products_to_the_library(tuned, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    device = tuned(Timed("one", 1), lambda x: (x @ x).relu(), torch.randn(40, 40), mode="default")
    assert device.timed == 0 and [name[:6] for name, _ in device.started] == ["finish"]
