"""Files as spreadsheets, R and Weka save them, in training and in prediction."""

import datetime
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxft import InputError
from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data import io
from jaxft.data.io import read_table
from jaxft.data.labeled_frame import LabeledFrame, read_labeled_frame
from jaxft.data.leakage.rows import detect_row_structure
from jaxft.data.schema import Schema
from tests.tables import encode_table, infer_schema

pytestmark = pytest.mark.usefixtures("command_context")

ROW_COUNT = 40
BASE = pd.DataFrame({"age": np.arange(ROW_COUNT) * 7 % 31 + 20, "y": ["no", "yes"] * 20})
DAYS = pd.Series(pd.date_range("2023-02-04", periods=ROW_COUNT, freq="11D"))
AMOUNTS = (np.random.default_rng(0).lognormal(8, 2, ROW_COUNT) * np.resize([1, 1, -1], 40)).round(2)


def write_csv(directory, values, delimiter=","):
    path = directory / "table.csv"
    BASE.assign(v=values).to_csv(path, sep=delimiter, index=False)
    return path


def fit_schema(path, **options):
    """Return the schema of a training file after a JSON round trip, and the encoded features."""
    config = FinetuneConfig(**options)
    rows = read_labeled_frame(path, "y", config, ReadOptions())
    schema = Schema.infer(rows, config, "classification")
    return Schema.from_json(json.loads(json.dumps(schema.to_json()))), schema.encode(rows).x


def encode_value(schema, value):
    return schema.encode_features(pd.DataFrame({"age": [30], "v": [value]}))[0, -1]


def to_seconds(timestamps):
    return (timestamps - pd.Timestamp(0)).dt.total_seconds().to_numpy()


