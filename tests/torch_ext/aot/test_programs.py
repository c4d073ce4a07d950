"""What a loaded program takes and gives."""

import collections
import copy
import dataclasses
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

from benchmarks import accuracy
from torchkiln.torch_ext import export, load
from torchkiln.torch_ext.backend import backend

from ..harness import Compiled, assert_close

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def reloaded(tmp_path):
    def run(model, args, **settings):
        export(model, args, tmp_path / "model.kiln", **settings)
        return load(tmp_path / "model.kiln")

    return run


@pytest.mark.slow
def test_a_transformer_at_any_batch_and_length(reloaded):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=90, **sizes)).eval()
    dims = {0: Dim("batch"), 1: Dim("length", max=512)}
    example = {"input_ids": torch.randint(90, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.long)}
    program = reloaded(model, (), kwargs=example, dynamic_shapes=dict.fromkeys(example, dims))
    for shape in (1, 1), (1, 70), (5, 3):
        given = {
            "attention_mask": torch.arange(shape[1]).expand(shape).lt(50).long(),
            "input_ids": torch.randint(90, shape),
        }
        actual, expected = program(**given), model(**given)
        assert type(actual) is type(expected) and list(actual) == ["last_hidden_state", "pooler_output"]
        assert all(accuracy.relative_error(actual[name], expected[name]) < 1e-5 for name in actual)
    assert "packed_gemm" in program.graph
    with pytest.raises(ValueError, match=r"input_ids has shape \[1, 600\], but its dimension 1 must be from 1 to 512"):
        program(**dict.fromkeys(example, torch.ones(1, 600, dtype=torch.long)))
    with pytest.raises(
        ValueError, match=r"attention_mask has shape \[2, 8\], but must have \[2, 9\] .*input_ids.shape\[1\]"
    ):
        program(**example | {"attention_mask": example["attention_mask"][:, 1:]})
    with pytest.raises(IndexError, match="index out of range"):
        program(**example | {"input_ids": example["input_ids"] + 90})


def test_images_of_any_size_and_layout(reloaded):
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)).eval()
    program = reloaded(model, torch.randn(2, 3, 21, 25), dynamic_shapes=(dict.fromkeys((0, 2, 3), Dim.DYNAMIC),))
    turned = torch.randn(3, 30, 17, 3, requires_grad=True).permute(0, 3, 1, 2)
    for x in torch.randn(1, 3, 40, 9), turned, torch.randn(1, 1, 9, 9).expand(2, 3, 9, 9):
        assert accuracy.relative_error(result := program(x), model(x)) < 1e-5
        assert not result.requires_grad


def test_nested_arguments_and_results(reloaded):
    def function(pair, scale, *, extras):
        total = (pair[0] + pair[1]) * scale
        return {"pair": Pair(total, [extras["bias"].exp(), None]), 3: total.topk(2), "name": "text", "same": pair[0]}

    args, kwargs = ([torch.randn(4), torch.randn(4)], 2.5), {"extras": {"bias": torch.randn(3), "flag": True}}
    program = reloaded(function, args, kwargs=kwargs)
    actual, expected = program(args[0], scale=2.5, **kwargs), function(*args, **kwargs)
    assert actual.pop("name") == expected.pop("name") and actual["pair"].second[1] is None
    torch.testing.assert_close(actual, expected)
    assert torch.equal(actual[3].indices, expected[3].indices)
    for call, message in [
        (lambda: program(args[0], 3.0, **kwargs), "scale was 2.5 when the program was exported"),
        (lambda: program(args[0][:1], 2.5, **kwargs), "pair must be a sequence of 2"),
        (lambda: program(*args, extras={}), "extras must be a mapping of"),
        (lambda: program(*args), r"takes the arguments \['pair', 'scale', 'extras'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    model, path = nn.Linear(6, 20), tmp_path_factory.mktemp("linear") / "model.kiln"
    export(torch.compile(model, backend=backend), (torch.randn(2, 6),), path)
    return model, load(path)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(3, 6), r"input has shape \[3, 6\], but must have \[2, 6\] \(no dimension was exported as dynamic"),
        (torch.ones(6), "must have 2 dimensions"),
        (torch.ones(2, 6).double(), "has dtype torch.float64, but must have torch.float32"),
        (torch.ones(2, 6).numpy(), "must be a tensor, not ndarray"),
        (torch.ones(2, 6, device="meta"), "on the CPU"),
        (torch.ones(2, 6).to_sparse(), "dense"),
        (None, "not NoneType"),
    ],
)
def test_a_wrong_input_is_named(linear, x, message):
    _, program = linear
    program(torch.ones(2, 6))
    with pytest.raises((TypeError, ValueError), match=message):
        program(x)


