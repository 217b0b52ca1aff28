"""Scans are grouped into exams, whose lesions and coverage are joined over positions."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mtdist
from mtdist.imaging import Geometry, write_nifti
from mtdist.pipeline.cohort.history import is_healthy
from mtdist.schema import POSITION_COLUMNS, SEGMENTS
from mtdist.simulate import phantom
from tests.pipeline.scans import read_all_bytes, read_states, write_dicom
from tests.pipeline.test_corruption import flip_bits

COLLAPSES = {"supine": [(0.3, 60)], "prone": [(0.62, 60)], "distended": 0}


@pytest.fixture(scope="module")
def whole_colons(tmp_path_factory):
    """One patient's scans: two positions with different collapses, and a distended one."""
    directory, scans = tmp_path_factory.mktemp("whole"), {}
    options = {"size": "compact", "polyps": 3, "kinds": ["sessile"], "diameters_mm": (9, 14)}
    for name, collapses in COLLAPSES.items():
        position = "prone" if name == "prone" else "supine"
        scans[name] = phantom(
            1, position, collapses=collapses, tagged=True, slice_mm=2, noise_hu=15, **options
        )
        write_nifti(scans[name].volume, directory / f"{name}.nii")
    return directory, scans


def make_manifest(directory, names, **columns):
    paths = [str(directory / f"{name}.nii") for name in names]
    positions = ["prone" if name == "prone" else "supine" for name in names]
    return pd.DataFrame({"path": paths, "patient_id": "P", "position": positions, **columns})


def test_late_second_position_completes_its_exam_alone(whole_colons, cohort, client):
    directory, scans = whole_colons
    manifest = make_manifest(directory, COLLAPSES, exam_id=["first", "first", "second"])
    mtdist.run([], cohort, manifest=manifest.drop(1), report=False)
    exams = mtdist.Cohort(cohort).read_exams().set_index("exam_id")
    assert exams["status"].to_dict() == {"first": "incomplete", "second": "ok"}
    assert exams["reason_codes"]["first"] == "collapsed"

    statuses = mtdist.run([], cohort, client=client, manifest=manifest, report=False)
    run, stored_cohort = statuses.attrs["run"], mtdist.Cohort(cohort)
    assert (run["planned"], run["exams_done"], run["exams"]["ok"]) == ({"new": 1}, 1, 2)
    assert statuses["status"].tolist() == ["ok", "incomplete", "incomplete"]
    assert mtdist.diff(cohort)[["exams_before", "exams_after"]].to_numpy().tolist() == [
        ["incomplete, ok", "ok, ok"]
    ]
    assert mtdist.score(cohort).attrs["run"]["exams_done"] == 0

    findings, lesions = (
        stored_cohort.findings(),
        stored_cohort.read_lesions().set_index("lesion_id"),
    )
    assert lesions.index.is_unique
    scan_counts = findings.groupby("lesion_id")["scan_id"].nunique()
    assert scan_counts.to_dict() == lesions["scan_count"].to_dict()
    assert (
        stored_cohort.read_exams()["marks"].tolist()
        == lesions.groupby("exam_id")["marked"].sum().tolist()
    )
    lesion_ids = {}
    for name in ("supine", "prone"):
        rows = findings[findings["scan_id"] == name]
        for polyp in scans[name].truth.itertuples():
            offsets = rows[POSITION_COLUMNS].to_numpy() - (polyp.x_mm, polyp.y_mm, polyp.z_mm)
            nearest = rows.iloc[np.linalg.norm(offsets, axis=1).argmin()]
            lesion_ids.setdefault(polyp.lesion_id, set()).add(nearest["lesion_id"])
    assert sum(len(ids) == 1 for ids in lesion_ids.values()) >= 2

    segments = stored_cohort.read_segments().groupby("scan_id")
    assert segments["segment"].agg(tuple).tolist() == [SEGMENTS] * 3
    assert (segments["searched_fraction"].min() < 0.9).tolist() == [False, True, True]
    exam = stored_cohort.read_exam("P", "first")
    assert exam.segments["searched_fraction"].min() > 0.9
    assert (
        len(exam.reference_distances_mm["prone"])
        == len(stored_cohort.read_centerline("prone"))
        > 200
    )

    # Without one position the exam is incomplete again, at once.
    mtdist.forget_scans(cohort, "prone")
    assert mtdist.Cohort(cohort).read_exams()["status"].tolist() == ["incomplete", "ok"]
    assert set(mtdist.Cohort(cohort).read_lesions()["scan_count"]) == {1}
    mtdist.forget_scans(cohort, "supine")
    assert is_healthy(mtdist.status(cohort))


