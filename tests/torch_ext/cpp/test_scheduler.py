"""The scheduler on real threads under ThreadSanitizer: equal bits, a paused thread, and faults."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from .test_microkernels import COMPILER, FLAGS

pytestmark = pytest.mark.slow


@pytest.mark.skipif(platform.system() != "Linux", reason="needs setarch")
def test_on_many_threads(tmp_path):
    source, driver = Path(__file__).with_name("scheduler_driver.cpp"), tmp_path / "driver"
    subprocess.run([*COMPILER, "-O1", "-fsanitize=thread", "-pthread", *FLAGS, source, "-o", driver], check=True)
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1", "OMP_WAIT_POLICY": "passive"}
    for threads in 1, 2, 3, 7, 64:
        # The sanitizer cannot start under the address randomization of recent kernels.
        subprocess.run(["setarch", "-R", driver, str(threads), "1000"], check=True, env=environment, timeout=300)
