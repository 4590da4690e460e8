"""Inference of the groups and times that splits must respect, where the config names none."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxft.config import FinetuneConfig, Task
from jaxft.data.frames import find_columns, has_column
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.leakage.drift import find_drift_column
from jaxft.data.leakage.duplicates import Hashes, count_leaked_rows, has_copies, hash_rows
from jaxft.data.leakage.entities import find_entity_column
from jaxft.data.schema import Schema
from jaxft.data.table import Table, Values
from jaxft.data.values import normalize_categories, normalize_values
from jaxft.errors import InputError, format_option


@dataclass(frozen=True, kw_only=True)
class RowStructure:
    """The detected dependence between rows, beyond what the config names.

    Attributes:
        groups: The column that identifies entities.
        time_column: The date column along which the target drifts.
        copy_count: The number of rows that are grouped with an earlier row that they repeat.
    """

    groups: str | None = None
    time_column: str | None = None
    copy_count: int = 0

    def format_messages(self, *, is_identifier_dropped: bool = True) -> list[str]:
        """Return one message for each detection, with the option that overrides it."""
        messages = []
        if self.groups is not None:
            dropped = "it is not a feature, and " if is_identifier_dropped else ""
            messages.append(
                f"Column {self.groups!r} looks like a repeated identifier, so {dropped}"
                "the rows of each value stay on one side of every split. For an ordinary "
                f"feature, pass {format_option('include', [self.groups])}."
            )
        if self.copy_count:
            messages.append(
                f"{self.copy_count} rows are copies of others, more than chance explains, so "
                "copies stay on one side of every split. If the rows are independent, pass "
                f"{format_option('detect_leakage', False)}."
            )
        if self.time_column is not None:
            messages.append(
                f"The target drifts along {self.time_column!r}, so every split holds out the "
                "latest rows. For an ordinary feature, pass "
                f"{format_option('include', [self.time_column])}."
            )
        return messages

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Append the messages to any `InputError`, as the user did not request these splits."""
        try:
            yield
        except InputError as error:
            raise InputError("\n".join([str(error), *self.format_messages()])) from None

    def check_held_out_rows(
        self, rows: LabeledFrame, dates: Values | None, training: Table, role: str
    ) -> LabeledFrame:
        """Return `rows` with their groups and times, unless those overlap `training`.

        Args:
            rows: The held-out rows.
            dates: Their values of `time_column`, encoded like those of `training`, or None.
            training: The rows of the fit, with their groups and times.
            role: "test" or "validation", for messages.
        """
        if self.groups is not None and has_column(rows.x.columns, self.groups):
            rows = replace(rows, groups=_hash_entities(rows.x, self.groups))
        if dates is not None and training.times is not None:
            rows = replace(rows, times=np.where(np.isnan(dates), training.times.max(), dates))
        with self.explain_errors():
            rows.check_no_leakage(training, role)
        return rows

    def apply(self, config: FinetuneConfig) -> FinetuneConfig:
        """Return `config` with the detected columns as its `groups` and `time_column`."""
        if self.groups is not None:
            config = config.with_options(groups=self.groups)
        if self.time_column is not None:
            config = config.with_options(time_column=self.time_column)
        return config


