"""The units, manifests and Dockerfile, as far as they can be checked without their engines."""

import configparser
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import kubernetes_validate
import typer
import yaml
from distributed.cli import dask_scheduler, dask_worker

from mtdist import Cohort
from mtdist.cli import app
from tests.deploy.hosts import DEPLOY, ROOT, Host, require_programs


def install_units(directory):
    """Copy deploy/systemd to `directory`, replacing the guide's paths with local ones."""
    paths = {
        "/opt/mtdist": sys.prefix,
        "/etc/mtdist": directory,
        "/srv/ct": directory / "ct",
        "/var/lib/mtdist": directory / "state",
    }
    for path in (DEPLOY / "systemd").glob("mtdist.*"):
        text = re.sub("|".join(paths), lambda match: str(paths[match[0]]), path.read_text())
        (directory / path.name).write_text(text)
    return directory / "mtdist.service", directory / "mtdist.timer"


def test_systemd_units_pass_verification(tmp_path):
    require_programs("systemd-analyze")
    command = ["systemd-analyze", "verify", *install_units(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True)
    # An unknown setting is only a warning.
    assert process.returncode == 0 and "mtdist" not in process.stderr, process.stderr


def test_service_succeeds_offline_with_failed_scan(reference_run, tmp_path):
    unit = configparser.ConfigParser()
    unit.read(install_units(tmp_path)[0])
    (tmp_path / "ct").mkdir()
    valid_path = shutil.copy(reference_run.images / "p0-prone.nii", tmp_path / "ct" / "whole.nii")
    (tmp_path / "ct" / "cut.nii").write_bytes(valid_path.read_bytes()[:9000])
    with Host(tmp_path) as host:
        service = unit["Service"]
        host.run(*shlex.split(service["ExecStart"]), code=int(service["SuccessExitStatus"]))
    statuses = Cohort(tmp_path / "state" / "cohort").statuses().set_index("scan_id")["status"]
    assert statuses["cut"] == "failed" and statuses["whole"] != "failed"


def test_service_fails_if_mtdist_cannot_be_imported(tmp_path):
    unit = configparser.ConfigParser()
    unit.read(install_units(tmp_path)[0])
    command = shlex.split(unit["Service"]["ExecStartPre"])
    assert subprocess.run(command, capture_output=True).returncode == 0
    (tmp_path / "mtdist.py").write_text("raise ImportError")
    process = subprocess.run(command, capture_output=True, env={"PYTHONPATH": str(tmp_path)})
    assert process.returncode not in (0, int(unit["Service"]["SuccessExitStatus"]))


def read_manifests():
    directory = DEPLOY / "kubernetes"
    names = yaml.safe_load((directory / "kustomization.yaml").read_text())["resources"]
    documents = [yaml.safe_load((directory / name).read_text()) for name in names]
    return {document["kind"]: document for document in documents}


def test_manifests_match_kubernetes_schemas():
    documents = read_manifests()
    cluster = documents.pop("DaskCluster")["spec"]
    operator_documents = [
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": "made"}, "spec": spec}
        for kind, spec in [
            ("Pod", cluster["scheduler"]["spec"]),
            ("Pod", cluster["worker"]["spec"]),
            ("Service", cluster["scheduler"]["service"]),
        ]
    ]
    for document in [*documents.values(), *operator_documents]:
        kubernetes_validate.validate(document, "1.33", strict=True)


def test_pod_commands_parse_and_paths_agree():
    documents = read_manifests()
    cluster = documents["DaskCluster"]
    pods = [cluster["spec"][part]["spec"] for part in ("scheduler", "worker")]
    pods.append(documents["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"])
    scheduler, worker, job = (pod["containers"][0] for pod in pods)

    port = dask_scheduler.main.make_context(
        "", scheduler["command"][2:] + scheduler["args"]
    ).params["port"]
    dask_worker.main.make_context("", worker["command"][2:] + worker["args"])
    run = typer.main.get_command(app).commands[job["args"][0]].make_context("", job["args"][1:])

    address = f"tls://{cluster['metadata']['name']}-scheduler:{port}"
    assert job["env"] == worker["env"] == [{"name": "DASK_SCHEDULER_ADDRESS", "value": address}]
    assert (
        job["volumeMounts"] == worker["volumeMounts"] and pods[1]["volumes"] == pods[2]["volumes"]
    )
    mounts = tuple(mount["mountPath"] for mount in job["volumeMounts"])
    assert all(path.startswith(mounts) for path in [*run.params["sources"], run.params["cohort"]])


def test_dockerfile_copies_all_build_inputs():
    dockerfile = (DEPLOY / "docker" / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {"pyproject.toml", project["name"], project["readme"], *project["license-files"]}
    copied = " ".join(re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE))
    ignored = (DEPLOY / "docker" / "Dockerfile.dockerignore").read_text()
    assert set(copied.split()) == set(re.findall(r"^!(.*)", ignored, re.MULTILINE)) == required
    assert re.search(r'"\.\[(.*)\]"', dockerfile)[1] in project["optional-dependencies"]
