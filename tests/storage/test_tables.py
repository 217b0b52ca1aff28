import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtdist import InputError
from mtdist.storage.tables import (
    encode_table,
    find_near_duplicates,
    read_findings,
    read_scans,
    read_table,
    read_truth,
    write_table,
)

PACKAGE_RELATIONSHIPS = """<Relationships><Relationship Id="main" Target="xl/workbook.xml"
Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/>
</Relationships>"""
UID = "1.3.6.1.4.1.9328.50.4.85935434310203356712688695661986996009"
CLEAN = f"scan_id,truth,score\n007,1,1200.5\n{UID},0,-0.25\nNA,0,3\n"


def read_cases(text, **options):
    data = text if isinstance(text, bytes) else text.encode()
    return read_table(data, text=["scan_id"], labels=["truth"], numbers=["score"], **options)


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": f"sep=;\nscan_id;truth;score\n007;1;1.200,5\n{UID};0;-0,25\nNA;0;3\n",
    "quoted decimal commas": CLEAN.replace("1200.5", '"1200,5"').replace("-0.25", '"-0,25"'),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "typeset numbers": CLEAN.replace("1200.5", "1\u00a0200.5").replace("-0.25", "\u22122.5E-1"),
    "spaces": CLEAN.replace(",", " , "),
    "title, comment and blank rows": "Study 4,,\n\n" + CLEAN.replace("NA,", "# a\n,,\n \nNA,"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "header case": CLEAN.replace("scan_id,truth,score", "Scan ID,TRUTH,Score"),
    "LUNA16 names": CLEAN.replace("scan_id", "seriesuid").replace("score", "probability"),
    "separators after rows": CLEAN.replace("\n", ",\n").replace("score,", "score"),
    "words for labels": CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",false,"),
    "quoted signs for labels": CLEAN.replace(",1,", ",'1',").replace(",0,", ",'-1',"),
}


@pytest.mark.parametrize("form", VARIANTS)
def test_read_table_accepts_variants(form):
    assert read_cases(VARIANTS[form]).to_dict("list") == {
        "scan_id": ["007", UID, "NA"],
        "truth": [True, False, False],
        "score": [1200.5, -0.25, 3],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-0.25", ""), "row 3: column 'score' is missing"),
        (CLEAN.replace("-0.25", "NaN"), "row 3: column 'score' is missing"),
        (CLEAN.replace("-0.25", "-inf"), "row 3: column 'score' is infinite"),
        (CLEAN.replace("-0.25", "#DIV/0!"), "row 3: column 'score' is '#DIV/0!', not a number"),
        (CLEAN.replace("-0.25", '"-0,25"'), "row 3: .* another decimal separator"),
        (CLEAN.replace("-0.25", "-0,25"), "row 3 has 4 cells, not 3"),
        ('scan_id,truth,score\na,1,"1,234"\nb,0,2\n', "row 2: .* decimals or thousands"),
        ("Title\n\n" + CLEAN.replace("NA,0,3", "\n# a\nNA,0,x"), "row 8: column 'score'"),
        (CLEAN + "b,1,0\nc,2,0\n", "row 6: column 'truth' is '2'. A label needs two values, not 3"),
        (CLEAN.replace(",1,", ",,"), "row 2: column 'truth' is missing"),
        (CLEAN.replace(",0,", ",2,"), "positive value named"),
        (CLEAN.replace("007", ""), "row 2: column 'scan_id' is empty"),
        (CLEAN.replace("007", "1.23457E+17"), "row 2: .* an id rounded"),
        (CLEAN.replace("score", "scor"), "no column 'score'. The columns are .*'scor'"),
        ("scan_id,truth,score,score\na,1,2,3\n", "two columns are named 'score'"),
        ('score,truth,scan_id\n1,1,"a\n2,0,b\n', "row 2 opens a quotation mark"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PAR1 cut short PAR1", "cannot be read"),
        ("\n \n", "empty"),
    ],
)
def test_read_table_names_invalid_input(text, message):
    with pytest.raises(InputError, match=message):
        read_cases(text)


def test_read_scans_skips_code_fence():
    assert read_scans(b"```\na\nb\n```\n")["scan_id"].tolist() == ["a", "b"]


@given(st.lists(st.sampled_from([*"01.,;+-e\t\n\r\"'# a", "inf", "score", "sep="]), max_size=30))
@settings(max_examples=300)
def test_read_table_parses_or_raises_input_error(fragments):
    try:
        table = read_table("".join(["score\n", *fragments]).encode(), numbers=["score"])
    except InputError as error:
        assert str(error).startswith("the table")
    else:
        assert np.isfinite(table["score"]).all()


