import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxft import InputError
from jaxft.data.schema import Schema
from tests.tables import encode_table, infer_schema, make_churn_frame

FRAME = make_churn_frame()
X = FRAME.drop(columns="churn")
Y = FRAME.churn
SCHEMA = infer_schema(X, Y)


def test_schema_encodes_numbers_categories_and_missing_values():
    frame = pd.DataFrame(
        {"spend": [1.5, np.inf, 2], "visits": ["3", "NA", ""], "plan": [" None", "gold", None]}
    )
    expected = [[1.5, 3, 0], [np.inf, np.nan, np.nan], [2, np.nan, np.nan]]
    np.testing.assert_array_equal(SCHEMA.encode_features(frame), expected)


@pytest.mark.parametrize(
    "dtypes",
    [
        {"visits": "Int64", "plan": "string"},
        {"spend": object, "plan": "category"},
        {"visits": "int64[pyarrow]", "plan": "string[pyarrow]"},
        {"spend": "large_string[pyarrow]", "plan": "large_string[pyarrow]"},
    ],
)
def test_encoding_is_independent_of_dtype(dtypes):
    typed = X.astype(dtypes)
    np.testing.assert_array_equal(
        infer_schema(typed, Y).encode_features(typed), SCHEMA.encode_features(X)
    )


@pytest.mark.parametrize(
    ("values", "categorical"),
    [
        (np.float32([0.1, 0.2, 1]), ["c"]),
        (pd.to_datetime(["2024-01-01", "2024-01-02", "2024-03-01"]), ["c"]),
        (pd.cut([1, 5, 9], 3), []),
        (pd.to_timedelta([1, 2, 30], unit="D"), []),
    ],
    ids=["float32", "dates", "intervals", "durations"],
)
def test_json_round_trip_preserves_order_of_non_json_values(values, categorical):
    frame = pd.DataFrame({"c": values})
    stored = json.dumps(infer_schema(frame, [0, 1, 0], categorical=categorical).to_json())
    assert (np.diff(Schema.from_json(json.loads(stored)).encode_features(frame)[:, 0]) > 0).all()


def test_categories_match_between_typed_and_text_values():
    typed = pd.DataFrame({"code": [10.0, 9.0, np.nan, 9.0], "flag": [True, False, True, True]})
    schema = infer_schema(typed, [0, 1, 0, 1], categorical=["code"])
    text = pd.DataFrame({"code": ["10", "9.0"], "flag": ["TRUE", "false"]})
    np.testing.assert_array_equal(schema.encode_features(text), [[1, 1], [0, 0]])


def test_near_duplicate_categories_are_rejected_in_training_and_matched_in_prediction():
    genes = X.assign(plan=np.resize(["AA", "Aa", "aa"], len(X)))
    with pytest.raises(InputError, match=r"'plan' has the values 'AA', 'Aa', 'aa'.*categorical="):
        infer_schema(genes, Y)
    schema = infer_schema(genes, Y, categorical=["plan"])
    assert set(schema.encode_features(genes)[:, 2]) == {0, 1, 2}
    typed = X[:3].assign(plan=["BASIC", "plus.", "\uff50lus"])
    assert SCHEMA.encode_features(typed)[:, 2].tolist() == [1, 2, 2]


def test_class_takes_its_most_frequent_spelling():
    y = ["\uff4eo", *Y[1:]]
    assert infer_schema(X, y).target.classes.tolist() == ["no", "yes"]


def test_schema_matches_columns_by_name_and_reports_missing_column():
    shuffled = FRAME[["plan", "churn", "visits", "spend"]].rename(columns={"plan": " PLAN"})
    np.testing.assert_array_equal(SCHEMA.encode_features(shuffled), SCHEMA.encode_features(X))
    with pytest.raises(InputError, match="No column is named 'visits'"):
        SCHEMA.encode_features(X.drop(columns="visits"))


