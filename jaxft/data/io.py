"""Reading a command's table from a CSV, Parquet, Excel or ARFF file."""

import re
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import batched, chain, dropwhile, islice
from pathlib import Path
from typing import Any

import chardet
import pandas as pd
import pyarrow as pa

from jaxft.config import MAX_FILE_BYTES, MAX_FILE_COLUMNS, MAX_FILE_ROWS, ReadOptions
from jaxft.data.delimited import detect_delimiter, parse_records
from jaxft.data.frames import has_column
from jaxft.data.weka import parse_arff
from jaxft.errors import InputError, format_items

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
ARFF_SUFFIX = ".arff"
TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, ARFF_SUFFIX)
# A few accents among numbers cannot distinguish the other code pages from cp1252.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
# The number of leading rows from which the delimiter, the header and cell formats are found.
SAMPLE_ROW_COUNT = 30
# A quoted or escaped percent sign does not scale the number.
PERCENT_FORMAT = re.compile(r'[^"\\]*%')

# The 1-based number of a record's first line, and its fields.
Record = tuple[int, Sequence[Any]]


def read_table(
    path: Path,
    options: ReadOptions | None = None,
    max_rows: int = MAX_FILE_ROWS,
    column: str = "",
    check_sample: Callable[[pd.DataFrame], None] = lambda _: None,
) -> pd.DataFrame:
    """Read a table. Raises `InputError` if the file is invalid or exceeds a limit.

    Args:
        path: The suffix selects the format. Any unknown suffix means delimited text.
        options: The file's encoding, sheet and lines to skip.
        max_rows: A file with more rows is rejected.
        column: A column that the table has, which identifies its sheet and its header.
        check_sample: Receives the first rows of text or of a sheet, to reject the table early.

    Returns:
        The rows that have any value, indexed by line or row number. Delimited text stays text.
        `attrs` has `notes` for the user and, depending on the format, the count `empty_rows`, the
        delimiter `separator`, and a workbook's date `epoch` and `percent_columns`.
    """
    reader = _TableReader(path, options or ReadOptions(), max_rows, column, check_sample)
    reader.check_limits(path.stat().st_size)
    suffix = path.suffix.lower()
    readers = dict.fromkeys(PARQUET_SUFFIXES, reader.read_parquet) | {ARFF_SUFFIX: reader.read_arff}
    readers |= dict.fromkeys(WORKBOOK_SUFFIXES, reader.read_workbook)
    try:
        frame = readers.get(suffix, reader.read_delimited)()
    except InputError, MemoryError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path} cannot be decoded ({error}). Pass its encoding, as in --encoding cp932, or "
            "save it as CSV, Parquet, xlsx or ARFF."
        ) from error
    except Exception as error:  # Each format's library has its own error types.
        format_name = suffix[1:] if suffix in readers else "CSV"
        raise InputError(f"{path} is not valid {format_name}: {error}") from error
    reader.check_limits(0, *frame.shape)
    if frame.empty:
        raise InputError(f"{path} has no rows under a header.")
    frame.attrs["notes"] = tuple(reader.notes)
    return frame


