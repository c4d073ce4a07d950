"""All workers of a version run the same code on the same files, though its folder is edited."""

import json

import pytest

from tests.serving.harness import serving
from torchkiln.serving.archives.manifest import MANIFEST

pytestmark = pytest.mark.slow

HANDLER = """
import inspect, os, pathlib, runpy
import helper
from parts import early

folder = pathlib.Path(__file__).parent
labels = (folder / "labels.txt").read_text()
(folder / "export.onnx").write_text((folder / "export.onnx").read_text() + "once more")
runpy.run_path(str(folder / "script.py"))

def handle(rows, context):
    if rows:
        import late
        return [[os.getpid(), "WORD", helper.word(), early.WORD, late.WORD, labels, inspect.getsource(helper.word)]]
"""
SOURCES = {
    "handler.py": HANDLER.replace('"WORD"', '"{0}"'),
    "../library/helper.py": "def word(): return '{0}'",
    "parts/early.py": "WORD = '{0}'",
    "late.py": "WORD = '{0}'",
}


def write(folder, word):
    for name, text in (SOURCES | {"export.onnx": "{0}", "unread.txt": "{0}"}).items():
        (folder / name).resolve().parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.format(word))


def replace_worker(client):
    client.management.put("/models/handler?min_worker=0&synchronous=true").raise_for_status()
    return client.management.put("/models/handler?min_worker=1&synchronous=true")


@pytest.mark.parametrize(
    "arguments", [["model/handler.py"], ["--model-store", ".", "--models", "model", "--workers", 1, "--servers", 1]]
)
def test_a_later_worker_runs_the_first_ones_code_and_refuses_other_data(tmp_path, arguments):
    write(folder := tmp_path / "model", "old")
    model = {"modelName": "handler", "modelVersion": "1", "handler": "handler.py", "serializedFile": "model.pt"}
    (folder / MANIFEST).parent.mkdir()
    (folder / MANIFEST).write_text(json.dumps({"model": model}))
    data = folder / "labels.txt", folder / "model.pt", folder / "script.py"
    for file in data:
        file.write_text("1")
    with serving(tmp_path, *arguments, "--dt", environment={"PYTHONPATH": "library"}) as client:
        pid, *first = client.ask("handler").json()
        assert first == ["old"] * 4 + ["1", "def word(): return 'old'\n"]
        write(folder, "edited")
        for file in data:
            file.write_text("2")
            assert f"{file} changed after this version was loaded" in replace_worker(client).json()["message"]
            file.write_text("1")
        replace_worker(client).raise_for_status()
        later_pid, *later = client.ask("handler").json()
    assert later == first and later_pid != pid


KEEPER = """
import os, pathlib

folder = pathlib.Path(__file__).parent
found = [(folder / name).read_text() for name in ("count.json", "seen.txt", "cache.json")]

def handle(rows, context):
    if rows:
        (folder / "count.json").write_text("1")
        with open("seen.txt", "a") as seen:
            seen.write("1")
        pathlib.Path("partial").write_text("1")
        os.replace("partial", "cache.json")
        os.system("echo 1 > last.pt")  # Unseen by Python, as torch.save is.
        return [found]
"""


def test_a_later_worker_loads_what_the_handler_itself_has_written(tmp_path):
    (tmp_path / "handler.py").write_text(KEEPER)
    for name in "count.json", "seen.txt", "cache.json", "last.pt":
        (tmp_path / name).write_text("0")
    with serving(tmp_path, "handler.py", "--dt") as client:
        assert client.ask("handler").json() == ["0", "0", "0"]
        replace_worker(client).raise_for_status()
        assert client.ask("handler").json() == ["1", "01", "1"]
