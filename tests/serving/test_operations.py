"""Lasting keys, the access log, request ids, and the example for Kubernetes."""

import hashlib
import json
import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import httpx
import kubernetes_validate
import pytest
import yaml

from tests.serving.harness import HANDLERS, PROBE, key, serving, torchkiln
from torchkiln.serving.config.server import ServerSettings
from torchkiln.serving.errors import SettingError
from torchkiln.serving.frontend import access_log
from torchkiln.serving.frontend.grpc.descriptors import MESSAGES
from torchkiln.serving.frontend.lasting_keys import lasting_keys

EXAMPLE = Path(__file__).parents[2] / "examples/kubernetes"
INFERENCE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/"
LIST = "/org.pytorch.serve.grpc.management.ManagementAPIsService/ListModels"
FIRST, SECOND, THIRD, MANAGER, FIXED = (hashlib.sha256(bytes(n)).hexdigest()[:32] for n in range(5))
BASE64 = "q3+Zr/8kV1mXw0Ht5bNc7A=="


def bearer(text):
    return {"Authorization": f"Bearer {text}"}


def mount_secret(folder, **files):
    """As the kubelet does: the files are links through `..data`, which is swapped."""
    (version := folder / f"..{time.monotonic_ns()}").mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")


def channel(client, api="inference"):
    return grpc.insecure_channel(client.server.addresses[f"gRPC {api}"], [("grpc.enable_http_proxy", 0)])


def grpc_order(**order):
    return MESSAGES["PredictionsRequest"](
        model_name="talker", input={"order": json.dumps(order).encode()}
    ).SerializeToString()


def metadata(name=None, text=FIXED):
    return [("authorization", f"Bearer {text}"), *([("x-request-id", name)] if name else [])]


def lines(client):
    return [json.loads(line) for line in client.server.log.split("\n")[:-1] if line.startswith("{")]


def logged(client, name):
    client.wait_for(lambda: any(line["id"] == name for line in lines(client)))
    (line,) = (line for line in lines(client) if line["id"] == name)
    return line


def connect(client):
    url = urlsplit(client.server.addresses["inference"])
    return socket.create_connection((url.hostname, url.port), 30)


def raw_order(name, **order):
    body = json.dumps(order)
    head = f"POST /predictions/talker HTTP/1.1\r\nAuthorization: Bearer {FIXED}\r\nX-Request-ID: {name}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("operations")


@pytest.fixture(scope="module")
def server(folder):
    mount_secret(folder / "secret", inference=FIRST)
    arguments = HANDLERS / "talker.py", "--access-log", "--inference-keys-file", "secret/inference"
    environment = {"KILN_INFERENCE_KEYS": FIXED, "KILN_MANAGEMENT_KEYS": f"{MANAGER}, {BASE64}\n"}
    with serving(folder, *arguments, environment=environment, headers=bearer(FIXED)) as client:
        yield client
        assert not [each for each in (FIRST, SECOND, THIRD, MANAGER, FIXED, BASE64) if each in client.server.log]


