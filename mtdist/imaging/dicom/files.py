"""Read the geometry and the pixels of one DICOM file.

pydicom's exceptions can quote a header's values, so their messages are never passed on.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels.utils import as_pixel_options

from mtdist.imaging.dicom.attributes import get_text, parse_tags
from mtdist.imaging.dicom.codecs import get_decoder
from mtdist.imaging.dicom.header_parser import read_raw_header
from mtdist.imaging.filesystem import format_error, open_file

_INSTANCE_NUMBER, _IMAGE_POSITION, _PIXEL_DATA = 0x00200013, 0x00200032, 0x7FE00010
_GROUP_TAGS = parse_tags("SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence")
_FRAME_TAGS = _GROUP_TAGS | parse_tags(
    """PatientID SeriesInstanceUID AcquisitionNumber FrameOfReferenceUID PatientPosition
    InstanceNumber ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness
    RescaleSlope RescaleIntercept RescaleType LossyImageCompression SamplesPerPixel
    PhotometricInterpretation NumberOfFrames Rows Columns BitsAllocated BitsStored
    PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit PixelData"""
)
# The functional group that holds each attribute in a multi-frame file.
_GROUP_BY_KEYWORD = {
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
    "StackID": "FrameContentSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
}


class Frame(NamedTuple):
    """The attributes of one slice."""

    path: str
    frame_index: int  # within its file
    patient_id: str
    series_uid: str
    frame_of_reference: str
    number: int | None  # what a viewer shows: the instance number, or the frame number
    acquisition: tuple[str, ...]
    shape: tuple[int, int]
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]  # the direction of a row, then of a column
    spacing_mm: tuple[float, ...]  # between rows, then between columns
    thickness_mm: float  # 0 if unknown
    slope: float
    intercept: float
    rescale_type: str
    bits_stored: int
    padding_hu: tuple[float, float] | None
    is_lossy: bool


class InvalidFileError(Exception):
    """A file cannot be used. The message holds neither its name nor a patient's attributes."""

    slice_number: int | None = None


@dataclass(frozen=True)
class DicomFile:
    """A parsed header, with the location of the pixel data."""

    path: str
    frames: list[Frame]
    transfer_syntax: uid.UID
    pixel_options: dict[str, Any]
    pixel_offset: int
    pixel_length: int

    def read_frames(self) -> Iterator[np.ndarray]:
        """Yield the stored values of each frame. Raise `InvalidFileError` if decoding fails."""
        decoder = get_decoder(self.transfer_syntax)
        if decoder is None:
            raise InvalidFileError(f"unsupported transfer syntax: {self.transfer_syntax.name}")
        try:
            with open_file(self.path) as file:
                if self.transfer_syntax.is_deflated:
                    arrays = decoder.iter_array(pydicom.dcmread(file))  # type: ignore[arg-type]
                else:
                    if decoder.is_native:
                        self._validate_pixel_length()
                    file.seek(self.pixel_offset)
                    arrays = decoder.iter_array(file, **self.pixel_options)  # type: ignore[arg-type]
                for frame in self.frames:
                    array, _ = next(arrays)
                    if frame is self.frames[-1]:
                        # A zip archive verifies a member's checksum only at its end.
                        file.read()
                    yield array
        except MemoryError:
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or "its pixel data is corrupt or truncated"
            raise InvalidFileError(cause) from None

    def _validate_pixel_length(self) -> None:
        rows, columns = self.frames[0].shape
        expected = len(self.frames) * rows * columns * self.pixel_options["bits_allocated"] // 8
        # More pixels than the header declares would be read as a sheared image.
        if not expected <= self.pixel_length <= expected + 2 * columns:
            raise ValueError(f"expected {expected} bytes of pixel data, got {self.pixel_length}")


def read_dicom_file(path: str, templates: dict[Any, DicomFile]) -> DicomFile:
    """Parse a file's header. Raise `InvalidFileError` if it does not describe CT slices.

    `templates` caches the parsed files of a series by their raw values, so that a file that
    differs from an earlier one only in position and number is not parsed.
    """
    try:
        file = open_file(path)
    except Exception as error:  # each fsspec backend has its own exception types
        raise InvalidFileError(format_error(error)) from None
    try:
        with file:
            raw = read_raw_header(file, _FRAME_TAGS, _PIXEL_DATA)
            if not raw or raw.stop_tag != _PIXEL_DATA or raw.values.keys() & _GROUP_TAGS:
                return _parse_file(path, file)
            number = raw.values.pop(_INSTANCE_NUMBER, b"")
            position = raw.values.pop(_IMAGE_POSITION, b"").decode("latin-1")
            key = tuple(raw.values.items())
            if template := templates.get(key):
                with suppress(ValueError, InvalidFileError):
                    position_mm = _parse_decimals(position, "ImagePositionPatient", 3)
                    frame = template.frames[0]._replace(
                        path=path, number=int(number), position_mm=position_mm
                    )
                    location = {"pixel_offset": raw.value_offset, "pixel_length": raw.value_length}
                    return replace(template, path=path, frames=[frame], **location)  # type: ignore[arg-type]
            templates[key] = _parse_file(path, file)
            return templates[key]
    except InvalidFileError:
        raise
    except Exception as error:  # pydicom raises many types for arbitrary bytes
        cause = getattr(error, "strerror", None) or "its header is corrupt"
        raise InvalidFileError(cause) from None


