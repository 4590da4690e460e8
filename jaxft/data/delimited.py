"""Parsing of delimited text into records, with their line numbers."""

import csv
import re
from collections.abc import Iterable, Iterator

from jaxft.data.frames import has_column

DELIMITERS = ",;\t|"
# The number of leading fields that show what a row looks like.
SAMPLE_FIELD_COUNT = 20_000
NUMBER = re.compile(r"[-+]?[\d.,]*\d")
QUOTE_ADVICE = 'Write a field with a quote as "15"" screen", or skip the line with --skip-lines'


def detect_delimiter(lines: list[str], column: str) -> str:
    """Return the delimiter of a file that starts with `lines`, and whose header has `column`."""

    def has_field(line: str, delimiter: str) -> bool:
        return has_column(filter(str.strip, line.replace('"', "").split(delimiter)), column)

    headers = (line for line in lines if any(has_field(line, d) for d in DELIMITERS))
    header = next(headers, "".join(lines[:1]))
    # Unrestricted, a sniffer splits a file of one column at a character of its values.
    present = [d for d in DELIMITERS if d in header]
    candidates = [d for d in present if has_field(header, d)] or present
    if len(candidates) < 2:
        is_spaced = " " in header.strip() and has_field(header, " ")
        return next(iter(candidates), " " if is_spaced else ",")
    import clevercsv  # Imported here, as it takes a quarter of a second.

    dialect = clevercsv.Sniffer().sniff("".join(lines)[:10_000].replace("\0", ""), candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def parse_records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each record's first line, and its fields. Raises `csv.Error`."""
    # A quoted word that text follows, as in `"Best" ever`, does not delimit its field.
    quoted_word = re.compile(r'(?<![^,])"[^"\n,]+"(?!") *[^\s,][^\n,]*'.replace(",", delimiter))
    pending: list[str] = []

    def escape_quotes(line: str) -> str:
        pending.append(line)
        if delimiter == " " or '"' not in line:
            return line.replace('\\"', '""')  # R's write.table escapes with a backslash.
        return quoted_word.sub(lambda match: '"' + match[0].replace('"', '""') + '"', line)

    start = 1
    multiline_records = []
    known_fields: set[tuple[int, str]] = set()
    escaped = map(escape_quotes, lines)
    try:
        for fields in csv.reader(escaped, delimiter=delimiter, skipinitialspace=True, strict=True):
            if len(pending) > 1:
                multiline_records.append((start, pending.copy(), len(fields)))
            if start * len(fields) < SAMPLE_FIELD_COUNT:
                known_fields |= _normalize_fields(fields)
            yield start, fields
            start += len(pending)
            pending.clear()
    except csv.Error as error:
        raise _make_quote_error(start, pending[0], str(error)) from error
    for start, record, width in multiline_records:
        count = sum(_is_row(line, delimiter, width, known_fields) for line in record)
        if count >= 2 and 2 * count > sum(not line.isspace() for line in record):
            raise _make_quote_error(start, record[0], f"a quote merges {len(record)} lines")


def _is_row(line: str, delimiter: str, width: int, known_fields: set[tuple[int, str]]) -> bool:
    """Return whether one `line` of a multiline record resembles a row of its own."""
    # Prose has commas, so their count alone is no evidence. It rarely has tabs.
    min_match_count = 0 if delimiter == "\t" else max(1, width // 2)
    # Quotes are either plain characters, or end with the line.
    return any(
        len(fields) == width and len(_normalize_fields(fields) & known_fields) >= min_match_count
        for fields in (line.split(delimiter), *csv.reader([line], delimiter=delimiter))
    )


def _normalize_fields(fields: list[str]) -> set[tuple[int, str]]:
    """Pair each field with its index. All numbers become equal, to match any numeric column."""
    return set(enumerate("0" if NUMBER.fullmatch(f) else f for f in map(str.strip, fields)))


def _make_quote_error(number: int, line: str, cause: str) -> csv.Error:
    return csv.Error(f"in line {number}, {cause}: {line.strip()[:120]!r}. {QUOTE_ADVICE} {number}.")
