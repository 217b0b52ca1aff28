"""Column names, stages, reason codes and cache versions, each declared once."""

from enum import StrEnum
from typing import Self

# Cache versions. Raise one when the same input gives another result, so that reruns redo the stage.
HEADER_VERSION = 4
INGEST_VERSION = 2
DETECT_VERSION = 2
SCORE_VERSION = 1
CLASSIFY_VERSION = 1
RENDER_VERSION = 2
EXAM_VERSION = 1
# A library of candidates is valid for one definition of the features and of the adaptation.
FEATURES_VERSION = 1
ADAPT_VERSION = 1

POSITION_COLUMNS = ["x_mm", "y_mm", "z_mm"]
BOUNDS_COLUMNS = ("x_min_mm", "y_min_mm", "z_min_mm", "x_max_mm", "y_max_mm", "z_max_mm")
SEGMENTS = ("rectum", "sigmoid", "descending", "transverse", "ascending", "cecum")
MORPHOLOGIES = ("sessile", "pedunculated", "flat", "mass")

# The columns of a cohort's tables, in order, with their pandas dtypes.
METADATA_COLUMNS = ("study_date", "series_description", "scanner", "kernel")
STATUS_DTYPES = {
    **dict.fromkeys(["scan_id", "patient_id", "status", "reason", "position", "stage"], "str"),
    "problems": "str",
    **dict.fromkeys(["candidates", "marks"], "Int64"),
    **dict.fromkeys(BOUNDS_COLUMNS, "float64"),
    **dict.fromkeys(["revision", "reason_codes", "exam_id", *METADATA_COLUMNS], "str"),
}
FINDINGS_DTYPES = {
    **dict.fromkeys(["scan_id", "patient_id"], "str"),
    **dict.fromkeys([*POSITION_COLUMNS, "diameter_mm", "score"], "float64"),
    "marked": "bool",
    "size_class": "str",
    "slice_number": "Int64",
    "candidate": "int64",
    **dict.fromkeys(["lesion_id", "segment"], "str"),
    "distance_mm": "float64",
    "morphology": "str",
    **dict.fromkeys(["height_mm", "volume_mm3", "mean_hu"], "float64"),
}
EXAM_SEGMENTS_DTYPES = {
    "segment": "str",
    **dict.fromkeys(["length_mm", "searched_fraction"], "float64"),
    "reason_codes": "str",
}
SEGMENTS_DTYPES = {"scan_id": "str", **EXAM_SEGMENTS_DTYPES}
LESIONS_DTYPES = {
    **dict.fromkeys(["exam_id", "patient_id", "lesion_id", "segment"], "str"),
    **dict.fromkeys(["distance_mm", "diameter_mm"], "float64"),
    "morphology": "str",
    "scan_count": "int64",
    "score": "float64",
    "marked": "bool",
    **dict.fromkeys(["height_mm", "volume_mm3", "mean_hu"], "float64"),
}
EXAMS_DTYPES = {
    **dict.fromkeys(["exam_id", "patient_id", "study_date", "status", "reason"], "str"),
    "marks": "Int64",
    **dict.fromkeys(["max_diameter_mm", "score"], "float64"),
    "scan_count": "int64",
    **dict.fromkeys(["reason_codes", "revision"], "str"),
}
CENTERLINE_DTYPES = {
    **dict.fromkeys([*POSITION_COLUMNS, "distance_mm"], "float64"),
    "segment": "str",
    "is_searched": "bool",
    "reason_code": "str",
    "radius_mm": "float64",
}
# Only some models, or a library, give these columns of findings.csv.
OPTIONAL_FINDINGS_DTYPES = {
    **dict.fromkeys(["qda_score", "massive_score", "uncertainty", "model_score"], "float64"),
    "similar_cases": "str",
}


class Stage(StrEnum):
    """The stages of one scan, in order. The values are the names that a cohort stores."""

    INGEST = "ingest"
    DETECT = "detect"
    SCORE = "score"
    CLASSIFY = "classify"
    RENDER = "draw"


class Status(StrEnum):
    """Whether a scan or an exam was searched well enough to be called negative."""

    OK = "ok"
    INCOMPLETE = "incomplete"
    FAILED = "failed"
    SKIPPED = "skipped"  # another reconstruction of the same acquisition was searched


class ReasonCode(StrEnum):
    """Why a scan or an exam is not `ok`. Scripts match these values, so they never change."""

    # The source files
    MISSING_SLICES = "missing_slices"
    CORRUPT_SLICES = "corrupt_slices"
    BLANK_SLICES = "blank_slices"
    MIXED_ACQUISITIONS = "mixed_acquisitions"
    UNKNOWN_GEOMETRY = "unknown_geometry"
    THICK_SLICES = "thick_slices"
    COARSE_VOXELS = "coarse_voxels"
    TOO_LARGE = "too_large"
    INVALID_INPUT = "invalid_input"
    # The images
    INVALID_INTENSITIES = "invalid_intensities"
    LOW_RESOLUTION = "low_resolution"
    PROJECTION = "projection"
    NOISE = "noise"
    METAL = "metal"
    # The colon
    NO_DISTENDED_COLON = "no_distended_colon"
    OUTSIDE_VOLUME = "outside_volume"
    COLLAPSED = "collapsed"
    UNTAGGED_FLUID = "untagged_fluid"
    UNCERTAIN_LUMEN = "uncertain_lumen"
    UNKNOWN_ORDER = "unknown_order"
    MASK_MISMATCH = "mask_mismatch"
    CANDIDATES_MISMATCH = "candidates_mismatch"
    # The cohort's state
    NOT_SEARCHED = "not_searched"
    NOT_SCORED = "not_scored"
    SOURCE_CONFLICT = "source_conflict"
    SOURCE_DEGRADED = "source_degraded"
    PATIENT_CONFLICT = "patient_conflict"
    REDUNDANT_RECONSTRUCTION = "redundant_reconstruction"
    CORRUPT_VOLUME = "corrupt_volume"
    MISSING_RECORD = "missing_record"
    # The task
    TIMEOUT = "timeout"
    WORKER_CRASH = "worker_crash"
    OUT_OF_MEMORY = "out_of_memory"
    INTERNAL_ERROR = "internal_error"


class Problem(str):
    """A message that explains why a scan cannot be called negative, with its reason code.

    Parameters
    ----------
    code : ReasonCode
        The stable code.
    message : str
        The explanation, which is also the string's value.
    """

    code: ReasonCode

    def __new__(cls, code: ReasonCode, message: str) -> Self:
        """Create the string, and attach its code."""
        problem = super().__new__(cls, message)
        problem.code = code
        return problem

    def __reduce__(self) -> tuple[type, tuple[ReasonCode, str]]:
        return Problem, (self.code, str(self))
