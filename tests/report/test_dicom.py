"""The DICOM export, read back with pydicom and checked with dicom3tools, DCMTK and Orthanc."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import highdicom
import numpy as np
import pandas as pd
import pydicom
import pytest
from pydicom import Dataset, uid
from scipy import ndimage

from mtdist import Cohort, export, run, score
from mtdist.errors import InputError
from mtdist.imaging import write_nifti
from mtdist.schema import POSITION_COLUMNS, SEGMENTS
from mtdist.simulate import phantom
from tests.deploy.hosts import Host, require_programs

ROOT_UID = "1.2.826.0.1.3680043.8.498.77"
NAME = "Yamada^Tarou=山田^太郎=やまだ^たろう"
IDENTITY = {
    "SpecificCharacterSet": ["", "ISO 2022 IR 87"],
    "PatientName": NAME,
    "PatientBirthDate": "19510203",
    "PatientSex": "M",
    "AccessionNumber": "ACC990077",
    "StudyDate": "20240102",
    "StudyTime": "101112",
    "StudyID": "5",
    "ReferringPhysicianName": "Who^Doctor",
}
TILT = np.radians(15)
ORIENTATIONS = {
    "supine": (1, 0, 0, 0, 1, 0),
    "prone": (-1, 0, 0, 0, -1, 0),
    "tilted": (1, 0, 0, 0, np.cos(TILT), -np.sin(TILT)),
}
SUPINE, PRONE, TILTED, CORRUPT, UNIFORM = (f"{ROOT_UID}.{n}" for n in (1.1, 1.2, 2.1, 3.1, 4.1))
ENHANCED, IMAGE = "../renamed é", "image"
SEARCHED_SCAN_IDS = [SUPINE, PRONE, TILTED, ENHANCED]


def compute_pixel_positions(origin, orientation, spacing, rows, columns):
    across, down = np.reshape(np.array(orientation, float), (2, 3))
    offsets = np.multiply.outer(rows, down) * spacing[0]
    return np.array(origin, float) + offsets + np.multiply.outer(columns, across) * spacing[1]


def make_slices(volume, study, series, orientation, count=None, **attributes):
    """Sample a volume on slices that step along z, as a scanner's table does."""
    geometry, cosines = volume.geometry, np.round(ORIENTATIONS[orientation], 7).tolist()
    spacing = np.round(geometry.spacing_zyx_mm[1:], 6).tolist()
    rows, columns = np.indices(geometry.shape[1:])
    offsets = compute_pixel_positions((0, 0, 0), cosines, spacing, rows, columns)
    slices = []
    for index in range(count or geometry.shape[0]):
        center = geometry.to_mm([index, *(np.subtract(geometry.shape[1:], 1) / 2)])
        origin = (center - offsets[-1, -1] / 2).round(6)
        if orientation == "tilted":
            indices = np.moveaxis(geometry.to_index(origin + offsets), -1, 0)
            hu = ndimage.map_coordinates(volume.hu, indices, order=1, mode="nearest")
        else:
            hu = volume.hu[index, :: cosines[4], :: cosines[0]].copy()
        dataset = Dataset()
        dataset.set_pixel_data(hu, "MONOCHROME2", 16)
        dataset.SOPClassUID, dataset.Modality, dataset.PatientID = uid.CTImageStorage, "CT", study
        dataset.StudyInstanceUID = f"{ROOT_UID}.{study}"
        dataset.FrameOfReferenceUID = f"{ROOT_UID}.{study}.9"
        dataset.SeriesInstanceUID = f"{ROOT_UID}.{study}.{series}"
        dataset.SOPInstanceUID = f"{dataset.SeriesInstanceUID}.{index + 1}"
        dataset.SeriesNumber, dataset.InstanceNumber = series, index + 1
        dataset.PatientPosition = "HFP" if orientation == "prone" else "HFS"
        dataset.ImagePositionPatient, dataset.ImageOrientationPatient = origin.tolist(), cosines
        dataset.PixelSpacing = spacing
        dataset.update(attributes)
        slices.append(dataset)
    return slices


