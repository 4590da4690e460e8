"""Encoders of one feature column and of the target."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
import pandas as pd

from jaxft.config import MAX_CLASSES, Task
from jaxft.data.dates import find_date_formats
from jaxft.data.frames import find_columns
from jaxft.data.missing import find_na_words
from jaxft.data.notation import PLAIN, parse_quantities
from jaxft.data.parsing import ParseOptions
from jaxft.data.table import Labels, Values
from jaxft.data.type_inference import (
    MAX_MIXED_CATEGORY_COUNT,
    ColumnType,
    infer_column_type,
    is_identifier_column,
)
from jaxft.data.values import (
    AMBIGUOUS_NA_VALUES,
    CURRENCY,
    DASHES,
    find_near_duplicates,
    format_cell_location,
    format_row_removal,
    has_bytes,
    normalize_categories,
    normalize_values,
    parse_numbers,
    parse_text,
)
from jaxft.errors import IS_COMMAND, InputError, format_items, format_option

Category = str | int | float | bool

# Up to this many distinct labels are accepted as classes even if they look continuous.
MAX_UNCHECKED_CLASS_COUNT = 10


@dataclass(frozen=True)
class Column:
    """The encoder of one column. Schemas store these fields by name.

    Attributes:
        name: The column's name.
        kind: The column's type.
        levels: The categories of a categorical column, in the order of their codes.
        unit: The prefix or suffix of the training rows' numbers, such as "$" or "kg".
    """

    name: str
    kind: ColumnType
    levels: tuple[Category, ...] = ()
    unit: str = ""

    @property
    def is_feature(self) -> bool:
        return self.kind in ("number", "date", "category")

    @property
    def has_mixed_categories(self) -> bool:
        """Whether the categories include both numbers and words."""
        categories = pd.Series(self.levels, dtype=object)
        is_numeric = np.isfinite(parse_numbers(categories))
        number_like_count = parse_text(categories).str.match(r"\W?\d").sum()
        has_numbers = is_numeric.any() or number_like_count > MAX_MIXED_CATEGORY_COUNT
        return bool(has_numbers and not is_numeric.all())

    @property
    def na_levels(self) -> tuple[str, ...]:
        """The `levels`, such as "NA", that are missing values in any other column."""
        return find_na_words(self.levels)

    def encode(self, values: pd.Series, options: ParseOptions) -> Values:
        """Encode `values` as numbers, seconds since 1970 or category codes.

        Missing values and unseen categories become NaN. Raises `InputError` for a number or a date
        that `options` cannot parse.
        """
        values = options.mask_missing(values)
        if self.kind == "category":
            return self._encode_categories(values)
        if self.kind == "date":
            encoded = options.parse_dates(self.name, values)
        else:
            encoded = self._parse_numbers(values, options)
        if not np.isnan(encoded).any():
            return encoded
        unparsed = parse_text(values[np.isnan(encoded)])
        is_invalid = (unparsed.notna() & ~unparsed.isin(DASHES)).to_numpy(bool)
        if is_invalid.any():
            raise self._make_parse_error(values, np.flatnonzero(np.isnan(encoded))[is_invalid][0])
        return encoded

    def decode(self, encoded: Values) -> pd.Series:
        """Invert `encode`. Dates are returned in UTC."""
        if self.kind == "category":
            return pd.Series(self.levels, dtype=object).reindex(encoded).reset_index(drop=True)
        values = pd.Series(encoded)
        return pd.to_datetime(values, unit="s", utc=True) if self.kind == "date" else values

    def _parse_numbers(self, values: pd.Series, options: ParseOptions) -> Values:
        numbers, units = options.parse_quantities(self.name, values)
        is_fraction = self.name in options.percent_columns
        if self.unit == "%":
            # Without a cell format, a number without the sign may be a percentage or a fraction.
            results = {"%": numbers, "": 100 * numbers if is_fraction else np.nan}
        elif not self.unit and is_fraction:
            results = {"": numbers, "%": numbers / 100}
        elif not self.unit and re.fullmatch(CURRENCY, currency := max(set(units), default="")):
            # A currency cannot scale a number, unlike "k" or "%". But 1.179 € can be 1179.
            if self.name not in options.formats:
                options.infer_formats({self.name: values}, is_training=True)
            results = {"": numbers, currency: numbers}
        else:
            results = {"": numbers, self.unit: numbers}
        return np.select([units == unit for unit in results], list(results.values()), np.nan)

    def _encode_categories(self, values: pd.Series) -> Values:
        normalized = normalize_values(values, self.na_levels)
        categories = normalize_values(pd.Series(self.levels, dtype=object), self.na_levels)
        codes = pd.Index(categories).get_indexer(pd.Index(normalized))
        folded_categories = normalize_categories(categories)
        if folded_categories.is_unique:
            is_unseen = codes < 0
            folded = normalize_categories(normalized[is_unseen])
            codes[is_unseen] = pd.Index(folded_categories).get_indexer(pd.Index(folded))
        return np.where(codes < 0, np.nan, codes)

    def _make_parse_error(self, values: pd.Series, position: int) -> InputError:
        [number], [unit] = parse_quantities(values.iloc[[position]], PLAIN)
        location = format_cell_location(values, position)
        expected = f"{self.kind}s in {self.unit}" if self.unit else f"{self.kind}s"
        if self.kind == "date":
            option = format_option("date_format", "%d/%m/%Y")
            advice = f"For dates that are not like 2024-02-01, pass a format such as {option}."
            if len(formats := find_date_formats(values)) > 1:
                advice = f"The formats {format_items(formats)} fit equally well. {advice}"
            elif np.isfinite(number) and not unit:
                advice = f"Only a workbook says from which day a serial number counts. {advice}"
        elif np.isfinite(number) and unit not in ("", self.unit):
            advice = f"Its unit, {unit!r}, differs from that of the training rows."
        else:
            advice = (
                f"Pass {format_option('decimal', ',')} for numbers like 1.234,5 or "
                f"{format_option('decimal', '.')} for numbers like 1,234.5."
            )
        return InputError(
            f"Column {self.name!r} holds {expected}, but {location} is not one. {advice} "
            f"Otherwise list the value in {format_option('missing')}, {format_row_removal()}, or "
            f"train with the column in {format_option('categorical')} or {format_option('ignore')}."
        )


def infer_column(
    name: str,
    values: pd.Series,
    options: ParseOptions,
    *,
    categorical: bool = False,
    detect_identifier: bool = False,
) -> Column:
    """Infer the encoder of a column from its training values.

    Args:
        name: The column's name.
        values: The training values.
        options: How text is parsed.
        categorical: Whether the user declared the column categorical.
        detect_identifier: Whether unique integers can make the column an identifier.
    """
    if has_bytes(values):
        return Column(name, "binary")
    has_categorical_dtype = isinstance(values.dtype, pd.CategoricalDtype)
    is_declared = categorical or has_categorical_dtype or pd.api.types.is_bool_dtype(values)
    values = options.mask_missing(values)
    if is_declared:
        column = Column(name, "category", _find_categories(values, AMBIGUOUS_NA_VALUES))
    else:
        column_type, unit = infer_column_type(name, values, options)
        if column_type == "number" and detect_identifier and is_identifier_column(name, values):
            return Column(name, "identifier")
        categories = _find_categories(values, ()) if column_type == "category" else ()
        if categories and (duplicates := find_near_duplicates(pd.Series(categories, dtype=object))):
            raise InputError(
                f"Column {name!r} has the values {format_items(duplicates)}, which may be one "
                "category spelled in two ways. Use one spelling, or pass "
                f"{format_option('categorical', [name])} to keep them distinct."
            )
        column = Column(name, column_type, categories, unit)
    # `unique` counts NaN as a value: missingness can be informative.
    if column.is_feature and len(np.unique(column.encode(values, options))) < 2:
        return Column(name, "constant")
    return column


def mask_undeclared_na(frame: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """Mask missing values in the categorical `columns`, so that declaring them adds no category."""
    masked = frame.copy(deep=False)
    indices = find_columns(frame.columns, [column.name for column in columns])
    for index, column in zip(indices, columns, strict=True):
        values = frame.iloc[:, index]
        if column.kind == "category" and find_na_words(values):
            masked.isetitem(index, values.mask(parse_text(values, column.na_levels).isna()).array)
    return masked


def _find_categories(values: pd.Series, literals: tuple[str, ...]) -> tuple[Category, ...]:
    """Return the distinct values in their dtype's order, or else sorted with numbers first."""
    normalized = normalize_values(values, literals)
    is_first = (normalized.notna() & ~normalized.duplicated()).to_numpy()
    distinct = values[is_first]
    normalized = normalized[is_first]
    if isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.ordered:
        order = np.argsort(distinct.cat.codes.to_numpy())
    else:
        order = np.lexsort((normalized.to_numpy(str), parse_numbers(normalized)))
    objects = pd.Series(distinct.iloc[order].tolist(), dtype=object)
    triples = zip(objects, normalize_values(objects, literals), normalized.iloc[order], strict=True)
    # A value that would not survive a JSON round trip is stored as its normalized text.
    return tuple(
        value if isinstance(value, Category) and round_trip_text == text else text
        for value, round_trip_text, text in triples
    )


