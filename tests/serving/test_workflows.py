"""Workflows, as TorchServe's own archiver packs them."""

import argparse
import contextlib
import functools
import http.server
import json
import os
import shutil
import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from workflow_archiver.workflow_packaging import package_workflow
from workflow_archiver.workflow_packaging_utils import WorkflowExportUtils

from tests.serving.harness import OPEN, PROBE, archive, key, runs, serving, serving_store

pytestmark = pytest.mark.slow

FUNCTIONS = """
import json, time
from pathlib import Path

idempotent = True

def order(data, context):
    return data and [data[0]["body"]]

def seen(data, context):
    return data and [{name: [type(value).__name__, json.loads(value)] for name, value in data[0].items()}]

def meet(own, other):
    def function(data, context):
        if data:
            folder = Path(json.loads(data[0]["body"])["folder"])
            (folder / own).touch()
            while not (folder / other).exists():
                time.sleep(0.005)
            return [{"met": other}]
    return function

left, right = meet("left", "right"), meet("right", "left")

def fails(data, context):
    if data:
        with open(data[0]["body"]["note"], "a") as file:
            file.write("run ")
        raise RuntimeError("again")

def broken(data, context):
    raise RuntimeError("it cannot load")
"""
MODEL = """
import json, probe

def handle(data, context):
    orders = data and [{"body": json.loads(row["body"]) if isinstance(row["body"], bytearray) else row["body"]}
                       for row in data]
    return probe.handle(orders, context)
"""
CHAIN = {"order": ["m"], "m": ["seen"]}


def pack(folder, name, dag, store="store", **models):
    """The model `m` is the probe, whose order may also come as bytes."""
    (folder / "node.py").write_text(MODEL)
    archive(folder, "node", folder / "node.py", extra=[PROBE])
    (folder / "functions.py").write_text(FUNCTIONS)
    spec = {"models": {"m": {"url": "node.mar"}} | models, "dag": dag}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    (folder / store).mkdir(exist_ok=True)
    files = {"spec_file": str(folder / "spec.yaml"), "handler": str(folder / "functions.py"), "extra_files": None}
    arguments = argparse.Namespace(workflow_name=name, export_path=str(folder / store), force=True, **files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(folder / "packed"))  # It stages its files there, by the workflow's name.
        package_workflow(arguments, WorkflowExportUtils.generate_manifest_json(arguments))
    return f"{name}.war"


def register(client, url, **parameters):
    return client.management.post("/workflows", params={"url": url, **parameters})


def run(client, name="flow", **order):
    return client.inference.post(f"/wfpredict/{name}", json=order)


def names(client, kind):
    return [each[f"{kind}Name"] for each in client.management.get(f"/{kind}s").json()[f"{kind}s"]]


@pytest.fixture
def flow(shared_server, client):
    def flow(dag, expect=200, **models):
        response = register(client, pack(shared_server[0], "flow", dag, **models))
        assert response.status_code == expect, response.text
        return response.json()

    yield flow
    for name in names(client, "workflow"):
        client.management.delete(f"/workflows/{name}").raise_for_status()


def test_a_chain_is_registered_run_described_and_removed(client, flow):
    settings = {"batch-size": 3, "max-batch-delay": 7, "m": {"url": "node.mar", "max-workers": 2, "batch-size": 4}}
    assert flow(CHAIN, **settings) == {"status": "Workflow flow has been registered and scaled successfully."}
    answer = run(client, **{"return": {"a": 1}})
    assert (answer.json(), answer.headers["content-type"]) == ({"body": ["bytearray", {"a": 1}]}, "application/json")
    traced = run(client, header="X-Request-ID")
    assert traced.json()["body"][1] == [traced.headers["x-request-id"]]
    assert run(client, stream=["[1", ",2"], **{"return": "]"}).json()["body"][1] == [1, 2]
    described = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 3, "maxBatchDelay": 7}
    listed = {"workflowName": "flow", "workflowUrl": "flow.war"}
    assert client.management.get("/workflows").json() == {"workflows": [listed]}
    assert client.management.get("/workflows/flow").json() == [
        listed | described | {"workflowDag": "{order=[m], m=[seen]}"}
    ]
    assert names(client, "model") == ["flow__m", "flow__order", "flow__seen"]
    assert [client.describe("flow__m")[each] for each in described] == [1, 2, 4, 7]
    assert [client.describe("flow__seen")[each] for each in described] == [1, 1, 1, 0]
    assert register(client, "flow.war").json()["message"] == "Workflow flow is already registered."
    assert "Unregister the workflow" in client.management.delete("/models/flow__m").json()["message"]
    assert client.register("node.mar", model_name="flow__m").status_code == 409
    assert client.management.delete("/workflows/flow").json() == {"status": 'Workflow "flow" unregistered'}
    assert names(client, "model") == names(client, "workflow") == []
    for gone in run(client), client.management.get("/workflows/flow"), client.management.delete("/workflows/flow"):
        assert (gone.status_code, gone.json()["type"]) == (404, "WorkflowNotFoundException")


