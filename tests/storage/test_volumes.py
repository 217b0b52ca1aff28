import json
import pickle
import warnings

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

from mtdist.errors import InputError
from mtdist.imaging import NOT_SCANNED, Geometry, Volume
from mtdist.storage.volumes import DamagedVolume, open_volume, write_volume

SHAPE = (270, 70, 20)
HU = np.random.default_rng(0).integers(-1024, 3000, SHAPE, np.int16)
HU[64:128] = NOT_SCANNED
HU[192:256] = 0
VOLUME = Volume(HU, Geometry(SHAPE, (0.8, 0.7, 0.6), (-500.29, -220.0, -172.3)))


@pytest.fixture
def store(tmp_path):
    write_volume(tmp_path / "scan.ome.zarr", VOLUME)
    return tmp_path / "scan.ome.zarr"


@pytest.fixture(scope="module")
def stored():
    write_volume("memory://volumes/scan.ome.zarr", VOLUME)
    return open_volume("memory://volumes/scan.ome.zarr")


@given(key=st.tuples(*(st.slices(side) | st.integers(-side, side - 1) for side in SHAPE)))
def test_stored_array_indexing_matches_numpy(stored, key):
    assert np.array_equal(stored.hu[key], HU[key])


def test_open_volume_round_trips_through_few_files(store):
    volume = pickle.loads(pickle.dumps(open_volume(store)))
    assert volume.geometry == VOLUME.geometry
    assert np.array_equal(volume.hu, HU)
    assert sum(path.is_file() for path in store.rglob("*")) <= 6


def test_write_volume_writes_ome_ngff_that_xarray_opens(store):
    with warnings.catch_warnings(action="error"):
        hu = xarray.open_zarr(store)["hu"]
    assert (hu.dtype, hu.dims) == (np.int16, ("z", "y", "x"))
    assert np.array_equal(hu, HU)
    ome = json.loads((store / "zarr.json").read_text())["attributes"]["ome"]
    (image,) = ome["multiscales"]
    assert ome["version"] == "0.5"
    assert [axis["name"] for axis in image["axes"]] == list(hu.dims)
    assert image["datasets"][0]["coordinateTransformations"] == [
        {"type": "scale", "scale": [0.8, 0.7, 0.6]},
        {"type": "translation", "translation": [-500.29, -220.0, -172.3]},
    ]


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        None,
        lambda data: b"",
        lambda data: data[:9],
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: flip_bit(data, 5000),
        lambda data: flip_bit(data, len(data) - 30),
    ],
)
@pytest.mark.parametrize("box", [np.s_[:], np.s_[:128], np.s_[3:5, 3:5]])
def test_corrupt_chunk_raises_and_other_chunks_are_read(store, damage, box):
    shard = store / "hu/c/0/0/0"
    if damage:
        shard.write_bytes(damage(shard.read_bytes()))
    else:
        shard.unlink()
    volume = open_volume(store)
    assert np.array_equal(volume.hu[130:140], HU[130:140])
    with pytest.raises(DamagedVolume, match=r"scan\.ome\.zarr: a chunk is"):
        volume.hu[box]


def test_corrupt_metadata_raises(store):
    text = (store / "zarr.json").read_text()
    for damaged in (text.replace("-172.3", "-173.3"), text[:100], "{}"):
        (store / "zarr.json").write_text(damaged)
        with pytest.raises(DamagedVolume):
            open_volume(store)
    with pytest.raises(DamagedVolume):
        open_volume(store / "absent")


def test_newer_format_is_refused(store):
    text = (store / "zarr.json").read_text()
    (store / "zarr.json").write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="needs a newer mtdist"):
        open_volume(store)


def test_interrupted_write_leaves_no_readable_volume(store):
    with pytest.raises(ValueError, match="cannot hold -32768"):
        write_volume(store, Volume(np.full(SHAPE, -32768, np.int16), VOLUME.geometry))
    with pytest.raises(DamagedVolume):
        open_volume(store)


def test_write_volume_keeps_foreign_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="has other files"):
        write_volume(tmp_path, VOLUME)
    assert (tmp_path / "notes.txt").read_text() == "mine"
