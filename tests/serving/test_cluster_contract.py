"""What a cluster promises, whether its three model servers are `--servers` or the nodes of a Ray cluster."""

import contextlib
import itertools
import os
import signal
import socket
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.ray_cluster import ray_cluster
from tests.serving.harness import IDEMPOTENT, OPEN, PROBE, archive, key, runs, serving, torchkiln

pytestmark = pytest.mark.slow

SECRET = {"KILN_CLUSTER_SECRET": "known to this test alone"}
EARLY = {"after": "2 ms", "budget": 1}
NUMBERS = itertools.count()


@pytest.fixture(scope="module", params=["servers", "ray"])
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "store").mkdir()
    with contextlib.ExitStack() as stack:
        ray, arguments, environment = None, ["--servers", 3], SECRET
        if request.param == "ray":
            ray = stack.enter_context(ray_cluster())
            for label in "old", "new", "new":
                ray.add_node(labels={"kiln-hardware": label})
            arguments, environment = ["--ray", ray.address], SECRET | ray.environment
        client = stack.enter_context(
            serving(folder, "--model-store", "store", *OPEN, *arguments, environment=environment)
        )
        client.folder, client.ray = folder, ray
        yield client
        pids = [each["pid"] for each in client.status()["servers"]]
        client.server.process.terminate()
        assert client.server.process.wait(60) == 0
        assert not [each for each in pids if psutil.pid_exists(each) and psutil.Process(each).status() != "zombie"]


@pytest.fixture
def cluster(running):
    running.wait_for(lambda: [each["state"] for each in running.status()["servers"]] == ["up"] * 3)
    yield running
    for model in running.management.get("/models").json()["models"]:
        running.management.delete(f"/models/{model['modelName']}").raise_for_status()
    log = running.server.log
    assert log.count("Traceback") <= log.count("could not load:"), log


def deploy(cluster, workers=2, name="probe", expect=200, **config):
    file = archive(cluster.folder, name, file=f"{name}-{next(NUMBERS)}.mar", minWorkers=workers, **config)
    response = cluster.register(file)
    assert response.status_code == expect, response.text
    return response


def homes(cluster, model="probe"):
    """The server of each ready instance, by its process."""
    return {each["pid"]: each["server"] for each in cluster.describe(model)["workers"] if each["status"] == "READY"}


def server(cluster, name):
    return next(each for each in cluster.status()["servers"] if each["name"] == name)


def backups(cluster):
    return Counter(cluster.status()["models"][0]["backups"])


def warm(cluster):
    """Backups begin once there are answers to go by."""
    for _ in range(60):
        cluster.ask(who=0).raise_for_status()


@contextlib.contextmanager
def stalled(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_replicas_spread_models_share_servers_and_all_get_requests(cluster):
    deploy(cluster, 3)
    deploy(cluster, 2, "other")
    assert len(set(homes(cluster).values())) == 3 and len(set(homes(cluster, "other").values())) == 2
    with cluster.under_load(sleep=0.005) as answers:
        pass
    assert {each["pid"] for each in answers} == set(homes(cluster))
    assert cluster.ask(bytes=1 << 20).content == bytes(range(256)) * 4096
    assert cluster.ask(refuse=418).status_code == 418
    cluster.management.put("/models/probe", params={"min_worker": 1, "synchronous": True}).raise_for_status()
    assert len(homes(cluster)) == 1


def test_the_validation_run_and_the_status_command(cluster):
    (sample := cluster.folder / "sample.json").write_text('{"sleep": 0.02}')
    deploy(cluster, extra=[sample], kiln={"warmup": "sample.json", "compile": False})
    kinds = {each["devices"][0]["kind"] for each in cluster.status()["servers"]}
    cluster.wait_for(lambda: {each["kind"] for each in cluster.status()["models"][0]["validation"]} == kinds)
    for run in cluster.status()["models"][0]["validation"]:
        assert run["latencyMs"] >= 20 and run["memory"] > 10 << 20 and run["cores"] < 0.5
    warm(cluster)
    page = torchkiln("status", "--address", cluster.server.addresses["management"]).stdout
    assert all(f"{pid} ready" in page and name in page for pid, name in homes(cluster).items())
    assert "2/2" in page and "p99" in page and " ms" in page
    metrics = cluster.metrics.get("/metrics").text
    assert all(f"kiln_backups_{event}_total{{" in metrics for event in ("sent", "won", "cancelled"))
    assert all(f'server="{name}"' in metrics for name in homes(cluster).values())


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"kiln": {"memory": "900 TiB"}}, "MiB of memory, and no server has more than"),
        ({"kiln": {"hardware": "H100"}}, "it asks for hardware H100, and the servers have"),
        ({"broken_by": "/"}, "the weights are gone"),
    ],
)
def test_what_cannot_be_placed_or_loaded_is_reported_with_the_reason(cluster, config, reason):
    assert reason in deploy(cluster, expect=500, **config).json()["message"]


