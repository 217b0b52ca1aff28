"""A rerun does exactly the work that is out of date."""

import os
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest

import mtdist
from mtdist import colon, imaging
from mtdist.execution.cluster import Cluster
from mtdist.imaging import write_nifti
from mtdist.incremental.driver import RunDriver
from mtdist.pipeline.cohort.history import is_healthy
from mtdist.schema import DETECT_VERSION, INGEST_VERSION
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.model.file import STARTER_MODEL, load_model, save_model
from tests.pipeline.scans import (
    get_status_row,
    list_mtimes,
    make_stage_counts,
    read_findings,
    read_states,
    read_tables,
    run_and_count_stages,
    write_dicom,
)


def test_run_findings_equal_direct_function_calls(phantoms, images, cohort):
    run_and_count_stages(images, cohort)
    for name, rows in read_findings(cohort).groupby("scan_id"):
        volume = imaging.read_scan(imaging.find_scans([images / f"{name}.nii"]).scans[0]).volume
        candidates = colon.detect(volume).candidates
        expected = candidates.join(load_model(STARTER_MODEL).score(volume, candidates))
        expected = expected.sort_values("score", ascending=False, kind="stable")
        columns = ["x_mm", "y_mm", "z_mm", "diameter_mm", "score", "marked"]
        np.testing.assert_allclose(
            rows[columns].astype(float), expected[columns].astype(float), atol=1e-3
        )
        np.testing.assert_array_equal(Cohort(cohort).volume(name).hu[:], phantoms[name].volume.hu)


def test_separate_commands_on_workers_equal_run(images, cohort, client, expected_tables):
    for step in (
        lambda: mtdist.ingest(images, cohort, client),
        lambda: mtdist.detect(cohort, client),
    ):
        statuses = step()
        assert set(statuses["status"]) == {"incomplete"}
        assert statuses["marks"].isna().all() and read_findings(cohort).empty
    assert mtdist.score(cohort, client=client).attrs["run"]["done"] == make_stage_counts(
        3, "score", "classify"
    )
    assert read_tables(cohort) == expected_tables


def test_idle_run_starts_no_cluster_and_opens_no_source(images, cohort, monkeypatch):
    run_and_count_stages(images, cohort, report=True)
    before = list_mtimes(cohort)
    monkeypatch.setattr("mtdist.incremental.source_index.read_header", None)
    monkeypatch.setattr(RunDriver, "_preload_modules", None)
    with Cluster(workers=2) as cluster:
        assert run_and_count_stages(images, cohort, report=True, client=cluster) == {}
    assert (
        list_mtimes(cohort).items() - before.items() == list_mtimes(cohort / "runs/000002").items()
    )


def test_run_processes_only_new_and_changed_scans(phantoms, source, cohort):
    run_and_count_stages(source, cohort)
    old = read_findings(cohort).set_index("scan_id")
    shutil.copy(source / "a.nii", source / "d.nii")
    write_nifti(phantoms["c"].volume, source / "b.nii")
    os.utime(source / "c.nii", (1, 1))
    before = list_mtimes(cohort)
    plan = mtdist.run(source, cohort, report=False, dry_run=True)
    assert dict(plan[["scan_id", "why"]].to_numpy()) == {"b": "changed", "c": "changed", "d": "new"}
    assert plan.attrs["up_to_date"] == 1 and list_mtimes(cohort) == before
    assert run_and_count_stages(source, cohort) == make_stage_counts(2) | {"ingest": 3}
    new = read_findings(cohort).set_index("scan_id")
    for scan, original in ("aa", "bc", "cc", "da"):
        assert new["score"][[scan]].tolist() == old["score"][[original]].tolist()
    assert len(list(cohort.rglob("*.ome.zarr"))) == 4


def test_dry_run_creates_no_cohort(images, cohort):
    assert mtdist.run(images, cohort, dry_run=True)["why"].tolist() == ["new"] * 3
    assert not cohort.exists()


def test_late_slices_complete_series(phantoms, tmp_path, cohort):
    volume, source = phantoms["a"].volume, tmp_path / "dicom"
    late = range(20, 30)
    write_dicom(volume, source / "early", "1.2.3", "P", set(range(len(volume.hu))) - set(late))
    run_and_count_stages(source, cohort)
    assert (
        read_states(cohort) == {"1.2.3": "incomplete"}
        and run_and_count_stages(source, cohort) == {}
    )
    write_dicom(volume, source / "late", "1.2.3", "P", late)
    assert run_and_count_stages(source, cohort) == make_stage_counts(1)
    assert read_states(cohort) == {"1.2.3": "searched"}
    np.testing.assert_array_equal(Cohort(cohort).volume("1.2.3").hu[:], volume.hu)
    rows = read_findings(cohort)
    planes = volume.geometry.to_index(rows[["x_mm", "y_mm", "z_mm"]])[:, 0]
    assert np.abs(len(volume.hu) - rows["slice_number"] - planes).max() <= 0.501


