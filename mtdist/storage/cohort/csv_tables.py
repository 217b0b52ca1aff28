"""Read and edit the CSV tables that mtdist itself writes into a cohort."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pandas as pd

from mtdist.errors import InputError
from mtdist.schema import FINDINGS_DTYPES, OPTIONAL_FINDINGS_DTYPES
from mtdist.storage.columns import FORMULA
from mtdist.storage.file_store import FileStore

_ESCAPE = re.compile(f"^'(?={FORMULA})")
_CHUNK_BYTES = 2**20


def make_table(rows: Sequence[dict[str, Any]], dtypes: dict[str, str]) -> pd.DataFrame:
    """Return rows as a table with exactly the columns of `dtypes`. An absent value is empty."""
    columns = {}
    for name, dtype in dtypes.items():
        values = [row.get(name) for row in rows]
        if dtype == "str":
            values = [value or "" for value in values]
        columns[name] = pd.Series(values, dtype=dtype)
    return pd.DataFrame(columns)


def parse_table(
    data: bytes, dtypes: dict[str, str], optional_dtypes: dict[str, str] | None = None
) -> pd.DataFrame:
    """Parse a table exactly as mtdist wrote it, with none of the leniency of `read_table`.

    Parameters
    ----------
    data : bytes
        The CSV file.
    dtypes : dict
        The columns. Those that an earlier format lacks are added, empty.
    optional_dtypes : dict, optional
        Further columns that the file may have.

    Raises
    ------
    ValueError
        If the file was edited or is corrupt.
    """
    all_dtypes = dtypes | (optional_dtypes or {})
    text_columns = [name for name, dtype in all_dtypes.items() if dtype == "str"]
    table = pd.read_csv(
        io.BytesIO(data),
        dtype=all_dtypes,
        keep_default_na=False,
        na_values={name: [""] for name in all_dtypes.keys() - text_columns},
    )
    if list(table.columns[:2]) != list(dtypes)[:2] or not data.endswith(b"\n"):
        raise ValueError("it is not as mtdist wrote it")
    if absent_dtypes := {name: dtypes[name] for name in dtypes if name not in table}:
        table = table.join(make_table([{}] * len(table), absent_dtypes))
        table = table[[name for name in all_dtypes if name in table]]
    if b"'" in data:
        for name in table.columns.intersection(text_columns):
            table[name] = table[name].map(unescape_cell).astype("str")
    return table


def parse_findings(data: bytes) -> pd.DataFrame:
    """Parse the findings of a cohort or of one scan."""
    return parse_table(data, FINDINGS_DTYPES, OPTIONAL_FINDINGS_DTYPES)


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return _ESCAPE.sub("", cell)


def iterate_cells(store: FileStore, name: str, columns: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield these columns of each row of a table, if it exists. An absent column is empty."""
    with suppress(FileNotFoundError):
        yield from islice((cells for _, cells in _iterate_rows(store, name, columns)), 1, None)


def drop_rows(
    store: FileStore, name: str, columns: Sequence[str], should_drop: Callable[..., bool]
) -> None:
    """Rewrite a table, if necessary, without the rows whose `columns` satisfy `should_drop`.

    The table is copied row by row, since it may be larger than memory.
    """
    dropped = {cells for cells in set(iterate_cells(store, name, columns)) if should_drop(*cells)}

    def iterate_chunks() -> Iterator[bytes]:
        writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
        # The generator closes the file before it is replaced, which Windows requires.
        for index, (row, cells) in enumerate(_iterate_rows(store, name, columns)):
            if index == 0 or cells not in dropped:
                writer.writerow(row)
            if buffer.tell() > _CHUNK_BYTES:
                yield buffer.getvalue().encode()
                buffer.seek(0)
                buffer.truncate()
        yield buffer.getvalue().encode()

    if dropped:
        store.write(name, iterate_chunks(), durable=True)


def _iterate_rows(
    store: FileStore, name: str, columns: Sequence[str]
) -> Iterator[tuple[list[str], tuple[str, ...]]]:
    """Yield each row, from the header on, with the unescaped cells of `columns`."""
    with store.open(name) as file:
        rows = csv.reader(io.TextIOWrapper(file, "utf-8-sig", errors="replace", newline=""))
        header: list[str] = []
        for row in filter(None, rows):
            header = header or row
            if len(row) != len(header) or header[0] not in ("scan_id", "exam_id"):
                raise InputError(f"{store.url}/{name} was edited or is corrupt: delete it")
            cells = (row[header.index(each)] if each in header else "" for each in columns)
            yield row, tuple(map(unescape_cell, cells))
