"""Loading of a table's cells from any supported format, and lookup of its columns by name."""

import csv
import io
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtdist.errors import InputError
from mtdist.storage.delimited import Cells, normalize_column_name, split_cells

TableSource: TypeAlias = str | os.PathLike[str] | bytes | pd.DataFrame

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls
_MAX_EXACT_NUMBER = 1e15  # a spreadsheet keeps 15 digits
_HEADING_WORD = re.compile(
    r"(?i:\b(u?id|scan|series|case|name|patient|subject|study|exam|file|accession|number)s?\b)"
    r"|[a-z]U?ID\b"
)


def load_cells(source: TableSource, expected_names: Collection[str], bare_list: bool) -> Cells:
    """Load a DataFrame, Parquet file, workbook or delimited text. See `split_cells`."""
    try:
        if isinstance(source, pd.DataFrame):
            return _convert_arrow_table(pa.Table.from_pandas(source, preserve_index=False))
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            from pyarrow.parquet import ParquetFile  # slow to import, and rarely needed

            return _convert_arrow_table(ParquetFile(pa.BufferReader(data)).read())
        if data.startswith(_WORKBOOK_SIGNATURES):
            return _read_workbook(data, expected_names, bare_list)
        return split_cells(data, expected_names, bare_list)
    except UnicodeError:
        raise InputError(
            "this is not UTF-8 text, an Excel workbook or Parquet. Save it as CSV UTF-8"
        ) from None
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def get_column_indices(cells: Cells) -> dict[str, int]:
    """Return each column's index by name. An unnamed column is numbered, or dropped if empty."""
    indices: dict[str, int] = {}
    for index, column in enumerate(cells.columns):
        name = cells.names[index] if cells.names else ""
        if not name:
            if pc.all(pc.equal(column.cast(pa.string()), ""), min_count=0).as_py():
                continue
            name = f"unnamed {index + 1}" if cells.names else str(index + 1)
        if indices.setdefault(name, index) != index:
            raise InputError(f"two columns are named {name!r}")
    return indices


def match_columns(
    aliases: Mapping[str, list[str]], optional: set[str], names: list[str], has_header: bool
) -> dict[str, str]:
    """Map the table's column `names` to the requested names, which are the keys of `aliases`."""
    requested_names: dict[str, str] = {}
    for requested, spellings in aliases.items():
        matches = [requested] if requested in names else []
        for key in map(normalize_column_name, spellings):
            matches = matches or [name for name in names if normalize_column_name(name) == key]
        if len(matches) > 1:
            raise InputError(
                f"both {matches[0]!r} and {matches[1]!r} could be column {requested!r}"
            )
        if matches and matches[0] in requested_names:
            raise InputError(f"column {matches[0]!r} is requested twice")
        if matches:
            requested_names[matches[0]] = requested
        elif requested not in optional:
            hint = "" if has_header else "It has no header, so its columns are numbered. "
            listing = ", ".join(map(repr, names[:30]))
            raise InputError(f"there is no column {requested!r}. {hint}The columns are {listing}")
    return requested_names


def is_list_heading(entries: list[str], known_ids: Collection[str]) -> bool:
    """Return whether the first entry of a list of ids is a heading.

    Raises
    ------
    InputError
        If it is the only entry that is not in `known_ids`, and nothing else shows what it is.
    """
    if len(entries) < 2 or entries[0] in known_ids:
        return False
    first, others = entries[0], entries[1:]
    has_digit = re.search(r"\d", first) is not None
    if not has_digit:
        if all(re.search(r"\d", entry) for entry in others):
            return True
        has_word = [_HEADING_WORD.search(entry.replace("_", " ")) for entry in entries]
        if has_word[0] and not any(has_word[1:]):
            return True
    for pattern in (r"\s", r"[^\W\d]"):  # whitespace, or a letter, that no other entry has
        if re.search(pattern, first) and not any(re.search(pattern, entry) for entry in others):
            return len(others) > 2 or not has_digit
    if not has_digit and all(entry in known_ids for entry in others):
        raise InputError(
            f"{first!r} may be a heading or an id: no other table has it. Make the first line the "
            "column's name, such as scan_id"
        )
    return False


def _convert_arrow_table(table: pa.Table) -> Cells:
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_")])
    return Cells(table.column_names, table.columns, np.arange(1, len(table) + 1))


def _read_workbook(data: bytes, expected_names: Collection[str], bare_list: bool) -> Cells:
    """Read the only sheet with content, or else the one with the most expected column names."""
    from python_calamine import CalamineError  # only workbooks need the extension module

    try:
        sheets = pd.read_excel(
            io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise InputError(f"cannot be read as an Excel workbook: {error}") from None
    tables = {}
    for name, sheet in sheets.items():
        if not sheet.empty:
            text = sheet.map(_format_cell).to_csv(sep="\t", header=False, index=False)
            tables[name] = split_cells(text.encode(), expected_names, bare_list, "\t")
    if not tables:
        raise InputError("the workbook is empty")
    match_counts = {
        name: sum(normalize_column_name(column) in expected_names for column in cells.names or ())
        for name, cells in tables.items()
    }
    best = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(best) > 1:
        raise InputError(
            f"the sheets {best[0]!r} and {best[1]!r} could both be the table. Save one alone"
        )
    return tables[best[0]]


def _format_cell(value: Any) -> str:
    """Format a cell. An inexact integer gets an exponent, so that it is rejected as an id."""
    if isinstance(value, int | float) and abs(value) >= _MAX_EXACT_NUMBER:
        return np.format_float_scientific(float(value), trim="-")
    return "#N/A" if value != value else str(value)  # an error cell is NaN
