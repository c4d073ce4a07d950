"""`mode="reduce-overhead"`. Without a GPU, a stand-in records launches with their addresses, as a CUDA graph does."""

import copy
import ctypes
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from torchkiln.torch_ext import devices
from torchkiln.torch_ext.runtime import graph_outputs
from torchkiln.torch_ext.runtime.arena import span_of
from torchkiln.torch_ext.runtime.gpu.interpreter import Interpreter
from torchkiln.torch_ext.torch_compat import TorchDispatchMode

from ..harness import Compiled, assert_close


def by_address(tensor):
    """A graph keeps none of its operands alive."""
    memory = (ctypes.c_char * (span_of(tensor) * tensor.itemsize)).from_address(tensor.data_ptr())
    with no_dispatch():
        return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class Recorder(Interpreter):
    def __init__(self):
        self.replaying, self.work, self.memory = threading.RLock(), None, []

    def allocate(self, *layout):
        tensor = Interpreter.allocate(*layout)
        if self.is_capturing():
            self.memory.append(tensor)
        return tensor

    def load(self, *what):
        start = super().load(*what)
        return lambda *arguments: self.issue(functools.partial(start, *arguments))

    def issue(self, launch):
        self.work.append(launch) if self.is_capturing() else launch()

    def is_capturing(self):
        return self.work is not None

    def current_stream(self):
        return 0

    def follow_last_replay(self):
        pass

    def capture(self, run, shares_memory):
        work, memory = [], self.memory
        self.work = work

        class Library(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                if operator.is_view:
                    return operator(*args, **kwargs)
                result = kwargs["out"] if "out" in kwargs else operator(*args, **kwargs)
                memory.append(result.untyped_storage())
                target, args, kwargs = tree_map_only(torch.Tensor, by_address, (result, args, kwargs))
                work.append(lambda: target.copy_(operator(*args, **kwargs)))
                return result

        with Library():
            results = run()
        self.work = None
        return lambda: [launch() for launch in work], results


@pytest.fixture
def captures(device, monkeypatch):
    graphs = devices.device_for(device) if device.type == "cuda" else Recorder()
    monkeypatch.setattr(devices, "device_for", lambda _: graphs)
    made, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *what: made.append(what[1]) or capture(*what))
    return made


def replayed(function, **settings):
    return Compiled(function, mode="reduce-overhead", **settings)


def network(device):
    return nn.Sequential(nn.Linear(12, 20), nn.LayerNorm(20), nn.GELU(), nn.Linear(20, 3)).to(device)


@torch.no_grad()
def test_outputs_stay_valid_after_later_calls(device, captures):
    model = network(device)
    compiled, batches = replayed(model), [torch.randn(5, 12, device=device) for _ in range(6)]
    for result, x in zip([compiled(x) for x in batches], batches):
        assert_close(result, model(x))
    assert len(captures) == 1


@torch.no_grad()
def test_changed_and_replaced_weights_are_seen(device, captures):
    model, x = network(device), torch.randn(5, 12, device=device)
    compiled = replayed(model)
    for step in range(8):
        model[0].weight.mul_(-1.5)
        if step == 4:
            model[3].weight.data = torch.randn_like(model[3].weight)
        assert_close(compiled(x), model(x))
    assert len(captures) == 2


def test_an_input_that_stayed_in_place_may_move(device, captures):
    compiled, inputs = replayed(lambda x: x.softmax(0) * 2), [torch.randn(9, device=device) for _ in range(3)]
    for number in 0, 0, 0, 1, 2, 0:
        assert_close(compiled(inputs[number]), inputs[number].softmax(0) * 2)
    assert len(captures) == 2


def test_a_threads_first_call_captures_nothing(device, captures):
    compiled, x = replayed(lambda x: x.softmax(0)), torch.randn(9, device=device)
    compiled(x)
    with ThreadPoolExecutor(1) as other:
        for count in 0, 1, 1:
            assert_close(other.submit(compiled, x).result(), x.softmax(0))
            assert len(captures) == count


def test_writes_to_inputs_and_aliasing(device, captures):
    def function(x, total):
        total.add_(x.sum(0))
        y = x.t() * 2
        return y, y[1:], x[2], y

    compiled, kept = replayed(function), []
    for _ in range(4):
        kept.append(torch.randn(4, 6, device=device))
        compiled.check(kept[-1], torch.randn(6, device=device))
    total, x = torch.zeros(6, device=device), torch.ones(4, 6, device=device)
    for _ in range(5):
        compiled(x, total)
    assert total.tolist() == [20] * 6
    assert captures


