"""The libraries that were built from a cohort or used with it, which a removal must reach."""

import json
import re
from typing import NamedTuple

from mtdist.storage.cohort.records import compute_key
from mtdist.storage.file_store import FileStore

LIBRARIES = "libraries"
_ENTRY_NAME = re.compile(r"[0-9a-f]{20}\.(json|txt)")


class LibraryEntry(NamedTuple):
    """A library, and where the cohort was when it registered that library."""

    library_url: str
    cohort_url: str


def list_library_entries(store: FileStore) -> list[LibraryEntry]:
    """Return the registered libraries, by URL."""
    entries = {}
    # In reverse order, a JSON entry replaces the format 1 text entry of the same library.
    for name in filter(_ENTRY_NAME.fullmatch, reversed(store.list_names(LIBRARIES))):
        text = store.read(f"{LIBRARIES}/{name}").decode()
        entry = LibraryEntry(text, store.url) if name.endswith(".txt") else _parse_entry(text)
        entries[entry.library_url] = entry
    return sorted(entries.values())


def write_library_entry(store: FileStore, entry: LibraryEntry) -> None:
    """Register a library, or replace its entry."""
    data = json.dumps({"library": entry.library_url, "cohort": entry.cohort_url}).encode()
    stem = f"{LIBRARIES}/{compute_key(entry.library_url)}"
    store.write_if_changed(f"{stem}.json", data)
    store.delete(f"{stem}.txt")


def delete_library_entry(store: FileStore, library_url: str) -> None:
    """Unregister a library."""
    store.delete(f"{LIBRARIES}/{compute_key(library_url)}.json")


def _parse_entry(text: str) -> LibraryEntry:
    document = json.loads(text)
    return LibraryEntry(document["library"], document["cohort"])
