"""A removed patient leaves nothing behind, and stays out."""

import shutil
from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest

import mtdist
from mtdist.imaging import Geometry, Volume, write_nifti
from mtdist.massive.patients import PatientDigests
from mtdist.pipeline.cohort import purge
from mtdist.storage.atomic import make_temp_name
from mtdist.storage.library.reader import StoredLibrary
from mtdist.storage.model.file import STARTER_MODEL, load_model, save_model
from tests.pipeline.scans import (
    list_mtimes,
    read_all_bytes,
    read_findings,
    read_states,
    read_tables,
    write_dicom,
)

PATIENT, SCAN = "-pat\u00efent, gone", "scan-to-go"


@pytest.fixture
def manifest(source):
    paths = [str(source / f"{name}.nii") for name in "abc"]
    columns = {"scan_id": ["a", SCAN, "c"], "patient_id": ["A", PATIENT, "C"]}
    return pd.DataFrame({"path": paths, **columns})


def test_remove_patients_leaves_no_trace(source, manifest, cohort, strict_model):
    mtdist.run(source, cohort, strict_model, manifest=manifest, report=False)
    mtdist.run(source, cohort, "starter", manifest=manifest)
    before = [table.splitlines() for table in read_tables(cohort)]
    assert SCAN.encode() in read_all_bytes(cohort / "report")
    pages = list_mtimes(cohort / "report/scans")

    assert mtdist.remove_patients(cohort, normalize("NFD", PATIENT))["scan_id"].tolist() == [SCAN]
    remaining = read_all_bytes(cohort)
    assert PATIENT.encode() not in remaining and SCAN.encode() not in remaining
    assert len(list(cohort.rglob("*.ome.zarr"))) == len(list(cohort.glob("report/scans/*"))) == 2
    assert list_mtimes(cohort / "report/scans").items() < pages.items()  # no other is made again
    for lines, table in zip(before, read_tables(cohort), strict=True):
        assert table.splitlines() == [line for line in lines if SCAN not in line]
    assert mtdist.diff(cohort)["patient_id"].tolist() == ["A", "C"]

    statuses = mtdist.run(source, cohort, manifest=manifest)
    assert statuses.attrs["run"]["planned"] == {} and SCAN.encode() not in read_all_bytes(cohort)
    mtdist.readmit_patients(cohort, PATIENT)
    mtdist.run(source, cohort, manifest=manifest)
    assert [table.splitlines() for table in read_tables(cohort)] == before


def test_removed_patient_stays_excluded_under_other_names(source, manifest, cohort):
    mtdist.run(source, cohort, manifest=manifest, report=False)
    mtdist.remove_patients(cohort, PATIENT)
    shutil.copy(source / "b.nii", source / "renamed.nii")
    for planned in ({"new": 1}, {}):
        statuses = mtdist.run(source, cohort, report=False)
        assert statuses["scan_id"].tolist() == ["a", "c"]
        assert statuses.attrs["run"]["planned"] == planned
        assert statuses.attrs["run"]["scans_of_removed_patients"] == 2
    assert len(list(cohort.glob("scans/*"))) == 2


def test_stored_scan_reassigned_to_removed_patient_is_deleted(source, manifest, cohort):
    mtdist.run(source, cohort, manifest=manifest, report=False)
    mtdist.remove_patients(cohort, PATIENT)
    mtdist.run(source, cohort, manifest=manifest.replace("C", PATIENT), report=False)
    assert read_states(cohort) == read_states(cohort / "runs/000001") == {"a": "searched"}
    assert len(list(cohort.glob("scans/*"))) == 1


def test_next_run_finishes_interrupted_removal(source, manifest, cohort, monkeypatch):
    mtdist.run(source, cohort, manifest=manifest, report=False)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(purge, "drop_rows", None)
        mtdist.remove_patients(cohort, PATIENT)
    assert SCAN.encode() in read_all_bytes(cohort)
    mtdist.score(cohort)
    assert SCAN.encode() not in read_all_bytes(cohort)


@pytest.mark.parametrize("command", ["run", "remove", "forget", "report"])
def test_next_command_deletes_temp_files(source, manifest, cohort, command):
    mtdist.run(source, cohort, manifest=manifest)
    # Killed runs that wrote nothing else, and a scan that has lost its record.
    for name in ("runs/000002", "runs/000003", "libraries"):
        (cohort / name).mkdir()
    (cohort / mtdist.Cohort(cohort).get_scan_directory("c").path / "record.json").write_text(
        "corrupt"
    )
    for directory in [cohort, *cohort.glob("*"), *cohort.glob("*/*")]:
        if directory.is_dir():
            (directory / make_temp_name()).write_text("half a row")
    (cohort / ".mine.part").touch()
    {
        "run": lambda: mtdist.score(cohort),
        "remove": lambda: mtdist.remove_patients(cohort, PATIENT),
        "forget": lambda: mtdist.forget_scans(cohort, SCAN),
        "report": lambda: mtdist.write_cohort_report(cohort),
    }[command]()
    assert [path.name for path in cohort.rglob("*.part")] == [".mine.part"]


