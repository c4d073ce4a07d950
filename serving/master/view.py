"""What the master tells the routers: where each model runs, and how the servers are."""

from typing import Literal, NamedTuple

from ..hardware.health import Device
from ..model_server.deployment import Key
from ..model_server.status import Status
from ..wire import Measurement

State = Literal["up", "drained", "silent"]


class Verdict(NamedTuple):
    """Of a validation run on one kind of hardware."""

    measurement: Measurement | None
    objection: str | None = None


class ServerView(NamedTuple):
    machine: str
    address: tuple[str, int] | None
    pid: int
    state: State
    cores: float
    memory: int
    devices: tuple[Device, ...]


class ModelView(NamedTuple):
    wanted: int
    ready: dict[str, int]  # Instances that may get requests, by server.
    load_error: str | None = None
    unplaced: str | None = None  # The reason.
    verdicts: tuple[tuple[str, Verdict], ...] = ()
    has_streamed: bool = False


class View(NamedTuple):
    master_pid: int
    servers: dict[str, ServerView]
    models: dict[Key, ModelView]


class Survey(NamedTuple):
    """The last view, and what the servers say now."""

    view: View
    is_master_up: bool
    statuses: dict[str, dict[Key, Status]]
    held: dict[Key, int]  # Requests that wait in this router for an instance.
