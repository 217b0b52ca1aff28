"""From DICOM to findings and report.

Each time is of the whole `mtdist` process, into a new cohort, with the starter model and the
default cluster. The real scan is 512 x 512 x 387, read from the page cache; the twelve scans are
copies of it under other series UIDs. The baseline reads it with SimpleITK and takes nine
whole-volume Gaussian derivatives with SciPy, which is only the start of the usual approach. A first
run starts from a copy of the package that has bytecode, as pip leaves it, and no compiled loops.
The real scan's colon is cut off, so it is searched in full, but each run exits with code 1.
"""

import compileall
import itertools
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from scipy import ndimage

import mtdist
from benchmarks.bench_ingest import read_with_itk
from benchmarks.harness import Row, format_seconds
from benchmarks.real_series import extract_real_series
from benchmarks.whole_process import measure_command

SCANS = 12
READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'


def time_baseline(series):
    start = time.perf_counter()
    hu = SimpleITK.GetArrayFromImage(read_with_itk(series)).astype(np.float32)
    for order in itertools.product(range(3), repeat=3):
        if 1 <= sum(order) <= 2:
            ndimage.gaussian_filter(hu, 1.5, order=order)
    return time.perf_counter() - start


def copy_series(series, directory):
    paths = sorted(series.iterdir())
    uid = pydicom.dcmread(paths[0]).SeriesInstanceUID.encode()
    for number in range(SCANS):
        (copy := directory / str(number)).mkdir(parents=True)
        for path in paths:
            data = path.read_bytes().replace(uid, uid[:-2] + b"%02d" % number)
            (copy / path.name).write_bytes(data)


def time_first_run(series, directory, read_only):
    site, skipped = directory / "site", shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(mtdist.__file__).parent, site / "mtdist", ignore=skipped)
    compileall.compile_dir(site, quiet=1)
    before = []
    if read_only:
        before = ["unshare", "--map-root-user", "--mount", "sh", "-c", READ_ONLY, site]
    environment = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(directory / "cache")}
    return [
        measure_command(
            "run", series, "--cohort", directory / name, prefix=before, codes=(1,), **environment
        ).seconds
        for name in ("first", "second")
    ]


def make_speedup_row(work, ours, peer, target):
    ratio = peer / ours
    theirs = f"baseline {format_seconds(peer)}"
    return Row(work, format_seconds(ours), theirs, f"{ratio:.1f}x", f"{target}x", ratio >= target)


def make_maximum_row(work, value, limit, unit):
    return Row(work, f"{value:.3g} {unit}", target=f"{limit} {unit}", met=value <= limit)


def measure():
    with extract_real_series() as series, tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        runs = [
            measure_command("run", series, "--cohort", directory / f"one{n}", codes=(1,))
            for n in range(4)
        ][1:]
        warm, peer = statistics.median(run.seconds for run in runs), time_baseline(series)
        yield make_speedup_row("the real scan (median of 3)", warm, peer, 3)

        copy_series(series, directory / "many")
        many = measure_command(
            "run", directory / "many", "--cohort", directory / "twelve", codes=(1,)
        )
        assert mtdist.status(directory / "twelve")["reason"].str.contains("cut off").sum() == SCANS
        row = make_speedup_row(f"{SCANS} full-size scans", many.seconds, SCANS * peer, 8)
        row.result += f", {3600 * SCANS / many.seconds:,.0f} scans an hour"
        yield row
        peak = max(peak for run in [*runs, many] for peak in run.child_peaks_mb.values())
        yield make_maximum_row("a worker's peak memory in those runs", peak / 1024, 2, "GB")

        for arguments, limit in (
            (["--help"], 0.3),
            (["status", "--cohort", directory / "twelve"], 1),
        ):
            median = statistics.median(
                measure_command(*arguments, codes=(0, 1)).seconds for _ in range(7)
            )
            yield make_maximum_row(f"`mtdist {arguments[0]}` (median of 7)", median, limit, "s")

        for install_kind, read_only in (("a writable", False), ("a read-only", True)):
            first, second = time_first_run(series, directory / install_kind, read_only)
            work, extra = f"the first run from {install_kind} install", first - warm
            result = f"{extra:.1f} s more; the second took {format_seconds(second)}"
            yield Row(
                work,
                format_seconds(first),
                f"warm {format_seconds(warm)}",
                result,
                "30 s more",
                extra <= 30,
            )
