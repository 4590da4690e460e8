"""The notations of numbers in text, and inference of the one that each column uses."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from jaxft.data.table import Values
from jaxft.data.values import (
    CURRENCY,
    DASHES,
    extract_groups,
    format_cell_location,
    is_text,
    parse_numbers,
    parse_text,
)
from jaxft.errors import InputError, format_option

# Typographic minus signs, spaces and apostrophes, and full-width digits.
TO_ASCII = str.maketrans("\u2212\u00a0\u2009\u202f\u2019", "-   '") | {
    ord(character) + 0xFEE0: character for character in "0123456789.,-"
}
LETTERS = "A-Za-z°-\u1fff\u2100-\u214f\u3040-\ud7a3"
# "-$4", "USD 1.50", "(12%)", "3.5km/h" and "850 sq ft", but not "C001".
QUANTITY = (
    rf"^(?P<sign>[-+(]?)(?P<prefix>{CURRENCY}|[A-Z]{{3}} |) ?(?P<inner_sign>[-(]?)"
    r"(?P<digits>[\d.,]*\d(?:[ ']\d{3})*(?:[.,]\d+)?)(?P<exponent>[eE][-+]?\d+|)"
    rf"(?P<suffix> ?(?:{CURRENCY}|%|[{LETTERS}][{LETTERS}\d_ /.]{{0,12}})|)(?P<last_sign>[-)]?)$"
)
SIGNS = {"": 1.0, "+": 1.0, "-": -1.0, "()": -1.0}
PLAIN = "1234.5"
# Schemas store the keys, in which the decimal separator is the last character but one.
NOTATIONS = {
    PLAIN: r"(\d*|[1-9]\d?\d?([ ']\d{3})+)(\.\d+)?",
    "1,234.5": r"(\d*|[1-9]\d?\d?([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?",
    "1234,5": r"(\d*|[1-9]\d?\d?([ ']\d{3})+)(,\d+)?",
    "1.234,5": r"(\d*|[1-9]\d?\d?([. ']\d{3})+)(,\d+)?",
}
GROUPED_NOTATIONS = {".": "1,234.5", ",": "1.234,5"}
# A writer of fractions either pads every value (920.000) or trims trailing zeros (1.5). A column
# with this many distinct values like 1.179 and like 920, and none like 1.5, comes from neither.
MIN_GROUPED_VALUES = 5
MIN_UNGROUPED_VALUES = 3


def parse_quantities(values: pd.Series, notation: str) -> tuple[Values, np.ndarray]:
    """Return each value's number, or NaN if it has none in `notation`, and its unit, or ""."""
    values = plain = values.reset_index(drop=True)
    if notation[-2] == "," and is_text(values):
        # A stray 1.5 must fail to parse, unless it is a float already.
        text = _get_text(values).str.replace(".", "_").str.replace(",", ".")
        plain = text.fillna(parse_text(values))
    numbers = parse_numbers(plain).copy()
    units = np.full(len(values), "", object)
    if np.isnan(numbers).any() and is_text(values):
        parts = extract_groups(_get_text(values[np.isnan(numbers)]), QUANTITY).dropna()
        digits = parts["digits"].where(parts["digits"].str.fullmatch(NOTATIONS[notation]))
        digits = digits.str.replace(rf"[^\d{notation[-2]}]", "", regex=True).str.replace(",", ".")
        signs = (parts["sign"] + parts["inner_sign"] + parts["last_sign"]).map(SIGNS)
        numbers[parts.index] = parse_numbers(digits + parts["exponent"]) * parse_numbers(signs)
        units[parts.index] = (parts["prefix"] + parts["suffix"]).str.strip()
    return numbers, units


