"""Where we go beyond TorchServe: limits, malformed requests and the API's description."""

import contextlib
import datetime
import errno
import gzip
import json
import random
import re
import socket

import pytest
import torch

from torchkiln.serving.instance.bodies import encode
from torchkiln.serving.instance.replies import of_failure

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
JSON = {"Content-Type": "application/json"}


def raw(client, request):
    with socket.create_connection(("127.0.0.1", client.inference.base_url.port), 30) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(request)
        return connection.recv(1000)


def test_what_is_past_a_limit_or_malformed_is_refused_with_the_cause(client, deploy):
    deploy()
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    for request, status, cause in [
        ({"content": bytes(7_000_000)}, 413, "max_request_size"),
        ({"content": iter([bytes(1_000_000)] * 7)}, 413, "max_request_size"),
        ({"content": b"[" * 100_000, "headers": JSON}, 400, "nested"),
        ({"content": b"a=1&" * 2000, "headers": FORM}, 400, "1000 fields"),
        ({"content": b"--b\r\n\r\nhalf", "headers": multipart}, 400, "closing boundary"),
        ({"content": b"--b\r\n?? junk\r\n", "headers": multipart}, 400, "malformed"),
        ({"content": b"a=1&b=2&a=3", "headers": FORM}, 400, "'a' came 2 times"),
        ({"files": [("data", b"1"), ("data", b"2")]}, 400, "'data' came 2 times"),
        ({"json": {"bytes": 7_000_000}}, 507, "max_response_size"),
        ({"json": {"headers": {"a": "b\r\nc: d"}}}, 500, "header 'a'"),
        ({"json": {"status": 99}}, 500, "status 99"),
    ]:
        response = client.inference.post("/predictions/probe", **request)
        assert response.status_code == status and cause in response.json()["message"], response.text
    for content, status in (gzip.compress(b"[1]")[:-4], 400), (b"junk", 400), (gzip.compress(bytes(7_000_000)), 413):
        zipped = client.inference.post("/v2/models/probe/infer", content=content, headers={"Content-Encoding": "gzip"})
        assert zipped.status_code == status
    assert "'a' came" in client.inference.post("/models/probe/invoke?a=1", data={"a": 2}).json()["message"]
    assert b" 413 " in raw(client, b"POST /predictions/probe HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n")
    assert b" 400 " in raw(client, b"GET /ping HTTP/1.1\r\nLong: " + b"a" * 70_000)
    for query in "min_worker=-1", "min_worker=x", "min_worker=100000":
        assert "min_worker" in client.management.put(f"/models/probe?{query}").json()["message"]
    assert client.register("a" * 5000).json()["type"] == "ModelNotFoundException"
    assert client.ask().status_code == 200


def test_connections_as_clients_use_them(client, deploy):
    def post(body=b"{}", more=b""):
        head = b"POST /predictions/probe HTTP/1.1\r\nContent-Type: application/json\r\n" + more
        return head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)

    def answers(*pieces):
        with socket.create_connection(("127.0.0.1", client.inference.base_url.port), 30) as connection:
            received = b""
            with contextlib.suppress(ConnectionError):
                for piece in pieces:
                    connection.sendall(piece)
                    client.waiting()  # By now the server has read it.
            with contextlib.suppress(ConnectionError):
                while more := connection.recv(1 << 16):
                    received += more
        return received

    def statuses(*pieces):
        return [int(each) for each in re.findall(rb"HTTP/1.1 (\d+)", answers(*pieces))]

    deploy()
    close, slow = b"Connection: close\r\n", post(b'{"sleep": 0.1}')
    last, large = post(more=close), post(b"{}" + b" " * 70_000)
    long, nearly = (post(more=close + b"A: %s\r\n" % (b"a" * size)) for size in (66_000, 65_000))
    assert statuses(nearly) == statuses(nearly[:40_000], nearly[40_000:]) == [200]
    assert (
        statuses(long) == statuses(long[:40_000], long[40_000:]) == statuses(post(more=b"A: b\r\n" * 12_000)) == [400]
    )
    assert statuses(b"GET /ping?%s HTTP/1.1\r\nA: %s\r\n\r\n" % (b"a" * 40_000, b"a" * 40_000)) == [400]
    assert statuses(large + last[:20], last[20:]) == statuses(large + nearly) == [200, 200]
    assert statuses(slow + slow + long) == statuses(slow + slow + b"junk\r\n\r\n") == [200, 200, 400]

    chunked = b"POST /predictions/probe HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
    chunked += close + b'\r\n16\r\n{"header": "describe"}\r\n0\r\n'
    assert answers(chunked + b"describe: True\r\n\r\n").endswith(b"[\n  null\n]")
    assert statuses(chunked, b"A: " + b"a" * 70_000) == [400]
    assert b'"1, 2"' in answers(post(b'{"header": "A"}', close + b"A: 1\r\nA: 2\r\n"))
    offer = post(
        b'{"return": "kept"}', b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    )
    assert answers(offer + offer[:-5], offer[-5:] + last).count(b"kept") == 2


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (MemoryError(), 507),
        (torch.OutOfMemoryError("XPU"), 507),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 507),
        (RuntimeError("CUDA error: out of memory"), 507),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), 507),
        (RuntimeError("CUDA error: device-side assert triggered"), 503),
        (RuntimeError("Attempting to deserialize object on a CUDA device"), 503),
        (AssertionError("Torch not compiled with CUDA enabled"), 503),
        (KeyError("a user's words: CUDA out of memory"), 503),
    ],
)
def test_only_a_lack_of_memory_is_reported_as_out_of_resources(error, status):
    assert of_failure(error, 1).status == status


