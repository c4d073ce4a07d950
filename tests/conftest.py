"""What every test may rely on: a kernel cache of this run's own, fixed seeds, and no graphs left by other tests."""

import gc
import os
import random
import tempfile

import numpy as np
import pytest
import torch


def pytest_configure(config):
    gc.set_threshold(20_000)
    if hasattr(config, "workerinput"):
        return  # An xdist worker inherits the folder, so a kernel is built once a run.
    folder = tempfile.TemporaryDirectory(prefix="kiln-test-cache-")
    config.add_cleanup(folder.cleanup)
    environment = pytest.MonkeyPatch()
    environment.setenv("KILN_CACHE_DIR", os.environ.get("KILN_TEST_CACHE", folder.name))
    environment.delenv("KILN_CACHE_SIZE", raising=False)
    config.add_cleanup(environment.undo)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A test of a minute that starts last would leave the other cores idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that the tests import.


@pytest.fixture(autouse=True)
def _fresh_start():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
