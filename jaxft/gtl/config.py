"""The options of `GTLClassifier`, from which the flags of `python -m jaxft.gtl` derive."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxft.config import (
    AS_TEXT,
    DecimalSeparator,
    FinetuneConfig,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Precision,
    validate_fields,
)
from jaxft.errors import InputError, format_option

# Without training, demonstrations are the only use of labeled rows.
UNTUNED_DEMONSTRATION_COUNT = 8

Objective = Literal["head", "answer", "paper"]


@dataclass(eq=False, repr=False, kw_only=True)
class ParseConfig:
    """How the values of a table are parsed."""

    decimal: DecimalSeparator = None
    """The decimal separator of numbers like 1.234,5 or 1,234.5, whose thousands may be grouped."""
    date_format: Annotated[tuple[str, ...] | str, tyro.conf.arg(constructor=tuple[str, ...])] = ()
    """One or more formats of dates that are not like 2024-02-01, such as %d/%m/%Y."""
    missing: tuple[str, ...] = ()
    """Additional strings that mean a missing value."""


@dataclass(eq=False, repr=False, kw_only=True)
class DraftConfig(ParseConfig):
    """How table metadata is drafted from a table's columns."""

    ignore: tuple[str, ...] = ()
    """Columns for a draft to leave out."""
    categorical: tuple[str, ...] = ()
    """Columns for a draft to read as categories, even if they hold numbers."""
    include: tuple[str, ...] = ()
    """Columns for a draft to keep, even if they look like identifiers or leaks."""
    detect_leakage: bool = True
    """Keep duplicates, repeated identifiers and drift in time out of every score, and columns that
    reveal the target out of a draft."""

    def to_data_config(self) -> FinetuneConfig:
        """Return these options, validated, as the config that `jaxft.data` takes."""
        return FinetuneConfig(**validate_fields(DraftConfig, self))


@dataclass(eq=False, repr=False)
class GTLConfig(DraftConfig):
    model: Annotated[str | Path, AS_TEXT] = "HuggingFaceTB/SmolLM2-135M"
    """A LLaMA-type model: its name on the Hugging Face hub, its directory, or an earlier run."""
    meta: Annotated[Any, AS_TEXT] = None
    """The table metadata, as a JSON file. Default: a draft from the table's columns."""
    steps: NonNegativeInt = 0
    """Training steps. With 0, the weights do not change."""
    demonstrations: NonNegativeInt | None = None
    """Labeled rows in each prompt. Default: 8 without training, and 0 with it."""
    learning_rate: PositiveFloat | None = None
    """For training the weights. Default: 0.06 divided by the model's embedding dimension."""
    packs_per_step: PositiveInt = 2
    """The batch size. A pack has as many rows of one table as fit in the longest prompt."""
    max_tokens: PositiveInt = 2048
    """The maximum prompt length, if the model allows it. A longer prompt loses demonstrations."""
    time_limit: PositiveFloat | None = None
    """Seconds of training, after which the current weights are saved."""
    precision: Precision = "auto"
    """The compute dtype of training; auto is bfloat16 on hardware where it is faster."""
    random_state: Annotated[NonNegativeInt | None, tyro.conf.arg(name="seed")] = 0
    """Seeds the selection and the order of the rows."""
    callback: Annotated[Any, AS_TEXT] = None
    """A function, or its name as module.function, that receives the metrics of each step."""
    verbose: bool = True
    """Show the device and the progress on standard error."""
    objective: Objective | None = None
    """head trains a linear classifier on the frozen model's hidden states. answer trains the
    weights on the answers alone, and paper on the paper's loss. Default: answer for a directory of
    tables or with a learning rate, and otherwise head."""
    fallback: bool = True
    """Keep the untuned model unless the validation rows favour the tuned one."""

    def validate(self) -> GTLConfig:
        """Return a plain config whose values have their declared types, or raise `InputError`."""
        config = GTLConfig(**validate_fields(GTLConfig, self))
        if config.objective == "head" and config.learning_rate:
            raise InputError(
                f"{format_option('objective', 'head')} derives its step size from the rows, so it "
                f"takes no {format_option('learning_rate')}."
            )
        return config

    @property
    def demonstration_count(self) -> int:
        return (self.demonstrations or 0) if self.steps else self.untuned_demonstration_count

    @property
    def untuned_demonstration_count(self) -> int:
        return UNTUNED_DEMONSTRATION_COUNT if self.demonstrations is None else self.demonstrations
