"""The dashboard, as a real browser builds it."""

import contextlib
import json
import sqlite3
import threading
from urllib.parse import urlencode

import pytest

from tests.tuning.service.driver import Page, running_browser
from torchkiln.tuning import Choice, Float, Int, Study, TrialsFailed, tune
from torchkiln.tuning.service.analysis import Analyst
from torchkiln.tuning.storage import Database
from torchkiln.tuning.storage.store import Claim, Update

pytestmark = pytest.mark.slow

MARKUP = "<img src=x>{a|{b}}&amp;/#?"  # As HTML, as ECharts' rich text and as its templates.


@pytest.fixture(scope="module")
def browser():
    with running_browser() as running:
        yield running


@pytest.fixture
def visit(browser, serve):  # After `serve`, so that the pages close before their services.
    pages = []

    def visit(address):
        pages.append(Page(browser, address))
        return pages[-1]

    yield visit
    for page in pages:
        page.close()
    assert not [problem for page in pages for problem in page.problems]


def column(page, key):
    keys = page.evaluate("[...trials.querySelectorAll('th button')].map((each) => each.title)")
    return page.texts(f"#trials td:nth-child({keys.index(key) + 1})")


def sort_by(page, key):
    page.click(f"[id={json.dumps(f'column-{key}')}]")


def facts(page, group):
    return dict(zip(page.texts(f"#{group} dt"), page.texts(f"#{group} dd")))


def starred(page):
    return sorted(page.evaluate("[...trials.querySelectorAll('td:has(.star)')].map((each) => +each.textContent)"))


def add_trial(store, params, state=None, value=None, lease=None, **fields):
    number = store.claim("s", Claim(params=params, lease=lease)).number
    store.update("s", number, Update(state=state, value=value, step=1, **fields))


def test_every_chart_of_a_study_whose_texts_look_like_markup(visit, serve, sqlite):
    choice, goal = "<b>{a|{b}}", {"loss": "minimize", MARKUP: "maximize"}
    space = {"x": Float(0, 1), choice: Choice(choice, None, (1, 2)), "constructor": Float(1, 9).when(**{choice: None})}
    study = Study(MARKUP, space, goal, sqlite, seed=0, policy="random")
    for _ in range(30):
        trial = study.suggest(worker=MARKUP)
        for step in 1, 2:
            trial.report({"loss": trial.params["x"] / step, MARKUP: trial.params["x"] - trial.number % 2})
        trial.complete()
    failing = study.suggest()
    failing.attrs[MARKUP], failing.metrics[f"{MARKUP}!"] = MARKUP, 2
    failing.fail(f"Traceback\n{MARKUP}")
    page = visit(f"{serve(sqlite).url}/?{urlencode({'study': MARKUP, 'trial': 30})}")
    page.wait_for_text("#importances-note", "share")
    assert page.texts("h1") == [MARKUP] and page.texts(".note") == [f"Traceback\n{MARKUP}"]
    assert column(page, f"attrs.{MARKUP}")[0] == MARKUP and facts(page, "metrics") == {f"{MARKUP}!": "2"}
    history, front = page.series("history"), sorted(trial.number for trial in study.pareto)
    assert history["completed"] == list(range(30)) and history["no result"] == [30]
    assert len(page.series("curves")["completed"]) == 30
    assert [len(page.series("parallel")[name]) for name in ("best fifth", "others")] == [6, 24]
    assert page.series("pareto")["front"] == starred(page) == front and len(front) < 30
    assert {choice, "unused", "(1, 2)"} <= set(page.painted("parallel")) and MARKUP in page.painted("pareto")
    assert (
        choice in page.painted("importances") and page.chart("importances", "chart.getOption().yAxis[0].data[0]") == "x"
    )

    page.choose("#objective", MARKUP)
    page.choose("#state", "pareto")
    page.reload()
    page.wait_for_text("#rows", f"of {len(front)}")
    assert column(page, "trial")[::-1] == list(map(str, front)) and MARKUP in page.painted("history")
    page.hover(page.point("history", 8, study.trials[8].value[MARKUP]))
    page.wait_for_text(".tip", "Trial 8, completed")
    assert MARKUP in page.texts(".tip")[0] and not page.texts("img, b") and len(page.texts("script")) == 1


