"""An exam's page and the Evaluation tab, in Chromium."""

import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from scipy.spatial.distance import pdist

import mtdist
from mtdist.evaluation.sizes import format_diameter
from mtdist.schema import POSITION_COLUMNS
from tests.report.browser import click_button, open_report, wait_for_heading
from tests.report.conftest import desktop_only


@pytest.fixture(scope="module")
def evaluated(study, tmp_path_factory):
    """A copy whose truth has only two lesions, both missed, so that every mark is false."""
    cohort = shutil.copytree(study.cohort, tmp_path_factory.mktemp("truth") / "cohort")
    findings = mtdist.Cohort(cohort).read_scan_findings(study.supine)
    candidate = findings.iloc[-1]
    truth = [
        {"scan_id": study.supine, "diameter_mm": 6.5, **candidate[POSITION_COLUMNS]},
        {"diameter_mm": 97, "supine_slices": str(candidate["slice_number"])},
    ]
    truth = pd.DataFrame(truth).assign(patient_id=study.patient, lesion_id=["a", "b"])
    mtdist.write_cohort_report(cohort, truth, patients=study.scans[["patient_id"]][:1])
    return cohort, findings


@desktop_only
@pytest.mark.parametrize(
    ("title", "text"), [("<i>broken", "was not searched"), ("solid", "cannot be called negative")]
)
def test_unsearched_exam_never_looks_negative(page, study, title, text):
    open_report(page, study.cohort, title)
    assert text in page.inner_text(".banner")
    assert page.get_by_role("heading", name="No marks", exact=True).count() == 0
    page.keyboard.press("a")
    assert page.locator("#save").is_disabled()


def test_exam_shows_each_lesion_once_with_both_positions(page, study):
    open_report(page, study.cohort, study.patient)
    exam = mtdist.Cohort(study.cohort).read_exam(study.patient, study.patient)
    marks = exam.lesions.query("marked")
    sizes = [f"{format_diameter(mm)} mm" for mm in marks["diameter_mm"]]
    assert page.locator("#marks .size").all_text_contents() == sizes
    for card in page.locator("#marks article").all():
        supine, prone = card.locator(".view").all()
        assert study.supine in supine.inner_text() and study.prone in prone.inner_text()
        assert supine.bounding_box()["y"] == prone.bounding_box()["y"]
    captions = page.locator("#marks .view:not(.match)").first.locator("figcaption")
    expected = ["Axial", "Coronal", "Sagittal", "3D,", "Whole"]
    assert [text.split()[0] for text in captions.all_text_contents()[:5]] == expected
    assert page.title() == "mtdist report" and page.locator("img, b, i").count() == 0

    assert page.locator(".lane").count() == 2
    for lane in page.locator(".lane").all():
        assert len({shape.get_attribute("fill") for shape in lane.locator("polygon").all()}) >= 5
        assert max(gap.bounding_box()["width"] for gap in lane.locator(".unsearched").all()) > 10
    assert page.locator("aside .unsearched-line").count() >= 4
    centers = [pin.bounding_box()["x"] for pin in page.locator(".pins .pin:not(.unmarked)").all()]
    assert np.corrcoef(centers, marks["distance_mm"].dropna())[0, 1] > 0.999
    page.locator("aside .pin[data-lesion='2']").first.click()
    expect(page.locator("article.selected .pin")).to_have_text("3")


def test_exam_title_stays_in_view(page, study):
    open_report(page, study.cohort, study.patient)
    page.locator("#marks article").nth(2).evaluate("card => card.scrollIntoView()")
    assert page.evaluate("scrollY") > 500
    expect(page.get_by_role("heading", name=study.patient)).to_be_in_viewport(ratio=1)
    expect(page.locator("#marks article").nth(2).get_by_text(study.supine)).to_be_in_viewport()


