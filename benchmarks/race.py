"""Races eager PyTorch, Inductor and kiln, all with default options.

For each workload, fresh processes measure each compiler's first call from empty caches and kiln's first call in a
second process; one process checks the results against eager's and times all three in turns; and one for each
contestant measures its peak memory. The exit status is 1 if a workload crashed or gave a wrong result.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from .machine import describe_machine
from .report import report
from .results import Result, Settings
from .schedule import measure
from .timing import ROUNDS
from .workloads import SUITES


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="inference")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these workloads, from any suite")
    parser.add_argument("--quick", action="store_true", help="only check and time, with the usual lasting caches")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="paired ratios a workload (default: %(default)s)")
    parser.add_argument("--no-memory", action="store_true", help="skip the three processes that measure memory")
    parser.add_argument("--backend", default="kiln", help="the backend under test (default: %(default)s)")
    parser.add_argument("--rival", default="inductor", help="the backend to beat (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables here")
    options = parser.parse_args(arguments)

    known = [name for suite in SUITES.values() for name in suite]
    if unknown := [name for name in options.only or () if name not in known]:
        parser.error(f"unknown workload {', '.join(unknown)}; the known ones are {', '.join(known)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in options.json, options.markdown:
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    settings = Settings(options.backend, options.rival, options.rounds, options.quick, not options.no_memory)
    machine = describe_machine()
    heading = "; ".join(f"{name}: {value}" for name, value in machine.items()) + f"; rounds: {settings.rounds}"
    print(heading, flush=True)

    results = []
    for workload in options.only or SUITES[options.suite]:
        results.append(measure(workload, settings))
        print(_progress(results[-1], settings), file=sys.stderr, flush=True)
        # After every workload, so that an interrupted run keeps what it has.
        if options.json:
            rows = [dataclasses.asdict(result) | {"speedup": _speedups(result)} for result in results]
            figures = {"machine": machine, "settings": dataclasses.asdict(settings), "results": rows}
            options.json.write_text(json.dumps(figures, indent=1) + "\n")
        if options.markdown:
            options.markdown.write_text(f"{heading}\n\n{report(results, settings)}\n")

    print(f"\n{report(results, settings)}")
    return int(any(result.failure for result in results))


def _speedups(result: Result) -> dict[str, float | None]:
    return {role: result.speedup(role) for role in ("eager", "rival")}


def _progress(result: Result, settings: Settings) -> str:
    if result.failure:
        return f"{result.workload}: {result.failure}"
    return f"{result.workload}: {result.speedup('eager'):.2f}x eager, {result.speedup('rival'):.2f}x {settings.rival}"


if __name__ == "__main__":
    sys.exit(main())
