"""Splitting of delimited text into cells: detection of the delimiter, the header and the rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtdist.errors import InputError
from mtdist.storage.columns import find_decimal_separators, is_id_name

_HEAD_LINE_COUNT = 50
_HEAD_SIZE = 1 << 21
_COMMENT_PREFIXES = ("# ", "```")
_NUMBER = re.compile(r"'?[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?'?|nan?", re.IGNORECASE)
_SPACE_DELIMITED_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # the default of R's write.table


@dataclass
class Cells:
    """A table before its columns are converted."""

    names: list[str] | None  # None for a table without a header
    columns: list[pa.ChunkedArray]
    row_numbers: np.ndarray  # as a spreadsheet shows them
    separators: str = ""  # see `columns.as_numbers`


@dataclass
class _Row:
    cells: list[str]
    start_line: int
    stop_line: int

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))


def normalize_column_name(name: str) -> str:
    """Remove the case, whitespace, underscores, hyphens and brackets of a column's name."""
    return re.sub(r"[\s_()\[\]-]", "", name).casefold()


def split_cells(
    data: bytes, expected_names: Collection[str], bare_list: bool, delimiter: str | None = None
) -> Cells:
    """Split UTF-8 text into columns of strings.

    Parameters
    ----------
    data : bytes
    expected_names : collection of str
        Normalized column names. The row with the most of them is the header.
    bare_list : bool
        Whether a single column has a header only if its name is expected.
    delimiter : str, optional
        Detected by default.

    Returns
    -------
    Cells
    """
    text = data.decode("utf-8-sig")[:_HEAD_SIZE]
    lines = list(islice(io.StringIO(text, newline=""), _HEAD_LINE_COUNT))
    delimiter = delimiter or _detect_delimiter(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    head, start_line = [], 0
    for cells in reader:
        if _has_content(cells):
            head.append(_Row([cell.strip() for cell in cells], start_line, reader.line_num))
        start_line = reader.line_num
    if not head:
        raise InputError("the file is empty")

    first_row, is_header = _find_first_row(head, expected_names, bare_list)
    skipped_line_count = first_row.stop_line if is_header else first_row.start_line
    body = [row for row in head if row.start_line >= skipped_line_count]
    widths = Counter(len(row.cells) for row in body or [first_row])
    width = max(widths, key=lambda width: (widths[width], width))
    names = None
    if is_header:
        names = first_row.cells
        if _has_row_names(names, body, lines, delimiter):
            names = ["", *names]
        # Some programs end the header, or every row but the header, with a delimiter.
        if any(names[width:]) or any(any(row.cells[len(names) :]) for row in body):
            width = len(names)
        names = (names + [""] * width)[:width]
    if not body and len(lines) < _HEAD_LINE_COUNT:
        return Cells(names, [pa.chunked_array([], pa.string())] * width, np.arange(0))

    offset = len("".join(lines[:skipped_line_count]).encode())
    if data.startswith(b"\xef\xbb\xbf"):
        offset += 3
    columns, row_numbers = _read_body(
        pa.py_buffer(data)[offset:], delimiter, width, skipped_line_count
    )
    value_columns = [
        column for index, column in enumerate(columns) if not (names and is_id_name(names[index]))
    ]
    return Cells(names, columns, row_numbers, find_decimal_separators(value_columns, delimiter))


def _has_content(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return bool(filled) and not filled[0].startswith((*_COMMENT_PREFIXES, "sep="))


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that gives most rows one width. A comma, maybe decimal, is last."""
    if lines and _SPACE_DELIMITED_HEADER.fullmatch(lines[0]):
        return " "

    def compute_agreement(delimiter: str) -> float:
        rows = list(filter(_has_content, csv.reader(lines, delimiter=delimiter)))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    best = max("\t;|,", key=compute_agreement)
    return best if compute_agreement(best) else ","


def _find_first_row(
    head: list[_Row], expected_names: Collection[str], bare_list: bool
) -> tuple[_Row, bool]:
    """Return the table's first row, below any title, and whether it is a header."""

    def count_expected_names(row: _Row) -> int:
        return sum(
            normalize_column_name(cell) in expected_names and not _NUMBER.fullmatch(cell)
            for cell in row.cells
        )

    header = max(head, key=count_expected_names)
    if count_expected_names(header):
        return header, True
    max_filled_count = max(row.filled_count for row in head)
    first_row = next(row for row in head if 2 * row.filled_count > max_filled_count)
    if bare_list and max_filled_count == 1:
        is_above_blank_line = len(head) > 1 and head[1].start_line > first_row.stop_line
        has_title = is_above_blank_line and " " in first_row.cells[0]
        return head[1] if has_title else head[0], False
    has_number = any(_NUMBER.fullmatch(cell) for cell in first_row.cells)
    has_word_above_number = any(
        cell and not _NUMBER.fullmatch(cell) and _NUMBER.fullmatch(last_cell)
        for cell, last_cell in zip(first_row.cells, head[-1].cells, strict=False)
    )
    return first_row, has_word_above_number or not has_number


def _has_row_names(names: list[str], body: list[_Row], lines: list[str], delimiter: str) -> bool:
    """Return whether each row starts with a unique name that has no header cell, as R writes it."""
    if not body or any(len(row.cells) != len(names) + 1 for row in body):
        return False
    if not any(row.cells[-1] for row in body) or len({row.cells[0] for row in body}) < len(body):
        return False
    is_quoted = all(lines[row.start_line].startswith('"') for row in body)
    is_numbered = all(row.cells[0].isdigit() for row in body)
    # An unquoted decimal comma adds a cell to each row too, so commas need more evidence.
    if delimiter == ",":
        return is_quoted and is_numbered
    return is_quoted or is_numbered


def _read_body(
    data: pa.Buffer, delimiter: str, width: int, line_offset: int
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Return the trimmed columns and their row numbers, without blank rows and comments."""
    skipped_indices, errors = [], []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if _has_content(row.text.split(delimiter)):
            row_number = row.number + line_offset
            errors.append(f"row {row_number} has {row.actual_columns} cells, not {width}")
            return "error"
        skipped_indices.append(row.number - 1)
        return "skip"

    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            data,
            # Arrow reports row numbers only when one thread reads.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        cause = errors[0] if errors else str(error)
        raise InputError(f"{cause}. Check for an extra delimiter or quotation mark") from None
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    indices = np.delete(np.arange(len(table) + len(skipped_indices)), skipped_indices)
    row_numbers = indices + line_offset + 1
    # Arrow lets the end of the file close a quotation mark, which would drop the rows between.
    ends_with_quote = data[max(len(data) - 64, 0) :].to_pybytes().rstrip().endswith(b'"')
    if len(table) and not ends_with_quote and re.search("[\r\n]", columns[-1][-1].as_py()):
        raise InputError(f"row {row_numbers[-1]} opens a quotation mark that is never closed")
    has_content = pc.not_equal(columns[0], "")
    for prefix in _COMMENT_PREFIXES:
        has_content = pc.and_not(has_content, pc.starts_with(columns[0], prefix))
    if pc.all(has_content).as_py():
        return columns, row_numbers
    for column in columns[1:]:
        has_content = pc.or_(has_content, pc.not_equal(column, ""))
    return [column.filter(has_content) for column in columns], row_numbers[has_content.to_numpy()]
