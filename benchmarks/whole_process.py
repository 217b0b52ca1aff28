"""Time the real command from start to exit, and watch the memory of its processes (Linux)."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Measurement:
    seconds: float
    main_cpu_seconds: float  # of the command alone, which holds the client and the scheduler
    main_peak_mb: float
    child_peaks_mb: dict[int, float]


def measure_command(*arguments, prefix=(), codes=(0, 1), **environment):
    """Run `mtdist`. Exit code 1 means that it finished with incomplete scans."""
    # An installed package has its bytecode, so a checkout must be allowed to keep its own.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", **environment}
    command = [*prefix, sys.executable, "-P", "-m", "mtdist", *arguments]
    peaks, ended = {}, threading.Event()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(map(str, command), stdout=log, stderr=log, env=variables)
        watcher = threading.Thread(target=_watch_memory, args=(process.pid, peaks, ended))
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        ended.set()
        watcher.join()
        if process.returncode not in codes:
            log.seek(0)
            raise RuntimeError(log.read())
    main_peak = peaks.pop(process.pid, 0.0)
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, main_peak, peaks)


def _watch_memory(pid, peaks, ended):
    while not ended.wait(0.1):
        with suppress(psutil.Error, OSError, TypeError):  # a process has just ended
            for each in [pid, *(child.pid for child in psutil.Process(pid).children(True))]:
                status = Path(f"/proc/{each}/status").read_text()
                peaks[each] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
