"""The command, the starter model and real scans, end to end."""

import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from mtdist.schema import POSITION_COLUMNS


@pytest.fixture(scope="module")
def polyp(data):
    return pd.read_csv(data / "ct" / "tcia_ctc_0518_truth.csv")[POSITION_COLUMNS].to_numpy()[0]


@pytest.fixture(scope="module")
def real_run(mtdist, real_scan, tmp_path_factory):
    cohort = tmp_path_factory.mktemp("real") / "cohort"
    return mtdist("run", real_scan, "--cohort", cohort, code=1), cohort


def test_run_ranks_real_polyp_first_at_its_size(real_run, polyp):
    process, cohort = real_run
    findings = pd.read_csv(cohort / "findings.csv")
    best = findings.iloc[0]
    assert best.marked and np.linalg.norm(best[POSITION_COLUMNS].to_numpy(float) - polyp) < 9.5
    assert 14 <= best.diameter_mm <= 22
    assert findings.marked.sum() <= 5
    (status,) = pd.read_csv(cohort / "status.csv").itertuples()
    assert status.status == "incomplete" and "outside_volume" in status.reason_codes
    assert best.segment == "sigmoid"
    assert "phantoms alone" in process.stdout + process.stderr


def test_run_handles_gaps_flipped_axes_and_uninflated_colon(
    mtdist, real_run, real_scan, real_download, data, tmp_path
):
    images, cohort = tmp_path / "images", tmp_path / "cohort"
    images.mkdir()
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(real_scan)))
    sitk.WriteImage(sitk.DICOMOrient(image, "RAI"), images / "flipped.nii")
    shutil.copy(data / "ct" / "abdomen_3mm.nii.gz", images)
    mtdist("run", images, real_download, "--cohort", cohort, "--no-report", code=1)

    status = pd.read_csv(cohort / "status.csv", index_col="scan_id")
    (download,) = status.index.difference(["flipped", "abdomen_3mm"])
    assert status.status.to_dict() == {
        "flipped": "incomplete",
        "abdomen_3mm": "incomplete",
        download: "incomplete",
    }
    assert "no distended colon" in status.reason["abdomen_3mm"]
    assert "outside_volume" in status.reason_codes["flipped"]
    assert all(gap in status.reason[download] for gap in ("11-18", "105-139", "141-183"))
    expected = pd.read_csv(real_run[1] / "findings.csv")[POSITION_COLUMNS].to_numpy()[0]
    best = pd.read_csv(cohort / "findings.csv").groupby("scan_id").first()
    for scan in ("flipped", download):
        assert best.marked[scan] and best.segment[scan] == "sigmoid"
        assert best.loc[scan, POSITION_COLUMNS].to_numpy(float) == pytest.approx(expected, abs=1)
