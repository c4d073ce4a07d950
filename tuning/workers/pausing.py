"""The generators of a worker's paused trials, each kept apart from what the others do to the process."""

import contextlib
import random
import sys
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from .settings import read_settings, write_settings

_TRIALS_BETWEEN_RESETS = 16


class Paused:
    """A generator may yield inside `torch.no_grad()` or autocast, and may have seeded the global random streams."""

    def __init__(self, generator: Generator[Any, None, Any], workers_settings: dict[int, Any]) -> None:
        self._generator, self._settings, self._streams = generator, read_settings(), _read_streams()
        self._outside = contextlib.ExitStack()
        if torch := sys.modules.get("torch"):
            self._outside.enter_context(torch.inference_mode(False))
            for device in "cpu", "cuda":  # The worker has no settings of a torch that only the trial has imported.
                torch.set_autocast_enabled(device, False)
            torch.clear_autocast_cache()
        write_settings(workers_settings)

    def thaw(self) -> Generator[Any, None, Any]:
        self._outside.close()
        write_settings(self._settings)
        _write_streams(self._streams)
        return self._generator

    def close(self) -> None:
        settings, streams = read_settings(), _read_streams()
        try:
            self.thaw().close()
        finally:
            write_settings(settings)
            _write_streams(streams)


class Compilations:
    """Each trial's numbers count towards Dynamo's limit on recompiling, past which it would leave them to eager."""

    def __init__(self) -> None:
        self._trials = 0

    @contextlib.contextmanager
    def beside_paused(self) -> Iterator[None]:
        """A reset would make each paused trial compile again, so it comes less often, and the limits are raised."""
        dynamo, factor = sys.modules.get("torch._dynamo"), 2 * _TRIALS_BETWEEN_RESETS
        names = "recompile_limit", "accumulated_recompile_limit"
        before = {name: getattr(dynamo.config, name) for name in names} if dynamo else {}
        for name, limit in before.items():
            setattr(dynamo.config, name, limit * factor)  # type: ignore[union-attr]
        try:
            yield
        finally:
            for name, limit in before.items():
                setattr(dynamo.config, name, limit)  # type: ignore[union-attr]

    def note_start(self) -> None:
        self._trials += 1

    def reset_if_due(self, has_paused: bool) -> None:
        """Built kernels stay on disk."""
        if not has_paused or self._trials >= _TRIALS_BETWEEN_RESETS:
            self._trials = 0
            if dynamo := sys.modules.get("torch._dynamo"):
                dynamo.reset()


def _read_streams() -> list[Any]:
    streams: list[Any] = [random.getstate(), np.random.get_state()]
    if torch := sys.modules.get("torch"):
        streams += [torch.get_rng_state(), torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None]
    return streams


def _write_streams(streams: list[Any]) -> None:
    python, numpy, *of_torch = streams
    random.setstate(python)
    np.random.set_state(numpy)
    if of_torch:
        sys.modules["torch"].set_rng_state(of_torch[0])
        if of_torch[1] is not None:
            sys.modules["torch"].cuda.set_rng_state(of_torch[1])
