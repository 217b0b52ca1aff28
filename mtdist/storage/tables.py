"""Reading, validation and writing of users' tables."""

import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from mtdist.errors import InputError
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage import columns
from mtdist.storage.atomic import write_atomically
from mtdist.storage.delimited import normalize_column_name
from mtdist.storage.table_formats import TableSource as TableSource
from mtdist.storage.table_formats import (
    get_column_indices,
    is_list_heading,
    load_cells,
    match_columns,
)

logger = logging.getLogger("mtdist")

# Other names of a column, including those of LUNA16.
ALIASES = {
    "scan_id": ["seriesuid", "SeriesInstanceUID"],
    "x_mm": ["coordX"],
    "y_mm": ["coordY"],
    "z_mm": ["coordZ"],
    "score": ["probability"],
}
_FORMULA = re.compile(columns.FORMULA)
_LIST_HEADINGS = ["id", "ids", "uid", "scan", "scans", "scan_ids", "series", "case", "name"]


def read_table(
    source: TableSource,
    *,
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    labels: Sequence[str] = (),
    optional: Iterable[str] = (),
    nullable: Collection[str] = (),
    positive: str | None = None,
    others: bool = True,
    bare_list: bool = False,
    known_ids: Collection[str] | None = (),
) -> pd.DataFrame:
    r"""Read and validate a table.

    Column names match regardless of case and spacing, and the result spells them as requested.
    Without a header, the columns are named "1", "2" and so on.

    Parameters
    ----------
    source : path, bytes or pandas.DataFrame
        Delimited UTF-8 text, an Excel workbook or Parquet.
    text, numbers, labels : sequence of str
        The required columns of strings, finite floats and booleans. No cell may be empty.
    optional : iterable of str
        Those of the columns above that may be absent. Optional text may also be "".
    nullable : collection of str
        Those of `numbers` whose cells may be missing, which gives NaN.
    positive : str, optional
        The value of `labels` that means True, if it is not a conventional one such as 1.
    others : bool
        Whether to return the remaining columns too: as text if the name is an id's, and otherwise
        as floats (NaN where missing), booleans or text.
    bare_list : bool
        Whether a single column, with any heading or none, is the first of `text`.
    known_ids : collection of str or None
        Ids that exist elsewhere, and so are neither headings nor rounded numbers. None accepts
        every id.

    Returns
    -------
    pandas.DataFrame
        Indexed by row number, as a spreadsheet shows it.

    Raises
    ------
    InputError
        Naming the file, and the row and column of an invalid cell.

    Examples
    --------
    >>> read_table(b"Scan ID;Score\n007;0,5", text=["scan_id"], numbers=["score"]).to_dict("list")
    {'scan_id': ['007'], 'score': [0.5]}
    """
    table_name = get_table_name(source)
    aliases = {name: [name, *ALIASES.get(name, [])] for name in [*text, *numbers, *labels]}
    optional = set(optional)
    spellings = [spelling for names in aliases.values() for spelling in names]
    if bare_list:
        spellings += _LIST_HEADINGS
    try:
        cells = load_cells(source, set(map(normalize_column_name, spellings)), bare_list)
        indices = get_column_indices(cells)
        if bare_list and len(indices) == 1:
            ((name, index),) = indices.items()
            if normalize_column_name(name) not in map(normalize_column_name, text[1:]):
                indices = {text[0]: index}
            entries = [] if cells.names else cells.columns[index].to_pylist()
            if is_list_heading(entries, set(known_ids or ())):
                logger.info(f"{table_name}: {entries[0]!r} is read as the heading")
                body = [column[1:] for column in cells.columns]
                cells = replace(cells, columns=body, row_numbers=cells.row_numbers[1:])
        requested_names = match_columns(aliases, optional, list(indices), cells.names is not None)
    except InputError as error:
        raise InputError(f"{table_name}: {error}") from None

    table: dict[str, Any] = {}
    for header_name, index in indices.items():
        name, column = requested_names.get(header_name, header_name), cells.columns[index]
        try:
            if header_name not in requested_names:
                if others and columns.is_id_name(name):
                    table[name] = columns.parse_text(column)
                elif others:
                    table[name] = columns.infer_values(column, cells.separators)
            elif name in labels:
                table[name] = columns.as_labels(column, positive)
            elif name in numbers:
                table[name] = columns.parse_finite_numbers(
                    column, cells.separators, name in nullable
                )
            else:
                table[name] = columns.parse_ids(column, known_ids)
                if name not in optional and (empty := pc.index(table[name], "").as_py()) >= 0:
                    raise columns.BadCell(empty, "is empty")
        except columns.BadCell as error:
            location = f"{table_name}, row {cells.row_numbers[error.position]}"
            raise InputError(f"{location}: column {header_name!r} {error.cause}") from None
        except pa.ArrowException:
            raise InputError(
                f"{table_name}: column {header_name!r} holds {column.type}, not text or numbers"
            ) from None
    return pa.table(table).to_pandas().set_axis(pd.Index(cells.row_numbers, name="row"))


