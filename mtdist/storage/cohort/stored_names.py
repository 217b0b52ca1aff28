"""The mapping between the Python fields of a dataclass and the names that a cohort stores."""

from dataclasses import MISSING, field, fields
from functools import cache
from typing import Any

from mtdist.errors import InputError


class NewerFormatError(InputError):
    """A stored document has a field that only a later version of mtdist knows."""


def stored_as(name: str, default: Any = MISSING, *, factory: Any = MISSING) -> Any:
    """Declare a dataclass field that is stored under `name`, whatever it is called in Python."""
    return field(default=default, default_factory=factory, metadata={"stored_name": name})


def to_document(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass by their stored names."""
    return {each.metadata["stored_name"]: getattr(value, each.name) for each in fields(value)}


def to_arguments(dataclass_type: type, document: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments for a stored document.

    Raises
    ------
    NewerFormatError
        If `document` has an unknown field.
    """
    names = _get_field_names(dataclass_type)
    try:
        return {names[stored]: value for stored, value in document.items()}
    except KeyError as error:
        raise NewerFormatError(f"it has the field {error}, which needs a newer mtdist") from None


@cache
def _get_field_names(dataclass_type: Any) -> dict[str, str]:
    return {each.metadata["stored_name"]: each.name for each in fields(dataclass_type)}
