"""The same archives and requests for TorchServe 0.12 and for us. docs/serving/from-torchserve.md lists what differs."""

import base64
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from model_archiver import ModelArchiverConfig
from model_archiver.model_packaging import generate_model_archive
from PIL import Image

from benchmarks.serving import servers
from tests.serving.handlers.tiny_models import Classifier, Detector, Segmenter
from tests.serving.harness import HANDLERS, Client, archive, key, serving

pytestmark = [pytest.mark.slow, pytest.mark.long]

JSON, TEXT = {"Content-Type": "application/json"}, {"Content-Type": "text/plain"}
TENSOR = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1.5, 2]}
# Of the moment or of the process, for features that we do not have, or with other defaults.
IGNORED = {
    "startTime",
    "memoryUsage",
    "pid",
    "id",
    "cpus",
    "threads",
    "numaNode",
    "server",
    "error",
    "expiration time",
    "key",
}
IGNORED |= {"parallelType", "parallelLevel", "useVenv", "maxNumSequence"}
IGNORED |= {"sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxSequenceJobQueueSize"}


def picture():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def fill_store(folder):
    """Some archives come from each archiver."""
    archive(folder, "probe", greeting="hello", jobQueueSize=7, maxWorkers=1)
    archive(folder, "probe", version="2.0", file="probe2.mar", minWorkers=0)
    archive(folder, "idle", minWorkers=0)
    (folder / "index_to_name.json").write_text(json.dumps({str(n): [f"n{n}", f"class {n}"] for n in range(6)}))
    torch.manual_seed(0)
    for name, model, handler, form in [
        ("classifier", Classifier(), "image_classifier", "default"),
        ("segmenter", Segmenter(), "image_segmenter", "tgz"),
        ("detector", Detector(), "object_detector", "no-archive"),
        ("steps", torch.nn.Linear(3, 2), str(HANDLERS / "steps.py"), "zip-store"),
    ]:
        torch.jit.script(model).save(folder / "model.pt")
        files = {"serialized_file": str(folder / "model.pt"), "extra_files": str(folder / "index_to_name.json")}
        # It stages its files in the temporary folder, under the model's name.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tempfile.tempdir", str(folder / "packed"))
            generate_model_archive(
                ModelArchiverConfig(
                    name, handler, "1.0", export_path=str(folder / "store"), archive_format=form, **files
                )
            )


