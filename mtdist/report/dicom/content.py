"""What the exported objects of an exam state, with its standard codes and its wording."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from mtdist.evaluation.sizes import format_diameter
from mtdist.report.dicom.instances import RESEARCH_NOTICE
from mtdist.report.dicom.series import SourceSeries
from mtdist.schema import Status

Row = dict[Any, Any]

DISCLAIMER = f"For {RESEARCH_NOTICE}. Not for diagnosis. No radiologist has reviewed these marks."
SEGMENT_CODES = {
    "rectum": codes.SCT.Rectum,
    "sigmoid": codes.SCT.SigmoidColon,
    "descending": codes.SCT.DescendingColon,
    "transverse": codes.SCT.TransverseColon,
    "ascending": codes.SCT.AscendingColon,
    "cecum": codes.SCT.Cecum,
}


class Scoring(NamedTuple):
    """The model and the threshold that produced a cohort's marks, as text."""

    model: str
    threshold: str


@dataclass
class ScanContent:
    """One scan of an exam.

    Attributes
    ----------
    position : str
    findings : list of dict
        Its findings that belong to marked lesions, whether or not they are marked themselves.
    series : SourceSeries or None
        None if the source does not hold the series that was searched.
    images : dict of str to numpy.ndarray
        The result of `render_finding`, by lesion id.
    """

    position: str
    findings: list[Row] = field(default_factory=list)
    series: SourceSeries | None = None
    images: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The scan's name for a reader, such as "prone series 3"."""
        number = self.series.series_number if self.series else ""
        return f"{self.position} series {number}".strip()


@dataclass
class ExamContent:
    """The results of one exam.

    Attributes
    ----------
    status : str
    reasons : list of str
        Why the status is not `ok`, or else notes.
    lesions : list of dict, or None
        The marked lesions, best first, each with a `tracking_uid`. None if there is no result.
    segments : pandas.DataFrame
        The coverage of the six segments.
    scans : list of ScanContent
    scoring : Scoring
    """

    status: str
    reasons: list[str]
    lesions: list[Row] | None
    segments: pd.DataFrame
    scans: list[ScanContent]
    scoring: Scoring

    def list_findings(self, lesion: Row) -> list[tuple[ScanContent, Row]]:
        """Return a lesion's findings, each with its scan."""
        return [
            (scan, finding)
            for scan in self.scans
            for finding in scan.findings
            if finding["lesion_id"] == lesion["lesion_id"]
        ]

    def format_conclusion(self) -> str:
        """Return the result in one line. Only an `ok` exam may read as negative."""
        if self.lesions is None:
            return f"{self.status.upper()}: the exam has no result. This is not a negative result."
        count = len(self.lesions)
        marked = f"{count} lesion is marked" if count == 1 else f"{count} lesions are marked"
        if self.status == Status.OK:
            return f"The whole colon was searched. {marked if count else 'No lesion is marked'}."
        if count:
            return f"{self.status.upper()}: {marked}, and others are not excluded."
        return f"{self.status.upper()}: lesions are not excluded. This is not a negative result."


def format_title(status: str, subject: str) -> str:
    """Return an object's title, which starts with the status unless that is `ok`."""
    return subject if status == Status.OK else f"{status.upper()} {subject}"


def format_lesion(lesion: Row) -> str:
    """Return a lesion's diameter, morphology and segment."""
    size = f"{format_diameter(lesion['diameter_mm'])} mm {lesion['morphology']}".strip()
    return f"{size}, {lesion['segment'] or 'segment unknown'}"


def compute_searched_percent(segment: Row) -> int:
    """Return a segment's coverage, rounded down so that only a whole segment has 100."""
    return int(100 * segment["searched_fraction"] + 1e-6)


def get_finding_code(lesion: Row) -> Code:
    """Return the code of a lesion's type."""
    return codes.SCT.Mass if lesion["morphology"] == "mass" else codes.SCT.PolypOfColon


def get_site_code(lesion: Row) -> Code:
    """Return the code of a lesion's segment, or that of the colon if the segment is unknown."""
    return SEGMENT_CODES.get(lesion["segment"], codes.SCT.Colon)