def detect_row_structure(
    rows: LabeledFrame, config: FinetuneConfig, task: Task
) -> tuple[LabeledFrame, RowStructure]:
    """Detect entities, copies and drift before any split.

    Returns:
        `rows` with their groups and times, and a description of what was detected.
    """
    if not config.detect_leakage:
        return rows, RowStructure()
    schema, table = encode_without_leaks(rows, config, task)
    names = [column.name for column in schema.features]
    features = pd.DataFrame(table.x, columns=names)

    entity_column = None
    if table.groups is None and len(names) > 1:
        declared = [*config.include, *config.categorical, config.time_column]
        is_candidate = [
            column.kind in ("number", "category", "identifier", "counter")
            and not has_column(declared, column.name)
            for column in schema.columns
        ]
        entity_column = find_entity_column(rows.x.loc[:, is_candidate], features)
    if entity_column is not None:
        table = replace(table, groups=_hash_entities(rows.x, entity_column))

    # A copy may have another identifier than its original.
    is_compared = np.array(names) != entity_column
    compared = replace(table, x=table.x[:, is_compared], categorical=table.categorical[is_compared])
    groups, copy_count = _group_copies(compared)
    table = replace(table, groups=groups)

    time_column = None
    if table.times is None:
        date_indices = {
            column.name: index
            for index, column in enumerate(schema.features)
            if column.kind == "date" and not has_column(config.include, column.name)
        }
        time_column = find_drift_column(table, date_indices)
    if time_column is not None:
        times = features[time_column]
        # A row without a date is never held out.
        table = replace(table, times=times.fillna(times.min()).to_numpy())

    structure = RowStructure(groups=entity_column, time_column=time_column, copy_count=copy_count)
    return replace(rows, groups=table.groups, times=table.times), structure


def encode_held_out_rows(
    rows: LabeledFrame,
    training: Table,
    schema: Schema,
    structure: RowStructure,
    *,
    role: str,
    detect_leakage: bool,
) -> Table:
    """Encode the user's test or validation rows, and reject them if they overlap `training`.

    Args:
        rows: The held-out rows, with the groups and times that the config names.
        training: The rows of the fit, as `schema` encodes them.
        schema: The schema of the fit.
        structure: What was detected in the rows of the fit.
        role: "test" or "validation", for messages.
        detect_leakage: If false, only the groups and times that the config names are checked.
    """
    if not detect_leakage:
        rows.check_no_leakage(training, role)
        return schema.encode(rows)
    table = schema.encode(rows)
    dates = None
    if structure.time_column is not None:
        feature_names = [column.name for column in schema.features]
        dates = table.x[:, feature_names.index(structure.time_column)]
    rows = structure.check_held_out_rows(rows, dates, training, role)
    if leaked_count := count_leaked_rows(table, training):
        raise InputError(
            f"{leaked_count} of the {len(table)} {role} rows are also training rows, more than "
            "chance explains, so their score would be optimistic. Remove them from one side or, "
            f"if the rows are independent, pass {format_option('detect_leakage', False)}."
        )
    table = replace(table, groups=rows.groups, times=rows.times)
    return replace(table, groups=_group_copies(table)[0])


def _hash_entities(frame: pd.DataFrame, name: str) -> Hashes:
    """Hash the column `name` or, where its value is missing, the entire row."""
    [index] = find_columns(frame.columns, [name])
    normalized = normalize_categories(normalize_values(frame.iloc[:, index]))
    identifiers = normalized.to_numpy(object, copy=True, na_value="")
    is_missing = identifiers == ""
    identifiers[is_missing] = list(map(str, frame[is_missing].to_numpy(object).tolist()))
    return pd.util.hash_array(identifiers)


def _group_copies(table: Table) -> tuple[Hashes | None, int]:
    """Return groups that also hold copies together, and the number of copies that needed it."""
    hashes = hash_rows(table.x)
    distinct_count = len(np.unique(hashes))
    is_already_grouped = any(
        len(pd.DataFrame({"hash": hashes, "key": keys}).drop_duplicates()) == distinct_count
        for keys in (table.groups, table.times)
        if keys is not None
    )
    if is_already_grouped or not has_copies(table):
        return table.groups, 0
    copy_count = len(table) - distinct_count
    if table.groups is None:
        return hashes, copy_count
    # Groups with a common copy merge, under the hash of the first.
    row_nodes = pd.factorize(hashes)[0]
    group_nodes = pd.factorize(table.groups)[0] + distinct_count
    node_count = group_nodes.max() + 1
    edges = coo_array((np.ones(len(table)), (row_nodes, group_nodes)), (node_count, node_count))
    components = connected_components(edges, directed=False)[1][row_nodes]
    return pd.Series(table.groups).groupby(components).transform("first").to_numpy(), copy_count