def test_branches_run_at_once_and_results_go_by_the_nodes_names(client, flow, tmp_path):
    flow({"order": ["left", "right", "m"], "left": ["seen"], "right": ["seen"]})
    met = {"left": ["bytearray", {"met": "right"}], "right": ["bytearray", {"met": "left"}]}
    assert run(client, folder=str(tmp_path), **{"return": "text"}).json() == {"seen": met, "m": "text"}


def test_a_node_runs_again_only_if_it_may(shared_server, client, flow, tmp_path):
    flow({"m": []})
    patient = {"retry-attempts": 2, "timeout-ms": 300}
    register(client, pack(shared_server[0], "patient", {"m": []}, **patient)).raise_for_status()
    register(client, pack(shared_server[0], "idempotent", {"fails": []})).raise_for_status()
    for number, (name, order, status, words, count) in enumerate(
        [
            ("flow", {"raise": "x"}, 500, "Error executing m, in 1 attempt: Prediction failed", 1),
            ("idempotent", {}, 500, "in 2 attempts", 2),
            ("patient", {"raise": "x"}, 500, "in 3 attempts", 3),
            ("patient", {"patient": 1}, 500, "within timeout-ms, 300", 3),
            ("patient", {"refuse": 422}, 422, "The node m refused the request: not today", 1),
        ]
    ):
        answer = run(client, name, note=str(note := tmp_path / str(number)), **order)
        assert answer.status_code == status and words in answer.json()["message"], answer.text
        assert len(runs(note)) == count


def test_a_client_that_leaves_frees_the_nodes_and_a_removal_waits_for_one_that_stays(client, flow, tmp_path):
    flow(CHAIN, **{"timeout-ms": 600_000})
    url, order = "/wfpredict/flow", {"patient": 1}
    with pytest.raises(httpx.ReadTimeout):
        client.inference.post(url, json=order, timeout=0.3)
    for milliseconds, status in ("100", 504), ("soon", 400):
        late = client.inference.post(url, json=order, headers={"X-Request-Timeout-Ms": milliseconds})
        assert late.status_code == status
    note, gate = tmp_path / "note", tmp_path / "gate"
    with ThreadPoolExecutor() as pool:
        staying = pool.submit(run, client, note=str(note), until=str(gate), **{"return": [5]})
        client.wait_for(note.exists)
        removal = pool.submit(client.management.delete, "/workflows/flow")
        client.wait_for(lambda: names(client, "model") == ["flow__seen"])
        assert register(client, "flow.war").status_code == 409
        gate.touch()
        assert staying.result().json() == {"body": ["bytearray", [5]]} and removal.result().status_code == 200


@pytest.mark.parametrize(
    "dag, models, status, words",
    [
        ({"order": ["m"], "m": ["seen"], "seen": ["m"]}, {}, 400, "cycle: m -> seen -> m"),
        ({"m": ["sean"]}, {}, 400, "sean is neither under `models` nor a function of functions.py"),
        ({"m": "seen"}, {}, 400, "dag.m must be a list"),
        ({"m": [True]}, {}, 400, "Put it in quotes"),
        ({"m": ["a/b"]}, {}, 400, "The node's name 'a/b'"),
        ({}, {}, 400, "needs a `dag`"),
        ({"m": [f"n{number}" for number in range(64)]}, {}, 400, "65 nodes, and a workflow may have 64"),
        (CHAIN, {"m": {"url": "node.mar", "note": "x" * 2**20}}, 400, "spec.yaml is larger than 1 MiB"),
        (CHAIN, {"batch_size": 2}, 400, "Did you mean batch-size?"),
        (CHAIN, {"m": {"url": "node.mar", "timeout-ms": 0}}, 400, "models.m: timeout-ms"),
        (CHAIN, {"m": {"batch-size": 2}}, 400, "with a `url`"),
        (CHAIN, {"m": {"url": "none.mar"}}, 500, "flow__m: Model not found at: none.mar"),
        (CHAIN, {"m": {"url": "../store/node.mar"}}, 500, "Relative path is not allowed"),
        (CHAIN, {"m": {"url": "http://127.0.0.1:9/node.mar"}}, 500, "does not match any allowed URL"),
        ({"m": ["broken"]}, {}, 500, "RuntimeError: it cannot load"),
    ],
)
def test_a_failed_registration_says_why_and_leaves_nothing(client, flow, dag, models, status, words):
    assert words in flow(dag, expect=status, **models)["message"]
    assert names(client, "model") == names(client, "workflow") == []


