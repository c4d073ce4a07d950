"""`@tune`."""

import contextlib
import functools
import importlib.util
import inspect
import secrets
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from .parameters import Parameter
from .policies.policy import Policy
from .progress import count_ended, showing_progress
from .records import Goal
from .space import Space
from .study import Study
from .workers.loop import Task, Worker, failures_only
from .workers.processes import pickled, run_in_processes, unpickle_and_call
from .workers.ranks import find_ranks
from .workers.running import call_to_the_end

_MOST_WORKERS = 1024


class TrialsFailed(RuntimeError):
    """No trial of a run has got further than an exception."""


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
        trials: int | None = 50,
        goal: Goal = "minimize",
        workers: int | None = None,
        name: str | None = None,
        storage: str | None = None,
        heartbeat: float = 10,
        seed: int | None = None,
        *,
        fixed: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        stopping: Any = None,
        policy: Policy | str | None = None,
        priors: Sequence[Study | str] = (),
        executor: Executor | Literal["ray"] | None = None,
        resources: Mapping[str, float] | None = None,
        progress: bool = True,
    ) -> Study:
        """Runs trials until the study has `trials` of them, or `timeout` seconds have passed. Only a name resumes.

        By default there is one worker or, on Ray, as many as fit. `resources` is what each of those takes.
        """
        fixed, ranks = dict(fixed or {}), find_ranks()
        self._check(trials, workers, timeout, fixed)
        _check_executor(executor, resources)
        local_workers = workers or 1
        is_shared, is_named = local_workers > 1 or executor is not None, name is not None
        if is_shared and ranks.size > 1:
            raise ValueError("Under torchrun all ranks make one worker, so `workers` and `executor` do not apply.")
        run_on_ray = _ray_runner(workers, resources, trials) if executor == "ray" else None
        invented = f"{self.name.strip('<>')[:10]}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        name, handle = ranks.announce([invented if name is None else name, f"torchrun-{secrets.token_hex(8)}"])
        settings = {"policy": policy, "stopping": stopping, "priors": priors, "heartbeat": heartbeat}
        study = Study(name, self.space, goal, storage, seed, **settings)
        if (is_shared or ranks.size > 1) and not run_on_ray and study.store.address is None:
            raise ValueError("Several processes cannot share a storage in memory. Use a file: 'sqlite:///studies.db'.")
        speaks = ranks.rank == 0
        if speaks and not is_named:
            print(f"Study {name!r}. To go on with it later, pass name={name!r}.", file=sys.stderr)

        deadline = None if timeout is None else time.time() + timeout
        task = Task(self.function, fixed, trials, deadline, ranks.announce(len(study.mirror.records)))
        with showing_progress(study.mirror, trials) if speaks and progress else contextlib.nullcontext():
            if run_on_ray:
                run_on_ray(study, task)
            elif executor and not isinstance(executor, str):
                work = pickled(functools.partial(_work, study, task))
                for future in [executor.submit(unpickle_and_call, work) for _ in range(local_workers)]:
                    future.result()
            elif local_workers > 1:
                run_in_processes(
                    functools.partial(_work, study, task), local_workers, lambda: count_ended(study.mirror)
                )
            else:
                Worker(study, task, ranks, handle if ranks.size > 1 else None).run()
        if failed := failures_only(study.mirror.refresh(), task):
            last = failed[-1]
            raise TrialsFailed(f"Every trial has failed. Trial {last.number}, with {last.params}:\n\n{last.note}")
        return study

    def _check(self, trials: int | None, workers: int | None, timeout: float | None, fixed: Mapping[str, Any]) -> None:
        if not (isinstance(trials, int) and trials >= 0) and not (trials is None and timeout is not None):
            raise ValueError(f"`trials` is a count, or None beside a timeout, not {trials!r}.")
        if workers is not None and not (isinstance(workers, int) and 1 <= workers <= _MOST_WORKERS):
            raise ValueError(f"`workers` is from 1 to {_MOST_WORKERS}, not {workers!r}.")
        if both := sorted(fixed.keys() & self.space.keys()):
            raise ValueError(f"{both[0]!r} is both tuned and fixed.")
        try:
            inspect.signature(self.function).bind(**fixed, **self.space)
        except TypeError as error:
            raise TypeError(f"{self.name}() cannot be called with the tuned and `fixed` arguments: {error}.") from None


def _check_executor(executor: object, resources: object) -> None:
    if not (executor is None or executor == "ray" or hasattr(executor, "submit")):
        raise ValueError(f"`executor` is 'ray' or a concurrent.futures.Executor, not {executor!r}.")
    if resources is not None and executor != "ray":
        raise ValueError("`resources` goes with executor='ray'.")


def _work(study: Study, task: Task) -> None:
    Worker(study, task).run()


def _ray_runner(
    workers: int | None, resources: Mapping[str, float] | None, trials: int | None
) -> Callable[[Study, Task], None]:
    """Finds what would keep the workers from starting, before a study is made for nothing."""
    if not importlib.util.find_spec("ray"):
        raise ImportError('Tuning on Ray needs Ray. In a clone of torchkiln: pip install ".[ray]"')
    from .workers import ray_cluster

    needs = ray_cluster.checked_resources(resources)
    ray_cluster.connect()
    count = ray_cluster.count_workers(workers, needs, most=min(trials or _MOST_WORKERS, _MOST_WORKERS))
    return functools.partial(ray_cluster.run_on_ray, workers=count, needs=needs)
