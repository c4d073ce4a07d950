"""The server's settings: config.properties, the command line and the environment."""

import difflib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FilePath,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ..errors import SettingError, summarize
from .files import read_properties, read_yaml
from .model import Command, MemoryLimit, Seconds, Workers

log = logging.getLogger("torchkiln.serve")

_MOST_SERVERS = 256
# TorchServe's keys that have no effect here.
_UNSUPPORTED = {
    *("async_logging", "cpp_log_config", "cpu_launcher_args", "cpu_launcher_enable", "debug"),
    *("disable_system_metrics", "initial_distribution_port", "initial_worker_port", "io_ratio", "ipex_enable"),
    *("ipex_gpu_enable", "keystore", "keystore_pass", "keystore_type", "log_config", "metric_time_interval"),
    *("metrics_format", "netty_client_threads", "number_of_netty_threads", "plugins_path"),
    *("prefer_direct_buffer", "system_metrics_cmd", "use_native_io", "vmargs", "workflow_store"),
    *(f"grpc_{api}_max_connection_age{end}" for api in ("inference", "management") for end in ("_ms", "_grace_ms")),
    *(f"ts_header_key_sequence_{mark}" for mark in ("id", "start", "end")),
}
# These switch on what is always on here.
_IMPLIED = {"metrics_mode", "model_metrics_auto_detect", "ts_open_inference_protocol"}


class Address(NamedTuple):
    scheme: str  # http, https or unix.
    host: str  # For unix, the path.
    port: int

    def __str__(self) -> str:
        return (
            f"unix:{self.host}" if self.scheme == "unix" else f"{self.scheme}://{host_and_port(self.host, self.port)}"
        )


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(given: str) -> Address:
    url = urlsplit(given)
    if url.scheme == "unix" and url.path:
        return Address("unix", url.path, 0)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("An address is http://host:port, https://host:port or unix:/path")
    return Address(url.scheme, url.hostname, {"http": 80, "https": 443}[url.scheme] if url.port is None else url.port)


def _endpoint(given: str) -> tuple[str, int]:
    url = urlsplit(f"//{given}")
    if not url.hostname or url.port is None or url.path:
        raise ValueError("Write host:port")
    if url.hostname in ("0.0.0.0", "::"):
        raise ValueError("Others are told this address, so it must be one that they can reach")
    return url.hostname, url.port


def _server_count(given: Any) -> int | str:
    text = str(given).lower()
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= _MOST_SERVERS):
        raise ValueError(f"Write `auto`, or a number from 1 to {_MOST_SERVERS}")
    return text if text == "auto" else int(text)


def _items(given: Any) -> Any:
    return [item.strip() for item in given.split(",") if item.strip()] if isinstance(given, str) else given


def _lowered(given: Any) -> Any:
    return given.lower() if isinstance(given, str) else given


Listener = Annotated[Address, BeforeValidator(_address)]
Endpoint = Annotated[tuple[str, int], BeforeValidator(_endpoint)]
ServerCount = Annotated[int | Literal["auto"], BeforeValidator(_server_count)]
Port = Annotated[int, Field(ge=0, le=65535)]
Items = Annotated[list[str], BeforeValidator(_items)]
ModelTable = dict[str, dict[str, dict[str, Any]]]  # Name, version, setting.
Isolation = Literal["none", "sequential", "interleaved"]
Envelope = Literal["body", "json", "kserve", "kservev2"]


class TorchServeSnapshot(BaseModel):
    models: ModelTable


class DeclaredMetric(BaseModel):
    name: str
    unit: str = ""
    dimensions: list[str] = []


