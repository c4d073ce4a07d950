"""Runs the planner on the servers' reports, and assigns them what it has placed."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable

from ..config.model import MAX_WORKERS
from ..errors import BadRequest, InvalidModel, ResourceNotFound, ServingError
from ..transport.link import Network
from ..transport.messages import Assignment, BundlePart, ReadBundle, Report
from ..transport.records import Deployment, HardwareChecks, Key, ModelView, ServerState, ServerView, View
from .bundling import Bundles
from .fleet import ClusterConfig, Fleet
from .membership import Membership
from .placement.capacity import Slot
from .placement.plan import Plan
from .placement.planner import Planner

_STEP_SECONDS = 0.25
_MAX_BUSY = 0.25  # The share of the master's time that steps may take.
_GATHER_SECONDS = 60  # For the servers to report, at a start.
_REGATHER_SECONDS = 5  # The same for a master that takes over.
_DEMAND_SECONDS = 0.3  # A router repeats its demand well within this.


class Scheduler:
    def __init__(self, config: ClusterConfig, network: Network, fleet: Fleet, on_step: Callable[[], None]) -> None:
        self._settings = settings = config.settings
        self._is_alone = not settings.is_cluster  # Its one server is all that there will ever be.
        self.planner = Planner(settings.core_overcommit, admits_all=self._is_alone)
        commands = settings.hardware_check_command, settings.hardware_repair_command
        checks = None if self._is_alone else HardwareChecks(settings.hardware_check_seconds, *commands)
        self._membership, self._bundles = Membership(network, checks, self), Bundles(config)
        self._fleet, self._on_step, self._is_closing = fleet, on_step, False
        self._due, self._stepped = asyncio.Event(), asyncio.Event()
        self.step_soon, self.on_arrival = self._due.set, self.planner.adopt
        self.duties: list[Callable[[], Awaitable[None]]] = [self._follow_fleet, self._keep_stepping]

    async def gather(self, is_taking_over: bool) -> None:
        """Waits for the servers, so that the first placement sees them all."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REGATHER_SECONDS if is_taking_over else _GATHER_SECONDS):
                while True:
                    self._membership.update(addresses := await self._fleet.members(), 0)
                    if self._membership.reports().keys() == addresses.keys():
                        return
                    await asyncio.sleep(0.02)

    async def run(self) -> None:
        await asyncio.gather(*(duty() for duty in self.duties))

    def step(self) -> None:
        if self._is_closing:  # An assignment would start workers again.
            return
        self._due.clear()
        reports = self._membership.reports()
        self.planner.step(reports, time.monotonic())
        assigned: dict[str, dict[Key, Deployment]] = {name: {} for name in reports}
        for key, plan in self.planner.plans.items():
            # A lone server holds cores for every model, also for one that has no instance just now.
            by_server: dict[str, list[Slot]] = {name: [] for name in reports} if self._is_alone else {}
            for slot in plan.slots.elements():
                by_server.setdefault(slot.server, []).append(slot)
            for server, slots in by_server.items():
                assigned[server][key] = self._deployment_on(plan, slots)
        for name, deployments in assigned.items():
            self._membership.members[name].assign(Assignment(deployments))
        self._on_step()
        self._stepped.set()
        self._stepped = asyncio.Event()

    def view(self) -> View:
        servers, planner = {}, self.planner
        for name, member in sorted(self._membership.members.items()):
            if report := member.report:
                state: ServerState = "silent" if not member.is_up else "drained" if name in planner.drained else "up"
                memory = report.memory >> 28 << 28  # Coarse, or the view would change at every step.
                servers[name] = ServerView(
                    report.machine, member.address, report.pid, state, report.cores, memory, report.devices
                )
        models = {
            key: ModelView(
                plan.deployment.revision,
                plan.target,
                dict(planner.serving(plan)),
                plan.load_error,
                plan.unplaced,
                () if self._is_alone else tuple(plan.verdicts.items()),
                plan.has_streamed,
                plan.is_idempotent,
            )
            for key, plan in planner.plans.items()
        }
        return View(os.getpid(), servers, models)

    def default_workers(self, models: int, is_lone_handler: bool) -> int:
        """One for each GPU, or else for each server. A lone server has one a core, as TorchServe does."""
        reports = self._membership.reports().values()
        cores, gpus = int(sum(each.cores for each in reports)), sum(len(each.devices) - 1 for each in reports)
        if self._settings.batch_op_scheduling:
            count = cores // models
        elif self._is_alone:
            count = 1 if is_lone_handler else gpus or cores
        else:
            count = gpus or len(reports)
        return min(max(count, 1), MAX_WORKERS)

    def check(self, deployment: Deployment) -> None:
        """Hardware may yet join a cluster, so there what suits none is reported and not refused."""
        settings = deployment.settings
        gpus = sum(len(each.devices) - 1 for each in self._membership.reports().values()) if self._is_alone else 0
        if gpus and settings.device_type != "cpu" and (beyond := [n for n in settings.device_ids or () if n >= gpus]):
            raise InvalidModel(f"deviceIds names GPU {min(beyond)}, and there are only {gpus}.")

    def deploy(self, *deployments: Deployment) -> None:
        for each in deployments:
            self.planner.plans.setdefault(each.key, Plan(each, each.settings.min_workers)).update(each)
        self.step_soon()

    def note_demand(self, key: Key) -> None:
        if plan := self.planner.plans.get(key):
            plan.demanded_until = time.monotonic() + _DEMAND_SECONDS
            if not plan.target:
                self.step_soon()

    def ready_workers(self, key: Key) -> int:
        return self.planner.serving(self.planner.plans[key]).total()

    async def settled(self, key: Key) -> None:
        """Until it has just the workers that it should. Raises if they cannot all load or be placed."""
        await self._next_step()
        while plan := self.planner.plans.get(key):
            workers = sum(len(each.models[key].workers) for each in self._reports_of(key))  # Stopping ones too.
            is_at_rest = self.ready_workers(key) == plan.slots.total() == workers
            if is_at_rest and workers == plan.target <= plan.deployment.settings.max_workers:
                return
            if cause := (plan.load_error and f"A worker {plan.load_error}") or (is_at_rest and plan.unplaced):
                raise ServingError("Failed to start workers for model {} version: {}\n{}".format(*key, cause))
            await self._stepped.wait()

    async def remove(self, key: Key) -> None:
        """Once the routers and the servers have answered what they hold of it, or the time for that has passed."""
        plan, deadline = self.planner.plans[key], time.monotonic() + self._settings.unregister_model_timeout
        plan.update(dataclasses.replace(plan.deployment, settings=plan.deployment.settings.with_workers(0, 0)))
        await self._next_step()
        while plan.target and time.monotonic() < deadline:
            await self._stepped.wait()
        del self.planner.plans[key]
        await self._next_step()
        while self._reports_of(key):
            await self._stepped.wait()
        self._bundles.discard(plan.deployment.revision)

    async def drain(self, server: str, is_drained: bool, wait: bool) -> None:
        members, planner = self._membership.members, self.planner
        if self._is_alone:
            raise BadRequest("There is no other server to move instances to. Start with --servers or --ray.")
        if server not in members and server not in planner.drained:
            raise ResourceNotFound(f"There is no server {server}. There are: {', '.join(sorted(members))}.")
        (planner.drained.add if is_drained else planner.drained.discard)(server)
        await self._next_step()
        while wait and server in planner.drained and (member := members.get(server)):
            if not (member.is_up and (report := member.report)):
                raise ServingError(f"{server} gets no more instances. It is silent, so it may still run some.", 409)
            if not report.models:
                return
            for plan in filter(None, map(planner.plans.get, report.models)):
                if (cause := plan.unplaced or plan.load_error) and server in planner.serving(plan):
                    raise ServingError("{} {} stays on {} for now: {}".format(*plan.deployment.key, server, cause), 409)
            await self._stepped.wait()

    async def read_bundle(self, question: ReadBundle) -> BundlePart:
        plan = self.planner.plans.get(question.key)
        if not plan or plan.deployment.revision != question.revision:
            raise ServingError("The model has been unregistered.")
        return BundlePart(await self._bundles.read(plan.deployment, question.offset))

    async def close(self, drain_seconds: float) -> None:
        self._is_closing = True
        await self._membership.stop_all(drain_seconds)
        await self._fleet.close()

    async def _follow_fleet(self) -> None:
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            self._membership.update(await self._fleet.members(), _STEP_SECONDS)
            self.step_soon()

    async def _keep_stepping(self) -> None:
        while await self._due.wait():
            started = time.monotonic()
            self.step()
            await asyncio.sleep((time.monotonic() - started) * (1 / _MAX_BUSY - 1))

    async def _next_step(self) -> None:
        self.step_soon()
        await self._stepped.wait()

    def _reports_of(self, key: Key) -> list[Report]:
        return [report for report in self._membership.reports().values() if key in report.models]

    def _deployment_on(self, plan: Plan, slots: list[Slot]) -> Deployment:
        settings, count = plan.deployment.settings, len(slots)
        return dataclasses.replace(
            plan.deployment,
            settings=settings.with_workers(count, max(count, settings.max_workers) if self._is_alone else count),
            slots=tuple(slot.gpu for slot in slots),
            is_on_trial=any(self.planner.kind_at(slot) not in plan.verdicts for slot in slots),
            attempt=plan.attempt,
        )
