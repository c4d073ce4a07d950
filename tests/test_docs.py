"""The manual's Python runs, and its commands and settings parse. `make docs` checks its links."""

import importlib.util
import logging
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer
import yaml

from benchmarks import publish
from tests.serving.harness import archive, serving_store
from tests.tuning.conftest import serve  # noqa: F401
from torchkiln.cli.main import app
from torchkiln.serving.config.model import model_settings
from torchkiln.serving.config.workflow import specification
from torchkiln.tuning import Tunable

ROOT = Path(__file__).resolve().parent.parent
PAGES = {path.relative_to(ROOT).as_posix(): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}

# What the pages take the reader to have.
COMMON = """
import logging
import torch
from torchkiln.tuning import *

make_model = lambda: torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU())
make_loader = lambda: torch.utils.data.DataLoader(torch.randn(32, 64), 8)
model, loader, x, validation_loss = make_model(), make_loader(), torch.randn(8, 64), 0.5
args, batches, optimizer = (x,), list(loader), torch.optim.SGD(model.parameters())
train = tune(x=Float(0, 1))(lambda x: x)
"""
CHECKPOINT = """
from tests.torch_ext.generation.models import write_checkpoint
write_checkpoint("HuggingFaceTB/SmolLM2-360M-Instruct")  # A small one, in a folder of that name.
"""
BEFORE = {
    "README.md": CHECKPOINT,
    "docs/compiling/algebra.md": "counts = torch.eye(40)",
    "CONTRIBUTING.md": """
from torchkiln.torch_ext.graph.passes.simplify_algebra import *
from torchkiln.torch_ext.lowering.activations import PointwiseTable, Scalar, sigmoid
from torchkiln.torch_ext.weights.formats import TINY, Format, Tensor
pointwise = PointwiseTable().pointwise
""",
    "docs/compiling/export.md": """
class Pooled(torch.nn.Embedding):
    def forward(self, ids, mask):
        return (super().forward(ids) * mask[..., None]).sum(1)
model, ids, mask = Pooled(9, 4), torch.randint(9, (2, 5)), torch.ones(2, 5)
""",
    "docs/tuning/from-optuna.md": """
import optuna
optuna_study = optuna.create_study()
optuna_study.optimize(lambda trial: trial.suggest_float("lr", 1e-3, 1e-2) * trial.suggest_int("layers", 1, 4), 3)
""",
    "docs/generating/index.md": CHECKPOINT,
    "docs/tuning/search.md": "train.optimize(name='last-week')",
}
# Uses what a page only defines.
AFTER = {
    "docs/compiling/training.md": "model(x).sum().backward(); update()",
    "docs/compiling/algebra.md": "assert objective(x, torch.ones(40, 1), torch.ones(1, 40)) == 1600",
    "CONTRIBUTING.md": """
graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: (-x).cos(), tracing_mode="fake")(x)
use_symmetry(editor := Editor(graph))
assert editor.rewrites == {"cosine_of_negation": 1}
stored, scales = row.encode(x)
assert (row.weights(row.unpack(row.pack(stored), 1, 8)[0], scales[:, None], 64) - x).abs().max() < 0.02
assert len(train.optimize(policy=Uniform()).trials) == 2
""",
    "docs/tuning/from-optuna.md": "assert study.best.value == optuna_study.best_value",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"))


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_runs(page, tmp_path, monkeypatch, caplog, serve):  # noqa: F811
    code = "\n".join(blocks(page, "python"))
    if ".cuda()" in code and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.NOTSET, "torchkiln.build")  # Puts back what a page changes.
    optimize = Tunable.optimize
    # Two trials in this process. The tuner's own tests start workers.
    monkeypatch.setattr(Tunable, "optimize", lambda self, trials=0, workers=1, **rest: optimize(self, 2, **rest))
    code = re.sub(r"https?://[\w:.]+", lambda match: serve("sqlite:///served.db").url, code)
    script = "\n".join([COMMON, BEFORE.get(page, ""), code, AFTER.get(page, "")])
    (path := tmp_path / "page.py").write_text(script, encoding="utf-8")
    exec(compile(script, path, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_and_their_flags_exist(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["torchkiln", *words]:
                command = typer.main.get_command(app)
                while hasattr(command, "commands"):
                    command = command.commands[words.pop(0)]
                command.make_parser(command.context_class(command, **command.context_settings)).parse_args(words)
            case ["python", "-m", module, *_]:
                assert importlib.util.find_spec(module), line
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_settings_are_valid(page):
    plain = model_settings({}, default_workers=1)
    for block in blocks(page, "yaml"):
        assert (
            model_settings(yaml.safe_load(block), default_workers=1).model_fields_set > plain.model_fields_set
            or "handler:" in block
        )


def test_the_workflows_specification_is_valid():
    [block] = blocks("docs/serving/workflows.md", "yml")
    assert specification(yaml.safe_load(block)).stages() == [("clean",), ("german", "french"), ("join",)]


@pytest.mark.slow
def test_handlers_answer(tmp_path):
    examples = {
        "scorer": blocks("docs/serving/index.md", "python")[0],
        "regressor": blocks("CONTRIBUTING.md", "python")[-1],
    }
    with serving_store(tmp_path) as client:
        for name, code in examples.items():
            (handler := tmp_path / f"{name}.py").write_text(code, encoding="utf-8")
            client.register(archive(tmp_path, name, handler)).raise_for_status()
            assert (
                len(client.inference.post(f"/predictions/{name}", json=[1.0, 2.0, 3.0]).raise_for_status().json()) == 1
            )


@pytest.mark.parametrize("bar", publish.HEADLINES, ids=lambda bar: bar[0])
def test_a_page_has_the_table_behind_each_bar_of_the_chart(bar):
    headline = publish.headline(*bar)
    assert headline.worst < headline.mean and bar[2] in publish.commands()


def test_the_tables_are_the_stored_results():
    for page in publish.pages():
        assert publish.with_stored_tables(text := page.read_text(encoding="utf-8")) == text, page


def test_printed_tables_are_read_back():
    output = "bbob\n\n| task | gap |\n|---|--:|\n| a | 1.5 |\n\nnan\n| | n |\n|---|--:|\n"
    assert publish.tables_in(output) == [[["task", "gap"], ["a", "1.5"]], [["", "n"]]]


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", PAGES[page].read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file
