"""A study for other tools and for the eye: tables, and progress."""

import csv
import io
import json
import math
import sys

import nbformat
import pandas
import pytest
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from torchkiln.tuning import Choice, Float, Int, Study, tune
from torchkiln.tuning.export import to_csv, to_json

LARGE = 2**60 + 1


@pytest.fixture
def study():
    space = {"kind": Choice(None, "a"), "seed": Int(0, 2**62).when(kind="a")}
    study = Study("s", space, storage="sqlite://", policy="random")
    study.enqueue(kind="a", seed=LARGE)
    study.enqueue(kind=None)
    trial = study.suggest()
    trial.attrs.update(label="=1+1", sizes=[1, "é"])
    trial.report(3, latency=9)
    trial.report(2, latency=-7)
    trial.complete()
    study.suggest()
    return study


def test_dataframe(study):
    frame = study.dataframe()
    assert list(frame) == [
        *("number", "state", "value", "params.kind", "params.seed", "metrics.latency", "attrs.label", "attrs.sizes"),
        *("reports", "seconds", "worker", "started", "ended", "note"),
    ]
    first, second = frame.to_dict("records")
    assert list(first.values())[:9] == [0, "completed", 2, "a", LARGE, -7, "=1+1", [1, "é"], 2]
    assert second["params.kind"] is None and math.isnan(second["value"]) and pandas.isna(second["params.seed"])
    assert first["ended"].timestamp() == pytest.approx(study.best.ended, abs=1e-3) and second["ended"] is pandas.NaT
    assert first["seconds"] == study.best.seconds > 0


def test_dataframe_of_no_trials_and_without_pandas(monkeypatch):
    study = Study("s", {"x": Float(0, 1)}, {"loss": "minimize", "speed": "maximize"}, "sqlite://")
    frame = study.dataframe()
    assert frame.empty and list(frame)[2:5] == ["value.loss", "value.speed", "params.x"]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        study.dataframe()


def test_files_have_metrics_and_attributes(study):
    records, names = study.mirror.records, ["metrics.latency", "attrs.label", "attrs.sizes", "reports"]
    rows = list(csv.DictReader(io.StringIO(to_csv(study.spec, records))))
    assert [[row[name] for name in names] for row in rows] == [["-7.0", "'=1+1", '[1, "é"]', "2"], ["", "", "", "0"]]
    first = json.loads(to_json("s", study.spec, records))["trials"][0]
    assert (first["metrics"], first["attrs"]["label"], first["reports"]) == ({"latency": -7}, "=1+1", 2)
    assert first["seconds"] == float(rows[0]["seconds"]) == study.best.seconds


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(("budget", "count", "unit"), [({"trials": 2}, 2, "trials"), ({"steps": 6}, 6, "steps")])
def test_progress_counts_the_budget(budget, count, unit, is_terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("NO_COLOR", "1")
    train = tune(x=Int(1, 1))(lambda x: (yield from [3, 2, 1]))
    train.optimize(**budget, storage="sqlite://", policy="random", stopping="median")
    shown = capsys.readouterr().err
    assert (f"{count}/{count} {unit}" if is_terminal else f"After {count} {unit}: ") in shown
    assert "best 1 (trial 0: x=1)" in shown


NOTEBOOK = """
import time
from torchkiln.tuning import Choice, progress, tune

progress._REFRESH_SECONDS = 0.02
train = tune(x=Choice("<b>"))(lambda x: time.sleep(0.2) or 5)
study = train.optimize(2, name="s", storage="sqlite://", policy="random")
"""


@pytest.mark.slow
def test_progress_in_a_notebook_is_one_live_output(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("k")  # A socket's path must be short.
    monkeypatch.setenv("IPYTHONDIR", str(folder))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(folder))
    updates = []

    class Client(NotebookClient):
        def process_message(self, message, *args):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *args)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    kernel = AsyncKernelManager(kernel_name="python3", transport="ipc", ip=str(folder / "ipc"))
    Client(notebook, km=kernel, timeout=120, shutdown_kernel="immediate").execute(cleanup_kc=True)
    [output] = notebook.cells[0].outputs
    assert output.data["text/plain"].startswith("2/2 trials") and any(each.startswith("1/2") for each in updates)
    assert output.data["text/html"].endswith("best 5 (trial 0: x=&#x27;&lt;b&gt;&#x27;)</div>")
