"""One model version's settings: model-config.yaml, and what the API and config.properties say of it."""

import functools
import logging
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from ..errors import SettingError, summarize
from .model_keys import slips
from .spelling import did_you_mean, meant

log = logging.getLogger("torchkiln.serve")

MAX_WORKERS = 512
_LIKENESS = 0.6  # For a hint at a key that is refused in any case.
MAX_CONCURRENCY = 1024
_USUAL_CONCURRENCY = 64
_USUAL_SEQUENCES, _USUAL_IDLE_MS = 1000, 600_000
_UNSUPPORTED = {"paralleltype", "parallellevel", "torchrun"}


class Delay(NamedTuple):
    seconds: float = 0
    percentile: float | None = None  # Of recent latencies, in place of the seconds.


def parse_seconds(text: str) -> float | None:
    """Of a time with its unit, such as `2 ms` or `1.5s`."""
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?)\s*(ms|s)", text.strip().lower())
    return float(match[1]) / (1000 if match[2] == "ms" else 1) if match else None


def _delay(given: Any) -> Delay | None:
    text = "".join(str(given).lower().split())
    if text in ("never", "off", "false", "no"):  # YAML reads a bare `off` as false.
        return None
    if match := re.fullmatch(r"p([1-9]\d?(?:\.\d+)?)", text):
        return Delay(percentile=float(match[1]))
    if (seconds := parse_seconds(text)) is not None:
        return Delay(seconds)
    raise ValueError("Write a time such as `2 ms`, a percentile such as `p95`, or `never`")


def _delay_text(delay: Delay | None) -> str:
    return "never" if not delay else f"p{delay.percentile}" if delay.percentile else f"{delay.seconds:.9f} s"


def _words(given: Any) -> Any:
    if isinstance(given, list):  # YAML reads some words as numbers.
        return [str(word) if type(word) in (int, float) else word for word in given]
    return shlex.split(given) if isinstance(given, str) else given


Command = Annotated[list[str], BeforeValidator(_words)]
Workers = Annotated[int, Field(ge=0, le=MAX_WORKERS)]
Seconds = Annotated[int | float, Field(gt=0, le=10**8)]
MemoryLimit = Annotated[ByteSize, Field(ge=16 << 20)]  # Less is a number that was meant in another unit.
OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Device = Annotated[Literal["cpu", "gpu"], BeforeValidator(lambda given: str(given).lower())]


def _keys(section: type[BaseModel]) -> list[str]:
    return [str(field.alias) for field in section.model_fields.values()]


