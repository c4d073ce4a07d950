from unittest import mock

from torchkiln.torch_ext import head_start
from torchkiln.torch_ext.cpp import libraries
from torchkiln.torch_ext.toolchain import current_toolchain


def test_only_an_empty_cache_starts_building_before_there_is_a_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    with mock.patch.object(libraries, "start_routine", wraps=libraries.start_routine) as start:
        head_start.start_common_routines()
    assert [call.args[1] for call in start.call_args_list] == ["runner", "matmul"]
    libraries.start_routine(current_toolchain(), "runner").result()
    with mock.patch.object(libraries, "start_routine") as start:
        head_start.start_common_routines()
    start.assert_not_called()


def test_a_bad_setting_is_left_for_the_first_graph_to_report(monkeypatch):
    monkeypatch.setenv("KILN_ISA", "abacus")
    with mock.patch.object(libraries, "start_routine") as start:
        head_start.start_common_routines()
    start.assert_not_called()
