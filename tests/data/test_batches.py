"""Batches as people have them."""

import collections
import dataclasses
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers import BatchEncoding, BatchFeature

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


@dataclasses.dataclass
class Derived:
    y: torch.Tensor

    def __post_init__(self):
        self.twice = 2 * self.y


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Wrapped(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.held = items

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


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
    "added attribute": (lambda n: Derived(rows(n)), lambda b: b.twice // 2),
    "keys as attributes": (lambda n: Attributes(y=rows(n)), lambda b: b.y),
    "own mapping": (lambda n: Wrapped(y=rows(n)), lambda b: b["y"]),
    "features": (lambda n: BatchFeature({"y": rows(n)}), lambda b: b.y),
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


@pytest.mark.slow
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


@pytest.mark.parametrize("level", ["example", "batch"])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_detection_examples_are_transformed_though_box_counts_equal_the_batch_size(size, level):
    def collate(numbers):
        targets = tuple({"boxes": torch.full((1 + n % 4, 4), n)} for n in numbers)
        return tuple(torch.full((3, 5, 5), n) for n in numbers), targets

    def number(example):
        image, target = example
        assert image.shape == (3, 5, 5) and target["boxes"][0, 0] == image[0, 0, 0]
        return int(image[0, 0, 0]), target

    loader = EchoLoader(DataLoader(range(21), size, collate_fn=collate), 2, level, number, "example")
    assert uses(numbers for numbers, _ in loader) == dict.fromkeys(range(21), 2)


@pytest.mark.parametrize(
    "batching", [{"batch_size": 8}, {"batch_sampler": torch.utils.data.BatchSampler(range(10), 2, False)}]
)
def test_a_list_of_two_images_is_not_split_into_channels(batching):
    source = DataLoader(torch.zeros(10, 3, 5, 5), collate_fn=list, **batching)
    loader = EchoLoader(source, transform=lambda image: image.shape, transform_per="example")
    assert [shape for batch in loader for shape in batch] == [(3, 5, 5)] * 20


@pytest.mark.filterwarnings("ignore:EchoLoader cannot tell")
def test_a_short_batch_is_not_misread_where_full_ones_are_in_doubt():
    source = DataLoader(range(5), 2, shuffle=True, collate_fn=lambda n: [rows(n, 3), rows(n, 3)])
    loader = EchoLoader(source, keep_length=True)
    assert all(torch.equal(x, y) for _ in range(30) for x, y in loader)


@pytest.mark.parametrize("per", ["batch", "example"])
def test_torchvision_flips_a_mask_with_its_image(per):
    ramp = torch.arange(5).expand(4, 5, 5)
    source = [(tv_tensors.Image(ramp[:, None]), tv_tensors.Mask(ramp))] * 3
    for image, mask in EchoLoader(source, transform=v2.RandomHorizontalFlip(1), transform_per=per):
        assert type(mask) is tv_tensors.Mask and torch.equal(mask, ramp.flip(2)) and torch.equal(image[:, 0], mask)


def test_a_transform_that_treats_examples_differently_loses_nothing():
    def first(transform):
        return next(iter(EchoLoader([{"n": torch.arange(3), "task": "qa"}], 1, "example", transform, "example")))

    found = first(lambda each: {"n": int(each["n"]) or None, "task": f"qa {each['n']}"})
    assert found == {"n": [None, 1, 2], "task": ["qa 0", "qa 1", "qa 2"]}
    with pytest.raises(ValueError, match=r"batch\['tokens'\] several lengths"):
        first(lambda each: {"tokens": [7] * (1 + each["n"])})


def test_auto_refuses_a_batch_at_once_and_not_when_loading_slows_down():
    with pytest.raises(CannotRebatch, match="is a single number"):
        next(iter(EchoLoader([{"x": torch.zeros(4), "count": 4}] * 3, "auto")))


def test_padded_batches_mix_only_with_those_of_their_width():
    source = [{"ids": rows(list(range(4 * n, 4 * n + 4)), 5 + n % 3)} for n in range(18)]
    batches = [batch["ids"] for batch in EchoLoader(source)]
    assert all((batch // 4 % 3 == batch.shape[1] - 5).all() for batch in batches)
    assert any(len((batch // 4).unique()) > 1 for batch in batches)
    assert uses(batch[:, 0].tolist() for batch in batches) == dict.fromkeys(range(72), 2)


def test_a_list_that_can_be_read_in_two_ways_is_echoed_whole_with_a_warning():
    source = DataLoader(range(9), 3, collate_fn=lambda n: {"images": [torch.full((3, 2), i) for i in n]})
    with pytest.warns(UserWarning, match="batches whole"):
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


class PinnedMemory(TorchFunctionMode):
    """Stands in for a GPU's driver. It pins as ATen's `_pin_memory` does: by a copy into the same strides."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.is_pinned:
            return any(args[0] is each for each in self.tensors)
        if function is not torch.Tensor.pin_memory:
            return function(*args, **kwargs or {})
        self.tensors.append(torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype).copy_(args[0]))
        return self.tensors[-1]


def test_an_expanded_tensor_from_a_transform_is_pinned():
    def to_colour(grey):
        return grey.expand(-1, 3, -1, -1), grey.repeat(1, 3, 1, 1).to(memory_format=torch.channels_last)

    with PinnedMemory():
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.zeros(1).expand(3).pin_memory()
        source = [torch.rand(4, 1, 5, 5).pin_memory() for _ in range(3)]
        batches = list(EchoLoader(source, transform=to_colour, prefetch=0))
        assert len(batches) == 6
        for expanded, repeated in batches:
            assert expanded.is_pinned() and torch.equal(expanded, repeated)
            assert repeated.is_pinned() and repeated.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
@pytest.mark.parametrize("transform", [None, lambda batch: batch + 1, lambda batch: batch.expand(2, -1, -1)])
@pytest.mark.parametrize("level", ["example", "batch"])
def test_pinned_batches_stay_pinned(level, transform):
    source = DataLoader(torch.zeros(20, 3), 4, pin_memory=True)
    assert all(batch.is_pinned() for batch in EchoLoader(source, 2, level, transform))