def test_a_killed_server_fails_no_request_and_its_replica_comes_back(cluster):
    deploy(cluster, 3, kiln=IDEMPOTENT)
    pid, name = homes(cluster).popitem()
    with cluster.under_load(sleep=0.01):
        os.kill(server(cluster, name)["pid"], signal.SIGKILL)
        cluster.wait_for(lambda: pid not in (now := homes(cluster)) and len(set(now.values())) == len(now) == 3)


@pytest.mark.parametrize("cancel", [True, False])
def test_backups_leave_room_in_the_queues_for_a_killed_servers_requests(cluster, tmp_path, cancel):
    deploy(cluster, jobQueueSize=20, kiln=IDEMPOTENT | {"backup": EARLY | {"cancel": cancel}})
    for _ in range(10):
        cluster.ask(who=0)
    gate, futures = tmp_path / "gate", []
    with ThreadPoolExecutor(18) as pool:
        for _ in range(18):
            futures.append(pool.submit(cluster.ask, until=str(gate)))
            time.sleep(0.02)
        assert cluster.waiting() < 30
        os.kill(server(cluster, homes(cluster).popitem()[1])["pid"], signal.SIGKILL)
        time.sleep(0.2)
        gate.touch()
    assert {each.result().status_code for each in futures} == {200}


def test_requests_wait_for_a_lone_replica_to_come_back(cluster):
    deploy(cluster, 1, kiln=IDEMPOTENT)
    ((pid, name),) = homes(cluster).items()
    with cluster.under_load(sleep=0.01) as answers:
        os.kill(server(cluster, name)["pid"], signal.SIGKILL)
    assert answers[-1]["pid"] != pid


def test_a_removed_node_fails_no_request_and_a_new_one_is_used(cluster):
    if not cluster.ray:
        pytest.skip("Only Ray has nodes.")
    deploy(cluster, 3, kiln=IDEMPOTENT)
    lost = next(each for each in cluster.status()["servers"] if "[new]" in each["devices"][0]["kind"])
    with cluster.under_load(sleep=0.01):
        cluster.ray.remove_node(lost["machine"])
        cluster.wait_for(lambda: lost["name"] not in (now := homes(cluster)).values() and len(now) == 3)
        cluster.ray.add_node(labels={"kiln-hardware": "new"})
        cluster.wait_for(lambda: len(set((now := homes(cluster)).values())) == len(now) == 3)


def test_a_model_goes_only_to_the_hardware_that_it_names(cluster):
    if not cluster.ray:
        pytest.skip("One machine has one kind of CPU.")
    deploy(cluster, 2, kiln={"hardware": "[old]"})
    (name,) = set(homes(cluster).values())
    assert "[old]" in server(cluster, name)["devices"][0]["kind"]


def test_a_killed_master_fails_no_request_and_restarts_with_its_state(cluster):
    deploy(cluster, 1, kiln=IDEMPOTENT)
    cluster.management.put("/models/probe", params={"min_worker": 2, "synchronous": True}).raise_for_status()
    before, master = homes(cluster), cluster.status()["master"]["pid"]
    with cluster.under_load(sleep=0.01) as answers:
        with stalled(master):
            goal = len(answers) + 50
            cluster.wait_for(lambda: len(answers) > goal)
        os.kill(master, signal.SIGKILL)
        cluster.wait_for(lambda: (now := cluster.status()["master"])["isUp"] and now["pid"] != master)
        assert homes(cluster) == before
        pid, name = before.popitem()
        os.kill(server(cluster, name)["pid"], signal.SIGKILL)
        cluster.wait_for(lambda: pid not in (now := homes(cluster)) and len(now) == 2)