@pytest.mark.parametrize(
    "text",
    [
        f"{FIRST}\n{BASE64}",
        f"\ufeff{FIRST}\r\n\r\n{BASE64}\r\n",
        f"# Ours, since May\n  {FIRST}\t# web, mobile\n#{SECOND}\n\u00a0{BASE64} \n",
        f"{FIRST}, {BASE64},\r{FIRST}\r",
    ],
)
def test_keys_as_people_save_them(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.encode())
    keys = lasting_keys(ServerSettings(inference_keys_file=tmp_path / "keys"), {})["inference"]
    assert len(keys) == 2 and [each in keys for each in (FIRST, BASE64, SECOND, "")] == [True, True, False, False]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "holds no key"),
        (f"# {FIRST}", "holds no key"),
        (f"{FIRST}\nhunter2", "line 2: the key must have 20 to 512"),
        (FIRST * 17, "must have 20 to 512"),
        (f"{FIRST},{'ab1' * 9}c", "line 1: key 2 repeats itself"),
        ("a1b2c3d4" * 4, "repeats itself"),
        ("production-inference-keys", "reads as words"),
        ("sk-1x-REPLACE_ME_before_use", "placeholder"),
        (f'"{FIRST}"', "without quotes"),
        (f"KEY={FIRST}", "without quotes or a name"),
        (f"Bearer {FIRST}", "Write it alone"),
        (f"{FIRST}é", "only letters"),
    ],
)
def test_a_bad_key_is_refused_with_its_cause_and_not_repeated(tmp_path, text, cause):
    (path := tmp_path / "keys").write_text(text)
    for settings, environment in ({"management_keys_file": path}, {}), ({}, {"KILN_INFERENCE_KEYS": text}):
        with pytest.raises(SettingError, match=cause) as refusal:
            lasting_keys(ServerSettings(**settings), environment)
        assert not [word for word in re.findall(r"[\w-]{7,}", text) if word in str(refusal.value)]


@pytest.mark.parametrize(
    "settings, environment, cause",
    [
        ({"inference_keys_file": FIRST}, {}, "inference_keys_file names cannot be read: No such file"),
        ({"inference_keys_file": os.devnull}, {}, "no regular file"),
        ({"disable_token_authorization": True}, {"KILN_MANAGEMENT_KEYS": FIRST}, "asks for none"),
        ({}, {"KILN_INFERENCE_KEY": FIRST}, "Put keys in KILN_INFERENCE_KEYS"),
        ({}, {"KILN_MANAGEMENT_KEYS_FILE": "keys"}, "pass --management-keys-file"),
    ],
)
def test_slips_in_giving_keys(settings, environment, cause):
    with pytest.raises(SettingError, match=cause) as refusal:
        lasting_keys(ServerSettings(**settings), environment)
    assert FIRST not in str(refusal.value)


def test_each_key_opens_its_own_role_over_http_and_grpc(server, folder):
    def opens(api, path, method, headers):
        with channel(server, api) as own:
            try:
                own.unary_unary(method)(b"", metadata=[("authorization", headers["Authorization"])])
                code = grpc.StatusCode.OK
            except grpc.RpcError as error:
                code = error.code()
        status = getattr(server, api).get(path, headers=headers).status_code
        return {(200, "OK"): True, (400, "PERMISSION_DENIED"): False}[status, code.name]

    hourly = [key(folder, role) for role in ("inference", "management")]
    given = [*map(bearer, [FIXED, MANAGER, BASE64, FIXED[:-1]]), {"Authorization": f"Basic {FIXED}"}, *hourly]
    assert [opens("inference", "/ping", f"{INFERENCE}Ping", each) for each in given] == [1, 0, 0, 0, 0, 1, 0]
    assert [opens("management", "/models", LIST, each) for each in given] == [0, 1, 1, 0, 0, 0, 1]
    assert server.management.get("/token?type=inference", headers=bearer(MANAGER)).status_code == 400


def test_keys_follow_their_file_and_a_faulty_one_only_revokes(server, folder):
    def accepted():
        given = FIRST, SECOND, THIRD, FIXED
        return {each for each in given if server.inference.get("/ping", headers=bearer(each)).is_success}

    def after(words, text=None):
        before = server.server.log.count(words)
        mount_secret(folder / "secret", **({"inference": text} if text else {}))
        server.wait_for(lambda: server.server.log.count(words) > before)
        return accepted()

    assert accepted() == {FIRST, FIXED}
    assert after("has changed", f"{FIRST}\n{SECOND}") == {FIRST, SECOND, FIXED}
    assert after("line 3: the key may hold only", f"{SECOND}\n{THIRD}\n'{FIRST}'") == {SECOND, FIXED}
    assert after("ERROR The file that inference_keys_file names cannot be read") == {FIXED}
    assert after("has changed", FIRST) == {FIRST, FIXED}


