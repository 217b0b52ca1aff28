"""A one-page summary of an exam as a secondary capture, for viewers that show no SR or SEG."""

import textwrap

import numpy as np
from highdicom.sc import SCImage
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset

from mtdist import __version__
from mtdist.evaluation.sizes import format_diameter
from mtdist.imaging.volume import Volume
from mtdist.report.dicom.content import (
    DISCLAIMER,
    ExamContent,
    Row,
    compute_searched_percent,
    format_lesion,
)
from mtdist.report.dicom.instances import INSTANCE_ARGUMENTS, PLACEHOLDER_UID, SUMMARY_SERIES_NUMBER
from mtdist.report.images import get_position
from mtdist.report.planes import (
    COLON_WINDOW,
    PLANES,
    apply_window,
    compute_field_of_view,
    sample_slices,
)
from mtdist.schema import Status

# A viewer scales the page to its window, so a longer page would be illegible.
MAX_SHOWN_LESIONS = 6
_MAX_PARAGRAPH_LINES = 5
_MAX_PAGE_HEIGHT = 8192
_TILE_SIDE, _GAP, _MARGIN = 170, 4, 24
_STRIP_WIDTH = 3 * _TILE_SIDE + 2 * _GAP
_PAGE_WIDTH = 2 * _STRIP_WIDTH + 3 * _MARGIN
_WHITE, _GRAY, _AMBER, _RED, _BLUE = "#ffffff", "#b8b8b8", "#ffc53d", "#a8181c", "#1f4e79"


def render_finding(volume: Volume, finding: Row) -> np.ndarray:
    """Return the axial, coronal and sagittal slices through a finding, as gray tiles."""
    side_mm = compute_field_of_view(finding["diameter_mm"])
    tiles = [
        sample_slices(volume, get_position(finding), plane, side_mm, _TILE_SIDE)[0]
        for plane in PLANES
    ]
    return apply_window(np.array(tiles), COLON_WINDOW)


def make_summary(exam: ExamContent) -> Dataset:
    """Draw an exam's status, coverage and best lesions.

    Parameters
    ----------
    exam : ExamContent

    Returns
    -------
    pydicom.Dataset
        An object for `write_instance`.
    """
    page = _Page()
    page.draw_paragraph("mtdist: polyp detection in CT colonography", 26)
    page.draw_paragraph(DISCLAIMER, 20, _AMBER)
    page.draw_banner(exam.format_conclusion(), _BLUE if exam.status == Status.OK else _RED)
    for reason in exam.reasons:
        page.draw_paragraph(reason, color=_GRAY)
    page.draw_coverage(exam.segments.to_dict("records"))
    lesions = exam.lesions or []
    for lesion in lesions[:MAX_SHOWN_LESIONS]:
        page.draw_lesion(exam, lesion)
    if hidden := lesions[MAX_SHOWN_LESIONS:]:
        max_diameter = format_diameter(max(lesion["diameter_mm"] for lesion in hidden))
        text = f"Marked lesions not shown here: {len(hidden)}, of up to {max_diameter} mm."
        page.draw_paragraph(f"{text} The structured report lists all.", 20, _AMBER)
    provenance = f"Model: {exam.scoring.model}. Threshold: {exam.scoring.threshold}."
    page.draw_paragraph(f"mtdist {__version__}. {provenance}", color=_GRAY)
    summary = SCImage(
        page.to_array(),
        "RGB",
        8,
        "PATIENT",
        PLACEHOLDER_UID,
        series_number=SUMMARY_SERIES_NUMBER,
        patient_orientation=("L", "P"),
        **INSTANCE_ARGUMENTS,
    )
    summary.PatientOrientation = []  # highdicom requires one, but a page has none
    summary.ConversionType, summary.BodyPartExamined = "WSD", "COLON"
    summary.ImageComments = f"{exam.format_conclusion()} {DISCLAIMER} {provenance}"
    return summary


