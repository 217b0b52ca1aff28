"""The real label sheets of TCIA's CT COLONOGRAPHY."""

import json
import shutil

import pandas as pd
import pytest

from mtdist import InputError, convert_tcia_ctc, evaluate

PREFIX = "1.3.6.1.4.1.9328.50.4."


def test_dataset_command_converts_sheets(data, tmp_path, mtdist):
    command = ["dataset", "tcia-ctc", data / "tcia", "--out", tmp_path, "--json"]
    summary = json.loads(mtdist(*command).stdout)
    assert (summary["patients"], summary["patients_10_mm"]) == (345, 35)
    assert summary["duplicates"] == [f"{PREFIX}0011", f"{PREFIX}0216"]
    truth = pd.read_csv(tmp_path / "truth.csv", dtype=str).set_index("patient_id")
    columns = ["segment", "diameter_mm", "histology", "supine_slices", "prone_slices"]
    first_lesion = truth.loc[f"{PREFIX}0518", columns].iloc[0].tolist()
    assert first_lesion == ["sigmoid", "19.0", "adenoma", "343/423/400", "429/370"]
    assert truth.loc[f"{PREFIX}0216", "supine_slices"].tolist() == ["237/306"] * 2
    assert len(truth.loc[f"{PREFIX}0495"]) == 16
    series = pd.read_csv(tmp_path / "series.csv")
    assert f"{PREFIX}583936" in set(series["scan_id"]) and series["patient_id"].nunique() == 345

    # The lesions at the listed slices of patient 0518, as findings with no segment.
    findings = pd.read_csv(data / "ct" / "tcia_ctc_0518_listed.csv").drop(index=1)
    findings = findings.rename(columns={"listed_slice": "slice_number"})
    findings = findings.assign(patient_id=f"{PREFIX}0518", position="supine", score=1)
    result = evaluate(
        findings, tmp_path / "truth.csv", patients=tmp_path / "patients.csv", resamples=0
    ).attrs["summary"]
    assert (result["found"], result["matched_by_size_only"], result["missing_exams"]) == (2, 0, 344)
    large = result["patient_level"][1]
    assert (large["positives"], large["true_positives"], large["true_negatives"]) == (35, 1, 0)


def test_convert_tcia_ctc_accepts_hyphenated_names_and_names_absent_sheet(data, tmp_path):
    for path in (data / "tcia").glob("*.xls"):
        shutil.copyfile(path, tmp_path / path.name.replace(" ", "-"))
    summary = convert_tcia_ctc(tmp_path).attrs["summary"]
    assert (summary["patients"], summary["series"]) == (345, None)
    next(tmp_path.glob("*large*")).unlink()
    with pytest.raises(InputError, match="expected TCIA's '10 mm and over' sheet"):
        convert_tcia_ctc(tmp_path)
