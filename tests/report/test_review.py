"""Deciding, keeping, saving and loading a review, in Chromium."""

import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import mtdist
from mtdist.pipeline.labelled import label_cohort
from mtdist.report.review import match_decisions
from mtdist.schema import POSITION_COLUMNS
from tests.report.browser import (
    click_button,
    open_report,
    read_column,
    read_verdicts,
    save_review,
    wait_for_heading,
)
from tests.report.conftest import desktop_only


@pytest.fixture(scope="module")
def reruns(study, tmp_path_factory):
    """Copies of a one-scan cohort: at first, with a higher threshold, and with other candidates."""
    directory = tmp_path_factory.mktemp("reruns")

    def run_copy(name, **options):
        mtdist.run(
            study.source / "2.nii", directory / "cohort", manifest=study.manifest[2:], **options
        )
        return shutil.copytree(directory / "cohort", directory / name)

    first = run_copy("first")
    findings = mtdist.Cohort(first).read_scan_findings("007")
    assert findings["marked"].sum() == 3
    threshold = findings["score"][1:3].mean()
    rescored = run_copy("rescored", threshold=threshold)
    # The first mark moves by 1.7 mm, and the third is no longer a candidate.
    candidates = findings[["scan_id", *POSITION_COLUMNS]].drop(index=2)
    candidates.loc[0, "z_mm"] += 1.7
    moved = run_copy("moved", candidates=candidates, threshold=False)
    return SimpleNamespace(first=first, rescored=rescored, moved=moved, threshold=threshold)


def install_report(source, target):
    shutil.copytree(source / "report", target / "report", dirs_exist_ok=True)
    return target


def decide_marks(page, *names):
    for card, name in zip(page.locator("#marks article").all(), names, strict=False):
        click_button(card, name)


def test_saved_review_labels_only_the_decided_candidates(page, study, tmp_path):
    open_report(page, study.cohort, study.patient)
    decide_marks(page, "Accept")
    page.locator("#marks select").nth(1).select_option("fold")
    page.reload()
    wait_for_heading(page, study.patient)
    assert read_verdicts(page)[:3] == ["accepted", "rejected", ""]
    review = save_review(page, path := tmp_path / "review.csv")
    assert "\"'=1+1" in path.read_text(encoding="utf-8")
    assert set(zip(review["label"], review["reason"], strict=True)) == {(1, ""), (0, "fold")}

    exam = mtdist.Cohort(study.cohort).read_exam(study.patient, study.patient)
    views = pd.concat(exam.findings.values()).query("marked").set_index(["scan_id", "candidate"])
    labels = dict(zip(exam.lesions["lesion_id"], [1, 0], strict=False))
    table = label_cohort(study.cohort, labels=path).table.set_index(["scan_id", "candidate"])
    assert table["label"].to_dict() == views["lesion_id"].map(labels).dropna().to_dict()

    page.click("#clear")
    assert not any(read_verdicts(page))
    page.set_input_files("#review-file", path)
    expect(page.locator("#message")).to_contain_text(f"Loaded {len(review)} decisions")
    pd.testing.assert_frame_equal(save_review(page, tmp_path / "again.csv"), review)


@desktop_only
def test_load_reads_spreadsheet_dialect_and_rejects_invalid_files(page, reruns, tmp_path):
    open_report(page, reruns.first, "other")
    marks = mtdist.Cohort(reruns.first).read_scan_findings("007")[:2].assign(label=[0, 1])
    marks = pd.concat([marks, marks[:1].assign(scan_id="gone")])
    for table, message, verdicts in [
        (marks.assign(label=[0, 7, 0]), 'row 3: label must be 1 or 0, got "7"', ["", "", ""]),
        (marks.drop(columns="z_mm"), "no column z_mm", ["", "", ""]),
        (marks[2:], "no decision on a scan of this cohort", ["", "", ""]),
        (marks, "Loaded 2 decisions. Left out 1 row of", ["rejected", "accepted", ""]),
    ]:
        table.to_csv(path := tmp_path / "a.csv", sep=";", decimal=",", encoding="utf-8-sig")
        page.set_input_files("#review-file", path)
        expect(page.locator("#message")).to_contain_text(message)
        assert read_verdicts(page) == verdicts


