import itertools
import threading
import time
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.sources import Numbered, background, ids, numbered, uses
from torchkiln.data import EchoLoader, readahead


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("level", ["example", "batch"])
@pytest.mark.parametrize("factor", [1, 1.5, 2, 3.25])
def test_use_counts_length_and_stats(factor, level, prefetch):
    loader = EchoLoader(numbered(62, shuffle=True), factor, level, prefetch=prefetch)
    batches = list(loader)
    counts = uses(steps := ids(batches))
    assert len(steps) == len(loader) == factor * 16
    assert sorted(counts) == list(range(62)) and all(abs(count - factor) < 1 for count in counts.values())
    assert all(len(set(step)) == len(step) for step in steps)
    assert all(torch.equal(x[:, 0].long(), y) for x, y in batches)
    stats = loader.stats
    assert (stats.fresh_examples, stats.yielded_examples, stats.factor) == (62, counts.total(), factor)


@pytest.mark.parametrize("workers", [0, 2])
def test_factor_one_gives_the_plain_loaders_batches(workers):
    def two_epochs(loader):
        torch.manual_seed(3)
        return [(y.tolist(), torch.rand(()).item()) for _ in range(2) for _, y in loader]

    plain = numbered(22, shuffle=True, num_workers=workers)
    assert two_epochs(EchoLoader(plain, 1)) == two_epochs(plain)


def test_batches_repeat_in_a_row_unless_there_is_a_buffer():
    plain = ids(numbered())
    assert ids(EchoLoader(numbered(), 2, "batch")) == sorted(plain * 2)
    shuffled = ids(EchoLoader(numbered(), 2, "batch", buffer=32))
    assert sorted(shuffled) == sorted(plain * 2) != shuffled


