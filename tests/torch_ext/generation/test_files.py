"""Checkpoints, saved engines and their tokenizers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchkiln.torch_ext import Engine, load
from torchkiln.torch_ext.generation import pretrained
from torchkiln.torch_ext.toolchain import cache

from .models import assert_greedy, make, write_checkpoint

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Größe? {{ 1 }}"}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model, tokenizer = write_checkpoint(folder)
    engine = Engine.from_pretrained(folder)
    engine.save(path := tmp_path_factory.mktemp("saved") / "model.kiln")
    return folder, path, model, tokenizer


def test_only_text_needs_tokenizers(checkpoint, monkeypatch):
    _, path, model, _ = checkpoint
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    engine = Engine.load(path)
    assert_greedy(model, [5, 6], engine.generate([5, 6], 3, stop_ids=[]), 3)
    with pytest.raises(ImportError, match="pip install tokenizers"):
        engine.generate("Hello", 3)


def test_text_and_chats_are_read_and_written_as_transformers_does(checkpoint):
    _, path, model, tokenizer = checkpoint
    engine = Engine.load(path)
    chat_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for prompt, ids in (CHAT, chat_ids), ("Größe", tokenizer("Größe").input_ids):
        new = engine.generate(ids, 60, stop_ids=[])
        assert_greedy(model, ids, new, 60)
        expected = tokenizer.decode(new, skip_special_tokens=True)
        assert engine.generate([prompt], 60, stop_ids=[]) == [expected]
        assert "".join(engine.stream(prompt, 60, stop_ids=[])) == expected
    for prompt, cause in ("", "empty"), ([{"role": "cat", "content": ""}], "No such role"), ([{"a": 1}], "a 'role'"):
        with pytest.raises(ValueError, match=cause):
            engine.generate(prompt)


def test_a_stream_never_splits_a_character(checkpoint):
    ids = [*checkpoint[3]("é 窯🔥!").input_ids, 2]
    stream = Engine.load(checkpoint[1]).stream("a", allowed_tokens=lambda new: [ids[len(new)]])
    assert list(stream) == ["é", " ", "窯", "🔥", "!"]
    assert (stream.ids, stream.finish_reason) == (ids, "stop")


@pytest.mark.slow
def test_a_second_start_only_loads_until_something_changes(checkpoint, tmp_path, monkeypatch):
    reads, read = [], pretrained.Checkpoint.read
    monkeypatch.setattr(pretrained.Checkpoint, "read", lambda *args: reads.append(args) or read(*args))
    shutil.copytree(checkpoint[0], folder := tmp_path / "copy")
    first = Engine.from_pretrained(folder).logits([5, 6])
    assert torch.equal(Engine.from_pretrained(str(folder)).logits([5, 6]), first) and len(reads) == 1
    source = pretrained.Checkpoint(folder, None, False, None)
    kept = source.cached_path(None, None)
    assert len({kept, source.cached_path({"quantize": "int8"}, None), source.cached_path(None, torch.float16)}) == 3
    assert source.cached_path({"quantize": None}, None) == kept
    kept.unlink(), kept.write_bytes(b"damaged")
    assert torch.equal(Engine.from_pretrained(folder).logits([5, 6]), first) and len(reads) == 2
    model = make("llama", vocab_size=259, num_hidden_layers=1)
    model.lm_head.weight.data *= 2
    model.save_pretrained(folder)
    torch.testing.assert_close(Engine.from_pretrained(folder).logits([5, 6]), 2 * first)


def test_the_least_recently_used_engines_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "ENGINES_LIMIT", 250)
    store = cache.Cache(tmp_path, limit=50)
    paths = [store.engine_path(f"{n:032x}") for n in range(4)]
    for age, path in enumerate(paths):
        path.write_bytes(bytes(100)), os.utime(path, (age, age))
    store.remember("f" * 32, "a choice")
    store.evict_engines(keeping=paths[0])
    assert [each.exists() for each in paths] == [True, False, False, True]


@pytest.mark.slow
def test_loading_needs_no_compiler_and_maps_the_weights(checkpoint):
    """It also leaves with a stream running, and its threads spin at their barriers."""
    program = """
import sys, torch
from torchkiln.torch_ext import Engine
torch.set_num_threads(3)
engine = Engine.load(sys.argv[1])
print(engine.generate([[5] * 300, [6]], 20), ascii(engine.generate([{"role": "user", "content": "Hi"}])))
assert not {"transformers", "torchkiln.torch_ext.compiler"} & sys.modules.keys()
[span] = [line.split()[0].split("-") for line in open("/proc/self/maps") if sys.argv[1] in line]
weights = [each for each in engine._programs.contents.tensors.values() if each.ndim == 4]
assert weights and all(int(span[0], 16) < x.data_ptr() < int(span[1], 16) and x.data_ptr() % 64 == 0 for x in weights)
stream = engine.stream([5], 390, stop_ids=[])

import threading, time
class SlowToFree:
    def __del__(self):
        freeing.set(), time.sleep(0.3), print("freed")
dropped, freeing, go = Engine.load(sys.argv[1]), threading.Event(), threading.Event()
dropped._scheduler.marker, dropped._scheduler._plan = SlowToFree(), lambda: (go.wait(), ([], []))[1]
dropped._scheduler.submit([])  # Its thread comes to hold the last reference.
del dropped
go.set(), freeing.wait(60)
"""
    environment = os.environ | {"CXX": "", "PATH": "", "OMP_WAIT_POLICY": "active"}
    printed = subprocess.check_output([sys.executable, "-c", program, checkpoint[1]], env=environment, text=True)
    engine = Engine.load(checkpoint[1])
    assert (
        printed
        == f"{engine.generate([[5] * 300, [6]], 20)} {engine.generate([{'role': 'user', 'content': 'Hi'}])!a}\nfreed\n"
    )


def test_a_damaged_file_is_refused(checkpoint, tmp_path):
    content, path = checkpoint[1].read_bytes(), tmp_path / "damaged.kiln"
    start = 8 + int.from_bytes(content[:8], "little")
    flipped = [content[:n] + bytes([content[n] ^ 4]) + content[n + 1 :] for n in range(start, len(content) - 1, 9973)]
    swapped = (
        content[:start] + content[start + 4096 : start + 8192] + content[start : start + 4096] + content[start + 8192 :]
    )
    for damaged in b"", content[:-1], content[: len(content) // 2], swapped, *flipped:
        path.unlink(missing_ok=True), path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            Engine.load(path)
    with pytest.raises(ValueError, match="no torchkiln program"):
        load(checkpoint[1])


def test_version_1_opens():
    engine = Engine.load(Path(__file__).with_name("engine-1.kiln"))
    assert engine.generate(CHAT, 8, logprobs=0).ids == [213, 212, 212, 105, 190, 77, 100, 124]


def test_checkpoints_that_cannot_be_served_are_refused_before_their_weights_are_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        Engine.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model"):
        Engine.from_pretrained(tmp_path / "missing")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for config, cause in [
        ({"model_type": "mamba"}, "cannot serve MambaForCausalLM"),
        ({"model_type": "vit"}, "does not generate text"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "trust_remote_code"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match=cause):
            Engine.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    make("llama").model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no lm_head\.weight"):
        Engine.from_pretrained(tmp_path)
