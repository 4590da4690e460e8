"""Fitting a generator without fine-tuning, for synthetic DataFrames or a dataset of episodes."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxft.config import FinetuneConfig, Task
from jaxft.data.episodes import Dataset, Episodes, EpisodeShape
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.leakage.rows import detect_row_structure
from jaxft.data.outliers import clip_table
from jaxft.data.preprocessing import DEFAULT_OPTIONS
from jaxft.data.schema import Schema
from jaxft.data.table import Features, Labels, RowIndices, Table
from jaxft.errors import InputError
from jaxft.generators.augment import Augment
from jaxft.generators.base import FitRequest, Generator, Sampler
from jaxft.generators.blend import Blend
from jaxft.generators.registry import get_generator

# Generating a DataFrame needs no JAX.
if TYPE_CHECKING:
    from jaxft.models.model import Model

# The number of rows to request from a sampler in one call.
SAMPLE_ROW_COUNT = 512
# Each sample comes from one member of an ensemble or blend, so a DataFrame combines many.
MIN_SAMPLE_COUNT = 500
# After this many consecutive samples without a required class, any class is accepted.
MAX_UNUSED_SAMPLES = 200

ClassCounts = Int[np.ndarray, " classes"]


@dataclass(frozen=True, eq=False)
class FittedGenerator:
    """A fitted generator that returns DataFrames in the columns of the original table."""

    sampler: Sampler
    schema: Schema
    # The first real row, for the columns' names, dtypes and constant values.
    example: pd.DataFrame
    # The number of real rows in each class. A regression has one class.
    class_counts: ClassCounts

    def sample(self, rows: int, random_state: int | None = None) -> pd.DataFrame:
        """Generate synthetic rows, whose classes have the proportions of the real rows.

        Args:
            rows: The number of rows.
            random_state: The seed. By default, each call gives different rows.

        Returns:
            The original columns, then the target. Identifiers and ignored columns are empty.
        """
        if rows < 1:
            raise InputError(f"rows must be positive, not {rows}.")
        rng = np.random.default_rng(random_state)
        rows_per_sample = max(1, rows // MIN_SAMPLE_COUNT)
        quotas = _draw_class_quotas(self.class_counts, rows, rng)
        samples = []
        unused_count = 0
        while quotas.any():
            sample = self.sampler.sample(rng, SAMPLE_ROW_COUNT)
            sample = sample.take(rng.permutation(len(sample)))
            classes = _get_classes(sample)
            if unused_count >= MAX_UNUSED_SAMPLES:
                # The sampler lacks the remaining classes, so other rows fill their quotas.
                classes = np.full(len(sample), quotas.argmax())
            indices = _select_within_quotas(classes, quotas)[:rows_per_sample]
            samples.append(sample.take(indices))
            quotas -= np.bincount(classes[indices], minlength=len(quotas))
            if unused_count < MAX_UNUSED_SAMPLES:
                unused_count = 0 if len(indices) else unused_count + 1
        order = rng.permutation(rows)
        x = np.vstack([sample.x for sample in samples])[order]
        y = np.concatenate([sample.y for sample in samples])[order]
        return self._decode_rows(x, y)

    def _decode_rows(self, x: Features, y: Labels) -> pd.DataFrame:
        features = iter(x.T)
        columns = {}
        for column, (name, example) in zip(self.schema.columns, self.example.items(), strict=True):
            if column.is_feature:
                columns[name] = _restore_dtype(column.decode(next(features)), example)
            else:
                columns[name] = example.iloc[0] if column.kind == "constant" else None
        target = self.schema.target
        return pd.DataFrame(columns | {target.name: target.decode(y)})


def fit_generator(
    generator: str | Generator,
    X: Any,
    y: Any,
    *,
    task: Task = "classification",
    model: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    random_state: int = 0,
) -> FittedGenerator:
    """Fit a generator on all the rows. Columns that are left out are listed on standard error.

    Args:
        generator: A name, a blend or an object, as the estimators take it, except `augment`.
        X: Features of shape (rows, features), as the estimators take them.
        y: Targets of shape (rows,).
        task: The type of the target.
        model: The name or path of a model to add to the ensemble of `teacher`.
        ignore: Columns to leave out.
        categorical: Columns to read as categories, even if they hold numbers.
        random_state: The seed of the fit.

    Returns:
        An object whose `sample(rows)` returns a synthetic DataFrame.
    """
    generator = get_generator(generator)
    if _has_augment(generator):
        raise InputError(
            "fit_generator cannot use augment, whose samples have other columns than X."
        )
    config = (
        FinetuneConfig()
        .with_options(ignore=ignore, categorical=categorical, random_state=random_state)
        .validate()
    )
    rows = LabeledFrame.from_xy(X, y, config)
    schema, table = encode_without_leaks(rows, config, task)
    if schema.target.name in (column.name for column in schema.columns):
        raise InputError(f"The target and a column of X are both named {schema.target.name!r}.")
    _print_messages(schema.format_messages(rows.missing_target_count))
    loaded_model = None
    if model is not None:
        from jaxft.checkpoints.loading import load_model

        loaded_model = load_model(model, task)
    sampler = _fit_sampler(generator, table, loaded_model, SAMPLE_ROW_COUNT, random_state)
    return FittedGenerator(sampler, schema, rows.x[:1], np.bincount(_get_classes(table)))


def make_episode_dataset(
    X: Any,
    y: Any,
    *,
    model: Model,
    generator: str | Generator = "raw",
    batch_size: int = 4,
    seed: int = 0,
    row_count: int | None = None,
    feature_count: int | None = None,
) -> Dataset:
    """Fit a generator to a table, and return an endless `grain.MapDataset` of episode batches.

    Batch i depends only on the arguments and i. Pass training rows only.

    Args:
        X: Features of shape (rows, features), as the estimators take them.
        y: Targets of shape (rows,): class labels, or numbers if `model` is a regressor.
        model: Sets the task, the preprocessing and the number of outputs.
        generator: A name, a blend or an object, as the estimators take it.
        batch_size: Episodes in a batch, which is an `Episode` with that leading axis.
        seed: Seeds the generator and the episodes.
        row_count: Context and query rows in an episode. Default: the table's, up to 512.
        feature_count: Episodes are padded to this many features. Default: the table's. Datasets
            with equal `row_count` and `feature_count` have equal shapes, and so can be mixed.
    """
    config = FinetuneConfig(random_state=seed, batch_size=batch_size).validate()
    rows, structure = detect_row_structure(LabeledFrame.from_xy(X, y, config), config, model.task)
    schema, table = encode_without_leaks(rows, structure.apply(config), model.task)
    _print_messages(schema.format_messages(rows.missing_target_count) + structure.format_messages())
    row_count = min(len(table), SAMPLE_ROW_COUNT) if row_count is None else row_count
    if feature_count is None:
        feature_count = int(table.x.shape[1])
    if row_count < 2:
        raise InputError(f"row_count must be at least 2, not {row_count}.")
    if feature_count < table.x.shape[1]:
        raise InputError(
            f"feature_count is {feature_count}, but X has {table.x.shape[1]} features."
        )
    backbone = model.backbone
    shape = EpisodeShape(
        row_count=row_count,
        feature_count=backbone.get_padded_feature_count(feature_count),
        class_count=backbone.max_classes,
    )
    sampler = _fit_sampler(get_generator(generator), table, model, row_count, seed)
    view = DEFAULT_OPTIONS.get_plain_view(0)
    episodes = Episodes(sampler, shape, seed, view, model.borders, backbone.scaling)
    return episodes.to_dataset(batch_size)


def _fit_sampler(
    generator: Generator, table: Table, model: Model | None, row_count: int, seed: int
) -> Sampler:
    backbone = None
    if model is not None:
        from jaxft.finetuning.ensemble import predict_pseudo_labels

        backbone = partial(predict_pseudo_labels, model)
    request = FitRequest(rows=row_count, seed=seed, backbone=backbone)
    return generator.fit(clip_table(table), request)


def _get_classes(table: Table) -> Labels:
    return np.zeros(len(table), int) if table.is_regression else table.y


def _draw_class_quotas(
    class_counts: ClassCounts, row_count: int, rng: np.random.Generator
) -> ClassCounts:
    """Divide `row_count` in proportion to `class_counts`, rounding up or down without bias."""
    boundaries = row_count * class_counts.cumsum() / class_counts.sum()
    return np.diff(np.floor(boundaries + rng.random()).astype(int), prepend=0)


def _select_within_quotas(classes: Labels, quotas: ClassCounts) -> RowIndices:
    """Return the indices of the first `quotas[k]` rows of each class k, in increasing order."""
    indices = [np.flatnonzero(classes == label)[:quota] for label, quota in enumerate(quotas)]
    return np.sort(np.concatenate(indices))


def _print_messages(messages: list[str]) -> None:
    for message in messages:
        print(message, file=sys.stderr)


def _has_augment(generator: Generator) -> bool:
    if isinstance(generator, Blend):
        return any(map(_has_augment, generator.generators))
    return isinstance(generator, Augment)


def _restore_dtype(values: pd.Series, example: pd.Series) -> pd.Series:
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return values.dt.tz_convert(getattr(example.dtype, "tz", None))
    if example.dtype.kind == "m":
        values = pd.Series(pd.to_timedelta(values, unit="s"))
    return values.astype(example.dtype)
