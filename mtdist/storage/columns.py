"""Conversion of a column of cells to text, numbers or binary labels."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import SupportsInt

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# Text that a spreadsheet would run as a formula is stored with a leading apostrophe.
FORMULA = r"['\s]*[=+\-@]"

MISSING = pa.array(["", "na", "n/a", "nan", "null", "none", "?", "#n/a", "<na>"])
# A number's pattern by its decimal separator. The other character may separate thousands.
_NUMBER_PATTERNS = {
    ".": r"^[-+]?((\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?|inf|infinity)$",
    ",": r"^[-+]?((\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[-+]?\d+)?|inf|infinity)$",
}
_ROUNDED_ID = r"^\d([.,]\d+)?[eE]\+\d\d+$"
_ID_NAME = re.compile(r"(?i:(^|[\W_]|patient|study|series|instance|scan|case)u?id)$|[a-z]U?I[Dd]$")
_POSITIVE_LABELS = {
    *("1", "true", "t", "yes", "y", "positive", "pos", "tp", "polyp", "malignant", "abnormal")
}
_NEGATIVE_LABELS = {
    *("0", "-1", "false", "f", "no", "n", "negative", "neg", "fp", "non-polyp", "benign", "normal")
}
_SAMPLE_SIZE = 20  # cells to test first, so that a long text column is rejected quickly


class BadCell(Exception):
    """The cell at `position` is invalid. `cause` completes the sentence "column 'x' ..."."""

    def __init__(self, position: SupportsInt, cause: str) -> None:
        self.position = int(position)
        self.cause = cause


class SeparatorConflictError(BadCell):
    """A number is ambiguous, and the table's other columns contradict the default reading."""


def is_id_name(name: str) -> bool:
    """Return whether a column's name is an id's: `case_id` or `StudyID`, but not `fluid`."""
    return _ID_NAME.search(name) is not None


def find_decimal_separators(columns: Iterable[pa.ChunkedArray], delimiter: str) -> str:
    """Return the `separators` argument of `as_numbers` for a table of text columns."""
    separators = {";"} if delimiter == ";" else set()
    # Without any comma no two columns can conflict, and large tables skip the parsing.
    columns = [column for column in columns if len(column)]
    if not any(_find_substring(column, ",") >= 0 for column in columns):
        return "".join(separators)
    for column in columns:
        with suppress(BadCell):
            _classify_numbers(column[:_SAMPLE_SIZE])
            text, valid_separators = _classify_numbers(column)
            # With semicolons, an ambiguous column is read as decimal, so it counts too.
            if len(valid_separators) == 1 or delimiter == ";":
                separators.update(s for s in valid_separators if _find_substring(text, s) >= 0)
    return "".join(sorted(separators))


