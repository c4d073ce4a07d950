import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from typer.testing import CliRunner

from torchkiln.cli.main import app
from torchkiln.torch_ext import diagnosis
from torchkiln.torch_ext.targets import Extensions
from torchkiln.torch_ext.toolchain import current_toolchain


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def invoke(*arguments, status=0, **environment):
    result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_version():
    assert invoke("--version") == f"torchkiln {metadata.version('torchkiln')}\n"


@pytest.mark.parametrize("arguments", ["--version", "--help", "cache info", "cache clear", "studies --help"])
def test_a_command_that_does_not_need_torch_does_not_import_it(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "torchkiln.cli", *arguments.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.search(r"\| +typer$", imports, re.MULTILINE)
    assert not re.search(r"\| +(torch|sqlalchemy)$", imports, re.MULTILINE)


def test_cache_info_and_clear(cache_folder):
    current_toolchain().build("int unused;").result()
    (cache_folder / "notes.txt").touch()
    assert re.search(r"libraries +1\nsize +[\d.]+ KiB\nlimit +5.0 MiB", invoke("cache", "info", KILN_CACHE_SIZE="5M"))
    assert "Removed 1 library" in invoke("cache", "clear")
    assert [path.name for path in cache_folder.iterdir()] == ["notes.txt"]
    assert str(cache_folder) in invoke("cache", "info")


def test_a_bad_setting_is_a_message():
    assert "KILN_CACHE_SIZE" in invoke("cache", "info", status=1, KILN_CACHE_SIZE="plenty")


def test_doctor_builds_a_kernel_and_leaves_nothing_behind(cache_folder):
    output = invoke("doctor")
    for topic in "Python", "torch", "backend", "compiler", "cache", "trial build", "OpenMP", "GPU":
        assert re.search(rf"^ok +{topic} ", output, re.MULTILINE)
    assert list(cache_folder.iterdir()) == []


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("CXX", "g++-0", "CXX names 'g++-0'"),
        ("CXX", "false", "apt install g++"),
        ("KILN_CXXFLAGS", "--no-such-flag", "--no-such-flag"),
        ("KILN_ISA", "sse9", "avx512, avx2, neon, generic"),
        ("KILN_CACHE_SIZE", "plenty", "such as 500M"),
    ],
)
def test_doctor_fails_and_says_why(variable, value, expected):
    assert expected in invoke("doctor", status=1, **{variable: value})


def test_doctor_only_warns_of_an_unwritable_cache(cache_folder):
    cache_folder.write_text("a regular file")
    assert re.search(r"warning +cache .*\n.*KILN_CACHE_DIR", invoke("doctor"))


def test_doctor_accepts_a_compiler_without_openmp(tmp_path):
    script = tmp_path / "c++"
    script.write_text(f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {shutil.which("g++")} "$@"\n')
    script.chmod(0o755)
    assert re.search(r"ok +OpenMP .*threads of their own", invoke("doctor", CXX=str(script)))


@pytest.mark.slow
def test_doctor_names_the_microkernels_that_it_would_choose(monkeypatch):
    monkeypatch.setattr(diagnosis, "extensions", lambda: Extensions.BYTE_TILES)  # By itself, it suits no microkernel.
    assert re.search(r"^ok +int8 +portable(; [\w -]+ is not available)*$", invoke("doctor"), re.MULTILINE)
    finding = diagnosis.microkernel_finding("int8", [("AMX", 2), ("AVX-512 VNNI", 0), ("portable", 0)])
    assert finding.verdict is diagnosis.Verdict.WARNING
    assert finding.detail == "AVX-512 VNNI, checked against the portable kernel; AMX failed its check"
