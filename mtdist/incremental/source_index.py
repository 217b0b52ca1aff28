"""Discover the scans in the sources, opening only the directories that changed since the last run.

The cache in sources.json holds salted digests, so it names no patient and no path.
"""

import json
import logging
import os
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from mtdist import schema
from mtdist.errors import InputError
from mtdist.execution.executor import Executor
from mtdist.imaging.filesystem import PathLike
from mtdist.imaging.headers import Header, read_header
from mtdist.imaging.listing import Skipped, SourceFile, list_directories
from mtdist.imaging.scan import read_source_metadata
from mtdist.imaging.sources import ScanSource, group_scans
from mtdist.incremental.identity import compute_identity, is_placeholder_id, make_suffix
from mtdist.incremental.manifest import Manifest
from mtdist.incremental.planner import DiscoveredScan
from mtdist.incremental.reconstructions import rank_reconstruction
from mtdist.incremental.tasks import SourceFragment
from mtdist.incremental.worker_access import is_accessible
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.records import compute_key

log = logging.getLogger("mtdist")

CACHE_NAME = "sources.json"
MAX_LOCAL_HEADERS = 2000  # read in this process while the workers start
HEADERS_PER_TASK = 250
HEADER_BATCH_SIZE = 50_000
MAX_SAMPLE_FILES = 20


class _Listing(NamedTuple):
    files: list[SourceFile]
    skipped: list[Skipped]
    path: str  # the directory, or the first of several files in it that are sources themselves
    root: str
    key: str


class _FragmentSummary(NamedTuple):
    scan: DiscoveredScan
    listing_path: str
    root: str


