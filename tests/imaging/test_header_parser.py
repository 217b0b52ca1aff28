import io

import pydicom
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from mtdist.imaging.dicom.header_parser import read_raw_header
from tests.imaging.helpers import make_slice

PATIENT_ID, PIXEL_DATA = 0x00100020, 0x7FE00010


def make_sequence(shape):
    """Build a sequence whose items repeat top-level tags, with defined or undefined lengths."""
    undefined, items = shape
    element = pydicom.DataElement("ReferencedImageSequence", "SQ", [])
    element.is_undefined_length = undefined
    for inner in items:
        item = pydicom.Dataset()
        item.is_undefined_length_sequence_item = inner[0]
        item.PatientID = "nested"
        item.add(make_sequence(inner))
        item.add_new(PIXEL_DATA, "OW", b"icon")
        element.value.append(item)
    return element


shapes = st.recursive(
    st.tuples(st.booleans(), st.just([])),
    lambda inner: st.tuples(st.booleans(), st.lists(inner, max_size=3)),
    max_leaves=6,
)


@given(shapes, st.sampled_from([uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]))
def test_read_raw_header_skips_nested_sequences(shape, syntax):
    data, file = make_slice([0, 0, 0], 1), io.BytesIO()
    data.add(make_sequence(shape))
    data.file_meta.TransferSyntaxUID = syntax
    data.save_as(file, enforce_file_format=True)
    file.seek(0)
    result = read_raw_header(file, {PATIENT_ID}, PIXEL_DATA)
    assert result.values[PATIENT_ID] == b"P7"
    assert file.getvalue()[result.value_offset :][: result.value_length] == data.PixelData
