"""`@tune`."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import secrets
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from .callbacks import Callback, Callbacks
from .definition import Definition, describe
from .parameters import Parameter
from .policies.policy import Policy
from .progress import showing_progress
from .records import ENDED, Bounds, Goal, State
from .space import Space
from .stopping import make_stopping
from .study import Study
from .workers.loop import Worker
from .workers.outages import find_outage, mark_outage
from .workers.placement import check_placement, make_runner
from .workers.random_streams import RandomStreams
from .workers.ranks import Ranks, join_ranks
from .workers.running import call_to_the_end
from .workers.turns import Task

logger = logging.getLogger("torchkiln.tuning")


class TrialsFailed(RuntimeError):
    """All trials of a run have failed, or too many in a row."""


def tune(**space: Parameter) -> Callable[[Callable[..., Any]], "Tunable"]:
    """Marks arguments of a function as parameters to tune. The function returns, yields or reports its value."""
    checked = Space(space)
    return lambda function: Tunable(function, checked)


class Tunable:
    """The function, still callable, with `optimize` added."""

    def __init__(self, function: Callable[..., Any], space: Space) -> None:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("@tune takes a plain function or a generator. Call asyncio.run inside one.")
        self.function, self.space, self.name = function, space, getattr(function, "__name__", "study")
        functools.update_wrapper(self, function, updated=())
        arguments = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments.values())
        for name, parameter in space.items():
            argument = arguments.get(name)
            if argument is None or argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
                if not takes_any:
                    raise TypeError(f"{self.name}() takes no argument named {name!r}.")
            elif parameter.conditions and argument.default is argument.empty:
                raise TypeError(f"{name!r} is not tuned in every trial, so {self.name}() needs a default for it.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_to_the_end(self.function, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> "Tunable":
        """A decorated method still gets its `self`."""
        return self if instance is None else Tunable(types.MethodType(self.function, instance), self.space)

    def optimize(
        self,
        trials: int | Literal["auto"] | None = "auto",
        goal: Goal = "minimize",
        workers: int | None = None,
        name: str | None = None,
        storage: str | None = None,
        heartbeat: float = 10,
        seed: int | None = None,
        *,
        fixed: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        steps: int | None = None,
        value: Literal["last", "best"] = "last",
        constraints: Mapping[str, Bounds] | None = None,
        callbacks: Sequence[Callback] = (),
        stopping: Any = None,
        policy: Policy | str | None = None,
        priors: Sequence[Study | str] = (),
        executor: Executor | Literal["ray"] | None = None,
        resources: Mapping[str, float] | None = None,
        progress: bool = True,
        ranks: Literal["together", "independent"] = "together",
    ) -> Study:
        """Runs trials until the study has `trials` of them or `steps` reports, or `timeout` seconds have passed.

        Only a name resumes. By default there is one worker or, on Ray, as many as fit. `resources` is what each of
        those takes. The `ranks` of a job that torchrun, srun or the like has started run each trial together.
        """
        fixed = dict(fixed or {})
        if trials == "auto":
            trials = 50 if steps is None else None
        self._check(trials, timeout, steps, fixed)
        if callable(callbacks) or not all(map(callable, callbacks)):
            raise TypeError("`callbacks` is a list of functions, each of which takes the study and a trial.")
        if stopping is None and steps is not None:
            stopping = "hyperband" if isinstance(goal, Mapping) and len(goal) > 1 else "freeze-thaw"
        check_placement(executor, workers, resources, ranks)
        run_on_workers = make_runner(executor, workers, resources, trials)
        job = join_ranks(run_on_workers is not None) if ranks == "together" else Ranks()
        with contextlib.ExitStack() as stack:
            stack.callback(job.leave)
            invented = f"{self.name.strip('<>')[:10]}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            is_named, speaks = name is not None, job.rank == 0
            name, handle = job.announce([invented if name is None else name, f"ranks-{secrets.token_hex(8)}"])
            search = _search_settings(policy, stopping, seed, priors)
            definition = functools.partial(describe, self.function, self.space, fixed, search)
            settings = {"policy": policy, "stopping": stopping, "priors": priors, "heartbeat": heartbeat}
            settings |= {"value": value, "constraints": constraints}
            study = _open_study(
                job, functools.partial(Study, name, self.space, goal, storage, seed, **settings), definition
            )
            if (run_on_workers or job.size > 1) and executor != "ray" and study.store.address is None:
                raise ValueError(
                    "Several processes cannot share a storage in memory. Use a file: 'sqlite:///studies.db'."
                )
            if speaks and not is_named:
                print(f"Study {name!r}. To go on with it later, pass name={name!r}.", file=sys.stderr)
            if speaks and not run_on_workers:
                stack.callback(_note_changed_arguments, study, definition)

            deadline = None if timeout is None else time.time() + timeout
            first = job.announce(len(study.mirror.records))
            study.spec = dataclasses.replace(study.spec, counts_seconds=timeout is not None and trials is steps is None)
            streams = RandomStreams(first) if run_on_workers else None
            task = Task(self.function, fixed, trials, deadline, first, streams, steps, study.mirror.stops)
            told = Callbacks(study, callbacks if speaks else ())
            with showing_progress(study.mirror, trials, steps) if speaks and progress else contextlib.nullcontext():
                if run_on_workers:
                    with told.watching():
                        run_on_workers(study, task)
                else:
                    Worker(study, task, job, handle if job.size > 1 else None, told.catch_up).run()
            told.catch_up()
        _report_failures(study, first, speaks)
        return study

    def _check(self, trials: int | None, timeout: float | None, steps: int | None, fixed: Mapping[str, Any]) -> None:
        if not (isinstance(trials, int) and trials >= 0) and not (trials is None and (timeout, steps) != (None, None)):
            raise ValueError(f"`trials` is a count, or None beside a timeout or steps, not {trials!r}.")
        if steps is not None and not (isinstance(steps, int) and steps >= 0):
            raise ValueError(f"`steps` is a count of reports, not {steps!r}.")
        if both := sorted(fixed.keys() & self.space.keys()):
            raise ValueError(f"{both[0]!r} is both tuned and fixed.")
        try:
            inspect.signature(self.function).bind(**fixed, **self.space)
        except TypeError as error:
            raise TypeError(f"{self.name}() cannot be called with the tuned and `fixed` arguments: {error}.") from None


def _search_settings(policy: Any, stopping: Any, seed: int | None, priors: Any) -> dict[str, Any]:
    names = [getattr(each, "name", each) for each in priors] if isinstance(priors, Sequence) else None
    settings = {"the policy": policy or "gp", "the stopping rule": make_stopping(stopping), "the priors": names}
    return settings if seed is None else settings | {"the seed": seed}  # With none, the stored seed holds.


def _open_study(job: Ranks, make: Callable[..., Study], definition: Callable[[], Definition]) -> Study:
    """The first rank defines it, since the others' arguments may name their own devices."""
    if job.rank == 0:
        study = make(definition=definition())
        job.announce(study.mirror.uid)
        return study
    uid, study = job.announce(None), make()
    if study.mirror.uid != uid:
        raise ValueError(f"Rank {job.rank} does not see the first rank's storage. Use a shared file, or PostgreSQL.")
    return study


