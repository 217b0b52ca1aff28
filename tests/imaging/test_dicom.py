import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate
from scipy.spatial.transform import Rotation

from mtdist.errors import InputError
from mtdist.imaging import NOT_SCANNED, find_scans, read_scan
from mtdist.schema import ReasonCode
from tests.imaging.helpers import (
    SERIES_UID,
    compute_expected_hu,
    compute_hu_errors,
    make_slice,
    read_single_scan,
    save_slice,
    write_series,
)


@pytest.mark.parametrize(
    "orientation",
    [(1, 0, 0, 0, 1, 0), (-1, 0, 0, 0, -1, 0), (-1, 0, 0, 0, 1, 0), (0, 1, 0, -1, 0, 0)]
    + [(1, 0, 0, 0, 0, -1), (0, 1, 0, 0, 0, -1)],
)
@pytest.mark.parametrize("step", [1.25, -1.25])
def test_read_scan_reorders_any_patient_orientation(tmp_path, orientation, step):
    write_series(tmp_path, step * np.arange(6), orientation)
    scan = read_single_scan(tmp_path)
    assert scan.problems == scan.notes == []
    assert scan.volume.hu.size == 6 * 12 * 16
    assert compute_hu_errors(scan.volume).max() <= 0.501


@given(
    rotation=st.tuples(*[st.floats(-3, 3)] * 3), shear=st.floats(-0.4, 0.4), uneven=st.booleans()
)
def test_read_scan_resamples_oblique_tilted_and_uneven_slices(
    tmp_path_factory, rotation, shear, uneven
):
    directory = tmp_path_factory.mktemp("oblique")
    across, down, normal = Rotation.from_rotvec(rotation).as_matrix()
    depths = np.cumsum([1, 1, 1, 1.4, 1.4, 1.4] if uneven else [1] * 6)
    write_series(directory, depths, (*across, *down), direction=normal + shear * down)
    scan = read_single_scan(directory)
    assert scan.problems == []
    index = np.argwhere(np.ones(scan.volume.hu.shape))
    positions = scan.volume.geometry.to_mm(index)
    x, y, depth = ((positions - [-3, 2, 1]) @ np.transpose([across, down, normal])).T
    y -= shear * depth
    inside = (x > 0) & (x < 13.5) & (y > 0.6) & (y < 7.1) & (depth > 1) & (depth < depths[-1])
    # Slices within 0.1 mm of a grid are not resampled, and the field climbs 31 HU a mm.
    tolerance_hu = 1.01 if scan.notes else 6
    assert (
        np.abs(scan.volume.hu.ravel() - compute_expected_hu(positions))[inside].max()
        <= tolerance_hu
    )
    assert (scan.volume.hu.ravel()[(depth < 0) | (x < -1) | (y > 9)] == NOT_SCANNED).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_read_scan_resamples_gantry_tilt(tmp_path, sign):
    write_series(tmp_path, range(8), (sign, 0, 0, 0, 0.96 * sign, 0.28), direction=[0, 0, 1])
    scan = read_single_scan(tmp_path)
    assert "resampled" in scan.notes[0]
    assert scan.volume.hu.shape[2] == 16
    assert np.median(compute_hu_errors(scan.volume)) <= 0.5