def test_an_open_page_fetches_only_what_is_new(visit, serve, sqlite):
    study = Study("s", {"x": Float(0, 1)}, "maximize", sqlite, policy="random")
    sent = []

    class Counting(Database):
        def changes(self, name, since):
            changes = super().changes(name, since)
            sent.extend(row.number for row in changes.trials)
            return changes

    study.suggest().complete(1)
    page = visit(f"{serve(Counting(sqlite)).url}/?study=s")
    for number in 0, 1, 2:
        page.wait_for_text("#summary", f"best {number + 1} in trial {number}")
        study.suggest().complete(number + 2)
    assert sent.count(0) <= 2  # To the page, and for the importances.


def test_a_token_opens_a_page_by_link_or_by_form_and_leaves_the_address(visit, serve, sqlite):
    Study(MARKUP, {MARKUP: Float(0, 1)}, storage=sqlite, policy="random")
    address = serve(sqlite, token="se%same<a+b").url
    page = visit(f"{address}/#token=wrong")
    page.wait_for_text("#status", "The token is wrong.")
    assert not page.evaluate("login.hidden") and not page.texts("td")
    page.evaluate("window.isSameDocument = true")
    page.go(f"{address}/#token=se%same<a+b")
    page.wait_for("document.querySelector('td a')")
    assert page.evaluate("isSameDocument && login.hidden") and page.texts("td a") == [MARKUP]
    page.click("td a")
    page.wait_for_text("#history-note", "No trial has a result yet.")
    shared = page.evaluate("location.href")
    assert shared == f"{address}/?{urlencode({'study': MARKUP})}"
    assert not any("token" in entry["url"] for entry in page.call("Page.getNavigationHistory")["entries"])

    other = visit(shared)
    other.wait_for_text("#status", "The token is missing.")
    other.click("#token")
    other.call("Input.insertText", text="se%same<a+b")
    other.click("#login button")
    other.wait_for_text("#rows", "none")
    assert other.evaluate("location.href") == shared


@pytest.fixture
def watched(visit, serve, sqlite):
    """A study of 60 trials, and a page that shows it."""
    study, store = Study("s", {"state": Float(0, 60)}, storage=sqlite, policy="random"), Database(sqlite)
    for number in range(60):
        add_trial(
            store, {"state": (number + 5) % 60}, "completed" if number % 20 != 9 else "stopped", (number + 20) % 60
        )
    page = visit(f"{serve(sqlite).url}/?study=s")
    page.wait_for_text("#importances-note", "share")
    return study, page


def test_the_address_holds_the_view_across_a_reload_and_back(watched, sqlite):
    _, page = watched
    for key, first in ("value", "40"), ("value", "39"), ("params.state", "55"), ("params.state", "54"):
        sort_by(page, key)
        assert column(page, "trial")[0] == first
    assert page.evaluate("document.activeElement.id") == "column-params.state"
    page.choose("#state", "completed")
    page.click("#next")
    page.click("#trial-57")
    page.choose("#scale", "linear")
    query = "?study=s&trial=57&scale=linear&state=completed&sort=params.state&order=desc&page=2"
    last_page = ["1", "0", "59", "58", "57", "56", "55"]
    assert page.evaluate("location.search") == query and column(page, "trial") == last_page

    Study("s", {"new": Float(0, 1), "state": Float(0, 60)}, storage=sqlite, policy="random")  # It moves the columns.
    page.reload()
    page.wait_for_text("#trials", "new")
    assert column(page, "trial") == last_page and page.texts("#detail h2") == ["Trial 57 completed"]
    assert page.evaluate("[state.value, scale.value]") == ["completed", "linear"]
    assert page.series("history")["selected"] == [57]
    page.evaluate("history.go(-4)")
    page.wait_for_text("#rows", "1 to 50 of 60")
    assert column(page, "trial")[0] == "54" and "selected" not in page.series("history")

    page.go(page.evaluate("location.origin") + "/?study=s&trial=99&sort=gone&state=odd&page=7&objective=no&scale=x")
    page.wait_for_text("#rows", "51 to 60 of 60")
    assert column(page, "trial")[-1] == "0" and page.texts("#detail h2") == ["Trial 40 the best; click any other"]


