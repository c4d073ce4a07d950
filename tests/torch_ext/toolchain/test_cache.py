import os

import pytest

from torchkiln.torch_ext.toolchain import BuildError, Cache, SettingError, current_cache, current_toolchain
from torchkiln.torch_ext.toolchain.cache import parse_size


def key(number):
    return f"{number:032x}"


def add_strangers(folder):
    """Files that are not the cache's, some with names like its own."""
    paths = [folder / name for name in ("notes.txt", "libkiln.so", "kiln-v1-mine.so", f"kiln-v1-{key(1)}.so.bak")]
    paths.append(folder / f"kiln-v1-{key(901)}.so" / f"kiln-v1-{key(902)}.so")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(10_000))
        os.utime(path, (0, 0))
    link = folder / f"kiln-v1-{key(903)}.so"
    link.symlink_to(paths[0])
    return [*paths, link]


DAMAGE = {
    "empty": lambda own, other: b"",
    "truncated": lambda own, other: own[: len(own) // 2],
    "one bit": lambda own, other: own[:4100] + bytes([own[4100] ^ 1]) + own[4101:],
    "not a library": lambda own, other: b"<html>",
    "another entry": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, cache_folder, run_python):
    run_python("answer(1)")
    (own,) = cache_folder.iterdir()
    run_python("answer(2)")
    (other,) = set(cache_folder.iterdir()) - {own}
    own.write_bytes(DAMAGE[damage](own.read_bytes(), other.read_bytes()))
    assert run_python("assert answer(1) == 1").count("Built") == 1
    assert "Built" not in run_python("assert answer(1) == 1")


def test_an_intact_entry_that_does_not_load_is_rebuilt():
    toolchain, source = current_toolchain(), '#include "team.h"\nKILN_EXPORT int answer() { return 1; }'
    toolchain.cache.store(toolchain.key(source), b"a library for another system")
    assert toolchain.build(source).result().answer() == 1


@pytest.mark.parametrize("limit", ["1G", "0"], ids=["roomy", "evicting each other's"])
def test_eight_processes_share_an_empty_cache(limit, cache_folder, start_python, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_SIZE", limit)
    processes = [start_python("assert [answer(n) for n in range(3)] == [0, 1, 2]") for _ in range(8)]
    for process in processes:
        output = process.communicate()[0]
        assert process.returncode == 0, output
        assert "Warning" not in output
    assert {path.suffix for path in cache_folder.iterdir()} == {".so"}


def test_an_unwritable_folder_gives_one_warning(cache_folder, run_python, monkeypatch):
    cache_folder.write_text("a regular file")
    monkeypatch.setenv("KILN_CACHE_DIR", str(cache_folder / "below"))
    monkeypatch.setenv("PYTHONWARNINGS", "always::RuntimeWarning")
    output = run_python("assert [answer(n) for n in range(3)] == [0, 1, 2]")
    assert output.count("cannot use its kernel cache") == 1
    assert str(cache_folder) in output


def test_a_write_that_runs_out_of_space_gives_one_warning_and_leaves_nothing(cache_folder, wrap_compiler, run_python):
    wrap_compiler("ulimit -S -f unlimited")
    output = run_python("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        assert [answer(n) for n in range(3)] == [0, 1, 2]
    """)
    assert output.count("cannot use its kernel cache") == 1
    assert list(cache_folder.iterdir()) == []


def test_a_failed_source_is_kept_even_without_a_cache(cache_folder):
    cache_folder.write_text("a regular file")
    with pytest.warns(RuntimeWarning, match="kernel cache"), pytest.raises(BuildError) as caught:
        current_toolchain().build("nonsense").result()
    assert caught.value.source_path.read_text() == "nonsense"
    caught.value.source_path.unlink()


def test_the_least_recently_used_entries_go_first(cache_folder):
    cache = Cache(cache_folder, limit=3500)
    for number in range(3):
        os.utime(cache.store(key(number), bytes(1000)), (number, number))
    cache.find(key(0))
    cache.store(key(3), bytes(1000))
    assert [number for number in range(4) if cache.find(key(number))] == [0, 2, 3]


def test_the_limit_holds_and_spares_what_is_not_ours(cache_folder):
    strangers = add_strangers(cache_folder)
    cache = Cache(cache_folder, limit=20_000)
    for number in range(200):
        cache.store(key(number), bytes(300))
        assert cache.usage().bytes <= cache.limit
    assert cache.usage().bytes > cache.limit * 0.8
    assert all(path.exists() for path in strangers)


def test_clear_removes_our_files_of_any_version_and_no_others(cache_folder):
    strangers = add_strangers(cache_folder)
    cache = Cache(cache_folder)
    being_written, abandoned = (cache_folder / f"kiln-v1-{key(5)}.{n:016x}.tmp" for n in range(2))
    ours = [cache.store(key(1), b"new"), cache.keep_source(key(2), ""), cache_folder / f"kiln-v0-{key(3)}.so"]
    for path in being_written, abandoned, *ours:
        path.touch()
    os.utime(abandoned, (0, 0))
    assert cache.clear().libraries == 2
    assert not any(path.exists() for path in [*ours, abandoned])
    assert all(path.exists() for path in [*strangers, being_written])


def test_looking_at_a_cache_does_not_create_it(cache_folder):
    assert current_cache().usage() == current_cache().clear() == (0, 0)
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("100", 100), ("2k", 2048), (" 1.5 MiB", 3 << 19), ("2GB", 2 << 30)]
)
def test_sizes_take_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["big", "-1", "1 X", "G"])
def test_a_bad_size_names_the_variable(text, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_SIZE", text)
    with pytest.raises(SettingError, match="KILN_CACHE_SIZE"):
        current_cache()