@pytest.mark.parametrize(
    ("dtype", "bits", "intercept", "padding"),
    [("u2", 12, -1024, 0), ("u2", 12, -1000, 0), ("i2", 16, 0, -2048), ("i2", 16, -1024, -2000)],
    ids=["Siemens", "Philips", "Toshiba", "GE"],
)
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_read_scan_handles_vendor_conventions(tmp_path, dtype, bits, intercept, padding, syntax):
    """Prone and feet first, in overlapping slices, with an icon and a private position."""
    hu = np.random.default_rng(0).integers(-1000, 1500, (6, 12, 16))
    hu[:, 0, 0] = padding + intercept
    for z, plane in enumerate(hu):
        data = make_slice([5, 7, -0.8 * z], z + 1, (1, 0, 0, 0, -1, 0), 1, intercept)
        data.update({"PatientPosition": "FFP", "SliceThickness": 1.25, "AcquisitionNumber": z // 2})
        data.set_pixel_data((plane - intercept).astype(dtype), "MONOCHROME2", bits)
        nested_image = make_slice([9, 9, 9], 99)
        data.IconImageSequence = [nested_image]
        data.private_block(0x00E1, "MAKER", create=True).add_new(1, "SQ", [nested_image])
        data["IconImageSequence"].is_undefined_length = True
        data.file_meta.TransferSyntaxUID = syntax
        save_slice(data, tmp_path / f"1-{z:03d}.dcm")
    (tmp_path / "LICENSE").write_text("words")
    scan = read_single_scan(tmp_path)
    assert (scan.problems, scan.notes, scan.position) == ([], [], "prone")
    assert np.array_equal(scan.volume.hu, hu[::-1, ::-1])
    assert scan.volume.geometry.to_mm([5, 11, 0]) == pytest.approx([5, 7, 0])


def test_read_scan_accepts_positions_rounded_to_one_decimal(tmp_path):
    for number in range(40):
        data = make_slice([0, 0, number * 0.625], number)
        data.ImagePositionPatient[2] = round(number * 0.625, 1)
        save_slice(data, tmp_path / str(number))
    scan = read_single_scan(tmp_path)
    assert scan.problems == scan.notes == []
    assert scan.volume.geometry.spacing_zyx_mm[0] == pytest.approx(0.625, abs=1e-3)


def test_read_scan_rescales_each_slice(tmp_path):
    for z, (slope, intercept) in enumerate([(1, 0), (1, -1024), (0.5, -8192), (-1, 7.5), (1, 9)]):
        save_slice(make_slice([0, 0, z], z, slope=slope, intercept=intercept), tmp_path / str(z))
    assert compute_hu_errors(read_single_scan(tmp_path).volume).max() <= 1.001


def test_read_scan_clips_values_above_not_scanned(tmp_path):
    data = make_slice([0, 0, 0], 1)
    data.set_pixel_data(np.array([[-32768, 0, 32767]], np.int16), "MONOCHROME2", 16)
    assert read_single_scan(save_slice(data, tmp_path / "a")).volume.hu.tolist() == [
        [[-32766, -1024, 31743]]
    ]
    data.set_pixel_data(np.array([[0, 33000, 65535]], np.uint16), "MONOCHROME2", 16)
    assert read_single_scan(save_slice(data, tmp_path / "a")).volume.hu.tolist() == [
        [[-1024, 31976, 32767]]
    ]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([1, 2, 3, 5, 6], ["slice 4 is missing between z = 4.0 and 6.0 mm"]),
        ([1, 3, 4, 5], ["slice 2 is missing"]),
        ([1, 2, 3, 5], ["slice 4 is missing"]),
        ([1, 2, 4, 6, 7], ["slice 3 is missing", "slice 5 is missing"]),
        ([1, 2, 12, 22, 23], ["slices 3-11 are missing", "slices 13-21 are missing"]),
    ],
)
def test_read_scan_reports_missing_slices_without_stretching(tmp_path, numbers, expected):
    write_series(tmp_path, numbers, numbers=numbers)
    scan = read_single_scan(tmp_path)
    assert [
        problem[: len(text)] for problem, text in zip(scan.problems, expected, strict=True)
    ] == expected
    assert scan.slice_numbers == [n if n in numbers else None for n in range(1, numbers[-1] + 1)]
    empty = (scan.volume.hu == NOT_SCANNED).all(axis=(1, 2))
    assert empty.tolist() == [number is None for number in scan.slice_numbers]
    assert compute_hu_errors(scan.volume).max() <= 0.501


