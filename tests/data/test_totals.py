import numpy as np
import pandas as pd
import pytest

from jaxft import FinetunedRegressor, InputError
from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.labeled_frame import LabeledFrame, read_labeled_frame
from jaxft.data.parsing import ParseOptions
from jaxft.data.totals import find_total_rows


def make_sales_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "region": np.repeat(["North", "South", "West"], 12),
            "units": rng.integers(1, 40, 36),
            "revenue": rng.lognormal(5, 0.5, 36).round(2),
        }
    )


SALES = make_sales_frame()
BLOCKS = [block for _, block in SALES.groupby("region")]


def make_total_row(frame, region, columns=("units", "revenue")):
    return pd.DataFrame([{"region": region} | frame[list(columns)].sum().round(2).to_dict()], [-1])


def make_layouts(region, columns):
    total = make_total_row(SALES, region, columns)
    subtotals = [make_total_row(block, region, columns) for block in BLOCKS]
    below = [frame for pair in zip(BLOCKS, subtotals, strict=True) for frame in pair]
    above = [frame for pair in zip(subtotals, BLOCKS, strict=True) for frame in pair]
    return {
        "first": [total, SALES],
        "middle": [SALES[:7], total, SALES[7:]],
        "last": [SALES, total],
        "subtotals": below,
        "subtotals_and_total": [*below, total],
        "subtotals_above": [total, *above],
    }


def write_csv(frame, directory):
    frame.to_csv(directory / "sales.csv", index=False)
    return directory / "sales.csv"


@pytest.mark.parametrize("layout", list(make_layouts("", ["revenue"])))
@pytest.mark.parametrize("columns", [["units", "revenue"], ["revenue"]], ids=["full", "sparse"])
@pytest.mark.parametrize("region", ["Total", None, "Yhteensä"])
def test_error_lists_the_lines_of_all_total_rows(layout, columns, region, tmp_path):
    table = pd.concat(make_layouts(region, columns)[layout])[SALES.columns]
    path = write_csv(table, tmp_path)
    lines = tuple((np.flatnonzero(table.index == -1) + 2).tolist())
    with pytest.raises(InputError, match=rf"Pass --skip-lines {' '.join(map(str, lines))}\."):
        read_labeled_frame(path, "revenue", FinetuneConfig(), ReadOptions())
    rows = read_labeled_frame(path, "revenue", FinetuneConfig(), ReadOptions(skip_lines=lines))
    assert rows.y.astype(float).tolist() == SALES.revenue.tolist()


def test_advice_for_a_test_file_keeps_the_lines_already_skipped(tmp_path):
    path = write_csv(pd.concat([make_total_row(SALES, "Total"), SALES]), tmp_path)
    path.write_text("Sales report\n" + path.read_text())
    training = LabeledFrame.from_xy(SALES[["units"]], SALES.revenue, FinetuneConfig()).conventions
    with pytest.raises(InputError, match=r"Pass --test-skip-lines 1 3\."):
        read_labeled_frame(
            path, "revenue", FinetuneConfig(), ReadOptions(skip_lines=(1,)), training=training
        )


@pytest.mark.parametrize("label", ["Total", "18"])
def test_total_row_of_a_classification_table_is_rejected(label, tmp_path):
    table = SALES.assign(won=["0", "1"] * 18)
    path = write_csv(pd.concat([make_total_row(SALES, None).assign(won=label), table]), tmp_path)
    with pytest.raises(InputError, match=r"Pass --skip-lines 2\."):
        read_labeled_frame(path, "won", FinetuneConfig(), ReadOptions())


def test_total_row_without_a_target_is_counted(tmp_path):
    table = pd.concat([SALES.assign(won=["no", "yes"] * 18), make_total_row(SALES, "Total")])
    rows = read_labeled_frame(write_csv(table, tmp_path), "won", FinetuneConfig(), ReadOptions())
    assert (len(rows.y), rows.missing_target_count) == (36, 1)


def test_total_is_found_beside_a_unit():
    table = pd.concat([make_total_row(SALES, None), SALES])
    text = table.revenue.map(lambda value: f"{value:.2f} €".replace(".", ","))
    is_total = find_total_rows(table[["region"]].assign(revenue=text), ParseOptions(decimal=","))
    assert np.flatnonzero(is_total).tolist() == [0]


def test_fit_rejects_a_total_row_after_sampling():
    table = SALES[["units", "revenue"]].copy()
    table.loc["Total"] = table.sum()
    table = table.iloc[::-1].drop([3, 4, 20])
    with pytest.raises(InputError, match="Drop the rows with the index 'Total'"):
        FinetunedRegressor(model="mini").fit(table[["units"]], table.revenue)


def test_categorical_option_keeps_a_recurring_total_category():
    table = pd.concat(make_layouts("Total", ["units", "revenue"])["subtotals"])
    x = table[["region", "units"]]
    with pytest.raises(InputError, match="list its column in categorical"):
        LabeledFrame.from_xy(x, table.revenue, FinetuneConfig())
    rows = LabeledFrame.from_xy(x, table.revenue, FinetuneConfig(categorical=("region",)))
    assert len(rows.y) == 39


DISTRIBUTIONS = {
    "mixed_sign": lambda rng, size: rng.normal(size=size).round(2),
    "small_integers": lambda rng, size: rng.integers(-3, 4, size),
    "zero_inflated": lambda rng, size: (rng.random(size) < 0.1) * rng.integers(1, 6, size) * 100,
    "heavy_tailed": lambda rng, size: (10 * rng.pareto(0.7, size)).round(),
    "doses": lambda _, size: np.resize([10, 20, 30], size[::-1]).T,
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("brands", [["Shell", "BP"], ["Shell", "BP", "Total"], ["BP", "BP", None]])
def test_ordinary_rows_are_not_totals(distribution, brands):
    rng = np.random.default_rng(0)
    for row_count in [12, 30, 90] * 5:
        table = pd.DataFrame(DISTRIBUTIONS[distribution](rng, (row_count, 3)))
        table.insert(0, "brand", rng.choice(np.array(brands, object), row_count))
        assert not find_total_rows(table, ParseOptions()).any()


def test_chance_sum_in_a_complete_last_row_is_not_a_total():
    claims = pd.DataFrame({"age": range(30, 50), "claim": [0, 100, 0, 0, 100] * 4})
    claims.loc[19, "claim"] = claims.claim[:19].sum()
    assert not find_total_rows(claims, ParseOptions()).any()


@pytest.mark.parametrize("sentinel", [999_999, 1e12, 1e30])
@pytest.mark.parametrize("indices", [[5, 30], [0, 9, 18, 35]])
def test_repeated_extreme_value_is_not_a_total(sentinel, indices):
    table = SALES.assign(ratio=(SALES.revenue / 1000).mask(SALES.index.isin(indices), sentinel))
    assert not find_total_rows(table, ParseOptions()).any()


def test_ignored_binary_column_is_not_decoded():
    x = SALES[["units"]].assign(image=b"\xff\xfe")
    assert len(LabeledFrame.from_xy(x, SALES.revenue, FinetuneConfig(ignore=("image",))).y) == 36
