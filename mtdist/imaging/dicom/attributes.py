"""Read the attributes that assign a DICOM file to a series, and the entries of a DICOMDIR."""

import logging
import warnings
from contextlib import suppress
from typing import IO, Any, NamedTuple

import pydicom
from pydicom import uid
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from mtdist.errors import InputError
from mtdist.imaging.dicom.header_parser import read_raw_header
from mtdist.imaging.filesystem import open_file

MULTIFRAME_CT_CLASSES = (uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
CT_CLASSES = (uid.CTImageStorage, *MULTIFRAME_CT_CLASSES)
_SERIES_UID, _ROWS = 0x0020000E, 0x00280010
_MAX_CACHED_SERIES = 1000


def parse_tags(keywords: str) -> set[int]:
    """Return the tags of DICOM keywords that are separated by whitespace."""
    return {int(Tag(keyword)) for keyword in keywords.split()}


_SERIES_TAGS = parse_tags(
    """MediaStorageSOPClassUID SOPClassUID Modality ImageType SeriesDescription PatientID
    IssuerOfPatientID PatientBirthDate PatientSex PatientPosition SeriesInstanceUID"""
)


class SeriesAttributes(NamedTuple):
    """The attributes that the slices of a series have in common."""

    other_class_name: str  # the SOP class, if it rules out CT slices
    series_uid: str  # "" if the header ends before it
    is_ct: bool
    is_multiframe: bool
    image_type: str
    description: str
    patient_id: str
    patient_position: str
    patient_identity: tuple[str, str, str]


_attributes_by_raw_values: dict[tuple[Any, ...], SeriesAttributes] = {}


def silence_pydicom() -> None:
    """Suppress pydicom's warnings and log records, which can quote a patient's attributes.

    Warning filters belong to the process, so they cannot be restored while other threads read.
    """
    warnings.filterwarnings("ignore", module=r"pydicom\b")
    logging.getLogger("pydicom").propagate = False


def get_text(dataset: pydicom.Dataset, keyword: str) -> str:
    """Return an element's value as text, or "" if it is absent or cannot be parsed."""
    with suppress(Exception):  # pydicom raises many types for a malformed value
        value = dataset.get(keyword)
        values = value if isinstance(value, MultiValue) else [value]
        return "\\".join(str(item).strip() for item in values if item is not None)
    return ""


def read_series_attributes(file: IO[bytes]) -> SeriesAttributes | None:
    """Read a header up to the series UID. Return None if it cannot be parsed."""
    file.seek(0)
    raw_header = read_raw_header(file, _SERIES_TAGS, _SERIES_UID + 1)
    key = tuple(raw_header.values.items()) if raw_header else ()
    if attributes := _attributes_by_raw_values.get(key):
        return attributes
    try:
        attributes = _parse_series_attributes(file)
    except Exception:  # pydicom raises many types for arbitrary bytes
        return None
    if len(_attributes_by_raw_values) > _MAX_CACHED_SERIES:
        _attributes_by_raw_values.clear()
    if key and attributes.series_uid:
        _attributes_by_raw_values[key] = attributes
    return attributes


def read_file_ids(path: str) -> list[list[str]]:
    """Return the path components of each file that a DICOMDIR refers to."""
    silence_pydicom()
    try:
        with open_file(path) as file:
            records = pydicom.dcmread(file).DirectoryRecordSequence
            file_ids = [get_text(record, "ReferencedFileID") for record in records]
    except Exception:
        raise InputError(f"{path}: invalid DICOMDIR; use its directory as the source") from None
    return [file_id.replace("/", "\\").split("\\") for file_id in file_ids if file_id]


def _read_through(file: IO[bytes], tags: set[int], last_tag: int) -> tuple[Any, bool]:
    """Parse `tags`, and return the dataset and whether the header continues after `last_tag`."""
    is_complete = False

    def is_after_last_tag(tag: int, *_: Any) -> bool:
        nonlocal is_complete
        is_complete = int(tag) > last_tag
        return is_complete

    file.seek(0)
    arguments: dict[str, Any] = {"force": True, "specific_tags": [*map(Tag, tags)]}
    return read_partial(file, is_after_last_tag, **arguments), is_complete  # type: ignore[arg-type]


def _parse_series_attributes(file: IO[bytes]) -> SeriesAttributes:
    silence_pydicom()
    dataset, is_complete = _read_through(file, _SERIES_TAGS, _SERIES_UID)
    sop_class = uid.UID(
        get_text(dataset.file_meta, "MediaStorageSOPClassUID") or get_text(dataset, "SOPClassUID")
    )
    other_class_name = ""
    # A truncated UID could pass for another class, or start a series of its own.
    is_standard = sop_class.keyword and (is_complete or "Directory" in sop_class.name)
    if is_standard and sop_class not in CT_CLASSES:
        other_class_name = sop_class.name.removesuffix(" Storage")
    # Some vendors store CT slices in a private class. Others store raw data or protocols.
    is_private = sop_class.is_private and not uid.CTImageStorage.startswith(sop_class)
    if is_private and "Rows" not in _read_through(file, {_ROWS}, _ROWS)[0]:
        other_class_name = "a private SOP class without pixel data"
    return SeriesAttributes(
        other_class_name=other_class_name,
        series_uid=get_text(dataset, "SeriesInstanceUID") if is_complete else "",
        is_ct=sop_class in CT_CLASSES or get_text(dataset, "Modality") == "CT",
        is_multiframe=sop_class in MULTIFRAME_CT_CLASSES,
        image_type=get_text(dataset, "ImageType"),
        description=get_text(dataset, "SeriesDescription"),
        patient_id=str(dataset.get("PatientID") or "").strip(),
        patient_position=get_text(dataset, "PatientPosition"),
        patient_identity=(
            get_text(dataset, "IssuerOfPatientID"),
            get_text(dataset, "PatientBirthDate"),
            get_text(dataset, "PatientSex"),
        ),
    )
