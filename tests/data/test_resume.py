import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler as StatefulSampler

from tests.data.sources import Numbered, ids, numbered, uses
from torchkiln.data import EchoLoader
from torchkiln.data.migration import migrated


class Shuffled(list):
    def __iter__(self):
        return iter(random.sample(self[:], len(self)))


class OwnOrder(list):
    def __init__(self, batches, generator):
        super().__init__(batches)
        self.rng = generator

    def __iter__(self):
        return iter(sorted(self[:], key=lambda _: self.rng.random()))


def seeded():
    return torch.Generator().manual_seed(5)


def stateful(size=4, **settings):
    return numbered(30, size, kind=StatefulDataLoader, **settings)


def with_replacement():
    generator = seeded()
    return stateful(sampler=StatefulSampler(range(30), True, 40, generator), generator=generator)


SOURCES = {
    "shuffled": lambda: numbered(30, shuffle=True),
    "own generator": lambda: numbered(30, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "workers": lambda: numbered(30, shuffle=True, num_workers=1),
    "persistent workers": lambda: numbered(30, shuffle=True, num_workers=1, persistent_workers=True),
    "stateful": lambda: numbered(30, shuffle=True, kind=StatefulDataLoader),
    "stateful workers": lambda: numbered(30, shuffle=True, kind=StatefulDataLoader, num_workers=2),
    "stateful, generator": lambda: stateful(shuffle=True, generator=seeded()),
    "stateful, generator, workers": lambda: stateful(shuffle=True, generator=seeded(), num_workers=1),
    "stateful, generator, persistent workers": lambda: stateful(
        shuffle=True, generator=seeded(), num_workers=1, persistent_workers=True
    ),
    "stateful, torch's sampler": lambda: stateful(sampler=RandomSampler(range(30))),
    "stateful, torch's sampler, persistent workers": lambda: stateful(
        sampler=RandomSampler(range(30)), num_workers=1, persistent_workers=True
    ),
    "stateful, weighted": lambda: stateful(sampler=WeightedRandomSampler([1] * 30, 30, generator=seeded())),
    "stateful, batch sampler": lambda: stateful(
        1, batch_sampler=BatchSampler(RandomSampler(range(30), generator=seeded()), 4, False)
    ),
    "stateful, replacement": with_replacement,
    "own python generator": lambda: OwnOrder(numbered(30), random.Random(0)),
    "own numpy generator": lambda: OwnOrder(numbered(30), np.random.default_rng(0)),
    "own legacy generator": lambda: OwnOrder(numbered(30), np.random.RandomState(0)),
    "iterable": lambda: Shuffled(numbered(30)),
}
SETTINGS = {
    "examples": {"factor": 2.5, "buffer": 24},
    "batches": {"factor": 2, "level": "batch", "prefetch": 0},
    "plain": {"factor": 1},
    "kept length": {"factor": 1.5, "keep_length": True, "buffer": 16},
}
EPOCHS = 3


def checkpoint(loader):
    file = io.BytesIO()
    torch.save((loader.state_dict(), torch.get_rng_state(), random.getstate()), file)
    return file.getvalue()


def restore(saved, source, settings):
    torch.manual_seed(99)
    loader = EchoLoader(SOURCES[source](), **SETTINGS[settings])
    state, torchs, pythons = torch.load(io.BytesIO(saved), weights_only=True)
    loader.load_state_dict(state)
    torch.set_rng_state(torchs)
    random.setstate(pythons)
    return loader


CASES = [
    (source, settings)
    for source in SOURCES
    for settings in (["kept length", "plain"] if source.startswith("stateful, ") or " workers" in source else SETTINGS)
]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "settings"), CASES)
def test_a_state_from_any_step_gives_the_same_batches_to_the_end(source, settings):
    loader = EchoLoader(SOURCES[source](), **SETTINGS[settings])
    # A StatefulDataLoader draws its seed when it is made, so it has no state to save before its first batch.
    steps, saved = [], [] if "stateful" in source else [(0, 0, checkpoint(loader))]
    for epoch in range(EPOCHS):
        for _, y in loader:
            steps.append(y.tolist())
            torch.rand(1)  # As dropout would.
            saved.append((len(steps), epoch, checkpoint(loader)))
        saved.append((len(steps), epoch + 1, checkpoint(loader)))

    ends = [each for each, following in itertools.pairwise(saved) if each[1] < following[1]]
    between = [following for each, following in itertools.pairwise(saved) if each[1] < following[1]]
    edges = [saved[2], ends[0], between[0], saved[-6]]
    for done, epoch, state in edges if "workers" in source else saved if source == "shuffled" else edges + saved[::3]:
        resumed, rest = restore(state, source, settings), []
        for _ in range(epoch, EPOCHS):
            for _, y in resumed:
                rest.append(y.tolist())
                torch.rand(1)
        assert rest == steps[done:], done


