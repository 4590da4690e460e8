"""Packs: training examples of a fixed length, with a shared prefix and then several rows.

The prefix is a table's instruction and demonstrations. Each row attends only to the prefix and to
itself, as it would in a prompt of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxft.data.table import pad_to_shape
from jaxft.errors import InputError, format_option
from jaxft.gtl.serialization import TokenizedRow, TokenizedTable, Tokens
from jaxft.models.llama import PADDING_SEGMENT, SHARED_SEGMENT, Layout

LENGTH_MULTIPLE = 64
MIN_PACK_LENGTH = 256
# A step takes time in proportion to its tokens, padding included.
TRIMMED_MULTIPLE = 8


class Pack(NamedTuple):
    tokens: Int[np.ndarray, "*batch tokens"]
    layout: Layout
    # The indices of the value and answer tokens, and their weights in the loss (0 for padding).
    target_indices: Int[np.ndarray, "*batch targets"]
    target_weights: Float[np.ndarray, "*batch targets"]
    # Each z-score is at the last token of its number; all other elements are NaN.
    numbers: Float[np.ndarray, "*batch tokens"]


def round_up(value: int, multiple: int = LENGTH_MULTIPLE) -> int:
    """Return the least multiple of `multiple` that is not below `value`."""
    return value + -value % multiple


def make_segment_layout(
    prefix_length: int, segment_lengths: Sequence[int], length: int, *, offset: int = 0
) -> Layout:
    """Return the positions and segment ids of a shared prefix, then segments, then padding.

    Args:
        prefix_length: The number of shared tokens.
        segment_lengths: The length of each segment. Its positions continue from the prefix's.
        length: The total length, with padding.
        offset: Added to the positions, for the tokens in a key/value cache.
    """
    padding_length = length - prefix_length - sum(segment_lengths)
    row_segments = range(SHARED_SEGMENT + 1, SHARED_SEGMENT + 1 + len(segment_lengths))
    segments = np.repeat(
        [SHARED_SEGMENT, *row_segments, PADDING_SEGMENT],
        [prefix_length, *segment_lengths, padding_length],
    )
    row_positions = [prefix_length + np.arange(count) for count in segment_lengths]
    positions = offset + np.concatenate([np.arange(prefix_length), *row_positions])
    return Layout(pad_to_shape(positions, length).astype(np.int32), segments.astype(np.int32))


def count_fitting_demonstrations(
    instruction: Tokens, demonstrations: Sequence[Tokens], row_length: int, max_tokens: int
) -> int:
    """Count the leading `demonstrations` that fit in `max_tokens` with the instruction and a row.

    Raises:
        InputError: If the prompt is too long even without demonstrations.
    """
    base_length = len(instruction) + row_length
    if base_length > max_tokens:
        raise InputError(
            f"A prompt takes {base_length:,} tokens without any demonstration, and the limit is "
            f"{max_tokens:,}. Use fewer features or shorter text or, if the model allows it, "
            f"increase {format_option('max_tokens')}."
        )
    lengths = base_length + np.cumsum([len(tokens) for tokens in demonstrations])
    return int((lengths <= max_tokens).sum())


@dataclass(frozen=True, eq=False)
class Packs:
    """An endless sequence of packs. Pack i depends only on the fields and i.

    Attributes:
        tables: Each pack uses one table, with a probability proportional to its training rows.
        demonstration_counts: Each pack uses one of these numbers of demonstrations.
        seed: The random seed.
        length: The number of tokens in a pack.
        target_count: The maximum number of its tokens that the loss covers.
    """

    tables: Sequence[TokenizedTable]
    demonstration_counts: Sequence[int]
    seed: int
    length: int
    target_count: int

    @classmethod
    def from_tables(
        cls,
        tables: Sequence[TokenizedTable],
        demonstration_counts: Sequence[int],
        seed: int,
        max_tokens: int,
        *,
        trim: bool = True,
    ) -> Self:
        """Choose the least length that fits the longest prompt, up to `max_tokens`.

        With `trim`, the padding that no further row fits into is removed. Release 0.1.0 kept it.
        """
        length = MIN_PACK_LENGTH
        max_row_targets = 0
        target_fraction = 0.0
        # The lengths of each table's instruction and of its longest row.
        sizes = []
        for table in tables:
            rows = table.training_rows + table.validation_rows
            row_lengths = [len(row.tokens) for row in rows]
            # Raises if a row does not fit even without demonstrations.
            count_fitting_demonstrations(table.instruction, [], max(row_lengths), max_tokens)
            sizes.append((len(table.instruction), max(row_lengths)))
            rows_length = (1 + max(demonstration_counts)) * max(row_lengths)
            length = max(length, len(table.instruction) + rows_length)
            target_counts = list(map(_count_targets, rows))
            max_row_targets = max(max_row_targets, *target_counts)
            target_fraction += sum(target_counts) / sum(row_lengths) / len(tables)
        length = min(round_up(length), max_tokens)
        multiple = TRIMMED_MULTIPLE if trim else LENGTH_MULTIPLE
        if trim:
            padding = min((length - prefix) % row_length for prefix, row_length in sizes)
            length = min(length, round_up(length - padding, multiple))
        target_count = round_up(max(max_row_targets, int(target_fraction * length)), multiple)
        return cls(tables, demonstration_counts, seed, length, target_count)

    def __call__(self, index: int) -> Pack:
        """Return the training pack `index`."""
        rng = np.random.default_rng([self.seed, index])
        row_counts = np.array([len(table.training_rows) for table in self.tables])
        [table_index] = rng.choice(len(self.tables), 1, p=row_counts / row_counts.sum())
        table = self.tables[table_index]
        rows = table.training_rows
        # Each row comes first once in an epoch, so that a short run covers a small table.
        epoch, position = divmod(index, len(rows))
        epoch_rng = np.random.default_rng([self.seed, epoch, table_index])
        first_index = epoch_rng.permutation(len(rows))[position]
        other_rows = [rows[i] for i in rng.permutation(len(rows)) if i != first_index]
        count = rng.choice(self.demonstration_counts)
        query_rows = [rows[first_index], *other_rows[count:]]
        return self.make_pack(table.instruction, other_rows[:count], query_rows)

    def make_pack(
        self,
        instruction: Tokens,
        demonstrations: Sequence[TokenizedRow],
        rows: Sequence[TokenizedRow],
    ) -> Pack:
        """Pack the leading `demonstrations` and `rows` that fit, which include the first row."""
        demonstration_tokens = [row.tokens for row in demonstrations]
        count = count_fitting_demonstrations(
            instruction, demonstration_tokens, len(rows[0].tokens), self.length
        )
        prefix = np.concatenate([instruction, *demonstration_tokens[:count]])
        sizes = np.cumsum([(len(row.tokens), _count_targets(row)) for row in rows], axis=0)
        does_fit = (sizes <= (self.length - len(prefix), self.target_count)).all(axis=1)
        rows = rows[: int(does_fit.sum())]

        tokens, is_value, numbers = map(np.concatenate, zip(*rows, strict=True))
        row_lengths = [len(row.tokens) for row in rows]
        value_indices = np.flatnonzero(is_value)
        answer_indices = np.cumsum(row_lengths) - 1
        target_indices = len(prefix) + np.r_[value_indices, answer_indices]
        # The loss is the values' mean plus the answers' mean.
        target_weights = np.r_[
            np.full(len(value_indices), 1 / max(1, len(value_indices))),
            np.full(len(answer_indices), 1 / len(answer_indices)),
        ]
        pad_width = (len(prefix), self.length - len(prefix) - len(tokens))
        return Pack(
            tokens=pad_to_shape(np.r_[prefix, tokens], self.length),
            layout=make_segment_layout(len(prefix), row_lengths, self.length),
            target_indices=pad_to_shape(target_indices, self.target_count).astype(np.int32),
            target_weights=pad_to_shape(target_weights, self.target_count).astype(np.float32),
            numbers=np.pad(numbers, pad_width, constant_values=np.nan).astype(np.float32),
        )


def _count_targets(row: TokenizedRow) -> int:
    return int(row.is_value.sum()) + 1
