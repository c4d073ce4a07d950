"""What `study.plot()` draws."""

import sys

import numpy as np
import pytest
from matplotlib import pyplot

from torchkiln.tuning import Choice, Discrete, Float, Int, Study
from torchkiln.tuning.plots import plot
from torchkiln.tuning.records import State, StudySpec, TrialRecord
from torchkiln.tuning.space import Space

SPACE = Space(
    {
        "lr": Float(1e-5, 1e-1, log=True),
        "optimizer": Choice("adam", "sgd", None, "None"),
        "momentum": Float(0, 0.9, step=0.1).when(optimizer="sgd"),
        "beta": Discrete(0.9, 0.99).when(optimizer="adam"),
        "depth": Int(1, 4),
    }
)
LINE = Space({"x": Float(0, 1)})


def sweep(objective, count=40):
    drawn = map(SPACE.from_unit, np.random.default_rng(0).random((count, len(SPACE))).tolist())
    return [TrialRecord(number, State.COMPLETED, params, objective(**params)) for number, params in enumerate(drawn)]


def bowl(lr, optimizer, **_):
    return 1 + (np.log10(lr) + 3) ** 2 + (optimizer != "sgd")


def listed(*rows):
    return [TrialRecord(n, State(state), {"x": n / 10}, value, **more) for n, (state, value, more) in enumerate(rows)]


def points(axes):
    lines = {each.get_label(): each.get_xydata().tolist() for each in axes.lines}
    return {each.get_label(): each.get_offsets().tolist() for each in axes.collections} | lines


def texts(artists):
    return [each.get_text() for each in artists]


@pytest.mark.parametrize(
    ("value", "records"), [("last", [[0, 5], [5, 4], [5, 4]]), ("best", [[0, 5], [2, 3], [3, 2], [5, 2]])]
)
def test_the_best_so_far_meets_the_constraints(value, records):
    fast, slow = {"metrics": {"latency": 1}}, {"metrics": {"latency": 9}}
    rows = [("completed", 5, fast), ("completed", 1, slow), ("stopped", 3, fast), ("paused", 2, fast)]
    trials = listed(*rows, ("failed", 0, fast), ("completed", 4, fast))
    (axes,) = plot(StudySpec(LINE, value=value, constraints={"latency": (None, 5)}), trials, ["history"]).axes
    drawn = points(axes)
    assert drawn["best so far"] == records and drawn["best"] == [records[-2]]
    assert drawn["outside constraints"] == [[1, 1]] and drawn["paused"] == [[3, 2]] and drawn["no result"][0][0] == 4


def test_slices_and_importances_of_log_categorical_and_conditional_parameters():
    trials = sweep(bowl)
    shares, lr, optimizer, momentum, *_ = plot(StudySpec(SPACE), trials, ["importances", "slices"]).axes
    assert texts(shares.get_yticklabels())[:2] == ["lr", "optimizer"]
    assert sum(bar.get_width() for bar in shares.patches) == pytest.approx(1)
    assert lr.get_xscale() == "log" and points(lr)["completed"] == [[each.params["lr"], each.value] for each in trials]
    assert texts(optimizer.get_xticklabels()) == ["adam", "sgd", "None", "'None'"]
    assert points(optimizer)["best"][0][0] == 1
    assert [y for _, y in points(momentum)["completed"]] == [each.value for each in trials if "momentum" in each.params]


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_contours_are_darkest_at_the_optimum_and_blank_where_a_parameter_is_inactive(goal, sign):
    trials = sweep(lambda **params: sign * bowl(**params))
    figure = plot(StudySpec(SPACE, goal), trials, ["contours"], ["lr", "optimizer", "momentum", "beta"])
    by_names = {(axes.get_xlabel(), axes.get_ylabel()): axes.collections[0] for axes in figure.axes if axes.collections}
    filled = by_names["lr", "optimizer"]
    darkest = filled.to_rgba(filled.layers)[:, :3].sum(axis=1).argmin()
    lr, choice = filled.get_paths()[darkest].vertices.T
    assert 1e-4 < lr.min() < 1e-3 < lr.max() < 1e-2 and set(choice.round()) == {1}
    assert filled.layers[darkest] == pytest.approx(sign, abs=0.4)
    assert {x for path in by_names["optimizer", "momentum"].get_paths() for x in path.vertices[:, 0].round()} == {1}
    assert len(by_names) == 5 and "Too few" in figure.axes[-1].texts[0].get_text()  # Never active together.


