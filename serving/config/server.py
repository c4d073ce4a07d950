"""The server's settings: config.properties, the command line and the environment."""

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
from . import server_keys
from .files import misnamed, read_properties, read_yaml
from .model import Command, MemoryLimit, Seconds, Workers
from .server_keys import HTTP_ADDRESSES, PATTERNS

log = logging.getLogger("torchkiln.serve")

_MAX_SERVERS = 256
_SIZES_FOR_OPENAI = {"max_request_size": 26 << 20, "max_response_size": 256 << 20}  # For audio, and for embeddings.
_ECHOED_NOWHERE = "instance_launcher", "hardware_check_command", "hardware_repair_command"  # They may hold secrets.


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
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= _MAX_SERVERS):
        raise ValueError(f"Write `auto`, or a number from 1 to {_MAX_SERVERS}")
    return text if text == "auto" else int(text)


def _items(given: Any) -> Any:
    return [item.strip() for item in given.split(",") if item.strip()] if isinstance(given, str) else given


def _lowered(given: Any) -> Any:
    return given.lower() if isinstance(given, str) else given


def _variable_pattern(given: str) -> str:
    """Each of these would compile, and then hide nothing."""
    if re.search(r"""[\s"'#;]|,(?!\d*})""", given):
        raise ValueError("Write one regular expression, such as AWS_.*|HF_TOKEN, without spaces, quotes or commas")
    if re.search(r"(?<!\\)\w\*", given):
        raise ValueError("This is a regular expression, so write .* where a shell takes *")
    return given


Listener = Annotated[Address, BeforeValidator(_address)]
Endpoint = Annotated[tuple[str, int], BeforeValidator(_endpoint)]
ServerCount = Annotated[int | Literal["auto"], BeforeValidator(_server_count)]
Port = Annotated[int, Field(ge=0, le=65535)]
Items = Annotated[list[str], BeforeValidator(_items)]
ModelTable = dict[str, dict[str, dict[str, Any]]]  # Name, version, setting.
Isolation = Literal["none", "sequential", "interleaved"]
Quantization = Literal["int8", "int8-weights", "int4", "bfloat16"]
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
    inference_keys_file: Path | None = None
    management_keys_file: Path | None = None
    access_log: bool = False
    enable_model_api: bool = False
    allowed_urls: Annotated[list[re.Pattern[str]], BeforeValidator(_items)] = []
    use_env_allowed_urls: bool = False
    enable_envvars_config: bool = False
    blacklist_env_vars: Annotated[re.Pattern[str] | None, BeforeValidator(_variable_pattern)] = None

    model_store: Path | None = None
    load_models: Items = []
    hf_models: Items = []
    quantize: Annotated[Quantization | None, BeforeValidator(_lowered)] = None
    workflow_store: Path | None = None
    reload: bool = False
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
        is_wanted = "https" in schemes or self.enable_grpc_ssl
        if is_wanted and not (self.private_key_file and self.certificate_file):
            raise ValueError("TLS needs private_key_file and certificate_file, both in PEM form")
        if not is_wanted and (self.private_key_file or self.certificate_file):
            raise ValueError(
                "private_key_file or certificate_file is set, but nothing would use TLS. "
                "Give inference_address an https:// address, or remove them"
            )
        return self

    @model_validator(mode="after")
    def _asks_for_the_keys_it_has(self) -> Self:
        if self.disable_token_authorization and (self.inference_keys_file or self.management_keys_file):
            raise ValueError("A file of keys is given, but --disable-token-auth asks for none. Remove one of the two")
        return self

    @model_validator(mode="after")
    def _has_one_source_of_servers(self) -> Self:
        if sum(each is not None for each in (self.servers, self.ray_address, self.join)) > 1:
            raise ValueError("Choose one of --servers, --ray and --join")
        return self

    @model_validator(mode="after")
    def _has_what_to_quantize(self) -> Self:
        if self.quantize and not self.hf_models:
            raise ValueError("--quantize goes with --hf. For a handler, set kiln.options in model-config.yaml")
        return self

    @property
    def is_cluster(self) -> bool:
        return any(each is not None for each in (self.servers, self.ray_address, self.join))

    @property
    def private_files(self) -> list[Path]:
        """The server's own, which must reach no other machine."""
        keys = self.key_file, self.inference_keys_file, self.management_keys_file, self.private_key_file
        return [path for path in (*keys, self.state_file) if path]

    def layers_for(self, name: str, version: str) -> list[dict[str, Any]]:
        """What these settings say of one model, weakest first. Its model-config.yaml beats them all."""
        defaults = {
            "jobQueueSize": self.job_queue_size,
            "responseTimeout": self.default_response_timeout,
            "startupTimeout": self.default_startup_timeout,
        }
        tables = self.model_snapshot.models if self.model_snapshot else {}, self.models
        return [defaults, *(_row(table, name, version) for table in tables)]