@dataclass(frozen=True)
class _TableReader:
    path: Path
    options: ReadOptions
    max_rows: int
    required_column: str
    check_sample: Callable[[pd.DataFrame], None]
    notes: list[str] = field(default_factory=list)

    def check_limits(self, byte_count: int, row_count: int = 0, column_count: int = 0) -> None:
        limits = {"bytes": MAX_FILE_BYTES, "rows": self.max_rows, "columns": MAX_FILE_COLUMNS}
        for unit, count in zip(limits, (byte_count, row_count, column_count), strict=True):
            if count > limits[unit]:
                raise InputError(f"{self.path} has more than {limits[unit]:,} {unit}, the limit.")

    def read_parquet(self) -> pd.DataFrame:
        from pyarrow import parquet

        metadata = parquet.read_metadata(self.path)
        shape = metadata.num_rows, metadata.num_columns
        self.check_limits(8 * shape[0] * shape[1], *shape)
        frame = pd.read_parquet(self.path)
        index_names = [name for name in frame.index.names if name and name not in frame]
        return self._index_by_row_number(frame.reset_index(index_names) if index_names else frame)

    def read_arff(self) -> pd.DataFrame:
        text = self.path.read_text(self._get_encoding()).removeprefix("\ufeff")
        return self._index_by_row_number(parse_arff(text))

    def read_workbook(self) -> pd.DataFrame:
        with zipfile.ZipFile(self.path) as archive:
            self.check_limits(sum(member.file_size for member in archive.infolist()))
        sheets = pd.read_excel(
            self.path, None, engine="calamine", header=None, dtype=object, na_filter=False
        )
        names = [name for name in sheets if not sheets[name].empty] or list(sheets)[:1]
        rows = {name: sheets[name].to_numpy().tolist() for name in names}
        headers = {name: self._find_header(enumerate(rows[name], start=1))[0][1] for name in names}
        candidates = [name for name in names if has_column(headers[name], self.required_column)]
        selected = [self.options.sheet] if self.options.sheet else candidates or names
        if len(selected) > 1 or selected[0] not in names:
            raise InputError(f"{self.path} has the sheets {format_items(names)}. Pass --sheet.")
        frame = self._make_frame(enumerate(rows[selected[0]], start=1), is_text=False)
        frame.attrs |= _read_cell_formats(self.path, selected[0], frame)
        return frame.loc[:, frame.columns != ""]

    def read_delimited(self) -> pd.DataFrame:
        encoding = self._get_encoding()
        sample = list(islice(filter(str.strip, self._read_lines(encoding)), SAMPLE_ROW_COUNT))
        delimiter = detect_delimiter(sample, self.required_column)
        # An unquoted decimal comma also adds a field to each row, but R would quote the header.
        allow_row_names = delimiter != "," or "".join(sample).startswith('"')
        records = parse_records(self._read_lines(encoding), delimiter)
        frame = self._make_frame(records, is_text=True, allow_row_names=allow_row_names)
        frame.attrs["separator"] = delimiter
        return frame.loc[:, frame.columns != ""]

    def _get_encoding(self) -> str:
        if self.options.encoding:
            return self.options.encoding
        content = self.path.read_bytes()
        detected = chardet.detect(content, max_bytes=MAX_FILE_BYTES, include_encodings=ENCODINGS)
        encoding = detected["encoding"] or "utf-8"
        if not encoding.lower().startswith(("ascii", "utf")):
            self.notes.append(f"Decoded {self.path} as {encoding} (see --encoding).")
        return encoding

    def _read_lines(self, encoding: str) -> Iterator[str]:
        with self.path.open(encoding=encoding) as file:
            for number, line in enumerate(file, start=1):
                yield "\n" if number in self.options.skip_lines else line.removeprefix("\ufeff")

    def _index_by_row_number(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))
        return frame.drop(list(self.options.skip_lines), errors="ignore")

    def _find_header(self, records: Iterable[Record]) -> tuple[Record, bool, Iterator[Record]]:
        """Return the header, whether it has a title above it, and the records below it."""
        records = (record for record in records if record[0] not in self.options.skip_lines)
        records = dropwhile(lambda record: not _has_values(record[1]), records)
        # The placeholder gives an empty frame, which `read_table` rejects.
        sample = list(islice(records, SAMPLE_ROW_COUNT)) or [(0, ["none"])]
        rows = [[value for value in fields if str(value).strip()] for _, fields in sample]
        # A title fills at most half of a row. So can a header, beside a saved index.
        width = max(map(len, rows)) - (not self.required_column)
        is_header = [2 * len(row) > width or has_column(row, self.required_column) for row in rows]
        index = is_header.index(True)
        return sample[index], index > 0, chain(sample[index + 1 :], records)

    def _make_frame(
        self, records: Iterable[Record], is_text: bool, allow_row_names: bool = False
    ) -> pd.DataFrame:
        (header_line, names), has_title, records = self._find_header(records)
        if has_title:
            self.notes.append(f"Skipped a title above line {header_line} of {self.path}.")
        header = [str(name).strip() for name in names]
        while not header[-1]:
            header.pop()
        self.check_limits(0, 0, len(header))
        head = list(islice(records, SAMPLE_ROW_COUNT))
        sample = [fields for _, fields in head if _has_values(fields)]
        # R's write.table gives the row names no cell in the header.
        row_names = {row[0] for row in sample if len(row) == len(header) + 1 and row[-1]}
        if allow_row_names and 0 < len(sample) == len(row_names):
            header.insert(0, "")
            self.notes.append(f"Took the first field of each row of {self.path} for a row name.")
        lines = array("q")
        empty_lines: list[int] = []

        def check_rows() -> Iterator[Sequence[Any]]:
            for line, fields in chain(head, records):
                if not _has_values(fields):
                    empty_lines.extend([line] * (len(fields) > 1))
                elif len(fields) < len(header) or _has_values(fields[len(header) :]):
                    raise InputError(
                        f"{self.path}: line {line} has {len(fields)} fields, but line "
                        f"{header_line} names {len(header)} columns: {format_items(header)}. Skip "
                        "a note with --skip-lines. Other lines must have a field for each column."
                    )
                else:
                    lines.append(line)
                    yield tuple(fields[: len(header)])

        rows = islice(check_rows(), self.max_rows + 1)
        first_rows = list(islice(rows, SAMPLE_ROW_COUNT))
        self.check_sample(pd.DataFrame(first_rows, columns=header, dtype=object))
        rows = chain(first_rows, rows)
        frame = _convert_text(rows, header) if is_text else pd.DataFrame(rows, None, header, object)
        frame.index = pd.Index(lines, int, name="line")
        for index, (name, values) in enumerate(frame.items()):
            # An unnamed column is valid if it is empty, or is a saved row index.
            if not name and _has_values(values) and (index > 0 or not _is_row_index(values)):
                raise InputError(
                    f"{self.path}: column {index + 1} has values but no name. If line "
                    f"{header_line} is not the header, skip it with --skip-lines."
                )
        frame.attrs["empty_rows"] = sum(line < lines[-1] for line in empty_lines if lines)
        return frame


