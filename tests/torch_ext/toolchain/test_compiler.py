import shutil

import pytest

from torchkiln.torch_ext.toolchain import (
    MISSING_COMPILER_ADVICE,
    SettingError,
    current_toolchain,
    find_compiler,
    missing_compiler_message,
)


def test_cxx_may_hold_arguments(monkeypatch):
    monkeypatch.setenv("CXX", "g++ '-DANSWER=6 * 7'")
    source = '#include "team.h"\nKILN_EXPORT int answer() { return ANSWER; }'
    assert current_toolchain().build(source).result().answer() == 42


def test_a_cxx_that_does_not_exist_is_named_and_not_replaced(monkeypatch):
    monkeypatch.setenv("CXX", "g++-0 -O1")
    assert current_toolchain() is None
    assert "'g++-0'" in missing_compiler_message()


def test_an_unbalanced_quote_names_the_variable(monkeypatch):
    monkeypatch.setenv("CXX", "g++ '-O1")
    with pytest.raises(SettingError, match="CXX"):
        find_compiler()


def test_the_path_is_searched_in_order_of_preference(tmp_path, monkeypatch):
    real = shutil.which("g++")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert current_toolchain() is None
    assert MISSING_COMPILER_ADVICE in missing_compiler_message()
    for name in "clang++", "c++", "g++":
        (tmp_path / name).symlink_to(real)
        assert find_compiler().command == (str(tmp_path / name),)


@pytest.mark.parametrize("launcher", ["", "env "])
def test_the_identity_follows_the_program(launcher, wrap_compiler, monkeypatch):
    monkeypatch.setenv("CXX", f"{launcher}{wrap_compiler('# one release')}")
    before = find_compiler().identity
    assert find_compiler().identity == before
    monkeypatch.setenv("CXX", f"{launcher}{wrap_compiler('# the next release')}")
    assert find_compiler().identity != before


def test_a_stub_that_only_fails_is_passed_over(tmp_path, monkeypatch):
    real, stub = shutil.which("g++"), tmp_path / "g++"
    stub.write_text("#!/bin/sh\necho 'xcode-select: note: No developer tools were found'\nexit 1\n")
    stub.chmod(0o755)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_compiler() is None
    (tmp_path / "c++").symlink_to(real)
    assert find_compiler().command == (str(tmp_path / "c++"),)


def test_what_an_old_assembler_refuses_is_left_out():
    source = """
        #include "team.h"
        KILN_EXPORT int answer() {
        #if !defined(KILN_OLD_ASSEMBLER)
          asm("not_yet_invented");
        #endif
          return 7;
        }
    """
    assert current_toolchain().build(source).result().answer() == 7
