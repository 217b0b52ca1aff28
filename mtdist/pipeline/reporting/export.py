"""Marks and colon masks for other viewers: `mtdist export`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from mtdist.errors import InputError
from mtdist.execution.executor import ClientLike, make_executor
from mtdist.execution.tasks import TaskFailure
from mtdist.imaging.filesystem import PathLike
from mtdist.pipeline.reporting import slicer_export
from mtdist.pipeline.reporting.export_directory import ExportDirectory, compute_file_digest
from mtdist.schema import Stage
from mtdist.storage.cohort.cohort import Cohort, Location
from mtdist.storage.cohort.scans import ScanDirectory, list_scan_digests
from mtdist.storage.file_store import StorageError
from mtdist.storage.tables import write_table

TABLE_NAME = "export.csv"
MAX_STEM_LENGTH = 180


def export(
    cohort: Location,
    out: str | os.PathLike[str],
    scan_ids: Sequence[str] = (),
    *,
    format: str = "slicer",
    source: PathLike | Iterable[PathLike] = (),
    volumes: bool = False,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Write each scored scan's 3D Slicer markups and colon mask, or each exam's DICOM objects.

    Parameters
    ----------
    cohort : path-like
        The cohort's directory or URL.
    out : path-like
        The output directory. Only files that an earlier export wrote are replaced or deleted.
    scan_ids : sequence of str, optional
        The scans to export. By default all are.
    format : {"slicer", "dicom"}, optional
        "dicom" writes structured reports, segmentations and summary images, for whole exams.
    source : path-like or iterable of path-like, optional
        The DICOM series that the cohort was made from. "dicom" needs it.
    volumes : bool, optional
        Also write each CT as NIfTI.
    client : Cluster or distributed.Client, optional
        Where the tasks run. By default they run on this process's threads.

    Returns
    -------
    pandas.DataFrame
        Each scan's status, file names and error. It is also written as export.csv.

    Raises
    ------
    InputError
        If a scan is unknown, `out` is inside a source, or a user's file would be overwritten.

    Examples
    --------
    >>> export("study", "slicer", volumes=True)["markups"].tolist()  # doctest: +SKIP
    ['p1-prone.mrk.json', 'p1-supine.INCOMPLETE.mrk.json']
    """
    if format not in ("slicer", "dicom"):
        raise InputError(f"`format` must be 'slicer' or 'dicom', got {format!r}")
    if bool(source) != (format == "dicom"):
        raise InputError("`source` must be given if, and only if, `format` is 'dicom'")
    if volumes and format == "dicom":
        raise InputError("`volumes` cannot be used if `format` is 'dicom'")
    reader, directory = Cohort(cohort), ExportDirectory(Path(out).resolve())
    table = _select_scans(reader, [scan_ids] if isinstance(scan_ids, str) else scan_ids)
    _validate_outside_sources(reader, directory.path)
    if format == "dicom":
        from mtdist.pipeline.reporting.dicom_export import export_dicom  # highdicom loads slowly

        return export_dicom(reader, directory, table["scan_id"], source, make_executor(client))
    scans: list[dict[Any, Any]] = table.to_dict("records")
    for scan in scans:
        scan["files"] = slicer_export.get_file_names(scan["stem"], scan["status"], volumes)
    scored_scans = [scan for scan in scans if scan["stage"] == Stage.SCORE]
    directory.validate_replaceable(
        [TABLE_NAME, *(name for scan in scored_scans for name in scan["files"].values())]
    )

    with directory.open_staging() as staging_directory:
        task = partial(_stage_scan, reader.url, staging_directory)
        with closing(make_executor(client).stream_tasks(task, scans, "export")) as results:
            for index, result in results:
                scan = scans[index]
                digests, error = (
                    ({}, f"its task {result.reason}") if isinstance(result, TaskFailure) else result
                )
                # An earlier export's results would pass for this one's.
                stale_names = slicer_export.list_result_names(scan["stem"]) - digests.keys()
                directory.delete_exported_files(stale_names)
                for name, digest in digests.items():
                    directory.commit_file(staging_directory / name, name, digest)
                scan.update({"error": error} if error else scan["files"])
        columns = ["scan_id", "patient_id", "status", "reason", *slicer_export.FILE_COLUMNS]
        table = pd.DataFrame(scans, columns=[*columns, "error"], dtype=str).fillna("")
        write_table(table, staged_path := staging_directory / TABLE_NAME)
        directory.commit_file(staged_path, TABLE_NAME, compute_file_digest(staged_path))
    return table


def _select_scans(cohort: Cohort, scan_ids: Sequence[str]) -> pd.DataFrame:
    """Return the requested rows of status.csv, each with the `stem` of its file names."""
    table = cohort.statuses()
    if unknown_ids := set(scan_ids) - set(table["scan_id"]):
        raise InputError(f"{cohort.url} has no scan {min(unknown_ids)!r}")
    # Stems are chosen over the whole cohort, so that they do not depend on the request.
    stems = table["scan_id"].map(lambda scan_id: quote(scan_id, safe=" ")).astype(str)
    needs_digest = (
        stems.str.lower().duplicated(keep=False)
        | stems.str.lower().str.endswith(".incomplete")
        | (stems.str.len() > MAX_STEM_LENGTH)
    )
    digests = table["scan_id"].map(cohort.get_scan_digest).astype(str)
    table["stem"] = stems.mask(needs_digest, stems.str[:150] + "-" + digests)
    return table[table["scan_id"].isin(scan_ids)] if len(scan_ids) else table


def _validate_outside_sources(cohort: Cohort, directory: Path) -> None:
    """Raise if `directory` is in a source, where the next run would take the masks for scans."""
    records = cohort.store.map_concurrently(
        lambda scan_digest: ScanDirectory(cohort.store, scan_digest).read_record(),
        list_scan_digests(cohort.store),
    )
    origins = {origin for record in records if record for origin in record.origins}
    for ancestor in (directory, *directory.parents):
        if str(ancestor) == cohort.url:  # discovery does not enter a cohort
            return
        if cohort.compute_digest("origin", str(ancestor)) in origins:
            raise InputError(
                f"`out` must be outside the cohort's sources, but {directory} is in {ancestor}"
            )


def _stage_scan(
    cohort_url: str, staging_directory: Path, scan: dict[str, Any]
) -> tuple[dict[str, str], str]:
    """Write one scan's files. Return their digests by name, and an error message or ""."""
    try:
        slicer_export.write_scan_files(Cohort(cohort_url), scan, staging_directory, scan["files"])
    except StorageError:
        raise
    except InputError as error:
        return {}, str(error)
    names = scan["files"].values()
    return {name: compute_file_digest(staging_directory / name) for name in names}, ""
