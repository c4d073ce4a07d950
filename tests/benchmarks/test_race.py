import json

import pytest
import torch

from benchmarks import memory, race, worker

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_a_whole_race(tmp_path, capsys):
    figures, tables = tmp_path / "race.json", tmp_path / "race.md"
    arguments = f"--only mlp-b1 --backend aot_eager --rival eager --rounds 2 --json {figures} --markdown {tables}"
    assert race.main(arguments.split()) == 0
    (result,) = json.loads(figures.read_text())["results"]
    assert result["errors"]["challenger"] < 1e-6
    assert [len(times) for times in result["times"].values()] == [2, 2, 2]
    assert result["cold_seconds"].keys() == {"rival", "challenger"}
    assert result["warm_builds"] == 0
    assert len(result["peak_bytes"]) == (3 if memory.can_measure() else 0)
    assert result["operators"]["aten::addmm"] == 3
    assert "geometric mean" in capsys.readouterr().out
    assert "| mlp-b1 |" in tables.read_text()


def test_a_crash_is_reported_and_fails_the_run(capsys):
    assert race.main(["--only", "mlp-b1", "--quick", "--backend", "no_such_backend", "--rival", "eager"]) == 1
    printed = capsys.readouterr()
    assert "mlp-b1 FAILED" in printed.out
    assert "no_such_backend" in printed.err


@pytest.mark.parametrize("workload", ["mlp-b1", "train-mlp"])
def test_a_wrong_result_is_not_timed(workload):
    def slightly_off(graph: torch.fx.GraphModule, inputs):
        return lambda *args: [1.001 * output for output in graph(*args)]

    found = worker.race(workload, {"eager": None, "challenger": slightly_off}, rounds=1, profile=False)
    assert "wrong result" in found["failure"]
    assert "times" not in found


def test_an_unknown_workload_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        race.main(["--only", "mlp"])
    assert "train-mlp" in capsys.readouterr().err
