"""Which processes measure a workload, in what order and with which caches."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import memory
from .results import Result, Settings

_ROOT = Path(__file__).resolve().parent.parent

# Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
_CACHE_VARIABLES = ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


class WorkerError(RuntimeError):
    pass


def measure(workload: str, settings: Settings) -> Result:
    """A crash costs only this workload's remaining figures."""
    result = Result(workload)
    try:
        if settings.quick:
            _race(result, settings, {})
        else:
            with tempfile.TemporaryDirectory(prefix="kiln-race-") as folder:
                _measure_all(result, settings, empty_caches(Path(folder)))
    except WorkerError as error:
        result.failure = str(error)
    return result


def empty_caches(folder: Path) -> dict[str, str]:
    for variable in _CACHE_VARIABLES:
        (folder / variable.lower()).mkdir()
    return {variable: str(folder / variable.lower()) for variable in _CACHE_VARIABLES}


def _measure_all(result: Result, settings: Settings, caches: Mapping[str, str]) -> None:
    # The cold processes fill the caches for all that follow.
    cold = run_worker("first_call", caches, workload=result.workload, backend=settings.challenger)
    rival = run_worker("first_call", caches, workload=result.workload, backend=settings.rival)
    warm = run_worker("first_call", caches, workload=result.workload, backend=settings.challenger)
    _race(result, settings, caches)
    if result.failure:
        return
    result.cold_seconds = {"rival": rival["seconds"], "challenger": cold["seconds"]}
    result.cold_builds, result.warm_builds, result.warm_seconds = cold["builds"], warm["builds"], warm["seconds"]
    if settings.memory and memory.can_measure():
        result.peak_bytes = {
            role: run_worker("peak_memory", {**caches, **memory.ENVIRONMENT}, workload=result.workload, backend=backend)
            for role, backend in settings.backends.items()
        }


def _race(result: Result, settings: Settings, caches: Mapping[str, str]) -> None:
    arguments = {"backends": settings.backends, "rounds": settings.rounds, "profile": not settings.quick}
    found = run_worker("race", caches, workload=result.workload, **arguments)
    result.errors, result.failure = found["errors"], found.get("failure")
    result.times, result.operators = found.get("times", {}), found.get("operators")


def run_worker(task: str, environment: Mapping[str, str], **arguments: object) -> Any:
    with tempfile.NamedTemporaryFile("r", suffix=".json") as output:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", task, json.dumps(arguments), output.name],
            cwd=_ROOT,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode != 0:
            tail = "\n".join(done.stdout.splitlines()[-40:])
            raise WorkerError(f"{task} ended with status {done.returncode}\n{tail}")
        return json.load(output)
