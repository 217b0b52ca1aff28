"""`--cluster slurm` against SLURM's own daemons, on a one-node cluster."""

import inspect
import os
import re
import stat

import dask.config
import pytest

from mtdist import Cluster, InputError, run, status
from mtdist.execution.slurm import get_wall_time
from tests.deploy.hosts import DEPLOY, Host, require_programs, wait_until
from tests.deploy.task_blocker import TaskBlocker

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=open Nodes=localhost Default=YES
PartitionName=closed Nodes=localhost State=DOWN
"""


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    with Host(tmp_path_factory.mktemp("slurm") / "a home") as host:
        conf = host.home / "tmp" / "slurm.conf"
        conf.write_text(SLURM_CONF)
        (key := host.home / "tmp" / "munge.key").touch(0o600)
        key.write_bytes(os.urandom(128))
        host.environment["SLURM_CONF"] = str(conf)
        # SLURM resolves no address on a machine that has only 127.0.0.1.
        host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        host.run("mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run")
        files = [f"--{name}=/run/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        host.start(
            "munged", "--foreground", "--force", f"--key-file={key}", *files
        ).wait_for_output("Created")
        started = [host.start(daemon, "-D") for daemon in ("slurmctld", "slurmd")]
        wait_until(lambda: "idle" in host.run("sinfo", "--noheader", "--format=%T"), *started)
        yield host


@pytest.fixture
def slurm(daemons):
    """The SLURM host. A test's commands must leave no job, key or log on it."""
    yield daemons
    remaining_jobs = list_jobs(daemons)
    daemons.run("scancel", "--user=root")
    assert not remaining_jobs
    assert {path.name for path in daemons.home.iterdir()} <= {"tmp", ".config", ".cache"}


def list_jobs(slurm, *options):
    return slurm.run("squeue", "--noheader", "--format=%i", *options).split()


def make_environment(**values):
    return {f"DASK_JOBQUEUE__SLURM__{name.upper()}": value for name, value in values.items()}


def start_run(slurm, reference_run, cohort, *options, **values):
    arguments = [*reference_run.arguments, "--cohort", cohort, "--cluster", "slurm", *options]
    return slurm.start("mtdist", "run", *arguments, **make_environment(**values))


def submit_batch_script(slurm, reference_run, cohort, *options, **environment):
    """Return the job id and the path of its log."""
    log = cohort.with_suffix(".log")
    log.touch()
    arguments = [*reference_run.arguments, "--cohort", cohort, *options]
    script = DEPLOY / "slurm" / "mtdist.sbatch"
    job = slurm.run("sbatch", "--parsable", "-o", log, script, *arguments, **environment)
    return job.strip(), log


def wait_for_exit_code(slurm, job):
    wait_until(lambda: job not in list_jobs(slurm))
    return re.search(r" ExitCode=(\S+)", slurm.run("scontrol", "show", "job", job))[1]


def test_batch_script_replaces_ended_worker_job(slurm, reference_run, tmp_path):
    cohort, blocker = tmp_path / "cohort", TaskBlocker(tmp_path)
    job, log = submit_batch_script(
        slurm, reference_run, cohort, "--workers=1", "--no-report", **blocker.environment
    )
    wait_until(lambda: blocker.read_state() or job not in list_jobs(slurm))
    assert (state := blocker.read_state()), log.read_text()

    assert all(address.startswith("tls://") for address in state["addresses"])
    assert state["pause"] is False and state["trim"] is None
    sockets = slurm.run("ss", "-Hltnp").splitlines()
    listening = [line.split()[3] for line in sockets if '"slurm' not in line]
    # The scheduler, the nanny and the worker have one TLS port each, and no HTTP port.
    exposed = {address.rpartition(":")[2] for address in listening if "127.0.0.1" not in address}
    assert exposed <= {state["addresses"][0].rpartition(":")[2]}
    assert len({address.rpartition(":")[2] for address in listening}) == 3
    (directory,) = slurm.home.glob(".mtdist-*")
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(key.stat().st_mode) for key in directory.glob("*.pem")} == {0o600}
    script = slurm.run("scontrol", "write", "batch_script", state["job"], "-")
    assert "PRIVATE KEY" not in script and "#SBATCH -t 120:00" in script

    slurm.run("scancel", state["job"])  # the same signals as at the wall time
    assert wait_for_exit_code(slurm, job) == "1:0", log.read_text()
    assert f"job {state['job']} has ended, so another is submitted" in log.read_text()
    reference_run.assert_same_tables(cohort)


def test_wall_time_signal_cancels_pending_jobs(slurm, reference_run, tmp_path):
    cohort = tmp_path / "cohort"
    job, log = submit_batch_script(
        slurm, reference_run, cohort, "--workers", 50, **make_environment(queue="closed", cores=2)
    )
    # Six scans need no more than six workers, which are three jobs.
    wait_until(
        lambda: len(list_jobs(slurm, "--partition=closed")) >= 3 or job not in list_jobs(slurm)
    )
    assert len(list_jobs(slurm, "--partition=closed")) == 3, log.read_text()
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    assert wait_for_exit_code(slurm, job) == "143:0", log.read_text()
    cohort_state = status(cohort).attrs
    assert cohort_state["run"]["state"] == "stopped" and cohort_state["held_by"] is None


@pytest.mark.parametrize(
    "values, wait, cause",
    [
        ({"queue": "absent"}, 170, "sbatch failed: .*invalid partition"),
        ({"python": "/no/python"}, 170, "ended before its worker joined.*\n.*/no/python: No such"),
        ({"queue": "closed"}, 2, "within 2 s: increase --wait. SLURM's jobs: 1 PENDING"),
        (
            {"shared_temp_directory": "/no/directory"},
            170,
            "cannot start a cluster: .*/no/directory",
        ),
    ],
)
def test_run_reports_cause_of_missing_workers(slurm, reference_run, tmp_path, values, wait, cause):
    options = "--workers", 1, "--wait", wait
    output = start_run(slurm, reference_run, tmp_path / "cohort", *options, **values).wait_for_exit(
        2
    )
    assert re.search(cause, output) and "Traceback" not in output, output


def test_cluster_reports_missing_sbatch(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with Cluster(kind="slurm") as cluster, pytest.raises(InputError, match="needs sbatch"):
        cluster.get_connection()


def test_get_wall_time_exceeds_timeout_unless_configured(monkeypatch):
    for timeout in (inspect.signature(run).parameters["timeout"].default, 20_000):
        assert 60 * int(get_wall_time(timeout).removesuffix(":00")) >= 2 * timeout
    with dask.config.set({"jobqueue.slurm.walltime": "01:00:00"}):
        assert get_wall_time(20_000) == "01:00:00"
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__WALLTIME", "00:30:00")  # equal to Dask's default
    assert get_wall_time(20_000) == "00:30:00"
