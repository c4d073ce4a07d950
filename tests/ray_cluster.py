"""A real Ray cluster of several nodes that cannot leave loopback. Run as a module, it is that cluster's keeper."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

_FAST_DETECTION = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


class RayCluster:
    def __init__(self, keeper, environment, is_private):
        self._keeper, self.is_private = keeper, is_private
        self.address = self._hear()
        self.environment = environment  # For whatever connects to it.

    def add_node(self, **options):
        """Returns its id."""
        print(json.dumps(options), file=self._keeper.stdin, flush=True)
        return self._hear()

    def remove_node(self, node_id):
        """Without warning."""
        print(json.dumps(node_id), file=self._keeper.stdin, flush=True)
        self._hear()

    def _hear(self):
        return json.loads(self._keeper.stdout.readline())


@contextlib.contextmanager
def ray_cluster():
    """Only a head, which offers no CPU. Each of these settings keeps Ray from one way of calling home."""
    from tests.namespaces import only_loopback  # The keeper runs this file by its path.

    with (
        only_loopback() as is_private,
        tempfile.TemporaryDirectory(
            prefix="ray", dir="/tmp", ignore_cleanup_errors=True
        ) as home,  # Short, for sockets.
        socket.socket() as deaf,
    ):
        deaf.bind(("127.0.0.1", 0))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: "" for name in os.environ if name.lower().endswith("_proxy")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        own = {name: value for name, value in (os.environ | environment).items() if value}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-P", __file__], env=own, cwd=home, **pipes) as keeper:
            try:
                yield RayCluster(keeper, environment, is_private)
            finally:
                for process in *keeper.children(recursive=True), keeper:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def _keep():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a cluster that a script starts in the background.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    def quiet(resources=(), **options):
        resources = {"TPU": 0, **dict(resources)}
        return {"node_ip_address": "127.0.0.1", "resources": resources, "object_store_memory": 80 << 20, **options}

    head = quiet(num_cpus=0, include_dashboard=False, _system_config=_FAST_DETECTION)
    cluster, nodes = Cluster(initialize_head=True, head_node_args=head), {}
    print(json.dumps(cluster.address), file=answers, flush=True)
    for order in map(json.loads, sys.stdin):
        if isinstance(order, dict):
            node = cluster.add_node(**quiet(**{"num_cpus": 1} | order))
            nodes[node.node_id] = node
        else:
            cluster.remove_node(node := nodes.pop(order), allow_graceful=False)
        print(json.dumps(node.node_id), file=answers, flush=True)


if __name__ == "__main__":
    _keep()
