"""Cohorts and libraries in a real S3 server, SeaweedFS, on loopback."""

import json
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr

import mtdist as api
from mtdist import Cohort, InputError
from mtdist.storage import lease as lease_module
from mtdist.storage.file_store import FileStore
from mtdist.storage.lease import Lease, LeaseHeldError
from tests.deploy.hosts import TIMEOUT_SECONDS, Command, require_programs, wait_until
from tests.deploy.task_blocker import TaskBlocker
from tests.pipeline.scans import write_dicom
from tests.training.test_sweep import FAST_SETTINGS

LOOPBACK = "127.0.0.1"


def find_free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    require_programs("weed", "setpriv")
    directory = tmp_path_factory.mktemp("seaweedfs")
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    options = {
        **ports,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "dir": directory,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.socket",
        "s3.localSocket": "s3.socket",
        "s3.port.iceberg": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",  # the server takes its one account from these two
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": LOOPBACK,
        }.items():
            patch.setenv(name, value)
        weed = ["setpriv", "--pdeathsig=KILL", "weed", "-logtostderr", "server", "-s3"]
        arguments = [*weed, *(f"-{k}={v}" for k, v in options.items())]
        server = Command(arguments, directory / "log", cwd=directory)
        process = psutil.Process(server.process.pid)

        def list_addresses():
            return [each.laddr for each in process.net_connections() if each.status == "LISTEN"]

        try:
            wait_until(
                lambda: {port for _, port in list_addresses()} >= set(ports.values()), server
            )
            assert {address for address, _ in list_addresses()} == {LOOPBACK}
            store = fsspec.filesystem("s3", use_listings_cache=False)
            store.mkdir("scans")
            yield store
        finally:
            server.process.kill()
            server.process.wait()
            for part in parts:  # no option moves these
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(True)


def make_url():
    return f"s3://scans/{uuid.uuid4().hex}"


def read_objects(s3, url):
    """Each object's content, by its name below `url`."""
    below = f"{url.removeprefix('s3://')}/"
    return {name.removeprefix(below): data for name, data in s3.cat(s3.find(url)).items()}


@pytest.fixture(scope="module")
def stored(s3, reference_run):
    """A finished cohort, which no test changes."""
    url = make_url()
    api.run(reference_run.images, url, manifest=reference_run.manifest)
    return url


@pytest.fixture
def copy(s3, stored):
    url = make_url()
    s3.pipe({f"{url}/{name}": data for name, data in read_objects(s3, stored).items()})
    return url


def test_run_equals_local_run_and_rerun_is_idle(s3, stored, reference_run):
    reference_run.assert_same_tables(stored)
    before = s3.find(f"{stored}/scans", detail=True)
    again = api.run(reference_run.images, stored, manifest=reference_run.manifest)
    assert again.attrs["run"]["planned"] == {}
    assert s3.find(f"{stored}/scans", detail=True) == before
    assert api.diff(stored).empty


def test_xarray_opens_stored_volume(stored, reference_run):
    (actual,) = xr.open_zarr(Cohort(stored).volume_url("p0-prone"), consolidated=False).values()
    assert actual.dtype == np.int16
    np.testing.assert_array_equal(actual, Cohort(reference_run.cohort).volume("p0-prone").hu[:])


def test_next_run_finishes_killed_run(s3, reference_run, tmp_path):
    url, blocker = make_url(), TaskBlocker(tmp_path)
    arguments = ["run", *reference_run.arguments, "--cohort", url, "--workers", 1]
    options = {"env": os.environ | blocker.environment | {"TMPDIR": str(tmp_path)}}
    command = [sys.executable, "-m", "mtdist", *arguments]
    first = Command(command, tmp_path / "log", start_new_session=True, **options)

    def run_again():
        return api.run(reference_run.images, url, manifest=reference_run.manifest)

    def count_committed():
        records = s3.glob(f"{url}/scans/*/record.json")
        return sum(b"findings-" in s3.cat_file(name) for name in records)

    try:
        wait_until(lambda: blocker.read_state() and count_committed() == 2, first)
        with pytest.raises(InputError, match=f"in use by `mtdist run`.* {first.process.pid},"):
            run_again()
    finally:
        os.killpg(first.process.pid, signal.SIGKILL)
        first.process.wait()
    killed = api.status(url)
    assert killed.attrs["run"]["state"] == "killed" and killed["marks"].isna().sum() >= 4
    # Without a record that names it, what a task remaining half done must count for nothing.
    directory = Cohort(url).get_scan_directory("p3-supine")
    orphan = directory.get_url(f"volume-{'0' * 12}.ome.zarr/zarr.json")
    s3.pipe_file(orphan, b"{")

    assert sum(run_again().attrs["run"]["planned"].values()) == 4
    reference_run.assert_same_tables(url)
    assert not s3.exists(orphan) and not s3.find(f"{url}/locks")


