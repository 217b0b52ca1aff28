"""Series in zip archives, at URLs and behind a DICOMDIR."""

import os
import pickle
import shutil
import uuid
import zipfile

import fsspec
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from mtdist.errors import InputError
from mtdist.imaging import find_scans, make_absolute, read_scan
from mtdist.imaging.listing import list_directories
from mtdist.schema import ReasonCode
from tests.imaging.helpers import get_codes, make_slice, read_single_scan, write_series


@pytest.fixture
def expected(tmp_path):
    write_series(tmp_path / "exam/series")
    return read_single_scan(tmp_path / "exam")


@pytest.fixture
def url():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_read_scan_reads_zip_archive(tmp_path, expected):
    archive = shutil.make_archive(tmp_path / "inbox/exam", "zip", tmp_path / "exam")
    for path in (archive, tmp_path / "inbox", f"{archive}/series"):
        (source,) = find_scans([path]).scans
        scan = read_scan(pickle.loads(pickle.dumps(source)))
        assert (scan.digest, scan.problems, scan.metadata) == (
            expected.digest,
            [],
            expected.metadata,
        )
    ((files, _),) = list_directories([os.path.dirname(source.files[0])])
    assert tuple(file.path for file in files) == source.files


def test_read_scan_reports_corrupt_zip_member(tmp_path):
    paths = write_series(tmp_path / "series")
    archive_path = tmp_path / "exam.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        for path in paths:
            archive.write(path, f"Doe\\{path.name}")
    assert read_single_scan(archive_path).problems == []
    data = bytearray(archive_path.read_bytes())
    data[data.index(paths[-1].read_bytes()[-40:]) + 8] ^= 1
    archive_path.write_bytes(data)
    scan = read_single_scan(archive_path)
    assert get_codes(scan) == [ReasonCode.CORRUPT_SLICES]
    assert "Doe" not in scan.problems[0]
    archive_path.write_bytes(data[:-100])
    scans, (skipped,) = find_scans([tmp_path / "exam.zip"])
    assert (scans, skipped.unreadable) == ([], True)
    assert "zip archive is corrupt" in skipped.reason


def test_read_scan_reads_url(tmp_path, expected, url):
    memory = fsspec.filesystem("memory")
    for path in (tmp_path / "exam/series").iterdir():
        memory.pipe(f"{url}/ct/a [1]/{path.name}", path.read_bytes())
    memory.pipe(f"{url}/ct/scan.nii", b"voxels")
    memory.put(shutil.make_archive(tmp_path / "exam", "zip", tmp_path / "exam"), f"{url}/exam.zip")
    for path in (f"{url}/ct/", f"{url}/exam.zip", url):
        scan = read_single_scan(path)
        assert (scan.digest, scan.problems) == (expected.digest, [])
    (source,), (skipped,) = find_scans([f"{url}/ct/"])
    assert (source.roots, skipped.path) == ((f"{url}/ct",), f"{url}/ct/scan.nii")
    assert find_scans([f"{url}/ct"]).scans == [source]
    memory.rm_file(source.files[0])
    assert ReasonCode.CORRUPT_SLICES in get_codes(read_scan(source))
    with pytest.raises(InputError, match="absent"):
        find_scans([f"{url}/absent"])


def test_read_scan_reads_only_files_of_dicomdir(tmp_path, expected):
    tags = {"StudyDate": "20240101", "StudyTime": "1200", "StudyID": "1", "SeriesNumber": 1}
    file_set = FileSet()
    for index in range(8):
        dataset = make_slice([-3, 2, 1 + index], index + 1, StudyInstanceUID="1.2.3", **tags)
        dataset.SOPInstanceUID = uid.generate_uid()
        file_set.add(dataset)
    file_set.write(disc := tmp_path / "disc")
    write_series(disc / "unrelated", SeriesInstanceUID="1.2.9")
    paths = sorted(disc.rglob("IM*"))
    paths[0].rename(paths[0].with_name(f"{paths[0].name.lower()};1"))
    scan = read_single_scan(disc / "DICOMDIR")
    assert (scan.digest, scan.problems) == (expected.digest, [])
    paths[-1].unlink()
    assert get_codes(read_single_scan(disc / "DICOMDIR")) == [ReasonCode.CORRUPT_SLICES]


def test_make_absolute_keeps_urls():
    assert make_absolute("s3://bucket/a//b/") == "s3://bucket/a//b"
    assert make_absolute("memory://") == "memory://"
    assert make_absolute("file:///data/ct/") == os.path.abspath("/data/ct")
    assert make_absolute("~/ct") == os.path.join(os.path.expanduser("~"), "ct")
    assert make_absolute("ct") == os.path.join(os.getcwd(), "ct")
