"""Tell a run's new problems from those that earlier runs reported."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from mtdist.schema import ReasonCode
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.result_tables import ResultTables
from mtdist.storage.cohort.scan_index import IndexEntry, read_scan_index, write_scan_index

# A scan that is skipped, or only waits for a later command, has no problem.
_PROGRESS_CODES = {
    "",
    ReasonCode.NOT_SEARCHED,
    ReasonCode.NOT_SCORED,
    ReasonCode.REDUNDANT_RECONSTRUCTION,
}


def register_scans(cohort: Cohort, tables: ResultTables) -> None:
    """Add the scans of `tables` to the index before their tasks store anything."""
    index = read_scan_index(cohort.store)
    for row in tables.iterate_rows():
        scan_digest = row["scan_digest"]
        if scan_digest not in index and cohort.get_scan_digest(row["scan_id"]) == scan_digest:
            index[scan_digest] = IndexEntry(row["scan_id"], row["patient_id"])
    write_scan_index(cohort.store, index)


def compare_with_last_run(
    cohort: Cohort, tables: ResultTables, vanished: Collection[str], discovered: Collection[str]
) -> tuple[dict[str, Any], dict[str, IndexEntry]]:
    """Count problems and vanished sources, new ones apart from old ones.

    Parameters
    ----------
    cohort : Cohort
        Its index holds the state after the last run that finished.
    tables : ResultTables
        The current statuses.
    vanished, discovered : collection of str
        The digests of the scans that this run's sources no longer hold, and of those they do.

    Returns
    -------
    counts : dict
        Fields for run.json.
    index : dict
        The index to store when the run finishes.
    """
    previous_index, index = read_scan_index(cohort.store), {}
    new_problems: Counter[str] = Counter()
    old_problems: Counter[str] = Counter()
    new_problem_count = new_vanished_count = 0
    for row in tables.iterate_rows():
        scan_digest = row["scan_digest"]
        previous = previous_index.get(scan_digest, IndexEntry("", ""))
        codes = set(row["reason_codes"].split(";")) - _PROGRESS_CODES
        new_codes = codes.difference(previous.reason_codes.split(";"))
        new_problems.update(new_codes)
        old_problems.update(codes - new_codes)
        new_problem_count += bool(new_codes)
        new_vanished_count += scan_digest in vanished and not previous.is_source_vanished
        is_vanished = scan_digest in vanished or (
            previous.is_source_vanished and scan_digest not in discovered
        )
        # A directory that neither a record nor the index names has no id to store.
        if cohort.get_scan_digest(row["scan_id"]) == scan_digest:
            index[scan_digest] = IndexEntry(
                row["scan_id"], row["patient_id"], ";".join(sorted(codes)), is_vanished
            )
    counts = {
        "discovered_scans": len(discovered),
        "vanished_scans": len(vanished),
        "new_vanished_scans": new_vanished_count,
        "scans_with_new_problems": new_problem_count,
        "new_problems": dict(sorted(new_problems.items())),
        "old_problems": dict(sorted(old_problems.items())),
    }
    return counts, index
