"""Convert the JSON documents of cohort format 1 to the current format."""

import re
from typing import Any

from mtdist.schema import ReasonCode

# Format 1 did not record whether its model was the starter. This is the only starter it had.
_STARTER_DIGEST = "d0c781d76c88d570a829540dda621e41bd0eb8955292f100ef279d1f1aad7f10"
_MASK_NOTE = "searched within the given mask"
CANDIDATES_NOTE = "only the given candidates were scored"

# Format 1 stored messages without codes. The first pattern that matches gives the code.
_CODES_BY_PATTERN = {
    r"(is|are) missing between": ReasonCode.MISSING_SLICES,
    r"^slices are up to": ReasonCode.THICK_SLICES,
    r"^its voxels are|too coarse": ReasonCode.COARSE_VOXELS,
    r"overlapping acquisitions|alternate between": ReasonCode.MIXED_ACQUISITIONS,
    r"Hounsfield units": ReasonCode.INVALID_INTENSITIES,
    r"slices are blank": ReasonCode.BLANK_SLICES,
    r"^no distended colon": ReasonCode.NO_DISTENDED_COLON,
    r"stored volume is damaged": ReasonCode.CORRUPT_VOLUME,
    r"did not finish within": ReasonCode.TIMEOUT,
    r"crashed its worker": ReasonCode.WORKER_CRASH,
    r"out of memory": ReasonCode.OUT_OF_MEMORY,
}


def upgrade_state(document: dict[str, Any]) -> dict[str, Any]:
    """Return the content of cohort.json in the current format, except for its version."""
    if document["format_version"] > 1:
        return document
    upgraded = document | {"starter": document.get("model_digest") in (None, _STARTER_DIGEST)}
    upgraded["mask_setting"] = "format 1"
    if upgraded.pop("removing", False):
        upgraded["pending_removal"] = ["the removal was interrupted"]
    return upgraded


def upgrade_record(document: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a record.json in the current format."""
    if "conflict" not in document:
        return document
    if document.pop("conflict"):
        message = "another source holds different content under this id, and that was not searched"
        document["source_problem"] = [ReasonCode.SOURCE_CONFLICT, message]
    error = document["error"]
    document["error"] = _add_code(error, ReasonCode.INVALID_INPUT) if error else None
    document["failed_stage"] = document["failed_stage"] or None
    results = document["results"]
    if document["failed_stage"] == "ingest" and results and not document["volume_damaged"]:
        document["source_problem"] = [ReasonCode.SOURCE_DEGRADED, error]
        document["failed_stage"] = document["error"] = None
    for result in results.values():
        messages = result.get("problems", ())
        result["problems"] = [_add_code(message, ReasonCode.CORRUPT_SLICES) for message in messages]
    if "detect" in results:
        overrides_key = results["detect"].pop("given")
        if _MASK_NOTE in results["detect"]["notes"]:
            document |= {"mask_key": overrides_key, "mask_setting": "format 1"}
    return document


def _add_code(message: str, default: ReasonCode) -> list[str]:
    codes = (code for pattern, code in _CODES_BY_PATTERN.items() if re.search(pattern, message))
    return [next(codes, default), message]
