import json
import os
import shutil
import unicodedata
import uuid

import numpy as np
import pytest
import zarr

from mtdist import (
    CaseAdaptiveClassifier,
    CaseLibrary,
    InputError,
    open_library,
    remove_from_library,
    save_library,
    show_library,
)
from mtdist.execution.cluster import Cluster
from mtdist.storage.file_store import FileStore
from mtdist.storage.library import writer
from tests.adaptive.reference import make_curved_cases, make_features, search_brute_force


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 200 * 188)  # 200 cases of 3 features


def make_cases(start, stop, distribution="gaussian"):
    features = make_features(distribution, 1000, 3, np.random.default_rng(0))[start:stop]
    numbers = np.arange(start, stop)
    patients = [f"patient-{number % 37:02}" for number in numbers]
    return CaseLibrary(features, numbers % 2, patients, [f"case-{n:04}" for n in numbers])


def assert_library_equals(location, expected):
    stored = open_library(location).load()
    for name in ("features", "labels", "groups", "case_ids", "scale"):
        np.testing.assert_array_equal(getattr(stored, name), getattr(expected, name))


@pytest.mark.parametrize("distribution", ["gaussian", "grid", "duplicates"])
def test_sharded_search_equals_brute_force(distribution, tmp_path, client):
    all_cases = make_cases(0, 900, distribution)
    save_library(all_cases, tmp_path)
    queries, query_groups = all_cases.features[::9], all_cases.groups[::9]
    for workers in (None, client):
        library = open_library(tmp_path, workers)
        assert len(library.shards) == 5
        for k, groups in ((7, None), (250, query_groups), (1000, query_groups)):
            expected = search_brute_force(
                all_cases.features, all_cases.scale, queries, k, all_cases.groups, groups
            )
            np.testing.assert_equal(library.query(queries, k, groups), expected)


def test_query_is_independent_of_worker_count(tmp_path):
    for name, count in (("one shard", 150), ("many", 1000)):
        save_library(make_cases(0, count, "grid"), tmp_path / name)
    with Cluster(workers=1) as cluster:
        cluster.warm_up("mtdist.pipeline.adaptation.library")
        for workers in (1, 3):
            cluster.client.cluster.scale(workers)
            cluster.client.wait_for_workers(workers)
            for name, count in (("one shard", 150), ("many", 1000)):
                all_cases = make_cases(0, count, "grid")
                result = open_library(tmp_path / name, cluster).query(all_cases.features[:50], 60)
                expected = search_brute_force(
                    all_cases.features, all_cases.scale, all_cases.features[:50], 60
                )
                np.testing.assert_equal(result, expected)


def test_classifier_accepts_stored_library(tmp_path, client):
    (X, y), (known, labels) = make_curved_cases(60, 0), make_curved_cases(3000, 1)
    names = np.array(["benign", "malignant"])
    in_memory = CaseLibrary(known, names[labels])
    save_library(in_memory, tmp_path)
    expected, result = (
        CaseAdaptiveClassifier(k=20, alpha="cv").fit(X, names[y], library).decision_function(X)
        for library in (in_memory, open_library(tmp_path, client))
    )
    np.testing.assert_allclose(result, expected, rtol=1e-9)


