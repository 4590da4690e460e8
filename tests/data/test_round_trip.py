"""Random tables, written in random dialects, are read back with the same values."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.io import read_table
from jaxft.data.labeled_frame import read_labeled_frame
from jaxft.data.schema import Schema

WORDS = ["Zürich", "New York", "Smith, John", '5" disk', '"Best" ever', "a;b", "x|y", "it's", "€"]
DATE_FORMATS = ["%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%b-%Y", "%b %d, %Y", "%Y/%m/%d"]
# Pairs of thousands and decimal separators.
SEPARATORS = [("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), ("\u00a0", ",")]
SEEDS = [
    *range(12),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 100)),
]


def choose(rng, options):
    return options[rng.integers(len(options))]


def write_in_random_dialect(rng, path, columns):
    delimiter = choose(rng, ",;\t|")
    line_end = choose(rng, ["\n", "\r\n", "\r"])
    text = io.StringIO()
    if len(columns) > 1:
        text.write(choose(rng, ["", "", f"sep={delimiter}{line_end}", f"Report{line_end * 2}"]))
    quoting = choose(rng, [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    # A file of one column has no delimiter to detect, so it is a CSV file.
    delimiter = delimiter if len(columns) > 1 else ","
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    writer.writerows([list(columns), *zip(*columns.values(), strict=True)])
    encoding = choose(rng, ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    path.write_bytes(text.getvalue().encode(encoding))


def make_numbers(rng, row_count, separators):
    numbers = (rng.normal(size=row_count) * 10.0 ** rng.integers(0, 7)).round(2)
    template = choose(rng, ["{}", "${}", "{} €", "{} kg"])
    translation = str.maketrans(dict(zip(",.", separators, strict=True)))
    return [template.format(f"{n:,.2f}".translate(translation)) for n in numbers], numbers


def make_dates(rng, row_count, _separators):
    seconds = 86_400 * rng.integers(0, 22_000, row_count)
    # The 28th of January, which no other format fits.
    seconds[-1] = 86_400 * 27
    date_format = choose(rng, DATE_FORMATS)
    if time_format := choose(rng, ["", " %H:%M", " %I:%M:%S %p"]):
        seconds += 60 * rng.integers(0, 1440, row_count)
    return list(pd.to_datetime(seconds, unit="s").strftime(date_format + time_format)), seconds


def make_categories(rng, row_count, _separators):
    words = sorted(rng.choice(WORDS, 3, replace=False))
    codes = rng.permutation(row_count) % 3
    return [words[code] for code in codes], codes


@pytest.mark.parametrize("seed", SEEDS)
def test_text_survives_a_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        row_count = choose(rng, [1, 3, 50])
        names = ["y", "a b", "size, kg", "d;e", "é"][: rng.integers(1, 6)]
        values = [*WORDS, "1,5", "-0.25", "007", "NA", "C:\\", "a\tb", "two\nlines"]
        columns = {name: rng.choice(values, row_count).tolist() for name in rng.permutation(names)}
        write_in_random_dialect(rng, tmp_path / "t.txt", columns)
        assert read_table(tmp_path / "t.txt", column="y").to_dict("list") == columns


@pytest.mark.parametrize("seed", SEEDS)
def test_numbers_dates_and_categories_survive_a_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(12, 60)
    separators = choose(rng, SEPARATORS)
    columns = {"y": np.resize(["no", "yes"], row_count)}
    expected = []
    for index, make_column in enumerate(
        rng.permutation([make_numbers, make_dates, make_categories])
    ):
        text, values = make_column(rng, row_count, separators)
        is_missing = np.arange(row_count) == rng.integers(row_count - 1)
        columns[f"x{index}"] = np.where(is_missing, choose(rng, ["", "NA", "?"]), text)
        expected.append(np.where(is_missing, np.nan, values))
    write_in_random_dialect(rng, tmp_path / "t.txt", columns)

    rows = read_labeled_frame(tmp_path / "t.txt", "y", FinetuneConfig(), ReadOptions())
    schema = Schema.infer(rows, FinetuneConfig(), "classification")
    np.testing.assert_array_equal(schema.encode(rows).x.T, expected)
    write_in_random_dialect(rng, tmp_path / "t.txt", {name: v[:1] for name, v in columns.items()})
    x = schema.encode_features(read_table(tmp_path / "t.txt", column="y"))
    np.testing.assert_array_equal(x.T, np.array(expected)[:, :1])
