"""A client, a scheduler and two workers, each on a network host of its own, over TLS."""

import re
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

from mtdist import CaseLibrary, save_library, sweep
from mtdist.storage.library import writer
from tests.deploy.hosts import DEPLOY, Host, require_programs, wait_until
from tests.deploy.task_blocker import TaskBlocker
from tests.training.test_sweep import FAST_SETTINGS

# From the range that is set aside for tests. They exist only inside these hosts.
ADDRESSES = {"scheduler": "198.18.0.1", "client": "198.18.0.2"}
ADDRESSES |= {"lost": "198.18.0.3", "spare": "198.18.0.4"}
SCHEDULER = f"tls://{ADDRESSES['scheduler']}:8786"

SEARCH_SCRIPT = """
import sys, numpy, mtdist
scheduler, library, queries, out = sys.argv[1:]
with mtdist.Cluster(scheduler=scheduler) as cluster:
    numpy.savez(out, *mtdist.open_library(library, cluster).query(numpy.load(queries), 25))
"""

# Dask greets every peer that it admits.
CONNECT_SCRIPT = """
import socket, ssl, sys
address, *identity = sys.argv[1:]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
if identity:
    context.load_cert_chain(*identity)
with socket.create_connection((address, 8786)) as connection:
    try:
        print("admitted" if context.wrap_socket(connection).recv(1) else "refused")
    except (ssl.SSLError, ConnectionError):
        print("refused")
"""


def make_keys(directory):
    subprocess.run(
        ["sh", DEPLOY / "tls" / "make-keys.sh", directory], check=True, capture_output=True
    )
    return directory


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """The hosts on a switch, with a scheduler started as deploy/tls/README.md says."""
    require_programs("openssl")
    directory = tmp_path_factory.mktemp("network")
    keys = make_keys(directory / "the site's keys")
    with ExitStack() as stack:
        switch = stack.enter_context(Host(directory / "switch"))
        switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        hosts = {name: stack.enter_context(Host(directory / name)) for name in ADDRESSES}
        for name, host in hosts.items():
            veth_pair = f"{name} netns {switch.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["ip", "link", "add", "name", *veth_pair.split()], check=True)
            switch.run("ip", "link", "set", "dev", name, "up", "master", "switch")
            host.run("ip", "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "dev", "eth0", "up")
            host.environment["DASK_CONFIG"] = str(keys)
        scheduler = hosts["scheduler"].start(
            *("dask", "scheduler", "--host", ADDRESSES["scheduler"]),
            *("--dashboard-address", "127.0.0.1:8787"),
            DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP="11s",  # Dask's minimum
        )
        scheduler.wait_for_output(SCHEDULER)
        yield SimpleNamespace(**hosts, switch=switch, keys=keys, log=scheduler)


def start_worker(host, **environment):
    options = "--nthreads", 1, "--dashboard-address", "127.0.0.1:0"
    return host.start("dask", "worker", SCHEDULER, *options, **environment)


def test_jobs_survive_disconnected_worker(
    network, reference_run, labelled_cohort, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    cases = CaseLibrary(rng.normal(size=(2000, 5)), rng.integers(2, size=2000))
    monkeypatch.setattr(writer, "SHARD_BYTES", 2**14)
    save_library(cases, tmp_path / "library")
    np.save(tmp_path / "queries.npy", queries := rng.normal(size=(100, 5)))
    training_inputs = labelled_cohort.cohort, labelled_cohort.truth, labelled_cohort.scans
    options = zip(("--cohort", "--truth", "--scans"), training_inputs, strict=True)

    # At first there is one worker, so it has tasks of all three jobs when it is disconnected.
    blocker, client, scheduler_option = (
        TaskBlocker(tmp_path),
        network.client,
        ("--scheduler", SCHEDULER),
    )
    lost = start_worker(network.lost, **blocker.environment)
    cohort = tmp_path / "cohort"
    arguments = *reference_run.arguments, "--cohort", cohort, "--no-report"
    jobs = [client.start("mtdist", "run", *arguments, *scheduler_option)]
    wait_until(blocker.read_state, lost, *jobs)
    jobs += [
        client.start(
            *("mtdist", "sweep", *(f"{name}={path}" for name, path in options), *scheduler_option),
            *(f"--set={name}={value}" for name, value in FAST_SETTINGS.items()),
            *("--preset=paper", "--grid=sigma=0.7,2", "--out", tmp_path / "sweep"),
        ),
        client.start(
            *("python", "-c", SEARCH_SCRIPT, SCHEDULER),
            *(tmp_path / name for name in ("library", "queries.npy", "neighbors.npz")),
        ),
    ]
    wait_until(lambda: len(set(blocker.read_state()["tasks"])) == len(jobs), lost, *jobs)
    # Its packets are dropped silently. It can still write to the disk, and continues its tasks.
    network.switch.run("ip", "link", "set", "dev", "lost", "nomaster")
    blocker.released.touch()
    start_worker(network.spare)

    expected_sweep = sweep(
        *training_inputs, grid={"sigma": [0.7, 2]}, preset="paper", settings=FAST_SETTINGS
    )
    for job in jobs:
        job.wait_for_exit(1 if job is jobs[0] else 0)  # a tiny phantom is incomplete
    assert re.search(f"Remove worker .*tls://{ADDRESSES['lost']}", network.log.output)
    reference_run.assert_same_tables(cohort)
    sweep_result = xr.load_dataset(tmp_path / "sweep" / "sweep.nc")
    xr.testing.assert_allclose(
        sweep_result[["score", "auc"]], expected_sweep[["score", "auc"]], atol=1e-6
    )
    np.testing.assert_equal(
        tuple(np.load(tmp_path / "neighbors.npz").values()), tuple(cases.query(queries, 25))
    )


def test_scheduler_requires_client_certificate(network, reference_run, tmp_path):
    def try_connect(*keys):
        identity = [directory / name for directory in keys for name in ("cert.pem", "key.pem")]
        return network.client.run(
            "python", "-c", CONNECT_SCRIPT, ADDRESSES["scheduler"], *identity
        ).strip()

    assert try_connect(network.keys) == "admitted"
    assert try_connect() == "refused"
    assert try_connect(make_keys(tmp_path / "others")) == "refused"

    arguments = *reference_run.arguments, "--cohort", tmp_path / "cohort", "--wait", 1
    for address in (SCHEDULER, SCHEDULER.replace("tls", "tcp")):
        command = "mtdist", "run", *arguments, "--scheduler", address
        output = network.client.run(*command, code=2, DASK_CONFIG=tmp_path / "nothing")
        assert f"cannot reach the scheduler at {address}" in output and "Traceback" not in output
