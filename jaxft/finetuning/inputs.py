"""The inputs of a fine-tune, validated and encoded before any long computation."""

from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from jaxft.checkpoints import format_v1
from jaxft.checkpoints.loading import get_context_rows, get_tuning_defaults, load_model
from jaxft.config import MAX_ROWS, FinetuneConfig, Recipe, Task, resolve_recipe
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.leakage.rows import RowStructure, detect_row_structure, encode_held_out_rows
from jaxft.data.outliers import clip_table
from jaxft.data.preprocessing import PredictionOptions
from jaxft.data.schema import Schema
from jaxft.data.splits import Folds
from jaxft.data.table import Table
from jaxft.errors import InputError
from jaxft.finetuning.messages import format_bound_messages
from jaxft.generators.base import Generator
from jaxft.generators.blend import Blend
from jaxft.generators.registry import get_generator
from jaxft.models.model import Model
from jaxft.storage import Fingerprint, compute_hash

# Beyond this, real rows overfit slowly, and a teacher that is fitted on a sample is too weak.
MAX_TEACHER_ROWS = 3000


@dataclass(frozen=True, eq=False, kw_only=True)
class FinetuneInputs:
    """The argument of `run_finetuning`. `prepare_inputs` creates it."""

    # As the user gave it; the other fields are resolved from it.
    config: FinetuneConfig
    schema: Schema
    folds: Folds
    model: Model
    generator: Generator
    # Identifies the generator in the fingerprint.
    generator_name: str
    recipe: Recipe
    seed: int
    # The number of rows that were dropped because their target is missing.
    missing_target_count: int
    detect_leakage: bool
    structure: RowStructure
    options: PredictionOptions

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The values on which the result depends. A time limit only pauses the run."""
        table = self.folds.table
        recipe = asdict(self.recipe)
        del recipe["time_limit"]
        return (
            recipe
            | asdict(self.options)
            | {
                "detect_leakage": self.detect_leakage,
                "data": compute_hash(
                    self.schema.to_fingerprint(), table.x, table.y, table.groups, table.times
                ),
                "folds": compute_hash(*chain(*self.folds.splits)),
                "model": self.model.compute_hash(),
                "generator": self.generator_name,
                "seed": self.seed,
            }
        )

    def get_generator_rows(self, fold_index: int) -> Table:
        """Return a fold's training rows, clipped because generators also standardize."""
        table = self.folds.table.take(self.folds.splits[fold_index].train_indices)
        return clip_table(table) if self.options.robust_scaling else table

    @cached_property
    def messages(self) -> list[str]:
        """A message for each default that affected this table, with the option to override it."""
        return [
            *self.schema.format_messages(self.missing_target_count),
            *self.structure.format_messages(),
            *format_bound_messages(self.schema, self.folds.table, self.options),
        ]


def check_row_count(row_count: int) -> None:
    """Raise `InputError` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise InputError(
            f"The table has {row_count:,} rows; jaxft takes up to {MAX_ROWS:,}. "
            "Train on a sample of them."
        )


def make_prediction_options(config: FinetuneConfig, model: Model) -> PredictionOptions:
    """Resolve the options of `config` that prediction with `model` needs."""
    return PredictionOptions(
        robust_scaling=config.robust_scaling,
        allow_negative=config.allow_negative,
        derived_columns=config.derived_columns,
        context_rows=get_context_rows(config, model),
    )


def _choose_generator(config: FinetuneConfig, row_count: int) -> Generator:
    if config.generator != "auto":
        return get_generator(config.generator)
    is_large = row_count > MAX_TEACHER_ROWS and not config.is_version_1
    return get_generator("raw" if is_large else "raw+teacher")


def _get_generator_name(generator: Generator, stored: Fingerprint | None) -> str:
    """A resumed run keeps its stored samplers, even if the defaults of `Teacher` have changed."""
    name = _format_generator(generator)
    version_1_name = format_v1.get_generator_name(name)
    return version_1_name if stored and stored.get("generator") == version_1_name else name


def _format_generator(generator: Generator) -> str:
    """Format `generator` identically in every process. A default `repr` includes an address."""
    if isinstance(generator, Blend):
        return f"{list(map(_format_generator, generator.generators))} at {generator.weights}"
    return repr(generator) if is_dataclass(generator) else type(generator).__qualname__


def prepare_inputs(
    config: FinetuneConfig,
    task: Task,
    rows: LabeledFrame,
    validation: LabeledFrame | None = None,
    *,
    structure: RowStructure | None = None,
    stored: Fingerprint | None = None,
) -> FinetuneInputs:
    """Check, encode and split the rows of a fit.

    Args:
        config: The validated options.
        task: Classification or regression.
        rows: The rows to fit.
        validation: The validation rows; by default they are drawn from `rows`.
        structure: Given if `rows` and `validation` were split from the result of
            `detect_row_structure`, and so need no detection and no check.
        stored: The fingerprint of the run to resume, if there is one.
    """
    effective_config = config.adopt_stored(stored)
    generator = _choose_generator(effective_config, len(rows.y))
    # Reject too many rows and an invalid target before a download.
    check_row_count(len(rows.y) + (len(validation.y) if validation else 0))
    rows.encode_labels(effective_config, task)
    model = load_model(effective_config.model, task)

    is_split_by_user = structure is None
    if structure is None:
        rows, structure = detect_row_structure(rows, effective_config, task)
    schema, table = encode_without_leaks(rows, structure.apply(effective_config), task)
    seed = effective_config.draw_seed()
    if validation is None:
        with structure.explain_errors():
            folds = Folds.from_table(table, effective_config.folds, np.random.default_rng(seed))
    else:
        if is_split_by_user:
            held_out = encode_held_out_rows(
                validation,
                table,
                schema,
                structure,
                role="validation",
                detect_leakage=effective_config.detect_leakage,
            )
        else:
            held_out = schema.encode(validation)
        if table.groups is not None and held_out.groups is None:
            held_out = replace(held_out, groups=np.arange(len(held_out), dtype=np.uint64))
        folds = Folds.from_tables(table, held_out, effective_config.folds)
    missing_target_count = rows.missing_target_count
    if validation is not None:
        missing_target_count += validation.missing_target_count
    return FinetuneInputs(
        schema=schema,
        folds=folds,
        model=model,
        generator=generator,
        generator_name=_get_generator_name(generator, stored),
        recipe=resolve_recipe(
            effective_config, get_tuning_defaults(effective_config, model), stored, task, len(table)
        ),
        seed=seed,
        config=config,
        missing_target_count=missing_target_count,
        detect_leakage=effective_config.detect_leakage,
        structure=structure,
        options=make_prediction_options(effective_config, model),
    )
