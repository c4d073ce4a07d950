"""The routines of paged attention and sampling, against the torch code that defines them."""

import random
import struct

import pytest
import torch
import transformers

from torchkiln.torch_ext.graph.paging import PAGE, head_elements
from torchkiln.torch_ext.graph.sampling import NO_TOKEN, REQUEST, Request
from torchkiln.torch_ext.library import kiln

from ..harness import Compiled


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def table_of(spans):
    """Each span is its rows, its position and its pages. It is its own source."""
    words, lists = [len(spans), 0], []
    for rows, position, pages in spans:
        at = 2 + 5 * len(spans) + len(lists)
        words, lists = [*words, rows, position, at, position + rows, at], lists + pages
    return torch.tensor(words + lists, dtype=torch.int32)


LAYERS = [
    (6, 2, 64, 64, torch.float16, 1 << 30, ()),
    (3, 3, 20, 37, torch.float32, 150, ("sinks", "softcap", "bias")),
    (56, 1, 8, 80, torch.float32, 1, ()),
    (4, 2, 16, 16, torch.float16, 1 << 30, ("source",)),
]


def attention_case(shapes, heads, key_heads, depth, value_depth, dtype, window, extras, device="cpu"):
    """A function and its arguments. Each of five shapes has a span's rows and position, which is 0 in two."""
    pages = iter(random.sample(range(120), 120))
    spans = [(rows, start, [next(pages) for _ in range(-(-(rows + start) // PAGE))]) for rows, start in shapes]
    cache = torch.randn(120, 48 + key_heads * head_elements(depth, value_depth)).to(dtype)
    cache[list(pages)] = torch.nan
    if "source" not in extras:
        cache[spans[2][2] + spans[4][2]] = torch.nan  # What an earlier sequence left there.
    rows, sizes = sum(rows for rows, _ in shapes), [(heads, depth), (key_heads, depth), (key_heads, value_depth)]
    given = [torch.randn(count, rows, size) for count, size in sizes]
    optional = ("sinks", heads), ("bias", (heads, 9))
    sinks, bias = (torch.randn(shape, device=device) if name in extras else None for name, shape in optional)
    place = torch.tensor([48, window], dtype=torch.int32, device=device)

    def attend(query, key, value, cache, table):
        new = (None, None) if "source" in extras else (key, value)
        settings = key_heads, value_depth, 0.3, 2.0 * ("softcap" in extras)
        return kiln.paged_attention(query, *new, cache, table, place, sinks, bias, *settings)

    return attend, [each.to(device) for each in (*given, cache, table_of(spans))]


@pytest.mark.parametrize("layer", LAYERS)
def test_paged_attention(layer, threads):
    attend, (*given, cache, table) = attention_case([(1, 1100), (37, 250), (1, 0), (4, 126), (20, 0)], *layer)
    compiled, stored = Compiled(attend), cache.clone()
    expected, results = attend(*given, stored, table), []
    threads(2)
    compiled(*given, cache.clone(), table)
    run = compiled.compilations[0].run.__globals__
    for count in 1, 2, 3, 7:
        run["threads"] = lambda count=count: count
        results.append(compiled(*given, own := cache.clone(), table))
        assert layer[3] % 16 or torch.equal(own.nan_to_num(), stored.nan_to_num())  # Padding may differ.
    assert not compiled.report.fallbacks
    torch.testing.assert_close(results[0], expected, atol=1e-5, rtol=1e-4)
    assert all(torch.equal(each, results[0]) for each in results)


def request(**settings):
    return Request(1, 1, 0, 1, 0, 0, 0, 0, -1, *[0] * 6)._replace(**settings)


def table_with(requests, data=()):
    content = struct.pack(f"{2 + len(data)}i", 0, 2 + len(data), *data) + b"".join(
        REQUEST.pack(*each) for each in requests
    )
    return torch.frombuffer(bytearray(content), dtype=torch.int32)


@pytest.fixture
def sample():
    return Compiled(lambda logits, table: kiln.sample_tokens(logits, table))


def test_random_requests(sample):
    vocabulary, rng = 3001, random.Random(0)
    history, mask = [rng.randrange(40) for _ in range(60)], [rng.getrandbits(31) for _ in range(94)]
    data = [*history, *mask, 5, 3000, 7, *torch.tensor([4, 9, -torch.inf]).view(torch.int32).tolist()]
    choices = {
        "temperature": (0, 1e-30, 0.3, 1, 50),
        "top_p": (1, 1, 0, 0.3, 0.95),
        "top_k": (0, 0, 1, 7, 2000, 3001),
        "min_p": (0, 0, 0.05, 1),
        "logprobs": (-1, 0, 1, 20),
        "history_length": (0, 60),
        "mask_at": (0, 62),
        "bias_count": (0, 3),
    }
    fixed = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -0.2, "prompt_length": 20}
    fixed |= {"history_at": 2, "bias_at": 156}
    requests = [
        request(draw=rng.random(), **fixed, **{k: rng.choice(v) for k, v in choices.items()}) for _ in range(300)
    ]
    logits = torch.randn(300, vocabulary) * 3
    logits[:, :40] += 7
    logits[::2, 100:2000] = -torch.inf
    table = table_with(requests, data)
    torch.testing.assert_close(sample(logits, table), kiln.sample_tokens(logits, table), atol=1e-4, rtol=0)
    assert not sample.report.fallbacks


def test_the_distribution_is_that_of_transformers(sample):
    logits, draws = torch.randn(1, 50) * 2, 2000
    warpers = transformers.TemperatureLogitsWarper(1.5), transformers.TopKLogitsWarper(20)
    warpers += transformers.TopPLogitsWarper(0.9), transformers.MinPLogitsWarper(0.1)
    expected = transformers.LogitsProcessorList(warpers)(None, logits).softmax(1)[0]
    requests = [request(temperature=1.5, top_k=20, top_p=0.9, min_p=0.1, draw=n / draws) for n in range(draws)]
    found = sample(logits.repeat(draws, 1), table_with(requests))[:, 0].long().bincount(minlength=50) / draws
    torch.testing.assert_close(found, expected, atol=1.1 / draws, rtol=0)


def test_logits_that_are_not_finite_give_no_token(sample):
    logits = torch.zeros(8, 19)
    logits[0::4, 18], logits[1::4, 3], logits[2::4] = torch.nan, torch.inf, -torch.inf
    table = table_with([request(temperature=n // 4, logprobs=2, draw=0.999) for n in range(8)])
    assert sample(logits, table)[:, 0].tolist() == [*[NO_TOKEN] * 3, 0, *[NO_TOKEN] * 3, 18]