@pytest.mark.parametrize(
    ("steps", "problem_count"),
    [
        ([1, 1, 1.4, 1], 0),
        ([1, 1, 1.6, 1], 1),
        ([1, 1, 2.5, 2.5], 0),
        ([3, 3], 0),
        ([5, 5], 1),
        ([6, 6], 1),
    ],
)
def test_read_scan_reports_irregular_steps(tmp_path, steps, problem_count):
    write_series(tmp_path, np.cumsum([0, *steps]), SliceThickness=2.5)
    assert len(read_single_scan(tmp_path).problems) == problem_count


def test_read_scan_does_not_interpolate_gap(tmp_path):
    write_series(tmp_path, [0, 1, 2, 9.4, 10.4, 11.4])
    scan = read_single_scan(tmp_path)
    assert len(scan.problems) == 1
    assert np.flatnonzero(scan.volume.hu[:, 0, 0] == NOT_SCANNED).tolist() == [3, 4, 5, 6, 7, 8]


def test_read_scan_ignores_corrupt_copy(tmp_path):
    paths = write_series(tmp_path / "a")
    expected = read_single_scan(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    paths[0].write_bytes(paths[0].read_bytes()[:-50])
    combined = read_single_scan(tmp_path / "a", tmp_path / "b", tmp_path / "a")
    assert (combined.digest, combined.problems) == (expected.digest, [])


@pytest.mark.parametrize("tags", [{"RescaleIntercept": -1000}, {"PatientID": "P8"}])
def test_read_scan_rejects_different_content_under_one_id(tmp_path, tags):
    write_series(tmp_path / "a")
    write_series(tmp_path / "b", **tags)
    with pytest.raises(InputError, match="different content has one id"):
        read_single_scan(tmp_path / "a", tmp_path / "b")


def test_read_scan_joins_adjacent_acquisitions(tmp_path):
    write_series(tmp_path / "a", range(4), AcquisitionNumber=1)
    write_series(tmp_path / "b", range(4, 9), numbers=range(5, 10), AcquisitionNumber=2)
    scan = read_single_scan(tmp_path)
    assert (scan.problems, scan.slice_numbers) == ([], list(range(1, 10)))


@pytest.mark.parametrize(
    ("second_series", "expected"),
    [
        ({"depths": range(6), "AcquisitionNumber": 2, "RescaleIntercept": 0}, "6 of its slices"),
        ({"depths": np.arange(6) + 0.5, "PatientPosition": "HFP"}, "overlapping acquisitions"),
        ({"depths": range(3), "orientation": (1, 0, 0, 0, 0, -1)}, "differ in orientation"),
        ({"depths": [8], "PixelSpacing": [2, 2]}, "differ in orientation, size or spacing"),
    ],
)
def test_read_scan_selects_main_stack_of_mixed_series(tmp_path, second_series, expected):
    write_series(tmp_path / "a")
    write_series(tmp_path / "b", **second_series)
    scan = read_single_scan(tmp_path)
    assert scan.digest == read_single_scan(tmp_path / "a").digest
    assert expected in scan.problems[0]


def test_read_scan_joins_monotonic_numbers_across_acquisitions(tmp_path):
    for z in range(8):
        save_slice(make_slice([0, 0, z], 8 - z, AcquisitionNumber=z % 2), tmp_path / str(z))
    scan = read_single_scan(tmp_path)
    assert (scan.problems, scan.slice_numbers) == ([], list(range(8, 0, -1)))


def test_read_scan_reports_repeated_position(tmp_path):
    write_series(tmp_path)
    expected = read_single_scan(tmp_path)
    write_series(tmp_path, [3], numbers=[11])
    assert read_single_scan(tmp_path).problems == []
    write_series(tmp_path, [3], numbers=[11], RescaleIntercept=-1000)
    scan = read_single_scan(tmp_path)
    assert (scan.digest, scan.slice_numbers) == (expected.digest, expected.slice_numbers)
    assert "1 of its slices were not searched" in scan.problems[0]


def test_read_scan_reports_interleaved_acquisitions(tmp_path):
    write_series(tmp_path, range(12))
    write_series(tmp_path, np.arange(12) + 0.5, numbers=range(13, 25), RescaleIntercept=-800)
    assert read_single_scan(tmp_path).problems == [
        "22 of its slices alternate between two different scans"
    ]


def test_read_scan_skips_one_reference_image(tmp_path):
    write_series(tmp_path / "a")
    write_series(tmp_path / "b", [0], (1, 0, 0, 0, 0, -1))
    assert read_single_scan(tmp_path).problems == []


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("index", [0, 3, -1])
def test_read_scan_reports_slice_truncated_at_any_offset(tmp_path, index):
    path = write_series(tmp_path, range(5))[index]
    original = path.read_bytes()
    prefixes = [original[:length] for length in range(0, len(original), 13 if index == 0 else 97)]
    for corrupt in [*prefixes, bytes(len(original)), original[:300] + bytes(len(original) - 300)]:
        path.write_bytes(corrupt)
        scan = read_single_scan(tmp_path)
        assert scan.problems[-1].code == ReasonCode.CORRUPT_SLICES, len(corrupt)
        assert ".dcm" not in str(scan.problems)
        assert compute_hu_errors(scan.volume).max() <= 0.501
        assert "Secret" not in str(scan.problems)


def test_read_scan_reports_blank_slice(tmp_path):
    path = write_series(tmp_path)[3]
    path.write_bytes(path.read_bytes()[: -12 * 16 * 2] + bytes(12 * 16 * 2))
    assert read_single_scan(tmp_path).problems == ["1 of its inner slices are blank"]


def test_read_scan_reads_per_frame_positions_and_rescales(tmp_path):
    slices = [make_slice([0, 0, z], z, intercept=-100 * z) for z in (2, 0, 3, 1)]
    data = make_slice([9, 9, 9], 1, SOPClassUID=uid.EnhancedCTImageStorage)
    data.set_pixel_data(np.stack([image.pixel_array for image in slices]), "MONOCHROME2", 16)
    data.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in slices]
    for group, image in zip(data.PerFrameFunctionalGroupsSequence, slices, strict=True):
        group.PlanePositionSequence = [image.group_dataset(0x20)]
        group.PixelValueTransformationSequence = [image.group_dataset(0x28)]
    scan = read_single_scan(path := save_slice(data, tmp_path / "frames"))
    assert (scan.problems, scan.slice_numbers) == ([], [2, 4, 1, 3])
    assert compute_hu_errors(scan.volume).max() <= 0.501
    path.write_bytes(path.read_bytes()[:-10])
    assert "truncated" in read_single_scan(path).problems[-1]


