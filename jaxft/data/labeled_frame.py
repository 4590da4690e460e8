"""Labeled rows as pandas objects, validated but not yet encoded."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Integer

from jaxft.config import MAX_FEATURES, MAX_FILE_ROWS, FinetuneConfig, ReadOptions, Task
from jaxft.data.columns import Target, infer_column
from jaxft.data.frames import find_columns, has_column, to_frame, to_series
from jaxft.data.io import SAMPLE_ROW_COUNT, read_table
from jaxft.data.missing import (
    MAX_NUMERIC_CLASSES,
    describe_na_labels,
    find_na_words,
    infer_na_classes,
)
from jaxft.data.parsing import ParseOptions
from jaxft.data.splits import make_holdout_split
from jaxft.data.table import RowIndices, Table, Values, take_optional
from jaxft.data.totals import TotalRowsError, check_no_totals
from jaxft.data.type_inference import check_feature_count, count_certain_features
from jaxft.data.values import (
    AMBIGUOUS_NA_VALUES,
    DASHES,
    find_near_duplicates,
    format_cell_location,
    normalize_categories,
    normalize_values,
    parse_text,
)
from jaxft.errors import InputError, format_items, format_option

GroupHashes = Integer[np.ndarray, " rows"]


@dataclass(frozen=True)
class TrainingConventions:
    """What was inferred from the training rows, and applies to test and validation rows too.

    Attributes:
        na_classes: The labels, such as "NA", that are classes rather than missing values.
        options: How text is parsed.
    """

    na_classes: tuple[str, ...]
    options: ParseOptions

    @classmethod
    def from_labels(cls, labels: Iterable[object], options: ParseOptions) -> Self:
        """Create the conventions of training `labels`, none of which is missing."""
        return cls(find_na_words(labels), options)


@dataclass(frozen=True, eq=False)
class LabeledFrame:
    """Rows that have a target.

    Attributes:
        x: The input columns.
        y: The target.
        groups: A hash of each row's group, which is comparable between tables.
        times: Each row's time, as a number.
        missing_target_count: The number of rows that were dropped for a missing target.
        options: How text is parsed, as configured and as inferred from the values.
        notes: Messages on how the table was parsed.
    """

    x: pd.DataFrame
    y: pd.Series
    groups: GroupHashes | None = None
    times: Values | None = None
    missing_target_count: int = 0
    options: ParseOptions = field(default_factory=ParseOptions)
    notes: tuple[str, ...] = ()

    @classmethod
    def from_xy(
        cls,
        x: object,
        y: object,
        config: FinetuneConfig,
        groups: object = None,
        *,
        training: TrainingConventions | None = None,
    ) -> Self:
        """Validate an estimator's inputs, and drop the rows whose target is missing.

        Args:
            x: A table or array-like of shape (rows, columns).
            y: The target, of shape (rows,).
            config: The parsing options and column roles.
            groups: Each row's group, as an alternative to `config.groups`.
            training: For test and validation rows, the conventions of the training rows.
        """
        frame = to_frame(x)
        labels = to_series(y, "y")
        if len(frame) != len(labels):
            raise InputError(f"There are {len(frame)} rows but {len(labels)} labels.")
        if training is None:
            _check_width(frame, config)
        group_values = _get_group_values(frame, groups, config)
        conventions, notes = _resolve_conventions(frame, labels, config, training)
        options = conventions.options

        label_text = parse_text(options.mask_missing(labels), conventions.na_classes)
        has_target = label_text.notna().to_numpy(bool)
        if label_text[label_text.str.contains(r"^\W*\d", na=False)].nunique() > MAX_NUMERIC_CLASSES:
            has_target = has_target & ~label_text.isin(DASHES).to_numpy(bool)
        check_no_totals(frame, labels, has_target, options, config.categorical)
        if conventions.na_classes:
            # The dtype declares the class, so that every subset of the rows keeps it.
            labels = labels.astype("category")
        indices = np.flatnonzero(has_target)
        if len(indices) == 0:
            raise InputError(f"None of the {len(frame)} rows has a target.")

        group_hashes = None if group_values is None else _hash_groups(group_values.iloc[indices])
        times = None
        if config.time_column is not None:
            times = _parse_times(_get_column(frame, config.time_column).iloc[indices], options)
        return cls(
            # Selecting all rows would copy them.
            x=frame.copy(deep=False) if has_target.all() else frame.iloc[indices],
            y=labels.iloc[indices],
            groups=group_hashes,
            times=times,
            missing_target_count=len(frame) - len(indices),
            options=options,
            notes=tuple(notes),
        )

    @property
    def conventions(self) -> TrainingConventions:
        return TrainingConventions.from_labels(self.y, self.options)

    def get_parse_options(self, config: FinetuneConfig) -> ParseOptions:
        """Return the inferred formats, with the options of `config`."""
        return self.options.merge_options(ParseOptions.from_config(config))

    def take(self, indices: RowIndices) -> LabeledFrame:
        """Return the rows at the positions `indices`, with a `missing_target_count` of 0."""
        return replace(
            self,
            x=self.x.iloc[indices],
            y=self.y.iloc[indices],
            groups=take_optional(self.groups, indices),
            times=take_optional(self.times, indices),
            missing_target_count=0,
        )

    def encode_labels(self, config: FinetuneConfig, task: Task) -> Table:
        """Return a table without features, which suffices for splitting and scoring."""
        options = self.get_parse_options(config)
        y = Target.infer(self.y, task, options).encode(self.y, options)
        x = np.empty((len(y), 0))
        return Table(x, y, np.empty(0, bool), groups=self.groups, times=self.times)

    def split(
        self, fraction: float, config: FinetuneConfig, task: Task
    ) -> tuple[LabeledFrame, LabeledFrame]:
        """Return training and test rows, of which the latter are about `fraction` of all."""
        if not 0 < fraction < 1:
            raise InputError(f"The holdout fraction must be between 0 and 1, not {fraction}.")
        table = self.encode_labels(config, task)
        rng = np.random.default_rng(config.random_state)
        train_indices, test_indices = make_holdout_split(table, fraction, rng)
        # A class that first occurs late delays the cutoff of a split in time.
        is_temporal = self.groups is None and self.times is not None
        if len(test_indices) <= (fraction * len(table) / 2 if is_temporal else 0):
            raise InputError(
                f"A holdout fraction of {fraction} selects {len(test_indices) or 'no row'} of the "
                f"{table.describe_rows()}: training must include the first row of every class."
            )
        training = replace(self.take(train_indices), missing_target_count=self.missing_target_count)
        return training, self.take(test_indices)

    def sample(self, row_count: int, config: FinetuneConfig, task: Task) -> LabeledFrame:
        """Return a stratified sample of about `row_count` rows, in complete groups."""
        table = replace(self.encode_labels(config, task), times=None)
        rng = np.random.default_rng(config.random_state)
        indices = make_holdout_split(table, 1 - row_count / len(table), rng).train_indices
        note = (
            f"Sampled {len(indices)} of the {len(table)} labeled rows "
            f"(see {format_option('max_rows')})."
        )
        return replace(
            self.take(indices),
            missing_target_count=self.missing_target_count,
            notes=(*self.notes, note),
        )

    def check_no_leakage(self, training: LabeledFrame | Table, role: str) -> None:
        """Raise `InputError` if these rows have a group of `training`, or precede its last row.

        `role` is "test" or "validation", for the message.
        """
        if self.groups is not None and training.groups is not None:
            overlap_count = np.isin(self.groups, training.groups).sum()
            if overlap_count:
                raise InputError(
                    f"Group leakage: {overlap_count} {role} rows are in the groups of training "
                    "rows. Each group must be in exactly one split."
                )
        if self.times is not None and training.times is not None:
            early_count = (self.times < training.times.max()).sum()
            if early_count:
                raise InputError(
                    f"Temporal leakage: {early_count} {role} rows are earlier than the last "
                    "training row. Hold out the latest rows."
                )


def read_labeled_frame(
    path: Path,
    target: str,
    config: FinetuneConfig,
    read_options: ReadOptions,
    max_rows: int = MAX_FILE_ROWS,
    *,
    training: TrainingConventions | None = None,
) -> LabeledFrame:
    """Read and validate a command's data file.

    Args:
        path: A file that `read_table` supports.
        target: The name of the target column.
        config: The parsing options and column roles.
        read_options: The file's encoding, sheet and lines to skip.
        max_rows: A file with more rows is rejected.
        training: For a test file, the conventions of the training rows.
    """

    def check_sample(sample: pd.DataFrame) -> None:
        if training is None:
            _check_width(
                sample.drop(columns=[name for name in sample if has_column([target], name)]), config
            )

    frame = read_table(path, read_options, max_rows, target, check_sample)
    flag = "--skip-lines" if training is None else "--test-skip-lines"
    return convert_file_table(frame, path, target, config, read_options, training, flag)


def convert_file_table(
    frame: pd.DataFrame,
    path: Path,
    target: str,
    config: FinetuneConfig,
    read_options: ReadOptions,
    training: TrainingConventions | None,
    skip_flag: str = "--skip-lines",
) -> LabeledFrame:
    """Do the rest of `read_labeled_frame`, on the result of `read_table`."""
    [target_index] = find_columns(frame.columns, [target])
    _check_no_repeated_header(frame, target_index, path)
    features = frame.iloc[:, np.arange(frame.shape[1]) != target_index]
    labels = frame.iloc[:, target_index]
    try:
        rows = LabeledFrame.from_xy(features, labels, config, training=training)
    except TotalRowsError as error:
        line_numbers = sorted({*read_options.skip_lines, *frame.index[error.is_total]})
        advice = f"Pass {skip_flag} {' '.join(map(str, line_numbers))}."
        raise InputError(f"{path}: {error.description} {advice}{error.alternative}") from None
    notes = (*frame.attrs["notes"], *rows.notes)
    if empty_count := frame.attrs.get("empty_rows"):
        notes += (f"Skipped {empty_count} empty rows in {path}.",)
    return replace(rows, y=_convert_file_labels(rows.y, path), notes=notes)


def _check_width(frame: pd.DataFrame, config: FinetuneConfig) -> None:
    """Reject too many features from the first rows, as reading all values takes many seconds."""
    if frame.shape[1] > MAX_FEATURES:
        is_used = [not has_column([*config.ignore, config.groups], name) for name in frame]
        sample = frame.iloc[:SAMPLE_ROW_COUNT, is_used]
        feature_count = count_certain_features(sample, ParseOptions.from_config(config))
        check_feature_count(feature_count, frame.shape[1])


def _check_no_repeated_header(frame: pd.DataFrame, target_index: int, path: Path) -> None:
    has_target_name = parse_text(frame.iloc[:, target_index]) == frame.columns[target_index]
    candidates = frame[has_target_name.fillna(False).to_numpy(bool)]
    is_header = (candidates.astype(str) == frame.columns).all(axis=1)
    if is_header.any():
        line = is_header.idxmax()
        raise InputError(f"{path}: line {line} repeats the header. Pass --skip-lines {line}.")


def _convert_file_labels(labels: pd.Series, path: Path) -> pd.Series:
    """Return `labels` as integers if all are plain integers, and otherwise as text."""
    # Typed floats stay floats, as the file's text can have another decimal separator.
    if any(isinstance(label, float) and label % 1 for label in labels):
        return labels
    labels = parse_text(labels, AMBIGUOUS_NA_VALUES)
    if duplicates := find_near_duplicates(labels):
        raise InputError(
            f"{path}: the labels {format_items(duplicates)} may be one class spelled in two ways."
        )
    # Predictions must reproduce a label like "007", so it stays text.
    if labels.str.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?").all():
        labels = labels.str.removesuffix(".0").astype(np.int64)
    return labels.astype("category") if find_na_words(labels) else labels


def _resolve_conventions(
    frame: pd.DataFrame,
    labels: pd.Series,
    config: FinetuneConfig,
    training: TrainingConventions | None,
) -> tuple[TrainingConventions, list[str]]:
    """Adopt `training` or, if it is None, infer the conventions. Also returns messages."""
    options = ParseOptions.from_config(config)
    unparsed_names = [*config.ignore, *config.categorical, config.groups]
    columns = {
        str(name): values for name, values in frame.items() if not has_column(unparsed_names, name)
    }
    columns[str(labels.name or "y")] = labels
    if training is not None:
        options = training.options.merge_options(options).infer_formats(columns, frame)
        return replace(training, options=options), []

    masked_labels = options.mask_missing(labels)
    is_declared = has_column(config.categorical, labels.name or "y")
    na_classes = infer_na_classes(masked_labels, frame, is_declared)
    options = options.infer_formats(columns, frame, is_training=True)
    return TrainingConventions(na_classes, options), describe_na_labels(masked_labels, na_classes)


def _get_column(frame: pd.DataFrame, name: str) -> pd.Series:
    [index] = find_columns(frame.columns, [name])
    return frame.iloc[:, index]


def _get_group_values(
    frame: pd.DataFrame, groups: object, config: FinetuneConfig
) -> pd.Series | None:
    """Return the argument `groups` or the column `config.groups`, whichever is set."""
    if config.groups is not None:
        if groups is not None:
            raise InputError(
                f"Pass either the argument groups or the option groups={config.groups!r}, not both."
            )
        values = _get_column(frame, config.groups)
        is_declared = has_column(config.categorical, config.groups)
        return values.astype("category") if is_declared else values
    if groups is None:
        return None
    values = to_series(groups, "groups")
    if len(values) != len(frame):
        raise InputError(f"There are {len(frame)} rows but {len(values)} groups.")
    return values


def _hash_groups(values: pd.Series) -> GroupHashes:
    is_declared = isinstance(values.dtype, pd.CategoricalDtype)
    normalized = normalize_values(values, AMBIGUOUS_NA_VALUES if is_declared else ())
    if normalized.hasnans:
        location = format_cell_location(values, normalized.isna().argmax())
        raise InputError(f"The group {location} is missing.")
    # Merging "P1" and "p1" into one group cannot cause leakage.
    return pd.util.hash_array(normalize_categories(normalized).to_numpy(object))


def _parse_times(values: pd.Series, options: ParseOptions) -> Values:
    column = infer_column(str(values.name), values, options)
    if column.kind not in ("number", "date"):
        raise InputError(
            f"The time column {column.name!r} must hold dates or numbers that vary, not "
            f"{format_cell_location(values, 0)}. For dates that are not like 2024-02-01, pass "
            f"{format_option('date_format')}."
        )
    times = column.encode(values, options)
    if not np.isfinite(times).all():
        location = format_cell_location(values, np.isfinite(times).argmin())
        raise InputError(f"The time {location} is missing.")
    return times