def _note_changed_arguments(study: Study, definition: Callable[[], Definition]) -> None:
    """Trials may have changed an argument in place. It is still the same one, if this process resumes the study."""
    stored = Definition(**study.mirror.stored_spec["definition"])
    now = definition().arguments
    changed = {name: [old[0], *now[name]] for name, old in stored.arguments.items() if now.get(name, old)[0] not in old}
    if changed:
        updated = stored.model_copy(update={"arguments": stored.arguments | changed})
        study.store.define(study.name, study.mirror.stored_spec | {"definition": updated.model_dump()})


def _report_failures(study: Study, first: int, speaks: bool) -> None:
    records = study.mirror.refresh()[first:]
    ended = [each for each in records if each.state in (*ENDED, State.PAUSED)]
    if not (failed := [each for each in ended if each.state is State.FAILED]):
        return
    if len(failed) == len(ended):
        outage, cause = failed, "Every trial has failed."
    elif outage := find_outage(records):
        cause = (
            f"{len(outage)} trials in a row have failed, so the study has stopped. Resume it with name={study.name!r}. "
            "Where the parameters are at fault, raise Infeasible."
        )
    else:
        if speaks:
            error = (failed[-1].note or "").strip().rpartition("\n")[2]
            logger.warning(
                "%d of %d trials failed, the last being %d: %s", len(failed), len(ended), failed[-1].number, error
            )
        return
    mark_outage(study, outage)
    raise TrialsFailed(f"{cause} Trial {outage[-1].number}, with {outage[-1].params}:\n\n{outage[-1].note}")
