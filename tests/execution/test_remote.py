"""Schedulers and workers that mtdist does not manage."""

import os
import socket
import subprocess
import sys
import time

import dask.config
import pytest
from distributed import Client, LocalCluster, Status

import mtdist
from mtdist.execution import dispatch
from mtdist.execution.cluster import Cluster, ClusterError
from mtdist.execution.executor import make_executor
from mtdist.schema import ReasonCode

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}


@pytest.fixture
def unused_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def user_cluster():
    """Two workers in this process. Without a memory limit, only a test pauses or resumes them."""
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "memory_limit": 0}
    with LocalCluster(**options, **LOOPBACK_OPTIONS, silence_logs=50) as cluster:
        yield cluster


def pause_worker(worker):
    worker.loop.add_callback(setattr, worker, "status", Status.paused)
    while worker.status != Status.paused:
        time.sleep(0.01)


def test_get_connection_reports_missing_scheduler(tmp_path, unused_address):
    with pytest.raises(ClusterError, match="no scheduler wrote it within 0.2 s"):
        Cluster(scheduler_file=tmp_path / "missing.json", wait=0.2).get_connection()
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.5s"}),
        pytest.raises(ClusterError, match=f"cannot reach the scheduler at {unused_address}"),
    ):
        Cluster(scheduler=unused_address).get_connection()


@pytest.mark.parametrize(
    "protocol, require_encryption, cause",
    [
        ("tls", False, "names no TLS certificate"),
        ("tcp", True, "expected a tls:// address"),
        ("http", False, "expected an address of the form"),
        ("tcp", False, "Timed out"),
    ],
)
def test_get_connection_prints_no_traceback(unused_address, protocol, require_encryption, cause):
    script = (
        "import sys, mtdist\n"
        "try: mtdist.Cluster(scheduler=sys.argv[1]).client\n"
        "except mtdist.InputError as error: print(error); sys.exit(2)"
    )
    environment = os.environ | {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": str(require_encryption),
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s",
    }
    command = [sys.executable, "-c", script, f"{protocol}://{unused_address}"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert cause in process.stdout and process.stderr == ""


def test_validate_workers_reports_unusable_workers(user_cluster):
    with Cluster(scheduler=user_cluster.scheduler_address, wait=0.5) as cluster:
        executor = make_executor(cluster)
        executor.validate_workers(lambda: "")
        with pytest.raises(ClusterError, match=r"the worker at tcp://127.0.0.1:\d+: no access"):
            executor.validate_workers(lambda: "no access")
        cluster.client.retire_workers(list(cluster.client.nthreads()))
        with pytest.raises(ClusterError, match="no worker joined .* within 0.5 s"):
            executor.validate_workers(lambda: "")


def test_map_tasks_rejects_other_version(user_cluster, monkeypatch):
    monkeypatch.setattr(mtdist, "__version__", "9.9")  # what the scheduler and workers report
    with (
        Client(user_cluster, set_as_default=False) as client,
        pytest.raises(ClusterError, match="has mtdist 9.9, but the command has"),
    ):
        make_executor(client).map_tasks(abs, [1, 2])


def test_stream_tasks_leaves_paused_worker_and_fails_when_all_pause(user_cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_STALL_SECONDS", 1.0)
    user_cluster.scheduler.extensions["stealing"].balance = lambda: None
    user_cluster.scheduler.periodic_callbacks["stealing"].callback = lambda: None
    first_worker, second_worker = user_cluster.workers.values()
    with Cluster(scheduler=user_cluster.scheduler_address, wait=1) as cluster:
        stream = make_executor(cluster).stream_tasks(time.sleep, [0.2] * 8, timeout=60)
        results = [next(stream)]
        pause_worker(first_worker)
        assert dict([*results, *stream]) == dict.fromkeys(range(8))

        stream = make_executor(cluster).stream_tasks(time.sleep, [0.2] * 8)
        next(stream)
        pause_worker(second_worker)
        with pytest.raises(ClusterError, match="every worker .* has been paused for 1 s"):
            list(stream)
        with pytest.raises(ClusterError, match="every worker .* has been paused for 1 s"):
            make_executor(cluster).validate_workers(lambda: "")


def test_stream_tasks_reports_worker_killed_by_its_nanny():
    def fill_memory(_):
        block = b"x" * 500_000_000
        time.sleep(30)
        return len(block)

    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "500MB"}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(**options, **LOOPBACK_OPTIONS, silence_logs=50) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        ((_, failure),) = make_executor(client).stream_tasks(fill_memory, [0])
    assert failure.code == ReasonCode.OUT_OF_MEMORY
