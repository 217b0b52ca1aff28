"""The ingest stage: read a source, and decide whether it may replace the stored volume."""

import os
from dataclasses import asdict, replace

import numpy as np

from mtdist import colon
from mtdist.errors import InputError
from mtdist.imaging import NOT_SCANNED, Scan, ScanSource, Volume, read_scan
from mtdist.incremental.config import compute_ingest_key
from mtdist.incremental.exclusion import compute_voxels_digest
from mtdist.incremental.manifest import resolve_links
from mtdist.incremental.planner import PlanReason
from mtdist.incremental.scan_workspace import ScanWorkspace
from mtdist.incremental.tasks import SourceFragment
from mtdist.schema import ReasonCode, Stage
from mtdist.storage.cohort.records import IngestResult

# A source that has one of these problems is worse than a stored volume that lacks it.
_IMAGE_QUALITY_CODES = {
    ReasonCode.BLANK_SLICES,
    ReasonCode.INVALID_INTENSITIES,
    ReasonCode.LOW_RESOLUTION,
    ReasonCode.NOISE,
    ReasonCode.NO_DISTENDED_COLON,
    ReasonCode.PROJECTION,
}


class ExcludedVoxelsError(Exception):
    """The source holds a removed patient's volume. The argument is its digest."""


def run_ingest(workspace: ScanWorkspace) -> IngestResult | None:
    """Read the source, and store its volume unless the same voxels are stored already.

    Returns
    -------
    IngestResult or None
        None if the scan is skipped for a better reconstruction.

    Raises
    ------
    InputError
        If the source cannot be read, conflicts with the stored volume, or is worse than it.
    ExcludedVoxelsError
        If the source names no patient and holds a removed patient's voxels.
    """
    task, record, previous = workspace.task, workspace.record, workspace.record.ingest
    if not task.fragments or not task.discovered:
        raise InputError("its files are missing")
    source = _join_fragments(task.fragments)
    scan = read_scan(source)
    voxels_digest = compute_voxels_digest(workspace.cohort, scan.digest)
    if not previous and not source.patient_id and voxels_digest in workspace.config.excluded_voxels:
        raise ExcludedVoxelsError(voxels_digest)

    origins = _list_origins(workspace, source)
    is_unchanged = previous is not None and previous.digest == scan.digest
    if previous and not is_unchanged:
        if origins.isdisjoint(record.origins):
            raise InputError(
                "another source holds different content under this id. Give it its own scan_id in "
                "a manifest, or first run `mtdist remove --scan`",
                ReasonCode.SOURCE_CONFLICT,
            )
        # Unchanged files give other voxels when a newer reader corrects them.
        is_reread = record.is_volume_corrupt or task.plan.reason == PlanReason.OUTDATED
        if not is_reread and (loss := _find_loss(workspace, previous, scan, source)):
            raise InputError(f"{loss}. To accept that source, first run `mtdist remove --scan`")
        record.invalidate_from(Stage.INGEST)
        record.origins, record.position, record.identity = [], "", None
        record.set_patient("", "")
    if previous and previous.slice_numbers != scan.slice_numbers:
        record.invalidate_from(Stage.CLASSIFY)
    if record.failed_stage == Stage.INGEST or not is_unchanged:
        record.clear_failure()
    record.metadata = asdict(scan.metadata)
    task.apply_names(record)
    record.origins = sorted(origins.union(record.origins))
    record.fingerprint = task.discovered.fingerprint
    record.change_stamp = task.discovered.change_stamp

    bounds_mm = scan.volume.geometry.bounds_mm.round(3).ravel().tolist()
    record.skipped_for = ""
    if not previous and task.preferred and task.preferred.covers_bounds(bounds_mm):
        record.skipped_for = task.preferred.scan_id
        return None

    workspace.volume = scan.volume
    files = previous.files if previous and is_unchanged and not record.is_volume_corrupt else {}
    record.is_volume_corrupt, record.source_problem = False, None
    if not files:
        workspace.start_volume_write()
    return IngestResult(
        key=compute_ingest_key(record.fingerprint, record.change_stamp),
        files=files,
        problems=scan.problems,
        notes=scan.notes,
        digest=scan.digest,
        bounds_mm=bounds_mm,
        slice_numbers=scan.slice_numbers,
    )


def _join_fragments(fragments: list[SourceFragment]) -> ScanSource:
    sources = [fragment.source for fragment in fragments]
    series = {each.original_id if each.source.kind == "dicom" else "" for each in fragments}
    if len(series) > 1:
        raise InputError(
            f"different content has one id: {len(series)} series or images use it. Give each its "
            "own scan_id in a manifest",
            ReasonCode.SOURCE_CONFLICT,
        )
    if len({source.patient_id for source in sources} - {""}) > 1:
        raise InputError(
            "different content has one id: its files belong to different patients",
            ReasonCode.PATIENT_CONFLICT,
        )
    return replace(
        sources[0],
        files=tuple(file for source in sources for file in source.files),
        roots=tuple(sorted({root for source in sources for root in source.roots})),
        damaged=tuple(file for source in sources for file in source.damaged),
    )


def _list_origins(workspace: ScanWorkspace, source: ScanSource) -> set[str]:
    """Return the digests of the scan's sources, and of its directories or image files."""
    paths = source.files if source.kind == "image" else map(os.path.dirname, source.files)
    return {
        workspace.cohort.compute_digest("origin", resolve_links(path))
        for path in {*paths, *source.roots}
    }


def _find_loss(
    workspace: ScanWorkspace, previous: IngestResult, scan: Scan, source: ScanSource
) -> str:
    """Describe how a changed source is worse than the stored volume, or return ""."""
    stored = workspace.volume
    stored = Volume(stored.hu[:], stored.geometry)
    stored_codes = {problem.code for problem in previous.problems}
    new_problems = [problem for problem in scan.problems if problem.code not in stored_codes]
    stored_count, new_count = (
        np.count_nonzero(volume.hu != NOT_SCANNED) for volume in (stored, scan.volume)
    )
    # A series keeps its identity, but an image file may have been replaced by another scan.
    is_same_scan = source.kind == "dicom" or _has_same_voxels(scan.volume, stored)
    if is_same_scan and new_count < 0.999 * stored_count:
        return f"it now holds only {new_count / stored_count:.0%} of the stored voxels"
    # Late slices can leave a gap in a series that is nevertheless longer than before.
    if is_same_scan and new_count > 1.001 * stored_count:
        return ""
    if not new_problems:
        problems = colon.find_lumen(scan.volume).problems
        if problems := [problem for problem in problems if problem.code in _IMAGE_QUALITY_CODES]:
            stored_codes = {problem.code for problem in colon.find_lumen(stored).problems}
            new_problems = [problem for problem in problems if problem.code not in stored_codes]
    return new_problems[0] if new_problems else ""


def _has_same_voxels(first: Volume, second: Volume) -> bool:
    """Return whether one volume is a part of the other, judged by a sample of soft tissue."""
    indices = np.random.default_rng(0).integers(first.geometry.shape, size=(20_000, 3))
    other_indices = np.rint(second.geometry.to_index(first.geometry.to_mm(indices))).astype(int)
    is_inside = ((other_indices >= 0) & (other_indices < second.geometry.shape)).all(axis=1)
    values = first.hu[tuple(indices[is_inside].T)]
    other_values = second.hu[tuple(other_indices[is_inside].T)]
    is_tissue = (values > -500) & (other_values != NOT_SCANNED)
    return bool(is_tissue.any() and (values == other_values)[is_tissue].mean() > 0.5)