@dataclass(frozen=True, eq=False)
class Target:
    """The encoder of the target column.

    Attributes:
        name: The column's name.
        classes: The sorted classes, in their original type; None in a regression.
        unit: The prefix or suffix of a regression target's numbers.
    """

    name: str
    classes: np.ndarray | None
    unit: str = ""

    @classmethod
    def infer(cls, labels: pd.Series, task: Task, options: ParseOptions) -> Self:
        """Infer the encoder from the training `labels`, none of which is missing."""
        name = str(labels.name or "y")
        if task not in get_args(Task):
            raise InputError(f"task must be one of {format_items(get_args(Task))}, not {task!r}.")
        if len(labels) == 1:
            raise InputError("There is only 1 sample, so the target has only one class or value.")
        if task == "classification":
            return cls(name, _find_classes(name, labels))
        values = _remove_categorical_dtype(labels)
        column = infer_column(name, values, options)
        if column.kind == "constant":
            raise InputError(f"The target {name!r} has only one value.")
        if column.kind != "number":
            location = format_cell_location(labels, np.isnan(parse_numbers(values)).argmax())
            raise InputError(f"A regression needs numbers, but the target {name!r} has {location}.")
        return cls(name, None, column.unit)

    @property
    def column(self) -> Column:
        """The target as a numeric or categorical column."""
        if self.classes is None:
            return Column(self.name, "number", unit=self.unit)
        return Column(self.name, "category", tuple(map(str, self.classes)))

    def encode(self, labels: pd.Series, options: ParseOptions) -> Labels:
        """Return class indices or finite floats. Raises `InputError` for any other label."""
        if self.classes is None:
            y = self.column.encode(_remove_categorical_dtype(labels), options)
            if not np.isfinite(y).all():
                location = format_cell_location(labels, np.isfinite(y).argmin())
                raise InputError(f"The target {location} is not a finite number.")
            return y
        classes = pd.Index(normalize_values(pd.Series(self.classes), AMBIGUOUS_NA_VALUES))
        y = classes.get_indexer(pd.Index(normalize_values(labels, AMBIGUOUS_NA_VALUES)))
        if (y < 0).any():
            raise InputError(
                f"The label {format_cell_location(labels, y.argmin())} is not among the training "
                f"rows' classes: {format_items(self.classes)}."
            )
        return y

    def decode(self, y: Labels) -> np.ndarray:
        """Invert `encode`."""
        return y if self.classes is None else self.classes[y]

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which includes the dtype of `classes`."""
        if self.classes is None:
            return vars(self)
        return vars(self) | {"classes": self.classes.tolist(), "dtype": self.classes.dtype.str}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        if stored["classes"] is None:
            return cls(stored["name"], None, stored["unit"])
        return cls(stored["name"], np.array(stored["classes"], stored["dtype"]), stored["unit"])


def _remove_categorical_dtype(values: pd.Series) -> pd.Series:
    if values.dtype.kind == "b":
        return values.astype(float)
    return values.astype(object) if isinstance(values.dtype, pd.CategoricalDtype) else values


def _find_classes(name: str, labels: pd.Series) -> np.ndarray:
    # A class takes its most frequent spelling.
    codes = pd.factorize(labels, use_na_sentinel=False)[0]
    ranked = labels.iloc[np.argsort(-np.bincount(codes)[codes], stable=True)]
    # Rows with a missing target are already dropped, so a remaining "NA" is a class.
    distinct = ranked[~normalize_values(ranked, AMBIGUOUS_NA_VALUES).duplicated().to_numpy()]
    if distinct.dtype.kind != "f":
        distinct = distinct.astype(object).infer_objects()
    numbers = parse_numbers(distinct)
    class_count = len(distinct)
    has_fractions = np.isfinite(numbers).all() and (numbers % 1 != 0).any()
    is_continuous = has_fractions or class_count > len(labels) / 2
    if class_count > MAX_CLASSES or (class_count > MAX_UNCHECKED_CLASS_COUNT and is_continuous):
        alternative = "--task regression" if IS_COMMAND.get() else "FinetunedRegressor"
        raise InputError(
            f"The target {name!r} has {class_count} values in {len(labels)} rows, so it looks "
            f"continuous or like an identifier; a classifier takes up to {MAX_CLASSES} recurring "
            f"classes. For a regression, use {alternative}."
        )
    is_word = labels.isin(distinct[np.isnan(numbers)]).to_numpy()
    if class_count > 2 and is_word.sum() == 1:
        raise InputError(
            f"The labels are numbers, except for {format_cell_location(labels, is_word.argmax())}. "
            f"List it in {format_option('missing')}, or {format_row_removal()}."
        )
    if class_count < 2:
        raise InputError(f"The target has only one class, {format_items(distinct)}.")
    if pd.api.types.is_numeric_dtype(distinct):
        return np.sort(distinct.to_numpy())
    return np.sort(distinct.astype(str).to_numpy(object))