class SourceIndex:
    """The scans in a run's sources.

    Parameters
    ----------
    cohort : Cohort
        It salts the digests and stores the cache.
    manifest : Manifest
        The user's names for the scans.
    start_workers : callable
        Returns the executor. It is called only when there are many headers to read.
    on_change : callable
        Called when a directory has changed, which makes it likely that the run has work.

    Attributes
    ----------
    skipped_counts : Counter
        The number of skipped files, by reason.
    unreadable_count : int
        The number of files and directories that could not be read, and may hide scans.
    unmatched_paths : set of str
        The manifest's paths at which there is no file.
    nonempty_roots : set of str
        The sources that hold at least one scan.
    """

    def __init__(
        self,
        cohort: Cohort,
        manifest: Manifest,
        start_workers: Callable[[], Executor],
        on_change: Callable[[], None],
    ) -> None:
        self.cohort, self.manifest = cohort, manifest
        self._start_workers, self._on_change = start_workers, on_change
        self.skipped_counts: Counter[str] = Counter()
        self.unreadable_count = 0
        self.unmatched_paths = set(manifest.rows)
        self.nonempty_roots: set[str] = set()
        self._sample_files: dict[str, str] = {}
        self._summaries: dict[str, list[_FragmentSummary]] = defaultdict(list)
        # Compressed, since the paths of a large archive's slices would fill gigabytes.
        self._packed_fragments: dict[tuple[str, str], list[bytes]] = {}
        self._file_sources: dict[str, list[str]] = {}
        self._local_header_count = 0

    def discover_scans(
        self, sources: Iterable[PathLike], exclude: Iterable[PathLike], use_cache: bool
    ) -> None:
        """List the sources, and read the headers of each directory that is not cached."""
        cache = {}
        with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError):
            cache = json.loads(self.cohort.store.read(CACHE_NAME))
        is_cache_changed = False
        listings = self._skip_cached(list_directories(sources, exclude), cache if use_cache else {})
        for listing, headers in self._read_headers(listings):
            scans, skipped = self._group_files(listing, headers)
            skipped_counts = Counter(each.reason for each in skipped)
            self._add_listing(listing, scans, skipped_counts)
            self.unreadable_count += sum(each.unreadable for each in skipped)
            for each in skipped:
                log.debug("skipped %s: %s", each.path, each.reason)
            # A read error may be transient, and a data file elsewhere may change unnoticed.
            is_volatile = any(each.unreadable for each in skipped + listing.skipped) or any(
                header.kind == "damaged" or "/" in header.data_files for header in set(headers)
            )
            if listing.files and not is_volatile:
                cache[self._get_cache_slot(listing)] = [listing.key, scans, skipped_counts]
                is_cache_changed = True
        if is_cache_changed and self.cohort.lease:
            self.cohort.store.write(CACHE_NAME, json.dumps(cache).encode())
        for reason, count in self.skipped_counts.most_common():
            log.info("Skipped %d %s: %s", count, "file" if count == 1 else "files", reason)
        if self.unreadable_count:
            log.warning(
                "%d unreadable files or directories may hide scans: --verbose names them",
                self.unreadable_count,
            )

    @property
    def sample_files(self) -> dict[str, str]:
        """A readable file of each of the first sources. A directory may be a bare mount point."""
        return {root: path for root, path in self._sample_files.items() if is_accessible(path)}

    @property
    def scan_digests(self) -> Collection[str]:
        """The digests of the discovered scans' ids."""
        return self._summaries.keys()

    def get_scan(self, scan_digest: str) -> DiscoveredScan | None:
        """Return what is known of a scan without opening its files, or None if it is absent."""
        if scan_digest not in self._summaries:
            return None
        scans = [summary.scan for summary in self._summaries[scan_digest]]
        named_scan = max(scans, key=lambda scan: bool(scan.patient_digest))
        return named_scan._replace(
            fingerprint=compute_key(sorted(scan.fingerprint for scan in scans)),
            change_stamp=compute_key(sorted(scan.change_stamp for scan in scans)),
            exam_digest=max(scan.exam_digest for scan in scans),
            position=max((scan.position for scan in scans), key=bool),
        )

    def load_fragments(self, scan_digests: Iterable[str]) -> None:
        """Prepare `get_fragments` for these scans, by reading the directories that were cached."""
        roots_by_path = {
            summary.listing_path: summary.root
            for scan_digest in scan_digests
            for summary in self._summaries[scan_digest]
            if (scan_digest, summary.listing_path) not in self._packed_fragments
        }
        for listing, headers in self._read_headers(self._list_again(roots_by_path)):
            self._group_files(listing, headers)

    def get_fragments(self, scan_digest: str) -> list[SourceFragment]:
        """Return a scan's files, directory by directory."""
        paths = dict.fromkeys(summary.listing_path for summary in self._summaries[scan_digest])
        return [
            pickle.loads(zlib.decompress(packed))
            for path in paths
            for packed in self._packed_fragments.get((scan_digest, path), ())
        ]

    def _skip_cached(
        self, directories: Iterable[tuple[list[SourceFile], list[Skipped]]], cache: dict
    ) -> Iterator[_Listing]:
        is_verbose = log.isEnabledFor(logging.DEBUG)
        for files, skipped in directories:
            listing = self._make_listing(files, skipped)
            key, scans, skipped_counts = cache.get(self._get_cache_slot(listing), (None, (), ()))
            if key == listing.key and not (is_verbose and skipped_counts):
                self._add_listing(listing, scans, skipped_counts)
            elif files or skipped:
                if files:
                    self._on_change()
                yield listing

    def _make_listing(self, files: list[SourceFile], skipped: list[Skipped]) -> _Listing:
        entries = self.manifest.get_matching_rows([file.path for file in files])
        self.unmatched_paths -= entries.keys()
        first_path, root = (files[0].path, files[0].root) if files else ("", "")
        path = first_path if first_path == root else os.path.dirname(first_path)
        if files and len(self._sample_files) < MAX_SAMPLE_FILES:
            self._sample_files.setdefault(root, first_path)
        if first_path == root:
            self._file_sources[path] = [file.path for file in files]
        key = compute_key(schema.HEADER_VERSION, files, skipped, entries)
        return _Listing(files, skipped, path, root, self.cohort.compute_digest("listing", key))

    def _list_again(self, roots_by_path: dict[str, str]) -> Iterator[_Listing]:
        for path, root in roots_by_path.items():
            with suppress(InputError):  # it has just been deleted
                for files, skipped in list_directories(self._file_sources.get(path, [path])):
                    if path not in self._file_sources:
                        files = [file._replace(root=root) for file in files]
                    listing = self._make_listing(files, skipped)
                    if listing.path == path:
                        yield listing
                        break

    def _get_cache_slot(self, listing: _Listing) -> str:
        return self.cohort.compute_digest("place", listing.path)

    def _add_listing(self, listing: _Listing, scans: list, skipped_counts: dict[str, int]) -> None:
        self.skipped_counts.update(skipped_counts)
        if scans:
            self.nonempty_roots.update(file.root for file in listing.files)
        for scan_digest, *values in scans:
            summary = _FragmentSummary(DiscoveredScan(*values), listing.path, listing.root)
            self._summaries[scan_digest].append(summary)

    def _group_files(self, listing: _Listing, headers: list[Header]) -> tuple[list, list[Skipped]]:
        """Return the cache rows of a directory's scans, and its skipped files."""
        result = group_scans(zip(listing.files, headers, strict=True), listing.skipped)
        scans, packed_fragments = [], defaultdict(list)
        for source in result.scans:
            for fragment in self._make_fragments(source):
                scan_digest = self.cohort.get_scan_digest(fragment.source.scan_id)
                scans.append([scan_digest, *self._summarize_fragment(fragment)])
                packed = zlib.compress(pickle.dumps(fragment), 1)
                packed_fragments[scan_digest, listing.path].append(packed)
        self._packed_fragments.update(packed_fragments)
        # A manifest or a truth table often lies among the scans, and is not worth reporting.
        skipped = [
            each for each in result.skipped if each.unreadable or not each.path.endswith(".csv")
        ]
        return scans, skipped

    def _make_fragments(self, source: ScanSource) -> Iterator[SourceFragment]:
        metadata = read_source_metadata(source)
        for renamed, entry in self.manifest.match_source(source):
            identity = None
            if source.patient_id and not entry.patient_id:
                identity = compute_identity(self.cohort, source.patient_id, source.patient_identity)
                if is_placeholder_id(source.patient_id):
                    suffix = make_suffix(identity, metadata.study_uid or source.scan_id)
                    renamed = replace(renamed, patient_id=source.patient_id + suffix)
            yield SourceFragment(renamed, source.scan_id, identity, entry.exam_id, metadata)

    def _summarize_fragment(self, fragment: SourceFragment) -> DiscoveredScan:
        source, compute_digest = fragment.source, self.cohort.compute_digest
        acquisition_key = fragment.metadata.acquisition_key
        exam_id = fragment.exam_id or fragment.metadata.study_uid
        acquisition = compute_key(source.patient_id, exam_id, acquisition_key)
        return DiscoveredScan(
            fingerprint=compute_digest("files", source.fingerprint),
            change_stamp=compute_digest("files", source.change_stamp),
            patient_digest=source.patient_id and compute_digest("patient", source.patient_id),
            identity=fragment.identity,
            position=source.position,
            exam_digest=fragment.exam_id and compute_digest("exam", fragment.exam_id),
            acquisition_digest=acquisition_key and compute_digest("acquisition", acquisition),
            # The id breaks ties in the same way in every cohort.
            rank=[
                *rank_reconstruction(fragment.metadata),
                zlib.crc32(ascii(source.scan_id).encode()),
            ],
        )

    def _read_headers(
        self, listings: Iterator[_Listing]
    ) -> Iterator[tuple[_Listing, list[Header]]]:
        batch: list[_Listing] = []
        batch_paths: list[str] = []
        for listing in listings:
            paths = [file.path for file in listing.files]
            if self._local_header_count + len(paths) <= MAX_LOCAL_HEADERS:
                self._local_header_count += len(paths)
                yield listing, read_headers(paths)
                continue
            batch.append(listing)
            batch_paths += paths
            if len(batch_paths) >= HEADER_BATCH_SIZE:
                yield from self._read_headers_on_workers(batch, batch_paths)
                batch, batch_paths = [], []
        if batch:
            yield from self._read_headers_on_workers(batch, batch_paths)

    def _read_headers_on_workers(
        self, batch: list[_Listing], paths: list[str]
    ) -> Iterator[tuple[_Listing, list[Header]]]:
        starts = range(0, len(paths), HEADERS_PER_TASK)
        shards = [paths[start : start + HEADERS_PER_TASK] for start in starts]
        results = self._start_workers().map_tasks(read_headers, shards, "Reading headers")
        headers = (header for shard in results for header in shard)
        for listing in batch:
            yield listing, [next(headers) for _ in listing.files]


def read_headers(paths: list[str]) -> list[Header]:
    """Read the files' headers. Equal headers share one object, so they are pickled once."""
    interned: dict[Header, Header] = {}
    return [interned.setdefault(header, header) for header in map(read_header, paths)]
