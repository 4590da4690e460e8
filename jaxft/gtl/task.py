"""What a language model needs, besides its weights, to classify the rows of one table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxft.data.frames import has_names
from jaxft.data.parsing import ParseOptions
from jaxft.errors import InputError
from jaxft.gtl.answer_head import AnswerHead
from jaxft.gtl.metadata import TableMetadata
from jaxft.gtl.serialization import SerializedRow, format_instruction, serialize_rows


@dataclass(frozen=True, kw_only=True)
class PredictionTask:
    """A table's prompt template. A run stores it under the key `task`.

    Attributes:
        metadata: The table metadata, with its labels.
        demonstrations: The labeled rows that every prompt contains, as text.
        parse_options: How values are parsed.
        column_names: The columns of the training rows, or else the metadata's features.
        has_column_names: False if the training rows had no names, as in a NumPy array.
        max_tokens: The maximum length of a prompt.
        head: If set, it gives the answer in place of the model's next token.
    """

    metadata: TableMetadata
    demonstrations: list[str]
    parse_options: ParseOptions
    column_names: list[str]
    has_column_names: bool
    max_tokens: int
    head: AnswerHead | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(
            metadata=TableMetadata.read(stored["meta"]),
            demonstrations=stored["demonstrations"],
            parse_options=ParseOptions.from_json(stored["notation"]),
            column_names=stored["columns"],
            has_column_names=stored["named"],
            max_tokens=stored["max_tokens"],
            head=AnswerHead.from_json(stored["head"]) if "head" in stored else None,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the fields under the keys that runs store."""
        return {
            "meta": self.metadata.to_json(),
            "demonstrations": self.demonstrations,
            "notation": self.parse_options.to_json(),
            "columns": self.column_names,
            "named": self.has_column_names,
            "max_tokens": self.max_tokens,
        } | ({"head": self.head.to_json()} if self.head else {})

    @property
    def answer_order(self) -> Int[np.ndarray, " classes"]:
        """The answers, in the order of their sorted classes."""
        classes = self.metadata.get_classes()
        return np.argsort(classes.astype(str) if classes.dtype == object else classes)

    @property
    def sorted_classes(self) -> np.ndarray:
        return self.metadata.get_classes()[self.answer_order]

    def name_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame`, with the training rows' column names if either side has no names."""
        if self.has_column_names and has_names(frame):
            return frame
        if frame.shape[1] != len(self.column_names):
            raise InputError(
                f"X has {frame.shape[1]} features, but jaxft is expecting {len(self.column_names)}."
            )
        return frame.set_axis(self.column_names, axis=1)

    def serialize_queries(self, frame: pd.DataFrame) -> list[SerializedRow]:
        """Serialize each row of `frame`, with 0 as a placeholder for its answer."""
        frame = self.name_columns(frame)
        return serialize_rows(self.metadata, frame, self.parse_options, [0] * len(frame))

    def format_prompts(self, frame: pd.DataFrame) -> list[str]:
        """Return each row's complete prompt, with all the demonstrations, up to its answer."""
        prefix = format_instruction(self.metadata) + "".join(self.demonstrations)
        return [prefix + query.text[:-1] for query in self.serialize_queries(frame)]