def test_a_master_that_hangs_is_replaced_while_requests_flow(cluster):
    if cluster.ray:
        pytest.skip("The supervisor is the same, and the wait is long.")
    deploy(cluster, 1)
    before, master = homes(cluster), cluster.status()["master"]["pid"]
    with cluster.under_load(threads=1, sleep=0.05):
        os.kill(master, signal.SIGSTOP)
        cluster.wait_for(lambda: "The master hangs" in cluster.server.log)
        cluster.wait_for(lambda: (now := cluster.status()["master"])["isUp"] and now["pid"] != master)
    assert homes(cluster) == before and not psutil.pid_exists(master)


def test_a_move_starts_the_new_instance_before_it_stops_the_old(cluster):
    deploy(cluster, 1, load_seconds=0.5)
    (name,), address = homes(cluster).values(), cluster.server.addresses["management"]
    with cluster.under_load(sleep=0.01) as answers, ThreadPoolExecutor() as pool:
        draining = pool.submit(torchkiln, "drain", name, "--address", address)
        while not draining.done():
            assert cluster.status()["models"][0]["readyWorkers"] >= 1
            time.sleep(0.02)
    assert draining.result().stdout == f"{name} is drained\n"
    assert server(cluster, name)["state"] == "drained" and not server(cluster, name)["models"]
    assert answers[-1]["pid"] != answers[0]["pid"]
    assert torchkiln("drain", name, "--undo", "--address", address).returncode == 0
    assert "There is no server nobody" in torchkiln("drain", "nobody", "--address", address).stderr


@pytest.mark.parametrize("cancel", [True, False])
def test_a_backup_answers_for_a_stalled_server(cluster, cancel):
    deploy(cluster, kiln=IDEMPOTENT | {"backup": EARLY | {"cancel": cancel}})
    warm(cluster)
    (pid, name), before = homes(cluster).popitem(), backups(cluster)
    with stalled(server(cluster, name)["pid"]), cluster.under_load(threads=3) as answers:
        pass
    assert pid not in {each["pid"] for each in answers}
    assert (backups(cluster) - before)["won"] >= 1


@pytest.mark.parametrize("cancel", [True, False])
def test_the_server_that_takes_a_request_has_the_other_drop_its_copy(cluster, tmp_path, cancel):
    deploy(cluster, kiln=IDEMPOTENT | {"backup": EARLY | {"cancel": cancel}})
    for _ in range(10):  # Too few for a percentile, so nothing counts as stuck.
        cluster.ask(who=0)
    first, second, last, note = (tmp_path / name for name in ("first", "second", "last", "note"))
    with ThreadPoolExecutor() as pool:
        futures = []
        for gate in [first, second] if cancel else [first]:  # Without cancellation, one request takes both servers.
            futures.append(pool.submit(cluster.ask, note=f"{gate}-note", until=str(gate)))
            cluster.wait_for(lambda gate=gate: len(runs(tmp_path / f"{gate.name}-note")) == 2 - cancel)
        before = backups(cluster)
        futures.append(pool.submit(cluster.ask, note=str(note), until=str(last), who="once"))
        cluster.wait_for(lambda: cluster.waiting() == 2)
        first.touch()
        cluster.wait_for(lambda: cluster.waiting() == 0 and len(runs(note)) == 2 - cancel)
        second.touch()
        last.touch()
    assert futures[-1].result().json()["who"] == "once" and len(runs(note)) == 2 - cancel
    assert (backups(cluster) - before)["cancelled"] == cancel


@pytest.mark.parametrize("kiln", [{"backup": EARLY | {"budget": 0}}, {"backup": {"after": "never"}}])
def test_what_rules_backups_out(cluster, tmp_path, kiln):
    deploy(cluster, kiln=kiln)
    before = backups(cluster)
    warm(cluster)
    with cluster.under_load(sleep=0.01, note=str(tmp_path / "note")) as answers:
        pass
    assert len(runs(tmp_path / "note")) == len(answers) and not (backups(cluster) - before)["sent"]


def test_the_budget_bounds_backups_in_an_overload(cluster):
    deploy(cluster, kiln=IDEMPOTENT | {"backup": {"after": "1 ms", "cancel": False, "budget": 0.1}})
    before = backups(cluster)
    with cluster.under_load(threads=12, sleep=0.01) as answers:
        pass
    counts = backups(cluster) - before
    assert 0 < counts["sent"] <= 5 + 0.4 * len(answers) and counts["denied"] > counts["sent"]


