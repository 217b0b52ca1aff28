"""Write small DICOM series whose values are a known function of position."""

import numpy as np
import pydicom
from pydicom import uid

from mtdist.imaging import NOT_SCANNED, find_scans, read_scan

AXIAL = (1, 0, 0, 0, 1, 0)
SHAPE = (12, 16)
SPACING = (0.7, 0.9)  # between rows, between columns
SERIES_UID = "1.2.826.0.1.3680043.8.498.1"


def compute_expected_hu(position_mm):
    """Evaluate a linear field, for which interpolation is exact."""
    return np.asarray(position_mm) @ [11.0, 17.0, 23.0] - 1500


def make_slice(position, number, orientation=AXIAL, slope=1, intercept=-1024, **tags):
    across, down = np.reshape(orientation, (2, 3))
    rows, columns = np.indices(SHAPE)[..., None]
    hu = compute_expected_hu(position + rows * SPACING[0] * down + columns * SPACING[1] * across)
    data = pydicom.Dataset()
    data.SOPClassUID, data.Modality = uid.CTImageStorage, "CT"
    data.SeriesInstanceUID, data.InstanceNumber = SERIES_UID, number
    data.PatientID, data.PatientPosition = "P7", "HFS"
    data.PatientName, data.PatientBirthDate, data.AccessionNumber = "Secret^Name", "19510203", "A99"
    data.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    data.ImagePositionPatient = [f"{value:.6f}" for value in position]
    data.ImageOrientationPatient = [f"{value:.7f}" for value in orientation]
    data.PixelSpacing, data.SliceThickness = list(SPACING), 1
    data.RescaleSlope, data.RescaleIntercept = slope, intercept
    data.set_pixel_data(np.rint((hu - intercept) / slope).astype(np.int16), "MONOCHROME2", 16)
    data.update(tags)
    return data


def save_slice(data, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def write_series(
    directory, depths=range(8), orientation=AXIAL, numbers=None, direction=None, **tags
):
    """Write slices at `depths` along `direction` (default: the normal). Return their paths."""
    direction = np.cross(orientation[:3], orientation[3:]) if direction is None else direction
    numbers = numbers or range(1, len(depths) + 1)
    return [
        save_slice(
            make_slice(np.multiply(direction, depth) + [-3, 2, 1], number, orientation, **tags),
            # Names do not follow positions.
            directory / f"{number * 37 % 101}.dcm",
        )
        for number, depth in zip(numbers, depths, strict=True)
    ]


def read_single_scan(*paths):
    (source,) = find_scans(paths).scans
    return read_scan(source)


def compute_hu_errors(volume):
    """Return each scanned voxel's absolute difference from the field at its position."""
    scanned = volume.hu != NOT_SCANNED
    return np.abs(
        volume.hu[scanned] - compute_expected_hu(volume.geometry.to_mm(np.argwhere(scanned)))
    )


def get_codes(scan):
    return [problem.code for problem in scan.problems]


def make_body(slice_count=4, seed=0):
    """Return noisy HU of a body with metal and gas, and the mask outside the field of view."""
    y, x = np.ogrid[-31.5:32, -31.5:32]
    plane = np.where(np.hypot(y / 18, x / 27) < 1, 40, -1000)
    plane[np.hypot(y, x - 10) < 6] = -1000
    hu = np.rint(plane + np.random.default_rng(seed).normal(0, 15, (slice_count, 64, 64)))
    hu[:, 30:33, 20:23] = 3071
    return hu.astype(np.int16), np.hypot(y, x) > 32


def write_pixels(directory, stored, bits_stored=16, **tags):
    for index, plane in enumerate(stored):
        dataset = make_slice([0, 0, index], index + 1, **tags)
        dataset.set_pixel_data(plane, "MONOCHROME2", bits_stored)
        save_slice(dataset, directory / f"{index}.dcm")
