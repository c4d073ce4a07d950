"""The master's planner, on described clusters."""

import random
import re
import sys

import pytest

from benchmarks.serving.described import GIB, DescribedCluster, random_cluster
from torchkiln.serving.master.placement.planner import Planner
from torchkiln.serving.transport.records import Device
from torchkiln.serving.transport.wire import Measurement

SMALL = {"": Measurement(GIB, cores=1, seconds=0.01)}


def cluster_of(*names, **hardware):
    cluster = DescribedCluster()
    for name in names:
        cluster.add_server(name, **hardware)
    return cluster


def homes(plan):
    return sorted(slot.server for slot in plan.slots.elements())


def test_ten_thousand_instances_on_a_thousand_servers():
    cluster = random_cluster(1000, 10_000)
    cluster.settle()
    assert sum(cluster.planner.serving(plan).total() for plan in cluster.planner.plans.values()) == 10_000
    assert not list(cluster.broken_constraints()) and not cluster.sharing_a_machine()


@pytest.mark.parametrize(("instances_a_server", "load"), [(10, 0), (40, 0), (10, 0.6)], ids=["roomy", "full", "busy"])
def test_the_work_of_placing_grows_about_linearly(instances_a_server, load):
    def calls(servers):
        cluster, count = random_cluster(servers, servers * instances_a_server), 0
        for name in list(cluster.servers)[1:]:
            cluster.change(name, foreign_load=load)

        def add(*event):
            nonlocal count
            count += 1

        sys.setprofile(add)
        try:
            for _ in range(4):
                cluster.step()
        finally:
            sys.setprofile(None)
        return count

    assert calls(120) < 6 * calls(30)


@pytest.mark.parametrize("seed", range(25))
def test_whatever_happens_the_cluster_comes_to_rest_within_its_constraints(seed):
    draw, cluster = random.Random(seed), random_cluster(30, 100, seed)
    for _ in range(6):
        name = draw.choice(sorted(cluster.servers))
        match draw.randrange(4):
            case 0:
                del cluster.servers[name]
            case 1:
                cluster.change(name, foreign_load=draw.random())
            case 2:
                cluster.planner.drained.add(name)
            case 3:
                cluster.add_server(f"new-{len(cluster.step_seconds)}")
        cluster.step()
    cluster.settle()
    assert not list(cluster.broken_constraints())
    assert all(bool(plan.unplaced) == (plan.slots.total() < plan.target) for plan in cluster.planner.plans.values())


def test_replicas_spread_over_machines_before_servers():
    cluster = cluster_of("a1", "a2", "a3", machine="a")
    cluster.add_server("b", gib=8)
    plan = cluster.add_model("model", SMALL, minWorkers=2)
    cluster.settle()
    assert "b" in homes(plan) and len(set(homes(plan))) == 2


def test_a_kind_that_is_too_slow_is_measured_and_left():
    cluster = cluster_of("slow", cpu="Atom")
    cluster.add_server("fast")
    timings = SMALL | {"Atom": Measurement(GIB, seconds=0.5)}
    plan = cluster.add_model("model", timings, minWorkers=2, kiln={"maxLatencyMs": 100})
    for _ in range(4):
        cluster.step()
        assert "slow" not in cluster.planner.serving(plan)
    assert homes(plan) == ["fast"] * 2 and "500.0 ms" in plan.verdicts["Atom"].objection


def test_every_model_gets_one_instance_before_any_gets_two():
    cluster = cluster_of("only", gib=4)
    plans = [cluster.add_model(name, SMALL, minWorkers=3) for name in "abc"]
    cluster.settle()
    assert [plan.slots.total() for plan in plans] == [1, 1, 1]


@pytest.mark.parametrize(
    ("measured", "config", "reason"),
    [
        (Measurement(GIB), {"kiln": {"cores": 5}}, "1 of 2 instances .* needs 5 cores, and no server has more than 3"),
        (Measurement(20 * GIB), {}, "22,528 MiB of memory, and no server has more than 10,240"),
        (Measurement(GIB, 30 * GIB), {"deviceType": "gpu"}, "MiB of GPU memory"),
        (Measurement(GIB, seconds=1), {"kiln": {"maxLatencyMs": 5}}, "2 of 2 .* takes 1000.0 ms"),
        (Measurement(GIB), {"kiln": {"hardware": "H100"}}, "asks for hardware H100, and the servers have A100, Xeon"),
    ],
)
def test_what_cannot_be_placed_has_a_reason(measured, config, reason):
    cluster = cluster_of("only", gpus=1)
    plan = cluster.add_model("model", {"": measured}, minWorkers=2, **config)
    cluster.settle()
    assert re.search(reason, plan.unplaced)


def test_a_model_that_outgrows_the_only_server_is_left_running():
    cluster = cluster_of("only", gib=4)
    plan = cluster.add_model("model", SMALL, minWorkers=2)
    cluster.settle()
    cluster.change("only", memory=GIB)
    cluster.settle()
    assert plan.ready.total() == 2