def test_a_larger_buffer_mixes_more_batches():
    def mixed(buffer):
        steps = ids(EchoLoader(numbered(640, 16), buffer=buffer))
        return sum(len({number // 16 for number in step}) for step in steps) / len(steps)

    assert 1 == mixed(0) < mixed(64) < mixed(None) < mixed(1280)


def test_the_order_follows_the_seed_and_the_epoch_and_not_the_timing():
    first = EchoLoader(numbered(), 2.5, seed=1)
    epochs = [ids(first), ids(first)]
    assert epochs[0] != epochs[1]
    assert ids(EchoLoader(numbered(), 2.5, seed=2)) != epochs[0]
    for prefetch in 0, 1, 5:
        again = EchoLoader(numbered(delay=0.0005), 2.5, prefetch=prefetch, seed=1)
        again.set_epoch(1)
        assert ids(again) == epochs[1]


def test_the_epoch_reaches_the_sampler_even_after_iter():
    sampler = DistributedSampler(range(40), 2, 0)
    loader = EchoLoader(numbered(sampler=sampler), 1)
    batches = iter(loader)
    loader.sampler.set_epoch(7)
    assert list(itertools.chain(*ids(batches))) == list(sampler) and sampler.epoch == 7


@pytest.mark.parametrize("level", ["example", "batch"])
def test_a_kept_length_continues_the_source_across_epochs(level):
    offsets = itertools.count(0, 40)

    class Passes(list):
        def __iter__(self):
            offset = next(offsets)
            return ((x, y + offset) for x, y in super().__iter__())

    loader = EchoLoader(Passes(numbered()), 3, level, keep_length=True, buffer=24)
    epochs = [ids(loader) for _ in range(12)]
    assert len(loader) == 10 and {len(epoch) for epoch in epochs} == {10}
    counts = uses(itertools.chain(*epochs))
    assert all(counts[number] == 3 for number in range(80)) and max(counts) < 200


def test_a_kept_length_reshuffles_a_distributed_sampler_for_each_pass():
    sampler = DistributedSampler(range(40), 1, 0)
    loader = EchoLoader(numbered(sampler=sampler), 2, "batch", keep_length=True)
    epochs = []
    for epoch in range(4):
        loader.set_epoch(epoch)
        epochs.append(ids(loader))
    assert len(uses(epochs[0] + epochs[1])) == len(uses(epochs[2] + epochs[3])) == 40 and epochs[0] != epochs[2]


def test_unsized_and_empty_sources():
    loader = EchoLoader(iter(list(numbered())), 2.5)
    with pytest.raises(TypeError, match="has no len"):
        len(loader)
    assert loader and len(ids(loader)) == 25
    endless = EchoLoader((torch.arange(4) + 4 * n for n in itertools.count()), 2)
    assert len(list(itertools.islice(endless, 50))) == 50
    assert list(EchoLoader([])) == list(EchoLoader([], "auto")) == []


def test_a_source_that_cannot_restart_is_named():
    class Once:
        batches = iter([torch.arange(2)])

        def __len__(self):
            return 1

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match="must be able to restart"):
        list(EchoLoader(Once(), keep_length=True))


@pytest.mark.parametrize("per", ["batch", "example"])
@pytest.mark.parametrize("level", ["example", "batch"])
def test_each_copy_is_augmented_afresh(level, per):
    def jitter(batch):
        assert batch[0].ndim == (2 if per == "batch" else 1)
        return {"x": batch[0].add_(torch.rand(batch[0].shape) / 2), "y": batch[1]}

    batches = list(EchoLoader(numbered(), 3, level, jitter, per))
    x, y = (torch.cat([batch[name] for batch in batches]) for name in "xy")
    assert len(x.unique(dim=0)) == 120 and ((x - y[:, None]) <= 0.5).all()


def test_a_source_and_a_transform_that_draw_nothing_run_while_the_loop_works():
    has_read, has_made = threading.Event(), threading.Event()
    made = itertools.count(1)

    def source():
        for number in range(4):
            if number == 3:
                has_read.set()
            yield torch.tensor([number])

    def transform(batch):
        if next(made) == 7:
            has_made.set()
        return batch

    batches = iter(EchoLoader(source(), 4, "batch", transform))
    assert list(itertools.islice(batches, 5)) == [0, 0, 0, 0, 1]
    assert has_read.wait(30) and has_made.wait(30)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_reading_ahead_is_bounded(prefetch):
    read = []
    batches = iter(EchoLoader((read.append(n) or torch.tensor([n]) for n in range(99)), 1, prefetch=prefetch))
    assert list(itertools.islice(batches, 3)) == [0, 1, 2]
    deadline = time.monotonic() + 30
    while len(read) < 3 + prefetch and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    assert len(read) == 3 + prefetch


@pytest.mark.parametrize("level", ["example", "batch"])
def test_the_buffer_is_capped_in_bytes(level):
    source = (torch.zeros(4, 250) for _ in range(100))  # 4,000 bytes each.
    loader = EchoLoader(source, 2, level, buffer=10**6, buffer_bytes=40_000, prefetch=0)
    held = [2 * loader.stats.fresh_examples - loader.stats.yielded_examples for _ in loader]
    assert 24 <= max(held) <= 40 and held[-1] == 0


def test_a_buffered_example_does_not_keep_its_batch_alive():
    storages = []

    def source():
        for _ in range(30):
            storages.append(weakref.ref((batch := torch.zeros(4, 8)).untyped_storage()))
            yield batch

    for _ in EchoLoader(source(), 2, buffer=1000, prefetch=0):
        assert sum(storage() is not None for storage in storages) <= 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_sources_exception_reaches_the_caller(factor, workers):
    before = background()
    with pytest.raises(KeyError, match="example 21 is broken"):
        list(EchoLoader(DataLoader(Numbered(40, broken=21), 4, num_workers=workers), factor))
    for each in background() - before:
        assert not isinstance(each, threading.Thread)
        each.terminate()  # A failed DataLoader ends in a later collection, which would wait 5 s for each worker.


def test_a_transforms_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(EchoLoader(numbered(), transform=lambda batch: 1 / 0))


@pytest.mark.parametrize("factor", [1, 2, "auto"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_leaving_early_leaves_no_thread_or_worker(kind, factor):
    before = background()
    loader = EchoLoader(numbered(400, kind=kind, num_workers=2), factor, transform=lambda batch: batch)
    for step, _ in enumerate(loader):
        if step == 3:
            assert len(background() - before) == 4
            break
    assert background() <= before
    assert len(ids(loader)) == len(loader)


@pytest.mark.parametrize(("width", "has_maker"), [(4, False), (100_000, True)])
def test_only_large_batches_are_mixed_in_a_thread(width, has_maker):
    before, seen = background(), []
    for batch in EchoLoader(list(torch.arange(24.0)[:, None].expand(24, width).split(4)), 2, batch_first=True):
        seen += batch[:, -1].tolist()
        if len(seen) == 8:
            assert any("maker" in each.name for each in background() - before) == has_maker
    assert sorted(seen) == sorted([*range(24)] * 2)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_workers_that_wait_between_epochs_end_with_the_loader(ending):
    before = background()
    loader = EchoLoader(numbered(400, num_workers=1), 2, keep_length=True)
    ids(loader)
    assert len(background() - before) == 1
    if ending == "close":
        loader.close()
    else:
        del loader
    assert background() <= before


def test_a_new_loop_waits_for_a_read_that_outlasted_the_last(monkeypatch):
    monkeypatch.setattr(readahead, "PATIENCE_SECONDS", 0)
    is_reading = threading.Event()

    def source():
        yield from (0, 0, 0)
        is_reading.set()
        time.sleep(0.3)
        yield from (1, 2, 3)

    loader = EchoLoader(source(), 1)
    for step, _ in enumerate(loader):
        if step == 2:
            assert is_reading.wait(30)
            break
    assert list(loader)[-2:] == [2, 3]


@pytest.mark.parametrize("holder", ["source", "transform"])
def test_a_worker_that_is_forked_during_the_loop_inherits_no_held_lock(holder):
    lock, is_held = threading.Lock(), threading.Event()  # As the global generator's is during a draw.

    def hold(batch):
        with lock:
            is_held.set()
            time.sleep(0.1)
            is_held.clear()
        return batch

    source = [torch.arange(2)] * 9
    loader = EchoLoader(map(hold, source), 1) if holder == "source" else EchoLoader(source, 3, "batch", hold)
    validation = DataLoader([0], num_workers=1, collate_fn=lambda _: lock.locked(), multiprocessing_context="fork")
    for step, _ in enumerate(loader):
        if step == 2:  # The first calls are made in this thread.
            assert is_held.wait(30) and list(validation) == [False]
            break


def test_a_loop_that_was_overtaken_says_so():
    loader = EchoLoader(numbered())
    with pytest.raises(RuntimeError, match="iterated again"):
        for _ in loader:
            next(iter(loader))


@pytest.mark.parametrize(
    "wrong",
    [
        *({"factor": value} for value in (0, 0.5, "2", True, float("nan"), float("inf"), None)),
        *({"level": "row"}, {"transform_per": "image"}, {"transform": 3}, {"buffer": -1}, {"buffer": 2.5}),
        *({"prefetch": -1}, {"prefetch": 10**9}, {"seed": None}, {"max_factor": 0}, {"keep_length": True}),
        {"batch_first": 1},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        EchoLoader(iter([]), **wrong)
