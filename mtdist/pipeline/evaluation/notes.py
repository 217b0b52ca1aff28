"""Sentences that say what an evaluation counted in a special way."""

from typing import Any

# The summary's key, the noun that it counts, and the consequence. `{are}` agrees with the count.
_COUNTED_NOTES = (
    ("marks_on_unlisted_scans", "mark", "{are} on unlisted scans and {are} left out"),
    ("failed_scans", "scan", "failed, and any lesion there counts as missed"),
    ("incomplete_scans", "scan", "{are} incomplete, and {are} counted like any other"),
    ("inadequate_exams", "patient", "{are} without an adequate exam, and so not a true negative"),
    ("missing_exams", "listed patient", "{are} without a scan, so any lesion counts as missed"),
    ("matched_by_size_only", "lesion", "{are} matched by size alone, which may be by chance"),
)


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or the plural."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def list_counted_notes(summary: dict[str, Any]) -> list[str]:
    """Return a sentence for each nonzero count of special cases in a detector's summary."""
    return [
        f"{format_count(count, noun)} {consequence.format(are='is' if count == 1 else 'are')}."
        for key, noun, consequence in _COUNTED_NOTES
        if (count := summary[key])
    ]
