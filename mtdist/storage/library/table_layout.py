"""The column roles and encoding of a library's first table, and their stored form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtdist.adaptive.encoding import Encoding
from mtdist.errors import InputError


@dataclass(frozen=True)
class ColumnRoles:
    """The roles of a table's columns.

    Parameters
    ----------
    label : str
        The column of labels.
    positive : str, optional
        The positive label, if it is not a standard one such as 1 or "yes".
    negative : sequence of str, optional
        The negative labels, if there are several.
    group, case : str, optional
        The columns of patient ids and case ids. The defaults are patient_id and case_id.
    features : sequence of str, optional
        The feature columns. The default is all other columns, except ids and `ignore`.
    ignore : sequence of str, optional
    text : sequence of str, optional
        Feature columns whose numbers are category codes.
    """

    label: str
    positive: str | None = None
    negative: Sequence[str] = ()
    group: str | None = None
    case: str | None = None
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    text: Sequence[str] = ()


def is_table_library(metadata: dict[str, Any]) -> bool:
    """Return whether a library's `metadata` is that of a library built from a table."""
    return "roles" in metadata


def encode_table_layout(roles: ColumnRoles, encoding: Encoding) -> dict[str, Any]:
    """Return the entries of a library's metadata that store `roles` and `encoding`."""
    return {
        "roles": {
            "label": roles.label,
            "positive": roles.positive,
            "negative": roles.negative,
            "group": roles.group,
            "case": roles.case,
            "features": roles.features,
            "ignore": roles.ignore,
            "text": roles.text,
        },
        "encoding": {"fills": encoding.fill_values, "categories": encoding.categories},
    }


def decode_table_layout(metadata: dict[str, Any], url: str) -> tuple[ColumnRoles, Encoding]:
    """Return the roles and encoding in the `metadata` of the library at `url`."""
    if not is_table_library(metadata):
        raise InputError(f"{url} was not built from a table, so it cannot be used with one")
    stored = metadata["roles"]
    roles = ColumnRoles(
        label=stored["label"],
        positive=stored["positive"],
        negative=stored["negative"],
        group=stored["group"],
        case=stored["case"],
        features=stored["features"],
        ignore=stored["ignore"],
        text=stored["text"],
    )
    return roles, Encoding(metadata["encoding"]["fills"], metadata["encoding"]["categories"])
