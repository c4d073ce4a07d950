"""Workers die, hang and are taken away, clients leave, and the load is too much."""

import asyncio
import contextlib
import itertools
import json
import os
import queue
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from tests.serving.harness import IDEMPOTENT, PROBE, archive, runs, serving_store
from torchkiln.serving.frontend.grpc.descriptors import MESSAGES

pytestmark = pytest.mark.slow

CONVERSE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/StreamPredictions2"
MANAGE = "/org.pytorch.serve.grpc.management.ManagementAPIsService/"
STATE = "store/.kiln-state.json"


def grpc_channel(client, api):
    return grpc.insecure_channel(client.server.addresses[f"gRPC {api}"], [("grpc.enable_http_proxy", 0)])


@pytest.mark.parametrize("workers, batch_size", [(1, 1), (2, 4)])
def test_killing_a_worker_under_load_fails_no_request(client, deploy, workers, batch_size):
    deploy(minWorkers=workers, batchSize=batch_size, kiln=IDEMPOTENT)
    with client.under_load(sleep=0.002 * (workers - 1)) as answers:
        os.kill(victim := client.pids()[0], signal.SIGKILL)
        client.wait_for(lambda: len(pids := client.pids()) == workers and victim not in pids)
        client.wait_for(lambda: len({answer["pid"] for answer in answers}) == workers + 1)


def test_scaling_under_load_fails_no_request(client, deploy):
    deploy(minWorkers=3, batchSize=2)
    with client.under_load(sleep=0.005):
        for workers in 1, 2:
            assert client.management.put(f"/models/probe?min_worker={workers}&synchronous=true").status_code == 200
            assert len(client.describe()["workers"]) == workers


def test_switching_and_removing_the_default_version_under_load_fails_no_request(client, deploy):
    deploy()
    deploy(version="2.0")
    with client.under_load(sleep=0.005) as answers:
        assert client.management.put("/models/probe/2.0/set-default").status_code == 200
        assert client.management.delete("/models/probe/1.0").status_code == 200
    assert (answers[0]["version"], answers[-1]["version"]) == ("1.0", "2.0")


def test_the_default_changes_only_once_the_new_version_has_a_worker(client, deploy):
    deploy()
    deploy(version="2.0", minWorkers=0, load_seconds=1)
    client.management.put("/models/probe/2.0?min_worker=1")
    client.management.put("/models/probe/2.0/set-default")
    assert client.pids() and client.describe()["modelVersion"] == "2.0"


@pytest.mark.parametrize("method, query", [("PUT", "?min_worker=0&synchronous=true"), ("DELETE", "")])
def test_a_model_that_goes_away_first_answers_its_queue(client, deploy, tmp_path, method, query):
    deploy()
    with ThreadPoolExecutor() as pool, client.blocked(tmp_path) as enqueue:
        queued = [enqueue(who=number) for number in range(3)]
        change = pool.submit(client.management.request, method, f"/models/probe{query}")
        client.wait_for(
            lambda: (found := client.management.get("/models/probe")).is_error or not found.json()[0]["maxWorkers"]
        )
        assert client.ask().status_code in (404, 503) and not change.done()
    assert [each.result().json()["who"] for each in queued] == [0, 1, 2] and change.result().status_code == 200


@pytest.mark.parametrize(
    "poison, status, message",
    [
        ({"raise": "oops"}, 503, "Prediction failed"),
        ({"refuse": 422}, 422, "not today"),
        ({"not_a_list": 1}, 503, "Invalid model predict output"),
        ({"unsendable": 1}, 503, "Unsupported model output data type."),
        ({"crash": 1}, 500, "Worker died."),
    ],
)
def test_a_poisoned_request_fails_alone(client, deploy, tmp_path, poison, status, message):
    deploy(batchSize=8, kiln=IDEMPOTENT)
    with client.blocked(tmp_path) as enqueue:
        first, bad, last = enqueue(who=1), enqueue(note=str(tmp_path / "runs"), **poison), enqueue(who=2)
    assert (bad.result().status_code, bad.result().json()["message"]) == (status, message)
    assert [first.result().json()["who"], last.result().json()["who"]] == [1, 2]
    assert "crash" not in poison or len((tmp_path / "runs").read_text().split()) == 2


