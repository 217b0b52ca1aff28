"""The cohort's store, state and lock, on disk and at a URL."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtdist.errors import InputError
from mtdist.storage import lease as lease_module
from mtdist.storage.cohort.cohort import FORMAT_VERSION, Cohort
from mtdist.storage.file_store import FileStore
from mtdist.storage.lease import Lease, LeaseHeldError, get_lease_holder


@pytest.fixture(params=["disk", "url"])
def store(request, tmp_path):
    return FileStore(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}")


def make_remote_lease(store):
    lock = Lease(store, "run")
    lock._content |= {"machine": "another", "host": "node7"}
    return lock


def test_interrupted_write_keeps_old_file(store):
    def iterate_chunks():
        yield b"new"
        raise KeyboardInterrupt

    store.write("a/b", iter([b"o", b"ld"]))
    with pytest.raises(KeyboardInterrupt):
        store.write("a/b", iterate_chunks())
    assert store.read("a/b") == b"old" and store.list_names("a") == ["b"]


def test_lease_deletes_temp_files_of_killed_writers(tmp_path):
    code = (
        "import os, sys; from mtdist.storage.file_store import FileStore\n"
        "FileStore(sys.argv[1]).write(sys.argv[2], map(os._exit, [9]))"
    )
    names = ["status.csv", "runs/000001/run.json", "locks/a.json", "report/scans/a.js"]
    for name in names:
        subprocess.run([sys.executable, "-c", code, tmp_path, name])
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == len(names)
    with Lease(FileStore(tmp_path), "run"):
        pass
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_write_survives_temp_file_cleanup(tmp_path, monkeypatch):
    store = FileStore(tmp_path)

    def acquire_lease(_):
        monkeypatch.undo()
        with Lease(store, "run"):
            assert store.list_names("libraries") == []

    monkeypatch.setattr("os.fsync", acquire_lease)
    store.write("libraries/a.txt", b"whole", durable=True)
    assert store.read("libraries/a.txt") == b"whole"


def test_newer_format_is_refused(store):
    store.write("cohort.json", json.dumps({"format_version": FORMAT_VERSION + 1}).encode())
    with pytest.raises(InputError, match="needs a newer mtdist"):
        Cohort(store.url)


def test_one_of_concurrent_writers_gets_lease(store):
    start, tried = threading.Barrier(6), threading.Barrier(6)

    def try_to_acquire(_):
        start.wait()
        try:
            with Cohort.open_for_writing(store.url, "run", create=True) as cohort:
                tried.wait()
                return cohort.state.salt
        except LeaseHeldError:
            tried.wait()
            return None

    with ThreadPoolExecutor(6) as pool:
        assert list(filter(None, pool.map(try_to_acquire, range(6)))) == [
            Cohort(store.url).state.salt
        ]
    assert get_lease_holder(store) is None


def test_dead_local_holder_does_not_block(tmp_path):
    code = (
        "import sys; from mtdist.storage.lease import FileStore, Lease\n"
        "with Lease(FileStore(sys.argv[1]), 'run'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(LeaseHeldError, match=f"process {other.pid}"):
            Lease(FileStore(tmp_path), "score").__enter__()
        other.kill()
    with Lease(FileStore(tmp_path), "score"):
        assert get_lease_holder(FileStore(tmp_path))["command"] == "score"


def test_remote_holder_blocks_while_it_renews(store, monkeypatch):
    monkeypatch.setattr(lease_module, "RENEW_INTERVAL_SECONDS", 0.05)
    with make_remote_lease(store), pytest.raises(LeaseHeldError, match="@node7"):
        Lease(store, "score").__enter__()


def test_expired_holder_cannot_commit(store, monkeypatch):
    monkeypatch.setattr(lease_module, "RENEW_INTERVAL_SECONDS", 3600)
    monkeypatch.setattr(lease_module, "EXPIRY_SECONDS", 0.3)
    with make_remote_lease(store) as stalled, Lease(store, "score") as successor:
        time.sleep(0.1)
        with pytest.raises(LeaseHeldError, match="taken over"):
            stalled.check()
        successor.check()