@pytest.mark.parametrize("remote", [False, True])
def test_append_and_remove_round_trip(remote, tmp_path):
    location = f"memory://{uuid.uuid4().hex}/library" if remote else tmp_path
    save_library(make_cases(0, 30), location)
    for start, stop in ((30, 31), (31, 450), (450, 500)):
        save_library(make_cases(start, stop), location, append=True)
    assert_library_equals(location, make_cases(0, 500))
    assert [shard.moments.case_count for shard in open_library(location).shards] == [200, 200, 100]

    assert remove_from_library(location, "patient-03")["cases"].tolist() == [14]
    remaining = make_cases(0, 500).without("patient-03")
    assert_library_equals(location, remaining)
    np.testing.assert_equal(
        open_library(location).query(remaining.features, 9), remaining.query(remaining.features, 9)
    )
    assert show_library(location).attrs["patients"] == 36

    with pytest.raises(InputError, match="already has the case 'case-0499'"):
        save_library(make_cases(499, 520), location, append=True)
    with pytest.raises(InputError, match="no patient 'patient-3'; nothing was removed"):
        remove_from_library(location, ["patient-04", "patient-3"])
    with pytest.raises(InputError, match="has columns"):
        save_library(CaseLibrary([[1, 2, 3]], [0]), location, append=True)
    assert_library_equals(location, remaining)

    remove_from_library(location, sorted(set(remaining.groups)))
    assert open_library(location).query([[0, 0, 0]], 3)[1].shape == (1, 0)
    assert show_library(location).attrs["patients"] == 0
    save_library(make_cases(0, 5), location, append=True)
    assert_library_equals(location, make_cases(0, 5))


def read_all_content(directory):
    """Read every file and decompress every id array, whether or not the manifest lists it."""
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    arrays = [zarr.open_array(path.parent) for path in directory.glob("*/*_ids/zarr.json")]
    arrays += [zarr.open_array(path.parent) for path in directory.glob("*/groups/zarr.json")]
    return content + "".join(text for array in arrays for text in array[:]).encode()


def test_remove_from_library_leaves_patient_in_no_file(tmp_path):
    all_cases = make_cases(0, 500)
    save_library(all_cases, tmp_path)
    is_removed = all_cases.groups == "patient-03"
    traces = [
        b"patient-03",
        *map(bytes, all_cases.features[is_removed]),
        *map(str.encode, all_cases.case_ids[is_removed]),
    ]
    before = read_all_content(tmp_path)
    remove_from_library(tmp_path, ["patient-03"])
    after = read_all_content(tmp_path)
    assert all(trace in before and trace not in after for trace in traces)


@pytest.mark.parametrize("is_removal", [False, True])
def test_edit_library_is_atomic_at_every_crash_point(is_removal, tmp_path, monkeypatch):
    old = make_cases(0, 60)
    new = old.without("patient-03") if is_removal else make_cases(0, 70)
    save_library(old, tmp_path / "old")

    def apply_change(location):
        if is_removal:
            remove_from_library(location, "patient-03", missing_ok=True)
        elif len(open_library(location)) == 60:
            save_library(make_cases(60, 70), location, append=True)

    def inject_crash(method, budget):
        def call_or_fail(self, name, *arguments, **options):
            if not name.startswith("locks") and next(budget, None) is None:
                raise KeyboardInterrupt
            return method(self, name, *arguments, **options)

        return call_or_fail

    outcomes = set()
    for steps in (0, 4, 9, 10):  # a shard has nine files; then the manifest; then the deletion
        location, budget = tmp_path / str(steps), iter(range(steps))
        shutil.copytree(tmp_path / "old", location)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(FileStore, "write", inject_crash(FileStore.write, budget))
            patch.setattr(FileStore, "delete", inject_crash(FileStore.delete, budget))
            apply_change(location)
        outcomes.add(count := len(open_library(location)))
        assert_library_equals(location, old if count == 60 else new)
        apply_change(location)
        assert_library_equals(location, new)
        assert not is_removal or b"patient-03" not in read_all_content(location)
    assert outcomes == {len(old), len(new)}


def test_edit_library_excludes_second_writer_and_invalidates_readers(tmp_path):
    save_library(make_cases(0, 50), tmp_path)
    reader = open_library(tmp_path)
    with writer.edit_library(tmp_path), pytest.raises(InputError, match="in use"):
        remove_from_library(tmp_path, "patient-01")
    remove_from_library(tmp_path, "patient-01")
    with pytest.raises(InputError, match="changed while in use"):
        reader.query([[0, 0, 0]], 1)


