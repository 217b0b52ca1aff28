"""The report's files: one HTML page for the cohort, and scripts that hold exams and scans.

With one page, a review spans the cohort in every browser: some have a storage for each file.
"""

import base64
import csv
import hashlib
import io
import json
from importlib.resources import files
from string import Template
from typing import Any

import pandas as pd

from mtdist.evaluation.sizes import round_diameter
from mtdist.report.planes import PLANES
from mtdist.report.review import MIN_FOLLOW_MM, SAME_CANDIDATE_MM
from mtdist.schema import SEGMENTS
from mtdist.storage.tables import encode_table

MIN_CARDS = 5  # the best unmarked candidates make up this number
NEAR_SLICES = 10  # a candidate within this many slices of a slice number is near it
_PALETTE = ("#e58fc0", "#ae92f2", "#62a0f0", "#4ccbd4", "#8fd08a", "#ddd08c", "#9aa3ad")
SEGMENT_COLORS = dict(zip((*SEGMENTS, ""), _PALETTE, strict=True))
_SCRIPTS = (
    *("common", "images", "decisions", "review_file"),
    *("list", "colon", "cards", "exam", "evaluation", "main"),
)
_LIST_COLUMNS = (
    *("name", "patient_id", "exam_id", "study_date", "status", "reason", "marks"),
    *("max_diameter_mm", "score", "page", "page_error", "scans", "targets"),
)


def encode_index_page(exams: pd.DataFrame, header: dict[str, Any]) -> bytes:
    """Encode index.html.

    Parameters
    ----------
    exams : pandas.DataFrame
        The rows of exams.csv, with each exam's digest as `name`, its page's summary, and `scans`,
        a list of (digest, scan id, position).
    header : dict
        The cohort's `id`, `name`, `provenance` and `threshold` as text, and its `evaluation`.

    Returns
    -------
    bytes
    """
    web = files("mtdist.report") / "web"
    style = (web / "style.css").read_text("utf-8")
    script = "\n".join((web / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    cells = _escape_scan_ids([scan[1] for scans in exams["scans"] for scan in scans])
    table = exams.assign(
        scans=[[(*scan, *cells.get(scan[1], ())) for scan in scans] for scans in exams["scans"]],
        max_diameter_mm=round_diameter(exams["max_diameter_mm"]),
    ).reindex(columns=_LIST_COLUMNS)
    cohort = header | {
        "columns": _LIST_COLUMNS,
        "rows": json.loads(table.to_json(orient="values", double_precision=6)),
        "planes": [{"name": plane.name, "sides": plane.sides} for plane in PLANES],
        "segment_colors": SEGMENT_COLORS,
        "min_cards": MIN_CARDS,
        "near_slices": NEAR_SLICES,
        "min_follow_mm": MIN_FOLLOW_MM,
        "same_candidate_mm": SAME_CANDIDATE_MM,
    }
    page = Template((web / "index.html").read_text("utf-8")).substitute(
        style=style,
        script=script,
        style_hash=_compute_hash(style),
        script_hash=_compute_hash(script),
        # With no "<" left, nothing in the data can end its element.
        cohort=encode_json(cohort).replace("<", "\\u003c"),
    )
    return page.encode()


def encode_data_page(document: dict[str, Any]) -> bytes:
    """Encode an exam's or a scan's document as a script that `loadPage` can load from disk."""
    return f"document.currentScript.page = {encode_json(document)};\n".encode()


def encode_json(value: Any) -> str:
    """Encode a value as strict, compact JSON."""
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def _escape_scan_ids(scan_ids: list[str]) -> dict[str, list[str]]:
    """Return the CSV cell of each id that a spreadsheet would otherwise run as a formula."""
    text = encode_table(pd.DataFrame({"scan_id": scan_ids}, dtype=str), header=False).decode()
    rows = zip(scan_ids, csv.reader(io.StringIO(text, newline="")), strict=True)
    return {scan_id: row for scan_id, row in rows if row != [scan_id]}


def _compute_hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
