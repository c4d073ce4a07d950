"""Settings of a process that change what it computes, as a worker takes them over from the script."""

import contextlib
import importlib
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class _Setting(NamedTuple):
    module: str  # It is carried only if the script has imported this, and both functions get the module.
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _attribute(path: str) -> _Setting:
    owner, _, name = path.rpartition(".")
    find = operator.attrgetter(owner)
    return _Setting("torch", operator.attrgetter(path), lambda torch, value: setattr(find(torch), name, value))


def _functions(reader: str, writer: str, *arguments: str, module: str = "torch") -> _Setting:
    read, write = operator.attrgetter(reader), operator.attrgetter(writer)
    return _Setting(module, lambda owner: read(owner)(*arguments), lambda owner, value: write(owner)(*arguments, value))


def _changed_options(config: Any) -> dict[str, Any]:
    """Of Dynamo's or Inductor's configuration."""
    assignments = config.codegen_config()
    plain = {name: value for name, value in config.get_config_copy().items() if isinstance(value, int | float | str)}
    return {name: value for name, value in plain.items() if f"config.{name} = " in assignments}


def _strict_filters(_: Any) -> list[Any]:
    """Warning filters matter only if one of them raises."""
    builtin = [each for each in warnings.filters if each[2].__module__ == "builtins"]
    return builtin if any(each[0] == "error" for each in builtin) else []


def _set_filters(module: Any, filters: list[Any]) -> None:
    module.resetwarnings()
    module.filters.extend(filters)


# In the order of writing: the older switches for TF32 also set the newer ones.
_SETTINGS = [
    _functions("get_default_dtype", "set_default_dtype"),
    # Without its index, since a worker sees only its own GPUs.
    _Setting(
        "torch", lambda torch: torch.get_default_device().type, lambda torch, kind: torch.set_default_device(kind)
    ),
    _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    *(_attribute(f"backends.{owner}.allow_tf32") for owner in ("cuda.matmul", "cudnn")),
    _attribute("backends.fp32_precision"),
    *(_attribute(f"backends.{owner}.fp32_precision") for owner in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")),
    *(_attribute(f"backends.mkldnn.{owner}fp32_precision") for owner in ("", "matmul.", "conv.", "rnn.")),
    *(_attribute(f"backends.cuda.matmul.allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
    _attribute("backends.cuda.matmul.allow_fp16_accumulation"),
    *(_attribute(f"backends.cudnn.{name}") for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(f"backends.mkldnn.{name}") for name in ("enabled", "deterministic")),
    _attribute("backends.quantized.engine"),
    *(
        _functions(f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ),
    _functions("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    _functions("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    _functions("is_grad_enabled", "set_grad_enabled"),
    _functions("is_anomaly_enabled", "set_anomaly_enabled"),
    *(
        _functions(reader, writer, device)
        for device in ("cpu", "cuda")
        for reader, writer in (
            ("get_autocast_dtype", "set_autocast_dtype"),
            ("is_autocast_enabled", "set_autocast_enabled"),
        )
    ),
    # torch cannot be asked for this one, but it is a flag of the processor, which Python's floats obey too.
    _Setting("torch", lambda _: sys.float_info.min / 2 == 0, lambda torch, is_on: torch.set_flush_denormal(is_on)),
    _Setting(
        "torch.serialization",
        lambda module: {each for each in module.get_safe_globals() if not _is_torchs(each)},
        lambda module, allowed: module.add_safe_globals(list(allowed)),
    ),
    *(
        _Setting(f"torch.{compiler}.config", _changed_options, lambda config, options: config.load_config(options))
        for compiler in ("_dynamo", "_inductor")
    ),
    _Setting("numpy", lambda numpy: numpy.geterr(), lambda numpy, handling: numpy.seterr(**handling)),
    _functions("getrecursionlimit", "setrecursionlimit", module="sys"),
    _Setting("warnings", _strict_filters, _set_filters),
]


def _is_torchs(allowed: Any) -> bool:
    owner = allowed[0] if isinstance(allowed, tuple) else allowed
    return str(getattr(owner, "__module__", "")).partition(".")[0] == "torch"


def _read(setting: _Setting, module: Any) -> Any:
    try:
        return setting.read(module)
    except (AttributeError, RuntimeError):  # This torch lacks it, or has had TF32 set through the newer switches.
        return None


def read_settings() -> dict[int, Any]:
    """By their positions in the table."""
    values = {
        n: _read(each, sys.modules[each.module]) for n, each in enumerate(_SETTINGS) if each.module in sys.modules
    }
    return {position: value for position, value in values.items() if value not in (None, {}, [], set())}


def write_settings(values: Mapping[int, Any]) -> None:
    for position, value in values.items():
        if _read(setting := _SETTINGS[position], module := sys.modules[_SETTINGS[position].module]) != value:
            setting.write(module, value)


@contextlib.contextmanager
def settings_applied(values: Mapping[int, Any]) -> Iterator[None]:
    """They are undone afterwards, since an executor's thread or process goes on to other work."""
    with contextlib.ExitStack() as undo:
        for position, value in values.items():
            setting = _SETTINGS[position]
            module = importlib.import_module(setting.module)
            if (before := _read(setting, module)) != value:
                setting.write(module, value)
                if before is not None:
                    undo.callback(setting.write, module, before)
        yield
