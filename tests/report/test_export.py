import json
import multiprocessing
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import SimpleITK
from scipy.spatial.distance import pdist

import mtdist
from mtdist.colon import find_lumen
from mtdist.imaging import Geometry, Volume, read_mask
from mtdist.report.exports import compute_colon_mask
from mtdist.report.markups import encode_markups, trace_outline
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import phantom

NORMAL_COLUMNS = ["normal_x", "normal_y", "normal_z"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_positions(markup):
    return [point["position"] for point in markup["controlPoints"]]


def export_until_killed(cohort, out):
    """Export one scan, and die when its mask is about to be moved into place."""
    replace = Path.replace

    def replace_or_die(path, target):
        if target == out / "007.colon.nii.gz":
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, target)

    Path.replace = replace_or_die
    mtdist.export(cohort, out, ["007"])


def test_export_writes_markups_mask_and_volume(study, tmp_path, client):
    out = tmp_path / "out"
    table = mtdist.export(study.cohort, out, volumes=True, client=client).set_index("scan_id")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert table["error"]["<i>broken"] == "it has no findings"
    assert table["markups"]["solid"] == "solid.INCOMPLETE.mrk.json"
    markup, *_ = json.loads((out / "solid.INCOMPLETE.mrk.json").read_text())["markups"]
    assert markup["name"] == "solid INCOMPLETE marks"

    markup, *others = json.loads((out / table["markups"][study.prone]).read_text())["markups"]
    marks = mtdist.Cohort(study.cohort).read_scan_findings(study.prone).query("marked")
    assert (markup["type"], markup["coordinateSystem"]) == ("Fiducial", "LPS")
    assert markup["name"].startswith(study.prone)
    assert get_positions(markup) == marks[POSITION_COLUMNS].values.tolist()
    assert [other["type"] for other in others[: 2 * len(marks)]] == ["ClosedCurve", "Line"] * len(
        marks
    )
    curve, *unsearched = others[2 * len(marks) :]
    centerline = mtdist.Cohort(study.cohort).read_centerline(study.prone)[POSITION_COLUMNS]
    np.testing.assert_allclose(
        np.array(get_positions(curve))[[0, -1]], centerline.iloc[[0, -1]], atol=1e-3
    )
    assert any(each["name"].endswith("INCOMPLETE not searched: collapsed") for each in unsearched)

    mask_path, volume_path = (out / table[column][study.prone] for column in ("mask", "volume"))
    volume = SimpleITK.ReadImage(volume_path)
    assert SimpleITK.ReadImage(mask_path).IsSameImageGeometryAs(volume)
    assert np.median(SimpleITK.GetArrayFromImage(volume)[read_mask(mask_path).hu > 0]) < -900
    assert all(path.stat().st_mode & 0o077 == 0 for path in [out, *out.iterdir()])
    subprocess.run(["sha256sum", "--check", "--strict", "export.sha256"], cwd=out, check=True)


def test_export_rejects_unknown_scan(study, tmp_path):
    with pytest.raises(mtdist.InputError, match="no scan '7'"):
        mtdist.export(study.cohort, tmp_path, ["7"])


@pytest.mark.parametrize("name", ["007.colon.nii.gz", "export.csv", "export.sha256"])
@pytest.mark.parametrize("was_exported", [False, True])
def test_export_preserves_user_files(study, tmp_path, name, was_exported):
    if was_exported:
        mtdist.export(study.cohort, tmp_path, ["007"])
    (tmp_path / name).write_text("mine")
    expected_files = read_files(tmp_path)
    with pytest.raises(mtdist.InputError, match=f"{name} would be overwritten"):
        mtdist.export(study.cohort, tmp_path, ["007"])
    assert read_files(tmp_path) == expected_files


def test_export_deletes_only_stale_exports(cohort, tmp_path):
    out = tmp_path / "out"
    mtdist.export(cohort, out, ["007"])
    (out / "mine.nii.gz").write_text("mine")
    shutil.rmtree(mtdist.Cohort(cohort).volume_url("007"))
    assert mtdist.export(cohort, out, ["007"])["error"].item()
    assert set(read_files(out)) == {"mine.nii.gz", "export.csv", "export.sha256"}


def test_export_rejects_directory_inside_source(study, tmp_path):
    (tmp_path / "link").symlink_to(study.source)
    for out in (study.source, study.source / "new/out", tmp_path / "link/out"):
        with pytest.raises(mtdist.InputError, match="`out` must be outside"):
            mtdist.export(study.cohort, out)
    assert not (study.source / "new").exists()


def test_export_resumes_after_kill(study, tmp_path):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=export_until_killed, args=(study.cohort, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert list(tmp_path.glob(".*/007.colon.nii.gz"))
    mtdist.export(study.cohort, tmp_path, ["007"])
    assert not list(tmp_path.glob(".*"))
    assert (tmp_path / "007.colon.nii.gz").exists()


@pytest.mark.parametrize("lumen_hu", [-1000, 600])
def test_markups_outline_and_measure_a_hemisphere(lumen_hu):
    geometry = Geometry((60, 60, 60), (0.5, 0.5, 0.5), (-15, -15, -15))
    points = geometry.to_mm(np.moveaxis(np.indices(geometry.shape), 0, -1))
    normal = np.array([0.6, 0, 0.8])
    depth_mm = np.maximum(5 - np.linalg.norm(points, axis=-1), -points @ normal)
    hu = lumen_hu + (40 - lumen_hu) * np.clip(0.5 + depth_mm, 0, 1)
    mark = dict(zip([*POSITION_COLUMNS, *NORMAL_COLUMNS], [*2.5 * normal, *normal], strict=True))
    mark |= {"diameter_mm": 9.97, "fluid_hu": max(lumen_hu, 0), "score": 1}
    outline = trace_outline(Volume(hu.astype(np.int16), geometry), mark)
    np.testing.assert_allclose(np.linalg.norm(outline, axis=1), 5, atol=0.5)
    assert pdist(outline).max() > 9

    marks = pd.DataFrame([mark]).assign(segment="cecum", morphology="")
    document = json.loads(encode_markups("a", marks, [outline], pd.DataFrame()))
    point_list, curve, line = document["markups"]
    (point,) = point_list["controlPoints"]
    assert (point["label"], point["description"]) == ("1: 9.9 mm", "6-9 mm, cecum, score 1.000")
    assert (curve["type"], line["name"]) == ("ClosedCurve", "a mark 1 diameter 9.9 mm")
    assert pdist(get_positions(line)) == pytest.approx(9.97, abs=0.005)


def test_compute_colon_mask_matches_phantom_lumen():
    scan = phantom(5, size="tiny", tagged=True, lumen=True)
    mask = compute_colon_mask(scan.volume, find_lumen(scan.volume).volume).hu > 0
    expected = scan.lumen.hu > 0
    assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.95