def test_forget_scans_deletes_pages_of_outdated_report(source, manifest, cohort):
    mtdist.run(source, cohort, manifest=manifest)
    (cohort / "report/index.html").unlink()
    mtdist.forget_scans(cohort, SCAN)
    assert SCAN.encode() not in read_all_bytes(cohort / "report")


def test_unknown_id_removes_nothing(source, manifest, cohort):
    mtdist.ingest(source, cohort, manifest=manifest)
    before = list_mtimes(cohort)
    with pytest.raises(mtdist.InputError, match="no patient 'a'"):
        mtdist.remove_patients(cohort, ["A", "a"])
    with pytest.raises(mtdist.InputError, match="no scan 'A'"):
        mtdist.forget_scans(cohort, ["a", "A"])
    assert list_mtimes(cohort) == before


def test_library_adapts_scores_and_loses_removed_patient(labelled_cohort, tmp_path, cohort):
    inputs, library = labelled_cohort, tmp_path / "library"
    # The cohort knows no patients here, so the library's cases must be found by their scans.
    mtdist.run(inputs.images, cohort, report=False)
    mtdist.library_from_cohort(library, cohort, inputs.truth, inputs.scans)
    model_scores = read_findings(cohort).set_index(["scan_id", "candidate"])["score"]
    statuses = mtdist.run(inputs.images, cohort, library=library, report=False)
    assert statuses.attrs["run"]["done"] == {"classify": 6}
    mtdist.write_cohort_report(cohort)
    pages = set(cohort.glob("report/scans/*"))
    adapted = read_findings(cohort).set_index(["scan_id", "candidate"]).loc[model_scores.index]
    assert adapted["model_score"].equals(model_scores) and not adapted["score"].equals(model_scores)

    assert "p3-supine" in set(StoredLibrary(library).column("scan_id"))
    mtdist.remove_patients(cohort, "p3-supine")
    assert "p3-supine" not in set(StoredLibrary(library).column("scan_id"))
    # Any page may have shown one of their cases as similar.
    assert len(pages) == 6 and not any(page.exists() for page in pages)
    statuses = mtdist.run(inputs.images, cohort, library=library, report=False)
    assert statuses.attrs["run"]["done"] == {"classify": 5}

    # A scan with no candidate at all must fit into the same table.
    air = np.full((20, 20, 20), -1000, np.int16)
    write_nifti(Volume(air, Geometry(air.shape, (1, 1, 1), (0, 0, 0))), tmp_path / "air.nii")
    columns = read_findings(cohort).columns
    mtdist.run(tmp_path / "air.nii", cohort, library=library, report=False)
    assert read_states(cohort)["air"] == "incomplete" and read_findings(cohort).columns.equals(
        columns
    )


@pytest.fixture
def library(labelled_cohort, tmp_path, cohort):
    """A library of all four patients of `cohort`."""
    shutil.copytree(labelled_cohort.cohort, cohort)
    mtdist.score(cohort)
    tables = labelled_cohort.truth, labelled_cohort.scans
    mtdist.library_from_cohort(tmp_path / "library", cohort, *tables)
    return tmp_path / "library"


def list_library_patients(library):
    return set(StoredLibrary(library).column("groups"))


def test_removal_is_pending_while_library_is_unreachable(cohort, library):
    moved = library.rename(library.with_name("unmounted"))
    with pytest.raises(mtdist.InputError, match="pending.*library"):
        mtdist.remove_patients(cohort, "p1")
    assert b"p1-prone" not in read_all_bytes(cohort)
    assert mtdist.score(cohort).attrs["run"]["pending_removal"]
    moved.rename(library)
    assert not mtdist.score(cohort).attrs["run"]["pending_removal"]
    assert list_library_patients(library) == {"p0", "p2", "p3"}

    shutil.rmtree(library)
    with pytest.raises(mtdist.InputError, match="pending"):
        mtdist.remove_patients(cohort, "p2")
    mtdist.forget_libraries(cohort, str(library))
    assert not mtdist.status(cohort).attrs["pending_removal"]