def _parse_file(path: str, file: Any) -> DicomFile:
    file.seek(0)
    tags: Any = list(_FRAME_TAGS)
    dataset = pydicom.dcmread(file, defer_size=4096, force=True, specific_tags=tags)
    is_implicit = dataset.original_encoding[0]
    default_syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    pixel_data: Any = dataset.get_item(_PIXEL_DATA, keep_deferred=True)
    try:
        if pixel_data is None:
            raise InvalidFileError("its pixel data is missing or truncated")
        frames = _parse_frames(path, dataset)
    except InvalidFileError as error:
        # The number is complete only if a later element follows it.
        if "Rows" in dataset:
            error.slice_number = _parse_instance_number(dataset)
        raise
    return DicomFile(
        path=path,
        frames=frames,
        transfer_syntax=dataset.file_meta.get("TransferSyntaxUID") or default_syntax,
        pixel_options=as_pixel_options(dataset, pixel_keyword="PixelData"),
        pixel_offset=pixel_data.value_tell,
        pixel_length=pixel_data.length,
    )


def _parse_frames(path: str, dataset: pydicom.Dataset) -> list[Frame]:
    if dataset.get("SamplesPerPixel", 1) != 1:
        raise InvalidFileError("it is a color image")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    per_frame = list(dataset.get("PerFrameFunctionalGroupsSequence") or [])
    if frame_count > 1 and len(per_frame) != frame_count:
        raise InvalidFileError("it does not give a position for each of its frames")
    shared = list(dataset.get("SharedFunctionalGroupsSequence") or [])
    frames = []
    for index in range(frame_count):
        values = _collect_frame_values(dataset, per_frame[index : index + 1] + shared)
        number = index + 1 if frame_count > 1 else _parse_instance_number(dataset)
        frames.append(_make_frame(path, index, number, dataset, values))
    return frames


def _collect_frame_values(dataset: pydicom.Dataset, groups: list[Any]) -> dict[str, str]:
    """Look each attribute up in the frame's groups, then the shared groups, then the dataset."""
    values = {}
    for keyword, sequence in _GROUP_BY_KEYWORD.items():
        for item in [*(group[sequence][0] for group in groups if group.get(sequence)), dataset]:
            values[keyword] = get_text(item, keyword)
            if values[keyword]:
                break
    return values


def _make_frame(
    path: str, index: int, number: int | None, dataset: pydicom.Dataset, values: dict[str, str]
) -> Frame:
    def parse_value(keyword: str, count: int = 1, default: str = "") -> tuple[float, ...]:
        return _parse_decimals(values[keyword] or default, keyword, count)

    orientation = parse_value("ImageOrientationPatient", 6)
    axes = np.reshape(orientation, (2, 3))
    if np.abs(axes @ axes.T - np.eye(2)).max() > 0.02:
        raise InvalidFileError("its ImageOrientationPatient is not two orthogonal unit vectors")
    spacing_mm = parse_value("PixelSpacing", 2)
    if min(spacing_mm) <= 0:
        raise InvalidFileError(f"its PixelSpacing must be positive, got {spacing_mm}")
    (slope,) = parse_value("RescaleSlope", default="1")
    (intercept,) = parse_value("RescaleIntercept", default="0")
    if slope == 0:
        raise InvalidFileError("its RescaleSlope is 0")
    padding_hu = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        with suppress(ValueError):
            padding_hu.append(round(int(get_text(dataset, keyword)) * slope + intercept))
    keywords = ("AcquisitionNumber", "FrameOfReferenceUID", "PatientPosition")
    acquisition = [get_text(dataset, keyword) for keyword in keywords]
    keywords = ("StackID", "TemporalPositionIndex", "FrameAcquisitionNumber")
    acquisition += [values[keyword] for keyword in keywords]
    return Frame(
        path=path,
        frame_index=index,
        patient_id=get_text(dataset, "PatientID"),
        series_uid=get_text(dataset, "SeriesInstanceUID"),
        frame_of_reference=get_text(dataset, "FrameOfReferenceUID"),
        number=number,
        acquisition=tuple(acquisition),
        shape=(int(dataset.Rows), int(dataset.Columns)),
        position_mm=parse_value("ImagePositionPatient", 3),
        orientation=orientation,
        spacing_mm=spacing_mm,
        thickness_mm=parse_value("SliceThickness", default="0")[0],
        slope=slope,
        intercept=intercept,
        rescale_type=values["RescaleType"].upper() or "HU",
        bits_stored=int(dataset.get("BitsStored") or 16),
        padding_hu=(min(padding_hu), max(padding_hu)) if padding_hu else None,
        is_lossy=dataset.get("LossyImageCompression") == "01",
    )


def _parse_decimals(text: str, keyword: str, count: int) -> tuple[float, ...]:
    """Parse a decimal string. Some exporters write it with their locale's decimal comma."""
    with suppress(ValueError):
        numbers = tuple(map(float, text.replace(",", ".").split("\\")))
        if len(numbers) == count and np.isfinite(numbers).all():
            return numbers
    expected = "a finite number" if count == 1 else f"{count} finite numbers"
    raise InvalidFileError(f"its {keyword} is missing or is not {expected}")


def _parse_instance_number(dataset: pydicom.Dataset) -> int | None:
    try:
        return int(dataset.InstanceNumber)
    except (AttributeError, TypeError, ValueError):
        return None
