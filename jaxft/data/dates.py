"""The formats of dates and times in text, and the search for those that fit a column."""

import re

import numpy as np
import pandas as pd

from jaxft.data.table import Values
from jaxft.data.values import DASHES, extract_groups, parse_numbers, parse_text

MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
ISO_DATE = r"\d{4}-\d\d(-\d\d([T ].*)?)?"
ANY_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|(\d\d?[-/ ]?{MONTH}[-/ ]?|{MONTH}[- ])\d\d(\d\d)?|{MONTH} \d\d?,? \d{{4}})([T ,].*)?"
    r"|\d{4}-(0[1-9]|1[0-2])|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?",
    re.IGNORECASE,
)
DATE_AND_TIME = r"(?i)^(?P<date>.*?)[T ,]*(?P<time>\d\d?:\d\d.*?|) ?(?P<meridiem>[ap]m|)$"
TIME_OF_DAY = "%H:%M"
# pandas' own guess finds no two-digit year and no time of day. A time may follow each date.
DATE_FORMATS = (
    *(f"%{a}{s}%{b}{s}%{c}" for s in "/-." for a, b, c in ("dmY", "mdY", "Ymd", "dmy", "mdy")),
    *(f"%d{s}%b{s}%{year}" for s in ("-", "/", " ", "") for year in "Yy"),
    *("%y/%m/%d", "%y-%m-%d", "%b %d %Y", "%b %Y", "%b-%Y", TIME_OF_DAY),
)
# strptime puts the two-digit years up to 68 in this century, but a later year is likely a birth's.
TWO_DIGIT_YEAR_LIMIT = pd.Timestamp("2041", tz="UTC").timestamp()
# strptime gives a time of day this date.
TIME_OF_DAY_OFFSET = pd.Timestamp("1900", tz="UTC").timestamp()
DAY = 86_400
# In nanoseconds, subtracting it from 9999-12-31 would overflow.
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


def parse_seconds(text: pd.Series, date_format: str) -> Values:
    """Return the seconds since 1970, or NaN where `text` does not match pandas' `date_format`."""
    if date_format == "ISO8601":
        text = text.where(text.str.fullmatch(ISO_DATE, na=False))
    codes, distinct = pd.factorize(text, use_na_sentinel=False)
    timestamps = pd.to_datetime(distinct, format=date_format, errors="coerce", utc=True)
    return (timestamps - EPOCH).total_seconds().to_numpy()[codes]


def parse_dates_and_times(values: pd.Series, date_format: str) -> Values:
    """Like `parse_seconds`, for one of `DATE_FORMATS` and a time in any format, or none."""
    parts = extract_groups(parse_text(values), DATE_AND_TIME)
    # pandas parses a time forty times as fast without its AM or PM.
    times = parse_seconds("1970-01-01 " + parts["time"].replace("", "00:00"), "mixed")
    is_am, is_pm = (parts["meridiem"].str.lower().isin([word]).to_numpy() for word in ("am", "pm"))
    times = np.where(is_am | is_pm, times % (DAY / 2) + is_pm * DAY / 2, times)
    if date_format == TIME_OF_DAY:
        is_time = parts["date"].isin([""]) & ~parts["time"].isin([""])
        return np.where(is_time, TIME_OF_DAY_OFFSET + times, np.nan)
    text = parts["date"].str.replace(rf"(?i){MONTH}|,", r"\1", regex=True)
    days = parse_seconds(text, date_format)
    return np.where((days < TWO_DIGIT_YEAR_LIMIT) | ("%y" not in date_format), days + times, np.nan)


def parse_serial_numbers(values: pd.Series) -> Values:
    """Return the seconds since 1970 of a workbook's dates that have lost their cell format."""
    days = parse_numbers(values)
    # A number with other than five digits is more likely a year, or a date like 20240201.
    seconds = (DAY * np.where((days >= 1e4) & (days < 1e5), days, np.nan)).round(3)
    return seconds + pd.Timestamp(values.attrs["epoch"], tz="UTC").timestamp()


def has_dates(values: pd.Series) -> bool:
    """Return whether most of `values` that are not missing look like dates or times of day."""
    text = parse_text(values).dropna()
    sample = [value for value in text.iloc[:: len(text) // 200 + 1] if value not in DASHES]
    return 2 * sum(bool(ANY_DATE.fullmatch(value)) for value in sample) > len(sample)


def find_date_formats(values: pd.Series) -> list[str]:
    """Return the `DATE_FORMATS` that fit the most `values`. Several mean an ambiguity."""
    text = parse_text(values).dropna().drop_duplicates()
    counts = {
        date_format: np.isfinite(parse_dates_and_times(text, date_format)).sum()
        for date_format in DATE_FORMATS
        if np.isfinite(parse_dates_and_times(text.iloc[:10], date_format)).any()
    }
    return [date_format for date_format, count in counts.items() if count == max(counts.values())]
