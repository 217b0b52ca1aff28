"""Discover the scans in the sources: list the files, read their headers and group them."""

import glob
import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from mtdist.imaging.filesystem import PathLike, get_entry
from mtdist.imaging.headers import IMAGE_SUFFIX, Header, read_header
from mtdist.imaging.listing import Skipped, SourceFile, list_directories

# This many one-slice series of a patient in one directory are a series whose UID was randomized.
MIN_SPLIT_SERIES_SLICES = 10

_Member = tuple[SourceFile, Header]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class ScanSource:
    """The files of one scan. It is small and can be pickled.

    Attributes
    ----------
    scan_id : str
        The SeriesInstanceUID, or an image's path below its source without the extension.
    patient_id : str
        The PatientID, or "" if unknown.
    position : str
        "supine", "prone", "right decubitus", "left decubitus", "decubitus" or "".
    kind : {"dicom", "image"}
    files : tuple of str
        The slices of a series, or each image file that has this id.
    roots : tuple of str
        The sources that hold the files.
    fingerprint : str
        A digest of the files' paths, sizes and modification times.
    damaged : tuple of str
        Unreadable files beside a series, which may be its slices.
    change_stamp : str
        A digest of the files' paths and ctimes. It also changes if an edit keeps size and mtime.
    patient_identity : tuple of str
        The IssuerOfPatientID, birth date and sex, each "" if absent. Never store it unsalted.
    """

    scan_id: str
    patient_id: str
    position: str
    kind: Literal["dicom", "image"]
    files: tuple[str, ...] = field(repr=False)
    roots: tuple[str, ...] = field(repr=False)
    fingerprint: str = field(repr=False)
    damaged: tuple[str, ...] = field(default=(), repr=False)
    change_stamp: str = field(default="", repr=False)
    patient_identity: tuple[str, str, str] = field(default=("", "", ""), repr=False)


class DiscoveryResult(NamedTuple):
    """The result of `find_scans`.

    Attributes
    ----------
    scans : list of ScanSource
        The scans in the sources, sorted by id.
    skipped : list of Skipped
        The paths that belong to no scan, each with its reason.
    """

    scans: list[ScanSource]
    skipped: list[Skipped]


def find_scans(paths: Iterable[PathLike], exclude: Iterable[PathLike] = ()) -> DiscoveryResult:
    """Find the scans in files and directory trees.

    Parameters
    ----------
    paths : iterable of str or path-like
        Directories, image files, DICOM files, zip archives or DICOMDIR files. DICOM may also be at
        an fsspec URL.
    exclude : iterable of str or path-like
        Directories that are not entered.

    Returns
    -------
    DiscoveryResult
        The `scans`, and the `skipped` paths with their reasons.

    Raises
    ------
    InputError
        If a source does not exist.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Path(directory, "supine.nii.gz").touch()
    ...     find_scans([directory]).scans
    [ScanSource(scan_id='supine', patient_id='', position='', kind='image')]
    """
    listings = list(list_directories(paths, exclude))
    headers = ((file, read_header(file.path)) for files, _ in listings for file in files)
    return group_scans(headers, (entry for _, skipped in listings for entry in skipped))


def group_scans(headers: Iterable[_Member], skipped: Iterable[Skipped] = ()) -> DiscoveryResult:
    """Group files into scans.

    Parameters
    ----------
    headers : iterable of (SourceFile, Header)
        Each file with the result of `read_header`.
    skipped : iterable of Skipped
        The paths that `list_directories` skipped.

    Returns
    -------
    DiscoveryResult
    """
    skipped = list(skipped)
    groups: dict[tuple[str, str], list[_Member]] = defaultdict(list)
    ungrouped = []
    for file, header in headers:
        if header.kind == "dicom":
            groups[header.series_uid, "dicom"].append((file, header))
        elif header.kind == "image":
            groups[_make_image_id(file), "image"].append((file, header))
        else:
            ungrouped.append((file, header))
    _merge_split_series(groups)

    # A broken link may have been a slice.
    unlisted = [
        (SourceFile(entry.path, entry.path, -1, 0), Header("damaged", entry.reason))
        for entry in skipped
        if entry.unreadable and not os.path.isdir(entry.path)
    ]
    invalid_by_directory = defaultdict(list)
    for file, header in ungrouped + unlisted:
        if header.kind != "skipped":
            invalid_by_directory[os.path.dirname(file.path)].append((file, header))

    scans = []
    attached_paths: set[str] = set()
    for (scan_id, kind), members in sorted(groups.items()):
        if kind == "dicom":
            attached = _find_corrupt_slices(members, invalid_by_directory)
        else:
            attached = _find_data_files(members)
        attached_paths.update(file.path for file in attached)
        scans.append(_make_source(scan_id, members, attached))
    skipped += [
        Skipped(file.path, header.reason, header.kind == "damaged")
        for file, header in ungrouped
        if file.path not in attached_paths
    ]
    return DiscoveryResult(scans, sorted(skipped))