def test_new_model_rescores_without_sources(source, cohort, strict_model, expected_tables):
    run_and_count_stages(source, cohort)
    shutil.rmtree(source)
    done = mtdist.score(cohort, strict_model).attrs["run"]["done"]
    assert done == make_stage_counts(3, "score", "classify")
    assert not read_findings(cohort)["marked"].any()
    assert set(read_states(cohort).values()) == {"searched"}
    assert read_tables(cohort / "runs/000001") == expected_tables


def test_in_memory_model_scores_on_workers(images, cohort, client):
    model = replace(load_model(STARTER_MODEL), threshold=-5.0)
    run_and_count_stages(images, cohort, model=model, client=client)
    assert (
        read_findings(cohort)["marked"].all()
        and run_and_count_stages(images, cohort, model=model) == {}
    )


@pytest.mark.parametrize("on_cluster", [False, True])
def test_model_that_cannot_score_changes_nothing(
    images, cohort, tmp_path, expected_tables, on_cluster, request
):
    run_and_count_stages(images, cohort)
    before, starter = Cohort(cohort).state, load_model(STARTER_MODEL)
    save_model(replace(starter, features=starter.features[1:]), path := tmp_path / "odd.mtdist")
    with pytest.raises(mtdist.InputError, match="odd.mtdist cannot score.*ValueError"):
        run_and_count_stages(
            images,
            cohort,
            model=path,
            client=request.getfixturevalue("client") if on_cluster else None,
        )
    assert read_tables(cohort) == expected_tables and Cohort(cohort).state == before
    assert [path.name for path in (cohort / "models").iterdir()] == [before.model_name]


def test_stage_version_invalidates_stage_and_later_stages(images, cohort, monkeypatch):
    run_and_count_stages(images, cohort)
    monkeypatch.setattr("mtdist.schema.DETECT_VERSION", DETECT_VERSION + 1)
    assert run_and_count_stages(images, cohort) == make_stage_counts(
        3, "detect", "score", "classify"
    )
    monkeypatch.setattr("mtdist.schema.INGEST_VERSION", INGEST_VERSION + 1)
    assert run_and_count_stages(images, cohort) == make_stage_counts(
        3, "ingest"
    )  # the voxels prove the same


def test_failed_scan_is_retried_by_each_run(source, cohort, expected_tables):
    content = (source / "b.nii").read_bytes()
    (source / "b.nii").write_bytes(content[:5000])
    for planned in ({"new": 3}, {"failed": 1}):
        assert mtdist.run(source, cohort, report=False).attrs["run"]["planned"] == planned
        assert read_states(cohort) == {"a": "searched", "b": "failed", "c": "searched"}
        assert set(read_findings(cohort)["scan_id"]) == {"a", "c"}
    assert mtdist.score(cohort).attrs["run"]["planned"] == {}
    (source / "b.nii").write_bytes(content)
    assert run_and_count_stages(source, cohort) == make_stage_counts(1)
    assert read_tables(cohort) == expected_tables


def test_ingest_of_new_content_withdraws_findings(phantoms, source, cohort):
    run_and_count_stages(source, cohort)
    write_nifti(phantoms["c"].volume, source / "b.nii")
    mtdist.ingest(source, cohort)
    assert read_states(cohort)["b"] == "incomplete" and "b" not in set(
        read_findings(cohort)["scan_id"]
    )


def test_conflicting_content_overwrites_nothing(images, tmp_path, cohort, expected_tables):
    run_and_count_stages(images, cohort)
    moved = shutil.copytree(images, tmp_path / "moved")
    assert (
        run_and_count_stages(moved, cohort) == make_stage_counts(3, "ingest")
        and read_tables(cohort) == expected_tables
    )
    (other := tmp_path / "other").mkdir()
    shutil.copy(images / "c.nii", other / "a.nii")
    assert mtdist.run(other, cohort, report=False).attrs["run"]["new_problems"] == {
        "source_conflict": 1
    }
    assert (
        read_states(cohort)["a"] == "incomplete"
        and "different content" in get_status_row(cohort, "a")["reason"]
    )
    assert read_tables(cohort)[1] == expected_tables[1]
    run_and_count_stages([images, other], cohort)
    assert read_tables(cohort)[1] == expected_tables[1]
    assert (
        read_states(cohort)["a"] == "incomplete"
        and "different content" in get_status_row(cohort, "a")["reason"]
    )
    run_and_count_stages(images, cohort)
    assert read_tables(cohort) == expected_tables
    mtdist.forget_scans(cohort, "a")
    assert (
        run_and_count_stages(other, cohort) == make_stage_counts(1)
        and read_states(cohort)["a"] == "searched"
    )


def test_oversized_scan_fails_from_header(source, cohort):
    header = nibabel.load(source / "a.nii").header
    header.set_data_shape((4096, 4096, 4096))
    (source / "a.nii").write_bytes(header.binaryblock + bytes(4))
    run_and_count_stages(source, cohort)
    assert read_states(cohort) == {"a": "failed", "b": "searched", "c": "searched"}
    assert get_status_row(cohort, "a")["reason_codes"] == "too_large"


