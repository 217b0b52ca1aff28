"""The list of exams, in Chromium."""

import pytest

from tests.report.browser import (
    click_button,
    make_exams,
    open_report,
    read_column,
    wait_for_heading,
    write_list,
)
from tests.report.conftest import desktop_only


@pytest.fixture(scope="module")
def long_list(tmp_path_factory):
    directory, exams = tmp_path_factory.mktemp("list"), make_exams(10_000)
    write_list(directory, exams)
    return directory, exams


@desktop_only
def test_list_has_one_row_per_exam_and_escapes_markup(page, study):
    open_report(page, study.cohort)
    rows = list(
        zip(*(read_column(page, name) for name in ("patient", "status", "marks")), strict=True)
    )
    assert rows[0] == ("<i>broken", "failed", "not known")
    assert ("solid", "incomplete", "not known") in rows
    assert {row[0] for row in rows[1:]} == {"solid", "other", study.patient} and len(rows) == 4
    assert "supine, prone" in read_column(page, "scans")
    assert page.locator("img, b, i").count() == 0
    click_button(page, "Failed (1)")
    assert page.inner_text("#range") == "1 to 1 of 1 exam"
    click_button(page, "No marks (0)")


@desktop_only
def test_list_sorts_and_filters_ten_thousand_exams(page, long_list):
    directory, exams = long_list
    open_report(page, directory)
    assert read_column(page, "status") == ["failed"] * 100
    click_button(page, "Top score")
    assert read_column(page, "patient") == exams.nlargest(100, "score")["patient_id"].tolist()
    assert page.evaluate("document.activeElement.textContent") == "Top score"
    click_button(page, "Patient")
    click_button(page, "Next")
    assert read_column(page, "patient") == exams.sort_index()["patient_id"][100:200].tolist()
    page.fill("[type=search]", ".9999.1 PRONE")
    assert read_column(page, "patient") == [exams["patient_id"][9999]]
    page.fill("[type=search]", "")
    page.get_by_text("No marks").click()
    statuses = exams["status"][exams["marks"] == 0]
    assert set(statuses) == {"ok", "incomplete"}
    assert page.inner_text("#range") == f"1 to 100 of {(statuses == 'ok').sum():,} exams"


def test_list_restores_state_after_back_and_reload(page, tmp_path):
    write_list(tmp_path, make_exams(500))
    open_report(page, tmp_path)
    page.get_by_text("With marks").click()
    click_button(page, "Largest")
    page.fill("[type=search]", "ok")
    click_button(page, "Next")
    link = page.locator("#exams a").nth(60)
    link.scroll_into_view_if_needed()
    page.evaluate("new Promise(requestAnimationFrame)")  # scroll events fire once per frame

    def read_state():
        page.locator("#exams").wait_for()
        return (
            read_column(page, "patient"),
            page.evaluate("scrollY"),
            page.input_value("[type=search]"),
        )

    expected, title = read_state(), link.inner_text()
    assert expected[1] > 500
    page.reload()
    assert read_state() == expected
    link.click()
    wait_for_heading(page, title)
    page.reload()
    wait_for_heading(page, title)
    page.go_back()
    assert read_state() == expected


@pytest.mark.parametrize("width", [768, 1024])
@pytest.mark.parametrize("page", ["tablet"], indirect=True)
def test_list_is_readable_on_narrow_screens(page, tmp_path, width):
    write_list(tmp_path, make_exams(3))
    page.set_viewport_size({"width": width, "height": 800})
    open_report(page, tmp_path)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    count_lines = """cell => {
        const range = document.createRange();
        range.selectNodeContents(cell.firstChild);
        return range.getClientRects().length;
    }"""
    assert page.locator("#exams a").first.evaluate(count_lines) == 1
    assert page.locator("#exams td").nth(1).evaluate(count_lines) <= 3  # a date and a UID
    reason = page.locator(".reason").first.bounding_box()
    assert reason["width"] > 0.9 * width and reason["x"] + reason["width"] <= width
