"""The file: on other machines, from earlier releases, and damaged."""

import json
import logging
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

from torchkiln.torch_ext import export, load
from torchkiln.torch_ext.storage import Contents, read_archive, write_archive
from torchkiln.torch_ext.toolchain import current_isa

from ..harness import assert_close


def model_and_input():
    """As it was when the fixtures were exported, with a dynamic batch."""
    layers = nn.Conv1d(8, 16, 3), nn.GELU(), nn.Flatten(), nn.Linear(64, 5), nn.Softmax(1)
    model = nn.Sequential(*layers).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.arange(weight.numel()).mul(0.7).sin().view_as(weight) / 3)
    return model, torch.arange(3 * 8 * 6).cos().view(3, 8, 6)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, x = model_and_input()
    export(model, (x,), path := tmp_path_factory.mktemp("exported") / "model.kiln")
    return path, x, model(x)


def test_a_file_of_format_1_opens():
    model, x = model_and_input()
    assert_close(load(Path(__file__).with_name("program-1.kiln"))(x[1:]), model(x[1:]))


def test_weights_of_format_1_are_moved_to_whole_cache_lines():
    contents, _ = read_archive(Path(__file__).with_name("program-1.kiln"), "torchkiln program", 2)
    assert {each.data_ptr() % 64 for each in contents.tensors.values() if each.nbytes % 64 == 0} == {0}


def branching(x):
    """As it was when program-2.kiln was exported."""
    weight = torch.arange(36.0).sin().view(6, 6)
    return torch.cond(x.sum() > 0, lambda t: t @ weight, lambda t: t.exp(), (x,)).max(1)


def test_a_file_of_format_2_opens():
    program = load(Path(__file__).with_name("program-2.kiln"))
    for x in torch.rand(2, 6), -torch.rand(2, 6):
        torch.testing.assert_close(program(x), branching(x))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_are_read_in_the_file_and_a_new_export_leaves_them(tmp_path):
    model, x = nn.Linear(1024, 1024).requires_grad_(False), torch.randn(1, 1024)
    export(model, (x,), path := tmp_path / "model.kiln")
    program = load(path)
    weight = max(program._contents.tensors.values(), key=torch.numel)
    [whole] = [each for each in psutil.Process().memory_maps(grouped=False) if each.path == str(path)]
    assert weight.data_ptr() in range(*(int(end, 16) for end in whole.addr.split("-"))) and whole.anonymous == 0
    export(nn.ReLU(), (x,), path)
    assert_close(program(x), model(x))


ELSEWHERE = """
import json, sys, torch
from torchkiln.torch_ext import load
print(json.dumps(load(sys.argv[1])(torch.arange(3 * 8 * 6).cos().view(3, 8, 6)).tolist()))
stages = "graph", "weights", "lowering", "cpp", "compiler"
assert not {"torch._dynamo", "sympy", *(f"torchkiln.torch_ext.{name}" for name in stages)} & sys.modules.keys()
"""


@pytest.mark.slow
def test_a_matching_cpu_needs_no_compiler_no_cache_and_no_model(exported, tmp_path):
    path, _, expected = exported
    environment = os.environ | {"CXX": "no-such-compiler", "KILN_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE, path], env=environment, cwd=tmp_path)
    assert_close(torch.tensor(json.loads(printed)), expected)
    assert not (tmp_path / "cache").exists()


def test_another_cpu_rebuilds_or_says_that_it_needs_a_compiler(exported, monkeypatch, caplog):
    path, x, expected = exported
    if current_isa().name == "generic":
        monkeypatch.setattr("platform.system", lambda: "Another")
    monkeypatch.setenv("KILN_ISA", "generic")
    with caplog.at_level(logging.INFO, "torchkiln.build"):
        assert_close(load(path)(x), expected)
    assert "Rebuilding" in caplog.text
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"has to be rebuilt: it was built for .* this is generic.*no-such-compiler"):
        load(path)


def test_the_weights_are_plain_safetensors(exported):
    stored = safetensors.torch.load_file(exported[0])
    assert any(torch.equal(each, model_and_input()[0][3].bias) for each in stored.values() if each.shape == (5,))


def test_any_damage_is_noticed_or_harmless(exported, tmp_path):
    path, x, expected = exported
    content, spoiled = path.read_bytes(), tmp_path / "spoiled.kiln"
    header = 8 + int.from_bytes(content[:8], "little")
    versions = [b"", content[:100], content[:-1], content + b"\n", b"not a program at all"]
    for place in (*random.sample(range(header), 150), *random.sample(range(header, len(content)), 50)):
        versions.append(content[:place] + bytes([content[place] ^ 1 << random.randrange(8)]) + content[place + 1 :])
    refused = 0
    for version in versions:
        spoiled.write_bytes(version)
        try:
            assert_close(load(spoiled)(x), expected)
        except ValueError as error:
            assert "spoiled.kiln" in str(error) and ("damaged" in str(error) or "format version" in str(error))
            refused += 1
    assert refused > 0.9 * len(versions)


def test_a_newer_file_another_kind_of_file_and_no_file(tmp_path):
    write_archive(tmp_path / "newer.kiln", "torchkiln program", 3, Contents({}, {}))
    with pytest.raises(ValueError, match=r"format version 3, and this release reads version 2.*newer torchkiln"):
        load(tmp_path / "newer.kiln")
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="no torchkiln program"):
        load(tmp_path / "weights.safetensors")
    with pytest.raises(FileNotFoundError, match=r"missing\.kiln"):
        load(tmp_path / "missing.kiln")


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "model.kiln").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="on the CPU"):
        export(nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),), path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        export(nn.ReLU(), (torch.ones(2),), tmp_path / "nowhere" / "model.kiln")
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]
