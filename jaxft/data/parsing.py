"""How a table's text is parsed: the user's options, and the formats inferred from its columns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from jaxft.config import DecimalSeparator
from jaxft.data import dates, notation
from jaxft.data.frames import find_columns
from jaxft.data.notation import GROUPED_NOTATIONS, NOTATIONS, PLAIN
from jaxft.data.table import Values
from jaxft.data.values import AMBIGUOUS_NA_VALUES, is_text, normalize_values, parse_text
from jaxft.errors import InputError, format_option
from jaxft.storage import check_keys


class ParseConfig(Protocol):
    """Any config with the three parsing options."""

    @property
    def decimal(self) -> DecimalSeparator: ...
    @property
    def date_format(self) -> Sequence[str] | str: ...
    @property
    def missing(self) -> Sequence[object]: ...


@dataclass(frozen=True)
class ParseOptions:
    """How text is parsed. The first three fields are documented in `FinetuneConfig`.

    Attributes:
        formats: By column name, the inferred notation or date format, unless it is the default.
        percent_columns: The columns whose cells a workbook stores as 0.8 and displays as 80%.
    """

    decimal: DecimalSeparator = None
    date_format: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    formats: dict[str, str] = field(default_factory=dict)
    percent_columns: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: ParseConfig) -> Self:
        """Copy the options of `config`, whose `date_format` can be a single string."""
        formats = config.date_format
        date_format = (formats,) if isinstance(formats, str) else tuple(formats)
        return cls(config.decimal, date_format, tuple(map(str, config.missing)))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        check_keys(stored, ("decimal", "date_format", "missing"))
        tuples = {key: tuple(value) for key, value in stored.items() if isinstance(value, list)}
        return replace(cls(**stored), **tuples)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Empty inferred fields are omitted, as fingerprints hash it."""
        inferred = ("formats", "percent_columns")
        return {key: value for key, value in asdict(self).items() if value or key not in inferred}

    def merge_options(self, other: ParseOptions) -> ParseOptions:
        """Override `decimal` and `date_format` where `other` sets them, and join `missing`."""
        return replace(
            self,
            decimal=other.decimal or self.decimal,
            date_format=other.date_format or self.date_format,
            missing=tuple(dict.fromkeys(self.missing + other.missing)),
        )

    def infer_formats(
        self,
        columns: Mapping[str, pd.Series],
        frame: pd.DataFrame | None = None,
        *,
        is_training: bool = False,
    ) -> ParseOptions:
        """Return these options with the formats of `columns`. One that still fits is kept.

        `frame` is the table of `columns`, if its file and its other columns are evidence too.
        """
        frame = pd.DataFrame() if frame is None else frame
        texts = {name: self.mask_missing(v) for name, v in columns.items() if is_text(v)}
        formats = dict(self.formats)
        for name in [name for name in texts if dates.has_dates(texts[name])]:
            values = texts.pop(name)
            if np.isnan(self.parse_dates(name, values)).all():
                found = dates.find_date_formats(values)
                was_time = self.formats.get(name) == dates.TIME_OF_DAY
                if len(found) == 1 and (is_training or was_time == (dates.TIME_OF_DAY in found)):
                    formats[name] = found[0]
        if not self.decimal:
            stored = None if is_training else self.formats
            others = (values for _, values in frame.items() if not is_training and is_text(values))
            formats |= notation.infer_notations(texts, stored, frame.attrs.get("separator"), others)
        percent_columns = [
            name
            for name, values in columns.items()
            if values.name in values.attrs.get("percent_columns", ())
        ]
        return replace(
            self,
            formats={name: value for name, value in formats.items() if value != PLAIN},
            percent_columns=tuple(dict.fromkeys([*self.percent_columns, *percent_columns])),
        )

    def adapt_to_file(self, frame: pd.DataFrame, names: Iterable[str]) -> ParseOptions:
        """Call `infer_formats` for the columns `names` of a table to predict."""
        columns = {name: frame.iloc[:, find_columns(frame.columns, [name])[0]] for name in names}
        return self.infer_formats(columns, frame)

    def mask_missing(self, values: pd.Series) -> pd.Series:
        """Replace the `values` that `missing` lists by NA."""
        if not self.missing:
            return values
        na_values = normalize_values(pd.Series(self.missing), AMBIGUOUS_NA_VALUES).dropna()
        is_missing = normalize_values(values, AMBIGUOUS_NA_VALUES).isin(na_values).to_numpy(bool)
        return values.mask(is_missing) if is_missing.any() else values

    def parse_formatted_dates(self, values: pd.Series) -> Values:
        """Return the seconds since 1970, or NaN where no format in `date_format` matches."""
        seconds = np.full(len(values), np.nan)
        for date_format in self.date_format:
            try:
                parsed = dates.parse_seconds(normalize_values(values), date_format)
            except (ValueError, re.error) as error:
                option = format_option("date_format", date_format)
                raise InputError(f"{option} is not valid: {error}") from error
            seconds = np.where(np.isnan(seconds), parsed, seconds)
        return seconds

    def parse_dates(self, name: str, values: pd.Series) -> Values:
        """Parse the column `name` by `date_format` or else its own format, and as ISO 8601."""
        seconds = self.parse_formatted_dates(values)
        if np.isnan(seconds).all() and self.formats.get(name) in dates.DATE_FORMATS:
            seconds = dates.parse_dates_and_times(values, self.formats[name])
        if "epoch" in values.attrs and self.formats.get(name) != dates.TIME_OF_DAY:
            seconds = np.where(np.isnan(seconds), dates.parse_serial_numbers(values), seconds)
        iso_seconds = dates.parse_seconds(parse_text(values), "ISO8601")
        return np.where(np.isnan(seconds), iso_seconds, seconds)

    def parse_quantities(self, name: str, values: pd.Series) -> tuple[Values, np.ndarray]:
        """Return the numbers of the column `name`, or NaN, and their units, or ""."""
        key = GROUPED_NOTATIONS[self.decimal] if self.decimal else self.formats.get(name, PLAIN)
        return notation.parse_quantities(values, key if key in NOTATIONS else PLAIN)
