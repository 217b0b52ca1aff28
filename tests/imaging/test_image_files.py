import gzip
import zlib
from itertools import permutations

import nibabel
import numpy as np
import pytest
import SimpleITK

from mtdist.errors import InputError
from mtdist.imaging import NOT_SCANNED, read_mask, write_nifti
from mtdist.schema import ReasonCode
from tests.imaging.helpers import (
    compute_expected_hu,
    compute_hu_errors,
    get_codes,
    read_single_scan,
)

SUFFIXES = [".nii", ".nii.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd"]


def make_itk_image(direction=None):
    """Sample the field at the voxel positions that ITK computes."""
    image = SimpleITK.Image((9, 8, 7), SimpleITK.sitkInt16)
    image.SetSpacing((0.7, 0.9, 1.25))
    image.SetOrigin((-3, 2, 1))
    image.SetDirection(np.ravel(np.eye(3) if direction is None else direction).tolist())
    for index in np.ndindex(9, 8, 7):
        image[index] = round(compute_expected_hu(image.TransformIndexToPhysicalPoint(index)))
    return image


def write_array(path, array, affine=None):
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_scan_reorders_swapped_and_flipped_axes(tmp_path, suffix):
    for number, order in enumerate(permutations(range(3))):
        signs = [-1 if number >> bit & 1 else 1 for bit in range(3)]
        path = tmp_path / f"scan{number}{suffix}"
        SimpleITK.WriteImage(make_itk_image(np.eye(3)[list(order)] * signs), path, number % 2 == 0)
        scan = read_single_scan(path)
        assert (scan.problems, scan.notes, scan.volume.hu.size) == ([], [], 9 * 8 * 7)
        assert compute_hu_errors(scan.volume).max() <= 0.501


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("compressed", [False, True])
def test_read_scan_rejects_truncated_image(tmp_path, suffix, compressed):
    path = tmp_path / f"scan{suffix}"
    SimpleITK.WriteImage(make_itk_image(), path, compressed)
    data_path = next((other for other in tmp_path.iterdir() if other != path), path)
    original = data_path.read_bytes()
    for length in (0, 40, len(original) * 3 // 4, len(original) - 30):
        data_path.write_bytes(original[:length])
        with pytest.raises(InputError, match=f"scan{suffix}: "):
            read_single_scan(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".mhd"])
def test_read_scan_rejects_compressed_image_with_flipped_bit(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    noise = np.random.default_rng(0).integers(-32000, 32000, (9, 8, 7), np.int16)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(noise), path, True)
    data_path = next((other for other in tmp_path.iterdir() if other != path), path)
    data = bytearray(data_path.read_bytes())
    data[-200] ^= 1
    data_path.write_bytes(data)
    with pytest.raises(InputError, match="corrupt"):
        read_single_scan(path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_read_scan_keeps_slab_order(tmp_path, suffix):
    values = np.random.default_rng(0).integers(-1000, 1000, (70, 260, 250), np.int16)
    image = SimpleITK.GetImageFromArray(values)
    image.SetDirection([0, -1, 0, -1, 0, 0, 0, 0, -1])
    SimpleITK.WriteImage(image, tmp_path / f"a{suffix}", True, 1)
    assert np.array_equal(read_single_scan(tmp_path).volume.hu, np.flip(values).transpose(0, 2, 1))


def test_read_scan_reads_compressed_big_endian_voxels(tmp_path):
    values = np.arange(-1000, -976).reshape(2, 3, 4).astype(">i2")
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nsizes: 4 3 2\nendian: big\nencoding: gzip\n\n"
    meta = "NDims = 3\nDimSize = 4 3 2\nElementType = MET_SHORT\nBinaryDataByteOrderMSB = True\n"
    meta += "CompressedData = True\nElementDataFile = LOCAL\n"
    (tmp_path / "a.nrrd").write_bytes(nrrd.encode() + gzip.compress(values.tobytes()))
    (tmp_path / "b.mha").write_bytes(meta.encode() + zlib.compress(values.tobytes()))
    for path in tmp_path.iterdir():
        assert np.array_equal(read_single_scan(path).volume.hu, values)


def test_read_scan_resamples_sheared_nifti(tmp_path):
    affine = np.array([[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 2, 0], [0, 0, 0, 1.0]])
    ras = np.moveaxis(np.indices((8, 8, 8)), 0, -1) @ affine[:3, :3].T
    scan = read_single_scan(
        write_array(tmp_path / "a.nii", compute_expected_hu(ras * [-1, -1, 1]), affine)
    )
    assert "resampled" in scan.notes[0]
    assert np.median(compute_hu_errors(scan.volume)) <= 0.501


def test_read_scan_applies_nifti_scaling_and_units(tmp_path):
    image = nibabel.Nifti1Image(np.full((4, 4, 4, 1), 12, np.uint8), np.diag([1e-3] * 3 + [1]))
    image.header.set_slope_inter(2, -1024)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "a.nii")
    volume = read_single_scan(tmp_path / "a.nii").volume
    assert (volume.hu == -1000).all()
    assert volume.geometry.spacing_zyx_mm == pytest.approx((1, 1, 1))


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
def test_read_scan_marks_non_finite_voxels_not_scanned(tmp_path, suffix):
    values = np.full((4, 5, 6), -999.6, np.float32)
    values[1, 2, 3], values[0, 0, 0] = np.nan, np.inf
    image = SimpleITK.GetImageFromArray(values)
    image.SetSpacing((0.8, 0.8, 1))
    SimpleITK.WriteImage(image, tmp_path / f"a{suffix}")
    scan = read_single_scan(tmp_path)
    assert scan.problems == ["2 of its voxels are not finite and were not searched"]
    assert np.array_equal(scan.volume.hu, np.where(np.isfinite(values), -1000, NOT_SCANNED))


