"""Which keys config.properties, `--set` and the environment may hold, and the slips that are refused among them."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import SettingError
from .files import Property
from .spelling import did_you_mean, is_slip, meant

log = logging.getLogger("torchkiln.serve")

HTTP_ADDRESSES = "inference_address", "management_address", "metrics_address"
PATTERNS = "allowed_urls", "blacklist_env_vars"
# TorchServe's keys that have no effect here.
UNSUPPORTED = {
    *("async_logging", "cpp_log_config", "cpu_launcher_args", "cpu_launcher_enable", "debug"),
    *("disable_system_metrics", "initial_distribution_port", "initial_worker_port", "io_ratio", "ipex_enable"),
    *("ipex_gpu_enable", "keystore", "keystore_pass", "keystore_type", "log_config", "metric_time_interval"),
    *("metrics_format", "model_server_home", "netty_client_threads", "number_of_netty_threads", "plugins_path"),
    *("prefer_direct_buffer", "snapshot_store", "system_metrics_cmd", "use_native_io", "vmargs"),
    *(f"grpc_{api}_max_connection_age{end}" for api in ("inference", "management") for end in ("_ms", "_grace_ms")),
    *(f"ts_header_key_sequence_{mark}" for mark in ("id", "start", "end")),
}
# These switch on what is always on here, or are TorchServe's notes to itself in a snapshot.
_IMPLIED = {"metrics_mode", "model_metrics_auto_detect", "ts_open_inference_protocol", "version", "tsconfigfile"}

_SAFE_SIDES = {
    **dict.fromkeys(("disable_token_authorization", "enable_model_api", "enable_metrics_api"), False),
    **dict.fromkeys(("enable_grpc_ssl", "limit_max_image_pixels", "access_log"), True),
}
_RESTRICTIONS = {
    *("private_key_file", "certificate_file", "token_expiration_min", "inference_keys_file", "management_keys_file"),
    *("blacklist_env_vars", "instance_launcher", "instance_memory_limit"),
}
_ADDRESSES = {*HTTP_ADDRESSES, "grpc_inference_address", "grpc_management_address"}
_GUARDED = {*_SAFE_SIDES, *_RESTRICTIONS, *_ADDRESSES, "allowed_urls", "enable_envvars_config"}
_SECURITY_WORD = re.compile(r"(?<![a-z])(ssl|tls|https|cert|certificate|auth|authorization|authentication)(?![a-z])")
_KEYS_WORD = re.compile(r"(api|access|lasting)[-_.]?(key|token)s?([-_.]?file)?|keys")
_LIKENESS = 0.8  # Looser than for a model's file, in which unknown keys are the handler's.
_VARIABLES = {
    "token_expiration_time_min": "token_expiration_min"
}  # TorchServe's only one that is not named by its key.


def is_true(value: Any) -> bool:
    """As the settings will read it."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False


def from_file(properties: Sequence[Property], known: Collection[str]) -> dict[str, str]:
    """A repeated key has its last value, as in Java, unless safety hangs on it."""
    given: dict[str, str] = {}
    for key, value, source in properties:
        if key in _GUARDED and given.get(key, value) != value:
            raise SettingError(f"{key} is set twice, to different values. Keep one line.")
        if key in _GUARDED and not value and "$$" in source:
            raise SettingError(f"{key} comes from an environment variable that is empty.")
        if key == "enable_grpc_ssl" and not value:
            raise SettingError(f"{key} has no value. Write true or false.")
        for line in source.splitlines()[1:]:
            if (swallowed := re.split(r"[\s=:]", line)[0].lower()) in _GUARDED:
                raise SettingError(f"A backslash ends the line before {swallowed}, and makes it a part of {key}.")
        given[key] = value
    _check_keys(given, known, refuses_all=False)
    return {key: value for key, value in given.items() if value}


