"""A cluster that exists only as reports to the real planner. The tests use it too."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from torchkiln.serving.config.model import model_settings
from torchkiln.serving.master.placement.capacity import Slot
from torchkiln.serving.master.placement.plan import Plan
from torchkiln.serving.master.placement.planner import Planner
from torchkiln.serving.transport.messages import Report
from torchkiln.serving.transport.records import Deployment, Device, Key, PoolStatus, Share, WorkerStatus
from torchkiln.serving.transport.wire import Measurement, Recipe

GIB = 1 << 30
_OVERCOMMIT = 2
_MAX_STEPS = 200


class DescribedCluster:
    """An instance is ready one step after it has been given its slot."""

    def __init__(self) -> None:
        self.planner = Planner(_OVERCOMMIT)
        self.servers: dict[str, Report] = {}
        self.measurements: dict[Key, dict[str, Measurement]] = {}  # By kind; under "" for any other.
        self.broken: set[str] = set()  # Servers on which no worker loads.
        self.wait = 0.0  # In every queue.
        self.step_seconds: list[float] = []
        self._now = 0.0

    def add_server(
        self, name: str, machine: str = "", cores: int = 8, gib: int = 32, cpu: str = "Xeon", gpus: int = 0
    ) -> None:
        devices = Device(None, cpu), *(Device(index, "A100", 40 * GIB) for index in range(gpus))
        self.servers[name] = Report(machine or name, 0, cores, gib * GIB, 0, devices, {})

    def change(self, server: str, **fields: Any) -> None:
        self.servers[server] = replace(self.servers[server], **fields)

    def add_model(self, name: str, measurements: Mapping[str, Measurement], **config: Any) -> Plan:
        settings = model_settings(config, default_workers=1)
        recipe = Recipe(name, "1", "", {}, "{}", "", None, 1, None, [], [], [], [], True, True, 0, [])
        deployment = Deployment(recipe, settings, "")
        self.measurements[deployment.key] = dict(measurements)
        return self.planner.plans.setdefault(deployment.key, Plan(deployment, settings.min_workers))

    def step(self) -> None:
        self._now += 2
        started = time.perf_counter()
        self.planner.step(self.servers, self._now)
        self.step_seconds.append(time.perf_counter() - started)
        models: defaultdict[str, dict[Key, PoolStatus]] = defaultdict(dict)
        for key, plan in self.planner.plans.items():
            for slot in plan.slots.elements():
                measured = self._measurement(key, slot)
                worker = WorkerStatus(0, 0, "READY", datetime.min, measured.memory, slot.gpu, Share(0, (), 1), measured)
                status = models[slot.server].setdefault(
                    key, PoolStatus(plan.deployment.revision, (), [], 0, None, wait=self.wait)
                )
                if slot.server in self.broken:
                    models[slot.server][key] = status._replace(load_error="could not load: no disk")
                else:
                    status.workers.append(worker)
        self.servers = {name: replace(each, models=models[name]) for name, each in self.servers.items()}

    def settle(self) -> None:
        """Until a step changes nothing."""
        for _ in range(_MAX_STEPS):
            before = [(Counter(plan.slots), Counter(plan.ready)) for plan in self.planner.plans.values()]
            self.step()
            if before == [(plan.slots, plan.ready) for plan in self.planner.plans.values()]:
                return
        raise RuntimeError("The instances keep moving.")

    def broken_constraints(self) -> Iterator[str]:
        """Worked out from the descriptions, without the planner's own sums."""
        cores: defaultdict[str, float] = defaultdict(float)
        memory: Counter[str] = Counter()
        gpu_memory: Counter[Slot] = Counter()
        for key, plan in self.planner.plans.items():
            settings, kiln = plan.deployment.settings, plan.deployment.settings.kiln
            for slot in plan.slots.elements():
                device, measured = self.servers[slot.server].device(slot.gpu), self._measurement(key, slot)
                cores[slot.server] += kiln.cores or min(measured.cores or 0, 1) / _OVERCOMMIT
                memory[slot.server] += kiln.memory or measured.memory
                gpu_memory[slot] += measured.gpu_memory
                if (
                    device.fault
                    or slot.server in self.planner.drained
                    or (settings.device_type and (settings.device_type == "gpu") != (slot.gpu is not None))
                    or (kiln.hardware and not any(word in device.kind for word in kiln.hardware))
                    or (kiln.max_latency_ms and (measured.seconds or 0) * 1000 > kiln.max_latency_ms)
                ):
                    yield f"{slot} does not suit {key}"
        for slot, used in gpu_memory.items():
            server = self.servers[slot.server]
            is_full = cores[slot.server] > server.cores + 1e-6 or memory[slot.server] > server.memory
            if is_full or used > server.device(slot.gpu).memory:
                yield f"{slot} is overfull"

    def sharing_a_machine(self) -> int:
        """Instances beside an earlier one of their model."""
        return sum(
            plan.slots.total() - len({self.servers[slot.server].machine for slot in plan.slots})
            for plan in self.planner.plans.values()
        )

    def _measurement(self, key: Key, slot: Slot) -> Measurement:
        by_kind = self.measurements[key]
        return by_kind.get(self.servers[slot.server].device(slot.gpu).kind) or by_kind[""]


def random_cluster(servers: int, instances: int, seed: int = 0) -> DescribedCluster:
    """Two servers a machine, of three kinds of CPU, a fifth with GPUs. Models have from 1 to 19 instances."""
    draw, cluster = random.Random(seed), DescribedCluster()
    for index in range(servers):
        machine = index // 2
        cpu, cores, gib = [("Xeon", 16, 64), ("EPYC", 32, 64), ("Graviton", 16, 32)][machine % 3]
        cluster.add_server(f"server-{index}", f"machine-{machine}", cores, gib, cpu, gpus=2 * (machine % 5 == 0))
    while instances:
        count, size = min(draw.randint(1, 19), instances), draw.choice([0.25, 0.5, 1, 2, 4, 8])
        instances -= count
        is_for_gpu = draw.random() < 0.15
        measured = Measurement(int(size * GIB), is_for_gpu * int(2 * size * GIB), draw.random(), seconds=0.01)
        wishes: list[dict[str, Any]] = [{}, {}, {"cores": draw.randint(1, 4)}, {"memory": int(1.5 * size * GIB)}]
        kiln = draw.choice(wishes if is_for_gpu else [*wishes, {"hardware": "EPYC"}, {"maxLatencyMs": 20}])
        by_kind = {"": measured, "Graviton": measured._replace(seconds=0.03)}
        cluster.add_model(
            f"model-{instances}", by_kind, minWorkers=count, deviceType="gpu" if is_for_gpu else "cpu", kiln=kiln
        )
    return cluster
