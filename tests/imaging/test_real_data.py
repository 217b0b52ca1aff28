"""Public files, compared with ITK's GDCM reader and the standard's position formula."""

import csv
import tarfile

import numpy as np
import pydicom
import pytest
import SimpleITK
from scipy.ndimage import map_coordinates

from mtdist.imaging import NOT_SCANNED, find_scans, read_scan
from mtdist.imaging.headers import parse_position
from tests.imaging.helpers import read_single_scan


def extract_archive(data, name, directory):
    with tarfile.open(data / "dicom" / name) as archive:
        archive.extractall(directory, filter="data")
    return directory


def assert_matches_itk(volume, image, tolerance_hu=0):
    image = SimpleITK.DICOMOrient(image, "LPS")
    assert np.abs(volume.hu - SimpleITK.GetArrayViewFromImage(image)).max() <= tolerance_hu
    for index in ((0, 0, 0), np.subtract(volume.hu.shape, 1).tolist()):
        expected = image.TransformIndexToPhysicalPoint(index[::-1])
        assert volume.geometry.to_mm(index) == pytest.approx(expected, abs=1e-3)


def test_read_scan_matches_itk_for_every_encoding(data, tmp_path):
    paths = sorted(extract_archive(data, "encodings.tar.xz", tmp_path).rglob("CT?_*"))
    assert len(paths) == 14
    for path in paths:
        volume = read_single_scan(path).volume
        assert_matches_itk(volume, SimpleITK.ReadImage(path), path.name.endswith("J2KI"))
        if not path.name.endswith(("J2KI", "JLSN")):
            assert volume.hu.sum() == {"CT1": -228407043, "CT2": -197733355}[path.name[:3]]
    # Together they are four series, and the lossless copy of a slice wins over the lossy.
    sums = [read_scan(source).volume.hu.sum() for source in find_scans([tmp_path]).scans]
    assert sums == [-228407043] * 2 + [-197733355] * 2


def test_read_scan_matches_itk_for_enhanced_ct(data):
    scan = read_single_scan(data / "dicom/enhanced_ct.dcm")
    assert_matches_itk(scan.volume, SimpleITK.ReadImage(data / "dicom/enhanced_ct.dcm"))
    assert scan.slice_numbers == [1, 2]
    assert "10.0 mm apart" in scan.problems[0]


def test_read_scan_interpolates_tilted_uneven_series(data, tmp_path):
    scan = read_single_scan(extract_archive(data, "ge_tilted_uneven.tar.xz", tmp_path))
    paths = sorted(tmp_path.rglob("*.dcm"))
    headers = [pydicom.dcmread(path, stop_before_pixels=True) for path in paths]
    slices = [SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[0] for path in paths]
    corners = np.array([header.ImagePositionPatient for header in headers], float)
    across, down = np.reshape(np.array(headers[0].ImageOrientationPatient, float), (2, 3))
    normal = np.cross(across, down)
    checked_count = 0
    for index in np.random.default_rng(0).integers(0, scan.volume.hu.shape, (1500, 3)):
        offsets = scan.volume.geometry.to_mm(index) - corners
        heights = offsets @ normal
        stored = scan.volume.hu[tuple(index)]
        if heights[0] < -2 or heights[-1] > 2:
            assert stored == NOT_SCANNED
        elif heights[0] > 0 > heights[-1]:
            pair = np.flatnonzero(heights > 0)[-1] + np.arange(2)
            pixels = offsets[pair] @ np.transpose([down, across]) / headers[0].PixelSpacing[0]
            if (pixels >= 0).all() and (pixels <= 511).all():
                values = [
                    map_coordinates(slices[k], pixel[:, None], float, order=1)[0]
                    for k, pixel in zip(pair, pixels, strict=True)
                ]
                assert stored == pytest.approx(np.interp(0, -heights[pair], values), abs=0.6)
                checked_count += 1
    assert checked_count > 800
    # No slice is missing, but the thick ones are too far apart to search.
    assert [problem[:34] for problem in scan.problems] == ["slices are up to 7.0 mm apart betw"]


def test_read_scan_keeps_gaps_of_real_download(real_scan, real_download):
    scan, download = read_single_scan(real_scan), read_single_scan(real_download)
    names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(real_scan))
    assert_matches_itk(scan.volume, SimpleITK.ReadImage(names))
    assert scan.volume.geometry.to_mm([0, 0, 0]) == pytest.approx([-172.3, -220, -500.29], abs=1e-3)
    assert (scan.problems, scan.position) == ([], "supine")

    assert np.array_equal(download.volume.hu[:387], scan.volume.hu)
    assert download.volume.geometry.to_mm([386, 0, 0])[2] == pytest.approx(-191.49, abs=1e-3)
    assert [problem.split()[1] for problem in download.problems] == ["141-183", "105-139", "11-18"]
    assert (download.volume.hu[:, 256, 256] == NOT_SCANNED).sum() == 86


def test_read_scan_matches_itk_for_real_nifti(data):
    path = data / "ct/abdomen_3mm.nii.gz"
    assert_matches_itk(read_single_scan(path).volume, SimpleITK.ReadImage(path))


def test_parse_position_reads_tcia_descriptions(data):
    with open(data / "tcia/DICOM Metadata Digest.csv", encoding="latin-1") as file:
        descriptions = {row["Series Description"] for row in csv.DictReader(file)}
    positions = {description: parse_position(description, "") for description in descriptions}
    expected = {
        "prone": [
            "COLON PRNE  1.0  B30f",
            "Recon 2: ABD PEL WITHOUT - PRON",
            "Prone2 Colo   1.0  B30f",
        ]
        + [
            "Virt Colon Prn  1.0  B30f",
            "Virt Colon Pro  1.0  B30f",
            "Prone Colon  flipped up/down & R/L",
        ],
        "supine": ["COLON SUP  1.0  B30f", "Recon 2: ABD PEL WITHOUT - SUPI"],
        "right decubitus": ["RT DEBUB COLON", "rt lateral Colon  ST 1.0  B30f", "c- right decub"],
        "left decubitus": ["LEFT LATERAL DECUB"],
        "decubitus": ["Decub Colon  ST 1.0  B20f", "DECUB;C MINUS/Vol.//FC13/Q06/"],
        "": ["COLONOGRAPHY", "SURVIEW INSP.", "Virt Colon  1.0 ST"],
    }
    for position, examples in expected.items():
        assert {positions[description] for description in examples} == {position}
    # The other descriptions name no position.
    unlabeled = " ".join(text for text, position in positions.items() if not position).lower()
    assert not any(prefix in unlabeled for prefix in ("pr", "sup", "dec", "lat"))