TROUBLES = {
    "memory": {"memory": GIB // 2},
    "neighbours": {"foreign_load": 0.9},
    "fault": {"devices": (Device(None, "Xeon", fault="it computes wrongly"),)},
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_an_instance_leaves_a_troubled_server_once_its_successor_is_ready(trouble):
    cluster = cluster_of("a", "b")
    plan = cluster.add_model("model", SMALL)
    cluster.settle()
    (old,), history = homes(plan), []
    cluster.change(old, **TROUBLES[trouble])
    for _ in range(4):
        cluster.step()
        history.append((len(homes(plan)), plan.ready.total()))
    assert history == [(2, 1), (1, 1), (1, 1), (1, 1)] and homes(plan) != [old]


def test_a_new_server_gets_a_replica_from_a_crowded_one():
    cluster = cluster_of("a")
    plan = cluster.add_model("model", SMALL, minWorkers=2)
    cluster.settle()
    cluster.add_server("b")
    cluster.settle()
    assert homes(plan) == ["a", "b"]


@pytest.mark.parametrize("broken", ["a", "b", "ab", "ac", "bc"])
@pytest.mark.parametrize("has_served", [False, True])
def test_a_model_finds_the_server_on_which_it_loads(broken, has_served):
    cluster = cluster_of("a", "b", "c")
    plan = cluster.add_model("model", SMALL)
    if has_served:
        cluster.settle()
    cluster.broken = set(broken)
    for _ in range(8):
        cluster.step()
        assert not plan.load_error
    (home,) = homes(plan)
    assert home not in broken and plan.ready.total() == 1


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_model_that_loads_nowhere_is_blamed_and_spreads_once_it_is_mended(workers):
    cluster = cluster_of(*"abcde")
    cluster.broken = set("abcde")
    plan = cluster.add_model("model", SMALL, minWorkers=workers)
    cluster.settle()
    assert plan.load_error == "could not load: no disk"
    cluster.broken = set()
    for _ in range(3):
        cluster.step()
    assert not plan.load_error and len(set(homes(plan))) == plan.ready.total() == workers


def test_one_bad_server_does_not_condemn_its_kind():
    cluster = cluster_of("a", "b", cpu="EPYC")
    cluster.add_server("c")
    cluster.broken = {"a"}
    plan = cluster.add_model("model", SMALL, minWorkers=2)
    for _ in range(6):
        cluster.step()
    assert homes(plan) == ["b", "c"]


def test_a_server_that_cannot_load_is_the_reason_for_staying():
    cluster = cluster_of("a", "b")
    plan = cluster.add_model("model", SMALL)
    cluster.settle()
    cluster.planner.drained, cluster.broken = {"a"}, {"b"}
    cluster.settle()
    assert homes(plan) == ["a"] and "on b, a worker could not load: no disk" in plan.unplaced


def test_a_model_that_has_asked_for_more_than_fits_still_scales_down():
    cluster = cluster_of("a", "b", cores=1)
    plan = cluster.add_model("model", SMALL, minWorkers=1, maxWorkers=9, kiln={"cores": 1, "scaleDownAfter": 2})
    for cluster.wait, expected in (1, (3, 2)), (0, (1, 1)):
        for _ in range(12):
            cluster.step()
        assert (plan.target, plan.slots.total()) == expected
    assert not plan.unplaced


def test_device_ids_count_the_machines_gpus():
    cluster = cluster_of(*"abcd", machine="one", gpus=1)
    for number, name in enumerate("abcd"):
        cluster.change(name, first_gpu=number)
    plan = cluster.add_model("model", SMALL, minWorkers=2, deviceIds=[2])
    beyond = cluster.add_model("beyond", SMALL, deviceIds=[4])
    cluster.settle()
    assert homes(plan) == ["c", "c"] and "deviceIds allows only GPU 4" in beyond.unplaced


def test_replicas_do_not_double_up_on_the_kind_that_passes_first():
    cluster = cluster_of("b", "c")
    cluster.add_server("a", cpu="EPYC")
    plan = cluster.add_model("model", SMALL, minWorkers=3)
    cluster.step()
    cluster.change("b", models={})
    cluster.step()
    assert homes(plan) == ["a", "b"]
    cluster.step()
    assert homes(plan) == ["a", "b", "c"]


def test_a_lone_server_takes_every_instance_at_once_and_deals_out_its_gpus():
    cluster = cluster_of("only", cores=1, gib=1, gpus=2)
    cluster.planner = Planner(2, admits_all=True)
    plan = cluster.add_model("model", {"": Measurement(9 * GIB)}, minWorkers=4, kiln={"cores": 8, "hardware": "H100"})
    cluster.step()
    assert sorted(slot.gpu for slot in plan.slots.elements()) == [0, 0, 1, 1] and not plan.unplaced