def test_backups_race_for_the_start_of_a_users_handler_which_runs_once(cluster, tmp_path):
    deploy(cluster, batchSize=2, kiln={"backup": {"after": "0 ms", "budget": 1, "cancel": False}})
    cluster.ask(who=0)
    (_, name), before, note = homes(cluster).popitem(), backups(cluster), tmp_path / "note"
    with cluster.under_load(threads=8, note=str(note)) as racing:
        pass
    with stalled(server(cluster, name)["pid"]), cluster.under_load(threads=1, note=str(note)) as rescued:
        pass
    cluster.wait_for(lambda: cluster.waiting() == 0)
    counts = backups(cluster) - before
    assert len(runs(note)) == len(racing) + len(rescued) and counts["sent"] > counts["won"] >= 1


@pytest.mark.parametrize("declares", [False, True])
def test_a_killed_servers_requests_move_unless_they_have_started_and_are_unsafe_to_repeat(cluster, tmp_path, declares):
    (handler := tmp_path / "own.py").write_text(f"{PROBE.read_text()}\nidempotent = {declares}")
    deploy(cluster, 1, handler=handler)
    (name,), gate, notes = homes(cluster).values(), tmp_path / "gate", [tmp_path / "started", tmp_path / "waiting"]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(cluster.ask, note=str(notes[0]), until=str(gate))]
        cluster.wait_for(lambda: runs(notes[0]))
        futures.append(pool.submit(cluster.ask, note=str(notes[1])))
        cluster.wait_for(lambda: cluster.waiting() == 1)
        os.kill(server(cluster, name)["pid"], signal.SIGKILL)
        gate.touch()
    assert [each.result().status_code for each in futures] == [200 if declares else 502, 200]
    assert [len(runs(note)) for note in notes] == [1 + declares, 1]


def test_work_stops_when_its_client_leaves_and_a_dead_workers_queue_moves(cluster, tmp_path):
    deploy(cluster, 1)
    with cluster.inference.stream("POST", "/predictions/probe", json={"endless": 1}) as response:
        next(response.iter_bytes())
    headers = {"X-Request-Timeout-Ms": "200"}
    assert cluster.inference.post("/predictions/probe", json={"patient": 1}, headers=headers).status_code == 504
    with cluster.blocked(tmp_path) as enqueue:
        futures = [enqueue(note=str(tmp_path / "note"), **order) for order in ({"crash": 1}, {})]
    assert [each.result().status_code for each in futures] == [500, 200] and len(runs(tmp_path / "note")) == 2


def test_a_stream_is_never_duplicated(cluster, tmp_path):
    deploy(cluster, kiln=IDEMPOTENT | {"backup": EARLY | {"cancel": False}})
    for _ in range(10):
        response = cluster.ask(note=str(tmp_path / "note"), sleep=0.02, stream=["a", "b"], **{"return": "c"})
        assert response.text == "abc"
    assert len(runs(tmp_path / "note")) == 10


def test_a_request_whose_deadline_passes_in_a_queue_is_dropped(cluster, tmp_path):
    deploy(cluster, 1)
    order = {"note": str(tmp_path / "late")}
    with cluster.blocked(tmp_path):
        response = cluster.inference.post("/predictions/probe", json=order, headers={"X-Request-Timeout-Ms": "50"})
        cluster.wait_for(lambda: cluster.waiting() == 0)
    assert response.status_code == 504 and cluster.ask().status_code == 200 and not runs(tmp_path / "late")


def test_a_model_without_instances_gets_one_on_demand(cluster):
    deploy(cluster, 0, maxWorkers=1)
    assert not homes(cluster) and cluster.inference.get("/ping").status_code == 200
    assert cluster.ask(who=1).json()["who"] == 1
    cluster.wait_for(lambda: len(homes(cluster)) == 1)  # Each kind of hardware first gets a validation run.
    deploy(cluster, 0, "homeless", maxWorkers=1, kiln={"hardware": "H100"})
    assert cluster.ask("homeless").status_code == 503 and cluster.inference.get("/ping").status_code == 500


def test_an_archive_arrives_whole(cluster, tmp_path):
    (handler := tmp_path / "lister.py").write_text(
        "import os\ndef handle(rows, context): return [os.listdir() for _ in rows or ()]"
    )
    file = archive(cluster.folder, "lister", handler)
    with zipfile.ZipFile(cluster.folder / "store" / file, "a") as packed:
        packed.writestr(".hidden/tokenizer.json", "{}")
        packed.writestr("key_file.json", "{}")
        packed.mkdir("empty")
    cluster.register(file).raise_for_status()
    assert {".hidden", "key_file.json", "empty"} <= set(cluster.inference.post("/predictions/lister", json={}).json())


