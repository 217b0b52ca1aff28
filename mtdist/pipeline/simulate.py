"""Write phantoms, or copies of real scans with implanted polyps, with their truth tables."""

import hashlib
import logging
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtdist._numeric.validation import COUNT
from mtdist.errors import InputError
from mtdist.evaluation import validate_truth_bounds
from mtdist.execution.executor import ClientLike, TaskFailure, make_executor
from mtdist.imaging import ScanSource, Volume, find_scans, read_scan, write_nifti
from mtdist.imaging.listing import PathLike
from mtdist.incremental.manifest import Manifest
from mtdist.pipeline.simulation_output import SimulationOutput
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import implant, phantom
from mtdist.simulate.collapse import Collapses
from mtdist.simulate.implants import find_host_lumen, validate_host_problems
from mtdist.simulate.options import validate_phantom_options, validate_polyp_options
from mtdist.simulate.polyps import TRUTH_COLUMNS
from mtdist.storage.tables import TableSource, get_table_name, read_truth, write_table

logger = logging.getLogger("mtdist")

_SPHERE_COLUMNS = [*POSITION_COLUMNS, "diameter_mm"]
_MANIFEST_COLUMNS = ["path", "scan_id", "patient_id", "position", "exam_id"]
_TABLE_NAMES = ("truth.csv", "scans.csv", "manifest.csv")


@dataclass
class _ScanResult:
    """One scan that was written, or the reason why it failed."""

    scan_id: str
    patient_id: str = ""
    position: str = ""
    exam_id: str = ""
    lesions: list[dict[Any, Any]] = field(default_factory=list)
    reason: str = ""

    @property
    def file_name(self) -> str:
        return f"{self.scan_id}.nii.gz"


