"""Remake docs/images/report.png from a phantom: `python -m scripts.report_screenshot`."""

import io
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

import mtdist
from mtdist.imaging import write_nifti
from mtdist.simulate import phantom
from tests.report.browser import click_button, launch_chromium, open_report

OUTPUT_PATH = Path(__file__).parent.parent / "docs" / "images" / "report.png"


def make_cohort(directory):
    rows = []
    for position in ("supine", "prone"):
        scan = phantom(2, position, polyps=3, diameters_mm=(8, 16), tagged=True, collapses=1)
        write_nifti(scan.volume, path := directory / f"{position}.nii")
        rows.append((str(path), f"phantom-{position}", "phantom", position))
    manifest = pd.DataFrame(rows, columns=["path", "scan_id", "patient_id", "position"])
    mtdist.run(directory, directory / "study", manifest=manifest)
    return directory / "study"


def write_screenshot(cohort):
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        open_report(page, cohort, "phantom")
        click_button(page.locator("#marks article").first, "Accept")
        screenshot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    screenshot.quantize(method=Image.Quantize.MEDIANCUT, kmeans=2).save(OUTPUT_PATH, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        write_screenshot(make_cohort(Path(temp_directory)))