def test_read_table_converts_parquet_types():
    table = pd.DataFrame({"scan_id": [7, 8], "truth": pd.Categorical(["yes", "no"])})
    result = read_cases(table.assign(score=np.float32(0.5)).to_parquet())
    assert result.to_dict("list") == {
        "truth": [True, False],
        "score": [0.5] * 2,
        "scan_id": ["7", "8"],
    }
    with pytest.raises(InputError, match="column 'score' holds list"):
        read_cases(table.assign(score=[[1], [2]]).to_parquet())


def test_read_table_error_names_file(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match=f"{path}: cannot be read"):
            read_table(path)


def test_read_table_uses_positive_label():
    text = "scan_id,truth,score\na,Poor,1\nb,good,2\n"
    assert read_cases(text, positive="poor")["truth"].tolist() == [True, False]
    with pytest.raises(InputError, match="is not 'bad'"):
        read_cases(text, positive="bad")


ids = st.text("07.E'=+-@#\",; \t\nNAé", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(ids, st.floats(allow_nan=False, allow_infinity=False)), max_size=60))
def test_encode_table_round_trips(rows):
    table = pd.DataFrame(rows, columns=["scan_id", "score"])
    restored = read_table(encode_table(table), text=["scan_id"], numbers=["score"])
    assert list(restored.itertuples(index=False, name=None)) == rows


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_write_table_preserves_ids_atomically(tmp_path, suffix):
    table = pd.DataFrame({"scan_id": ["007", "7", "=1+1"], "value": [0.1, np.nan, -3]})
    write_table(table, path := tmp_path / "new" / f"table.{suffix}")
    assert read_table(path).reset_index(drop=True).equals(table)
    assert list(path.parent.iterdir()) == [path]


def test_encode_table_escapes_formulas():
    table = pd.DataFrame({"=name": ["=A1", "@x", "a\r=b"], "x": [-1.5, 2, 3]})
    assert encode_table(table) == b"'=name,x\n'=A1,-1.5\n'@x,2.0\n\"a\r=b\",3.0\n"


@pytest.mark.parametrize(
    "heading",
    ["", "TCIA Patient ID\n", "SubjectID\n", "scan_id\n", "seriesuid\n", "ID\n", "My test set\n\n"],
)
def test_read_scans_accepts_bare_list(heading):
    scans = read_scans(f"{heading}007\nb\n\n007\n".encode())
    assert scans.to_dict("list") == {"scan_id": ["007", "b"], "patient_id": ["", ""]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,p\na,q\n", "row 3: this scan is listed under two patients"),
        ("a,p1\nb,P1\n", "row 3: patient_id 'P1' is nearly row 2's 'p1'"),
        ("", "no scan is listed"),
    ],
)
def test_read_scans_rejects_inconsistent_list(rows, message):
    with pytest.raises(InputError, match=message):
        read_scans(f"scan_id,patient_id\n{rows}".encode())


def test_read_truth_validates_rows():
    head = "scan_id,x_mm,y_mm,z_mm,diameter_mm,lesion_id\na,1,2,3,8,NA\n"
    assert read_truth(f"{head}a,9,2,3,8,01\n".encode())["lesion_id"].tolist() == ["", "01"]
    with pytest.raises(InputError, match="row 3: this lesion is listed twice"):
        read_truth(f"{head}a,1,2,3,8,\n".encode())
    with pytest.raises(InputError, match="row 3: diameter_mm must be above 0"):
        read_truth(f"{head}b,1,2,3,-1,\n".encode())


def test_read_findings_reports_late_invalid_row():
    rows = "a,1,2,3,0.5\n" * 5000
    with pytest.raises(InputError, match="row 5002 has 3 cells"):
        read_findings(f"scan_id,x_mm,y_mm,z_mm,score\n{rows}a,1,2".encode())


def test_read_table_reads_external_tables(data):
    woods = read_table(data / "tables" / "woods_mammography.csv", labels=["7"])
    assert (woods.shape, woods["7"].sum()) == ((11_183, 7), 260)
    masses = read_table(data / "tables" / "mammographic_masses.csv")
    assert (len(masses), masses.isna().any(axis=1).sum()) == (961, 131)
    path = data / "tables" / "calc_case_description_train_set.csv"
    assert read_table(path)["pathology"].tolist() == pd.read_csv(path)["pathology"].tolist()
    path = data / "tables" / "cardio_train.csv"
    assert np.array_equal(read_table(path).astype(float), pd.read_csv(path, sep=";"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n3,667;2\n950;1", 3.667),
        ("a;b\n3.667;2\n950;1", 3.667),
        ("a;b\n3,667;0,5\n950;1", 3.667),
        ("a;b\n3.667;0,5\n0.5;1", 3.667),
        ("a;b\n3.667;0.5\n0,5;1", 3667),
        ("a;b\n3.667;1,2 or 3\n950;1", 3.667),
        ("a;scan_id\n3,667;2.25\n950;2.26", 3.667),
    ],
)
def test_read_table_takes_decimal_separator_from_column(text, expected):
    for options in ({"numbers": ["a"]}, {}):
        assert read_table(text.encode(), **options)["a"].iloc[0] == expected


