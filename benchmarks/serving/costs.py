"""The processor time that a request costs each kind of process in a cluster. Needs wrk."""

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import httpx
import psutil

from torchkiln.serving.archives.packing import pack

from ..tables import Rows, print_markdown
from . import servers
from .wrk import BODY, load

_CONNECTIONS = 32


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.costs", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each row (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=2, help="of each turn (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    with tempfile.TemporaryDirectory() as folder:
        pack("mlp", "1.0", str(Path(__file__).with_name("mlp_handler.py")), {}, [], Path(folder, "store"))
        flags = "--model-store", "store", "--disable-token-auth", "--enable-model-api", "--servers", 2
        with servers.kiln(Path(folder), *flags) as server:
            print_markdown(rows(server, options.rounds, options.seconds))


def rows(server: servers.Server, rounds: int, seconds: int) -> Rows:
    yield ["batch size", "requests/s", "router, µs", "model servers, µs", "instances, µs", "master, share of a core"]
    management, url = server.addresses["management"], f"{server.addresses['inference']}/predictions/mlp"
    for size in 1, 16:
        httpx.delete(f"{management}/models/mlp", timeout=60)
        settings = {"url": "mlp.mar", "initial_workers": "2", "batch_size": str(size)}
        httpx.post(f"{management}/models", params=settings, timeout=120).raise_for_status()
        httpx.post(url, json=json.loads(BODY)).raise_for_status()
        status, workers = httpx.get(f"{management}/status").json(), httpx.get(f"{management}/models/mlp").json()[0]
        groups = [[each["pid"] for each in kind] for kind in (status["servers"], workers["workers"])]
        groups = [[server.process.pid], *groups, [status["master"]["pid"]]]
        load(url, _CONNECTIONS, seconds)
        turns = []
        for _ in range(rounds):
            before, turn = list(map(_cpu_seconds, groups)), load(url, _CONNECTIONS, seconds)
            *on_path, master = (_cpu_seconds(group) - start for group, start in zip(groups, before))
            turns.append([turn.rate, *(each / turn.requests * 1e6 for each in on_path), master / seconds])
        yield [str(size), *map(statistics.median, zip(*turns))]


def _cpu_seconds(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


if __name__ == "__main__":
    main()