def parse_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert cells to strings, removing the apostrophe that escapes a formula."""
    cells = cells.cast(pa.string()).fill_null("")
    if pc.any(pc.starts_with(cells, "'")).as_py():
        return pc.replace_substring_regex(cells, f"^'({FORMULA})", r"\1")
    return cells


def parse_ids(cells: pa.ChunkedArray, known_ids: Collection[str] | None) -> pa.ChunkedArray:
    """Convert cells to strings, rejecting an id in scientific notation unless it is known."""
    cells = parse_text(cells)
    if known_ids is None:
        return cells
    distinct = cells.unique()
    for value in distinct.filter(pc.match_substring_regex(distinct, _ROUNDED_ID)).to_pylist():
        if value not in known_ids:
            raise BadCell(
                pc.index(cells, value).as_py(),
                f"is {value!r}, an id rounded as if it were a number. Store ids as text",
            )
    return cells


def as_numbers(cells: pa.ChunkedArray, separators: str) -> np.ndarray:
    """Parse cells as floats, with the decimal separator that the column itself determines.

    Parameters
    ----------
    cells : pyarrow.ChunkedArray
    separators : str
        The decimal separators in use in the table, and ";" if that is its delimiter. They matter
        only if every cell is valid with either decimal separator, as 3.667 and 3,667 are. A point
        is then decimal, and so is a comma in a table delimited by semicolons, unless the table
        also uses the other decimal separator.

    Returns
    -------
    numpy.ndarray
        NaN where a value is missing.

    Raises
    ------
    BadCell
        If a cell is not a number, or the column's decimal separator is mixed or ambiguous.
    """
    if "," not in separators:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return cells.cast(pa.float64(), safe=False).to_numpy()
    cells = cells.cast(pa.string())
    text, valid_separators = _classify_numbers(cells)
    decimal_separator = valid_separators[0]
    if len(valid_separators) == 2:
        decimal_separator = "," if _find_substring(text, ",") >= 0 else "."
        _validate_ambiguous_column(cells, decimal_separator, separators)
    if decimal_separator == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    return pc.replace_substring(text, ",", "").cast(pa.float64()).to_numpy()


def parse_finite_numbers(
    cells: pa.ChunkedArray, separators: str, is_nullable: bool = False
) -> np.ndarray:
    """Parse cells with `as_numbers`, rejecting infinite and, unless nullable, missing values."""
    numbers = as_numbers(cells, separators)
    is_finite = ~np.isinf(numbers) if is_nullable else np.isfinite(numbers)
    if not is_finite.all():
        position = np.argmin(is_finite)
        raise BadCell(position, "is missing" if np.isnan(numbers[position]) else "is infinite")
    return numbers


def as_labels(cells: pa.ChunkedArray, positive: str | None) -> np.ndarray:
    """Parse a column of at most two values as booleans.

    Parameters
    ----------
    cells : pyarrow.ChunkedArray
    positive : str or None
        The value that means True. With None, the values must be conventional, such as 1 and 0.

    Returns
    -------
    numpy.ndarray of bool

    Raises
    ------
    BadCell
        If a value is missing, there are more than two, or the positive one is unknown.
    """
    codes, spellings = pd.factorize(cells.cast(pa.string()).fill_null("").to_pandas())
    values = np.array([label_key(spelling) for spelling in spellings], object)[codes]
    counts = pd.Series(values).value_counts()
    is_missing = np.isin(values, list(set(MISSING.to_pylist()) & set(counts.index) - {"none"}))
    if is_missing.any():
        raise BadCell(is_missing.argmax(), "is missing")
    listing = ", ".join(f"{value!r} ({count})" for value, count in counts.head(5).items())
    if len(counts) > 2:
        rarest = counts.index[-1]
        raise BadCell(
            np.argmax(values == rarest),
            f"is {rarest!r}. A label needs two values, not {len(counts)}: {listing}",
        )
    if positive is not None:
        if len(counts) and label_key(positive) not in counts:
            raise BadCell(0, f"is not {positive!r} in any row. The values are {listing}")
        return values == label_key(positive)
    positives = _POSITIVE_LABELS.intersection(counts.index)
    negatives = _NEGATIVE_LABELS.intersection(counts.index)
    if len(positives) > 1 or len(negatives) > 1 or len(positives | negatives) < len(counts):
        raise BadCell(0, f"needs 0 or 1, or the positive value named. The values are {listing}")
    return np.isin(values, list(positives))


def infer_values(cells: pa.ChunkedArray, separators: str) -> np.ndarray | pa.ChunkedArray:
    """Convert cells to booleans or numbers if all of them are, and otherwise to text."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return cells
    if len(cells) and pc.all(pc.is_in(pc.utf8_lower(cells), pa.array(["true", "false"]))).as_py():
        return cells.cast(pa.bool_())
    if pc.all(pc.equal(cells, "")).as_py():
        return cells
    try:
        _classify_numbers(cells[:_SAMPLE_SIZE])
        return as_numbers(cells, separators)
    except SeparatorConflictError:
        raise
    except BadCell:
        return parse_text(cells)


def label_key(spelling: str) -> str:
    """Normalize a label's case, quotes and number format, so that "1.0" equals "'1'"."""
    key = spelling.strip("'\" ").casefold().replace("−", "-")
    try:
        return f"{float(key.replace(',', '.')) + 0:.15g}"  # adding 0 turns -0.0 into 0.0
    except ValueError:
        return key


def _find_substring(cells: pa.ChunkedArray, substring: str) -> int:
    """Return the position of the first cell that contains `substring`, or -1."""
    return pc.index(pc.match_substring(cells, substring), True).as_py()


def _classify_numbers(cells: pa.ChunkedArray) -> tuple[pa.ChunkedArray, list[str]]:
    """Return the normalized cells, and the decimal separators with which all are numbers."""
    text = pc.utf8_lower(pc.utf8_trim(pc.utf8_normalize(cells, "NFKC"), "'\" "))
    text = pc.replace_substring(text, "−", "-")
    text = pc.replace_substring_regex(text, r"(\d) (\d{3})\b", r"\1\2")
    text = pc.if_else(pc.is_in(text, MISSING), None, text)
    has_digits = pc.match_substring_regex(text, r"^[-+]?([.,]?\d|inf)")
    is_valid = {
        separator: pc.and_(has_digits, pc.match_substring_regex(text, pattern))
        .fill_null(True)
        .to_numpy()
        for separator, pattern in _NUMBER_PATTERNS.items()
    }
    is_number = is_valid["."] | is_valid[","]
    if not is_number.all():
        position = np.argmin(is_number)
        raise BadCell(position, f"is {cells[position].as_py()!r}, not a number")
    valid_separators = [separator for separator in is_valid if is_valid[separator].all()]
    if not valid_separators:
        position = max(np.argmin(is_valid["."]), np.argmin(is_valid[","]))
        raise BadCell(
            position, f"is {cells[position].as_py()!r}, but others use another decimal separator"
        )
    return text, valid_separators


def _validate_ambiguous_column(cells: pa.ChunkedArray, separator: str, separators: str) -> None:
    """Raise unless `separator` can be taken as decimal in a column that is valid either way."""
    position = _find_substring(cells, separator)
    if position < 0:
        return
    other = "," if separator == "." else "."
    cause = f"is {cells[position].as_py()!r}, whose {separator!r} may mark decimals or thousands"
    hint = "Write all numbers with a decimal point and no thousands separator"
    if other in separators:
        raise SeparatorConflictError(
            position, f"{cause}, and another column's decimal separator is {other!r}. {hint}"
        )
    if separator == "," and ";" not in separators:
        raise BadCell(position, f"{cause}. {hint}")
