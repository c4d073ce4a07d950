import contextlib
import csv
import io
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from torchkiln.cli.main import app
from torchkiln.tuning import Choice, Float, Int, Study
from torchkiln.tuning.storage.store import Claim

NAME = "[bold]é:smile:[/x]"
ESCAPES = "\x1b[2J\x9b\r[/red]"
TEXTS = ["=1+1", "+1", "-1", "@A1", " =1", "\t1", 'é,"\n', ESCAPES]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KILN_STUDIES_TOKEN", raising=False)


@pytest.fixture
def study():
    study = Study(NAME, {"x": Float(-9, 9), "=text": Choice(*TEXTS)}, policy="random")
    for number, text in enumerate(TEXTS):
        study.enqueue({"x": -number, "=text": text})
        trial = study.suggest(worker=text)
        trial.report(-number / 3, step=5)
        trial.complete() if number < 6 else trial.fail(f"Traceback\n{text}")
    return study


def studies(*arguments, status=0):
    result = CliRunner().invoke(app, ["studies", *arguments], catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    return result.output


def test_list_and_show_print_text_as_text(study):
    listed, shown, one = studies("list"), studies("show", NAME), studies("show", NAME, "--trial", "7")
    assert listed.splitlines()[1].split()[:5] == [NAME, "8", "minimize", "x,", "=text"]
    assert f"{NAME}: minimize; 6 completed, 2 failed" in shown
    assert shown.splitlines()[5].split()[:4] == ["5*", "completed", "-1.66667", "-5"]
    assert "note     Traceback\n" in one and "{5: -2.33" in one
    for output in shown, one:
        assert r"\x1b[2J\x9b\r[/red]" in output and output.replace("\n", "").isprintable()
    assert "6 more" in studies("show", NAME, "--limit", "2")
    assert "no trial 8" in studies("show", NAME, "--trial", "8", status=2)


def test_an_export_to_a_terminal_holds_no_escapes(study, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    app(["studies", "export", NAME], standalone_mode=False)
    assert r"\x1b[2J" in (output := capsys.readouterr().out) and "\x1b" not in output


def test_csv_for_a_spreadsheet(study, tmp_path):
    studies("export", NAME, "-o", "out.csv")
    content = (tmp_path / "out.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbfnumber,state,value,params.x,params.=text,")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    assert [float(row["value"]) for row in rows] == [-number / 3 for number in range(8)]
    guarded = [f"'{text}" for text in TEXTS[:6]] + TEXTS[6:]
    assert [row["params.=text"] for row in rows] == [row["worker"] for row in rows] == guarded
    assert rows[7]["note"] == f"Traceback\n{ESCAPES}"


def test_json_loses_nothing(study, tmp_path):
    studies("export", NAME, "-o", "out.json")
    exported = json.loads(studies("export", NAME, "--format", "json"))
    assert exported == json.loads((tmp_path / "out.json").read_bytes())
    assert [trial["params"]["=text"] for trial in exported["trials"]] == TEXTS
    assert (exported["name"], exported["trials"][3]["curve"]) == (NAME, [[5, -1]])


def test_several_objectives_and_a_space_that_changed():
    goal = {"loss": "minimize", "speed": "maximize"}
    Study("s", {"old": Choice(None)}, goal, policy="random").suggest().complete({"loss": 1, "speed": 2})
    Study("s", {"new": Choice((1, "a"))}, goal, policy="random").suggest()
    assert [row[2:6] for row in csv.reader(studies("export", "s").splitlines())] == [
        ["value.loss", "value.speed", "params.new", "params.old"],
        ["1.0", "2.0", "", "None"],
        ["", "", "(1, 'a')", ""],
    ]
    assert "on the Pareto front" in studies("show", "s")


@pytest.mark.parametrize("command", ["list", "show s", "export s -o out.csv", "delete s --yes"])
def test_reading_makes_no_file(command, tmp_path):
    assert "Error: There is no file" in studies(*command.split(), status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["list", "show s", "export s"])
def test_reading_leaves_another_programs_file_as_it_is(command, tmp_path):
    path = tmp_path / "theirs.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE theirs (a)")
    before = path.read_bytes()
    assert "holds no studies" in studies(*command.split(), "--storage", "sqlite:///theirs.db", status=1)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_mistakes_are_messages(study):
    assert f"no study named 's'. The storage has: {NAME!r}" in studies("show", "s", status=1)
    assert "No such file" in studies("export", NAME, "-o", "missing/out.csv", status=1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in studies("serve", "--port", str(taken.getsockname()[1]), status=1)


@pytest.mark.slow
def test_serve_until_interrupted(study, monkeypatch):
    command = [sys.executable, "-m", "torchkiln.cli", "studies", "serve", "--port", "0"]
    environment = os.environ | {"KILN_STUDIES_TOKEN": "sesame"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = service.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            assert "token is missing or wrong" in studies("list", "--storage", address, status=1)
            monkeypatch.setenv("KILN_STUDIES_TOKEN", "sesame")
            assert studies("export", NAME, "--storage", address) == studies("export", NAME)
        finally:
            service.send_signal(signal.SIGINT)
    assert service.returncode == 0


def test_show_ranks_whole_runs_first_and_tells_a_dead_trial_from_a_running_one():
    study = Study("s", {"x": Float(0, 1)}, policy="random")
    stopped, completed, _ = (study.suggest() for _ in range(3))
    stopped.request_stop()
    stopped.complete(1)
    completed.complete(2)
    study.store.claim("s", Claim(params={"x": 0}, lease=1e-9))
    rows = [line.split()[:2] for line in studies("show", "s").splitlines()[4:8]]
    assert rows == [["1*", "completed"], ["0", "stopped"], ["3", "silent"], ["2", "running"]]


def test_show_agrees_with_the_study_on_the_best_and_has_paused_trials_and_metrics():
    study = Study("s", {"x": Int(1, 1)}, policy="random", value="best", constraints={"size": (None, 50)})
    for value, size in (1, 60), (3, 40), (2, 50):
        trial = study.suggest()
        trial.report(value, size=size, speed=7)
        trial.attrs["host"] = "a"
        trial.pause(is_held=False) if value == 2 else trial.complete()
    lines = studies("show", "s").splitlines()
    assert lines[0] == "s: minimize, by the best step, size <= 50; 2 completed, 1 paused"
    assert [" ".join(line.split()) for line in lines[3:7]] == [
        "trial state value x size speed steps note",
        f"{study.best.number}* paused 2 1 50 7 1",
        "1 completed 3 1 40 7 1",
        "0 completed 1 1 60 7 1 outside the constraints",
    ]
    assert "metrics  {'size': 50.0, 'speed': 7.0}\nattrs    {'host': 'a'}\n" in studies("show", "s", "--trial", "2")
    assert "size <= 50" in studies("list")


def test_delete_needs_consent(study):
    Study("other", {"x": Float(0, 1)})
    assert f"Pass --yes to delete the study {NAME!r} (6 completed, 2 failed)" in studies("delete", NAME, status=1)
    assert "Deleted the study" in studies("delete", NAME, "--yes")
    assert f"no study named {NAME!r}. The storage has: 'other'" in studies("delete", NAME, "--yes", status=1)


@pytest.mark.parametrize(("answer", "is_kept"), [("\n", True), ("y\n", False)])
def test_delete_asks_on_a_terminal(study, answer, is_kept, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    sys.stdin.isatty = lambda: True
    with pytest.raises(SystemExit) as end:
        app(["studies", "delete", NAME])
    assert "? [y/N]" in capsys.readouterr().out and end.value.code == is_kept
    assert (NAME in studies("list")) == is_kept