@pytest.mark.parametrize("suffix", [".nii", ".mha"])
@pytest.mark.parametrize(
    ("size", "dtype", "expected"),
    [
        ((4, 4), SimpleITK.sitkInt16, "one 3D volume"),
        ((4, 4, 4, 2), SimpleITK.sitkInt16, "one 3D volume"),
        ((4, 4, 4), SimpleITK.sitkVectorUInt8, "3D volume|colors"),
    ],
)
def test_read_scan_rejects_image_that_is_not_one_volume(tmp_path, suffix, size, dtype, expected):
    SimpleITK.WriteImage(SimpleITK.Image(size, dtype), tmp_path / f"a{suffix}")
    with pytest.raises(InputError, match=expected):
        read_single_scan(tmp_path)


def test_read_scan_rejects_oversized_image_from_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    header.set_data_offset(352)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    (tmp_path / "b.mha").write_text(
        "NDims = 3\nDimSize = 2000 2000 2000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="2000 x 2000 x 2000 voxels is over the limit"):
            read_single_scan(path)


def test_read_scan_requires_images_with_one_id_to_match(tmp_path):
    image = make_itk_image()
    SimpleITK.WriteImage(image, tmp_path / "a.nii")
    SimpleITK.WriteImage(image, tmp_path / "a.mha")
    assert read_single_scan(tmp_path).problems == []
    image[0, 0, 0] += 1
    SimpleITK.WriteImage(image, tmp_path / "a.mha")
    with pytest.raises(InputError, match="different content has one id"):
        read_single_scan(tmp_path)


def test_write_nifti_round_trips_through_itk(tmp_path):
    SimpleITK.WriteImage(original := make_itk_image(), tmp_path / "a.mha")
    write_nifti(read_single_scan(tmp_path / "a.mha").volume, tmp_path / "b.nii.gz")
    image = SimpleITK.ReadImage(tmp_path / "b.nii.gz")
    assert SimpleITK.Hash(image) == SimpleITK.Hash(original)
    assert image.TransformIndexToPhysicalPoint((8, 7, 6)) == pytest.approx((2.6, 8.3, 8.5))


def test_read_mask_includes_every_nonzero_value(tmp_path):
    values = np.resize([0, 0.2, 255, -1, np.nan], (1, 1, 5))
    assert read_mask(write_array(tmp_path / "a.nii", values)).hu.ravel().tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("offset", [0, 1024])
def test_read_mask_rejects_ct(tmp_path, offset):
    hu = np.random.default_rng(0).integers(-1000, 400, (16, 16, 16), np.int16) + offset
    with pytest.raises(InputError, match="a.nii: its values .* are those of a CT") as error:
        read_mask(write_array(tmp_path / "a.nii", hu))
    assert error.value.code == ReasonCode.MASK_MISMATCH
    assert str(tmp_path) not in str(error.value)


@pytest.mark.parametrize(("actual", "claimed"), [(".nii", ".nii.gz"), (".nii.gz", ".nii")])
def test_read_scan_detects_compression_by_content(tmp_path, actual, claimed):
    SimpleITK.WriteImage(make_itk_image(), path := tmp_path / f"a{actual}")
    expected = read_single_scan(path)
    assert read_single_scan(path.rename(tmp_path / f"a{claimed}")).digest == expected.digest


@pytest.mark.parametrize(
    "image_class", [nibabel.Nifti2Image, nibabel.Nifti2Pair, nibabel.Nifti1Pair]
)
@pytest.mark.parametrize("byte_order", "<>")
def test_read_scan_reads_nifti_variants(tmp_path, image_class, byte_order):
    values = np.arange(-1000, -976, dtype=np.int16).reshape(2, 3, 4)
    header = image_class.header_class(endianness=byte_order)
    image = image_class(values.T, np.diag([-0.5, -0.5, 2, 1]), header, dtype=np.int16)
    image.to_filename(tmp_path / ("a.nii" if header.is_single else "a.hdr.gz"))
    volume = read_single_scan(tmp_path).volume
    assert np.array_equal(volume.hu, values)
    assert volume.geometry.spacing_zyx_mm == (2, 0.5, 0.5)


def test_read_scan_rejects_analyze_image(tmp_path):
    nibabel.AnalyzeImage(np.zeros((4, 4, 4), np.int16), np.eye(4)).to_filename(tmp_path / "a.hdr")
    with pytest.raises(InputError, match="Analyze"):
        read_single_scan(tmp_path)


@pytest.mark.parametrize(
    ("sform_scale", "sform_code", "expected_spacing"),
    [(1, 1, 0.8), (1, 2, 0.8), (0.9, 2, 0.8), (0.9, 4, 0.8), (0.9, 1, 0.9)],
)
def test_read_scan_prefers_scanner_affine(tmp_path, sform_scale, sform_code, expected_spacing):
    image = nibabel.Nifti1Image(np.zeros((4, 4, 4), np.int16), None)
    image.set_qform(np.diag([0.8, 0.8, 0.8, 1]), 1)
    image.set_sform(np.diag([sform_scale] * 3 + [1]), sform_code)
    image.to_filename(tmp_path / "a.nii")
    scan = read_single_scan(tmp_path)
    assert scan.problems == []
    assert scan.volume.geometry.spacing_zyx_mm == pytest.approx([expected_spacing] * 3)


def test_read_scan_reports_missing_geometry(tmp_path):
    values = np.zeros((2, 512, 512), np.int16)
    for suffix in ("nii", "nrrd", "mha"):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), tmp_path / f"itk.{suffix}")
    write_array(tmp_path / "identity.nii", values[:, :4, :4])
    image = nibabel.Nifti1Image(values[:, :4, :4], None)
    image.to_filename(tmp_path / "no_affine.nii")
    image.header.set_qform(np.diag([-1, 1, 1, 1]), 1)
    image.header["pixdim"][1:4] = 0
    (tmp_path / "no_voxel_size.nii").write_bytes(image.header.binaryblock + bytes(68))
    write_text_image(tmp_path / "no_orientation.nrrd", "spacings: 0.8 0.8 0.8\n")
    write_text_image(tmp_path / "no_orientation.mha", "ElementSpacing = 0.8 0.8 0.8\n")
    write_text_image(tmp_path / "no_voxel_size.mha", "TransformMatrix = 1 0 0 0 1 0 0 0 1\n")
    for path in tmp_path.iterdir():
        assert get_codes(read_single_scan(path)) == [ReasonCode.UNKNOWN_GEOMETRY], path.name


