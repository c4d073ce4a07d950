"""Divides one machine between several model servers."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from .topology import Topology

Item = TypeVar("Item")


def slice_machine(machine: Topology, servers: int | None) -> list[Topology]:
    """By default one for each GPU, or else for each NUMA node. Cores and GPUs are dealt in runs, in their order."""
    numbers = sorted({core.node for core in machine.cores})
    nodes = [[core for core in machine.cores if core.node == number] for number in numbers]
    servers = servers or len(machine.gpus) or len(nodes)
    if servers <= len(nodes):
        cores = [[core for node in run for core in node] for run in _runs(nodes, servers)]
    else:
        guests = [len(run) for run in _runs(range(servers), len(nodes))]
        # With too few cores, all roam the node: pinned, two busy servers could share a core while another idles.
        cores = [
            run if count <= len(node) else node for node, count in zip(nodes, guests) for run in _runs(node, count)
        ]
    share = (machine.quota or len(machine.cores)) / servers
    gpu_runs = _runs(machine.gpus, servers)
    return [
        Topology(tuple(own), machine.memory // servers, share if share < len(own) else None, tuple(gpus), first)
        for own, gpus, first in zip(cores, gpu_runs, itertools.accumulate(map(len, gpu_runs), initial=0))
    ]


def _runs(items: Sequence[Item], count: int) -> list[list[Item]]:
    ends = [-(-len(items) * index // count) for index in range(count + 1)]
    return [list(items[start:end]) for start, end in itertools.pairwise(ends)]