def test_underscore_in_a_name_matches_a_space():
    schema = infer_schema(X.add_prefix("last_"), Y)
    np.testing.assert_array_equal(
        schema.encode_features(X.add_prefix("Last ")), SCHEMA.encode_features(X)
    )


def test_schema_infers_each_column_type():
    indices = np.arange(len(X))
    extended = X.assign(
        id=[f"c{index}" for index in indices],
        day=pd.date_range("2024-01-01", periods=len(X)).astype(str),
        doors=np.array(["2", "3", "4", "5more"])[indices % 4],
        country="NZ",
        empty=np.nan,
    )
    schema = infer_schema(extended, Y, ignore=["visits"])
    expected = "number ignored category identifier date category constant constant"
    assert [column.kind for column in schema.columns] == expected.split()
    assert set(np.diff(schema.encode_features(extended)[:, 2])) == {86_400}


@pytest.mark.parametrize(
    "spend",
    [
        X.spend.astype(str).mask(X.index == 7, "unknown"),
        X.spend.astype(str).mask(X.index > 30, "unknown"),
        X.spend.astype(str).mask(X.index == 7, "1,5"),
        (X.spend.astype(str) + "%").mask(X.index == 7, "0.2"),
        X.spend.astype(str) + np.resize([" kg", " g"], len(X)),
    ],
    ids=["stray-word", "mostly-unknown", "two-notations", "percent-and-fraction", "two-units"],
)
def test_schema_rejects_invalid_value_in_numeric_column(spend):
    with pytest.raises(InputError, match=r"'spend' holds numbers.*, but .*\(row \d+\)"):
        infer_schema(X.assign(spend=spend), Y)


@pytest.mark.parametrize("classes", [[0, 2, 10], ["0", "b", "c"], [False, True], [0.5, 2.0]])
def test_json_round_trip_preserves_label_type(classes):
    y = np.resize(classes[::-1], len(X))
    schema = Schema.from_json(json.loads(json.dumps(infer_schema(X, y).to_json())))
    assert repr(schema.target.classes.tolist()) == repr(classes)
    np.testing.assert_array_equal(schema.target.decode(encode_table(X, y).y), y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, X.spend, "'spend'.*regression"),
        (X, ["a"] * len(X), "one class"),
        (X, Y.mask(Y.index >= 0), "None of the 120 rows has a target"),
        (X, Y.index.astype(str), "120 values.*FinetunedRegressor"),
        (X, ["kg", *(X.index[1:] % 2)], r"numbers, except for 'kg' \(row 0\)"),
        (X, Y[:50], "120 rows but 50 labels"),
        (X.spend, Y, "Reshape"),
        (X.set_axis(["a", "a", "b"], axis=1), Y, "2 columns are named 'a'"),
        (X.assign(spend=1, visits=2, plan="a"), Y, "No feature is left"),
    ],
)
def test_schema_rejects_invalid_input(x, y, message):
    with pytest.raises(InputError, match=message):
        encode_table(x, y)


def test_nullable_booleans_encode_as_zero_one_and_nan():
    flags = pd.Series([True, None, False, True], dtype="boolean")
    for variant in (flags, flags.astype(object), flags.astype("bool[pyarrow]")):
        x = encode_table(variant.to_frame("flag"), [0, 1, 0, 1]).x
        np.testing.assert_array_equal(x[:, 0], [1, np.nan, 0, 1])


def test_polars_lists_and_arrays_encode_like_pandas():
    dated = X.assign(day=pd.date_range("2024-01-01", periods=len(X)))
    expected = encode_table(dated, Y)
    for x, y in (
        (pl.from_pandas(dated), pl.Series(Y.tolist())),
        (dated.to_numpy().tolist(), Y.tolist()),
        (dated.to_numpy(), Y.to_numpy()),
    ):
        np.testing.assert_equal(vars(encode_table(x, y)), vars(expected))


