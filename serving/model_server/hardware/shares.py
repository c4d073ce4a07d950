"""Divides the cores between the front end and the instances. Plans are pure, so any machine can be described."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...config.server import Isolation
from ...transport.records import Share
from .topology import Core, Topology


@dataclass(frozen=True)
class Division:
    communication: tuple[int, ...]  # The front end's CPUs.
    compute: tuple[Core, ...]
    max_threads: int  # That can compute at once, under a quota too.
    remark: str | None = None


def divide(topology: Topology, isolation: Isolation) -> Division:
    cores, remark = topology.cores, None
    communication = _cpus(cores)
    has_hyperthreads = len(communication) > len(cores)
    if isolation == "none":
        pass
    elif has_hyperthreads and (isolation == "interleaved" or len(cores) == 1):
        communication = tuple(sorted(cpu for core in cores for cpu in core.cpus[1:]))
        cores = tuple(Core(core.node, core.cpus[:1]) for core in cores)
    elif len(cores) == 1:
        remark = "There is only one CPU, so communication and computation share it."
    else:
        communication, cores = cores[-1].cpus, cores[:-1]
        if isolation == "interleaved":
            remark = "There are no hyperthreads to interleave, so communication gets a core of its own."
    return Division(communication, cores, max(1, min(len(cores), int(topology.quota or len(cores)))), remark)


def share_out(division: Division, wishes: Sequence[int | None]) -> list[Share]:
    """One share for each wish: so many cores, or None for an even part of what the others leave."""
    nodes = {node: list(cores) for node, cores in itertools.groupby(division.compute, lambda core: core.node)}
    wanted = [min(wish or 1, max(map(len, nodes.values()))) for wish in wishes]
    guests: dict[int, list[int]] = {node: [] for node in nodes}

    def crowding(node: int, more: int) -> float:
        return (sum(wanted[guest] for guest in guests[node]) + more) / len(nodes[node])

    for index in sorted(range(len(wishes)), key=lambda index: -wanted[index]):
        guests[min(nodes, key=lambda node: crowding(node, wanted[index]))].append(index)

    shares: dict[int, tuple[int, Sequence[Core], int]] = {}
    for node, cores in nodes.items():
        spare = len(cores) - sum(wanted[guest] for guest in guests[node])
        open_wishes = [guest for guest in guests[node] if wishes[guest] is None]
        for guest in itertools.islice(itertools.cycle(open_wishes), max(spare, 0)):
            wanted[guest] += 1
        free = iter(cores)
        for guest in guests[node]:
            # With too few cores, all roam the node: pinned, two busy instances could share a core while another idles.
            own = cores if spare < 0 else list(itertools.islice(free, wanted[guest]))
            shares[guest] = node, own, min(wanted[guest], len(own))

    # A quota limits the threads and not the CPUs: if every container took the first few, they would all collide.
    allowance = min(1.0, division.max_threads / min(sum(wanted) or 1, len(division.compute)))
    return [
        Share(node, _cpus(own), threads if wishes[index] else max(1, int(threads * allowance + 1e-9)))
        for index, (node, own, threads) in sorted(shares.items())
    ]


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))
