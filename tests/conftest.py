import os
import subprocess
import sys
import tarfile
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def skip_or_fail(requirement):
    """Skip a test that lacks outside data or a program. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")


@pytest.fixture(scope="session")
def data():
    """The directory of outside test data."""
    directory = os.environ.get("MTDIST_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        skip_or_fail("MTDIST_TEST_DATA, the directory of outside test data")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def real_download(data, tmp_path_factory):
    """The TCIA series as downloaded: 484 files, with 86 slices missing."""
    directory = tmp_path_factory.mktemp("download")
    with tarfile.open(data / "ct" / "tcia_ctc_0518.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def real_scan(real_download, tmp_path_factory):
    """The 387 slices of that series that have no gap."""
    import pydicom

    directory = tmp_path_factory.mktemp("scan")
    for path in real_download.rglob("*.dcm"):
        if pydicom.dcmread(path, stop_before_pixels=True).InstanceNumber >= 184:
            os.link(path, directory / path.name)
    return directory


@pytest.fixture(scope="session")
def mtdist():
    """Run the real command, check its exit code, and return the finished process."""

    def run_command(*arguments, code=0, **options):
        command = [sys.executable, "-m", "mtdist", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, **options)
        assert process.returncode == code, process.stdout + process.stderr
        return process

    return run_command


@pytest.fixture(scope="session")
def client():
    """A real LocalCluster of two one-thread workers, shared by the tests that do it no harm."""
    from mtdist.execution.cluster import Cluster

    with Cluster(workers=2) as cluster:
        yield cluster.client


@pytest.fixture(scope="session")
def labelled_cohort(tmp_path_factory):
    """Six tiny phantom scans of four patients, searched but not scored. Copy it to change it.

    It has the paths `images`, `manifest`, `cohort`, `truth` and `scans`.
    """
    import pandas as pd

    from mtdist.imaging import write_nifti
    from mtdist.pipeline.cohort.run import detect, ingest
    from mtdist.simulate import phantom

    directory = tmp_path_factory.mktemp("labelled")
    tables = {name: directory / f"{name}.csv" for name in ("manifest", "truth", "scans")}
    paths = SimpleNamespace(images=directory / "images", cohort=directory / "cohort", **tables)
    paths.images.mkdir()
    scan_rows, truth = [], []
    for seed, position in [*product(range(4), ["supine"]), *product(range(2), ["prone"])]:
        scan = phantom(seed, position, size="tiny", kinds=["sessile"], diameters_mm=(8, 14))
        name = f"p{seed}-{position}"
        write_nifti(scan.volume, paths.images / f"{name}.nii")
        scan_rows.append({"path": f"{name}.nii", "scan_id": name, "patient_id": f"p{seed}"})
        truth.append(scan.truth.assign(scan_id=name))
    pd.concat(truth).to_csv(paths.truth, index=False)
    pd.DataFrame(scan_rows).to_csv(paths.manifest, index=False)
    pd.DataFrame(scan_rows).drop(columns="path").to_csv(paths.scans, index=False)
    ingest(paths.images, paths.cohort, manifest=paths.manifest)
    detect(paths.cohort)
    return paths
