"""The same archives and requests for TorchServe 0.12 and for us. docs/from-torchserve.md lists what differs."""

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

JSON, TEXT = {"Content-Type": "application/json"}, {"Content-Type": "text/plain"}
# Of the moment or of the process, or for features that we do not have.
IGNORED = {"startTime", "memoryUsage", "pid", "id", "cpus", "threads", "numaNode", "error", "expiration time", "key"}
IGNORED |= {"parallelType", "parallelLevel", "continuousBatching", "useVenv", "stateful", "maxNumSequence"}
IGNORED |= {"sequenceMaxIdleMSec", "sequenceTimeoutMSec", "maxSequenceJobQueueSize"}


def picture():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def with_envelope(folder, name):
    path = folder / "store" / archive(folder, name, HANDLERS / "doubler.py")
    with zipfile.ZipFile(path) as source:
        members = {member: source.read(member) for member in source.namelist()}
    manifest = json.loads(members["MAR-INF/MANIFEST.json"])
    manifest["model"]["envelope"] = name
    with zipfile.ZipFile(path, "w") as target:
        for member, content in (members | {"MAR-INF/MANIFEST.json": json.dumps(manifest)}).items():
            target.writestr(member, content)


def fill_store(folder):
    """Some archives come from each archiver."""
    archive(folder, "probe", greeting="hello", jobQueueSize=7)
    archive(folder, "probe", version="2.0", file="probe2.mar", minWorkers=0)
    archive(folder, "idle", minWorkers=0)
    for name in "body", "json", "kserve", "kservev2":
        with_envelope(folder, name)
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
    yield manage("POST", "/models", json={"url": "idle.mar", "batchSize": 3})
    yield manage("POST", "/models?url=probe2.mar&max_batch_delay=5&response_timeout=9")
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
    yield from (order(**{"raise": cause}) for cause in ("oops", "memory", "CUDA error"))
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
    yield from briefly("body.mar", send("/predictions/body", json=[1, 2]))
    yield from briefly("json.mar", send("/predictions/json", json={"instances": [[1], [2, 3]]}))
    yield from briefly("kserve.mar", send("/v1/models/kserve:predict", json={"instances": [[1], [2, 3]]}))
    tensor = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1.5, 2]}
    yield from briefly("kservev2.mar", send("/v2/models/kservev2/infer", json={"id": "7", "inputs": [tensor]}))


def calls():
    """Service, method and request."""
    order = {"model_name": "probe", "input": {"data": "aGk=", "more": ""}}
    yield "inference", "Ping", {}
    yield from (
        ("inference", "Predictions", order | change) for change in ({}, {"model_name": "none"}, {"model_name": ""})
    )
    yield "inference", "StreamPredictions", order
    yield "management", "ListModels", {"limit": 5}
    yield from (("management", "DescribeModel", {"model_name": name}) for name in ("probe", "none"))
    yield (
        "management",
        "RegisterModel",
        {"url": "probe.mar", "model_name": "other", "initial_workers": 1, "synchronous": True},
    )
    yield "management", "RegisterModel", {}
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
        is_prediction and response.headers.get("content-type"),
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
            return error.code(), error.details().splitlines()[0]
        return [comparable(value) for reply in replies for _, value in reply.ListFields()]


def test_torchserve_and_we_answer_alike(tmp_path):
    if not shutil.which("java"):
        (pytest.fail if os.environ.get("KILN_TEST_NEEDS_JAVA") else pytest.skip)("Java is not on PATH.")
    fill_store(tmp_path)
    services = torchserves_services(tmp_path / "protos")
    (theirs := tmp_path / "theirs").mkdir()
    (ours := tmp_path / "ours").mkdir()
    flags = "--model-store", tmp_path / "store", "--enable-model-api"
    with (
        servers.torchserve(theirs, {"allowed_urls": "none"}, *flags) as peer,
        contextlib.closing(Client(peer)) as peers_client,
        serving(ours, *flags, "--ncs") as own_client,
    ):
        sides = (peers_client, theirs), (own_client, ours)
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
        f"{str(sent)[:200]}\n  theirs: {str(a)[:900]}\n  ours:   {str(b)[:900]}" for sent, a, b in outcomes if a != b
    ]
    assert not differences, "\n".join(differences)
    assert len(outcomes) > 120