def test_invalid_scan_adds_no_coverage(whole_colons, tmp_path, cohort):
    directory, scans = whole_colons
    shutil.copy(directory / "supine.nii", tmp_path)
    volume = scans["prone"].volume
    write_nifti(replace(volume, hu=volume.hu.clip(-1000, -200)), tmp_path / "prone.nii")
    mtdist.run([], cohort, manifest=make_manifest(tmp_path, ["supine", "prone"]), report=False)
    (exam,) = mtdist.Cohort(cohort).read_exams().itertuples()
    assert exam.status == "incomplete"
    assert {"collapsed", "invalid_intensities"} <= set(exam.reason_codes.split(";"))
    assert (
        not mtdist.Cohort(cohort)
        .read_segments()
        .query("scan_id == 'prone'")["searched_fraction"]
        .any()
    )


def test_studies_of_one_patient_are_separate_exams(phantoms, tmp_path, cohort):
    source = tmp_path / "dicom"
    for series, study, date in (
        ("1.1", "2.1", "20200131"),
        ("1.2", "2.1", "20200131"),
        ("1.3", "2.2", "20250131"),
    ):
        elements = {"StudyInstanceUID": study, "StudyDate": date, "ConvolutionKernel": "STANDARD"}
        paths = write_dicom(phantoms["a"].volume, source / series, series, "P", **elements)
    for path in paths:
        path.write_bytes(path.read_bytes()[:2000])
    statuses = mtdist.run(source, cohort, report=False)
    assert statuses["exam_id"].tolist() == ["2.1", "2.1", "2.2"]
    assert set(statuses["kernel"]) == {"STANDARD"}
    exams = mtdist.Cohort(cohort).read_exams()
    assert exams[["study_date", "scan_count", "status"]].to_numpy().tolist() == [
        ["2020-01-31", 2, "incomplete"],
        ["2025-01-31", 1, "failed"],
    ]
    assert exams["marks"].isna().tolist() == [False, True]
    mtdist.remove_patients(cohort, "P")
    assert b"2020-01-31" not in read_all_bytes(cohort) and not list(cohort.glob("exams/*"))


def test_only_best_reconstruction_is_searched(phantoms, tmp_path, cohort):
    source, thin = tmp_path / "dicom", phantoms["a"].volume
    spacing, origin = thin.geometry.spacing_zyx_mm, thin.geometry.origin_zyx_mm
    hu = thin.hu[::2]
    thick = replace(
        thin, hu=hu, geometry=Geometry(hu.shape, (2 * spacing[0], *spacing[1:]), origin)
    )
    study = {"StudyInstanceUID": "2.1", "FrameOfReferenceUID": "3.1", "AcquisitionTime": "101500"}
    write_dicom(thick, source / "thick", "1.1", "P", SliceThickness=2, **study)
    thin_paths = write_dicom(thin, source / "thin", "1.2", "P", SliceThickness=1, **study)
    write_dicom(
        thick,
        source / "later",
        "1.3",
        "P",
        SliceThickness=2,
        **study | {"AcquisitionTime": "102000"},
    )
    statuses = mtdist.run(source, cohort, report=False)
    assert statuses["status"][0] == "skipped" and "scan 1.2" in statuses["reason"][0]
    assert set(mtdist.Cohort(cohort).findings()["scan_id"]) == {"1.2", "1.3"}
    assert len(list(cohort.rglob("*.ome.zarr"))) == 2
    assert mtdist.run(source, cohort, report=False).attrs["run"]["done"] == {}
    assert mtdist.score(cohort).attrs["run"]["done"] == {}

    # A fault that the other reconstruction may lack has that one searched too.
    thin_paths[20].unlink()
    mtdist.run(source, cohort, report=False)
    assert read_states(cohort) == {"1.1": "searched", "1.2": "incomplete", "1.3": "searched"}


def test_corrupt_exam_result_is_made_again(images, cohort):
    mtdist.run(images, cohort, report=False)
    expected = {path.name: path.read_bytes() for path in cohort.glob("*.csv")}
    first, second, _ = sorted(cohort.glob("exams/*"))
    first.unlink()
    flip_bits(second)
    (cohort / "lesions.csv").unlink()
    assert mtdist.score(cohort).attrs["run"]["exams_done"] == 2
    assert {path.name: path.read_bytes() for path in cohort.glob("*.csv")} == expected
