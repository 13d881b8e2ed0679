"""Run a command in a network namespace that has only loopback, and leave no process behind.

Ray probes an outside address when it starts, and listens on every interface. Tests and benchmarks
therefore start it only in here. The command also gets a process namespace of its own: when it
ends, the kernel ends whatever it started, and it can signal nothing else.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent


def _prefix():
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays as process 1, to collect the orphans of a killed node.
    return ["unshare", *as_root, *namespaces, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]


def can_isolate():
    """Return whether this machine lets the caller make the namespaces."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*_prefix(), "true"], capture_output=True).returncode == 0


def is_isolated():
    """Return whether this process was started by `run_isolated`, and sees only loopback."""
    interfaces = [name for _, name in socket.if_nameindex()]
    return "TIERSTORE_ISOLATED" in os.environ and interfaces == ["lo"]


def run_isolated(command, **options):
    """Run `command` from the project's folder; `options` are those of ``subprocess.run``."""
    # Ray's sockets live in this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="ts", dir="/tmp") as folder:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))}
        environment |= {
            "TIERSTORE_ISOLATED": "1",
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        }
        return subprocess.run([*_prefix(), *command], cwd=_ROOT, env=environment, **options)


@contextlib.contextmanager
def two_nodes(*, cpus=1):
    """Start a Ray cluster of two nodes, and yield it. Only for a process that `is_isolated`."""
    if not is_isolated():
        raise RuntimeError("Ray may start only under run_isolated")
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": cpus, "object_store_memory": 512 << 20, "node_ip_address": "127.0.0.1"}
    # By default, Ray takes half a minute to give a node up for dead.
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = node | {"include_dashboard": False, "_system_config": checks}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(**node)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
