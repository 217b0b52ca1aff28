"""Reading a user's table as cases: the label, id and feature columns."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from mtdist.adaptive.inputs import MAX_FEATURE_VALUE
from mtdist.errors import InputError
from mtdist.storage import columns as convert
from mtdist.storage.delimited import normalize_column_name
from mtdist.storage.library.reader import StoredLibrary
from mtdist.storage.library.table_layout import ColumnRoles
from mtdist.storage.tables import (
    TableSource,
    find_near_duplicates,
    get_table_name,
    read_table,
    validate_distinct_ids,
    validate_rows,
)

log = logging.getLogger("mtdist")
MAX_CATEGORIES = 100
MAX_FEATURES = 2000  # after one-hot encoding; the baseline's fit takes cubic time in this number
_MAX_LISTED_COLUMNS = 30
_PATIENT_COLUMN = re.compile(
    "(patient|subject|participant|person)(id|no|number|name)?|(pat|pt|subj)(id|no)|pid|mrn"
)
_MISSING_CATEGORIES = set(convert.MISSING.to_pylist()) - {"none"}  # "none" is a valid category


@dataclass(frozen=True)
class TableCases:
    """A table's rows. Without id columns, a case's id is generated and is also its patient's."""

    table: pd.DataFrame  # the feature columns before encoding, indexed by row number
    is_positive: np.ndarray | None
    groups: np.ndarray
    case_ids: np.ndarray
    roles: ColumnRoles  # with every default resolved, so that later tables are read the same way


def read_cases(source: TableSource, roles: ColumnRoles) -> TableCases:
    """Read a labeled table, and resolve the roles that `roles` leaves at their defaults."""
    id_columns = [roles.group or "patient_id", roles.case or "case_id"]
    optional_ids = [name for name in id_columns if name not in (roles.group, roles.case)]
    table = read_table(
        source, text=[roles.label, *id_columns, *roles.text], optional=[*optional_ids, *roles.text]
    )
    if table.empty:
        raise InputError(f"{get_table_name(source)} has no rows")
    if id_columns[0] not in table and (name := _find_patient_column(table, roles)):
        log.info(f"patient ids: {name!r}")
        return read_cases(source, replace(roles, group=name))
    group, case = (name if name in table else None for name in id_columns)
    features = _select_features(source, table, roles, id_columns)
    text = [name for name in features if name in roles.text or _is_categorical(table[name])]
    positive, negative = _resolve_labels(source, table, roles)
    roles = ColumnRoles(roles.label, positive, negative, group, case, features, (), text)
    cases = _convert_table(source, table, roles)
    feature_count = len(features) - len(text)
    for name in text:
        feature_count += (count := cases.table[name].nunique())
        if count > MAX_CATEGORIES:
            raise InputError(
                f"{get_table_name(source)}: column {name!r} has {count} categories; expected at "
                f"most {MAX_CATEGORIES}. List it in `ignore`, or list the `features`"
            )
    if feature_count > MAX_FEATURES:
        raise InputError(
            f"{get_table_name(source)} has {feature_count:,} features, counting each category; "
            f"expected at most {MAX_FEATURES:,}. List fewer in `features`"
        )
    log.info(f"features: {_format_names(features)}")
    return cases


def read_matching_cases(source: TableSource, roles: ColumnRoles, is_labeled: bool) -> TableCases:
    """Read a table with the `roles` of an earlier one. Only a labeled one must have their ids."""
    id_columns = [name for name in (roles.group, roles.case) if name]
    if is_labeled:
        table = read_table(
            source, text=[roles.label, *id_columns, *roles.text], optional=roles.text
        )
    else:
        text = [*id_columns, *roles.text]
        table, roles = read_table(source, text=text, optional=text), replace(roles, label="")
    if table.empty:
        raise InputError(f"{get_table_name(source)} has no rows")
    table_names = _resolve_columns(source, table, roles.features)
    table = table.rename(columns=dict(zip(table_names, roles.features, strict=True)))
    # The result's roles name only the id columns that this table has.
    group, case = (name if name in table else None for name in (roles.group, roles.case))
    return _convert_table(source, table, replace(roles, group=group, case=case))