def test_one_of_concurrent_writers_gets_lease(copy):
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)

    def try_to_write(_):
        barrier.wait()
        with suppress(LeaseHeldError), Cohort.open_for_writing(copy, "run"):
            barrier.wait()
            return True
        barrier.wait()
        return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(try_to_write, range(4))) == 1


def test_remote_holder_blocks_while_it_renews(copy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "node7")
        remote_lease = Lease(FileStore(copy), "run")
    with remote_lease:
        with pytest.raises(LeaseHeldError, match="@node7"), Cohort.open_for_writing(copy, "report"):
            pass
        (name,) = remote_lease.store.list_names("locks")
        lease = remote_lease.store.read(f"locks/{name}")
    remote_lease.store.write(f"locks/{name}", lease)  # as if that machine had died
    monkeypatch.setattr(lease_module, "EXPIRY_SECONDS", 1)
    with Cohort.open_for_writing(copy, "report"):
        assert name not in remote_lease.store.list_names("locks")


def test_run_repairs_lost_chunk(s3, copy, reference_run):
    s3.rm(max(s3.find(Cohort(copy).volume_url("p1-prone")), key=s3.size))
    with pytest.raises(InputError, match="missing"):
        Cohort(copy).volume("p1-prone").hu[:]
    api.run(reference_run.images, copy, manifest=reference_run.manifest)
    expected = Cohort(reference_run.cohort).volume("p1-prone").hu[:]
    np.testing.assert_array_equal(Cohort(copy).volume("p1-prone").hu[:], expected)
    reference_run.assert_same_tables(copy)


def test_commands_accept_cohort_url(mtdist, stored, reference_run, labelled_cohort):
    summary = json.loads(mtdist("status", "--cohort", stored, "--json", code=1).stdout)
    assert summary["counts"]["scans"] == 6 and summary["counts"]["failed"] == 0
    truth = labelled_cohort.truth, labelled_cohort.scans
    arguments = "--truth", truth[0], "--scans", truth[1], "--json"
    actual = json.loads(mtdist("evaluate", stored, *arguments).stdout)
    expected = api.evaluate(reference_run.cohort, *truth).attrs["summary"]
    for key in ("lesions", "found", "false_marks", "scans"):
        assert actual[key] == expected[key] > 0


def test_train_equals_local_training(stored, reference_run, labelled_cohort):
    truth = labelled_cohort.truth, labelled_cohort.scans
    cohorts = stored, reference_run.cohort
    trained = [api.train(at, *truth, preset="paper", settings=FAST_SETTINGS) for at in cohorts]
    pd.testing.assert_frame_equal(*trained)


def test_report_is_written_to_bucket(s3, copy, labelled_cohort):
    before = s3.cat_file(f"{copy}/report/index.html")
    pages = api.write_cohort_report(copy, labelled_cohort.truth, labelled_cohort.scans)
    assert len(s3.cat_file(pages.attrs["page"])) > len(before)  # it now has the evaluation too
    assert pages["page_error"].isna().all() and len(s3.ls(f"{copy}/report/scans")) == 6


def test_library_adapts_run_and_loses_removed_patient(
    s3, copy, reference_run, labelled_cohort, tmp_path
):
    local = shutil.copytree(reference_run.cohort, tmp_path / "cohort")
    library = make_url()
    for cohort, location in ((copy, library), (local, tmp_path / "library")):
        api.library_from_cohort(location, cohort, labelled_cohort.truth, labelled_cohort.scans)
        api.score(cohort, library=location)
    actual, expected = (Cohort(at).findings().drop(columns="similar_cases") for at in (copy, local))
    pd.testing.assert_frame_equal(actual, expected)
    assert (actual["score"] != actual["model_score"]).any()

    name = Cohort(copy).get_scan_digest("p1-prone")
    assert len(api.remove_patients(copy, "p1")) == 2
    assert set(api.open_library(library).column("groups")) == {"p0", "p2", "p3"}
    remaining = read_objects(s3, copy)
    assert any(b"p0-prone" in data for data in remaining.values())
    assert not [path for path, data in remaining.items() if b"p1-prone" in data or name in path]
    again = api.run(reference_run.images, copy, manifest=reference_run.manifest, dry_run=True)
    assert {scan_id[:2] for scan_id in again["scan_id"]} == {"p0", "p2", "p3"}