class MetricsConfig(BaseModel):
    """Only the handlers' part: the server's own metrics are always on."""

    model_config = ConfigDict(protected_namespaces=())

    model_metrics: dict[Literal["counter", "gauge", "histogram"], list[DeclaredMetric] | None] | None = None


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    inference_address: Listener = Address("http", "127.0.0.1", 8080)
    management_address: Listener = Address("http", "127.0.0.1", 8081)
    metrics_address: Listener = Address("http", "127.0.0.1", 8082)
    enable_metrics_api: bool = True
    metrics_config: Annotated[MetricsConfig, BeforeValidator(lambda path: read_yaml(Path(path)))] = MetricsConfig()
    grpc_inference_address: str = "127.0.0.1"
    grpc_management_address: str = "127.0.0.1"
    grpc_inference_port: Port = 7070
    grpc_management_port: Port = 7071
    enable_grpc_ssl: bool = False
    private_key_file: FilePath | None = None
    certificate_file: FilePath | None = None
    cors_allowed_origin: Items = []
    cors_allowed_methods: Items = ["GET", "POST", "PUT"]
    cors_allowed_headers: Items = ["Authorization"]

    disable_token_authorization: bool = False
    token_expiration_min: Annotated[PositiveFloat, Field(le=10**8)] = 60
    key_file: Path = Path("key_file.json")
    enable_model_api: bool = False
    allowed_urls: Annotated[list[re.Pattern[str]], BeforeValidator(_items)] = []
    use_env_allowed_urls: bool = False
    enable_envvars_config: bool = False
    blacklist_env_vars: re.Pattern[str] | None = None

    model_store: Path | None = None
    load_models: Items = []
    models: Annotated[ModelTable, BeforeValidator(json.loads)] = {}
    model_snapshot: Annotated[TorchServeSnapshot | None, BeforeValidator(json.loads)] = None
    no_config_snapshots: bool = False
    state_file: Path | None = None
    default_service_handler: str | None = None
    service_envelope: Annotated[Envelope | None, BeforeValidator(_lowered)] = None
    install_py_dep_per_model: bool = False
    decode_input_request: bool = True
    limit_max_image_pixels: bool = True

    default_workers_per_model: Workers = 0  # 0: by the hardware.
    number_of_gpu: NonNegativeInt | None = None
    task_affinity_isolation: Annotated[Isolation, BeforeValidator(_lowered)] = "none"
    batch_op_scheduling: bool = False
    instance_memory_limit: MemoryLimit | None = None
    instance_launcher: Command = []
    python: str | None = None

    servers: ServerCount | None = None
    ray_address: str | None = None
    join: Endpoint | None = None
    master_address: Endpoint = ("127.0.0.1", 0)
    core_overcommit: Annotated[float, Field(ge=1, le=1000)] = 2
    hardware_check_seconds: Seconds = 30
    hardware_check_command: Command = []
    hardware_repair_command: Command = []

    job_queue_size: PositiveInt = 100
    default_response_timeout: Seconds = 120
    default_startup_timeout: Seconds = 120
    unregister_model_timeout: Seconds = 120
    max_request_size: Annotated[ByteSize, Field(lt=2**31)] = ByteSize(6_553_500)
    max_response_size: Annotated[ByteSize, Field(lt=2**31)] = ByteSize(6_553_500)
    max_unpacked_size: ByteSize = ByteSize(64 << 30)

    @model_validator(mode="after")
    def _has_what_tls_needs(self) -> Self:
        schemes = {self.inference_address.scheme, self.management_address.scheme, self.metrics_address.scheme}
        if ("https" in schemes or self.enable_grpc_ssl) and not (self.private_key_file and self.certificate_file):
            raise ValueError("TLS needs private_key_file and certificate_file, both in PEM form")
        return self

    @model_validator(mode="after")
    def _has_one_source_of_servers(self) -> Self:
        if sum(each is not None for each in (self.servers, self.ray_address, self.join)) > 1:
            raise ValueError("Choose one of --servers, --ray and --join")
        return self

    @property
    def is_cluster(self) -> bool:
        return any(each is not None for each in (self.servers, self.ray_address, self.join))

    def layers_for(self, name: str, version: str) -> list[dict[str, Any]]:
        """What these settings say of one model, weakest first. Its model-config.yaml beats them all."""
        defaults = {
            "jobQueueSize": self.job_queue_size,
            "responseTimeout": self.default_response_timeout,
            "startupTimeout": self.default_startup_timeout,
        }
        tables = self.model_snapshot.models if self.model_snapshot else {}, self.models
        return [defaults, *(table.get(name, {}).get(version, {}) for table in tables)]


def server_settings(file: Path | None, flags: Mapping[str, Any], environment: Mapping[str, str]) -> ServerSettings:
    """The environment, where it is let in, beats the flags, which beat the file."""
    given = {key: value for key, value in {**(read_properties(file) if file else {}), **flags}.items() if value != ""}
    is_on = {key for key, value in given.items() if str(value).lower() == "true"}
    # TorchServe reads these two from the environment in any case.
    let_in = {"disable_token_authorization", "enable_model_api"}
    if "enable_envvars_config" in is_on:
        let_in = {*ServerSettings.model_fields, *_UNSUPPORTED} - {"allowed_urls"}
    if "use_env_allowed_urls" in is_on:
        let_in.add("allowed_urls")
    given |= {key: value.strip() for key in let_in if (value := environment.get(f"TS_{key.upper()}"))}

    for key in sorted(given.keys() - ServerSettings.model_fields.keys() - _IMPLIED):
        if key in _UNSUPPORTED:
            log.warning("The setting %s is not supported, and has no effect.", key)
        else:
            guess = difflib.get_close_matches(key, ServerSettings.model_fields, 1, 0.8)
            log.warning("The setting %r is unknown.%s", key, f" Did you mean {guess[0]}?" if guess else "")
    try:
        return ServerSettings.model_validate(given)
    except ValidationError as error:
        raise SettingError(summarize(error)) from None
    except RecursionError:
        raise SettingError("The JSON of `models` or `model_snapshot` is nested too deeply.") from None
