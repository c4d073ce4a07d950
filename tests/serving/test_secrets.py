"""No secret reaches a log, a file that others can read, or another machine, unless the user has asked for that."""

import contextlib
import functools
import http.server
import json
import pickle
import socket
import ssl
import threading
import zipfile

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from tests.namespaces import captured, two_machines
from tests.ray_cluster import ray_cluster
from tests.serving.harness import PROBE, archive, serving, serving_store, torchkiln
from torchkiln.cli.main import app
from torchkiln.serving.frontend.tokens import Tokens
from torchkiln.serving.transport.framing import encode
from torchkiln.serving.transport.messages import Register
from torchkiln.serving.transport.tls import PROTOCOL

pytestmark = pytest.mark.slow

SECRET = {"KILN_CLUSTER_SECRET": "known to this test alone"}
PRIVATE = dict.fromkeys(
    [".env", "prod.env", ".netrc", "tls/server.PEM", "a.key", "id_ed25519", "hf_token.txt", "aws-credentials.json"], "x"
) | {"account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\n"}', ".git/config": "x", "secrets/db": "x"}
PRIVATE |= dict.fromkeys(["secrets.sh", "secrets.yaml.bak", "server.pem~", "openai_key.txt", "prod.tfvars"], "x")
PRIVATE |= {"run.sh": f"export HF_TOKEN=hf_{'x' * 34}", "storage.json": f'{{"id": "AKIA{"X" * 16}"}}'}
PUBLIC = dict.fromkeys(["tokenizer.json", "tokens.txt", "id_to_token.json", "password_model.onnx", "password.py"], "")
LISTER = """
import os
def handle(rows, context):
    files = [os.path.relpath(os.path.join(folder, name)) for folder, _, names in os.walk(".") for name in names]
    return [{"files": [each for each in files if not each.endswith(".pyc")], "nice": os.nice(0), "env": [*os.environ]}]
"""


@pytest.fixture
def project(tmp_path):
    for name, text in (PRIVATE | PUBLIC | {"lister.py": LISTER}).items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    (tmp_path / "project/notes").symlink_to(".env")
    return tmp_path / "project"


def test_ray_gets_a_project_without_its_secrets_and_runs_it_at_full_priority(project):
    """Nor does any link, Ray's own included, show a secret, a request or the project."""
    with ray_cluster() as ray, captured("lo") if ray.is_private else contextlib.nullcontext() as traffic:
        ray.add_node()
        (project / "lasting").write_text("96861f70df626ba57e36baf4911d80f9")
        arguments = "lister.py", "--ray", ray.address, "--set", "key_file=own", *unix_addresses(project)
        arguments += "--inference-keys-file", "lasting"
        with serving(project, *arguments, environment=ray.environment | SECRET) as client:
            key = json.loads((project / "own").read_text())["inference"]["key"]
            answer = ask_over_unix(project, "lister", key, "a private request").json()
            assert set(answer["files"]) == {*PUBLIC, "lister.py"}
            assert "not sent to the nodes: .env, .netrc, a.key" in client.server.log
            assert answer["nice"] == psutil.Process().nice()
    if traffic is not None:
        assert b"BEGIN CERTIFICATE" in traffic  # So the capture does see what Ray carries.
        hidden = key, *SECRET.values(), "a private request", "os.walk", "PRIVATE KEY"
        assert not [each for each in hidden if each.encode() in traffic]


def test_the_link_between_two_machines_shows_no_payload_or_key_and_refuses_a_stranger(tmp_path):
    for folder in (first := tmp_path / "first"), (second := tmp_path / "second"):
        folder.mkdir()
    with two_machines() as (here, there), captured(here.interface) as traffic:
        master = f"{here.address}:7000"
        arguments = PROBE, "--servers", 1, "--set", f"master_address={master}"
        with serving(first, *arguments, environment=SECRET) as client, there.entered():
            keys = {role: each["key"] for role, each in json.loads((first / "key_file.json").read_text()).items()}
            with serving(second, "--join", master, *unix_addresses(second), environment=SECRET):
                answer = ask_over_unix(second, "probe", keys["inference"], {"return": "private " * 10_000})
            stranger = torchkiln("serve", "--port", 0, "--join", master, KILN_CLUSTER_SECRET="another long secret")
            with socket.create_connection((here.address, 7000), 30) as bare, pytest.raises(ssl.SSLError):
                trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
                trusting.set_alpn_protocols([PROTOCOL])
                anonymous = trusting.wrap_socket(bare, suppress_ragged_eofs=False)
                anonymous.sendall(encode(Register()))
                anonymous.recv(1)
            client.wait_for(lambda: f"A connection from {there.address} is refused" in client.server.log)
    assert answer.text == "private " * 10_000 and len(traffic) > 2 * len(answer.text)
    assert not [each for each in ("private", "probe", *keys.values(), *SECRET.values()) if each.encode() in traffic]
    assert stranger.returncode == 1 and "another secret" in stranger.stderr


