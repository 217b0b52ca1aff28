import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mtdist import Cohort, InputError
from mtdist.colon import CubeSpec, cut_cubes
from mtdist.pipeline.cohort.run import detect, ingest
from mtdist.pipeline.cohort_cubes import CohortCubes
from mtdist.pipeline.labelled import label_cohort
from mtdist.schema import POSITION_COLUMNS


@pytest.fixture(scope="module")
def labeled(labelled_cohort):
    return label_cohort(labelled_cohort.cohort, labelled_cohort.truth, labelled_cohort.scans)


def make_review(table):
    return table[["scan_id", *POSITION_COLUMNS, "diameter_mm", "label"]].round(2)


def test_label_cohort_follows_truth(labelled_cohort, labeled):
    truth, table = pd.read_csv(labelled_cohort.truth), labeled.table
    assert (labeled.scans, labeled.lesions) == (6, len(truth))
    for _, row in table.iterrows():
        lesions = truth[truth["scan_id"] == row["scan_id"]]
        distances = np.linalg.norm(
            lesions[POSITION_COLUMNS] - row[POSITION_COLUMNS].astype(float), axis=1
        )
        assert (distances < np.maximum(lesions["diameter_mm"] / 2, 5)).any() == row["label"]
    views = table[table["label"] == 1].groupby("polyp")
    assert views.size().max() == 2 and (views["patient_id"].nunique() == 1).all()
    assert (views["scan_id"].nunique() == views.size()).all()


def test_review_labels_only_its_candidates(labelled_cohort, labeled):
    scan = labeled.table[labeled.table["scan_id"] == "p3-supine"]
    reviewed = scan.groupby("label").head(1)
    assert len(reviewed) == 2 < len(scan)
    review_only = label_cohort(labelled_cohort.cohort, labels=make_review(reviewed))
    columns = ["scan_id", "patient_id", "candidate", "label"]
    assert review_only.table[columns].values.tolist() == reviewed[columns].values.tolist()

    others = pd.read_csv(labelled_cohort.scans).query("scan_id != 'p3-supine'")
    both = label_cohort(
        labelled_cohort.cohort, labelled_cohort.truth, others, [make_review(reviewed)]
    )
    assert len(both.table) == len(labeled.table) - len(scan) + 2
    assert both.table.query("label == 1").groupby("polyp")["patient_id"].nunique().max() == 1


def test_review_overrides_truth_with_warning(labelled_cohort, labeled, caplog):
    paths = labelled_cohort
    rejected = labeled.table.query("label == 1").head(1).assign(label=0)
    changed = label_cohort(paths.cohort, paths.truth, paths.scans, make_review(rejected))
    assert changed.table.loc[rejected.index[0], ["label", "polyp"]].tolist() == [0, -1]
    assert changed.lesions == labeled.lesions - 1
    assert "overrides the truth for 1 candidates" in caplog.text


def test_renamed_patient_keeps_reviewed_scan(labelled_cohort, labeled):
    listed = pd.DataFrame({"scan_id": ["p0-supine"], "patient_id": ["case 1"]})
    review = make_review(labeled.table.query("scan_id == 'p0-prone'"))
    result = label_cohort(labelled_cohort.cohort, labelled_cohort.truth, listed, review)
    assert set(result.table["patient_id"]) == {"case 1"} and result.patient_ids == {"case 1", "p0"}


def test_label_cohort_rejects_invalid_reviews(labelled_cohort, labeled):
    row = make_review(labeled.table.head(1))
    opposite = row.assign(label=1 - row["label"])
    for review, message in [
        (row.assign(scan_id="other"), "no scan 'other'"),
        (row.assign(x_mm=999), "no candidate near this position"),
        (pd.concat([row, opposite]), "accepted and rejected"),
        ([row, opposite], "accepted and rejected"),
        (row.head(0), "no mark is accepted or rejected"),
        (None, "pass `truth`"),
    ]:
        with pytest.raises(InputError, match=message):
            label_cohort(labelled_cohort.cohort, labels=review)
    with pytest.raises(InputError, match="must be given together"):
        label_cohort(labelled_cohort.cohort, labelled_cohort.truth)


def test_label_cohort_requires_search_and_patient_ids(labelled_cohort, tmp_path):
    shutil.copy(labelled_cohort.images / "p0-supine.nii", tmp_path)
    arguments = tmp_path / "cohort", labelled_cohort.truth, b"p0-supine\n"
    ingest(tmp_path / "p0-supine.nii", tmp_path / "cohort")
    with pytest.raises(InputError, match="run `mtdist detect` first"):
        label_cohort(*arguments)
    detect(tmp_path / "cohort")
    with pytest.raises(InputError, match="no patient id.*patient_id column"):
        label_cohort(*arguments)


def test_cohort_cubes_match_cut_cubes_in_any_order(labeled):
    spec, table = CubeSpec(size=9), labeled.table
    cubes = CohortCubes.of(labeled).seen_as(spec, copies=3)
    rows = np.flatnonzero(table["scan_id"] == "p1-prone")
    actual = np.asarray(cubes[rows, :])
    expected = cut_cubes(labeled.cohort.volume("p1-prone"), table.iloc[rows], spec)
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-6)
    assert not np.array_equal(actual[:, 1], actual[:, 0]) and not np.array_equal(
        actual[:, 1], actual[:, 2]
    )
    reordered = CohortCubes.of(replace(labeled, table=table.iloc[rows[::-1]])).seen_as(spec, 3)
    np.testing.assert_array_equal(np.asarray(reordered)[::-1], actual)


def test_label_cohort_accepts_incomplete_scans_and_numeric_looking_ids(labelled_cohort, labeled):
    class EditedCohort(Cohort):
        def statuses(self):
            statuses = super().statuses().assign(status="incomplete")
            return statuses.replace({"patient_id": {"p0": "1.23457E+17"}})

    cohort = EditedCohort(labelled_cohort.cohort)
    table = labeled.table.replace({"patient_id": {"p0": "1.23457E+17"}})
    scans = table[["scan_id", "patient_id"]].drop_duplicates().to_csv(index=False).encode()
    review = make_review(table).assign(patient_id=table["patient_id"]).to_csv(index=False).encode()
    result = label_cohort(cohort, labelled_cohort.truth, scans, review)
    pd.testing.assert_frame_equal(result.table, table)


def test_label_cohort_takes_no_possible_lesion_as_negative(labelled_cohort):
    truth = pd.read_csv(labelled_cohort.truth)
    located = truth[~truth["scan_id"].str.startswith("p0")]
    unlocated = pd.DataFrame({"patient_id": ["p0"], "diameter_mm": [12.0]})
    table = label_cohort(
        labelled_cohort.cohort, pd.concat([located, unlocated]), labelled_cohort.scans
    ).table
    assert (table.query("patient_id == 'p0'")["diameter_mm"] > 24).all()
    assert set(table.query("patient_id != 'p0'")["label"]) == {0, 1}