@pytest.mark.parametrize("poison", [{"raise": "oops"}, {"refuse": 422}, {"crash": 1}])
def test_a_users_handler_runs_a_request_at_most_once(client, deploy, tmp_path, poison):
    deploy(batchSize=2)
    notes = [tmp_path / name for name in ("innocent", "bad", "waiting")]
    with client.blocked(tmp_path) as enqueue:
        futures = [enqueue(note=str(note), **order) for note, order in zip(notes, [{}, poison, {}])]
    innocent, bad, waiting = (each.result() for each in futures)
    assert innocent.status_code == bad.status_code == (500 if "crash" in poison else 503)
    assert "not today" not in innocent.text and waiting.status_code == 200
    assert [len(runs(note)) for note in notes] == [1, 1, 1]


def test_a_returned_refusal_is_for_one_request_of_a_batch(client, deploy, tmp_path):
    deploy(batchSize=2)
    with client.blocked(tmp_path) as enqueue:
        good, bad = enqueue(who=1), enqueue(decline=422)
    assert good.result().json()["batch"] == 2
    assert (bad.result().status_code, bad.result().json()["message"]) == (422, "not this one")


def test_a_request_that_a_dead_worker_had_not_started_moves_to_the_next(client, deploy, tmp_path):
    deploy("moved")
    os.kill(worker := client.pids("moved")[0], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(client.ask, "moved", note=str(tmp_path / "note")) for _ in range(2)]
        client.wait_for(lambda: client.waiting("moved") == 1)  # So the other has been sent.
        os.kill(worker, signal.SIGKILL)
    assert [each.result().status_code for each in futures] == [200, 200] and len(runs(tmp_path / "note")) == 2


def test_work_that_was_sent_ahead_runs_at_most_once_when_workers_are_killed(client, deploy, tmp_path):
    deploy()
    statuses, stop = {}, threading.Event()

    def send(thread):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            note = tmp_path / f"{thread}-{number}"
            statuses[note] = client.ask(note=str(note)).status_code

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(send, thread) for thread in range(8)]
        try:
            for _ in range(2):
                goal = len(statuses) + 100
                client.wait_for(lambda goal=goal: len(statuses) > goal)
                os.kill(client.pids()[0], signal.SIGKILL)
        finally:
            stop.set()
    for future in futures:
        future.result()
    assert sum(each != 200 for each in statuses.values()) <= 2
    assert all(len(runs(note)) in ((1,) if status == 200 else (0, 1)) for note, status in statuses.items())


def test_a_call_that_kills_the_worker_fails_no_other_call_of_its_batch(client, deploy, tmp_path):
    (handler := tmp_path / "apart.py").write_text(
        PROBE.read_text() + "\nbatch_keys = lambda rows: [None for _ in rows]"
    )
    deploy(handler=handler, batchSize=3)
    with client.blocked(tmp_path) as enqueue:
        futures = [enqueue(note=str(tmp_path / "note"), **order) for order in ({}, {"crash": 1}, {})]
    assert [each.result().status_code for each in futures] == [200, 500, 200] and len(runs(tmp_path / "note")) == 3


