"""The messages of a cluster, by who sends them. Raise `VERSION` with any change to them or to their records."""

from typing import Literal

from .framing import Message
from .records import (
    Address,
    Deployment,
    Device,
    Entry,
    HardwareChecks,
    Key,
    Keys,
    Model,
    PoolStatus,
    View,
    Workflow,
    WorkflowEntry,
)
from .wire import Reply, Request

VERSION = 3

# From a router to a model server.


class Register(Message):
    """First of all, and to the master too. A server ends once it has had neither a router nor a master for a while."""


class Offer(Message):
    """A copy of a request. It ends in one last `Answer`, or in `Declined`."""

    key: Key
    request: Request
    seconds_left: float | None  # Not a time, since clocks differ between machines.
    waited: float  # Before this offer.
    is_admitted: bool  # It has had a place in some line, so a full queue takes it all the same.
    crashes: int
    tells_start: bool
    is_backup: bool
    twin: Address | None  # The server with the other copy, if they are to cancel each other's.
    needs_grant: bool  # Then it starts only after a `Claim` and a `Grant`.


class Grant(Message):
    """This copy may start, and no other will."""

    id: str


class Tie(Message):
    """Another server now has a copy too."""

    id: str
    twin: Address


class Cancel(Message):
    """Nobody waits for this copy any more."""

    id: str


class GetStatuses(Message):
    only: Key | None


class GetMetrics(Message):
    pass


# From a model server to a router, or to another server.


class Claim(Message):
    """It has a worker for this copy. The router answers with `Grant` or `Cancel`."""

    id: str


class Started(Message):
    id: str


class Answer(Message):
    id: str
    reply: Reply
    is_last: bool
    waited: float
    others: int  # Requests for this model that the server holds for other routers.


class Declined(Message):
    id: str
    reason: Literal["full", "no worker", "dropped"]
    crashes: int


class Drop(Message):
    """To the other server: this one has taken its copy out of the queue."""

    id: str


class Statuses(Message):
    models: dict[Key, PoolStatus]


class Metrics(Message):
    families: list[tuple[str, str, list[tuple[str, dict[str, str], float]]]]  # Name, type and samples.


# Between the master and a model server.


class Adopt(Message):
    """First of all: reports go to this master from now on."""

    checks: HardwareChecks | None


class Assignment(Message):
    """All that the server is to run."""

    deployments: dict[Key, Deployment]


class Stop(Message):
    drain_seconds: float


class Report(Message):
    machine: str
    pid: int
    cores: float
    memory: int  # That its instances may take, beside other programs.
    foreign_load: float  # Other programs' share of its cores.
    devices: tuple[Device, ...]
    models: dict[Key, PoolStatus]
    first_gpu: int = 0  # Its number on the machine.

    def device(self, gpu: int | None) -> Device:
        return self.devices[0 if gpu is None else gpu + 1]


class ReadBundle(Message):
    key: Key
    revision: str
    offset: int


class BundlePart(Message):
    data: bytes  # Empty at the end.


# Between a router and the master.


class ClusterStatus(Message):
    view: View
    models: list[Model]
    defaults: list[Key]
    keys: Keys | None
    workflows: dict[str, Workflow]


class Demand(Message):
    """Requests wait in the router for an instance of this model."""

    key: Key


class RegisterModel(Message):
    entry: Entry
    wait: bool


class UnregisterModel(Message):
    name: str
    version: str | None


class ScaleModel(Message):
    name: str
    version: str | None
    min_workers: int
    max_workers: int
    wait: bool


class SetDefault(Message):
    name: str
    version: str


class RegisterWorkflow(Message):
    entry: WorkflowEntry


class UnregisterWorkflow(Message):
    name: str


class AwaitWorkers(Message):
    key: Key


class DrainServer(Message):
    server: str
    is_drained: bool
    wait: bool


class ShareKeys(Message):
    keys: Keys


_ModelChange = RegisterModel | UnregisterModel | ScaleModel | SetDefault | RegisterWorkflow | UnregisterWorkflow
Change = _ModelChange | AwaitWorkers | DrainServer | ShareKeys
Question = Change | GetStatuses | GetMetrics | Stop | ReadBundle


class Call(Message):
    number: int
    question: Question


class Return(Message):
    number: int
    value: Model | Workflow | Statuses | Metrics | BundlePart | None
    error: tuple[str, int, str] | None = None  # Message, status and type.


ClusterMessage = (Register | Offer | Grant | Tie | Cancel | Claim | Started | Answer | Declined | Drop) | (
    Adopt | Assignment | Report | ClusterStatus | Demand | Call | Return
)
