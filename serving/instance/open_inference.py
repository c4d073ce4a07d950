"""An Open Inference request as a row, and a result as its response. gRPC requests arrive here in HTTP's binary form."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import BadRequest, ServingError
from ..handlers.rows import TensorRow
from ..transport.wire import JSON_LENGTH_HEADER, Recipe, Request
from . import tensors
from .bodies import is_tensor, parse_json


class _Conventional(np.ndarray):
    """Handlers read `row.get("data") or row.get("body")`, which a plain array refuses."""

    is_input = False  # What is computed from one is an ordinary array again.

    def __bool__(self) -> bool:
        return self.is_input or super().__bool__()


def read(request: Request, recipe: Recipe) -> TensorRow | None:
    """None for a body that is not of this protocol, which TorchServe hands to the handler as it is."""
    body = request.parts[0][2]
    stated = request.headers.get(JSON_LENGTH_HEADER)
    if stated is not None and not (stated.isdecimal() and len(stated) < 12 and int(stated) <= len(body)):
        raise BadRequest(f"{JSON_LENGTH_HEADER} must be a length within the body.")
    length = len(body) if stated is None else int(stated)
    try:
        document = parse_json(body[:length])
    except ValueError as error:
        if stated is None and not recipe.inputs and b'"inputs"' not in body[:4096]:
            return None
        raise BadRequest(f"The request is not valid JSON: {error}") from None
    entries = document.get("inputs") if isinstance(document, dict) else None
    if not (entries and _are_objects(entries)):
        if stated is None and not recipe.inputs and entries != []:
            return None
        raise BadRequest("The request must have `inputs`, a list of tensors.")
    wishes = document.get("outputs") or []
    if not _are_objects(wishes) or not all(isinstance(wish.get("name"), str) for wish in wishes):
        raise BadRequest("`outputs` must be a list of objects with a `name`.")
    if not _are_objects([each.get("parameters") or {} for each in (document, *entries, *wishes)]):
        raise BadRequest("`parameters` must be an object.")

    inputs, raw = {}, memoryview(body)[length:]
    for entry in entries:
        if not isinstance(name := entry.get("name"), str) or name in inputs:
            raise BadRequest("Each input needs a `name` of its own.")
        try:
            inputs[name], raw = _read_input(entry, raw)
        except BadRequest as error:
            raise BadRequest(f"The input {name!r} cannot be read: {error}.") from None
    if raw:
        raise BadRequest(f"The body has {len(raw)} bytes more than its inputs take.")
    _check_signature(inputs, recipe.inputs)
    for name in inputs.keys() & {"data", "body"}:
        if inputs[name].dtype == object and inputs[name].size == 1:
            inputs[name] = bytearray(inputs[name].item())
        else:
            inputs[name] = inputs[name].view(_Conventional)
            inputs[name].is_input = True
    return TensorRow(document, inputs)


def _are_objects(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def _parameter(holder: Mapping[str, Any], name: str, default: Any = None) -> Any:
    return (holder.get("parameters") or {}).get(name, default)


def _read_input(entry: dict[str, Any], raw: memoryview) -> tuple[Any, memoryview]:
    datatype, shape, size = entry.get("datatype"), entry.get("shape"), _parameter(entry, "binary_data_size")
    if not isinstance(datatype, str) or datatype not in tensors.DTYPES:
        raise BadRequest(f"its datatype must be one of {', '.join(tensors.DTYPES)}")
    # TorchServe's own examples give -1 for the number of texts.
    least = -1 if size is None else 0
    if not isinstance(shape, list) or len(shape) > 32 or not all(type(n) is int and least <= n < 2**31 for n in shape):
        raise BadRequest("its shape must be a list of sizes")
    if size is None:
        if "data" not in entry:
            raise BadRequest("it has neither `data` nor `binary_data_size`")
        return tensors.from_json(entry["data"], datatype, shape), raw
    if type(size) is not int or not 0 <= size <= len(raw):
        raise BadRequest("its binary_data_size goes past the end of the body")
    array = tensors.from_raw(raw[:size], datatype, shape)
    entry["data"] = array.ravel()
    return array, raw[size:]


def _check_signature(inputs: dict[str, Any], declared: list[dict[str, Any]]) -> None:
    if declared and inputs.keys() != {spec["name"] for spec in declared}:
        raise BadRequest(f"The model takes the inputs {[spec['name'] for spec in declared]}, not {list(inputs)}.")
    for spec in declared:
        array = inputs[spec["name"]]
        datatype, shape = tensors.DATATYPES[array.dtype], list(array.shape)
        fits = len(shape) == len(spec["shape"]) and all(wanted in (-1, n) for wanted, n in zip(spec["shape"], shape))
        if datatype != spec["datatype"] or not fits:
            raise BadRequest(
                f"The input {spec['name']!r} is {spec['datatype']} {spec['shape']}, not {datatype} {shape}."
            )


def write(result: Any, row: TensorRow, request: Request, recipe: Recipe) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    wishes = {wish["name"]: wish for wish in row.document.get("outputs") or []}
    all_binary = _parameter(row.document, "binary_data_output", False)
    response = {"model_name": recipe.name, "model_version": recipe.version, "id": row.document.get("id") or request.id}
    if isinstance(result, dict) and result.get("outputs") and _are_objects(result["outputs"]):  # It made its own.
        if not all_binary and not any(_parameter(wish, "binary_data") for wish in wishes.values()):
            return json.dumps(result, indent=2).encode(), {"content-type": "application/json"}
        response |= result
        outputs = {each["name"]: _stated(each) for each in result["outputs"]}
    else:
        outputs = _named(result, [spec["name"] for spec in recipe.outputs] or list(wishes))
        for spec in recipe.outputs:
            if spec["name"] in outputs and spec["datatype"] != "BYTES":
                outputs[spec["name"]] = _cast(outputs[spec["name"]], spec["name"], spec["datatype"])
    if unknown := wishes.keys() - outputs.keys():
        raise BadRequest(f"The model has no output {min(unknown)!r}. It has {', '.join(outputs)}.")

    entries, raws = [], []
    for name in wishes or outputs:
        array = outputs[name]
        entry = {"name": name, "datatype": tensors.DATATYPES[array.dtype], "shape": array.shape}
        if _parameter(wishes.get(name, {}), "binary_data", all_binary):
            raws.append(tensors.to_raw(array))
            entries.append(entry | {"parameters": {"binary_data_size": len(raws[-1])}})
        else:
            entries.append(entry | {"data": tensors.to_json(array)})
    text = json.dumps(response | {"outputs": entries}).encode()
    if not raws:
        return text, {"content-type": "application/json"}
    return b"".join([text, *raws]), {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}


def _stated(output: dict[str, Any]) -> np.ndarray:
    array = _array(output.get("data"))
    if (datatype := output.get("datatype", "")) in tensors.DTYPES:
        array = _cast(array, output["name"], datatype)
    return array.reshape(output.get("shape", -1))


def _cast(array: np.ndarray, name: str, datatype: str) -> np.ndarray:
    try:
        return tensors.cast(array, tensors.DTYPES[datatype])
    except OverflowError:
        raise ServingError(f"The output {name!r} has a value that its datatype, {datatype}, cannot hold.") from None


def _named(result: Any, names: list[str]) -> dict[str, np.ndarray]:
    def is_array(value: Any) -> bool:
        return is_tensor(value) or isinstance(value, np.ndarray)

    if isinstance(result, Mapping) and result:
        is_asked_for = bool(names) and result.keys() >= set(names)
        if is_asked_for or any(map(is_array, result.values())) or all(isinstance(x, list) for x in result.values()):
            return {str(name): _array(value) for name, value in result.items()}
    if isinstance(result, tuple) and result and all(map(is_array, result)):
        numbered = [f"output{index}" for index in range(len(result))]
        is_named = len(names) == len(result) and not set(names) <= set(numbered)
        return dict(zip(names if is_named else numbered, map(_array, result)))
    return {names[0] if len(names) == 1 else "output": _array(result)}


def _array(value: Any) -> np.ndarray:
    """What is no array of numbers becomes BYTES: text and bytes as they are, and anything else as JSON."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if isinstance(value, str | bytes | bytearray):
        value = [value]
    try:
        has_text = isinstance(value, list) and any(isinstance(each, str | bytes | bytearray) for each in value)
        array = np.asarray(None if has_text else value)
    except ValueError:  # It is ragged.
        array = np.asarray(None)
    if array.dtype == np.float64 and isinstance(value, list) and (np.abs(array) >= 2.0**63).any():
        exact = np.array(value, object)  # NumPy turns integers into floats if only some of them need UINT64.
        if all(type(each) is int for each in exact.flat):
            array = exact.astype(np.uint64) if exact.min() >= 0 else exact
    if array.dtype.kind in "biuf":
        return array.astype(array.dtype.newbyteorder("<"), copy=False)
    items, shape = (array.flat, array.shape) if array.ndim else (value if isinstance(value, list) else [value], (-1,))
    return np.array([_bytes(item) for item in items], object).reshape(shape)


def _bytes(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    return (item if isinstance(item, str) else json.dumps(item)).encode()
