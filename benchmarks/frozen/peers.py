"""Each contestant, ready to call on a workload's arguments, in float32 and on torch's number of threads."""

import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn

from torchkiln.torch_ext import export, load

from ..contestants import prepare

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Step = Callable[[], Any]
Args = tuple[Tensor, ...]


def onnx_file(model: nn.Module, args: Args, folder: Path) -> Path:
    if not (path := folder / "model.onnx").exists():
        torch.onnx.export(model, args, path, external_data=False, verbose=False)
    return path


def session_for(path: Path) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def onnx_runtime_on(path: Path, args: Args) -> Step:
    session = session_for(path)
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
    return functools.partial(session.run, None, feeds)


def onnx_runtime(model: nn.Module, args: Args, folder: Path) -> Step:
    return onnx_runtime_on(onnx_file(model, args, folder), args)


def openvino(model: nn.Module, args: Args, folder: Path) -> Step:
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("OpenVINO would report its use. Run: pip uninstall openvino-telemetry")
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings["INFERENCE_NUM_THREADS"] = str(torch.get_num_threads())
    request = openvino.Core().compile_model(onnx_file(model, args, folder), "CPU", settings).create_infer_request()
    return functools.partial(request.infer, [x.numpy() for x in args], share_inputs=True, share_outputs=True)


def _frozen_by_inductor(model: nn.Module, args: Args, backend: str, **settings: Any) -> Step:
    with torch._inductor.config.patch(freezing=True):
        step = functools.partial(prepare(model, backend, **settings), *args)
        step()
    return step


def zentorch(model: nn.Module, args: Args, folder: Path) -> Step:
    importlib.import_module("zentorch")
    return _frozen_by_inductor(model, args, "zentorch")


def loaded(model: nn.Module, args: Args, folder: Path, **options: Any) -> Step:
    export(model, args, folder / "model.kiln", options=options)
    return functools.partial(load(folder / "model.kiln"), *args)


CONTESTANTS: dict[str, Callable[[nn.Module, Args, Path], Step]] = {
    "loaded": loaded,
    "compiled": lambda model, args, _: functools.partial(prepare(model, "kiln", options={"freeze": True}), *args),
    "tuned": functools.partial(loaded, mode="max-autotune"),
    "inductor": lambda model, args, _: _frozen_by_inductor(model, args, "inductor"),
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "inductor-autotune": lambda model, args, _: _frozen_by_inductor(model, args, "inductor", mode="max-autotune"),
    "zentorch": zentorch,
}
OURS = ("loaded", "compiled", "tuned")