def requests():
    """Address, method, path and the rest of the request."""

    def order(model="probe", **what):
        return "inference", "POST", f"/predictions/{model}", {"json": what}

    def send(path="/predictions/probe", method="POST", **request):
        return "inference", method, path, request

    def manage(method, path, **request):
        return "management", method, path, request

    yield send("/ping", "GET")
    yield manage("GET", "/models")
    yield send()
    yield manage("POST", "/models?url=probe.mar")
    yield from (manage("POST", f"/models?{query}") for query in ("", "url=probe.mar", "url=none.mar", "url=../x.mar"))
    yield manage("POST", "/models?url=http://127.0.0.1:9/x.mar")
    yield manage("POST", "/models", json={"url": "idle.mar", "batch_size": 3, "max_batch_delay": 4})
    yield manage("POST", "/models?url=probe2.mar&max_batch_delay=5&batch_size=2")
    for path in "", "?limit=1", "?limit=1&next_page_token=1", "/probe", "/probe/2.0", "/idle", "/none", "/probe/9":
        yield manage("GET", f"/models{path}")
    yield from (manage("GET", path) for path in ("/models/probe/all", "/nothing", "/ping", "/v1/models/probe"))

    for body in b'{"a": [1, 2.5, null, "\xc3\xa9", 1e400, 12345678901234567890123]}', b"{oops", b"", b"[NaN]":
        yield send(content=body, headers=JSON)
    yield send(content=b"{}", headers={"Content-Type": "application/json; charset=utf-8"})
    yield from (send(content=body, headers=TEXT) for body in ("héllo".encode(), b"\xff"))
    yield from (send(method=method, content=b"\x00\xff") for method in ("POST", "PUT"))
    yield send(method="GET")
    yield send("/predictions/probe?dropped=1", data={"a": "1 2", "b": "é"})
    yield send(
        data={"field": "x"},
        files={"j": ("j", b"[1]", "application/json"), "t": ("t", b"hi", "text/plain"), "b": ("b", b"\xff")},
    )
    yield send(content=b"x" * 100_000)
    for path in "/invocations?model_name=probe&k=v", "/invocations", "/models/probe/invoke?k=v", "/probe/predict":
        yield send(path, content=b"x")
    yield from (send(path, json={"a": 1}) for path in ("/v1/models/probe:predict", "/v2/models/probe/infer"))
    yield from (order(model) for model in ("probe/1.0", "probe/2.0", "probe/9", "idle", "none"))
    yield from (send(path) for path in ("/predictions", "/nothing", "/models"))

    for result in "é", 1e-7, None, [], {}, [1, "a", None, 2.5], [[1], [2]], {"é": {"b": [True]}}:
        yield order(**{"return": result})
    yield from (order(**{"raise": cause}) for cause in ("oops", "memory", "CUDA out of memory."))
    yield from (order(refuse=code) for code in (400, 413, 422, 500))
    yield from (order(**{flag: 1}) for flag in ("not_a_list", "too_many", "unsendable", "context"))
    yield order(bytes=512, status=201, headers={"content-type": "image/png", "X-Own": "1"})
    yield order(status=404, **{"return": "missing"})
    yield order(stream=["a", {"b": 1}], **{"return": "c"})
    yield from (
        send(json={"header": name}, headers={"X-Trace": "7"}) for name in ("X-Trace", "none", "explain", "body")
    )
    yield send("/explanations/probe", json={"header": "explain"})

    yield manage("PUT", "/models/probe/2.0?min_worker=1&synchronous=true")
    yield manage("PUT", "/models/probe?min_worker=1")
    yield from (manage("PUT", path) for path in ("/models/probe?min_worker=2&max_worker=1", "/models/none"))
    yield from (manage("PUT", f"/models/{model}/set-default") for model in ("probe/9", "none/1.0", "probe/2.0"))
    yield order(context=1)
    yield from (
        manage("DELETE", f"/models/{model}") for model in ("probe", "probe/2.0", "probe/9", "none", "probe/1.0", "idle")
    )

    def briefly(url, *requests):
        yield manage("POST", f"/models?url={url}&initial_workers=1")
        yield from requests
        yield manage("DELETE", f"/models/{url.partition('.')[0]}")

    image = picture()
    forms = {"content": image}, {"files": {"data": image}}, {"content": base64.b64encode(image), "headers": TEXT}
    yield from briefly("classifier.mar", *(send("/predictions/classifier", **form) for form in forms))
    yield from briefly("segmenter.tar.gz", send("/predictions/segmenter", content=image))
    yield from briefly("detector", send("/predictions/detector", content=image))
    steps = (send(f"/{verb}/steps", json=[1.0, 2.0, 3.0]) for verb in ("predictions", "explanations"))
    yield from briefly("steps.mar", *steps, manage("GET", "/models/steps?customized=true"))


def calls():
    """Service, method and request."""

    def order(model="probe", **what):
        return {
            "model_name": model,
            "input": {"order": base64.b64encode(json.dumps(what).encode()).decode(), "more": ""},
        }

    yield "inference", "Ping", {}
    for request in order(), order("none"), order(""), order() | {"model_version": "9"}, order(**{"raise": "memory"}):
        yield "inference", "Predictions", request
    yield from (("inference", "Predictions", order(refuse=code)) for code in (400, 404, 409, 413, 422, 500, 503))
    yield "inference", "StreamPredictions", order(stream=["a", "b"])
    yield "management", "ListModels", {"limit": 5}
    yield from (("management", "DescribeModel", {"model_name": name}) for name in ("probe", "none"))
    yield (
        "management",
        "RegisterModel",
        {"url": "probe.mar", "model_name": "other", "initial_workers": 1, "synchronous": True},
    )
    yield from (("management", "RegisterModel", {"url": url}) for url in ("", "none.mar"))
    yield "management", "RegisterModel", {"url": "idle.mar"}
    yield "inference", "Predictions", order("idle")
    for method in "ScaleWorker", "SetDefault":
        yield "management", method, {"model_name": "none", "model_version": "1.0"}
    yield "management", "ScaleWorker", {"model_name": "other", "min_worker": 1, "max_worker": 1, "synchronous": True}
    yield "management", "SetDefault", {"model_name": "other", "model_version": "1.0"}
    yield from [("management", "UnregisterModel", {"model_name": "other"})] * 2


