"""A client that costs little, since it shares the cores with the server."""

import contextlib
import http.client
import json
import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .servers import Server

_WORDS = """
    river mountain village harbour winter garden letter stranger market bridge forest engine lantern doctor island
    teacher storm window journey castle baker secret morning station the a of and in with old small quiet bright
    found carried followed built remembered crossed opened waited
""".split()  # noqa: SIM905


class Timing(NamedTuple):
    first_token: float
    tokens: int


def words(count: int, generator: random.Random) -> str:
    return " ".join(generator.choices(_WORDS, k=count))


@contextlib.contextmanager
def posted(server: Server, path: str, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
    address = urlsplit(server.addresses["inference"]).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"{path} gave {response.status}: {response.read()!r}")
            yield response


def chat_body(text: str, tokens: int, **more: Any) -> dict[str, Any]:
    """It samples as llama.cpp does by default. Greedy text repeats itself, which our drafts would gain from."""
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **sampling, **more}


def stream(server: Server, text: str, tokens: int) -> Timing:
    started, first = time.perf_counter(), 0.0
    body = chat_body(text, tokens, stream=True, stream_options={"include_usage": True})
    with posted(server, "/v1/chat/completions", body) as response:
        for line in response:
            if not first and line.startswith(b"data: {"):
                first = time.perf_counter() - started
            if b'"completion_tokens"' in line:
                count = json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]
    if count != tokens:
        raise RuntimeError(f"The server wrote {count} tokens, and not {tokens}.")
    return Timing(first, count)
