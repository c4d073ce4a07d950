"""Screens the precisions, lets the tuner choose candidates, and measures the best again."""

import contextlib
import functools
import json
import math
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchkiln.tuning import Study

from ..archives.manifest import Archive
from ..config.model import model_settings
from ..config.samples import read_sample
from ..config.server import ServerSettings
from ..errors import ServingError
from ..logs import NOT_COMPILED
from .answers import error_between
from .candidates import EAGER, FLOAT32, Bounds, Candidate, config_for
from .load import Client, Refused, Run
from .trial_server import CannotStart, running

_FLOAT32_ERROR = 1e-4  # Reordered sums, which any tolerance must allow.
# If so many requests all pass, then with 95% confidence fewer than one in ten would fail: 0.9 ** 30 < 0.05.
MIN_SAMPLES = 30
_MAX_WARM_UPS = 8  # Each runs at every batch size whenever a worker starts.
_HALVINGS = 5  # Of the range in which the highest rate lies.
_FINALISTS = 3
_CONFIRMATION = 3  # Times as long as a run of the search.
_BACK_OFF = 0.85
_MAX_BACK_OFFS = 12


class Unfit(ServingError):
    """A candidate cannot be used."""


class NotCompiled(Unfit):
    """The model keeps its own precision, whichever is asked for."""


class Result(NamedTuple):
    candidate: Candidate
    run: Run