def swap_separators(text):
    return text.translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "date_format",
    ["%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%m/%d/%y %I:%M %p"],
)
def test_only_fitting_date_format_is_used_and_stored(date_format, tmp_path):
    text = DAYS.dt.strftime(date_format)
    schema, x = fit_schema(write_csv(tmp_path, text))
    np.testing.assert_array_equal(x[:, -1], to_seconds(DAYS))
    # Alone, the first date could also be the 2nd of April.
    assert encode_value(schema, text[0]) == encode_value(schema, DAYS[0]) == x[0, -1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'%d/%m/%Y', '%m/%d/%Y' fit equally.*--date-format"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], r"'02/15/2024' \(line 4\)"),
        (["24/02/13", "23/11/28"], "'%d/%m/%y', '%y/%m/%d' fit equally"),
        (["28.11.85", "27.11.55"], r"'27.11.55' \(line 3\)"),
    ],
)
def test_ambiguous_dates_are_rejected_with_the_cause(values, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fit_schema(write_csv(tmp_path, np.resize(values, ROW_COUNT)))


def test_each_date_column_has_its_own_format():
    x = pd.DataFrame({"us": DAYS.dt.strftime("%m/%d/%Y"), "uk": DAYS.dt.strftime("%d/%m/%Y")})
    encoded = infer_schema(x, BASE.y).encode_features(x[:1])
    assert encoded.tolist() == [[to_seconds(DAYS)[0]] * 2]


def test_prediction_takes_another_date_format_only_if_it_fits_the_column(tmp_path):
    schema, _ = fit_schema(write_csv(tmp_path, DAYS.dt.strftime("%m/%d/%Y")))
    dotted = schema.encode_features(BASE.assign(v=DAYS.dt.strftime("%d.%m.%Y")))
    np.testing.assert_array_equal(dotted[:, -1], to_seconds(DAYS))
    for values in (DAYS.dt.strftime("%d/%m/%Y"), "04.02.2023", "10:30"):
        with pytest.raises(InputError, match="'v' holds dates"):
            schema.encode_features(BASE.assign(v=values))


def test_subset_of_the_rows_keeps_the_date_format():
    config = FinetuneConfig(time_column="v")
    x = BASE[["age"]].assign(v=DAYS.dt.strftime("%d/%m/%Y"))
    rows = LabeledFrame.from_xy(x, BASE.y, config)
    subset = rows.take(np.flatnonzero(DAYS.dt.day <= 12))
    table = Schema.infer(subset, config, "classification").encode(subset)
    np.testing.assert_array_equal(table.x[:, -1], subset.times)
    test = LabeledFrame.from_xy(subset.x, subset.y, config, training=rows.conventions)
    np.testing.assert_array_equal(test.times, to_seconds(DAYS[DAYS.dt.day <= 12]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_times_of_day_are_read_in_any_format(suffix, tmp_path):
    minutes = np.arange(ROW_COUNT) * 35
    times = [datetime.time(*divmod(minute, 60)) for minute in minutes]
    path = write_csv(tmp_path, [f"{time:%H:%M}" for time in times]).with_suffix(f".{suffix}")
    if suffix == "parquet":
        BASE.assign(v=times).to_parquet(path)
    schema, x = fit_schema(path)
    np.testing.assert_array_equal(x[:, -1] - x[0, -1], 60 * minutes)
    assert encode_value(schema, "2:00 PM") == encode_value(schema, times[24]) == x[24, -1]


@pytest.mark.parametrize("epoch", ["1899-12-30", "1904-01-01"])
def test_prediction_reads_serial_numbers_in_the_date_system_of_a_workbook(epoch, tmp_path):
    timestamps = DAYS + pd.to_timedelta(np.arange(ROW_COUNT) * 35, "min")
    schema, expected = fit_schema(write_csv(tmp_path, timestamps))
    serial_numbers = (timestamps - pd.Timestamp(epoch)) / pd.Timedelta(days=1)
    path = tmp_path / "table.xlsx"

    def encode_workbook(values):
        with pd.ExcelWriter(path, engine="openpyxl") as writer:
            writer.book.epoch = datetime.datetime.fromisoformat(epoch)
            BASE.assign(v=values).to_excel(writer, index=False)
        return schema.encode_features(read_table(path))

    np.testing.assert_array_equal(encode_workbook(serial_numbers), expected)
    for number in (2024, 20240201):
        with pytest.raises(InputError, match=f"holds dates, but '{number}'"):
            encode_workbook(number)
    with pytest.raises(InputError, match="Only a workbook says from which day"):
        schema.encode_features(read_table(write_csv(tmp_path, serial_numbers)))


@pytest.mark.parametrize(
    ("text", "hours"), [("12:30 AM", 0.5), ("12:30 pm", 12.5), ("1:30:00AM", 1.5), ("23:30", 23.5)]
)
def test_twelve_hour_clock_is_converted(text, hours, tmp_path):
    schema, x = fit_schema(write_csv(tmp_path, np.resize(["00:00", "06:00"], ROW_COUNT)))
    assert encode_value(schema, text) - x[0, -1] == 3600 * hours


def test_time_of_day_is_not_a_time_column():
    times = pd.Series(pd.date_range("2024-01-01", periods=200, freq="7min"))
    y = np.random.default_rng(0).normal(size=200).cumsum()
    config = FinetuneConfig()
    for values, expected in ((times, "v"), (times.dt.strftime("%H:%M"), None)):
        rows = LabeledFrame.from_xy(values.to_frame("v"), y, config)
        assert detect_row_structure(rows, config, "regression")[1].time_column == expected


@pytest.mark.parametrize(
    ("delimiter", "format_amount"),
    [
        (",", "${:,.2f}".format),
        (",", "{:,.2f}".format),
        (",", lambda amount: f"({-amount:,.2f})" if amount < 0 else f"{amount:,.2f}"),
        (";", lambda amount: swap_separators(f"{amount:.2f}")),
        (";", lambda amount: swap_separators(f"{abs(amount):,.2f}") + "-" * int(amount < 0)),
        ("\t", lambda amount: swap_separators(f"{amount:,.2f} €").replace(".", "\u202f")),
    ],
)
def test_only_fitting_notation_is_used(delimiter, format_amount, tmp_path):
    text = list(map(format_amount, AMOUNTS))
    schema, x = fit_schema(write_csv(tmp_path, text, delimiter))
    assert x[:, -1].tolist() == AMOUNTS.tolist()
    assert encode_value(schema, text[2]) == encode_value(schema, AMOUNTS[2]) == AMOUNTS[2]


@pytest.mark.parametrize(
    ("training_value", "value", "expected"),
    [
        ("1,234.5", "1,200", 1200),
        ("1.234,5", "1.200", 1200),
        ("234,5", "1,200", 1.2),
        ("234,5", "1.25", 1.25),
        ("234.5", "1,25", 1.25),
        ("234.5", "12,34,567.5", 1234567.5),
        ("234.5", "1,200", None),
        ("234,5", "1.200", None),
    ],
)
def test_prediction_resolves_a_number_by_the_training_notation(training_value, value, expected):
    schema = infer_schema(pd.DataFrame({"age": [1, 2], "v": [training_value, "7"]}), [0, 1])
    if expected is None:
        with pytest.raises(InputError, match="--decimal"):
            encode_value(schema, value)
    else:
        assert encode_value(schema, value) == expected


@pytest.mark.parametrize(
    ("training_unit", "values", "expected"),
    [
        ("", ["$1,328.50", "-$4", "($2.50)", "7"], [1328.5, -4, -2.5, 7]),
        ("", ["1.328,50 €", "4 €"], [1328.5, 4]),
        ("", ["EUR 0.125", "EUR 1.179"], [0.125, 1.179]),
        (" €", ["1.179 €"], [1.179]),
        ("", ["1.179 €", "848 €"], "may group the thousands"),
        ("", ["$4", "5 €"], r"Its unit, '\$', differs"),
        (" €", ["$4"], r"Its unit, '\$', differs"),
        ("", ["4k"], "Its unit, 'k', differs"),
        ("", ["4%"], "Its unit, '%', differs"),
    ],
)
def test_prediction_accepts_one_currency_where_training_had_no_unit(
    training_unit, values, expected
):
    x = pd.DataFrame({"v": [f"{amount}{training_unit}" for amount in AMOUNTS]})
    schema = infer_schema(x, BASE.y)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            schema.encode_features(pd.DataFrame({"v": values}))
    else:
        assert schema.encode_features(pd.DataFrame({"v": values}))[:, 0].tolist() == expected


@pytest.mark.parametrize("template", ["{},200 kg", "${},200", "{},200%"])
def test_ambiguous_comma_beside_a_unit_is_rejected(template):
    x = pd.DataFrame({"v": map(template.format, range(1, ROW_COUNT + 1))})
    with pytest.raises(InputError, match=r"1,200.*--decimal"):
        infer_schema(x, BASE.y)


@pytest.mark.parametrize(("other", "expected"), [("0.5", 1200), ("0,5", 1.2), ("5", None)])
def test_other_columns_resolve_an_ambiguous_comma(other, expected):
    x = pd.DataFrame({"other": [other, "7"], "v": ["1,200", "3,400"]})
    if expected is None:
        with pytest.raises(InputError, match=r"'1,200'.*--decimal"):
            encode_table(x, [0, 1])
    else:
        assert encode_table(x, [0, 1]).x[0, 1] == expected


def test_dash_is_missing_among_numbers_and_a_category_among_words():
    numbers = pd.Series(AMOUNTS).astype(str).mask(BASE.index % 4 == 0, "-")
    x = pd.DataFrame({"v": numbers, "sign": ["+", "-"] * 20})
    expected = np.c_[np.where(BASE.index % 4, AMOUNTS, np.nan), BASE.index % 2]
    np.testing.assert_array_equal(encode_table(x, BASE.y).x, expected)
    assert encode_table(x[["sign"]], numbers, "regression").y.tolist() == [
        *expected[BASE.index % 4 > 0, 0]
    ]


@pytest.mark.parametrize(
    ("values", "column_type"),
    [
        (["A/5 21171", "PC 17599", *map(str, range(144046, 144084))], "identifier"),
        ([f"+1 555 96{index:05}" for index in range(40)], "identifier"),
        ([f"555.123.{index:04}" for index in range(40)], "identifier"),
        (["1/4", "1/2", "3/4"], "category"),
        (["1", "2", "2-", "3"], "category"),
        (["Market10", "Market20"], "category"),
        ([f"SKU {index}" for index in range(40)], "identifier"),
        (["10-19", "20\u201329", "30+"], "category"),
    ],
)
def test_text_with_digits_is_not_a_number(values, column_type, tmp_path):
    schema, _ = fit_schema(write_csv(tmp_path, np.resize(values, ROW_COUNT)))
    assert schema.columns[-1].kind == column_type
    assert len(schema.columns[-1].levels) == (len(values) if column_type == "category" else 0)


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_quoted_word_in_unquoted_field_is_text(delimiter, tmp_path):
    path = tmp_path / "table.txt"
    path.write_text('a,y\n"Best" ever,1\n"""Good"" enough",2\n'.replace(",", delimiter))
    assert read_table(path).a.tolist() == ['"Best" ever', '"Good" enough']


@pytest.mark.parametrize(
    "title", ["sep=,\n", "Survey,,\n,,\n", "# Exported: 2024-02-01\n# By: me\n", "Details,,\n"]
)
def test_header_is_found_below_a_title(title, tmp_path):
    path = write_csv(tmp_path, AMOUNTS)
    path.write_text(title + path.read_text())
    rows = read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())
    assert rows.x.v.astype(float).tolist() == AMOUNTS.tolist()
    assert f"above line {rows.x.index[0] - 1}" in rows.notes[0]


def test_header_of_a_sheet_is_found_below_a_title(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"About": ["a survey"]}).to_excel(workbook, sheet_name="Notes", index=False)
        BASE.to_excel(workbook, sheet_name="Data", index=False, startrow=2)
        workbook.sheets["Data"]["A1"] = "Survey"
    assert read_table(tmp_path / "t.xlsx", column="y").to_dict("list") == BASE.to_dict("list")


def test_value_that_equals_the_target_name_is_not_a_header(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("age,label\n1,n\n2,y\n3,n\n")
    with pytest.raises(InputError, match="No column is named 'y'"):
        read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig", "utf-8"])
def test_encoding_is_detected_from_the_last_line(encoding, tmp_path):
    path = tmp_path / "table.txt"
    path.write_text("a\ty\n" + f"{'x' * 300}\t1\n" * 1000 + "Crème à 5 €\t2\n", encoding)
    frame = read_table(path)
    assert frame.a.iloc[-1] == "Crème à 5 €"
    assert any("--encoding" in note for note in frame.attrs["notes"]) == (encoding == "cp1252")


def test_percent_cells_match_their_csv_export(tmp_path):
    percentages = np.arange(ROW_COUNT) * 2
    csv_path = write_csv(tmp_path, [f"{value}%" for value in percentages])
    workbook_path = tmp_path / "table.xlsx"
    BASE.assign(v=percentages / 100).to_excel(workbook_path, index=False)
    with pytest.raises(InputError, match="holds numbers in %"):
        fit_schema(csv_path)[0].encode_features(read_table(workbook_path))
    workbook = openpyxl.load_workbook(workbook_path)
    for cell in workbook.active["C"]:
        cell.number_format = "0%"
    workbook.save(workbook_path)

    for training_path, path in ((csv_path, workbook_path), (workbook_path, csv_path)):
        schema, expected = fit_schema(training_path)
        np.testing.assert_allclose(schema.encode_features(read_table(path)), expected)
        test = read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())
        np.testing.assert_allclose(schema.encode(test).x, expected)


@pytest.mark.parametrize(
    "rows",
    [
        "5,0.5,'a b%',ok\n3,?,c,bad\n",
        "5 0.5\t'a b%' ok % checked\n3, ? c  bad\n",
        "{0 5, 1 0.5, 2 'a b%'}\n{0 3,1 ?,2 c,3 bad}\n",
    ],
    ids=["commas", "whitespace", "sparse"],
)
def test_arff_is_read_as_weka_reads_it(rows, tmp_path):
    path = tmp_path / "table.arff"
    path.write_text(
        "% It's a comment\n@relation 'spare parts'\n@attribute 'bolt count' INTEGER [0,9]\n"
        "@attribute size integer\n@attribute note string\n"
        f"@attribute y {{ ok bad }} % after inspection\n@data\n{rows}"
    )
    expected = {
        "bolt count": [5, 3],
        "size": [0.5, np.nan],
        "note": ["a b%", "c"],
        "y": ["ok", "bad"],
    }
    np.testing.assert_equal(read_table(path).to_dict("list"), expected)


def test_binary_column_is_left_out_unless_it_is_text(tmp_path):
    frame = BASE.assign(
        image=[bytes([255, index]) for index in range(40)],
        v=[b"a", b"b"] * 20,
        tags=[[0, index] for index in range(40)],
    )
    frame.to_parquet(tmp_path / "t.parquet")
    schema, _ = fit_schema(tmp_path / "t.parquet", missing=("none",))
    assert [column.kind for column in schema.columns] == [
        "number",
        "binary",
        "category",
        "identifier",
    ]
    assert "Left out, as binary data: 'image'." in schema.format_messages(0)


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_row_names_of_r_are_dropped(delimiter, tmp_path):
    path = tmp_path / "table.txt"
    lines = [['"a"', '"y"'], ['"1"', "0.5", '"New York"'], ['"2"', "NA", '"Paris"']]
    path.write_text("\n".join(map(delimiter.join, lines)))
    expected = {"a": ["0.5", "NA"], "y": ["New York", "Paris"]}
    assert read_table(path, column="y").to_dict("list") == expected


def test_unquoted_decimal_comma_is_not_taken_for_row_names(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("id,a,y\n1,3,5,no\n2,4,5,yes\n")
    with pytest.raises(InputError, match="line 2 has 4 fields"):
        read_table(path, column="y")


def test_too_many_features_are_rejected_from_the_first_rows(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(99, 501))).assign(
        y=[0, 1, 2] * 33
    )
    path = tmp_path / "table.csv"
    path.write_text(frame.to_csv(index=False) + '"unclosed')
    assert len(frame) > io.SAMPLE_ROW_COUNT
    with pytest.raises(InputError, match="more than 500 features"):
        read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())
    with pytest.raises(InputError, match="unclosed"):
        read_labeled_frame(path, "y", FinetuneConfig(ignore=("0",)), ReadOptions())
