import numpy as np
import pandas as pd
import pytest

from jaxft import InputError
from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data import io
from jaxft.data.io import read_table
from jaxft.data.labeled_frame import read_labeled_frame
from jaxft.data.output import write_table
from tests.tables import encode_table, make_churn_frame

pytestmark = pytest.mark.usefixtures("command_context")

CLEAN = "size,color,y\n1.5,red,007\n,dark blue,None\n"


def write_csv(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n  \n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        ",size,color,y\n0,1.5,red,007\n1,,dark blue,None\n",
    ],
)
def test_read_table_normalizes_csv_dialects(text, tmp_path):
    expected = {"size": ["1.5", ""], "color": ["red", "dark blue"], "y": ["007", "None"]}
    assert read_table(write_csv(tmp_path, text)).to_dict("list") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (CLEAN.replace("color", ""), "column 2 has values but no name"),
        (CLEAN + "1,2\n", "line 4 has 2 fields"),
        (CLEAN + "1,5,red,007\n", "line 4 has 4 fields"),
        (CLEAN + "Source: survey\n", "line 4 has 1 fields.*--skip-lines"),
        (CLEAN + '1,"red,007\n', "not valid CSV"),
        (CLEAN.replace("red", "タワー").encode("cp932"), "cannot be decoded.*--encoding"),
        ("x" * 200_000, "not valid CSV"),
        (CLEAN + CLEAN, "line 4 repeats the header"),
        (CLEAN + "1,red,NONE\n", "spelled in two ways"),
        ("a,y\n1,4\n2,5\n3,6\n,15\n", "total of other rows. Pass --skip-lines 5"),
        ("a;y\n950;0\n1.200;1\n", r"'1.200' \(line 3\).*--decimal"),
        (",a,y\nred,1,0\nred,2,1\n", "column 1 has values but no name"),
    ],
)
def test_read_labeled_frame_rejects_ambiguous_file(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labeled_frame(write_csv(tmp_path, content), "y", FinetuneConfig(), ReadOptions())


def test_read_table_allows_nul_in_a_field(tmp_path):
    assert read_table(write_csv(tmp_path, CLEAN.replace("red", "red\0"))).color[2] == "red\0"


def test_read_table_allows_commas_in_semicolon_delimited_header(tmp_path):
    assert list(read_table(write_csv(tmp_path, "a, kg;b, cm;y\n1;2;3"))) == ["a, kg", "b, cm", "y"]


def test_read_labeled_frame_counts_missing_targets_and_parses_integer_labels(tmp_path):
    rows = read_labeled_frame(
        write_csv(tmp_path, "y,a\n10,1\n,2\n9,3\n"), "Y", FinetuneConfig(), ReadOptions()
    )
    assert rows.y.tolist() == [10, 9]
    assert rows.x.a.tolist() == ["1", "3"]
    assert rows.missing_target_count == 1


def test_write_table_escapes_spreadsheet_formulas(tmp_path):
    write_table(pd.DataFrame({"=name": ["=1+1", "@x", "-1", "+", "<=50K"]}), tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().split()
    assert lines == ["'=name", "'=1+1", "'@x", "-1", "+", "<=50K"]


FRAME = make_churn_frame(30).assign(day=pd.date_range("2024-01-01", periods=30))


def write_arff(path):
    header = """% Customers
@relation customers
@attribute spend numeric
@attribute 'visits' real
@attribute plan {plus, basic, None}
@attribute churn {yes, no}
@attribute day DATE "yyyy-MM-dd"
@data
"""
    path.write_text(header + FRAME.to_csv(index=False, header=False, na_rep="?"))


def write_workbook_with_notes(path):
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"About": ["a survey"]}).to_excel(workbook, sheet_name="Notes")
        FRAME.to_excel(workbook, sheet_name="Data", index=False, startrow=2, startcol=1)


def write_german_csv(path):
    header, rows = FRAME.to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="k.A."
    ).split("\n", 1)
    path.write_text(f"Kunden, März\n{header}\n€;je Jahr;;;\n{rows}", encoding="cp1252")