def test_wrong_credentials_exit_2(mtdist, stored):
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    message = mtdist("status", "--cohort", stored, code=2, env=wrong).stderr
    assert f"{stored} cannot be read" in message and "Traceback" not in message


def test_status_of_missing_bucket_is_an_input_error(s3):
    # SeaweedFS creates a bucket at its first write, so only a read can find one missing.
    with pytest.raises(InputError, match="s3://absent/cohort"):
        api.status("s3://absent/cohort")


def list_object_keys(s3, url):
    """SeaweedFS also lists an empty directory, which is not an object."""
    return [key for key, info in s3.find(url, detail=True).items() if info["type"] == "file"]


def ingest_two_scans(reference_run, url):
    api.ingest([reference_run.images / f"p{number}-supine.nii" for number in (0, 1)], url)
    return Cohort(url).get_scan_directory("p1-supine").path


def test_removal_deletes_keys_under_prefix_with_glob_characters(s3, reference_run):
    url = f"{make_url()}/study[1]"
    scan_path = ingest_two_scans(reference_run, url)
    api.remove_patients(url, "p1-supine")
    assert not list_object_keys(s3, f"{url}/{scan_path}")
    assert list_object_keys(s3, f"{url}/{Cohort(url).get_scan_directory('p0-supine').path}")


def test_removal_is_pending_while_bucket_refuses_deletes(s3, reference_run):
    s3.mkdir("protected")
    scan_path = ingest_two_scans(reference_run, url := "s3://protected/cohort")
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject"}
    statement = denial | {"Resource": "arn:aws:s3:::protected/cohort/scans/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    s3.call_s3("put_bucket_policy", Bucket="protected", Policy=policy)
    with pytest.raises(InputError, match="pending"):
        api.remove_patients(url, "p1-supine")
    assert list_object_keys(s3, f"{url}/{scan_path}") and api.status(url).attrs["pending_removal"]
    s3.call_s3("delete_bucket_policy", Bucket="protected")
    api.remove_patients(url, "p1-supine")
    assert not list_object_keys(s3, f"{url}/{scan_path}")


def test_removal_is_pending_while_bucket_keeps_old_versions(s3, reference_run):
    s3.mkdir("versioned")
    s3.make_bucket_versioned("versioned")
    scan_path = ingest_two_scans(reference_run, url := "s3://versioned/cohort")
    with pytest.raises(InputError, match="pending.*the bucket has versioning"):
        api.remove_patients(url, "p1-supine")
    # A retry can itself replace an object from the second in which the removal began.
    for _ in range(2):
        for version in s3.call_s3("list_object_versions", Bucket="versioned")["Versions"]:
            if not version["IsLatest"]:
                key = {name: version[name] for name in ("Key", "VersionId")}
                s3.call_s3("delete_object", Bucket="versioned", **key)
        with suppress(InputError):
            api.remove_patients(url, "p1-supine")
    assert not api.status(url).attrs["pending_removal"]
    versions = s3.call_s3("list_object_versions", Bucket="versioned")["Versions"]
    assert not [each for each in versions if scan_path in each["Key"] and each["Size"]]


def test_run_reads_dicom_from_bucket(s3, labelled_cohort, tmp_path):
    volume = Cohort(labelled_cohort.cohort).volume("p0-supine")
    volume = replace(volume, hu=volume.hu[:])
    write_dicom(volume, tmp_path / "series", "1.2.3", "P")
    s3.put(str(tmp_path / "series"), source := make_url(), recursive=True)
    for planned in ({"new": 1}, {}):
        assert api.ingest(source, tmp_path / "cohort").attrs["run"]["planned"] == planned
    np.testing.assert_array_equal(Cohort(tmp_path / "cohort").volume("1.2.3").hu[:], volume.hu)