def test_a_latency_limit_needs_something_to_time(cluster):
    assert "needs kiln.warmup" in deploy(cluster, expect=400, kiln={"maxLatencyMs": 5}).json()["message"]


def test_a_wrong_ray_address_is_named(cluster, tmp_path):
    if not cluster.ray:
        pytest.skip("Only Ray has an address.")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        arguments = "serve", "--model-store", ".", "--port", 0, "--ray", address
        result = torchkiln(*arguments, folder=tmp_path, **cluster.ray.environment)
    assert result.returncode == 1 and f"No Ray cluster answers at {address}" in result.stderr


def test_a_second_router(cluster, tmp_path):
    address = cluster.server.addresses["master"]
    with serving(tmp_path, "--join", address, *OPEN, environment=SECRET) as second:
        second.folder = cluster.folder
        deploy(second)
        with cluster.under_load(threads=3) as first_answers, second.under_load(threads=3) as second_answers:
            pass
    assert {each["pid"] for each in first_answers + second_answers} == set(homes(cluster))
    stranger = torchkiln("serve", "--port", 0, "--join", address, KILN_CLUSTER_SECRET="not the cluster's secret")
    assert stranger.returncode == 1 and "another secret" in stranger.stderr


def test_a_lone_handler_takes_its_neighbours_along_and_routers_share_their_keys(cluster, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in first, second:
        folder.mkdir()
    (first / "words.py").write_text("GREETING = 'hello'")
    (first / "greeter.py").write_text(
        "import words\ndef handle(rows, context): return [words.GREETING for _ in rows or ()]"
    )
    fleet = ["--ray", cluster.ray.address] if cluster.ray else ["--servers", 1]
    environment = SECRET | (cluster.ray.environment if cluster.ray else {})
    with (
        serving(first, "greeter.py", *fleet, environment=environment) as one,
        serving(second, "--join", one.server.addresses["master"], environment=SECRET) as other,
    ):
        assert other.inference.post("/predictions/greeter", json={}).status_code == 400
        assert other.inference.post("/predictions/greeter", json={}, headers=key(first, "inference")).text == "hello"
        address = "--address", other.server.addresses["management"]
        assert "greeter" in torchkiln("status", *address, "--key-file", first / "key_file.json").stdout
        assert "See --key-file" in torchkiln("status", *address, folder=tmp_path).stderr
        assert other.inference.get("/ping", headers=key(first, "inference")).status_code == 200
        headers = key(first, "inference")
        one.server.process.terminate()
        other.wait_for(lambda: other.inference.get("/ping", headers=headers).status_code == 500)


def test_a_sequence_keeps_to_one_server(cluster):
    deploy(cluster, workers=3, sequenceBatching=True, kiln={"backup": EARLY})

    def pid(name):
        headers = {"ts_request_sequence_id": str(name)}
        return cluster.inference.post("/predictions/probe", json={"who": 0, "sleep": 0.005}, headers=headers).json()[
            "pid"
        ]

    with ThreadPoolExecutor(6) as pool:
        first, second = (list(pool.map(pid, range(40))) for _ in range(2))
    assert first == second and len(set(first)) == 3


def test_a_prompt_goes_where_its_beginning_went_unless_that_server_is_far_busier(cluster, tmp_path):
    deploy(cluster, workers=3, kiln={"concurrency": 4, "backup": {"after": "never"}})

    def pid(topic, ending="", key="a", **order):
        body = {"prompt": f"{topic} " * 400 + ending, "max_tokens": 1, "who": 0, **order}
        return cluster.inference.post("/v1/completions", json=body, headers={"Authorization": key}).json()["pid"]

    homes = [pid(topic) for topic in range(20)]
    assert [pid(topic, "and more") for topic in range(20)] == homes and len(set(homes)) > 1
    assert [pid(topic, key="b") for topic in range(20)] != homes
    with ThreadPoolExecutor() as pool:
        note, gate = tmp_path / "note", tmp_path / "gate"
        long = pool.submit(pid, 0, max_tokens=1000, note=str(note), until=str(gate))
        cluster.wait_for(note.exists)
        elsewhere = pid(0)
        gate.touch()
    assert long.result() == homes[0] != elsewhere
