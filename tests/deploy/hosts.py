"""Hosts made of Linux namespaces. They share the file system and have no external route."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.conftest import skip_or_fail

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TIMEOUT_SECONDS = 180  # seconds, which only a failing test waits for


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            skip_or_fail(program)


def wait_until(condition, *commands):
    """Return the first true value of `condition`. None of `commands` may exit before it."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        for command in commands:
            assert command.process.poll() is None, command.output
        assert time.monotonic() < deadline, [command.output for command in commands]
        time.sleep(0.05)
    return value


class Command:
    def __init__(self, arguments, log, **options):
        self.log = log
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.process = subprocess.Popen(list(map(str, arguments)), **streams, **options)

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output, self)

    def wait_for_exit(self, code=0):
        wait_until(lambda: self.process.poll() is not None)
        assert self.process.returncode == code, self.output
        return self.output


class Host:
    """A network and PID namespace, whose processes end when it exits or when pytest does.

    `home` is its home, current and temporary directory.
    """

    def __init__(self, home):
        require_programs("unshare", "nsenter", "ip")
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            skip_or_fail("root, to make namespaces")
        self.home, self.commands = home, []
        (home / "tmp").mkdir(parents=True)
        excluded_prefixes = ("SLURM", "SBATCH", "DASK", "XDG")
        self.environment = {
            k: v for k, v in os.environ.items() if not k.startswith(excluded_prefixes)
        } | {
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
        }
        init_script = "hostname localhost && ip link set lo up && echo && read -r"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._init_process = subprocess.Popen([*unshare, "bash", "-c", init_script], **pipes)
        assert self._init_process.stdout.readline()
        self.pid = psutil.Process(self._init_process.pid).children()[0].pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._init_process.stdin.close()
        for command in self.commands:
            command.process.wait()
        with self._init_process:
            pass

    def start(self, *arguments, **environment):
        nsenter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount"]
        command = Command(
            [*nsenter, f"--wdns={self.home}", *arguments],
            self.home / "tmp" / f"{len(self.commands)}.log",
            env=self.environment | {name: str(value) for name, value in environment.items()},
        )
        self.commands.append(command)
        return command

    def run(self, *arguments, code=0, **environment):
        return self.start(*arguments, **environment).wait_for_exit(code)
