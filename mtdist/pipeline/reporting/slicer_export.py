"""One scan's files for 3D Slicer and other viewers."""

from pathlib import Path

from mtdist.errors import InputError
from mtdist.imaging import Volume, write_nifti
from mtdist.report.exports import compute_colon_mask
from mtdist.report.markups import encode_markups, trace_outline
from mtdist.schema import Stage, Status
from mtdist.storage.cohort.cohort import Cohort

FILE_COLUMNS = ["markups", "mask", "volume"]


def get_file_names(stem: str, status: str, volumes: bool) -> dict[str, str]:
    """Return the names of a scan's files, by their column of export.csv."""
    # An empty list of marks must not look like a negative scan.
    warning = "" if status == Status.OK else ".INCOMPLETE"
    names = {"markups": f"{stem}{warning}.mrk.json", "mask": f"{stem}.colon.nii.gz"}
    if volumes:
        names["volume"] = f"{stem}.ct.nii.gz"
    return names


def list_result_names(stem: str) -> set[str]:
    """Return every name under which an earlier export may have written the scan's results."""
    return {name for status in Status for name in get_file_names(stem, status, False).values()}


def write_scan_files(
    cohort: Cohort, scan: dict[str, str], directory: Path, names: dict[str, str]
) -> None:
    """Write a scan's markups, colon mask and CT.

    Parameters
    ----------
    cohort : Cohort
    scan : dict
        The scan's row of status.csv.
    directory : Path
    names : dict
        The result of `get_file_names`.

    Raises
    ------
    InputError
        If the scan has no current findings, or its stored files are corrupt.
    """
    scan_id = scan["scan_id"]
    if scan["stage"] != Stage.SCORE:
        raise InputError("it has no findings")
    marks, volume = cohort.read_scan_findings(scan_id).query("marked"), cohort.volume(scan_id)
    if "volume" in names:
        volume = Volume(volume.hu[:], volume.geometry)
        write_nifti(volume, directory / names["volume"])
    write_nifti(compute_colon_mask(volume, cohort.lumen(scan_id)), directory / names["mask"])
    candidates = cohort.candidates(scan_id).loc[marks["candidate"]]
    outlines = [trace_outline(volume, row) for row in candidates.to_dict("records")]
    name = scan_id if scan["status"] == Status.OK else f"{scan_id} INCOMPLETE"
    markups = encode_markups(name, marks, outlines, cohort.read_centerline(scan_id))
    (directory / names["markups"]).write_bytes(markups)
