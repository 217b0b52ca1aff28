"""A directory on disk or in object storage, in which every write is atomic."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from mtdist.errors import InputError
from mtdist.storage.atomic import delete_temp_files, is_temp_name, write_and_rename

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_CONCURRENT_REQUESTS = 32
RETRY_DELAYS_SECONDS = (0.1, 0.5)


class StorageError(InputError):
    """The storage is full or unreachable. No scan is the cause."""


def retry_on_storage_error(function: Callable[[], Result]) -> Result:
    """Call `function`, and call it again after a short delay if it raises `StorageError`."""
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return function()
        except StorageError:
            time.sleep(delay)
    return function()


class FileStore:
    """The files below a local directory or an fsspec URL.

    Names are relative, with `/` between their parts. Reading an absent file raises
    `FileNotFoundError`, and every other failure raises `StorageError`.

    Parameters
    ----------
    location : path-like
        A directory or a URL.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location).removeprefix("file://")
        if not location:
            raise InputError("expected a directory or a URL, got an empty string")
        self.is_local = "://" not in location
        if self.is_local:
            self.url = self.root = str(Path(location).expanduser().resolve())
            return
        import fsspec  # a local cohort starts faster without it

        self.url = location.rstrip("/")
        try:
            # Other processes write here, so a cached listing would be wrong.
            self._fs, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{location}: {error}") from None

    def read(self, name: str) -> bytes:
        """Return a file's content, retrying after a transient error."""

        def read_once() -> bytes:
            with self.translate_errors("read"):
                if not self.is_local:
                    return self._fs.cat_file(self._get_path(name))
                with open(self._get_path(name), "rb") as file:
                    return file.read()

        return retry_on_storage_error(read_once)

    def open(self, name: str) -> IO[bytes]:
        """Open a file for reading."""
        with self.translate_errors("read"):
            return (open if self.is_local else self._fs.open)(self._get_path(name), "rb")

    def write(self, name: str, data: bytes | Iterable[bytes], durable: bool = False) -> None:
        """Write a file atomically.

        Parameters
        ----------
        name : str
            The file.
        data : bytes or iterable of bytes
            The content, or its chunks.
        durable : bool, optional
            Flush the content to the disk before the name appears.
        """
        try:
            with self.translate_errors("written"):
                if self.is_local:
                    write_and_rename(Path(self._get_path(name)), data, durable)
                elif isinstance(data, bytes):
                    self._fs.pipe_file(self._get_path(name), data)
                else:
                    self._upload_chunks(name, data)
        except FileNotFoundError as error:  # such as a bucket that does not exist
            raise StorageError(f"{self.url} cannot be written: {error}") from error

    def write_if_changed(self, name: str, data: bytes) -> None:
        """Write a file durably, unless it has that content already."""
        with suppress(FileNotFoundError):
            if self.read(name) == data:
                return
        self.write(name, data, durable=True)

    def list_names(self, directory: str = "") -> list[str]:
        """Return the sorted names directly in a directory. An absent directory is empty."""
        path = self._get_path(directory)
        with suppress(FileNotFoundError), self.translate_errors("read"):
            if self.is_local:
                return sorted(os.listdir(path))
            names = (each.removeprefix(path).strip("/") for each in self._fs.ls(path, detail=False))
            return sorted(name for name in names if name)
        return []

    def list_stamps(self, directory: str) -> dict[str, str]:
        """Return `get_stamp` of each file at any depth below a directory, by relative name."""
        path = self._get_path(directory)
        with suppress(FileNotFoundError), self.translate_errors("read"):
            if self.is_local:
                return dict(_iterate_local_stamps(path, ""))
            return {
                key.removeprefix(f"{path}/"): _format_remote_stamp(info)
                for key, info in self._fs.find(path, detail=True).items()
            }
        return {}  # the bucket does not exist

    def get_stamp(self, name: str) -> str | None:
        """Return a string that changes when the file does, or None if the file is absent."""
        with suppress(FileNotFoundError), self.translate_errors("read"):
            if self.is_local:
                return _format_local_stamp(os.stat(self._get_path(name)))
            return _format_remote_stamp(self._fs.info(self._get_path(name)))
        return None

    def get_modified_time(self, name: str) -> float:
        """Return when a file was written, in seconds by the storage's clock."""
        with self.translate_errors("read"):
            if self.is_local:
                # Opening the file makes NFS query its server.
                with open(self._get_path(name), "rb") as file:
                    return os.fstat(file.fileno()).st_mtime
            return self._fs.modified(self._get_path(name)).timestamp()

    def delete(self, name: str) -> None:
        """Delete a file or a directory tree if it exists, and verify that nothing is left."""
        path = self._get_path(name)
        with self.translate_errors("written"):
            if self.is_local:
                with suppress(FileNotFoundError):
                    if os.path.isdir(path) and not os.path.islink(path):
                        shutil.rmtree(path)
                    else:
                        os.unlink(path)
                is_left = os.path.lexists(path)
            else:
                is_left = self._delete_prefix(path)
        if is_left:
            raise StorageError(f"{self.url}/{name} still exists after it was deleted")

    def delete_temp_files(self) -> None:
        """Delete the temporary files that killed processes left, at any depth."""
        if self.is_local:
            with self.translate_errors("written"):
                delete_temp_files(self.root)
        else:  # objects appear atomically, so only a worker's access test can leave one
            for name in filter(is_temp_name, self.list_names()):
                self.delete(name)

    def list_noncurrent_versions(self) -> Iterator[tuple[str, float]]:
        """Yield the name and write time of each deleted or replaced object that S3 still holds."""
        if self.is_local or "s3" not in self._fs.protocol:
            return
        bucket, _, prefix = f"{self.root}/".partition("/")
        markers: dict[str, str] = {}
        with self.translate_errors("checked for old object versions"):
            # The status is absent only if versioning was never enabled.
            if "Status" not in self._fs.call_s3("get_bucket_versioning", Bucket=bucket):
                return
            while True:
                page = self._fs.call_s3(
                    "list_object_versions", Bucket=bucket, Prefix=prefix, **markers
                )
                for version in page.get("Versions", ()):
                    if not version["IsLatest"]:
                        name = version["Key"].removeprefix(prefix)
                        yield name, version["LastModified"].timestamp()
                if not page["IsTruncated"]:
                    return
                markers = {key: page[f"Next{key}"] for key in ("KeyMarker", "VersionIdMarker")}

    def map_concurrently(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function` of each item, in order, overlapping the requests to remote storage."""
        if self.is_local:
            yield from map(function, items)
            return
        batch_size = 8 * MAX_CONCURRENT_REQUESTS
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            for start in range(0, len(items), batch_size):
                yield from pool.map(function, items[start : start + batch_size])

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Raise the storage's errors as `StorageError`. `action` follows "cannot be"."""
        try:
            yield
        except (FileNotFoundError, InputError):
            raise
        except Exception as error:
            # Each remote file system has its own exception classes.
            if self.is_local and not isinstance(error, OSError):
                raise
            cause = getattr(error, "strerror", None) or error
            raise StorageError(f"{self.url} cannot be {action}: {cause}") from error

    def _get_path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _delete_prefix(self, path: str) -> bool:
        """Delete the objects at or below `path`, and return whether any is left."""
        with suppress(FileNotFoundError):  # the bucket does not exist
            # fsspec's `rm` expands glob characters, and s3fs's drops the errors of single keys.
            list(self.map_concurrently(self._delete_key, self._fs.find(path)))
            # Some servers still list a directory once it is empty. It holds no data.
            return any(
                info["type"] != "directory" and not key.endswith("/")
                for key, info in self._fs.find(path, detail=True).items()
            )
        return False

    def _delete_key(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(key)

    def _upload_chunks(self, name: str, chunks: Iterable[bytes]) -> None:
        # Closing a remote file commits it, even after an error, so the chunks are gathered first.
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(chunks)
            file.flush()
            self._fs.put_file(file.name, self._get_path(name))


def _iterate_local_stamps(directory: str, prefix: str) -> Iterator[tuple[str, str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _iterate_local_stamps(entry.path, f"{prefix}{entry.name}/")
            else:
                with suppress(FileNotFoundError):
                    yield prefix + entry.name, _format_local_stamp(entry.stat())


def _format_local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _format_remote_stamp(info: dict) -> str:
    version = info.get("ETag") or info.get("etag") or info.get("mtime") or info.get("updated")
    return f"{info['size']} {version or ''}"