@pytest.mark.parametrize("column", ["features", "labels", "groups"])
@pytest.mark.parametrize("corruption", ["deleted", "flipped", "truncated"])
def test_load_detects_corrupt_chunks(column, corruption, tmp_path):
    save_library(make_cases(0, 50), tmp_path)
    chunk = next(path for path in tmp_path.glob(f"*/{column}/c/**/*") if path.is_file())
    content = bytearray(chunk.read_bytes())
    content[20] ^= 1
    chunk.unlink()
    if corruption != "deleted":
        chunk.write_bytes(content if corruption == "flipped" else content[:2])
    with pytest.raises(InputError, match=f"{column} is missing or corrupt"):
        open_library(tmp_path).load()


def test_remove_from_library_ignores_apple_double_files(tmp_path):
    apple_double = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \xff\xd8\xd8"
    (tmp_path / ".DS_Store").write_bytes(apple_double)
    save_library(make_cases(0, 60), tmp_path)
    for path in list(tmp_path.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(apple_double)
    (tmp_path / "notes.txt").write_text("the user's file")
    remove_from_library(tmp_path, "patient-03")
    assert_library_equals(tmp_path, make_cases(0, 60).without("patient-03"))
    assert len(list(tmp_path.glob("shard-*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "the user's file"


def test_remove_from_library_raises_unless_deletion_is_verified(tmp_path, monkeypatch):
    save_library(make_cases(0, 60), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="still exists"):
        patch.setattr(shutil, "rmtree", lambda path: None)
        remove_from_library(tmp_path, "patient-03", missing_ok=True)
    remove_from_library(tmp_path, "patient-03", missing_ok=True)
    assert b"patient-03" not in read_all_content(tmp_path)

    with pytest.raises(InputError, match="has no library"):
        remove_from_library(tmp_path / "unmounted", "patient-04", missing_ok=True)
    (tmp_path / "zarr.json").unlink()
    with pytest.raises(InputError, match="has shards but no manifest"):
        remove_from_library(tmp_path, "patient-04", missing_ok=True)
    assert b"patient-05" in read_all_content(tmp_path)


def test_remove_from_library_matches_numeric_and_decomposed_ids(tmp_path):
    patients = ["1.23457E+17", unicodedata.normalize("NFD", "Zoë"), "other"]
    save_library(CaseLibrary([[0], [1], [2]], [0, 1, 0], patients), tmp_path)
    assert remove_from_library(tmp_path, ["1.23457E+17", "Zoë"])["cases"].tolist() == [1, 1]
    assert open_library(tmp_path).column("groups").tolist() == ["other"]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_edit_library_closes_existing_directory_to_other_users(tmp_path):
    for append in (False, True):
        tmp_path.chmod(0o755)
        save_library(make_cases(5 * append, 5 * append + 5), tmp_path, append=append)
        paths = [tmp_path, *filter(os.path.isfile, tmp_path.rglob("*"))]
        assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_library_rejects_foreign_directories_and_formats(tmp_path):
    with pytest.raises(InputError, match="has no library"):
        remove_from_library(tmp_path / "typo", "x")
    assert not (tmp_path / "typo").exists()
    save_library(make_cases(0, 5), library := tmp_path / "library")
    with pytest.raises(InputError, match="holds other files"):
        save_library(make_cases(0, 5), tmp_path, replace=True)
    with pytest.raises(InputError, match="is a library already"):
        save_library(make_cases(5, 9), library)
    digest = open_library(library).digest
    save_library(make_cases(0, 5), library, replace=True)
    assert open_library(library).digest == digest

    root = json.loads((library / "zarr.json").read_text())
    for key, value, message in (("width", 4, "corrupt"), ("format_version", 99, "upgrade")):
        root["attributes"]["mtdist_library"][key] = value
        (library / "zarr.json").write_text(json.dumps(root))
        with pytest.raises(InputError, match=message):
            open_library(library)
