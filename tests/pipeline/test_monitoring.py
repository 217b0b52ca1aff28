"""A scheduled run shows a lost archive as a failure, and new problems apart from old ones."""

import shutil

import pytest

import mtdist
from mtdist.pipeline.cohort.history import is_healthy
from tests.pipeline.scans import read_states, read_tables


def empty_directory(path):
    shutil.rmtree(path)
    path.mkdir()


@pytest.mark.parametrize("lose_source", [shutil.rmtree, empty_directory])
def test_lost_source_records_failed_run(source, cohort, lose_source):
    assert is_healthy(mtdist.ingest(source, cohort))
    before = read_tables(cohort)
    lose_source(source)
    for run_number in (2, 3):
        with pytest.raises(mtdist.InputError, match=str(source)):
            mtdist.ingest(source, cohort)
        statuses = mtdist.status(cohort)
        assert (statuses.attrs["run"]["run"], statuses.attrs["run"]["state"]) == (
            run_number,
            "failed",
        )
        assert not is_healthy(statuses) and read_tables(cohort) == before


def test_empty_source_fails_run_after_other_sources_are_done(images, source, cohort, tmp_path):
    (other := tmp_path / "other").mkdir()
    mtdist.ingest([source, other], cohort)  # it has never held a scan, so it is not lost
    empty_directory(source)
    shutil.copy(images / "a.nii", other / "d.nii")
    with pytest.raises(mtdist.InputError, match="held scans and now holds none"):
        mtdist.ingest([source, other], cohort)
    assert set(read_states(cohort)) == {"a", "b", "c", "d"}


def test_run_counts_new_problems_apart_from_old(source, cohort):
    keys = (
        "discovered_scans",
        "vanished_scans",
        "new_vanished_scans",
        "new_problems",
        "old_problems",
    )

    def ingest_and_count():
        run = mtdist.ingest(source, cohort).attrs["run"]
        return [run[key] for key in keys]

    one_invalid = {"corrupt_slices": 1}
    (source / "x.nii").write_bytes(b"not an image")
    assert ingest_and_count() == [4, 0, 0, one_invalid, {}]
    assert ingest_and_count() == [4, 0, 0, {}, one_invalid]
    (source / "a.nii").unlink()
    (source / "y.nii").write_bytes(b"not an image")
    assert ingest_and_count() == [4, 1, 1, one_invalid, one_invalid]
    assert ingest_and_count() == [4, 1, 0, {}, {"corrupt_slices": 2}]
