"""The record and the tables that each run leaves in `runs/`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mtdist.storage.file_store import FileStore

RUNS = "runs"
RUN = "run.json"


def get_run_directory(run_number: int) -> str:
    """Return the name of a run's directory in the cohort."""
    return f"{RUNS}/{run_number:06d}"


def list_run_numbers(store: FileStore) -> list[int]:
    """Return the numbers of the stored runs, in order."""
    return sorted(int(name) for name in store.list_names(RUNS) if name.isdigit())


def read_run(store: FileStore, run_number: int) -> dict[str, Any] | None:
    """Return a run's record, or None if it was never written or has been deleted."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        return json.loads(store.read(f"{get_run_directory(run_number)}/{RUN}"))
    return None


def iterate_runs(store: FileStore) -> Iterator[dict[str, Any]]:
    """Yield the records of the runs, newest first."""
    for run_number in reversed(list_run_numbers(store)):
        if run := read_run(store, run_number):
            yield run


def write_run(store: FileStore, run: dict[str, Any]) -> None:
    """Write a run's record."""
    store.write(f"{get_run_directory(run['run'])}/{RUN}", json.dumps(run, indent=1).encode())
