"""Writing a command's predictions to a CSV, TSV or Parquet file."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxft.data.frames import find_columns
from jaxft.data.io import ARFF_SUFFIX, PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from jaxft.data.table import Labels, Probabilities
from jaxft.errors import InputError, format_items
from jaxft.storage import write_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def check_writable(path: Path, input_path: Path) -> None:
    """Raise `InputError` if `path` has a read-only format, or is the file `input_path`."""
    if path.suffix.lower() in (*WORKBOOK_SUFFIXES, ARFF_SUFFIX):
        raise InputError(f"jaxft writes CSV, TSV and Parquet, not {path.suffix[1:]}.")
    if path.exists() and path.samefile(input_path):
        raise InputError(f"--out would overwrite the input, {input_path}.")


def make_class_columns(
    probabilities: Probabilities, classes: np.ndarray, predicted: Labels | None = None
) -> dict[str, np.ndarray]:
    """Return the output columns `prediction` and, for each of `classes`, `proba_<class>`.

    `predicted` has the index of each row's class. Default: the most probable class.
    """
    predicted = probabilities.argmax(axis=1) if predicted is None else predicted
    pairs = zip(classes, probabilities.T, strict=True)
    columns = {f"proba_{label}": values for label, values in pairs}
    return {"prediction": classes[predicted]} | columns


def write_predictions(
    frame: pd.DataFrame,
    predict: Callable[[], Mapping[str, np.ndarray]],
    keep: Sequence[str],
    path: Path,
) -> None:
    """Write one output row for each row of `frame`.

    Args:
        frame: The input rows, as `read_table` returns them.
        predict: Returns the predicted columns. It is called after `keep` has been validated.
        keep: The columns of `frame` to copy before the predicted ones.
        path: The output file.
    """
    copied = frame.iloc[:, list(dict.fromkeys(find_columns(frame.columns, keep)))]
    for note in frame.attrs.get("notes", ()):
        print(note, file=sys.stderr)
    if empty_count := frame.attrs.get("empty_rows"):
        print(
            f"Skipped {empty_count} empty rows among the others. To join the output, use --keep.",
            file=sys.stderr,
        )
    predictions = predict()
    if conflicts := [name for name in copied if name in predictions]:
        raise InputError(
            f"--keep cannot copy {format_items(conflicts)}: the output has that column."
        )
    write_table(copied.assign(**predictions), path)
    print(f"Wrote {len(frame)} predictions to {path}.")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` atomically. In CSV and TSV, spreadsheet formulas are escaped."""
    with write_atomically(path) as temporary_path:
        _write_frame(frame, temporary_path)


def _write_frame(frame: pd.DataFrame, path: Path) -> None:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        dtypes = dict.fromkeys(frame.columns[frame.dtypes == "O"], "string")
        frame.astype(dtypes).to_parquet(path, index=False)
        return
    escaped = frame.rename(columns=_escape_formula)
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = escaped[name].map(_escape_formula)
    escaped.to_csv(path, index=False, sep="\t" if path.suffix.lower() == ".tsv" else ",")


def _escape_formula(value: object) -> object:
    if not isinstance(value, str) or not value.startswith(FORMULA_PREFIXES):
        return value
    is_formula = bool(value.strip("+-")) and pd.isna(pd.to_numeric(value, errors="coerce"))
    return f"'{value}" if is_formula else value
