"""Timing in pairs.

A machine's speed drifts within seconds. So contestants take turns in short blocks, and a speed-up is the median of
the ratios within rounds, not a ratio of medians.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

BLOCK_SECONDS = 0.03
ROUNDS = 40

Step = Callable[[], object]
Clock = Callable[[], float]


def take_turns(steps: Mapping[str, Step], rounds: int, clock: Clock = time.perf_counter) -> dict[str, list[float]]:
    """Each contestant's seconds a call in each round."""
    calls = {name: _calls_in_a_block(step, clock) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    # Every order comes up, so that nobody always inherits the caches from the same neighbour.
    for order in itertools.islice(itertools.cycle(itertools.permutations(steps)), rounds):
        for name in order:
            times[name].append(_time_block(steps[name], calls[name], clock))
    return times


def take_turns_apart(steps: Mapping[str, Step], rounds: int) -> dict[str, list[float]]:
    """For contestants with thread pools of their own. Each starts once the last has stopped spinning, and warms up."""
    calls = {name: _calls_in_a_block(step, time.perf_counter) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(steps), len(steps)):
            _until_quiet()
            _time_block(steps[name], max(calls[name] // 4, 1), time.perf_counter)
            times[name].append(_time_block(steps[name], calls[name], time.perf_counter))
    return times


def _until_quiet(most_seconds: float = 1, nap: float = 0.005) -> None:
    for _ in range(round(most_seconds / nap)):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 5:
            return


def paired_speedup(baseline: Sequence[float], candidate: Sequence[float]) -> float:
    return statistics.median(slow / fast for slow, fast in zip(baseline, candidate, strict=True))


def _calls_in_a_block(step: Step, clock: Clock) -> int:
    """Also warms the step up."""
    step()
    calls = 1
    while (seconds := _time_block(step, calls, clock)) * calls < BLOCK_SECONDS:
        calls *= 2
    return max(1, round(BLOCK_SECONDS / seconds))


def _time_block(step: Step, calls: int, clock: Clock) -> float:
    started = clock()
    for _ in range(calls):
        step()
    return (clock() - started) / calls
