"""The Open Inference Protocol, with NVIDIA's client."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.serving.harness import HANDLERS, archive, serving_store
from torchkiln.serving.frontend.grpc.descriptors import MESSAGES

WAYS = "json", "binary", "grpc"
SIGNATURE = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
    "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 2]}],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open-inference")
    model = torch.nn.Linear(3, 2).requires_grad_(False)
    torch.jit.script(model).save(folder / "model.pt")
    archive(
        folder, "linear", "base_handler", files={"serializedFile": folder / "model.pt"}, batchSize=8, kiln=SIGNATURE
    )
    archive(folder, "mirror", HANDLERS / "mirror.py")
    archive(folder, "conventional", HANDLERS / "conventional.py")
    archive(folder, "probe")
    with serving_store(folder, "--models", "all") as client:
        client.model = model
        yield client


@contextlib.contextmanager
def connect(server, way):
    module = tritonclient.grpc if way == "grpc" else tritonclient.http
    address = server.server.addresses["gRPC inference" if way == "grpc" else "inference"].removeprefix("http://")
    with module.InferenceServerClient(address) as client:
        yield module, client


def infer(server, way, model, arrays, wanted, **options):
    with connect(server, way) as (module, client):
        form = {} if way == "grpc" else {"binary_data": way == "binary"}
        inputs = [module.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
        for tensor, array in zip(inputs, arrays.values()):
            tensor.set_data_from_numpy(array, **form)
        outputs = [module.InferRequestedOutput(name, **form) for name in wanted]
        result = client.infer(model, inputs, outputs=outputs, **options)
        return [result.as_numpy(name) for name in wanted]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_every_datatype_makes_the_round_trip(server, way):
    integers = [np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    arrays = {str(each.dtype): np.array([[each.min, 1, each.max]], each.dtype) for each in integers}
    arrays |= {name: np.array([[0.1], [-3e4]], name) for name in ("float16", "float32", "float64")}
    arrays |= {"bool": np.array([True, False]), "empty": np.zeros((0, 2), np.float32), "data": np.arange(100_000.0)}
    for given, got in zip(arrays.values(), infer(server, way, "mirror", arrays, list(arrays))):
        np.testing.assert_array_equal(got, given, strict=given.size > 0)  # The HTTP client forgets an empty one's type.
    texts = [["é", ""]] if way == "json" else [[b"\xff\x00", b""]]
    sent = np.array([["é".encode(), b""]] if way == "json" else texts, object)
    assert infer(server, way, "mirror", {"text": sent}, ["text"])[0].tolist() == texts


@pytest.mark.parametrize("way", WAYS)
def test_the_base_handler_batches_requests_of_different_sizes(server, way):
    batches = [torch.randn(size, 3) for size in [1, 5, 2, 3] * 6]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda x: infer(server, way, "linear", {"x": x.numpy()}, ["y"], model_version="1.0"), batches
        )
        for x, (y,) in zip(batches, results):
            torch.testing.assert_close(torch.tensor(y), server.model(x))


@pytest.mark.parametrize("way", ["binary", "grpc"])
def test_health_metadata_and_refusals(server, way):
    with connect(server, way) as (_, client):
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("linear", "1.0")
        assert not client.is_model_ready("none")
        as_json = {"as_json": True} if way == "grpc" else {}
        assert client.get_server_metadata(**as_json)["extensions"] == ["binary_tensor_data"]
        (declared,) = client.get_model_metadata("linear", **as_json)["inputs"]
        assert (declared["name"], list(map(int, declared["shape"]))) == ("x", [-1, 3])
    x = np.zeros((1, 3), np.float32)
    for model, arrays, wanted, cause in [
        ("none", {"x": x}, "y", "Model not found"),
        ("linear", {"z": x}, "y", "takes the inputs"),
        ("linear", {"x": x.T}, "y", r"is FP32 \[-1, 3\], not FP32 \[3, 1\]"),
        ("linear", {"x": x}, "z", "no output 'z'"),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            infer(server, way, model, arrays, [wanted])


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests(server, algorithm):
    def send(size):
        return infer(server, "binary", "mirror", {"x": np.ones(size)}, ["x"], request_compression_algorithm=algorithm)

    assert send(1000)[0].sum() == 1000
    with pytest.raises(InferenceServerException, match="max_request_size"):
        send(1_000_000)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"shape": [3]}, "does not fit"),
        ({"shape": "2"}, "list of sizes"),
        ({"datatype": "FLOAT"}, "one of BOOL"),
        ({"data": [1, 300]}, "INT8 values"),
        ({"data": [1, 1.5]}, "INT8 values"),
        ({"data": ["1", "2"]}, "INT8 values"),
        ({"data": [[1], 2]}, "INT8 values"),
        ({"data": [1, None], "datatype": "FP32"}, "FP32 values"),
        ({"data": [1, -1], "datatype": "UINT64"}, "UINT64 values"),
        ({"data": [1, 2**63], "datatype": "INT64"}, "INT64 values"),
        ({"data": [2**63, 2**63], "datatype": "INT64"}, "INT64 values"),
        ({"data": [1, -(2**63) - 1], "datatype": "INT64"}, "INT64 values"),
        ({"data": [1, 2.0**63], "datatype": "INT64"}, "INT64 values"),
        ({"data": [1, 2**64], "datatype": "UINT64"}, "UINT64 values"),
        ({"data": [2**64 - 1, 2**64 - 1], "datatype": "INT32"}, "INT32 values"),
        ({"data": [1, 70_000], "datatype": "FP16"}, "FP16 values"),
        ({"data": [1, 1e39], "datatype": "FP32"}, "FP32 values"),
        ({"data": [1, 10**39], "datatype": "FP32"}, "FP32 values"),
        ({"data": [1, 2], "datatype": "BOOL"}, "BOOL values"),
        ({"data": json.loads("[" * 40 + "null" + "]" * 40)}, "INT8 values"),
        ({"parameters": {"binary_data_size": 2}}, "past the end"),
        ({"parameters": 3}, "object"),
        ({"name": None}, "name"),
    ],
)
def test_bad_tensors_name_the_cause(server, change, cause):
    tensor = {"name": "x", "shape": [2], "datatype": "INT8", "data": [1, 2]} | change
    response = server.inference.post("/v2/models/mirror/infer", json={"inputs": [tensor]})
    assert response.status_code == 400 and cause in response.json()["error"]


@pytest.mark.parametrize(
    "result, outputs",
    [
        ([[1, 2]], [("output", "INT64", [1, 2], [1, 2])]),
        ([2**63 + 1, 1], [("output", "UINT64", [2], [2**63 + 1, 1])]),
        ("cat", [("output", "BYTES", [1], ["cat"])]),
        ({"cat": 0.5}, [("output", "BYTES", [1], ['{"cat": 0.5}'])]),
        ({"a": [0.5], "b": ["x"]}, [("a", "FP64", [1], [0.5]), ("b", "BYTES", [1], ["x"])]),
    ],
)
def test_plain_results_become_tensors(server, result, outputs):
    request = {"id": "7", "inputs": [{"name": "x", "shape": [], "datatype": "BOOL", "data": [True]}], "return": result}
    answer = server.inference.post("/v2/models/probe/infer", json=request).json()
    assert (answer["id"], [tuple(each.values()) for each in answer["outputs"]]) == ("7", outputs)


def test_large_integers_are_not_rounded_beside_a_float(server):
    tensor = {"name": "x", "shape": [2], "datatype": "INT64", "data": [2**53 + 1, 1.0]}
    answer = server.inference.post("/v2/models/mirror/infer", json={"inputs": [tensor]}).json()
    assert answer["outputs"][0]["data"] == [2**53 + 1, 1]


@pytest.mark.parametrize(("value", "status"), [(127, 200), (128, 500), (-129, 500), (1e30, 500)])
def test_an_output_that_its_datatype_cannot_hold_is_an_error(server, value, status):
    tensor = {"name": "y", "shape": [1], "datatype": "INT8", "data": [value]}
    request = {"inputs": [tensor | {"data": [0]}], "parameters": {"binary_data_output": True}}
    response = server.inference.post("/v2/models/probe/infer", json=request | {"return": {"outputs": [tensor]}})
    assert response.status_code == status and (b"cannot hold" in response.content or response.content[-1] == value)


def test_an_input_named_data_is_found_as_handlers_look_for_it_even_if_it_is_zero(server):
    for given in [0.0], [0.0, 1.0]:
        (got,) = infer(server, "json", "conventional", {"data": np.array(given)}, ["output"])
        assert got.tolist() == [*given, 0]


def test_grpc_takes_typed_contents_and_streams_both_ways(server):
    with grpc.insecure_channel(server.server.addresses["gRPC inference"], [("grpc.enable_http_proxy", 0)]) as channel:
        inputs = [
            {"name": "a", "datatype": "INT16", "shape": [2], "contents": {"int_contents": [1, -1]}},
            {"name": "b", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"\xff"]}},
        ]
        request = service_pb2.ModelInferRequest(model_name="mirror", inputs=inputs)
        answer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        assert list(answer.raw_output_contents) == [b"\1\0\xff\xff", b"\1\0\0\0\xff"]

        request, response = MESSAGES["PredictionsRequest"], MESSAGES["PredictionResponse"]
        method = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/StreamPredictions2"
        call = channel.stream_stream(method, request.SerializeToString, response.FromString)
        sent = (request(model_name=name, input={"echo": b"hi"}, sequence_id="s") for name in ("none", "probe"))
        assert [(each.status.code, each.prediction, each.sequence_id) for each in call(sent)] == [
            (13, b"", "s"),
            (0, b"hi", "s"),
        ]
