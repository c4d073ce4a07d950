import logging
import os
import shutil
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("KILN_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def builds(caplog):
    """Counts the real builds so far."""
    caplog.set_level(logging.INFO, logger="torchkiln.build")
    return lambda: sum(record.name == "torchkiln.build" for record in caplog.records)


@pytest.fixture
def wrap_compiler(tmp_path, monkeypatch):
    """Points CXX at a shell script that runs the given lines around the real g++."""

    def wrap(before, after=""):
        script = tmp_path / "wrapped-c++"
        script.write_text(f'#!/bin/sh\n{before}\n{shutil.which("g++")} "$@" || exit\n{after}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        return script

    return wrap


@pytest.fixture
def start_python():
    """Starts a process in which `answer(n)` builds a library and returns what its function does."""
    prelude = """
        import logging
        from torchkiln.torch_ext.toolchain import current_toolchain
        logging.basicConfig(level=logging.INFO)
        def start(n, **options):
            source = f'#include "team.h"\\nKILN_EXPORT int answer() {{ return {n}; }}'
            return current_toolchain().build(source, **options)
        def answer(n, **options):
            return start(n, **options).result().answer()
    """

    def start(code):
        command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(code)]
        return subprocess.Popen(command, env=os.environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return start


@pytest.fixture
def run_python(start_python):
    def run(code):
        process = start_python(code)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    return run
