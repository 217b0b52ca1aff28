"""Classify a file by reading as little of it as possible."""

import glob
import os
import re
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

from mtdist.imaging.filesystem import format_error, is_local_file, open_file

if TYPE_CHECKING:
    from mtdist.imaging.dicom.attributes import SeriesAttributes

IMAGE_SUFFIX = re.compile(r"\.(nii|nii\.gz|hdr|hdr\.gz|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)
MAX_TEXT_HEADER_BYTES = 1 << 18
# Keyed by the end of DICOM's PatientPosition, which starts with HF or FF.
POSITIONS = {"S": "supine", "P": "prone", "DR": "right decubitus", "DL": "left decubitus"}
PROJECTION_PATTERN = re.compile(
    r"(?<![A-Z])(MIP|MNP|M(IN|AX)[ _]?IP|VRT|SSD|PROJECTION)(?![A-Z])", re.IGNORECASE
)
# Patterns of ImageType. GE, Siemens and Philips each have their own term for a dose report.
_SKIPPED_IMAGE_TYPES = {
    "a localizer": "LOCALIZER|SCOUT|TOPOGRAM",
    "a screen capture": "SCREEN SAVE|CT_SOM5 PROT|DOSE.INFO",
}


class Header(NamedTuple):
    """The classification of one file. The slices of a series have equal headers.

    Attributes
    ----------
    kind : {"dicom", "image", "skipped", "damaged", "unknown"}
        "damaged" is a file that cannot be opened, or DICOM that ends before its series UID.
        "unknown" is a file in no supported format.
    reason : str
        Why the file belongs to no scan.
    series_uid, patient_id, position : str
        The attributes of a DICOM slice.
    data_files : str
        The glob patterns of a detached header's data files, relative to it, one per line.
    patient_identity : tuple of str
        The IssuerOfPatientID, birth date and sex. Never store it unsalted.
    is_multiframe : bool
        Whether the SOP class stores a whole series in one file.
    """

    kind: Literal["dicom", "image", "skipped", "damaged", "unknown"]
    reason: str = ""
    series_uid: str = ""
    patient_id: str = ""
    position: str = ""
    data_files: str = ""
    patient_identity: tuple[str, str, str] = ("", "", "")
    is_multiframe: bool = False


def read_header(path: str) -> Header:
    """Classify a file. An invalid or unreadable file raises no exception.

    Parameters
    ----------
    path : str
        The `path` of a `SourceFile`.

    Returns
    -------
    Header
        Do not cache one of kind "damaged", since a read error may be transient.
    """
    if os.path.basename(path).startswith("._"):
        return Header("skipped", "a macOS metadata file")
    try:
        with open_file(path) as file:
            return _classify_file(path, file)
    except Exception as error:  # each fsspec backend has its own exception types
        if IMAGE_SUFFIX.search(path):
            return Header("image")
        return Header("damaged", f"cannot be read: {format_error(error)}")


def parse_position(description: str, patient_position: str) -> str:
    """Return the position that a SeriesDescription names, or else that of PatientPosition.

    The description takes precedence, because patients are often turned over with PatientPosition
    left unchanged.
    """
    default = POSITIONS.get(patient_position[2:], "")
    text = description.lower()
    tokens = set(re.findall("[a-z]+", text))
    positions = set(re.findall("supine|prone", text))
    is_decubitus = re.search("de[ck]ub|debub", text) is not None
    if is_decubitus or tokens & {"dec", "lat", "lateral", "rld", "lld"}:
        sides = set()
        if tokens & {"right", "rt", "r", "rld"}:
            sides.add(POSITIONS["DR"])
        if tokens & {"left", "lt", "l", "lld"}:
            sides.add(POSITIONS["DL"])
        if is_decubitus and not sides and not positions:
            return default if "decubitus" in default else "decubitus"
        positions |= sides
    if not positions:
        # "SUP-INF" is a direction, and "Pro 16" a scanner model.
        if tokens & {"sup", "supi", "supin", "supn"} and "inf" not in tokens:
            positions.add("supine")
        if tokens & {"prn", "prne", "pron", "pro"} and not re.search(r"pro ?(16|32)\b", text):
            positions.add("prone")
    return positions.pop() if len(positions) == 1 else default


def _classify_file(path: str, file: IO[bytes]) -> Header:
    prefix = file.read(132)
    has_preamble = prefix[128:] == b"DICM"
    # Without the preamble, DICOM starts at a tag of group 2 or 8.
    if has_preamble or prefix[:2] in (b"\x02\x00", b"\x08\x00"):
        # Deferred, because importing pydicom would slow every run that reads no DICOM.
        from mtdist.imaging.dicom.attributes import read_series_attributes

        header = _classify_dicom(read_series_attributes(file))
        if has_preamble or header.kind != "damaged":
            return header
    if suffix := IMAGE_SUFFIX.search(path):
        if not is_local_file(path):
            return Header("skipped", "an image file in a zip archive or at a URL: copy it to disk")
        file.seek(0)
        text = file.read(MAX_TEXT_HEADER_BYTES).decode("latin-1")
        patterns = _parse_data_patterns(path, suffix[1].lower(), text)
        return Header("image", data_files="\n".join(patterns))
    return Header("unknown", "not DICOM, NIfTI, NRRD or MetaImage" if prefix else "an empty file")


@lru_cache(maxsize=16)
def _classify_dicom(attributes: "SeriesAttributes | None") -> Header:
    if attributes is None:
        return Header("damaged", "DICOM whose header is corrupt")
    if attributes.other_class_name:
        return Header("skipped", f"not a CT image: {attributes.other_class_name}")
    if not attributes.series_uid:
        return Header("damaged", "DICOM whose header is truncated or has no SeriesInstanceUID")
    if not attributes.is_ct:
        return Header("skipped", "not a CT image")
    image_type = attributes.image_type.upper()
    for reason, pattern in _SKIPPED_IMAGE_TYPES.items():
        if re.search(pattern, image_type):
            return Header("skipped", reason)
    if (
        PROJECTION_PATTERN.search(image_type)
        or image_type.endswith(("\\MAXIMUM", "\\MINIMUM"))
        or (image_type.startswith("DERIVED") and PROJECTION_PATTERN.search(attributes.description))
    ):
        return Header("skipped", "a projection, such as MIP or MinIP")
    return Header(
        "dicom",
        series_uid=attributes.series_uid,
        patient_id=attributes.patient_id,
        position=parse_position(attributes.description, attributes.patient_position),
        patient_identity=attributes.patient_identity,
        is_multiframe=attributes.is_multiframe,
    )


def _parse_data_patterns(path: str, suffix: str, text: str) -> list[str]:
    if suffix.startswith("hdr"):
        return [glob.escape(IMAGE_SUFFIX.sub("", os.path.basename(path))) + ".[iI][mM][gG]*"]
    field = re.search(r"^(?:ElementDataFile\s*=|data ?file:)[ \t]*(.*)", text, re.MULTILINE)
    if suffix.startswith("nii") or not field or field[1].strip().upper() == "LOCAL":
        return []
    names = text[field.end() :].split("\n") if field[1].startswith("LIST") else [field[1]]
    names = [os.fsdecode(name.encode("latin-1")).strip() for name in names]
    # A numbered set is written as "slice%03d.raw 1 40 1".
    return [re.sub(r"%\d*d(\S*)\s.*", r"*\1", glob.escape(name)) for name in names if name]
