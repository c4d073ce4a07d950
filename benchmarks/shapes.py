"""Changing sizes: a symbolic build against static ones, and `generate()` with a KV cache against eager."""

import functools
import statistics

import torch
import transformers

from . import accuracy, workloads
from .contestants import prepare
from .tables import Rows, print_markdown
from .timing import ROUNDS, paired_speedup, take_turns

SIZES = (2, 16), (4, 50), (8, 128)
PROMPT = "The potter took the bowls out of the kiln and"
NEW_TOKENS = 32


def symbolic_against_static() -> Rows:
    yield ["MiniLM's tokens", "symbolic over static time"]
    model, _ = workloads.build("minilm-b1-s16")
    symbolic = prepare(model, "kiln", dynamic=True)
    for batch, length in SIZES:
        _, args = workloads.on_tokens(model, batch, length)
        builds = {"static": prepare(model, "kiln", dynamic=False), "symbolic": symbolic}
        if max(accuracy.relative_error(build(*args), model(*args)) for build in builds.values()) > accuracy.TOLERANCE:
            raise SystemExit(f"MiniLM gave a wrong result at {batch} x {length}.")
        times = take_turns({name: functools.partial(build, *args) for name, build in builds.items()}, ROUNDS)
        yield [f"{batch} x {length}", paired_speedup(times["symbolic"], times["static"])]


def generating() -> Rows:
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    models = {role: transformers.AutoModelForCausalLM.from_pretrained(name).eval() for role in ("eager", "kiln")}
    models["kiln"].forward = torch.compile(models["kiln"].forward, backend="kiln")
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    steps = {role: functools.partial(model.generate, **prompt, **settings) for role, model in models.items()}
    if not torch.equal(steps["kiln"](), steps["eager"]()):
        raise SystemExit("distilgpt2 gave other tokens than in eager.")
    times = take_turns(steps, rounds=8)
    each = (statistics.median(seconds) / NEW_TOKENS * 1e3 for seconds in times.values())
    yield ["model", *(f"{role}, ms a token" for role in times), "speed-up"]
    yield ["distilgpt2", *each, f"{paired_speedup(times['eager'], times['kiln']):.2f}x"]


if __name__ == "__main__":
    with torch.no_grad():
        print_markdown(symbolic_against_static())
        print()
        print_markdown(generating())
