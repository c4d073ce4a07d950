"""Imports run one way, and torch's private modules stay behind one file."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from torchkiln import torch_ext, tuning

ROOT = Path(__file__).resolve().parent.parent
PARTS = "torch_ext", "tuning", "data", "serving", "cli"
COMPILER = ROOT / "torch_ext"
# Each may import only what stands before it.
STAGES = [
    *("torch_compat", "fakes", "units", "progress", "system", "targets", "library", "storage", "toolchain", "runtime"),
    *("sparsity", "graph", "weights", "ir", "lowering", "planning", "loops", "cpp", "gpu", "scheduling"),
    *("capture", "options", "devices", "linking", "caching", "compiler", "autotuning", "inference", "probes"),
    *("driver", "head_start", "uncaptured", "backend", "entry_point", "modules"),
    *("calibration", "aot", "generation", "report", "diagnosis", "hosting", "__init__"),
]
SERVER_LAYERS = [
    *("errors", "logs", "config", "archives", "transport", "metrics", "model_server", "master", "routing", "frontend"),
    *("handlers", "instance", "launch", "tuner", "__init__"),
]


def imports(path, at_run_time=False):
    """Dotted names, with relative ones resolved against the checkout."""
    source = path.read_text(encoding="utf-8")
    if at_run_time:
        source = re.sub(r"^if TYPE_CHECKING:.*\n(    .*\n|\n)+", "", source, flags=re.MULTILINE)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("stage", STAGES)
def test_the_compilers_imports(stage):
    files = [*COMPILER.glob(f"{stage}.py"), *COMPILER.glob(f"{stage}/**/*.py")]
    assert files
    for name in (name for path in files for name in imports(path)):
        top, second, *_ = (*name.split("."), "")
        assert top not in ("torchkiln", "functorch") and second != "_inductor", name
        assert top != "torch_ext" or STAGES.index(second) <= STAGES.index(stage), name
        assert top != "torch" or "._" not in name or stage == "torch_compat", name


def test_the_tuner_imports_no_other_part_and_torch_only_under_torchrun():
    for path in (ROOT / "tuning").rglob("*.py"):
        tops = {name.split(".")[0] for name in imports(path)}
        assert tops.isdisjoint({"torchkiln", "torch_ext", "data", "cli"}), path
        assert "torch" not in tops or path.name == "ranks.py", path


def test_the_tuner_imports_a_framework_only_in_its_adapter_which_nothing_else_imports():
    adapters = {name: name for name in ("optuna", "lightning", "transformers")} | {"pytorch_lightning": "lightning"}
    for path in (ROOT / "tuning").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in imports(path):
            assert adapters.get(name.removeprefix("tuning.").split(".")[0], own) == own, path


def test_echoing_imports_no_other_part_and_a_framework_only_in_its_adapter():
    for path in (ROOT / "data").rglob("*.py"):
        tops = {name.split(".")[0] for name in imports(path)}
        assert tops.isdisjoint({"torchkiln", "torch_ext", "tuning", "cli", "lightning", "accelerate"}), path
        assert "transformers" not in tops or path.name == "trainer.py", path


def test_the_servers_imports_run_one_way_and_only_instances_import_torch():
    for path in (ROOT / "serving").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        may_use_torch = layer in ("handlers", "instance") or path.name == "self_test.py"  # Processes of their own.
        for top, second, *_ in ((*name.split("."), "") for name in imports(path)):
            assert top != "ts" and (top != "torch" or may_use_torch), path
            assert top != "torchkiln" or second == ("torch_ext" if may_use_torch else "tuning"), path
            assert top != "serving" or SERVER_LAYERS.index(second) <= SERVER_LAYERS.index(layer), path


def test_the_server_uses_only_the_public_names_of_other_parts():
    public = {part.__name__ for part in (torch_ext, tuning)}
    public |= {f"{part.__name__}.{name}" for part in (torch_ext, tuning) for name in part.__all__}
    for path in (ROOT / "serving").rglob("*.py"):
        assert {name for name in imports(path) if name.startswith("torchkiln")} <= public, path


def test_the_command_line_has_no_use_for_echoing():
    for path in (ROOT / "cli").rglob("*.py"):
        assert not any(name.startswith("torchkiln.data") for name in imports(path)), path


@pytest.mark.slow
def test_relative_imports_stay_inside_their_part():
    for part in PARTS:
        for path in (ROOT / part).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            levels = [node.level for node in nodes if isinstance(node, ast.ImportFrom)]
            assert max(levels, default=0) < len(path.relative_to(ROOT).parts), path


def test_every_part_of_the_compiler_has_a_place_in_the_order():
    assert {path.relative_to(COMPILER).parts[0].removesuffix(".py") for path in COMPILER.rglob("*.py")} == set(STAGES)


@pytest.mark.slow
def test_no_modules_import_each_other():
    """A package's own file may gather its modules, and an import that only a type checker follows is no dependency."""
    files = [path for part in PARTS for path in (ROOT / part).rglob("*.py") if path.stem != "__init__"]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in files}
    needs = {
        name: {each for full in imports(path, at_run_time=True) for each in (full, full.rpartition(".")[0])}
        for name, path in modules.items()
    }
    assert "torch_ext.sparsity.rules" in needs["torch_ext.sparsity.tensor"]
    graphlib.TopologicalSorter(needs).prepare()  # It raises on a cycle, and names it.