def test_unreadable_file_makes_run_unhealthy(source, cohort):
    (source / "lost.nii").symlink_to(source / "nowhere")
    for _ in range(2):
        statuses = mtdist.run(source, cohort, report=False)
        assert statuses.attrs["run"]["unreadable_files"] == 1 and not is_healthy(statuses.head(0))


def test_many_headers_are_read_on_workers(phantoms, tmp_path, cohort, client, monkeypatch):
    for name, scan in phantoms.items():
        write_dicom(scan.volume, tmp_path / "dicom" / name, f"1.{ord(name)}", name)
    run_and_count_stages(tmp_path / "dicom", tmp_path / "here")
    for name, value in (
        ("MAX_LOCAL_HEADERS", 0),
        ("HEADERS_PER_TASK", 25),
        ("HEADER_BATCH_SIZE", 100),
    ):
        monkeypatch.setattr(f"mtdist.incremental.source_index.{name}", value)
    # Only this process loses the function, so the run succeeds only if workers read every header.
    monkeypatch.setattr("mtdist.incremental.source_index.read_header", None)
    run_and_count_stages(tmp_path / "dicom", cohort, client=client)
    assert read_tables(cohort) == read_tables(tmp_path / "here") and len(read_states(cohort)) == 3


def test_cohort_inside_source_is_not_searched(source):
    for _ in range(2):
        statuses = mtdist.run(source, source / "cohort", report=False)
        assert len(statuses) == 3 and statuses.attrs["run"]["skipped_files"] == {}


def test_unusual_ids_round_trip_through_tables(images, tmp_path, cohort):
    (source := tmp_path / "odd").mkdir()
    for name in (
        " lead",
        "trail ",
        "NA",
        "007",
        "=1+1",
        "'=1",
        "'a",
        'a,"b"',
        "l\nn",
        "e\u0301",
        " ",
    ):
        (source / f"{name}.nii").write_bytes(b"not an image")
    first, second = (mtdist.ingest(source, cohort)["scan_id"].tolist() for _ in range(2))
    assert first == second and len(first) == 11
    assert [Cohort(cohort).read_record(scan_id).scan_id for scan_id in first] == first


def test_same_files_under_new_ids_log_warning(source, cohort, caplog):
    mtdist.ingest(source, cohort)
    assert not caplog.text
    assert len(mtdist.ingest(source.parent, cohort, dry_run=True)) == 3
    assert "3 of the new scans are files that the cohort has under another id" in caplog.text


def test_file_sources_are_listed_again_for_retry(source, cohort):
    (source / "c.nii").write_bytes(b"not an image")
    for planned in ({"new": 3}, {"failed": 1}):
        statuses = mtdist.run(sorted(source.iterdir()), cohort, report=False)
        assert statuses.attrs["run"]["planned"] == planned and read_states(cohort)["c"] == "failed"


def test_diff_lists_gained_and_lost_marks(phantoms, source, cohort, strict_model):
    marks = mtdist.run(source, cohort, report=False).set_index("scan_id")["marks"]
    with pytest.raises(mtdist.InputError, match="no two finished runs"):
        mtdist.diff(cohort)
    run_and_count_stages(source, cohort)
    assert mtdist.diff(cohort).empty
    run_and_count_stages(source, cohort, model=strict_model)
    table = mtdist.diff(cohort).set_index("patient_id")
    assert table["lost"].to_dict() == marks.to_dict() and not table["gained"].any()

    # As many marks as before, but elsewhere, are both lost and gained.
    volume = phantoms["a"].volume
    shifted = replace(volume.geometry, origin_zyx_mm=np.add(volume.geometry.origin_zyx_mm, 512))
    write_nifti(replace(volume, geometry=shifted), source / "a.nii")
    (source / "b.nii").write_bytes(b"")
    mtdist.forget_scans(cohort, "b")
    run_and_count_stages(source, cohort, model="starter")
    table = mtdist.diff(cohort, 1).set_index("patient_id")
    assert list(table.index) == ["a", "b"]
    assert table["lost"].tolist() == marks[["a", "b"]].tolist()
    assert table["gained"]["a"] == table["marks_after"]["a"] > 0
    assert table["status_after"]["b"] == "failed"


def test_cohort_at_url_gives_same_tables(images, tmp_path, strict_model, expected_tables):
    url = f"memory://{tmp_path.name}/cohort"
    mtdist.run(images, url, strict_model, report=False)
    assert run_and_count_stages(images, url, model="starter") == make_stage_counts(
        3, "score", "classify"
    )
    assert run_and_count_stages(images, url) == {}
    stored = Cohort(url)
    assert [
        stored.store.read(name).decode() for name in ("status.csv", "findings.csv")
    ] == expected_tables
    mtdist.remove_patients(url, "b")
    assert mtdist.run(images, url)["scan_id"].tolist() == ["a", "c"]
    assert (
        len(stored.store.list_names("scans")) == len(stored.store.list_names("report/scans")) == 2
    )
