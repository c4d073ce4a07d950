"""What backup requests do for the tail, under bursty load, while one model server after another stalls."""

import argparse
import asyncio
import itertools
import os
import random
import selectors
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import yaml

from torchkiln.serving.archives.packing import pack

from ..tables import Rows, print_markdown
from . import servers
from .open_loop import Arrival, bursty_arrivals, send_all

# A budget of 1 keeps the budget out of the comparison.
POLICIES: dict[str, dict[str, Any]] = {
    "no backup": {"after": "never"},
    "at p95": {"after": "p95", "cancel": False, "budget": 1},
    "at 2 ms": {"after": "2 ms", "cancel": False, "budget": 1},
    "at 2 ms, with cancellation": {"after": "2 ms", "budget": 1},
    "the defaults": {},
}
_PROMISED_MS = 15
_WARM_UP_SECONDS = 3
_STALL_SECONDS, _STALL_EVERY = 0.1, 0.5


@dataclass
class Outcome:
    milliseconds: list[float] = field(default_factory=list)
    executions: int = 0


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.tail", description=__doc__)
    parser.add_argument("--servers", type=int, default=4, help="each with one instance (default: %(default)s)")
    parser.add_argument("--rate", type=float, default=150, help="requests a second (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each policy (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=10, help="of each turn (default: %(default)s)")
    parser.add_argument("--plot", type=Path, help="a PNG file for the distributions")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, backup in enumerate(POLICIES.values()):
            config = {"minWorkers": options.servers, "kiln": {"backup": backup}}
            (config_file := folder / "model-config.yaml").write_text(yaml.safe_dump(config))
            handler = str(Path(__file__).with_name("sleeping_handler.py"))
            pack(f"policy{index}", "1.0", handler, {"configFile": config_file}, [], folder / "store")
        flags = "--model-store", "store", "--models", "all", "--disable-token-auth", "--servers", options.servers
        (tally := folder / "tally").touch()
        with (
            servers.kiln(folder, *flags, environment={"TALLY_FILE": str(tally)}) as server,
            # epoll rounds a sleep up to whole milliseconds, which would count as latency.
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner,
        ):
            outcomes = runner.run(take_turns(server, tally, options.rate, options.rounds, options.seconds))
    print_markdown(rows(outcomes))
    if options.plot:
        plot(outcomes, options.plot)


async def take_turns(
    server: servers.Server, tally: Path, rate: float, rounds: int, seconds: float
) -> dict[str, Outcome]:
    """In a round, every policy meets the same requests and the same stalls."""
    port, outcomes = httpx.URL(server.addresses["inference"]).port or 80, {name: Outcome() for name in POLICIES}
    pids = [each["pid"] for each in httpx.get(f"{server.addresses['management']}/status").json()["servers"]]
    paths = [(name, f"/predictions/policy{index}") for index, name in enumerate(POLICIES)]
    draw = random.Random(0)
    for _, path in paths:
        await _under_stalls(pids, port, path, bursty_arrivals(draw, rate, _WARM_UP_SECONDS))
    for _ in range(rounds):
        arrivals = bursty_arrivals(draw, rate, seconds)
        for name, path in draw.sample(paths, len(paths)):
            before = tally.stat().st_size
            outcomes[name].milliseconds += [each * 1e3 for each in await _under_stalls(pids, port, path, arrivals)]
            outcomes[name].executions += tally.stat().st_size - before
    return outcomes


async def _under_stalls(pids: list[int], port: int, path: str, arrivals: list[Arrival]) -> list[float]:
    stalling = asyncio.create_task(_stall_in_turn(pids))
    try:
        return await send_all(port, path, arrivals)
    finally:
        stalling.cancel()
        await asyncio.sleep(_STALL_EVERY)  # Copies that nobody waits for may still run, and must be counted.


async def _stall_in_turn(pids: list[int]) -> None:
    for pid in itertools.cycle(pids):
        await asyncio.sleep(_STALL_EVERY - _STALL_SECONDS)
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(_STALL_SECONDS)
        finally:
            os.kill(pid, signal.SIGCONT)


def rows(outcomes: dict[str, Outcome]) -> Rows:
    yield ["backup", "requests", "p50, ms", "p95", "p99", "p99.9", f"% over {_PROMISED_MS} ms", "executions a request"]
    for name, outcome in outcomes.items():
        times = np.array(outcome.milliseconds)
        late, percentiles = 100 * np.mean(times > _PROMISED_MS), np.percentile(times, [50, 95, 99, 99.9])
        yield [name, f"{len(times):,}", *percentiles, float(late), outcome.executions / len(times)]


def plot(outcomes: dict[str, Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, outcome in outcomes.items():
        axes.ecdf(outcome.milliseconds, complementary=True, label=name)
    axes.axvline(_PROMISED_MS, color="#999999", linestyle=":")
    axes.set(xscale="log", yscale="log", xlabel="latency, ms", ylabel="share of requests that took longer")
    axes.set_xticks([10, _PROMISED_MS, 20, 30, 50, 100], ["10", str(_PROMISED_MS), "20", "30", "50", "100"])
    axes.set_xticks([], minor=True)
    axes.legend(frameon=False, loc="lower left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
