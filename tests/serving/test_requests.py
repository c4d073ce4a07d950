"""Where we go beyond TorchServe: limits, malformed requests and the API's description."""

import contextlib
import gzip
import json
import random
import socket

import pytest

from torchkiln.serving.instance.bodies import encode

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
        ({"json": {"bytes": 7_000_000}}, 507, "max_response_size"),
        ({"json": {"headers": {"a": "b\r\nc: d"}}}, 500, "header 'a'"),
        ({"json": {"status": 99}}, 500, "status 99"),
    ]:
        response = client.inference.post("/predictions/probe", **request)
        assert response.status_code == status and cause in response.json()["message"], response.text
    for content, status in (gzip.compress(b"[1]")[:-4], 400), (b"junk", 400), (gzip.compress(bytes(7_000_000)), 413):
        zipped = client.inference.post("/v2/models/probe/infer", content=content, headers={"Content-Encoding": "gzip"})
        assert zipped.status_code == status
    assert b" 413 " in raw(client, b"POST /predictions/probe HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n")
    assert b" 400 " in raw(client, b"GET /ping HTTP/1.1\r\nLong: " + b"a" * 70_000)
    for query in "min_worker=-1", "min_worker=x", "min_worker=100000":
        assert "min_worker" in client.management.put(f"/models/probe?{query}").json()["message"]
    assert client.register("a" * 5000).json()["type"] == "ModelNotFoundException"
    assert client.ask().status_code == 200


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
    values = draw.choices([1, -0.0, 1e-7, float("nan"), None, True, "é,\n", 10**30, [], [1]], k=draw.randint(0, 4))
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
