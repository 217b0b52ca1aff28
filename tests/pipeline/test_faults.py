"""Each fault, with real processes. The tables must end up those of a run without faults."""

import json
import os
import shlex
import signal
import sys

import pytest

import mtdist
from mtdist.storage.cohort.cohort import Cohort
from tests.pipeline.processes import PRIVATE_MOUNTS, has_exited, require_private_mounts, wait_until
from tests.pipeline.scans import FINISHED, read_findings, read_states, read_tables


def read_records(cohort):
    return {path: path.read_bytes() for path in cohort.glob("scans/*/record.json")}


def assert_next_run_repairs(images, cohort, expected_tables, scan_count):
    """Check that the next run plans `scan_count` scans, and leaves no trace of the fault."""
    assert (
        sum(mtdist.run(images, cohort, report=False).attrs["run"]["planned"].values()) == scan_count
    )
    assert read_tables(cohort) == expected_tables
    assert len(list(cohort.rglob("*.ome.zarr"))) == 3
    assert [*cohort.rglob("*.part"), *cohort.glob("locks/*")] == []


def test_killed_worker_loses_nothing(processes, images, cohort, expected_tables):
    processes.inject_fault("b.score", "wait")
    command = processes.start_run(images, cohort, "--workers", 2)
    os.kill(processes.wait_for_stage("b.score"), signal.SIGKILL)
    processes.clear_fault("b.score")
    command.wait_for_exit(*FINISHED)
    assert_next_run_repairs(images, cohort, expected_tables, scan_count=0)


def test_crashing_scan_fails_alone(processes, images, cohort, expected_tables):
    processes.inject_fault("a.ingest", "crash")
    # With one worker, the other scans are queued behind it at every crash.
    processes.start_run(images, cohort, "--workers", 1).wait_for_exit(1)
    assert Cohort(cohort).statuses()["reason_codes"][0] == "worker_crash"
    # It was retried alone before it was blamed.
    assert [scan_stage for scan_stage, _ in processes.list_events()].count("a.ingest") > 1
    assert read_states(cohort) == {"a": "failed", "b": "searched", "c": "searched"}
    assert_next_run_repairs(images, cohort, expected_tables, scan_count=1)


def test_hanging_scan_times_out_and_run_continues(processes, source, cohort, expected_tables):
    content = (source / "c.nii").read_bytes()
    mtdist.run(source / "b.nii", cohort, report=False)
    (source / "c.nii").write_bytes(b"quick to refuse, however slow the machine")
    processes.inject_fault("a.detect", "hang")
    processes.start_run(source, cohort, "--workers", 1, "--timeout", 4).wait_for_exit(1)
    codes = Cohort(cohort).statuses().set_index("scan_id")["reason_codes"]
    assert (codes["a"], codes["c"]) == ("timeout", "corrupt_slices")
    (source / "c.nii").write_bytes(content)
    assert_next_run_repairs(source, cohort, expected_tables, scan_count=2)


def test_second_command_is_refused_until_holder_dies(processes, images, cohort, expected_tables):
    processes.inject_fault("c.classify", "wait")
    command = processes.start_run(images, cohort, "--workers", 2)
    processes.wait_for_stage("c.classify")
    wait_until(lambda: len(read_records(cohort)) == 2)
    assert f"process {command.pid}" in processes.start_run(images, cohort).wait_for_exit(2)
    with pytest.raises(mtdist.InputError, match="in use by `mtdist run`"):
        mtdist.remove_patients(cohort, "a")
    assert mtdist.status(cohort).attrs["held_by"]["pid"] == command.pid

    process_tree, done = command.list_process_tree(), read_records(cohort)
    command.kill()
    wait_until(lambda: all(map(has_exited, process_tree)))  # its workers do not outlive it
    status = json.loads(
        processes.start_mtdist("status", "--cohort", cohort, "--json").wait_for_exit(1)
    )
    assert (status["held_by"], status["run"]["state"]) == (None, "killed")
    assert read_states(cohort)["c"] == "incomplete"
    assert_next_run_repairs(images, cohort, expected_tables, scan_count=1)
    assert done.items() < read_records(cohort).items()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_keeps_finished_scans(processes, images, cohort, expected_tables, number):
    processes.inject_fault("c.detect", "wait")
    command = processes.start_run(images, cohort, "--workers", 2)
    processes.wait_for_stage("c.detect")
    wait_until(lambda: len(read_records(cohort)) == 2)
    process_tree = command.list_process_tree()
    os.killpg(command.pid, number)
    output = command.wait_for_exit(128 + number)
    assert f"stopped by {number.name}" in output and "Traceback" not in output
    wait_until(lambda: all(map(has_exited, process_tree)))
    assert read_states(cohort)["c"] == "incomplete"
    assert set(read_findings(cohort)["scan_id"]) == {
        scan_id for scan_id, state in read_states(cohort).items() if state == "searched"
    }
    assert "searched" in read_states(cohort).values()
    assert mtdist.status(cohort).attrs["run"]["state"] == "stopped"
    assert_next_run_repairs(images, cohort, expected_tables, scan_count=1)


