"""An exam's lesions, status and coverage as a TID 1500 measurement report."""

import numpy as np
from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from mtdist import __version__
from mtdist.evaluation.sizes import round_diameter
from mtdist.report.dicom.content import (
    DISCLAIMER,
    SEGMENT_CODES,
    ExamContent,
    Row,
    compute_searched_percent,
    get_finding_code,
    get_site_code,
)
from mtdist.report.dicom.instances import (
    INSTANCE_ARGUMENTS,
    REPORT_SERIES_NUMBER,
    make_image_stub,
    make_uid,
)
from mtdist.report.dicom.series import SourceSeries
from mtdist.report.images import get_position
from mtdist.schema import Status

_PRIVATE_SCHEME = "99MTDIST"
# No standard scheme has this concept.
_SEARCHED_FRACTION = Code("SEARCHED", _PRIVATE_SCHEME, "Searched fraction of length")
# pydicom's dictionary lacks these two, or gives them a longer meaning than the standard.
_CT_COLONOGRAPHY = Code("418714002", "SCT", "Virtual CT colonoscopy")
_QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_SCORE = codes.SCT.Score._replace(meaning="Score")
_MORPHOLOGY = codes.SCT.AssociatedMorphology._replace(meaning="Associated morphology")
_MORPHOLOGY_CODES = {
    "sessile": codes.SCT.Sessile,
    "pedunculated": codes.SCT.Pedunculated,
    "flat": codes.SCT.Flat,
    "mass": codes.SCT.Mass,
}
_STATUS_CODES: dict[str, Code] = {
    Status.OK: codes.DCM.Succeeded,
    Status.INCOMPLETE: codes.DCM.PartiallySucceeded,
    Status.FAILED: codes.DCM.Failed,
}


def make_structured_report(exam: ExamContent) -> Dataset:
    """Encode an exam as a Comprehensive 3D SR.

    Parameters
    ----------
    exam : ExamContent
        At least one scan must have a series. The report belongs to the first one's study.

    Returns
    -------
    pydicom.Dataset
        An object for `write_instance`.
    """
    evidence = [
        make_image_stub(scan.series.identity.StudyInstanceUID, scan.series.series_uid, *instance)
        for scan in exam.scans
        if scan.series
        for instance in sorted(scan.series.instances.values())
    ]
    algorithm = sr.AlgorithmIdentification(
        "mtdist", __version__, [f"{name}: {text}" for name, text in exam.scoring._asdict().items()]
    )
    device = sr.DeviceObserverIdentifyingAttributes(make_uid("mtdist"), name="mtdist")
    groups = [_make_lesion_group(exam, lesion, algorithm) for lesion in exam.lesions or ()]
    groups.append(_make_coverage_group(exam, evidence[0].StudyInstanceUID, algorithm))
    report = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        _CT_COLONOGRAPHY,
        groups,
    )
    # The status precedes the measurements, so that a reader sees it first.
    report[0].ContentSequence.insert(-1, _make_status_container(exam))
    # Viewers join the items of a CONTINUOUS container, highdicom's default, into one sentence.
    for element in report[0].iterall():
        if element.keyword == "ContinuityOfContent":
            element.value = "SEPARATE"
    return sr.Comprehensive3DSR(
        evidence,
        report,
        series_number=REPORT_SERIES_NUMBER,
        is_complete=exam.status == Status.OK,
        coding_schemes=[CodingSchemeIdentificationItem(_PRIVATE_SCHEME, name="mtdist")],
        **INSTANCE_ARGUMENTS,
    )