@pytest.mark.parametrize(
    "template",
    ["{} kg", "${}", "{}km/h", "{} €", "{}%", "{} sq ft", "{} m2", "R$ {}", "USD {:.2f}"],
)
def test_schema_strips_common_unit(template):
    formatted = X.assign(spend=X.spend.map(template.format))
    schema = infer_schema(formatted, Y)
    np.testing.assert_allclose(schema.encode_features(formatted), SCHEMA.encode_features(X))


@pytest.mark.parametrize(
    ("formatted", "options"),
    [
        (["1.234,5", "-0,25", "12 000", "1,5e3"], {"decimal": ","}),
        (["1,234.5", "-.25", "12'000", "1500"], {"decimal": "."}),
        (["1234.5", "-0.25", 12000, "1500"], {"missing": ["none"]}),
    ],
)
def test_parse_options_apply_after_json_round_trip(formatted, options):
    frame = pd.DataFrame({"amount": [*formatted, *options.get("missing", [""])]})
    schema = Schema.from_json(infer_schema(frame, [0, 1, 0, 1, 0], **options).to_json())
    expected = [1234.5, -0.25, 12000, 1500, np.nan]
    np.testing.assert_array_equal(schema.encode_features(frame)[:, 0], expected)


def test_decimal_comma_option_rejects_decimal_point():
    schema = infer_schema(pd.DataFrame({"a": ["1,5", "2,5"]}), [0, 1], decimal=",")
    with pytest.raises(InputError, match=r"'1.5' \(row 1\).*decimal='\.'"):
        schema.encode_features(pd.DataFrame({"a": ["1.234", "1.5"]}))


def test_date_format_option_encodes_like_typed_dates():
    days = pd.Series(pd.date_range("2024-01-01", periods=len(X)))
    formatted = encode_table(X.assign(day=days.dt.strftime("%d/%m/%Y")), Y, date_format="%d/%m/%Y")
    np.testing.assert_array_equal(formatted.x, encode_table(X.assign(day=days), Y).x)


def test_format_messages_reports_dropped_and_mixed_columns():
    notes = [f"Called about invoice {row // 2 if row < 6 else row}" for row in X.index]
    x = X.assign(
        customerID=X.index + 7, paid=X.index, note=notes, kids=np.resize([0, 1, "3+"], 120)
    )
    assert infer_schema(x, Y).format_messages(missing_target_count=2) == [
        "Left out 2 rows that have no 'churn'.",
        "Left out, as identifiers or free text: 'customerID', 'note'.",
        "Read as categories, as they mix numbers and words (see missing): 'kids'.",
    ]


@pytest.mark.parametrize(
    ("name", "column_type"), [("Case No.", "identifier"), ("Nº", "identifier"), ("piano", "number")]
)
def test_integer_identifier_is_detected_by_name(name, column_type):
    assert infer_schema(X.assign(**{name: X.index}), Y).columns[-1].kind == column_type


def test_error_lists_several_invalid_columns():
    with pytest.raises(InputError, match=r"(?s)'day' holds dates.*'cost' holds numbers"):
        infer_schema(X.assign(day="01.02.2024", cost="1,500"), Y)


@pytest.mark.usefixtures("command_context")
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, X.spend, "--task regression"),
        (
            X.assign(cost="1,500"),
            Y,
            "--decimal , .*--missing.*--skip-lines.*--categorical.*--ignore",
        ),
        (X.assign(day="01.02.2024"), Y, "--date-format %d/%m/%Y"),
    ],
)
def test_error_names_flags_in_command(x, y, message):
    with pytest.raises(InputError, match=message):
        infer_schema(x, y)


def test_error_names_arguments_in_python():
    with pytest.raises(InputError, match=r"(?s)date_format='%d/%m/%Y'.*decimal=','") as error:
        infer_schema(X.assign(day="01.02.2024", cost="1,500"), Y)
    assert "--" not in str(error.value)


def make_column_strategy(values):
    return st.lists(st.none() | values, min_size=12, max_size=12)


COLUMNS = st.one_of(
    make_column_strategy(st.floats(-1e12, 1e12)),
    make_column_strategy(st.integers(-5, 5)),
    make_column_strategy(st.booleans()),
    make_column_strategy(st.dates().filter(lambda day: day.year > 999)),
    make_column_strategy(st.sampled_from(["red", "dark, blue", 'a "b"', "é", "=x", "None"])),
)


