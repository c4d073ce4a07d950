"""Scheduling, settings and streams."""

import gc
import os
import random
import threading
import weakref

import pytest
import torch

from torchkiln.torch_ext import Engine
from torchkiln.torch_ext.generation.pages import PagePool
from torchkiln.torch_ext.generation.steps import Stepper

from . import models
from .models import VOCABULARY, assert_greedy, make, prompts


@pytest.fixture(scope="module")
def model():
    return make("llama")


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    Engine(model).save(path := tmp_path_factory.mktemp("engine") / "model.kiln")
    return path


@pytest.fixture
def engine(path):
    return Engine.load(path)


@pytest.fixture
def steps(monkeypatch):
    """The number of rows of each span of each step."""
    seen, step = [], Stepper.step
    monkeypatch.setattr(
        Stepper, "step", lambda self, spans: seen.append([len(x.tokens) for x in spans]) or step(self, spans)
    )
    return seen


class Gate:
    """As `allowed_tokens`, it holds the engine in the middle of a step."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, ids):
        if len(ids) == 2:
            self.reached.set()
            assert self.opened.wait(30)
        return range(VOCABULARY)


def test_a_long_prompt_joins_a_running_stream_in_chunks(engine, model, steps):
    (short, long), gate = prompts(5, 300), Gate()
    running = engine.stream(short, 20, stop_ids=[], allowed_tokens=gate)
    assert gate.reached.wait(30)
    joining = engine.stream(long, 5, stop_ids=[], draft=None)
    gate.opened.set()
    assert_greedy(model, short, list(running), 20)
    assert_greedy(model, long, list(joining), 5)
    assert steps[3:9] == [*[[1, 64]] * 4, [1, 44], [1, 1]]


def test_a_next_turn_pays_only_for_its_new_tokens(engine, model, steps):
    first, more = prompts(70, 9)
    second = first + engine.generate(first, 30, stop_ids=[]) + more
    steps.clear()
    stream = engine.stream(second, 3, stop_ids=[])
    assert_greedy(model, second, list(stream), 3)
    assert (stream.cached_tokens, steps[0]) == (96, [13])


def test_only_prompts_with_the_same_salt_share_pages(engine):
    [prompt], cached = prompts(41), []
    for salt in "a", "b", "a":
        (stream := engine.stream(prompt, 2, stop_ids=[], cache_salt=salt)).join()
        assert stream.poll(1) == 3 and len(list(stream)) == 2
        cached.append(stream.cached_tokens)
    assert cached == [0, 0, 32] and engine.steps >= 6


def test_prompts_of_one_step_share_their_prefix_and_only_that(engine, model, steps):
    prefix, other = prompts(48, 16)
    given = [[*prefix, 5], [*prefix, 6], other + prefix[16:] + [5]]
    for prompt, result in zip(given, engine.generate(given, 2, stop_ids=[])):
        assert_greedy(model, prompt, result, 2)
    assert steps[0] == [49, 1, 49]


def test_closing_or_dropping_a_stream_frees_its_pages(engine):
    gate, [prompt] = Gate(), prompts(40)
    stream = engine.stream(prompt, 300, stop_ids=[], allowed_tokens=gate)
    assert gate.reached.wait(30) and engine.free_cache_tokens == engine.cache_tokens - 48
    stream.close()
    assert engine.free_cache_tokens == engine.cache_tokens
    assert (list(stream), stream.finish_reason) == ([], "cancelled")
    dropped = engine.stream(prompt, 300, stop_ids=[])._sequence
    gc.collect()
    gate.opened.set()
    assert dropped.ended.wait(30) and dropped.finish_reason == "cancelled"


def test_random_traffic_on_a_small_cache(engine, path):
    small, rng, texts = Engine.load(path, cache_bytes=9 * engine._page_bytes), random.Random(0), prompts(70, 70)
    cases = []
    for seed in range(60):
        settings = {"seed": seed, "temperature": rng.choice([0, 0.7]), "frequency_penalty": rng.choice([0, -1])}
        cases.append((rng.choice(texts)[: rng.randint(1, 70)], {"max_new_tokens": rng.randint(1, 70), **settings}))
    streams = [small.stream(prompt, **settings) for prompt, settings in cases]
    for number, (stream, (prompt, settings)) in enumerate(zip(streams, cases)):
        if number % 5 == 0:
            stream.close()
        else:
            assert list(stream) == engine.generate(prompt, draft=None, **settings)
    assert small.free_cache_tokens == small.cache_tokens


def test_right_guesses_save_steps_and_wrong_ones_stop(engine, steps):
    looping = {"stop_ids": [], "logit_bias": {7: 100}}
    assert engine.generate([3, 4], 100, **looping) == [7] * 100 and len(steps) < 20
    steps.clear()
    # Each three tokens have come before, and were followed by another.
    settings = {"stop_ids": [], "logit_bias": dict.fromkeys(range(4), 1e4), "temperature": 50, "seed": 0}
    drafted = engine.generate([3, 4], 300, **settings)
    assert sum(rows != [1] for rows in steps) < 20
    assert drafted == engine.generate([3, 4], 300, draft=None, **settings)


def test_seeds_stops_and_limits(engine):
    [prompt] = prompts(10)
    first, again, other, *unseeded = (
        engine.generate(prompt, 30, 2.0, seed=n, stop_ids=[]) for n in (1, 1, -1, None, None)
    )
    assert first == again != other and unseeded[0] != unseeded[1]
    assert engine.generate(prompt, 30, 2.0, seed=1, stop_ids=[first[9]]) == first[: first.index(first[9]) + 1]
    ending = {"logit_bias": {2: 100}}
    assert engine.generate(prompt, 5, **ending) == [2] and engine.generate(prompt, 5, stop_ids=[], **ending) == [2] * 5
    assert engine.generate([prompt, prompt], 0) == [[], []] and engine.generate([]) == []
    assert len(engine.generate([5] * 395, 64, stop_ids=[])) == 5
    assert engine.generate(torch.tensor([prompt]), 4) == engine.generate(iter([tuple(prompt)]), 4)


def test_penalties_and_log_probabilities(engine, model):
    [prompt] = prompts(30)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=1.8, eos_token_id=None)
    result = engine.generate(prompt, 20, stop_ids=[], repetition_penalty=1.8, logprobs=3)
    assert (result.ids, result.text, result.finish_reason) == (expected[0, 30:].tolist(), None, "length")
    for token, logprobs in zip(result.tokens, models.logits(model, prompt + result.ids)[29:].log_softmax(1)):
        top = logprobs.topk(3)
        assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-4)
        assert token.top == pytest.approx(dict(zip(top.indices.tolist(), top.values.tolist())), abs=1e-4)
    assert len(set(engine.generate(prompt, 150, stop_ids=[], presence_penalty=100))) == 150


def test_a_mask_binds_and_its_failure_is_its_own(engine, model):
    def above_the_last(ids):
        return torch.arange(VOCABULARY) == (ids[-1] + 3 if ids else 30)

    [prompt] = prompts(10)
    assert engine.generate(prompt, 4, 1.0, allowed_tokens=above_the_last) == [30, 33, 36, 39]
    healthy = engine.stream(prompt, 100, stop_ids=[])
    for hook, kind, cause in [
        (lambda ids: 1 / 0, ZeroDivisionError, "zero"),
        (lambda ids: [], RuntimeError, "none is allowed"),
        (lambda ids: next(iter(())), RuntimeError, "raised StopIteration"),
        (lambda ids: torch.ones(VOCABULARY, dtype=torch.int32), TypeError, "A mask is of bools"),
        (lambda ids: [VOCABULARY], ValueError, "outside the vocabulary"),
        (lambda ids: engine.generate([1]), RuntimeError, "cannot call the engine"),
    ]:
        with pytest.raises(kind, match=cause):
            engine.generate(prompt, allowed_tokens=hook)
    assert_greedy(model, prompt, list(healthy), 100)


def test_a_failed_step_is_raised_and_leaves_no_page_to_share(engine, model, monkeypatch):
    [prompt] = prompts(50)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Stepper, "step", lambda *_: bytearray(1 << 60))
        engine.generate(prompt)
    assert_greedy(model, prompt, engine.generate(prompt, 5, stop_ids=[]), 5)


def test_an_engine_is_freed_also_after_an_error(path):
    engine = Engine.load(path)
    with pytest.raises(RuntimeError, match="none is allowed"):
        engine.generate([5], allowed_tokens=lambda ids: [])
    engine._scheduler._thread.join()
    stepper = weakref.ref(engine._scheduler.stepper)
    del engine
    gc.collect()
    assert stepper() is None


def test_the_garbage_collector_may_close_a_stream_in_the_middle_of_planning(engine, monkeypatch):
    doomed, publish = engine.stream([5], 390, stop_ids=[], allowed_tokens=(gate := Gate())), PagePool.publish
    assert gate.reached.wait(30)
    monkeypatch.setattr(PagePool, "publish", lambda *args: doomed.close() or publish(*args))
    gate.opened.set()
    assert doomed._sequence.ended.wait(30) and doomed.finish_reason == "cancelled"
    assert engine.free_cache_tokens == engine.cache_tokens


def test_a_forked_child_can_generate(engine):
    expected = engine.generate([3, 4], 5)
    if not (child := os.fork()):
        os._exit(engine.generate([3, 4], 5) != expected)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([], {}, "prompt is empty"),
        ([5] * 401, {}, "401 tokens, which is past the context of 400"),
        ([5] * 400, {}, "leaves no room"),
        ([5, VOCABULARY], {}, "id 211, which is outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "1.5, which is no token id"),
        (None, {}, "A prompt is a list"),
        ("text", {}, "has no tokenizer"),
        ([5], {"temperature": float("nan")}, "temperature takes a number from 0 up"),
        ([5], {"top_p": 1.5}, "top_p"),
        ([5], {"top_k": 2.5}, "top_k takes a whole number"),
        ([5], {"max_new_tokens": -1}, "max_new_tokens"),
        ([5], {"logprobs": 21}, "from 0 to 20"),
        ([5], {"draft": "model"}, "'lookup' or None"),
        ([5], {"stop_ids": [999]}, "stop_ids has the id 999"),
        ([5], {"logit_bias": {999: 1}}, "logit_bias has the id 999"),
        ([5], {"do_sample": True}, "no setting 'do_sample'"),
        ([5], {"logit_bias": [5]}, "takes a dict"),
        ([5], {"decoder_prompt": [5]}, "for an encoder-decoder"),
    ],
)
def test_bad_input_is_refused_before_any_step(engine, steps, prompt, settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        engine.generate([[3], prompt], **settings)
    with pytest.raises((ValueError, TypeError), match=cause):
        engine.stream(prompt, **settings)
    assert not steps


def test_a_cache_too_small_for_one_sequence_is_named(engine, path):
    with pytest.raises(ValueError, match="one page of 16 tokens takes"):
        Engine.load(path, cache_bytes=100)
    small = Engine.load(path, cache_bytes=2 * engine._page_bytes)
    assert len(small.generate([5] * 20, 13, stop_ids=[])) == 13
    with pytest.raises(ValueError, match=f"cache_bytes={3 * engine._page_bytes} or more"):
        small.generate([5] * 20, 14)


def test_guesses_that_find_no_room_in_the_cache_are_dropped(engine, path, monkeypatch):
    room, step = [], Stepper.step

    def noting_room(self, spans):
        room.extend(16 * len(each.pages) - each.position - len(each.tokens) for each in spans)
        return step(self, spans)

    monkeypatch.setattr(Stepper, "step", noting_room)
    small, settings = Engine.load(path, cache_bytes=4 * engine._page_bytes), {"stop_ids": [], "logit_bias": {7: 100}}
    given = [[n, 7, 7, 7, 7, 7] for n in range(3, 7)]
    assert small.generate(given, 40, **settings) == [[7] * 40] * 4 and small.free_cache_tokens == small.cache_tokens
    assert min(room) >= 0