@pytest.mark.parametrize(
    "text",
    [
        "a;b\n3.667;0,5\n950;1",
        'a,b\n3.667,"0,5"\n950,1',
        "a;b\n3,667;0.5\n950;1",
        'a,b\n"3,667",0.5\n950,1',
        "a;b\n3.667;3,667\n950;1",
        "a;b\n" + "3.667;1\n" * 99 + "950;0,5",
    ],
)
def test_read_table_rejects_ambiguous_number(text):
    for options in ({"numbers": ["a"]}, {}):
        with pytest.raises(InputError, match="row 2: column 'a' .* decimals or thousands"):
            read_table(text.encode(), **options)


@pytest.mark.parametrize("delimiter", ["\t", " ", ",", ";"])
@pytest.mark.parametrize("corner", ["", '"",'])
def test_read_table_skips_r_row_names(delimiter, corner):
    text = corner + '"scan_id","truth","score"\n"1","a",1,0.5\n"4","b",0,2\n'
    table = read_cases(text.replace(",", delimiter), others=False)
    assert table.to_dict("list") == {"scan_id": ["a", "b"], "truth": [1, 0], "score": [0.5, 2]}


def test_read_table_does_not_take_decimal_commas_for_row_names():
    with pytest.raises(InputError, match="row 2 has 4 cells, not 3"):
        read_cases("scan_id,truth,score\n1,1,0,5\n2,0,1,25\n")


@pytest.mark.parametrize("heading", ["x", "Untersuchung", "Test set 1", "batch1"])
def test_read_scans_skips_unknown_heading(heading):
    data = f"{heading}\n2.25.1\n2.25.2\n2.25.3\n".encode()
    assert read_scans(data)["scan_id"].tolist() == ["2.25.1", "2.25.2", "2.25.3"]
    assert read_scans(data, known_ids={heading})["scan_id"].iloc[0] == heading


def test_read_scans_rejects_undecidable_heading():
    with pytest.raises(InputError, match="'Fall' may be a heading or an id"):
        read_scans(b"Fall\nann\nbob\n", known_ids={"ann", "bob"})


def make_workbook(**sheets):
    """Return a minimal .xlsx file with the given rows in each sheet."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        entries = links = ""
        for name, rows in sheets.items():
            entries += f'<sheet name="{name}" r:id="{name}"/>'
            links += (
                f'<Relationship Id="{name}" Type="x/worksheet" Target="worksheets/{name}.xml"/>'
            )
            xml = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            xml = f"<worksheet><sheetData>{xml}</sheetData></worksheet>"
            archive.writestr(f"xl/worksheets/{name}.xml", xml)
        archive.writestr("_rels/.rels", PACKAGE_RELATIONSHIPS)
        archive.writestr("xl/workbook.xml", f"<workbook><sheets>{entries}</sheets></workbook>")
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
    return buffer.getvalue()


def format_cell(value):
    if isinstance(value, str):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
    return f"<c><v>{value}</v></c>"


def test_read_table_reads_xlsx():
    rows = [["Study 4"], ["Scan ID", "truth", "score"], ["007", 1, 3.667], [8, 0, -2]]
    table = read_cases(make_workbook(notes=[["Read me"]], cases=rows))
    assert table.to_dict("list") == {"scan_id": ["007", "8"], "truth": [1, 0], "score": [3.667, -2]}
    assert table.index.tolist() == [3, 4]
    with pytest.raises(InputError, match="sheets 'train' and 'test' could both be the table"):
        read_cases(make_workbook(train=rows, test=rows))
    with pytest.raises(InputError, match="row 5: .* an id rounded"):
        read_cases(make_workbook(cases=[*rows, [123456789012345678, 1, 0]]))
    with pytest.raises(InputError, match="cannot be read as an Excel workbook"):
        read_cases(make_workbook(cases=rows)[:200])


def test_read_scans_reads_xls(data):
    scan_ids = read_scans(data / "tcia" / "TCIA CTC no polyp found.xls")["scan_id"]
    assert (len(scan_ids), scan_ids.iloc[0]) == (243, "1.3.6.1.4.1.9328.50.4.0001")


def test_find_near_duplicates_is_looser_between_tables():
    assert find_near_duplicates(["p1", "7", "007", "", "P1."]) == [("P1.", "p1")]
    pairs = find_near_duplicates(["7.0", "a", "08", "8"], ["007", "A.nii.gz", "8"])
    assert pairs == [("7.0", "007"), ("a", "A.nii.gz")]
