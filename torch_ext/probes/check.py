"""`options={"check": True}`: every call is held against eager, kernel by kernel and then pass by pass."""

from dataclasses import replace
from typing import Any

from ..compiler import Compilation
from .check_kernels import checking_kernels
from .check_passes import check_passes
from .rehearsal import spare_inputs, written_inputs


def with_checks(compilation: Compilation) -> Compilation:
    """The same compilation, whose `run` raises CheckError where it differs from eager."""
    run_kernels = checking_kernels(compilation)
    frozen = len(compilation.prologue.results) if compilation.prologue else 0
    written = written_inputs(compilation.module.graph)

    def run(inputs: list[Any]) -> list[Any]:
        before = spare_inputs(inputs[: len(inputs) - frozen], written)
        outputs = run_kernels(inputs)
        if compilation.joint and compilation.role == "forward":
            check_passes(compilation.joint, before, "joint forward and backward")
        check_passes(compilation.history, before, compilation.role)
        return outputs

    return replace(compilation, run=run)
