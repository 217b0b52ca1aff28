"""The report.

The list is opened from disk in headless Chromium, and each action is timed up to the layout that
follows it. Each exam has two scans with long UIDs, and 0 to 4 marks. Images are rendered on one
core, for a full-size phantom with five polyps, and include the previews of its other candidates.
"""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, format_seconds, time_interleaved
from mtdist import colon
from mtdist._numeric.threads import limit_threads
from mtdist.anatomy import trace_colon
from mtdist.report.assets import render_scan_assets
from mtdist.simulate import phantom
from mtdist.storage.model.file import STARTER_MODEL, load_model
from tests.report.browser import launch_chromium, make_exams, write_list

EXAM_COUNT = 10_000
TIME_ACTION = """(action) => {
    const start = performance.now();
    action();
    document.body.offsetHeight;
    return (performance.now() - start) / 1000;
}"""
ACTIONS = {
    "sort it by id": "document.querySelector('th button').click()",
    "search it": "const box = document.querySelector('[type=search]'); box.value = '4.12'; "
    "box.oninput()",
}
ACCEPT_ALL_MARKS = """() => {
    for (const exam of exams) {
        exam.scans.forEach((scan, index) => store.set(scan, JSON.parse(exam.targets)
            .filter((target) => target[0] === index)
            .map((target) => decodeDecision([...target.slice(1, 5), 1]))));
    }
    return store.unstoredScans.size;
}"""


def measure_list():
    exams = make_exams(EXAM_COUNT)
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        times = time_interleaved(3, write=lambda: write_list(Path(directory), exams))
        yield Row(f"write the list of {EXAM_COUNT:,} exams", format_seconds(times["write"]))
        page = browser.new_page()

        def time_opening(work):
            page.goto(Path(directory, "report/index.html").as_uri())
            script = "document.querySelector('#exams').offsetHeight && performance.now() / 1000"
            seconds = page.evaluate(script)
            return Row(work, format_seconds(seconds), target="1 s", met=0 < seconds < 1)

        yield time_opening("open it")
        for work, action in ACTIONS.items():
            seconds = page.evaluate(f"({TIME_ACTION})(() => {{ {action} }})")
            yield Row(work, format_seconds(seconds), target="0.2 s", met=seconds < 0.2)
        assert page.evaluate(ACCEPT_ALL_MARKS) == 0, "the browser's storage is full"
        yield time_opening("open it with every mark decided")


def measure_images():
    volume, detector = phantom(0, size="full", polyps=5).volume, load_model(STARTER_MODEL)
    lumen = colon.find_lumen(volume)
    candidates = colon.find_candidates(volume, lumen)
    findings = candidates.join(detector.score(volume, candidates))
    inputs = volume, lumen.volume, findings, detector, trace_colon(lumen).centerline
    with limit_threads(1):
        size = len(render_scan_assets(*inputs))
        start = time.process_time()
        render_scan_assets(*inputs)
        seconds = time.process_time() - start
    work = f"render a scan's images: {findings['marked'].sum()} marks of {len(findings)} candidates"
    yield Row(work, format_seconds(seconds), "", f"{size / 1e6:.1f} MB", "0.5 s", seconds < 0.5)


def measure():
    yield from measure_list()
    yield from measure_images()