def merge_slices(slices):
    """Return an Enhanced CT instance whose frames each have their own orientation."""
    macros = {
        "PlanePositionSequence": "ImagePositionPatient",
        "PlaneOrientationSequence": "ImageOrientationPatient",
        "PixelMeasuresSequence": "PixelSpacing",
    }
    groups = [Dataset() for _ in slices]
    for group, dataset in zip(groups, slices, strict=True):
        for sequence, keyword in macros.items():
            setattr(group, sequence, [Dataset()])
            group[sequence][0].add(dataset.pop(keyword))
    merged = slices[0]
    merged.PixelData = b"".join(dataset.PixelData for dataset in slices)
    merged.SOPClassUID, merged.NumberOfFrames = uid.EnhancedCTImageStorage, len(slices)
    merged.PerFrameFunctionalGroupsSequence = groups
    return merged


def save_datasets(datasets, directory):
    directory.mkdir(parents=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return {dataset.SOPInstanceUID: dataset for dataset in datasets}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Export five exams: complete, anonymized and irregular, failed, incomplete, and not DICOM."""
    directory = tmp_path_factory.mktemp("dicom")
    source, cohort, out = (directory / name for name in ("source", "cohort", "out"))
    options = {"polyps": 2, "diameters_mm": (10, 13), "kinds": ["sessile"], "tagged": True}
    # A tiny phantom has no segments, so its exam is incomplete and its findings are not paired.
    compact, tiny = {"size": "compact", "slice_mm": 2.5, "collapses": 0}, {"size": "tiny"}
    phantoms = {
        SUPINE: phantom(2, "supine", **compact, **options),
        PRONE: phantom(2, "prone", **compact, **options),
        TILTED: phantom(1, "supine", **tiny, **options),
        ENHANCED: phantom(1, "prone", **tiny, **options),
    }
    supine, prone, tiny_supine, tiny_prone = (scan.volume for scan in phantoms.values())
    malformed = {"PatientSex": "U", "SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller"}
    corrupt = make_slices(tiny_supine, "3", 1, "supine", 3, PixelData=b"\0\0")
    uniform = make_slices(tiny_supine, "4", 1, "supine", 12)
    for dataset in uniform:
        dataset.PixelData = dataset.pixel_array.clip(0, 50).tobytes()
        del dataset.FrameOfReferenceUID
    series = {
        "supine": make_slices(supine, "1", 1, "supine", **IDENTITY),
        "prone": make_slices(prone, "1", 2, "prone", **IDENTITY),
        "tilted": make_slices(tiny_supine, "2", 1, "tilted", **malformed),
        "enhanced": [merge_slices(make_slices(tiny_prone, "2", 2, "prone", **malformed)[::-1])],
        "corrupt": corrupt,
        "uniform": uniform,
    }
    images = {}
    for name, datasets in series.items():
        images |= save_datasets(datasets, source / name)
    with zipfile.ZipFile(source / "tilted.zip", "w") as archive:
        for path in (source / "tilted").iterdir():
            archive.write(path, path.name)
    shutil.rmtree(source / "tilted")
    write_nifti(tiny_supine.block((0, 0, 0), (8, 16, 16)), source / f"{IMAGE}.nii")
    manifest = pd.DataFrame({"path": [str(source / "enhanced")], "scan_id": [ENHANCED]})
    run(source, cohort, manifest=manifest, report=False)
    table = export(cohort, out, format="dicom", source=source).set_index("scan_id")
    truths = {scan_id: scan.truth for scan_id, scan in phantoms.items()}
    return SimpleNamespace(
        source=source, cohort=cohort, out=out, table=table, images=images, truths=truths
    )


def read_object(study, scan_id, column):
    return pydicom.dcmread(study.out / study.table.loc[scan_id, column])


def find_items(item, meaning):
    """Return the content items below `item` that have this concept name."""
    items = []
    for child in item.get("ContentSequence", ()):
        if child.get("ConceptNameCodeSequence"):
            items += [child] if child.ConceptNameCodeSequence[0].CodeMeaning == meaning else []
        items += find_items(child, meaning)
    return items


def get_number(item):
    return float(item.MeasuredValueSequence[0].NumericValue)


def get_groups(report):
    return {
        find_items(group, "Tracking Identifier")[0].TextValue: group
        for group in find_items(report, "Measurement Group")
    }


def get_plane(study, reference):
    """Return the origin, orientation, spacing and pixels of a referenced source frame."""
    image = study.images[reference.ReferencedSOPInstanceUID]
    assert reference.ReferencedSOPClassUID == image.SOPClassUID
    if "NumberOfFrames" not in image:
        assert "ReferencedFrameNumber" not in reference
        geometry = image.ImagePositionPatient, image.ImageOrientationPatient, image.PixelSpacing
        return *geometry, image.pixel_array
    index = reference.ReferencedFrameNumber - 1
    group = image.PerFrameFunctionalGroupsSequence[index]
    return (
        group.PlanePositionSequence[0].ImagePositionPatient,
        group.PlaneOrientationSequence[0].ImageOrientationPatient,
        group.PixelMeasuresSequence[0].PixelSpacing,
        image.pixel_array[index],
    )


def read_uids(directory):
    return {path.name: pydicom.dcmread(path).SOPInstanceUID for path in directory.glob("*.dcm")}


def test_export_writes_private_files_and_reports_errors_per_scan(study):
    table = study.table
    assert table["error"][table["error"] != ""].to_dict() == {
        CORRUPT: "it has no findings",
        IMAGE: "it has no DICOM study: it came from an image file, or lacks a study UID",
    }
    names = set(table[["segmentation", "report", "summary"]].to_numpy().ravel()) - {""}
    assert len(names) == 5 + 4 + 4
    assert {path.name for path in study.out.iterdir()} == names | {"export.csv", "export.sha256"}
    assert all(path.stat().st_mode & 0o007 == 0 for path in study.out.iterdir())


def test_export_passes_dciodvfy_and_dsrdump(study):
    require_programs("dciodvfy", "dsrdump")
    for path in study.out.glob("*.dcm"):
        result = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace")
        assert "Error" not in result.stderr, (path.name, result.stderr)
        iod = {"rep": "Comprehensive3DSR", "seg": "Segmentation", "sum": "SCImage"}[path.name[:3]]
        assert iod in result.stderr.splitlines()
    for path in study.out.glob("report-*.dcm"):
        result = subprocess.run(["dsrdump", "+Pl", "+Pt", path], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "E:" not in result.stderr
        assert "TID 1500" in result.stdout
        assert "research use only" in result.stdout


def test_export_copies_identifiers_from_source_only(study):
    for column in ("segmentation", "report", "summary"):
        dataset = read_object(study, PRONE, column)
        assert dataset.StudyInstanceUID == f"{ROOT_UID}.1"
        for keyword in IDENTITY.keys() - {"SpecificCharacterSet"}:
            assert str(dataset[keyword].value) == IDENTITY[keyword]
        assert "research use only" in dataset.SeriesDescription
        dataset = read_object(study, ENHANCED, column)
        assert (dataset.PatientName, dataset.PatientSex, dataset.StudyDate) == ("Müller", "", "")
    stored = b"".join(path.read_bytes() for path in study.cohort.rglob("*") if path.is_file())
    assert not re.search(b"Yamada|ACC990077|19510203", stored)


@pytest.mark.parametrize("scan_id", [SUPINE, TILTED])
def test_report_lists_each_marked_lesion_with_its_positions(study, scan_id):
    cohort, row = Cohort(study.cohort), study.table.loc[scan_id]
    exam = cohort.read_exam(row["patient_id"], row["exam_id"])
    lesions = exam.lesions.query("marked")
    report = read_object(study, scan_id, "report")
    groups = get_groups(report)
    assert list(groups) == [*lesions["lesion_id"], "Coverage"]
    assert lesions["scan_count"].max() >= (2 if scan_id == SUPINE else 1)
    assert len(
        highdicom.sr.srread(study.out / row["report"]).content.get_image_measurement_groups()
    )
    findings = pd.concat(exam.findings.values())
    for lesion in lesions.itertuples():
        group = groups[lesion.lesion_id]
        (size,) = find_items(group, "Polyp size, largest dimension")
        assert get_number(size) == pytest.approx(lesion.diameter_mm, abs=0.1)
        assert get_number(find_items(group, "Score")[0]) == pytest.approx(lesion.score, abs=1e-6)
        site = find_items(group, "Finding Site")[0].ConceptCodeSequence[0]
        assert site.CodeMeaning.lower().split()[0] == (lesion.segment or "colon")
        morphology = find_items(group, "Associated morphology")[0].ConceptCodeSequence[0]
        assert morphology.CodeMeaning.lower() == lesion.morphology
        expected = findings[findings["lesion_id"] == lesion.lesion_id].set_index("scan_id")
        diameters = find_items(group, "Diameter")
        assert len(diameters) == len(expected)
        for diameter in diameters:
            image_point, patient_point = diameter.ContentSequence
            reference = image_point.ContentSequence[0].ReferencedSOPSequence[0]
            image = study.images[reference.ReferencedSOPInstanceUID]
            source_id = ENHANCED if "NumberOfFrames" in image else image.SeriesInstanceUID
            expected_mm = expected.loc[source_id, POSITION_COLUMNS].to_numpy(float)
            assert patient_point.ReferencedFrameOfReferenceUID == image.FrameOfReferenceUID
            assert np.linalg.norm(patient_point.GraphicData - expected_mm) < 0.001
            origin, orientation, spacing, _ = get_plane(study, reference)
            column, row_index = np.subtract(image_point.GraphicData, 0.5)
            point_mm = compute_pixel_positions(origin, orientation, spacing, row_index, column)
            axes = np.reshape(orientation, (2, 3))
            assert np.abs(axes @ (point_mm - expected_mm)).max() < 0.001
            step_mm = cohort.volume(source_id).geometry.spacing_zyx_mm[0]
            assert np.linalg.norm(point_mm - expected_mm) <= step_mm / 2 + 0.001
    fractions = find_items(groups["Coverage"], "Searched fraction of length")
    sites = [find_items(item, "Finding Site")[0].ConceptCodeSequence[0] for item in fractions]
    assert tuple(site.CodeMeaning.lower().split()[0] for site in sites) == SEGMENTS
    expected_percents = 100 * exam.segments["searched_fraction"].to_numpy()
    assert list(map(get_number, fractions)) == pytest.approx(expected_percents, abs=1)


@pytest.mark.parametrize("scan_id", SEARCHED_SCAN_IDS)
def test_segmentation_lies_on_source_slices_and_covers_true_polyps(study, scan_id):
    segmentation = read_object(study, scan_id, "segmentation")
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    points, values = {}, {}
    frames = zip(
        segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True
    )
    for group, mask in frames:
        *geometry, hu = get_plane(study, group.DerivationImageSequence[0].SourceImageSequence[0])
        assert geometry == [
            group.PlanePositionSequence[0].ImagePositionPatient,
            shared.PlaneOrientationSequence[0].ImageOrientationPatient,
            shared.PixelMeasuresSequence[0].PixelSpacing,
        ]
        number = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        points.setdefault(number, []).extend(compute_pixel_positions(*geometry, *mask.nonzero()))
        values.setdefault(number, []).extend(hu[mask > 0])
    lumen_hu = np.array(values[1])
    assert np.mean((lumen_hu < -400) | (lumen_hu > 120)) > 0.95
    lesion_segments = segmentation.SegmentSequence[1:]
    assert set(points) == {1, *(segment.SegmentNumber for segment in lesion_segments)}
    groups = get_groups(read_object(study, scan_id, "report"))
    for segment in lesion_segments:
        (tracking,) = find_items(groups[segment.TrackingID], "Tracking Unique Identifier")
        assert segment.TrackingUID == tracking.UID
    for polyp in study.truths[scan_id].itertuples():
        center_mm = polyp.x_mm, polyp.y_mm, polyp.z_mm
        offsets = {n: np.linalg.norm(np.mean(points[n], 0) - center_mm) for n in points if n > 1}
        number = min(offsets, key=offsets.get)
        assert offsets[number] < 2.5
        assert np.ptp(points[number], axis=0).max() == pytest.approx(polyp.diameter_mm, abs=3)
        assert -150 < np.median(values[number]) < 150


@pytest.mark.parametrize(
    ("scan_id", "status", "code"),
    [(CORRUPT, "FAILED", "Failed"), (UNIFORM, "INCOMPLETE", "Partially Succeeded")],
)
def test_export_never_shows_unsearched_exam_as_negative(study, scan_id, status, code):
    report, summary = (read_object(study, scan_id, column) for column in ("report", "summary"))
    (conclusion,) = find_items(report, "Conclusion")
    assert conclusion.TextValue.startswith(status)
    assert "not a negative result" in conclusion.TextValue
    assert find_items(report, "Summary of Detections")[0].ConceptCodeSequence[0].CodeMeaning == code
    assert report.CompletionFlag == "PARTIAL"
    assert set(map(get_number, find_items(report, "Searched fraction of length"))) == {0}
    assert summary.ImageComments.startswith(conclusion.TextValue)
    for name in filter(None, study.table.loc[scan_id, ["segmentation", "report", "summary"]]):
        assert status in pydicom.dcmread(study.out / name).SeriesDescription


@pytest.fixture(scope="module")
def repeated_out(study, tmp_path_factory, mtdist):
    """Export the irregular exam again, with the command and a worker process."""
    out = tmp_path_factory.mktemp("repeated")
    arguments = ["--cohort", study.cohort, "--out", out, "--scan", TILTED, "--workers", 1]
    has_problems = set(study.table.loc[[TILTED, ENHANCED], "status"]) != {"ok"}
    mtdist(
        "export", *arguments, "--format", "dicom", "--source", study.source, code=int(has_problems)
    )
    return out


def test_export_command_repeats_uids_on_cluster(study, repeated_out):
    uids = read_uids(repeated_out)
    assert len(set(uids.values())) == 4
    assert uids.items() <= read_uids(study.out).items()


def test_export_changes_uids_with_threshold(study, tmp_path):
    cohort = shutil.copytree(study.cohort, tmp_path / "cohort")
    out = shutil.copytree(study.out, tmp_path / "out")
    score(cohort, threshold=2.0)
    table = export(cohort, out, [PRONE], format="dicom", source=study.source)
    changed_names = {name for name, _ in read_uids(out).items() - read_uids(study.out).items()}
    assert changed_names == set(table[["segmentation", "report", "summary"]].to_numpy().ravel())
    report = pydicom.dcmread(out / table["report"][0])
    assert report.CompletionFlag == "COMPLETE"
    assert find_items(report, "Conclusion")[0].TextValue.endswith("No lesion is marked.")
    model, threshold = (item.TextValue for item in find_items(report, "Algorithm Parameters"))
    assert Cohort(cohort).state.model_digest[:12] in model
    assert threshold == "threshold: 2"


def test_export_names_exam_incomplete_if_series_differs(study, tmp_path):
    source, out = tmp_path / "source", shutil.copytree(study.out, tmp_path / "out")
    for name in ("supine", "prone"):
        shutil.copytree(study.source / name, source / name)
    dataset = pydicom.dcmread(path := source / "prone" / "20.dcm")
    dataset.PixelData = (dataset.pixel_array + 1).tobytes()
    dataset.save_as(path)
    table = export(study.cohort, out, [PRONE], format="dicom", source=source).set_index("scan_id")
    assert table.loc[SUPINE, "error"] == ""
    assert "has other voxels" in table.loc[PRONE, "error"]
    assert not (out / study.table.loc[PRONE, "segmentation"]).exists()
    report = pydicom.dcmread(out / table.loc[SUPINE, "report"])
    original = read_object(study, SUPINE, "report")
    assert "INCOMPLETE" in report.SeriesDescription
    assert "INCOMPLETE" not in original.SeriesDescription
    assert any("has other voxels" in item.TextValue for item in find_items(report, "Comment"))
    assert get_groups(report).keys() == get_groups(original).keys()


def test_export_continues_after_absent_series(study, tmp_path):
    source = study.source / "uniform"
    table = export(study.cohort, tmp_path, format="dicom", source=source).set_index("scan_id")
    assert set(table.loc[SEARCHED_SCAN_IDS, "error"]) == {"its series is not in the source"}
    assert set(read_uids(tmp_path)) == set(
        table.loc[UNIFORM, ["segmentation", "report", "summary"]]
    )


def test_export_validates_arguments_before_writing(study, tmp_path):
    user_file = tmp_path / study.table.loc[SUPINE, "report"]
    user_file.write_text("mine")
    for out, options, message in [
        (tmp_path, {"format": "dicom", "source": study.source}, "would be overwritten"),
        (tmp_path / "out", {"format": "dicom", "source": tmp_path}, "must be outside `source`"),
        (tmp_path / "out", {"format": "dicom", "source": tmp_path / "absent"}, "No such file"),
        (tmp_path / "out", {"format": "dicom"}, "`source` must be given"),
        (tmp_path / "out", {"source": study.source}, "`source` must be given"),
        (tmp_path / "out", {"format": "dicom", "source": "x", "volumes": True}, "`volumes`"),
        (tmp_path / "out", {"format": "pdf"}, "`format` must be"),
    ]:
        with pytest.raises(InputError, match=message):
            export(study.cohort, out, **options)
    assert list(tmp_path.iterdir()) == [user_file]
    assert user_file.read_text() == "mine"


def test_export_is_stored_in_orthanc_once_under_source_study(study, repeated_out, tmp_path):
    require_programs("Orthanc", "storescu")
    manual = (Path(__file__).parents[2] / "docs" / "dicom.md").read_text()
    send_command = re.search(r"^storescu .*", manual, re.MULTILINE)[0]
    storescu = shlex.split(send_command.replace("pacs.example.org", "127.0.0.1"))[:-1]
    # Orthanc cannot bind its DICOM port to one address, so it gets its own network namespace.
    with Host(tmp_path / "pacs") as host:
        configuration = tmp_path / "pacs" / "orthanc.json"
        configuration.write_text(json.dumps({"DicomAet": "PACS", "DicomPort": 4242}))
        host.start("Orthanc", configuration).wait_for_output("Orthanc has started")
        (images := tmp_path / "images").mkdir()
        for name in ("supine", "prone", "enhanced", "corrupt", "uniform"):
            shutil.copy(study.source / name / "0.dcm", images / f"{name}.dcm")
        for directory in (images, study.out, repeated_out):
            host.run(*storescu, directory, TCP_NODELAY=1)
        query = (
            "from urllib.request import ProxyHandler, build_opener;"
            "url = 'http://127.0.0.1:8042/studies?expand';"
            "print(build_opener(ProxyHandler({})).open(url).read().decode())"
        )
        studies = json.loads(host.run(sys.executable, "-c", query))
    series_counts = {
        (item["PatientMainDicomTags"]["PatientID"], item["MainDicomTags"]["StudyInstanceUID"]): len(
            item["Series"]
        )
        for item in studies
    }
    assert series_counts == {
        (patient_id, f"{ROOT_UID}.{patient_id}"): count
        for patient_id, count in {"1": 2 + 4, "2": 1 + 4, "3": 1 + 2, "4": 1 + 3}.items()
    }
