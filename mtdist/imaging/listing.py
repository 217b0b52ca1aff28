"""List the files of the sources without opening them, so that a rerun stays fast."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from mtdist.errors import InputError
from mtdist.imaging.filesystem import (
    Entry,
    PathLike,
    format_error,
    get_entry,
    is_url,
    list_entries,
    make_absolute,
)


class SourceFile(NamedTuple):
    """A file of a source, with the attributes that show whether it changed."""

    path: str  # absolute, or a URL
    root: str  # the source that it was found in, which may be the file itself
    size: int
    modified_ns: int
    changed_ns: int = 0  # the ctime

    @classmethod
    def from_entry(cls, entry: Entry, root: str) -> "SourceFile":
        """Build the record of a file that was found in the source `root`."""
        return cls(entry.path, root, entry.size, entry.modified_ns, entry.changed_ns)


class Skipped(NamedTuple):
    """A path that belongs to no scan. If it is `unreadable`, it may hold one."""

    path: str
    reason: str
    unreadable: bool = False


Listing = tuple[list[SourceFile], list[Skipped]]


def list_directories(
    paths: Iterable[PathLike], exclude: Iterable[PathLike] = ()
) -> Iterator[Listing]:
    """List every file of the sources once, in a fixed order, one directory at a time.

    Parameters
    ----------
    paths : iterable of str or path-like
        Directories, zip archives, DICOMDIR files, other files, or fsspec URLs of these. Sources
        that are single files are listed last.
    exclude : iterable of str or path-like
        Directories that are not entered.

    Yields
    ------
    files : list of SourceFile
    skipped : list of Skipped

    Raises
    ------
    InputError
        If a source does not exist, is not a file or directory, or is in `exclude`.
    """
    # Inode numbers cannot identify directories: some network file systems repeat them.
    visited = {_resolve_links(make_absolute(path)) for path in exclude}
    directories, dicomdirs = [], []
    files: dict[str, SourceFile] = {}
    for path in paths:
        entry = _get_source_entry(path)
        if _resolve_links(entry.path) in visited:
            raise InputError(f"{entry.path}: a source cannot also be the output directory")
        if entry.kind == "directory":
            directories.append(entry.path)
        elif _normalize_media_name(os.path.basename(entry.path)) == "dicomdir":
            dicomdirs.append(entry.path)
        else:
            files[entry.path] = SourceFile.from_entry(entry, entry.path)
    listings = [_walk_directory(root, root, visited) for root in directories]
    listings += [_list_dicomdir(path, visited) for path in dict.fromkeys(dicomdirs)]
    for listing in listings:
        for directory_files, skipped in listing:
            if files:
                for file in directory_files:
                    files.pop(file.path, None)
            yield directory_files, skipped
    for _, siblings in groupby(sorted(files), key=os.path.dirname):
        yield [files[path] for path in siblings], []


def _get_source_entry(path: PathLike) -> Entry:
    if not os.fspath(path):
        raise InputError("'': No such file or directory")
    try:
        entry = get_entry(make_absolute(path))
    except Exception as error:  # each fsspec backend has its own exception types
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"{os.fspath(path)!r}: {cause}") from None
    if entry.kind == "special":
        raise InputError(f"{entry.path}: expected a regular file or a directory")
    return entry


def _resolve_links(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _walk_directory(path: str, root: str, visited: set[str]) -> Iterator[Listing]:
    """Follow links, but enter no directory twice, which also ends loops."""
    real_path = _resolve_links(path)
    if real_path in visited:
        return
    visited.add(real_path)
    if path.endswith(".zarr"):
        yield [], [Skipped(path, "a Zarr store, which is not a source format")]
        return
    try:
        # Links go last, so that an image's id comes from its real path.
        entries = sorted(list_entries(path), key=lambda entry: (entry.is_link, entry.path))
    except Exception as error:
        yield [], [Skipped(path, f"the directory cannot be read: {format_error(error)}", True)]
        return
    files, skipped = _split_entries(entries, root)
    if files or skipped:
        yield files, skipped
    for entry in entries:
        if entry.kind == "directory":
            yield from _walk_directory(entry.path, root, visited)


def _split_entries(entries: list[Entry], root: str) -> Listing:
    files, skipped = [], []
    for entry in entries:
        if entry.kind == "file":
            files.append(SourceFile.from_entry(entry, root))
        elif entry.kind == "unreadable":
            skipped.append(Skipped(entry.path, f"cannot be read: {entry.error}", True))
        elif entry.kind == "special":
            skipped.append(Skipped(entry.path, "not a regular file"))
    return files, skipped


def _list_dicomdir(path: str, visited: set[str]) -> Iterator[Listing]:
    # Deferred, because importing pydicom would slow every run that reads no DICOM.
    from mtdist.imaging.dicom.attributes import read_file_ids

    file_ids = [tuple(map(_normalize_media_name, file_id)) for file_id in read_file_ids(path)]
    return _walk_file_ids(os.path.dirname(path), file_ids, path, visited)


def _walk_file_ids(
    directory: str, file_ids: list[tuple[str, ...]], root: str, visited: set[str]
) -> Iterator[Listing]:
    """List the files that a DICOMDIR refers to. One that is absent is reported as unreadable."""
    try:
        entries = {
            _normalize_media_name(os.path.basename(entry.path)): entry
            for entry in list_entries(directory)
        }
    except Exception as error:
        yield [], [Skipped(directory, f"the directory cannot be read: {format_error(error)}", True)]
        return
    suffixes_by_name = defaultdict(list)
    for name, *suffix in sorted(file_ids):
        suffixes_by_name[name].append(tuple(suffix))
    selected, subdirectories = [], []
    for name, suffixes in suffixes_by_name.items():
        missing = Entry(f"{directory}/{name}", "unreadable", error="listed in DICOMDIR but absent")
        entry = entries.get(name, missing)
        if entry.kind == "directory":
            subdirectories.append((entry.path, [suffix for suffix in suffixes if suffix]))
        else:
            selected.append(entry)
    if selected and _resolve_links(directory) not in visited:
        yield _split_entries(selected, root)
    for path, suffixes in subdirectories:
        yield from _walk_file_ids(path, suffixes, root, visited)


def _normalize_media_name(name: str) -> str:
    """Undo what mounting an ISO 9660 disc does to a name: another case, and a version suffix."""
    return name.strip().casefold().removesuffix(";1").rstrip(".")