@dataclass
class Search:
    archive: Archive
    samples: Sequence[Path]
    target: float  # The p99, in seconds.
    tolerance: float
    seconds: float  # Of each run.
    settings: ServerSettings
    say: Callable[[str], None]
    results: list[Result] = field(default_factory=list, init=False)  # Of the search so far.
    _references: list[bytes] | None = field(default=None, init=False)

    def config(self, candidate: Candidate) -> dict[str, Any]:
        given, model = self.archive.config(), self.archive.manifest["model"]
        layers = self.settings.layers_for(model["modelName"], model["modelVersion"])
        queue_size = model_settings(*layers, given, default_workers=1).job_queue_size
        # A link keeps its own name, whose suffix gives the content type.
        folder, paths = self.archive.folder.resolve(), [path.parent.resolve() / path.name for path in self._warm_ups()]
        names = [str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths]
        return config_for(candidate, given, names, queue_size)

    def _warm_ups(self) -> Sequence[Path]:
        """Of many samples, a few from the smallest to the largest."""
        if len(self.samples) <= _MAX_WARM_UPS:
            return self.samples
        by_size = sorted(self.samples, key=lambda path: path.stat().st_size)
        return [by_size[step * (len(by_size) - 1) // (_MAX_WARM_UPS - 1)] for step in range(_MAX_WARM_UPS)]

    async def best(self, bounds: Bounds, precisions: Sequence[str], trials: int) -> Result:
        await self._take_references(bounds.cores)
        precisions = await self._screen(precisions, bounds.cores)
        await self._explore(bounds, precisions, min(trials, bounds.count(precisions)))
        # The best of many short runs was probably lucky.
        confirmed: list[Result] = []
        for result in sorted(self.results, key=lambda each: -each.run.rate)[:_FINALISTS]:
            may_win = all(each.run.rate < result.run.rate for each in confirmed)
            if may_win and (again := await self._measure("Again", result.candidate, result.run.rate)):
                confirmed.append(again)
        if not confirmed:
            raise ServingError(f"No settings that were tried keep p99 within {self.target * 1000:g} ms.")
        return max(confirmed, key=lambda each: each.run.rate)

    async def _take_references(self, cores: int) -> None:
        self.say("Asking the handler, uncompiled, for the right answers.")
        for path in self.samples:
            if (sample := read_sample(path)).media_type == "application/json":
                try:
                    json.loads(sample.body)
                except ValueError as error:
                    self.say(f"{path} is not valid JSON, so the handler gets it as bytes: {error}")
        try:
            async with self._serving(Candidate(1, 1, cores, EAGER)) as client:
                for _ in range(3 * len(self.samples)):
                    await client.ask()
        except CannotStart as error:
            raise ServingError(f"The handler does not start, or refuses a sample.\n{error}") from None
        references = [min(answers) for answers in client.answers]
        if _worst_error(client.answers, references) <= _FLOAT32_ERROR:
            self._references = references
        else:
            self.say("Its answers to one request vary, so they cannot be checked, and no narrow precision is tried.")

    async def _screen(self, precisions: Sequence[str], cores: int) -> list[str]:
        usable = [each for each in precisions if each == EAGER]
        compiled = [each for each in precisions if each == FLOAT32 or (each != EAGER and self._references)]
        if compiled:
            self.say(f"Compiling the model for {', '.join(compiled)}, to check its answers.")
        for precision in compiled:
            try:
                async with self._serving(Candidate(1, 1, cores, precision)) as client:
                    for _ in self.samples:
                        await client.ask()
                error = self._checked_error(client)
                if precision != FLOAT32 and len(precisions) > 1:  # A lone one is the user's choice, and not ours.
                    self._check_evidence(precision)
            except NotCompiled as reason:
                self.say(str(reason))
                break
            except (CannotStart, Refused, Unfit) as reason:
                self.say(f"{precision} is left out. {_cause(reason)}")
            else:
                self.say(f"{precision} can be used{'' if error is None else f', with an error of {error:.2g}'}.")
                usable.append(precision)
        if not usable:
            raise ServingError("None of the precisions can be used.")
        return usable

    async def _explore(self, bounds: Bounds, precisions: Sequence[str], trials: int) -> None:
        load = (1 + _HALVINGS) * self.seconds
        self.say(f"Settings to measure: {trials}. Each takes a server's start and about {math.ceil(load)} s of load.")
        space = bounds.space(precisions)
        study = Study("serve-tune", space, "maximize", "sqlite://", seed=0, heartbeat=None)
        tried: dict[Candidate, Result | None] = {}
        # Several points may stand for one candidate. The policy repeats none before it has suggested them all.
        for _ in range(math.prod(parameter.count for parameter in space.values())):
            trial = study.suggest()
            if (candidate := bounds.candidate(**trial.params)) not in tried:
                tried[candidate] = await self._measure(f"{len(tried) + 1} of {trials}", candidate)
                self.results = list(filter(None, tried.values()))
            if result := tried[candidate]:
                trial.complete(result.run.rate)
            else:
                trial.infeasible()
            if len(tried) == trials:
                break

    async def _measure(self, label: str, candidate: Candidate, claimed_rate: float | None = None) -> Result | None:
        """None if it is unfit."""
        try:
            async with self._serving(candidate) as client:
                ceiling = await client.saturate(candidate.capacity, self.seconds)
                run = await (self._confirm(client, claimed_rate) if claimed_rate else self._bisect(client, ceiling))
                if run is None:
                    lone = await client.lone_latency()
                    raise Unfit(f"It misses the target at each rate tried. A lone request takes {lone * 1000:.1f} ms.")
            self._checked_error(client)
        except (CannotStart, Refused, Unfit) as reason:
            self.say(f"{label}: {describe(candidate)}. {_cause(reason)}")
            return None
        self.say(f"{label}: {describe(candidate)}. {run.rate:,.0f} requests/s at a p99 of {run.p99 * 1000:.1f} ms.")
        return Result(candidate, run)

    async def _bisect(self, client: Client, ceiling: float) -> Run | None:
        held, low, high = None, 0.0, ceiling
        for _ in range(_HALVINGS):
            offer = functools.partial(client.offer, rate := (low + high) / 2, self.seconds, self.target)
            if run := await offer() or await offer():  # One stall of the machine must not rule out every higher rate.
                held, low = run, rate
            else:
                high = rate
        return held

    async def _confirm(self, client: Client, rate: float) -> Run | None:
        for step in range(_MAX_BACK_OFFS):
            if run := await client.offer(rate * _BACK_OFF**step, _CONFIRMATION * self.seconds, self.target):
                return run
        return None

    @contextlib.asynccontextmanager
    async def _serving(self, candidate: Candidate) -> AsyncIterator[Client]:
        async with running(self.archive, self.config(candidate), self.settings) as server:
            if server.not_compiled:
                raise NotCompiled(f"{NOT_COMPILED} {server.not_compiled}")
            name, samples = self.archive.entry("modelName"), list(map(read_sample, self.samples))
            with contextlib.closing(Client(server.socket, server.key, str(name), samples)) as client:
                yield client

    def _check_evidence(self, precision: str) -> None:
        """Quantization can be exact on one request, and far off on the next."""
        count = len({read_sample(path).content for path in self.samples})
        if count < MIN_SAMPLES:
            raise Unfit(
                f"Its answers are within --tolerance, but it takes {MIN_SAMPLES} different samples to show that, "
                f"and not {count}. If you have measured its accuracy, pass --precision {precision} alone."
            )

    def _checked_error(self, client: Client) -> float | None:
        """None where the handler's answers vary anyway."""
        if not self._references:
            return None
        error = _worst_error(client.answers, self._references)
        if error == math.inf:
            raise Unfit("Its answers differ from the right ones in more than their floats.")
        if error > max(self.tolerance, _FLOAT32_ERROR):
            raise Unfit(f"Its answers have an error of {error:.2g}, above the --tolerance of {self.tolerance:g}.")
        return error


def _worst_error(answers: Sequence[set[bytes]], references: Sequence[bytes]) -> float:
    return max(error_between(answer, right) for seen, right in zip(answers, references) for answer in seen)


def _cause(reason: ServingError) -> str:
    """Of a traceback, the lines that name exceptions."""
    if not isinstance(reason, CannotStart):
        return str(reason)
    lines = str(reason).splitlines()
    named = [line for line in lines if line.partition(": ")[0].endswith(("Error", "Exception"))]
    return f"It does not start: {(named or lines)[-1]}"


def describe(candidate: Candidate) -> str:
    batch_size, workers, threads, precision = candidate
    return f"batchSize {batch_size}, {workers} x {threads} (workers x threads), {precision}"
