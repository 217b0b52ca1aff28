"""The attributes that all exported objects share, and UIDs that are derived from their content."""

import hashlib
import io
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

from pydicom import Dataset

from mtdist import __version__

RESEARCH_NOTICE = "research use only"
# The type 2 attributes of the patient and the study: they may be empty, but not absent.
REQUIRED_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
PLACEHOLDER_UID = "2.25.1"
REPORT_SERIES_NUMBER, SUMMARY_SERIES_NUMBER, FIRST_SEGMENTATION_SERIES_NUMBER = 9001, 9002, 9003
# The arguments of each highdicom constructor. `write_instance` replaces the UIDs.
INSTANCE_ARGUMENTS: dict[str, Any] = {
    "series_instance_uid": PLACEHOLDER_UID,
    "sop_instance_uid": PLACEHOLDER_UID,
    "instance_number": 1,
    "manufacturer": "mtdist",
    "manufacturer_model_name": "mtdist",
    "software_versions": __version__,
    "device_serial_number": "0",
    "content_qualification": "RESEARCH",
    "specific_character_set": "ISO_IR 192",
}
_TIME_FORMATS = {
    **dict.fromkeys(["InstanceCreationDate", "ContentDate", "DateOfSecondaryCapture"], "%Y%m%d"),
    **dict.fromkeys(["InstanceCreationTime", "ContentTime", "TimeOfSecondaryCapture"], "%H%M%S"),
}


def make_uid(content: str | bytes) -> str:
    """Return a UID that depends only on `content`, in the form that is derived from a UUID."""
    data = content if isinstance(content, bytes) else ascii(content).encode()
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, hashlib.sha256(data).hexdigest()).int}"


def make_image_stub(study_uid: str, series_uid: str, class_uid: str, instance_uid: str) -> Dataset:
    """Return a source image for highdicom, without the patient's attributes.

    highdicom rejects or warns about the malformed values of real archives, and its warnings quote
    names. `write_instance` therefore adds the patient's attributes afterward.
    """
    stub = Dataset()
    for keyword in REQUIRED_KEYWORDS:
        setattr(stub, keyword, None)
    stub.StudyInstanceUID, stub.SeriesInstanceUID = study_uid, series_uid
    stub.SOPClassUID, stub.SOPInstanceUID = class_uid, instance_uid
    return stub


def write_instance(dataset: Dataset, identity: Dataset, title: str, path: Path) -> None:
    """Add the identity and the UIDs to an object, and write it.

    The UIDs are a digest of everything except the time of the export.

    Parameters
    ----------
    dataset : pydicom.Dataset
        An object that was constructed with `INSTANCE_ARGUMENTS`. It is modified.
    identity : pydicom.Dataset
        The patient's and the study's attributes.
    title : str
        The middle of the SeriesDescription, of at most 37 characters.
    path : Path
    """
    dataset.update(identity)
    dataset.SeriesDescription = f"mtdist {title} ({RESEARCH_NOTICE})"
    dataset.pop("ContributingEquipmentSequence", None)  # holds a time and highdicom's version
    time_keywords = [keyword for keyword in _TIME_FORMATS if keyword in dataset]
    for keyword in time_keywords:
        setattr(dataset, keyword, None)
    Dataset(dataset).save_as(content := io.BytesIO(), implicit_vr=False, little_endian=True)
    dataset.SOPInstanceUID = make_uid(content.getvalue())
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.SeriesInstanceUID = make_uid(f"series of {dataset.SOPInstanceUID}")
    now = datetime.now()
    for keyword in time_keywords:
        setattr(dataset, keyword, now.strftime(_TIME_FORMATS[keyword]))
    dataset.save_as(path, enforce_file_format=True)
