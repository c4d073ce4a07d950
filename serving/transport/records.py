"""What the master, the model servers and the routers know of models and of each other."""

import functools
import secrets
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from ..archives.store import without_credentials
from ..config.model import ModelSettings
from ..config.workflow import Specification
from .framing import Message
from .wire import Measurement, Recipe

Address = tuple[str, int]
Key = tuple[str, str]  # A model's name and version.
Keys = dict[str, tuple[str, float]]  # By role, the seed of the clients' key, and its expiry.
ServerState = Literal["up", "drained", "silent"]


class _Source(BaseModel):
    url: str
    name: str | None = None

    @property
    def shown_url(self) -> str:
        return without_credentials(self.url)


class Entry(_Source):
    """Only what was asked for, so that an edit of an archive or of config.properties holds from the next start on."""

    version: str | None = None
    handler: str | None = None
    settings: dict[str, Any] = {}  # Given through the management API.
    is_renamed: bool = False  # Its name is not the manifest's.
    is_default: bool = False
    is_from_operator: bool = False  # Named at the start, and not by a client.


class WorkflowEntry(_Source):
    settings: dict[str, Any] = {}  # Given through the management API, for all its nodes.
    nodes: list[Entry] = []


@dataclass(frozen=True)
class Deployment:
    """What a model server is told to run."""

    recipe: Recipe
    settings: ModelSettings
    working_folder: str
    hidden_variables: str | None = None  # A regular expression.
    is_compiled: bool = False
    revision: str = field(default_factory=lambda: secrets.token_hex(8))  # A version may be registered anew.
    generation: int = 0  # Counts the loads of --reload, each of which runs beside the last for a while.
    # The master sets these for each server.
    slots: tuple[int | None, ...] = ()  # The GPU of each instance.
    is_on_trial: bool = False  # Its instances make a validation run.
    attempt: int = 0  # A new one lets workers that could not load try again at once.

    @functools.cached_property
    def key(self) -> Key:
        return self.recipe.name, self.recipe.version + (f"~{self.generation}" if self.generation else "")


class Model(Message):
    entry: Entry
    deployment: Deployment
    scratch: Path  # What was unpacked and installed for it.
    is_from_start: bool = False
    is_transient: bool = False  # Changes to it are not saved, though the operator has not passed --ncs.
    is_lone: bool = False  # The command line has named its handler's file.
    workflow: str | None = None  # Of which it is a node.

    @property
    def key(self) -> Key:
        return self.deployment.key

    @property
    def version(self) -> str:
        """As clients name it. After a reload, the key's has the generation too."""
        return self.deployment.recipe.version


class Workflow(Message):
    name: str
    entry: WorkflowEntry
    spec: Specification
    scratch: Path
    is_transient: bool


class Share(NamedTuple):
    """An instance's part of its machine."""

    node: int
    cpus: tuple[int, ...]
    threads: int


class Device(NamedTuple):
    gpu: int | None  # None for a server's cores, all together.
    kind: str
    memory: int = 0  # Of a GPU.
    fault: str | None = None

    @property
    def name(self) -> str:
        return "cpu" if self.gpu is None else f"gpu:{self.gpu}"


class HardwareChecks(NamedTuple):
    seconds: float
    check_command: list[str]
    repair_command: list[str]


class WorkerStatus(NamedTuple):
    number: int
    pid: int
    state: str
    started: datetime
    resident_bytes: int
    gpu: int | None
    share: Share
    measurement: Measurement | None


class PoolStatus(NamedTuple):
    """Of one model on one server."""

    revision: str
    slots: tuple[int | None, ...]
    workers: list[WorkerStatus]
    waiting: int
    load_error: str | None
    executions: int = 0
    latencies: tuple[float, ...] = ()  # The median and the 99th percentile, of waiting and running.
    wait: float = 0  # Lately, in seconds.
    busy_workers: float = 0  # Lately, on average.
    has_streamed: bool = False
    is_idempotent: bool = False
    not_compiled: str | None = None
    attempt: int = 0

    @property
    def ready(self) -> list[WorkerStatus]:
        return [each for each in self.workers if each.state == "READY"]


class Verdict(NamedTuple):
    """Of a validation run on one kind of hardware."""

    measurement: Measurement | None
    objection: str | None = None


class ServerView(NamedTuple):
    machine: str
    address: Address
    pid: int
    state: ServerState
    cores: float
    memory: int
    devices: tuple[Device, ...]


class ModelView(NamedTuple):
    revision: str
    wanted: int
    ready: dict[str, int]  # Instances that may get requests, by server.
    load_error: str | None = None
    unplaced: str | None = None  # The reason.
    verdicts: tuple[tuple[str, Verdict], ...] = ()
    has_streamed: bool = False
    is_idempotent: bool = False


class View(NamedTuple):
    """Where each model runs, and how the servers are."""

    master_pid: int
    servers: dict[str, ServerView]
    models: dict[Key, ModelView]  # Also those that are unregistered, and still answer what they hold.
