"""Races torchkiln's server against TorchServe 0.12 with wrk, on loopback. Needs Java and wrk."""

import argparse
import contextlib
import json
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import httpx

from torchkiln.serving.archives.packing import pack

from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from . import servers
from .wrk import BODY, Load, load

# Batch size and delay in ms. TorchServe waits for a batch to fill, so its best setting has to be searched for.
BATCHINGS = (8, 1), (16, 1), (16, 5), (32, 1), (32, 5)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.race", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns of each server (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=2, help="of each turn (default: %(default)s)")
    parser.add_argument("--warm-up", type=int, default=30, help="seconds, for Java's compiler (default: %(default)s)")
    options = parser.parse_args(arguments)
    if missing := [tool for tool in ("java", "wrk") if not shutil.which(tool)]:
        parser.error(f"{missing[0]} is not installed")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pack("mlp", "1.0", str(Path(__file__).with_name("mlp_handler.py")), {}, [], Path(folder, "store"))
        flags = "--model-store", "store", "--disable-token-auth", "--enable-model-api"
        peer = stack.enter_context(servers.torchserve(Path(folder), {}, *flags))
        own = stack.enter_context(servers.kiln(Path(folder), *flags))
        print_markdown(Race(peer, own, options.rounds, options.seconds).rows(options.warm_up))


class Race(NamedTuple):
    peer: servers.Server
    own: servers.Server
    rounds: int
    seconds: int

    def rows(self, warm_up: int) -> Rows:
        yield ["", "TorchServe", "torchkiln", "ratio"]
        self._register(1, 100)
        for server in self.peer, self.own:
            load(_url(server), 32, warm_up)
        peer, own = self._take_turns(32)
        yield _row("requests/s, 32 connections, unbatched", peer, own, "rate")
        yield _row("p99 ms, 32 connections, unbatched", peer, own, "p99_ms")
        yield _row("median ms, 1 connection", *self._take_turns(1), "median_ms")
        memory = [sum(each.memory_full_info().pss for each in server.processes()) / 2**20 for server in self[:2]]
        yield ["MiB of all processes (PSS)", *memory, memory[1] / memory[0]]

        turns = []
        for size, delay in BATCHINGS:
            self._register(size, delay)
            turns.append(self._take_turns(32))
            yield _row(f"requests/s, batches of {size}, delay {delay} ms", *turns[-1], "rate")
        best = [max(statistics.median(each.rate for each in turn[side]) for turn in turns) for side in (0, 1)]
        yield ["requests/s, each server's best batching", *best, best[1] / best[0]]

    def _register(self, size: int, delay: int) -> None:
        answers = []
        for server in self.peer, self.own:
            models = f"{server.addresses['management']}/models"
            httpx.delete(f"{models}/mlp", timeout=60)
            settings = {
                "url": "mlp.mar",
                "initial_workers": "1",
                "batch_size": str(size),
                "max_batch_delay": str(delay),
            }
            httpx.post(models, params=settings, timeout=120).raise_for_status()
            answers.append(httpx.post(_url(server), json=json.loads(BODY)).raise_for_status().content)
            load(_url(server), 32, self.seconds)
        if answers[0] != answers[1]:
            raise RuntimeError(f"The servers' answers differ: {answers}")

    def _take_turns(self, connections: int) -> tuple[list[Load], list[Load]]:
        loads: tuple[list[Load], list[Load]] = [], []
        for turn in range(self.rounds):
            for side in (0, 1) if turn % 2 else (1, 0):
                loads[side].append(load(_url(self.own if side else self.peer), connections, self.seconds))
        return loads


def _url(server: servers.Server) -> str:
    return f"{server.addresses['inference']}/predictions/mlp"


def _row(title: str, peer: list[Load], own: list[Load], figure: str) -> list[str | float]:
    theirs, ours = ([getattr(each, figure) for each in loads] for loads in (peer, own))
    return [title, statistics.median(theirs), statistics.median(ours), paired_speedup(ours, theirs)]


if __name__ == "__main__":
    main()
