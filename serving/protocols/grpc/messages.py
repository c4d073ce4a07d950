"""The services' message types. They are built at import, since generated code is bound to a version of protobuf.

Only numbers and types go over the wire, so a message that two services share stands here once.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PARAMETERS = "map:Parameter parameters"
# The fields in the order of their numbers. `*` marks a repeated field, `?` one whose presence counts, `-` a gap.
_FIELDS = {
    "Empty": "",
    "Text": "string text",
    "Flag": "bool value",
    "ModelName": "string name, string version, bool customized",
    # TorchServe's inference service.
    "PredictionsRequest": "string model_name, string model_version, map:bytes input, ?string sequence_id",
    "Status": "int32 code, string message",
    "PredictionResponse": "bytes prediction, ?string sequence_id, Status status",
    # Its management service.
    "ListModelsRequest": "int32 limit, int32 next_page_token",
    "RegisterModelRequest": "int32 batch_size, string handler, int32 initial_workers, int32 max_batch_delay,"
    "string model_name, int32 response_timeout, string runtime, bool synchronous, string url, bool s3_sse_kms,"
    "int32 startup_timeout",
    "ScaleWorkerRequest": "string name, string version, int32 max_worker, int32 min_worker, -, bool synchronous",
    # The Open Inference Protocol.
    "ServerMetadata": "string name, string version, *string extensions",
    "TensorMetadata": "string name, string datatype, *int64 shape",
    "ModelMetadata": "string name, *string versions, string platform, *TensorMetadata inputs, *TensorMetadata outputs",
    "Parameter": "?bool bool_param, ?int64 int64_param, ?string string_param, ?double double_param,"
    "?uint64 uint64_param",
    "Contents": "*bool bools, *int32 ints, *int64 int64s, *uint32 uints, *uint64 uint64s, *float fp32s, *double fp64s,"
    "*bytes strings",
    "Tensor": f"string name, string datatype, *int64 shape, {_PARAMETERS}, Contents contents",
    "RequestedOutput": f"string name, {_PARAMETERS}",
    "InferRequest": f"string model_name, string model_version, string id, {_PARAMETERS}, *Tensor inputs,"
    "*RequestedOutput outputs, *bytes raw_input_contents",
    "InferResponse": f"string model_name, string model_version, string id, {_PARAMETERS}, *Tensor outputs,"
    "*bytes raw_output_contents",
}
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, number: int, kind: str, name: str) -> None:
    is_repeated = kind.startswith(("*", "map:"))
    field = message.field.add(name=name, number=number, label="LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL")
    if kind.startswith("?"):
        field.oneof_index, field.proto3_optional = len(message.oneof_decl), True
        message.oneof_decl.add(name=f"_{name}")
    kind = kind.lstrip("*?")
    if kind.startswith("map:"):
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, 1, "string", "key")
        _add_field(entry, 2, kind.removeprefix("map:"), "value")
        kind = f"{message.name}.{entry.name}"
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".kiln.{kind}"


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="kiln.proto", package="kiln", syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, words in enumerate(map(str.split, fields.split(",")), 1):
            if len(words) == 2:
                _add_field(message, number, *words)
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"kiln.{name}"] for name in _FIELDS}


MESSAGES = _build()
