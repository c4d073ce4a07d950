"""`torchkiln serve`, from the start to a restart."""

import contextlib
import json
import re
import resource
import secrets
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from benchmarks.serving import servers
from tests.serving.harness import HANDLERS, PROBE, archive, key, serving, serving_store, torchkiln

pytestmark = pytest.mark.slow

PING = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Ping"
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def run(folder, *arguments, **environment):
    return torchkiln("serve", "--port", 0, *arguments, folder=folder, **environment)


@pytest.mark.parametrize("has_sample", [False, True])
def test_one_handler_needs_no_set_up_and_the_printed_curl_lines_work(tmp_path, has_sample):
    shutil.copy(PROBE, tmp_path / "my handler.py")
    if has_sample:
        (tmp_path / "model-config.yaml").write_text("kiln: {warmup: it's.json, compile: false}")
        (tmp_path / "it's.json").write_text('{"return": "sampled"}')
    with serving(tmp_path, "my handler.py") as client:
        lines = re.findall(r"(?m)^  (curl .*)", client.server.log)
        outputs = [subprocess.check_output(f"{line} -sf", shell=True, text=True) for line in lines]
        expected = ["sampled"] if has_sample else ["Healthy", "[1.0, 2.0, 3.0]"]
        assert all(text in output for text, output in zip(expected, outputs, strict=True))
        assert not any("libtorch" in each.path for each in client.server.processes()[0].memory_maps())


def test_keys_are_needed_and_renewed_and_the_model_api_is_off(tmp_path):
    with serving(tmp_path, PROBE) as client:
        inference, management, api = (key(tmp_path, role) for role in ("inference", "management", "API"))
        assert stat.S_IMODE((tmp_path / "key_file.json").stat().st_mode) == 0o600
        for headers in {}, management, {"Authorization": b"Bearer \xff"}:
            assert client.inference.post("/predictions/probe", headers=headers).json()["type"] == "InvalidKeyException"
        with grpc.insecure_channel(client.server.addresses["gRPC inference"], NO_PROXY) as channel:
            assert b"Healthy" in channel.unary_unary(PING)(
                b"", metadata=[("authorization", inference["Authorization"])]
            )
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                channel.unary_unary(PING)(b"")
        assert client.management.post("/models?url=a.mar", headers=management).status_code == 405
        assert client.management.delete("/models/probe", headers=management).status_code == 405
        assert client.management.get("/token?type=inference", headers=api).status_code == 200
        assert [
            client.inference.get("/ping", headers=each).status_code for each in (inference, key(tmp_path, "inference"))
        ] == [400, 200]
        assert client.metrics.get("/metrics").status_code == 200
    assert not (tmp_path / "key_file.json").exists()


def test_keys_expire(tmp_path):
    with serving(tmp_path, PROBE, "--set", "token_expiration_min=0.000001") as client:
        assert client.inference.get("/ping", headers=key(tmp_path, "inference")).status_code == 400


