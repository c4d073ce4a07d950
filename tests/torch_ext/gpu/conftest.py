"""The target here is Triton. A test that takes `device` runs on the interpreter, and on a GPU if there is one."""

import pytest
import torch

from ..harness import DEFAULTS

pytest.importorskip("triton")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _triton_target(monkeypatch):
    monkeypatch.setitem(DEFAULTS, "target", "triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")
