"""One scan's directory in a cohort.

A task only adds files, under unique names. They take effect when the holder of the lease writes
the record that names them, so a task may die, repeat or outlive its run without harm.
"""

import hashlib
import io
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.imaging.volume import Geometry, Volume
from mtdist.storage.cohort.records import ScanRecord, compute_key
from mtdist.storage.cohort.stored_names import NewerFormatError
from mtdist.storage.file_store import FileStore, StorageError

SCANS = "scans"
RECORD = "record.json"
_SUFFIXES_BY_ROLE = {
    "volume": ".ome.zarr",
    "lumen": ".npz",
    "candidates": ".parquet",
    "centerline": ".parquet",
    "scores": ".parquet",
    "findings": ".csv",
    "pictures": ".bin",
}
_SCAN_DIGEST = re.compile("[0-9a-f]{20}")
_RESULT_NAME = re.compile(
    r"volume-[0-9a-f]{12}\.ome\.zarr|[a-z]+-[0-9a-f]{8}-[0-9a-f]{16}\.[a-z]+",
)


class CorruptResultError(InputError):
    """A stored record or result is missing or fails its checksum. The argument is its URL."""

    def __str__(self) -> str:
        return f"{self.args[0]} is missing or corrupt: `mtdist run --verify` makes it again"


def list_scan_digests(store: FileStore) -> list[str]:
    """Return the names of the scan directories. Other names in `scans/` are the user's."""
    return [name for name in store.list_names(SCANS) if _SCAN_DIGEST.fullmatch(name)]


class ScanDirectory:
    """The record and result files of one scan.

    Parameters
    ----------
    store : FileStore
        The cohort.
    scan_digest : str
        The directory's name.
    """

    def __init__(self, store: FileStore, scan_digest: str) -> None:
        self.store, self.path = store, f"{SCANS}/{scan_digest}"

    def read_record(self) -> ScanRecord | None:
        """Return the record, or None if it is missing or corrupt."""
        try:
            return ScanRecord.from_bytes(self.store.read(f"{self.path}/{RECORD}"))
        except NewerFormatError as error:
            raise NewerFormatError(f"{self.get_url(RECORD)}: {error}") from None
        except StorageError:
            raise
        except (FileNotFoundError, ValueError):
            return None

    def write_record(self, record: ScanRecord) -> None:
        """Write `record` as it is."""
        self.store.write(f"{self.path}/{RECORD}", record.to_bytes(), durable=True)

    def commit_record(self, record: ScanRecord) -> None:
        """Write `record`, and then delete the result files that it does not name."""
        record.files_stamp, orphan_names = self.inspect_files(record)
        self.write_record(record)
        self.delete_orphans(orphan_names)

    def inspect_files(self, record: ScanRecord) -> tuple[str, set[str]]:
        """Return the stamp of the files that `record` names, and the names of orphan results."""
        recorded_names = set(record.files.values())
        stamps, present_names = [], set()
        for path, stamp in self.store.list_stamps(self.path).items():
            name = path.partition("/")[0]
            present_names.add(name)
            if name in recorded_names:
                stamps.append((path, stamp))
        orphan_names = set(filter(_RESULT_NAME.fullmatch, present_names - recorded_names))
        if record.is_volume_corrupt or record.files.get("volume") not in present_names:
            # After a partial restore, a volume that the record does not name may be the only copy.
            orphan_names = {name for name in orphan_names if not name.startswith("volume-")}
        return compute_key(sorted(stamps)), orphan_names

    def list_results(self) -> list[str]:
        """Return the names of all result files, whether or not a record names them."""
        return list(filter(_RESULT_NAME.fullmatch, self.store.list_names(self.path)))

    def delete_orphans(self, names: Iterable[str]) -> None:
        """Delete result files that no record names."""
        for name in names:
            # A task that outlived its run may still be writing it. The next run tries again.
            with suppress(StorageError):
                self.store.delete(f"{self.path}/{name}")

    def delete_all(self) -> None:
        """Delete the results and then the record, and the directory unless it has other files."""
        for name in [*self.list_results(), RECORD]:
            self.store.delete(f"{self.path}/{name}")
        # macOS keeps a file's metadata beside it on some file systems.
        names = self.store.list_names(self.path)
        if all(name.startswith("._") or name == ".DS_Store" for name in names):
            self.store.delete(self.path)

    def get_url(self, name: str) -> str:
        """Return the path or URL of a file."""
        return f"{self.store.url}/{self.path}/{name}"

    def write_bytes(self, role: str, data: bytes) -> str:
        """Store a result, and return its file name, which ends in its checksum."""
        name = f"{role}-{uuid.uuid4().hex[:8]}-{compute_checksum(data)}{_SUFFIXES_BY_ROLE[role]}"
        self.store.write(f"{self.path}/{name}", data)
        return name

    def read_bytes(self, name: str) -> bytes:
        """Return a result's content, or raise `CorruptResultError`."""
        return read_checked(self.store, f"{self.path}/{name}")

    def write_table(self, role: str, table: pd.DataFrame) -> str:
        """Store a table as Parquet, and return its file name."""
        return self.write_bytes(role, table.to_parquet(index=False))

    def read_table(self, name: str) -> pd.DataFrame:
        """Read a table that `write_table` stored."""
        from pyarrow.parquet import ParquetFile  # `mtdist status` starts faster without it

        return ParquetFile(io.BytesIO(self.read_bytes(name))).read().to_pandas()

    def write_lumen(self, lumen: Volume) -> str:
        """Store a mask as packed bits, and return its file name."""
        data = io.BytesIO()
        np.savez_compressed(data, bits=np.packbits(lumen.hu != 0), grid=astuple(lumen.geometry))
        return self.write_bytes("lumen", data.getvalue())

    def read_lumen(self, name: str) -> Volume:
        """Read a mask that `write_lumen` stored."""
        arrays = np.load(io.BytesIO(self.read_bytes(name)))
        geometry = Geometry(*arrays["grid"])
        mask = np.unpackbits(arrays["bits"], count=int(np.prod(geometry.shape)))
        return Volume(mask.reshape(geometry.shape).astype(np.int16), geometry)

    def write_volume(self, volume: Volume) -> str:
        """Store a volume as OME-Zarr, and return the store's name."""
        from mtdist.storage.volumes import write_volume  # `mtdist status` does not need Zarr

        name = f"volume-{uuid.uuid4().hex[:12]}{_SUFFIXES_BY_ROLE['volume']}"
        try:
            with self.store.translate_errors("written"):
                write_volume(self.get_url(name), volume)
        except BaseException:
            self.delete_orphans([name])
            raise
        return name

    def open_volume(self, name: str) -> Volume:
        """Open a stored volume without reading its voxels."""
        from mtdist.storage.volumes import open_volume  # `mtdist status` does not need Zarr

        return open_volume(self.get_url(name))


def compute_checksum(data: bytes) -> str:
    """Return the checksum that ends the name of a result file."""
    return hashlib.sha256(data).hexdigest()[:16]


def read_checked(store: FileStore, name: str) -> bytes:
    """Read a file whose name ends in its checksum, or raise `CorruptResultError`."""
    with suppress(FileNotFoundError):
        data = store.read(name)
        if f"-{compute_checksum(data)}." in name:
            return data
    raise CorruptResultError(f"{store.url}/{name}")
