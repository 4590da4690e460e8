"""The schema: the encoding of a table's columns and target, inferred from the training rows."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxft.config import FinetuneConfig, Task
from jaxft.data.columns import Column, Target, infer_column
from jaxft.data.frames import find_columns, has_column, has_names, to_frame
from jaxft.data.labeled_frame import LabeledFrame, TrainingConventions
from jaxft.data.notation import NOTATIONS
from jaxft.data.parsing import ParseConfig, ParseOptions
from jaxft.data.table import Features, Table
from jaxft.data.type_inference import check_feature_count
from jaxft.data.values import parse_text
from jaxft.errors import InputError, format_items, format_option

# One message reports this many invalid columns, so that each does not need a run of its own.
MAX_COLUMN_ERRORS = 5

CellMask = Bool[np.ndarray, "rows features"]


@dataclass(frozen=True, eq=False)
class Schema:
    """Converts DataFrames to numeric tables.

    Attributes:
        columns: The encoder of every input column, including those that are not features.
        named: Whether the columns had names. If not, they are matched by position.
        target: The encoder of the target.
        parse_options: How text is parsed.
        notes: Messages on how the training rows were parsed. They are not stored.
    """

    columns: tuple[Column, ...]
    named: bool
    target: Target
    parse_options: ParseOptions
    notes: tuple[str, ...] = ()

    @classmethod
    def infer(cls, rows: LabeledFrame, config: FinetuneConfig, task: Task) -> Self:
        """Infer the schema of the training `rows`, with the column roles that `config` declares."""
        options = rows.get_parse_options(config)
        target = Target.infer(rows.y, task, options)
        columns = _infer_columns(rows.x, target.name, config, options)
        return cls(columns, has_names(rows.x), target, options, rows.notes)

    @property
    def features(self) -> list[Column]:
        return [column for column in self.columns if column.is_feature]

    @property
    def task(self) -> Task:
        return "regression" if self.target.classes is None else "classification"

    @property
    def conventions(self) -> TrainingConventions:
        return TrainingConventions.from_labels(self.target.column.levels, self.parse_options)

    def format_messages(self, missing_target_count: int) -> list[str]:
        """Return messages on dropped rows and columns, and on ambiguous values."""

        def select_columns(column_type: str) -> list[Column]:
            return [column for column in self.columns if column.kind == column_type]

        include = format_option("include")
        missing = format_option("missing")
        columns_by_message = {
            "Left out, as constant columns": select_columns("constant"),
            "Left out, as identifiers or free text": select_columns("identifier"),
            "Left out, as binary data": select_columns("binary"),
            f"Left out, as row counters (see {include})": select_columns("counter"),
            f"Left out, as copies of the target (see {include})": select_columns("target copy"),
            f"Read as categories, as they mix numbers and words (see {missing})": [
                column for column in self.columns if column.has_mixed_categories
            ],
            f"Read NA, N/A or NULL as a declared category (see {missing})": [
                column for column in self.columns if column.na_levels
            ],
        }
        for column in (*self.features, self.target.column):
            if column.kind != "category" and (key := self.parse_options.formats.get(column.name)):
                override = format_option("date_format")
                if key in NOTATIONS:
                    override = format_option("decimal", "." if key[-2] == "," else ",")
                message = f"Read as {column.kind}s like {key} (otherwise pass {override})"
                columns_by_message.setdefault(message, []).append(column)
        messages = [*self.notes, *format_missing_targets(missing_target_count, self.target.name)]
        for message, columns in columns_by_message.items():
            if columns:
                messages.append(f"{message}: {format_items(column.name for column in columns)}.")
        return messages

    def encode(self, rows: LabeledFrame) -> Table:
        """Encode the features and the target of `rows`, and keep their groups and times."""
        pairs = self._match_features(rows.x)
        options = self._infer_formats([*pairs, (self.target.column, rows.y)])
        x = _encode_columns(pairs, options)
        y = self.target.encode(rows.y, options)
        categorical = np.array([column.kind == "category" for column in self.features])
        return Table(x, y, categorical, groups=rows.groups, times=rows.times)

    def encode_features(self, x: object) -> Features:
        """Encode `x`, which `to_frame` accepts, as floats of shape (rows, features)."""
        pairs = self._match_features(x)
        return _encode_columns(pairs, self._infer_formats(pairs))

    def find_unseen_categories(self, x: object, encoded: Features) -> CellMask:
        """Mask the values of `x` that `encoded` lacks because their category is not a level."""
        is_unseen = np.isnan(encoded) & [column.kind == "category" for column in self.features]
        if not is_unseen.any():
            return is_unseen
        for (column, values), mask in zip(self._match_features(x), is_unseen.T, strict=True):
            if mask.any():
                candidates = self.parse_options.mask_missing(values[mask])
                mask[mask.copy()] = parse_text(candidates, column.na_levels).notna()
        return is_unseen

    def adapt_to_file(self, frame: pd.DataFrame, config: ParseConfig) -> Self:
        """Return this schema with the parsing options of `config`, and the formats of `frame`."""
        options = self.parse_options.merge_options(ParseOptions.from_config(config))
        names = [column.name for column in self.features if column.kind != "category"]
        return replace(self, parse_options=options.adapt_to_file(frame, names))

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "columns": tuple(map(asdict, self.columns)),
            "named": self.named,
            "target": self.target.to_json(),
            "notation": self.parse_options.to_json(),
        }

    def to_fingerprint(self) -> dict[str, Any]:
        """Return what fingerprints hash, in order. Inferred formats show in the encoded rows."""
        options = ParseOptions.from_config(self.parse_options)
        return replace(self, parse_options=options).to_json()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        columns = tuple(
            Column(**fields | {"levels": tuple(fields["levels"])}) for fields in stored["columns"]
        )
        target = Target.from_json(stored["target"])
        return cls(columns, stored["named"], target, ParseOptions.from_json(stored["notation"]))

    def _infer_formats(self, pairs: list[tuple[Column, pd.Series]]) -> ParseOptions:
        columns = {column.name: values for column, values in pairs if column.kind != "category"}
        return self.parse_options.infer_formats(columns)

    def _match_features(self, x: object) -> list[tuple[Column, pd.Series]]:
        """Pair each feature with its column of `x`, by name if both have names."""
        frame = to_frame(x)
        if self.named and has_names(frame):
            indices = find_columns(frame.columns, [column.name for column in self.features])
        elif frame.shape[1] == len(self.columns):
            indices = [index for index, column in enumerate(self.columns) if column.is_feature]
        else:
            raise InputError(
                f"X has {frame.shape[1]} features, but jaxft is expecting {len(self.columns)} "
                "features as input."
            )
        pairs = zip(self.features, indices, strict=True)
        return [(column, frame.iloc[:, index]) for column, index in pairs]


def format_missing_targets(row_count: int, target_name: str) -> list[str]:
    """Return a message on `row_count` rows dropped for a missing target; none if that is 0."""
    return [f"Left out {row_count} rows that have no {target_name!r}."] if row_count else []


def _encode_columns(pairs: list[tuple[Column, pd.Series]], options: ParseOptions) -> Features:
    x = np.empty((len(pairs[0][1]), len(pairs)))
    for index, (column, values) in enumerate(pairs):
        x[:, index] = column.encode(values, options)
    return x


def _infer_columns(
    frame: pd.DataFrame, target_name: str, config: FinetuneConfig, options: ParseOptions
) -> tuple[Column, ...]:
    names = [str(name) for name in frame.columns]
    find_columns(names, names)  # Rejects duplicate names.

    def find_indices(*requested: str | None) -> list[int]:
        return find_columns(names, [name for name in requested if name is not None])

    # The option can also list the target, to declare its classes.
    categorical_names = [
        name
        for name in config.categorical
        if has_column(names, name) or not has_column([target_name], name)
    ]
    ignored_indices = find_indices(*config.ignore)
    categorical_indices = find_indices(*categorical_names)
    included_indices = find_indices(*config.include)
    group_indices = find_indices(config.groups)
    time_indices = find_indices(config.time_column)

    def infer_column_at(index: int) -> Column:
        name = names[index]
        if index in group_indices:
            return Column(name, "groups")
        if index in ignored_indices:
            return Column(name, "ignored")
        values = frame.iloc[:, index]
        column = infer_column(
            name,
            values,
            options,
            categorical=index in categorical_indices,
            detect_identifier=index not in time_indices + included_indices,
        )
        if column.kind == "identifier" and index in included_indices:
            return infer_column(name, values, options, categorical=True)
        return column

    columns = []
    errors = []
    feature_count = 0
    for index in range(len(names)):
        try:
            column = infer_column_at(index)
        except InputError as error:
            errors.append(str(error))
            if len(errors) == MAX_COLUMN_ERRORS:
                break
            continue
        columns.append(column)
        feature_count += column.is_feature
        check_feature_count(feature_count, len(names))
    if errors:
        raise InputError("\n\n".join(errors))
    if feature_count == 0:
        raise InputError("No feature is left: each column is constant, an identifier or ignored.")
    return tuple(columns)