def infer_notations(
    columns: Mapping[str, pd.Series],
    stored: Mapping[str, str] | None,
    delimiter: str | None,
    other_columns: Iterable[pd.Series],
) -> dict[str, str]:
    """Return the notations of a table's numeric text. Raises `InputError` for an ambiguous 1.179.

    Args:
        columns: The values by column name.
        stored: The notations of the training table, or None if this is that table.
        delimiter: That of the table's file, if any.
        other_columns: Columns that are not read, but in which 1.5 is evidence of decimal points.
    """
    is_training = stored is None
    stored = stored or {}
    fits = {name: _find_notations(values) for name, values in columns.items()}
    result = {name: found[0] for name, found in fits.items() if _get_decimal(found)}
    changes = {new[-2] for name, new in result.items() if new[-2] != stored.get(name, PLAIN)[-2]}
    result |= {n: old for n, old in stored.items() if old in fits.get(n, ()) and not changes}
    # In these columns every separator is followed by three digits.
    ambiguous = [n for n in fits if 0 < len(fits[n]) < len(NOTATIONS) and n not in result]
    other_fits = map(_find_notations, other_columns if ambiguous else ())
    has_fraction = "." in map(_get_decimal, [*fits.values(), *other_fits])
    grouped = {name for name in ambiguous if _has_grouped_thousands(columns[name])}
    decimals = changes | {"," if PLAIN in fits[name] else "." for name in grouped}
    # Grouping alone outweighs neither a training table without it, nor a column like 1,200.
    is_disputed = not is_training or any(PLAIN not in fits[name] for name in ambiguous)
    if has_fraction or ("," in decimals - changes and is_disputed):
        decimals.add(".")

    for name in ambiguous:
        if len(decimals) == 1:
            result[name] = next(key for key in fits[name] if key[-2] in decimals)
            continue
        # This does not fit 1,179, so encoding reports such a column if it is a feature.
        result[name] = PLAIN
        text = _get_text(columns[name])
        # Spreadsheets in locales with a decimal comma write semicolons or tabs.
        has_hundreds = text.str.fullmatch(r"[^.]*\d{3}[^.]*").any()
        is_likely = delimiter == ";" or (delimiter == "\t" and has_hundreds)
        # Prices rarely have three decimals, but those of fuel do.
        is_likely |= is_training and text.str.contains(CURRENCY).any()
        is_likely &= not has_fraction
        had_commas = stored.get(name, PLAIN)[-2] == ","
        if PLAIN in fits[name] and (name in grouped or had_commas or is_likely):
            location = format_cell_location(columns[name], text.str.contains(r"\.\d").argmax())
            raise InputError(
                f"In column {name!r}, the point of {location} may group the thousands. Pass "
                f"{format_option('decimal', ',')} if it does, or "
                f"{format_option('decimal', '.')} if it is a decimal point."
            )
    # Integers fit every notation, and take the table's for the rows to predict.
    integers = [name for name in fits if len(fits[name]) == len(NOTATIONS) and decimals == {","}]
    return dict.fromkeys(integers, GROUPED_NOTATIONS[","]) | result


def _get_text(values: pd.Series) -> pd.Series:
    """Return the values that are text, in ASCII where possible. A parsed float has no notation."""
    if values.dtype.kind == "O" and not isinstance(values.dtype, pd.StringDtype):
        values = values.where(np.array([isinstance(value, str | int) for value in values], bool))
    text = parse_text(values)
    return text if text.str.isascii().all() else text.str.translate(TO_ASCII)


def _get_digits(values: pd.Series) -> pd.Series:
    """Return the digits and separators of each distinct value, if most values are numbers."""
    text = _get_text(values).dropna().drop_duplicates()
    digits = extract_groups(text, QUANTITY)["digits"].dropna()
    digits = digits[digits.str.fullmatch(f"({'|'.join(NOTATIONS.values())})")]
    return digits if 2 * len(digits) >= (~text.isin(DASHES)).sum() else digits.head(0)


def _find_notations(values: pd.Series) -> list[str]:
    text = _get_text(values).dropna()
    # A shortcut for the usual column, which has only plain numbers, and some like 1.25 or 0.125.
    has_fraction = text.head(100).str.fullmatch(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))").any()
    if has_fraction and not np.isnan(parse_numbers(text)).any():
        return [PLAIN, GROUPED_NOTATIONS["."]]
    digits = _get_digits(values)
    return [key for key in NOTATIONS if len(digits) and digits.str.fullmatch(NOTATIONS[key]).all()]


def _get_decimal(notations: list[str]) -> str | None:
    """Return the decimal separator of `notations`, if they have only one."""
    return notations[0][-2] if len({notation[-2] for notation in notations}) == 1 else None


def _has_grouped_thousands(values: pd.Series) -> bool:
    digits = _get_digits(values)
    grouped_count = digits.str.contains("[.,]").sum()
    ungrouped_count = digits.str.fullmatch(r"[1-9]\d?\d?").sum()
    return grouped_count >= MIN_GROUPED_VALUES and ungrouped_count >= MIN_UNGROUPED_VALUES