def test_killed_scheduler_exits_2_and_late_writes_are_ignored(
    processes, images, cohort, expected_tables
):
    processes.inject_fault("b.score", "wait")
    scheduler = processes.start_scheduler()
    # The worker must outlive its scheduler to write late.
    processes.start_worker("--death-timeout", 600)
    command = processes.start_run(images, cohort, "--scheduler-file", processes.scheduler_file)
    processes.wait_for_stage("b.score")
    scheduler.kill()
    output = command.wait_for_exit(2)
    assert "lost the scheduler" in output and "Traceback" not in output
    assert read_states(cohort)["b"] == "incomplete"
    # The worker goes on with its task, for a run that has ended.
    assert_next_run_repairs(
        images, cohort, expected_tables, scan_count=3 - len(read_records(cohort))
    )
    directory = cohort / Cohort(cohort).get_scan_directory("b").path
    committed_files = set(directory.iterdir())
    processes.clear_fault("b.score")
    wait_until(lambda: len(list(directory.glob("findings-*"))) == 2)
    # Its late files count for nothing, and the next run deletes them.
    assert_next_run_repairs(images, cohort, expected_tables, scan_count=0)
    assert set(directory.iterdir()) == committed_files


def test_full_disk_exits_2(processes, images, tmp_path, expected_tables):
    require_private_mounts()
    (disk := tmp_path / "disk").mkdir()
    run = shlex.join([sys.executable, "-m", "mtdist", "run", str(images), "--no-report"])
    capacity = (
        mtdist.storage.model.file.STARTER_MODEL.stat().st_size + (images / "a.nii").stat().st_size
    )
    script = f"""
        mount -t tmpfs -o size={capacity} tmpfs "$0"
        {run} --cohort "$0/cohort"; echo "first exit $?"
        mount -o remount,size=100m "$0"
        {run} --cohort "$0/cohort"; cp -a "$0/cohort" "$0/.."
    """
    output = processes.start_process(*PRIVATE_MOUNTS, "sh", "-c", script, disk).wait_for_exit(
        *FINISHED
    )
    assert "cannot be written: No space left on device\nfirst exit 2" in output
    assert "Traceback" not in output
    assert read_tables(tmp_path / "cohort") == expected_tables
    assert len(list(tmp_path.glob("cohort/scans/*/*.ome.zarr"))) == 3


def test_workers_that_cannot_see_data_are_refused(
    processes, images, cohort, strict_model, expected_tables
):
    require_private_mounts()
    mtdist.run(images, cohort, report=False)
    processes.start_scheduler()
    # An empty mount point, as where a share is not mounted.
    hide = [*PRIVATE_MOUNTS, "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']
    for hidden, label in ((images, images), (cohort, "the cohort")):
        processes.start_worker(prefix=[*hide, hidden])
        with mtdist.Cluster(scheduler_file=processes.scheduler_file, wait=240) as cluster:
            with pytest.raises(mtdist.InputError, match=f"cannot see {label}"):
                mtdist.run(images, cohort, strict_model, cluster)
            assert read_tables(cohort) == expected_tables
            cluster.client.retire_workers(list(cluster.client.nthreads()))
            wait_until(lambda: not cluster.client.nthreads())