def test_curves_are_sampled_and_keep_the_best():
    trials = listed(*[("completed", 1 / n, {"curve": {1: 9, 2: 1 / n}}) for n in range(1, 201)])
    (axes,) = plot(StudySpec(LINE), [*trials, TrialRecord(200, State.PAUSED, {}, 5, {1: 5})], ["curves"]).axes
    counts = {each.get_label(): len(each.get_paths()) for each in axes.collections}
    assert (counts["completed"], counts["paused"], axes.get_title("right")) == (149, 1, "150 of 201 trials")
    assert points(axes)["best"] == [[1, 9], [2, 0.005]] and axes.get_yscale() == "log"


@pytest.mark.filterwarnings("error")
def test_the_largest_float_as_a_penalty_does_not_overflow_an_axis():
    trials = sweep(lambda lr, **_: sys.float_info.max if lr > 1e-2 else np.log10(lr), count=16)
    figure = plot(StudySpec(SPACE), trials, ["history", "contours"], ["lr", "depth"])
    figure.draw_without_rendering()
    assert max(value for _, value in points(figure.axes[0])["completed"]) == 1e100


def test_several_objectives_each_have_their_plots_and_share_a_front():
    spec = StudySpec(SPACE, {"loss": "minimize", "size": "maximize"}, constraints={"size": (None, 3)})
    trials = sweep(lambda **params: {"loss": bowl(**params), "size": params["depth"]})
    loss, front, size = plot(spec, trials, ["importances", "pareto"]).axes
    assert [texts(each.get_yticklabels())[0] for each in (loss, size)] == ["lr", "depth"]
    assert points(front)["Pareto front"] == [[each.value["size"], each.value["loss"]] for each in spec.pareto(trials)]
    (history,) = plot(spec, trials, ["history"], objective="size").axes
    assert history.get_ylabel() == "size" and points(history)["best so far"][-1] == [39, 3]


def test_a_figure_shows_in_a_notebook_and_is_saved_with_its_names_as_text(tmp_path, monkeypatch):
    name = r"$\oops$ <b>"
    study = Study("s", {name: Choice("$a^^$", (1, 2))}, storage=f"sqlite:///{tmp_path}/s.db", policy="random")
    empty = study.plot()
    assert [axes.get_label() for axes in empty.axes] == ["history", "importances", "slices"]
    assert texts(empty.axes[0].texts) == ["No trial has a result yet."]
    assert empty._repr_png_().startswith(b"\x89PNG") and not pyplot.get_fignums()
    study.suggest().complete(1)
    figure = study.plot("slices")
    figure.savefig("slices.svg")
    assert "<!-- $a^^$ -->" in (tmp_path / "slices.svg").read_text().replace("\\", "")
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    figure.show()
    pyplot.close(figure)
    assert shown == [figure]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kinds": ["slice"]}, "no plot 'slice'. Choose from 'history'"),
        ({"params": "lr"}, "no parameter 'lr'. Choose from 'x'"),
        ({"params": []}, "names no parameter"),
        ({"objective": "loss"}, "no objective 'loss'. Choose from 'value'"),
        ({"kinds": ["contours"]}, "two parameters"),
        ({"kinds": ["pareto"]}, "two objectives"),
    ],
)
def test_what_cannot_be_plotted(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot(StudySpec(LINE), [], **arguments)


def test_without_matplotlib_the_error_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install 'torchkiln\[plot\]'"):
        plot(StudySpec(LINE), [])