def test_a_state_taken_after_leaving_the_loop_can_be_resumed_twice():
    whole = ids(EchoLoader(numbered(), 3))
    first = EchoLoader(numbered(), 3)
    steps = ids(itertools.islice(first, 7))
    state = first.state_dict()
    for _ in range(2):
        second, third = EchoLoader(numbered(), 3), EchoLoader(numbered(), 3)
        second.load_state_dict(state)
        middle = ids(itertools.islice(second, 5))
        third.load_state_dict(second.state_dict())
        assert steps + middle + ids(third) == whole
        assert third.stats.yielded_examples == 120


@pytest.mark.parametrize("generator", [lambda: None, seeded], ids=["global generator", "own generator"])
def test_a_stateful_source_is_not_read_again(generator):
    def make(broken):
        return EchoLoader(StatefulDataLoader(Numbered(200, broken=broken), 4, generator=generator()))

    first, second = make(None), make(broken=0)
    steps = ids(itertools.islice(first, 30))
    second.load_state_dict(first.state_dict())
    assert uses(steps + ids(second)) == dict.fromkeys(range(200), 2)


def test_another_epoch_drops_the_rest_of_the_saved_one():
    first, second = EchoLoader(numbered()), EchoLoader(numbered())
    ids(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert ids(second) == ids(first)


def test_an_epoch_in_place_of_the_saved_one_is_not_shuffled_as_the_first_was():
    first, second = (EchoLoader(numbered(shuffle=True, generator=seeded()), 1) for _ in range(2))
    begun = ids(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert begun != (following := ids(second))[:3] and following == ids(first)


def test_a_state_that_does_not_fit_is_refused_with_the_cause():
    state = EchoLoader(numbered()).state_dict()
    for loader, given, cause in [
        (EchoLoader(numbered(), 3), state, "factor=2.0, and this loader has 3.0"),
        (EchoLoader(numbered(80)), state, "len.loader.=10, and this loader has 20"),
        (EchoLoader(numbered()), state | {"version": 3}, "newer torchkiln"),
        (EchoLoader(numbered()), {}, "not the state_dict"),
    ]:
        with pytest.raises(ValueError, match=cause):
            loader.load_state_dict(given)


def test_a_stored_state_of_version_1_opens():
    stored = torch.load(Path(__file__).with_name("state-1.pt"), weights_only=True)
    loader, again = (EchoLoader(numbered(), 2.5, buffer=16) for _ in range(2))
    loader.load_state_dict(stored["state"])
    steps = ids(itertools.islice(loader, 5))
    again.load_state_dict(loader.state_dict())
    assert steps + ids(again) == stored["rest"]
    loader.load_state_dict(stored["state"])
    assert ids(loader) == stored["rest"]


@pytest.mark.parametrize("setting", [{"factor": "auto"}, {"keep_length": True}])
def test_a_state_of_version_1_learns_where_its_pass_began(setting):
    """Its 6 batches at factor 2.5 make 15 steps, so after 40 steps the pass began at 25 or later."""
    state = torch.load(Path(__file__).with_name("state-1.pt"), weights_only=True)["state"]
    state["settings"].update(setting)
    state["stream"]["served"] = 40
    assert 25 <= migrated(state)["stream"]["pass_factors"][0][0] < 40


def noisy_loader():
    def jitter(batch):
        return batch[0] + np.random.rand(), batch[1]

    return EchoLoader(numbered(shuffle=True), 2.5, transform=jitter, buffer=16)


def test_a_stored_state_of_version_2_opens():
    stored, loader = torch.load(Path(__file__).with_name("state-2.pt"), weights_only=True), noisy_loader()
    loader.load_state_dict(stored["state"])
    assert [x.tolist() for x, _ in loader] == stored["rest"] and len(stored["rest"]) == 16
