"""The answer of `GET /status` for a terminal."""

from collections.abc import Iterator
from typing import Any

import typer

from .messages import visible
from .tables import print_table

Fields = dict[str, Any]


def print_status(status: Fields) -> None:
    servers, models = status["servers"], status["models"]
    tables = {
        ("server", "state", "address", "cores", "memory", "devices"): list(map(_server_row, servers)),
        ("model", "ready", "backups sent", "won", "cancelled", "denied"): [
            [_name(each), f"{each['readyWorkers']}/{each['wantedWorkers']}", *each["backups"].values()]
            for each in models
        ],
        ("model", "server", "instances", "memory", "waiting", "executions", "p50", "p99"): [
            _pool_row(server, pool) for server in servers for pool in server["models"]
        ],
        ("model", "validated on", "memory", "cores", "latency"): [
            [_name(model), run["kind"], _size(run["memory"]), _figure(run["cores"]), _figure(run["latencyMs"], " ms")]
            for model in models
            for run in model["validation"]
            if "memory" in run
        ],
    }
    for header, rows in tables.items():
        if rows:
            print_table(header, rows)
            typer.echo()
    for trouble in _troubles(status):
        typer.echo(visible(trouble))


def _server_row(server: Fields) -> list[Any]:
    devices = ", ".join(f"{each['name']} ({'out' if each['fault'] else each['kind']})" for each in server["devices"])
    return [
        server["name"],
        server["state"],
        server["address"] or "-",
        server["cores"],
        _size(server["memory"]),
        devices,
    ]


def _pool_row(server: Fields, pool: Fields) -> list[Any]:
    workers = pool["workers"]
    return [
        *(_name(pool), server["name"], ", ".join(f"{each['pid']} {each['status'].lower()}" for each in workers)),
        *(_size(sum(each["memoryUsage"] for each in workers)), pool["pendingRequests"], pool["executions"]),
        *(_figure(pool.get(key), " ms") for key in ("p50Ms", "p99Ms")),
    ]


def _troubles(status: Fields) -> Iterator[str]:
    if not status["master"]["isUp"]:
        yield "The master is down, and this is its last news. Servers that live serve on, but nothing can be changed."
    for server in status["servers"]:
        yield from (
            f"{each['name']} of {server['name']}: {each['fault']}" for each in server["devices"] if each["fault"]
        )
    for model in status["models"]:
        for run in model["validation"]:
            if run["objection"]:
                yield f"{_name(model)} does not suit {run['kind']}: {run['objection']}"
        if "loadError" in model:
            yield f"{_name(model)}: a worker {model['loadError']}"
        if "placementError" in model:
            yield f"{_name(model)}: {model['placementError']}"


def _name(model: Fields) -> str:
    return f"{model['modelName']} {model['modelVersion']}"


def _size(size: int) -> str:
    return f"{size >> 20:,} MiB"


def _figure(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:,.1f}{unit}"
