"""Apply the planner to every scan of a cohort and its sources."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from mtdist.errors import InputError
from mtdist.incremental.config import RunConfig
from mtdist.incremental.exclusion import Exclusions, list_record_digests
from mtdist.incremental.identity import Identity, assign_suffixes
from mtdist.incremental.overrides import CohortOverrides
from mtdist.incremental.planner import DiscoveredScan, PlanReason, ScanPlan, plan_scan
from mtdist.incremental.reconstructions import PreferredScan, get_preferred_scan
from mtdist.incremental.source_index import SourceIndex
from mtdist.incremental.tasks import ScanTask
from mtdist.schema import ReasonCode, Stage
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.records import ScanRecord
from mtdist.storage.cohort.result_tables import ResultTables
from mtdist.storage.cohort.scan_index import get_missing_record_ids, read_scan_index
from mtdist.storage.cohort.scans import ScanDirectory, list_scan_digests
from mtdist.storage.cohort.status import make_missing_record_row

log = logging.getLogger("mtdist")


class _StoredScan(NamedTuple):
    scan_digest: str
    record: ScanRecord | None
    is_modified: bool
    orphan_names: set[str]


class CohortPlan:
    """The plan of each scan that has work. Iterating over it yields their tasks.

    Records are read once to plan and again as their tasks go out, so that none stays in memory.

    Parameters
    ----------
    cohort : Cohort
        The stored scans.
    config : RunConfig
        The run's configuration.
    sources : SourceIndex
        The discovered scans.
    overrides : CohortOverrides
        The user's masks and candidates.
    tables : ResultTables
        It receives the current status of each stored scan.

    Attributes
    ----------
    plans : dict
        The `ScanPlan` of each scan that has work, by scan digest.
    excluded_count : int
        The number of discovered scans that belong to removed patients.
    new_exclusions : dict
        The digests of stored scans that turn out to be a removed patient's, by that patient's key.
    orphans : dict
        The result files that killed tasks left, by scan digest.
    vanished : set of str
        The stored scans that came from this run's sources, and are no longer there.
    recovered : list of str
        Those of `vanished` whose only fault was a degraded copy of their source.
    known_origins : set of str
        The digests of this run's sources that stored scans came from.
    """

    def __init__(
        self,
        cohort: Cohort,
        config: RunConfig,
        sources: SourceIndex,
        overrides: CohortOverrides,
        tables: ResultTables,
    ) -> None:
        self.cohort, self.config, self.sources = cohort, config, sources
        self.overrides, self.tables = overrides, tables
        self.plans: dict[str, ScanPlan] = {}
        self.excluded_count = 0
        self.new_exclusions: dict[str, set[str]] = defaultdict(set)
        self.orphans: dict[str, set[str]] = {}
        self.vanished: set[str] = set()
        self.recovered: list[str] = []
        self.known_origins: set[str] = set()
        self._exclusions = Exclusions(cohort.state)
        self._manifest_records: dict[str, ScanRecord] = {}  # of listed scans that have no file
        self._suffixes: dict[str, str] = {}
        self._acquisitions: dict[str, list[str]] = defaultdict(list)  # scan digests by acquisition
        self._deferred: dict[str, tuple[ScanPlan, str]] = {}  # with the better scan's digest
        self._preferred: dict[str, PreferredScan] = {}
        # By patient digest: the identity and the stored suffix of each scan, by scan digest.
        self._people: dict[str, dict[str, tuple[Identity, str]]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self.plans)

    def __iter__(self) -> Iterator[ScanTask]:
        return map(self.make_task, self.plans)

    def plan_all(self, origins: set[str], verify_all: bool) -> None:
        """Plan every stored and discovered scan.

        Parameters
        ----------
        origins : set of str
            The digests of the run's sources.
        verify_all : bool
            Read every source and stored file again.
        """
        index = read_scan_index(self.cohort.store)
        stored_digests = list_scan_digests(self.cohort.store)
        unrecorded = {*stored_digests, *index, *self.sources.scan_digests}
        self.overrides.validate_ids(unrecorded)
        absent_ids_by_fingerprint = {}
        for stored in self.cohort.store.map_concurrently(self._read_scan, stored_digests):
            if stored.record:
                unrecorded.discard(stored.scan_digest)
                source = self.sources.get_scan(stored.scan_digest)
                self._add_stored_scan(stored, stored.record, source, origins, verify_all)
                if not source:
                    absent_ids_by_fingerprint[stored.record.fingerprint] = stored.record.scan_id
        duplicate_ids = []
        for scan_digest in sorted(unrecorded):
            if source := self.sources.get_scan(scan_digest):
                self._add_new_scan(scan_digest, source)
                if scan_digest in self.plans and source.fingerprint in absent_ids_by_fingerprint:
                    duplicate_ids.append(absent_ids_by_fingerprint[source.fingerprint])
            elif scan_digest in index or self._get_directory(scan_digest).list_results():
                row = make_missing_record_row(*get_missing_record_ids(scan_digest, index))
                self.tables.add_row(scan_digest, row)
        if duplicate_ids:
            log.warning(
                "%d of the new scans are files that the cohort has under another id, such as %r. "
                "An image's id is its path below SOURCE, unless a manifest gives one. Both are "
                "kept: delete one with `mtdist remove --scan`",
                len(duplicate_ids),
                min(duplicate_ids),
            )
        self._separate_people(verify_all)
        self._add_unmatched_manifest_rows()
        self._defer_reconstructions()
        self._load_fragments()

    def plan_again(self, scan_digests: Iterable[str]) -> None:
        """Plan these scans, whose records have changed, and the deferred reconstructions."""
        self.plans = {}
        while self._deferred:
            scan_digest, (plan, better_digest) = self._deferred.popitem()
            record = self._get_directory(scan_digest).read_record()
            if preferred := get_preferred_scan(self._get_directory(better_digest).read_record()):
                self._preferred[scan_digest] = preferred
                is_skipped = record is not None and record.skipped_for == preferred.scan_id
                if is_skipped and plan.reason == PlanReason.OUTDATED:
                    continue
            self.plans[scan_digest] = plan
        for scan_digest in scan_digests:
            self._plan_stored_scan(self._read_scan(scan_digest), verify_all=False)
        self._load_fragments()

    def make_task(self, scan_digest: str) -> ScanTask:
        """Return the task of one planned scan."""
        plan, source = self.plans[scan_digest], self.sources.get_scan(scan_digest)
        fragments = self.sources.get_fragments(scan_digest) if source and plan.needs_source else []
        record = self._manifest_records.get(scan_digest)
        record = record or self._get_directory(scan_digest).read_record()
        if record is None and not fragments:
            raise InputError("a source vanished while it was being listed: run again")
        record = record or ScanRecord(fragments[0].source.scan_id)
        overrides = self.overrides.get_scan_overrides(record)
        suffix = self._get_suffix(scan_digest, record, source)
        task = ScanTask(
            record, plan, overrides, source, fragments, suffix, self._preferred.get(scan_digest)
        )
        # Other content under a stored scan's id must not rename it, so ingest decides that case.
        if plan.reason == PlanReason.RENAMED or not record.ingest:
            task.apply_names(record)
        elif source is None or not self._has_other_patient(record, source):
            record.set_patient(record.source_patient_id, suffix)
        return task

    def to_table(self) -> pd.DataFrame:
        """Return the table of a dry run, with a row for each scan that has work."""
        rows = []
        for task in self:
            stages = self.config.stages if Stage.INGEST in task.plan.stages else task.plan.stages
            names = ["verify", *stages] if task.plan.verify else stages
            ids = task.record.scan_id, task.record.patient_id
            rows.append((*ids, task.plan.reason.value, " ".join(names)))
        table = pd.DataFrame(sorted(rows), columns=["scan_id", "patient_id", "why", "stages"])
        table.attrs["up_to_date"] = len(self.tables) - sum(row[0] in self.tables for row in rows)
        return table

    def _get_directory(self, scan_digest: str) -> ScanDirectory:
        return ScanDirectory(self.cohort.store, scan_digest)

    def _read_scan(self, scan_digest: str) -> _StoredScan:
        directory = self._get_directory(scan_digest)
        if (record := directory.read_record()) is None:
            return _StoredScan(scan_digest, None, False, set())
        files_stamp, orphan_names = directory.inspect_files(record)
        return _StoredScan(scan_digest, record, files_stamp != record.files_stamp, orphan_names)

    def _add_stored_scan(
        self,
        stored: _StoredScan,
        record: ScanRecord,
        source: DiscoveredScan | None,
        origins: set[str],
        verify_all: bool,
    ) -> None:
        scan_digest, patient_digest = stored.scan_digest, self._get_patient_digest(record)
        patient_key = self._exclusions.find_patient_key(
            [scan_digest], patient_digest, record.identity
        )
        if patient_key := patient_key or (
            source and self._find_removed_patient(scan_digest, source)
        ):
            self.new_exclusions[patient_key] |= list_record_digests(self.cohort, record)
            self.excluded_count += source is not None
            return
        if stored.orphan_names:
            self.orphans[scan_digest] = stored.orphan_names
        if shared_origins := origins.intersection(record.origins):
            self.known_origins |= shared_origins
            if not source:
                self.vanished.add(scan_digest)
                problem = record.source_problem
                if problem and problem.code == ReasonCode.SOURCE_DEGRADED:
                    self.recovered.append(scan_digest)
        if source and source.acquisition_digest:
            self._acquisitions[source.acquisition_digest].append(scan_digest)
        identity = record.identity
        if source and source.patient_digest:
            patient_digest, identity = source.patient_digest, source.identity
        if identity is not None:
            self._people[patient_digest][scan_digest] = identity, record.patient_suffix
        self.tables.add_record(scan_digest, record)
        self._plan_stored_scan(stored, verify_all)

    def _add_new_scan(self, scan_digest: str, source: DiscoveredScan) -> None:
        if self._find_removed_patient(scan_digest, source):
            self.excluded_count += 1
            return
        if source.acquisition_digest:
            self._acquisitions[source.acquisition_digest].append(scan_digest)
        if source.identity is not None:
            self._people[source.patient_digest][scan_digest] = source.identity, ""
        self._plan_stored_scan(_StoredScan(scan_digest, None, False, set()), verify_all=False)

    def _plan_stored_scan(self, stored: _StoredScan, verify_all: bool) -> None:
        scan_digest, record = stored.scan_digest, stored.record
        source = self.sources.get_scan(scan_digest)
        is_renamed = record is not None and self._is_renamed(scan_digest, record, source)
        if record and source and source.position:  # detection depends on the position
            record = replace(record, position=source.position)
        plan = plan_scan(
            record,
            source,
            self.config,
            overrides_key=self.overrides.get_scan_overrides(record).key if record else "",
            is_renamed=is_renamed,
            is_modified=stored.is_modified,
            verify_all=verify_all,
        )
        if plan:
            self.plans[scan_digest] = plan

    def _find_removed_patient(self, scan_digest: str, source: DiscoveredScan) -> str | None:
        digests = scan_digest, source.fingerprint
        return self._exclusions.find_patient_key(digests, source.patient_digest, source.identity)

    def _get_patient_digest(self, record: ScanRecord) -> str:
        return record.patient_id and self.cohort.compute_digest("patient", record.source_patient_id)

    def _has_other_patient(self, record: ScanRecord, source: DiscoveredScan) -> bool:
        if not source.patient_digest:
            return False
        stored = self._get_patient_digest(record), record.identity
        return (source.patient_digest, source.identity) != stored

    def _get_suffix(
        self, scan_digest: str, record: ScanRecord, source: DiscoveredScan | None
    ) -> str:
        is_reassigned = source is not None and self._has_other_patient(record, source)
        return self._suffixes.get(scan_digest, "" if is_reassigned else record.patient_suffix)

    def _is_renamed(
        self, scan_digest: str, record: ScanRecord, source: DiscoveredScan | None
    ) -> bool:
        if self._get_suffix(scan_digest, record, source) != record.patient_suffix:
            return True
        if source is None:
            return False
        exam_digests = "", self.cohort.compute_digest("exam", record.manifest_exam_id)
        is_moved = source.position not in ("", record.position)
        is_regrouped = source.exam_digest not in exam_digests
        return is_moved or is_regrouped or self._has_other_patient(record, source)

    def _separate_people(self, verify_all: bool) -> None:
        """Give a suffix to each patient id that several people share, and plan the renaming."""
        for patient_digest, scans in self._people.items():
            identities = [identity for identity, _ in scans.values()]
            suffixes = assign_suffixes(
                identities + self._exclusions.list_identities(patient_digest)
            )
            if len(set(suffixes.values())) == 1 and not any(old for _, old in scans.values()):
                continue
            for scan_digest, (identity, old_suffix) in scans.items():
                self._suffixes[scan_digest] = suffixes[tuple(identity)]
                if self._suffixes[scan_digest] != old_suffix:
                    self._plan_stored_scan(self._read_scan(scan_digest), verify_all)
        self._people.clear()

    def _defer_reconstructions(self) -> None:
        """Postpone all but the best reconstruction of an acquisition until that is searched."""
        for scan_digests in self._acquisitions.values():
            if len(scan_digests) == 1:
                continue
            ranks = {}
            for scan_digest in scan_digests:
                source = self.sources.get_scan(scan_digest)
                record = self._get_directory(scan_digest).read_record()
                assert source
                ranks[scan_digest] = source.rank, not (record and record.ingest)
            best_digest = min(scan_digests, key=ranks.__getitem__)
            for scan_digest, (_, has_no_volume) in ranks.items():
                if has_no_volume and scan_digest != best_digest and scan_digest in self.plans:
                    self._deferred[scan_digest] = self.plans.pop(scan_digest), best_digest
        self._acquisitions.clear()

    def _add_unmatched_manifest_rows(self) -> None:
        """Plan a failing ingest for each scan that the manifest lists at a missing path."""
        entries, paths = self.sources.manifest.rows, sorted(self.sources.unmatched_paths)
        if paths and len(paths) == len(entries) and self.sources.scan_digests:
            raise InputError(
                f"none of the manifest's paths is among the sources: the first is {paths[0]}"
            )
        for path in paths:
            log.debug("there is no file at the manifest's %s", path)
            entry = entries[path]
            scan_digest = self.cohort.get_scan_digest(entry.scan_id)
            patient_digest = self.cohort.compute_digest("patient", entry.patient_id)
            is_known = scan_digest in self.plans or entry.scan_id in self.tables
            is_excluded = self._exclusions.find_patient_key([scan_digest], patient_digest)
            if entry.scan_id and not is_known and not is_excluded and not os.path.exists(path):
                record = ScanRecord(entry.scan_id, entry.patient_id, entry.position)
                self._manifest_records[scan_digest] = record
                self.plans[scan_digest] = ScanPlan(PlanReason.NEW, self.config.stages)
        if paths:
            log.warning("%d of the manifest's paths are missing or outside the sources", len(paths))

    def _load_fragments(self) -> None:
        self.sources.load_fragments(
            scan_digest
            for scan_digest, plan in self.plans.items()
            if plan.needs_source and scan_digest in self.sources.scan_digests
        )
