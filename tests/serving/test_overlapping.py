"""Requests that overlap in one worker, sequences, and a handler's own routes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.serving.harness import HANDLERS, runs
from torchkiln.serving import route
from torchkiln.serving.errors import SettingError
from torchkiln.serving.instance.bodies import encode


@pytest.fixture
def deploy_as(deploy):
    return lambda name, **config: deploy(handler=f"{HANDLERS / 'overlapping.py'}:{name}", **config)


def post(client, headers=None, timeout=60, **order):
    return client.inference.post("/predictions/probe", json=order, headers=headers, timeout=timeout)


def three_at_once(client, **order):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda name: post(client, {"name": name}, **order), "abc"))


@pytest.mark.slow
def test_concurrent_calls_overlap_and_each_has_its_own_context(client, deploy_as, tmp_path):
    deploy_as("threads", kiln={"concurrency": 4}, responseTimeout=1)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(post, client, crawl=15)  # Past responseTimeout, but it shows signs of life.
        for _ in range(30):  # Past the end of the ledger's ring, and so past the slow one's slot.
            assert [each.json()[0] for each in three_at_once(client, meet=1)] == list("abc")
    assert slow.result().status_code == 200
    with pytest.raises(httpx.ReadTimeout):
        post(client, timeout=0.2, until_abandoned=str(flag := tmp_path / "flag"))
    client.wait_for(lambda: flag.exists() and flag.read_text())
    assert flag.read_text() == "True"


@pytest.mark.slow
@pytest.mark.parametrize("is_idempotent", [True, False])
def test_a_concurrent_worker_that_dies_loses_only_what_may_not_run_again(client, deploy_as, tmp_path, is_idempotent):
    deploy_as("threads", kiln={"concurrency": 2, "idempotent": is_idempotent})
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(post, client, note=str(note := tmp_path / "ran"), crawl=4) for _ in range(3)]
        client.wait_for(lambda: len(runs(note)) == 2 and client.waiting() == 1)
        os.kill(client.pids()[0], signal.SIGKILL)
    assert sorted(each.result().status_code for each in answers) == ([200] * 3 if is_idempotent else [200, 500, 500])
    assert post(client, exit=1).status_code == 500 and post(client).status_code == 200


def test_async_handlers_overlap_and_are_cancelled(client, deploy_as, tmp_path):
    deploy_as("Waiter", asyncCommunication=True)
    with pytest.raises(httpx.ReadTimeout):
        post(client, timeout=0.2, cancelled=str(flag := tmp_path / "flag"))
    client.wait_for(flag.exists)
    answers = three_at_once(client)
    assert [each.text for each in answers] == list("abc")
    assert all(f"[{each.headers['x-request-id']}] They have met." in client.server.log for each in answers)
    assert post(client, exit=1).json()["message"] == "Worker died."


def test_a_concurrent_call_takes_one_request(deploy_as):
    with pytest.raises(SettingError, match="Remove batchSize"):
        deploy_as("threads", kiln={"concurrency": 2}, batchSize=2)


def test_under_continuous_batching_requests_join_and_leave_between_steps(client, deploy_as):
    deploy_as("steps", continuousBatching=True, batchSize=2)
    with client.inference.stream("POST", "/predictions/probe", json={"from": 10**6}) as endless:
        assert next(chunks := endless.iter_text()).startswith("999999/1 ")
        assert post(client, **{"from": 3}).text == "2/2 1/2 0/2 "
        assert any("/2 " in chunk for chunk in chunks)
    client.wait_for(lambda: post(client, **{"from": 1}).text == "0/1 ")


def step(client, sequence, **order):
    return post(client, {"TS_Request_Sequence_Id": sequence}, **order)


def test_a_sequence_keeps_its_worker_and_its_order_and_shares_batches_with_others(client, deploy_as):
    deploy_as("sequences", sequenceBatching=True, minWorkers=2, batchSize=3)
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda name: (name, step(client, name, sleep=0.01).json()), "abcd" * 6))
    for wanted in "abcd":
        own = [answer for name, answer in answers if name == wanted]
        assert sorted(each["count"] for each in own) == [1, 2, 3, 4, 5, 6] and len({each["pid"] for each in own}) == 1
    batches = [answer["batch"] for _, answer in answers]
    assert all(len(set(each)) == len(each) for each in batches) and max(map(len, batches)) > 1
    assert len({answer["pid"] for _, answer in answers}) == 2

    opened = post(client)
    assert opened.json()["starts"] == "true"
    assert step(client, opened.headers["ts_request_sequence_id"]).json()["count"] == 2


def test_a_sequence_never_goes_on_without_its_state(client, deploy_as):
    deploy_as("sequences", sequenceBatching=True)
    os.kill(victim := step(client, "a").json()["pid"], signal.SIGKILL)
    client.wait_for(lambda: client.pids() not in ([], [victim]))
    assert [step(client, "a").status_code for _ in range(2)] == [410, 410]
    again = post(client, {"ts_request_sequence_id": "a", "ts_request_sequence_start": "True"})
    assert again.json()["count"] == 1 and step(client, "a").json()["count"] == 2


def test_sequences_are_limited_and_end_by_their_header_or_by_idling(client, deploy_as):
    deploy_as("sequences", sequenceBatching=True, maxNumSequence=1, sequenceMaxIdleMSec=500)
    client.management.get("/models/probe?customized=true")
    assert client.inference.post("/predictions/probe", json=7).status_code == 503  # Neither leaves a sequence open.
    assert step(client, "a").status_code == 200 and "maxNumSequence" in step(client, "b").text
    assert step(client, "a", end=1).status_code == step(client, "b").status_code == 200
    since = time.monotonic()
    client.wait_for(lambda: step(client, "c").status_code == 200)
    assert time.monotonic() - since > 0.4


def test_a_handlers_own_routes(client, deploy_as):
    deploy_as("Routed")
    http = client.inference
    assert http.get("/routes/probe/labels?limit=3").json() == {"limit": 3}
    assert http.put("/predictions/probe/1.0/labels/new", json=["cat"]).json() == ["cat"]
    assert (http.post("/routes/probe/labels").status_code, http.get("/routes/probe/other").status_code) == (405, 404)
    assert post(client, {"url_path": "labels", "URL_PATH": "labels"}).text == "predicted"


def test_any_other_handler_gets_the_path_as_a_header(client, deploy):
    deploy()
    answer = client.inference.post("/predictions/probe/1.0/v1/chat/completions", json={"header": "url_path"})
    assert answer.json() == ["v1/chat/completions"] and answer.headers["content-type"] == "application/json"
    assert client.inference.post("/v1/rerank", json={"model": "probe", "header": "url_path"}).json() == ["v1/rerank"]


@pytest.mark.parametrize("arguments", [[len], ["a b"], ["{id}"], ["a", "FETCH"], ["a", []]])
def test_a_route_that_could_never_be_reached_is_refused(arguments):
    with pytest.raises(ValueError, match="route"):
        route(*arguments)


def test_numpys_arrays_and_numbers_are_sent_as_json():
    assert encode({"a": np.eye(1, dtype="float32"), "b": np.int64(2)}) == encode({"a": [[1.0]], "b": 2})
    assert encode(np.arange(2)) == encode([0, 1])
