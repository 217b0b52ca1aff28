"""Options, output helpers and exit codes that the commands share."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtdist.storage.json_utils import format_json

if TYPE_CHECKING:
    from mtdist.execution.cluster import Cluster

EXIT_SCAN_PROBLEMS = 1
EXIT_INPUT_ERROR = 2
EXIT_INTERNAL_ERROR = 3

received_signals: list[int] = []

CohortOption = Annotated[
    str,
    typer.Option("--cohort", metavar="DIR", help="The cohort: a directory, or a URL (s3://...)."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="One-thread workers to start.  [default: one per core]"),
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use a running Dask scheduler.")
]
SchedulerFileOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use the scheduler that wrote this file.")
]
KindOption = Annotated[
    str | None, typer.Option("--cluster", metavar="local|slurm", help="Where workers start.")
]
WaitOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", min=0, help="How long to wait for a scheduler or workers."),
]


@contextmanager
def open_cluster(
    context: typer.Context,
    workers: int | None,
    scheduler: str | None,
    scheduler_file: Path | None,
    kind: str | None,
    wait: float | None,
) -> Iterator["Cluster"]:
    """Open the cluster that a command's options select, and handle SIGINT and SIGTERM.

    A signal raises `SystemExit`, so that tables are written and leases and jobs are released.

    Parameters
    ----------
    context : typer.Context
        The running command's context.
    workers, scheduler, scheduler_file, kind, wait
        The values of the command's parameters of the same names.

    Yields
    ------
    Cluster
        The value to pass as `client`. Workers start when the first task needs them.

    Examples
    --------
    ::

        def report(
            context: typer.Context,
            cohort: CohortOption,
            workers: WorkersOption = None,
            scheduler: SchedulerOption = None,
            scheduler_file: SchedulerFileOption = None,
            kind: KindOption = None,
            wait: WaitOption = None,
        ) -> None:
            with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
                write_report(cohort, client=cluster)
    """
    from mtdist.execution.cluster import Cluster  # `mtdist --help` does not need it

    options = resolve_exclusive_options(
        context,
        {"workers": workers, "kind": kind},
        {"scheduler": scheduler},
        {"scheduler_file": scheduler_file},
    )
    install_signal_handlers()
    with Cluster(**options, wait=wait) as cluster:
        yield cluster


def resolve_exclusive_options(context: typer.Context, *groups: dict[str, Any]) -> dict[str, Any]:
    """Let an option on the command line override the settings file's alternatives to it.

    Parameters
    ----------
    context : typer.Context
        The running command's context.
    *groups : dict
        Mutually exclusive groups of values by parameter name, such as
        ``{"threshold": threshold}, {"false_marks_per_scan": false_marks_per_scan}``.

    Returns
    -------
    dict
        All values. One from the settings file is None if the command line sets another group.
    """
    options = {name: value for group in groups for name, value in group.items()}
    sources = {name: getattr(context.get_parameter_source(name), "name", "") for name in options}
    explicit_names = {name for name in options if sources[name] == "COMMANDLINE"}
    for group in groups:
        if explicit_names - group.keys():
            options.update({name: None for name in group if sources[name] == "DEFAULT_MAP"})
    return options


def install_signal_handlers() -> None:
    """Make SIGINT and SIGTERM raise `SystemExit` with code 128 plus the signal's number."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _exit_on_signal)


def _exit_on_signal(signal_number: int, frame: object) -> None:
    received_signals.append(signal_number)
    signal.signal(signal_number, signal.SIG_DFL)  # a second signal kills the process
    # `print` is not reentrant, and the signal may have interrupted it.
    with suppress(OSError):
        os.write(2, f"mtdist: stopped by {signal.Signals(signal_number).name}\n".encode())
    sys.exit(128 + signal_number)


def print_json(document: Any) -> None:
    """Print strict JSON. NaN and infinity become null, and a DataFrame a list of its rows."""
    print(format_json(document))


def print_rows(table: Any) -> None:
    """Print a DataFrame as aligned text, replacing control characters with "?"."""
    if table.empty:
        return
    cells = table.astype(object).where(table.notna(), "").to_numpy().tolist()
    rows = [
        ["".join(c if c.isprintable() else "?" for c in str(cell)) for cell in row]
        for row in [list(table.columns), *cells]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