@pytest.mark.parametrize(
    ("name", "write", "read_options", "parse_options"),
    [
        ("t.tsv", lambda path: FRAME.to_csv(path, sep="\t", index=False), {}, {}),
        ("t.txt", lambda path: FRAME.to_csv(path, encoding="utf-16"), {"encoding": "utf-16"}, {}),
        ("t.parquet", lambda path: FRAME.set_axis(FRAME.index * 2).to_parquet(path), {}, {}),
        ("t.xlsx", FRAME.to_excel, {}, {}),
        ("T.XLSX", lambda path: FRAME.to_excel(path, engine="openpyxl"), {}, {"decimal": ","}),
        ("t.xlsx", write_workbook_with_notes, {"sheet": "Data"}, {}),
        ("t.xlsx", write_workbook_with_notes, {}, {}),
        ("t.arff", write_arff, {}, {}),
        (
            "t.csv",
            write_german_csv,
            {"encoding": "cp1252", "skip_lines": (1, 3)},
            {"decimal": ",", "date_format": "%d.%m.%Y", "missing": ("k.A.",)},
        ),
    ],
)
def test_file_formats_encode_to_equal_tables(name, write, read_options, parse_options, tmp_path):
    write(tmp_path / name)
    rows = read_labeled_frame(
        tmp_path / name, "churn", FinetuneConfig(**parse_options), ReadOptions(**read_options)
    )
    table = encode_table(rows.x, rows.y, **parse_options)
    expected = encode_table(FRAME.drop(columns="churn"), FRAME.churn)
    np.testing.assert_allclose(table.x, expected.x, rtol=1e-12)
    np.testing.assert_array_equal(table.y, expected.y)


def test_read_table_rejects_ambiguous_sheet(tmp_path):
    write_workbook_with_notes(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match=r"'Notes', 'Data'.*--sheet"):
        read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "arff"])
def test_read_table_rejects_content_that_mismatches_suffix(suffix, tmp_path):
    path = tmp_path / f"t.{suffix}"
    path.write_text(CLEAN)
    with pytest.raises(InputError, match=f"not valid {suffix}"):
        read_table(path)


def test_read_table_rejects_oversized_file_before_parsing_all_of_it(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="more than 3 rows"):
        read_table(write_csv(tmp_path, "a,b\n" + "1,2\n" * 99 + '"unclosed'), max_rows=3)
    with pytest.raises(InputError, match="more than 2,000 columns"):
        read_table(write_csv(tmp_path, ("a," * 2001 + "\n") * 99 + '"unclosed'))
    monkeypatch.setattr(io, "MAX_FILE_BYTES", 10**5)
    compressible = pd.DataFrame(np.zeros((10_000, 2)), columns=["a", "b"])
    compressible.to_parquet(tmp_path / "t.parquet")
    compressible[:2000].to_excel(tmp_path / "t.xlsx")
    for path in (tmp_path / "t.parquet", tmp_path / "t.xlsx"):
        assert path.stat().st_size < 10**5
        with pytest.raises(InputError, match="more than 100,000 bytes"):
            read_table(path)


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("note_index", [0, 1, 2])
@pytest.mark.parametrize("closing_line", [5, 9, None])
def test_unbalanced_quote_is_reported_with_its_line(delimiter, note_index, closing_line, tmp_path):
    notes = {1: "note", 4: '"so good', closing_line: 'screen 15"'}
    lines = []
    for line in range(1, 12):
        fields = ["age", "y"] if line == 1 else [str(20 + line), ["no", "yes"][line % 2]]
        fields.insert(note_index, notes.get(line, "ok"))
        lines.append(delimiter.join(fields))
    path = write_csv(tmp_path, "\n".join(lines))
    with pytest.raises(InputError, match=r"line 4.*so good.*--skip-lines 4\."):
        read_table(path)
    assert len(read_table(path, ReadOptions(skip_lines=(4,)))) == 9


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("columns", [["note", "y"], ["age", "y", "note"]])
def test_read_table_preserves_quoted_line_breaks(delimiter, columns, tmp_path):
    notes = ["Hello, world\nbye", "one\ntwo, three, four", "a, b\nc, d\n\ne, f", "plain"]
    frame = pd.DataFrame({"age": list("1234"), "y": ["no", "yes"] * 2, "note": notes})[columns]
    frame = frame.rename(columns={"y": "wrapped\nname"})
    path = write_csv(tmp_path, frame.to_csv(sep=delimiter, index=False))
    assert read_table(path).to_dict("list") == frame.to_dict("list")


def test_empty_and_unsampled_rows_are_counted(tmp_path):
    path = write_csv(tmp_path, "a,y\n1,no\n,\n,\n" + "2,yes\n3,no\n" * 10)
    rows = read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())
    rows = rows.sample(10, FinetuneConfig(), "classification")
    assert rows.notes == (
        f"Skipped 2 empty rows in {path}.",
        f"Sampled {len(rows.y)} of the 21 labeled rows (see --max-rows).",
    )
