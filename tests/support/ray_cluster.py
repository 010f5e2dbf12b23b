"""A Ray cluster on loopback, which reports to nobody. Use it only with the `loopback_only` fixture.

By default Ray posts a report even with its statistics off, and asks the metadata addresses of the cloud providers.
"""

import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

_NODE = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}


class _Discard(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def two_nodes():
    """Yields a `ray.cluster_utils.Cluster`. Meanwhile this process's variables let a command join it."""
    # Not pytest's folder: Ray's sockets lie in this one, and their paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        HTTPServer(("127.0.0.1", 0), _Discard) as reports,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=reports.serve_forever, daemon=True).start()
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        for name, value in {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{reports.server_port}/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }.items():
            patch.setenv(name, value)
        cluster = pytest.importorskip("ray.cluster_utils").Cluster()
        try:
            cluster.add_node(include_dashboard=False, **_NODE)
            cluster.add_node(**_NODE)
            yield cluster
        finally:
            cluster.shutdown()
            reports.shutdown()


def processes_of(node):
    """The node's raylet, and every process under it."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [raylet, *raylet.children(recursive=True)]


def kill_node(node):
    """Kills the raylet and its workers, which would otherwise go on for a while. Returns the processes under those."""
    raylet, *others = processes_of(node)
    direct = raylet.children()
    for process in (raylet, *direct):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return [process for process in others if process not in direct]
