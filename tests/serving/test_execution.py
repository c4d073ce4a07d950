"""Batching, scaling, streaming, shared memory and cores."""

import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.harness import PROBE, serving
from torchkiln.serving.config.model import model_settings
from torchkiln.serving.master.placement.scaling import Scaler
from torchkiln.serving.model_server.hardware.topology import read_topology
from torchkiln.serving.transport import framing, wire

needs_two_cores = pytest.mark.skipif(len(read_topology().cores) < 2, reason="There is one core.")


def test_a_batch_takes_what_is_waiting_and_nothing_waits_for_company(client, deploy, tmp_path):
    deploy(batchSize=4, maxBatchDelay=10**9)
    assert client.ask(who=0).json()["batch"] == 1
    with client.blocked(tmp_path) as enqueue:
        queued = [enqueue(who=number) for number in range(6)]
    answers = [each.result().json() for each in queued]
    assert [(each["who"], each["batch"]) for each in answers] == list(enumerate([4, 4, 4, 4, 2, 2]))


def test_large_bodies_arrive_whole_beside_small_ones(client, deploy):
    deploy(batchSize=2)
    draw = random.Random(0)
    bodies = [draw.randbytes(draw.choice([10, 70_000, 3_000_000])) for _ in range(40)]
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda body: client.inference.post("/predictions/probe", files={"echo": body}), bodies)
        assert all(answer.content == body for answer, body in zip(answers, bodies))


def test_only_large_messages_go_through_shared_memory():
    def batch(body):
        return wire.Batch(1, [wire.Request("1", "predict", {}, [("body", "", body)])])

    shared, large = mmap.mmap(-1, 1 << 20), batch(b"x" * 100_000)
    frame = framing.encode(large, shared)
    assert len(frame) == framing.HEADER.size and framing.Decoder(wire.Batch, shared).feed(frame) == [(large, True)]
    for body in b"small", b"x" * (2 << 20):
        assert body in framing.encode(batch(body), shared)


def test_a_chunk_arrives_before_the_handler_goes_on(client, deploy, tmp_path):
    deploy()
    order = {"stream": ["a", "b"], "gate": str(tmp_path / "gate"), "return": "c"}
    with client.inference.stream("POST", "/predictions/probe", json=order) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == b"a"
        (tmp_path / "gate").touch()
        assert b"".join(chunks) == b"bc"


@pytest.mark.slow
def test_workers_follow_the_queue_time(client, deploy):
    deploy(minWorkers=0, maxWorkers=2, kiln={"scaleUpQueueMs": 20, "scaleDownAfter": 0.3})
    assert client.pids() == []
    with client.under_load(sleep=0.02):
        client.wait_for(lambda: len(client.pids()) == 2)
    client.wait_for(lambda: client.describe()["workers"] == [])


@pytest.mark.parametrize(
    "spans, wait, busy, expected",
    [(3, 1, 3, 3), (6, 1, 3, 4), (700, 0, 1.3, 2), (700, 0, 1.5, 3), (700, 0.07, 0, 3), (5000, 0, 0, 1), (99, 1, 3, 5)],
)
def test_scaling_ignores_bursts_and_keeps_the_workers_that_are_needed(spans, wait, busy, expected):
    settings, scaler, workers = model_settings({"maxWorkers": 5}, default_workers=1), Scaler(), 3
    for _ in range(spans):
        workers = scaler.advise(settings, workers, 0.1, wait, busy * 0.1)
    assert workers == expected


@needs_two_cores
def test_instances_have_cores_of_their_own_also_after_another_model_comes(client, deploy):
    deploy()
    alone = client.ask(who=0).json()
    deploy("other")
    first, second = (client.ask(name, who=0).json() for name in ("probe", "other"))
    assert first["pid"] == alone["pid"] and not set(first["cpus"]) & set(second["cpus"])


@pytest.mark.slow
@needs_two_cores
@pytest.mark.parametrize("isolation", ["sequential", "interleaved"])
def test_isolation_keeps_every_thread_of_the_front_end_off_the_computing_cpus(tmp_path, isolation):
    with serving(tmp_path, PROBE, "--dt", "--task-affinity-isolation", isolation) as client:
        computing = set(client.ask(who=0).json()["cpus"])
        threads = client.server.processes()[0].threads()
        assert len(threads) > 1 and all(not computing & os.sched_getaffinity(thread.id) for thread in threads)


@pytest.mark.skipif(len(read_topology().cores) > 16, reason="It would start too many workers.")
def test_batch_op_scheduling_runs_one_single_threaded_worker_a_core(tmp_path):
    topology = read_topology()
    with serving(tmp_path, PROBE, "--dt", "--batch-op-scheduling") as client:
        workers = client.describe()["workers"]
        assert len(workers) == min(len(topology.cores), max(1, int(topology.quota or 999)))
        assert all(each["threads"] == 1 and os.sched_getaffinity(each["pid"]) == set(each["cpus"]) for each in workers)
        assert len({tuple(each["cpus"]) for each in workers}) == len(workers)


def test_metrics_have_torchserves_names_and_a_handlers_own(client, deploy):
    deploy("counted")
    for count in 2, 3:
        client.ask("counted", count=count, kind='a "b"\n')
    page = client.metrics.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    own = {each.name: each for each in samples if "counted" in each.labels.values()}
    assert (own["Things_total"].value, own["Things_total"].labels["Kind"]) == (5, 'a "b"\n')  # The parser's suffix.
    assert own["ts_inference_requests_total"].value == own["kiln_request_seconds_count"].value == 2
    for name in "Things", "Requests2XX", "QueueTime", "PredictionTime", "ts_queue_latency_microseconds":
        assert f"\n{name}{{" in page
    assert "Things" not in (some := client.metrics.get("/metrics?name[]=QueueTime").text) and "QueueTime" in some


def test_refused_tickets_add_a_worker(client, deploy):
    deploy(minWorkers=0, maxWorkers=1, useJobTicket=True)
    assert client.ask().status_code == 503
    client.wait_for(lambda: client.ask().status_code == 200)