@pytest.mark.parametrize("example_count", [10, pytest.param(60, marks=pytest.mark.slow)])
def test_encoding_is_invariant_to_order_dtype_and_json_round_trip(example_count):
    configure = settings(derandomize=True, deadline=None, max_examples=example_count, database=None)
    generate = given(st.lists(COLUMNS, max_size=4), st.permutations(range(12)))
    configure(generate(assert_encoding_is_invariant))()


def assert_encoding_is_invariant(columns, order):
    frame = pd.DataFrame({"first": range(12)} | {f"c{i}": c for i, c in enumerate(columns)})
    y = np.arange(12) % 2
    schema = infer_schema(frame, y)
    expected = schema.encode_features(frame)

    text_frame = frame.astype(object).map(lambda value: "" if pd.isna(value) else str(value))
    reloaded = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    shuffled = infer_schema(frame.iloc[order], y[order])
    for other in (reloaded, shuffled, infer_schema(text_frame, y)):
        for variant in (frame, text_frame, frame.iloc[:, ::-1]):
            np.testing.assert_allclose(other.encode_features(variant), expected, rtol=1e-12)
    np.testing.assert_array_equal(
        schema.encode_features(frame.iloc[order[:1]]), expected[order[:1]]
    )
    for column, values in zip(schema.features, expected.T, strict=True):
        np.testing.assert_array_equal(np.isnan(values), frame[column.name].isna())


@pytest.mark.parametrize(
    ("name", "values", "column_type"),
    [
        ("PASSENGERID", range(120), "identifier"),
        ("ID_client", range(120), "identifier"),
        ("amount paid", range(120), "number"),
        ("store_id", range(30), "number"),
        ("weight", ["5 kg", "10 kg"], "number"),
        ("drive", ["4WD", "2WD"], "category"),
        ("seat", [f"{row}{side}" for row in range(9) for side in "ABC"], "category"),
        ("address", [f"{n} Oak{chr(97 + n % 20)} Road" for n in range(120)], "identifier"),
        ("month", ["2021-08", "2021-09"], "date"),
    ],
)
def test_schema_infers_type_of_ambiguous_column(name, values, column_type):
    assert (
        infer_schema(X.assign(**{name: np.resize(values, 120)}), Y).columns[-1].kind == column_type
    )


@pytest.mark.parametrize("dtype", [int, float, str])
def test_missing_and_date_format_options_apply_to_typed_values(dtype):
    frame = pd.DataFrame({"a": [1, -999, 3, 4], "day": [20240101, 20240102, -999, 20240105]})
    y = pd.Series([0, 1, 1, -999])
    options = {"missing": [-999], "date_format": "%Y%m%d"}
    schema = infer_schema(frame.astype(dtype), y.astype(dtype), **options)
    assert len(schema.target.classes) == 2
    x = schema.encode_features(frame.assign(a=[20240101, -999, 3, 4]))
    np.testing.assert_array_equal(x[:, 0], [20240101, np.nan, 3, 4])
    np.testing.assert_array_equal((x[:, 1] - x[0, 1]) / 86_400, [0, 1, np.nan, 4])


def test_categories_match_after_spreadsheet_export_and_unseen_ones_are_counted():
    frame = pd.DataFrame({"zip": ["01234", "02139"], "flag": [True, False]})
    schema = infer_schema(frame, np.float32([0.1, 0.2]), categorical=["zip"])
    reexported = pd.DataFrame({"zip": [1234, 2139, 7, None], "flag": [1, 0, 0, 0]})
    np.testing.assert_array_equal(
        schema.encode_features(reexported)[:2], schema.encode_features(frame)
    )
    is_unseen = schema.find_unseen_categories(reexported, schema.encode_features(reexported))
    assert np.argwhere(is_unseen).tolist() == [[2, 0]]
