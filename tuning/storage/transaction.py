"""What each kind of write does to a study that it has locked."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from ..annotations import merged
from ..definition import Definition
from ..records import ENDED, WENT_ON, State
from ..space import Params, Space
from . import statements
from .store import (
    MAX_ATTEMPTS,
    Additions,
    Claim,
    Grant,
    Update,
)
from .tables import MEASUREMENTS, QUEUE, RECEIPTS, TRIALS

_RECEIPT_SECONDS = 600


def _first_attempt(trial: Row[Any]) -> int:
    return trial.number if trial.first_attempt is None else trial.first_attempt


def _fitted(params: Params, space: Space) -> Params | None:
    """Parameters from an earlier space in this one's types, or None if it has no such point."""
    try:
        admitted = space.admit(params)
    except ValueError:
        return None
    return admitted if admitted.keys() == params.keys() else None


@dataclass
class Transaction:
    """One transaction on a study that it has locked."""

    connection: Connection
    study: Row[Any]
    now: float
    newly_lost: int = 0

    def key(self, number: int) -> dict[str, int]:
        return {"study_id": self.study.id, "trial_number": number}

    def set_study(self, **fields: Any) -> None:
        self.connection.execute(statements.WRITE_STUDY, {"study_name": self.study.name, **fields})

    def set_trial(self, number: int, **fields: Any) -> None:
        self.connection.execute(statements.WRITE_TRIAL, {**self.key(number), "revision": self.study.revision, **fields})

    def queue(self, params: dict[str, Any], first_attempt: int | None = None, deaths: int = 0) -> None:
        row = {"study": self.study.id, "params": params, "first_attempt": first_attempt, "deaths": deaths}
        self.connection.execute(insert(QUEUE), row)

    def queued(self) -> Sequence[Row[Any]]:
        return self.connection.execute(statements.QUEUED, {"study_id": self.study.id}).all()

    def refit_queue(self, space: Space) -> None:
        for row in self.queued():
            params = _fitted(row.params, space)
            change = delete(QUEUE) if params is None else update(QUEUE).values(params=params)
            self.connection.execute(change.where(QUEUE.c.id == row.id))

    def redefine(self, wanted: Definition, tuned: set[str]) -> tuple[Definition, list[str]]:
        """The definition to store, and notices of what it changes."""
        study = self.study
        trials = select(TRIALS.c.state).filter_by(study=study.id).distinct()
        states = set(self.connection.scalars(trials))
        retried = map(_first_attempt, self.connection.execute(select(TRIALS).filter_by(study=study.id, in_outage=True)))
        will_resume = bool({row.first_attempt for row in self.queued()} - {None, *retried})
        # Where trials have only failed, the old definition was the fault, and nothing rests on it.
        has_only_failed = study.started_trials and states <= {State.FAILED, State.LOST} and not will_resume
        if "definition" not in study.spec or has_only_failed:
            return wanted, []
        stored = Definition(**study.spec["definition"])
        has_results = bool(states & {State.COMPLETED, State.STOPPED, State.PAUSED})
        advice = f"Give it a new name; priors=[{study.name!r}] then learns from the old trials."
        if has_results and stored.function != wanted.function:
            raise ValueError(f"The study {study.name!r} tunes {stored.function}(), not {wanted.function}(). {advice}")
        if conflict := wanted.conflict(stored, tuned):
            raise ValueError(
                f"The study {study.name!r} was run with {conflict}. Results under other `fixed` or default arguments "
                f"cannot be compared with its own. {advice}"
            )
        changed = wanted.changed_settings(stored) if has_results else []
        notices = [f"The study {study.name!r} resumes with a change in {name}." for name in changed]
        return wanted.after(stored), notices

    def once(self, kind: str, key: str | None, act: Callable[[], Any]) -> Any:
        """A client that heard no answer asks again. The receipt commits with the change, so it outlives a crash."""
        if key is None:
            return act()
        study, key = self.study.id, f"{kind} {key}"
        if receipt := self.connection.execute(statements.READ_RECEIPT, {"study_id": study, "given": key}).first():
            return receipt.answer
        answer = act()
        self.connection.execute(statements.DROP_RECEIPTS, {"study_id": study, "before": self.now - _RECEIPT_SECONDS})
        self.connection.execute(insert(RECEIPTS), {"study": study, "key": key, "answer": answer, "made": self.now})
        return answer

    def enqueue(self, additions: Additions) -> None:
        for params in additions.params:
            self.queue(params)
        if additions.params:
            self.set_study(is_wanted=False)
        if additions.stops:
            self.set_study(stops=self.study.stops + 1)
        if additions.playground_lease is not None:
            self.set_study(playground_until=self.now + additions.playground_lease)

    def update(self, trial: Row[Any], update: Update) -> str:
        if update.in_outage and trial.state == State.FAILED:
            self.set_trial(trial.number, in_outage=True)
        if update.attrs or update.metrics:
            attrs, metrics = merged(trial.attrs, update.attrs), merged(trial.metrics, update.metrics)
            self.set_trial(trial.number, attrs=attrs, metrics=metrics)
        if update.retries and trial.state in (State.FAILED, State.INFEASIBLE):
            self.lose(trial, trial.note, deaths=0)
        if trial.state in ENDED:
            return trial.state
        spent = self.spending(trial, update)
        self.extend_curve(trial.number, update)
        fields = spent | update.model_dump(include={"note", "params", "state"}, exclude_none=True)
        if update.request_stop:
            self.set_trial(trial.number, stop_requested=True)
        elif trial.state == State.LOST:
            self.update_lost(trial, update, spent)
        elif update.state is State.LOST:
            self.lose(trial, update.note, trial.deaths)
        else:
            fields |= {"lease": None} if update.releases and (update.state or trial.state) == State.PAUSED else {}
            self.set_trial(trial.number, touched=self.now, ended=self.now if update.state in ENDED else None, **fields)
        return trial.state

    def spending(self, trial: Row[Any], update: Update) -> dict[str, Any]:
        """What a report or an ending changes in any case. A caller that counts nothing has it counted here."""
        fields = update.model_dump(include={"reports", "seconds"}, exclude_none=True)
        if update.value is not None and not update.is_only_a_point:
            fields["value"] = update.value
        if update.reports is None and update.step is not None:
            known = select(MEASUREMENTS).filter_by(study=self.study.id, number=trial.number, step=update.step)
            fields["reports"] = trial.reports + (self.connection.execute(known).first() is None)
        if update.seconds is None and not trial.seconds and update.state in ENDED:
            fields["seconds"] = max(self.now - trial.started, 0)
        return fields

    def extend_curve(self, number: int, update: Update) -> None:
        points = {}
        if update.continues is not None:
            earlier = select(MEASUREMENTS).filter_by(study=self.study.id, number=update.continues)
            rows = self.connection.execute(earlier)
            points = {row.step: row.value for row in rows if update.step is None or row.step < update.step}
        if update.step is not None and update.value is not None:
            points[update.step] = update.value
        if points:
            own = {"study": self.study.id, "number": number, "revision": self.study.revision}
            added = [{**own, "step": step, "value": value} for step, value in points.items()]
            self.connection.execute(statements.WRITE_POINT[self.connection.dialect.name], added)

    def update_lost(self, trial: Row[Any], update: Update, fields: dict[str, Any]) -> None:
        """Its worker was only slow. An ending counts, unless the trial was cut short and so must still run again."""
        if update.state in (State.COMPLETED, State.INFEASIBLE, State.FAILED):
            fields |= {"state": update.state, "note": update.note, "ended": self.now}
            self.connection.execute(delete(QUEUE).filter_by(study=self.study.id, first_attempt=_first_attempt(trial)))
            self.set_study(lost_trials=self.study.lost_trials - 1)
        if fields:
            self.set_trial(trial.number, **fields)

    def lose(self, trial: Row[Any], note: str | None, deaths: int) -> None:
        if deaths >= MAX_ATTEMPTS:
            note = f"{deaths} workers in turn died while running these parameters."
            self.set_trial(trial.number, state=State.FAILED, note=note, ended=self.now)
            return
        self.set_trial(trial.number, state=State.LOST, note=note, ended=self.now)
        if params := _fitted(trial.params, Space.from_json(self.study.spec["space"])):
            self.queue(params, _first_attempt(trial), deaths)
        self.newly_lost += 1
        self.set_study(lost_trials=self.study.lost_trials + self.newly_lost)

    def claim(self, claim: Claim) -> Grant:
        study, running = self.study, []
        for trial in self.connection.execute(statements.RUNNING, {"study_id": study.id}).all():
            if trial.lease is not None and trial.touched + trial.lease < self.now:
                self.lose(trial, f"Its worker gave no sign of life for {trial.lease:g} s.", trial.deaths + 1)
            else:
                running.append(trial)
        if claim.resumes is not None:
            return self.resume(claim, claim.resumes)
        if own := [trial for trial in running if claim.worker is not None and trial.worker == claim.worker]:
            return Grant(outcome="trial", number=own[0].number)
        if claim.limit is not None and study.started_trials - study.lost_trials - self.newly_lost >= claim.limit:
            return Grant(outcome="full")
        if queued := self.connection.execute(statements.NEXT_QUEUED, {"study_id": study.id}).first():
            self.connection.execute(delete(QUEUE).where(QUEUE.c.id == queued.id))
            return self.start(claim, queued.params, queued.first_attempt, queued.deaths)
        if study.playground_until > self.now:
            self.set_study(is_wanted=True)
            return Grant(outcome="wait")
        if claim.params is None or claim.seen not in (None, study.started_trials):
            return Grant(outcome="needs_params")
        return self.start(claim, claim.params)

    def resume(self, claim: Claim, number: int) -> Grant:
        trial = self.connection.execute(statements.READ_TRIAL, self.key(number)).first()
        if not trial or trial.state != State.PAUSED or (trial.lease and trial.touched + trial.lease >= self.now):
            return Grant(outcome="full")
        if not (params := _fitted(trial.params, Space.from_json(self.study.spec["space"]))):
            self.set_trial(number, state=State.STOPPED, ended=self.now)
            return Grant(outcome="full")
        note = f"{WENT_ON} {self.study.started_trials}."
        self.set_trial(number, state=State.LOST, note=note, ended=self.now)
        self.set_study(lost_trials=self.study.lost_trials + self.newly_lost + 1)
        return self.start(claim, params, _first_attempt(trial), trial.deaths)

    def start(self, claim: Claim, params: dict[str, Any], first_attempt: int | None = None, deaths: int = 0) -> Grant:
        number = self.study.started_trials
        row = {"study": self.study.id, "number": number, "revision": self.study.revision, "state": State.RUNNING}
        row |= {"params": params, "worker": claim.worker, "first_attempt": first_attempt, "deaths": deaths}
        row |= {"stop_requested": False, "lease": claim.lease, "touched": self.now, "started": self.now}
        # A number alone would come again after a backup is restored, or in a copy of the file.
        row |= {"tag": secrets.token_hex(4), "in_outage": False, "reports": 0, "seconds": 0, "attrs": {}, "metrics": {}}
        self.connection.execute(insert(TRIALS), row)
        self.set_study(started_trials=number + 1)
        return Grant(outcome="trial", number=number)