def _read_cell_formats(path: Path, sheet: str, frame: pd.DataFrame) -> dict[str, Any]:
    # calamine reads values much faster and from more workbooks, but exposes no formats.
    from openpyxl import load_workbook

    with suppress(Exception), closing(load_workbook(path, read_only=True, data_only=True)) as book:
        rows = book[sheet].iter_rows(int(frame.index[0]), max_col=frame.shape[1])
        percent_columns = tuple(
            name
            for name, *cells in zip(frame.columns, *islice(rows, SAMPLE_ROW_COUNT), strict=True)
            if {bool(PERCENT_FORMAT.match(c.number_format)) for c in cells if c.value} == {True}
        )
        return {"percent_columns": percent_columns, "epoch": book.epoch.isoformat()}
    return {}


def _convert_text(rows: Iterable[Sequence[str]], header: list[str]) -> pd.DataFrame:
    # A Python string takes four times Arrow's memory, so few rows are alive at a time.
    row_type = pa.struct((str(index), pa.string()) for index in range(len(header)))
    batches = batched(rows, 100_000 // len(header), strict=False)
    # The default pool would keep the spare capacity of each builder.
    chunks = (pa.array(batch, row_type, memory_pool=pa.system_memory_pool()) for batch in batches)
    table = pa.Table.from_struct_array(pa.chunked_array(chunks, row_type))
    return table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(header, axis=1)


def _has_values(fields: Iterable[object]) -> bool:
    return any(map(str.strip, map(str, fields)))


def _is_row_index(values: pd.Series) -> bool:
    return values.is_unique or bool(values.astype(str).str.isdigit().all())
