"""The measurements, each made in a fresh process: `python -m benchmarks.worker TASK JSON_ARGUMENTS OUTPUT_FILE`."""

import gc
import json
import logging
import logging.handlers
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Common to both compilers, so not part of either's first call.

from . import accuracy, memory, workloads
from .contestants import make_step, prepare
from .operators import computing_operators
from .timing import take_turns


def first_call(workload: str, backend: str) -> dict[str, float]:
    """From torch.compile to the first result, the backend's own imports included."""
    model, args = workloads.build(workload)
    builds = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logger = logging.getLogger("torchkiln.build")
    logger.addHandler(builds)
    logger.setLevel(logging.INFO)
    training = workload in workloads.TRAINING
    with torch.set_grad_enabled(training):
        started = time.perf_counter()
        make_step(prepare(model, backend), args, training)()
        return {"seconds": time.perf_counter() - started, "builds": len(builds.buffer)}


def race(workload: str, backends: dict[str, str | None], rounds: int, profile: bool) -> dict[str, Any]:
    """Checks the results, and times the contestants only if the challenger's are right."""
    model, args = workloads.build(workload)
    training = workload in workloads.TRAINING
    compilers = {role: backend for role, backend in backends.items() if backend}
    forwards = {role: prepare(model, backend) for role, backend in backends.items()}
    with torch.set_grad_enabled(training):
        if training:
            steady = accuracy.without_dropout(model)
            errors = {role: accuracy.training_error(prepare(steady, b), steady, args) for role, b in compilers.items()}
        else:
            errors = {role: accuracy.relative_error(forwards[role](*args), model(*args)) for role in compilers}
        if errors["challenger"] > accuracy.TOLERANCE:
            return {"errors": errors, "failure": f"wrong result: relative error {errors['challenger']:.1e}"}

        steps = {role: make_step(forward, args, training) for role, forward in forwards.items()}
        for step in steps.values():
            step()
        gc.collect()
        gc.freeze()  # Or a collection would walk both compilers' leftovers in some unlucky contestant's block.
        result = {"errors": errors, "times": take_turns(steps, rounds)}
        if not profile:
            return result
        forward, seed = forwards["challenger"], torch.ones(())  # Left to backward(), the seed would be an ATen call.
        step = (lambda: forward(*args).backward(seed)) if training else steps["challenger"]
        return {**result, "operators": computing_operators(step)}


def peak_memory(workload: str, backend: str | None) -> int:
    memory.use_small_pages()
    model, args = workloads.build(workload)
    memory.exempt(model, args)
    training = workload in workloads.TRAINING
    with torch.set_grad_enabled(training):
        return memory.peak_bytes(make_step(prepare(model, backend), args, training))


TASKS: dict[str, Callable[..., object]] = {"first_call": first_call, "race": race, "peak_memory": peak_memory}

if __name__ == "__main__":
    task, arguments, output = sys.argv[1:]
    Path(output).write_text(json.dumps(TASKS[task](**json.loads(arguments))))
    gc.freeze()  # Saves the second that Python's last collection takes.
