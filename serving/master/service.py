"""The master as a member of a cluster: it answers the routers, and keeps a journal from which the next one goes on."""

import asyncio
import copy
import functools
from typing import NamedTuple

from ..transport import messages
from ..transport.framing import pack, unpack
from ..transport.link import Endpoint, Link, Network
from ..transport.messages import Change, ClusterStatus, Demand, Register
from ..transport.records import Entry, Model, View, Workflow
from .fleet import ClusterConfig, Fleet
from .master import Master
from .registry import Registry
from .reloading import Reloader
from .scheduler import Scheduler
from .workflows import Workflows

JOURNAL = "journal"  # In the scratch folder, which lives as long as the command.


class _Journal(NamedTuple):
    """The instances are not in it: the servers say what they run."""

    status: ClusterStatus
    unopened: list[Entry]
    drained: set[str]


class MasterService(Endpoint):
    def __init__(self, config: ClusterConfig, network: Network, fleet: Fleet) -> None:
        self.scheduler = Scheduler(config, network, fleet, self._publish)
        self.routers: set[Link] = set()
        self._config, self._keys = config, config.keys
        self._master = Master(config.settings, self.scheduler, config.scratch)
        self._master.on_change = self._note_change
        self._workflows = Workflows(self._master, self.scheduler, config.settings, config.scratch)
        self._published: View | None = None

    async def start(self) -> None:
        """Until it knows the servers and the models. Then it takes routers, while `scheduler.run` runs."""
        path = self._config.scratch / JOURNAL
        if is_taking_over := path.exists():
            self._take_over(unpack(path.read_bytes(), _Journal))
        if self._config.settings.reload and self._config.handler:
            reloader = Reloader(self._master, self.scheduler, self._config)
            self.scheduler.duties.append(functools.partial(reloader.run, is_taking_over))
        await self.scheduler.gather(is_taking_over)
        if not is_taking_over:
            await self._master.start(self._config.handler)
            await self._workflows.restore()
        self.scheduler.step()

    async def stop(self, cut_short: asyncio.Event) -> None:
        """Drains the servers and ends them. `scheduler.run` must have been cancelled."""
        drain = asyncio.create_task(self.scheduler.close(self._config.settings.unregister_model_timeout))
        await asyncio.wait([drain, asyncio.create_task(cut_short.wait())], return_when=asyncio.FIRST_COMPLETED)
        await (drain if drain.done() else self.scheduler.close(0))

    def on_message(self, router: Link, message: Register | Demand) -> None:
        if isinstance(message, Demand):
            self.scheduler.note_demand(message.key)
        else:
            self.routers.add(router)
            self._note_change()

    async def on_call(self, router: Link, change: Change) -> Model | Workflow | None:
        try:
            match change:
                case messages.RegisterModel(entry, wait):
                    return await self._master.register(entry, wait)
                case messages.UnregisterModel(name, version):
                    await self._master.unregister(name, version)
                case messages.ScaleModel(name, version, min_workers, max_workers, wait):
                    await self._master.scale(name, version, min_workers, max_workers, wait)
                case messages.SetDefault(name, version):
                    await self._master.set_default(name, version)
                case messages.RegisterWorkflow(workflow):
                    return await self._workflows.register(workflow)
                case messages.UnregisterWorkflow(name):
                    await self._workflows.unregister(name)
                case messages.AwaitWorkers(key):
                    await self.scheduler.settled(key)
                case messages.DrainServer(server, is_drained, wait):
                    await self.scheduler.drain(server, is_drained, wait)
                case messages.ShareKeys(keys):
                    self._keys = keys
                    self._note_change()
            return None
        finally:  # The caller hears the new status before it hears that its change is made.
            self.scheduler.step()

    def on_close(self, router: Link) -> None:
        self.routers.discard(router)

    def _take_over(self, journal: _Journal) -> None:
        status, planner = journal.status, self.scheduler.planner
        self._keys, planner.drained = status.keys, journal.drained
        registry, self._workflows.registered = Registry(status.models, status.defaults), status.workflows
        for node in status.models:
            if node.workflow and node.workflow not in status.workflows:  # It was on its way in or out.
                registry.remove(node)
        self._master.resume(registry, journal.unopened, self._config.handler)
        for key, plan in planner.plans.items():
            model = status.view.models[key]
            plan.target, plan.verdicts, plan.has_streamed = model.wanted, dict(model.verdicts), model.has_streamed

    def _note_change(self) -> None:
        self._published = None
        self.scheduler.step_soon()

    def _publish(self) -> None:
        if (view := self.scheduler.view()) == self._published:
            return
        self._published, registry = view, self._master.registry
        # Copies, since a router in this process gets the very objects.
        defaults = [(name, model.version) for name, model in registry.defaults.items()]
        status = ClusterStatus(
            view, list(map(copy.copy, registry)), defaults, self._keys, dict(self._workflows.registered)
        )
        if self._config.settings.is_cluster:
            partial = self._config.scratch / f"{JOURNAL}.partial"
            partial.write_bytes(pack(_Journal(status, self._master.unopened, self.scheduler.planner.drained)))
            partial.replace(partial.with_name(JOURNAL))
        for router in self.routers:
            router.send(status)
