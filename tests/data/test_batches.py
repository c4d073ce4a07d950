"""Batches as people have them."""

import collections
import dataclasses
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import BatchEncoding

from tests.data.sources import uses
from torchkiln.data import CannotRebatch, EchoLoader
from torchkiln.data.trees import leaves, parts


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Record:
    y: torch.Tensor
    names: list
    mask: None = None


def rows(numbers, *shape):
    return torch.tensor(numbers).view(-1, *[1] * len(shape)).repeat(1, *shape)


def detection(numbers):
    images = tuple(torch.full((3, 2 + n % 3, 4), float(n)) for n in numbers)
    return images, tuple({"boxes": torch.full((n % 4, 4), n), "id": n} for n in numbers)


# Each is a collate function, and the way to read the numbers back. All fields of a row follow from its number.
FORMS = {
    "tensor": (lambda n: rows(n, 2), lambda b: b[:, 0]),
    "array": (lambda n: (rows(n, 2).numpy(), np.array(n)), lambda b: b[1]),
    "tuple": (lambda n: (rows(n, 2), rows(n)), lambda b: b[1]),
    "four alike": (lambda n: [rows(n, 5)] * 4, lambda b: b[3][:, 0]),
    "two views": (lambda n: [[rows(n, 3), -rows(n, 3)], rows(n)], lambda b: b[1]),
    "dict": (lambda n: {"a": {"x": rows(n, 2)}, "y": rows(n), "task": "qa"}, lambda b: b["y"]),
    "defaultdict": (lambda n: collections.defaultdict(list, y=rows(n)), lambda b: b["y"]),
    "read-only": (lambda n: types.MappingProxyType({"y": rows(n)}), lambda b: b["y"]),
    "named tuple": (lambda n: Pair(rows(n, 2), rows(n)), lambda b: b.y),
    "dataclass": (lambda n: Record(rows(n), list(map(str, n))), lambda b: b.y),
    "strings": (lambda n: list(map(str, n)), lambda b: b),
    "list of dicts": (lambda n: [{"x": torch.full((9,), i), "id": i} for i in n], lambda b: [e["id"] for e in b]),
    "list of images": (lambda n: [torch.full((9, 2), i) for i in n], lambda b: [e[0, 0] for e in b]),
    "token lists": (lambda n: {"tokens": [[i] * (1 + i % 3) for i in n], "y": rows(n)}, lambda b: b["y"]),
    "encoding": (lambda n: BatchEncoding({"input_ids": rows(n, 6), "labels": rows(n)}), lambda b: b["labels"]),
    "detection": (detection, lambda b: [target["id"] for target in b[1]]),
}


def assert_same(batch, expected):
    assert type(batch) is type(expected)
    if (own := parts(batch)) is None:
        assert np.array_equal(batch, expected) and getattr(batch, "dtype", 0) == getattr(expected, "dtype", 0)
    else:
        assert list(own) == list(parts(expected))
        for name, part in own.items():
            assert_same(part, parts(expected)[name])


def spoil(batch):
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            leaf[...] = -7
    for part in (batch, *(parts(batch) or {}).values()):
        if isinstance(part, list | dict):
            part.clear()


@pytest.mark.filterwarnings("ignore:EchoLoader cannot tell")
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("level", ["example", "batch"])
@pytest.mark.parametrize("form", FORMS)
def test_an_echo_is_what_the_collate_function_would_give(form, level, size):
    collate, read = FORMS[form]
    loader, steps = EchoLoader(DataLoader(range(38), size, collate_fn=collate), 3, level), []
    for batch in loader:
        steps.append(list(map(int, read(batch))))
        assert_same(batch, collate(steps[-1]))
        spoil(batch)
    assert uses(steps) == dict.fromkeys(range(38), 3) and len(steps) == len(loader)
    if size == 7:
        assert any(step != list(range(step[0], step[0] + len(step))) for step in steps) == (level == "example")
        assert loader.stats.yielded_examples == 3 * 38


@pytest.mark.filterwarnings("ignore:EchoLoader cannot tell")
@pytest.mark.parametrize("form", FORMS)
def test_a_source_that_states_no_batch_size(form):
    collate, read = FORMS[form]
    for batch in EchoLoader([collate(list(range(start, start + 6))) for start in range(0, 36, 6)], 2):
        assert_same(batch, collate(list(map(int, read(batch)))))


@pytest.mark.parametrize("form", ["tensor", "array", "dict", "named tuple", "dataclass", "encoding", "detection"])
def test_a_transform_for_each_example_keeps_the_form(form):
    collate, read = FORMS[form]
    source = DataLoader(range(20), 5, collate_fn=collate)
    for batch in EchoLoader(source, transform=lambda example: example, transform_per="example"):
        assert_same(batch, collate(list(map(int, read(batch)))))


def test_padded_batches_mix_only_with_those_of_their_width():
    source = [{"ids": rows(list(range(4 * n, 4 * n + 4)), 5 + n % 3)} for n in range(18)]
    batches = [batch["ids"] for batch in EchoLoader(source)]
    assert all((batch // 4 % 3 == batch.shape[1] - 5).all() for batch in batches)
    assert any(len((batch // 4).unique()) > 1 for batch in batches)
    assert uses(batch[:, 0].tolist() for batch in batches) == dict.fromkeys(range(72), 2)


def test_a_list_that_can_be_read_in_two_ways_is_echoed_whole_with_a_warning():
    source = DataLoader(range(9), 3, collate_fn=lambda n: {"images": [torch.full((3, 2), i) for i in n]})
    with pytest.warns(UserWarning, match="echoes such batches whole"):
        assert len(list(EchoLoader(source))) == 6


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (torch.zeros(11, 6), "has 11 entries where .* has 4"),
        (1234, "is a single number"),
        (torch.tensor(3.0), "is a single number"),
        (object(), "is of type object"),
        (torch.eye(4).to_sparse(), "is not dense"),
    ],
    ids=["concatenated", "number", "rank 0", "object", "sparse"],
)
def test_a_field_that_cannot_be_rebatched_is_named_with_the_way_out(extra, words):
    source = [{"x": torch.zeros(4, 2), "extra": extra}] * 3
    with pytest.raises(CannotRebatch, match=rf"batch\['extra'\] {words}.* level='batch'"):
        list(EchoLoader(source))
    assert len(list(EchoLoader(source, level="batch"))) == 6


def test_time_major_batches_are_refused():
    source = DataLoader(range(8), 4, collate_fn=lambda n: {"text": rows(n, 9).T})
    with pytest.raises(CannotRebatch, match="has 9 rows, though the loader's batch_size is 4"):
        list(EchoLoader(source))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
@pytest.mark.parametrize("transform", [None, lambda batch: batch + 1])
@pytest.mark.parametrize("level", ["example", "batch"])
def test_pinned_batches_stay_pinned(level, transform):
    source = DataLoader(torch.zeros(20, 3), 4, pin_memory=True)
    assert all(batch.is_pinned() for batch in EchoLoader(source, 2, level, transform))
