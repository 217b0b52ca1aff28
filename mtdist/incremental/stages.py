"""The stages after ingest. Each reads its inputs from a workspace, and returns what it stored."""

import numpy as np
import pandas as pd

from mtdist.anatomy.search import search_colon
from mtdist.errors import InputError
from mtdist.evaluation.sizes import classify_size
from mtdist.imaging import Volume, read_mask
from mtdist.incremental.scan_workspace import ScanWorkspace
from mtdist.schema import FINDINGS_DTYPES, OPTIONAL_FINDINGS_DTYPES, POSITION_COLUMNS
from mtdist.storage.cohort.records import ClassifyResult, DetectResult, StageResult
from mtdist.storage.tables import encode_table


def run_detect(workspace: ScanWorkspace) -> DetectResult:
    """Find the lumen, the centerline and the candidates."""
    overrides, record, directory = workspace.task.overrides, workspace.record, workspace.directory
    positions_mm = None if overrides.positions_mm is None else np.array(overrides.positions_mm)
    record.mask_key, record.mask_setting = overrides.mask_key, workspace.config.mask_setting
    mask = _read_user_mask(workspace)
    detection = search_colon(workspace.volume, record.position, mask, positions_mm)
    workspace.candidates = detection.candidates
    workspace.lumen, workspace.centerline = detection.lumen, detection.centerline
    notes = list(detection.notes)
    if overrides.mask_key:
        notes.append("searched within the given mask")
    if positions_mm is not None:
        notes.append("only the given candidates were scored")
    return DetectResult(
        files={
            "candidates": directory.write_table("candidates", workspace.candidates),
            "lumen": directory.write_lumen(workspace.lumen),
            "centerline": directory.write_table("centerline", detection.centerline),
        },
        problems=detection.problems,
        joinable=list(map(str, detection.coverage_problems)),
        notes=notes,
        candidate_count=len(workspace.candidates),
    )


def run_score(workspace: ScanWorkspace) -> StageResult:
    """Score the candidates with the model."""
    workspace.scores = workspace.detector.score(workspace.volume, workspace.candidates)
    return StageResult(
        files={"scores": workspace.directory.write_table("scores", workspace.scores)}
    )


def run_classify(workspace: ScanWorkspace) -> ClassifyResult:
    """Adapt the scores with the library, apply the threshold, and store the findings."""
    record, scoring = workspace.record, workspace.config.scoring
    assert record.ingest
    table = workspace.candidates.join(workspace.scores)
    if scoring.library:
        # Retrieval is slow to import, and most runs have no library.
        from mtdist.incremental.library_scoring import adapt_scan_scores

        adapted = adapt_scan_scores(scoring.library, table, record.patient_id, record.scan_id)
        table = table.assign(**dict(adapted.items()))
    if scoring.threshold is not None:
        table["marked"] = table["score"] >= scoring.threshold
    workspace.findings = table = table.assign(
        scan_id=record.scan_id,
        patient_id=record.patient_id,
        size_class=classify_size(table["diameter_mm"].round(3)),
        slice_number=pd.array(record.ingest.get_slice_numbers(table["z_mm"]), "Int64"),
        candidate=table.index,
        lesion_id="",  # the exam stage assigns it
    ).sort_values("score", ascending=False, kind="stable")
    columns = [*FINDINGS_DTYPES, *(name for name in OPTIONAL_FINDINGS_DTYPES if name in table)]
    decimals = dict.fromkeys([*POSITION_COLUMNS, "diameter_mm"], 3)
    decimals |= dict.fromkeys(["distance_mm", "height_mm", "volume_mm3", "mean_hu"], 1)
    data = encode_table(table[columns].round(decimals))
    return ClassifyResult(
        files={"findings": workspace.directory.write_bytes("findings", data)},
        scoring_key=scoring.key,
        mark_count=int(table["marked"].sum()),
    )


def run_render(workspace: ScanWorkspace) -> StageResult:
    """Render the report's images."""
    from mtdist.report.assets import render_scan_assets  # a run with no report does not need it

    inputs = workspace.volume, workspace.lumen, workspace.findings, workspace.detector
    centerline = workspace.centerline
    try:
        assets = render_scan_assets(*inputs, centerline=centerline)
    except InputError:
        raise
    except Exception:
        # The findings are valid without images. The report tries again, and shows the cause.
        return StageResult()
    return StageResult(files={"pictures": workspace.directory.write_bytes("pictures", assets)})


def _read_user_mask(workspace: ScanWorkspace) -> Volume | None:
    overrides, stored_files = workspace.task.overrides, workspace.task.record.files
    if overrides.mask_path:
        return read_mask(overrides.mask_path)
    if not overrides.mask_key:
        return None
    if "lumen" not in stored_files or workspace.task.record.failed_stage == "detect":
        raise InputError("the file of its mask is gone: give the masks again, or reset them")
    return workspace.directory.read_lumen(stored_files["lumen"])
