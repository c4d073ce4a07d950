"""A study: its trials, and the transactions by which any number of workers add to them."""

from __future__ import annotations

import math
import os
import secrets
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from .definition import Definition
from .freeze_thaw import FreezeThaw
from .heartbeat import Heartbeat
from .mirror import Mirror
from .parameters import Parameter
from .policies import make_policy
from .policies.policy import Policy
from .records import Bounds, Goal, State, StudySpec, TrialRecord
from .resumption import Resumption, latest_attempt
from .space import Params, Space
from .stopping import make_stopping
from .storage import DEFAULT_STORAGE, open_store
from .storage.store import Additions, Claim, Store, UnknownStudy, Update, Write, check_identity, checked_name
from .trial import Trial, Visit

POLL_SECONDS = 0.05
_RETHINKS = 2  # Then only for a duplicate: with many workers and a slow policy, a quiet moment may never come.


class SearchExhausted(LookupError):
    """The policy has nothing else to try."""


def _opened(storage: str | Store | None, create: bool) -> Store:
    if isinstance(storage, str | os.PathLike | None):  # A path is refused there, with the URL to write instead.
        return open_store(str(storage or DEFAULT_STORAGE), create)
    return storage


class Study:
    """Creates the study of this name, or joins it. The space may differ from before in its ranges and choices.

    `priors` are earlier studies to learn from, or their names in this storage. While a trial from `suggest` is running,
    this process renews its lease every `heartbeat` seconds; with None, the trial is never taken for lost.
    `optimize` passes the `definition` of its function, which must agree with the stored one.
    """

    def __init__(
        self,
        name: str,
        space: Mapping[str, Parameter] | None,
        goal: Goal = "minimize",
        storage: str | Store | None = None,
        seed: int | None = None,
        *,
        policy: Policy | str | None = None,
        stopping: Any = None,
        priors: Sequence[Study | str] = (),
        heartbeat: float | None = 10,
        value: str = "last",
        constraints: Mapping[str, Bounds] | None = None,
        definition: Definition | None = None,
    ) -> None:
        checked_name(name)
        if heartbeat is not None and not 0 < heartbeat < math.inf:
            raise ValueError(f"The heartbeat is a positive number of seconds, not {heartbeat!r}.")
        if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
            raise ValueError(f"The seed is an integer, 0 or more, not {seed!r}.")
        if isinstance(priors, str | Study):
            raise TypeError(f"`priors` is a list of studies or of their names: write [{priors!r}].")
        own_seed = secrets.randbits(32) if seed is None else int(seed)
        wanted = None if space is None else StudySpec(Space(space), goal, own_seed, value, constraints or {})
        self.name, self.stopping = name, make_stopping(stopping)
        if wanted and len(wanted.objectives) > 1 and isinstance(self.stopping, FreezeThaw):
            raise ValueError("'freeze-thaw' takes one objective. For several, use stopping='hyperband'.")
        self.store: Store = _opened(storage, create=True)
        earlier = [Mirror(self.store, each) if isinstance(each, str) else each.mirror for each in priors]
        self.policy = make_policy(policy, [(mirror.spec, mirror.refresh()) for mirror in earlier])
        if wanted:
            described = {"definition": definition.model_dump()} if definition else {}
            for notice in self.store.define(name, wanted.to_json() | described):
                warnings.warn(notice, stacklevel=3)
        self._attach(self.store, heartbeat)
        # A worker keeps to its own space and seed, whatever later ones bring.
        self.spec = self.mirror.spec if wanted is None or seed is None else wanted

    @classmethod
    def load(cls, name: str, storage: str | Store | None = None, **settings: Any) -> Study:
        """Joins a study as it is stored. The settings are those of the constructor."""
        store = _opened(storage, create=False)
        try:
            return cls(name, None, storage=store, **settings)
        except UnknownStudy as error:
            known = ", ".join(repr(row.name) for row in store.studies()[-20:]) or "none"
            raise UnknownStudy(f"{error} The storage has: {known}.") from None

    @property
    def trials(self) -> list[Trial]:
        return [Trial(self, record.number) for record in self.mirror.refresh()]

    @property
    def best(self) -> Trial:
        if len(self.spec.objectives) > 1:
            raise ValueError("With several objectives no trial is the best; see study.pareto.")
        results = self.spec.contenders(records := self.mirror.refresh())
        if not results and replace(self.spec, constraints={}).contenders(records):
            reported = {name for record in records for name in self.spec.measures(record)}
            missing = "".join(f" None has reported {name!r}." for name in self.spec.constraints.keys() - reported)
            raise ValueError(f"No trial of the study {self.name!r} meets {dict(self.spec.constraints)}.{missing}")
        if not results:
            hint = " Go on with more `steps`." if self.mirror.counts[State.PAUSED] else ""
            raise ValueError(f"No trial of the study {self.name!r} has a result yet from a run to its end.{hint}")
        return Trial(self, min(results, key=lambda record: self.spec.losses(record.value)).number)

    @property
    def pareto(self) -> list[Trial]:
        return [Trial(self, record.number) for record in self.spec.pareto(self.mirror.refresh())]

    def enqueue(self, params: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """These parameters run before any that the policy would suggest. The policy chooses those that are left out."""
        admitted = self._filled({**(params or {}), **named})
        self.store.enqueue(self.name, Additions(study_uid=self.mirror.uid, params=[admitted]))

    def _filled(self, given: Params) -> Params:
        space = self.spec.space
        if all(name in given or not space.is_active(name, given) for name in space):
            return space.admit(given)
        records = self.mirror.refresh()
        records += [TrialRecord(len(records) + n, State.RUNNING, each) for n, each in enumerate(self.mirror.queued)]
        rng = np.random.default_rng([self.spec.seed, len(records)])
        suggested = next(iter(self.policy.suggest(self.spec, records, 1, rng)), {})
        drawn = {name: each.from_unit(rng.random()) for name, each in space.items()}
        return space.admit(given, defaults=space.enabling(given, drawn | suggested))

    def stop(self) -> None:
        """The workers that are running, wherever they are, end or pause their trials and start no more."""
        self.store.enqueue(self.name, Additions(study_uid=self.mirror.uid, stops=True))
        self.mirror.refresh()

    def retry(self, *trials: Trial | int) -> list[Trial]:
        """Has these run again, or else all that have failed. They become `lost`, so they no longer count."""
        records = self.mirror.refresh()
        numbers = [each.number if isinstance(each, Trial) else each for each in trials]
        for number in numbers:
            if number not in range(len(records)) or records[number].state not in (State.FAILED, State.INFEASIBLE):
                raise ValueError(f"Trial {number!r} has not failed. To run its parameters again, enqueue them.")
        numbers = numbers or [each.number for each in records if each.state is State.FAILED]
        for number in numbers:
            self.store.update(self.name, number, Update(study_uid=self.mirror.uid, retries=True))
        self.mirror.refresh()
        return [Trial(self, number) for number in numbers]

    def delete(self) -> None:
        """From its storage, with all its trials. Their files stay."""
        self.store.delete(self.name, Write(study_uid=self.mirror.uid))

    def dataframe(self) -> Any:
        """A row for each trial, for pandas."""
        from .export import to_dataframe

        return to_dataframe(self.spec, self.mirror.refresh())

    def plot(self, *kinds: str, params: Sequence[str] | None = None, objective: str | None = None) -> Any:
        """For a notebook: "history", "pareto", "importances", "slices", "contours" or "curves". By default, all."""
        from .plots import plot

        return plot(self.spec, self.mirror.refresh(), kinds, params, objective)

    def suggest(self, worker: str | None = None) -> Trial:
        """Starts a trial. Callers with the same `worker` handle get the same one for as long as it runs."""
        trial = self.claim(worker)
        assert trial is not None
        return trial

    def claim(self, worker: str | None = None, limit: int | None = None, resumes: int | None = None) -> Trial | None:
        """As `suggest`, but gives None once `limit` trials have started, or if the one that it `resumes` is taken."""
        lease = self.heartbeat.lease if self.heartbeat else None
        handle = None if worker is None else str(worker)
        claim = Claim(study_uid=self.mirror.uid, worker=handle, limit=limit, lease=lease, resumes=resumes)
        attempt = 0
        while (grant := self.store.claim(self.name, claim)).number is None:
            if grant.outcome == "full":
                return None
            if grant.outcome == "wait":
                time.sleep(POLL_SECONDS)
                continue
            # The policy thinks outside any transaction. If another trial starts meanwhile, it thinks again.
            records = self.mirror.refresh()
            if attempt <= _RETHINKS or any(record.params == claim.params for record in records[claim.seen :]):
                claim.params = self.propose(self.policy, records, attempt)
                attempt += 1
            claim.seen = len(records)
        if self.heartbeat:
            self.heartbeat.add(grant.number)
        records = self.mirror.refresh()
        own = records[grant.number]
        if own.number not in self.visits:
            earlier = None if own.curve else latest_attempt(own, records)
            self.visits[own.number] = visit = Visit(Resumption(earlier, self.folder_of(own)) if earlier else None)
            visit.begin(own)
        return Trial(self, own.number)

    def folder_of(self, trial: TrialRecord) -> Path:
        """Where a trial's files are, if it has any."""
        first = trial.origin
        root, name = self.store.folder / "kiln-trials", quote(self.name, safe=" ").replace(".", "%2E")
        if (tag := self.mirror.rows[first].tag) is None:
            return root / name / str(first)
        return root / f"{name}-{self.mirror.uid[:8]}" / f"{first}-{tag}"

    def propose(self, policy: Policy, records: Sequence[TrialRecord], attempt: int = 0) -> Params:
        # Workers that have collided must not go on drawing the same numbers.
        rng = np.random.default_rng([self.spec.seed, len(records), attempt and secrets.randbits(32)])
        if not (proposals := policy.suggest(self.spec, records, 1, rng)):
            raise SearchExhausted(f"{type(policy).__name__} has nothing else to try in the study {self.name!r}.")
        try:
            return self.spec.space.admit(proposals[0])
        except ValueError as error:
            raise ValueError(f"{type(policy).__name__} suggested {proposals[0]}. {error}") from None

    @property
    def portable_state(self) -> dict[str, Any]:
        """What a worker elsewhere needs for `rejoin`."""
        own = {name: vars(self)[name] for name in ("name", "spec", "policy", "stopping")}
        return {**own, "uid": self.mirror.uid, "seconds": self.heartbeat and self.heartbeat.seconds}

    @classmethod
    def rejoin(cls, store: Store, state: Mapping[str, Any]) -> Study:
        study = cls.__new__(cls)
        study._attach(store, **state)
        return study

    def _attach(self, store: Store, seconds: float | None, uid: str | None = None, **own: Any) -> None:
        vars(self).update(own)
        self.store = store
        self.mirror: Mirror = Mirror(store, self.name)
        check_identity(self.name, self.mirror.uid, uid)
        self.heartbeat = None if seconds is None else Heartbeat(self.mirror, seconds)
        self.visits: dict[int, Visit] = {}  # Of this process's trials.

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process opens the storage for itself."""
        if self.store.address is None:
            raise TypeError("a study in memory cannot go to another process")
        return {**self.portable_state, "address": self.store.address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._attach(open_store(state.pop("address")), **state)

    def __repr__(self) -> str:
        counted = sum(record.state is not State.LOST for record in self.mirror.records)
        return f"Study({self.name!r}, {counted} trials)"
