"""Interleaved timing, and the table row that each benchmark yields."""

import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    work: str  # what was measured, and on which input
    measured: str
    peer: str = ""
    result: str = ""  # the metric that the target applies to
    target: str = ""
    met: bool | None = None


def time_interleaved(repeats=5, **functions):
    """Return each function's median seconds. They alternate, so that noise affects all alike."""
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def format_seconds(value):
    return f"{value * 1000:.3g} ms" if value < 0.1 else f"{value:.3g} s"


def get_data_directory():
    if "MTDIST_TEST_DATA" not in os.environ:
        raise SystemExit("Set MTDIST_TEST_DATA to the outside test data: see docs/development.md")
    return Path(os.environ["MTDIST_TEST_DATA"]).resolve()