def test_tls_and_cors(tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=kiln -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    properties = (
        "private_key_file=key.pem certificate_file=cert.pem enable_grpc_ssl=true cors_allowed_origin=https://a.example"
    )
    (tmp_path / "config.properties").write_text("\n".join([*properties.split(), "inference_address=https://127.0.0.1"]))
    trust = httpx.create_ssl_context(trust_env=False)
    trust.load_verify_locations(tmp_path / "cert.pem")
    with serving(tmp_path, PROBE, "--dt", verify=trust) as client:  # With --port.
        response = client.inference.post(
            "/predictions/probe", json={"return": 1}, headers={"Origin": "https://a.example"}
        )
        assert (response.url.scheme, response.text) == ("https", "1")
        assert response.headers["access-control-allow-origin"] == "https://a.example"
        credentials = grpc.ssl_channel_credentials((tmp_path / "cert.pem").read_bytes())
        with grpc.secure_channel(client.server.addresses["gRPC inference"], credentials, NO_PROXY) as channel:
            assert b"Healthy" in channel.unary_unary(PING)(b"")


def test_two_apis_share_a_unix_socket(tmp_path):
    settings = [word for api in ("inference", "management") for word in ("--set", f"{api}_address=unix:s")]
    with servers.kiln(tmp_path, PROBE, "--dt", *settings):
        for path in "ping", "models":
            subprocess.run(["curl", "-sf", "--unix-socket", "s", f"http://localhost/{path}"], cwd=tmp_path, check=True)
    assert not (tmp_path / "s").exists()


def test_registered_models_survive_a_restart_even_a_violent_one(tmp_path):
    first, second, third = (archive(tmp_path, "probe", version=version, file=f"{version}.mar") for version in "123")
    with serving_store(tmp_path, "--models", first, f"other={first}") as client:
        for url in second, third:
            client.register(url, batch_size=5)
        client.management.put("/models/probe/2?min_worker=2")
        client.management.put("/models/probe/2/set-default")
        client.management.delete("/models/probe/3")
        client.server.process.kill()

    def versions(client):
        names = [model["modelName"] for model in client.management.get("/models").json()["models"]]
        return [
            (name, each["modelVersion"])
            for name in names
            for each in client.management.get(f"/models/{name}/all").json()
        ]

    with serving_store(tmp_path) as client:
        assert versions(client) == [("other", "1"), ("probe", "1"), ("probe", "2")]
        assert (client.ask(who=0).json()["version"], client.describe()["batchSize"], len(client.pids())) == ("2", 5, 2)
    with serving_store(tmp_path, "--ncs") as client:
        assert versions(client) == []
    (tmp_path / "store" / second).rename(tmp_path / second)
    with serving_store(tmp_path, "--models", first) as client:
        assert versions(client) == [("probe", "1")] and "Model not found at: 2.mar" in client.server.log
    (tmp_path / second).rename(tmp_path / "store" / second)
    with serving_store(tmp_path, "--models", first) as client:
        assert client.describe()["modelVersion"] == "2"


def test_loading_all_models_keeps_the_names_and_the_default_from_before(tmp_path):
    archive(tmp_path, "probe", version="9", file="9.mar")
    with serving_store(tmp_path, "--models", "all") as client:
        client.register(archive(tmp_path, "probe", version="10", file="10.mar"))
        client.register(archive(tmp_path, "other", minWorkers=0), model_name="renamed", batch_size=3)
    with serving_store(tmp_path, "--models", "all") as client:
        assert [each["modelName"] for each in client.management.get("/models").json()["models"]] == [
            "other",
            "probe",
            "renamed",
        ]
        assert (client.describe()["modelVersion"], client.describe("renamed")["batchSize"]) == ("9", 3)


def test_more_connections_than_the_soft_limit_on_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))  # For the server to inherit.
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(serving(tmp_path, PROBE, "--dt"))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for _ in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", client.inference.base_url.port)))
        assert client.inference.get("/ping", timeout=5).status_code == 200


def test_the_metrics_that_metrics_config_declares_can_be_looked_up(tmp_path):
    (tmp_path / "metrics.yaml").write_text(
        "dimensions: [&name ModelName]\nts_metrics: {}\n"
        "model_metrics:\n  gauge:\n    - {name: Rows, unit: count, dimensions: [*name]}\n  counter:\n"
    )
    (tmp_path / "rows.py").write_text(
        "from ts.metrics.metric_type_enum import MetricTypes\n"
        "def handle(data, context):\n"
        "    context.metrics.get_metric('Rows', MetricTypes.GAUGE).add_or_update(7, [context.model_name])\n"
        "    return ['ok']\n"
    )
    with serving(tmp_path, "rows.py", "--dt", "--set", "metrics_config=metrics.yaml") as client:
        assert client.ask("rows").text == "ok"
        assert re.search(r'Rows{Hostname=".*",ModelName="rows"} 7.0', client.metrics.get("/metrics").text)


def test_a_warm_up_file_may_be_an_open_inference_request(tmp_path):
    (tmp_path / "model-config.yaml").write_text("batchSize: 2\nkiln: {warmup: a.json, compile: false}")
    (tmp_path / "a.json").write_text('{"inputs": [{"name": "x", "datatype": "INT8", "shape": [2], "data": [3, 4]}]}')
    shutil.copy(HANDLERS / "mirror.py", tmp_path)
    with serving(tmp_path, "mirror.py") as client:
        output = subprocess.check_output(re.search(r"curl .*", client.server.log)[0] + " -sf", shell=True)
    assert json.loads(output)["outputs"][0]["data"] == [3, 4]


@pytest.mark.parametrize("fixture", ["state-1.json", "state-2.json"])
@pytest.mark.parametrize("named", [[], ["--models", "1.mar"]])
def test_the_state_of_each_version_opens_whole(tmp_path, fixture, named):
    for version in "12":
        archive(tmp_path, "probe", version=version, file=f"{version}.mar")
    shutil.copy(Path(__file__).with_name(fixture), state := tmp_path / "store/.kiln-state.json")
    with serving_store(tmp_path, *named) as client:
        assert [client.describe()[name] for name in ("modelVersion", "batchSize", "maxWorkers")] == ["2", 5, 2]
        assert client.ask("probe/1", who=0).json()["version"] == "1"
    assert json.loads(state.read_text()) == json.loads(Path(__file__).with_name("state-2.json").read_text())


