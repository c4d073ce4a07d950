"""Times the master's planner on described clusters of growing size, and checks every constraint."""

import argparse
import statistics
from collections.abc import Sequence

from ..tables import Rows, print_markdown
from .described import random_cluster

_INSTANCES_A_SERVER = 10


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.placement", description=__doc__)
    parser.add_argument("--servers", type=int, nargs="+", default=[125, 250, 500, 1000, 2000, 4000])
    parser.add_argument("--seeds", type=int, default=3, help="clusters of each size (default: %(default)s)")
    options = parser.parse_args(arguments)
    print_markdown(rows(options.servers, options.seeds))


def rows(sizes: Sequence[int], seeds: int) -> Rows:
    yield ["servers", "instances", "unplaced", "broken", "sharing a machine", "s to place", "µs each", "s, idle step"]
    for servers in sizes:
        instances, faults, placing, idling = servers * _INSTANCES_A_SERVER, [], [], []
        for seed in range(seeds):
            cluster = random_cluster(servers, instances, seed)
            cluster.settle()
            unplaced = instances - sum(cluster.planner.serving(each).total() for each in cluster.planner.plans.values())
            faults.append((unplaced, len(list(cluster.broken_constraints())), cluster.sharing_a_machine()))
            placing.append(sum(cluster.step_seconds[:-1]))
            idling.append(cluster.step_seconds[-1])
        seconds = statistics.median(placing)
        counts = [f"{count:,}" for count in (servers, instances, *map(sum, zip(*faults)))]
        yield [*counts, seconds, seconds / instances * 1e6, statistics.median(idling)]


if __name__ == "__main__":
    main()
