"""Brings the models' slots into line with what they want and with what the servers report, a step at a time."""

import logging
from collections import Counter
from collections.abc import Mapping

from ...transport.messages import Report
from ...transport.records import Key, PoolStatus, Verdict
from .capacity import Need, Slot
from .moves import Mover
from .placer import Placer, Query
from .plan import Ban, Plan

log = logging.getLogger("torchkiln.serve")

_BAN_SECONDS = 300
_MAX_TRIES = 3  # Servers on which a model fails, before the fault is taken to be its own or their hardware's.
_MOVE_SECONDS = 2  # Between looks for better places.


class Planner:
    def __init__(self, core_overcommit: float, admits_all: bool = False) -> None:
        """With nowhere else to go, a lone server `admits_all`: it validates nothing, and lets instances crowd."""
        self.plans: dict[Key, Plan] = {}
        self.drained: set[str] = set()
        self._core_overcommit, self._admits_all = core_overcommit, admits_all
        self._servers: Mapping[str, Report] = {}
        self._stepped_at = self._moved_at = 0.0

    def adopt(self, server: str, report: Report) -> None:
        """What a server still runs from before: from an earlier master, or from before it fell silent."""
        for key, status in report.models.items():
            if (plan := self.plans.get(key)) and plan.deployment.revision == status.revision:
                plan.slots |= Counter(Slot(server, gpu) for gpu in status.slots)

    def step(self, servers: Mapping[str, Report], now: float) -> None:
        seconds, self._stepped_at, self._servers = min(now - self._stepped_at, 1), now, servers
        placer = Placer(servers, self._is_open)
        is_gpu_by_kind = {device.kind: device.gpu is not None for each in servers.values() for device in each.devices}
        needs: dict[Key, dict[str, Need]] = {}
        for key, plan in self.plans.items():
            if self._admits_all:
                plan.verdicts = dict.fromkeys(is_gpu_by_kind, Verdict(None))
            self._observe(plan, now, seconds)
            self._release(plan)
            for slot in plan.slots.elements():
                placer.reserve(slot, self._need(plan, self.kind_at(slot)))
            needs[key] = {kind: self._need(plan, kind) for kind in plan.kinds(is_gpu_by_kind, self._admits_all)}
        # The largest go first, while there is room for them. But no model gets a second slot before all have one.
        sizes = {key: max(own.values(), default=()) for key, own in needs.items()}
        in_order = sorted(self.plans.items(), key=lambda item: sizes[item[0]], reverse=True)
        for key, plan in in_order:
            self._handle_failures(plan, needs[key], placer, now)
            self._fill(plan, needs[key], placer, min(plan.target, 1))
        for key, plan in in_order:
            self._validate(plan, needs[key], placer)
            self._fill(plan, needs[key], placer, plan.target)
        if now - self._moved_at >= _MOVE_SECONDS:
            under_way = {slot.server for plan in self.plans.values() for slot in plan.moving}
            self._moved_at, mover = now, Mover(servers, placer, under_way)
            for key, plan in in_order:
                if plan.ready == plan.slots == self._staying(plan):
                    mover.consider(plan, {kind: need for kind, need in needs[key].items() if plan.has_passed(kind)})
        for key, plan in self.plans.items():
            self._explain(plan, needs[key], placer)

    def serving(self, plan: Plan) -> Counter[str]:
        """The ready instances that have passed validation, by server."""
        return Counter(slot.server for slot in plan.ready.elements() if plan.has_passed(self.kind_at(slot)))

    def kind_at(self, slot: Slot) -> str:
        return self._servers[slot.server].device(slot.gpu).kind

    def _need(self, plan: Plan, kind: str) -> Need:
        return Need(0, 0, 0) if self._admits_all else plan.need(kind, self._core_overcommit)

    def _is_open(self, slot: Slot) -> bool:
        return slot.server not in self.drained and not self._is_faulty(slot)

    def _is_faulty(self, slot: Slot) -> bool:
        report = self._servers[slot.server]
        return bool(report.device(None).fault or report.device(slot.gpu).fault)

    def _staying(self, plan: Plan) -> Counter[Slot]:
        """The slots that count towards its target."""
        return Counter(
            {
                slot: count
                for slot, count in (plan.slots - plan.moving).items()
                if self._is_open(slot) and plan.has_passed(self.kind_at(slot))
            }
        )

    def _observe(self, plan: Plan, now: float, seconds: float) -> None:
        plan.slots = Counter({slot: count for slot, count in plan.slots.items() if slot.server in self._servers})
        plan.banned = {server: ban for server, ban in plan.banned.items() if ban.until > now}
        statuses: dict[str, PoolStatus] = {}
        for slot in plan.slots:
            status = self._servers[slot.server].models.get(plan.deployment.key)
            if status and status.revision == plan.deployment.revision:
                statuses[slot.server] = status
        plan.ready, plan.resident_bytes, plan.failing = Counter(), {}, {}
        for server, status in statuses.items():
            plan.has_streamed |= status.has_streamed
            plan.is_idempotent = status.is_idempotent if status.ready else plan.is_idempotent
            for worker in status.ready:
                kind = self.kind_at(slot := Slot(server, worker.gpu))
                plan.ready[slot] += 1
                plan.resident_bytes[kind] = max(plan.resident_bytes.get(kind, 0), worker.resident_bytes)
                if worker.measurement and kind not in plan.verdicts:
                    plan.judge(kind, worker.measurement)
        plan.ready &= plan.slots
        plan.moving &= plan.slots
        for slot in plan.slots - plan.ready:
            if (status := statuses.get(slot.server)) and status.load_error and status.attempt == plan.attempt:
                plan.failing[slot] = status.load_error
        settings = plan.settings_at(now)
        plan.target = min(max(plan.target, settings.min_workers), settings.max_workers)
        if plan.ready == plan.slots and (plan.slots.total() == plan.target or plan.unplaced):
            wait = sum(each.wait for each in statuses.values()) / max(len(statuses), 1)
            busy = seconds * sum(each.busy_workers for each in statuses.values())
            target = plan.scaler.advise(settings, plan.target, seconds, wait, busy)
            if plan.unplaced:
                target = min(target, plan.target)
            if target != plan.target:
                log.info("%s %s goes from %d to %d workers.", *plan.deployment.key, plan.target, target)
            plan.target = target

    def _handle_failures(self, plan: Plan, needs: dict[str, Need], placer: Placer, now: float) -> None:
        """A model leaves the servers on which it cannot load. If it loads on none, the last ones go on trying."""
        failed = {slot.server for slot in plan.failing}
        if not failed:
            plan.load_error = None
        elif self.serving(plan).keys() - failed:
            plan.load_error = None
            self._leave_failed(plan, now)
            kinds = Counter(ban.kind for ban in plan.banned.values())
            for ban in plan.banned.values():
                if kinds[ban.kind] >= _MAX_TRIES:
                    plan.verdicts.setdefault(ban.kind, Verdict(None, f"a worker {ban.error}"))
        elif plan.load_error or all(slot.server in failed for slot in plan.slots):  # Or another may yet load.
            may_move = not plan.load_error and len(failed | plan.banned.keys()) < _MAX_TRIES
            untried = {kind: need for kind, need in needs.items() if plan.has_passed(kind) or kind not in plan.verdicts}
            query = Query(untried, allows=lambda slot, report: slot.server not in failed and plan.allows(slot, report))
            if may_move and (found := placer.place(query, 1)):
                self._leave_failed(plan, now)
                plan.slots.update(found)
            else:
                plan.load_error, plan.banned = next(iter(plan.failing.values())), {}

    def _leave_failed(self, plan: Plan, now: float) -> None:
        for slot, error in plan.failing.items():
            plan.banned[slot.server] = Ban(now + _BAN_SECONDS, self.kind_at(slot), error)
            plan.release(slot, plan.slots[slot] - plan.ready[slot])

    def _release(self, plan: Plan) -> None:
        """A ready instance goes only once enough others are ready, unless its device may compute wrongly."""
        staying = self._staying(plan)
        for slot in list((plan.slots - staying).elements()):
            kind, others = self.kind_at(slot), self.serving(plan).total() - 1
            if kind not in plan.verdicts:
                is_due = not (plan.target and self._is_open(slot))
            elif not plan.has_passed(kind) or plan.ready[slot] < plan.slots[slot] - staying[slot]:
                is_due = True
            elif self._is_faulty(slot):
                is_due = not plan.target or any(not self._is_faulty(each) for each in plan.ready & staying)
            else:
                is_due = others >= plan.target
            if is_due:
                plan.release(slot)
        if (surplus := staying.total() - plan.target) > 0:
            for slot in self._least_wanted_first(plan, staying)[:surplus]:
                plan.slots -= Counter([slot])
            plan.ready &= plan.slots

    def _least_wanted_first(self, plan: Plan, staying: Counter[Slot]) -> list[Slot]:
        """Those that are not ready, then those that share a machine or a server, then those on slower hardware."""

        def slowness(slot: Slot) -> float:
            measured = plan.verdicts[self.kind_at(slot)].measurement
            return (measured and measured.seconds) or 0

        seen: Counter[object] = Counter()
        ranked = []
        for slot in sorted(staying.elements(), key=lambda slot: (not plan.ready[slot], slowness(slot))):
            machine, server = ("machine", self._servers[slot.server].machine), slot.server
            seen.update([slot, machine, server])
            ranked.append(((seen[slot] > plan.ready[slot], seen[server], seen[machine], slowness(slot)), slot))
        return [slot for _, slot in sorted(ranked, key=lambda item: item[0], reverse=True)]

    def _validate(self, plan: Plan, needs: dict[str, Need], placer: Placer) -> None:
        """Slots one instance on each kind that it has not tried. If that passes, it stays."""
        for kind in needs.keys() - plan.verdicts.keys() - set(map(self.kind_at, plan.slots)) if plan.target else ():
            plan.slots.update(placer.place(Query({kind: needs[kind]}, allows=plan.allows), 1))

    def _fill(self, plan: Plan, needs: dict[str, Need], placer: Placer, wanted: int) -> None:
        staying = self._staying(plan)
        if (missing := wanted - staying.total()) > 0:
            passed = {kind: need for kind, need in needs.items() if plan.has_passed(kind)}
            # Machines of a kind that is still on trial may be about to open, so nothing doubles up yet.
            crowding = (1, 0) if self._is_on_trial(plan) else None
            plan.slots.update(placer.place(Query(passed, staying.elements(), plan.allows, crowding), missing))

    def _is_on_trial(self, plan: Plan) -> bool:
        return any(self.kind_at(slot) not in plan.verdicts for slot in plan.slots)

    def _explain(self, plan: Plan, needs: dict[str, Need], placer: Placer) -> None:
        missing, before = plan.target - self._staying(plan).total(), plan.unplaced
        if missing <= 0 or self._is_on_trial(plan):
            plan.unplaced = None
            return
        objections = {kind: each.objection for kind, each in plan.verdicts.items() if kind in needs and each.objection}
        reasons = [f"on {kind}, {objection}" for kind, objection in objections.items()]
        reasons += [f"on {server}, a worker {ban.error}" for server, ban in list(plan.banned.items())[:_MAX_TRIES]]
        if needs and (gpus := plan.deployment.settings.device_ids):
            reasons.append(f"deviceIds allows only GPU {', '.join(map(str, gpus))}")
        reasons.append(placer.why_not({kind: need for kind, need in needs.items() if kind not in objections}))
        reason = "; ".join(filter(None, reasons)) or self._why_nothing_suits(plan)
        plan.unplaced = f"{missing} of {plan.target} instances cannot be placed: {reason}"
        if not before:
            log.warning("%s %s: %s.", *plan.deployment.key, plan.unplaced)

    def _why_nothing_suits(self, plan: Plan) -> str:
        if not self._servers:
            return "no model server is up"
        settings = plan.deployment.settings
        asked = [f"deviceType {settings.device_type}"] * bool(settings.device_type)
        asked += [f"hardware {' or '.join(settings.kiln.hardware)}"] * bool(settings.kiln.hardware)
        kinds = sorted({device.kind for each in self._servers.values() for device in each.devices})
        return f"it asks for {' and '.join(asked)}, and the servers have {', '.join(kinds)}"