def unix_addresses(folder):
    """So that the test's own requests are in no capture."""
    return "--set", f"inference_address=unix:{folder}/http"


def ask_over_unix(folder, model, key, order):
    with httpx.Client(transport=httpx.HTTPTransport(uds=f"{folder}/http"), timeout=60) as client:
        headers = {"Authorization": f"Bearer {key}"}
        return client.post(f"http://localhost/predictions/{model}", json=order, headers=headers).raise_for_status()


def test_an_archive_takes_only_the_secrets_that_are_named(project, tmp_path, caplog):
    arguments = "--model-name=a", "--handler=base_handler", f"--export-path={tmp_path}"
    assert CliRunner().invoke(app, ["archive", *arguments, f"--extra-files={project},{project}/a.key"]).exit_code == 0
    with zipfile.ZipFile(tmp_path / "a.mar") as packed:
        assert set(packed.namelist()) == {*PUBLIC, "lister.py", "a.key", "MAR-INF/MANIFEST.json"}
    assert ".env is left out" in caplog.text


def test_a_handler_does_not_see_the_clusters_secret_without_a_cluster_either(tmp_path):
    (tmp_path / "lister.py").write_text(LISTER)
    with serving(tmp_path, "lister.py", "--dt", environment=SECRET | {"OTHER": "1"}) as client:
        assert {"OTHER", *SECRET} & set(client.ask("lister").json()["env"]) == {"OTHER"}


def test_a_router_with_keys_does_not_join_a_cluster_without(tmp_path):
    with serving(tmp_path, "--model-store", ".", "--servers", 1, "--dt", environment=SECRET) as client:
        assert "keys             off" in client.server.log
        joined = torchkiln("serve", "--port", 0, "--join", client.server.addresses["master"], folder=tmp_path, **SECRET)
    assert joined.returncode == 1 and "started without keys" in joined.stderr


def test_what_routers_share_is_no_key_without_the_clusters_secret(tmp_path):
    first, second, stranger = Tokens(tmp_path / "keys", 1, "ours"), Tokens(None, 1, "ours"), Tokens(None, 1, "other")
    key = json.loads((tmp_path / "keys").read_text())["API"]["key"]
    second.adopt(first.keys)
    second.check("API", f"Bearer {key}")
    assert key.encode() not in pickle.dumps(first.keys) and stranger.describe(first.keys, "API")["key"] != key


def test_a_urls_credentials_stay_out_of_logs_answers_and_readable_files(tmp_path):
    (remote := tmp_path / "remote").mkdir()
    archive(remote, "probe", minWorkers=0)
    pages = functools.partial(http.server.SimpleHTTPRequestHandler, directory=remote / "store")
    with http.server.HTTPServer(("127.0.0.1", 0), pages) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        base = f"http://me:hunter2@127.0.0.1:{files.server_port}"
        urls = [f"{base}/{name}.mar?signature=hunter2" for name in ("probe", "gone")]
        with serving_store(tmp_path, "--models", *urls, "--set", f"allowed_urls={base}/.*") as client:
            answers = [client.management.get(path) for path in ("/models", "/models/probe")]
            answers += map(client.register, [urls[1], urls[1].replace("http", "ftp")])
            shown = [client.server.log, *(each.text for each in answers)]
        files.shutdown()
    assert all("***@127.0.0.1" in text and "hunter2" not in text for text in shown), shown
    assert (tmp_path / "store/.kiln-state.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "arguments, is_sent",
    [("127.0.0.1:1", True), ("192.0.2.1:1", False), ("192.0.2.1:1 --key-file key_file.json", True)],
)
def test_status_sends_a_key_that_is_not_named_only_to_this_machine(tmp_path, monkeypatch, arguments, is_sent):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key_file.json").write_text('{"management": {"key": "k"}}')
    echo = httpx.MockTransport(lambda request: httpx.Response(200, json=dict(request.headers)))
    monkeypatch.setattr(httpx, "HTTPTransport", lambda uds: echo)
    result = CliRunner().invoke(app, ["status", "--json", "--address", *arguments.split()])
    assert json.loads(result.output).get("authorization") == ("Bearer k" if is_sent else None)
