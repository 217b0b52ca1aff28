"""A DICOM segmentation of one scan's lumen and lesions, on the slices of its source."""

import numpy as np
from highdicom import AlgorithmIdentificationSequence
from highdicom.color import CIELabColor
from highdicom.seg import Segmentation, SegmentDescription
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import CTImageStorage
from pydicom.valuerep import format_number_as_ds
from scipy import ndimage

from mtdist import __version__
from mtdist.colon.cleansing import MARGIN_VOXELS, cleanse_block
from mtdist.colon.sampling import SURFACE_HU, interpolate_points
from mtdist.imaging.stack import compute_normal
from mtdist.imaging.volume import Volume
from mtdist.report.dicom.content import (
    DISCLAIMER,
    Row,
    Scoring,
    format_lesion,
    get_finding_code,
    get_site_code,
)
from mtdist.report.dicom.instances import (
    FIRST_SEGMENTATION_SERIES_NUMBER,
    INSTANCE_ARGUMENTS,
    make_image_stub,
    make_uid,
)
from mtdist.report.dicom.series import Instance, SourceSeries
from mtdist.report.exports import compute_colon_mask
from mtdist.report.images import get_position

_LUMEN_NUMBER, _FIRST_LESION_NUMBER = 1, 2
_LUMEN_COLOR, _LESION_COLOR = CIELabColor(65, -10, -35), CIELabColor(55, 75, 55)
_MARGIN_MM = 0.5


def compute_lesion_mask(volume: Volume, finding: Row) -> Volume:
    """Select the soft tissue within a finding's measured diameter and height.

    Parameters
    ----------
    volume : Volume
        The scan.
    finding : dict
        A row of the findings, with its candidate's `normal_x`, `normal_y`, `normal_z` and
        `fluid_hu`.

    Returns
    -------
    Volume
        1 in the lesion, in a box of the scan's grid. The box may extend beyond the scan.
    """
    center_mm, radius_mm = get_position(finding), finding["diameter_mm"] / 2 + _MARGIN_MM
    normal = np.array([finding[f"normal_{axis}"] for axis in "xyz"])
    cleansing_margin_mm = MARGIN_VOXELS * max(volume.geometry.spacing_zyx_mm)
    block = volume.around(center_mm, 1.2 * radius_mm + cleansing_margin_mm)
    offsets_mm = block.geometry.to_mm(np.moveaxis(np.indices(block.hu.shape), 0, -1)) - center_mm
    heights_mm, distances_mm = offsets_mm @ normal, np.linalg.norm(offsets_mm, axis=-1)
    hu = cleanse_block(block, finding["fluid_hu"])

    # The apex is where a ray from the center along the normal leaves the tissue.
    ray_mm = np.arange(0, radius_mm, 0.25)
    ray_indices = block.geometry.to_index(center_mm + ray_mm[:, None] * normal)
    is_outside = interpolate_points(hu, ray_indices) <= SURFACE_HU
    apex_mm = ray_mm[is_outside.argmax()] if is_outside.any() else radius_mm / 2
    height_mm = np.nan_to_num(finding["height_mm"], nan=radius_mm)
    is_inside = (
        (np.minimum(hu, block.hu) > SURFACE_HU)  # cleansing fills what was not scanned
        & (distances_mm**2 - heights_mm**2 <= radius_mm**2)
        & (distances_mm <= 1.2 * radius_mm)
        & (heights_mm >= min(apex_mm - height_mm, 0))
        & (heights_mm <= apex_mm + 0.25 * radius_mm)
    )
    if is_inside.any():
        components, _ = ndimage.label(is_inside)
        is_inside = components == components[is_inside][distances_mm[is_inside].argmin()]
    return Volume(is_inside.astype(np.int16), block.geometry)


def compute_labels(
    volume: Volume, lumen: Volume, findings: list[Row], series: SourceSeries
) -> np.ndarray:
    """Label the pixels of the source's frames: 1 in the lumen, and 2 onward in `findings`."""
    labels = compute_colon_mask(volume, lumen).hu
    numbered_findings = list(enumerate(findings, _FIRST_LESION_NUMBER))
    # Small lesions come last, so that a large one cannot cover them.
    for number, finding in sorted(numbered_findings, key=lambda item: -item[1]["diameter_mm"]):
        mask = compute_lesion_mask(volume, finding)
        indices = volume.geometry.to_index(mask.geometry.to_mm(np.argwhere(mask.hu)))
        labels[tuple(np.rint(indices).astype(int).T)] = number

    dtype = np.min_scalar_type(_LUMEN_NUMBER + len(findings))
    frames = np.zeros((len(series.frames), *series.frames[0].shape), dtype)
    _sample_frames(Volume(labels, volume.geometry), series, frames)
    # A lesion that is thinner than a slice still gets a pixel.
    for number, finding in numbered_findings:
        index, pixel = series.locate_point(get_position(finding))
        frames[index, round(pixel[0]), round(pixel[1])] = number
    return frames


