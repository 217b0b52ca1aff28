"""The `mtdist` entry point, its error messages and its settings file."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mtdist import InputError
from mtdist.cli import replace_parameter_names
from mtdist.cli.settings import read_settings

ROOT = Path(__file__).parents[2]


def run_with_replaced_module(directory, module_name, source, *arguments):
    (directory / f"{module_name}.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": f"{directory}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-m", "mtdist", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)


@pytest.mark.parametrize("module_name", ["typer", "numpy"])
def test_main_exits_3_on_broken_installation(tmp_path, module_name):
    arguments = "ingest", ".", "--cohort", "cohort"
    process = run_with_replaced_module(tmp_path, module_name, "raise ImportError", *arguments)
    assert process.returncode == 3, process.stderr


@pytest.mark.parametrize("module_name, code", [("typer", -signal.SIGINT), ("numpy", 130)])
def test_main_prints_no_traceback_on_interrupted_import(tmp_path, module_name, code):
    # Extension modules replace the exception in this way.
    source = "import signal\ntry: signal.raise_signal(signal.SIGINT)\nfinally: raise ImportError"
    process = run_with_replaced_module(tmp_path, module_name, source, "ingest", ".", "--cohort=c")
    assert process.returncode == code and "Traceback" not in process.stderr, process.stderr


def test_replace_parameter_names_uses_running_command():
    message = "`kind`, `scheduler_file`, `unknown`"
    expected = "--cluster, --scheduler-file, `unknown`"
    assert replace_parameter_names(message, ["run", "status"]) == expected
    assert replace_parameter_names(message, ["library", "build"]) == expected
    assert replace_parameter_names(message, ["status"]) == message


def test_read_settings_parses_threshold_and_starter_model(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text('threshold = 0.5\nfalse-marks-per-scan = 2\nmodel = "starter"')
    assert read_settings(path) == {"threshold": 0.5, "false_marks_per_scan": 2, "model": "starter"}
    path.write_text("threshold = true")
    with pytest.raises(InputError, match="threshold must be a number, got True"):
        read_settings(path)
