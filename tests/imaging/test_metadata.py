import pytest

from mtdist.imaging import ScanMetadata, find_scans
from tests.imaging.helpers import make_slice, read_single_scan, save_slice, write_series


def test_read_scan_reads_metadata(tmp_path):
    tags = {
        "StudyInstanceUID": "1.2.3",
        "StudyDate": "20240229",
        "ConvolutionKernel": ["I30f", "3"],
    }
    tags |= {"Manufacturer": "SIEMENS", "ManufacturerModelName": "Force", "PatientSex": "F"}
    write_series(tmp_path, [0], SeriesDescription="Colon 1.0", IssuerOfPatientID="North", **tags)
    expected = ScanMetadata("1.2.3", "2024-02-29", "Colon 1.0", "SIEMENS Force", "I30f\\3", "", 1.0)
    assert read_single_scan(tmp_path).metadata == expected
    assert find_scans([tmp_path]).scans[0].patient_identity == ("North", "19510203", "F")


@pytest.mark.parametrize(
    "identifier",
    [
        "ZEBROWSKI^Li",
        "LiZebrowski",
        "Li_Wu",
        "19510203",
        "03.02.1951",
        "2/3/51",
        "3 Feb 1951",
        "A99",
    ],
)
def test_read_scan_redacts_description(tmp_path, identifier):
    description = f"slice 1.25 {identifier}"
    write_series(tmp_path, [0], PatientName="Zebrowski^Li^Wu", SeriesDescription=description)
    assert read_single_scan(tmp_path).metadata.series_description == "slice 1.25"


def test_acquisition_key_distinguishes_acquisitions(tmp_path):
    def read_key(times=("100514", "100514"), **tags):
        tags = {"FrameOfReferenceUID": "1.2.3", "AcquisitionNumber": 1} | tags
        for z, time in enumerate(times):
            save_slice(make_slice([0, 0, z], z, AcquisitionTime=time, **tags), tmp_path / str(z))
        return read_single_scan(tmp_path).metadata.acquisition_key

    key = read_key()
    assert key == read_key(SeriesInstanceUID="1.2.9", ConvolutionKernel="BONE", SliceThickness=2)
    per_slice_key = read_key(("100514.1", "100519.2"))
    assert per_slice_key == read_key(("100514.2", "100519.1"))
    others = [
        read_key(("101130", "101130")),
        read_key(PatientPosition="HFP"),
        read_key(FrameOfReferenceUID="1.2.4"),
        read_key(("101130.1", "101135.2"), AcquisitionNumber=2),
    ]
    assert len({"", key, per_slice_key, *others}) == 7
    assert read_key(FrameOfReferenceUID="") == ""
    assert read_key(("000000", "000000"), AcquisitionNumber=None) == ""
