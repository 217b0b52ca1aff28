"""The options that assign roles to a feature table's columns."""

from typing import Annotated, Any

import typer

Label = Annotated[str | None, typer.Option(metavar="COL", help="The column of known labels.")]
Positive = Annotated[
    str | None,
    typer.Option(
        metavar="VALUE", help="The positive label, unless it is a standard one such as 1."
    ),
]
Negative = Annotated[
    list[str] | None,
    typer.Option(metavar="VALUE", help="Each negative label, if there are several."),
]
Group = Annotated[
    str | None,
    typer.Option(metavar="COL", help="Patient ids.  [default: patient_id, or a synonym]"),
]
Case = Annotated[
    str | None, typer.Option(metavar="COL", help="Case ids.  [default: case_id, if present]")
]
Features = Annotated[
    list[str] | None,
    typer.Option(
        "--feature", metavar="COL", help="A feature; repeatable.  [default: the other columns]"
    ),
]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="COL", help="A column to skip; repeatable.")
]
Text = Annotated[
    list[str] | None,
    typer.Option(metavar="COL", help="A feature whose numbers are category codes; repeatable."),
]


def select_set_options(**options: Any) -> dict[str, Any]:
    """Return the options whose value is not None."""
    return {name: value for name, value in options.items() if value is not None}