def simulate_phantoms(
    out: PathLike,
    patients: int = 4,
    seed: int = 0,
    *,
    positions: Sequence[str] = ("supine", "prone"),
    size: str = "full",
    polyps: int | None = None,
    kinds: Sequence[str] | None = None,
    diameters_mm: tuple[float, float] | None = None,
    tagged: bool | None = None,
    slice_mm: float | None = None,
    noise_hu: float | None = None,
    collapses: Collapses = None,
    ileum: bool | None = None,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Write phantoms as NIfTI files, with a manifest, a scan list and a truth table.

    Parameters
    ----------
    out : path-like
        A new or empty directory. A call with the same parameters resumes an interrupted one.
    patients : int, default 4
        The number of patients.
    seed : int, default 0
        The seed of the first patient. The others have ``seed + 1``, ``seed + 2`` and so on.
    positions : sequence of {"supine", "prone"}
        The scans of each patient.
    size, polyps, kinds, diameters_mm, tagged, slice_mm, noise_hu, collapses, ileum
        See `mtdist.simulate.phantom`.
    client : Client or Cluster, optional
        Where tasks run. By default they run on threads of this process.

    Returns
    -------
    DataFrame
        One row per scan: the manifest's columns, `lesions`, `status` and `reason`.

    Raises
    ------
    InputError
        If a parameter is invalid, or `out` holds other files.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as out:
    ...     list(simulate_phantoms(out, patients=1, size="tiny")["scan_id"])
    ['phantom-0000-supine', 'phantom-0000-prone']
    """
    COUNT.check("patients", patients)
    if len(positions) == 0:
        raise InputError(f"`positions` must list at least one position, got {positions!r}")
    validate_polyp_options(seed, polyps, kinds, diameters_mm)
    for position in positions:
        validate_phantom_options(position, size, slice_mm, noise_hu, collapses, ileum)
    options = {
        "size": size,
        "polyps": polyps,
        "kinds": kinds,
        "diameters_mm": diameters_mm,
        "tagged": tagged,
        "slice_mm": slice_mm,
        "noise_hu": noise_hu,
        "collapses": collapses,
        "ileum": ileum,
    }
    positions = list(dict.fromkeys(positions))
    request = {"patients": patients, "seed": seed, "positions": positions, **options}
    output = _open_output(out, request, private=False)
    tasks = [(seed + offset, position) for offset in range(patients) for position in positions]
    write_phantom = partial(_write_phantom, output, options)
    return _write_tables(output, make_executor(client).map_tasks(write_phantom, tasks, "simulate"))


def implant_polyps(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    polyps: int = 6,
    seed: int = 0,
    *,
    copies: int = 1,
    kinds: Sequence[str] | None = None,
    diameters_mm: tuple[float, float] | None = None,
    manifest: TableSource | None = None,
    truth: TableSource | None = None,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Write copies of scans with implanted polyps, with a manifest, a scan list and a truth table.

    Parameters
    ----------
    sources : path-like or iterable of path-like
        Image files, or directories of DICOM or image files.
    out : path-like
        A new or empty directory outside `sources`. It is closed to other users. A call with the
        same parameters and sources resumes an interrupted one.
    polyps : int, default 6
        The number of polyps per copy.
    seed : int, default 0
        The random seed.
    copies : int, default 1
        The number of copies per scan, each with different polyps.
    kinds, diameters_mm
        See `mtdist.simulate.implant`.
    manifest : path-like or DataFrame, optional
        Scan ids, patient ids and positions by path.
    truth : path-like or DataFrame, optional
        The scans' real lesions. Implants avoid them, and the written truth includes them.
    client : Client or Cluster, optional
        Where tasks run. By default they run on threads of this process.

    Returns
    -------
    DataFrame
        One row per copy: the manifest's columns, `lesions`, `status` and `reason`.

    Raises
    ------
    InputError
        If a parameter or table is invalid, no scan is found, or `out` holds other files.
    """
    COUNT.check("copies", copies)
    validate_polyp_options(seed, polyps, kinds, diameters_mm)
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    for path in paths:
        if Path(out).resolve().is_relative_to(Path(path).resolve()):
            raise InputError(
                f"{out} is inside the source {path}, where the copies would be read as real scans"
            )
    discovery = find_scans(paths)
    if not discovery.scans:
        raise InputError(f"no scan was found in {', '.join(map(str, paths))}")
    scans = _apply_manifest(discovery.scans, Manifest(manifest, paths))
    stems = _make_file_stems(scans)
    real_lesions = _read_real_lesions(truth, scans)
    if anonymous_count := sum(not scan.patient_id for scan in scans):
        logger.warning(
            "%d of the scans have no patient id. Training requires one: pass a manifest",
            anonymous_count,
        )

    options = {"kinds": kinds, "diameters_mm": diameters_mm}
    request = {"copies": copies, "polyps": polyps, "seed": seed, **options}
    request["sources_sha256"] = _compute_source_digest(scans, real_lesions)
    output = _open_output(out, request, private=True)
    tasks = [
        (scan, stem, real_lesions.get(scan.scan_id))
        for scan, stem in zip(scans, stems, strict=True)
    ]
    write_copies = partial(_write_copies, output, copies, polyps, seed, options)
    outcomes = dict(make_executor(client).stream_tasks(write_copies, tasks, "implant"))
    results = []
    for index, stem in enumerate(stems):
        if isinstance(outcome := outcomes[index], TaskFailure):
            results.append(_ScanResult(stem, reason=f"its task {outcome.reason}"))
        else:
            results.extend(outcome)
    for skipped in discovery.skipped:
        if skipped.unreadable:
            results.append(_ScanResult(skipped.path, reason=skipped.reason))
    return _write_tables(output, results)


def _open_output(out: PathLike, request: dict[str, Any], private: bool) -> SimulationOutput:
    output = SimulationOutput(out, request, private)
    try:
        for name in _TABLE_NAMES:
            output.read_record(name)  # an edited table is refused before any scan is simulated
    except InputError:
        output.write_index()
        raise
    return output


def _apply_manifest(sources: list[ScanSource], manifest: Manifest) -> list[ScanSource]:
    scans = [scan for source in sources for scan in manifest.apply_names(source)]
    matches = [manifest.get_matching_rows(list(scan.files)) for scan in scans]
    unmatched_paths = sorted(manifest.rows.keys() - {path for rows in matches for path in rows})
    unlisted_ids = [scan.scan_id for scan, rows in zip(scans, matches, strict=True) if not rows]
    # A mistyped path would leave its scan with the wrong patient id or position.
    if unmatched_paths and unlisted_ids:
        raise InputError(
            f"`manifest` lists {unmatched_paths[0]}, which is not among the scans, and has no row "
            f"for the scan {unlisted_ids[0]!r}: correct or remove the unmatched rows"
        )
    return scans


def _make_file_stems(scans: list[ScanSource]) -> list[str]:
    """Make a safe file name for each scan, unique even if the file system ignores case."""
    scan_ids = pd.Series([scan.scan_id for scan in scans])
    if scan_ids.duplicated().any():
        raise InputError(f"two scans have the id {scan_ids[scan_ids.duplicated()].iloc[0]!r}")
    stems = scan_ids.map(lambda scan_id: re.sub(r"^\.|[^A-Za-z0-9.-]", "_", scan_id[-150:]))
    is_duplicate = stems.str.lower().duplicated(keep=False)
    return [f"{stem}-{i + 1}" if is_duplicate[i] else stem for i, stem in enumerate(stems)]


def _read_real_lesions(
    truth: TableSource | None, scans: list[ScanSource]
) -> dict[Any, pd.DataFrame]:
    if truth is None:
        return {}
    table = read_truth(truth)
    truth_ids, scan_ids = set(table["scan_id"]), {scan.scan_id for scan in scans}
    # A mistyped id would drop a real lesion, which training would then label as negative.
    if truth_ids - scan_ids and scan_ids - truth_ids:
        raise InputError(
            f"{get_table_name(truth)} lists {min(truth_ids - scan_ids)!r}, which is not among the "
            f"scans, and has no row for the scan {min(scan_ids - truth_ids)!r}: correct or remove "
            "the unmatched rows"
        )
    return dict(iter(table[["scan_id", *_SPHERE_COLUMNS, "lesion_id"]].groupby("scan_id")))


def _compute_source_digest(scans: list[ScanSource], real_lesions: dict[Any, pd.DataFrame]) -> str:
    identities = [
        (scan.scan_id, scan.patient_id, scan.position, scan.fingerprint) for scan in scans
    ]
    lesion_rows = [table.to_csv(index=False) for table in real_lesions.values()]
    return hashlib.sha256(repr((identities, lesion_rows)).encode()).hexdigest()


def _resume_scan(output: SimulationOutput, result: _ScanResult) -> bool:
    """Fill in `result` if its file exists, and return whether it does."""
    try:
        record = output.read_record(result.file_name)
    except (InputError, OSError) as error:
        result.reason = str(error)
        return True
    if record is not None:
        result.lesions = record["lesions"]
    return record is not None


def _write_scan(
    output: SimulationOutput, result: _ScanResult, volume: Volume, lesions: list[dict[Any, Any]]
) -> None:
    output.write_file(result.file_name, partial(write_nifti, volume), lesions=lesions)
    result.lesions = lesions


def _write_phantom(
    output: SimulationOutput, options: dict[str, Any], task: tuple[int, str]
) -> _ScanResult:
    seed, position = task
    patient_id = f"phantom-{seed:04d}"
    result = _ScanResult(f"{patient_id}-{position}", patient_id, position, exam_id=patient_id)
    if not _resume_scan(output, result):
        try:
            scan = phantom(seed, position, **options)
            _write_scan(output, result, scan.volume, scan.truth.to_dict("records"))
        except (InputError, OSError) as error:
            result.reason = str(error)
    return result


def _write_copies(
    output: SimulationOutput,
    copies: int,
    polyps: int,
    seed: int,
    options: dict[str, Any],
    task: tuple[ScanSource, str, pd.DataFrame | None],
) -> list[_ScanResult]:
    source, stem, real_lesions = task
    scan_ids = [f"{stem}-implant-{seed}-{index + 1}" for index in range(copies)]
    # Each copy has its own polyps, so it is a separate exam.
    results = [_ScanResult(name, source.patient_id, source.position, name) for name in scan_ids]
    pending = {i: result for i, result in enumerate(results) if not _resume_scan(output, result)}
    if not pending:
        return results
    try:
        scan = read_scan(source)
        validate_host_problems(scan.problems)
        real_rows = []
        if real_lesions is not None:
            bounds_mm = {source.scan_id: scan.volume.geometry.bounds_mm}
            validate_truth_bounds(real_lesions, bounds_mm, "the truth")
            real_rows = real_lesions.to_dict("records")
        options = options | {
            "lumen": find_host_lumen(scan.volume),
            "position": source.position,
            "avoid_mm": [[row[column] for column in _SPHERE_COLUMNS] for row in real_rows],
        }
        for index, result in list(pending.items()):
            seeds = np.random.SeedSequence([seed, index, zlib.crc32(source.scan_id.encode())])
            copy = implant(scan.volume, polyps, int(seeds.generate_state(1)[0]), **options)
            # Rows of one patient with the same lesion_id are one polyp, so each copy has new ids.
            lesions = [
                row | {"lesion_id": f"{result.scan_id}-{row['lesion_id']}"}
                for row in copy.truth.to_dict("records")
            ]
            for row in real_rows:
                lesion_id = f"{row['lesion_id']}-{seed}-{index + 1}" if row["lesion_id"] else ""
                lesions.append(row | {"lesion_id": lesion_id, "kind": "real"})
            _write_scan(output, result, copy.volume, lesions)
            del pending[index]
    except (InputError, OSError) as error:
        for result in pending.values():
            result.reason = str(error)
    return results


def _write_tables(output: SimulationOutput, results: list[_ScanResult]) -> pd.DataFrame:
    summary = pd.DataFrame(
        {
            "path": "" if result.reason else result.file_name,
            "scan_id": result.scan_id,
            "patient_id": result.patient_id,
            "position": result.position,
            "lesions": len(result.lesions),
            "status": "failed" if result.reason else "ok",
            "reason": result.reason,
            "exam_id": result.exam_id,
        }
        for result in results
    )
    written = summary[summary["status"] == "ok"]
    if len(written):
        rows = [row | {"scan_id": result.scan_id} for result in results for row in result.lesions]
        truth = pd.DataFrame(rows, columns=["scan_id", *TRUTH_COLUMNS])
        tables = truth, written[["scan_id", "patient_id"]], written[_MANIFEST_COLUMNS]
        for name, table in zip(_TABLE_NAMES, tables, strict=True):
            output.write_file(name, partial(write_table, table))
    output.write_index()
    return summary
