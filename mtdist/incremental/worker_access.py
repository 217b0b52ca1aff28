"""Check that a worker sees the same cohort and sources as the command."""

import os

from mtdist.errors import InputError
from mtdist.execution.cluster import ClusterError
from mtdist.imaging.filesystem import get_entry, is_local_file
from mtdist.storage.atomic import make_temp_name
from mtdist.storage.cohort.cohort import Cohort

_INVISIBLE = "a worker cannot see {}. Workers need the same paths and permissions as the command"


def open_cohort_on_worker(url: str, salt_digest: str) -> Cohort:
    """Open the run's cohort, and raise if this machine has another directory at its path."""
    cohort = Cohort(url, missing_ok=True)
    if cohort.compute_digest("salt", "") != salt_digest:
        raise ClusterError(_INVISIBLE.format(f"the cohort {url}"))
    return cohort


def find_access_error(url: str, salt_digest: str, paths_by_label: dict[str, str]) -> str:
    """Return why this worker cannot write to the cohort or read one of the paths, or ""."""
    try:
        store = open_cohort_on_worker(url, salt_digest).store
        store.write(probe_name := make_temp_name(), b"")
        store.delete(probe_name)
    except InputError as error:
        return str(error)
    for label, path in paths_by_label.items():
        if not is_accessible(path):
            return _INVISIBLE.format(label)
    return ""


def is_accessible(path: str) -> bool:
    """Return whether this process can read a path, a URL or a member of an archive."""
    try:
        get_entry(path)
    except Exception:  # each remote file system has its own exception classes
        return False
    return not is_local_file(path) or os.access(path, os.R_OK)
