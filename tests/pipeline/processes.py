"""Real commands, schedulers and workers, each in a process group that ends with the test."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.conftest import skip_or_fail

FAULT_INJECTOR = Path(__file__).with_name("fault_injector.py")
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
TIMEOUT_SECONDS = 240  # only a failing test waits this long


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.005)
    return value


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def require_private_mounts():
    command = [*PRIVATE_MOUNTS, "true"]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        skip_or_fail("unshare, with user namespaces allowed")


class LoggedProcess(subprocess.Popen):
    def __init__(self, command, log, environment):
        self.log = log
        with log.open("w") as file:
            super().__init__(
                list(map(str, command)),
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
            )

    def wait_for_exit(self, *expected_codes):
        """Check the exit code, and return all output."""
        assert self.wait(TIMEOUT_SECONDS) in expected_codes, self.log.read_text()
        return self.log.read_text()

    def list_process_tree(self):
        return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]


class Processes:
    def __init__(self, control_directory):
        control_directory.mkdir()
        self.control_directory, self.started = control_directory, []
        (control_directory / "log").touch()
        self.scheduler_file = control_directory / "scheduler.json"
        self.environment = os.environ | {
            "DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(FAULT_INJECTOR)]),
            "FAULT_CONTROL_DIRECTORY": str(control_directory),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start_process(self, *command):
        log = self.control_directory / f"{len(self.started)}.out"
        self.started.append(LoggedProcess(command, log, self.environment))
        return self.started[-1]

    def start_mtdist(self, *arguments):
        return self.start_process(sys.executable, "-m", "mtdist", *arguments)

    def start_run(self, source, cohort, *options):
        return self.start_mtdist("run", source, "--cohort", cohort, "--no-report", *options)

    def start_scheduler(self):
        return self._start_dask("scheduler", "--port", 0)

    def start_worker(self, *options, prefix=()):
        return self._start_dask("worker", "--nthreads", 1, "--no-nanny", *options, prefix=prefix)

    def inject_fault(self, scan_stage, fault):
        (self.control_directory / scan_stage).write_text(fault)

    def clear_fault(self, scan_stage):
        (self.control_directory / scan_stage).unlink()

    def list_events(self):
        """Return (SCAN.STAGE, process id) of each stage that has started."""
        lines = (self.control_directory / "log").read_text().split("\n")[:-1]
        return [(scan_stage, int(pid)) for scan_stage, pid in map(str.split, lines)]

    def wait_for_stage(self, scan_stage):
        """Wait until a worker starts that stage of that scan, and return its process id."""
        return wait_until(lambda: dict(self.list_events()).get(scan_stage))

    def _start_dask(self, role, *options, prefix=()):
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        program = [sys.executable, "-m", f"distributed.cli.dask_{role}"]
        file = ["--scheduler-file", self.scheduler_file]
        return self.start_process(*prefix, *program, *loopback, *file, *options)
