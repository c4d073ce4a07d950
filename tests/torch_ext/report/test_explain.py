"""`explain` measures everything, and leaves what one forward call would."""

import copy
import gc
import re
import weakref

import torch
from torch import nn

from torchkiln.torch_ext import driver, explain, recording
from torchkiln.torch_ext.options import Options
from torchkiln.torch_ext.probes import timing
from torchkiln.torch_ext.probes.wording import short_line
from torchkiln.torch_ext.report.summary import by_time


@torch.library.custom_op("test_explain::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def test_each_launch_and_fallback_gets_its_own_time(monkeypatch):
    def model(x, w):
        return torch.ops.test_explain.opaque((x @ w) @ w).exp()

    def clock():
        """The steps of a run take 1, 2, 3 and 10 seconds, and the whole graph 12."""
        while True:
            for seconds in 1, 2, 3, 10, 12:
                yield from (0, seconds)

    ticks = clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(timing, "monotonic", lambda: 0)
    report = explain(model, torch.randn(8, 8), torch.randn(8, 8))
    [graph] = report.graphs
    assert [kernel.seconds for kernel in report.kernels] == [1, 2, 10]
    assert (report.fallbacks[0].seconds, graph.seconds) == (3, 12)
    assert [(len(each.all), each.share) for each in by_time(graph.kernels, graph)] == [(1, 10 / 16), (2, 3 / 16)]
    assert str(report).index("10.00 s  62.5%    1 x exp") < str(report).index("3.00 s  18.8%    2 x mm")


def test_the_effects_are_those_of_one_forward_call():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    twin, source = copy.deepcopy(model), torch.randn(6, 8, requires_grad=True)
    x = source.exp()
    torch.manual_seed(1)
    report = explain(model, x)
    state = torch.get_rng_state()
    torch.manual_seed(1)
    torch.compile(twin, backend="kiln")(x)

    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert all(kernel.seconds > 0 for kernel in report.kernels)
    assert all(each.grad is None for each in (source, *model.parameters()))
    x.sum().backward()
    assert torch.equal(source.grad, x)


def test_a_graph_that_prints_runs_once(capfd):
    def model(x):
        torch.ops.aten._print("said once")
        return x.cos()

    [kernel] = explain(model, torch.ones(3), options={"check": True}).kernels
    assert kernel.seconds is None
    assert capfd.readouterr().out.count("said once") == 1


def test_what_dynamo_leaves_to_eager_is_reported_with_the_reason(tmp_path):
    recurrent = nn.GRU(4, 4)
    report = explain(lambda x: recurrent(x.sin())[0], torch.randn(3, 2, 4))
    report.save(tmp_path / "page.html")
    assert "allow_rnn" in str(report) and "allow_rnn" in (tmp_path / "page.html").read_text()
    assert explain(torch.sin, torch.randn(3)).breaks == []


def test_each_graph_break_is_in_the_headline_with_its_line_on_every_call(tmp_path):
    @torch.compiler.disable
    def opaque(x):
        return x.tanh()

    def looping(x):  # Dynamo gives up on the whole of this function.
        for _ in range(2):
            x = x.cos()
            torch._dynamo.graph_break()
        return x

    def model(x):
        x = opaque(x.sin())
        if x.sum() > 0:
            x = x + 1
        return looping(x) * 2

    torch.compile(model, backend="kiln")(torch.ones(3))
    for _ in range(2):
        report = explain(model, torch.ones(3))
        headline = str(report).partition("\n\n")[0]
        assert headline.startswith("Part of the program runs in eager")
        for code in "x = opaque(x.sin())", "if x.sum() > 0:", "torch._dynamo.graph_break()":
            assert len(re.findall(rf"test_explain.py:\d+: {re.escape(code)}\n +\w", headline)) == 1
        report.save(tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert "every operator runs in generated code" not in page
        assert page.index("x = opaque(x.sin())") < page.index("<section")


def test_a_graph_that_the_backend_leaves_to_eager_is_a_break():
    memory = torch.ones(6)
    [text] = explain(lambda a, b: a.mul_(2) + b, memory[:4], memory[2:]).breaks
    assert "test_explain.py" in text and "overlaps another" in text


def test_recording_ends_with_its_block():
    with recording({"disable": ["cse"]}) as report:
        torch.compile(lambda x: x.exp() + x.exp(), backend="kiln")(torch.ones(3))
    torch.compile(lambda x: x.cos(), backend="kiln")(torch.ones(3))
    [kernel] = report.kernels
    assert kernel.operators.count("aten.exp.default") == 2


def test_a_plain_compile_keeps_nothing_for_reports():
    seen = []

    def observe(compilation):
        assert compilation.history.versions == []
        seen.append(weakref.ref(compilation))

    compiled = torch.compile(torch.cos, backend=lambda *graph: driver.compile_dynamo_graph(*graph, Options(), observe))
    compiled(torch.ones(3))
    gc.collect()
    assert [each() for each in seen] == [None]


def test_paths_are_short(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert short_line(f"{tmp_path}/models/net.py:3: y = f(x)") == "models/net.py:3: y = f(x)"
    assert short_line("/env/lib/site-packages/timm/mlp.py:40: x = x / 2") == "timm/mlp.py:40: x = x / 2"


def test_kernels_and_layers_are_named_by_module_and_timed_beside_a_factorization(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(*x)) for x in ((96, 64), (64, 32)))

        def forward(self, x):
            return torch.linalg.inv(self.blocks[1](self.blocks[0](x)))

    with torch.no_grad():
        report = explain(Model(), torch.randn(32, 96), options={"quantize": "int8"})
    assert [(x.module, x.weight) for x in report.layers] == [("blocks.0.0", [64, 96]), ("blocks.1.0", [32, 64])]
    assert {"blocks.0.0", "blocks.1.0"} <= {path for kernel in report.kernels for path in kernel.modules}
    assert all(each.seconds for each in (*report.kernels, *report.fallbacks, *report.graphs))
    report.save(tmp_path / "report.html")
    assert "<b>blocks.0.0" in (tmp_path / "report.html").read_text()