def test_slices_window_and_zoom_need_no_keyboard(page, study):
    open_report(page, study.cohort, study.patient)
    has_touch = page.evaluate("matchMedia('(pointer: coarse)').matches")

    def press_control(locator, **options):
        (locator.tap if has_touch else locator.click)(**options)

    view = page.locator("#marks .view").first
    image, slider = view.locator(".image").first, view.locator(".slices")
    press_control(slider, position={"x": slider.bounding_box()["width"] - 3, "y": 8})
    press_control(page.get_by_role("button", name="Soft tissue"))
    assert image.evaluate("image => image.style.backgroundPosition") == "60% 100%"
    assert view.locator("figcaption").first.inner_text().endswith(" mm, soft tissue")
    width = image.bounding_box()["width"]
    press_control(page.get_by_role("button", name="Zoom"))
    assert image.bounding_box()["width"] > 1.9 * width
    press_control(page.get_by_role("button", name="Rings"))
    assert view.locator(".ring").first.is_hidden()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.keyboard.press("ArrowLeft")
    assert slider.input_value() == "5"


@desktop_only
def test_separate_pins_avoids_overlap(page, study):
    open_report(page, study.cohort)
    centers = np.array(page.evaluate("separatePins(Array(12).fill([20, 100]), 200, 200, 16)"))
    assert centers[0].tolist() == [20, 100]
    assert pdist(centers).min() >= 16 and centers.min() >= 8


def test_evaluation_opens_missed_lesion_and_false_mark(page, study, evaluated):
    cohort, _ = evaluated
    open_report(page, cohort)
    page.click("#evaluation-link")
    wait_for_heading(page, "Evaluation")
    marks = mtdist.Cohort(cohort).statuses().set_index("scan_id")["marks"]
    text = page.inner_text("main")
    assert "Marked: 0 of 2 lesions of 6 mm and over" in text
    assert 1 < marks["007"] < len(mtdist.Cohort(cohort).read_scan_findings("007"))
    assert f"{marks['007']} marks are on unlisted scans" in text
    assert page.evaluate("document.querySelector('.plot').decode().then(() => true)")

    page.locator("#misses article", has_text="6.5 mm").get_by_role("link").click()
    selected = page.locator("article.selected")
    expect(selected.locator(".size")).to_have_text("6.5 mm")
    expect(selected.locator(".plane").first).to_be_in_viewport(ratio=1)
    page.keyboard.press("r")
    assert page.locator("#save").is_disabled()

    page.go_back()
    false_mark = page.locator("#false-marks article").last
    location = false_mark.locator(".location").inner_text()
    false_mark.get_by_role("link").click()
    expect(page.locator("article.lesion.selected")).to_contain_text(location)


@desktop_only
def test_truth_slices_lead_to_nearby_candidates(page, study, evaluated):
    cohort, findings = evaluated
    open_report(page, cohort, study.patient)
    is_near = (findings["slice_number"] - findings["slice_number"].iloc[-1]).abs() <= 10
    card = page.locator(".truth", has_text="97.0 mm")
    assert f"{is_near.sum()} candidates near these slices" in card.inner_text()
    card.get_by_role("link").last.click()
    selected = page.locator("article.lesion.selected")
    expect(selected.get_by_text("3D, from the lumen").first).to_be_visible()
    click_button(selected, "Accept")
    assert page.locator("#save").is_enabled()


@desktop_only
def test_similar_cases_leave_with_their_patient(page, study, cohort, tmp_path):
    library = tmp_path / "library"
    mtdist.library_from_cohort(library, cohort, study.truth, study.scans)
    mtdist.run(study.source, cohort, manifest=study.manifest, library=library)
    open_report(page, cohort, "other")
    assert page.locator(".view").first.locator(".similar").count() == 5
    mtdist.remove_patients(cohort, study.patient)
    open_report(page, cohort, "other")
    assert page.locator(".similar").count() == 0


@desktop_only
@pytest.mark.parametrize("directory", ["exams", "scans"])
def test_missing_page_is_reported(page, study, tmp_path, directory):
    shutil.copytree(study.cohort / "report", tmp_path / "report")
    shutil.rmtree(tmp_path / "report" / directory)
    open_report(page, tmp_path, "other")
    assert "cannot be shown" in page.inner_text(".banner.failed")
    assert "No marks" not in page.inner_text("main")
