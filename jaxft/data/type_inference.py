"""Inference of a column's type and unit from its values."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from jaxft.config import MAX_FEATURES
from jaxft.data.dates import has_dates
from jaxft.data.parsing import ParseOptions
from jaxft.data.values import CURRENCY, DASHES, parse_numbers, parse_text
from jaxft.errors import InputError, format_option

# Stored in schemas. Only the first three are features.
ColumnType = Literal[
    "number",
    "date",
    "category",
    "constant",
    "identifier",
    "binary",
    "groups",
    "ignored",
    "counter",
    "target copy",
]

# A number in no notation, or not in its column's: "1,5" or "1.2,34", but not "10.0.0.1".
MISFORMATTED_NUMBER = rf"[-+(]?({CURRENCY})? ?-?[\d.,]*\d,\d[\d.,]* ?({CURRENCY})?[-)]?"
# Among integers, these are ticket or part numbers: "PC 17599", "A/5 21171".
CODE = r"[A-Z][^a-z]*\d{3}"
# "SKU 12" is not an amount, unlike "USD 12" and "THB 12.50".
PREFIXED_CODE = rf"(?!{CURRENCY})[A-Z]{{3}} \d+"
# Text with this many rows and this fraction of distinct values is an identifier or free text.
MIN_IDENTIFIER_ROW_COUNT = 20
MIN_IDENTIFIER_DISTINCT_FRACTION = 0.9
# Unique integers are an identifier under a name like "id", "customerID" or "Case No.".
IDENTIFIER_NAME = re.compile(
    r".*id|id[ _.-].*|index|row([ _]?number)?|unnamed: 0|(.*[ _.-])?(n[orº°]\.?|#)", re.IGNORECASE
)
WORD_ENDING_IN_ID = re.compile(
    r".*(paid|acid|fluid|liquid|solid|lipid)|(.*[ _.-])?(aid|bid|mid|grid)", re.IGNORECASE
)
# A mix of numbers and words with at most this many distinct values is categorical: 1, 2, "3+".
MAX_MIXED_CATEGORY_COUNT = 10
# More distinct suffixes than this are not units, but street names for example.
MAX_UNIT_COUNT = 3


def infer_column_type(
    name: str, values: pd.Series, options: ParseOptions
) -> tuple[ColumnType, str]:
    """Return the type of the column `name` and its unit, or "" if it has none.

    A majority of dates or numbers decides the type, so that encoding reports the other values.
    """
    date_count = np.isfinite(options.parse_formatted_dates(values)).sum()
    if date_count and 2 * date_count > parse_text(values).count():
        return "date", ""
    if pd.api.types.is_numeric_dtype(values) or values.dtype.kind == "m":
        return "number", ""
    text = parse_text(values)
    if np.isfinite(parse_numbers(text)).sum() == text.count():
        return "number", ""
    if has_dates(values):
        return "date", ""
    is_first = (text.notna() & ~text.isin(DASHES) & ~text.duplicated()).to_numpy()
    distinct = text[is_first]
    numbers, units = options.parse_quantities(name, values[is_first])
    is_numeric = ~np.isnan(numbers) & (units == "")
    # Among a few values, "2-" is a grade and not a negative number.
    if len(distinct) <= MAX_MIXED_CATEGORY_COUNT:
        is_numeric &= ~distinct.str.fullmatch("[0-9]+-").to_numpy(bool)
    if is_numeric.all():
        return "number", ""
    if unit := _infer_unit(distinct, units):
        return "number", unit
    counts = text[~text.isin(DASHES)].value_counts(sort=False).to_numpy()
    row_count = counts.sum()
    has_codes = distinct[~is_numeric].str.fullmatch(CODE).sum() > 1
    is_varied = is_numeric.sum() > max(row_count / 3, MIN_IDENTIFIER_ROW_COUNT)
    if has_codes and is_varied and distinct[is_numeric].str.fullmatch(r"\d{3,}").all():
        return "identifier", ""

    is_numeric |= distinct.str.fullmatch(MISFORMATTED_NUMBER).to_numpy(bool)
    is_mixed_category = (
        len(distinct) <= MAX_MIXED_CATEGORY_COUNT and (counts[~is_numeric] > 1).all()
    )
    is_mostly_numeric = 2 * counts[is_numeric].sum() > row_count or 2 * is_numeric.sum() > len(
        distinct
    )
    if is_numeric.all() or (is_mostly_numeric and not is_mixed_category):
        return "number", ""
    is_mostly_distinct = len(distinct) > MIN_IDENTIFIER_DISTINCT_FRACTION * row_count
    if row_count >= MIN_IDENTIFIER_ROW_COUNT and is_mostly_distinct:
        return "identifier", ""
    return "category", ""


def is_identifier_column(name: str, values: pd.Series) -> bool:
    """Return whether `values` are unique integers and `name` is typical of an identifier."""
    if not IDENTIFIER_NAME.fullmatch(name) or WORD_ENDING_IN_ID.fullmatch(name):
        return False
    numbers = parse_numbers(values)
    is_integer = bool(np.isfinite(numbers).all() and (numbers % 1 == 0).all())
    return is_integer and len(np.unique(numbers)) == len(values) >= MIN_IDENTIFIER_ROW_COUNT


def count_certain_features(sample: pd.DataFrame, options: ParseOptions) -> int:
    """Count the columns whose first rows, `sample`, show them to be features: a lower bound."""
    cells = pd.Series(list(map(str, sample.to_numpy(object).ravel())))
    text = parse_text(options.mask_missing(cells))
    is_word = (np.isnan(parse_numbers(text)) & text.notna().to_numpy()).reshape(sample.shape)
    distinct_counts = pd.DataFrame(text.to_numpy(object).reshape(sample.shape)).nunique()
    is_number = ~is_word.any(axis=0) & [not IDENTIFIER_NAME.fullmatch(str(name)) for name in sample]
    return ((distinct_counts > 1) & (is_number | (2 * distinct_counts < len(sample)))).sum()


def check_feature_count(feature_count: int, column_count: int) -> None:
    """Raise `InputError` if `feature_count` of a table's `column_count` columns is too many."""
    if feature_count > MAX_FEATURES:
        raise InputError(
            f"The table has more than {MAX_FEATURES} features, which is the limit. List some "
            f"of its {column_count:,} columns in {format_option('ignore')}."
        )


def _infer_unit(distinct: pd.Series, units: np.ndarray) -> str:
    """Return the most frequent unit; "" for codes such as "4WD" and "1st", or "12A" and "12B"."""
    has_unit = (units != "") & ~distinct.str.fullmatch(PREFIXED_CODE).to_numpy(bool)
    unit_counts = pd.Series(units[has_unit]).value_counts()
    if unit_counts.empty:
        return ""
    unit = str(unit_counts.index[0])
    is_delimited = not unit[0].isalpha() or distinct.str.contains(" ").mean() > 0.5
    if len(distinct) <= MAX_MIXED_CATEGORY_COUNT:
        return unit if is_delimited and unit_counts.iloc[0] == len(distinct) else ""
    max_unit_count = MAX_UNIT_COUNT if is_delimited else 1
    return unit if 2 * unit_counts.iloc[:max_unit_count].sum() > len(distinct) else ""
