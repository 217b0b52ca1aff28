"""The task that runs on a worker: one scan's planned stages, with its volume kept in memory."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from mtdist._numeric.threads import split_range
from mtdist.errors import InputError
from mtdist.incremental.config import RunConfig
from mtdist.incremental.ingest import ExcludedVoxelsError, run_ingest
from mtdist.incremental.scan_workspace import ScanWorkspace
from mtdist.incremental.stages import run_classify, run_detect, run_render, run_score
from mtdist.incremental.tasks import ScanOutcome, ScanTask
from mtdist.schema import Problem, ReasonCode, Stage
from mtdist.storage.cohort.records import STAGES, StageResult
from mtdist.storage.cohort.scans import CorruptResultError
from mtdist.storage.cohort.status import CORRUPT_VOLUME
from mtdist.storage.file_store import StorageError
from mtdist.storage.volumes import CHUNK, DamagedVolume

StageCallback = Callable[[str, str], None]

_STAGE_FUNCTIONS: dict[Stage, Callable[[ScanWorkspace], StageResult | None]] = {
    Stage.INGEST: run_ingest,
    Stage.DETECT: run_detect,
    Stage.SCORE: run_score,
    Stage.CLASSIFY: run_classify,
    Stage.RENDER: run_render,
}
_stage_callbacks: list[StageCallback] = []


def add_stage_callback(callback: StageCallback) -> None:
    """Call `callback(scan_id, stage)` in this process before each stage starts.

    On a cluster, register it in a Dask worker preload. `stage` is a value of `Stage`, "verify", or
    "exam", which comes with the exam's id.
    """
    _stage_callbacks.append(callback)


def notify_stage_callbacks(name: str, stage: str) -> None:
    """Call the registered callbacks."""
    for callback in _stage_callbacks:
        callback(name, stage)


def run_stages(config: RunConfig, task: ScanTask) -> ScanOutcome:
    """Run the planned stages of one scan.

    Parameters
    ----------
    config : RunConfig
        The run's configuration.
    task : ScanTask
        The scan and its plan.

    Returns
    -------
    ScanOutcome
        The record to commit. It holds the error of a scan that failed.

    Raises
    ------
    StorageError
        If the cohort's storage fails, which is not the scan's fault.
    """
    with ThreadPoolExecutor(1) as background:
        workspace = ScanWorkspace(config, task, background)
        outcome = ScanOutcome(workspace.record)
        try:
            _run_plan(workspace, outcome)
        except ExcludedVoxelsError as error:
            outcome.excluded_digest = error.args[0]
    if workspace.volume_write:
        workspace.record.results[Stage.INGEST].files["volume"] = workspace.volume_write.result()
    return outcome


def _run_plan(workspace: ScanWorkspace, outcome: ScanOutcome) -> None:
    record, plan = workspace.record, workspace.task.plan
    if plan.verify:
        with _measure_stage(outcome, "verify"):
            outcome.is_invalidated = _invalidate_corrupt_results(workspace)
    if Stage.INGEST in plan.stages and not outcome.is_invalidated:
        _run_stage(workspace, outcome, Stage.INGEST)
    if outcome.is_invalidated or record.failed_stage == Stage.INGEST or record.skipped_for:
        return
    for stage in workspace.config.stages[1:]:
        is_invalidated_by_ingest = Stage.INGEST in plan.stages and stage not in record.results
        is_due = stage in plan.stages or is_invalidated_by_ingest
        if is_due and not _run_stage(workspace, outcome, stage):
            return


def _run_stage(workspace: ScanWorkspace, outcome: ScanOutcome, stage: Stage) -> bool:
    """Run one stage, store its result or its failure in the record, and return its success."""
    record = workspace.record
    try:
        with _measure_stage(outcome, stage):
            result = _STAGE_FUNCTIONS[stage](workspace)
    except (StorageError, ExcludedVoxelsError):
        raise
    except DamagedVolume:
        outcome.is_invalidated, record.is_volume_corrupt = not record.is_volume_corrupt, True
        if stage != Stage.RENDER:
            record.set_failure(stage, CORRUPT_VOLUME)
    except CorruptResultError:
        record.set_failure(stage, Problem(ReasonCode.NOT_SCORED, "a stored result was corrupt"))
        outcome.is_invalidated = _invalidate_corrupt_results(workspace)
    except Exception as error:
        record.set_failure(stage, describe_error(error, stage))
    else:
        if result is None:
            return False
        if stage != Stage.INGEST:
            keys = workspace.config.compute_stage_keys(record, workspace.task.overrides.key)
            result.key = keys[stage]
            record.invalidate_from(stage)
            record.clear_failure()
        record.results[stage] = result
        return True
    return False


def _invalidate_corrupt_results(workspace: ScanWorkspace) -> bool:
    """Read every stored file, invalidate each stage that fails its checksum, and say if any did."""
    record, directory = workspace.record, workspace.directory
    result_count, was_volume_corrupt = len(record.results), record.is_volume_corrupt
    for stage in STAGES[1:]:
        try:
            for name in record.results.get(stage, StageResult()).files.values():
                directory.read_bytes(name)
        except CorruptResultError:
            record.invalidate_from(stage)
    if volume_name := record.files.get("volume"):
        try:
            hu = directory.open_volume(volume_name).hu
            for start, stop in split_range(hu.shape[0], 3 * CHUNK[0]):
                hu[start:stop]
        except DamagedVolume:
            record.is_volume_corrupt = True
        else:
            record.is_volume_corrupt = False
    return len(record.results) < result_count or record.is_volume_corrupt != was_volume_corrupt


@contextmanager
def _measure_stage(outcome: ScanOutcome, stage: str) -> Iterator[None]:
    notify_stage_callbacks(outcome.record.scan_id, stage)
    start_time = time.perf_counter()
    yield
    outcome.stage_seconds[str(stage)] = time.perf_counter() - start_time


def describe_error(error: Exception, stage: str) -> Problem:
    """Return the problem of a scan or exam whose stage raised `error`."""
    if isinstance(error, InputError):
        return Problem(error.code, str(error))
    if isinstance(error, MemoryError):
        return Problem(ReasonCode.OUT_OF_MEMORY, f"{stage} ran out of memory")
    # The text of an OSError holds a path, which may name the patient.
    detail = error.strerror if isinstance(error, OSError) else error
    return Problem(
        ReasonCode.INTERNAL_ERROR, f"{stage} failed with {type(error).__name__}: {detail}"
    )