def test_the_cpu_allocators_refusal_is_out_of_resources():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert of_failure(refusal.value, 1).body == b"Out of resources"


def test_bodies_as_people_send_them(client, deploy):
    deploy()

    def row(content, headers):
        return client.inference.post("/predictions/probe", content=content, headers=headers).json()

    assert row(b"\xef\xbb\xbf[1]\r\n", {"Content-Type": "Application/JSON"}) == {"body": "[1]"}
    assert row(b'{"a": "b=c"}', FORM) == {"body": repr(bytearray(b'{"a": "b=c"}'))}
    assert row(b"a=%ff%00+", FORM) == {"a": repr(bytearray(b"\xff\x00 "))}
    assert row(b'{"header": "x-TRACE"}', JSON | {"X-Trace": "7"}) == ["7"]
    assert row(b'{"header": "explain"}', JSON | {"explain": "True"}) == ["False"]
    assert row(b'{"header": "describe"}', JSON | {"Describe": "True"}) == ["False"]


@pytest.mark.parametrize("seed", range(20))
def test_flat_lists_are_written_as_json_would_indent_them(seed):
    draw = random.Random(seed)
    values = draw.choices(
        [1, -0.0, 1e-7, float("nan"), -float("inf"), None, True, "é,\n", 10**30, [], [1]], k=draw.randint(0, 4)
    )
    assert encode(values) == json.dumps(values, indent=2).encode()


def test_every_address_describes_its_routes(client):
    inference, management = client.inference.options("/").json(), client.management.get("/api-description").json()
    assert {"/predictions/{name}", "/v2/models/{name}/versions/{version}/infer", "/ping"} < inference["paths"].keys()
    assert "batch_size" in [each["name"] for each in management["paths"]["/models"]["post"]["parameters"]]
    operations = [
        operation
        for document in (inference, management)
        for path in document["paths"].values()
        for operation in path.values()
    ]
    assert all(each["summary"] for each in operations)
    assert len({each["operationId"] for each in operations}) == len(operations)


def test_a_body_is_asked_for_only_if_it_is_wanted_and_head_has_no_body(client, deploy):
    deploy()
    head = b"POST /predictions/%b HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    refusal = raw(client, head % b"nobody")
    assert refusal.startswith(b"HTTP/1.1 404") and b"connection: close" in refusal
    with socket.create_connection(("127.0.0.1", client.inference.base_url.port), 30) as connection:
        connection.sendall(head % b"probe")
        assert connection.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        connection.sendall(b"HEAD /ping HTTP/1.1\r\n\r\n")
        assert connection.recv(1000).endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    "order", [{"return": [1]}, {"status": 201, "headers": {"A": "b"}}, {"refuse": 413}, {"stream": ["a"], "return": ""}]
)
def test_the_short_cut_answers_as_the_routes_do(client, deploy, order):
    deploy()
    for path in "/predictions/probe/1.0", "/v1/models/probe:predict", "/v2/models/probe/infer", "/v2/models/no/infer":
        answers = [client.inference.post(path + end, json=order) for end in ("", "/")]
        short, long = ((each.status_code, each.content, dict(each.headers, **{"x-request-id": ""})) for each in answers)
        assert short == long


def test_a_handler_gets_its_settings_as_yaml_has_them(client, deploy, tmp_path):
    (handler := tmp_path / "shower.py").write_text("def handle(_, c): return [repr(c.model_yaml_config['own'])]")
    own = {"day": datetime.date(2020, 1, 2), "labels": {1: {"a"}}, "big": 1 << 70, "raw": b"\xff"}
    deploy(handler=handler, own=own)
    assert client.ask().text == repr(dict(sorted(own.items())))


def test_head_runs_nothing_and_a_length_may_have_leading_zeros(client, deploy):
    deploy()
    assert client.inference.head("/predictions/probe").status_code == 405
    head = b"POST /predictions/probe HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %b2\r\n\r\n" % (b"0" * 5000)
    assert raw(client, head).startswith(b"HTTP/1.1 100")


@pytest.mark.parametrize(
    "query", ["min_worker=2&min_worker=", "Min_Worker=&min_worker=2&min_workers=", "minWorker=3&minWorker=2"]
)
def test_an_empty_parameter_counts_for_nothing_and_of_repeated_ones_the_last(client, deploy, query):
    deploy(minWorkers=0)
    assert client.management.put(f"/models/probe?{query}").status_code == 202 and client.describe()["minWorkers"] == 2
