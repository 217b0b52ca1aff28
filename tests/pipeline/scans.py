"""Helpers that write phantoms as DICOM and inspect cohorts."""

import io

import numpy as np
import pandas as pd
import pydicom
from pydicom import uid

from mtdist import Cohort, run

COVERAGE_CODES = {"", "collapsed", "outside_volume", "unknown_order", "untagged_fluid"}
FINISHED = 0, 1  # the exit codes of a run that finished
NAME, BIRTH_DATE = "Quixley^Zebedee", "19510203"


def write_dicom(volume, directory, series, patient, planes=None, stem="slice", **elements):
    """Write one file per plane, numbered from 1 at the head as a scanner would."""
    directory.mkdir(parents=True, exist_ok=True)
    geometry, paths = volume.geometry, []
    for z in range(geometry.shape[0]) if planes is None else planes:
        data = pydicom.Dataset()
        data.SOPClassUID, data.Modality = uid.CTImageStorage, "CT"
        data.SeriesInstanceUID, data.InstanceNumber = series, geometry.shape[0] - z
        data.PatientID, data.PatientPosition = patient, "HFS"
        data.PatientName, data.PatientBirthDate = NAME, BIRTH_DATE
        data.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
        data.ImagePositionPatient = [f"{value:.6f}" for value in geometry.to_mm([z, 0, 0])]
        data.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        data.PixelSpacing = [f"{value:.8f}" for value in geometry.spacing_zyx_mm[1:]]
        data.RescaleSlope, data.RescaleIntercept = 1, 0
        data.update(elements)
        data.set_pixel_data(np.ascontiguousarray(volume.hu[z]), "MONOCHROME2", 16)
        paths.append(directory / f"{stem}{z}.dcm")
        data.save_as(paths[-1], enforce_file_format=True)
    return paths


def read_tables(cohort):
    return [(cohort / name).read_text() for name in ("status.csv", "findings.csv")]


def read_findings(cohort):
    return pd.read_csv(
        io.StringIO(read_tables(cohort)[1]), dtype={"scan_id": str, "patient_id": str}
    )


def read_states(cohort):
    """Return each scan's status, or "searched" if at most the colon's coverage is lacking.

    The tests' tiny phantoms are one short piece of colon, so they are never `ok`.
    """
    table = pd.read_csv(cohort / "status.csv", dtype=str, keep_default_na=False)
    return {
        row.scan_id: "searched"
        if set(row.reason_codes.split(";")) <= COVERAGE_CODES
        else row.status
        for row in table.itertuples()
    }


def get_status_row(cohort, scan_id):
    return Cohort(cohort).statuses().set_index("scan_id").loc[scan_id]


def run_and_count_stages(source, cohort, **options):
    """Run without a report, and return how many scans went through each stage."""
    return run(source, cohort, **{"report": False, **options}).attrs["run"]["done"]


def make_stage_counts(count, *stages):
    return dict.fromkeys(stages or ("ingest", "detect", "score", "classify"), count)


def read_all_bytes(directory):
    """Return every name and every byte below a directory."""
    paths = sorted(directory.rglob("*"))
    names = "\n".join(str(path.relative_to(directory)) for path in paths).encode()
    return names + b"".join(path.read_bytes() for path in paths if path.is_file())


def list_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}
