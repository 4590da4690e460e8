"""A table's labeled rows, with the prompt template that serializes them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Integer

from jaxft.data.columns import Target
from jaxft.data.frames import find_columns
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.table import Labels, RowIndices, RowMask, Table, Values, take_optional
from jaxft.gtl.serialization import (
    PromptTokenizer,
    TokenizedTable,
    encode_answers,
    sample_balanced_indices,
    serialize_rows,
)
from jaxft.gtl.task import PredictionTask


@dataclass(frozen=True, eq=False)
class LabeledRows:
    """Rows, and the index of each one's class in the labels of `task.metadata`."""

    task: PredictionTask
    frame: pd.DataFrame
    answers: Labels
    # As in `Table`.
    groups: Integer[np.ndarray, " rows"] | None = None
    times: Values | None = None

    @classmethod
    def from_frame(cls, task: PredictionTask, rows: LabeledFrame) -> Self:
        """Encode the target of `rows`, or raise `InputError` for a label that `task` lacks."""
        answers = encode_answers(task.metadata, rows, task.parse_options)
        return cls(task, task.name_columns(rows.x), answers, rows.groups, rows.times)

    def __len__(self) -> int:
        return len(self.answers)

    @property
    def target(self) -> Target:
        return Target("answer", self.task.metadata.get_classes())

    @property
    def label_table(self) -> Table:
        """A table without features, which suffices for splitting and scoring."""
        return replace(make_label_table(self.answers), groups=self.groups, times=self.times)

    def find_related_rows(self, indices: RowIndices) -> RowMask:
        """Mark the rows at `indices`, and the others of their groups."""
        groups = np.arange(len(self)) if self.groups is None else self.groups
        return np.isin(groups, groups[indices])

    def take(self, indices: RowIndices) -> LabeledRows:
        """Return the rows at the positions `indices`."""
        return LabeledRows(
            self.task,
            self.frame.iloc[indices],
            self.answers[indices],
            take_optional(self.groups, indices),
            take_optional(self.times, indices),
        )

    def sample(self, max_count: int, rng: np.random.Generator) -> LabeledRows:
        """Return up to `max_count` rows, as evenly by class as possible."""
        return self.take(sample_balanced_indices(self.answers, max_count, rng))

    def choose_demonstrations(
        self, max_count: int, rng: np.random.Generator
    ) -> tuple[RowIndices, RowIndices]:
        """Return the indices of up to half the rows, balanced by class, and those of the rest."""
        indices = sample_balanced_indices(self.answers, min(max_count, len(self) // 2), rng)
        return indices, np.delete(np.arange(len(self)), indices)

    def with_task(self, task: PredictionTask) -> LabeledRows:
        """Return these rows under another prompt for the same table."""
        return replace(self, task=task)

    def make_task(self) -> PredictionTask:
        """Return `task` with these rows as its demonstrations."""
        rows = serialize_rows(self.task.metadata, self.frame, self.task.parse_options, self.answers)
        return replace(self.task, demonstrations=[row.text for row in rows])

    def tokenize(self, tokenizer: PromptTokenizer, validation_count: int = 0) -> TokenizedTable:
        """Tokenize the rows, of which the first `validation_count` are not for training."""
        task = self.task
        return TokenizedTable.from_frame(
            task.metadata, self.frame, self.answers, task.parse_options, tokenizer, validation_count
        )


def make_label_table(answers: Labels) -> Table:
    """Return a table of independent rows without features."""
    return Table(np.empty((len(answers), 0)), answers, np.empty(0, bool))


def encode_table(*parts: LabeledRows) -> Table:
    """Concatenate `parts`, and encode their prompts' features as numbers, for the baselines."""
    features = parts[0].task.metadata.features
    columns = []
    for feature in features:
        pieces = []
        for part in parts:
            [position] = find_columns(part.frame.columns, [feature.name])
            arguments = part.frame.iloc[:, position], part.task.parse_options
            # A category's text, since `value_dict` may lack some.
            is_text = feature.type == "cat"
            pieces.append(
                feature.read(*arguments)[0] if is_text else feature.column.encode(*arguments)
            )
        values = np.concatenate(pieces)
        columns.append(pd.factorize(values)[0] if feature.type == "cat" else values)
    return Table(
        np.column_stack(columns).astype(float),
        np.concatenate([part.answers for part in parts]),
        np.array([feature.type == "cat" for feature in features]),
    )