@pytest.mark.slow
def test_each_router_of_a_cluster_has_its_keys_and_no_child_inherits_them(tmp_path):
    shared = {"KILN_CLUSTER_SECRET": "known to this test alone"}
    own = shared | {"KILN_INFERENCE_KEYS": FIRST, "KILN_MANAGEMENT_KEYS": MANAGER}
    # No file can be made in /proc, even by root: it stands for a container's read-only working directory.
    arguments = PROBE, "--servers", 1, "--set", "token_expiration_min=0.000001"
    with serving(Path("/proc"), *arguments, environment=own) as first:
        assert "Only the lasting keys can be used" in first.server.log
        children = first.server.processes()[1:]
        assert len(children) >= 3 and not [each for each in children if own.keys() & each.environ().keys()]
        joining = "--join", first.server.addresses["master"]
        with serving(tmp_path, *joining, environment=shared | {"KILN_INFERENCE_KEYS": SECOND}) as second:
            statuses = [
                router.inference.post("/predictions/probe", json={}, headers=bearer(text)).status_code
                for router in (first, second)
                for text in (FIRST, SECOND)
            ]
        assert statuses == [200, 400, 400, 200] and not lines(first)


def test_a_key_file_that_was_asked_for_must_be_written(tmp_path):
    done = torchkiln(
        "serve", PROBE, "--port", 0, "--set", "key_file=/proc/k", folder=tmp_path, KILN_INFERENCE_KEYS=FIRST
    )
    assert done.returncode == 1 and "/proc/k cannot be written" in done.stderr


def test_a_line_of_the_access_log(server):
    with connect(server) as connection:
        connection.sendall(raw_order("one", sleep=0.05, **{"return": "hello"}))
        answer, port = connection.recv(1000), connection.getsockname()[1]
    line = logged(server, "one")
    assert 50 <= line.pop("ms") < 30_000
    assert 0 <= (datetime.now(UTC) - datetime.fromisoformat(line.pop("time"))).total_seconds() < 60
    assert answer.endswith(b"hello") and line == {
        "client": f"127.0.0.1:{port}",
        "method": "POST",
        "path": "/predictions/talker",
        "status": 200,
        "bytes": len(answer),
        "id": "one",
        "end": "complete",
    }


@pytest.mark.parametrize(
    "target, path",
    [
        (f"/ping?api_key={FIRST}&{SECOND}", "/ping"),
        (f"/predictions/{MANAGER}/1", "/predictions/[key]/1"),
        (f"http://me:{SECOND}@localhost/ping", "/ping"),
        ('/a%0A{"id":"forged"}\\', "/a%0A%7B%22id%22:%22forged%22%7D%5C"),
        ("/" + "x" * 5000, "/" + "x" * 999),
    ],
    ids=["query", "key", "password", "quotes", "long"],
)
def test_a_logged_path_is_plain_text_without_secrets(server, target, path):
    name = f"path-{time.monotonic_ns()}"
    with connect(server) as connection:
        connection.sendall(f"GET {target} HTTP/1.1\r\nX-Request-ID: {name}\r\n\r\n".encode())
        status = int(connection.recv(1000).split()[1])
    assert [logged(server, name)[field] for field in ("path", "status")] == [path, status]


def test_streams_and_clients_that_leave_are_logged_at_their_end(server, tmp_path):
    def outcome(name):
        return tuple(logged(server, name)[field] for field in ("status", "end"))

    def ask(name, **order):
        return server.inference.stream("POST", "/predictions/talker", json=order, headers={"X-Request-ID": name})

    with ask("stream", stream=["a"], gate=str(tmp_path / "gate"), **{"return": "z"}) as response:
        logged(server, server.inference.get("/ping").headers["x-request-id"])
        assert "stream" not in [line["id"] for line in lines(server)]
        (tmp_path / "gate").touch()
        assert response.read() == b"az"
    with ask("left-stream", endless=True):
        pass
    with connect(server) as connection:
        connection.sendall(raw_order("left", note=str(tmp_path / "note"), patient=True))
        server.wait_for((tmp_path / "note").exists)
    with ask("failed", stream=["a"], **{"raise": "no"}) as response, pytest.raises(httpx.RemoteProtocolError):
        response.read()
    assert list(map(outcome, ["stream", "left-stream", "left", "failed"])) == [
        (200, "complete"),
        (200, "client left"),
        (499, "client left"),
        (200, "broken off"),
    ]


