"""A bar with the best result so far, in a terminal or a notebook. Elsewhere, a line for each better result."""

import contextlib
import html
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import copy_context
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .mirror import Mirror
from .records import State
from .storage.store import StoreUnreachable

Show = Callable[[int, str], None]  # Takes the count so far, and the best result.
_REFRESH_SECONDS = 0.5


def count_ended(mirror: Mirror) -> int:
    return len(mirror.refresh()) - mirror.counts[State.RUNNING] - mirror.counts[State.LOST]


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
def showing_progress(mirror: Mirror, trials: int | None, steps: int | None) -> Iterator[None]:
    """It counts steps if they are the budget, and trials if not."""
    console, done = Console(stderr=True, markup=False, highlight=False, emoji=False), threading.Event()
    display = _in_a_notebook if console.is_jupyter else _as_a_bar if console.is_terminal else _as_lines
    with display(console, *((trials, "trials") if steps is None else (steps, "steps"))) as show:

        def refresh() -> None:
            ended = count_ended(mirror) - mirror.counts[State.PAUSED]
            show(ended if steps is None else mirror.steps, describe_best(mirror))

        def watch() -> None:
            while not done.wait(_REFRESH_SECONDS):
                with contextlib.suppress(StoreUnreachable):  # The workers report it.
                    refresh()

        # A notebook's kernel knows by the context which cell a thread's output belongs to.
        watcher = threading.Thread(target=copy_context().run, args=[watch], name="kiln-progress", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        refresh()


@contextlib.contextmanager
def _as_a_bar(console: Console, total: int | None, unit: str) -> Iterator[Show]:
    best_column = TextColumn("{task.description}", markup=False)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn(unit), TimeElapsedColumn(), best_column
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=total)
        yield lambda count, best: bar.update(task, completed=count, description=best)


@contextlib.contextmanager
def _as_lines(console: Console, total: int | None, unit: str) -> Iterator[Show]:
    shown = ""

    def show(count: int, best: str) -> None:
        nonlocal shown
        if best != shown:
            console.print(f"After {count} {unit}: {best}", soft_wrap=True)
        shown = best

    yield show


@contextlib.contextmanager
def _in_a_notebook(console: Console, total: int | None, unit: str) -> Iterator[Show]:
    """One output that is replaced in place. rich would need ipywidgets for that."""
    from IPython.display import DisplayHandle

    handle, start = DisplayHandle(), time.monotonic()

    def output(count: int, best: str) -> dict[str, str]:
        elapsed = timedelta(seconds=int(time.monotonic() - start))
        text = f"{count}{'' if total is None else f'/{total}'} {unit}, {elapsed}{best and ', '}{best}"
        bar = f'<progress value="{count}" max="{total}"></progress> ' if total else ""
        return {"text/plain": text, "text/html": f"<div>{bar}{html.escape(text)}</div>"}

    handle.display(output(0, ""), raw=True)
    yield lambda count, best: handle.update(output(count, best), raw=True)
