"""mtdist deletes only what it wrote, and worse input never replaces better stored data."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import mtdist
from mtdist.imaging import Geometry, write_nifti
from tests.pipeline.scans import (
    get_status_row,
    read_states,
    read_tables,
    run_and_count_stages,
    write_dicom,
)


def test_commands_keep_user_files_inside_cohort(images, cohort, strict_model):
    mtdist.run(images, cohort)
    scan_path = mtdist.Cohort(cohort).get_scan_directory("b").path
    names = [
        *("scans/incoming/d.nii", "scans/notes.txt", f"{scan_path}/notes.txt", "locks/notes.json"),
        *("models/site.mtdist", "report/review.csv", "report/scans/notes.js", "runs/notes.txt"),
    ]
    for name in names:
        (cohort / name).parent.mkdir(exist_ok=True)
        shutil.copy(images / "a.nii", cohort / name)
    mtdist.run([images, cohort / "scans/incoming"], cohort, strict_model)
    assert read_states(cohort)["d"] == "searched"
    mtdist.remove_patients(cohort, "b")
    mtdist.score(cohort, "starter")
    mtdist.forget_scans(cohort, "c")
    assert [name for name in names if not (cohort / name).exists()] == []
    assert os.listdir(cohort / scan_path) == ["notes.txt"]
    assert set(mtdist.score(cohort)["scan_id"]) == {"a", "d"}


@pytest.mark.parametrize("lost_slices", [slice(-20, None), slice(20, 25), slice(1, None, 2)])
def test_shrunken_series_keeps_stored_volume(phantoms, tmp_path, cohort, lost_slices):
    volume, source = phantoms["a"].volume, tmp_path / "dicom"
    paths = write_dicom(volume, source, "1.2.3", "P")
    mtdist.run(source, cohort, report=False)
    expected_tables = read_tables(cohort)
    for path in paths[lost_slices]:
        path.unlink()
    statuses = mtdist.run(source, cohort, report=False)
    assert statuses.attrs["run"]["new_problems"] == {"source_degraded": 1}
    assert statuses["status"][0] == "incomplete" and read_tables(cohort)[1] == expected_tables[1]
    np.testing.assert_array_equal(mtdist.Cohort(cohort).volume("1.2.3").hu[:], volume.hu)
    write_dicom(volume, source, "1.2.3", "P")
    assert run_and_count_stages(source, cohort) == {"ingest": 1}
    assert read_tables(cohort) == expected_tables


def truncate_image(volume, path):
    os.truncate(path, 100_000)


def crop_image(volume, path):
    hu, geometry = volume.hu[:-25], volume.geometry
    cropped = Geometry(hu.shape, geometry.spacing_zyx_mm, geometry.origin_zyx_mm)
    write_nifti(replace(volume, hu=hu, geometry=cropped), path)


def clip_image(volume, path):
    write_nifti(replace(volume, hu=volume.hu.clip(-160, 240)), path)


@pytest.mark.parametrize("degrade", [truncate_image, crop_image, clip_image])
def test_degraded_image_keeps_stored_scan_usable(
    phantoms, source, cohort, strict_model, expected_tables, degrade
):
    mtdist.run(source, cohort, strict_model, report=False)
    degrade(phantoms["b"].volume, source / "b.nii")
    mtdist.run(source, cohort, "starter", report=False)
    assert "source_degraded" in get_status_row(cohort, "b")["reason_codes"]
    assert read_tables(cohort)[1] == expected_tables[1]
    (source / "b.nii").unlink()
    mtdist.run(source, cohort, report=False)
    assert read_tables(cohort) == expected_tables


def test_header_edit_with_same_size_and_mtime_is_noticed(phantoms, tmp_path, cohort):
    paths = write_dicom(phantoms["a"].volume, tmp_path / "dicom", "1.2.3", "WRONG1")
    mtdist.ingest(tmp_path / "dicom", cohort)
    for path in paths:
        before = path.stat()
        path.write_bytes(path.read_bytes().replace(b"WRONG1", b"RIGHT1", 1))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert mtdist.ingest(tmp_path / "dicom", cohort)["patient_id"].tolist() == ["RIGHT1"]