@pytest.mark.parametrize(
    "request_, method",
    [(b"\x00\n\n", "-"), (b"POST /ping HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\n", "POST")],
)
def test_a_malformed_request_gets_one_line(server, request_, method):
    with connect(server) as connection:
        connection.sendall(request_)
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")
        address = f"127.0.0.1:{connection.getsockname()[1]}"
    logged(server, server.inference.get("/ping").headers["x-request-id"])
    assert [(line["method"], line["status"]) for line in lines(server) if line["client"] == address] == [(method, 400)]


def test_grpc_calls_are_logged(server):
    with channel(server) as own:
        predict, stream = own.unary_unary(f"{INFERENCE}Predictions"), own.unary_stream(f"{INFERENCE}StreamPredictions")
        answer = predict(grpc_order(), metadata=metadata("g-once"))
        chunks = list(stream(grpc_order(stream=["a", "b"]), metadata=metadata("g-stream")))
        with pytest.raises(grpc.RpcError) as refusal:
            predict(grpc_order(), metadata=metadata("g-refused", MANAGER))
        next(endless := stream(grpc_order(endless=True), metadata=metadata("g-left")))
        endless.cancel()
    once, streamed, refused, left = (logged(server, f"g-{name}") for name in ("once", "stream", "refused", "left"))
    assert (once["method"], once["path"], once["bytes"]) == ("gRPC", f"{INFERENCE}Predictions", len(answer))
    assert re.fullmatch(r"127\.0\.0\.1:\d+", once["client"]) and streamed["bytes"] == len(b"".join(chunks))
    assert [each["status"] for each in (once, streamed, refused, left)] == [
        "OK",
        "OK",
        "PERMISSION_DENIED",
        "CANCELLED",
    ]
    assert left["end"] == "client left" and dict(refusal.value.trailing_metadata())["x-request-id"] == "g-refused"


def test_a_reader_that_stalls_costs_lines_and_no_request(monkeypatch, caplog):
    monkeypatch.setattr(access_log, "MAX_WAITING_LINES", 1000)
    read_end, write_end = os.pipe()
    log = access_log.AccessLog(write_end, None)
    for number in range(5000):
        log.record("-", "GET", b"/", 200, 0, time.monotonic(), str(number), "complete")
    with ThreadPoolExecutor() as pool, open(read_end) as output:
        written = pool.submit(output.readlines)
        log.close()
        os.close(write_end)
        numbers = [int(json.loads(line)["id"]) for line in written.result()]
    assert numbers[:1000] == list(range(1000)) and len(numbers) < 5000 and "does not keep up" in caplog.text


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("given, is_kept", [("trace:1/a=", True), (None, False), ("a b]", False), ("x" * 129, False)])
def test_one_id_is_in_the_answer_the_access_log_and_the_handlers_log(server, protocol, given, is_kept):
    given = given and given + protocol
    if protocol == "http":
        answer = server.inference.post("/predictions/talker", json={}, headers={"X-Request-Id": given} if given else {})
        name = answer.headers["x-request-id"]
    else:
        with channel(server) as own:
            _, call = own.unary_unary(f"{INFERENCE}Predictions").with_call(grpc_order(), metadata=metadata(given))
        name = dict(call.trailing_metadata())["x-request-id"]
    assert name == given if is_kept else re.fullmatch(r"[0-9a-f-]{36}", name)
    assert logged(server, name)["end"] == "complete" and f"[{name}] heard" in server.server.log