def test_removal_in_copy_never_edits_library_of_original(cohort, library):
    (cohort / "libraries" / "._metadata.txt").write_bytes(b"\0\5\26\7\xff")  # as macOS writes
    copy = shutil.copytree(cohort, cohort.with_name("copy"))
    mtdist.score(copy, library=library)
    before = list_mtimes(library)
    with pytest.raises(mtdist.InputError, match="belongs to the cohort"):
        mtdist.remove_patients(copy, "p1")
    assert list_mtimes(library) == before
    # A cohort that was moved still owns its library.
    mtdist.remove_patients(cohort.rename(cohort.with_name("moved")), "p1")
    assert list_library_patients(library) == {"p0", "p2", "p3"}


def test_removal_is_pending_while_model_holds_patient(source, manifest, cohort, tmp_path):
    model = replace(load_model(STARTER_MODEL), patients=PatientDigests.of(["A", PATIENT], "salt"))
    save_model(model, model_path := tmp_path / "site.mtdist")
    mtdist.run(source, cohort, model_path, manifest=manifest, report=False)
    copy_path = mtdist.Cohort(cohort).model
    with pytest.raises(mtdist.InputError, match="pending.*model was trained on them"):
        mtdist.remove_patients(cohort, PATIENT)
    assert not mtdist.score(cohort, "starter").attrs["run"]["pending_removal"]
    assert not copy_path.exists()
    with pytest.raises(mtdist.InputError, match="trained on a patient who was removed"):
        mtdist.score(cohort, model_path)


def test_removal_reaches_copies_under_other_ids(source, manifest, cohort):
    for name in ("unnamed", "named"):
        shutil.copy(source / "b.nii", source / f"{name}.nii")
    manifest.loc[3] = [str(source / "named.nii"), "named", "D"]
    mtdist.ingest(source, cohort, manifest=manifest)
    with pytest.raises(mtdist.InputError, match="pending.*'named' of patient 'D'"):
        mtdist.remove_patients(cohort, PATIENT)
    assert set(read_states(cohort)) == {"a", "c", "named"}
    mtdist.remove_patients(cohort, "D")
    assert len(list(cohort.rglob("*.ome.zarr"))) == 2


@pytest.mark.parametrize(
    ("patient_id", "difference"),
    [("P", {"PatientBirthDate": "19600101"}), ("P", {"IssuerOfPatientID": "B"}), ("ANONYMOUS", {})],
)
def test_people_who_share_patient_id_stay_apart(phantoms, tmp_path, cohort, patient_id, difference):
    source = tmp_path / "dicom"
    write_dicom(phantoms["a"].volume, source / "a", "1.1", patient_id, IssuerOfPatientID="A")
    mtdist.run(source, cohort, report=False)
    elements = {"IssuerOfPatientID": "A"} | difference
    write_dicom(phantoms["b"].volume, source / "b", "1.2", patient_id, **elements)
    first_id, second_id = mtdist.run(source, cohort, report=False)["patient_id"]
    assert first_id != second_id and set(read_findings(cohort)["patient_id"]) == {
        first_id,
        second_id,
    }
    with pytest.raises(mtdist.InputError, match="several people"):
        mtdist.remove_patients(cohort, patient_id)
    assert mtdist.remove_patients(cohort, first_id)["scan_id"].tolist() == ["1.1"]
    statuses = mtdist.run(source, cohort, report=False)
    assert statuses["patient_id"].tolist() == [second_id] and not statuses.attrs["run"]["planned"]


def test_removed_patient_excludes_later_series_of_that_person_only(phantoms, tmp_path, cohort):
    source = tmp_path / "dicom"
    write_dicom(phantoms["a"].volume, source / "a", "1.1", "P", PatientSex="F")
    write_dicom(phantoms["a"].volume, source / "b", "1.2", "P", range(20))
    assert mtdist.ingest(source, cohort)["patient_id"].tolist() == ["P", "P"]
    mtdist.remove_patients(cohort, "P")
    write_dicom(phantoms["b"].volume, source / "c", "1.3", "P", range(20))
    write_dicom(phantoms["c"].volume, source / "d", "1.4", "P", PatientBirthDate="19600101")
    statuses = mtdist.ingest(source, cohort)
    assert statuses["scan_id"].tolist() == ["1.4"] and statuses["patient_id"][0] != "P"


def test_rounded_patient_id_stops_no_command(phantoms, tmp_path, cohort):
    write_dicom(phantoms["a"].volume, tmp_path / "dicom", "1.1", "1.23457E+17")
    mtdist.run(tmp_path / "dicom", cohort)
    assert set(mtdist.Cohort(cohort).findings()["patient_id"]) == {"1.23457E+17"}
    assert len(mtdist.remove_patients(cohort, "1.23457E+17")) == 1
