"""Reading and storing a scan.

The real scan (512 x 512 x 387), from the page cache, on every core. The peer for reading is
SimpleITK, which finds the series and reads it but checks no position or value. For the tilted copy
it also resamples onto the same grid. The peer for storing is Zarr with its default codec and no
checksum, in the same chunks. A compressed stream is decoded on one core, which bounds those rows.
"""

import tempfile
import time
from pathlib import Path

import imagecodecs
import pydicom
import SimpleITK
import zarr
from pydicom.encaps import encapsulate

from benchmarks.harness import Row, format_seconds, time_interleaved
from benchmarks.real_series import extract_real_series
from mtdist._numeric.threads import limit_threads
from mtdist.imaging import find_scans, read_scan, write_nifti
from mtdist.storage.volumes import CHUNK, write_volume


def read_volume(path):
    return read_scan(find_scans([path]).scans[0]).volume


def read_with_itk(path):
    series = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames
    return SimpleITK.ReadImage(series(str(path)) if path.is_dir() else path)


def compare_timings(label, peer_name, **functions):
    times = time_interleaved(3, **functions)
    with limit_threads(1):
        start = time.process_time()
        functions["ours"]()
        cpu_seconds = time.process_time() - start
    result = f"{times['peer'] / times['ours']:.1f}x; {cpu_seconds:.2f} core-seconds"
    return Row(
        label, format_seconds(times["ours"]), f"{peer_name} {format_seconds(times['peer'])}", result
    )


def compare_reading(label, path):
    return compare_timings(
        label, "SimpleITK", ours=lambda: read_volume(path), peer=lambda: read_with_itk(path)
    )


def compare_tilted(series, directory):
    directory.mkdir()
    for path in series.glob("*.dcm"):
        dataset = pydicom.dcmread(path)
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 0.96, 0.28]
        dataset.save_as(directory / path.name)
    geometry = read_volume(directory).geometry

    def resample_with_itk():
        size, origin, spacing = geometry.shape, geometry.origin_zyx_mm, geometry.spacing_zyx_mm
        identity, linear = SimpleITK.Transform(), SimpleITK.sitkLinear
        image = read_with_itk(directory)
        return SimpleITK.Resample(
            image,
            size[::-1],
            identity,
            linear,
            origin[::-1],
            spacing[::-1],
            [1, 0, 0, 0, 1, 0, 0, 0, 1],
        )

    label = "find, read and resample DICOM with gantry tilt"
    return compare_timings(
        label, "SimpleITK", ours=lambda: read_volume(directory), peer=resample_with_itk
    )


def measure():
    with extract_real_series() as series, tempfile.TemporaryDirectory() as temp_directory:
        volume, temp_directory = read_volume(series), Path(temp_directory)
        yield compare_reading("find and read uncompressed DICOM", series)
        yield compare_timings(
            "store it",
            "Zarr's defaults",
            ours=lambda: write_volume(temp_directory / "ours", volume),
            peer=lambda: zarr.create_array(
                temp_directory / "peer", data=volume.hu, chunks=CHUNK, overwrite=True
            ),
        )
        for name, label in {"a.nii.gz": "read gzipped NIfTI", "a.nii": "read plain NIfTI"}.items():
            write_nifti(volume, temp_directory / name)
            yield compare_reading(label, temp_directory / name)
        for name, format_name in {"a.nrrd": "NRRD", "a.mha": "MetaImage"}.items():
            image = SimpleITK.GetImageFromArray(volume.hu)
            image.SetSpacing(volume.geometry.spacing_zyx_mm[::-1])
            SimpleITK.WriteImage(image, temp_directory / name, True, 1)
            yield compare_reading(f"read compressed {format_name}", temp_directory / name)
        yield compare_tilted(series, temp_directory / "tilted")
        for path in series.glob("*.dcm"):
            dataset = pydicom.dcmread(path)
            stored = dataset.pixel_array.view("u2")
            stream = imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=16)
            dataset.PixelData = encapsulate([bytes(stream)])
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
            dataset.save_as(path)
        yield compare_reading("find and read DICOM in lossless JPEG", series)