def test_archives_and_names_that_cannot_be_taken(shared_server, client, flow, deploy):
    deploy("flow__m", minWorkers=0, version="7")
    assert "cannot both be named flow__m" in flow(CHAIN, expect=409)["message"]
    assert names(client, "model") == ["flow__m"]
    with zipfile.ZipFile(shared_server[0] / "store/outside.war", "w") as file:
        file.writestr("WAR-INF/MANIFEST.json", json.dumps({"workflow": {"workflowName": "a", "specFile": "../a"}}))
    for url, status, words in [
        ("", 400, "url is required"),
        ("none.war", 404, "Workflow not found at: none.war"),
        ("../store/flow.war", 404, "Relative path"),
        (f"file://{shared_server[0]}/store/flow.war", 404, "allowed URL"),
        ("node.mar", 400, "has no WAR-INF/MANIFEST.json"),
        ("outside.war", 400, "specFile must name a file of the archive"),
    ]:
        answer = register(client, url)
        assert answer.status_code == status and words in answer.json()["message"], answer.text


def test_a_saved_workflow_opens_behind_the_keys_and_without_the_model_api(tmp_path):
    pack(tmp_path, "flow", {"m": []})
    shutil.copy(Path(__file__).with_name("state-2-workflows.json"), tmp_path / "store/.kiln-state.json")
    with serving(tmp_path, "--model-store", "store") as client:
        assert "A workflow is left out. gone.war" in client.server.log
        for api, path in (client.inference, "/wfpredict/saved"), (client.management, "/workflows"):
            assert api.get(path).json()["type"] == "InvalidKeyException"
        client.inference.headers.update(key(tmp_path, "inference"))
        client.management.headers.update(key(tmp_path, "management"))
        assert run(client, "saved", **{"return": [1]}).json() == [1]
        assert [client.describe("saved__m")[each] for each in ("maxWorkers", "responseTimeout")] == [3, 9]
        refused = register(client, "flow.war"), client.management.delete("/workflows/saved")
        assert [each.status_code for each in refused] == [405, 405]


def test_a_workflow_survives_a_restart_with_its_downloads_and_its_nodes_workers(tmp_path):
    pages = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "store")
    with http.server.HTTPServer(("127.0.0.1", 0), pages) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{files.server_port}"
        arguments = "--set", f"allowed_urls={site}/.*", "--workflow-store", "later"
        with serving_store(tmp_path, *arguments) as client:
            assert register(client, "flow.war").status_code == 404
            pack(tmp_path, "flow", {"m": ["seen"]}, m={"url": f"{site}/node.mar"})
            (tmp_path / "later").mkdir()
            given = {"url": f"{site}/flow.war", "workflow_name": "renamed"}
            client.management.post("/workflows", json=given).raise_for_status()
            client.management.put("/models/renamed__seen?min_worker=1&max_worker=5").raise_for_status()
        files.shutdown()
    with serving_store(tmp_path, *arguments) as client:
        assert run(client, "renamed", **{"return": [1]}).json() == {"body": ["bytearray", [1]]}
        assert client.describe("renamed__seen")["maxWorkers"] == 5
        client.management.delete("/workflows/renamed").raise_for_status()
    assert not list(tmp_path.glob("*/.downloads/*"))
    state = json.loads((tmp_path / "store/.kiln-state.json").read_text())
    assert not state["models"] and "workflows" not in state


def test_every_router_knows_a_workflow_and_so_does_the_next_master(tmp_path):
    url, secret = pack(tmp_path, "flow", {"m": ["seen"]}, "flows"), {"KILN_CLUSTER_SECRET": "s" * 16}
    stores = "--model-store", "store", "--workflow-store", "flows", "--ncs"
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(serving(tmp_path, *stores, *OPEN, "--servers", 1, environment=secret))
        master = first.server.addresses["master"]
        second = stack.enter_context(serving(tmp_path, "--join", master, *OPEN, environment=secret))
        register(second, url).raise_for_status()
        os.kill(pid := first.status()["master"]["pid"], signal.SIGKILL)
        for client in first, second:
            assert run(client, **{"return": [1]}).json() == {"body": ["bytearray", [1]]}
        first.wait_for(lambda: first.status()["master"]["pid"] != pid)
        assert run(first, **{"return": [2]}).json() == {"body": ["bytearray", [2]]}
        first.management.delete("/workflows/flow").raise_for_status()
        second.wait_for(lambda: names(second, "workflow") == names(second, "model") == [])
