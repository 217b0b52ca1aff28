"""Series that can be read, but that must not be reported as negative."""

import os

import numpy as np
import pytest

from mtdist.errors import InputError
from mtdist.imaging import find_scans
from mtdist.schema import ReasonCode
from tests.imaging.helpers import get_codes, make_slice, read_single_scan, save_slice, write_series

THICK, MISSING = [ReasonCode.THICK_SLICES], [ReasonCode.MISSING_SLICES]


@pytest.mark.parametrize(
    ("steps", "thickness", "number_step", "expected"),
    [
        ([0.8] * 5, 1.25, 1, []),
        ([3] * 5, 3, 1, []),
        ([2] * 5, None, 1, []),
        ([1] * 5, 1, 10, []),
        ([2.4] * 5, 10, 1, THICK),
        ([1] * 6 + [5] * 3, None, 1, THICK),
        ([2.4] * 5, 1.25, 1, MISSING),
        ([1.6] * 5, 1.25, 2, MISSING),
    ],
)
def test_read_scan_checks_slice_profile(tmp_path, steps, thickness, number_step, expected):
    numbers = [1 + number_step * index for index in range(len(steps) + 1)]
    write_series(tmp_path, np.cumsum([0, *steps]), numbers=numbers, SliceThickness=thickness)
    assert get_codes(read_single_scan(tmp_path)) == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"RescaleType": "Hounsfield Unit"}, []),
        ({"RescaleType": "US"}, []),
        ({"RescaleType": "HU_MOD"}, [ReasonCode.INVALID_INTENSITIES]),
        ({"RescaleType": "MGML"}, [ReasonCode.INVALID_INTENSITIES]),
        ({"SeriesDescription": "Colon MinIP"}, [ReasonCode.PROJECTION]),
        ({"SeriesDescription": "semiprone", "ImageType": ["DERIVED", "SECONDARY", "MPR"]}, []),
        ({"PixelSpacing": [0.08, 0.08]}, [ReasonCode.UNKNOWN_GEOMETRY]),
    ],
)
def test_read_scan_checks_attributes(tmp_path, tags, expected):
    write_series(tmp_path, range(2), **tags)
    assert get_codes(read_single_scan(tmp_path)) == expected


def test_read_scan_reports_two_frames_of_reference(tmp_path):
    write_series(tmp_path, range(4), FrameOfReferenceUID="1.2.3")
    write_series(tmp_path, range(4, 8), numbers=range(5, 9), FrameOfReferenceUID="1.2.4")
    assert get_codes(read_single_scan(tmp_path)) == [ReasonCode.MIXED_ACQUISITIONS]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "MIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "VOLUME", "MINIMUM"]},
        {"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "AX MinIP 10mm"},
    ],
)
def test_find_scans_skips_projection(tmp_path, tags):
    write_series(tmp_path, [0], **tags)
    scans, (skipped,) = find_scans([tmp_path])
    assert (scans, skipped.reason) == ([], "a projection, such as MIP or MinIP")


def test_find_scans_skips_private_class_only_without_pixels(tmp_path):
    write_series(tmp_path, SOPClassUID="1.3.46.670589.5.0.9")
    dataset = make_slice([0, 0, 0], 9, SOPClassUID="1.3.12.2.1107.5.9.1")
    del dataset[0x00280000:]
    save_slice(dataset, tmp_path / "raw1.dcm")
    (skipped,) = find_scans([tmp_path]).skipped
    assert skipped[1:] == ("not a CT image: a private SOP class without pixel data", False)
    scan = read_single_scan(tmp_path)
    assert (scan.problems, len(scan.volume.hu)) == ([], 8)


def test_read_scan_reports_series_uid_per_slice_once(tmp_path):
    for z in range(12):
        save_slice(make_slice([0, 0, z], z, SeriesInstanceUID=f"1.2.{z}"), tmp_path / str(z))
    with pytest.raises(InputError, match="its 12 slices each have their own SeriesInstanceUID"):
        read_single_scan(tmp_path)


def test_read_scan_reads_decimal_commas(tmp_path):
    paths = write_series(tmp_path, SliceThickness="1.25")
    expected = read_single_scan(tmp_path)
    for path in paths:
        data = path.read_bytes().replace(b".000000", b",000000").replace(b"1.25", b"1,25")
        path.write_bytes(data.replace(b"0.7\\0.9", b"0,7\\0,9"))
    scan = read_single_scan(tmp_path)
    assert (scan.digest, scan.problems) == (expected.digest, [])
    assert scan.metadata.slice_thickness_mm == 1.25
    paths[0].write_bytes(paths[0].read_bytes().replace(b"0,7\\0,9", b"0.7,0.9"))
    assert "slice 1 cannot be used: its PixelSpacing" in read_single_scan(tmp_path).problems[0]


def test_read_scan_names_no_file_or_directory(tmp_path):
    paths = write_series(tmp_path / "Doe_a")
    paths = [path.rename(path.with_name(f"Doe_{path.name}")) for path in paths]
    os.truncate(paths[-1], paths[-1].stat().st_size - 9)
    assert read_single_scan(tmp_path).problems == [
        "slice 8 cannot be used: its pixel data is corrupt or truncated"
    ]
    write_series(tmp_path / "Doe_b", RescaleIntercept=0)
    with pytest.raises(InputError, match=r"different slices at \(-3.0, 2.0, .*\) mm") as error:
        read_single_scan(tmp_path)
    assert "Doe" not in str(error.value)
    assert error.value.code == ReasonCode.SOURCE_CONFLICT
