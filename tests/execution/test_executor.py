"""The executors' results, laziness, timeouts and crash isolation."""

import ctypes
import os
import time
from functools import partial

import dask.config
import numpy as np
import psutil
import pytest

from mtdist._numeric.threads import count_usable_cores, get_thread_count
from mtdist.execution import local
from mtdist.execution.cluster import Cluster, ClusterError
from mtdist.execution.dispatch import IN_FLIGHT_PER_THREAD
from mtdist.execution.executor import TaskFailure, make_executor
from mtdist.schema import ReasonCode

NO_DASK_RETRIES = {"distributed.scheduler.allowed-failures": 0}  # each retry restarts a worker


@pytest.fixture(params=["threads", "dask"])
def executor(request):
    return make_executor(request.getfixturevalue("client") if request.param == "dask" else None)


def test_requested_is_true_only_for_selected_cluster(client):
    clients = None, Cluster(), Cluster(workers=1), client
    assert [make_executor(each).requested for each in clients] == [False, False, True, True]


def test_map_tasks_keeps_item_order(executor):
    def compute_square(number):
        if number == 0:
            time.sleep(0.1)
        return number * number

    assert executor.map_tasks(compute_square, range(30)) == [n * n for n in range(30)]
    assert executor.map_tasks(compute_square, []) == []


def test_map_tasks_raises_task_exception(executor, tmp_path):
    with pytest.raises(ZeroDivisionError):
        executor.map_tasks(partial(divmod, 1), [2, 1, 0])
    # A task's own OSError is not a lost connection.
    with pytest.raises(FileNotFoundError):
        executor.map_tasks(os.stat, [tmp_path, tmp_path / "missing"])


def test_stream_tasks_consumes_items_lazily(executor):
    class CountingItems:
        consumed_count = 0

        def __len__(self):
            return 100

        def __iter__(self):
            for CountingItems.consumed_count in range(1, 101):
                yield "item"

    max_in_flight = IN_FLIGHT_PER_THREAD * executor.count_threads()
    for done_count, _ in enumerate(executor.stream_tasks(len, CountingItems())):
        assert CountingItems.consumed_count <= done_count + max_in_flight
    assert done_count == 99


def test_stream_tasks_keeps_items_out_of_scheduler_log(client):
    make_executor(client).map_tasks(len, ["an-identifier"] * 2)
    log = client.run_on_scheduler(lambda dask_scheduler: str(dask_scheduler.transition_log))
    assert "len-" in log and "an-identifier" not in log


def test_map_tasks_divides_cores_among_tasks(client):
    map_tasks = partial(make_executor(client).map_tasks, lambda _: get_thread_count())
    assert map_tasks([0]) == [count_usable_cores()]
    assert map_tasks(range(4)) == [1] * 4


def test_stream_tasks_isolates_crash_and_hang():
    def run_action(action):
        time.sleep(0.1)  # lets the worker report its previous task
        if action == "crash":
            os._exit(1)
        if action == "hang":
            ctypes.PyDLL(None).sleep(3600)  # holds the GIL, so the worker cannot report
        return action

    with dask.config.set(NO_DASK_RETRIES), Cluster(workers=1) as cluster:
        executor = make_executor(cluster)
        results = dict(executor.stream_tasks(run_action, ["a", "crash", "b"]))
        assert (results[0], results[1].code, results[2]) == ("a", ReasonCode.WORKER_CRASH, "b")
        results = dict(executor.stream_tasks(run_action, ["a", "hang", "b"], timeout=2))
        failure = TaskFailure("did not finish within 2 s", ReasonCode.TIMEOUT)
        assert results == {0: "a", 1: failure, 2: "b"}


def test_stream_tasks_gives_isolated_task_all_memory(monkeypatch):
    def allocate_memory(megabytes):
        block = np.ones(megabytes * 2**20, np.uint8)
        time.sleep(1.5)
        return block.size // 2**20

    with dask.config.set(NO_DASK_RETRIES), Cluster(workers=2) as cluster:
        executor = make_executor(cluster)
        executor.map_tasks(allocate_memory, [0, 0])
        pids = cluster.client.run(os.getpid).values()
        idle_bytes = sum(psutil.Process(pid).memory_info().rss for pid in pids)
        limit_bytes = (idle_bytes + 300 * 2**20) / local.MAX_MEMORY_FRACTION
        monkeypatch.setattr(local, "MEMORY_LIMIT", limit_bytes)
        # Each needs more than half of the free memory.
        assert executor.map_tasks(allocate_memory, [200, 200]) == [200, 200]
        assert set(cluster.client.run(os.getpid).values()) != set(pids)
        with pytest.raises(ClusterError, match="task 1 of 1 ran out of memory") as error:
            executor.map_tasks(allocate_memory, [500])
        assert error.value.code == ReasonCode.OUT_OF_MEMORY