def from_flags(flags: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    _check_keys(flags, known, refuses_all=True)
    if empty := [key for key, value in flags.items() if value == "" and key in _GUARDED]:
        raise SettingError(f"On the command line, {empty[0]} has no value. Is a variable of the shell unset?")
    return dict(flags)


def from_environment(
    environment: Mapping[str, str], given: Mapping[str, Any], known: Collection[str]
) -> dict[str, str]:
    """The TS_ variables that `given` lets in. One that is left out is named, or refused if it would add safety."""
    admitted, is_open = {}, is_true(given.get("enable_envvars_config"))
    for name, value in sorted(environment.items()):
        if name != "TS_CONFIG_FILE" and is_slip(name, "TS_CONFIG_FILE") and "TS_CONFIG_FILE" not in environment:
            raise SettingError(did_you_mean(name, "TS_CONFIG_FILE"))
        if not name.upper().startswith("TS_") or not (value := value.strip()):
            continue
        key = _VARIABLES.get(name[3:].lower(), name[3:].lower())
        gate = "use_env_allowed_urls" if key == "allowed_urls" else "enable_envvars_config"
        if key in known and not is_true(given.get(gate)):
            if _tightens(key, value, given.get(key)):
                raise SettingError(f"{name} is only read with {gate}=true. Set that, or unset the variable.")
            log.warning("%s is ignored: it is only read with %s=true in config.properties.", name, gate)
        elif key in known or (key in UNSUPPORTED and is_open):
            admitted[key] = value
        elif key not in {*UNSUPPORTED, *_IMPLIED, "config_file"}:
            guess = meant(key, known)
            if guess and (is_open or _tightens(guess, value, given.get(guess))):
                raise SettingError(did_you_mean(name, f"TS_{guess.upper()}"))
    _check_keys(admitted, known, refuses_all=True)
    return admitted


def overlay(given: Mapping[str, Any], stronger: Mapping[str, Any], source: str) -> dict[str, Any]:
    """`source` names the stronger one, with `{key}` or `{KEY}` for its key. An empty value restores the default."""
    for key in sorted(_GUARDED & given.keys() & stronger.keys()):
        if str(given[key]).lower() != str(stronger[key]).lower():
            log.warning("%s overrides what was set for %s.", source.format(key=key, KEY=key.upper()), key)
    return {key: value for key, value in {**given, **stronger}.items() if value != ""}


def _check_keys(given: Mapping[str, Any], known: Collection[str], refuses_all: bool) -> None:
    """A file may hold keys for other programs, as KServe's do. Those only get a warning."""
    slips = []
    for key in sorted(given.keys() - known - _IMPLIED):
        if key in UNSUPPORTED:
            log.warning("The setting %s is not supported, and has no effect.", key)
        elif guess := meant(key, known, _LIKENESS) or meant(re.split(r"[.]|^ts_", key)[-1], known, 1):
            slips.append(did_you_mean(key, guess))
        elif key == "export" and (exported := str(given[key]).partition("=")[0]):
            slips.append(f"Write {exported} without `export`: this file is no shell script.")
        elif key == "idempotent" or key.startswith("kiln."):
            slips.append(f"{key} is a model's setting. It goes under `kiln:` in model-config.yaml.")
        elif _KEYS_WORD.fullmatch(key):
            slips.append(f"{did_you_mean(key, None)} Keys go in inference_keys_file and management_keys_file.")
        elif _SECURITY_WORD.search(key):
            slips.append(
                f"{did_you_mean(key, None)} TLS is set by https:// addresses, private_key_file, certificate_file and "
                "enable_grpc_ssl, and keys by disable_token_authorization."
            )
        elif refuses_all:
            slips.append(did_you_mean(key, None))
        else:
            log.warning("The setting %r is unknown, and has no effect.", key)
    if slips:
        raise SettingError(" ".join(slips))


def _tightens(key: str, value: str, current: Any) -> bool:
    """Whether the value might be safer than the current one, which is None for the default."""
    if value == str(current):
        return False
    if key in _SAFE_SIDES:
        default = key in ("enable_metrics_api", "limit_max_image_pixels")
        return is_true(value) == _SAFE_SIDES[key] != (default if current is None else is_true(current))
    if key in _ADDRESSES:
        is_loopback = [bool(re.search(r"127\.|localhost|::1|^unix:", each)) for each in (value, current or "localhost")]
        return value.lower().startswith(("https:", "unix:")) or is_loopback == [True, False]
    return key in _RESTRICTIONS or (key == "allowed_urls" and current is not None)