def read_truth(source: TableSource, known_ids: Collection[str] = ()) -> pd.DataFrame:
    """Read a table with a row for each lesion in each scan.

    Parameters
    ----------
    source, known_ids
        As for `read_table`.

    Returns
    -------
    pandas.DataFrame
        scan_id, x_mm, y_mm, z_mm, diameter_mm, lesion_id and patient_id ("" if not given), and
        any other columns.

    Raises
    ------
    InputError
        If the table is invalid, a diameter is not positive, or a lesion is listed twice.
    """
    truth = read_table(
        source,
        text=["scan_id", "lesion_id", "patient_id"],
        numbers=[*POSITION_COLUMNS, "diameter_mm"],
        optional=["lesion_id", "patient_id"],
        known_ids=known_ids,
    )
    validate_lesions(source, truth)
    return fill_optional_text(truth, "patient_id", "lesion_id")


def validate_lesions(source: TableSource, truth: pd.DataFrame) -> None:
    """Raise `InputError` if a diameter is not positive, or a position is listed twice."""
    validate_rows(source, truth["diameter_mm"] <= 0, "diameter_mm must be above 0")
    is_duplicate = truth.duplicated(["scan_id", *POSITION_COLUMNS]) & truth["x_mm"].notna()
    validate_rows(source, is_duplicate, "this lesion is listed twice")


def read_scans(source: TableSource, known_ids: Collection[str] = ()) -> pd.DataFrame:
    """Read a scan list.

    Parameters
    ----------
    source, known_ids
        As for `read_table`.

    Returns
    -------
    pandas.DataFrame
        One row per scan: scan_id, patient_id ("" if not given), and any other columns.

    Raises
    ------
    InputError
        If the table is invalid or empty, or a scan has two patients.
    """
    scans = read_table(
        source,
        text=["scan_id", "patient_id"],
        optional=["patient_id"],
        bare_list=True,
        known_ids=known_ids,
    )
    if scans.empty:
        raise InputError(f"{get_table_name(source)}: no scan is listed")
    scans = fill_optional_text(scans, "patient_id").drop_duplicates(["scan_id", "patient_id"])
    validate_rows(source, scans.duplicated("scan_id"), "this scan is listed under two patients")
    validate_distinct_ids(source, scans["patient_id"], known_ids=known_ids)
    return scans


def read_findings(source: TableSource, known_ids: Collection[str] | None = ()) -> pd.DataFrame:
    """Read any detector's marks.

    Parameters
    ----------
    source, known_ids
        As for `read_table`.

    Returns
    -------
    pandas.DataFrame
        scan_id, x_mm, y_mm, z_mm and score, and those of patient_id, marked, diameter_mm,
        lesion_id, segment, position and slice_number that the table has.

    Raises
    ------
    InputError
        If the table is invalid.
    """
    text, numbers = (
        ["patient_id", "lesion_id", "segment", "position"],
        ["diameter_mm", "slice_number"],
    )
    return read_table(
        source,
        text=["scan_id", *text],
        numbers=[*POSITION_COLUMNS, "score", *numbers],
        labels=["marked"],
        optional=[*text, *numbers, "marked"],
        nullable=numbers,
        others=False,
        known_ids=known_ids,
    )


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table atomically, without its index.

    Parameters
    ----------
    table : pandas.DataFrame
    path : path
        The suffixes .tsv and .parquet select those formats. Any other gives CSV.

    Raises
    ------
    InputError
        If the file cannot be written.
    """
    write_atomically(path, encode_table_file(table, path))


def encode_table_file(table: pd.DataFrame, path: str | os.PathLike[str]) -> bytes:
    """Return the bytes that `write_table` writes to `path`."""
    suffix = Path(path).suffix.lower()
    if suffix == ".parquet":
        return table.to_parquet(index=False)
    return encode_table(table, separator="\t" if suffix == ".tsv" else ",")


def encode_table(table: pd.DataFrame, header: bool = True, separator: str = ",") -> bytes:
    """Encode a table as delimited text, escaping formulas with a leading apostrophe.

    Parameters
    ----------
    table : pandas.DataFrame
    header : bool
        Whether to write the column names.
    separator : str
        The delimiter.

    Returns
    -------
    bytes
        UTF-8 text. `read_table` removes the apostrophes again.
    """
    table = table.rename(columns=_escape_formula)
    for name, dtype in table.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            is_formula = table[name].astype(str).str.match(columns.FORMULA, na=False)
            if is_formula.any():
                table[name] = [_escape_formula(value) for value in table[name].tolist()]
    # The csv module quotes a carriage return only if that is part of the line ending.
    text = table.to_csv(index=False, header=header, sep=separator, lineterminator="\r\n")
    return text.replace("\r\n", "\n").encode()


def get_table_name(source: TableSource) -> str:
    """Return a table's name for messages: its path, or "the table"."""
    return "the table" if isinstance(source, pd.DataFrame | bytes) else os.fspath(source)


