import json
import shutil

import numpy as np
import pytest

import mtdist as package
from mtdist.pipeline.reporting.report import delete_report
from mtdist.schema import POSITION_COLUMNS


def read_pages(cohort, directory="*"):
    return {path.name: path.read_bytes() for path in cohort.glob(f"report/{directory}/*")}


def parse_pages(cohort, directory):
    pages = read_pages(cohort, directory).values()
    return [json.loads(page.partition(b"=")[2].removesuffix(b";\n")) for page in pages]


def test_write_cohort_report_writes_only_outdated_pages(cohort, mtdist):
    expected = read_pages(cohort)
    assert package.write_cohort_report(cohort).attrs["written"] == 0
    min(cohort.glob("report/scans/*")).unlink()
    (cohort / "report/scans/mine.js").touch()
    assert package.write_cohort_report(cohort).attrs["written"] == 1
    assert read_pages(cohort) == expected | {"mine.js": b""}
    result = json.loads(mtdist("report", "--cohort", cohort, "--json", code=1).stdout)
    assert (result["page"], len(result["scans"])) == (str(cohort / "report/index.html"), 5)


def test_write_cohort_report_renders_lost_images_and_survives_lost_volume(study, cohort, client):
    for path in cohort.glob("scans/*/pictures-*"):
        path.unlink()
    shutil.rmtree(cohort / "report")
    scan_directory = cohort / package.Cohort(cohort).get_scan_directory("007").path
    for path in scan_directory.glob("*.zarr/hu/c/*/0/0"):
        path.unlink()
    table = package.write_cohort_report(cohort, client=client).set_index("scan_id")
    assert table["page_error"].dropna().index.tolist() == ["007"]
    assert "a chunk is missing" in table["page_error"]["007"]
    assert len(read_pages(cohort, "exams")) == 4

    def list_images(cohort):
        pages = parse_pages(cohort, "scans")
        return [{key: sorted(value) for key, value in page["images"].items()} for page in pages]

    expected = list_images(study.cohort)
    assert [images in expected for images in list_images(cohort)] == [True] * 3


def test_unpaired_mark_gets_matching_location_in_other_position(study, cohort):
    # With a single candidate in the prone scan, the supine marks of other polyps are unpaired.
    reader = package.Cohort(cohort)
    truth = study.truth[study.truth["scan_id"] != study.prone]
    prone_truth = study.truth[study.truth["scan_id"] == study.prone]
    candidates = study.truth[
        study.truth["scan_id"].isin(truth["scan_id"]) | (study.truth.index == 0)
    ]
    package.run(study.source, cohort, manifest=study.manifest, candidates=candidates)
    (page,) = (page for page in parse_pages(cohort, "exams") if len(page["scans"]) == 2)
    supine_truth = truth[truth["scan_id"] == study.supine]
    radius_mm = reader.read_centerline(study.prone)["radius_mm"].max()
    distances_mm = []
    for lesion in page["lesions"]:
        for match in (match for match in lesion.get("matches", []) if match["scan"] == 1):
            position = [lesion["views"][0][name] for name in POSITION_COLUMNS]
            polyp = np.linalg.norm(supine_truth[POSITION_COLUMNS] - position, axis=1).argmin()
            offset = prone_truth[POSITION_COLUMNS].iloc[polyp] - [
                match[n] for n in POSITION_COLUMNS
            ]
            distances_mm.append(np.linalg.norm(offset))
            assert match["planes"]["side_mm"] >= 70
    assert len(distances_mm) >= 2 and np.median(distances_mm) < radius_mm + 15


def test_write_cohort_report_requires_list_with_truth(study):
    with pytest.raises(package.InputError, match="together"):
        package.write_cohort_report(study.cohort, study.truth)


def test_delete_report_preserves_user_files(cohort):
    user_files = {cohort / "report/notes.txt", cohort / "report/exams/mine.js"}
    for path in user_files:
        path.write_text("mine")
    delete_report(package.Cohort(cohort))
    assert {path for path in (cohort / "report").rglob("*") if path.is_file()} == user_files
