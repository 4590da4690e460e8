"""Table metadata: the meaning of a table's columns, and the prompts that describe its task.

The JSON format is that of the paper's appendix A.3, plus `labels`, `unit` and the type `date`.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from annotated_types import Interval
from pydantic import AfterValidator, BeforeValidator, StrictInt, TypeAdapter, ValidationError

from jaxft.data.columns import Column
from jaxft.data.parsing import ParseOptions
from jaxft.data.schema import Schema
from jaxft.data.table import Table
from jaxft.data.values import AMBIGUOUS_NA_VALUES, normalize_values, parse_text
from jaxft.errors import InputError

MAX_CLASSES = 10
PROMPT_KEYS = ("role_prompt", "task_prompt", "answer_prompt")
MISSING_TEXT = "unknown"
# A draft keeps this many significant digits of a column's range.
DRAFT_DIGITS = 3
MAX_DECIMALS = 20

MetadataSource = str | os.PathLike[str] | Mapping[str, Any]
FeatureType = Literal["num", "date", "cat"]
COLUMN_TYPES: dict[FeatureType, Literal["number", "date", "category"]] = {
    "num": "number",
    "date": "date",
    "cat": "category",
}
FEATURE_TYPES: dict[str, FeatureType] = {value: key for key, value in COLUMN_TYPES.items()}
CoercedString = Annotated[str, BeforeValidator(str)]


def _check_categories(value_dict: dict[str, str]) -> dict[str, str]:
    keys = normalize_values(pd.Series(list(value_dict), dtype=object), AMBIGUOUS_NA_VALUES)
    if not keys.is_unique:
        raise ValueError("it has one value in two spellings")
    return value_dict


def _check_labels(labels: tuple[Any, ...]) -> tuple[Any, ...]:
    keys = normalize_values(pd.Series(labels, dtype=object), AMBIGUOUS_NA_VALUES)
    if len(labels) < 2 or not keys.is_unique or keys.hasnans:
        raise ValueError("it must be a list of two or more distinct classes")
    return labels


@dataclass(frozen=True)
class Feature:
    """One column, which is serialized as "The {subject} {verb} {value} {unit}."

    Attributes:
        decimal: The number of decimal places of a numeric value.
        value_dict: The text of each category.
    """

    name: CoercedString
    subject: str
    verb: str
    type: FeatureType
    decimal: Annotated[StrictInt, Interval(ge=0, le=MAX_DECIMALS)] = 0
    unit: CoercedString = ""
    value_dict: Annotated[dict[CoercedString, CoercedString], AfterValidator(_check_categories)] = (
        field(default_factory=dict)
    )

    @property
    def column(self) -> Column:
        return Column(self.name, COLUMN_TYPES[self.type], tuple(self.value_dict), self.unit)

    def read(self, series: pd.Series, parse_options: ParseOptions) -> tuple[list[str], np.ndarray]:
        """Return each value's text, without the unit, and its number (NaN if it has none)."""
        column = self.column
        values = column.encode(series, parse_options)
        if self.type == "num":
            texts = [f"{value:z.{self.decimal}f}" for value in values]
            return np.where(np.isnan(values), MISSING_TEXT, texts).tolist(), values
        numbers = np.full(len(series), np.nan)
        if self.type == "date":
            dates = column.decode(values).dt.strftime("%Y-%m-%d %H:%M").str.removesuffix(" 00:00")
            return dates.fillna(MISSING_TEXT).tolist(), numbers
        descriptions = pd.Series(list(self.value_dict.values()), dtype=object).reindex(values)
        # A language model can also interpret a category that `value_dict` lacks.
        raw_texts = parse_text(parse_options.mask_missing(series)).fillna(MISSING_TEXT)
        return np.where(np.isnan(values), raw_texts, descriptions).tolist(), numbers

    def to_json(self) -> dict[str, Any]:
        """Return this feature's entry in `feature_serialization`."""
        type_keys = {"num": ("decimal", "unit"), "cat": ("value_dict",), "date": ()}[self.type]
        return {key: getattr(self, key) for key in ("subject", "verb", "type", *type_keys)}


