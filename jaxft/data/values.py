"""Conversion of a column's values, typed or text, to text, numbers and category keys."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxft.data.table import Values
from jaxft.errors import IS_COMMAND

# "None" is absent on purpose: it is a common category.
NA_VALUES = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N")
# These can also name a category: North America, not applicable, a null allele.
AMBIGUOUS_NA_VALUES = ("NA", "N/A", "n/a", "NULL", "null")
# These are missing values among numbers and dates, and categories elsewhere.
DASHES = ("-", "--", "\u2013", "\u2014")
CURRENCY = (
    "[A-Z]{0,2}[$¢-¥\u20a0-\u20bf]|EUR|USD|GBP|CHF|JPY|CNY|INR|BRL|CAD|AUD|DKK|NOK|SEK|PLN|CZK"
)
FLOAT = r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:inf|infinity))"
INTEGRAL_FLOAT = re.compile(r"^(-?\d+)\.0+$")


def parse_text(values: pd.Series, literals: Collection[str] = ()) -> pd.Series:
    """Return `values` as stripped strings, with NA for the `NA_VALUES` not in `literals`."""
    text = values.astype("string").str.strip()
    is_missing = text.isin([na_value for na_value in NA_VALUES if na_value not in literals])
    return text.mask(is_missing) if is_missing.any() else text


def extract_groups(text: pd.Series, pattern: str) -> pd.DataFrame:
    """Like `str.extract`, but by Arrow, which is ten times as fast. The groups need names."""
    # Arrow would compile the pattern again for each chunk.
    array = pa.chunked_array(text).combine_chunks().cast(pa.large_string())
    return pd.Series(pd.arrays.ArrowExtensionArray(array), text.index).str.extract(pattern)


def is_text(values: pd.Series) -> bool:
    """Return whether `values` has a type that can hold text, and is not binary."""
    return values.dtype.kind in "OU" and not has_bytes(values)


def has_bytes(values: pd.Series) -> bool:
    """Return whether `values` is binary, and so cannot be parsed as text."""
    return pd.api.types.infer_dtype(values) == "bytes" and any(
        value != value.decode(errors="ignore").encode() for value in values.dropna()
    )


def parse_numbers(values: pd.Series) -> Values:
    """Return `values` as floats: NaN if missing or not numeric, and seconds for a duration."""
    if values.dtype.kind == "m":
        values = values.dt.total_seconds()
    elif not pd.api.types.is_numeric_dtype(values):
        text = parse_text(values)
        try:
            values = text.astype("float64[pyarrow]")
        except ValueError:  # Arrow's cast is fast, but cannot skip a word.
            text = text.str.replace("\u2212", "-")
            values = text.where(text.str.fullmatch(FLOAT, na=False)).astype("float64[pyarrow]")
    return values.to_numpy(np.float64, na_value=np.nan)


def normalize_values(values: pd.Series, literals: Collection[str] = ()) -> pd.Series:
    """Return canonical strings: 1, 1.0 and "1" become equal, as do True and "TRUE".

    Missing values become NA, except for the strings in `literals`.
    """
    codes, distinct = pd.factorize(parse_text(values, literals))
    # The last entry serves the code -1 of a missing value.
    normalized = pd.array([*map(_normalize_text, distinct), None], dtype="string")
    return pd.Series(normalized[codes], values.index)


def _normalize_text(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return text.lower() if text.lower() in ("true", "false") else INTEGRAL_FLOAT.sub(r"\1", text)


def normalize_categories(normalized_values: pd.Series) -> pd.Series:
    """Also remove case, leading zeros and final periods: 007 equals 7, and A equals a."""
    folded = normalized_values.str.casefold().str.rstrip(".")
    unpadded = folded.str.replace(r"^0+(\d+)$", r"\1", regex=True)
    return unpadded.replace({"true": "1", "false": "0"})


def find_near_duplicates(values: pd.Series) -> list[str]:
    """Return the distinct values that `normalize_categories` would merge with another."""
    distinct = normalize_values(values).dropna().drop_duplicates()
    is_duplicate = normalize_categories(distinct).duplicated(keep=False).to_numpy()
    return sorted(distinct[is_duplicate], key=str.casefold)


def format_cell_location(values: pd.Series, position: int | np.integer) -> str:
    """Format the value at `position` with its index label, as in `'abc' (line 7)`."""
    index = int(position)
    return f"{str(values.iloc[index])!r} ({values.index.name or 'row'} {values.index[index]})"


def format_row_removal() -> str:
    """Return the advice to remove a row, for which only the commands have an option."""
    return "skip the line with --skip-lines" if IS_COMMAND.get() else "drop the row"