def _in_lower_case(section: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the keys that have no value."""
    lowered: dict[str, Any] = {}
    for key, value in section.items():
        if value is not None and lowered.setdefault(str(key).lower(), value) != value:
            raise SettingError(f"{key} is set twice, in different letter cases. Keep one.")
    return lowered


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, extra="forbid", ser_json_inf_nan="constants")
    prefix: ClassVar[str] = ""  # Of its keys, in messages.

    @model_validator(mode="before")
    @classmethod
    def _in_any_letter_case(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        spelled = {key.lower(): key for key in _keys(cls)}
        unknown = [key for key in given if str(key).lower() not in spelled]
        if unknown and cls.model_config["extra"] == "forbid":
            guesses = {f"{cls.prefix}{key}": meant(key, spelled.values(), _LIKENESS) for key in unknown}
            raise SettingError(" ".join(did_you_mean(key, guess) for key, guess in guesses.items()))
        return {spelled.get(key, key): value for key, value in _in_lower_case(given).items()}


class TensorSpec(_Section):
    name: str
    datatype: Annotated[str, Field(pattern="^(BOOL|U?INT(8|16|32|64)|FP(16|32|64)|BYTES)$")]
    shape: list[Annotated[int, Field(ge=-1)]]


class BackupSettings(_Section):
    prefix = "kiln.backup."

    after: Annotated[Delay | None, BeforeValidator(_delay), PlainSerializer(_delay_text)] = Delay(percentile=95)
    cancel: bool = True
    budget: Annotated[float, Field(ge=0, le=1)] = 0.1  # Second executions for each request.


class KilnSettings(_Section):
    prefix = "kiln."

    options: dict[str, Any] | None = None
    warmup: OneOrMore = Field(default_factory=list)
    compile: bool | None = None
    cores: Annotated[int, Field(ge=1)] | None = None
    memory: MemoryLimit | None = None
    scale_up_queue_ms: PositiveFloat = 100
    scale_down_after: PositiveFloat = 60
    inputs: list[TensorSpec] = Field(default_factory=list)
    outputs: list[TensorSpec] = Field(default_factory=list)
    deadline_ms: Annotated[float, Field(gt=0, le=10**9)] | None = None
    idempotent: bool | None = None  # None: true only for built-in handlers and those that declare it.
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)] | None = None
    launcher: Command = Field(default_factory=list)
    python: str | None = None
    backup: BackupSettings = BackupSettings()
    hardware: OneOrMore = Field(default_factory=list)
    max_latency_ms: PositiveFloat | None = None

    @property
    def compile_options(self) -> dict[str, Any] | None:
        is_wanted = self.options is not None or bool(self.warmup) if self.compile is None else self.compile
        return self.options or {} if is_wanted else None


class ModelSettings(_Section):
    model_config = ConfigDict(extra="ignore")  # Other keys are the handler's.

    min_workers: Workers
    max_workers: Workers
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 1
    max_batch_delay: NonNegativeInt = 100
    response_timeout: Seconds = 120
    startup_timeout: Seconds = 120
    max_retry_timeout_in_sec: NonNegativeInt = 300
    client_timeout_in_mills: NonNegativeInt = 0
    job_queue_size: Annotated[int, Field(ge=1, le=10**6)] = 100
    use_job_ticket: bool = False
    device_type: Device | None = None
    device_ids: list[NonNegativeInt] | None = None
    continuous_batching: bool = False
    async_communication: bool = False
    sequence_batching: bool = False
    sequence_max_idle_m_sec: Annotated[NonNegativeInt, AfterValidator(lambda ms: ms or _USUAL_IDLE_MS)] = _USUAL_IDLE_MS
    sequence_timeout_m_sec: NonNegativeInt = 0
    max_num_sequence: Annotated[int, Field(ge=1, le=10**5)] = _USUAL_SEQUENCES
    max_sequence_job_queue_size: NonNegativeInt = 0
    kiln: KilnSettings = KilnSettings()

    @functools.cached_property
    def overlap(self) -> Literal["threads", "steps"] | None:
        """How a worker's requests overlap."""
        if self.kiln.concurrency or self.async_communication:
            return "threads"
        return "steps" if self.continuous_batching else None

    @functools.cached_property
    def capacity(self) -> int:
        """The requests that one worker runs at a time."""
        return (self.kiln.concurrency or _USUAL_CONCURRENCY) if self.overlap == "threads" else self.batch_size

    @property
    def sequences(self) -> int:
        """That may be open on one server. As in TorchServe, it is enough to fill all batches."""
        return max(self.max_num_sequence, self.batch_size * self.max_workers)

    def with_workers(self, min_workers: int, max_workers: int) -> "ModelSettings":
        return self.model_copy(update={"min_workers": min_workers, "max_workers": max_workers})


def model_settings(*layers: Mapping[str, Any], default_workers: int) -> ModelSettings:
    """A later layer wins. A bound on the workers gives way to the other bound if that comes from a later layer."""
    merged: dict[str, Any] = {}
    known, ours = [*_keys(ModelSettings), "defaultVersion"], set(map(str.lower, _keys(ModelSettings)))
    for layer in layers:
        if found := list(slips(layer, known, _keys(KilnSettings))):
            raise SettingError(f"{' '.join(found)} A key that is the handler's own can go under `handler:`.")
        given = _in_lower_case({key: value for key, value in layer.items() if str(key).lower() in ours})
        if "minworkers" in given and "maxworkers" not in given and _number(merged, "max") < _number(given, "min"):
            merged.pop("maxworkers", None)
        if "maxworkers" in given and "minworkers" not in given and _number(merged, "min") > _number(given, "max"):
            merged.pop("minworkers", None)
        merged = _merged(merged, given)
    merged.setdefault("minworkers", min(1, _number(merged, "max")) if "maxworkers" in merged else default_workers)
    merged.setdefault("maxworkers", merged["minworkers"])
    try:
        settings = ModelSettings.model_validate(merged)
    except ValidationError as error:
        raise SettingError(summarize(error.errors())) from None
    if settings.max_workers < settings.min_workers:
        raise SettingError("maxWorkers cannot be less than minWorkers.")
    if settings.kiln.concurrency and (settings.batch_size > 1 or settings.continuous_batching):
        raise SettingError("Under kiln.concurrency a call has one request. Remove batchSize and continuousBatching.")
    return settings


def _merged(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Key by key inside `kiln` too, or an archive's `warmup` would drop the operator's `memory`."""
    merged = {**weaker, **stronger}
    for key in {"kiln", "backup"} & weaker.keys() & stronger.keys():
        if isinstance(weaker[key], Mapping) and isinstance(stronger[key], Mapping):
            merged[key] = _merged(_in_lower_case(weaker[key]), _in_lower_case(stronger[key]))
    return merged


def holds_settings(config: Mapping[Any, Any]) -> bool:
    return bool({str(key).lower() for key in config} & set(map(str.lower, _keys(ModelSettings))))


def _number(settings: Mapping[str, Any], bound: str) -> int:
    text = str(settings.get(f"{bound}workers"))
    return int(text) if text.isdecimal() else 0


def warn_of_unsupported(config: Mapping[str, Any], source: str) -> None:
    for key, value in config.items():
        if value and str(key).lower() in _UNSUPPORTED:
            log.warning("%s: %s is not supported, and only reaches the handler.", source, key)
