"""`mtdist dataset`."""

from pathlib import Path
from typing import Annotated

import typer

from mtdist.cli.options import JsonOption, print_json

app = typer.Typer(
    help="Convert a public data set's labels to tables for `mtdist evaluate`.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("tcia-ctc")
def convert_tcia_ctc(
    sheets: Annotated[Path, typer.Argument(help="The directory of the three label sheets.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Write the tables here.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Write truth.csv, patients.csv and series.csv for TCIA's CT COLONOGRAPHY."""
    from mtdist.pipeline.datasets import tcia_ctc  # keeps `mtdist --help` fast

    summary = tcia_ctc.convert_tcia_ctc(sheets, out).attrs["summary"]
    if as_json:
        print_json(summary)
        return
    print(
        f"{summary['patients']} patients with {summary['lesions']} lesions. "
        f"{summary['patients_6_mm']} have one of 6 mm or more, and {summary['patients_10_mm']} "
        "one of 10 mm or more."
    )
    if summary["series"] is None:
        print("series.csv is not written, as the DICOM metadata digest is not beside the sheets.")
    else:
        print(f"series.csv lists their {summary['series']} series.")
    for note in summary["notes"]:
        print(note)