def write_text_image(path, fields):
    if path.suffix == ".nrrd":
        header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 2 2 2\nendian: little\n"
        header += f"encoding: raw\n{fields}\n"
    else:
        header = f"NDims = 3\nDimSize = 2 2 2\nElementType = MET_SHORT\n{fields}"
        header += "ElementDataFile = LOCAL\n"
    path.write_bytes(header.encode() + bytes(16))


@pytest.mark.parametrize(("unit", "size"), [("mm", 2), ("cm", 0.2), ("um", 2000), ("inch", 2)])
def test_read_scan_converts_units_to_mm(tmp_path, unit, size):
    write_text_image(
        tmp_path / "a.nrrd",
        f"space: LPS\nspace directions: ({size},0,0) (0,{size},0) (0,0,{size})\n"
        f'space units: "{unit}" "{unit}" "{unit}"\nspace origin: ({size},0,0)\n',
    )
    write_text_image(
        tmp_path / "b.mha",
        f"TransformMatrix = 1 0 0 0 1 0 0 0 1\nElementSpacing = {size} {size} {size}\n"
        f"Offset = {size} 0 0\nDistanceUnits = {unit}\n",
    )
    for path in tmp_path.iterdir():
        scan = read_single_scan(path)
        assert get_codes(scan) == ([ReasonCode.UNKNOWN_GEOMETRY] if unit == "inch" else [])
        assert scan.volume.geometry.to_mm([1, 1, 1]) == pytest.approx([4, 2, 2])


def test_read_scan_rejects_huge_extent_from_header(tmp_path):
    path = write_array(tmp_path / "a.nii", np.zeros((96, 96, 30), "i2"), np.diag([40, 40, 40, 1]))
    path.write_bytes(path.read_bytes()[:352])
    with pytest.raises(InputError, match="^a.nii: its extent of 3840 x 3840 x 1160 mm") as error:
        read_single_scan(path)
    assert error.value.code == ReasonCode.TOO_LARGE
