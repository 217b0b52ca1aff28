"""candidates.json: the user's own candidates, which a cohort remembers."""

import json

from mtdist.errors import InputError
from mtdist.storage.file_store import FileStore

CANDIDATE_LISTS = "candidates.json"

CandidateLists = dict[str, list[list[float]]]  # positions in LPS mm, by scan digest


def read_candidate_lists(store: FileStore) -> CandidateLists:
    """Return the remembered candidates."""
    try:
        return json.loads(store.read(CANDIDATE_LISTS))["mtdist_candidates"]
    except FileNotFoundError:
        return {}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(
            f"{store.url}/{CANDIDATE_LISTS} is corrupt: delete it, and give `candidates` again"
        ) from None


def write_candidate_lists(store: FileStore, lists: CandidateLists) -> None:
    """Replace the remembered candidates."""
    if lists == read_candidate_lists(store):
        return
    if lists:
        data = json.dumps({"mtdist_candidates": lists}).encode()
        store.write(CANDIDATE_LISTS, data, durable=True)
    else:
        store.delete(CANDIDATE_LISTS)
