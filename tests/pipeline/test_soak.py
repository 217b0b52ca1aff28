"""Fifty kills at seeded moments: of a worker, of the command, or of the whole job."""

import os
import random
import signal
import time
from contextlib import suppress

import mtdist
from mtdist.schema import Stage
from mtdist.storage.cohort.cohort import Cohort
from tests.pipeline.processes import wait_until
from tests.pipeline.scans import FINISHED, read_states, read_tables

KILL_COUNTS = {"worker": 44, "command": 3, "job": 3}
SCAN_COUNT = 12


def list_committed_files(cohort):
    """Return the stored files of each scan that is committed without an error."""
    if not Cohort.is_at(cohort):
        return {}
    records = (
        Cohort(cohort).get_scan_directory(f"s{number}").read_record()
        for number in range(SCAN_COUNT)
    )
    return {each.scan_id: each.files for each in records if each and not each.error}


def test_fifty_random_kills_lose_and_repeat_nothing(processes, images, tmp_path):
    (source := tmp_path / "source").mkdir()
    for number in range(SCAN_COUNT):
        (source / f"s{number}.nii").symlink_to(images / f"{'abc'[number % 3]}.nii")
    mtdist.run(source, tmp_path / "reference", report=False)
    assert set(read_states(tmp_path / "reference").values()) == {"searched"}

    rng = random.Random(7)
    victims = rng.sample(list(KILL_COUNTS), sum(KILL_COUNTS.values()), counts=KILL_COUNTS.values())
    # If a cohort is done before the kills are, they go on in a new one.
    while victims:
        cohort = tmp_path / f"cohort{len(processes.started)}"
        first_seen = {}  # of each finished scan: its files, and how many stages had begun by then
        command = None
        while command is None or command.returncode < 0 or len(first_seen) < SCAN_COUNT:
            command = processes.start_run(source, cohort, "--workers", 2)
            # A scan whose worker is killed repeatedly may fail, until the next run.
            had_victims = bool(victims)
            kill_at_random(processes, command, victims, rng)
            command.wait_for_exit(*FINISHED, -signal.SIGKILL)
            assert had_victims or len(list_committed_files(cohort)) == SCAN_COUNT
            for scan, files in list_committed_files(cohort).items():
                first_seen.setdefault(scan, (files, len(processes.list_events())))

        # A task that Dask repeated may have left files, which the next run deletes.
        assert mtdist.run(source, cohort, report=False).attrs["run"]["planned"] == {}
        assert read_tables(cohort) == read_tables(tmp_path / "reference")
        assert list_committed_files(cohort) == {
            scan: files for scan, (files, _) in first_seen.items()
        }
        for scan, (_, event_count) in first_seen.items():
            later_events = {event for event, _ in processes.list_events()[event_count:]}
            assert later_events.isdisjoint(f"{scan}.{stage}" for stage in Stage)
        assert len(list(cohort.rglob("*.ome.zarr"))) == SCAN_COUNT
        assert not list(cohort.rglob("*.part"))


def kill_at_random(processes, command, victims, rng):
    """Kill shortly after a few more stages have begun, until the command ends."""
    while victims:
        due_count = len(processes.list_events()) + rng.randint(1, 5)
        wait_until(
            lambda: len(processes.list_events()) >= due_count or command.poll() is not None  # noqa: B023
        )
        time.sleep(rng.uniform(0, 0.03))
        if command.poll() is not None:
            return
        with suppress(ProcessLookupError):  # it has just ended, so this kill does not count
            if victims[-1] == "worker":
                os.kill(processes.list_events()[-1][1], signal.SIGKILL)
            else:
                (os.killpg if victims[-1] == "job" else os.kill)(command.pid, signal.SIGKILL)
            victims.pop()
