"""A bar with the best result so far. Where nobody watches a terminal, a line for each better result instead."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .mirror import Mirror
from .records import State
from .storage.store import StoreUnreachable

_REFRESH_SECONDS = 0.5


def count_ended(mirror: Mirror) -> int:
    return sum(record.state not in (State.RUNNING, State.LOST) for record in mirror.refresh())


def describe_best(mirror: Mirror) -> str:
    front = mirror.spec.pareto(mirror.records)
    if not front:
        return ""
    if len(mirror.spec.objectives) > 1:
        return f"{len(front)} on the Pareto front"
    [value] = front[0].value.values() if isinstance(front[0].value, dict) else [front[0].value]
    params = ", ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v!r}" for k, v in front[0].params.items())
    return f"best {value:.6g} (trial {front[0].number}: {params})"


@contextlib.contextmanager
def showing_progress(mirror: Mirror, total: int | None) -> Iterator[None]:
    console, done = Console(stderr=True, markup=False, highlight=False, emoji=False), threading.Event()
    is_live = console.is_terminal or console.is_jupyter
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(
        *columns, console=console, disable=not is_live, redirect_stdout=console.is_terminal and sys.stdout.isatty()
    )
    task, shown = bar.add_task("", total=total), ""

    def show() -> None:
        nonlocal shown
        ended, best = count_ended(mirror), describe_best(mirror)
        bar.update(task, completed=ended, description=best)
        if best != shown and not is_live:
            console.print(f"After {ended} trials: {best}", soft_wrap=True)
        shown = best

    def watch() -> None:
        while not done.wait(_REFRESH_SECONDS):
            with contextlib.suppress(StoreUnreachable):  # The workers report it.
                show()

    watcher = threading.Thread(target=watch, name="kiln-progress", daemon=True)
    with bar if is_live else contextlib.nullcontext():
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        show()