def test_models_are_configured_as_kserve_does_it(tmp_path):
    versions = {
        each: {"marName": archive(tmp_path, "a", version=each, file=f"{each}.mar", minWorkers=None)} for each in "12"
    }
    versions["2"] |= {"defaultVersion": True, "minWorkers": 1, "maxWorkers": 3}
    properties = f"model_snapshot={json.dumps({'models': {'probe': versions}})}\ndefault_workers_per_model=1\n"
    (tmp_path / "config.properties").write_text(properties)
    with serving_store(tmp_path) as client:
        assert [client.describe()[name] for name in ("modelVersion", "maxWorkers", "loadedAtStartup")] == ["2", 3, True]
        assert client.inference.post("/invocations", json={"who": 0}).json()["version"] == "2"


def test_start_and_stop(tmp_path):
    own, lasting = {"XDG_STATE_HOME": str(tmp_path)}, secrets.token_hex(16)
    try:
        started = run(tmp_path, "--start", PROBE, "--access-log", KILN_INFERENCE_KEYS=lasting, **own)
        log, keys = tmp_path / "logs/kiln-serve.log", json.loads((tmp_path / "key_file.json").read_text())
        assert not [role for role in keys if keys[role]["key"] in log.read_text() + started.stdout]
        assert stat.S_IMODE(log.stat().st_mode) == 0o600
        ping = re.search(r"http\S+/ping", started.stdout)[0]
        assert httpx.get(ping, headers=key(tmp_path, "inference"), trust_env=False).status_code == 200
        headers, order = {"Authorization": f"Bearer {lasting}"}, {"who": 0}
        answer = httpx.post(ping.replace("ping", "predictions/probe"), json=order, headers=headers, trust_env=False)
        assert lasting not in psutil.Process(answer.json()["pid"]).environ().values()
        assert "already running" in run(tmp_path, "--start", PROBE, **own).stderr
    finally:
        assert "has stopped" in run(tmp_path, "--stop", **own).stdout
    assert '"path":"/predictions/probe"' in log.read_text() and lasting not in log.read_text()
    with pytest.raises(httpx.ConnectError):
        httpx.get(ping, trust_env=False)
    assert "No server" in run(tmp_path, "--stop", **own).stdout


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "nothing to serve"),
        (["none.py"], "no file none.py"),
        (["broken.py"], 'broken.py", line 1'),
        (["empty.py"], "must define a function"),
        ([str(HANDLERS / "compiled.py"), "--config-file", "typo.yaml"], "disabel"),
        (["legacy.py"], "does not provide ts.handler_utils.micro_batching"),
        (["empty.py", "--inference-keys-file", "empty.py"], "empty.py holds no key"),
        (["--model-store", "none"], "not a folder"),
        (["--model-store", ".", "--models", "none.mar"], "Model not found at: none.mar"),
        (["--model-store", ".", "--set", "state_file=newer.json"], "newer torchkiln"),
        (["empty.py", "--set", "inference_address=http://127.0.0.1:{taken}"], "Set inference_address"),
        (["empty.py", "--set", "grpc_inference_port={taken}"], "Set grpc_inference_port"),
        (["empty.py", "--task-affinity-isolation", "both"], "'sequential' or 'interleaved'"),
    ],
)
def test_a_start_that_fails_names_the_cause(tmp_path, arguments, cause):
    files = {
        "broken.py": "1 / 0",
        "empty.py": "",
        "typo.yaml": "kiln: {options: {disabel: []}}",
        "legacy.py": "import ts.handler_utils.micro_batching",
    }
    for name, text in (files | {"newer.json": '{"version": 99}'}).items():
        (tmp_path / name).write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(tmp_path, *(each.format(taken=taken.getsockname()[1]) for each in arguments))
    assert done.returncode == 1 and cause in done.stderr and done.stderr.splitlines()[-1].startswith("Error: ")


def test_a_saved_model_whose_archive_is_gone_can_be_deleted(tmp_path):
    archive(tmp_path, "probe", version="1", file="1.mar")
    shutil.copy(Path(__file__).with_name("state-1.json"), state := tmp_path / "store/.kiln-state.json")
    with serving_store(tmp_path) as client:
        assert [client.management.delete("/models/probe/2").status_code for _ in range(2)] == [200, 404]
    assert [each["url"] for each in json.loads(state.read_text())["models"]] == ["1.mar"]
