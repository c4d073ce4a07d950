"""Plans for described machines, and reading a machine from the system's files."""

import dataclasses
import os
import random

import pytest

from torchkiln.serving.model_server.hardware.gpus import Gpu
from torchkiln.serving.model_server.hardware.memory import MemoryGroups
from torchkiln.serving.model_server.hardware.shares import divide, share_out
from torchkiln.serving.model_server.hardware.slices import slice_machine
from torchkiln.serving.model_server.hardware.topology import Core, Topology, read_topology


def machine(nodes, cores, hyperthreads=1, quota=None):
    total = nodes * cores
    cpus = [tuple(range(core, total * hyperthreads, total)) for core in range(total)]
    return Topology(tuple(Core(core // cores, own) for core, own in enumerate(cpus)), 1 << 30, quota)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_two_instances_get_a_socket_each_with_one_thread_a_core():
    assert share_out(divide(machine(2, 2, 2), "none"), [None] * 2) == [(0, (0, 1, 4, 5), 2), (1, (2, 3, 6, 7), 2)]


@pytest.mark.parametrize(
    "topology, isolation, communication, computation, has_remark",
    [
        (machine(1, 3, 2), "sequential", (2, 5), (0, 1, 3, 4), False),
        (machine(1, 3, 2), "interleaved", (3, 4, 5), (0, 1, 2), False),
        (machine(1, 3), "interleaved", (2,), (0, 1), True),
        (machine(1, 1, 2), "sequential", (1,), (0,), False),
        (machine(1, 1), "sequential", (0,), (0,), True),
    ],
)
def test_isolation(topology, isolation, communication, computation, has_remark):
    division = divide(topology, isolation)
    assert (division.communication, share_out(division, [None])[0].cpus) == (communication, computation)
    assert bool(division.remark) == has_remark


def test_a_quota_limits_the_threads_and_not_the_cpus():
    shares = share_out(divide(machine(1, 64, quota=4.5), "none"), [None] * 2)
    assert [(len(each.cpus), each.threads) for each in shares] == [(32, 2)] * 2


def test_wishes_are_met_and_too_many_instances_roam_their_node():
    division = divide(machine(1, 8), "none")
    assert [each.threads for each in share_out(division, [None, 5, None])] == [2, 5, 1]
    assert set(share_out(division, [None] * 9)) == {(0, tuple(range(8)), 1)}


@pytest.mark.parametrize("seed", range(50))
def test_instances_that_fit_share_no_core_and_span_no_nodes(seed):
    draw = random.Random(seed)
    topology = machine(draw.randint(1, 4), draw.randint(2, 12), draw.randint(1, 2))
    isolation = draw.choice(["none", "sequential", "interleaved"])
    division = divide(topology, isolation)
    shares = share_out(division, [None] * draw.randint(1, len(division.compute)))
    used = [cpu for share in shares for cpu in share.cpus]
    node_of = {cpu: core.node for core in topology.cores for cpu in core.cpus}
    assert len(used) == len(set(used)) and (isolation == "none" or not set(used) & set(division.communication))
    assert all(share.threads and {node_of[cpu] for cpu in share.cpus} == {share.node} for share in shares)


@pytest.mark.parametrize(
    "nodes, gpus, servers, expected",
    [
        (2, 0, None, [("0123", ""), ("4567", "")]),
        (2, 4, None, [("01", "0"), ("23", "1"), ("45", "2"), ("67", "3")]),
        (2, 4, 2, [("0123", "01"), ("4567", "23")]),
        (2, 1, 3, [("01", "0"), ("23", ""), ("4567", "")]),
        (1, 0, 5, [("0123", "")] * 5),
    ],
)
def test_servers_get_a_node_or_a_gpu_each(nodes, gpus, servers, expected):
    whole = dataclasses.replace(machine(nodes, 4), gpus=tuple(Gpu(str(index), "", 0) for index in range(gpus)))
    slices = slice_machine(whole, servers)
    cpus = ["".join(str(core.cpus[0]) for core in each.cores) for each in slices]
    assert list(zip(cpus, ["".join(gpu.id for gpu in each.gpus) for each in slices])) == expected
    assert all(each.first_gpu == int(each.gpus[0].id) for each in slices if each.gpus)
    assert sum(each.memory for each in slices) <= whole.memory


VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1048576\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n",
    "proc/self/mountinfo": "1 0 0:1 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1048576\n",
}


@pytest.mark.parametrize("cgroups", [VERSION_1, VERSION_2])
def test_a_machine_is_read_from_the_systems_files(tmp_path, cgroups):
    write(tmp_path, cgroups)
    for cpu in range(8):
        files = {"topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}\n", f"node{cpu % 4 // 2}": ""}
        write(tmp_path / f"sys/devices/system/cpu/cpu{cpu}", files)
    topology = read_topology(tmp_path, allowed={0, 1, 3, 4, 7})
    assert topology.cores == ((0, (0, 4)), (0, (1,)), (1, (3, 7)))
    assert (topology.quota, topology.memory) == (1.5, 1 << 20)


def test_this_machine():
    assert {cpu for core in read_topology().cores for cpu in core.cpus} == os.sched_getaffinity(0)


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_memory_group_without_swap_is_made_only_in_a_group_that_is_ours_alone(tmp_path, caplog, is_alone):
    own = tmp_path / "sys/fs/cgroup/pod/app"
    write(tmp_path, VERSION_2)
    write(own, {"cgroup.subtree_control": "", "cgroup.procs": f"{os.getpid()}\n" + "1\n" * (not is_alone)})
    write(own, {"kiln-instance-7/memory.swap.max": "max"})  # The kernel would make it with the folder.
    folder = MemoryGroups(tmp_path).confine(7, 1000)
    if is_alone:
        assert [(folder / name).read_text() for name in ("memory.max", "memory.swap.max", "cgroup.procs")] == [
            "1000",
            "0",
            "7",
        ]
        assert (own / "cgroup.subtree_control").read_text() == "+memory"
    else:
        assert folder is None and "shares its control group" in caplog.text