def test_requests_with_one_id_each_get_their_own_answer(server):
    def ask(number):
        order, headers = {"return": [number], "sleep": 0.01}, {"X-Request-ID": "same"}
        return server.inference.post("/predictions/talker", json=order, headers=headers).json()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [[number] for number in range(8)]


@pytest.fixture(scope="module")
def manifests():
    return {each["kind"]: each for each in yaml.safe_load_all((EXAMPLE / "chat.yaml").read_text())}


def test_the_kubernetes_example_fits_the_schema_and_itself(manifests):
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.30", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests["Service"] | {"spec": {"prots": []}}, "1.30", strict=True)
    deployment, service = manifests["Deployment"]["spec"], manifests["Service"]["spec"]
    pod, labels = deployment["template"]["spec"], deployment["template"]["metadata"]["labels"]
    (container,) = pod["containers"]
    settings = dict(each.split("=")[1:] for each in container["args"] if each.startswith("--set="))
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    budget = manifests["PodDisruptionBudget"]["spec"]
    assert labels == service["selector"] == deployment["selector"]["matchLabels"] == budget["selector"]["matchLabels"]
    used = [container[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")]
    used.append(service["ports"][0]["targetPort"])
    assert {f"http://0.0.0.0:{ports[name]}" for name in used} == {settings["inference_address"]}
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert delay + int(settings["unregister_model_timeout"]) + 5 < pod["terminationGracePeriodSeconds"]
    assert f"USER {pod['securityContext']['runAsUser']}\n" in (EXAMPLE / "Dockerfile").read_text()


def test_the_kubernetes_examples_command_is_probed_without_a_key_and_drains(manifests, tmp_path):
    (container,) = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}

    def here(text):
        text = re.sub("|".join(mounts.values()), lambda path: f"{tmp_path}{path[0]}", text)
        return re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", text)

    assert container["command"] == ["torchkiln", "serve"]
    arguments = [PROBE if each.startswith("--hf=") else here(each) for each in container["args"]]
    environment = {each["name"]: here(each["value"]) for each in container["env"]}
    (home := Path(here(container["workingDir"]))).mkdir(parents=True)
    mount_secret(Path(here(mounts["keys"])), inference=f"{FIRST}\n")
    with serving(home, *arguments, environment=environment) as client, ThreadPoolExecutor() as pool:

        def probe():
            paths = (container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness"))
            answers = list(map(client.inference.get, paths))
            told = {name for each in answers for name in each.headers}
            assert told == {"x-request-id", "content-length", "cache-control", "content-type"}
            return [(each.status_code, each.json()) for each in answers]

        def scale(workers):
            target = f"/models/probe?min_worker={workers}&max_worker={workers}&synchronous=true"
            client.management.put(target, headers=key(home, "management")).raise_for_status()

        def is_closed():
            with socket.socket() as own:
                return own.connect_ex(("127.0.0.1", client.inference.base_url.port)) != 0

        assert probe() == [(200, {"ready": True})] * 2 + [(200, {"live": True})]
        assert client.ask().status_code == client.inference.get("/v2/models/probe/ready").status_code == 400
        scale(0)
        assert probe() == [(400, {"ready": False})] * 2 + [(200, {"live": True})]
        scale(1)
        note, gate = tmp_path / "note", tmp_path / "gate"
        order = {"note": str(note), "until": str(gate), "return": "drained"}
        answer = pool.submit(client.inference.post, "/predictions/probe", json=order, headers=bearer(FIRST))
        client.wait_for(note.exists)
        client.server.process.terminate()
        client.wait_for(is_closed)
        gate.touch()
        assert answer.result().text == "drained" and client.server.process.wait(30) == 0
        assert lines(client)[-1]["id"] == answer.result().headers["x-request-id"]
