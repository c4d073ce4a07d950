"""Runs the tests that need a GPU, and races kiln against eager and Inductor on it, with no install or network."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ..tables import print_markdown
from .checkout import ROOT, stand_in_for_install
from .workloads import NAMES, SUITES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    choices = [*SUITES, *NAMES]
    parser.add_argument("--only", nargs="+", choices=choices, default=NAMES, metavar="NAME", help=", ".join(choices))
    parser.add_argument("--rounds", type=int, help="paired ratios a workload (default: 20, or 1 in a rehearsal)")
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--rehearse", action="store_true", help="try this command on a CPU; the times mean nothing")
    return parser.parse_args()


def main(options: argparse.Namespace, scratch: Path) -> int:
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no CUDA device. `make test` runs the Triton target's tests on its interpreter.")
    started = time.perf_counter()
    stand_in_for_install(scratch)
    os.environ.setdefault("KILN_CACHE_DIR", str(scratch / "cache"))
    # Every core is taken by a workload of its own.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", HF_HUB_OFFLINE="1")
    from .race import race

    pytest = [sys.executable, "-m", "pytest", "-q", "-n", "4", "-m", "cuda", "--tb=short", "tests/torch_ext/gpu"]
    tests = None if options.no_tests else subprocess.Popen(pytest, cwd=ROOT, stdout=sys.stderr)
    failures: list[str] = []
    place = "cpu" if options.rehearse else "cuda"
    rounds = options.rounds or (1 if options.rehearse else 20)
    names = [name for each in options.only for name in SUITES.get(each, [each])]
    print_markdown(race(names, place, rounds, tests.wait if tests else lambda: None, failures))
    failures += ["The tests failed."] if tests and tests.wait() else []
    device = "Triton's interpreter" if options.rehearse else torch.cuda.get_device_name()
    print(f"\n{device}, torch {torch.__version__}, {time.perf_counter() - started:.0f} s in all", *failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-") as folder:
        sys.exit(main(parse(), Path(folder)))