def _row(table: ModelTable, name: str, version: str) -> dict[str, Any]:
    """Other names and versions are other models, unless they differ only in letter case or in a closing `.0`."""

    def loosely(*key: str) -> list[str]:
        return [re.sub(r"(\.0)+$", "", each.strip().lower()) for each in key]

    if version in table.get(name, ()):
        return table[name][version]
    for key in ((own_name, own_version) for own_name, versions in table.items() for own_version in versions):
        if loosely(*key) == loosely(name, version):
            raise SettingError(f"config.properties has settings for {' '.join(key)}. Did you mean {name} {version}?")
    return {}


def properties_file(given: Path | None) -> Path | None:
    usual = Path("config.properties")
    if not given and (near := misnamed(usual)):
        raise SettingError(f"{near[0]} would not be read. Did you mean {usual}? Rename it, or pass --ts-config.")
    return given or (usual if usual.exists() or usual.is_symlink() else None)


def server_settings(
    file: Path | None, flags: Mapping[str, Any], environment: Mapping[str, str], first_port: int | None = None
) -> ServerSettings:
    """The environment, where it is let in, beats the flags, which beat `first_port`, which beats the file."""
    known = ServerSettings.model_fields.keys()
    given = server_keys.from_file(read_properties(file, PATTERNS), known) if file else {}
    given = server_keys.overlay(given, server_keys.from_flags(flags, known), "The command line")
    admitted = server_keys.from_environment(environment, given, known)
    given = server_keys.overlay(given, admitted, "TS_{KEY}")
    try:
        settings = ServerSettings.model_validate((_SIZES_FOR_OPENAI if given.get("hf_models") else {}) | given)
    except ValidationError as error:
        message = summarize(error.errors())
        for key in given.keys() & _ECHOED_NOWHERE:
            message = message.replace(f" (got {given[key]!r})", "")
        raise SettingError(message) from None
    except RecursionError:
        raise SettingError("The JSON of `models` or `model_snapshot` is nested too deeply.") from None
    if (settings.hardware_check_command or settings.hardware_repair_command) and not settings.is_cluster:
        log.warning("The hardware is only checked with --servers or --ray, so its commands will not run.")
    return settings if first_port is None else _on_ports(settings, first_port, kept={*flags, *admitted})


def _on_ports(settings: ServerSettings, first: int, kept: set[str]) -> ServerSettings:
    """Five in a row, or any free ones for 0. Only the numbers change: https stays https, and a socket a socket."""
    moved = {}
    for offset, key in enumerate([*HTTP_ADDRESSES, "grpc_inference_port", "grpc_management_port"]):
        port, current = first and first + offset, getattr(settings, key)
        if key not in kept and not (isinstance(current, Address) and current.scheme == "unix"):
            moved[key] = current._replace(port=port) if isinstance(current, Address) else port
    return settings.model_copy(update=moved)