@pytest.mark.parametrize("order", [{"endless": 1}, {"patient": 1}])
def test_running_work_stops_when_its_client_leaves(client, deploy, tmp_path, order):
    deploy()
    worker = client.pids()[0]
    for way in "http", "pipelined", "deadline", "Predictions", "StreamPredictions", "StreamPredictions2":
        with contextlib.ExitStack() as stack:
            body = json.dumps(order | {"note": str(note := tmp_path / way)}).encode()
            if way.islower():
                connection = stack.enter_context(
                    socket.create_connection(("127.0.0.1", client.inference.base_url.port))
                )
                deadline = b"X-Request-Timeout-Ms: 500\r\n" * (way == "deadline")
                head = b"POST /predictions/probe HTTP/1.1\r\nContent-Type: application/json\r\n" + deadline
                connection.sendall(request := head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            else:
                method = stack.enter_context(grpc_channel(client, "inference")).unary_stream(
                    CONVERSE.replace("StreamPredictions2", way)
                )
                call = method(
                    MESSAGES["PredictionsRequest"](model_name="probe", input={"order": body}).SerializeToString()
                )
                stack.callback(call.cancel)
            client.wait_for(note.exists)
            if way == "pipelined":
                connection.sendall(request)
                client.waiting()  # By now the server has read it.
            elif way == "deadline":
                assert client.ask(who=1).status_code == 200
        assert client.inference.post("/predictions/probe", json={"who": 1}, timeout=30).json()["pid"] == worker, way
        assert len(runs(note)) == 1


def test_a_stream_that_will_not_stop_for_a_client_that_has_left_is_timed_out(client, deploy):
    deploy(responseTimeout=1, kiln=IDEMPOTENT)
    worker = client.pids()[0]
    with client.inference.stream("POST", "/predictions/probe", json={"endless": "stubborn"}) as response:
        next(response.iter_bytes())
    assert client.ask(who=1).json()["pid"] != worker


@pytest.mark.parametrize(("most_workers", "is_ready"), [(0, False), (1, True)])
def test_every_health_check_says_whether_a_request_would_be_served(client, deploy, most_workers, is_ready):
    deploy()
    deploy(version="2.0", minWorkers=0, maxWorkers=most_workers)
    client.management.put(f"/models/probe?min_worker=0&max_worker={most_workers}&synchronous=true").raise_for_status()
    paths = "/ping", "/v2/health/ready", "/v2/models/probe/ready", "/v2/models/probe/versions/2.0/ready"
    answers = [client.inference.get(path).is_success for path in paths]
    with grpc_channel(client, "inference") as channel:
        answers.append(b'"Healthy"' in channel.unary_unary(CONVERSE.replace("StreamPredictions2", "Ping"))(b""))
        for method, request in (
            ("ServerReady", b""),
            ("ModelReady", MESSAGES["ModelName"](name="probe").SerializeToString()),
        ):
            flag = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(request)
            answers.append(MESSAGES["Flag"].FromString(flag).value)
    assert answers == [is_ready] * 7 and client.ask().is_success == is_ready


def test_a_model_that_cannot_load_on_demand_is_unhealthy(client, deploy, tmp_path):
    deploy(minWorkers=0, maxWorkers=1, broken_by=str(tmp_path))
    assert client.ask().status_code == 503 and client.inference.get("/ping").status_code == 500


def test_a_hung_worker_is_replaced_and_its_request_runs_once_more(client, deploy, tmp_path):
    deploy(responseTimeout=0.5, kiln=IDEMPOTENT)
    assert client.ask(sleep=60, note=str(tmp_path / "runs")).json()["message"] == "Worker died."
    hung = list(map(int, (tmp_path / "runs").read_text().split()))
    assert len(set(hung)) == 2 and not any(map(psutil.pid_exists, hung))
    assert client.ask(who=1).status_code == 200 and "responseTimeout, 0.5 s" in client.server.log


def test_a_handler_that_exits_is_replaced_at_once_even_if_a_thread_lives_on(client, deploy):
    deploy()
    response = client.inference.post("/predictions/probe", json={"exit": 1}, timeout=20)
    assert response.json()["message"] == "Worker died." and client.ask(who=1).json()["who"] == 1


def test_a_worker_over_its_memory_limit_is_replaced(client, deploy):
    deploy(kiln={"memory": "150 MiB"})
    assert client.ask(hoard=300).json()["message"] == "Worker died."
    assert client.ask(who=1).status_code == 200 and "memory limit" in client.server.log


def test_a_stream_that_breaks_is_not_run_again_and_does_not_look_whole(client, deploy, tmp_path):
    deploy(kiln=IDEMPOTENT)
    for fault in "crash", "raise":
        with pytest.raises(httpx.RemoteProtocolError):
            client.ask(stream=["a"], note=str(tmp_path / fault), **{fault: "oops"})
        assert len((tmp_path / fault).read_text().split()) == 1


def test_a_client_far_behind_a_stream_holds_up_nobody_and_is_cut_off(client, deploy):
    deploy()
    order = {"stream": ["x" * 1_000_000], "repeat": 100}
    with client.inference.stream("POST", "/predictions/probe", json=order) as unread:
        assert client.ask(who=1).json()["who"] == 1
        with pytest.raises(httpx.RemoteProtocolError):
            unread.read()


def test_a_handler_that_cannot_load_shows_its_traceback(client, deploy, tmp_path):
    message = deploy(broken_by=str(tmp_path), expect=500).json()["message"]
    assert "probe.py" in message and message.endswith("RuntimeError: the weights are gone")
    assert "startupTimeout" in deploy(load_seconds=60, startupTimeout=0.3, expect=500).json()["message"]
    assert client.management.get("/models").json() == {"models": []}


def test_a_model_whose_replacement_cannot_load_refuses_at_once_and_recovers(client, deploy, tmp_path):
    deploy(broken_by=str(flag := tmp_path / "broken"), kiln=IDEMPOTENT)
    flag.touch()
    assert "the server's log says why" in client.ask(crash=1).json()["message"] and client.ask().status_code == 503
    assert "the weights are gone" in client.describe()["loadError"]
    assert client.inference.get("/ping").status_code == 500
    flag.unlink()
    client.wait_for(lambda: client.inference.get("/ping").status_code == 200)
    assert client.ask().status_code == 200


@pytest.mark.parametrize("padding", [0, 70_000])
def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(client, deploy, tmp_path, padding):
    deploy(jobQueueSize=2)
    body = b'{"note": "%s"}' % bytes(tmp_path / "ran") + b" " * padding
    request = b"POST /predictions/probe HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
    with client.blocked(tmp_path) as enqueue:
        first = enqueue(who=1)
        with socket.create_connection(("127.0.0.1", client.inference.base_url.port)) as leaver:
            leaver.sendall(request % (len(body), b""))
            client.waiting()  # By now the server waits for the body.
            client.server.process.send_signal(signal.SIGSTOP)  # So that it reads the body in one piece.
            leaver.sendall(body)
            client.server.process.send_signal(signal.SIGCONT)
            client.wait_for(lambda: client.waiting() == 2)
            assert client.ask().status_code == 503
        client.server.wait_for(lambda: client.waiting() == 1, 10)
        second = enqueue(who=2)
    assert first.result().status_code == second.result().status_code == 200 and not (tmp_path / "ran").exists()


def test_a_crash_loses_nothing_of_a_full_queue(client, deploy, tmp_path):
    deploy(jobQueueSize=3, kiln=IDEMPOTENT)
    with client.blocked(tmp_path) as enqueue:
        queued = [enqueue(who=number) for number in range(3)]
        os.kill(victim := client.pids()[0], signal.SIGKILL)
        client.wait_for(lambda: client.pids() not in ([], [victim]))
    assert [each.result().json()["who"] for each in queued] == [0, 1, 2]


def test_a_burst_that_idle_workers_can_take_needs_no_queue(client, deploy):
    deploy(minWorkers=3, jobQueueSize=1)
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", client.inference.base_url.port
        connections = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(4)]
        client.waiting()  # By now they are accepted.
        client.server.process.send_signal(signal.SIGSTOP)
        for each in connections:
            each.sendall(b"POST /predictions/probe HTTP/1.1\r\nContent-Length: 0\r\n\r\n")
        client.server.process.send_signal(signal.SIGCONT)
        assert [each.recv(12) for each in connections] == [b"HTTP/1.1 200"] * 4


