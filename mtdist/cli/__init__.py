"""The `mtdist` command. Its modules import only Typer until a command runs."""

import atexit
import gc
import logging
import re
import sys
from typing import Any

import typer

from mtdist import __version__
from mtdist.cli import (
    adapt,
    cohorts,
    dataset,
    evaluate,
    library,
    report,
    running,
    simulate,
    training,
)
from mtdist.cli.options import (
    EXIT_INPUT_ERROR,
    EXIT_INTERNAL_ERROR,
    install_signal_handlers,
    received_signals,
)
from mtdist.errors import InputError

app = typer.Typer(
    help="Find polyps in CT colonography. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    # Tracebacks with local variables would print patients' data.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(training.demo, running.run, running.ingest, running.detect, running.score),
    *(cohorts.status, cohorts.diff, cohorts.remove, report.report, report.export),
    *(simulate.simulate, training.train, training.sweep, evaluate.evaluate, evaluate.roc),
):
    app.command()(command)
app.add_typer(library.app, name="library")
app.add_typer(adapt.app, name="adapt")
app.add_typer(dataset.app, name="dataset")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mtdist {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def replace_parameter_names(message: str, arguments: list[str]) -> str:
    """Replace each backticked parameter name in `message` with the command's option or argument.

    Parameters
    ----------
    message : str
        An error message, such as "`min_diameter_mm` must be >= 0".
    arguments : list of str
        The command line, without the program's name.

    Returns
    -------
    str
        The message. A name that is not a parameter of the command is unchanged.
    """
    command: Any = typer.main.get_command(app)
    for argument in arguments:
        if argument not in getattr(command, "commands", {}):
            break
        command = command.commands[argument]
    labels = {}
    for parameter in command.params:
        if parameter.param_type_name == "option":
            labels[parameter.name] = max(parameter.opts, key=len)
        else:
            labels[parameter.name] = parameter.metavar or parameter.name.upper()
    return re.sub(r"`(\w+)`", lambda match: labels.get(match[1], match[0]), message)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its exit code."""
    gc.set_threshold(50_000, 2, 2)  # the default spends a tenth of a short command on collecting
    atexit.register(gc.freeze)  # collecting every module's objects would delay the exit
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("mtdist")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    install_signal_handlers()
    try:
        app()
    except InputError as error:
        print(f"mtdist: {replace_parameter_names(str(error), sys.argv[1:])}", file=sys.stderr)
        sys.exit(EXIT_INPUT_ERROR)
    except Exception:
        if received_signals:  # an interrupted import turns `SystemExit` into another exception
            sys.exit(128 + received_signals[0])
        # Python's own exit code, 1, means that the run completed and some scans are not ok.
        logger.exception("mtdist: internal error")
        sys.exit(EXIT_INTERNAL_ERROR)
