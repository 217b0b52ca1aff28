"""A lease that allows one writer per directory, on local disks, NFS and object storage.

A writer stores its lease in `locks/` and then lists that directory, so of two writers at least one
sees the other. A lease from this machine is valid while its process runs. A lease from another
machine is valid while it is renewed. The new holder deletes the temporary files of killed writers,
because they may hold the rows of a patient who is removed later.
"""

import getpass
import json
import logging
import os
import random
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import psutil

from mtdist.errors import InputError
from mtdist.storage.file_store import FileStore, StorageError

log = logging.getLogger("mtdist")

LOCKS = "locks"
_LEASE_NAME = re.compile(rf"{LOCKS}/[0-9a-f]{{32}}\.json")
RENEW_INTERVAL_SECONDS = 2.0
EXPIRY_SECONDS = 30.0


class LeaseHeldError(InputError):
    """Another live process holds the lease."""


class Lease:
    """A context manager that holds the exclusive right to write to a store.

    Parameters
    ----------
    store : FileStore
        A cohort or a library.
    command : str
        The command's name, which other writers are told.

    Raises
    ------
    LeaseHeldError
        On entry, if another live process holds the lease.
    """

    def __init__(self, store: FileStore, command: str) -> None:
        self.store = store
        self._name = f"{LOCKS}/{uuid.uuid4().hex}.json"
        self._content = {
            "command": command,
            "user": _get_user_name(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "since": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": _get_machine_id(),
            "born": _get_start_seconds(psutil.Process()),
        }
        self._renewed_at = 0.0
        self._is_lost = False
        self._renew_lock = threading.Lock()
        self._release_event = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        try:
            while not self._try_acquire():
                self.store.delete(self._name)
                time.sleep(random.uniform(0.05, 0.5))
            self._heartbeat_thread.start()
            self.store.delete_temp_files()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._release_event.set()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join()
        self._delete_lease()

    def check(self) -> None:
        """Raise `LeaseHeldError` if the lease expired while this process stalled."""
        if time.time() - self._renewed_at > EXPIRY_SECONDS / 3:
            self._renew_lease()
        if self._is_lost:
            raise LeaseHeldError(f"{self.store.url} was taken over while this run stalled")

    def _try_acquire(self) -> bool:
        self._write_lease(is_held=False)
        now = self.store.get_modified_time(self._name)
        for name, lease in _read_leases(self.store, except_name=self._name).items():
            if not self._is_alive(name, lease, now):
                self.store.delete(name)
            elif lease["held"]:
                raise LeaseHeldError(f"{self.store.url} is in use by {format_lease(lease)}")
            else:
                return False
        self._write_lease(is_held=True)
        return True

    def _is_alive(self, name: str, lease: dict[str, Any], now: float) -> bool:
        if lease["machine"] == self._content["machine"]:
            return _is_running(lease)
        # Both times are the storage's, so the machines' clocks need not agree.
        with suppress(FileNotFoundError):
            modified_time = self.store.get_modified_time(name)
            deadline = time.monotonic() + EXPIRY_SECONDS - max(now - modified_time, 0)
            log.info("Waiting to see whether %s is alive", format_lease(lease))
            while time.monotonic() < deadline:
                time.sleep(0.25)
                if self.store.get_modified_time(name) != modified_time:
                    return True
        return False

    def _write_lease(self, is_held: bool) -> None:
        start_time = time.time()
        self.store.write(self._name, json.dumps({**self._content, "held": is_held}).encode())
        self._renewed_at = start_time

    def _renew_lease(self) -> None:
        with self._renew_lock:
            if self._is_lost or self.store.get_stamp(self._name) is None:
                self._is_lost = True
                return
            previous_time = self._renewed_at
            self._write_lease(is_held=True)
            # After a stall, the lease may have been deleted between the two steps above.
            if time.time() - previous_time > EXPIRY_SECONDS / 2 and _read_leases(
                self.store, self._name
            ):
                self._is_lost = True
                self._delete_lease()

    def _send_heartbeats(self) -> None:
        while not self._release_event.wait(RENEW_INTERVAL_SECONDS):
            with suppress(StorageError):  # `check` raises it if it persists
                self._renew_lease()

    def _delete_lease(self) -> None:
        with suppress(StorageError):  # the lease then ends with this process
            self.store.delete(self._name)


def get_lease_holder(store: FileStore) -> dict[str, Any] | None:
    """Return the current holder's command, user, host, pid and start time, or None."""
    for name, lease in _read_leases(store).items():
        with suppress(FileNotFoundError):
            if lease["machine"] == _get_machine_id():
                is_alive = _is_running(lease)
            else:
                is_alive = time.time() - store.get_modified_time(name) < EXPIRY_SECONDS
            if is_alive and lease["held"]:
                return {key: lease[key] for key in ("command", "user", "host", "pid", "since")}
    return None


def format_lease(lease: dict[str, Any]) -> str:
    """Describe the holder of a lease in a few words."""
    return "`mtdist {command}` of {user}@{host}, process {pid}, since {since}".format(**lease)


def _read_leases(store: FileStore, except_name: str = "") -> dict[str, dict[str, Any]]:
    leases = {}
    for name in (f"{LOCKS}/{entry}" for entry in store.list_names(LOCKS)):
        if name != except_name and _LEASE_NAME.fullmatch(name):
            # Released meanwhile, or emptied by a power cut.
            with suppress(FileNotFoundError, json.JSONDecodeError):
                leases[name] = json.loads(store.read(name))
    return leases


def _is_running(lease: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(lease["pid"])
        is_same_process = (
            abs(_get_start_seconds(process) - lease["born"]) < 2
        )  # process ids are used again
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _get_start_seconds(process: psutil.Process) -> float:
    """Return the start time in seconds since boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


def _get_machine_id() -> str:
    """Return an id that two processes share only if they see the same process ids."""
    parts = [socket.gethostname()]
    if psutil.LINUX:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # /proc may hide other users' processes.
        parts += [boot, os.readlink("/proc/self/ns/pid"), str(os.getuid())]
    return " ".join(parts)


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())
