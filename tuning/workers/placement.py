"""Where a run's workers go: local processes, an executor or Ray."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ..progress import count_ended
from ..study import Study
from .loop import Worker
from .payload import pack, unpack_and_call
from .processes import run_in_processes
from .turns import Task

_MAX_WORKERS = 1024


def check_placement(executor: object, workers: object, resources: object, ranks: object) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= _MAX_WORKERS):
        raise ValueError(f"`workers` is from 1 to {_MAX_WORKERS}, not {workers!r}.")
    if ranks not in ("together", "independent"):
        raise ValueError(f"`ranks` is 'together' or 'independent', not {ranks!r}.")
    if not (executor is None or executor == "ray" or hasattr(executor, "submit")):
        raise ValueError(f"`executor` is 'ray' or a concurrent.futures.Executor, not {executor!r}.")
    if resources is not None and executor != "ray":
        raise ValueError("`resources` goes with executor='ray'.")


def make_runner(
    executor: Any, workers: int | None, resources: Mapping[str, float] | None, trials: int | None
) -> Callable[[Study, Task], None] | None:
    """None if the trials run in this process."""
    count = workers or 1

    def on_executor(study: Study, task: Task) -> None:
        work = pack(functools.partial(_work, study, task), is_local=isinstance(executor, ProcessPoolExecutor))
        for future in [executor.submit(unpack_and_call, work) for _ in range(count)]:
            future.result()

    def in_processes(study: Study, task: Task) -> None:
        run_in_processes(functools.partial(_work, study, task), count, lambda: count_ended(study.mirror))

    if executor == "ray":
        return _ray_runner(workers, resources, trials)
    return on_executor if executor is not None else in_processes if count > 1 else None


def _work(study: Study, task: Task) -> None:
    Worker(study, task).run()


def _ray_runner(
    workers: int | None, resources: Mapping[str, float] | None, trials: int | None
) -> Callable[[Study, Task], None]:
    """Finds what would keep the workers from starting, before a study is made for nothing."""
    if not importlib.util.find_spec("ray"):
        raise ImportError("Tuning on Ray needs Ray: pip install 'torchkiln[ray]'")
    from . import ray_cluster

    needs = ray_cluster.checked_resources(resources)
    ray_cluster.connect()
    count = ray_cluster.count_workers(workers, needs, most=min(trials or _MAX_WORKERS, _MAX_WORKERS))
    return functools.partial(ray_cluster.run_on_ray, workers=count, needs=needs)
