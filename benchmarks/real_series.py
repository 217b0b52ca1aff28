"""The real scan as DICOM files."""

import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pydicom

from benchmarks.harness import get_data_directory


@contextmanager
def extract_real_series():
    """Yield a temporary directory with the real series' 387 contiguous slices."""
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(get_data_directory() / "ct" / "tcia_ctc_0518.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        paths = sorted(Path(directory).rglob("*.dcm"))
        for path in paths:
            if pydicom.dcmread(path, stop_before_pixels=True).InstanceNumber < 184:
                path.unlink()
        yield paths[0].parent
