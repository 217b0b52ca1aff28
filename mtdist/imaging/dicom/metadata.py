"""Extract the study and scanner attributes of a series, without the patient's identifiers."""

import hashlib
import math
import re
from collections.abc import Sequence
from datetime import date

from pydicom import Dataset, dcmread

from mtdist.imaging.dicom.attributes import get_text
from mtdist.imaging.filesystem import open_file
from mtdist.imaging.metadata import ScanMetadata

# Shorter identifiers are removed only as whole words: "Li" is also a part of "slice".
_MIN_SUBSTRING_LENGTH = 4
_MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec"


def read_metadata(paths: Sequence[str], position: str) -> ScanMetadata:
    """Read the metadata of a series from the headers of its first and last files."""
    first, last = _read_dataset(paths[0]), _read_dataset(paths[-1])
    study_date = _parse_date(get_text(first, "StudyDate"))
    scanner = f"{get_text(first, 'Manufacturer')} {get_text(first, 'ManufacturerModelName')}"
    return ScanMetadata(
        study_uid=get_text(first, "StudyInstanceUID"),
        study_date=study_date.isoformat() if study_date else "",
        series_description=_redact_identifiers(get_text(first, "SeriesDescription"), first),
        scanner=scanner.strip(),
        kernel=_get_kernel(first),
        acquisition_key=_compute_acquisition_key(first, last, position),
        slice_thickness_mm=_parse_thickness(get_text(first, "SliceThickness")),
    )


def _read_dataset(path: str) -> Dataset:
    try:
        with open_file(path) as file:
            return dcmread(file, stop_before_pixels=True, force=True)  # type: ignore[arg-type]
    except Exception:  # a malformed element that the voxels do not need must not fail the scan
        return Dataset()


def _parse_date(text: str) -> date | None:
    try:
        return date.fromisoformat(text.replace(".", ""))
    except ValueError:
        return None


def _parse_thickness(text: str) -> float | None:
    try:
        return float(text) if 0 < float(text) < math.inf else None
    except ValueError:
        return None


def _get_kernel(dataset: Dataset) -> str:
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        if (groups := dataset.get(keyword)) and groups[0].get("CTReconstructionSequence"):
            return get_text(groups[0].CTReconstructionSequence[0], "ConvolutionKernel")
    return get_text(dataset, "ConvolutionKernel")


def _compute_acquisition_key(first: Dataset, last: Dataset, position: str) -> str:
    """Identify the acquisition by the time and number that the whole series shares.

    Some scanners give each slice its own time, which depends on the reconstruction. Others number
    every acquisition 1. So each attribute is used only if it is constant within the series.
    """

    def get_constant(keyword: str) -> str:
        text = get_text(first, keyword)
        # Anonymizers write zeros.
        return text if text == get_text(last, keyword) and text.strip("0.") else ""

    frame_of_reference = get_constant("FrameOfReferenceUID")
    time = get_constant("AcquisitionTime") or get_constant("AcquisitionDateTime")
    number = get_constant("AcquisitionNumber")
    if not frame_of_reference or not (time or number):
        return ""
    values = [frame_of_reference, get_constant("AcquisitionDate"), time, number]
    values.append(get_text(first, "PatientPosition"))
    if not time:
        # The patient may have been turned over with PatientPosition left unchanged.
        values.append(position)
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _redact_identifiers(text: str, dataset: Dataset) -> str:
    patterns = []
    if accession_number := get_text(dataset, "AccessionNumber"):
        # Anonymizers write numbers such as 1, which is also a part of "1.25 mm".
        boundary = r"[\w.]" if len(accession_number) < _MIN_SUBSTRING_LENGTH else r"\d"
        patterns.append(f"(?<!{boundary}){re.escape(accession_number)}(?!{boundary})")
    if birth_date := _parse_date(get_text(dataset, "PatientBirthDate")):
        year = f"(?:{birth_date.year // 100})?{birth_date.year % 100:02d}"
        month = f"(?:0?{birth_date.month}|{_MONTH_NAMES.split()[birth_date.month - 1]}[a-z]*)"
        day = f"0?{birth_date.day}"
        orders = [(year, month, day), (day, month, year), (month, day, year)]
        patterns += [r"[\W_]{0,2}".join(order) for order in orders]
    keywords = ("PatientName", "OtherPatientNames", "PatientBirthName")
    names = re.findall(
        r"[^\W\d_]{2,}|[^\W\x00-\x7f]", " ".join(get_text(dataset, key) for key in keywords)
    )
    names.sort(key=len, reverse=True)
    patterns += [re.escape(name) for name in names if len(name) >= _MIN_SUBSTRING_LENGTH]
    if names:
        patterns.append(rf"(?<![a-z])(?:{'|'.join(map(re.escape, names))})+(?![a-z])")
    for pattern in patterns:
        text = re.sub(pattern, " ", text, flags=re.IGNORECASE)
    return " ".join(text.split()).strip(" ^_,-")
