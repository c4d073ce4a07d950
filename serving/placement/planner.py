"""Brings the models' seats into line with what they want and with what the servers report, a step at a time."""

import logging
from collections import Counter
from collections.abc import Mapping

from ..master.view import Verdict
from ..model_server.deployment import Key
from ..model_server.status import Status
from ..network.messages import Report
from .moves import Mover
from .placer import Placer, Wish
from .plan import Ban, Plan
from .rooms import Need, Spot

log = logging.getLogger("torchkiln.serve")

_BAN_SECONDS = 300
_MOST_TRIES = 3  # Servers on which a model fails, before the fault is taken to be its own or their hardware's.
_MOVE_SECONDS = 2  # Between looks for better places.


class Planner:
    def __init__(self, core_overcommit: float) -> None:
        self.plans: dict[Key, Plan] = {}
        self.drained: set[str] = set()
        self._core_overcommit = core_overcommit
        self._servers: Mapping[str, Report] = {}
        self._stepped_at = self._moved_at = 0.0

    def adopt(self, server: str, report: Report) -> None:
        """What a server still runs from before: from an earlier master, or from before it fell silent."""
        for key, status in report.models.items():
            if (plan := self.plans.get(key)) and plan.deployment.revision == status.revision:
                plan.seats |= Counter(Spot(server, gpu) for gpu in status.seats)

    def step(self, servers: Mapping[str, Report], now: float) -> None:
        seconds, self._stepped_at, self._servers = min(now - self._stepped_at, 1), now, servers
        placer = Placer(servers, self._is_open)
        is_gpu_by_kind = {device.kind: device.gpu is not None for each in servers.values() for device in each.devices}
        needs: dict[Key, dict[str, Need]] = {}
        for key, plan in self.plans.items():
            self._observe(plan, now, seconds)
            self._release(plan)
            for spot in plan.seats.elements():
                placer.reserve(spot, plan.need(self.kind_at(spot), self._core_overcommit))
            needs[key] = {kind: plan.need(kind, self._core_overcommit) for kind in plan.kinds(is_gpu_by_kind)}
        # The largest go first, while there is room for them. But no model gets a second seat before all have one.
        sizes = {key: max(own.values(), default=()) for key, own in needs.items()}
        in_order = sorted(self.plans.items(), key=lambda item: sizes[item[0]], reverse=True)
        for key, plan in in_order:
            self._handle_failures(plan, needs[key], placer, now)
            self._fill(plan, needs[key], placer, min(plan.target, 1))
        for key, plan in in_order:
            self._validate(plan, needs[key], placer)
            self._fill(plan, needs[key], placer, plan.target)
        if now - self._moved_at >= _MOVE_SECONDS:
            under_way = {spot.server for plan in self.plans.values() for spot in plan.moving}
            self._moved_at, mover = now, Mover(servers, placer, under_way)
            for key, plan in in_order:
                if plan.ready == plan.seats == self._staying(plan):
                    mover.consider(plan, {kind: need for kind, need in needs[key].items() if plan.has_passed(kind)})
        for key, plan in self.plans.items():
            self._explain(plan, needs[key], placer)

    def serving(self, plan: Plan) -> Counter[str]:
        """The ready instances that have passed validation, by server."""
        return Counter(spot.server for spot in plan.ready.elements() if plan.has_passed(self.kind_at(spot)))

    def kind_at(self, spot: Spot) -> str:
        return self._servers[spot.server].device(spot.gpu).kind

    def _is_open(self, spot: Spot) -> bool:
        return spot.server not in self.drained and not self._is_faulty(spot)

    def _is_faulty(self, spot: Spot) -> bool:
        report = self._servers[spot.server]
        return bool(report.device(None).fault or report.device(spot.gpu).fault)

    def _staying(self, plan: Plan) -> Counter[Spot]:
        """The seats that count towards its target."""
        return Counter(
            {
                spot: count
                for spot, count in (plan.seats - plan.moving).items()
                if self._is_open(spot) and plan.has_passed(self.kind_at(spot))
            }
        )

    def _observe(self, plan: Plan, now: float, seconds: float) -> None:
        plan.seats = Counter({spot: count for spot, count in plan.seats.items() if spot.server in self._servers})
        plan.banned = {server: ban for server, ban in plan.banned.items() if ban.until > now}
        statuses: dict[str, Status] = {}
        for spot in plan.seats:
            status = self._servers[spot.server].models.get(plan.deployment.key)
            if status and status.revision == plan.deployment.revision:
                statuses[spot.server] = status
        plan.ready, plan.resident_bytes, plan.failing = Counter(), {}, {}
        for server, status in statuses.items():
            plan.has_streamed |= status.has_streamed
            for worker in status.ready:
                kind = self.kind_at(spot := Spot(server, worker.gpu))
                plan.ready[spot] += 1
                plan.resident_bytes[kind] = max(plan.resident_bytes.get(kind, 0), worker.resident_bytes)
                if worker.measurement and kind not in plan.verdicts:
                    plan.judge(kind, worker.measurement)
        plan.ready &= plan.seats
        plan.moving &= plan.seats
        for spot in plan.seats - plan.ready:
            if (status := statuses.get(spot.server)) and status.load_error and status.attempt == plan.attempt:
                plan.failing[spot] = status.load_error
        if plan.ready == plan.seats and (plan.seats.total() == plan.target or plan.unplaced):
            wait = sum(each.wait for each in statuses.values()) / max(len(statuses), 1)
            busy = seconds * sum(each.busy_workers for each in statuses.values())
            target = plan.scaler.advise(plan.deployment.settings, plan.target, seconds, wait, busy)
            if plan.unplaced:
                target = min(target, plan.target)
            if target != plan.target:
                log.info("%s %s goes from %d to %d workers.", *plan.deployment.key, plan.target, target)
            plan.target = target

    def _handle_failures(self, plan: Plan, needs: dict[str, Need], placer: Placer, now: float) -> None:
        """A model leaves the servers on which it cannot load. If it loads on none, the last ones go on trying."""
        failed = {spot.server for spot in plan.failing}
        if not failed:
            plan.load_error = None
        elif self.serving(plan).keys() - failed:
            plan.load_error = None
            self._leave_failed(plan, now)
            kinds = Counter(ban.kind for ban in plan.banned.values())
            for ban in plan.banned.values():
                if kinds[ban.kind] >= _MOST_TRIES:
                    plan.verdicts.setdefault(ban.kind, Verdict(None, f"a worker {ban.error}"))
        elif plan.load_error or all(spot.server in failed for spot in plan.seats):  # Or another may yet load.
            may_move = not plan.load_error and len(failed | plan.banned.keys()) < _MOST_TRIES
            untried = {kind: need for kind, need in needs.items() if plan.has_passed(kind) or kind not in plan.verdicts}
            wish = Wish(untried, allows=lambda spot, report: spot.server not in failed and plan.allows(spot, report))
            if may_move and (found := placer.place(wish, 1)):
                self._leave_failed(plan, now)
                plan.seats.update(found)
            else:
                plan.load_error, plan.banned = next(iter(plan.failing.values())), {}

    def _leave_failed(self, plan: Plan, now: float) -> None:
        for spot, error in plan.failing.items():
            plan.banned[spot.server] = Ban(now + _BAN_SECONDS, self.kind_at(spot), error)
            plan.release(spot, plan.seats[spot] - plan.ready[spot])

    def _release(self, plan: Plan) -> None:
        """A ready instance goes only once enough others are ready, unless its device may compute wrongly."""
        staying = self._staying(plan)
        for spot in list((plan.seats - staying).elements()):
            kind, others = self.kind_at(spot), self.serving(plan).total() - 1
            if kind not in plan.verdicts:
                is_due = not (plan.target and self._is_open(spot))
            elif not plan.has_passed(kind) or plan.ready[spot] < plan.seats[spot] - staying[spot]:
                is_due = True
            elif self._is_faulty(spot):
                is_due = not plan.target or any(not self._is_faulty(each) for each in plan.ready & staying)
            else:
                is_due = others >= plan.target
            if is_due:
                plan.release(spot)
        if (surplus := staying.total() - plan.target) > 0:
            for spot in self._least_wanted_first(plan, staying)[:surplus]:
                plan.seats -= Counter([spot])
            plan.ready &= plan.seats

    def _least_wanted_first(self, plan: Plan, staying: Counter[Spot]) -> list[Spot]:
        """Those that are not ready, then those that share a machine or a server, then those on slower hardware."""

        def slowness(spot: Spot) -> float:
            measured = plan.verdicts[self.kind_at(spot)].measurement
            return (measured and measured.seconds) or 0

        seen: Counter[object] = Counter()
        ranked = []
        for spot in sorted(staying.elements(), key=lambda spot: (not plan.ready[spot], slowness(spot))):
            machine, server = ("machine", self._servers[spot.server].machine), spot.server
            seen.update([spot, machine, server])
            ranked.append(((seen[spot] > plan.ready[spot], seen[server], seen[machine], slowness(spot)), spot))
        return [spot for _, spot in sorted(ranked, key=lambda item: item[0], reverse=True)]

    def _validate(self, plan: Plan, needs: dict[str, Need], placer: Placer) -> None:
        """Seats one instance on each kind that it has not tried. If that passes, it stays."""
        for kind in needs.keys() - plan.verdicts.keys() - set(map(self.kind_at, plan.seats)) if plan.target else ():
            plan.seats.update(placer.place(Wish({kind: needs[kind]}, allows=plan.allows), 1))

    def _fill(self, plan: Plan, needs: dict[str, Need], placer: Placer, wanted: int) -> None:
        staying = self._staying(plan)
        if (missing := wanted - staying.total()) > 0:
            passed = {kind: need for kind, need in needs.items() if plan.has_passed(kind)}
            # Machines of a kind that is still on trial may be about to open, so nothing doubles up yet.
            crowding = (1, 0) if self._is_on_trial(plan) else None
            plan.seats.update(placer.place(Wish(passed, staying.elements(), plan.allows, crowding), missing))

    def _is_on_trial(self, plan: Plan) -> bool:
        return any(self.kind_at(spot) not in plan.verdicts for spot in plan.seats)

    def _explain(self, plan: Plan, needs: dict[str, Need], placer: Placer) -> None:
        missing, before = plan.target - self._staying(plan).total(), plan.unplaced
        if missing <= 0 or self._is_on_trial(plan):
            plan.unplaced = None
            return
        objections = {kind: each.objection for kind, each in plan.verdicts.items() if kind in needs and each.objection}
        reasons = [f"on {kind}, {objection}" for kind, objection in objections.items()]
        reasons += [f"on {server}, a worker {ban.error}" for server, ban in list(plan.banned.items())[:_MOST_TRIES]]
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