def fill_optional_text(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """Add absent text columns as "", and replace missing-value markers, such as R's NA, by ""."""
    for name in names:
        values = table[name] if name in table else pd.Series("", table.index, dtype=str)
        is_missing = values.str.lower().isin(columns.MISSING.to_pylist())
        table = table.assign(**{name: values.mask(is_missing, "")})
    return table


def validate_rows(source: TableSource, is_invalid: pd.Series, cause: str) -> None:
    """Raise `InputError` with `cause` for the first invalid row of a table from `read_table`."""
    if is_invalid.any():
        raise InputError(f"{get_table_name(source)}, row {is_invalid.idxmax()}: {cause}")


def validate_distinct_ids(
    source: TableSource, ids: pd.Series, within: ArrayLike = 0, known_ids: Collection[str] = ()
) -> None:
    """Raise if two ids that group rows, such as patient ids, are near-duplicates.

    Parameters
    ----------
    source : path, bytes or pandas.DataFrame
        The table, for the error message.
    ids : pandas.Series
        A column from `read_table`.
    within : array_like
        Only rows with the same value are compared.
    known_ids : collection of str
        Ids that are known to be distinct from each other.

    Raises
    ------
    InputError
    """
    if not find_near_duplicates(ids.unique().tolist()):
        return
    for _, rows in pd.DataFrame({"within": within, "id": ids}).groupby("within"):
        for name, original in find_near_duplicates(rows["id"].tolist()):
            if name not in known_ids or original not in known_ids:
                row, original_row = ((rows["id"] == value).idxmax() for value in (name, original))
                raise InputError(
                    f"{get_table_name(source)}, row {row}: {ids.name} {name!a} is nearly row "
                    f"{original_row}'s {original!a}. Make them identical, or clearly different"
                )


def normalize_id(name: str) -> str:
    """Remove an id's letter case, its Unicode form, and trailing periods and null characters."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")


def find_near_duplicates(
    ids: Iterable[str], reference_ids: Iterable[str] | None = None
) -> list[tuple[str, str]]:
    """Find pairs of different ids that are probably two spellings of one id.

    Ids within one table are compared by `normalize_id`. Between two tables, what an export
    changes throughout a column is ignored as well: leading zeros, a final ".0", the direction of
    slashes, and an image file's suffix.

    Parameters
    ----------
    ids : iterable of str
    reference_ids : iterable of str, optional
        Another table's ids. Those that `ids` holds exactly are matched already, and are skipped.
        By default, `ids` are compared with each other.

    Returns
    -------
    list of (str, str)
        An id and the reference id, or earlier id, that it resembles, in the order of `ids`.

    Examples
    --------
    >>> find_near_duplicates(["p1", "p2", "P1"])
    [('P1', 'p1')]
    >>> find_near_duplicates(["7", "8"], ["007", "8"])
    [('7', '007')]
    """
    unique_ids = dict.fromkeys(filter(None, ids))
    if reference_ids is None:
        get_key, originals = normalize_id, list(unique_ids)
    else:
        get_key, originals = _normalize_exported_id, sorted(set(reference_ids) - {"", *unique_ids})
    by_key = {get_key(original): original for original in reversed(originals)}
    if not by_key:
        return []
    pairs = ((name, by_key.get(get_key(name), name)) for name in unique_ids)
    return [(name, original) for name, original in pairs if name != original]


def _normalize_exported_id(name: str) -> str:
    key = normalize_id(name).replace("\\", "/")
    return re.sub(r"\.(nii|nii\.gz|nrrd|mha|mhd)$|(?<=\d)\.0$", "", key).lstrip("0")


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
