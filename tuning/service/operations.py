"""What the service can be asked. The routes and the OpenAPI spec both come from these methods' signatures."""

import functools
from typing import Annotated, Any

from fastapi import Query
from pydantic import AfterValidator, Field

from ..definition import Definition
from ..records import State, StudySpec
from ..storage.store import Additions, Changes, Claim, Grant, Message, Store, StudyRow, Update, Write, checked_name
from .analysis import Analysis, Analyst

_STUDIES_ANALYSED = 8  # Each is held in memory.
# Names go in the query, since clients and proxies rewrite slashes and dots in a path.
Name = Annotated[str, AfterValidator(checked_name), Query(description="The study's name.")]
Number = Annotated[int, Query(ge=0, lt=2**31, description="The trial's number.")]
Revision = Annotated[int, Query(ge=-1, lt=2**63, description="The revision of an earlier answer; -1 for everything.")]


class Declaration(Message):
    space: dict[str, dict[str, Any]] = Field(
        description="Each has a `kind` and `conditions`. Float and Int add `low`, `high` and `log`; Discrete and "
        "Choice add `values`.",
        examples=[{"lr": {"kind": "Float", "conditions": {}, "low": 1e-5, "high": 0.1, "log": True}}],
    )
    goal: str | dict[str, str] = Field("minimize", description="`minimize`, `maximize`, or one for each objective.")
    seed: int = Field(0, ge=0)
    value: str = Field("last", description="`last` or `best`: the step that scores a trial.")
    constraints: dict[str, tuple[float | None, float | None]] = Field({}, description="Bounds, by metric.")
    definition: Definition | None = Field(None, description="Compared with the stored one.")


class Api:
    """A store, with the checks that `Study` and `Trial` make for Python callers: here, anything may be calling."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._analyst = functools.lru_cache(_STUDIES_ANALYSED)(functools.partial(Analyst, store))
        # A study's goal never changes, but a namesake's may differ.
        self._goal = functools.lru_cache(1024)(lambda study, uid: store.changes(study, 2**63 - 1).spec["goal"])

    def studies(self) -> list[StudyRow]:
        """List the studies, oldest first."""
        return self._store.studies()

    def define(self, study: Name, body: Declaration) -> list[str]:
        """Create a study, or give it a new space. The answer has a notice for each setting that has changed."""
        try:
            spec = StudySpec.from_json(body.model_dump())
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
            raise ValueError(f"The space is not as /openapi.json describes it: {error!r}") from None
        return self._store.define(study, spec.to_json() | body.model_dump(include={"definition"}, exclude_none=True))

    def changes(self, study: Name, since: Revision = -1) -> Changes:
        """Fetch the trials and the points of learning curves that have changed since a revision."""
        return self._store.changes(study, since)

    def claim(self, study: Name, body: Claim) -> Grant:
        """Start a trial."""
        _check_text(body.worker)
        return self._store.claim(study, body)

    def update(self, study: Name, number: Number, body: Update) -> State:
        """Report on a trial, end it or renew its lease. The answer is the state that it had before."""
        _check_text(body.note)
        if body.value is not None:
            goal = self._goal(study, body.study_uid)
            wanted = set(goal) if isinstance(goal, dict) else None
            if (set(body.value) if isinstance(body.value, dict) else None) != wanted:
                shape = f"a dictionary with {', '.join(map(repr, goal))}" if wanted else "a number"
                raise ValueError(f"A value in the study {study!r} must be {shape}.")
        return self._store.update(study, number, body)

    def enqueue(self, study: Name, body: Additions) -> None:
        """Queue parameters, to run before any that a worker brings."""
        self._store.enqueue(study, body)

    def delete(self, study: Name, body: Write) -> None:
        """Delete a study with all its trials."""
        self._store.delete(study, body)

    def analysis(self, study: Name) -> Analysis:
        """Compute the Pareto front and the parameters' importances."""
        return self._analyst(study).analyse()


def _check_text(text: str | None) -> None:
    if text and "\0" in text:
        raise ValueError("A note or a worker's handle cannot hold a NUL, which PostgreSQL does not store.")