def test_a_click_and_a_zoom_survive_a_refresh(watched):
    study, page = watched
    page.press(page.point("history", 12, 32))
    assert page.evaluate("location.search") == "?study=s&trial=12"
    page.chart(
        "history", "chart.dispatchAction({type: 'takeGlobalCursor', key: 'dataZoomSelect', dataZoomSelectActive: true})"
    )
    page.press(page.point("history", 10, 45), until=page.point("history", 20, 25))
    zoomed = page.point("history", 12, 32)
    assert page.point("history", 20, 32)["x"] - zoomed["x"] > 300

    def refresh():
        study.suggest().complete(1)
        fetches = "performance.getEntriesByType('resource').filter(({ name }) => name.includes('changes')).length"
        page.wait_for(f"{fetches} > {page.evaluate(fetches)} || !document.dispatchEvent(new Event('visibilitychange'))")
        page.evaluate("new Promise((resume) => setTimeout(resume, 300))")

    page.click("#trial-55", meanwhile=refresh)
    assert page.evaluate("location.search") == "?study=s&trial=55"
    page.wait_for_text("#rows", "of 61")
    assert page.point("history", 12, 32) == pytest.approx(zoomed, abs=2)


def test_the_best_agrees_with_python_under_constraints_and_with_paused_trials(visit, serve, sqlite):
    limits, store = {"latency": (None, 50)}, Database(sqlite)
    study = Study("s", {"x": Float(0, 1)}, storage=sqlite, policy="random", value="best", constraints=limits)
    attrs = {"seed": 2**63 - 1, "host": "a", "sizes": {"in": [1, 2.0]}}
    add_trial(store, {"x": 0.1}, "completed", 5, metrics={"latency": 50})
    add_trial(store, {"x": 0.2}, "completed", 1, metrics={"latency": 50.5})
    add_trial(store, {"x": 0.3}, "completed", 2)
    add_trial(store, {"x": 0.4}, "paused", 4, metrics={"latency": 9, "accuracy": 0.25}, attrs=attrs, seconds=1.5)
    page = visit(f"{serve(sqlite).url}/?study=s&sort=value")
    page.wait_for_text("#summary", f"best 4 in trial {study.best.number}")
    assert page.texts("#summary span")[1:] == ["3 completed", "1 paused", "2 outside constraints"]
    assert column(page, "trial") == ["3", "0", "1", "2"] and starred(page) == [3] and page.texts(".unmet") == ["50.5"]
    assert column(page, "metrics.latency") == ["9", "50", "50.5", ""] and column(page, "seconds")[0] == "1.5"
    assert facts(page, "metrics") == {"latency": "9", "accuracy": "0.25"}
    assert facts(page, "attributes") == {"seed": "9223372036854775807", "host": "a", "sizes": '{"in":[1,2.0]}'}
    assert facts(page, "constraints") == {"latency": "at most 50: met"}
    expected = {"outside constraints": [1, 2], "paused": [3], "completed": [0], "best so far": [[0, 5], [3, 4], [3, 4]]}
    assert page.series("history") == expected and page.series("curves")["paused"] == [3]

    store.update("s", 2, Update(metrics={"latency": 1}))
    page.wait_for_text("#summary", "best 2 in trial 2")
    assert study.best.number == 2 and starred(page) == [2]


