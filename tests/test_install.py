"""Installs the package as a user would, away from the checkout, and uses it beside the user's own modules."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from torchkiln.serving.handlers.hf.handler import HuggingFace
from torchkiln.tuning import Float, Study, tune
from torchkiln.tuning.storage.engine import StorageError

ROOT = Path(__file__).resolve().parent.parent

USER_SCRIPT = """
import logging, sys
import torch
import cli, data

logging.basicConfig()
logging.getLogger("torchkiln.build").setLevel(logging.INFO)
model = torch.nn.Sequential(torch.nn.Linear(data.WIDTH, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
x = torch.randn(3, data.WIDTH)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="kiln")(x), model(x), rtol=1e-4, atol=1e-4)
from torchkiln.data import EchoLoader
assert len(list(EchoLoader([x], factor=3))) == 3
import torchkiln.cli.main
from torchkiln.torch_ext import Engine, explain, export
assert sys.modules.keys().isdisjoint("alembic fastapi grpc httpx pydantic scipy sqlalchemy uvicorn".split())
from torchkiln.tuning import Float, tune
assert len(tune(x=Float(0, 1))(lambda x: x).optimize(2).trials) == 2
print("imported from", sys.modules["torchkiln.torch_ext"].__file__)
"""


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def copy_checkout(destination):
    """The working tree without what git ignores, where an old build could supply a file that packaging forgot."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # By way of the sdist, which checks that too.
    (wheel,) = (source / "dist").glob("*.whl")
    return str(wheel)


def as_git_url(source):
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "commit", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def install(package, tmp_path):
    """Into an environment with nothing else, which it returns."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    copy_checkout(source)
    requirement = package(source)
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    installed = site_packages(environment)
    options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--prefix", environment
    run(sys.executable, "-m", "pip", "install", *options, requirement, cwd=tmp_path)

    for path in (
        path for part in ("torch_ext", "tuning", "data", "serving", "cli") for path in (source / part).rglob("*")
    ):
        if path.suffix in (".py", ".h", ".cpp", ".html", ".css", ".js"):
            assert (installed / "torchkiln" / path.relative_to(source)).exists()
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["torchkiln"]
    shutil.rmtree(source)
    return environment


@pytest.mark.slow
def test_a_git_url_installs_every_file_and_the_entry_points(tmp_path):
    [points] = site_packages(install(as_git_url, tmp_path)).glob("*.dist-info/entry_points.txt")
    assert "kiln = torchkiln" in points.read_text().partition("[torch_dynamo_backends]")[2]


@pytest.mark.slow
@pytest.mark.long
def test_an_installed_wheel_compiles_a_model(tmp_path):
    environment, project = install(as_wheel, tmp_path), tmp_path / "project"
    installed, python = site_packages(environment), environment / "bin" / "python"
    # Borrows torch and the other dependencies, without the editable install's import hook and entry points.
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "torchkiln" not in path.name and path.suffix != ".pth":
            (installed / path.name).symlink_to(path)

    project.mkdir()
    (project / "data.py").write_text("WIDTH = 8\n")
    (project / "cli.py").touch()
    (project / "train.py").write_text(USER_SCRIPT)
    cache = str(tmp_path / "cache")
    assert "Ready" in run(python, environment / "bin" / "torchkiln", "doctor", cwd=project, KILN_CACHE_DIR=cache)
    output = run(python, "train.py", cwd=project, KILN_CACHE_DIR=cache)
    assert f"imported from {installed}" in output
    assert "torchkiln.build:Built" in output


def test_the_compilers_group_is_part_of_the_dependencies():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(settings["dependency-groups"]["compiler"]) < set(settings["project"]["dependencies"])


def serve_from_hugging_face(folder):
    (folder / "config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    settings = {"handler": {"model": str(folder)}}
    properties = {"gpu_id": None, "model_dir": folder}
    HuggingFace().initialize(SimpleNamespace(model_name="m", model_yaml_config=settings, system_properties=properties))


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("psycopg", "postgres", lambda folder: Study.load("s", f"postgresql:///studies?host={folder}")),
        ("ray", "ray", lambda folder: tune(x=Float(0, 1))(lambda x: x).optimize(1, executor="ray")),
        ("llguidance", "hf", serve_from_hugging_face),
        ("transformers", "hf", serve_from_hugging_face),
    ],
)
def test_a_missing_extra_names_its_command(module, extra, use, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for name in "generation", "grammars":
        monkeypatch.delitem(sys.modules, f"torchkiln.serving.handlers.hf.{name}", raising=False)
    with pytest.raises((ImportError, StorageError), match=re.escape(f"pip install 'torchkiln[{extra}]'")):
        use(tmp_path)
