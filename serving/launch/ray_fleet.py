"""`--ray ADDRESS`: a model server on each node. Ray starts them, and says which nodes live.

Ray's own links are not encrypted, so they carry only public keys and certificates. All else goes over ours.
"""

import asyncio
import contextlib
import dataclasses
import logging
import os
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import SettingError
from ..logs import log_to_stderr
from ..master.fleet import ClusterConfig
from ..model_server.hardware.gpus import visible_devices
from ..model_server.hardware.topology import read_topology
from ..model_server.server import ServerConfig
from ..model_server.service import Identity
from ..transport.credentials import Authority, Credentials, KeyPair
from ..transport.framing import pack, unpack
from ..transport.records import Address
from ..transport.sockets import listen
from .server_process import run_server

log = logging.getLogger("torchkiln.serve")

HARDWARE_LABEL = "kiln-hardware"
_KNOCK_SECONDS = 5
# Ray's workers are nice by 15, and without privileges a process cannot take that back.
_FULL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}
_RESTART_SECONDS, _LONGEST_PAUSE = 1, 60


class RayFleet:
    def __init__(self, config: ClusterConfig, authority: Authority) -> None:
        address = config.settings.ray_address
        if address == "local":
            raise SettingError("--ray takes the address of a cluster that runs. For this machine, pass --servers.")
        try:
            _knock(str(address))
            ray.init(address, namespace=f"kiln-{config.cluster_id}", logging_level=logging.WARNING)
        except (OSError, RuntimeError, ValueError) as error:
            raise SettingError(f"No Ray cluster answers at {address}: {error}") from None
        self._config, self._authority = config, authority
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._actors: dict[str, Any] = {}
        self._addresses: dict[str, Address] = {}

    async def members(self) -> dict[str, Address | None]:
        """By Ray's custom, a node that offers no CPU, as many heads do, is not for work."""
        nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"] and node["Resources"].get("CPU")]
        alive = {f"{node['NodeManagerHostname']}-{node['NodeID'][:6]}": node for node in nodes}
        for name in self._keepers.keys() - alive.keys():
            log.warning("The node of %s has left the cluster.", name)
            self._keepers.pop(name).cancel()
            self._actors.pop(name, None)
        for name in alive.keys() - self._keepers.keys():
            self._keepers[name] = asyncio.create_task(self._keep(name, alive[name]))
        return {name: self._addresses.get(name) for name in alive}

    async def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        if self._actors:
            ends = [asyncio.wrap_future(actor.end.remote().future()) for actor in self._actors.values()]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*ends, return_exceptions=True), 2)
        for actor in self._actors.values():
            ray.kill(actor)

    async def _keep(self, name: str, node: dict[str, Any]) -> None:
        config, pause = self._config, _RESTART_SECONDS
        # It reserves nothing: our own placement hands the node out, by what is in use there.
        options = ray.remote(_Host).options(
            name=name,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            runtime_env=_FULL_PRIORITY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        settings = pack(ServerConfig.of(config.settings))
        while True:
            self._actors[name] = actor = options.remote(name, node, settings, config.cluster_id)
            try:
                certificate = self._authority.issue(await actor.public_key.remote())
                port = await actor.start.remote(certificate, self._authority.certificate)
                self._addresses[name] = node["NodeManagerAddress"], port
                pause = _RESTART_SECONDS
                await actor.end.remote()
            except ray.exceptions.RayError as error:
                if name in self._addresses:
                    log.warning("%s has died.", name)
                else:
                    log.error("%s cannot start. Each node needs this release of torchkiln. %s", name, error)
            finally:
                self._addresses.pop(name, None)
            ray.kill(actor)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


class _Host:
    """The actor in which a model server runs. Requests do not pass through Ray."""

    def __init__(self, name: str, node: dict[str, Any], settings: bytes, cluster_id: str) -> None:
        self._config: ServerConfig = unpack(settings, ServerConfig)
        log_to_stderr()
        _undo_rays_limits()
        topology, cpus = read_topology(max_gpus=self._config.number_of_gpu), node["Resources"]["CPU"]
        topology = dataclasses.replace(topology, quota=min(cpus, topology.quota or cpus))
        if topology.gpus:
            os.environ.update(visible_devices(topology.gpus))
        self._folder = Path(tempfile.gettempdir(), f"kiln-{cluster_id}-{node['NodeID'][:12]}")
        shutil.rmtree(self._folder, ignore_errors=True)  # A predecessor's.
        self._folder.mkdir(0o700)
        label = node["Labels"].get(HARDWARE_LABEL)
        self._identity = Identity(name, node["NodeID"], topology, 1, label, self._folder)
        self._listener, self._keys = listen((node["NodeManagerAddress"], 0)), KeyPair.generate()
        self._life: asyncio.Task[None] | None = None

    async def public_key(self) -> bytes:
        return self._keys.public

    async def start(self, certificate: bytes, authority: bytes) -> int:
        """Returns its port. For a master that takes over, it is running already."""
        credentials = Credentials(self._keys.private, certificate, authority)
        self._life = self._life or asyncio.create_task(self._live(credentials))
        return self._listener.getsockname()[1]

    async def end(self) -> None:
        assert self._life
        await asyncio.shield(self._life)

    async def _live(self, credentials: Credentials) -> None:
        try:
            await run_server(self._listener, self._identity, self._config, credentials)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            # Nobody may be left to end a detached actor.
            asyncio.get_running_loop().call_later(1, ray.kill, ray.get_runtime_context().current_actor)


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for a quarter of an hour."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.hostname and url.port:
        is_own = not url.scheme and url.hostname in ("localhost", "127.0.0.1", "::1")  # As Ray reads these.
        host = ray.util.get_node_ip_address() if is_own else url.hostname
        socket.create_connection((host, url.port), _KNOCK_SECONDS).close()


def _undo_rays_limits() -> None:
    """An actor that reserves nothing gets one thread and perhaps no GPU. The instances get the node's own settings."""
    of_the_node = psutil.Process(os.getppid()).environ()
    for name in "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES":
        os.environ.pop(name, None)
        if name in of_the_node:
            os.environ[name] = of_the_node[name]
    # Ray also makes its workers the first to be killed when memory runs out, ahead of the process that has taken it.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{os.getppid()}/oom_score_adj").read_text())