def test_the_client_timeout_counts_the_wait_for_a_worker_to_load(client, deploy, tmp_path):
    deploy(minWorkers=0, maxWorkers=1, load_seconds=1, clientTimeoutInMills=2500)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.ask, sleep=2)
        client.wait_for(lambda: client.describe()["workers"])
        assert "clientTimeoutInMills" in client.ask().json()["message"] and first.result().status_code == 200


def test_job_tickets_and_client_timeouts(client, deploy, tmp_path):
    deploy("tickets", useJobTicket=True)
    deploy(clientTimeoutInMills=100)
    with client.blocked(tmp_path, "tickets"), client.blocked(tmp_path):
        assert client.ask("tickets").status_code == 503
        assert "clientTimeoutInMills" in client.ask().json()["message"]


def test_deadlines_from_the_model_a_header_and_grpc(client, deploy, tmp_path):
    deploy("hasty", kiln={"deadlineMs": 200})
    deploy()
    order = {"note": str(tmp_path / "late")}
    assert client.ask("hasty", until=str(tmp_path / "gate")).status_code == 504
    assert client.ask("hasty", **order).status_code == 504
    (tmp_path / "gate").touch()
    with client.blocked(tmp_path), grpc_channel(client, "inference") as channel:
        for timeout, status in ("50", 504), ("0", 504), ("soon", 400):
            headers = {"X-Request-Timeout-Ms": timeout}
            assert client.inference.post("/predictions/probe", json=order, headers=headers).status_code == status
        request = MESSAGES["PredictionsRequest"](model_name="probe", input={"order": json.dumps(order).encode()})
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            channel.unary_unary(CONVERSE.replace("StreamPredictions2", "Predictions"))(request.SerializeToString(), 0.2)
        client.wait_for(lambda: client.waiting() == 0)
    client.wait_for(lambda: client.ask("hasty").status_code == client.ask().status_code == 200)
    assert not (tmp_path / "late").exists()
    assert [each["readyWorkers"] for each in client.status()["models"]] == [1, 1]