def torchserves_services(folder):
    """From the .proto files that it ships."""
    with zipfile.ZipFile(Path(metadata.distribution("torchserve").locate_file("ts/frontend/model-server.jar"))) as jar:
        jar.extractall(folder, [name for name in jar.namelist() if name.endswith(".proto")])
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-oset"]
    subprocess.run([*protoc, "inference.proto", "management.proto"], cwd=folder, check=True, capture_output=True)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((folder / "set").read_bytes()).file:
        pool.Add(file)
    return {
        api: next(iter(pool.FindFileByName(f"{api}.proto").services_by_name.values()))
        for api in ("inference", "management")
    }


def comparable(text):
    try:
        return json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if k not in IGNORED})
    except ValueError:
        return text


def over_http(client, folder, api, method, path, request):
    headers = key(folder, api) | request.get("headers", {})
    response = getattr(client, api).request(method, path, **request | {"headers": headers})
    is_prediction = api == "inference" and response.is_success and path != "/ping" and "/v2/" not in path
    body = response.content if is_prediction else comparable(response.content)
    return (
        response.status_code,
        body,
        response.headers.get("x-own"),
        is_prediction
        and response.headers.get("content-type", "").removeprefix("application/json"),  # Only we label it.
    )


def over_grpc(client, folder, service, api, name, fields):
    method = service.methods_by_name[name]
    request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    with grpc.insecure_channel(client.server.addresses[f"gRPC {api}"], [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream(f"/{service.full_name}/{name}", request.SerializeToString, response.FromString)
        metadata = [("authorization", key(folder, api)["Authorization"])]
        try:
            replies = list(call(json_format.ParseDict(fields, request()), timeout=120, metadata=metadata))
        except grpc.RpcError as error:
            return error.code(), error.details().partition("\n")[0]
        return [comparable(value) for reply in replies for _, value in reply.ListFields()]


@contextlib.contextmanager
def both(folder, *flags, **settings):
    """Each side's client, and the folder of its keys."""
    (theirs := folder / "theirs").mkdir()
    (ours := folder / "ours").mkdir()
    flags = "--model-store", folder / "store", *flags
    with (
        servers.torchserve(theirs, {"allowed_urls": "none", **settings}, *flags) as peer,
        contextlib.closing(Client(peer)) as peers_client,
        serving(ours, *flags, "--ncs", *(f"--set={name}={value}" for name, value in settings.items())) as own_client,
    ):
        yield (peers_client, theirs), (own_client, ours)


@pytest.fixture(autouse=True)
def _java(monkeypatch):
    if not shutil.which("java"):
        (pytest.fail if os.environ.get("KILN_TEST_NEEDS_JAVA") else pytest.skip)("Java is not on PATH.")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The last bit of a softmax depends on it.


@pytest.mark.parametrize(
    "envelope, path, body",
    [
        ("body", "/predictions/doubler", [1, 2]),
        ("json", "/predictions/doubler", {"instances": [[1], [2, 3]]}),
        ("kserve", "/v1/models/doubler:predict", {"instances": [[1], [2, 3]]}),
        ("kservev2", "/v2/models/doubler/infer", {"id": "7", "inputs": [TENSOR]}),
    ],
)
def test_envelopes_answer_alike(tmp_path, envelope, path, body):
    url = archive(tmp_path, "doubler", HANDLERS / "doubler.py", maxWorkers=1)
    with both(tmp_path, "--models", url, service_envelope=envelope) as sides:
        theirs, ours = (
            client.inference.post(path, json=body, headers=key(folder, "inference")) for client, folder in sides
        )
    assert theirs.status_code == ours.status_code == 200 and theirs.content == ours.content


def test_torchserve_and_we_answer_alike(tmp_path):
    fill_store(tmp_path)
    services = torchserves_services(tmp_path / "protos")
    with both(tmp_path, "--enable-model-api") as sides:
        outcomes = [(request[1:], *(over_http(*side, *request) for side in sides)) for request in requests()]
        outcomes += [(call, *(over_grpc(*side, services[call[0]], *call) for side in sides)) for call in calls()]
        for api, path, role in (
            ("inference", "/ping", "management"),
            ("management", "/models", "inference"),
            ("management", "/token?type=inference", "management"),
        ):
            answers = [getattr(client, api).get(path, headers=key(folder, role)) for client, folder in sides]
            outcomes.append((path, *((each.status_code, comparable(each.content)) for each in answers)))
    differences = [
        f"{str(sent)[:200]}\n  theirs: {str(a)[:600]}\n  ours:   {str(b)[:600]}" for sent, a, b in outcomes if a != b
    ]
    assert not differences, "\n".join(differences)
    assert len(outcomes) > 120
