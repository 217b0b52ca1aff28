"""A volume as a sharded OME-Zarr store (OME-NGFF 0.5), checked whenever it is read."""

import errno
import os
import warnings
import zlib
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from mtdist._numeric.threads import map_threads, split_range
from mtdist.errors import InputError
from mtdist.imaging.volume import Geometry, Volume
from mtdist.storage.file_store import FileStore, StorageError, retry_on_storage_error

FORMAT_VERSION = 1
# No scan holds it, so a chunk that reads as this was lost.
FILL_VALUE = -32768
CHUNK = (64, 64, 64)
MAX_SHARDS = 4
MAX_CACHED_CHUNKS = 256  # 128 MiB


class DamagedVolume(InputError):
    """A stored volume is missing, in whole or part, or fails its checksums."""


def write_volume(store: Any, volume: Volume) -> None:
    """Write a volume as an OME-Zarr store, replacing an earlier one.

    The group's metadata is written last, so a partly written store cannot be opened.

    Parameters
    ----------
    store : path-like or zarr.abc.store.Store
        A path, an fsspec URL or a Zarr store. It must be empty or hold a volume.
    volume : Volume
        The volume.

    Raises
    ------
    InputError
        If `store` is a directory that holds anything other than a volume.
    """
    if isinstance(store, str | os.PathLike):
        names = {name for name in FileStore(store).list_names() if not name.startswith(".")}
        if names - {"hu", "zarr.json"}:
            raise InputError(f"`store` must be empty or hold a volume, but {store} has other files")
    geometry = volume.geometry
    chunk = np.minimum(CHUNK, geometry.shape)
    counts = -(-np.array(geometry.shape) // chunk)
    counts[0] = -(-counts[0] // MAX_SHARDS)
    root = zarr.open_group(_to_zarr_store(store), mode="w", zarr_format=3)
    array = root.create_array(
        "hu",
        shape=geometry.shape,
        dtype="int16",
        chunks=tuple(chunk.tolist()),
        shards=tuple((chunk * counts).tolist()),
        compressors=[BloscCodec(cname="lz4", clevel=5, shuffle="bitshuffle"), Crc32cCodec()],
        fill_value=FILL_VALUE,
        dimension_names=("z", "y", "x"),
        # Otherwise Zarr compares every voxel with the fill value.
        config={"write_empty_chunks": True},
    )

    def write_shard(span: tuple[int, int]) -> None:
        shard = volume.hu[slice(*span), :, :]
        if shard.min() == FILL_VALUE:
            raise ValueError(f"a volume cannot hold {FILL_VALUE}, which marks lost chunks")
        array[slice(*span)] = shard

    map_threads(write_shard, split_range(geometry.shape[0], int(chunk[0] * counts[0])))
    root.update_attributes(_make_attributes(geometry))
    # Xarray warns if this is absent, and Zarr warns that it is an extension.
    warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
    zarr.consolidate_metadata(root.store_path)


def open_volume(store: Any) -> Volume:
    """Open a stored volume without reading its voxels.

    Parameters
    ----------
    store : path-like or zarr.abc.store.Store
        A path, an fsspec URL or a Zarr store.

    Returns
    -------
    Volume
        Indexing its `hu` reads the chunks that are needed, and `hu[:]` reads them all.

    Raises
    ------
    DamagedVolume
        If the metadata is missing or fails its checksum.
    """
    return retry_on_storage_error(lambda: _open_volume_once(store))


def _open_volume_once(store: Any) -> Volume:
    try:
        root = zarr.open_group(_to_zarr_store(store), mode="r", zarr_format=3)
        attributes: Any = root.attrs.asdict()
        if (version := attributes["mtdist"]["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{store} has format {version}, which needs a newer mtdist")
        array: Any = root["hu"]
        dataset = attributes["ome"]["multiscales"][0]["datasets"][0]
        scale, shift = dataset["coordinateTransformations"]
        geometry = Geometry(array.shape, scale["scale"], shift["translation"])
        if attributes["mtdist"]["geometry_crc32"] != _compute_checksum(geometry):
            raise ValueError("its geometry fails its checksum")
        return Volume(StoredArray(array, str(store)), geometry)
    except InputError:
        raise
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise DamagedVolume(f"{store}: the volume's metadata is missing or damaged") from error
    except Exception as error:  # each remote file system has its own exception classes
        raise StorageError(f"{store} cannot be read: {error}") from error


class StoredArray:
    """A read-only array that reads the chunks an index needs, and caches the latest."""

    dtype = np.dtype(np.int16)

    def __init__(self, array: zarr.Array, name: str) -> None:
        self.shape = array.shape
        self._array, self._name = array, name
        self._get_chunk = lru_cache(MAX_CACHED_CHUNKS)(self._read_chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredArray, (self._array, self._name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        keys = key if isinstance(key, tuple) else () if key is Ellipsis else (key,)
        keys += (slice(None),) * (3 - len(keys))
        selections = [range(side)[part] for side, part in zip(self.shape, keys, strict=True)]
        ranges = [range(part, part + 1) if isinstance(part, int) else part for part in selections]
        if all(ranges):
            low = [min(part[0], part[-1]) for part in ranges]
            high = [max(part[0], part[-1]) + 1 for part in ranges]
            box = self._read_box(low, high)[tuple(slice(None, None, part.step) for part in ranges)]
        else:
            box = np.empty([len(part) for part in ranges], np.int16)
        return box[tuple(0 if isinstance(part, int) else slice(None) for part in selections)]

    def _read_box(self, low: list[int], high: list[int]) -> np.ndarray:
        size = self._array.chunks
        chunk_ranges = [
            range(a // n, (b - 1) // n + 1) for a, b, n in zip(low, high, size, strict=True)
        ]
        if np.prod([len(indices) for indices in chunk_ranges]) > MAX_CACHED_CHUNKS // 2:
            return self._read_slices(tuple(map(slice, low, high)))
        box = np.empty(np.subtract(high, low), np.int16)
        for index in product(*chunk_ranges):
            corner = np.multiply(index, size)
            start, stop = np.maximum(low, corner), np.minimum(high, corner + size)
            part = self._get_chunk(index)[tuple(map(slice, start - corner, stop - corner))]
            box[tuple(map(slice, start - low, stop - low))] = part
        return box

    def _read_chunk(self, index: tuple[int, ...]) -> np.ndarray:
        size = self._array.chunks
        return self._read_slices(
            tuple(slice(i * n, i * n + n) for i, n in zip(index, size, strict=True))
        )

    def _read_slices(self, box: tuple[slice, ...]) -> np.ndarray:
        return retry_on_storage_error(lambda: self._read_slices_once(box))

    def _read_slices_once(self, box: tuple[slice, ...]) -> np.ndarray:
        try:
            values = np.asarray(self._array[box])
        except (ValueError, RuntimeError, IndexError) as error:
            raise DamagedVolume(f"{self._name}: a chunk is damaged") from error
        except MemoryError:
            raise
        except Exception as error:  # each remote file system has its own exception classes
            # Seeking to the index of a truncated shard gives EINVAL.
            if getattr(error, "errno", None) == errno.EINVAL:
                raise DamagedVolume(f"{self._name}: a chunk is damaged") from error
            raise StorageError(f"{self._name} cannot be read: {error}") from error
        if values.min() == FILL_VALUE:
            raise DamagedVolume(f"{self._name}: a chunk is missing")
        return values


def _to_zarr_store(store: Any) -> Any:
    return os.fspath(store) if isinstance(store, os.PathLike) else store


def _compute_checksum(geometry: Geometry) -> int:
    numbers = [geometry.shape, geometry.spacing_zyx_mm, geometry.origin_zyx_mm]
    return zlib.crc32(np.array(numbers, "<f8").tobytes())


def _make_attributes(geometry: Geometry) -> dict[str, Any]:
    transformations = [
        {"type": "scale", "scale": list(geometry.spacing_zyx_mm)},
        {"type": "translation", "translation": list(geometry.origin_zyx_mm)},
    ]
    image = {
        "name": "CT",
        "axes": [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"],
        "datasets": [{"path": "hu", "coordinateTransformations": transformations}],
    }
    return {
        "ome": {"version": "0.5", "multiscales": [image]},
        "mtdist": {"format_version": FORMAT_VERSION, "geometry_crc32": _compute_checksum(geometry)},
    }
