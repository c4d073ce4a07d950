"""From seeds to verdicts: many programs to a graph, and one at a time only after a failure."""

import itertools
from typing import NamedTuple

from .accuracy import Rejected
from .generator import generate, mode_of
from .judge import faults_of, runs_in_eager
from .shrink import shrink

PROGRAMS_PER_GRAPH = 12
PER_DYNAMIC_GRAPH = 3  # One program's guard on a size would compile them all again.


class Outcome(NamedTuple):
    seed: int
    verdict: str  # "right", "wrong", "wrong in aot_eager too", "refused by autograd" or "unsteady in eager".
    details: str = ""


def batches(seeds):
    for mode, group in itertools.groupby(sorted(seeds, key=lambda seed: str(mode_of(seed))), mode_of):
        members, size = list(group), PER_DYNAMIC_GRAPH if mode.dynamic else PROGRAMS_PER_GRAPH
        yield from (members[start : start + size] for start in range(0, len(members), size))


def judge(seeds, shrinks=True):
    programs, outcomes = [], []
    for program in map(generate, seeds):
        if runs_in_eager(program):
            programs.append(program)
        else:
            outcomes.append(Outcome(program.seed, "refused by autograd"))
    try:
        return outcomes + (_judge_together(programs, shrinks) if programs else [])
    except Rejected:  # Eager gave other values than when the program was drawn, so there is nothing to judge by.
        if len(seeds) == 1:
            return [Outcome(seeds[0], "unsteady in eager", str(programs[0]))]
        return [outcome for seed in seeds for outcome in judge([seed], shrinks)]


def _judge_together(programs, shrinks):
    faults = faults_of(programs)
    outcomes = [Outcome(program.seed, "right") for program, fault in zip(programs, faults) if not fault]
    failed = [(program, fault) for program, fault in zip(programs, faults) if fault]
    if not failed:
        return outcomes
    if len(programs) == 1:
        return [_judge_failure(*failed[0], shrinks)]
    # An exception fails the whole graph, so halve it. A wrong value names its program.
    suspects = [program for program, _ in failed]
    parts = [[each] for each in suspects] if outcomes else [suspects[::2], suspects[1::2]]
    again = [outcome for part in parts for outcome in _judge_together(part, shrinks)]
    if all(outcome.verdict == "right" for outcome in again):
        program, fault = failed[0]
        excused = faults_of(programs, "aot_eager")[programs.index(program)]
        details = f"only in one graph with seeds {[each.seed for each in programs]}\n{program}\n{fault.details}"
        blamed = Outcome(program.seed, "wrong in aot_eager too" if excused else "wrong", details)
        again = [blamed if outcome.seed == program.seed else outcome for outcome in again]
    return outcomes + again


def _judge_failure(program, fault, shrinks):
    def is_excused(candidate):
        [theirs] = faults_of([candidate], "aot_eager")
        return theirs is not None and theirs.kind == fault.kind

    def still_fails(candidate):
        nonlocal fault
        [found] = faults_of([candidate]) if runs_in_eager(candidate) else [None]
        if found is None or found.kind != fault.kind or is_excused(candidate):
            return False
        fault = found
        return True

    if is_excused(program):
        return Outcome(program.seed, "wrong in aot_eager too", f"{program}\n{fault.details}")
    smallest = shrink(program, still_fails) if shrinks else program
    return Outcome(program.seed, "wrong", f"{smallest}\n{fault.details}")
