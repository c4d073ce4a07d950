"""The handler that most others extend."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchkiln import torch_ext

from .context import Context, PredictionException
from .helpers import load_label_mapping, timed
from .models import load_ahead_of_time, load_eager, pt2_compile_arguments, setup_ort_session
from .rows import TensorRow, payload


class BaseHandler:
    """Override any of `initialize`, `preprocess`, `inference` and `postprocess`."""

    # On the class, for subclasses that do not call `__init__`.
    model: Any = None
    device: Any = None
    map_location: str | None = None
    mapping: dict[str, str] | None = None
    manifest: Any = None
    context: Any = None
    model_pt_path: str | None = None
    initialized = False
    explain = False
    target = 0
    # An Open Inference request brings a batch dimension of its own. These are the sizes, in the current batch.
    _examples_per_request: list[int] | None = None

    def __init__(self) -> None:
        self.profiler_args: dict[str, Any] = {}

    def initialize(self, context: Context) -> None:
        self._adopt(context)
        folder, entries = Path(context.system_properties["model_dir"]), self.manifest["model"]
        if "serializedFile" in entries:
            self.model_pt_path = str(folder / entries["serializedFile"])
        if entries.get("modelFile"):
            self.model = self._load_pickled_model(str(folder), entries["modelFile"], self.model_pt_path)
            self.model.to(self.device).eval()
        elif self.model is None and self.model_pt_path:
            self.model = self._load_serialized(self.model_pt_path)
        elif isinstance(self.model, torch.nn.Module):
            self.model.to(self.device).eval()
        if self.model is not None and (arguments := pt2_compile_arguments(self.model_yaml_config)) is not None:
            self.model = torch.compile(self.model, **arguments)
        self.initialized = True

    @timed
    def preprocess(self, data: list[Any]) -> Any:
        if isinstance(data[0], TensorRow):
            columns = [[torch.as_tensor(value) for value in row.inputs.values()] for row in self._aligned(data)]
            self._examples_per_request = [len(torch.atleast_1d(tensors[0])) for tensors in columns]
            batches = [torch.cat(same) if len(same) > 1 else same[0] for same in zip(*columns)]
            return batches[0] if len(batches) == 1 else dict(zip(data[0].inputs, batches))
        try:
            return torch.as_tensor([payload(row) for row in data], device=self.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise PredictionException(f"The input must be a JSON array of numbers: {error}", 400) from error

    @timed
    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode():
            if isinstance(data, Mapping):
                return self.model(*args, **{name: each.to(self.device) for name, each in data.items()}, **kwargs)
            return self.model(data.to(self.device), *args, **kwargs)

    @timed
    def postprocess(self, data: Any) -> list[Any]:
        if (counts := self._examples_per_request) is None:
            return data.tolist()
        self._examples_per_request = None
        if len(counts) == 1:
            return [data]
        if isinstance(data, torch.Tensor):
            return list(data.split(counts))
        if isinstance(data, Mapping):
            return [dict(zip(data, parts)) for parts in zip(*(each.split(counts) for each in data.values()))]
        return list(zip(*(each.split(counts) for each in data)))

    def handle(self, data: list[Any], context: Context) -> list[Any]:
        started = time.perf_counter()
        self.context, self._examples_per_request = context, None
        if self._is_describe():
            results = [self.describe_handle()]
        elif self._is_explain():
            results = self.explain_handle(self.preprocess(data), data)
        else:
            results = self.postprocess(self.inference(self.preprocess(data)))
        counts = self._examples_per_request
        if counts and isinstance(results, list) and len(results) == sum(counts):
            each = iter(results)
            results = [next(each) if count == 1 else list(itertools.islice(each, count)) for count in counts]
        context.metrics.add_time("HandlerTime", round((time.perf_counter() - started) * 1000, 2))
        return results

    def explain_handle(self, data_preprocess: Any, raw_data: list[Any]) -> list[Any]:
        row = raw_data[0]
        inputs, target = (payload(row), row.get("target") or 0) if isinstance(row, dict) else (None, 0)
        return self.get_insights(data_preprocess, inputs, target)

    def get_insights(self, tensor_data: Any, inputs: Any, target: Any = 0) -> list[Any]:
        raise NotImplementedError(f"{type(self).__name__} has no get_insights method, so it cannot explain.")

    def describe_handle(self) -> Any:
        return None

    def get_device(self) -> torch.device:
        return self.device

    def _adopt(self, context: Context) -> None:
        """All of `initialize` that does not touch the model."""
        self.context, self.manifest = context, context.manifest
        self.model_yaml_config = getattr(context, "model_yaml_config", None) or {}
        gpu = context.system_properties.get("gpu_id")
        self.device = (
            torch.device("cuda", gpu) if gpu is not None and torch.cuda.is_available() else torch.device("cpu")
        )
        self.map_location = self.device.type
        self.mapping = load_label_mapping(Path(context.system_properties["model_dir"], "index_to_name.json"))

    def _load_serialized(self, path: str) -> Any:
        match Path(path).suffix.lower():
            case ".pt":
                return self._load_torchscript_model(path).eval()
            case ".pt2":
                return torch.export.load(path).module().to(self.device)
            case ".kiln":
                self.device, self.map_location = torch.device("cpu"), "cpu"  # Its code is for the CPU.
                return torch_ext.load(path)
            case ".onnx":
                return setup_ort_session(path, self.map_location)
            case ".so":
                return load_ahead_of_time(path, self.map_location)
        raise ValueError(
            f"{Path(path).name} is no .kiln, .pt, .pt2, .onnx or .so file. A state dict needs --model-file."
        )

    def _load_torchscript_model(self, model_pt_path: str) -> Any:
        try:
            return torch.jit.load(model_pt_path, map_location=self.device)
        except RuntimeError as error:
            error.add_note(f"{Path(model_pt_path).name} was read as TorchScript. A state dict needs --model-file.")
            raise

    def _load_pickled_model(self, model_dir: str, model_file: str, model_pt_path: str | None) -> Any:
        return load_eager(Path(model_dir, model_file), Path(model_pt_path) if model_pt_path else None, self.device)

    def _is_explain(self) -> bool:
        self.explain = self._has_flag("explain")
        return self.explain

    def _is_describe(self) -> bool:
        return self._has_flag("describe")

    def _has_flag(self, name: str) -> bool:
        processors = getattr(self.context, "request_processor", None)
        return bool(processors and processors[0].get_request_properties().get(name) == "True")

    @staticmethod
    def _aligned(rows: list[TensorRow]) -> list[TensorRow]:
        kinds = {tuple((name, getattr(each, "dtype", None)) for name, each in row.inputs.items()) for row in rows}
        if len(kinds) > 1:
            raise ValueError("The requests of this batch have different inputs or datatypes.")  # Each then runs alone.
        return rows
