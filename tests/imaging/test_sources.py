import hashlib
import os
import subprocess
import sys

import pytest
import SimpleITK

from mtdist.errors import InputError
from mtdist.imaging import find_scans
from mtdist.imaging.headers import Header
from mtdist.imaging.listing import SourceFile
from mtdist.imaging.sources import group_scans
from tests.imaging.helpers import write_series


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("x")


def find_scan_ids(*paths, **options):
    return [scan.scan_id for scan in find_scans(paths, **options).scans]


def test_find_scans_names_image_by_relative_path(tmp_path):
    create_files(
        tmp_path, "007.nii.gz", "site/p.1/supine.NRRD", "1.2.840.mhd", os.fsdecode(b"\xe9.mha")
    )
    assert find_scan_ids(f"{tmp_path}/") == ["007", "1.2.840", "\\udce9", "site/p.1/supine"]
    assert find_scan_ids(tmp_path / "site/p.1/supine.NRRD") == ["supine"]


def test_find_scans_lists_each_file_once_despite_links(tmp_path):
    create_files(tmp_path, "b/scan.nii")
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b/up").symlink_to("..")
    (scan,) = find_scans([tmp_path / "b/scan.nii", tmp_path, tmp_path / "b"]).scans
    assert (scan.scan_id, scan.files) == ("b/scan", (str(tmp_path / "b/scan.nii"),))


def test_find_scans_skips_excluded_directory(tmp_path):
    create_files(tmp_path, "scan.nii", "cohort/mask.nii.gz")
    (tmp_path / "alias").symlink_to("cohort")
    assert find_scan_ids(tmp_path, exclude=[tmp_path / "cohort"]) == ["scan"]
    with pytest.raises(InputError, match="cannot also be"):
        find_scan_ids(tmp_path, exclude=[tmp_path])


@pytest.mark.parametrize("path", ["no-such-directory", ""])
def test_find_scans_rejects_missing_source(path):
    with pytest.raises(InputError, match=f"'{path}': No such file"):
        find_scan_ids(path)


def test_find_scans_skips_pipe_and_flags_corrupt_dicom(tmp_path):
    os.mkfifo(tmp_path / "pipe.nii")
    (tmp_path / "slice").write_bytes(bytes(128) + b"DICM")
    assert [entry.unreadable for entry in find_scans([tmp_path]).skipped] == [False, True]


def test_find_scans_flags_unreadable_directory(tmp_path):
    create_files(tmp_path, "open/scan.nii", "closed/scan.nii")
    (tmp_path / "closed").chmod(0)
    script = f"from mtdist.imaging import *; print(find_scans([{str(tmp_path)!r}]))"
    # Without these capabilities, permissions hold for root too.
    setpriv = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    prefix = setpriv if os.geteuid() == 0 else []
    output = subprocess.check_output([*prefix, sys.executable, "-c", script], text=True)
    (tmp_path / "closed").chmod(0o700)
    assert "scan_id='open/scan'" in output
    assert (
        "closed', reason='the directory cannot be read: Permission denied', unreadable=True"
        in output
    )


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr", ".hdr"])
def test_fingerprint_covers_detached_data_file(tmp_path, suffix):
    header = tmp_path / f"a [1]{suffix}"
    SimpleITK.WriteImage(SimpleITK.Image((4, 4, 4), SimpleITK.sitkInt16), header)
    before = find_scans([header])
    assert find_scans([tmp_path]).skipped == []
    os.utime(next(path for path in tmp_path.iterdir() if path != header), (1, 1))
    assert find_scans([header]).scans[0].fingerprint != before.scans[0].fingerprint


def test_fingerprint_changes_when_slice_is_added(tmp_path):
    write_series(tmp_path, range(3))
    before = find_scans([tmp_path])
    assert find_scans([tmp_path]) == before
    write_series(tmp_path, [3], numbers=[4])
    assert find_scans([tmp_path]).scans[0].fingerprint != before.scans[0].fingerprint


def test_fingerprint_keeps_stored_definition():
    files = [SourceFile("/ct/a.nii", "/ct", 5, 7, changed_ns) for changed_ns in (1, 2)]
    first, second = (group_scans([(file, Header("image"))]).scans[0] for file in files)
    expected = hashlib.sha256(b"[('/ct/a.nii', 5, 7)]").hexdigest()[:32]
    assert first.fingerprint == second.fingerprint == expected
    assert first.change_stamp != second.change_stamp


def test_change_stamp_detects_edit_that_keeps_size_and_mtime(tmp_path):
    (path,) = write_series(tmp_path, [0])
    (before,), status = find_scans([tmp_path]).scans, path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the clock may be coarse
        path.write_bytes(path.read_bytes().replace(b"P7", b"P8"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    (after,) = find_scans([tmp_path]).scans
    assert (after.fingerprint, after.patient_id) == (before.fingerprint, "P8")
    assert after.change_stamp != before.change_stamp


def test_find_scans_enters_directories_with_equal_inode_numbers(tmp_path, monkeypatch):
    create_files(tmp_path, "a/scan.nii", "b/scan.nii", "cohort/mask.nii")
    real_stat = os.stat

    def stat_with_one_inode(*args, **kwargs):
        status = real_stat(*args, **kwargs)
        times = {name: getattr(status, name) for name in ("st_mtime_ns", "st_ctime_ns")}
        return os.stat_result((status.st_mode, 256, *status[2:]), times)

    monkeypatch.setattr(os, "stat", stat_with_one_inode)
    assert find_scan_ids(tmp_path, exclude=[tmp_path / "cohort"]) == ["a/scan", "b/scan"]
