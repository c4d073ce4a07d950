"""Many chats, of which a third hang up. The cache and the memory must come out as they went in."""

import argparse
import json
import random
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from ..tables import Rows, print_markdown
from . import servers
from .openai_client import chat_body, posted, words

_CLIENTS, _STAGES = 8, 8


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.soak", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args(arguments)
    flags = "--hf", options.model, "--quantize", "int4", "--disable-token-auth"
    with tempfile.TemporaryDirectory() as folder, servers.kiln(Path(folder), *flags) as server:
        print_markdown(_rows(server, options.requests // _STAGES))
        if "Traceback" in server.log:
            raise RuntimeError(server.log)


def _rows(server: servers.Server, each_stage: int) -> Rows:
    yield ["requests", "share of the pages that are held", "MiB, server", "MiB, worker"]
    for stage in range(_STAGES):
        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(lambda number: _chat(server, number), range(stage * each_stage, (stage + 1) * each_stage)))
        _chat(server, 1)  # The gauge is as the last request has left it.
        page = httpx.get(f"{server.addresses['metrics']}/metrics", trust_env=False).text
        [held] = re.findall(r"(?m)^kiln_cache_usage_ratio\S* (\S+)$", page)
        own, *others = (each.memory_info().rss / 2**20 for each in server.processes())
        yield [str((stage + 1) * each_stage), float(held), own, sum(others)]


def _chat(server: servers.Server, number: int) -> None:
    generator, hangs_up = random.Random(number), number % 3 == 0
    body = chat_body(words(generator.randrange(4, 30), generator), 1000 if hangs_up else 8, stream=number % 3 < 2)
    with posted(server, "/v1/chat/completions", body) as response:
        if hangs_up:
            for _ in range(generator.randrange(8)):
                response.readline()
        elif not (response.read().endswith(b"data: [DONE]\n\n") if body["stream"] else json.load(response)["choices"]):
            raise RuntimeError("An answer is not whole.")


if __name__ == "__main__":
    main()
