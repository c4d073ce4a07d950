"""The saved page, as a real browser builds it."""

import itertools
import random

import pytest
import torch

from tests.browser import Document, browse
from torchkiln.torch_ext import Report, explain
from torchkiln.torch_ext.report.layout import WIDEST_ROW, place

pytestmark = pytest.mark.slow

MARKUP = "</script></pre></svg><img src=x onerror='document.title=1'>&amp;{{ 7 * 7 }}"
MODEL = f"""
def model(x):
    y = (x * 1).exp()  # "{MARKUP}
    return y.svd().S  # "{MARKUP}
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    source = folder / "<img src=x onerror=alert(1)>.py"
    source.write_text(MODEL)
    namespace = {"__name__": __name__}
    exec(compile(MODEL, source, "exec"), namespace)
    explain(namespace["model"], torch.randn(4, 8, requires_grad=True)).save(folder / "report.html")
    return folder / "report.html"


def test_a_selected_node_shows_the_users_line_as_text(page):
    document = browse(f"{page.as_uri()}#g1-after-exp")
    line = document.of_class("line")[0][2]
    assert f'<img src=x onerror=alert(1)>.py:3: y = (x * 1).exp()  # "{MARKUP}' in line
    tags = [tag for tag, _, _ in document.elements]
    assert "img" not in tags and tags.count("script") == 1
    assert [attributes["id"] for _, attributes, _ in document.of_class("node", "selected")] == [
        "g1-before-exp",
        "g1-after-exp",
    ]
    assert document.of_class("owner")[0][2].startswith("loops_")


def test_a_link_opens_a_kernel_of_the_backward_graph(page):
    document = browse(f"{page.as_uri()}#g2-k0")
    assert ["hidden" in attributes for tag, attributes, _ in document.elements if tag == "section"] == [True, False]
    assert [attributes["id"] for _, attributes, _ in document.elements if "open" in attributes] == ["g2-k0"]


def test_the_page_has_every_part_and_needs_no_other_file(page):
    text = page.read_text(encoding="utf-8")
    document = Document(text)
    for fact in "KILN_EXPORT", "aten._linalg_svd.default", "no code is generated", "eliminate_noops", "µs":
        assert fact in text
    removed = [attributes["id"] for _, attributes, _ in document.of_class("node", "changed")]
    assert "g1-before-mul" in removed and "g1-before-exp" not in removed
    assert not any("src" in attributes for _, attributes, _ in document.elements)
    assert {attributes["href"][0] for _, attributes, _ in document.elements if "href" in attributes} == {"#"}


def test_an_empty_report_says_so(tmp_path):
    Report([]).save(tmp_path / "empty.html")
    assert "No graph was compiled" in (tmp_path / "empty.html").read_text(encoding="utf-8")


def test_a_large_layout_is_narrow_runs_downwards_and_has_no_overlaps():
    operands = {}
    for number in range(2000):
        recent = [f"n{other}" for other in range(max(0, number - 30), number)]
        operands[f"n{number}"] = random.sample(recent, min(len(recent), random.randrange(3)))
    places = place(operands)
    assert all(places[source][1] < places[name][1] for name in operands for source in operands[name])
    for (left, row), (right, next_row) in itertools.pairwise(sorted(places.values(), key=lambda at: at[::-1])):
        assert row != next_row or right - left > 0.999
    assert max(column for column, _ in places.values()) < 2 * WIDEST_ROW


def test_a_triton_kernel_is_not_called_cpp(tmp_path):
    pytest.importorskip("triton")
    explain(torch.exp, torch.randn(4), options={"target": "triton"}).save(tmp_path / "triton.html")
    text = (tmp_path / "triton.html").read_text(encoding="utf-8")
    assert "tl.store" in text and "C++" not in text
