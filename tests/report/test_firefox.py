"""Keeping and saving a review in Firefox, which has a storage for each local file."""

import shutil
import socket

import pytest
from marionette_driver import By, Wait
from marionette_driver.marionette import Marionette

from mtdist.pipeline.labelled import label_cohort
from tests.conftest import skip_or_fail

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


@pytest.fixture
def firefox(tmp_path):
    if not FIREFOX:
        skip_or_fail("firefox-esr on PATH")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    preferences = {
        "network.dns.disabled": True,
        "browser.download.dir": str(tmp_path),
        "browser.download.folderList": 2,
        # Marionette's defaults relax the rule that isolates local files.
        "security.fileuri.strict_origin_policy": True,
    }
    firefox = Marionette(
        port=port,
        app="fxdesktop",
        bin=FIREFOX,
        headless=True,
        prefs=preferences,
        workspace=str(tmp_path),
        gecko_log=str(tmp_path / "gecko.log"),
    )
    try:
        firefox.start_session({"strictFileInteractability": False})  # the file input is hidden
        firefox.timeout.implicit = 30
        yield firefox
    finally:
        firefox.cleanup()


def test_review_outlasts_restart_and_is_saved_and_loaded(firefox, study, tmp_path):
    def find_element(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector)

    def open_exam(cohort):
        firefox.navigate((cohort / "report/index.html").as_uri())
        firefox.find_element(By.LINK_TEXT, "other").click()
        find_element("#marks article")

    def wait_for_progress(text):
        Wait(firefox, 30).until(lambda _: find_element("#exam-progress").text == text)

    open_exam(study.cohort)
    find_element("#marks article:nth-child(1) .accept").click()
    find_element("#marks article:nth-child(2) .reject").click()
    firefox.restart(in_app=True)
    firefox.timeout.implicit = 30
    open_exam(study.cohort)
    wait_for_progress("2 of 3 decided")
    find_element("#save").click()
    path = tmp_path / "review.csv"
    Wait(firefox, 30).until(lambda _: path.exists() and path.stat().st_size)
    assert sorted(label_cohort(study.cohort, labels=path).table["label"]) == [0, 1]

    shutil.copytree(study.cohort / "report", tmp_path / "copy/report")
    open_exam(tmp_path / "copy")
    wait_for_progress("0 of 3 decided")
    find_element("#review-file").send_keys(str(path))
    wait_for_progress("2 of 3 decided")
