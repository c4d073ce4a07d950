"""The handler that most others extend."""

import itertools
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from torchkiln import torch_ext

from . import stacking
from .context import Context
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
    _stacked_examples = 0  # In the current batch, if the default `preprocess` made it.
    _uses_built_in_preprocess = False  # Known once it has run, since an override may call it.
    _is_wrapped = False  # In a user's own entry point, which may edit the rows.
    _is_output_batch_first = True  # Until an output has shown otherwise.
    _decoded_payloads: dict[int, tuple[Any, torch.Tensor]] | None = None  # By id, from `batch_keys` for `preprocess`.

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
        is_compilable = self.model is not None and not isinstance(self.model, torch_ext.Program)
        if is_compilable and (arguments := pt2_compile_arguments(self.model_yaml_config)) is not None:
            self.model = torch.compile(self.model, **arguments)
        self.initialized = True

    def batch_keys(self, data: list[Any]) -> list[Hashable]:
        """Rows share a call of `handle` only if their keys are equal. One whose key is None runs alone."""
        if not self._uses_built_in_preprocess:
            return [True] * len(data)
        self._decoded_payloads = {}
        keys: list[Hashable] = []
        for row in data:
            try:
                keys.append(self._key_of_row(row) if self._is_output_batch_first else None)
            except Exception:  # `preprocess` meets it again, and then it fails only this request.
                keys.append(None)
        return keys

    @timed
    def preprocess(self, data: list[Any]) -> Any:
        self._uses_built_in_preprocess, self._examples_per_request = True, None
        if not isinstance(data[0], TensorRow):
            self._stacked_examples = len(data)
            return self._stack_payloads([payload(row) for row in data])
        requests = [stacking.input_tensors(row) for row in data]
        self._examples_per_request = [len(torch.atleast_1d(next(iter(inputs.values())))) for inputs in requests]
        batch = stacking.join(requests)
        return next(iter(batch.values())) if len(batch) == 1 else batch

    @timed
    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode():
            if type(data) is not torch.Tensor and isinstance(data, Mapping):
                return self.model(*args, **{name: each.to(self.device) for name, each in data.items()}, **kwargs)
            return self.model(data.to(self.device), *args, **kwargs)

    @timed
    def postprocess(self, data: Any) -> list[Any]:
        counts, stacked = self._examples_per_request, self._stacked_examples
        self._examples_per_request, self._stacked_examples = None, 0
        if counts is None:
            if stacked == 1 and isinstance(data, torch.Tensor) and data.shape[:1] != (1,):
                self._is_output_batch_first = False  # As after `squeeze()`. All of it is this request's.
                return [data.tolist()]
            return data.tolist()
        if stacking.is_batch_first(data, sum(counts)):
            return [data] if len(counts) == 1 else stacking.split(data, counts)
        self._is_output_batch_first = False
        if len(counts) > 1:
            raise ValueError("The model's output does not have the batch as its first dimension.")
        return [data]

    def handle(self, data: list[Any], context: Context) -> list[Any]:
        started = time.perf_counter()
        self.context, self._examples_per_request, self._stacked_examples = context, None, 0
        if self._is_describe():
            results = [self.describe_handle()]
        elif self._is_explain():
            results = self.explain_handle(self.preprocess(data), data)
        else:
            may_stop = isinstance(context, Context)  # A handler's own tests may pass a stand-in.
            batch = self.preprocess(data)
            if may_stop:
                context.stop_if_abandoned()
            output = self.inference(batch)
            if may_stop:
                context.stop_if_abandoned()
            results = self.postprocess(output)
        counts = self._examples_per_request
        if counts and isinstance(results, list) and len(results) == sum(counts):
            each = iter(results)
            results = [next(each) if count == 1 else list(itertools.islice(each, count)) for count in counts]
        context.metrics.add_time("HandlerTime", (time.perf_counter() - started) * 1e5 // 1 / 100)  # `round` is slow.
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

    def _key_of_row(self, row: Any) -> Hashable:
        if not isinstance(row, TensorRow):
            return self._key_of_payloads([payload(row)])
        inputs = stacking.input_tensors(row)
        key = stacking.joining_key(inputs)
        return key if key and self._may_share_examples(len(next(iter(inputs.values())))) else None

    def _may_share_examples(self, count: int) -> bool:
        """Only the default `handle` and `postprocess` gather several examples' results for their request."""
        return count == 1 or not self._overrides_step("handle") or type(self).postprocess is BaseHandler.postprocess

    def _key_of_payloads(self, payloads: list[Any]) -> Hashable:
        tensors = [self._payload_as_tensor(each) for each in payloads]
        may_be_edited = self._is_wrapped or self._overrides_step("handle") or self._overrides_step("preprocess")
        for given, tensor in zip(payloads, tensors):
            if self._decoded_payloads is not None and not (may_be_edited and isinstance(given, list)):
                self._decoded_payloads[id(given)] = given, tensor  # With the payload, or its id could be reused.
        return stacking.stacking_key(tensors)

    def _stack_payloads(self, payloads: list[Any]) -> torch.Tensor:
        known = self._decoded_payloads or {}
        tensors = [known.pop(id(each))[1] if id(each) in known else self._payload_as_tensor(each) for each in payloads]
        is_one_request = self.context is None or len(getattr(self.context, "request_ids", None) or ()) == 1
        return stacking.stack(tensors, is_one_request).to(self.device)

    def _payload_as_tensor(self, given: Any) -> torch.Tensor:
        return stacking.json_tensor(given)

    def _overrides_step(self, name: str) -> bool:
        return not getattr(self, name).__module__.startswith("torchkiln.")
