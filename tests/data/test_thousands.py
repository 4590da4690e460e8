from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jaxft import InputError
from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.io import read_table
from jaxft.data.labeled_frame import read_labeled_frame
from jaxft.data.schema import Schema
from tests.tables import encode_table, infer_schema

AMOUNTS = [640, 1179, 25_300, 87, 3490, 912, 48_016, 7205]
GROUPED = [f"{amount:,}".replace(",", ".") for amount in AMOUNTS]
LABELS = [0, 1] * 4


def write_csv(directory, delimiter, **columns):
    path = directory / "table.csv"
    pd.DataFrame(columns).to_csv(path, sep=delimiter, index=False)
    return path


@pytest.mark.parametrize("delimiter", [";", "\t", ","])
@pytest.mark.parametrize("template", ["{}", "{} €", "{}\u00a0€", "€{}", "EUR {}", "{} kg"])
def test_unambiguous_points_are_parsed_as_thousands_separators(delimiter, template, tmp_path):
    text = list(map(template.format, GROUPED))
    path = write_csv(tmp_path, delimiter, cost=text, price=text[::-1])
    rows = read_labeled_frame(path, "price", FinetuneConfig(), ReadOptions())
    schema = Schema.infer(rows, FinetuneConfig(), "regression")
    assert schema.encode(rows).x[:, 0].tolist() == AMOUNTS
    assert schema.encode(rows).y.tolist() == AMOUNTS[::-1]
    assert "decimal='.'" in schema.format_messages(0)[0]
    one_row = pd.DataFrame({"cost": text[1:2]})
    assert Schema.from_json(schema.to_json()).encode_features(one_row).item() == 1179


@pytest.mark.parametrize(("options", "expected"), [({}, 1179), ({"decimal": "."}, 1.179)])
def test_decimal_option_overrides_the_inference(options, expected):
    assert encode_table(pd.DataFrame({"cost": GROUPED}), LABELS, **options).x[1, 0] == expected


@pytest.mark.parametrize(
    ("delimiter", "columns"),
    [
        (";", {"cost": ["1.179 kg", "2.500 kg"] * 4}),
        (",", {"cost": ["1.179 €", "1.209 €"] * 4}),
        ("\t", {"cost": ["1.179", "920"] * 4}),
        (",", {"cost": GROUPED, "latitude": [52.52, 48.1] * 4}),
        ("\t", {"cost": GROUPED, "visits": ["1,200", "3,400"] * 4}),
    ],
)
def test_ambiguous_points_are_rejected(delimiter, columns, tmp_path):
    path = write_csv(tmp_path, delimiter, **columns, y=LABELS)
    with pytest.raises(InputError, match=r"'cost'.*'1\.179.*\(line [23]\).*decimal=','"):
        read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())


@pytest.mark.parametrize(
    ("delimiter", "values"),
    [
        ("\t", ["7.125", "6.980"] * 4),
        (",", ["1.125", "2", "0", "999"] * 2),
        (";", [*GROUPED[1:], "0.125"]),
        ("\t", [*GROUPED[1:], "1.5"]),
    ],
)
def test_decimal_points_are_parsed_as_fractions(delimiter, values, tmp_path):
    path = write_csv(tmp_path, delimiter, ph=values, y=LABELS)
    rows = read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())
    table = Schema.infer(rows, FinetuneConfig(), "classification").encode(rows)
    np.testing.assert_array_equal(table.x[:, 0], np.array(values, float))


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.decimal128(6, 3))], ids=str)
def test_parsed_numbers_have_no_notation(dtype):
    frame = pd.DataFrame({"cost": [Decimal("1.179"), Decimal("2.5")] * 4}, dtype=dtype)
    assert encode_table(frame, LABELS, decimal=",").x[:2, 0].tolist() == [1.179, 2.5]


def test_prediction_rejects_grouping_that_training_lacked(tmp_path):
    schema = infer_schema(pd.DataFrame({"cost": AMOUNTS}), LABELS)
    with pytest.raises(InputError, match="may group the thousands"):
        schema.encode_features(pd.DataFrame({"cost": GROUPED}))
    frame = read_table(write_csv(tmp_path, ";", cost=["1.179 €"], age=[30]))
    schema.parse_options.adapt_to_file(frame, ["age"])
    with pytest.raises(InputError, match=r"'1.179 €' \(line 2\)"):
        schema.parse_options.adapt_to_file(frame, ["age", "cost"])


@pytest.mark.parametrize("separator", [" ", "'", "\u202f"])
def test_other_thousands_separators_with_unit_are_parsed(separator):
    amounts = np.arange(30) * 731 + 500
    frame = pd.DataFrame({"mass": [f"{amount:,} kg".replace(",", separator) for amount in amounts]})
    np.testing.assert_array_equal(encode_table(frame, amounts % 2).x[:, 0], amounts)
    np.testing.assert_array_equal(encode_table(frame, amounts % 2, decimal=",").x[:, 0], amounts)