def validate_patient_spelling(
    source: TableSource, cases: TableCases, library: StoredLibrary
) -> None:
    """Raise InputError for a patient id that is a near duplicate of one in the library."""
    if not cases.roles.group:
        return
    patient_ids = pd.unique(cases.groups)
    for shard in range(len(library.shards)):
        library_ids = library.read_shard(shard, "groups")
        for patient_id, library_id in find_near_duplicates(patient_ids, library_ids):
            validate_rows(
                source,
                pd.Series(cases.groups == patient_id, cases.table.index),
                f"patient {patient_id!a} is a near duplicate of the library's {library_id!a}; "
                "make the ids identical or clearly different",
            )


def _find_patient_column(table: pd.DataFrame, roles: ColumnRoles) -> str | None:
    """Return the first column that is named like a patient id and has no other role."""
    assigned = [roles.label, roles.case or "", *roles.features, *roles.ignore, *roles.text]
    assigned = list(map(normalize_column_name, assigned))
    for name in table:
        is_match = _PATIENT_COLUMN.fullmatch(re.sub(r"[\W_]", "", name.casefold()))
        if is_match and normalize_column_name(name) not in assigned:
            return name
    return None


def _select_features(
    source: TableSource, table: pd.DataFrame, roles: ColumnRoles, id_columns: list[str]
) -> list[str]:
    reserved = {roles.label, *id_columns, *_resolve_columns(source, table, roles.ignore)}
    _resolve_columns(source, table, roles.text)
    features = _resolve_columns(source, table, roles.features)
    if conflicts := reserved.intersection(features):
        raise InputError(
            f"{get_table_name(source)}: column {conflicts.pop()!r} is a label, an id or ignored, "
            "so it cannot also be in `features`"
        )
    if not features:
        names = [name for name in table if name not in reserved]
        features = [
            name for name in names if name in roles.text or not _is_id_or_empty(table[name])
        ]
        if skipped := [name for name in names if name not in features]:
            log.warning(f"skipped id, row-number and empty columns: {_format_names(skipped)}")
    if not features:
        raise InputError(f"{get_table_name(source)} has no feature columns")
    return features


def _convert_table(source: TableSource, table: pd.DataFrame, roles: ColumnRoles) -> TableCases:
    features = pd.DataFrame(
        {
            name: _normalize_categories(table[name])
            if name in roles.text
            else _convert_numbers(source, table[name])
            for name in roles.features
        }
    )
    is_positive = None
    if roles.label:
        labels = _normalize_categories(table[roles.label])
        is_positive = (labels == roles.positive).to_numpy(bool)
        validate_rows(
            source,
            ~labels.isin([roles.positive, *roles.negative]),
            f"column {roles.label!r} is neither the positive label {roles.positive!r} nor a "
            f"negative one ({_format_names(roles.negative)})",
        )
    for name in (roles.group, roles.case):
        if name:
            validate_rows(source, table[name] == "", f"column {name!r} is empty")
    if roles.group:
        validate_distinct_ids(source, table[roles.group])
    if roles.case:
        case_ids = table[roles.case].to_numpy(object)
        if roles.label:
            validate_rows(source, table[roles.case].duplicated(), "the case id is a duplicate")
    else:
        # Ids derived from the content keep a table from being added twice or retrieving itself.
        content = features.join(table[roles.group]) if roles.group else features
        hashes = pd.util.hash_pandas_object(content, index=False).to_numpy()
        digest = hashlib.sha256(hashes).hexdigest()[:8]
        case_ids = np.array([f"{digest}-{row}" for row in range(1, len(table) + 1)], object)
    groups = table[roles.group].to_numpy(object) if roles.group else case_ids
    return TableCases(features, is_positive, groups, case_ids, roles)