def test_threads_share_a_program(linear):
    model, program = linear
    inputs = [torch.randn(2, 6) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, list(pool.map(program, inputs))):
            assert_close(result, model(x).detach())


def test_what_tracing_assumed_is_checked(reloaded):
    program = reloaded(lambda x: x * 2 if x.shape[0] > 10 else -x, (torch.ones(20),), dynamic_shapes=({0: Dim.AUTO},))
    assert program(torch.ones(11)).sum() == 22
    with pytest.raises(ValueError, match=r"at least 11|> 10"):
        program(torch.ones(10))

    program = reloaded(lambda x: x * 2 if x.shape[0] % 3 else -x, (torch.ones(20),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(ValueError, match=r"condition .*x.shape\[0\] % 3"):
        program(torch.ones(9))

    program = reloaded(lambda x: x[1] + x, (torch.ones(5, 3),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(ValueError, match="at least 2"):
        program(torch.ones(1, 3))

    program = reloaded(lambda x: x[3] + x, (torch.ones(5, 3),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(ValueError, match=r"at least 4|condition"):
        program(torch.ones(3, 3))

    program = reloaded(lambda x: x.view(-1, 2).sum(1), (torch.ones(8),), dynamic_shapes=({0: 2 * Dim("pairs")},))
    assert program(torch.ones(6)).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"must have \[6\] .*2\*\(x.shape\[0\] // 2\)"):
        program(torch.ones(7))


def test_state_and_writes_to_inputs(reloaded):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.table = torch.randn(5, 3).t()

        def forward(self, x, total):
            self.calls.add_(1)
            total.add_(x * self.table * self.calls)
            return total.sum()

    model, x = Stateful(), torch.randn(3, 5)
    twin, program = copy.deepcopy(model), reloaded(model, (x, torch.zeros(3, 5)))
    mine, theirs = torch.zeros(5, 3).t(), torch.zeros(5, 3).t()
    for _ in range(3):
        assert_close(program(x, mine), twin(x, theirs))
    assert_close(mine, theirs)
    assert model.calls == 0
    with pytest.raises(ValueError, match="shares memory"):
        program(x, x)


def test_tied_weights_and_operators_left_to_aten(reloaded):
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30, bias=False))
    model[1].weight = model[0].weight
    model.register_forward_hook(lambda module, args, result: torch.linalg.matrix_exp(result[:, :4] / 9) @ result)
    ids = torch.randint(30, (4,))
    program = reloaded(model, (ids,))
    with torch.autocast("cpu"):
        result = program(ids)
    assert_close(result, model(ids).detach())


def test_autocast_at_export_casts_only_what_it_does_in_eager(reloaded):
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                exact = x @ (self.weight @ self.weight)
            return exact, super().forward(x)

    model, x = Mixed(32, 32), torch.randn(4, 32)
    with torch.autocast("cpu"), torch.no_grad():
        program, expected = reloaded(model, (x,)), model(x)
    torch.testing.assert_close(program(x), expected)


def test_a_conjugated_input(reloaded):
    z = torch.randn(4, dtype=torch.complex64)
    assert_close(reloaded(lambda z: z.imag * 2, (z,))(z.conj()), z.imag * -2)


def test_state_that_shares_memory_is_refused(reloaded):
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("part", self.whole[:2])

        def forward(self, x):
            self.whole[1:].add_(1)
            return self.part + x

    with pytest.raises(ValueError, match=r"whole, which shares memory with .*part"):
        reloaded(Aliased(), (torch.ones(2),))


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    best: tuple
    loss: torch.Tensor | None = None


torch.export.register_dataclass(Scores)


class Scorer(nn.Linear):
    def forward(self, x, scale=1, extras=None):
        return Scores(logits := super().forward(x) * scale, logits.max(1))


def test_results_keep_their_class_and_fixed_arguments_may_be_left_out(reloaded, monkeypatch):
    model, x = Scorer(4, 3).requires_grad_(False), torch.randn(2, 4)
    program, expected = reloaded(model, (x, 2), kwargs={"extras": {"name": "a"}}), model(x, 2)
    for found in program(x), program(x, 2), program(x=x, extras={"name": "a"}):
        assert type(found) is Scores and type(found.best) is torch.return_types.max and found.loss is None
        assert_close(found.logits, expected.logits)
    with pytest.raises(ValueError, match="scale was 2 when"):
        program(x, 3)
    monkeypatch.delattr(sys.modules[__name__], "Scores")  # As in a process without the model's source.
    found = pickle.loads(pickle.dumps(program(x)))
    assert type(found).__name__ == "Scores" and found.loss is None and found.logits is found["logits"] is found[0]


def test_a_program_is_a_module_that_pickles_with_its_state(reloaded):
    class Counter(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    model, x = Counter(4, 3).requires_grad_(False), torch.randn(2, 4)
    model.register_buffer("calls", torch.zeros(1))
    program = reloaded(model, (x,))
    first, outer = program(x), nn.Sequential(program, nn.Identity()).eval()
    for each in pickle.loads(pickle.dumps(outer)), copy.deepcopy(outer), torch.compile(outer, backend="kiln"):
        assert_close(each(x), first + 1)


def test_a_program_is_one_operator_to_torch_compile(reloaded, tmp_path):
    model, x = Scorer(4, 3).requires_grad_(False), torch.randn(5, 4)
    program = reloaded(model, (x,), kwargs={"scale": 2}, dynamic_shapes={"x": {0: Dim("rows")}, "scale": None})
    compiled = Compiled(lambda x: program(x=x.sin(), scale=2).logits + 1, dynamic=True)
    for given in x, torch.randn(9, 4):
        assert_close(compiled(given), model(given.sin(), 2).logits + 1)
    assert compiled.fallbacks == ["call"] and len(compiled.compilations) == 1
    with pytest.raises(ValueError, match="Export the original model"):
        export(lambda x: program(x).logits, (x,), tmp_path / "outer.kiln")


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_exported_program_is_taken_as_it_is(reloaded, is_functional, tmp_path):
    class Model(nn.Linear):
        def forward(self, x, *, total):
            total.add_(x.sum())
            return super().forward(x.float())

    model, x, total = Model(4, 3), torch.randn(5, 4), torch.zeros(())
    exported = torch.export.export(model, (x,), {"total": total}, dynamic_shapes=({0: Dim("rows")}, None))
    torch.export.save(exported.run_decompositions({}) if is_functional else exported, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2")
    before, program = str(exported.graph), reloaded(exported, ())
    assert_close(program(x[:3], total=total), model(x[:3], total=(expected := torch.zeros(()))).detach())
    assert torch.allclose(total, expected) and str(exported.graph) == before
    with pytest.raises(ValueError, match="has its dynamic shapes already"):
        reloaded(exported, (), dynamic_shapes=({}, None))


def test_the_operators_results_are_dense_and_their_own(reloaded):
    table = torch.arange(4.0)
    program, x = reloaded(lambda x: ((x * 2)[:, 1:3], table, x), (torch.ones(3, 4),)), torch.ones(3, 4)
    for result in torch.compile(lambda x: program(x), backend="eager", fullgraph=True)(x):
        assert result.is_contiguous()
        result.zero_()
    assert torch.equal(program(x)[1], table) and x.all()
