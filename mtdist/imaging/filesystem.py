"""Uniform access to local files, fsspec URLs and the members of zip archives.

An archive is treated as a directory, so a member's path is `/data/exam.zip/series/0001.dcm`.
"""

import errno
import os
import re
import stat
import zipfile
from collections import defaultdict
from functools import lru_cache
from typing import IO, Any, Literal, NamedTuple

from fsspec.core import url_to_fs
from xxhash import xxh3_64_intdigest

PathLike = str | os.PathLike[str]

# One request fetches a typical DICOM header.
_REMOTE_BLOCK_BYTES = 1 << 16
# fsspec has no common key for a file's version.
_VERSION_KEYS = ("ETag", "etag", "LastModified", "last_modified", "updated", "mtime", "created")
_URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ARCHIVE_SUFFIX = re.compile(r"\.zip(?=$|[/\\])", re.IGNORECASE)


class Entry(NamedTuple):
    """The type, size and version of a path. For a URL, both times are a hash of the version."""

    path: str
    kind: Literal["file", "directory", "special", "unreadable"]
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    is_link: bool = False
    error: str = ""


def is_url(path: PathLike) -> bool:
    """Return whether `path` starts with a protocol, such as `s3://`.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    bool
    """
    return _URL_PREFIX.match(os.fspath(path)) is not None


def make_absolute(source: PathLike) -> str:
    """Return the absolute form of a path, or a URL without its trailing slash.

    Parameters
    ----------
    source : str or path-like
        A local path, in which `~` is expanded, or an fsspec URL. `file://` gives a local path.

    Returns
    -------
    str
        The form that `ScanSource.roots` holds.

    Examples
    --------
    >>> make_absolute("s3://archive/ct/")
    's3://archive/ct'
    """
    path = os.fspath(source).removeprefix("file://")
    if is_url(path):
        return re.sub(r"(?<![:/])/+$", "", path)
    return os.path.abspath(os.path.expanduser(path))


def is_local_file(path: str) -> bool:
    """Return whether `path` is neither a URL nor a member of an archive."""
    return not is_url(path) and _find_archive(path) is None


def format_error(error: Exception) -> str:
    """Return the cause of an I/O error without its message, which may quote a path."""
    return getattr(error, "strerror", None) or type(error).__name__


def get_entry(path: str) -> Entry:
    """Return the entry of an absolute path or URL. Raise the file system's error if it has none."""
    if is_url(path):
        filesystem, key = url_to_fs(path)
        filesystem.invalidate_cache(key)
    if location := _find_archive(path):
        archive, member = location
        return _open_archive(archive).get_entry(member) if member else Entry(path, "directory")
    return _stat_path(path)


def list_entries(directory: str) -> list[Entry]:
    """Return the entries of a directory or archive, in no particular order."""
    if location := _find_archive(directory):
        archive, member = location
        return _open_archive(archive).list_entries(member)
    entries = _list_remote(directory) if is_url(directory) else _list_local(directory)
    return [
        entry._replace(kind="directory")
        if entry.kind == "file" and entry.path[-4:].lower() == ".zip"
        else entry
        for entry in entries
    ]


def open_file(path: str) -> IO[bytes]:
    """Open a local file, a URL or a member of an archive for reading."""
    if location := _find_archive(path):
        archive, member = location
        return _open_archive(archive).open_member(member)
    return _open_path(path)


def _open_path(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    filesystem, key = url_to_fs(path)
    return filesystem.open(key, "rb", block_size=_REMOTE_BLOCK_BYTES)


def _stat_path(path: str, is_link: bool = False) -> Entry:
    if is_url(path):
        filesystem, key = url_to_fs(path)
        return _make_remote_entry(path, filesystem.info(key))
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        return Entry(path, "file", status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_link)
    return Entry(path, "directory" if stat.S_ISDIR(status.st_mode) else "special", is_link=is_link)


def _list_local(directory: str) -> list[Entry]:
    entries = []
    with os.scandir(directory) as children:
        for child in children:
            try:
                entries.append(_stat_path(child.path, child.is_symlink()))
            except OSError as error:
                entries.append(Entry(child.path, "unreadable", error=format_error(error)))
    return entries


def _list_remote(directory: str) -> list[Entry]:
    filesystem, key = url_to_fs(directory)
    filesystem.invalidate_cache(key)
    prefix = directory.removesuffix("/")
    entries = []
    for info in filesystem.ls(key, detail=True):
        name = info["name"].rstrip("/")
        # An object store lists a directory's marker object among its children.
        if name != key.rstrip("/"):
            entries.append(_make_remote_entry(f"{prefix}/{name.rpartition('/')[2]}", info))
    return entries


def _make_remote_entry(url: str, info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(url, "directory")
    version = xxh3_64_intdigest(ascii([info.get(key) for key in _VERSION_KEYS]).encode()) >> 1
    return Entry(url, "file", info["size"] or 0, version, version)


class _Archive:
    """An open zip archive, indexed by directory."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._zip = zipfile.ZipFile(_open_path(entry.path) if is_url(entry.path) else entry.path)
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._children: dict[str, set[str]] = defaultdict(set, {"": set()})
        for info in self._zip.infolist():
            parts = [part for part in re.split(r"[/\\]", info.filename) if part not in ("", ".")]
            if info.filename.endswith(("/", "\\")):
                continue
            self._members["/".join(parts)] = info
            for depth in range(len(parts)):
                self._children["/".join(parts[:depth])].add("/".join(parts[: depth + 1]))

    def get_entry(self, member: str) -> Entry:
        path = f"{self._entry.path}/{member}"
        if member in self._children:
            return Entry(path, "directory")
        return self._entry._replace(path=path, size=self._get_info(member).file_size)

    def list_entries(self, member: str) -> list[Entry]:
        return [self.get_entry(child) for child in self._children.get(member, ())]

    def open_member(self, member: str) -> IO[bytes]:
        info = self._get_info(member)
        if info.flag_bits & 1:
            raise OSError(errno.EACCES, "the zip archive is encrypted")
        try:
            return self._zip.open(info)
        except NotImplementedError:
            raise OSError(errno.EINVAL, "unsupported zip compression method") from None

    def _get_info(self, member: str) -> zipfile.ZipInfo:
        if member not in self._members:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self._members[member]


def _find_archive(path: str) -> tuple[Entry, str] | None:
    """Return the archive that `path` is or lies in, and the member's name."""
    for suffix in _ARCHIVE_SUFFIX.finditer(path):
        entry = _stat_path(path[: suffix.end()])
        if entry.kind == "file":
            return entry, path[suffix.end() + 1 :].replace(os.sep, "/")
    return None


def _open_archive(entry: Entry) -> _Archive:
    # A forked process must not share the parent's file offset.
    return _load_archive(entry, os.getpid())


@lru_cache(maxsize=2)
def _load_archive(entry: Entry, process_id: int) -> _Archive:
    """Cache by version, since parsing the index for each member would take quadratic time."""
    try:
        return _Archive(entry)
    except zipfile.BadZipFile:
        raise OSError(errno.EINVAL, "the zip archive is corrupt or truncated") from None