def _resolve_labels(
    source: TableSource, table: pd.DataFrame, roles: ColumnRoles
) -> tuple[str, list[str]]:
    """Return the normalized positive label and negative labels."""
    if roles.negative:
        negative = list(map(_normalize_category, roles.negative))
        if roles.positive is None or _normalize_category(roles.positive) in negative:
            raise InputError(
                f"`positive` must be set and differ from `negative` {negative}, got "
                f"{roles.positive!r}"
            )
        return _normalize_category(roles.positive), negative
    labels = _normalize_categories(table[roles.label])
    try:
        is_positive = convert.as_labels(pa.chunked_array([table[roles.label]]), roles.positive)
    except convert.BadCell as error:
        hint = ". List the labels in `positive` and `negative`" if labels.nunique() > 2 else ""
        raise _make_cell_error(source, table[roles.label], error, hint) from None
    if is_positive.all() or not is_positive.any():
        raise InputError(f"{get_table_name(source)}: column {roles.label!r} has only one class")
    return labels[is_positive].iloc[0], [labels[~is_positive].iloc[0]]


def _normalize_categories(column: pd.Series) -> pd.Series:
    codes, values = pd.factorize(column)
    categories = np.array([*map(_normalize_category, values), ""], object)
    return pd.Series(categories[codes], column.index, dtype=object)


def _normalize_category(value: object) -> str:
    """Normalize letter case, white space, Unicode form and number format. Missing gives ""."""
    key = convert.label_key(" ".join(unicodedata.normalize("NFKC", str(value)).split()))
    return "" if key in _MISSING_CATEGORIES else key


def _convert_numbers(source: TableSource, column: pd.Series) -> pd.Series:
    if not pd.api.types.is_numeric_dtype(column):
        try:
            values = convert.as_numbers(pa.chunked_array([column.to_numpy(object)]), "")
        except convert.BadCell as error:
            hint = ". If it holds categories, list it in `text`"
            raise _make_cell_error(source, column, error, hint) from None
        column = pd.Series(values, column.index, name=column.name)
    column = column.astype(float)
    if (is_infinite := np.abs(column.to_numpy()) > MAX_FEATURE_VALUE).any():
        cause = f"column {column.name!r} is infinite"
        validate_rows(source, pd.Series(is_infinite, column.index), cause)
    return column


def _is_categorical(column: pd.Series) -> bool:
    """Return whether most cells are text. Otherwise the column is numeric, with invalid cells."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    counts = _normalize_categories(column).value_counts().drop("", errors="ignore")
    is_number = counts.index.astype(str).str.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?")
    return bool(counts[is_number].sum() < counts.sum() / 2)


def _is_id_or_empty(column: pd.Series) -> bool:
    if convert.is_id_name(name := str(column.name)) or name.casefold().startswith("unnamed"):
        return True
    if pd.api.types.is_numeric_dtype(column):
        return bool(column.isna().all())
    return bool((_normalize_categories(column) == "").all())


def _resolve_columns(source: TableSource, table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Return the table's spelling of each of the column `names`."""
    by_normalized_name = {normalize_column_name(name): name for name in table}
    resolved = []
    for name in names:
        table_name = name if name in table else by_normalized_name.get(normalize_column_name(name))
        if table_name is None:
            raise InputError(
                f"{get_table_name(source)} has no column {name!r}; its columns are "
                f"{_format_names(list(table))}"
            )
        resolved.append(table_name)
    return resolved


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(map(repr, names[:_MAX_LISTED_COLUMNS]))
    return f"{text}, ..." if len(names) > _MAX_LISTED_COLUMNS else text


def _make_cell_error(
    source: TableSource, column: pd.Series, error: convert.BadCell, hint: str
) -> InputError:
    location = f"{get_table_name(source)}, row {column.index[error.position]}"
    return InputError(f"{location}: column {column.name!r} {error.cause}{hint}")
