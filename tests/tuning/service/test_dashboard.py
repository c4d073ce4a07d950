"""The dashboard, as a real browser builds it."""

from urllib.parse import urlencode

import pytest

from tests.browser import browse
from tests.tuning.service.driver import driving
from torchkiln.tuning import Choice, Float, Study
from torchkiln.tuning.storage import Database

MARKUP = "</svg><img src=x onerror=alert(1)>&amp;/#?"


def visit(address):
    return browse(address, "--virtual-time-budget=9000", "--window-size=1300,900")


def texts(document, tag):
    return [text for own, _, text in document.elements if own == tag]


def marks(document, *classes):
    """How many marks of that style each chart has, in the page's order."""
    return [attributes["d"].count("M") for tag, attributes, _ in document.of_class(*classes) if tag == "path"]


def test_every_chart_of_a_study_whose_texts_look_like_markup(serve, sqlite):
    space = {"x": Float(0, 1), MARKUP: Choice(MARKUP, None, (1, 2)), "constructor": Float(1, 9).when(**{MARKUP: None})}
    study = Study(MARKUP, space, {"loss": "minimize", MARKUP: "maximize"}, sqlite, seed=0, policy="random")
    for _ in range(30):
        trial = study.suggest(worker=MARKUP)
        for step in 1, 2:
            trial.report({"loss": trial.params["x"] / step, MARKUP: trial.params["x"] - trial.number % 2})
        trial.complete()
    study.suggest().fail(f"Traceback\n{MARKUP}")
    page = visit(f"{serve(sqlite, token='a+b').url}/?{urlencode({'study': MARKUP, 'trial': 30})}#token=a+b")
    assert not texts(page, "img") and len(texts(page, "script")) == 1
    assert texts(page, "h1")[0].strip() == MARKUP and texts(page, "pre")[0].strip() == f"Traceback\n{MARKUP}"
    assert MARKUP in texts(page, "td") and MARKUP in texts(page, "button")
    assert marks(page, "dots", "completed") == [30] and marks(page, "dots", "infeasible") == [1]
    assert marks(page, "line", "completed") == [30, 6] and marks(page, "line", "rest") == [24]
    assert marks(page, "dots", "best") == [len(study.pareto)] and len(study.pareto) < 30
    assert "unused" in texts(page, "text")
    assert page.elements[page.elements.index(page.of_class("share")[0]) + 1][2] == "x"


def test_an_open_page_fetches_only_what_is_new(serve, sqlite):
    study = Study("s", {"x": Float(0, 1)}, "maximize", sqlite, policy="random")
    sent = []

    class Growing(Database):
        def changes(self, name, since):
            changes = super().changes(name, since)
            sent.extend(row.number for row in changes.trials)
            while since > 0 and len(study.trials) < 60:
                study.suggest().complete(-abs(len(study.trials) - 43))
            return changes

    page = visit(f"{serve(Growing(sqlite)).url}/?study=s")
    assert "best 0 in trial 42" in [text.strip() for text in texts(page, "span")]
    assert len(texts(page, "tr")) == 1 + 50 and texts(page, "td")[0] == "59"
    assert sent.count(0) <= 2  # To the page, and for the importances.


def test_the_list_of_studies_and_the_question_for_a_token(serve, sqlite):
    Study(MARKUP, {MARKUP: Float(0, 1)}, storage=sqlite, policy="random")
    address = serve(sqlite, token="se%same<").url
    locked, opened = visit(address), visit(f"{address}/#token=se%same<")
    for page, is_asking in (locked, True), (opened, False):
        assert ["hidden" not in attributes for tag, attributes, _ in page.elements if tag == "form"] == [is_asking]
    assert not texts(locked, "td")
    assert ["a", {"href": f"?{urlencode({'study': MARKUP})}"}, MARKUP] in opened.elements


@pytest.fixture
def watched(serve, sqlite):
    """A study of 60 trials, and a page that shows it."""
    study = Study("s", {"x": Float(0, 1)}, storage=sqlite, policy="random")
    for number in range(60):
        study.suggest().complete((number + 20) % 60)
    with driving(f"{serve(sqlite).url}/?study=s") as page:
        page.wait_for("document.querySelector('#trials td')")
        yield study, page


def test_sorting_paging_and_selecting(watched):
    _, page = watched
    first_cell = "trials.querySelector('td').textContent"
    for selector, number in ("#column-2", "40"), ("#column-2", "39"), ("#next", "49"), ("#column-0", "0"):
        page.click(selector)
        assert page.evaluate(first_cell) == number
    assert page.evaluate("document.activeElement.id") == "column-0"
    page.click("#history .dots.completed")
    assert page.evaluate("location.search") == "?study=s&trial=0"
    page.click("#trial-7")
    assert page.evaluate("detail.querySelector('h2').textContent") == "Trial 7 completed"


def test_a_click_survives_a_refresh_between_its_press_and_its_release(watched):
    study, page = watched

    def refresh():
        study.suggest().complete(1)
        fetches = "performance.getEntriesByType('resource').filter(({ name }) => name.includes('changes')).length"
        page.wait_for(f"{fetches} > {page.evaluate(fetches)}")
        page.evaluate("new Promise((resume) => setTimeout(resume, 300))")

    page.click("#trial-55", meanwhile=refresh)
    assert page.evaluate("location.search") == "?study=s&trial=55"
    page.wait_for("rows.textContent.endsWith('of 61')")
