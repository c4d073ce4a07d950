"""What a study needs of the place where it is kept. All that passes is JSON, so a store can be served over HTTP."""

from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from ..records import State

MAX_ATTEMPTS = 3  # Parameters that have killed this many workers are not tried again.
_LONGEST_NAME = 60
_HEX = r"^[0-9a-f]{1,32}$"  # It becomes part of a path.


class UnknownStudy(LookupError):
    pass


class StoreUnreachable(ConnectionError):
    """It may answer again later."""


def checked_name(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME):
        raise ValueError(f"A study's name is printable text of 1 to {_LONGEST_NAME} bytes, not {name!r}.")
    return name


def check_identity(name: str, found: str, expected: str | None) -> None:
    if expected not in (None, found):
        raise UnknownStudy(f"The storage now holds another study named {name!r} than the one that was joined.")


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StudyRow(Message):
    name: str
    uid: str = Field(description="Random. A namesake in another database has another.")
    spec: dict[str, Any]
    trials: int = Field(description="Lost ones are not counted.")
    created: float


class TrialRow(Message):
    number: int
    state: State
    params: dict[str, Any]
    value: float | dict[str, float] | None
    note: str | None
    worker: str | None
    first_attempt: int | None
    stop_requested: bool
    started: float
    ended: float | None
    tag: str | None = Field(pattern=_HEX, description="Ends the name of its folder.")
    in_outage: bool = Field(description="It is one of a run of failures that stopped the study.")
    touched: float = Field(description="When its worker last gave a sign of life.")
    lease: float | None = Field(description="Seconds after `touched` at which a running trial is taken for lost.")
    attrs: dict[str, Any]
    metrics: dict[str, float]
    reports: int = Field(description="The steps that it has reported itself.")
    seconds: float = Field(description="That it has run, without its pauses.")


class Measurement(Message):
    number: int
    step: int
    value: float | dict[str, float]


class Changes(Message):
    uid: str = Field(pattern=_HEX, description="The study's. If it changes, this is another study of the same name.")
    now: float | None = Field(
        description="By the clock that sets `touched`. Null if no running or paused trial has a lease."
    )
    revision: int = Field(description="Ask for what changed since this next time.")
    spec: dict[str, Any]
    trials: list[TrialRow]
    measurements: list[Measurement]
    queued: list[dict[str, Any]]
    is_wanted: bool = Field(description="A worker is waiting for the playground to queue parameters.")
    stops: int = Field(description="When it rises, workers start no more trials.")


class Write(Message):
    key: str | None = Field(
        default=None,
        pattern=r"^[\w-]{1,64}$",
        description="Random. For ten minutes, a request with the same key changes nothing and gets the same answer.",
    )
    study_uid: str | None = Field(default=None, description="If given, a namesake with another `uid` is left alone.")


class Claim(Write):
    """A worker's request for a trial: its own running one, else a queued one, else one with `params`."""

    worker: str | None = Field(default=None, max_length=200)
    params: dict[str, Any] | None = None
    seen: int | None = Field(default=None, description="`params` hold only if the study has just this many trials.")
    limit: int | None = Field(default=None, description="No trial starts once this many have, apart from lost ones.")
    lease: float | None = Field(
        default=None, gt=0, description="Seconds without an update after which the trial is lost."
    )
    resumes: int | None = Field(
        default=None, ge=0, lt=2**31, description="A paused trial that no worker holds. It is lost, and runs again."
    )


class Grant(Message):
    outcome: Literal["trial", "needs_params", "wait", "full"] = Field(
        description="`wait`: a playground will queue parameters. `full`: the limit is reached, or the trial is taken."
    )
    number: int | None = None


class Update(Write):
    """To a running or paused trial, whose lease it renews, or to a lost one whose worker was only slow."""

    step: int | None = Field(
        default=None, ge=-(2**63), lt=2**63, description="Makes `value` a point of the learning curve."
    )
    value: float | dict[str, float] | None = None
    state: State | None = None
    note: str | None = Field(default=None, max_length=100_000)
    params: dict[str, Any] | None = None
    request_stop: bool = False
    continues: int | None = Field(
        default=None,
        ge=0,
        lt=2**31,
        description="The number of a lost attempt. The trial takes over its curve: all of it, or up to `step`.",
    )
    in_outage: bool = Field(default=False, description="Marks a trial that has failed as one of a run of failures.")
    is_only_a_point: bool = Field(default=False, description="The trial keeps the value of a better step.")
    attrs: dict[str, Any] = Field(default_factory=dict, description="Null removes one. Any trial takes these.")
    metrics: dict[str, float | None] = Field(default_factory=dict, description="The same.")
    reports: int | None = Field(default=None, ge=0, lt=2**63, description="Its count so far. A new step adds one.")
    seconds: float | None = Field(default=None, ge=0, description="Its total so far.")
    releases: bool = Field(default=False, description="Drops the lease of a paused trial, for any worker to resume.")
    retries: bool = Field(
        default=False, description="A trial that has failed or is infeasible is lost, and runs again."
    )


class Additions(Write):
    params: list[dict[str, Any]] = Field(default_factory=list, max_length=10_000)
    playground_lease: float | None = Field(
        default=None,
        ge=0,
        description="For this many seconds, workers wait for the queue and suggest nothing themselves.",
    )
    stops: bool = Field(default=False, description="The workers that are running start no more trials.")


class Store(Protocol):
    """Each method is one transaction, and raises UnknownStudy if there is no study of that name."""

    address: str | None  # By which another process opens it, if one can.
    folder: Path  # Where this machine keeps the trials' files.

    def studies(self) -> list[StudyRow]: ...

    def define(self, name: str, spec: dict[str, Any]) -> list[str]:
        """Creates the study, or gives it a new space and, if `spec` has one, a new `definition`.

        Raises ValueError if its trials would no longer make sense. Returns notices of the lesser changes.
        """

    def changes(self, name: str, since: int) -> Changes: ...

    def claim(self, name: str, claim: Claim) -> Grant:
        """Trials whose leases have run out are first marked lost, and their parameters queued again."""

    def update(self, name: str, number: int, update: Update) -> State:
        """Returns the state that the trial had. One that has ended keeps it."""

    def enqueue(self, name: str, additions: Additions) -> None: ...

    def delete(self, name: str, write: Write) -> None:
        """With all its trials. Their files stay."""
