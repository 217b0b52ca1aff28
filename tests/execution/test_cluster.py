"""Starting, securing and stopping a local cluster."""

import ast
import importlib.util
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import dask.config
import psutil
import pytest

import mtdist
from mtdist.execution.cluster import Cluster, ClusterError
from mtdist.execution.executor import make_executor


def list_listening_ports(pids):
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections()]
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_cluster_starts_workers_on_demand():
    def read_environment():
        return {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "PYTHONPATH")}

    environment = read_environment()
    with Cluster() as cluster:
        assert make_executor(cluster).map_tasks(lambda _: os.getpid(), [0]) == [os.getpid()]
        assert not cluster.started
    with Cluster(workers=2) as cluster:
        assert len(cluster.get_connection(1).client.nthreads()) == 1
        assert os.getpid() not in make_executor(cluster).map_tasks(lambda _: os.getpid(), range(2))
        assert len(cluster.client.nthreads()) == 2
    assert read_environment() == environment


def test_cluster_replaces_killed_worker():
    config = {"distributed.deploy.lost-worker-timeout": "1ms"}
    with dask.config.set(config), Cluster(workers=1, wait=30) as cluster:
        (killed_pid,) = make_executor(cluster).map_tasks(lambda _: os.getpid(), [0])
        os.kill(killed_pid, signal.SIGKILL)
        assert make_executor(cluster).map_tasks(lambda _: os.getpid(), [0]) != [killed_pid]


@pytest.mark.parametrize("require_encryption", [False, True])
def test_cluster_requires_key_on_every_port(require_encryption):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    other_ports = list_listening_ports([os.getpid()])
    config = {"distributed.comm.require-encryption": require_encryption}
    with dask.config.set(config), Cluster(workers=1) as cluster:
        pids = [os.getpid(), *cluster.client.run(os.getpid).values()]
        ports = list_listening_ports(pids) - other_ports
        assert len(ports) == 3  # the scheduler, the nanny and the worker
        for address in ports:
            assert address.ip == "127.0.0.1"
            # The handshake shows that the port uses TLS. Dask greets each peer that it accepts.
            with context.wrap_socket(socket.create_connection(address, timeout=60)) as peer:
                try:
                    greeting = peer.recv(1)
                except (ssl.SSLError, ConnectionError):
                    greeting = b""
            assert greeting == b""


def test_cluster_serves_dashboard_on_request():
    with Cluster(workers=1, dashboard=True) as cluster:
        url = cluster.client.dashboard_link.replace("/status", "/health")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(url).read() == b"ok"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "only one of `scheduler`"),
        ({"workers": 0}, "`workers` must be >= 1, got 0"),
        ({"kind": "pbs"}, "`kind` must be 'local' or 'slurm', got 'pbs'"),
        ({"wait": float("nan")}, "`wait` must be >= 0, got nan"),
    ],
)
def test_cluster_rejects_invalid_arguments(options, message):
    with pytest.raises(ClusterError, match=message):
        Cluster(**options)


def test_cluster_explains_missing_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import mtdist\nwith mtdist.Cluster(workers=1) as c:\n    c.client\n")
    environment = os.environ | {"PYTHONPATH": str(Path(mtdist.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment
    )
    errors = re.findall(r"^\S*ClusterError: .*", process.stderr, re.MULTILINE)
    assert process.returncode == 1 and 'if __name__ == "__main__":' in errors[-1], process.stderr


def find_module_names(tree):
    """Yield the dotted strings in each call, function or assignment that lists modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
        elif isinstance(node, ast.Assign):
            name = ast.unparse(node.targets[0])
        elif isinstance(node, ast.AnnAssign):
            name = ast.unparse(node.target)
        else:
            name = getattr(node, "name", None) or ""
        if re.search("modules|preload|warm_up", name, re.IGNORECASE):
            for child in ast.walk(node):
                value = child.value if isinstance(child, ast.Constant) else None
                if isinstance(value, str) and re.fullmatch(r"[a-z_]\w*(\.\w+)+", value):
                    yield value


def test_preloaded_modules_exist():
    """The fork server ignores a module that it cannot import."""
    paths = Path(mtdist.__file__).parent.rglob("*.py")
    names = {name for path in paths for name in find_module_names(ast.parse(path.read_text()))}
    assert "mtdist.execution.preload" in names
    assert any(name.startswith("mtdist.incremental.") for name in names)
    assert [name for name in names if importlib.util.find_spec(name) is None] == []