@dataclass(frozen=True)
class TableMetadata:
    features: tuple[Feature, ...]
    role_prompt: str
    task_prompt: str
    answer_prompt: str
    # `labels[i]` is the class of the answer i.
    labels: Annotated[tuple[Any, ...], AfterValidator(_check_labels)] | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) > MAX_CLASSES:
            raise InputError(
                f"An answer is one digit, so there can be up to {MAX_CLASSES} classes, "
                f"not {len(self.labels)}."
            )

    @classmethod
    def from_schema(cls, schema: Schema, table: Table) -> Self:
        """Draft the metadata from the names in `schema` and the values in `table`."""
        target = _format_column_name(schema.target.name)
        labels = np.asarray(schema.target.classes).tolist()
        choices = [f"{label}[{index}]" for index, label in enumerate(labels)]
        return cls(
            tuple(map(_draft_feature, schema.features, table.x.T, strict=True)),
            "You are an expert in data analysis.",
            f"I will provide some features of a record, please predict its {target}.",
            f"Is the {target} {', '.join(choices[:-1])} or {choices[-1]}?",
            tuple(labels),
        )

    @classmethod
    def read(cls, source: MetadataSource) -> Self:
        """Parse and validate a JSON file, or a mapping with the same structure."""
        origin = "The table metadata" if isinstance(source, Mapping) else str(source)
        try:
            stored = (
                source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
            )
            task = stored["task_instruction"]
            features = [
                _validate(Feature, {**values, "name": name}, f"the feature {name!r}")
                for name, values in stored["feature_serialization"].items()
            ]
            if not features:
                raise ValueError("it has no features")
            return _validate(cls, {**task, "features": features}, "task_instruction")
        except KeyError as error:
            raise InputError(f"{origin} lacks {error}.") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{origin} cannot be read: {str(error).rstrip('.')}.") from None

    def to_json(self) -> dict[str, Any]:
        """Return the mapping that `read` takes."""
        task = {key: getattr(self, key) for key in PROMPT_KEYS}
        task["labels"] = None if self.labels is None else list(self.labels)
        features = {feature.name: feature.to_json() for feature in self.features}
        return {"feature_serialization": features, "task_instruction": task}

    def get_classes(self) -> np.ndarray:
        """Return the class of each answer, of shape (classes,)."""
        if self.labels is None:
            raise InputError("Without labeled rows, the table metadata must list its labels.")
        return pd.Series(self.labels).to_numpy()


def _validate[Result](result_type: type[Result], values: dict[str, Any], location: str) -> Result:
    """Build the dataclass `result_type`, or raise a ValueError that names the first invalid key."""
    try:
        return _get_type_adapter(result_type).validate_python(values)
    except ValidationError as error:
        details = error.errors()[0]
    key = repr(details["loc"][0]) if details["loc"] else "value"
    if details["type"] == "missing":
        raise ValueError(f"{location} lacks {key}")
    reason = details["msg"].removeprefix("Value error, ")
    raise ValueError(f"{location} has an invalid {key}: {reason}")


_get_type_adapter = cache(TypeAdapter)


def _draft_feature(column: Column, values: np.ndarray) -> Feature:
    feature_type = FEATURE_TYPES[column.kind]
    return Feature(
        name=column.name,
        subject=_format_column_name(column.name),
        verb="is",
        type=feature_type,
        decimal=_infer_decimals(values[np.isfinite(values)]) if feature_type == "num" else 0,
        unit=column.unit,
        value_dict={str(category): str(category) for category in column.levels},
    )


def _infer_decimals(values: np.ndarray) -> int:
    """Return the decimal places that `values` have, limited in order to keep the prompt short."""
    value_range = 0
    if len(values):
        value_range = np.ptp(np.quantile(values, [0.1, 0.9])) or np.ptp(values)
    limit = int(np.clip(DRAFT_DIGITS - np.ceil(np.log10(value_range or 1)), 0, MAX_DECIMALS))
    for decimals in range(limit):
        if np.allclose(values.round(decimals), values, rtol=1e-7, atol=0):
            return decimals
    return limit


def _format_column_name(name: str) -> str:
    """Split a name in snake, dot or camel case into lowercase words, preserving acronyms."""
    if name.isdigit():
        return f"feature {name}"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.]", " ", name).split()
    return " ".join(word if word.isupper() else word.lower() for word in words) or name
