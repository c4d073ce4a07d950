"""Workers as tasks of a Ray cluster. They reach the study through this process, so any storage will do."""

import functools
import logging
import signal
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import ray

from ..progress import count_ended
from ..study import Study
from .loop import Worker
from .payload import pack, unpack_and_call
from .processes import GRACE_SECONDS, DeathToll, WorkerError
from .ray_relay import RelayedStore, relayed
from .ray_uploads import private_files
from .turns import Task

logger = logging.getLogger("torchkiln.tuning")

_LOOK_SECONDS = 0.5
_OWN_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def checked_resources(resources: Mapping[str, float] | None) -> dict[str, float]:
    """One worker's, under Ray's names."""
    if not isinstance(resources, Mapping | None):
        raise TypeError(f"`resources` is a dictionary such as {{'CPU': 2, 'GPU': 1}}, not {resources!r}.")
    spelled = {word.lower(): name for name, option in _OWN_OPTIONS.items() for word in (name, option)}
    needs = {"CPU": 1.0}
    for name, amount in (resources or {}).items():
        if not (isinstance(amount, Real) and 0 <= float(amount) < float("inf")):
            raise ValueError(f"The resource {name!r} must be a number, 0 or more, not {amount!r}.")
        needs[spelled.get(name.lower(), name)] = float(amount)
    return needs


def connect() -> None:
    """Never starts a cluster: a sweep that was meant for one should not run on a laptop unnoticed."""
    if not ray.is_initialized():
        try:
            ray.init("auto", logging_level=logging.WARNING, runtime_env={"excludes": private_files()})
        except ConnectionError as error:
            raise ConnectionError(
                f"No Ray cluster was found. Set RAY_ADDRESS, or call ray.init first. {error}"
            ) from None


def count_workers(asked: int | None, needs: Mapping[str, float], most: int) -> int:
    """By default, as many as the living nodes can hold."""
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    wanted = {name: amount for name, amount in needs.items() if amount}
    room = sum(min((int(own.get(name, 0) / wanted[name] + 1e-9) for name in wanted), default=1) for own in offers)
    if not room:
        best = {name: max(own.get(name, 0) for own in offers) for name in wanted}
        shortage = f"A worker needs {wanted}, and no node has all of it. The most on any node is {best}."
        if asked is None:
            raise ValueError(f"{shortage} To wait for the autoscaler, pass `workers`.")
        logger.warning("%s Waiting for such a node to join.", shortage)
    return asked or min(room, most)


def run_on_ray(study: Study, task: Task, workers: int, needs: Mapping[str, float]) -> None:
    """Returns when every worker has. One that dies is replaced, and its trial runs again once the lease has ended."""
    options = {option: needs[name] for name, option in _OWN_OPTIONS.items() if name in needs}
    custom = {name: amount for name, amount in needs.items() if name not in _OWN_OPTIONS}
    # A process for each task, so that the GPU's memory is given back.
    remote = ray.remote(max_calls=1, max_retries=0, resources=custom, **options)(_begin_and_call)
    toll = DeathToll(workers, lambda: count_ended(study.mirror))
    with relayed(study.store) as store:
        work = ray.put(pack(functools.partial(_work, study.portable_state, task), is_local=False))
        running = [remote.remote(work, store) for _ in range(workers)]
        try:
            while (ended := _next_to_end(running, task)) is not None:
                try:
                    ray.get([*ended, ended.completed()])  # Ray gives a generator's exception as one more item.
                except ray.exceptions.RayTaskError as error:
                    raise WorkerError(f"A worker could not go on:\n\n{error}") from None
                except ray.exceptions.RuntimeEnvSetupError as error:
                    raise WorkerError(f"A worker could not start:\n\n{error}") from None
                except ray.exceptions.RayError as error:
                    toll.add(f"with {type(error).__name__}: {error}")
                    running.append(remote.remote(work, store))
        finally:
            _interrupt([each.completed() for each in running])


def _next_to_end(running: list[Any], task: Task) -> Any:
    """Takes it off the list. Once the time is up, workers that still wait for a node are given up."""
    while running:
        by_end = {each.completed(): each for each in running}
        for ended in ray.wait(list(by_end), timeout=_LOOK_SECONDS)[0]:
            running.remove(by_end[ended])
            return by_end[ended]
        for waiting in [each for each in running if task.is_late and not each.next_ready()]:
            ray.cancel(waiting)
            running.remove(waiting)
    return None


def _begin_and_call(work: bytes, store: RelayedStore) -> Iterator[None]:
    # Ray cancels by this signal, which a node that was started in the background ignores.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield  # Tells the driver that it has found a node.
    unpack_and_call(work, store)


def _interrupt(tasks: list[Any]) -> None:
    """Gives each time to hand its trial back."""
    for task in tasks:
        ray.cancel(task)
    for task in ray.wait(tasks, num_returns=len(tasks), timeout=GRACE_SECONDS)[1] if tasks else ():
        ray.cancel(task, force=True)


def _work(state: dict[str, Any], task: Task, store: RelayedStore) -> None:
    Worker(Study.rejoin(store, state), task).run()
