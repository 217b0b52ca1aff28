"""Manifests, and the user's own masks and candidates."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

import mtdist
from mtdist.imaging import Volume, write_nifti
from mtdist.incremental.manifest import Manifest
from mtdist.schema import DETECT_VERSION, POSITION_COLUMNS
from mtdist.storage.cohort.cohort import Cohort
from tests.pipeline.scans import read_findings, read_states, write_dicom


def list_names(statuses):
    return statuses[["scan_id", "patient_id", "position"]].to_numpy().tolist()


def test_manifest_names_files_and_directories(phantoms, source, tmp_path, cohort):
    write_dicom(phantoms["a"].volume, source / "study" / "series", "1.2.3", "P")
    manifest = tmp_path / "names.csv"
    manifest.write_text(
        "path,scan_id,patient_id,position\n"
        "source/a.nii,007,=1+1,Prone\n"
        "source\\b.nii,,NA,\n"
        "study,first,,\n"
        "source/gone.nii,gone,X,\n"
    )
    statuses = mtdist.run(source, cohort, manifest=manifest, report=False)
    assert list_names(statuses) == [
        ["007", "=1+1", "prone"],
        ["b", "NA", ""],
        ["c", "", ""],
        ["first", "P", "supine"],
        ["gone", "X", ""],
    ]
    assert read_states(cohort)["gone"] == "failed"
    assert set(Cohort(cohort).findings()["patient_id"]) == {"=1+1", "NA", "", "P"}
    assert ",=1+1" not in (cohort / "findings.csv").read_text()


def test_manifest_normalizes_positions():
    texts = ["Supine.", "ｓｕｐｉｎｅ", "HFS", "ffp", "Left_Decubitus", "HFDR", "decubitus"]
    manifest = Manifest(pd.DataFrame({"path": list("abcdefg"), "position": texts}))
    assert [row.position for row in manifest.rows.values()] == [
        *["supine"] * 3,
        *["prone", "left decubitus", "right decubitus", "decubitus"],
    ]


def test_manifest_renaming_reruns_only_classify(images, cohort):
    def make_manifest(patient):
        return pd.DataFrame({"path": [str(images / "a.nii")], "patient_id": [patient]})

    assert list_names(mtdist.run([], cohort, manifest=make_manifest("P"), report=False)) == [
        ["a", "P", ""]
    ]
    statuses = mtdist.run([], cohort, manifest=make_manifest("Q"), report=False)
    assert statuses.attrs["run"]["done"] == {"classify": 1}
    assert set(read_findings(cohort)["patient_id"]) == {"Q"}
    # The files say nothing, so the name stays.
    assert list_names(mtdist.run(images / "a.nii", cohort, report=False)) == [["a", "Q", ""]]


def test_manifest_never_merges_two_series(phantoms, tmp_path, cohort):
    for name in "ab":
        write_dicom(phantoms[name].volume, tmp_path / "study" / name, f"1.{ord(name)}", "P")
    manifest = pd.DataFrame({"path": [str(tmp_path / "study")], "scan_id": ["one"]})
    statuses = mtdist.ingest([], cohort, manifest=manifest)
    assert statuses["status"].tolist() == ["failed"] and "2 series" in statuses["reason"][0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,scan_id\na.nii,x\n", "no column 'path'"),
        ("path,scan_id\n", "no path is listed"),
        ("path,name\na.nii,x\n", "needs one of the columns scan_id"),
        ("path,scan_id\na.nii,x\na.nii,y\n", "row 3: this path is listed with other names"),
        ("path,scan_id,patient_id\na.nii,x,1\nb.nii,x,2\n", "row 3: this scan_id has another"),
        ("path,patient_id\na.nii,P1\nb.nii,p1\n", "row 3: patient_id 'p1' is nearly row 2's"),
        ("path,patient_id,exam_id\na.nii,1,x\nb.nii,2,x\n", "row 3: this exam_id has another"),
        ("path,scan_id\nelsewhere/a.nii,x\n", "none of the manifest's paths"),
    ],
)
def test_invalid_manifest_is_rejected(images, tmp_path, cohort, text, cause):
    (manifest := tmp_path / "names.csv").write_text(text)
    with pytest.raises(mtdist.InputError, match=cause):
        mtdist.ingest(images, cohort, manifest=manifest)
    assert not list(cohort.glob("scans/*"))


def test_user_candidates_are_remembered_until_reset(phantoms, images, cohort, strict_model):
    candidates = phantoms["a"].truth.assign(scan_id="a")
    mtdist.run(images, cohort, report=False)
    others = read_findings(cohort).query("scan_id != 'a'")["score"].tolist()
    statuses = mtdist.run(images, cohort, candidates=candidates, report=False)
    assert statuses.attrs["run"]["done"] == {"detect": 1, "score": 1, "classify": 1}
    assert "given candidates" in statuses["reason"][0]
    mtdist.score(cohort, strict_model)
    rows = read_findings(cohort).query("scan_id == 'a'").sort_values("candidate")
    np.testing.assert_allclose(rows[POSITION_COLUMNS], candidates[POSITION_COLUMNS], atol=1e-3)
    assert read_findings(cohort).query("scan_id != 'a'")["score"].tolist() == others
    assert mtdist.run(images, cohort, report=False).attrs["run"]["planned"] == {}
    assert mtdist.detect(cohort, candidates=False).attrs["run"]["done"] == {"detect": 1}
    with pytest.raises(mtdist.InputError, match="unknown scans, such as 'A'"):
        mtdist.detect(cohort, candidates=candidates.assign(scan_id="A"))


def test_user_mask_limits_search_until_reset(images, tmp_path, cohort, monkeypatch):
    mtdist.run(images / "a.nii", cohort, report=False)
    assert read_findings(cohort)["x_mm"].max() > 15
    lumen = Cohort(cohort).lumen("a")
    right = lumen.geometry.to_mm(np.moveaxis(np.indices(lumen.hu.shape), 0, -1))[..., 0] < 0
    (masks := tmp_path / "masks").mkdir()
    write_nifti(Volume((lumen.hu * right).astype(np.int16), lumen.geometry), masks / "a.nii.gz")
    lone = shutil.copy(masks / "a.nii.gz", tmp_path / "any name.nii.gz")
    for masks_path in (masks, lone):
        statuses = mtdist.run(images / "a.nii", cohort, masks=masks_path, report=False)
        assert "given mask" in statuses["reason"][0] and read_findings(cohort)["x_mm"].max() < 15
    # The cohort remembers the mask, also when detection runs again after its file has gone.
    masked_findings = read_findings(cohort)
    os.unlink(lone)
    monkeypatch.setattr("mtdist.schema.DETECT_VERSION", DETECT_VERSION + 1)
    assert mtdist.run(images / "a.nii", cohort, report=False).attrs["run"]["done"]["detect"] == 1
    assert read_findings(cohort).equals(masked_findings)
    mtdist.score(cohort, masks=False)
    assert read_findings(cohort)["x_mm"].max() > 15
    (masks / "a.nii.gz").write_bytes(b"corrupt")
    assert mtdist.detect(cohort, masks=masks)["status"].tolist() == ["failed"]
    assert read_findings(cohort).empty