def test_under_ten_times_its_capacity_memory_stays_flat_and_it_recovers(client, deploy):
    deploy(jobQueueSize=10)
    seconds_each, body = 0.02, b'{"sleep": 0.02, "return": 1, "padding": "%s"}' % (b"x" * 50_000)
    head = b"POST /predictions/probe HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"

    async def send():
        reader, writer = await asyncio.open_connection("127.0.0.1", client.inference.base_url.port)
        writer.write(head % len(body) + body)
        status = int((await reader.readline()).split()[1])
        writer.close()
        return status

    async def flood(count):
        """Requests go out on a schedule, whether or not earlier ones have been answered."""
        started, sent = time.monotonic(), []
        for number in range(count):
            await asyncio.sleep(started + number * seconds_each / 10 - time.monotonic())
            sent.append(asyncio.create_task(send()))
        return await asyncio.gather(*sent)

    def memory():
        return sum(each.memory_info().rss for each in client.server.processes())

    asyncio.run(flood(500))
    before, statuses = memory(), asyncio.run(flood(2000))
    assert set(statuses) == {200, 503} and statuses.count(503) > 1000
    assert memory() - before < 15 << 20  # 100 MB were sent.
    assert client.ask().status_code == 200 and client.waiting() == 0


def test_sigterm_drains_and_leaves_nothing_behind(tmp_path):
    with serving_store(tmp_path, "--models", archive(tmp_path, "probe")) as client:
        family = client.server.processes()
        with client.blocked(tmp_path) as enqueue:
            queued = [enqueue(who=number) for number in range(3)]
            client.server.process.terminate()
            client.wait_for(lambda: "Stopping" in client.server.log)
        assert [each.result().json()["who"] for each in queued] == [0, 1, 2]
        assert {each.result().headers["connection"] for each in queued} == {"close"}
        assert client.server.process.wait(30) == 0 and not any(each.is_running() for each in family)


def test_workers_end_when_the_server_is_killed_even_if_they_hang(tmp_path):
    with serving_store(tmp_path, "--models", archive(tmp_path, "probe")) as client, ThreadPoolExecutor() as pool:
        worker = psutil.Process(client.pids()[0])
        pool.submit(client.ask, note=str(tmp_path / "began"), sleep=100)
        client.wait_for((tmp_path / "began").exists)
        client.server.process.kill()
        assert not psutil.wait_procs([worker], 10)[1] or worker.status() == psutil.STATUS_ZOMBIE


def test_a_drain_ends_at_a_second_signal_whatever_the_clients_do(tmp_path):
    with serving_store(tmp_path, "--models", archive(tmp_path, "probe")) as client, ThreadPoolExecutor() as pool:
        with (
            socket.create_connection(("127.0.0.1", client.inference.base_url.port)) as stalled,
            grpc_channel(client, "inference") as channel,
        ):
            stalled.sendall(b"POST /predictions/probe HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf")
            orders = queue.SimpleQueue()
            orders.put(MESSAGES["PredictionsRequest"](model_name="probe").SerializeToString())
            next(conversation := channel.stream_stream(CONVERSE)(iter(orders.get, None)))
            running = pool.submit(client.ask, note=str(tmp_path / "began"), sleep=100)
            client.wait_for((tmp_path / "began").exists)
            client.server.process.terminate()
            client.wait_for(lambda: "Stopping" in client.server.log)
            client.server.process.terminate()
            try:
                assert client.server.process.wait(10) == 0
            finally:
                orders.put(None)
                conversation.cancel()
        assert running.result().json()["message"] == "The model was stopped before it answered."


def test_a_drain_ends_at_its_timeout_with_an_answer(tmp_path):
    arguments = "--models", archive(tmp_path, "probe"), "--set", "unregister_model_timeout=0.5"
    with serving_store(tmp_path, *arguments) as client, ThreadPoolExecutor() as pool:
        running = pool.submit(client.ask, note=str(tmp_path / "began"), sleep=100)
        client.wait_for((tmp_path / "began").exists)
        client.server.process.terminate()
        assert running.result().status_code == 503 and client.server.process.wait(10) == 0


