"""Large cohorts.

Scaling is `run` with its report on compact phantoms, on a cluster that is already up and warm.
The large cohorts are NIfTI files of 16 x 16 x 16 voxels in one directory, each ingested by its own
task. To keep this short, they then get copies of one phantom's results in place of a search, and
a `run` writes their tables and report. Memory is the peak, over both commands, of the process that
holds the client and the scheduler.
"""

import copy
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import mtdist
from benchmarks.harness import Row, format_seconds
from benchmarks.whole_process import measure_command
from mtdist.imaging import Geometry, Volume, write_nifti
from mtdist.incremental.config import RunConfig, ScoringConfig
from mtdist.schema import Stage
from mtdist.simulate import phantom
from mtdist.storage.cohort.exams import (
    encode_archive,
    get_archive_name,
    read_exam_index,
    read_members,
    write_exam_index,
)
from mtdist.storage.cohort.result_tables import ResultTables, compute_exam_key

COHORT_SIZES = (1_000, 10_000)
PHANTOM_COUNT = 16


def time_run(source, cohort, worker_count):
    with mtdist.Cluster(workers=worker_count) as cluster:
        mtdist.run(sorted(source.iterdir())[:2], f"{cohort}-warm", client=cluster)
        start = time.perf_counter()
        mtdist.run(source, cohort, client=cluster)
        return time.perf_counter() - start


def write_small_scans(directory, count):
    directory.mkdir()
    hu = np.random.default_rng(0).integers(-1000, 100, (16, 16, 16), np.int16)
    write_nifti(Volume(hu, Geometry(hu.shape, (1, 1, 1), (0, 0, 0))), directory / "0.nii")
    data = (directory / "0.nii").read_bytes()
    for number in range(1, count):
        (directory / f"{number}.nii").write_bytes(data)


def replace_id(table, old_id, new_id):
    return table.replace(f"\n{old_id},".encode(), f"\n{new_id},".encode())


def copy_scan_results(donor, donor_id, cohort, config):
    """Give every scan the later stages of one of the donor's, under the keys that `run` expects."""
    original, donor_directory = donor.read_record(donor_id), donor.get_scan_directory(donor_id)
    findings = donor_directory.read_bytes(original.files["findings"])
    for scan_id in cohort.statuses()["scan_id"]:
        record, directory = cohort.read_record(scan_id), cohort.get_scan_directory(scan_id)
        for stage, key in config.compute_stage_keys(record, "").items():
            record.results[stage] = copy.deepcopy(original.results[stage])
            record.results[stage].key = key
        name = directory.write_bytes("findings", replace_id(findings, donor_id, scan_id))
        record.classify.files["findings"] = name
        for role in original.files.keys() - {"volume", "findings"}:
            os.link(*(each.get_url(record.files[role]) for each in (donor_directory, directory)))
        cohort.commit_record(record)


def copy_exam_results(donor, donor_id, cohort):
    """Give every exam, each of one scan, the result of the donor's."""
    donor_digest = donor.state.compute_exam_digest("", donor_id)
    members = read_members(donor.store, donor_digest)
    summary, summaries = read_exam_index(donor.store)[donor_digest], {}
    old_digest = donor.get_scan_digest(donor_id)
    for scans in ResultTables.from_records(cohort.store, cohort.state).iterate_exams():
        scan_id, scan_digest = scans[0]["scan_id"], scans[0]["scan_digest"]
        copies = {
            name.replace(old_digest, scan_digest): replace_id(data, donor_id, scan_id)
            for name, data in members.items()
        }
        copies["scans.json"] = f'{{"{scan_id}": "{scan_digest}"}}'.encode()
        cohort.store.write(
            name := get_archive_name(scans[0]["exam_digest"]), encode_archive(copies)
        )
        summaries[scans[0]["exam_digest"]] = summary._replace(
            key=compute_exam_key(scans), archive_stamp=cohort.store.get_stamp(name)
        )
    write_exam_index(cohort.store, summaries)


def copy_results(donor, donor_id, location):
    config = RunConfig("", "", Stage.RENDER, ScoringConfig(donor.state.model_digest))
    with mtdist.Cohort.open_for_writing(location, "benchmark") as cohort:
        cohort.update_state(scoring_key=config.scoring.key)
        copy_scan_results(donor, donor_id, cohort, config)
        copy_exam_results(donor, donor_id, cohort)


def measure_scaling(directory):
    (source := directory / "phantoms").mkdir()
    for seed in range(2):
        write_nifti(phantom(seed, size="compact").volume, source / f"p{seed}.nii")
    for number in range(2, PHANTOM_COUNT):
        os.link(source / f"p{number % 2}.nii", source / f"p{number}.nii")
    one, two = (time_run(source, directory / f"workers{count}", count) for count in (1, 2))
    work, peer = (
        f"{PHANTOM_COUNT} phantoms on 2 one-thread workers",
        f"1 worker {format_seconds(one)}",
    )
    return Row(work, format_seconds(two), peer, f"{one / two:.2f}x", "1.8x", one / two >= 1.8)


def measure():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        yield measure_scaling(directory)

        donor = mtdist.Cohort(directory / "workers2")
        file_count = 2 + max(
            len(donor.store.list_stamps(donor.get_scan_directory(scan_id).path))
            for scan_id in donor.statuses()["scan_id"]
        )
        work = "files per scan, with its exam and its report page"
        yield Row(work, str(file_count), target="20", met=file_count <= 20)

        peaks_mb, cpu_seconds = [], []
        for count in COHORT_SIZES:
            source, cohort = directory / f"small{count}", directory / f"cohort{count}"
            write_small_scans(source, count)
            ingest = measure_command("ingest", source, "--cohort", cohort)
            copy_results(donor, "p0", cohort)
            run = measure_command("run", source, "--cohort", cohort)
            peaks_mb.append(max(ingest.main_peak_mb, run.main_peak_mb))
            cpu_seconds.append(ingest.main_cpu_seconds)

        rerun = measure_command("run", source, "--cohort", cohort)
        statuses, process_count = mtdist.status(cohort), len(rerun.child_peaks_mb)
        assert not statuses.attrs["run"]["planned"] and statuses["marks"].count() == count
        yield Row(
            f"`run` with nothing to do, {count:,} scans, whole process",
            format_seconds(rerun.seconds),
            result=f"{process_count} processes started",
            target="10 s, no cluster",
            met=rerun.seconds <= 10 and not process_count,
        )
        growth = peaks_mb[1] / peaks_mb[0]
        yield Row(
            f"client and scheduler memory, {COHORT_SIZES[1]:,} scans",
            f"{peaks_mb[1]:.0f} MB",
            f"{COHORT_SIZES[0]:,} scans {peaks_mb[0]:.0f} MB",
            f"{growth:.2f}x",
            "flat (read as 1.25x)",
            growth <= 1.25,
        )
        cost = (cpu_seconds[1] - cpu_seconds[0]) / (COHORT_SIZES[1] - COHORT_SIZES[0])
        work = "CPU of client and scheduler per task, with its commit"
        yield Row(work, format_seconds(cost), result=f"at most {1 / cost:.0f} scans per second")
