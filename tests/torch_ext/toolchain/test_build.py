import ctypes
import dataclasses
import itertools
import os
import pickle
import shutil
from pathlib import Path

import pytest

from torchkiln import torch_ext
from torchkiln.torch_ext.system import usable_cores
from torchkiln.torch_ext.toolchain import (
    ISAS,
    BuildError,
    Compiler,
    Toolchain,
    current_isa,
    current_toolchain,
    find_compiler,
)


def returning(expression):
    return f'#include "team.h"\nKILN_EXPORT int answer() {{ return {expression}; }}'


def test_a_build_is_shared_while_it_runs_and_afterwards(builds):
    first, second = (Toolchain(find_compiler(), current_isa()).build(returning(1)) for _ in range(2))
    assert first.result() is second.result() is current_toolchain().build(returning(1)).result()
    assert first.result().answer() == 1
    assert builds() == 1


def test_build_returns_before_the_compiler_has_finished(wrap_compiler, tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    wrap_compiler(f"cat {gate}")
    future = current_toolchain().build(returning(2))
    finished_early = future.done()
    gate.write_text("")
    assert not finished_early
    assert future.result().answer() == 2


def test_no_more_compilers_run_at_once_than_there_are_cores(wrap_compiler, tmp_path):
    log = tmp_path / "log"
    wrap_compiler(f"echo 1 >> {log}", f"echo -1 >> {log}")
    futures = [current_toolchain().build(returning(n)) for n in range(usable_cores() + 3)]
    assert [future.result().answer() for future in futures] == list(range(len(futures)))
    assert max(itertools.accumulate(map(int, log.read_text().split()))) <= usable_cores()


def test_the_key_covers_whatever_changes_the_code():
    base = Toolchain(find_compiler(), ISAS["generic"])
    keys = [
        base.key("a"),
        base.key("b"),
        base.key("a", openmp=True),
        dataclasses.replace(base, isa=ISAS["avx2"]).key("a"),
        dataclasses.replace(base, extra_flags=("-DOTHER",)).key("a"),
        dataclasses.replace(base, compiler=Compiler((*base.compiler.command, "-O0"))).key("a"),
    ]
    assert len(set(keys)) == len(keys)


def test_the_key_follows_the_headers_but_not_where_they_are(tmp_path, run_python):
    copy = tmp_path / "moved"
    for folder in "toolchain", "cpp/include", "cpp/routines":
        shutil.copytree(Path(torch_ext.__file__).parent / folder, copy / folder)
    for name in "system.py", "targets.py", "units.py":
        shutil.copy(Path(torch_ext.__file__).with_name(name), copy)
    print_key = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from moved import toolchain
        print(toolchain.current_toolchain().key("a"))
    """
    assert run_python(print_key) == run_python("print(current_toolchain().key('a'))")
    before = run_python(print_key)
    with (copy / "cpp/include/team.h").open("a") as header:
        header.write("// edited\n")
    assert run_python(print_key) != before


def test_extra_flags_come_from_the_environment(monkeypatch):
    for value in 3, 4:
        monkeypatch.setenv("KILN_CXXFLAGS", f"-g -DVALUE={value}")
        assert current_toolchain().build(returning("VALUE")).result().answer() == value


def test_the_flags_keep_arithmetic_exact():
    source = """
        #include "team.h"
        KILN_EXPORT int grows(int x) { return x + 1 > x; }
        KILN_EXPORT int is_nan(float x) { return x != x; }
        KILN_EXPORT int fuses(float x, float y) { return x * x - y != 0; }
    """
    library = current_toolchain().build(source).result()
    assert not library.grows(2**31 - 1)
    assert library.is_nan(ctypes.c_float(float("nan")))
    assert not library.fuses(ctypes.c_float(1 + 2**-13), ctypes.c_float(1 + 2**-12))


@pytest.mark.parametrize("openmp", [False, True])
def test_a_failure_shows_the_output_and_keeps_the_source(openmp):
    source = returning("undeclared")
    with pytest.raises(BuildError, match="undeclared") as caught:
        current_toolchain().build(source, openmp=openmp).result()
    kept = caught.value.source_path
    assert kept.read_text() == source
    assert f"{kept}:2:" in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_undefined_symbol_is_a_build_error():
    with pytest.raises(BuildError, match="nowhere"):
        current_toolchain().build('extern "C" int nowhere();\n' + returning("nowhere()")).result()


def test_a_program_that_is_no_compiler_is_a_build_error(monkeypatch):
    monkeypatch.setenv("CXX", "true")
    with pytest.raises(BuildError, match="wrote no library"):
        current_toolchain().build(returning(0)).result()


def test_a_failed_build_is_tried_again(wrap_compiler, tmp_path):
    wrap_compiler(f"test -e {tmp_path}/mended || exit 1")
    assert isinstance(current_toolchain().build(returning(5)).exception(), BuildError)
    (tmp_path / "mended").touch()
    assert current_toolchain().build(returning(5)).result().answer() == 5


def test_a_second_process_runs_no_compiler(wrap_compiler, run_python, tmp_path):
    log = tmp_path / "log"
    wrap_compiler(f"touch {log}")
    code = "assert answer(1) == answer(1, openmp=True) == 1"
    assert run_python(code).count("Built") == 2
    log.unlink()
    assert "Built" not in run_python(code)
    assert not log.exists()


def test_processes_that_start_together_build_a_library_once(wrap_compiler, start_python, cache_folder, tmp_path):
    wrap_compiler("sleep 1")
    code = f"""
        import os, pathlib, time
        pathlib.Path({str(tmp_path)!r}, f"ready-{{os.getpid()}}").touch()
        while len(list(pathlib.Path({str(tmp_path)!r}).glob("ready-*"))) < 2:
            time.sleep(0.01)
        assert answer(7) == 7
    """
    processes = [start_python(code) for _ in range(2)]
    output = "".join(process.communicate(timeout=120)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and output.count("Built") == 1, output
    assert [path.suffix for path in cache_folder.iterdir()] == [".so"]


def test_a_build_does_not_wait_for_ever_on_a_suspended_one(monkeypatch):
    monkeypatch.setattr("torchkiln.torch_ext.toolchain.cache._LONGEST_WAIT_SECONDS", 0.1)
    toolchain = current_toolchain()
    with toolchain.cache.building(toolchain.key(returning(8))):
        assert toolchain.build(returning(8)).result(timeout=120).answer() == 8


def test_both_sides_of_a_fork_finish_old_builds_and_start_new_ones(run_python):
    run_python("""
        import os
        pending = [start(n) for n in range(4)]
        child = os.fork()
        assert [future.result(timeout=120).answer() for future in pending] == [0, 1, 2, 3]
        assert start(10 + child).result(timeout=120).answer() == 10 + child
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """)