def _sample_frames(labels: Volume, series: SourceSeries, out: np.ndarray) -> None:
    """Fill each frame of `out` with the nearest labels. SciPy's `affine_transform` is slower."""
    geometry = labels.geometry
    steps = series.pixel_steps_mm[:, ::-1] / geometry.spacing_zyx_mm
    # An axis along which an index is constant keeps length 1, so axial frames need little work.
    pixel_indices = [np.arange(out.shape[1])[:, None], np.arange(out.shape[2])[None, :]]
    offsets = [
        sum(step * indices for step, indices in zip(axis_steps, pixel_indices, strict=True) if step)
        for axis_steps in steps.T
    ]
    for frame, origin in zip(out, geometry.to_index(series.positions_mm), strict=True):
        z, y, x = (np.rint(origin[axis] + offsets[axis]).astype(np.intp) for axis in range(3))
        frame[:] = labels.hu.take(np.ravel_multi_index((z, y, x), geometry.shape, mode="clip"))


def make_segmentation(
    labels: np.ndarray, lesions: list[Row], series: SourceSeries, scoring: Scoring, scan_index: int
) -> Dataset:
    """Encode labels as a binary segmentation that refers to the source's frames.

    Parameters
    ----------
    labels : numpy.ndarray
        The result of `compute_labels`.
    lesions : list of dict
        The lesion of each label from 2 onward.
    series : SourceSeries
    scoring : Scoring
    scan_index : int
        The scan's index in its exam, which sets the SeriesNumber.

    Returns
    -------
    pydicom.Dataset
        An object for `write_instance`.
    """
    algorithm = {
        "algorithm_type": "AUTOMATIC",
        "algorithm_identification": AlgorithmIdentificationSequence(
            "mtdist", codes.DCM.ArtificialIntelligence, __version__, parameters=scoring._asdict()
        ),
    }
    descriptions = [
        SegmentDescription(
            _LUMEN_NUMBER,
            "Colon lumen",
            codes.SCT.AnatomicalStructure,
            codes.SCT.Lumen,
            anatomic_regions=[codes.SCT.Colon],
            display_color=_LUMEN_COLOR,
            **algorithm,  # type: ignore[arg-type]
        )
    ]
    descriptions += [
        SegmentDescription(
            number,
            f"{lesion['lesion_id']}: {format_lesion(lesion)}"[:64],
            codes.SCT.MorphologicallyAbnormalStructure,
            get_finding_code(lesion),
            tracking_id=lesion["lesion_id"],
            tracking_uid=lesion["tracking_uid"],
            anatomic_regions=[get_site_code(lesion)],
            display_color=_LESION_COLOR,
            **algorithm,  # type: ignore[arg-type]
        )
        for number, lesion in enumerate(lesions, _FIRST_LESION_NUMBER)
    ]
    # highdicom omits empty frames unless all are empty.
    frame_count = len(labels) if labels.any() else 1
    segmentation = Segmentation(
        _make_frame_stubs(series)[:frame_count],
        labels[:frame_count],
        "BINARY",
        descriptions,
        series_number=FIRST_SEGMENTATION_SERIES_NUMBER + scan_index,
        content_label="MTDIST",
        **INSTANCE_ARGUMENTS,
    )
    segmentation.ImageComments = DISCLAIMER
    organization_uid = make_uid(f"dimensions of {series.series_uid}")
    for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
        item.DimensionOrganizationUID = organization_uid
    _replace_references(segmentation, series)
    return segmentation


def _make_frame_stubs(series: SourceSeries) -> list[Dataset]:
    """Describe each frame as a single-frame image, whose UID ends in the frame's index.

    highdicom accepts only one multi-frame source, and only with a shared orientation.
    """
    first = series.frames[0]
    steps_mm = np.diff(series.positions_mm @ compute_normal(*series.pixel_steps_mm))
    thickness_mm = first.thickness_mm or (float(np.median(steps_mm)) if len(steps_mm) else 1.0)
    shared = Dataset()
    shared.FrameOfReferenceUID = series.frame_of_reference_uid
    shared.Rows, shared.Columns = first.shape
    shared.ImageOrientationPatient = list(map(format_number_as_ds, first.orientation))
    shared.PixelSpacing = list(map(format_number_as_ds, first.spacing_mm))
    shared.SliceThickness = format_number_as_ds(thickness_mm)
    shared.LossyImageCompression = "01" if any(frame.is_lossy for frame in series.frames) else "00"
    stubs = []
    for index, frame in enumerate(series.frames):
        stub = make_image_stub(
            series.identity.StudyInstanceUID, series.series_uid, CTImageStorage, f"2.25.{index}"
        )
        stub.update(shared)
        stub.ImagePositionPatient = list(map(format_number_as_ds, frame.position_mm))
        stubs.append(stub)
    return stubs


def _replace_references(segmentation: Dataset, series: SourceSeries) -> None:
    """Replace the references to the stubs with references to the source's instances and frames."""
    for group in segmentation.PerFrameFunctionalGroupsSequence:
        derivation = group.DerivationImageSequence[0]
        stub_reference = derivation.SourceImageSequence[0]
        index = int(stub_reference.ReferencedSOPInstanceUID.removeprefix("2.25."))
        instance, frame_number = series.get_reference(index)
        # The frames of several segments share the stub's item, so it is not modified.
        reference = _make_reference(instance)
        reference.PurposeOfReferenceCodeSequence = stub_reference.PurposeOfReferenceCodeSequence
        reference.SpatialLocationsPreserved = "YES"
        if frame_number:
            reference.ReferencedFrameNumber = frame_number
        derivation.SourceImageSequence = [reference]
    instances = dict.fromkeys(series.instances[frame.path] for frame in series.frames)
    references = list(map(_make_reference, instances))
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = references
    segmentation.SourceImageSequence = references


def _make_reference(instance: Instance) -> Dataset:
    reference = Dataset()
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = instance
    return reference
