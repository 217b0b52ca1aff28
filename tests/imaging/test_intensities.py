import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from mtdist.imaging import Geometry, Volume, write_nifti
from tests.imaging.helpers import make_body, read_single_scan, write_pixels


def read_as_nifti(directory, hu):
    volume = Volume(hu.astype(np.int16), Geometry(hu.shape, (1, 1, 1), (5, 5, 5)))
    write_nifti(volume, directory / "scan.nii")
    return read_single_scan(directory / "scan.nii")


@pytest.mark.parametrize("padding_hu", [-500, 0, 1024, 3071, 32767])
def test_read_scan_replaces_undeclared_padding(tmp_path, padding_hu):
    hu, is_padding = make_body()
    scan = read_as_nifti(tmp_path, np.where(is_padding, padding_hu, hu))
    assert np.array_equal(scan.volume.hu, np.where(is_padding, -2048, hu))
    assert (scan.problems, len(scan.notes)) == ([], 1)


def test_read_scan_replaces_padding_on_one_side(tmp_path):
    hu, _ = make_body()
    widths = (0, 0), (0, 9), (0, 0)
    scan = read_as_nifti(tmp_path, np.pad(hu, widths))
    assert np.array_equal(scan.volume.hu, np.pad(hu, widths, constant_values=-2048))


def test_read_scan_replaces_declared_padding_range(tmp_path):
    hu, is_padding = make_body()
    stored = np.where(is_padding, 1000 + np.arange(64) % 3, hu.clip(max=-700) + 1024)
    write_pixels(tmp_path, stored.astype("i2"), PixelPaddingValue=1000, PixelPaddingRangeLimit=1002)
    expected = np.where(is_padding, -2048, hu.clip(max=-700))
    assert np.array_equal(read_single_scan(tmp_path).volume.hu, expected)


def test_read_scan_keeps_valid_voxels(tmp_path):
    hu, is_padding = make_body()
    tube = np.full(hu.shape, 40.0)
    tube[:, 20:44, 20:44] = -1000
    tube[:, 36:44, 20:44] = 200
    volumes = [np.where(is_padding, value, hu) for value in (-3024, -1024, -1000)]
    volumes += [hu, hu[:, 24:40, 16:48], tube, np.rint(gaussian_filter(tube, 1))]
    volumes.append(np.concatenate([np.zeros_like(hu), hu]))
    for expected in volumes:
        scan = read_as_nifti(tmp_path, expected)
        assert np.array_equal(scan.volume.hu, expected)
        assert scan.notes == []


@pytest.mark.parametrize(("bits_stored", "intercept"), [(16, -1024), (16, 0), (12, 0)])
def test_read_scan_reads_signed_pixels_marked_unsigned(tmp_path, bits_stored, intercept):
    hu, is_padding = make_body()
    hu = np.where(is_padding, -2048, hu.clip(max=2000)).astype("i2")
    stored = (hu - intercept).view("u2") & (2**bits_stored - 1)
    write_pixels(tmp_path, stored, bits_stored, RescaleIntercept=intercept)
    scan = read_single_scan(tmp_path)
    assert np.array_equal(scan.volume.hu, hu)
    assert "signed" in scan.notes[0]


@pytest.mark.parametrize(("slope", "intercept"), [(1, -32768), (0.0625, -1024)])
def test_read_scan_keeps_unsigned_pixels_that_use_sign_bit(tmp_path, slope, intercept):
    hu = make_body()[0].clip(-1024)
    stored = ((hu.astype(int) - intercept) / slope).astype("u2")
    write_pixels(tmp_path, stored, RescaleSlope=slope, RescaleIntercept=intercept)
    assert np.array_equal(read_single_scan(tmp_path).volume.hu, hu)
