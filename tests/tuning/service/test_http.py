"""The service, as a client in any language meets it."""

import re

import httpx
import pytest

from torchkiln.tuning import Float, Study
from torchkiln.tuning.service import Service
from torchkiln.tuning.service.guards import MAX_BYTES

JSON = {"Content-Type": "application/json"}
X = '"x": {"kind": "Float", "conditions": {}, "low": 0, "high": 1}'


@pytest.fixture
def client(http):
    with httpx.Client(base_url=http, trust_env=False) as client:
        client.post("/api/define?study=s", content=f'{{"space": {{{X}}}}}', headers=JSON).raise_for_status()
        assert client.post("/api/claim?study=s", json={"params": {"x": 0.5}}).json()["number"] == 0
        yield client


def test_a_trial_by_plain_requests(client, sqlite):
    assert client.post("/api/update?study=s&number=0", json={"step": 3, "value": 2}).json() == "running"
    assert client.post("/api/update?study=s&number=0", json={"state": "completed", "value": 1}).json() == "running"
    best = Study.load("s", sqlite).best
    assert (best.params, best.value, best.curve) == ({"x": 0.5}, 1, {3: 2})
    assert client.get("/api/analysis?study=s").json()["pareto"] == [0]


def test_a_bad_request_is_explained_and_changes_nothing(client):
    before, update = client.get("/api/changes?study=s").json(), "update?study=s&number=0"
    for path, body, status, words in [
        ("claim?study=s", "{", 400, "not valid JSON"),
        ("claim?study=s", b'{"worker": "\xff"}', 400, "not valid JSON"),
        ("claim?study=s", r'{"params": {"x": "\ud800"}}', 400, "not valid JSON"),
        ("claim?study=s", "[" * 100_000, 400, "not valid JSON"),
        ("claim?study=s", '{"params": {"x": ' + "[" * 40 + "]" * 40 + "}}", 400, "nested more than 32 deep"),
        ("claim?study=s", '{"params": {"x": NaN}}', 400, "finite"),
        ("claim?study=s", '{"params": {"x": 1e999}}', 400, "finite"),
        ("claim?study=s", " " * (MAX_BYTES + 1), 413, "at most 8 MiB"),
        ("claim?study=s", iter([b" " * MAX_BYTES, b"{}"]), 413, "at most 8 MiB"),
        ("claim?study=s", "[]", 422, "body: "),
        ("claim?study=s", '{"leese": 1}', 422, "leese: Extra"),
        ("claim", "{}", 422, "study: Field required"),
        ("claim?study=%00", "{}", 422, "printable text"),
        ("claim?study=other", "{}", 404, "no study named 'other'"),
        ("update?study=s&number=7", "{}", 422, "no trial 7"),
        (f"update?study=s&number={2**70}", "{}", 422, "number: "),
        (update, f'{{"step": {2**70}, "value": 1}}', 422, "step: "),
        (update, '{"value": {"loss": 1}}', 422, "must be a number"),
        (update, r'{"note": "\u0000"}', 422, "NUL"),
        (update, '{"state": "done"}', 422, "state: "),
        ("define?study=s", f'{{"space": {{{X}}}, "goal": "maximize"}}', 422, "has the goal 'minimize'"),
        ("define?study=t", f'{{"space": {{{X}}}, "seed": -1}}', 422, "seed: "),
        ("define?study=t", '{"space": {"x": {"kind": "Real", "conditions": {}}}}', 422, "Real"),
        ("define?study=t", '{"space": {"x": {"kind": "Float"}}}', 422, "conditions"),
        ("studies", "{}", 405, "Not Allowed"),
    ]:
        response = client.post(f"/api/{path}", content=body, headers=JSON)
        assert response.status_code == status and words in response.json()["message"], (path, response.text)
    assert client.get("/api/changes?study=s").json() == before
    assert len(client.get("/api/studies").json()) == 1


def test_a_web_page_cannot_drive_it(client):
    for host in "rebound.example", "localhost.example:80", "127.0.0.1.example", "[::1.example", "":
        assert client.get("/api/studies", headers={"Host": host}).status_code == 403
    for host in "localhost:1", "LOCALHOST", "[::1]:80", "127.0.0.1":
        assert client.get("/api/studies", headers={"Host": host}).status_code == 200
    for headers in {}, {"Content-Type": "text/plain; application/json"}, {"Content-Type": "multipart/form-data"}:
        assert client.post("/api/claim?study=s", content="{}", headers=headers).status_code == 415
    asking = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in client.options("/api/claim?study=s", headers=asking).headers


def test_a_token_guards_every_operation(serve, sqlite):
    Study("s", {"x": Float(0, 1)}, storage=sqlite)
    with httpx.Client(base_url=serve(sqlite, token="sesame").url, trust_env=False) as client:
        paths = client.get("/openapi.json", headers={"Authorization": "Bearer sesame", "Host": "lab"}).json()["paths"]
        for path, [method] in [*paths.items(), ("/openapi.json", ["get"])]:
            for given in b"", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same":
                response = client.request(method, f"{path}?study=s", json={}, headers={"Authorization": given})
                assert response.status_code == 401


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
@pytest.mark.parametrize("token", [None, ""])
def test_it_does_not_start_beyond_loopback_without_a_token(host, token, sqlite, tmp_path, monkeypatch):
    monkeypatch.delattr("socket.create_server")  # Should the check ever fail, nothing is exposed.
    with pytest.raises(ValueError, match="needs a token"):
        Service(sqlite, host, token=token)
    assert not list(tmp_path.iterdir())


def test_the_openapi_spec_is_whole(client):
    response = client.get("/openapi.json")
    spec = response.json()
    assert set(re.findall(r'"\$ref":"#/components/schemas/(\w+)"', response.text)) == set(spec["components"]["schemas"])
    update = spec["paths"]["/api/update"]["post"]
    assert [(each["name"], each["required"]) for each in update["parameters"]] == [("study", True), ("number", True)]
    assert update["requestBody"]["content"]["application/json"]["schema"] == {"$ref": "#/components/schemas/Update"}