def test_a_traceback_opens_at_the_users_last_frame(visit, serve, sqlite):
    @tune(x=Float(0, 1))
    def broken(x):
        return json.loads("{")

    with pytest.raises(TrialsFailed):
        broken.optimize(1, name="s", storage=sqlite)
    ours = '  File "/src/tuning/workers/running.py", line 9, in run\n    value = function()\n'
    users = "".join(f'  File "C:\\me\\train.py", line {line}, in f\n    f()\n' for line in range(40))
    library = '  File "/v/lib/python3.12/site-packages/torch/nn.py", line 1, in forward\n    g()\n    ^^^\n'
    note = f"Traceback (most recent call last):\n{ours}{users}{library * 30}RuntimeError: shapes\n"
    add_trial(Database(sqlite), {"x": 0.5}, "failed", 0, note=note)
    page = visit(f"{serve(sqlite).url}/?study=s&trial=0")
    page.wait_for_text(".own", 'return json.loads("{")')
    assert page.texts(".note summary") == ["3 library frames"] and "JSONDecodeError" in column(page, "note")[1]
    page.click("#trial-1")
    assert (
        page.texts(".note summary") == ["1 library frame", "30 library frames"] and "line 39" in page.texts(".own")[0]
    )
    own, box = (
        page.evaluate(f"detail.querySelector('{each}').getBoundingClientRect().toJSON()") for each in (".own", ".note")
    )
    assert box["top"] <= own["top"] < own["bottom"] <= box["bottom"]
    assert "nn.py" not in page.evaluate("detail.innerText") and "RuntimeError: shapes" in page.evaluate(
        "detail.innerText"
    )
    page.click(".note details:last-of-type summary")
    assert page.evaluate("detail.innerText").count("nn.py") == 30


def test_ten_thousand_trials_are_all_in_the_history_and_sampled_elsewhere(visit, serve, sqlite):
    Study("s", {"x": Float(0, 1)}, storage=sqlite, policy="random").suggest().complete(1)

    class Large(Database):
        def changes(self, name, since):
            changes = super().changes(name, since)
            if since < 0 and not served:
                served.append(row := changes.trials[0])
                changes.trials = [row.model_copy(update={"number": n, "value": 1 + n % 97}) for n in range(10_000)]
                changes.trials[7777].value = 1e308
            return changes

    served = []
    page = visit(f"{serve(Large(sqlite)).url}/?study=s")
    page.wait_for_text("#parallel-note", "400 of 10,000 trials")
    assert page.series("history")["completed"] == list(range(10_000)) and len(page.texts("#trials tbody tr")) == 50
    page.press(page.point("history", 7777, 1e100))
    assert page.texts("#detail h2") == ["Trial 7777 completed"]


def test_parameters_read_as_in_python_and_sort_by_value(visit, serve, sqlite):
    shown = {
        "None": None,
        "'None'": "None",
        "(64,)": (64,),
        "(8, 'relu', None, (2.0,))": (8, "relu", None, (2.0,)),
        "()": (),
        "'64'": "64",
        "''": "",
        "adam": "adam",
        "True": True,
        "1": 1,
        "1.0": 1.0,
        "123456789": 123456789,
    }
    seeds = [2**63 - 1 - number for number in range(len(shown))]
    Study("s", {"choice": Choice(*shown.values()), "seed": Int(0, 2**63 - 1)}, storage=sqlite, policy="random")
    store = Database(sqlite)
    for number, (choice, seed) in enumerate(zip(shown.values(), seeds)):
        add_trial(store, {"choice": choice, "seed": seed}, "completed", 20_000_001.0 + number)
    page = visit(f"{serve(sqlite).url}/?study=s")
    page.wait_for_text("#summary", "best 20000001 in trial 0")
    assert column(page, "params.choice")[::-1] == list(shown)
    assert page.texts("#detail dd")[:3] == ["20000001", "None", "9223372036854775807"]
    assert {"None", "'None'", "(64,)", "1", "1.0"} <= set(page.painted("parallel"))
    sort_by(page, "params.seed")
    assert column(page, "params.seed") == list(map(str, sorted(seeds)))