def test_each_size_has_a_graph(device, captures):
    compiled = replayed(lambda x: (x * x.shape[0]).softmax(1), dynamic=True)
    inputs = [torch.randn(rows, 7, device=device) for rows in (3, 5, 3, 5, 5, 3)]
    for x in inputs:
        assert_close(compiled(x), (x * len(x)).softmax(1))
    assert (len(compiled.compilations), len(captures)) == (1, 2)


def test_each_replay_draws_anew(device, captures):
    compiled, x = replayed(lambda x: F.dropout(x, 0.5)), torch.ones(500, device=device)
    assert len({tuple(compiled(x).tolist()) for _ in range(5)}) == 5
    assert len(captures) == 1


def test_training_with_several_forward_passes_pending(device, captures):
    mine = network(device)
    theirs, compiled = copy.deepcopy(mine), replayed(mine)
    batches = [torch.randn(5, 12, device=device) for _ in range(4)]
    for model, forward in (mine, compiled), (theirs, theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            for loss in [forward(x).square().sum() for x in batches]:
                loss.backward()
            optimizer.step()
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    assert len(captures) >= 2


def test_saved_tensors_are_lent_until_a_call_finds_them_in_use(device, captures):
    model, addresses = network(device), []
    compiled, batches = replayed(model), [torch.randn(5, 12, device=device) for _ in range(7)]

    def gradients(result):
        return torch.autograd.grad(result.square().sum(), list(model.parameters()))

    for x in batches[:5]:
        result = compiled(x)
        addresses.append({each.data_ptr() for each in result.grad_fn.saved_tensors} - {x.data_ptr()})
        torch.testing.assert_close(gradients(result), gradients(model(x)), rtol=1e-4, atol=1e-5)
    assert addresses[2] == addresses[3] == addresses[4]
    before = len(captures)
    pending = [compiled(x) for x in batches[5:]]
    assert len(captures) == before + 1
    for result, x in zip(pending, batches[5:]):
        torch.testing.assert_close(gradients(result), gradients(model(x)), rtol=1e-4, atol=1e-5)


def test_few_sizes_lend_and_none_under_hooks(device, captures):
    compiled = replayed(network(device), dynamic=True)
    for rows in 2, 2, 4, 4, 5, 5:
        compiled(torch.randn(rows, 12, device=device))
    with torch.autograd.graph.save_on_cpu():
        compiled(torch.randn(2, 12, device=device))
    assert captures == [False, False, True, True]  # Whether each shares its memory.


def test_what_may_wait_for_the_device_runs_without_a_graph(device, captures, caplog):
    compiled, x = replayed(lambda x: torch.linalg.inv(x + 1) * 2), torch.eye(3, device=device)
    for _ in range(3):
        assert_close(compiled(x), torch.linalg.inv(x + 1) * 2)
    assert not captures
    assert "without a CUDA graph" in caplog.text and "linalg_inv" in caplog.text


def test_a_capture_that_fails_leaves_the_plain_run(device, monkeypatch, caplog):
    graphs, attempts = devices.device_for(device) if device.type == "cuda" else Recorder(), []
    monkeypatch.setattr(devices, "device_for", lambda _: graphs)

    def refused():
        attempts.append(1)
        if device.type == "cuda":
            torch.ones(1, device=device).item()  # Waiting for the device ends a capture.
        raise RuntimeError("operation not permitted when stream is capturing")

    capture = graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *_: capture(refused, True) if device.type == "cuda" else refused())
    compiled, x = replayed(lambda x: x.softmax(0)), torch.randn(9, device=device)
    for _ in range(4):
        assert_close(compiled(x), x.softmax(0))
    assert len(attempts) == 1 and "capturing it failed" in caplog.text
    assert torch.rand(3, device=device).shape == (3,)


def test_unsigned_words_are_copied_as_signed_ones(monkeypatch):
    seen, copy_each = [], graph_outputs.copy_each
    monkeypatch.setattr(graph_outputs, "copy_each", lambda to, of: seen.append(to[0].dtype) or copy_each(to, of))
    seeds = torch.tensor([2**64 - 1, 5], dtype=torch.uint64)
    graph_outputs.copy_all([(copied := torch.empty_like(seeds), seeds)])
    assert copied.tolist() == seeds.tolist() and seen == [torch.int64]
