"""A default run keeps to loopback, to its owner, and free of names."""

import os
import stat
from contextlib import suppress

import psutil
import pytest

import mtdist
from tests.pipeline.scans import (
    BIRTH_DATE,
    FINISHED,
    NAME,
    read_all_bytes,
    read_states,
    write_dicom,
)

# Loaded by every Python process of the run. It notes each address used, and allows only loopback.
WATCH_SOCKETS = """
import os, sys

def audit_sockets(event, arguments):
    host = None
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    if host is not None:
        with open(os.environ["FAULT_CONTROL_DIRECTORY"] + "/hosts", "a") as log:
            log.write(f"{host}\\n")
        if host not in ("127.0.0.1", "::1"):
            raise OSError("not loopback")

sys.addaudithook(audit_sockets)
"""


def test_default_run_uses_only_loopback(processes, images, cohort):
    (processes.control_directory / "sitecustomize.py").write_text(WATCH_SOCKETS)
    path = [str(processes.control_directory), *filter(None, [os.environ.get("PYTHONPATH")])]
    processes.environment["PYTHONPATH"] = os.pathsep.join(path)
    processes.inject_fault("a.detect", "wait")
    command = processes.start_mtdist("run", images, "--cohort", cohort)
    worker = processes.wait_for_stage("a.detect")
    listening = set()
    for process in command.list_process_tree():
        with suppress(psutil.NoSuchProcess):  # such as the `ldconfig` that finds a library
            listening |= {
                (process.pid, connection.laddr.ip)
                for connection in process.net_connections("inet")
                if connection.status == psutil.CONN_LISTEN
            }
    processes.clear_fault("a.detect")
    command.wait_for_exit(*FINISHED)
    assert {pid for pid, _ in listening} >= {command.pid, worker}
    assert {address for _, address in listening} == {"127.0.0.1"}
    assert set((processes.control_directory / "hosts").read_text().split()) - {"::1"} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize(
    ("initial_mode", "mode"), [(None, 0o700), (0o755, 0o700), (0o2775, 0o2770)]
)
def test_new_cohort_is_private(images, cohort, initial_mode, mode):
    if initial_mode:
        cohort.mkdir()
        cohort.chmod(initial_mode)
    mtdist.ingest(images / "a.nii", cohort)
    assert stat.S_IMODE(cohort.stat().st_mode) == mode


def test_outputs_hold_no_name_or_birth_date(processes, phantoms, tmp_path, cohort):
    # As exports often do, folders and files carry the name too.
    label = f"{NAME.replace('^', '_').upper()}_{BIRTH_DATE}"
    directory = tmp_path / "export" / label
    series = {
        name: write_dicom(
            phantoms[name].volume, directory / name, f"1.{number}", "P", stem=f"{label}."
        )
        for number, name in enumerate("abc", 1)
    }
    for path in [series["b"][20], *series["c"]]:
        path.write_bytes(path.read_bytes()[:2000])
    (directory / f"{label}.pdf").write_text("a letter")

    command = processes.start_mtdist("run", tmp_path / "export", "--cohort", cohort)
    printed = command.wait_for_exit(1)
    assert "Skipped 1 file: not DICOM" in printed
    printed += processes.start_mtdist("status", "--cohort", cohort, "--json").wait_for_exit(1)
    states = read_states(cohort)
    assert [states[f"1.{number}"] for number in (1, 2, 3)] == ["searched", "incomplete", "failed"]
    all_bytes = (printed.encode() + read_all_bytes(cohort)).lower()
    for secret in [*NAME.split("^"), BIRTH_DATE]:
        assert secret.lower().encode() not in all_bytes
