"""What eight streams and the draft add to one stream's tokens a second, and Python's share of a step."""

import functools
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torchkiln.torch_ext import Engine

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from .files import FORMATS, RANDOM, parser_for, path_of, prepare
from .race import seconds, tokens

_STREAMS, _NEW_TOKENS, _ROUNDS = 8, 32, 3
_PASSAGE = (
    "The kiln was fired on the first cold morning of the year. By noon the chimney glowed, and the potter sat down to "
    "wait, because nothing that she did now could change what was inside. Forty bowls stood on the upper shelf, and "
    "twelve tall jars on the lower one. Two days later she opened the door and found that only one of them had cracked."
)
_QUOTING = f"{_PASSAGE}\n\nRepeat the text above, word for word."
_PROSE = "Write a short story about a lighthouse keeper.", "Explain why the sky is blue.", "How is bread made?"


def _ratio(baseline: Sequence[Callable[[], Any]], candidate: Sequence[Callable[[], Any]]) -> float:
    """Each round times every pair in turn."""
    times = [[(seconds(a), seconds(b)) for a, b in zip(baseline, candidate)] for _ in range(_ROUNDS)]
    return paired_speedup(*zip(*(map(sum, zip(*each)) for each in times)))


def _read_streams(engine: Engine, prompts: list[list[int]]) -> None:
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda prompt: list(engine.stream(prompt, _NEW_TOKENS, stop_ids=[], draft=None)), prompts))


def _draft_gain(engine: Engine, texts: Sequence[str]) -> float:
    chats = [[{"role": "user", "content": text}] for text in texts]
    plain, drafted = (
        [functools.partial(engine.generate, x, 72, draft=draft) for x in chats] for draft in (None, "lookup")
    )
    if [each() for each in plain] != [each() for each in drafted]:
        raise RuntimeError("The draft changed a result.")
    return _ratio(plain, drafted)


def _python_share(engine: Engine, prompt: list[int]) -> float:
    """Of the whole time, all that is not the native call."""
    runner, inside = engine._programs.step.__globals__, list[float]()
    native = runner["native"]
    runner["native"] = lambda *args: inside.append(seconds(native, *args))
    whole = seconds(engine.generate, prompt, 2 * _NEW_TOKENS, stop_ids=[], draft=None)
    runner["native"] = native
    return 1 - sum(inside) / whole


def rows(folder: Path, names: Sequence[str]) -> Rows:
    yield ["model", "format", "eight streams", "draft, quoting", "draft, prose", "Python's share"]
    gains = []
    for name in names:
        prepare(folder, name)
        for kind, option in FORMATS.items():
            engine, prompts = Engine.load(path_of(folder, name, kind, "kiln")), [tokens(33) for _ in range(_STREAMS)]
            engine.generate(prompts, 1)  # From here on, the prompts are in the cache.
            one, all_ = ([functools.partial(_read_streams, engine, each)] for each in (prompts[:1], prompts))
            gains.append(_STREAMS * _ratio(one, all_))
            drafts = ["" if name == RANDOM else f"{_draft_gain(engine, texts):.2f}x" for texts in ([_QUOTING], _PROSE)]
            share = f"{_python_share(engine, prompts[0]):.1%}"
            yield [name.rpartition("/")[2], option or "bfloat16", f"{gains[-1]:.2f}x", *drafts, share]
    yield ["geometric mean", "", f"{statistics.geometric_mean(gains):.2f}x", "", "", ""]


if __name__ == "__main__":
    options = parser_for("streams", __doc__).parse_args()
    print_markdown(rows(options.folder, options.models))
    print(f"\n{describe_machine()}")
