"""scans.json: every scan that a run has discovered, so that none vanishes with its record."""

import json
from contextlib import suppress
from typing import NamedTuple

from mtdist.storage.file_store import FileStore

SCAN_INDEX = "scans.json"


class IndexEntry(NamedTuple):
    """A scan's ids, and its state after the last run that finished. It is stored as a list."""

    scan_id: str
    patient_id: str
    reason_codes: str = ""
    is_source_vanished: bool = False


def read_scan_index(store: FileStore) -> dict[str, IndexEntry]:
    """Return the entries by scan digest. A missing or corrupt index is empty."""
    with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError):
        stored = json.loads(store.read(SCAN_INDEX))
        return {scan_digest: IndexEntry(*entry) for scan_digest, entry in stored.items()}
    return {}


def write_scan_index(store: FileStore, entries: dict[str, IndexEntry]) -> None:
    """Write the entries, unless the stored index equals them."""
    store.write_if_changed(SCAN_INDEX, json.dumps(entries, sort_keys=True).encode())


def get_missing_record_ids(scan_digest: str, index: dict[str, IndexEntry]) -> tuple[str, str]:
    """Return the ids of a scan with no record. If the index lacks it too, its path is its id."""
    return index[scan_digest][:2] if scan_digest in index else (f"scans/{scan_digest}", "")