def test_only_completed_trials_are_ranked_and_a_dead_one_is_not_running(visit, serve, sqlite):
    study, store = Study("s", {"x": Float(0, 1)}, storage=sqlite, policy="random"), Database(sqlite)
    for state, value in ("failed", 0), ("stopped", 1), ("infeasible", 9):
        add_trial(store, {"x": 0.5}, state, value)
    add_trial(store, {"x": 0.5}, value=2, lease=3600)
    page = visit(f"{serve(sqlite).url}/?study=s")
    page.wait_for_text("#summary", "1 running")
    assert not page.texts("#summary .best") and "best so far" not in page.series("history") and not starred(page)

    for value in 5, 4:
        add_trial(store, {"x": 0.5}, "completed", value)
    add_trial(store, {"x": 0.5}, value=3, lease=1)
    page.wait_for_text("#summary", "1 silent")
    assert column(page, "state")[0] == "silent" and "1 running" in page.texts("#summary span")
    assert page.texts("#summary .best") == [f"best 4 in trial {study.best.number}"]
    assert page.texts("#detail h2") == ["Trial 5 the best; click any other"]
    assert page.series("history")["best so far"] == [[4, 5], [5, 4], [6, 4]]
    for order in ["5", "4", "1"], ["4", "5", "1"]:
        sort_by(page, "value")
        assert column(page, "trial")[:3] == order
    page.click("#trial-0")
    assert page.texts("#detail dt")[0] == "value, last reported"

    store.update("s", 6, Update(state="completed", value=3))  # Its worker was only slow.
    page.wait_for_text("#summary", "best 3 in trial 6")
    assert "1 silent" not in page.texts("#summary span")


def filled(path, goal, values):
    study = Study("s", {"x": Float(0, 1)}, goal, f"sqlite:///{path}", policy="random")
    for value in values:
        study.suggest().complete(value)
    return f"sqlite:///{path}"


def copy_database(source, target):
    with contextlib.closing(sqlite3.connect(source)) as old, contextlib.closing(sqlite3.connect(target)) as new:
        old.backup(new)


def test_a_restart_on_another_database_leaves_nothing_of_the_old_study(visit, serve, tmp_path):
    first = filled(tmp_path / "first.db", "minimize", [9])
    copy_database(tmp_path / "first.db", tmp_path / "copy.db")
    filled(tmp_path / "first.db", "minimize", [1, 2])
    copy = filled(tmp_path / "copy.db", "minimize", [8, 7, 6, 5])  # The same uid, at a later revision.
    other = filled(tmp_path / "other.db", {"a": "maximize", "b": "minimize"}, [{"a": 3, "b": 4}])
    service = serve(first)
    page = visit(f"{service.url}/?study=s&trial=0")
    page.wait_for_text("#summary", "best 1 in trial 1")

    def restart(storage):
        service.close()
        return serve(storage, port=service.port)

    service = restart(copy)
    page.wait_for_text("#summary", "5 completed")
    assert column(page, "value") == ["5", "6", "7", "8", "9"]

    service = restart(other)
    page.wait_for_text("#summary", "best 3 in trial 0")
    assert column(page, "trial") == ["0"] and page.texts("#objective option") == ["a", "b"]
    assert page.evaluate("location.search") == "?study=s"
    page.wait_for_text("#trials td:has(.star)", "0")
    assert page.series("pareto")["front"] == [0]

    service = restart(f"sqlite:///{tmp_path}/empty.db")
    page.wait_for_text("#status", "There is no study named 's'")
    assert page.evaluate("document.getElementById('study').hidden")


def test_the_analysis_starts_over_when_the_database_is_replaced_under_the_service(tmp_path):
    storage = filled(live := tmp_path / "live.db", "minimize", [5, 4])
    copy_database(live, tmp_path / "backup.db")
    filled(live, "minimize", [1])
    filled(tmp_path / "other.db", "minimize", [1, 2, 3, 4])
    analyst = Analyst(Database(storage), "s")
    assert analyst.analyse().pareto == [2]
    for name, front in ("backup.db", [1]), ("other.db", [0]):
        copy_database(tmp_path / name, live)
        assert analyst.analyse().pareto == front


def test_a_service_that_hangs_is_not_live(visit, serve, sqlite):
    Study("s", {"x": Float(0, 1)}, storage=sqlite, policy="random")
    answers = threading.Event()

    class Hanging(Database):
        def changes(self, name, since):
            answers.wait(120)
            return super().changes(name, since)

    answers.set()
    page = visit(f"{serve(Hanging(sqlite)).url}/?study=s")
    page.wait_for_text("#status", "live")
    page.evaluate("{ const wait = setTimeout; setTimeout = (then, delay, ...rest) => wait(then, delay / 10, ...rest) }")
    answers.clear()
    try:
        page.wait_for_text("#status", "does not answer")
    finally:
        answers.set()
    page.wait_for_text("#status", "live")