def test_read_scan_reports_broken_link(tmp_path):
    path = write_series(tmp_path)[0]
    path.unlink()
    path.symlink_to("nowhere")
    assert read_single_scan(tmp_path).problems == [
        "a file cannot be used: it is not readable as DICOM"
    ]


def test_read_scan_rejects_series_without_usable_slice(tmp_path):
    write_series(tmp_path, ImagePositionPatient=None)
    with pytest.raises(InputError, match=r"\(and 7 more\) .* ImagePositionPatient is missing"):
        read_single_scan(tmp_path)


ENCODERS = {
    uid.JPEGLosslessSV1: lambda a: imagecodecs.jpeg8_encode(a, lossless=True, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k"),
    uid.HTJ2KLossless: lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k"),
}


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_read_scan_reports_truncated_compressed_frame(tmp_path, syntax):
    for z in range(3):
        data = make_slice([0, 0, z], z, intercept=-2000, PixelRepresentation=0, BitsStored=12)
        stream = bytes(ENCODERS[syntax](data.pixel_array))
        data.PixelData = encapsulate([[stream, stream + b"\x20", stream[:-20]][z]])
        data.file_meta.TransferSyntaxUID = syntax
        save_slice(data, tmp_path / f"slice{z}")
    scan = read_single_scan(tmp_path)
    assert scan.problems == ["slice 2 cannot be used: its pixel data is corrupt or truncated"]
    assert compute_hu_errors(scan.volume).max() <= 0.501


@pytest.mark.parametrize("encoding", ["implicit", "big", "deflated", "bare", "rle"])
def test_read_scan_reads_other_transfer_syntaxes(tmp_path, encoding):
    for z in range(3):
        data, path = make_slice([0, 0, z], z), tmp_path / str(z)
        if encoding == "bare":
            del data.file_meta
            data.save_as(path, implicit_vr=True)
            continue
        if encoding == "rle":
            data.compress(uid.RLELossless)
        elif encoding == "big":
            data.PixelData = data.pixel_array.byteswap().tobytes()
            data.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
        elif encoding == "deflated":
            data.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        else:
            data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        pydicom.dcmwrite(path, data, enforce_file_format=True)
    scan = read_single_scan(tmp_path)
    assert (scan.problems, len(scan.volume.hu)) == ([], 3)
    assert compute_hu_errors(scan.volume).max() <= 0.501


def test_read_scan_names_unsupported_transfer_syntax(tmp_path):
    data = make_slice([0, 0, 0], 1, PixelData=encapsulate([b"video!"]))
    data.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(InputError, match="unsupported transfer syntax: MPEG2"):
        read_single_scan(save_slice(data, tmp_path / "a"))


def test_find_scans_skips_other_objects_with_reason(tmp_path):
    write_series(tmp_path)
    others = {
        "scout1.dcm": {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        "dose1.dcm": {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        "dose2.dcm": {"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]},
        "mr1.dcm": {"SOPClassUID": uid.MRImageStorage, "Modality": "MR"},
    }
    for name, tags in others.items():
        save_slice(make_slice([0, 0, 0], 1, **tags), tmp_path / name)
    for name in ("README", "notes.dcm", "._37.dcm", "1.txt"):
        (tmp_path / name).write_text("words")
    result = find_scans([tmp_path])
    reasons = {path.rpartition("/")[2]: reason for path, reason, _ in result.skipped}
    assert len(reasons) == 8
    assert reasons["dose2.dcm"] == "a screen capture"
    assert reasons["scout1.dcm"] == "a localizer"
    assert reasons["dose1.dcm"] == "not a CT image: Secondary Capture Image"
    assert reasons["mr1.dcm"] == "not a CT image: MR Image"
    (source,) = result.scans
    assert (source.scan_id, source.patient_id, source.position) == (SERIES_UID, "P7", "supine")
    assert read_scan(source).problems == []
    assert not any(identifier in repr(result) for identifier in ("Secret", "19510203", "A99"))


@pytest.mark.parametrize(
    ("tags", "position"),
    [
        ({"PatientPosition": "FFP"}, "prone"),
        ({"PatientPosition": "HFDL"}, "left decubitus"),
        ({"PatientPosition": ""}, ""),
        ({"SeriesDescription": "Colon PRONE 1mm"}, "prone"),
        ({"SeriesDescription": "RT LAT DECUB"}, "right decubitus"),
        ({"SeriesDescription": "supine and prone"}, "supine"),
        ({"SeriesDescription": "COLON PRNE 1.0"}, "prone"),
        ({"SeriesDescription": "Supine Pro", "PatientPosition": "HFP"}, "supine"),
        ({"SeriesDescription": "Colon SUP-INF", "PatientPosition": "HFP"}, "prone"),
        ({"SeriesDescription": "Decub Colon", "PatientPosition": "HFDL"}, "left decubitus"),
    ],
)
def test_find_scans_reads_position(tmp_path, tags, position):
    write_series(tmp_path, [0], **tags)
    assert read_single_scan(tmp_path).position == position


def test_read_scan_rejects_oversized_series_from_headers(tmp_path):
    write_series(tmp_path / "wide", Rows=30000, Columns=30000)
    with pytest.raises(InputError, match="30000 x 30000 x 8 voxels is over the limit"):
        read_single_scan(tmp_path / "wide")
    write_series(tmp_path / "far", [0, 1, 2, 9e6])
    with pytest.raises(InputError, match="mm is over the limit"):
        read_single_scan(tmp_path / "far")