def test_sigterm_while_a_model_loads(tmp_path):
    with serving_store(tmp_path) as client:
        client.register(archive(tmp_path, "probe", load_seconds=100), synchronous=False)
        family = client.server.processes()
        client.server.process.terminate()
        assert client.server.process.wait(10) == 0 and len(family) == 2 and not family[1].is_running()


def test_a_management_call_is_carried_out_even_if_its_client_stops_waiting(shared_server, client, deploy, tmp_path):
    def call_and_leave(method, kind, **fields):
        with grpc_channel(client, "management") as channel, pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            channel.unary_unary(MANAGE + method)(MESSAGES[kind](**fields).SerializeToString(), timeout=0.5)

    url = archive(shared_server[0], "probe", load_seconds=1)
    call_and_leave("RegisterModel", "RegisterModelRequest", url=url, synchronous=True)
    client.server.wait_for(lambda: (state := shared_server[0] / STATE).exists() and url in state.read_text(), 10)
    with client.blocked(tmp_path):
        call_and_leave("UnregisterModel", "ModelName", name="probe")
    client.server.wait_for(lambda: client.register(url).status_code == 200, 10)


def test_management_calls_at_random_and_at_once_leave_the_server_whole(shared_server, client):
    urls = {each: archive(shared_server[0], "probe", version=each, file=f"{each}.mar") for each in "12"}

    def act(seed):
        draw = random.Random(seed)
        version, wait = draw.choice("12"), draw.choice(["true", "false"])
        return draw.choice(
            [
                lambda: client.register(urls[version], synchronous=wait),
                lambda: client.management.delete(f"/models/probe/{version}"),
                lambda: client.management.put(f"/models/probe/{version}?min_worker={seed % 3}&synchronous={wait}"),
                lambda: client.management.put(f"/models/probe/{version}/set-default"),
                lambda: client.management.get("/models/probe/all"),
                lambda: client.ask(sleep=0.05),
            ]
        )().status_code

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(act, range(200))) <= {200, 202, 403, 404, 409, 503}
    for version, url in urls.items():
        client.register(url)
        client.management.put(f"/models/probe/{version}?min_worker=1&synchronous=true")
        assert client.ask(f"probe/{version}", who=0).json()["version"] == version
    assert len(client.server.processes()) == 3


@pytest.mark.parametrize(
    "words",
    [
        "frame(pickle.dumps(Trap()))",
        "framing.HEADER.pack(1 << 60, False, False)",
        "framing.encode(wire.Results(1, [], [], 0, []))",
        "framing.encode(wire.Results(1, [wire.Reply(200, b'', {'a': 'b' + chr(10) + 'c: d'})], [], 0, []))",
    ],
    ids=["pickle", "huge", "miscounted", "header"],
)
def test_a_worker_that_writes_to_the_server_itself_is_not_believed(client, deploy, tmp_path, words):
    (handler := tmp_path / "forger.py").write_text(
        f"""
import __main__, os, pickle, time
from torchkiln.serving.transport import framing, wire

class Trap:
    def __reduce__(self):
        return os.mkdir, ({str(tmp_path / "sprung")!r},)

def frame(data):
    return framing.HEADER.pack(len(data), False, False) + data

def handle(rows, context):
    if rows and rows[0]["body"]:
        __main__.own_channel.socket.sendall({words})
        time.sleep(60)
    return ["fine"]
"""
    )
    deploy(handler=handler)
    assert client.ask(forge=1).json()["message"] == "Worker died." and client.ask().text == "fine"
    assert "sent what is no valid message" in client.server.log and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("method, query", [("PUT", "?min_worker=0&synchronous=true"), ("DELETE", "")])
def test_a_model_that_goes_away_first_answers_what_waits_for_its_worker_to_load(client, deploy, method, query):
    deploy(minWorkers=0, maxWorkers=1, load_seconds=0.5)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.ask, who=1)
        client.wait_for(lambda: waiting.done() or client.waiting())
        assert client.management.request(method, f"/models/probe{query}").status_code == 200
    assert waiting.result().json()["who"] == 1 and len(client.server.processes()) == 1
