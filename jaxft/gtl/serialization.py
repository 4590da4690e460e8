"""Serializing rows as text, and tokenizing that text."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxft.config import FinetuneConfig
from jaxft.data.columns import Target
from jaxft.data.frames import find_columns
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.parsing import ParseOptions
from jaxft.data.schema import format_missing_targets
from jaxft.data.table import Labels, RowIndices, compute_mean_and_std
from jaxft.errors import InputError
from jaxft.gtl.metadata import PROMPT_KEYS, MetadataSource, TableMetadata

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ANSWER_PREFIX = "\nAnswer: "
# Stands for the text before a row. Some tokenizers add a space to the start of their input.
DUMMY_PREFIX = "0"
# Without clipping, an outlier's squared error would dominate the loss.
MAX_Z_SCORE = 5

Tokens = Int[np.ndarray, " tokens"]
# Start and end offsets in a text.
Spans = Int[np.ndarray, "_spans 2"]
# Whether a token overlaps any character of a feature's value.
ValueMask = Bool[np.ndarray, "features tokens"]


class SerializedRow(NamedTuple):
    # Ends with the answer, which is one character.
    text: str
    # One for each feature.
    value_spans: Spans
    # NaN for a value that is missing or not numeric.
    numbers: Float[np.ndarray, " features"]


class TokenizedRow(NamedTuple):
    # Ends with the answer, which is one token.
    tokens: Tokens
    is_value: Bool[np.ndarray, " tokens"]
    # Each number is at its last token; all other elements are NaN.
    numbers: Float[np.ndarray, " tokens"]


def resolve_metadata(
    rows: LabeledFrame, config: FinetuneConfig, source: MetadataSource | None
) -> tuple[TableMetadata, list[str]]:
    """Read the metadata from `source`, or draft it from `rows` if `source` is None.

    Returns:
        The metadata, always with labels, and messages on how `rows` were read.
    """
    if source is None:
        schema, table = encode_without_leaks(rows, config, "classification")
        messages = schema.format_messages(rows.missing_target_count)
        return TableMetadata.from_schema(schema, table), messages
    metadata = TableMetadata.read(source)
    if metadata.labels is None:
        target = Target.infer(rows.y, "classification", rows.get_parse_options(config))
        metadata = replace(metadata, labels=tuple(np.asarray(target.classes).tolist()))
    target_messages = format_missing_targets(rows.missing_target_count, str(rows.y.name or "y"))
    return metadata, [*rows.notes, *target_messages]


def encode_answers(
    metadata: TableMetadata, rows: LabeledFrame, parse_options: ParseOptions
) -> Labels:
    """Return the index of each row's class in `metadata.labels`, of shape (rows,)."""
    return Target(str(rows.y.name), metadata.get_classes()).encode(rows.y, parse_options)


def sample_balanced_indices(
    answers: Labels, max_count: int, rng: np.random.Generator
) -> RowIndices:
    """Sample up to `max_count` row indices without replacement, as evenly by class as possible."""
    shuffled = rng.permutation(len(answers))
    ranks_in_class = pd.Series(answers[shuffled]).groupby(answers[shuffled]).cumcount().to_numpy()
    return rng.permutation(shuffled[np.argsort(ranks_in_class, kind="stable")[:max_count]])


def format_instruction(metadata: TableMetadata) -> str:
    """Return the three lines that start every prompt."""
    return "\n".join(_normalize_text(getattr(metadata, key)) for key in PROMPT_KEYS)


def serialize_rows(
    metadata: TableMetadata,
    frame: pd.DataFrame,
    parse_options: ParseOptions,
    answers: Sequence[int] | Labels,
) -> list[SerializedRow]:
    """Write each row of `frame` as one sentence for each feature, followed by its answer."""
    features = metadata.features
    positions = find_columns(frame.columns, [feature.name for feature in features])
    columns = [
        feature.read(frame.iloc[:, position], parse_options)
        for feature, position in zip(features, positions, strict=True)
    ]
    text_columns, number_columns = zip(*columns, strict=True)
    prefixes = [f" The {_normalize_text(f'{f.subject} {f.verb}')} " for f in features]
    units = [f" {_normalize_text(feature.unit)}".rstrip() for feature in features]

    def serialize_row(values: tuple[str, ...], numbers: np.ndarray, answer: int) -> SerializedRow:
        text = "\nFeatures:"
        spans = []
        for prefix, value, unit, number in zip(prefixes, values, units, numbers, strict=True):
            start = len(text) + len(prefix)
            text += prefix + _normalize_text(value)
            spans.append((start, len(text)))
            text += "." if np.isnan(number) else f"{unit}."
        return SerializedRow(f"{text}{ANSWER_PREFIX}{answer}", np.array(spans), numbers)

    text_rows = zip(*text_columns, strict=True)
    return list(map(serialize_row, text_rows, np.transpose(number_columns), answers, strict=True))


def _normalize_text(text: str) -> str:
    """Convert `text` to one line in NFC, so that no value can inject an answer or another row."""
    composed = unicodedata.normalize("NFC", text)
    return " ".join("".join(c if c.isprintable() else " " for c in composed).split())