@desktop_only
def test_candidate_below_threshold_can_be_accepted(page, study, tmp_path):
    open_report(page, study.cohort, study.patient)
    worst = mtdist.Cohort(study.cohort).read_scan_findings(study.prone).iloc[-1]
    page.get_by_label("Scan", exact=True).select_option("scan-1")
    page.get_by_label("Near slice").fill(str(worst["slice_number"]))
    more_button = page.get_by_role("button", name="Show more candidates")
    while more_button.is_enabled():
        more_button.click()
    position = ", ".join(f"{mm:.1f}" for mm in worst[POSITION_COLUMNS])
    card = page.locator("#candidates article", has_text=position)
    is_paired = card.locator(".view .accept").count()
    click_button(card, "Accept only prone" if is_paired else "Accept")
    page.reload()
    expect(card).to_have_attribute("data-verdict", "accepted")
    save_review(page, path := tmp_path / "review.csv")
    table = label_cohort(study.cohort, labels=path).table
    expected = [[study.prone, worst["candidate"], 1]]
    assert table[["scan_id", "candidate", "label"]].values.tolist() == expected


def test_decision_follows_moved_mark_and_orphan_can_be_dropped(page, reruns, tmp_path, caplog):
    open_report(page, install_report(reruns.first, tmp_path), "other")
    decide_marks(page, "Accept", "Reject", "Accept")
    save_review(page, old_path := tmp_path / "old.csv")
    open_report(page, install_report(reruns.moved, tmp_path), "other")
    moved_card = page.locator("article", has_text="1.7 mm from here")
    expect(moved_card).to_have_attribute("data-verdict", "accepted")
    assert "1 earlier decision with no matching candidate" in page.inner_text("#orphans")
    click_button(moved_card, "Accept")
    assert len(save_review(page, new_path := tmp_path / "new.csv")) == 3
    for path in (old_path, new_path, [old_path, new_path]):
        table = label_cohort(reruns.moved, labels=path).table
        assert table[["candidate", "label"]].values.tolist() == [[0, 1], [1, 0]]
    assert "no candidate nearby are left out: 1" in caplog.text

    click_button(page, "Drop")
    assert len(save_review(page, new_path)) == 2 and page.inner_text("#orphans") == ""
    click_button(page, "Undo")
    assert page.locator(".orphan").count() == 1


def test_list_counts_only_current_marks_after_rescoring(page, reruns, tmp_path):
    open_report(page, install_report(reruns.first, tmp_path), "other")
    assert "Threshold: the model's own" in page.inner_text("footer")
    for index in (0, 2):
        click_button(page.locator("#marks article").nth(index), "Reject")
    open_report(page, install_report(reruns.rescored, tmp_path))
    assert f"Threshold: {reruns.threshold:g}," in page.inner_text("#threshold")
    click_button(page, "Not reviewed (1)")
    assert read_column(page, "review") == ["1 of 2 decided · 1 other decision"]
    open_report(page, tmp_path, "other")
    assert read_verdicts(page, "article")[:3] == ["rejected", "", "rejected"]
    decide_marks(page, "Reject", "Accept")
    page.get_by_role("link", name="Exams").click()
    expect(page.get_by_role("button", name="Not reviewed (0)")).to_be_visible()


def test_clear_in_copy_preserves_original(page, reruns, tmp_path):
    open_report(page, reruns.first, "other")
    decide_marks(page, "Accept")
    open_report(page, install_report(reruns.first, tmp_path / "second reader"), "other")
    assert page.inner_text("#cohort-name") == "second reader (from cohort)"
    assert not any(read_verdicts(page))
    click_button(page, "Copy them here")
    assert read_verdicts(page) == ["accepted", "", ""]
    page.click("#clear")
    page.reload()
    expect(page.locator("#progress")).to_have_text("0 of 3 decided")
    open_report(page, reruns.first, "other")
    assert read_verdicts(page) == ["accepted", "", ""]


def test_repeated_accept_stays_accepted(page, reruns):
    second_tab = page.context.new_page()
    for tab in (second_tab, page):
        open_report(tab, reruns.first, "other")
    decide_marks(page, "Accept")
    for key in ("Space", "Enter"):
        page.keyboard.press(key)
        assert read_verdicts(page) == ["accepted", "", ""]
    page.locator("#marks .accept").nth(1).dblclick()
    decide_marks(second_tab, "Accept", "Accept", "Reject")
    for tab in (page, second_tab):
        expect(tab.locator("#progress")).to_have_text("3 of 3 decided")
        assert read_verdicts(tab) == ["accepted", "accepted", "rejected"]


