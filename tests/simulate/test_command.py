import json
import signal
import subprocess
import sys
import time

import nibabel
import numpy as np
import pandas as pd
import pytest

from mtdist import InputError, implant_polyps, simulate_phantoms
from mtdist.imaging import NOT_SCANNED, write_nifti
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import phantom

POLYP_OPTIONS = {"diameters_mm": (7, 9), "kinds": ["sessile"]}
PHANTOM_OPTIONS = {"patients": 1, "seed": 7, "size": "tiny", "polyps": 1, **POLYP_OPTIONS}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def sample_hu(path, positions):
    image = nibabel.load(path)
    index = nibabel.affines.apply_affine(np.linalg.inv(image.affine), positions * [-1, -1, 1])
    return np.asarray(image.dataobj)[tuple(np.rint(index).astype(int).T)]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    simulate_phantoms(directory, **PHANTOM_OPTIONS)
    return directory


def test_simulate_output_can_be_ingested(mtdist, tmp_path):
    out, cohort = tmp_path / "out", tmp_path / "cohort"
    process = mtdist(
        "simulate", out, "--size", "tiny", "--patients", 1, "--position", "prone", "--json"
    )
    assert [scan["status"] for scan in json.loads(process.stdout)["scans"]] == ["ok"]
    mtdist("ingest", out, "--manifest", out / "manifest.csv", "--cohort", cohort)
    status, scans = pd.read_csv(cohort / "status.csv"), pd.read_csv(out / "scans.csv")
    assert status[["scan_id", "patient_id"]].equals(scans)
    assert list(status["position"]) == ["prone"]
    expected = phantom(0, "prone", size="tiny").truth
    columns = [*POSITION_COLUMNS, "height_mm"]
    assert pd.read_csv(out / "truth.csv")[columns].equals(expected[columns])


def test_simulate_phantoms_writes_same_files_on_cluster(client, source_directory, tmp_path):
    simulate_phantoms(tmp_path, client=client, **PHANTOM_OPTIONS)
    assert read_files(tmp_path) == read_files(source_directory)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_simulate_resumes_after_signal(signal_number, tmp_path):
    out, reference = tmp_path / "out", tmp_path / "reference"
    arguments = ["simulate", out, "--size", "tiny", "--patients", "4", "--workers", "1"]
    with subprocess.Popen([sys.executable, "-m", "mtdist", *arguments]) as process:
        while process.poll() is None and not any(out.glob("phantom*")):
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert not (out / "truth.csv").exists()
    first_image = min(out.glob("phantom*"))
    inode = first_image.stat().st_ino
    with pytest.raises(InputError, match="not empty"):
        simulate_phantoms(out, seed=1, size="tiny")
    (out / "notes.txt").write_bytes(b"user data")

    simulate_phantoms(out, size="tiny")
    simulate_phantoms(reference, size="tiny")
    assert read_files(out) == read_files(reference) | {"notes.txt": b"user data"}
    assert first_image.stat().st_ino == inode


def test_simulate_phantoms_never_overwrites_modified_files(tmp_path):
    simulate_phantoms(tmp_path, **PHANTOM_OPTIONS)
    image = tmp_path / "phantom-0007-prone.nii.gz"
    image.write_bytes(b"user image")
    assert list(simulate_phantoms(tmp_path, **PHANTOM_OPTIONS)["status"]) == ["ok", "failed"]
    assert image.read_bytes() == b"user image"

    (tmp_path / "truth.csv").write_bytes(b"user table")
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=r"truth\.csv was modified"):
        simulate_phantoms(tmp_path, **PHANTOM_OPTIONS)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["truth.csv", "simulation.json", ".hidden"])
def test_simulate_phantoms_rejects_directory_with_other_files(name, tmp_path):
    (tmp_path / name).write_bytes(b"[]")
    with pytest.raises(InputError, match="not empty"):
        simulate_phantoms(tmp_path, **PHANTOM_OPTIONS)
    assert read_files(tmp_path) == {name: b"[]"}


def test_implant_polyps_writes_private_copies_with_real_lesions(source_directory, tmp_path):
    source_files = read_files(source_directory)
    options = {
        "manifest": source_directory / "manifest.csv",
        "truth": source_directory / "truth.csv",
        "copies": 2,
        "polyps": 2,
        **POLYP_OPTIONS,
    }
    tmp_path.chmod(0o755)
    summary = implant_polyps(source_directory, tmp_path, **options)
    assert read_files(source_directory) == source_files
    assert list(summary["patient_id"]) == ["phantom-0007"] * 4
    assert list(summary["position"]) == ["prone", "prone", "supine", "supine"]
    assert pd.read_csv(tmp_path / "manifest.csv")["exam_id"].nunique() == 4
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path, *tmp_path.iterdir()])
    truth = pd.read_csv(tmp_path / "truth.csv")
    view_counts = truth.groupby(["kind", "lesion_id"]).size()
    assert list(view_counts["sessile"]) == [1] * 8
    assert list(view_counts["real"]) == [2, 2]
    assert not truth[truth["kind"] == "sessile"].duplicated(POSITION_COLUMNS).any()
    for scan_id, rows in truth.groupby("scan_id"):
        positions = rows[POSITION_COLUMNS].to_numpy()
        assert sample_hu(tmp_path / f"{scan_id}.nii.gz", positions).min() > -350

    expected = read_files(tmp_path)
    (tmp_path / summary["path"][1]).unlink()
    implant_polyps(source_directory, tmp_path, **options)
    assert read_files(tmp_path) == expected


def test_simulate_into_reports_invalid_scans_and_continues(mtdist, tmp_path):
    source, volume = tmp_path / "scans", phantom(1, size="tiny", polyps=0).volume
    (source / "a b").mkdir(parents=True)
    write_nifti(volume, source / "a b" / "good.nii")
    (source / "broken.nii.gz").write_bytes(b"not an image")
    volume.hu[volume.hu < -200] = 0
    volume.hu[0], volume.hu[1] = -1000, NOT_SCANNED
    write_nifti(volume, source / "empty.nii")
    out = tmp_path / "out"
    process = mtdist("simulate", out, "--into", source, "--polyps", 1, "--workers", 1, code=1)
    assert "broken" in process.stdout
    assert "empty" in process.stdout
    assert "no patient id" in process.stderr
    assert list(pd.read_csv(out / "scans.csv")["scan_id"]) == ["a_b_good-implant-0-1"]


def test_implant_polyps_rejects_output_inside_source(source_directory):
    with pytest.raises(InputError, match="inside the source"):
        implant_polyps(source_directory, source_directory / "copies")
    assert not (source_directory / "copies").exists()


def test_implant_polyps_rejects_mistyped_table_rows(source_directory, tmp_path):
    out = tmp_path / "out"
    truth = pd.read_csv(source_directory / "truth.csv")
    truth.loc[0, "scan_id"] = "mistyped"
    with pytest.raises(InputError, match="'mistyped', which is not among the scans"):
        implant_polyps(source_directory, out, truth=truth)
    manifest = pd.read_csv(source_directory / "manifest.csv")
    manifest.loc[0, "path"] = "mistyped.nii"
    with pytest.raises(InputError, match=r"mistyped\.nii, which is not among the scans"):
        implant_polyps(source_directory, out, manifest=manifest)
    assert not out.exists()


def test_simulate_rejects_options_of_other_mode(mtdist, source_directory, tmp_path):
    assert "--into" in mtdist("simulate", tmp_path, "--copies", 2, code=2).stderr
    process = mtdist("simulate", tmp_path, "--into", source_directory, "--tagged", code=2)
    assert "phantoms" in process.stderr
