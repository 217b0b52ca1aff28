import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
from playwright.sync_api import expect

import mtdist
from mtdist.imaging import Volume, write_nifti
from mtdist.simulate import phantom
from tests.conftest import skip_or_fail
from tests.report.browser import CHROMIUM, launch_chromium

DEVICES = {
    "desktop": {"viewport": {"width": 1400, "height": 900}},
    "tablet": {"viewport": {"width": 768, "height": 1024}, "has_touch": True},
}


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A cohort whose ids are full of markup.

    It has an exam with a collapse in each position, a tiny scan, one with no colon, and a file
    that is no image.
    """
    source = tmp_path_factory.mktemp("source")
    study = SimpleNamespace(
        source=source,
        cohort=tmp_path_factory.mktemp("report") / "study",
        supine="</script><img src=x onerror=\"document.title='ran'\">",
        prone='=1+1,"$script" ../é\\',
        patient="<b>A&B</b>",
    )
    pair = {"seed": 1, "size": "compact", "polyps": 4, "collapses": 1, "tagged": True}
    scans = [
        (study.supine, study.patient, "supine", pair),
        (study.prone, study.patient, "prone", pair),
        ("007", "other", "supine", {"seed": 2, "size": "tiny", "polyps": 3}),
    ]
    rows, truths = [], []
    for number, (scan_id, patient_id, position, options) in enumerate(scans):
        scan = phantom(position=position, diameters_mm=(9, 12), **options)
        write_nifti(scan.volume, source / f"{number}.nii")
        rows.append((str(source / f"{number}.nii"), scan_id, patient_id, position))
        truths.append(scan.truth.assign(scan_id=scan_id))
    solid = scan.volume.hu.clip(40, None)
    solid[:, :2] = -1000
    write_nifti(Volume(solid, scan.volume.geometry), source / "solid.nii")
    (source / "<i>broken.nii").write_text("not an image")
    study.manifest = pd.DataFrame(rows, columns=["path", "scan_id", "patient_id", "position"])
    study.truth, study.scans = pd.concat(truths), study.manifest[["scan_id", "patient_id"]]
    mtdist.run(source, study.cohort, manifest=study.manifest)
    return study


@pytest.fixture
def cohort(study, tmp_path):
    """A copy of the study's cohort."""
    return shutil.copytree(study.cohort, tmp_path / "copy")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        skip_or_fail("chromium on PATH")
    expect.set_options(timeout=30_000)
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(params=DEVICES)
def page(browser, request):
    """A tab that fails its test on any script error, or any request that leaves the disk."""
    context, errors = browser.new_context(**DEVICES[request.param]), []
    context.on("weberror", lambda event: errors.append(event.error.stack))
    context.on("console", lambda log: "Content Security" in log.text and errors.append(log.text))
    context.on("request", lambda sent: sent.url.startswith("http") and errors.append(sent.url))
    context.on("dialog", lambda dialog: dialog.accept())
    yield context.new_page()
    context.close()
    assert errors == []


desktop_only = pytest.mark.parametrize("page", ["desktop"], indirect=True)