def _make_source(scan_id: str, members: list[_Member], attached: list[SourceFile]) -> ScanSource:
    files = [file for file, _ in members]
    headers = [header for _, header in members]
    is_dicom = headers[0].kind == "dicom"
    all_files = files + attached
    return ScanSource(
        scan_id=scan_id,
        patient_id=_get_mode(header.patient_id for header in headers),
        position=_get_mode(header.position for header in headers),
        kind="dicom" if is_dicom else "image",
        files=tuple(file.path for file in files),
        roots=tuple(sorted({file.root for file in files})),
        # Cohorts recognize removed patients by the fingerprint, so its definition cannot change.
        fingerprint=_hash_rows((file.path, file.size, file.modified_ns) for file in all_files),
        damaged=tuple(file.path for file in attached) if is_dicom else (),
        change_stamp=_hash_rows((file.path, file.changed_ns) for file in all_files),
        patient_identity=_get_mode(header.patient_identity for header in headers),
    )


def _hash_rows(rows: Iterable[tuple[Any, ...]]) -> str:
    return hashlib.sha256(ascii(sorted(rows)).encode()).hexdigest()[:32]


def _get_mode(values: Iterable[_Value]) -> _Value:
    return Counter(values).most_common(1)[0][0]


def _make_image_id(file: SourceFile) -> str:
    """Return an image's path below its source, or a single file's name, without extensions."""
    name = file.path[len(file.root) :].lstrip(os.sep) or os.path.basename(file.path)
    # A name that is not valid Unicode could not be written to a table.
    name = name.encode(errors="backslashreplace").decode()
    # Table cells are read without their surrounding spaces.
    return IMAGE_SUFFIX.sub("", name.replace(os.sep, "/")).strip() or name.strip()


def _merge_split_series(groups: dict[tuple[str, str], list[_Member]]) -> None:
    """Merge slices that each have their own series UID, so that `read_scan` reports them once."""
    single_slices = defaultdict(list)
    for key, members in groups.items():
        file, header = members[0]
        if len(members) == 1 and header.kind == "dicom" and not header.is_multiframe:
            single_slices[os.path.dirname(file.path), header.patient_id].append(key)
    for keys in single_slices.values():
        if len(keys) >= MIN_SPLIT_SERIES_SLICES:
            groups[min(keys)] = [groups.pop(key)[0] for key in keys]


def _find_corrupt_slices(
    members: list[_Member], invalid_by_directory: dict[str, list[_Member]]
) -> list[SourceFile]:
    """Return the files beside a series that are corrupt DICOM, or invalid and named like a slice.

    A lost first or last slice leaves no gap, so this is the only evidence of it.
    """
    if not invalid_by_directory:
        return []
    directories = {os.path.dirname(file.path) for file, _ in members} & invalid_by_directory.keys()
    if not directories:
        return []
    suffixes = {_get_suffix(file.path) for file, _ in members}
    return [
        file
        for directory in sorted(directories)
        for file, header in invalid_by_directory[directory]
        if (header.kind == "damaged" and header.reason.startswith("DICOM"))
        or (_get_suffix(file.path) in suffixes and re.search(r"\d", os.path.basename(file.path)))
    ]


def _get_suffix(path: str) -> str:
    # A slice that is named by its UID ends in a number, which is not a suffix.
    return Path(path).suffix.lower().strip(".0123456789")


def _find_data_files(members: list[_Member]) -> list[SourceFile]:
    return [
        SourceFile.from_entry(get_entry(path)._replace(path=os.path.normpath(path)), file.root)
        for file, header in members
        for pattern in header.data_files.splitlines()
        for path in glob.glob(os.path.join(glob.escape(os.path.dirname(file.path)), pattern))
        if os.path.isfile(path)
    ]
