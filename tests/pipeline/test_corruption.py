"""Corruption of a cohort's files is detected, and repaired from the source where necessary."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import zarr

import mtdist
from mtdist.storage.cohort.cohort import Cohort
from tests.pipeline.scans import list_mtimes, read_findings, read_states, read_tables


def flip_bits(path):
    """Corrupt a file as a failing disk would, with no change of size or time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    for offset in range(len(data) // 50, len(data) * 49 // 50, max(len(data) // 50, 1)):
        data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def save_with_semicolons(path):
    path.write_text(path.read_text().replace(",", ";"))


@pytest.fixture
def scan(source, cohort):
    """The directory of scan b, in a cohort that is up to date."""
    mtdist.run(source, cohort, report=False)
    return cohort / Cohort(cohort).get_scan_directory("b").path


def get_shard(scan):
    return next(scan.glob("*.ome.zarr/hu/c/0/0/0"))


@pytest.mark.parametrize("corrupt", [Path.unlink, truncate_file])
@pytest.mark.parametrize(
    "file", ["*/hu/c/0/0/0", "*/zarr.json", "candidates*", "findings*", "record.json"]
)
def test_run_repairs_missing_or_truncated_file(
    source, cohort, scan, expected_tables, corrupt, file
):
    corrupt(next(scan.glob(file)))
    mtdist.run(source, cohort, report=False)
    assert read_tables(cohort) == expected_tables
    assert Cohort(cohort).volume("b").hu[:].min() > -2000 and len(Cohort(cohort).scored("b"))
    assert mtdist.run(source, cohort, report=False).attrs["run"]["planned"] == {}
    assert len(list(scan.iterdir())) == len(Cohort(cohort).read_record("b").files) + 1


@pytest.mark.parametrize("file", ["*/hu/c/0/0/0", "candidates*"])
def test_rescoring_repairs_silent_corruption(source, cohort, scan, strict_model, file):
    scores = read_findings(cohort)["score"]
    flip_bits(next(scan.glob(file)))
    mtdist.run(source, cohort, strict_model, report=False)
    assert set(read_states(cohort).values()) == {"searched"} and read_findings(cohort)[
        "score"
    ].equals(scores)


def test_verify_repairs_silent_corruption(source, cohort, scan, expected_tables):
    flip_bits(get_shard(scan))
    assert mtdist.run(source, cohort, report=False).attrs["run"]["planned"] == {}
    mtdist.run(source, cohort, report=False, verify=True)
    assert Cohort(cohort).volume("b").hu[:].min() > -2000 and read_tables(cohort) == expected_tables


def test_corrupt_volume_without_source_is_reported(
    source, cohort, scan, strict_model, expected_tables
):
    get_shard(scan).unlink()
    reasons = mtdist.score(cohort).set_index("scan_id")["reason"]
    assert read_states(cohort)["b"] == "incomplete" and "volume is damaged" in reasons["b"]
    assert read_tables(cohort)[1] == expected_tables[1]  # they were made while it was intact
    mtdist.score(cohort, strict_model)
    assert read_states(cohort) == {"a": "searched", "b": "failed", "c": "searched"}
    mtdist.run(source, cohort, "starter", report=False)
    assert read_tables(cohort) == expected_tables


@pytest.mark.parametrize("corrupt", [flip_bits, Path.unlink])
def test_volume_without_record_is_kept_and_reported(cohort, scan, corrupt):
    corrupt(scan / "record.json")
    (cohort / "status.csv").unlink()
    for _ in range(2):
        mtdist.score(cohort)
        assert read_states(cohort) == {"a": "searched", "b": "failed", "c": "searched"}
    assert get_shard(scan).exists()
    # Even when the index is lost too, the volume is kept and reported.
    (cohort / "scans.json").unlink()
    statuses = mtdist.score(cohort).set_index("scan_id")
    assert statuses["reason_codes"][f"scans/{scan.name}"] == "missing_record"
    assert get_shard(scan).exists()
    mtdist.forget_scans(cohort, f"scans/{scan.name}")
    assert not scan.exists()


def test_volume_newer_than_restored_record_is_kept(source, cohort, scan):
    old_record = (scan / "record.json").read_bytes()
    mtdist.forget_scans(cohort, "b")
    mtdist.run(source, cohort, report=False)
    (scan / "record.json").write_bytes(old_record)
    mtdist.score(cohort)
    assert get_shard(scan).exists() and read_states(cohort)["b"] == "failed"


def test_corrupt_findings_are_remade_when_paired(source, cohort, scan, expected_tables):
    flip_bits(next(scan.glob("findings*")))
    shutil.rmtree(cohort / "exams")
    assert mtdist.score(cohort).attrs["run"]["done"] == {"classify": 1}
    assert read_tables(cohort) == expected_tables


@pytest.mark.parametrize("edit", [Path.unlink, truncate_file, save_with_semicolons])
def test_cohort_rebuilds_lost_tables_from_records(cohort, scan, edit):
    findings, statuses = Cohort(cohort).findings(), Cohort(cohort).statuses()
    edit(cohort / "findings.csv")
    edit(cohort / "status.csv")
    pd.testing.assert_frame_equal(Cohort(cohort).findings(), findings)
    pd.testing.assert_frame_equal(Cohort(cohort).statuses(), statuses)


def test_record_from_newer_version_is_refused(source, cohort, scan):
    body = json.loads((scan / "record.json").read_text())["record"] | {"later_field": 1}
    checksum = hashlib.sha256(json.dumps(body).encode()).hexdigest()[:16]
    (scan / "record.json").write_text(json.dumps({"checksum": checksum, "record": body}))
    before = list_mtimes(scan)
    with pytest.raises(mtdist.InputError, match="'later_field', which needs a newer mtdist"):
        mtdist.run(source, cohort, report=False)
    assert list_mtimes(scan) == before


@pytest.mark.parametrize("failure_count", [1, 100])
def test_storage_error_is_retried_and_never_blamed_on_scan(
    cohort, scan, strict_model, expected_tables, monkeypatch, failure_count
):
    failures, read_chunk = iter(range(failure_count)), zarr.storage.LocalStore.get

    async def get_or_fail(store, key, *arguments, **options):
        if "/c/" in key and next(failures, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return await read_chunk(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", get_or_fail)
    if failure_count == 1:
        assert mtdist.score(cohort, strict_model)["marks"].tolist() == [0, 0, 0]
    else:
        with pytest.raises(mtdist.InputError, match="Input/output error"):
            mtdist.score(cohort, strict_model)
        assert read_tables(cohort) == expected_tables and Cohort(cohort).state.uses_starter
    assert failure_count > 1 or next(failures, None) is None


def test_run_rewrites_lost_tables_and_starter(source, cohort, scan, expected_tables):
    (cohort / "findings.csv").unlink()
    (cohort / "status.csv").write_text("corrupt")
    truncate_file(cohort / "sources.json")
    truncate_file(Cohort(cohort).model)
    assert mtdist.run(source, cohort, report=False).attrs["run"]["planned"] == {}
    assert read_tables(cohort) == expected_tables
    assert Cohort(cohort).model.read_bytes() == mtdist.storage.model.file.STARTER_MODEL.read_bytes()


def test_copied_cohort_is_verified_once(source, cohort, scan, expected_tables):
    copy = shutil.copytree(cohort, cohort.with_name("copy"), copy_function=shutil.copy)
    for done in ({"verify": 3}, {}):
        assert mtdist.run(source, copy, report=False).attrs["run"]["done"] == done
    assert read_tables(copy) == expected_tables
