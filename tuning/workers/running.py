"""Calls the user's function for one trial, and turns whatever happens into the trial's outcome."""

import contextlib
import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from ..records import State
from ..trial import RUNNING_HERE, Infeasible, Stop, Trial, TrialEnded

Verdict = Literal["go", "stop", "pause"]
OUT_OF_MEMORY = "Out of memory: "
_TUNER = str(Path(__file__).parent.parent)
_TORCHS_WORDS = ("out of memory", "can't allocate memory")


class _Pause(Stop):
    pass


@dataclass(frozen=True)
class Outcome:
    state: State
    note: str = ""
    value: Any = None
    generator: Generator[Any, None, Any] | None = None  # Of a paused trial, if it can go on from where it is.


class Reporter(Protocol):
    trial: Trial

    def report(self, value: Any, step: int | None, metrics: Mapping[str, Any], is_yielded: bool) -> Verdict: ...


_heard: ContextVar[list[Any] | None] = ContextVar("kiln_heard", default=None)  # The last report, for a direct call.
_current: ContextVar[Reporter | None] = ContextVar("kiln_trial", default=None)
# A new thread inherits no context. For each trial in this process, the threads that it cannot have started.
_strangers: dict[int, tuple[Reporter, set[threading.Thread]]] = {}


def _starter_of_this_thread() -> Reporter | None:
    thread = threading.current_thread()
    candidates = [reporter for reporter, strangers in list(_strangers.values()) if thread not in strangers]
    return candidates[0] if len(candidates) == 1 else None


def current_trial() -> Trial | None:
    """The trial that the calling code runs in, if any."""
    reporter = _current.get() or _starter_of_this_thread()
    return reporter.trial if reporter else None


def report(value: Any, step: int | None = None, **metrics: Any) -> None:
    """Adds a point to the current trial's curve, and leaves the function if it should stop. Elsewhere, does nothing."""
    if (heard := _heard.get()) is not None:
        heard[:] = [value]
    if reporter := _current.get():
        if (verdict := reporter.report(value, step, metrics, False)) != "go":
            raise Stop if verdict == "stop" else _Pause
    elif reporter := _starter_of_this_thread():
        reporter.report(value, step, metrics, False)  # Unwinding this thread could leave the function waiting for ever.
    elif _strangers and threading.current_thread() is not threading.main_thread():
        warnings.warn(
            "report() does nothing here: it cannot tell which trial this thread works for. "
            "Hand the thread its work through contextvars.copy_context().run.",
            stacklevel=2,
        )


def call_to_the_end(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What it returns, or else what it yields or reports last."""
    heard: list[Any] = [None]
    token = _heard.set(heard)
    try:
        if inspect.isgenerator(result := function(*args, **kwargs)):
            try:
                while True:
                    heard[:] = [next(result)]
            except StopIteration as end:
                result = end.value
        return heard[0] if result is None else result
    finally:
        _heard.reset(token)


def run_trial(begin: Callable[[], Any], reporter: Reporter) -> Outcome:
    """`begin` calls the user's function, or gives the generator of a paused trial."""
    try:
        with _inside(reporter):
            result = begin()
            return _drive(result, reporter) if isinstance(result, Generator) else Outcome(State.COMPLETED, value=result)
    except Stop as stop:
        return Outcome(State.PAUSED if isinstance(stop, _Pause) else State.STOPPED)
    except Infeasible as reason:
        return Outcome(State.INFEASIBLE, str(reason))
    except Exception as error:  # The user's code may raise anything, and its traceback is kept with the trial.
        if _is_out_of_memory(error):
            return Outcome(State.INFEASIBLE, f"{OUT_OF_MEMORY}{error}")
        return Outcome(State.FAILED, _users_traceback(error))


def _drive(generator: Generator[Any, None, Any], reporter: Reporter) -> Outcome:
    with contextlib.ExitStack() as ending:
        ending.callback(generator.close)
        verdict: Verdict = "go"
        while verdict == "go":
            try:
                value = next(generator)
            except StopIteration as end:
                return Outcome(State.COMPLETED, value=end.value)
            verdict = reporter.report(value, None, {}, True)
        if verdict == "stop":
            return Outcome(State.STOPPED)
        ending.pop_all()
        return Outcome(State.PAUSED, generator=generator)


def _users_traceback(error: Exception) -> str:
    """From the user's first frame on, if it has one."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_TUNER):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__))


@contextlib.contextmanager
def _inside(reporter: Reporter) -> Iterator[None]:
    token, running = _current.set(reporter), RUNNING_HERE.set(reporter.trial)
    _strangers[id(reporter)] = reporter, set(threading.enumerate())
    try:
        yield
    finally:
        _current.reset(token)
        RUNNING_HERE.reset(running)
        for _, strangers in list(_strangers.values()):  # A thread that outlives this trial must not pass to another.
            strangers.update(threading.enumerate())
        del _strangers[id(reporter)]


def _is_out_of_memory(error: Exception) -> bool:
    is_torchs = isinstance(error, RuntimeError) and any(words in str(error) for words in _TORCHS_WORDS)
    return isinstance(error, MemoryError) or is_torchs


def record(trial: Trial, outcome: Outcome) -> None:
    if trial.state not in (State.RUNNING, State.LOST):  # The function ended it, or reported NaN.
        return
    with contextlib.suppress(TrialEnded):  # Its worker was taken for dead once too often, and it has been failed.
        _end(trial, outcome)


def _end(trial: Trial, outcome: Outcome) -> None:
    if outcome.state is State.INFEASIBLE:
        trial.infeasible(outcome.note)
    elif outcome.state is State.FAILED:
        trial.fail(outcome.note)
    elif outcome.state is not State.COMPLETED and trial.state is State.LOST:
        return
    elif outcome.state is State.LOST:
        trial.abandon(outcome.note)
    elif outcome.state is State.PAUSED:
        trial.pause(is_held=outcome.generator is not None)
    elif outcome.state is State.STOPPED:
        trial.prune()
    else:
        try:
            trial.complete(outcome.value)
        except (TypeError, ValueError) as error:
            trial.fail(f"{type(error).__name__}: {error}")