@dataclass(frozen=True, eq=False)
class PromptTokenizer:
    """A Hugging Face tokenizer that never truncates, pads, or parses special tokens in text."""

    # The content of tokenizer.json.
    json_text: str

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read a tokenizer.json, and check that it can encode answers."""
        tokenizer = cls(path.read_text(encoding="utf-8"))
        tokenizer.get_answer_tokens(2)
        return tokenizer

    def encode_prefix(self, text: str) -> Tokens:
        """Tokenize the start of a prompt, including any beginning-of-sequence token."""
        return np.array(self._tokenizer.encode(text).ids, np.int32)

    def encode_continuations(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenize each of `texts` as it would be tokenized in the middle of a prompt."""
        return [tokens for tokens, _ in self._encode_with_spans(texts)]

    def encode_rows(self, rows: Sequence[SerializedRow]) -> list[TokenizedRow]:
        """Tokenize `rows` as continuations, and locate their values and numbers."""
        return [
            _align_numbers(row, tokens, value_mask)
            for row, (tokens, value_mask) in zip(rows, self.locate_values(rows), strict=True)
        ]

    def locate_values(self, rows: Sequence[SerializedRow]) -> list[tuple[Tokens, ValueMask]]:
        """Tokenize `rows` as continuations, and mask the tokens of each value."""
        encodings = self._encode_with_spans([row.text for row in rows])
        return [
            (tokens, _mask_overlaps(row.value_spans, spans))
            for row, (tokens, spans) in zip(rows, encodings, strict=True)
        ]

    def get_answer_tokens(self, class_count: int) -> Tokens:
        """Return the token of each digit below `class_count`."""
        texts = [f"{ANSWER_PREFIX}{answer}" for answer in range(class_count)]
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        prefixes = {tuple(encoding.ids[:-1]) for encoding in encodings}
        answer_tokens = [encoding.ids[-1] for encoding in encodings]
        if len(prefixes) > 1 or len(set(answer_tokens)) < class_count:
            raise InputError("This tokenizer does not encode each digit of an answer as one token.")
        return np.array(answer_tokens, np.int32)

    def _encode_with_spans(self, texts: Sequence[str]) -> Iterator[tuple[Tokens, Spans]]:
        prefixed_texts = [DUMMY_PREFIX + text for text in texts]
        for encoding in self._tokenizer.encode_batch(prefixed_texts, add_special_tokens=False):
            spans = np.array(encoding.offsets) - len(DUMMY_PREFIX)
            is_in_text = spans[:, 0] >= 0
            yield np.array(encoding.ids, np.int32)[is_in_text], spans[is_in_text]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError('GTL needs the gtl extra: pip install "tokenizers<1"') from None
        try:
            tokenizer = Tokenizer.from_str(self.json_text)
        except Exception as error:  # The library raises the base class.
            raise InputError(f"The model's tokenizer cannot be read: {error}") from error
        tokenizer.encode_special_tokens = True
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def __reduce__(self) -> tuple:
        # Pickling the cached tokenizer would lose `encode_special_tokens`.
        return type(self), (self.json_text,)


def _mask_overlaps(value_spans: Spans, token_spans: Spans) -> ValueMask:
    return (token_spans[:, 0] < value_spans[:, 1:]) & (token_spans[:, 1] > value_spans[:, :1])


def _align_numbers(row: SerializedRow, tokens: Tokens, value_mask: ValueMask) -> TokenizedRow:
    numbers = np.full(len(tokens), np.nan)
    numbers[value_mask.cumsum(axis=1).argmax(axis=1)] = row.numbers
    return TokenizedRow(tokens, value_mask.sum(axis=0) > 0, numbers)


@dataclass(frozen=True, eq=False)
class TokenizedTable:
    """A table's instruction and rows as tokens. The rows' `numbers` are z-scores."""

    instruction: Tokens
    training_rows: list[TokenizedRow]
    validation_rows: list[TokenizedRow]
    class_count: int

    @classmethod
    def from_frame(
        cls,
        metadata: TableMetadata,
        frame: pd.DataFrame,
        answers: Labels,
        parse_options: ParseOptions,
        tokenizer: PromptTokenizer,
        validation_count: int = 0,
    ) -> Self:
        """Tokenize `frame`, whose first `validation_count` rows become the validation rows."""
        serialized = serialize_rows(metadata, frame, parse_options, answers)
        rows = tokenizer.encode_rows(_standardize_numbers(serialized, validation_count))
        instruction = tokenizer.encode_prefix(format_instruction(metadata))
        class_count = len(metadata.get_classes())
        return cls(instruction, rows[validation_count:], rows[:validation_count], class_count)


def _standardize_numbers(rows: list[SerializedRow], validation_count: int) -> list[SerializedRow]:
    def compute_z_scores(values: np.ndarray) -> np.ndarray:
        training_values = values[validation_count:]
        observed = training_values[np.isfinite(training_values)]
        mean, std = compute_mean_and_std(observed) if len(observed) else (0, 0)
        return np.clip((values - mean) / (std or 1), -MAX_Z_SCORE, MAX_Z_SCORE)

    z_scores = np.apply_along_axis(compute_z_scores, 0, np.array([row.numbers for row in rows]))
    return [row._replace(numbers=numbers) for row, numbers in zip(rows, z_scores, strict=True)]