def test_keys_change_nothing_unseen_and_undo_reverts(page, study):
    open_report(page, study.cohort, study.patient)
    first_card = page.locator("#marks article").first
    # Only a strip of the selected card remains below the header.
    first_card.evaluate(
        "card => scrollBy(0, card.getBoundingClientRect().bottom"
        " - document.querySelector('header').offsetHeight - 60)"
    )
    page.keyboard.press("r")
    assert not any(read_verdicts(page))
    expect(first_card).to_be_in_viewport(ratio=0.99)
    for key, verdicts, selected in [
        ("a", ["accepted", ""], "2"),
        ("u", ["", ""], "1"),
        ("u", ["", ""], "1"),
        ("2", ["rejected", ""], "2"),
        ("k", ["rejected", ""], "1"),
        ("a", ["accepted", ""], "2"),
        ("u", ["rejected", ""], "1"),
        ("Delete", ["", ""], "1"),
        ("u", ["rejected", ""], "1"),
    ]:
        page.keyboard.press(key)
        assert read_verdicts(page)[:2] == verdicts
        assert page.inner_text("article.selected .pin") == selected
    assert first_card.locator("select").input_value() == "fold"


@desktop_only
def test_review_is_savable_when_storage_is_full(page, reruns, tmp_path):
    open_report(page, reruns.first, "other")
    page.evaluate(
        """() => {
            for (let size = 2 ** 22, key = 0; size >= 1; key++) {
                try { localStorage[key] = "x".repeat(size); } catch { size /= 2; }
            }
        }"""
    )
    decide_marks(page, "Accept", "Reject")
    assert "does not store them" in page.inner_text("#progress")
    assert save_review(page, tmp_path / "review.csv")["label"].tolist() == [1, 0]


@desktop_only
def test_decisions_of_released_report_are_kept(page, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released/format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cohort = tmp_path / "cohort"
    page.goto((cohort / "report/index.html").as_uri())
    page.get_by_role("link", name="phantom-0020-prone").click()
    page.locator(".finding .accept").first.click()
    page.locator(".finding .reject").last.click()
    with page.expect_download() as download:
        page.click("#save")
    expected = pd.read_csv(download.value.path())

    mtdist.write_cohort_report(cohort)
    copy = install_report(cohort, tmp_path / "copy")
    open_report(page, copy)
    page.click("#clear")
    page.reload()
    assert page.locator("#save").is_disabled()
    open_report(page, cohort, "phantom-0020")
    assert {"accepted", "rejected"} <= set(read_verdicts(page, "article"))
    review = save_review(page, tmp_path / "review.csv")
    columns = [*POSITION_COLUMNS, "diameter_mm", "label"]
    np.testing.assert_allclose(review[columns].astype(float), expected[columns], atol=0.011)


@desktop_only
def test_match_decisions_agrees_with_browser(page, reruns):
    rng, columns = np.random.default_rng(0), [*POSITION_COLUMNS, "diameter_mm"]
    decisions, candidates = (
        pd.DataFrame(rng.uniform(1, 25, (count, 4)), columns=columns).assign(scan_id="a", label=1)
        for count in (300, 20)
    )
    open_report(page, reruns.first)
    expected = page.evaluate(
        """([decisions, candidates]) => {
            const { sources } = matchDecisions(decisions, candidates);
            return decisions.map((d) => candidates.findIndex((c) => sources.get(c)?.includes(d)));
        }""",
        [decisions.to_dict("records"), candidates.to_dict("records")],
    )
    assert match_decisions(decisions, candidates)["row"].tolist() == expected
    assert 50 < expected.count(-1) < 250


def test_label_cohort_prefers_current_decision_and_omits_ambiguous_ones(reruns, caplog):
    mark = mtdist.Cohort(reruns.first).read_scan_findings("007")[:2].assign(label=1)
    earlier = mark[:1].assign(label=0, z_mm=mark["z_mm"] + 2)
    other_earlier = mark[:1].assign(z_mm=mark["z_mm"] - 2)
    table = label_cohort(reruns.first, labels=[earlier, mark]).table
    assert table["label"].tolist() == [1, 1]
    table = label_cohort(reruns.first, labels=pd.concat([earlier, other_earlier, mark[1:]])).table
    assert table["candidate"].tolist() == mark["candidate"][1:].tolist()
    assert "disagree about one candidate" in caplog.text