class _Page:
    """An image that is filled from the top down."""

    def __init__(self) -> None:
        self._image = Image.new("RGB", (_PAGE_WIDTH, _MAX_PAGE_HEIGHT))
        self._canvas = ImageDraw.Draw(self._image)
        self._top = _MARGIN

    def to_array(self) -> np.ndarray:
        height = min(self._top + _MARGIN, _MAX_PAGE_HEIGHT)
        return np.asarray(self._image.crop((0, 0, _PAGE_WIDTH, height)))

    def draw_paragraph(self, text: str, size: int = 16, color: str = _WHITE) -> None:
        width = int((_PAGE_WIDTH - 2 * _MARGIN) / (0.54 * size))
        for line in textwrap.wrap(text, width, max_lines=_MAX_PARAGRAPH_LINES):
            self._draw_text(_MARGIN, self._top, line, size, color)
            self._top += round(1.3 * size)
        self._top += 8

    def draw_banner(self, text: str, color: str) -> None:
        self._canvas.rectangle((_MARGIN, self._top, _PAGE_WIDTH - _MARGIN, self._top + 50), color)
        self._draw_text(_MARGIN + 12, self._top + 9, text, 26)
        self._top += 64

    def draw_coverage(self, segments: list[Row]) -> None:
        self.draw_paragraph("Searched fraction of each segment", 20)
        step = (_PAGE_WIDTH - _MARGIN) // len(segments)
        for index, segment in enumerate(segments):
            left, width = _MARGIN + index * step, step - _MARGIN
            percent = compute_searched_percent(segment)
            self._canvas.rectangle((left, self._top, left + width, self._top + 28), _RED)
            if percent:
                right = left + width * percent // 100
                self._canvas.rectangle((left, self._top, right, self._top + 28), _BLUE)
            self._draw_text(left + 6, self._top + 4, f"{segment['segment']} {percent}%")
        self._top += 48

    def draw_lesion(self, exam: ExamContent, lesion: Row) -> None:
        text = f"{format_lesion(lesion)}, score {lesion['score']:.3f} ({lesion['lesion_id']})"
        self.draw_paragraph(text, 20, _AMBER)
        findings = exam.list_findings(lesion)
        for start in range(0, len(findings), 2):
            for column, (scan, finding) in enumerate(findings[start : start + 2]):
                left = _MARGIN + column * (_STRIP_WIDTH + _MARGIN)
                caption = scan.label
                if scan.series and lesion["lesion_id"] in scan.images:
                    index, _ = scan.series.locate_point(get_position(finding))
                    if (number := scan.series.frames[index].number) is not None:
                        caption += f", image {number}"
                    self._draw_tiles(left, scan.images[lesion["lesion_id"]], finding["diameter_mm"])
                else:
                    caption += " (not exported)"
                caption += f": {format_diameter(finding['diameter_mm'])} mm"
                self._draw_text(left, self._top - 4, f"{caption}, score {finding['score']:.3f}")
            self._top += _TILE_SIDE + 36

    def _draw_tiles(self, strip_left: int, tiles: np.ndarray, diameter_mm: float) -> None:
        radius = min((diameter_mm / 2 + 5) / compute_field_of_view(diameter_mm), 0.48) * _TILE_SIDE
        for index, (plane, tile) in enumerate(zip(PLANES, tiles, strict=True)):
            left, top = strip_left + index * (_TILE_SIDE + _GAP), self._top + 20
            self._image.paste(Image.fromarray(tile), (left, top))
            center = left + _TILE_SIDE / 2, top + _TILE_SIDE / 2
            self._canvas.circle(center, radius, outline=_AMBER, width=2)
            self._draw_text(left + 4, top + 2, plane.name, 13, outline_width=1)

    def _draw_text(
        self,
        left: int,
        top: int,
        text: str,
        size: int = 16,
        color: str = _WHITE,
        outline_width: int = 0,
    ) -> None:
        font = ImageFont.load_default(size)
        self._canvas.text(
            (left, top), text, color, font, stroke_width=outline_width, stroke_fill="black"
        )
