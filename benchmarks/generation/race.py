"""Tokens a second of prompts and of steps, beside llama.cpp, format for format and with no draft."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torchkiln.torch_ext import Engine

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns
from ..weights.bandwidth import bare_loops
from .files import FORMATS, Peer, parser_for, path_of, prepare

PROMPT, CONTEXTS, _STEPS, _PROBED_BYTES = 256, (256, 4096), 16, 512 << 20
_PROBE, _LEAST_AGREEMENT = list(range(1000, 1016)), 0.8  # A correlation of logits, which catches a broken kernel.


def tokens(count: int) -> list[int]:
    return [random.randrange(1000, 40_000) for _ in range(count)]


def seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    started = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - started


def _our_round(engine: Engine, prefix: list[int]) -> tuple[float, float]:
    """The engine finds the prefix in its cache. Each of the steps then follows on the whole prompt."""
    prompt = prefix + tokens(PROMPT)
    reading = seconds(engine.generate, prompt, 1)
    return reading, seconds(engine.generate, prompt + tokens(1), _STEPS, stop_ids=[], draft=None)


def _peer_round(session: Any, start: int) -> tuple[float, float]:
    return session.decode(tokens(PROMPT), start), session.steps(tokens(_STEPS), start + PROMPT)


def _heats(folder: Path, name: str, kind: str, rounds: int) -> Iterator[tuple[int, str, list[Any], list[Any]]]:
    """For each context and each of the peer's formats: our seconds and its, of prompts and of steps."""
    engine, exact = (Engine.load(path_of(folder, name, each, "kiln")) for each in (kind, "BF16"))
    others = [kind, *["Q4_K_M"] * (kind == "Q4_0" and path_of(folder, name, "Q4_K_M", "gguf").exists())]
    with Peer() as peer:
        sessions = {each: peer.Session(path_of(folder, name, each, "gguf"), max(CONTEXTS) + _STEPS) for each in others}
        for each, session in sessions.items():
            session.decode(_PROBE, 0)
            both = torch.stack(
                [exact.logits(_PROBE)[-1], engine.logits(_PROBE)[-1], torch.from_numpy(session.logits()[0])]
            )
            if not (agreement := both.corrcoef()[0].min()) > _LEAST_AGREEMENT:
                raise RuntimeError(f"The logits of {name} in {each} correlate with bfloat16's by only {agreement:.2f}.")
        for context in CONTEXTS:
            if prefix := tokens(context - PROMPT):
                engine.generate(prefix, 1)
                for session in sessions.values():
                    session.fill(prefix, path_of(folder, name, str(context), "state"))
            times: dict[str, list[tuple[float, float]]] = {who: [] for who in ("kiln", *sessions)}
            for number in range(rounds):
                for who in list(times)[:: 1 if number % 2 else -1]:
                    time.sleep(0.02)  # The last one's threads stop spinning.
                    times[who].append(
                        _our_round(engine, prefix) if who == "kiln" else _peer_round(sessions[who], len(prefix))
                    )
            for each in sessions:
                yield context, each, list(zip(*times["kiln"])), list(zip(*times[each]))


def rows(folder: Path, names: Sequence[str], rounds: int) -> Rows:
    sides = "kiln", "llama.cpp"
    yield ["model", "format", "context", "prompt", *sides, "steps", *sides, *(f"bandwidth, {each}" for each in sides)]
    ratios, loops = [], bare_loops(_PROBED_BYTES)
    for name in names:
        prepare(folder, name)
        for kind in reversed(FORMATS):
            for context, other, ours, theirs in _heats(folder, name, kind, rounds):
                bandwidth = _PROBED_BYTES / min(map(statistics.median, take_turns(loops, 3).values()))
                row: list[Any] = [name.rpartition("/")[2], other, context]
                for count, mine, its in zip((PROMPT, _STEPS), ours, theirs):
                    row += [
                        f"{paired_speedup(its, mine):.2f}x",
                        *(f"{count / statistics.median(x):.1f}" for x in (mine, its)),
                    ]
                cached = path_of(folder, name, str(context), "state").stat().st_size if context > PROMPT else 0
                for path, side in (
                    (path_of(folder, name, kind, "kiln"), ours),
                    (path_of(folder, name, other, "gguf"), theirs),
                ):
                    row.append(
                        f"{(path.stat().st_size + cached) * _STEPS / statistics.median(side[1]) / bandwidth:.0%}"
                    )
                ratios += [[paired_speedup(its, mine) for mine, its in zip(ours, theirs)]] * (other == kind)
                yield row
    prompts, steps = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios))
    yield ["geometric mean", "", "", prompts, "", "", steps, "", "", "", ""]


if __name__ == "__main__":
    parser = parser_for("race", __doc__)
    parser.add_argument("--rounds", type=int, default=3, help="paired ratios a figure (default: %(default)s)")
    options = parser.parse_args()
    print_markdown(rows(options.folder, options.models, options.rounds))
    print(f"\n{describe_machine()}")