def _make_status_container(exam: ExamContent) -> sr.ContainerContentItem:
    container = sr.ContainerContentItem(_QUALITATIVE_EVALUATIONS, relationship_type="CONTAINS")
    status = _STATUS_CODES[exam.status]
    if exam.lesions is None and exam.status != Status.FAILED:
        status = codes.DCM.NotAttempted
    items = [
        sr.TextContentItem(codes.DCM.Conclusion, exam.format_conclusion(), "CONTAINS"),
        sr.CodeContentItem(codes.DCM.SummaryOfDetections, status, "CONTAINS"),
        *map(_make_comment, [*exam.reasons, DISCLAIMER]),
    ]
    container.ContentSequence = sr.ContentSequence(items)
    return container


def _make_comment(text: str) -> sr.TextContentItem:
    return sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS")


def _make_lesion_group(
    exam: ExamContent, lesion: Row, algorithm: sr.AlgorithmIdentification
) -> sr.MeasurementsAndQualitativeEvaluations:
    millimeter = codes.UCUM.Millimeter
    diameter_mm = float(round_diameter(lesion["diameter_mm"]))
    measurements = [
        sr.Measurement(codes.SCT.PolypSizeLargestDimension, diameter_mm, millimeter),
        sr.Measurement(_SCORE, round(lesion["score"], 6), codes.UCUM.NoUnits),
    ]
    if np.isfinite(distance_mm := lesion["distance_mm"]):
        measurements.append(
            sr.Measurement(codes.DCM.DistanceFromAnus, round(distance_mm, 0), millimeter)
        )
    comments = []
    for scan, finding in exam.list_findings(lesion):
        position_mm = get_position(finding)
        comment = f"Shown in {scan.label} at LPS ({', '.join(f'{v:.1f}' for v in position_mm)}) mm"
        if not scan.series:
            comments.append(f"{comment}, which was not exported.")
            continue
        comments.append(f"{comment}.")
        measurements.append(
            sr.Measurement(
                codes.SCT.Diameter,
                float(round_diameter(finding["diameter_mm"])),
                millimeter,
                referenced_coordinates=_make_coordinates(scan.series, position_mm),
            )
        )
    evaluations = []
    if morphology := _MORPHOLOGY_CODES.get(lesion["morphology"]):
        evaluations.append(sr.QualitativeEvaluation(_MORPHOLOGY, morphology))
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(lesion["tracking_uid"], lesion["lesion_id"]),
        finding_type=get_finding_code(lesion),
        finding_sites=[sr.FindingSite(get_site_code(lesion))],
        algorithm_id=algorithm,
        measurements=measurements,
        qualitative_evaluations=evaluations,
    )
    group[0].ContentSequence.extend(list(map(_make_comment, comments)))
    return group


def _make_coordinates(series: SourceSeries, position_mm: np.ndarray) -> list:
    """Return a point on the nearest image, and the exact point in patient coordinates.

    Both positions often share a frame of reference, so only the image identifies the scan.
    """
    index, pixel = series.locate_point(position_mm)
    instance, frame_number = series.get_reference(index)
    image = sr.SourceImageForRegion(*instance, [frame_number] if frame_number else None)
    # In SCOORD, the column comes first, and (0, 0) is the corner of the first pixel.
    point = pixel[None, ::-1] + 0.5
    return [
        sr.CoordinatesForMeasurement("POINT", point, image, purpose=codes.DCM.Center),
        sr.CoordinatesForMeasurement3D(
            "POINT", position_mm[None], series.frame_of_reference_uid, purpose=codes.DCM.Center
        ),
    ]


def _make_coverage_group(
    exam: ExamContent, study_uid: str, algorithm: sr.AlgorithmIdentification
) -> sr.MeasurementsAndQualitativeEvaluations:
    measurements = [
        sr.Measurement(
            _SEARCHED_FRACTION,
            compute_searched_percent(segment),
            codes.UCUM.Percent,
            finding_sites=[sr.FindingSite(SEGMENT_CODES[segment["segment"]])],
        )
        for segment in exam.segments.to_dict("records")
    ]
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(make_uid(f"coverage of {study_uid}"), "Coverage"),
        algorithm_id=algorithm,
        measurements=measurements,
    )
