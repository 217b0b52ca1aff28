"""Headless Chromium, actions in the report, and a long list. The benchmark uses them too."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd

from mtdist.report.pages import encode_index_page
from mtdist.storage.tables import read_table

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")
LIST_COLUMNS = ("patient", "exam", "scans", "status", "marks", "largest", "score", "review")


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    flags = ["--no-first-run", *(f"--disable-{name}" for name in DISABLED_FEATURES)]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


def open_report(page, cohort, title=None):
    """Load the list, and then open the exam with this patient id or exam id."""
    page.goto((cohort / "report/index.html").as_uri())
    page.locator("#exams").wait_for()
    if title:
        page.get_by_role("link", name=title, exact=True).click()
        wait_for_heading(page, title)


def wait_for_heading(page, text):
    page.get_by_role("heading", name=text, exact=True).wait_for()


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def read_column(page, name):
    return page.locator(f"#exams td:nth-child({LIST_COLUMNS.index(name) + 1})").all_text_contents()


def read_verdicts(page, selector="#marks article"):
    return page.locator(selector).evaluate_all("cards => cards.map(card => card.dataset.verdict)")


def save_review(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return read_table(path, text=["scan_id", "reason"], labels=["label"], optional=["reason"])


def make_exams(count):
    """Return exams with 0 to 4 marks. Of each 100, one failed and one is incomplete."""
    rng, numbers = np.random.default_rng(0), np.arange(count)
    statuses = np.select([numbers % 100 == 0, numbers % 100 == 1], ["failed", "incomplete"], "ok")
    marks, has_failed = rng.integers(0, 5, count), statuses == "failed"
    root = "1.2.826.0.1.3680043.8.498.12345678901234567890123456789"
    scans = [
        [
            (f"{2 * n + k:020x}", f"{root}.{n}.{k}", name)
            for k, name in enumerate(["supine", "prone"])
        ]
        for n in numbers
    ]
    targets = [
        [
            [k, 30.123 * mark, -100.123, -300.123, 8.123, mark, 1]
            for mark in range(n)
            for k in (0, 1)
        ]
        for n in range(5)
    ]
    reason = "about 124 mm of the colon is collapsed or absent: rectum 2 mm, sigmoid 122 mm"
    return pd.DataFrame(
        {
            "name": [f"{n:020x}" for n in numbers],
            "patient_id": [f"1.3.6.1.4.1.9328.50.4.{n}" for n in numbers],
            "exam_id": [f"{root}.{n}" for n in numbers],
            "study_date": "2026-01-31",
            "status": statuses,
            "reason": np.where(statuses == "ok", "", reason),
            "marks": np.where(has_failed, np.nan, marks),
            "max_diameter_mm": np.where(has_failed, np.nan, rng.uniform(5, 30, count)),
            "score": np.where(has_failed, np.nan, rng.permutation(count) / count),
            "scans": scans,
            "targets": [json.dumps(targets[n], separators=(",", ":")) for n in marks],
        }
    ).sample(frac=1, random_state=0)


def write_list(directory, exams):
    """Write a report that has the list of `exams`, and no other pages."""
    header = {"id": "0", "name": directory.name, "provenance": "", "threshold": ""}
    (directory / "report").mkdir(exist_ok=True)
    (directory / "report/index.html").write_bytes(encode_index_page(exams, header))
